"""A problem over tasks: on the linear path if it can be, and otherwise with its tasks glued or in turns."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float

from jbirl.digest import digest
from jbirl.errors import InputError
from jbirl.labels import Labels
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.likelihood import Likelihood
from jbirl.model.problem import Parameters, Problem
from jbirl.model.rewards import Features, Gathered, Linear, OneAState, RewardFunction
from jbirl.tasks.demonstrations import TaskDemonstrations
from jbirl.tasks.glued import Glued
from jbirl.tasks.names import require_known_tasks, require_used_tasks
from jbirl.tasks.rewards import Payments, features_table, shared_table
from jbirl.tasks.table import Positions, TaskTable
from jbirl.tasks.tasks import Tasks
from jbirl.tasks.turns import Turns

if TYPE_CHECKING:
    from jbirl.routes.likelihood import Trips


@jax.tree_util.register_static
class TaskProblem(Problem):
    """What `Problem` makes of tasks. Its `reward_map` gives the reward of each row of `payments`."""

    mdp: Tasks  # type: ignore[assignment]
    demos: TaskDemonstrations  # type: ignore[assignment]

    _worlds = MDP, Tasks
    _demonstrations = Demonstrations, TaskDemonstrations

    def _take_data(self, mdp: MDP | Tasks, demos: Any) -> None:
        self._given = mdp
        if isinstance(demos, TaskDemonstrations):
            self.mdp = demos.in_world(mdp)
        else:
            self.mdp = Tasks.of(mdp)
        if self.mdp.origin is not None:
            self.mdp = dataclasses.replace(self.mdp, origin=None)
        if self.preferences is not None:
            named = self.preferences.tasks
            self.mdp = self.mdp.with_goals(named) if self.mdp.by_goal else self.mdp.with_names(named)
            self.preferences = self.preferences.in_tasks(self.mdp)
        self.demos = self.decisions = in_tasks(self.mdp, demos)  # type: ignore[assignment]

    def _take_reward(self, reward: Any, reward_on: RewardOn) -> None:
        tasks = self.mdp
        if isinstance(reward, Features):
            reward = features_table(self._given, reward)
        self.reward = reward
        tables = [table for table in (reward, tasks.layout) if isinstance(table, TaskTable)]
        if isinstance(self._given, Tasks) and self._given.origin is not None:
            require_used_tasks(self._given, tasks, self.used, tables)
            self._given = dataclasses.replace(self._given, origin=None)
        for table in tables:
            require_known_tasks(tasks, table)
        if isinstance(reward, TaskTable):
            self.payments = Payments.of(tasks, reward, reward_on, "features")
            self.reward_map, self.reward_parameters = Linear(self.payments.table.values), reward.columns
        elif reward is None or isinstance(reward, RewardFunction):
            shape = (tasks.n_states,) if reward is None else reward.shape
            if len(shape) not in (1, 2):
                raise InputError(f"a reward function must give an array [states] or [states, actions], got {shape}")
            entries = shared_table(self._given, np.arange(np.prod(shape)).reshape(*shape, 1), Labels(["entry"]))
            self.payments = Payments.of(tasks, entries, reward_on, "rewards")
            self.reward_parameters = tasks.states if reward is None else reward.names
            index = entries.values[:, 0].astype(np.int32)
            self.reward_map = OneAState() if reward is None else Gathered(reward, index, reward.names)
        else:
            raise InputError(f"the reward must be jbirl.Features or jbirl.RewardFunction, got {type(reward).__name__}")
        self.reward_on = self.payments.on

    def _check_decisions(self) -> None:
        # Each form refuses the decisions that it cannot explain.
        _ = self.trips or self.fastest_form

    @property
    def _world(self) -> MDP | Tasks:
        return self._given if isinstance(self.reward, RewardFunction) else self.mdp

    @property
    def used(self) -> Positions:
        """The tasks that have a decision or a segment."""
        return np.union1d(
            self.demos.used, self.demos.used if self.preferences is None else self.preferences.segments.task
        )

    def in_task(self, name: Any = None) -> Problem:
        """The same parameters in one task's world, with its demonstrations alone."""
        tasks = self.mdp
        if name is not None and tasks.by_goal and tasks.names.find(str(name)) < 0:
            return self.with_demos(self.demos.moved_to(tasks.with_goals([name]))).in_task(name)
        glued = Glued.alone(tasks, tasks.position(name))
        return self.on(glued, self.demos.on(glued))

    def on(self, glued: Glued, demos: Demonstrations, stand_in: Positions | None = None) -> Problem:
        reward: Features | RewardFunction | None = None
        if isinstance(self.reward, TaskTable):
            reward = self.payments.features_in(glued)
        elif self.reward is not None or glued.mdp.states != self.mdp.states:
            reward = Gathered(self.reward_map, self.payments.rows_in(glued), self.reward_parameters)
        model: dict[str, Any] = self.model | {
            "beliefs": None if self.dynamics is None else self.dynamics.at(glued.outcomes)
        }
        preferences = None if self.preferences is None else self.preferences.on(glued, stand_in)
        return Problem(glued.mdp, demos, **model, reward=reward, preferences=preferences)

    @functools.cached_property
    def trips(self) -> Trips | None:
        """None off the linear path."""
        suits = self.mdp.are_routes and self.expert.soft and self.has_choices_alone
        if not (suits and self.demos.n_decisions and self.demos.has_all_actions):
            return None
        from jbirl.routes.likelihood import Trips

        return Trips(self.payments, self.demos, has_lapses="lapse" in self.space)

    @functools.cached_property
    def fastest_form(self) -> Problem:
        return self if self.trips is not None else Turns.of(self, self._stand_in) or self.general_form

    @functools.cached_property
    def general_form(self) -> Problem:
        """Only tasks with data are glued."""
        used = np.unique(self._stand_in[self.used])
        glued = Glued.of(self.mdp, used if len(used) else self.mdp.pairs.task[-1:].clip(0))
        return self.on(glued, self.demos.on(glued, self._stand_in), self._stand_in)

    @functools.cached_property
    def _stand_in(self) -> Positions:
        """Tasks with no rows of their own are solved once, as the first of them."""
        used, stand_in = self.used, np.arange(len(self.mdp))
        plain = used[~(self.mdp.has_own_rows(used) | self.payments.table.has_own_rows(used))]
        stand_in[plain] = plain[:1]
        return stand_in

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        if self.trips is None:
            return self.fastest_form.likelihood
        from jbirl.routes.likelihood import RouteLikelihood

        return RouteLikelihood(None, self.space, self.reward_map, (), self.reward_on, True, trips=self.trips)  # type: ignore[arg-type]

    @property
    def has_map(self) -> bool:
        return self.mdp.layout is not None

    @property
    def is_linear(self) -> bool:
        return self.trips is not None

    @property
    def feature_sd(self) -> Float[np.ndarray, " weights"] | None:
        return self.payments.table.values.std(axis=0) if isinstance(self.reward, TaskTable) else None

    def reward_of(self, theta: Parameters) -> Any:
        raise InputError("each task has its own reward: use problem.in_task(name).reward_of(theta)")

    def expert_policy(self, theta: Parameters) -> Any:
        raise InputError("each task has its own policy: use problem.in_task(name).expert_policy(theta)")

    def pointwise_log_likelihood(self, theta: Parameters) -> Any:
        """The log probability of each distinct observation, by task, state and action."""
        glued = Glued.of(self.mdp, self.used)
        return self.on(glued, self.demos.on(glued)).pointwise_log_likelihood(theta)

    @property
    def _reward_fingerprint(self) -> str:
        if isinstance(self.reward, TaskTable):
            return digest(self.reward_on, self.payments.table.fingerprint)
        return super()._reward_fingerprint


def in_tasks(tasks: Tasks, demos: Demonstrations | TaskDemonstrations | None) -> TaskDemonstrations:
    if isinstance(demos, TaskDemonstrations):
        return demos.moved_to(tasks)
    if demos is not None and len(tasks) > 1:
        raise InputError(f"there are {len(tasks):,} tasks, so the demonstrations must name theirs")
    return TaskDemonstrations.of(tasks, {} if demos is None else {None: demos})


def has_tasks(mdp: object, demos: object, reward: object) -> bool:
    return isinstance(mdp, Tasks) or isinstance(demos, TaskDemonstrations) or isinstance(reward, TaskTable)


def as_tasks(problem: Problem) -> TaskProblem:
    """A problem in one world as one with a single task."""
    if isinstance(problem := problem.pooled, TaskProblem):
        return problem
    return TaskProblem(
        problem.mdp, problem.demos, reward=problem.reward, preferences=problem.preferences, **problem.model
    )
