"""The weights of an agent's outcomes are the reward's last parameters.

Each is a feature that is 0 all over the world, since it is the demonstrations that say what a decision paid. So priors,
subjects, tasks and saved runs treat it as they do any other weight.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.model.rewards import Features, RewardFunction

Reward = Features | TaskTable | RewardFunction | None


def with_outcomes(reward: Reward, world: MDP | Tasks, outcomes: tuple[str, ...]) -> Reward:
    """With no `reward` but the outcomes, the world itself pays nothing."""
    if not outcomes:
        return reward
    if reward is None:
        return Features(np.zeros((world.n_states, len(outcomes))), outcomes)
    reward = reward.in_world(world) if isinstance(reward, Features) else reward
    names = reward.columns if isinstance(reward, TaskTable) else reward.names
    if tuple(names)[-len(outcomes) :] == outcomes and _ends_in_zeros(reward, len(outcomes)):
        return reward
    for name in filter(set(names).__contains__, outcomes):
        raise InputError(f"{name!r} names both an outcome and a feature; rename one, since each has its own weight")

    def widened(values: Any) -> Any:
        return values if values is None else np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, len(outcomes))])

    if isinstance(reward, TaskTable):
        return dataclasses.replace(reward, columns=Labels((*names, *outcomes)), values=widened(reward.values))
    if isinstance(reward, Features):
        return Features(widened(reward.values), (*names, *outcomes), widened(reward.by_transition))
    return RewardFunction(lambda weights: reward(weights[: len(names)]), (*names, *outcomes))


def _ends_in_zeros(reward: Features | TaskTable | RewardFunction, count: int) -> bool:
    """As one does that has been through `with_outcomes` before."""
    tables = () if isinstance(reward, RewardFunction) else (reward.values, getattr(reward, "by_transition", None))
    return not any(table[..., -count:].any() for table in tables if table is not None)
