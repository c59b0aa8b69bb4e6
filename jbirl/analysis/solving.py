"""Values and choices in many tasks under one reward, a batch of tasks at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.core.errors import InputError
from jbirl.core.labelled import aligned
from jbirl.core.labels import Labels
from jbirl.core.sparse import find
from jbirl.mdp.glued import Glued
from jbirl.mdp.history import history_apart
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.solvers import Reward
from jbirl.mdp.task_table import Positions, TaskTable
from jbirl.mdp.tasks import Places, Tasks
from jbirl.model.agents.planners import Expert
from jbirl.model.payments import Payments, shared_table
from jbirl.model.task_names import require_known_tasks, require_spelt_alike

if TYPE_CHECKING:
    import pandas as pd


class Solved(NamedTuple):
    """Some tasks' values. With a horizon there is a layer for each step, and one for when time is up."""

    payments: Payments
    places: Places
    values: Float[np.ndarray, "layers places"]
    action: Positions | None
    """The best at each layer and place, if the solver named it."""

    def q(self, task: Positions, state: Positions) -> tuple[Positions, Positions, Float[np.ndarray, " n"]]:
        """At these places, where there is no horizon: each option's place, its pair and its Q."""
        tasks, rewards = self.payments.tasks, self.payments.table.values[:, 0]
        place, pair = tasks.options(task, state)
        option, outcome = tasks.outcomes_of(pair)
        owner, next_state = place[option], tasks.outcomes.next_state[outcome]
        paid = rewards[self.payments.for_moves(task[owner], state[owner], tasks.pairs.action[pair[option]], next_state)]
        reached = find(tasks.key(*self.places), tasks.key(task[owner], next_state))
        ahead = self.values[0, reached]
        return place, pair, np.bincount(option, tasks.outcomes.probability[outcome] * (paid + tasks.discount * ahead))


def _solved_batches(payments: Payments, expert: Expert, chosen: Positions) -> Iterator[Solved]:
    """`payments` has the reward as its one column."""
    for batch in payments.tasks.batches(chosen):
        linear = solved_linearly(payments, expert.number("alpha"), batch) if expert.soft else None
        yield linear or _glued(payments, expert, batch)


def solved_linearly(payments: Payments, alpha: float, batch: Positions) -> Solved | None:
    """A soft expert's values. None also where values are infinite, since the general solver names the cycle."""
    if not (payments.tasks.are_routes and np.isfinite(payments.table.values).all()):
        return None
    from jbirl.fast.routes.values import RouteValues

    places = payments.tasks.places_of(batch)
    routes = RouteValues(payments, places, places, is_reused=False)
    if not payments.tasks.is_terminal(*places).any() or (sums := routes(alpha * payments.table.values[:, 0])) is None:
        return None
    return Solved(payments, places, sums.values[None] / alpha, None)


def _glued(payments: Payments, expert: Expert, batch: Positions) -> Solved:
    glued = Glued.of(payments.tasks, batch)
    mdp = glued.mdp.unrolled
    solution = expert.solve(mdp, payments.values_in(glued)[..., 0], reward_on=payments.on)
    if not solution.converged:
        raise InputError(f"the tasks could not be solved: the values may be {solution.error_bound:.3g} out")
    action = mdp.action_at(np.arange(mdp.n_states), solution.policy).reshape(-1, glued.mdp.n_states)
    return Solved(payments, glued.places, np.reshape(solution.values, action.shape), action)


def solve_tasks(
    world: MDP | Tasks,
    reward: TaskTable | Reward,
    expert: Expert,
    *,
    reward_on: RewardOn = "occupying",
    task: Any = None,
) -> pd.DataFrame:
    """`task, state, value, action`, and with a horizon `step`, for every task or for one.

    Where tasks share rows, the reward may name more of them.
    """
    import pandas as pd

    tasks = Tasks.of(world)
    if not isinstance(reward, TaskTable):
        axes = ("state", tasks.states), ("action", tasks.actions), ("state", tasks.states)
        reward = world.aligned(reward, "reward") if isinstance(world, MDP) else aligned(reward, "reward", *axes)
        reward = shared_table(world, np.asarray(reward, float)[..., None], Labels(["reward"]))
    elif tasks.n_shared and not tasks.by_goal:
        require_spelt_alike(tasks, reward)
        tasks = tasks.with_names(reward.tasks)
    else:
        require_known_tasks(tasks, reward)
    payments = Payments.of(tasks, reward, reward_on, "rewards", may_forbid=True)
    chosen, tables = np.arange(len(tasks)) if task is None else np.array([tasks.position(task)]), []
    for solved in _solved_batches(payments, expert, chosen):
        steps = tasks.horizon or 1
        action = _best_actions(solved) if solved.action is None else solved.action[:steps].ravel()
        columns = {"task": (np.tile(solved.places.task, steps), tasks.names)}
        columns |= {"state": (np.tile(solved.places.state, steps), tasks.states), "action": (action, tasks.actions)}
        table = pd.DataFrame(
            {name: pd.Categorical.from_codes(codes, list(labels)) for name, (codes, labels) in columns.items()}
        )
        table.insert(2, "value", solved.values[:steps].ravel())
        tables.append(table.assign(step=np.arange(steps).repeat(len(solved.places.task))) if tasks.horizon else table)
    table = pd.concat(tables, ignore_index=True).drop(columns=[] if tasks.are_named else ["task"])
    return history_apart(table, tasks.states)


def _best_actions(solved: Solved) -> Positions:
    place, pair, q = solved.q(*solved.places)
    best, action = np.full(len(solved.places.task), -np.inf), np.full(len(solved.places.task), -1)
    np.maximum.at(best, place, q)
    is_best = np.flatnonzero((q == best[place]) & (q > -np.inf))
    first = is_best[np.diff(place[is_best], prepend=-1) != 0]
    action[place[first]] = solved.payments.tasks.pairs.action[pair[first]]
    return action


def with_rewards(payments: Payments, rewards: Float[np.ndarray, " rows"]) -> Payments:
    table = dataclasses.replace(payments.table, columns=Labels(["reward"]), values=rewards[:, None])
    return Payments(payments.tasks, table, payments.on)
