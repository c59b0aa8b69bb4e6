"""Worlds, demonstrations, features, rewards and policies from CSV files or data frames."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jbirl import limits
from jbirl.errors import InputError, Origin
from jbirl.io import cells
from jbirl.io.clashes import explaining_clashes
from jbirl.io.episodes import timeline
from jbirl.io.tables import EMPTY, Schema, Source, Table, ambiguous, read_table, twins
from jbirl.io.task_readers import require_goals_as_tasks, task_column, task_table, tasks_of_goals, tasks_of_rows
from jbirl.labels import Labels
from jbirl.mdp.mdp import MDP, check_discount, is_mostly_illegal
from jbirl.mdp.policies import as_probabilities
from jbirl.model.demonstrations import UNSEEN, Demonstrations
from jbirl.tasks.demonstrations import TaskDemonstrations
from jbirl.tasks.glued import Glued
from jbirl.tasks.rewards import Payments
from jbirl.tasks.table import SHARED, TaskTable
from jbirl.tasks.tasks import GRID, NO_ACTION, POINTS, Pairs, Tasks

TRANSITIONS = Schema("transitions", ("state", "next_state"), ("task", "action", "probability"))
DEMONSTRATIONS = Schema(
    "demonstrations",
    ("state", "action"),
    ("subject", "task", "episode", "step", "next_state", "count"),
    dispensable=("action",),
)
FEATURES = Schema("features", ("state",), ("task", "action", "next_state"), open_ended=True)
REWARDS = Schema("rewards", ("state", "reward"), ("task", "action", "next_state"))
LAYOUT = Schema("layout", ("state",), ("task", *GRID, *POINTS))
POLICY = Schema("policy", ("state", "action", "probability"), ("step",))


def read_mdp(source: Source, discount: float, *, layout: Source | None = None, horizon: int | None = None) -> Any:
    """An `MDP` from `state, action, next_state, probability`, or from an edge list `state, next_state`.

    With a `task` column it gives `Tasks`. States and actions come in order of first appearance, or in numeric order if
    all are integers.
    """
    check_discount(discount)
    with explaining_clashes(source, TRANSITIONS, limits.MAX_TRANSITIONS):
        mdp = _world(read_table(source, TRANSITIONS, limits.MAX_TRANSITIONS), discount).with_horizon(horizon)
    return mdp if layout is None else read_layout(layout, mdp)


def _world(table: Table, discount: float) -> MDP | Tasks:
    is_edge_list = "action" not in table and "probability" not in table and len(table.rows) > 0
    if not is_edge_list:
        table.require(TRANSITIONS, "state", "action", "next_state", "probability")
    if not len(table.rows):
        raise table.origin.error("there are no transitions")
    names, task = task_column(table)
    may_be_empty = ("action", "next_state") if names else ()
    states, (state, next_state) = table.define("state", "next_state", allow_empty=may_be_empty)
    if is_edge_list:
        reached = np.unique(next_state[next_state != EMPTY])
        actions, probability = Labels(states[one] for one in reached), np.ones(len(state))
        action = np.where(next_state == EMPTY, NO_ACTION, np.searchsorted(reached, next_state))
        edge = ((task + 1) * np.int64(len(states)) + state) * (len(states) + 1) + next_state

        def repeated(row: int) -> str:
            reached = "" if next_state[row] == EMPTY else f", next_state {states[next_state[row]]!r}"
            return f"state {states[state[row]]!r}{reached} is listed twice"

        _refuse_repeats(table, edge, repeated)
    else:
        actions, (action,) = table.define("action", allow_empty=may_be_empty)
        probability = table.numbers["probability"]
        table.refuse((action != EMPTY) & (next_state == EMPTY), "the next_state is missing")
        moves = (next_state != EMPTY) & (next_state != state)
        table.refuse((action == EMPTY) & moves, "the action is missing, though the row has a next_state")
        _check_lookalikes(table, "action", actions, (action,), state)
    _check_lookalikes(table, "state", states, (state, next_state), action)
    origin = table.origin
    # Building the MDP is the peak of memory, and the table's own codes are no longer needed.
    del table
    if not names and not is_mostly_illegal(len(states), len(actions), len(state)):
        del task
        return MDP.from_sparse(
            state, action, next_state, probability, discount, states=states, actions=actions, origin=origin
        )
    tasks = Tasks.from_rows(
        names, states, actions, Pairs(task, state, action), next_state, probability, discount, origin
    )
    # One state with very many actions would pad all the others.
    if names or is_mostly_illegal(len(states), np.bincount(tasks.pairs.state).max(), len(state)):
        return tasks
    return tasks[None]


def read_layout(source: Source, mdp: MDP | Tasks) -> Any:
    """`mdp` with the cells of `state, row, column`, shifted to start at 0, or the points of `state, x, y`.

    Maps omit other states.
    """
    with explaining_clashes(source, LAYOUT, limits.MAX_STATES):
        table = read_table(source, LAYOUT, limits.MAX_STATES, mdp)
        has_points = all(name in table for name in POINTS) and not all(name in table for name in GRID)
        columns = POINTS if has_points else GRID
        table.require(LAYOUT, "state", *columns)
        if not len(table.rows):
            raise table.origin.error("there are no rows under the header")
        spots = task_table(dataclasses.replace(table, numbers={name: table.numbers[name] for name in columns}), mdp)
        for name, values in zip(columns, spots.values.T, strict=True):
            is_faulty = ~np.isfinite(values) | ((values != np.round(values)) & (not has_points))
            table.refuse(is_faulty, f"the {name} must be a {'finite' if has_points else 'whole'} number")
        if not has_points:
            spots = dataclasses.replace(spots, values=spots.values - spots.values.min(axis=0))
            _check_cells(table, spots)
    if isinstance(mdp, Tasks) or spots.tasks:
        return dataclasses.replace(Tasks.of(mdp), layout=spots)
    everywhere = np.full((mdp.n_states, 2), np.nan)
    everywhere[spots.state] = spots.values
    cells = np.nan_to_num(everywhere, nan=-1).astype(np.int32) if not has_points else None
    return dataclasses.replace(mdp, layout=cells, points=everywhere if has_points else None)


def _check_cells(table: Table, spots: TaskTable) -> None:
    height, width = (int(extent) + 1 for extent in spots.values.max(axis=0))
    limits.require_within(height * width, limits.MAX_PAIRS, "cells of the map", table.name)
    cell = (spots.values @ (width, 1)).astype(np.int64) + (spots.task + 1) * np.int64(height * width)

    def shared(row: int) -> str:
        first = spots.state[np.argmax(cell == cell[row])]
        return f"states {spots.states[first]!r} and {spots.states[spots.state[row]]!r} are on the same cell"

    _refuse_repeats(table, cell, shared)


def read_demonstrations(source: Source, mdp: MDP | Tasks, *, goal: Literal["last"] | None = None) -> Any:
    """From `state, action` and optionally `subject, task, episode, next_state`, and `step` or `count`.

    An episode may end on a bare state. A decision may lack its action, if its next state is known. With
    `goal="last"`, each state that an episode ends at makes a task, in which it is terminal. Where there are tasks, the
    result's `mdp` has them all.
    """
    if goal not in (None, "last"):
        raise InputError(f"the goal must be 'last' or None, got {goal!r}")
    with explaining_clashes(source, DEMONSTRATIONS, limits.MAX_DECISIONS):
        by_goal = goal is not None or (isinstance(mdp, Tasks) and mdp.by_goal)
        return _demonstrations(read_table(source, DEMONSTRATIONS, limits.MAX_DECISIONS, mdp), mdp, by_goal=by_goal)


def _demonstrations(table: Table, mdp: MDP | Tasks, *, by_goal: bool) -> Demonstrations | TaskDemonstrations:
    state = table.positions("state", mdp.states)
    action = given = np.full(len(state), EMPTY, np.int32)
    if "action" in table:
        action = table.positions("action", mdp.action_names, allow_empty=True)
    if len(action) and (action == EMPTY).all() and not any(name in table for name in ("episode", "step", "next_state")):
        cause = "no row has an action" if "action" in table else "the column 'action' is missing"
        raise table.origin.error(f"{cause}, and states alone need a column 'episode', 'step' or 'next_state'")
    if "next_state" in table:
        given = table.positions("next_state", mdp.states, allow_empty=True)
    count = table.numbers.get("count")
    if count is not None and "step" in table:
        raise table.origin.error(
            "the column 'count' is ambiguous beside 'step', since a step is one decision; remove or rename one"
        )
    subjects, (subject,) = table.define("subject") if "subject" in table else (None, [None])
    if subjects is not None and (alike := twins(list(map(cells.loose_spelling, subjects)))):
        first, other = alike[0][:2]
        table.origin.warn(f"the subject {subjects[other]!r} is taken to differ from {subjects[first]!r}")
    tasks, task, group = None, np.full(len(state), SHARED, np.int32), subject
    if by_goal or isinstance(mdp, Tasks) or mdp.packing is not None or "task" in table:
        tasks, task = (Tasks.of(mdp), task) if by_goal else tasks_of_rows(table, mdp)
        named = task_column(table)[1].astype(np.int64) + 1
        group = named if subject is None else subject * (named.max(initial=0) + 1) + named
    at_terminal = mdp.terminal[state] if tasks is None else tasks.is_terminal(task, state) & tasks.has(task, state)
    has_next = (given != EMPTY) & ~((given == state) & at_terminal)
    if count is not None:
        table.refuse((action == EMPTY) & ~has_next & (count > 1), "the action is missing, though the row has a count")
    order, episode, followed, moved = timeline(
        table, group if len(state) else None, action == EMPTY, np.where(at_terminal, state, EMPTY), has_next
    )
    state, action, given, has_next = state[order], action[order], given[order], has_next[order]
    next_state = np.where(given != EMPTY, given, np.where(followed | moved, np.roll(state, -1), UNSEEN))
    decided = (action != EMPTY) | moved | (has_next & (given != state))
    # In a log that has all its actions, a last row that repeats its state is a bare one.
    if (decided & (action == EMPTY)).any() or (action == EMPTY).all():
        decided |= has_next
    if len(decided) and not decided.any():
        raise table.origin.error("no row has an action or a next state")
    task, time = task[order], None
    if by_goal:
        tasks, task = tasks_of_goals(mdp, episode, np.stack([state, action, next_state]), table.origin.among(order))
        require_goals_as_tasks(table, tasks, task, order)
    if mdp.horizon is not None and "step" in table:
        time = (table.numbers["step"] - np.nanmin(table.numbers["step"], initial=np.inf))[order[decided]]
    order = order[decided]
    origin = Origin(table.name, table.rows[order])
    subject, count = (None if column is None else column[order] for column in (subject, count))
    del table, order, given
    make: Any = Demonstrations.from_positions if tasks is None else TaskDemonstrations.from_positions
    demos = make(
        *((mdp,) if tasks is None else (tasks, task[decided])),
        state[decided],
        action[decided],
        next_state=next_state[decided],
        episode=episode[decided],
        count=count,
        subject=subject,
        subjects=subjects,
        time=time,
        origin=origin,
    )
    if isinstance(demos, TaskDemonstrations) and isinstance(mdp, MDP) and not demos.mdp.are_named:
        return demos.on(Glued.itself(mdp))
    return demos


def read_features(source: Source, mdp: MDP | Tasks) -> Any:
    """From `state`, optionally `task`, `action` and `next_state`, and one named column a feature.

    It gives `Features`, or where there are tasks a `TaskTable`.
    """
    with explaining_clashes(source, FEATURES, limits.MAX_PAIRS):
        table = read_table(source, FEATURES, limits.MAX_PAIRS, mdp)
        if not table.numbers:
            raise table.origin.error("there are no features: add a named column of numbers for each")
        rows = task_table(table, mdp)
        if isinstance(mdp, Tasks) or rows.tasks:
            return rows
        glued = Glued.itself(mdp)
        return Payments.of(glued.tasks, rows, "occupying", "features").features_in(glued)


def read_rewards(source: Source, mdp: MDP | Tasks) -> Any:
    """From `state`, optionally `task`, `action` and `next_state`, and `reward`, which may be −inf for a pair or a move.

    It gives an array [states] or [states, actions], or where there are tasks a `TaskTable`.
    """
    with explaining_clashes(source, REWARDS, limits.MAX_PAIRS):
        rows = task_table(read_table(source, REWARDS, limits.MAX_PAIRS, mdp), mdp)
        if isinstance(mdp, Tasks) or rows.tasks:
            return rows
        return _values(rows, mdp, "rewards", may_forbid=True)[..., 0]


def read_policy(source: Source, mdp: MDP) -> Float[np.ndarray, "states actions"]:
    """From `state, action, probability`. A pair that is not listed has probability 0.

    With a horizon a `step`, from 0, is optional.
    """
    table = read_table(source, POLICY, limits.MAX_PAIRS, mdp)
    policy, step = np.zeros(mdp.legal.shape), np.zeros(len(table.rows), np.int64)
    if "step" in table:
        if mdp.horizon is None:
            raise table.origin.error("this policy has a column 'step', but the world has no horizon")
        cause = f"the step must be a whole number from 0 to {mdp.horizon - 1:,}"
        table.refuse(~np.isin(table.numbers["step"], np.arange(mdp.horizon)), cause)
        policy, step = np.zeros((mdp.horizon, *policy.shape)), table.numbers["step"].astype(np.int64)
    state, action = table.positions("state", mdp.states), table.positions("action", mdp.action_names)

    def pair(row: int) -> str:
        return f"state {mdp.states[state[row]]!r}, action {mdp.action_names[action[row]]!r}"

    keys = (step * mdp.n_states + state) * len(mdp.action_names) + action
    _refuse_repeats(table, keys, lambda row: f"{pair(row)} is listed twice")
    column, probability = mdp.column_of(state, action), table.numbers["probability"]
    table.refuse((column < 0) & (probability != 0), "the action is illegal at this state")
    policy.flat[((step * mdp.n_states + state) * mdp.n_actions + column)[column >= 0]] = probability[column >= 0]
    return np.asarray(as_probabilities(mdp, policy, table.origin))


def _check_lookalikes(
    table: Table,
    kind: str,
    labels: Labels,
    columns: tuple[Int[np.ndarray, " rows"], ...],
    partner: Int[np.ndarray, " rows"],
) -> None:
    """Refuse `1.50` beside `1.5`, and name `Worn` beside `worn`, unless the world shows them to differ.

    States differ if both have rows for one action, and actions if both have rows at one state.
    """
    if all(map(cells.INTEGER.fullmatch, labels)):
        return
    for key in (cells.numeric_value, cells.loose_spelling):
        if not (groups := twins(list(map(key, labels)))):
            continue
        theirs = np.isin(columns[0], np.concatenate(groups))
        partners = pd.Series(partner[theirs]).groupby(columns[0][theirs]).agg(frozenset).to_dict()
        for first, *others in groups:
            for other in others:
                if not partners.get(first, frozenset()) & partners.get(other, frozenset()):
                    rows = np.logical_or.reduce([column == other for column in columns])
                    if key is cells.numeric_value:
                        table.refuse(rows, ambiguous(kind, labels[other], labels[first]))
                    cause = f"the {kind} {labels[other]!r} is taken to differ from {labels[first]!r}"
                    return table.origin.warn(cause, np.argmax(rows))


def _values(
    rows: TaskTable, mdp: MDP, kind: str, *, may_forbid: bool = False
) -> Float[np.ndarray, "states columns"] | Float[np.ndarray, "states actions columns"]:
    """The table's numbers at every state, or at every legal pair with 0 at the others."""
    glued = Glued.itself(mdp)
    return Payments.of(glued.tasks, rows, "occupying", kind, may_forbid=may_forbid).values_in(glued)


def _refuse_repeats(table: Table, keys: Int[np.ndarray, " rows"], cause: Callable[[int], str]) -> None:
    if (repeated := pd.Index(keys).duplicated()).any():
        row = int(np.argmax(repeated))
        raise table.origin.error(cause(row), row)
