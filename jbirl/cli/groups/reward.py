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
            help="normal:MEAN,SD, uniform:LOW,HIGH, beta:A,B,LOW,HIGH, student:NU,MEAN,SCALE, lognormal:MU,SIGMA, "
            "gamma:SHAPE,RATE or halfnormal:SCALE, for all parameters or for one. shrink:S learns the rewards' scale, "
            "sparse:S that few differ from the rest, and smooth:S that like states have like rewards. "
            "NAME=NUMBER fixes any parameter. Repeatable. The default is normal:0,1, but features need a prior.",
        ),
    ] = None
    per_state: Annotated[
        str | None,
        Option(metavar="PRIOR", help="Add a reward for each state, with this prior, to that of the features."),
    ] = None

    def require_prior(self, source: str) -> None:
        if not self.prior:
            raise jb.InputError(
                f"{source} needs a --prior, such as normal:0,10, since only you know the features' scale"
            )

    def arguments(self) -> dict[str, Any]:
        """Of `jb.Problem`."""
        per_state = None if self.per_state is None else options.number_or_prior(self.per_state, "--per-state")
        return {"prior": options.priors_by_name(self.prior), "per_state": per_state, "reward_on": self.reward_on}
