"""How the rows of a log fall into episodes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jbirl.core.errors import RowError
from jbirl.io.blocks import ways_to_block
from jbirl.io.tables import OnFault, Table


class Timeline(NamedTuple):
    order: Int[np.ndarray, " rows"]
    """The table's rows, episode by episode and step by step. The other fields are in this order."""
    episode: Int[np.ndarray, " rows"]
    followed: Bool[np.ndarray, " rows"]
    """Whether the next row is known to be the very next step."""
    moved: Bool[np.ndarray, " rows"]
    """Whether the row has no action, and yet is a decision that led to the next row."""
    shows_gaps: bool
    """Whether whole steps show where a row was left out."""


def timeline(
    table: Table,
    subject: Int[np.ndarray, " rows"] | None,
    no_action: Bool[np.ndarray, " rows"],
    terminal_state: Int[np.ndarray, " rows"],
    has_next: Bool[np.ndarray, " rows"],
    on_gap: OnFault,
    *,
    consecutive: bool,
) -> Timeline:
    """An episode is known by its subject and its label. Any number of rows may pad it at one terminal state.

    `terminal_state` is −1 at the other states.
    Where actions are logged and episodes are not, a row with neither an action nor a next state ends one.
    If rows are taken to be `consecutive`, each leads to its episode's next unless the steps show a gap.
    """
    labelled, padding = "episode" in table, no_action & (terminal_state >= 0)
    label = table.define("episode")[1][0] if labelled else np.zeros(len(no_action), np.int32)
    if subject is not None:
        label = subject.astype(np.int64) * (int(label.max()) + 1) + label
    step = table.numbers.get("step")
    if step is None:
        order = np.argsort(label, kind="stable")
        starts = _changes(label[order])
    else:
        table.refuse(~np.isfinite(step) & ~padding, "the step is missing")
        order, starts = _by_step(table, label, step, padding)

    inside = no_action[order[:-1]] & ~starts[1:] & ~(_again(padding[order]) & ~_changes(terminal_state[order]))[1:]
    if not labelled and not no_action.all():
        starts[1:] |= inside & ~has_next[order[:-1]]
    followed, moved = np.zeros((2, len(order)), bool)
    moved[:-1] = inside & ~starts[1:]
    # Times, and so steps with fractions, do not show whether a row was left out.
    shows_gaps = step is not None and not table.step_is_time and bool(((step == np.round(step)) | padding).all())
    if step is not None and not (shows_gaps or labelled or table.is_of_bandit) and (consecutive or no_action.any()):
        _require_plain_times(table, order, starts, step, padding)
    if step is not None and shows_gaps:
        is_next = np.diff(step[order]) == 1
        followed[:-1] = (labelled or consecutive) & ~starts[1:] & is_next
        if (gaps := moved[:-1] & ~is_next & ~has_next[order[:-1]] & ~np.isnan(step[order[1:]])).any():
            on_gap(table.origin.among(order).fault(gaps, "the action is missing, and so is the episode's next step"))
    elif consecutive and (labelled or step is not None) and "count" not in table:
        followed[:-1] = ~starts[1:]
    episode = np.cumsum(starts, dtype=np.int32) - 1
    if labelled and step is None:
        on_gap(_reused_labels(table, order, episode, (followed | moved) & ~has_next[order]))
    return Timeline(order, episode, followed, moved, shows_gaps)


def episodes_as_lived(
    table: Table,
    order: Int[np.ndarray, " rows"],
    episode: Int[np.ndarray, " rows"],
    subject: Int[np.ndarray, " rows"] | None,
    reset: str | None,
) -> tuple[Int[np.ndarray, " rows"], bool]:
    """A `Timeline`'s episodes, numbered afresh: each subject's by their own numbers, or else as the file has them.

    The numbers may start again where the column `reset` changes. The flag is false if they come round again elsewhere,
    as when each task counts its own episodes.
    """
    first = np.flatnonzero(np.diff(episode, prepend=-1))
    if not len(first):
        return episode, True
    row, when = order[first], np.minimum.reduceat(order, first)
    who, numbers, is_numbered = 0 * first if subject is None else subject[first], [], False
    if "episode" in table:
        texts, codes = table.labels["episode"]
        values = pd.to_numeric(pd.Series(texts), errors="coerce").to_numpy(float)
        is_numbered = bool(np.isfinite(values).all())
        numbers = [values[codes[row]]] if is_numbered else []
    if table.is_of_bandit and "step" in table:
        if "episode" in table and not is_numbered:
            numbers = [ways_to_block(who, when, codes[row])[0]]
        numbers.append(table.numbers["step"][row])
    blocks = ways_to_block(who, when, table.labels[reset].codes[row]) if reset in table.labels else ()

    def rise_within(group: np.ndarray) -> bool:
        return np.array_equal(np.lexsort((when, *numbers[::-1], group)), np.lexsort((when, group)))

    # A file that is neither shuffled nor sorted by number is as lived, so a value that comes back begins a new block.
    if blocks and rise_within(blocks[0]) and not rise_within(who):
        blocks = blocks[::-1]
    for keys in ([who, *block, *numbers] for block in ([], *zip(blocks)) if numbers):
        if not pd.DataFrame(dict(enumerate(keys))).duplicated().any():
            return np.argsort(np.lexsort(keys[::-1])).astype(np.int32)[episode], True
    return np.argsort(np.lexsort((when, who))).astype(np.int32)[episode], not is_numbered


def _require_plain_times(
    table: Table,
    order: Int[np.ndarray, " rows"],
    starts: Bool[np.ndarray, " rows"],
    step: Float[np.ndarray, " rows"],
    padding: Bool[np.ndarray, " rows"],
) -> None:
    """Without labels, times that are out of order or tied may be of one episode or of several."""
    apart, is_timed = np.diff(order), ~padding[order[1:]]
    goes_on = ~starts[1:] & is_timed
    is_mixed = goes_on & (apart < 0) & (apart[goes_on] > 0).any()
    is_tied = is_timed & (np.diff(step[order]) == 0) & (apart == 1)
    for name in ("subject", "task"):
        is_tied &= name not in table or np.diff(table.labels[name].codes[order]) == 0
    if (in_doubt := is_mixed | is_tied).any():
        cause = "the times here are out of order or tied, so only a column 'episode' can tell where episodes begin"
        raise table.origin.error(cause, order[1:][in_doubt].min())


def _reused_labels(
    table: Table,
    order: Int[np.ndarray, " rows"],
    episode: Int[np.ndarray, " rows"],
    leads_on: Bool[np.ndarray, " rows"],
) -> RowError | None:
    """Episodes whose label comes back after other rows, where only their order would show the move in between.

    Where most rows are apart from their neighbours, the episodes ran side by side.
    """
    goes_on = np.diff(episode) == 0
    is_apart = goes_on & (np.diff(order) != 1)
    if 2 * is_apart.sum() >= goes_on.sum() or not len(resumed := np.flatnonzero(is_apart & leads_on[:-1]) + 1):
        return None

    def cause(row: int) -> str:
        return (
            f"episode {table.label('episode', order[row])!r} may not join up, since it goes on after other episodes' "
            "rows; give each episode its own label or, if it is one, add a column 'step'"
        )

    return table.origin.among(order).fault(
        np.isin(episode, episode[resumed]), cause, resumed[np.argmin(order[resumed])]
    )


def _by_step(
    table: Table, label: Int[np.ndarray, " rows"], step: Float[np.ndarray, " rows"], padding: Bool[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """The order of the rows, and which of them start an episode."""
    order = np.lexsort((step, label))
    starts = _changes(label[order])
    repeated = ~starts & ~_changes(step[order]) & ~_again(padding[order])
    if not repeated.any():
        return order, starts

    # Numbers are used again, so only the file's order tells episodes apart.
    row, is_shared = order[np.argmax(repeated)], np.zeros(len(step), bool)
    is_shared[order] = repeated | np.roll(repeated, -1)
    order = np.arange(len(step)) if "episode" in table else np.argsort(label, kind="stable")
    in_order, starts = step[order], _changes(label[order])
    stalled = ~starts & ~_again(padding[order])
    starts[1:] |= stalled[1:] & (in_order[1:] <= in_order[:-1])
    if "episode" in table:

        def cause(at: int) -> str:
            text = f"episode {table.label('episode', at)!r} has step {table.step_text(at)} more than once"
            return f"in task {table.label('task', at)!r}, {text}" if "task" in table else text

        if "subject" in table:
            table.origin.refuse(is_shared, lambda at: f"for subject {table.label('subject', at)!r}, {cause(at)}", row)
        if (stalled & ~_changes(step)).any() or (step[starts] != np.nanmin(step)).any():
            advice = "if these are different subjects, name them in a column 'subject'"
            table.origin.refuse(is_shared, lambda at: f"{cause(at)}; {advice}", row)
        table.origin.warn(f"{cause(row)}, so a new episode begins wherever the steps start again", row)
    return order, starts


def _changes(values: Int[np.ndarray, " rows"] | Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    changed = np.ones(len(values), bool)
    changed[1:] = values[1:] != values[:-1]
    return changed


def _again(flags: Bool[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """True where the row before was flagged too."""
    return flags & ~_changes(flags)
