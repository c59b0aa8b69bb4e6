"""How behaviour differs between conditions, over time, and in kind."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, Literal

from typer import Option

from jbirl.cli.grouping import Group


@dataclasses.dataclass
class Variation(Group, heading="Conditions and types"):
    within: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME:]COLUMN",
            help="A condition in the evidence that shifts one parameter, or those that vary by subject, or without "
            "subjects the reward's. Repeatable.",
        ),
    ] = None
    drift: Annotated[
        list[str] | None,
        Option(metavar="[NAME:]COLUMN", help="A column of times, over which they follow a random walk. Repeatable."),
    ] = None
    types: Annotated[
        int | None,
        Option(metavar="K", help="So many types, each with its own copy of what --vary names, by default the reward."),
    ] = None
    type_by: Annotated[
        Literal["subject", "episode", "decision"] | None,
        Option(help="What has one type. By default a subject, or without subjects an episode."),
    ] = None

    @property
    def conditions(self) -> list[str]:
        return [entry.rpartition(":")[2] for entry in self.within or ()]

    def keep(self, stated: dict[str, str]) -> dict[str, str]:
        """For the readers of evidence, given the kinds of column that the user has `stated`."""
        times = {entry.rpartition(":")[2]: "numeric" for entry in self.drift or ()}
        return {name: stated.get(name, "condition") for name in self.conditions} | times

    def arguments(self) -> dict[str, Any]:
        """Of `jb.Problem`."""
        return {
            "within": self.within or None,
            "drift": self.drift or None,
            "types": self.types,
            "type_by": self.type_by,
        }
