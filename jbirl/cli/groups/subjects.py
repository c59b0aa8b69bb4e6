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
        list[str] | None, Option(metavar="COLUMN", help="A covariate whose numbers name groups. Repeatable.")
    ] = None
    numeric: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A covariate whose numbers are amounts. Repeatable.")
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

    def __post_init__(self) -> None:
        self.require("subjects", "factor", "numeric")

    def arguments(self, columns: jb.Columns) -> dict[str, Any]:
        """Of `jb.Problem`."""
        kinds = {"factor": self.factor, "numeric": self.numeric}
        covariates = None if self.subjects is None else jb.read_subjects(self.subjects, **kinds, columns=columns)
        return {"vary": self.vary or None, "population": self.population, "covariates": covariates}
