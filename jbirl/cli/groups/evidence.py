"""What was observed, and how its files are read."""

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
    column: options.Column = None
    encoding: options.Encoding = None
    skip_invalid: options.SkipInvalid = False

    def __post_init__(self) -> None:
        if self.demos is None and self.preferences is None and self.segments is None:
            raise jb.InputError("give the evidence with --demos FILE, or with --preferences FILE and --segments FILE")
        self.require("segments", "preferences")
        self.require("preferences", "segments", "judge", "judge_alpha")
        self.require("demos", "last_action")

    def arguments(self) -> dict[str, Any]:
        """Of `jb.Problem`."""
        return {"judge": self.judge, "judge_alpha": self.setting("judge_alpha")}
