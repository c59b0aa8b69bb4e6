"""From the groups of options to a `Problem`, for `fit` and `estimate`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.fitting import INFERRED_WORLD, SKIPPED
from jbirl.cli.grouping import Group
from jbirl.cli.groups.evidence import Evidence
from jbirl.cli.groups.expert import Expert, require_no_settings
from jbirl.cli.groups.reward import Reward
from jbirl.cli.groups.subjects import Subjects
from jbirl.cli.groups.world import World


class Study(NamedTuple):
    problem: jb.Problem
    inputs: list[Path]
    """The files that were read, which no output may replace."""
    tables: dict[str, Any]
    """What the reading has to show, by the name of its file."""

    def write_tables(self, scratch: Path, out: Path) -> None:
        """Into `scratch`, from which they go to `out`."""
        for name, table in self.tables.items():
            jb.write_table(table, scratch / name)
        if INFERRED_WORLD in self.tables:
            print(f"The world came from the log. Check {out / INFERRED_WORLD}, mend it, and pass it as --transitions.")
        if count := len(self.tables.get(SKIPPED, ())):
            print(f"Rows skipped: {count:,}. {out / SKIPPED} lists them with their causes.")


@dataclasses.dataclass
class ModelOptions(Group):
    """All that states a model. A command that takes this has every option of its groups."""

    world: World
    evidence: Evidence
    reward: Reward
    expert: Expert
    subjects: Subjects

    def read(self, **arguments: Any) -> Study:
        """`arguments` of `jb.Problem` take the place of those that the options give."""
        world, evidence, agent = self.world, self.evidence, self.expert.agent()
        model = {"expert": agent, **world.arguments(), **evidence.arguments(), **self.reward.arguments()}
        if evidence.demos is None:
            require_no_settings(agent)
        columns, tables = options.columns(evidence.column, evidence.encoding), {}
        checks: dict[str, Any] = {"columns": columns, "skip_invalid": evidence.skip_invalid}
        reading = {"goal": world.goal, "last_action": evidence.last_action, "expert": agent, **checks}
        if world.is_given:
            mdp = world.read(columns)
            demos = None if evidence.demos is None else jb.read_demonstrations(evidence.demos, mdp, **reading)
        else:
            reading |= {"segments": evidence.segments, "horizon": world.horizon, "offered": world.offered}
            mdp, demos, tables[INFERRED_WORLD] = jb.read_world_of_log(evidence.demos, world.own_discount, **reading)
        if world.layout is not None:
            mdp = jb.read_layout(world.layout, mdp, columns=columns)
        if evidence.preferences is not None and evidence.segments is not None:
            if world.goal is not None and demos is None:
                # With no demonstrations to make the tasks, the segments do.
                mdp = dataclasses.replace(jb.Tasks.of(mdp).with_goals([]), by_goal=True)
            place = demos.mdp if isinstance(demos, jb.TaskDemonstrations) else mdp
            model["preferences"] = jb.read_preferences(evidence.preferences, evidence.segments, place, **checks)
        if evidence.skip_invalid:
            read = (evidence.demos, demos), (evidence.preferences, model.get("preferences"))
            tables[SKIPPED] = options.skipped_rows(*read)
        if self.reward.features is not None:
            model["reward"] = jb.read_features(self.reward.features, mdp, columns=columns)
        model |= self.subjects.arguments(columns)
        columns.require_used()
        return Study(jb.Problem(mdp, demos, **options.given(model | arguments)), self.files, tables)
