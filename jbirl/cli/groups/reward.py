"""What is inferred, and its prior."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.grouping import Group


@dataclasses.dataclass
class Reward(Group, heading="Reward and prior"):
    features: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Table of state, optionally task, action, next_state and previous_state or previous_action, and "
            "a column for each feature.",
        ),
    ] = None
    use: Annotated[
        list[str] | None, Option(metavar="NAME", help="A feature to use, in place of all of them. Repeatable.")
    ] = None
    constants: Annotated[
        bool, Option("--constants", help="With --choices, add a feature named after each action but the first.")
    ] = False
    reward_on: options.RewardOn = "occupying"
    prior: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PRIOR",
            help="normal:MEAN,SD, uniform:LOW,HIGH or beta:A,B,LOW,HIGH, for all parameters or for one. "
            "NAME=NUMBER fixes any parameter. Repeatable. The default is normal:0,1, but features need a prior.",
        ),
    ] = None

    def require_prior(self, source: str) -> None:
        if not self.prior:
            raise jb.InputError(
                f"{source} needs a --prior, such as normal:0,10, since only you know the features' scale"
            )

    def arguments(self) -> dict[str, Any]:
        """Of `jb.Problem`."""
        return {"prior": options.priors_by_name(self.prior), "reward_on": self.reward_on}
