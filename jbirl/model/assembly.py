"""Bringing a model's parts to one footing: one world or one set of tasks, and each prior with the part it is for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jbirl.core.errors import InputError
from jbirl.core.labels import as_label
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.data.task_demonstrations import TaskDemonstrations, in_tasks
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import Positions, TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.model.evidence.own import Evidence
from jbirl.model.history import with_any_history
from jbirl.model.parameters.declared import Parametric, Setting
from jbirl.model.parameters.learned_prior import Prior
from jbirl.model.parameters.prior_text import is_prior
from jbirl.model.payments import features_table
from jbirl.model.rewards import Features
from jbirl.model.task_names import require_alike_throughout, require_named_alike, require_worlds


def in_common_world(
    given: MDP | Tasks,
    demos: Demonstrations | TaskDemonstrations | None,
    reward: Any,
    preferences: Preferences | None,
    evidence: tuple[Evidence, ...],
    *,
    as_tasks: bool = False,
) -> dict[str, Any]:
    """These fields of a `Model`. If any part has tasks, the world and each part get all that the data name."""
    given, demos, reward, preferences = with_any_history(given, demos, reward, preferences)
    require_alike_throughout(demos, preferences, evidence)
    evidence = tuple(one.counting_from(None if demos is None else demos.first_step) for one in evidence)
    named = [one.labels("task") for one in evidence] + ([] if preferences is None else [preferences.tasks])
    as_tasks |= any(named) or any(
        isinstance(one, Tasks | TaskDemonstrations | TaskTable) for one in (given, demos, reward)
    )
    reward = reward.in_world(given) if isinstance(reward, Features) else reward
    parts = {"given": given, "mdp": given, "reward": reward, "preferences": preferences, "evidence": evidence}
    if not as_tasks:
        assert isinstance(given, MDP)
        return parts | {"demos": Demonstrations.none(given) if demos is None else demos}
    tasks = demos.in_world(given) if isinstance(demos, TaskDemonstrations) else Tasks.of(given)
    tasks = _without_origin(tasks)
    for names in named:
        tasks = tasks.with_goals(names) if tasks.by_goal else tasks.with_names(names)
    require_worlds(tasks, evidence)
    demos, preferences = in_tasks(tasks, demos), preferences and preferences.in_tasks(tasks)
    reward = features_table(given, reward) if isinstance(reward, Features) else reward
    require_named_alike(given, tasks, used_tasks(tasks, demos, preferences, evidence), reward)
    return parts | {
        "given": _without_origin(given),
        "mdp": tasks,
        "demos": demos,
        "reward": reward,
        "preferences": preferences,
    }


def used_tasks(
    tasks: Tasks, demos: TaskDemonstrations, preferences: Preferences | None, evidence: tuple[Evidence, ...]
) -> Positions:
    named = [tasks.names.find(task) for one in evidence for task in one.labels("task")]
    judged: Any = [] if preferences is None else preferences.segments.task
    return np.unique(np.concatenate([demos.used, judged, named])).astype(int)


def _without_origin(world: Any) -> Any:
    """Its tasks' names are checked only against the first data that it meets."""
    return world if getattr(world, "origin", None) is None else dataclasses.replace(world, origin=None)


class NamedPriors:
    """A user's mapping from names to priors, out of which each part of a model takes those of its own parameters.

    A weight of the reward keeps its name from all of them.
    """

    def __init__(self, prior: Any, weights: Any) -> None:
        self.is_mapping, self._weights = isinstance(prior, Mapping), set(weights)
        entries = prior.items() if self.is_mapping else [(None, prior)]
        self._priors = {None if name is None else as_label(name): one for name, one in entries}

    def take(self, name: str, setting: Setting, default: Setting) -> Setting:
        if name in self._weights or name not in self._priors:
            return setting
        if setting is not default and (is_prior(setting) or is_prior(default) or setting != default):
            raise InputError(f"{name} is given twice: among the priors, and as a setting of its own")
        return self._priors.pop(name)

    def applied_to(self, part: Any) -> Any:
        assert isinstance(part, Parametric)
        taken = {name: self.take(name, getattr(part, name), one.default) for name, one in part.declared.items()}
        return part if all(one is getattr(part, name) for name, one in taken.items()) else part.at(taken)

    def rest(self) -> Any:
        """What no part took, with any prior that learns given those of its own parameters."""
        if isinstance(learned := self._priors.get(None), Prior):
            self._priors[None] = self.applied_to(learned)
        return (self._priors or None) if self.is_mapping else self._priors[None]


def at_discount(mdp: Any, discount: Setting, highest: float) -> Any:
    """The world whose own discount chooses the right solver."""
    if is_prior(discount):
        return dataclasses.replace(mdp, discount=highest) if mdp.discount == 1 else mdp
    return mdp if discount == mdp.discount else dataclasses.replace(mdp, discount=float(discount))
