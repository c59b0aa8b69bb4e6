"""The settings of an expert who learns from what happens."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, Literal

from typer import Option

from jbirl.cli import options
from jbirl.cli.grouping import Group
from jbirl.cli.options import SETTING


@dataclasses.dataclass
class Learner(Group, heading="Learners (--expert q-learning or sarsa)"):
    outcome: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="What each decision paid. Its weight needs a --prior. Repeatable."),
    ] = None
    learning_rate: Annotated[
        str | None, Option(metavar=SETTING, help="How far a value moves to what happened. By default uniform:0,1.")
    ] = None
    negative_rate: Annotated[
        str | None, Option(metavar=SETTING, help="The rate where that was worse than expected, by default the same.")
    ] = None
    trace: Annotated[
        str | None, Option(metavar=SETTING, help="How much the episode's earlier choices learn too, by default 0.")
    ] = None
    forgetting: Annotated[
        str | None,
        Option(metavar=SETTING, help="How far untaken actions fall back to the initial value, by default 0."),
    ] = None
    initial_value: Annotated[str | None, Option(metavar=SETTING, help="Of every action, by default 0.")] = None
    lookahead: Annotated[
        str | None, Option(metavar=SETTING, help="The weight of planning one step with the transitions, by default 0.")
    ] = None
    stickiness: Annotated[
        str | None, Option(metavar=SETTING, help="The pull of the recent choices at a state, by default 0.")
    ] = None
    stickiness_rate: Annotated[
        str | None, Option(metavar=SETTING, help="How much of that pull is the latest choice's, by default 1.")
    ] = None
    values_by: Annotated[
        Literal["state", "action"] | None,
        Option(help="With action, a stimulus has one value, whichever others it is shown with."),
    ] = None
    reset: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Learning starts afresh whenever this changes, and episodes' numbers may too."),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Of the agent, which refuses those that it has no use for."""
        words = {"outcomes": self.outcome or None, "values_by": self.values_by, "reset": self.reset}
        settings = {name: self.setting(name) for name in vars(self) if name not in ("outcome", *words)}
        return options.given(words | settings)
