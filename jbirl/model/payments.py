"""Which row of a table pays for each move of each task."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.mdp.glued import Glued
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import SHARED, Positions, TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.model.rewards import Features, Gathered, Linear, OneAState, RewardMap, paid_on, reward_map_in

NOTHING = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Payments:
    tasks: Tasks
    table: TaskTable
    on: RewardOn

    @staticmethod
    def of(tasks: Tasks, table: TaskTable, reward_on: RewardOn, kind: str, *, may_forbid: bool = False) -> Payments:
        """Refuses a task that lacks a row. What no task uses becomes 0. If it `may_forbid`, a pair may pay −inf."""
        table = table.for_tasks(tasks)
        on = paid_on(table, reward_on)
        used, gap = _used_rows(tasks, table, kind)
        for name, numbers in zip(table.columns, table.values.T, strict=True):
            infinite = np.isposinf(numbers) if may_forbid and table.on_pairs else np.isinf(numbers)
            for faulty, cause in ((np.isnan(numbers), "is missing"), (infinite, "is not a finite number")):
                within = tasks.in_task(table.task[np.argmax(faulty & used)]) if faulty.any() else ""
                table.origin.refuse(faulty & used, f"the value of {name!r}{within} {cause}")
        if gap is not None:
            raise table.origin.error(gap)
        values = np.where(used[:, None] | np.isfinite(table.values), table.values, 0.0)
        return Payments(tasks, dataclasses.replace(table, values=values), on)

    def for_moves(self, task: Positions, state: Positions, action: Positions, next_state: Positions) -> Positions:
        return self.table.rows(task, next_state if self.on == "arrival" else state, action, next_state)

    def for_pairs(self, task: Positions, pair: Positions) -> Positions:
        """Where moves are certain."""
        pairs = self.tasks.pairs
        return self.for_moves(task, pairs.state[pair], pairs.action[pair], self.tasks.outcomes.next_state[pair])

    def for_ends(self, task: Positions, state: Positions) -> Positions:
        """The row that a terminal state is worth, or `NOTHING`."""
        return self.table.rows(task, state) if self.on == "occupying" else np.full(len(state), NOTHING)

    def values_in(self, glued: Glued) -> Float[np.ndarray, "states *actions columns"]:
        """The table as `glued` takes it. What depends on the next state is averaged over it."""
        mdp, values = glued.mdp, self.table.values
        if self.on != "pair":
            return values[self.table.rows(*glued.places)]
        state, column, _, probability = mdp.transitions
        dense = np.zeros((*mdp.legal.shape, values.shape[1]))
        np.add.at(dense, (state, column), probability[:, None] * values[self.for_moves(*glued.moves())])
        return dense

    def features_in(self, glued: Glued) -> Features:
        by_transition = None if self.table.next_state is None else self.table.values[self.for_moves(*glued.moves())]
        return Features(self.values_in(glued), self.table.columns, by_transition)

    def rows_in(self, glued: Glued) -> Positions:
        """The row of each state or pair of `glued`, for a table that does not depend on the next state."""
        if self.on != "pair":
            return self.table.rows(*glued.places)
        rows = np.zeros(glued.mdp.legal.shape, int)
        rows[glued.mdp.transitions[:2]] = self.for_moves(*glued.moves())
        return rows


class RewardModel(NamedTuple):
    """From the weights to the reward of one world, or with tasks to that of each row of the `payments`."""

    map: RewardMap
    names: Labels
    payments: Payments | None
    feature_sd: Float[np.ndarray, " weights"] | None

    @staticmethod
    def of(world: MDP | Tasks, given: MDP | Tasks, reward: Any, on: RewardOn) -> RewardModel:
        """A function's arrays are over the `given` world."""
        if isinstance(reward, TaskTable):
            table = (payments := Payments.of(Tasks.of(world), reward, on, "features")).table
            return RewardModel(Linear(table.values), table.columns, payments, table.values.std(axis=0))
        names = world.states if reward is None else reward.names
        if isinstance(world, MDP):
            found = RewardModel(reward_map_in(world, reward), names, None, None)
            if not isinstance(reward, Features):
                return found
            return found._replace(
                feature_sd=(reward.values[world.legal] if on == "pair" else reward.values).std(axis=0)
            )
        if len(shape := (world.n_states,) if reward is None else reward.shape) not in (1, 2):
            raise InputError(f"a reward function must give an array [states] or [states, actions], got {shape}")
        entries = shared_table(given, np.arange(np.prod(shape)).reshape(*shape, 1), Labels(["entry"]))
        by_row = OneAState() if reward is None else Gathered(reward, entries.values[:, 0].astype(np.int32), names)
        return RewardModel(by_row, names, Payments.of(world, entries, on, "rewards"), None)


def features_table(world: MDP | Tasks, features: Features) -> TaskTable:
    if features.by_transition is None:
        return shared_table(world, features.values, features.names)
    return TaskTable(
        features.names, features.by_transition, Labels(), world.states, world.action_names, *world.listed_moves[1:]
    )


def shared_table(world: MDP | Tasks, values: Float[np.ndarray, "states ... columns"], columns: Labels) -> TaskTable:
    """From a dense table [states], [states, actions] or [states, actions, next states], which all tasks share."""
    tasks, full = Tasks.of(world), (world.n_states, world.n_actions, world.n_states)
    if values.ndim < 2 or values.shape[:-1] != full[: values.ndim - 1]:
        raise InputError(f"the reward must have the shape {full[:1]} or {full[:2]}, got {values.shape[:-1]}")
    keys: Any = [np.arange(world.n_states)]
    cells = keys
    if values.ndim > 2:
        pair, next_state, _ = tasks.outcomes
        moves = tasks.pairs.state[pair], tasks.pairs.action[pair], next_state
        keys = cells = list(np.unique(moves[: values.ndim - 1], axis=1))
        if isinstance(world, MDP):
            cells = [keys[0], world.column_of(keys[0], keys[1]), *keys[2:]]
    return TaskTable(columns, values[tuple(cells)], Labels(), tasks.states, tasks.actions, 0 * keys[0] + SHARED, *keys)


def _used_rows(tasks: Tasks, table: TaskTable, kind: str) -> tuple[Bool[np.ndarray, " rows"], str | None]:
    """And what a task lacks, if one does. The world's shared rows are looked up again only for tasks that differ."""
    pair, next_state, _ = tasks.outcomes
    if table.on_pairs:
        task, *keys = tasks.pairs.task[pair], tasks.pairs.state[pair], tasks.pairs.action[pair], next_state
    else:
        task, *keys = tasks.named_places
    rows, is_shared, used = table.rows(task, *keys), task == SHARED, np.zeros(len(table.state), bool)
    used[rows[rows >= 0]] = True

    def gap(one: int, missing: Positions) -> str:
        places = list(dict.fromkeys(table.describe_place(*(key[at] for key in keys)) for at in missing))
        cause = f"there is no row for {places[0]}" + f" and {len(places) - 1:,} more" * (len(places) > 1)
        return f"task {tasks.names[one]!r} lacks {kind}: {cause}" if tasks.are_named else cause

    if len(own := np.flatnonzero((rows < 0) & ~is_shared)):
        return used, gap(task[own[0]], own[task[own] == task[own[0]]])
    lacking, shared = np.flatnonzero((rows < 0) & is_shared), np.flatnonzero(is_shared)
    for one, has_own in enumerate(table.has_own_rows(np.arange(len(tasks)))):
        if not len(items := shared if has_own else lacking):
            continue
        if table.on_pairs:
            items = items[tasks.pair_of(np.full(len(items), one), keys[0][items], keys[1][items]) == pair[items]]
        found = table.rows(np.full(len(items), one), *(key[items] for key in keys))
        if (found < 0).any():
            return used, gap(one, items[found < 0])
        used[found] = True
    return used, None
