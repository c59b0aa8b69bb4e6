"""From a file or a data frame to a `Table`."""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import TypeAlias

import pandas as pd

from jbirl.core import limits
from jbirl.core.errors import InputError, Origin
from jbirl.core.spellings import trimmed
from jbirl.io import formats
from jbirl.io.collecting import collect, levels_of
from jbirl.io.columns import Columns
from jbirl.io.delimited import DelimitedFile, SurplusCells, as_utf8
from jbirl.io.lost_rows import check_titles, data_test, label_test, without_swallowed_rows
from jbirl.io.not_rows import RepeatedHeaders, plain_tntp, without_comments
from jbirl.io.schema import Schema
from jbirl.io.tables import OnFault, Table, refuse_any
from jbirl.io.workbooks import Sheet, one_sheet
from jbirl.mdp.mdp import MDP
from jbirl.mdp.tasks import Tasks

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def read_table(
    source: Source,
    schema: Schema,
    most_rows: int,
    columns: Columns,
    mdp: MDP | Tasks | None = None,
    on_fault: OnFault = refuse_any,
) -> Table:
    """An optional column with nothing in it counts as absent. The labels of `mdp` help to tell data from prose."""
    if isinstance(source, pd.DataFrame):
        limits.require_within(len(source), most_rows, "rows", schema.kind)
        return _of_frame(source, schema.kind, schema, columns, on_fault)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{schema.kind}: expected a path or a pandas DataFrame, got {type(source).__name__}")
    name = os.fspath(source)
    if parts := formats.parquet_parts(name):
        frame = formats.parquet_frame(name, parts, most_rows, true_categories=schema.all_labels)
        return _of_frame(frame, name, schema, columns, on_fault)
    file: DelimitedFile | Sheet
    if formats.suffix(name) in formats.WORKBOOKS:
        file = one_sheet(name, most_rows, schema, columns)
    else:
        score = functools.partial(schema.score, columns=columns)
        data = as_utf8(name, formats.text_bytes(name, most_rows), columns.encoding)
        file = DelimitedFile.of(name, plain_tntp(name, data, score), score)
        del data
    header = schema.header(file.header, columns, name)
    is_data = data_test(header.places, schema.holds_labels, mdp)
    check_titles(file, is_data)

    def table_of(file: DelimitedFile | Sheet) -> Table:
        wanted, rows = {*header.nameless, *(place for some in header.places.values() for place in some)}, file.rows()
        read = functools.partial(file.blocks, wanted)
        blocks = RepeatedHeaders(read, header, schema, Origin(name, rows), file.above, is_data).blanked()
        if isinstance(file, DelimitedFile):
            blocks = without_swallowed_rows(file, blocks, len(rows), is_data)
        decimal = "." if isinstance(file, Sheet) or file.delimiter == "," else None
        return collect(blocks, header, schema, name, rows, on_fault, usual_decimal=decimal, escaped=True)

    if isinstance(file, Sheet):
        file.note_dates(header, schema)
        return table_of(file)
    first = next((column for column, places in header.places.items() if places == (0,)), "state")
    file = without_comments(file, header, functools.partial(label_test(mdp), first), on_fault)
    try:
        return table_of(file)
    except SurplusCells:
        file, fault = file.without_long_rows()
    on_fault(fault)
    return table_of(file)


def _of_frame(frame: pd.DataFrame, name: str, schema: Schema, columns: Columns, on_fault: OnFault) -> Table:
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame])
    header = schema.header([trimmed(str(heading)) for heading in frame.columns], columns, name)
    rows = range(1, 1 + len(frame))
    blocks = RepeatedHeaders(lambda: iter([frame]), header, schema, Origin(name)).blanked()
    table = collect(blocks, header, schema, name, rows, on_fault, usual_decimal=".", escaped=False)
    dtypes = {name: frame.dtypes.iloc[places[0]] for name, places in header.places.items() if len(places) == 1}
    categories = {
        name: levels_of(dtype)
        for name, dtype in dtypes.items()
        if (schema.all_labels or name in schema.texts) and isinstance(dtype, pd.CategoricalDtype)
    }
    return dataclasses.replace(table, categories=categories)
