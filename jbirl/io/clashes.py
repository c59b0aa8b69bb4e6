"""Rows that clash because the column that tells their tasks apart has another name."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jbirl.errors import InputError
from jbirl.io.tables import Schema, Source, Table, read_table
from jbirl.mdp.mdp import SUM_TOLERANCE

COLUMNS_TRIED = 12


@contextlib.contextmanager
def explaining_clashes(source: Source, schema: Schema, most_rows: int) -> Iterator[None]:
    """Add to an `InputError` the unread column, if there is one, under which no rows would clash."""
    try:
        yield
    except InputError as error:
        with warnings.catch_warnings(action="ignore"):
            heading = _separating_column(source, schema, most_rows)
        if heading is None:
            raise
        raise InputError(
            f"{error}. Rows clash, and the column {heading!r} separates them; if it names their tasks, rename it 'task'"
        ) from None


def _separating_column(source: Source, schema: Schema, most_rows: int) -> str | None:
    try:
        table = read_table(source, schema, most_rows)
    except InputError:
        return None
    others = [heading for heading in table.headings if heading and schema.column(heading) is None]
    if "task" in table or not others or not _has_clash(table):
        return None
    tasks = {}
    for heading in others[:COLUMNS_TRIED]:
        with contextlib.suppress(InputError):
            trial = read_table(source, schema._replace(renamed=((heading, "task"),)), most_rows)
            # A column that numbers the rows separates anything.
            if "task" in trial and 2 * len(trial.labels["task"].texts) <= len(trial.rows) and not _has_clash(trial):
                tasks[heading] = len(trial.labels["task"].texts)
    return min(tasks, key=tasks.__getitem__, default=None)


def _has_clash(table: Table) -> bool:
    rows = pd.DataFrame({name: column.codes for name, column in table.labels.items()})
    if "probability" in table:
        sums = pd.Series(table.numbers["probability"]).groupby([rows[name] for name in rows if name != "next_state"])
        return bool((sums.sum() > 1 + SUM_TOLERANCE).any())
    if "step" in table:
        moments = rows.drop(columns=["state", "action", "next_state"], errors="ignore")
        return bool(moments.assign(step=table.numbers["step"]).duplicated().any())
    spots = rows.drop(columns="state").assign(
        **{name: table.numbers[name] for name in ("row", "column") if name in table}
    )
    return bool(np.any(rows.duplicated()) or ("row" in table and "column" in table and spots.duplicated().any()))
