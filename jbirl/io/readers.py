"""Worlds, layouts, features, rewards and policies from files or data frames."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import pandas as pd
from jaxtyping import Float

from jbirl.core import limits
from jbirl.data.episodes import BANDIT, is_bandit
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Columns, Renamed
from jbirl.io.features import features_in, picked, using
from jbirl.io.history import at_copies, keyed_rows
from jbirl.io.kept import listed
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import FEATURES, LAYOUT, POLICY, REWARDS, TRANSITIONS
from jbirl.io.seen import shown_by_log
from jbirl.io.tables import LabelColumn, Table
from jbirl.io.task_readers import task_table
from jbirl.io.worlds import world_of
from jbirl.mdp.glued import Glued
from jbirl.mdp.history import own_states
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.policies import as_probabilities
from jbirl.mdp.states import PREVIOUS, history_of
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import GRID, POINTS, Tasks
from jbirl.model.payments import Payments


def read_mdp(
    source: Source,
    discount: float,
    *,
    layout: Source | None = None,
    horizon: int | None = None,
    columns: Renamed = None,
) -> Any:
    """An `MDP` from `state, action, next_state, probability`, or from an edge list `state, next_state`.

    With actions and no `probability`, the probabilities are `unknown`. With a `task` column it gives `Tasks`. States
    and actions come in order of first appearance, or in numeric order if all are integers.
    """
    check_discount(discount)
    with explaining_clashes(source, TRANSITIONS, limits.MAX_TRANSITIONS, columns) as renamed:
        mdp = world_of(read_table(source, TRANSITIONS, limits.MAX_TRANSITIONS, renamed), discount).with_horizon(horizon)
    return mdp if layout is None else read_layout(layout, mdp, columns=renamed)


def read_layout(source: Source, mdp: MDP | Tasks, *, columns: Renamed = None) -> Any:
    """`mdp` with the cells of `state, row, column`, shifted to start at 0, or the points of `state, x, y`.

    Maps omit other states. Rows that agree count once, so a log with coordinates is its own layout.
    """
    with explaining_clashes(source, LAYOUT, limits.MAX_STATES, columns) as renamed:
        table = shown_by_log(read_table(source, LAYOUT, limits.MAX_STATES, renamed, mdp), mdp)
        has_points = all(name in table for name in POINTS) and not all(name in table for name in GRID)
        axes = POINTS if has_points else GRID
        table.require(LAYOUT, "state", *axes)
        if not len(table.rows):
            raise table.origin.error("there are no rows under the header")
        table = _distinct(dataclasses.replace(table, numbers={name: table.numbers[name] for name in axes}))
        spots = task_table(table, mdp)
        for name, values in zip(axes, spots.values.T, strict=True):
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


def _distinct(table: Table) -> Table:
    cells = {name: column.codes for name, column in table.labels.items()} | table.numbers
    return table.among(~pd.DataFrame(cells).duplicated().to_numpy())


def _check_cells(table: Table, spots: TaskTable) -> None:
    height, width = (int(extent) + 1 for extent in spots.values.max(axis=0))
    limits.require_within(height * width, limits.MAX_PAIRS, "cells of the map", table.name)
    cell = (spots.values @ (width, 1)).astype(np.int64) + (spots.task + 1) * np.int64(height * width)

    def shared(row: int) -> str:
        first = spots.state[np.argmax(cell == cell[row])]
        return f"states {spots.states[first]!r} and {spots.states[spots.state[row]]!r} are on the same cell"

    table.refuse_repeats(cell, shared)


def read_features(
    source: Source, mdp: MDP | Tasks, *, use: str | Iterable[str] | None = None, columns: Renamed = None
) -> Any:
    """From `state`, optionally `task`, `action` and `next_state`, and one named column a feature. `use` picks some.

    They may be keyed by `previous_state` or `previous_action` too. A row with that cell empty holds at an episode's
    first decision, and wherever no other does. It gives `Features`, or with tasks or such a history a `TaskTable`.
    """
    schema = using(FEATURES, use := listed(use))._replace(dispensable=("state",) * is_bandit(mdp))
    with explaining_clashes(source, schema, limits.MAX_PAIRS, columns) as renamed:
        table = read_table(source, schema, limits.MAX_PAIRS, renamed, mdp)
        labels = {"state": LabelColumn([BANDIT], 0 * table.rows)} | table.labels
        table = dataclasses.replace(table, labels=labels, numbers=picked(table, table.numbers, use))
        rows = keyed_rows(table, mdp)
        return rows if _needs_table(rows, mdp) else features_in(cast(MDP, mdp), rows)


def read_rewards(source: Source, mdp: MDP | Tasks, *, columns: Renamed = None) -> Any:
    """From `state`, optionally `task`, `action` and `next_state`, and `reward`, which may be −inf for a pair or a move.

    It gives an array [states] or [states, actions], or with tasks or a history, as for `read_features`, a `TaskTable`.
    """
    with explaining_clashes(source, REWARDS, limits.MAX_PAIRS, columns) as renamed:
        rows = keyed_rows(read_table(source, REWARDS, limits.MAX_PAIRS, renamed, mdp), mdp)
        if _needs_table(rows, mdp):
            return rows
        glued = Glued.itself(cast(MDP, mdp))
        return Payments.of(glued.tasks, rows, "occupying", "rewards", may_forbid=True).values_in(glued)[..., 0]


def _needs_table(rows: TaskTable, world: MDP | Tasks) -> bool:
    """Whether an array over this world's states cannot hold them."""
    return isinstance(world, Tasks) or bool(rows.tasks) or history_of(rows.states) != history_of(world.states)


def read_policy(source: Source, mdp: MDP, *, columns: Renamed = None) -> Float[np.ndarray, "states actions"]:
    """From `state, action, probability`. A pair that is not listed has probability 0.

    With a horizon a `step`, from 0, is optional.
    """
    table = read_table(source, POLICY, limits.MAX_PAIRS, Columns.of(columns), mdp)
    for name in (name for name in PREVIOUS if name in table and name != history_of(mdp.states)):
        raise table.origin.error(f"this policy has a column {name!r}, but the reward does not depend on that")
    table = table if history_of(mdp.states) is None else at_copies(table, mdp)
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
    table.refuse_repeats(keys, lambda row: f"{pair(row)} is listed twice")
    column, probability = mdp.column_of(state, action), table.numbers["probability"]
    table.refuse((column < 0) & (probability != 0), "the action is illegal at this state")
    policy.flat[((step * mdp.n_states + state) * mdp.n_actions + column)[column >= 0]] = probability[column >= 0]
    # With a history, a state's rows with nothing before it hold wherever no others do.
    policy = np.where(policy.any(axis=-1, keepdims=True), policy, policy[..., own_states(mdp.states)[1], :])
    return np.asarray(as_probabilities(mdp, policy, table.origin))
