"""How the rows of a log fall into episodes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.io.tables import Table


class Timeline(NamedTuple):
    order: Int[np.ndarray, " rows"]
    """The table's rows, episode by episode and step by step. The other fields are in this order."""
    episode: Int[np.ndarray, " rows"]
    followed: Bool[np.ndarray, " rows"]
    """Whether the next row is known to be the very next step."""


def timeline(table: Table, no_action: Bool[np.ndarray, " rows"]) -> Timeline:
    labelled = "episode" in table
    label = table.define("episode")[1][0] if labelled else np.zeros(len(no_action), np.int32)
    step = table.numbers.get("step")
    if step is None:
        order = np.argsort(label, kind="stable")
        starts = _changes(label[order])
    else:
        table.refuse(~np.isfinite(step), "the step is missing")
        order, starts = _by_step(table, label, step)

    inside = no_action[order[:-1]] & ~starts[1:]
    if labelled and inside.any():
        raise table.origin.error(
            "the action is missing, and only the last row of an episode may lack one",
            order[np.argmax(inside)],
        )
    starts[1:] |= inside
    followed = np.zeros(len(order), bool)
    # Steps with fractions are times, which do not show whether a row was left out.
    if labelled and step is not None and (step == np.round(step)).all():
        followed[:-1] = ~starts[1:] & (np.diff(step[order]) == 1)
    return Timeline(order, np.cumsum(starts, dtype=np.int32) - 1, followed)


def _by_step(
    table: Table, label: Int[np.ndarray, " rows"], step: Float[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """The order of the rows, and which of them start an episode."""
    order = np.lexsort((step, label))
    starts = _changes(label[order])
    repeated = ~starts & ~_changes(step[order])
    if not repeated.any():
        return order, starts
    # Logs of several subjects use the same numbers again. Then only the file's order tells episodes apart.
    starts = _changes(label)
    starts[1:] |= step[1:] <= step[:-1]
    if "episode" in table and (step[starts] != step.min()).any():
        row = order[np.argmax(repeated)]
        column = table.labels["episode"]
        raise table.origin.error(
            f"episode {column.texts[column.codes[row]]!r} has step {step[row]:.15g} more than once", row
        )
    return np.arange(len(step)), starts


def _changes(values: Int[np.ndarray, " rows"] | Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    changed = np.ones(len(values), bool)
    changed[1:] = values[1:] != values[:-1]
    return changed
