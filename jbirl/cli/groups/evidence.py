"""What was observed."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.grouping import Group


@dataclasses.dataclass
class Evidence(Group, heading="Evidence"):
    demos: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Table of state, action (where seen), and optionally subject, task, episode, step, next_state, count.",
        ),
    ] = None
    choices: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Single choices, which need no world: situation, action, chosen, optionally subject, and a column for "
            "each feature, with a row for each alternative on offer.",
        ),
    ] = None
    last_action: Annotated[
        Literal["ends", "cut"] | None,
        Option(
            help="Where probabilities are inferred: whether an action that an episode stops on ended it, or the "
            "log was cut off there."
        ),
    ] = None
    preferences: Annotated[
        Path | None,
        Option(metavar="FILE", help="Table of better, worse, which name segments, and optionally tie, subject, count."),
    ] = None
    segments: Annotated[
        Path | None, Option(metavar="FILE", help="The episodes that were judged, in the format of --demos.")
    ] = None
    judge: Annotated[
        Literal["return", "regret"] | None, Option(help="What a segment is judged by. The default is its return.")
    ] = None
    judge_alpha: Annotated[
        str | None,
        Option(metavar=options.SETTING, help="The judge's rationality, by default 1. With a prior it is inferred."),
    ] = None

    def __post_init__(self) -> None:
        if not self.files:
            raise jb.InputError(
                "give the evidence with --demos FILE, --choices FILE, or --preferences FILE and --segments FILE"
            )
        if self.choices is not None:
            self.refuse("cannot go with --choices, which are the whole evidence", "demos", "preferences")
        self.require("segments", "preferences")
        self.require("preferences", "segments", "judge", "judge_alpha")
        self.require("demos", "last_action")

    def arguments(self) -> dict[str, Any]:
        """Of `jb.Problem`."""
        return {"judge": self.judge, "judge_alpha": self.setting("judge_alpha")}
