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
from jbirl.cli.groups.learner import Learner
from jbirl.cli.groups.reward import Reward
from jbirl.cli.groups.subjects import Subjects
from jbirl.cli.groups.tables import Tables
from jbirl.cli.groups.variation import Variation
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
    tables: Tables
    reward: Reward
    expert: Expert
    learner: Learner
    subjects: Subjects
    variation: Variation

    def __post_init__(self) -> None:
        world, reward, choices = self.world, self.reward, self.evidence.choices
        if choices is not None:
            unneeded = [name for name in vars(world) if name != "discount"]
            world.refuse("has no meaning with --choices, which need no world", *unneeded)
            if isinstance(world.setting("discount"), str):
                raise jb.InputError("single choices say nothing of a discount, so leave out --discount")
        else:
            reward.refuse("has no meaning without --choices FILE", "constants")
        if self.evidence.demos is None:
            self.tables.require_no_demos()
        if len(sources := self._sources_of_features) > 1:
            raise jb.InputError(f"{' and '.join(sources)} each give the features, so put them all in one")
        if not sources:
            reward.refuse("has no meaning without --features, --links or --choices", "use")

    @property
    def _sources_of_features(self) -> list[str]:
        files = {"--features": self.reward.features, "--links": self.world.links, "--choices": self.evidence.choices}
        return list(options.given(files))

    def read(self, **arguments: Any) -> Study:
        """`arguments` of `jb.Problem` take the place of those that the options give."""
        # Only here, since `estimate` needs no prior and supplies one first.
        for source in self._sources_of_features:
            self.reward.require_prior(source)
        world, evidence, agent = self.world, self.evidence, self.expert.agent(**self.learner.arguments())
        model = {"expert": agent, **world.arguments(), **evidence.arguments(), **self.reward.arguments()}
        if evidence.demos is None and evidence.choices is None:
            require_no_settings(agent)
        checks: dict[str, Any] = self.tables.checks() | {"keep": self.variation.keep(self.subjects.kinds)}
        columns, (mdp, demos, model["reward"], tables) = checks["columns"], self._decisions(agent, checks)
        if world.layout is not None:
            mdp = jb.read_layout(world.layout, mdp, columns=columns)
        if evidence.preferences is not None and evidence.segments is not None:
            if world.goal is not None and demos is None:
                # With no demonstrations to make the tasks, the segments do.
                mdp = dataclasses.replace(jb.Tasks.of(mdp).with_goals([]), by_goal=True)
            place = demos.mdp if isinstance(demos, jb.TaskDemonstrations) else mdp
            model["preferences"] = jb.read_preferences(evidence.preferences, evidence.segments, place, **checks)
        if self.tables.skip_invalid:
            read = (evidence.demos or evidence.choices, demos), (evidence.preferences, model.get("preferences"))
            tables[SKIPPED] = options.skipped_rows(*read)
        if self.reward.features is not None:
            model["reward"] = jb.read_features(self.reward.features, mdp, use=self.reward.use, columns=columns)
        model |= self.subjects.arguments(columns, self.variation.conditions) | self.variation.arguments()
        columns.require_used()
        return Study(jb.Problem(mdp, demos, **options.given(model | arguments)), self.files, tables)

    def _decisions(self, agent: jb.Agent, checks: dict[str, Any]) -> tuple[Any, Any, Any, dict[str, Any]]:
        """The world, the decisions in it, any features that come with those, and the tables to write."""
        world, evidence, reward = self.world, self.evidence, self.reward
        if evidence.choices is not None:
            if agent.remembers:
                raise jb.InputError(f"{agent.name} learns from trial to trial, so give --demos in place of --choices")
            checks = checks | {"keep": checks["keep"] | dict.fromkeys(agent.columns, "numeric")}
            return *jb.read_choices(evidence.choices, use=reward.use, constants=reward.constants, **checks), {}
        reading: dict[str, Any] = {"goal": world.goal, "last_action": evidence.last_action, "expert": agent}
        reading |= checks | self.tables.of_demos()
        if world.is_given:
            mdp, features = world.read(reward.use, checks["columns"])
            demos = None if evidence.demos is None else jb.read_demonstrations(evidence.demos, mdp, **reading)
            return mdp, demos, features, {}
        reading |= {"segments": evidence.segments, "horizon": world.horizon, "offered": world.offered}
        mdp, demos, moves = jb.read_world_of_log(evidence.demos, world.own_discount, **reading)
        if moves is None and self.expert.expert in jb.EXPERTS and not (agent.outcomes or reward.features):
            raise jb.InputError(
                f"{evidence.demos}: with no column 'state' this is a bandit, whose arms need a reward: pass --outcome "
                "COLUMN to a learner, or --features FILE. If the states have another name, pass --column state=THEIRS"
            )
        return mdp, demos, None, options.given({INFERRED_WORLD: moves})
