"""A model whose reward depends on the last state or action, as one in the wider world that remembers it."""

from __future__ import annotations

from typing import Any

from jbirl.core.errors import InputError
from jbirl.data.history import remembering, remembering_segments
from jbirl.mdp.glued import Glued
from jbirl.mdp.history import with_history
from jbirl.mdp.mdp import MDP
from jbirl.mdp.states import history_of
from jbirl.mdp.task_table import TaskTable
from jbirl.model.agents.agent import Agent
from jbirl.model.payments import Payments


def with_any_history(world: Any, demos: Any, reward: Any, preferences: Any) -> tuple[Any, Any, Any, Any]:
    """The same parts, in the wider world if the features or the world have a history."""
    if isinstance(reward, TaskTable) and (column := history_of(reward.states)) is not None:
        world = with_history(world, column)
        if isinstance(world, MDP) and not reward.tasks:
            glued = Glued.itself(world)
            reward = Payments.of(glued.tasks, reward, "occupying", "features").features_in(glued)
    return world, remembering(demos, world), reward, remembering_segments(preferences, world)


def require_planning(world: Any, expert: Agent, evidence: tuple[Any, ...]) -> None:
    """A learner's table and a user's evidence are by the user's own states, which the wider world would split."""
    if (column := history_of(world.states)) is None:
        return
    if expert.remembers:
        raise InputError(f"a reward that depends on the {column} is planned with, and {expert.name} learns instead")
    for kind in (kind for kind in evidence if kind.states):
        raise InputError(f"the reward depends on the {column}, and the states of {kind.name} do not say what that was")
