"""How subjects differ."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import jbirl as jb
from jbirl.cli.grouping import Group


@dataclasses.dataclass
class Subjects(Group, heading="Subjects"):
    subjects: Annotated[
        Path | None, Option(metavar="FILE", help="Table of subject and a column a covariate, of numbers or text.")
    ] = None
    factor: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A covariate or condition whose numbers name groups. Repeatable."),
    ] = None
    numeric: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="One whose numbers are amounts. Repeatable.")
    ] = None
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|none",
            help="A parameter that differs by subject. Repeatable. By default the reward's do; none pools them.",
        ),
    ] = None
    population: Annotated[
        Literal["correlated", "independent"] | None,
        Option(help="How a subject's parameters go together. By default, correlated for up to 10."),
    ] = None

    @property
    def kinds(self) -> dict[str, str]:
        """Of the columns that are said to be of one."""
        for name in set(self.factor or ()).intersection(self.numeric or ()):
            raise jb.InputError(f"--factor {name} and --numeric {name} clash")
        return {name: kind for kind in ("factor", "numeric") for name in getattr(self, kind) or ()}

    def arguments(self, columns: jb.Columns, conditions: list[str]) -> dict[str, Any]:
        """Of `jb.Problem`. The kinds that are stated of the `conditions` are not for the covariates."""
        stated = {name: kind for name, kind in self.kinds.items() if name not in conditions}
        covariates = None
        if self.subjects is not None:
            kinds = {kind: [name for name in stated if stated[name] == kind] for kind in ("factor", "numeric")}
            covariates = jb.read_subjects(self.subjects, **kinds, columns=columns)
        for name in stated if covariates is None else ():
            raise jb.InputError(f"--{stated[name]} has no meaning without --subjects FILE, or --within {name}")
        return {"vary": self.vary or None, "population": self.population, "covariates": covariates}
