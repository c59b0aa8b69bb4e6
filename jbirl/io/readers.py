"""Worlds, demonstrations, features, rewards and policies from CSV files or data frames."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jbirl import limits
from jbirl.errors import Origin
from jbirl.io import cells
from jbirl.io.episodes import timeline
from jbirl.io.tables import EMPTY, Schema, Source, Table, ambiguous, read_table, twins
from jbirl.labels import Labels
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.policies import as_probabilities
from jbirl.model.demonstrations import UNSEEN, Demonstrations
from jbirl.model.rewards import Features

TRANSITIONS = Schema("transitions", ("state", "action", "next_state", "probability"))
DEMONSTRATIONS = Schema(
    "demonstrations",
    ("state", "action"),
    ("subject", "episode", "step", "next_state", "count"),
    dispensable=("action",),
)
FEATURES = Schema("features", ("state",), ("action", "next_state"), open_ended=True)
REWARDS = Schema("rewards", ("state", "reward"), ("action", "next_state"))
LAYOUT = Schema("layout", ("state", "row", "column"))
POLICY = Schema("policy", ("state", "action", "probability"), ("step",))


def read_mdp(source: Source, discount: float, *, layout: Source | None = None, horizon: int | None = None) -> MDP:
    """From `state, action, next_state, probability`.

    States and actions come in order of first appearance, or in numeric order if all are integers.
    """
    check_discount(discount)
    table = read_table(source, TRANSITIONS, limits.MAX_TRANSITIONS)
    states, (state, next_state) = table.define("state", "next_state")
    actions, (action,) = table.define("action")
    _check_lookalikes(table, "state", states, (state, next_state), action)
    _check_lookalikes(table, "action", actions, (action,), state)
    probability, origin = table.numbers["probability"], table.origin
    # Building the MDP is the peak of memory, and the table's own codes are no longer needed.
    del table
    mdp = MDP.from_sparse(
        state, action, next_state, probability, discount, states=states, actions=actions, origin=origin
    ).with_horizon(horizon)
    return mdp if layout is None else read_layout(layout, mdp)


def read_layout(source: Source, mdp: MDP) -> MDP:
    """`mdp` with the cells of `state, row, column`, shifted to start at 0. Maps omit other states."""
    table = read_table(source, LAYOUT, limits.MAX_STATES, mdp)
    state = table.positions("state", mdp.states)
    if not len(state):
        raise table.origin.error("there are no rows under the header")
    _refuse_repeats(table, state, lambda row: f"state {mdp.states[state[row]]!r} is listed twice")
    for name, values in table.numbers.items():
        table.refuse(~np.isfinite(values) | (values != np.round(values)), f"the {name} must be a whole number")
    spots = np.stack([table.numbers["row"], table.numbers["column"]], axis=-1)
    spots -= spots.min(axis=0)
    height, width = (int(extent) + 1 for extent in spots.max(axis=0))
    limits.require_within(height * width, limits.MAX_PAIRS, "cells of the map", table.name)
    cell = (spots @ (width, 1)).astype(np.int64)

    def shared(row: int) -> str:
        first = state[np.argmax(cell == cell[row])]
        return f"states {mdp.states[first]!r} and {mdp.states[state[row]]!r} are on the same cell"

    _refuse_repeats(table, cell, shared)
    layout = np.full((mdp.n_states, 2), -1, np.int32)
    layout[state] = spots
    return dataclasses.replace(mdp, layout=layout)


def read_demonstrations(source: Source, mdp: MDP) -> Demonstrations:
    """From `state, action` and optionally `subject, episode, next_state`, and `step` or `count`.

    An episode may end on a bare state. A decision may lack its action, if its next state is known.
    """
    table = read_table(source, DEMONSTRATIONS, limits.MAX_DECISIONS, mdp)
    state = table.positions("state", mdp.states)
    action = given = np.full(len(state), EMPTY, np.int32)
    if "action" in table:
        action = table.positions("action", mdp.actions, allow_empty=True)
    if len(action) and (action == EMPTY).all() and not any(name in table for name in ("episode", "step", "next_state")):
        cause = "no row has an action" if "action" in table else "the column 'action' is missing"
        raise table.origin.error(f"{cause}, and states alone need a column 'episode', 'step' or 'next_state'")
    if "next_state" in table:
        given = table.positions("next_state", mdp.states, allow_empty=True)
    has_next = (given != EMPTY) & ~((given == state) & mdp.terminal[state])
    count = table.numbers.get("count")
    if count is not None:
        if "step" in table:
            raise table.origin.error(
                "the column 'count' is ambiguous beside 'step', since a step is one decision; remove or rename one"
            )
        table.refuse((action == EMPTY) & ~has_next & (count > 1), "the action is missing, though the row has a count")
    subjects, (subject,) = table.define("subject") if "subject" in table else (None, [None])
    if subjects is not None and (alike := twins(list(map(cells.loose_spelling, subjects)))):
        first, other = alike[0][:2]
        table.origin.warn(f"the subject {subjects[other]!r} is taken to differ from {subjects[first]!r}")
    order, episode, followed, moved = timeline(table, subject, action == EMPTY, mdp.terminal[state], has_next)
    state, action, given, has_next = state[order], action[order], given[order], has_next[order]
    next_state = np.where(given != EMPTY, given, np.where(followed | moved, np.roll(state, -1), UNSEEN))
    decided = (action != EMPTY) | moved | (has_next & (given != state))
    # In a log that has all its actions, a last row that repeats its state is a bare one.
    if (decided & (action == EMPTY)).any() or (action == EMPTY).all():
        decided |= has_next
    if len(decided) and not decided.any():
        raise table.origin.error("no row has an action or a next state")
    time = None
    if mdp.horizon is not None and "step" in table:
        time = (table.numbers["step"] - np.nanmin(table.numbers["step"], initial=np.inf))[order[decided]]
    order = order[decided]
    origin = Origin(table.name, table.rows[order])
    subject, count = (None if column is None else column[order] for column in (subject, count))
    del table, order, given
    return Demonstrations.from_positions(
        mdp,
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


def read_features(source: Source, mdp: MDP) -> Features:
    """From `state`, optionally `action` and `next_state`, and one named column a feature."""
    table = read_table(source, FEATURES, limits.MAX_PAIRS, mdp)
    if not table.numbers:
        raise table.origin.error("there are no features: add a named column of numbers for each")
    return Features(_values(table, mdp), table.numbers)


def read_rewards(source: Source, mdp: MDP) -> Float[np.ndarray, " states"] | Float[np.ndarray, "states actions"]:
    """From `state`, optionally `action` and `next_state`, and `reward`, which may be −inf for a pair or a move."""
    table = read_table(source, REWARDS, limits.MAX_PAIRS, mdp)
    return _values(table, mdp, may_forbid="action" in table or "next_state" in table)[..., 0]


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
    policy.flat[step * mdp.legal.size + _places(table, mdp, step)] = table.numbers["probability"]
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
    table: Table, mdp: MDP, *, may_forbid: bool = False
) -> Float[np.ndarray, "states columns"] | Float[np.ndarray, "states actions columns"]:
    """The table's numbers at every state, or at every legal pair with 0 at the others.

    Numbers that depend on the next state are averaged over it.
    """
    shape = mdp.legal.shape if "action" in table or "next_state" in table else (mdp.n_states,)
    if "next_state" in table:
        state, action, next_state, weight = mdp.transitions
        target = state.astype(np.int64) * mdp.n_actions + action
        needed = (target if "action" in table else state.astype(np.int64)) * mdp.n_states + next_state
    else:
        target = needed = np.flatnonzero(mdp.legal) if "action" in table else np.arange(mdp.n_states)
        weight = np.ones(1)
    row = pd.Index(_places(table, mdp)).get_indexer(needed)
    used = np.zeros(len(table.rows), bool)
    used[row[row >= 0]] = True
    for name, numbers in table.numbers.items():
        table.refuse(used & np.isnan(numbers), f"the value of {name!r} is missing")
        infinite = np.isposinf(numbers) if may_forbid else np.isinf(numbers)
        table.refuse(used & infinite, f"the value of {name!r} is not a finite number")
    if len(absent := np.unique(needed[row < 0])):
        others = f" and {len(absent) - 1:,} more" if len(absent) > 1 else ""
        raise table.origin.error(f"there is no row for {_describe(table, mdp, absent[0])}{others}")
    columns = [np.bincount(target, weight * numbers[row], math.prod(shape)) for numbers in table.numbers.values()]
    return np.stack(columns, axis=-1).reshape(*shape, -1)


def _places(table: Table, mdp: MDP, step: Int[np.ndarray, " rows"] | int = 0) -> Int[np.ndarray, " rows"]:
    """Each row's position in the flattened [states, actions, next states], of those axes that the table has."""
    place = table.positions("state", mdp.states).astype(np.int64)
    if "action" in table:
        place = place * mdp.n_actions + table.positions("action", mdp.actions)
    if "next_state" in table:
        place = place * mdp.n_states + table.positions("next_state", mdp.states)
    _refuse_repeats(
        table,
        place + step * mdp.n_states * mdp.n_actions,
        lambda row: f"{_describe(table, mdp, place[row])} is listed twice",
    )
    return place


def _describe(table: Table, mdp: MDP, place: int) -> str:
    cause = ""
    for name, labels in (("next_state", mdp.states), ("action", mdp.actions)):
        if name in table:
            place, position = divmod(place, len(labels))
            cause = f", {name} {labels[position]!r}{cause}"
    return f"state {mdp.states[place]!r}{cause}"


def _refuse_repeats(table: Table, keys: Int[np.ndarray, " rows"], cause: Callable[[int], str]) -> None:
    if (repeated := pd.Index(keys).duplicated()).any():
        row = int(np.argmax(repeated))
        raise table.origin.error(cause(row), row)
