"""Tables that go with a world of which only what a log shows is known."""

from __future__ import annotations

import dataclasses

import numpy as np

from jbirl.core.errors import Origin
from jbirl.core.labels import Labels, counted
from jbirl.core.spellings import ambiguous, lookalike_pairs
from jbirl.data.episodes import END
from jbirl.io.tables import EMPTY, Table
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import SHARED, TaskTable
from jbirl.mdp.tasks import Tasks


class SeenStates(Labels):
    """Only those that a log shows, so that other tables may rightly name more."""


def shown_by_log(table: Table, world: MDP | Tasks) -> Table:
    """Without the rows for states, pairs or moves that a log's world lacks."""
    if not isinstance(world.states, SeenStates):
        return table
    tasks = Tasks.of(world)
    pair, next_state, _ = tasks.outcomes
    labels = {"state": tasks.states, "action": tasks.actions, "next_state": tasks.states}
    moves = {"state": tasks.pairs.state[pair], "action": tasks.pairs.action[pair], "next_state": next_state}
    names = [name for name in labels if name in table]
    for name in names:
        table.refuse(table.labels[name].codes == EMPTY, f"the {name} is missing")
    keys = [table.find(name, labels[name])[0] for name in names]
    for name, key in zip(names, keys, strict=True):
        _require_spelt_alike(table, name, key == EMPTY, labels[name])
    is_shown = np.logical_and.reduce([key != EMPTY for key in keys])
    if len(names) > 1:
        shape = [len(labels[name]) for name in names]
        known = np.ravel_multi_index([moves[name] for name in names], shape)
        is_shown &= np.isin(np.ravel_multi_index(keys, shape, "clip"), known)
    if is_shown.all():
        return table
    kind = "moves" if "next_state" in names else "pairs" if "action" in names else "states"
    first = ", ".join(f"{name} {table.label(name, int(np.argmin(is_shown)))!r}" for name in names)
    if not is_shown.any():
        raise table.origin.error(f"the log shows none of these {kind}, such as {first}; are they spelt alike?")
    table.origin.warn(
        f"left out {counted((~is_shown).sum(), 'row')} for {kind} that the log never shows, such as {first}"
    )
    return table.among(is_shown)


def _require_spelt_alike(table: Table, name: str, is_unshown: np.ndarray, known: Labels) -> None:
    """A row for `Quay` is not left out while the log's `quay` has none."""
    column = table.labels[name]
    twins, listed = (
        lookalike_pairs(column.among(is_unshown).texts, known, name.removeprefix("next_")),
        set(column.texts),
    )
    is_twin = column.where(text in twins and twins[text] not in listed for text in column.texts)
    table.refuse(is_twin, lambda row: ambiguous(name, table.label(name, row), twins[table.label(name, row)]))


def with_free_end(rows: TaskTable, world: MDP | Tasks) -> TaskTable:
    """With zeros for `END`, or for the moves to it, unless the table has rows for them."""
    if (end := world.states.find(END)) < 0 or (rows.on_pairs and rows.next_state is None):
        return rows
    keys = {"state": np.array([end])}
    if rows.next_state is not None:
        tasks = Tasks.of(world)
        pair = tasks.outcomes.pair[tasks.outcomes.next_state == end]
        moves = {"state": tasks.pairs.state[pair], "action": tasks.pairs.action[pair], "next_state": 0 * pair + end}
        names = [name for name in moves if getattr(rows, name) is not None]
        keys = dict(zip(names, np.unique([moves[name] for name in names], axis=1), strict=True))
    keys["task"] = 0 * keys["state"] + SHARED
    lacking = rows.rows(**keys) < 0
    added = {name: np.append(getattr(rows, name), key[lacking]) for name, key in keys.items()}
    values = np.pad(rows.values, ((0, lacking.sum()), (0, 0)))
    origin = Origin(rows.origin.name, np.pad(np.asarray(rows.origin.rows), (0, lacking.sum())))
    return dataclasses.replace(rows, values=values, origin=origin, **added)  # type: ignore[arg-type]
