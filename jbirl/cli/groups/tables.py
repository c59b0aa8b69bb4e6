"""How the files are laid out."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.grouping import Group


@dataclasses.dataclass
class Tables(Group, heading="Reading the tables"):
    stage: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=THEIRS,...",
            help="A row of --demos is a trial, and this names the columns of one of its decisions, as in "
            "state=planet,action=choice2,points=reward. Repeatable, in order.",
        ),
    ] = None
    path: Annotated[
        str | None, Option(metavar="COLUMN", help="A row of --demos is a trip, and this column lists its states.")
    ] = None
    path_separator: Annotated[
        str | None, Option(metavar="TEXT", help="What stands between them, by default a space.")
    ] = None
    missed: Annotated[
        list[str] | None,
        Option(
            metavar="LABEL",
            help="An action that stands for no response, as an empty one does for a learner. Repeatable.",
        ),
    ] = None
    column: options.Column = None
    encoding: options.Encoding = None
    skip_invalid: options.SkipInvalid = False

    def __post_init__(self) -> None:
        if self.path_separator is not None and self.path is None:
            raise jb.InputError("--path-separator has no meaning without --path COLUMN")

    def checks(self) -> dict[str, Any]:
        """Arguments of every reader of evidence. Call it once, since its `columns` notes which were found."""
        return {"columns": options.columns(self.column, self.encoding), "skip_invalid": self.skip_invalid}

    def of_demos(self) -> dict[str, Any]:
        """Further arguments of `jb.read_demonstrations`."""
        shape = {"stages": self.stage or None, "path": self.path, "path_separator": self.path_separator}
        return options.given(shape | {"missed": self.missed or None})

    def require_no_demos(self) -> None:
        self.refuse("has no meaning without --demos FILE", "stage", "path", "missed")
