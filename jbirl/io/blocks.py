"""Episodes whose numbers start again in each block of a study, which matters to one who learns."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jbirl.core.wording import either
from jbirl.io.columns import Rule
from jbirl.io.tables import EMPTY, Table

Codes = Int[np.ndarray, " rows"]


def in_blocks(table: Table, reset: str | None) -> Table:
    """With the rows of different blocks set apart, where their episodes' labels alone would not part them."""
    if "episode" not in table or not (is_again := _come_again(table, table.apart, 0 * table.rows)).any():
        return table
    if reset in table.labels:
        value = pd.Series(table.labels[reset].codes).replace(EMPTY, None).astype(float).ffill().fillna(EMPTY)
        for block in ways_to_block(_subject_of(table), np.arange(len(table.rows)), value.to_numpy(int)):
            if not (is_again := _come_again(table, table.apart, block)).any():
                return table if table.apart is not None else dataclasses.replace(table, apart=block)
    row = int(np.argmax(is_again))
    whose = f" of subject {table.label('subject', row)!r}" if "subject" in table else ""
    advice = f"{either('reset=', '--reset COLUMN')} with the column that names the blocks"
    raise table.origin.error(
        f"episode {table.label('episode', row)!r}{whose} comes again{f' within one {reset}' * bool(reset)}, so the "
        f"order of the episodes is ambiguous. If learning starts afresh in each block, pass {advice}; if it goes on, "
        f"know an episode by both, as with {Rule('episode', ('block', 'trial'))}",
        row,
    )


def ways_to_block(subject: Codes, when: Codes, value: Codes) -> tuple[Codes, Codes]:
    """A subject's blocks, numbered as the file has them: one for each value, or else one for each run of a value."""
    order = np.lexsort((when, subject))
    in_order = pd.DataFrame({"subject": subject[order], "value": value[order]})
    by_value = in_order.groupby(["subject", "value"], sort=False).ngroup().to_numpy()
    by_run = np.cumsum(np.diff(by_value, prepend=-1) != 0)
    return by_value[np.argsort(order)], by_run[np.argsort(order)]


def _subject_of(table: Table) -> Codes:
    return table.labels["subject"].codes if "subject" in table else 0 * table.rows


def _come_again(table: Table, apart: Codes | None, block: Codes) -> Bool[np.ndarray, " rows"]:
    """The decisions whose step an earlier one has, or without steps, whose episode had come to an end."""
    keys = pd.DataFrame({name: table.labels[name].codes for name in ("subject", "task", "episode") if name in table})
    acts = table.has_no_response | (table.labels["action"].codes != EMPTY if "action" in table else True)
    acts &= (keys != EMPTY).all(axis=1).to_numpy()
    keys = keys.assign(block=block)
    if "step" in table:
        return keys.assign(step=table.numbers["step"]).duplicated().to_numpy() & acts
    episode = keys.groupby(list(keys)).ngroup().to_numpy()
    visit = ways_to_block(_subject_of(table), np.arange(len(episode)), episode)[1] if apart is None else apart
    return (pd.Series(visit).groupby(episode).transform("first").to_numpy() != visit) & acts
