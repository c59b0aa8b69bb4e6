"""Where decisions are made."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.grouping import Group

# A world needs a discount of its own, even where a prior takes its place.
UNUSED_DISCOUNT = 0.9


@dataclasses.dataclass
class World(Group, heading="World"):
    discount: Annotated[
        str | None,
        Option(metavar=options.SETTING, help="From 0 to 1, or a prior to infer it. A bandit and --choices need none."),
    ] = None
    transitions: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Table of state, action, next_state, probability, or an edge list; optionally task. Without "
            "probabilities they are inferred. Without this file, the world is what the evidence shows.",
        ),
    ] = None
    links: Annotated[
        Path | None,
        Option(metavar="FILE", help="A street network in its place: link, from, to, and a column for each feature."),
    ] = None
    nodes: Annotated[
        Path | None, Option(metavar="FILE", help="Table of node, x, y, which adds left and right turns and a map.")
    ] = None
    gym: options.Gym = None
    gym_option: options.GymOptions = None
    horizon: options.Horizon = None
    goal: Annotated[
        Literal["last"] | None, Option(help="Make a task of each state that an episode ends at, terminal in it.")
    ] = None
    offered: Annotated[
        Literal["seen", "all"] | None,
        Option(help="Without --transitions: whether a state offers only the actions seen there, or all of them."),
    ] = None
    layout: Annotated[Path | None, Option(metavar="FILE", help="Table of state and row, column or x, y, for maps.")] = (
        None
    )

    def __post_init__(self) -> None:
        options.require_one_world(self.transitions, self.gym, self.gym_option, may_be_none=True)
        self.require("links", "nodes")
        if self.links is not None:
            self.refuse("and --links each give the world, so leave one out", "transitions", "gym")
        if self.offered is not None and self.is_given:
            raise jb.InputError("--offered is for a log alone; here the world says which actions are on offer")

    @property
    def is_given(self) -> bool:
        """If not, it is what the evidence shows."""
        return (self.transitions, self.links, self.gym) != (None, None, None)

    @property
    def own_discount(self) -> Any:
        """A number, or None if none is given."""
        return UNUSED_DISCOUNT if isinstance(discount := self.setting("discount"), str) else discount

    def arguments(self) -> dict[str, Any]:
        """Of `jb.Problem`."""
        return {"discount": self.setting("discount")}

    def read(self, use: list[str] | None, columns: jb.Columns) -> tuple[Any, Any]:
        """The world, and the features if it brings its own."""
        if (discount := self.own_discount) is None:
            raise jb.InputError("give the discount with --discount: from 0 to 1")
        if self.links is not None:
            return jb.read_links(self.links, discount, nodes=self.nodes, use=use, horizon=self.horizon, columns=columns)
        if self.transitions is not None:
            return jb.read_mdp(self.transitions, discount, horizon=self.horizon, columns=columns), None
        return options.gym_world(str(self.gym), discount, self.gym_option).mdp.with_horizon(self.horizon), None
