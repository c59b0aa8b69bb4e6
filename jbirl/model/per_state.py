"""A reward for each state on top of that of the features: one more feature for each, which is 1 there alone."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.wording import either
from jbirl.mdp.history import own_states
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.model.rewards import Features

MAX_CELLS = 25_000_000


def states_paid(world: MDP | Tasks | TaskTable) -> tuple[Labels, Int[np.ndarray, " states"]]:
    """The states that each get a reward, and which of them each of the world's is."""
    return own_states(world.states)


def with_states(world: MDP | Tasks, reward: Any, on: RewardOn) -> Features | TaskTable:
    option = either("per_state", "--per-state")
    if not isinstance(reward, Features | TaskTable):
        raise InputError(
            f"{option} adds a reward for each state to that of features, and there are none. "
            f"Without features each state has one already, whose prior is {either('prior', '--prior')}"
        )
    own = reward.columns if isinstance(reward, TaskTable) else reward.names
    states, paid_as = states_paid(reward if isinstance(reward, TaskTable) else world)
    for name in (name for name in own if name in states.positions):
        raise InputError(f"{option} names a parameter after each state, and {name!r} is also a feature; rename it")
    on_moves = getattr(reward, "by_transition", None)
    rows = reward.values.size // len(own) + (0 if on_moves is None else len(on_moves))
    limits.require_within(rows * len(states), MAX_CELLS, "rows of features × states", option)
    if isinstance(reward, Features):
        return with_indicators(world, reward.in_world(world), states)
    paid = reward.next_state if on == "arrival" and reward.next_state is not None else reward.state
    values = _joined(reward.values, paid_as[paid], len(states))
    return dataclasses.replace(reward, columns=Labels([*own, *states]), values=values)


def with_indicators(world: MDP | Tasks, features: Features, states: Labels) -> Features:
    """With a column for each of `states`, which must include the world's."""
    if len(features.values) != world.n_states:
        raise InputError(f"expected features for {world.n_states:,} states, got {len(features.values):,}")
    own, paid_as = states_paid(world)
    column, on_moves = np.array([states.positions[state] for state in own])[paid_as], features.by_transition
    values = _joined(features.values, column.reshape(-1, *[1] * (features.values.ndim - 2)), len(states))
    on_moves = None if on_moves is None else _joined(on_moves, column[world.listed_moves.state], len(states))
    return Features(values, [*features.names, *states], on_moves)


def has_states(names: Labels, states: Labels) -> bool:
    """Whether these weights are some features' and then the states' own."""
    return len(names) > len(states) and names[-len(states) :] == states


def _joined(values: Float[np.ndarray, "*rows features"], column: Int[np.ndarray, "*rows"], count: int) -> np.ndarray:
    indicators = np.broadcast_to(column[..., None] == np.arange(count), (*values.shape[:-1], count))
    return np.concatenate([values, indicators], axis=-1)
