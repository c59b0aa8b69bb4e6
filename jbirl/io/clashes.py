"""Refusals that come of a column with another name, such as rows that clash because `task` is called `maze`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jbirl.errors import InputError, RowError
from jbirl.io.columns import Columns, Renamed, Rule
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import Schema
from jbirl.io.tables import Table
from jbirl.mdp.mdp import SUM_TOLERANCE

COLUMNS_TRIED = 12


@contextlib.contextmanager
def explaining_clashes(source: Source, schema: Schema, most_rows: int, renamed: Renamed) -> Iterator[Columns]:
    """Add to an `InputError` any column that was asked for in vain, and any unread one that would end a clash."""
    columns = Columns.of(renamed)
    columns.missed = set()
    try:
        yield columns
    except InputError as error:
        may_clash = isinstance(error, RowError) and "state" in schema.names
        with warnings.catch_warnings(action="ignore"):
            heading = _separating_column(source, schema, most_rows, columns) if may_clash else None
        missed = [rule for rule in columns.rules if rule in columns.missed - columns.used]
        hints = [f"This file has no {rule.theirs!r} for {rule}" for rule in missed]
        if heading is not None:
            hints.append(
                f"Rows clash, and the column {heading!r} separates them; if it names their tasks, rename it 'task' "
                f"or pass {Rule('task', (heading,))}"
            )
        if not hints:
            raise
        raise InputError(". ".join([str(error), *hints])) from None


def _separating_column(source: Source, schema: Schema, most_rows: int, columns: Columns) -> str | None:
    try:
        table = read_table(source, schema, most_rows, columns)
    except InputError:
        return None
    others = [*table.header.unread, *(name for name in table.header.places if name not in schema.names)]
    if "task" in table or not others or not _has_clash(table):
        return None
    tasks = {}
    for heading in others[:COLUMNS_TRIED]:
        with contextlib.suppress(InputError):
            trial = read_table(
                source, schema, most_rows, Columns([*columns.rules, ("task", [heading])], encoding=columns.encoding)
            )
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
