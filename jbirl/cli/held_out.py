"""Further data for a run to score, in any of the layouts that `fit` reads, and perhaps from another world."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.grouping import Group
from jbirl.cli.groups.tables import Tables


class Scored(NamedTuple):
    posterior: jb.Posterior
    """In the world of the data."""
    demos: Any
    preferences: jb.Preferences | None
    skipped: Any
    """The rows that were left out, or None without --skip-invalid."""


@dataclasses.dataclass
class HeldOut(Group, heading="What is scored"):
    demos: Annotated[Path | None, Option(metavar="FILE", help="Held-out demonstrations.")] = None
    choices: Annotated[Path | None, Option(metavar="FILE", help="Held-out single choices.")] = None
    preferences: Annotated[Path | None, Option(metavar="FILE", help="Held-out preferences.")] = None
    segments: Annotated[Path | None, Option(metavar="FILE", help="The episodes that the preferences name.")] = None
    transitions: Annotated[Path | None, Option(metavar="FILE", help="Another world, in which they were made.")] = None
    features: Annotated[Path | None, Option(metavar="FILE", help="That world's features.")] = None
    links: Annotated[Path | None, Option(metavar="FILE", help="Or another street network, with its features.")] = None
    nodes: Annotated[Path | None, Option(metavar="FILE", help="That network's nodes.")] = None
    tables: Tables = dataclasses.field(default_factory=Tables)

    def __post_init__(self) -> None:
        if (self.preferences is None) != (self.segments is None):
            raise jb.InputError("--preferences FILE and --segments FILE go together")
        if self.demos is None and self.preferences is None and self.choices is None:
            raise jb.InputError(
                "give what to score with --demos FILE, --choices FILE, or --preferences FILE and --segments FILE"
            )
        self.require("links", "nodes")
        if self.demos is None:
            self.tables.require_no_demos()
        if self.choices is not None:
            self.refuse("cannot go with --choices", "demos", "preferences", "transitions", "features", "links")
        if self.links is not None:
            self.refuse("cannot go with --links, which give the world and its features", "transitions", "features")

    def read(self, posterior: jb.Posterior) -> Scored:
        fitted, checks = posterior.require_problem(), self.tables.checks()
        columns, (world, demos, features), judged = checks["columns"], self._other_world(fitted, checks), None
        if world is not None or features is not None:
            posterior = jb.transfer(posterior, world, features, columns=columns)
            print("The fitted decisions are of another world, so the counting baseline is a uniform guess.")
        mdp, as_read = posterior.require_problem().mdp, demos
        reading: dict[str, Any] = {"keep": _kinds(fitted, fitted.demos.table), "expert": fitted.expert}
        if demos is not None:
            demos = jb.read_demonstrations(jb.demonstrations_table(demos).dropna(axis=1, how="all"), mdp, **reading)
        elif self.demos is not None:
            # Only choices are scored, so it does not matter where a last action led.
            reading |= {"first_step": fitted.demos.first_step, "last_action": "cut", **self.tables.of_demos()}
            demos = as_read = jb.read_demonstrations(self.demos, mdp, **reading, **checks).timed_like(fitted.demos)
            if not demos.n_decisions:
                raise jb.InputError(f"{self.demos}: there are no decisions to score")
        if self.preferences is not None and self.segments is not None:
            keep = _kinds(fitted, fitted.preferences or fitted.demos.table)
            judged = jb.read_preferences(self.preferences, self.segments, mdp, keep=keep, **checks)
            judged = judged.timed_like(fitted.preferences)
        columns.require_used()
        read = (self.demos or self.choices, as_read), (self.preferences, judged)
        return Scored(posterior, demos, judged, options.skipped_rows(*read) if self.tables.skip_invalid else None)

    def _other_world(self, fitted: jb.Problem, checks: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Any world, decisions and features that come with the data, in place of the fitted ones."""
        use, discount = [*fitted.reward_parameters], fitted.mdp.discount
        if self.links is not None:
            world, features = jb.read_links(self.links, discount, nodes=self.nodes, use=use, columns=checks["columns"])
            return world, None, features
        if self.choices is None:
            return self.transitions, None, self.features
        if fitted.reward is None or fitted.reward_on != "pair":
            raise jb.InputError("--choices needs a run whose features are on actions, as those of choices are")
        constants, keep = fitted.mdp.action_names, _kinds(fitted, fitted.demos.table)
        world, demos, features = jb.read_choices(self.choices, use=use, constants=constants, keep=keep, **checks)
        return dataclasses.replace(world, discount=discount), demos, features


def _kinds(fitted: jb.Problem, data: Any) -> dict[str, Any]:
    """Each condition and time is read as it was for the fit."""
    columns = data.columns or ({} if fitted.preferences is None else fitted.preferences.columns)
    names = *fitted.columns, *fitted.expert.columns
    return {name: "numeric" if name not in columns or columns[name].dtype.kind == "f" else "factor" for name in names}
