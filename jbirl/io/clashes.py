"""The causes behind refusals: a column with another name, such as `maze` for `task`, or a table of another shape."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from jbirl.core.errors import InputError, RowError
from jbirl.core.wording import option
from jbirl.io.columns import Columns, Renamed, Rule, squeezed
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import Schema, one_row_a_trial
from jbirl.io.tables import Table
from jbirl.mdp.mdp import SUM_TOLERANCE

COLUMNS_TRIED = 12
PARALLEL_SHARE = 0.2


@contextlib.contextmanager
def explaining_clashes(source: Source, schema: Schema, most_rows: int, renamed: Renamed) -> Iterator[Columns]:
    """Add to an `InputError` any column that was asked for in vain, and what the whole table shows of its cause."""
    columns = Columns.of(renamed)
    columns.missed = set()
    try:
        yield columns
    except InputError as error:
        missed = [rule for rule in columns.rules if rule in columns.missed - columns.used]
        hints = [f"This file has no {rule.theirs!r} for {rule}" for rule in missed]
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(InputError):
            if "state" in schema.names and (isinstance(error, RowError) or "episode" in schema.names):
                hints += _causes(error, lambda names: read_table(source, schema, most_rows, names), schema, columns)
        if not hints:
            raise
        raise InputError(". ".join([str(error), *hints])) from None


def _causes(error: InputError, read: Callable[[Columns], Table], schema: Schema, columns: Columns) -> Iterator[str]:
    if "state" not in (table := read(columns)):
        return
    # Its own words, without the file's name and the labels.
    words = re.sub(r"(?<!column )'\S*'", "", str(error).removeprefix(table.name))
    if "episode" in schema.names:
        is_of_order = bool(re.search(r"episode|step|horizon|move|transition", words))
        if hint := (
            is_of_order and not isinstance(error, RowError) and one_row_a_trial(table.header.headings)
        ) or _path_in_a_cell(table):
            yield hint
        elif is_of_order and len(breaks := table.blank_breaks()):
            yield (
                f"Blank rows, such as row {breaks[0]}, do not end an episode. If they stand between trials, give each "
                "trial its own label in the column 'episode'"
            )
    if not re.search(r"listed twice|more than once|sum to|same cell", words):
        return
    heading = _separating_column(table, read, schema, columns)
    if "next_state" in table and "action" not in table and "episode" not in schema.names and _has_clash(table):
        # Tasks repeat much of a world, and parallel edges little.
        edges = pd.DataFrame({name: column.codes for name, column in table.labels.items()})
        if squeezed(heading or "") == "key" or edges.duplicated().mean() < (PARALLEL_SHARE if heading else 0.5):
            yield (
                "If these are parallel edges, an edge list cannot tell them apart: keep one of each, or give each its "
                "own 'action', with a 'probability' of 1 in the transitions"
            )
            return
    if heading is not None:
        kinds = [kind for kind in ("subject", "task") if kind in schema.names and kind not in table]
        advice = ", or ".join(f"if it names their {kind}s, pass {Rule(kind, (heading,))}" for kind in kinds)
        yield f"Rows clash, and the column {heading!r} separates them; {advice}"


def _path_in_a_cell(table: Table) -> str | None:
    states = table.labels["state"].texts
    if "action" in table or "next_state" in table or "step" in table or not states:
        return None
    is_alone = "episode" not in table or len(table.labels["episode"].texts) == len(table.rows)
    is_listed = all(len(re.findall(r"\w+", text)) > 1 for text in states[:100])
    if is_alone and is_listed and any(len(re.findall(r"\w+", text)) > 2 for text in states[:100]):
        return f"If {states[0][:40]!r} is a whole path, pass {option('path', 'state')}"
    return None


def _separating_column(table: Table, read: Callable[[Columns], Table], schema: Schema, columns: Columns) -> str | None:
    others = [*table.header.unread, *(name for name in table.header.places if name not in schema.names)]
    if "task" in table or not others or not _has_clash(table):
        return None
    tasks = {}
    for heading in others[:COLUMNS_TRIED]:
        with contextlib.suppress(InputError):
            trial = read(Columns([*columns.rules, ("task", [heading])], encoding=columns.encoding))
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
