"""From a file or a data frame to a `Table`."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jbirl import limits
from jbirl.errors import InputError, Origin, RowError
from jbirl.io import cells, formats
from jbirl.io.columns import IDENTIFIERS, Columns, squeezed
from jbirl.io.delimited import DelimitedFile, SurplusCells
from jbirl.io.lost_rows import check_titles, data_test, without_swallowed_rows
from jbirl.io.schema import Header, Schema
from jbirl.io.tables import EMPTY, LabelColumn, OnFault, Table, refuse_any
from jbirl.labels import as_label
from jbirl.mdp.mdp import MDP
from jbirl.spellings import NO_VALUE, trimmed
from jbirl.tasks.tasks import Tasks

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
    if formats.suffix(name) in formats.PARQUET:
        frame = formats.parquet_frame(name, most_rows, true_categories=schema.all_labels)
        return _of_frame(frame, name, schema, columns, on_fault)
    dates: dict[int, tuple[int, str]] = {}
    if formats.suffix(name) in formats.WORKBOOKS:
        file, dates = _one_sheet(name, formats.sheets(name, most_rows), schema, columns)
    else:
        file = DelimitedFile.of(
            name, formats.text_bytes(name, most_rows), lambda row: schema.score(row, columns), columns.encoding
        )
    header = schema.header(file.header, columns, name)
    for column, places in header.places.items():
        for row, text in (dates[place] for place in places if place in dates and schema.holds_labels(column)):
            if row > file.header_row:
                Origin(name, [row]).warn(
                    f"the {column} is a date or a time, and is read as the label {text!r}. If the spreadsheet made it "
                    "of a label such as 1-2 or 3:4, format the column as text and enter it again",
                    0,
                )
    is_data = data_test(header.places, schema.holds_labels, mdp)
    check_titles(file, is_data)

    def table_of(file: DelimitedFile) -> Table:
        wanted, rows = {*header.nameless, *(place for some in header.places.values() for place in some)}, file.rows()
        blocks = without_swallowed_rows(file, file.blocks(wanted), len(rows), is_data)
        decimal = "." if file.delimiter == "," else None
        return _collect(blocks, header, schema, name, rows, on_fault, usual_decimal=decimal, escaped=True)

    try:
        return table_of(file)
    except SurplusCells:
        file, fault = file.without_long_rows()
    on_fault(fault)
    return table_of(file)


def _of_frame(frame: pd.DataFrame, name: str, schema: Schema, columns: Columns, on_fault: OnFault) -> Table:
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame])
    header = schema.header([str(heading).strip() for heading in frame.columns], columns, name)
    rows = range(1, 1 + len(frame))
    table = _collect([frame], header, schema, name, rows, on_fault, usual_decimal=".", escaped=False)
    dtypes = {name: frame.dtypes.iloc[places[0]] for name, places in header.places.items() if len(places) == 1}
    categories = {
        name: list(dict.fromkeys(_cleaned(_factorised(pd.Series(dtype.categories)), escaped=False).texts))
        for name, dtype in dtypes.items()
        if schema.all_labels and isinstance(dtype, pd.CategoricalDtype)
    }
    return dataclasses.replace(table, categories=categories)


def _one_sheet(
    name: str, sheets: list[formats.Sheet], schema: Schema, columns: Columns
) -> tuple[DelimitedFile, dict[int, tuple[int, str]]]:
    """The sheet with the columns of this kind of table, or among several the one named after it; and its dates."""
    if not sheets:
        raise InputError(f"{name}: the workbook is empty")
    score = functools.partial(schema.score, columns=columns)
    files = [DelimitedFile.of(name, sheet.text, score, delimiters=",") for sheet in sheets]
    found = [score(file.header) // 2 for file in files]
    needed = len(schema.required) - len(schema.dispensable)
    fitting = [at for at, count in enumerate(found) if count >= needed]
    titles = {schema.kind, "demos" if schema.kind == "demonstrations" else None}
    fitting = [at for at in fitting if squeezed(sheets[at].name) in titles] or fitting
    if len(fitting) > 1:
        raise InputError(
            f"{name}: the sheets {', '.join(repr(sheets[at].name) for at in fitting)} could each be the {schema.kind}; "
            f"put all their rows on one sheet, or name the right one {schema.kind!r}"
        )
    best = fitting[0] if fitting else int(np.argmax(found))
    if others := ", ".join(repr(sheet.name) for sheet in sheets if sheet is not sheets[best]):
        Origin(name).warn(f"read the {schema.kind} from the sheet {sheets[best].name!r}, and ignored {others}")
    return files[best], sheets[best].dates


class _BadCells:
    """Those of one column, from all the blocks."""

    def __init__(self) -> None:
        self.rows: list[Int[np.ndarray, " bad"]] = []
        self.causes: list[str] = []

    def add(self, column: LabelColumn, causes: dict[int, str], first_row: int) -> None:
        if causes:
            indices = np.flatnonzero(np.isin(column.codes, list(causes)))
            self.rows.append(first_row + indices)
            self.causes += map(causes.__getitem__, column.codes[indices].tolist())

    def fault(self, source: str) -> RowError | None:
        origin = Origin(source, np.concatenate(self.rows) if self.rows else [])
        return origin.fault(np.ones(len(self.causes), bool), self.causes.__getitem__)


def _collect(
    blocks: Iterable[pd.DataFrame],
    header: Header,
    schema: Schema,
    source: str,
    rows: range,
    on_fault: OnFault,
    *,
    usual_decimal: str | None,
    escaped: bool,
) -> Table:
    """Python sees each distinct text of a block once; the rows themselves stay in NumPy."""
    seen: dict[str, dict[str, int]] = {name: {} for name in header.places if schema.holds_labels(name)}
    parts_of: dict[str, dict[str, tuple[str, ...]]] = {name: {} for name in seen}
    # Allocated once: pieces joined at the end would leave their memory behind in the heap.
    whole = {name: np.empty(len(rows), np.int32 if name in seen else float) for name in header.places}
    # In an open-ended table, a column that holds more remarks than anything else is no column of numbers.
    may_be_text = [name for name in header.places if name not in (*schema.names, *seen)]
    bad = {name: _BadCells() for name in header.places}
    remarks: Counter[str] = Counter()
    notation, count, nameless = None, 0, {}
    for block in blocks:
        for place in header.nameless:
            if any(map(str.strip, _factorised(block.iloc[:, place]).texts)):
                if schema.open_ended:
                    raise InputError(f"{source}: column {place + 1} has values but no name")
                nameless[place] = f"{place + 1} (no name)"
        written, span = {}, slice(count, count + len(block))
        for name, places in header.places.items():
            series = block.iloc[:, places[0]]
            if name in seen:
                column, *others = (_cleaned(_factorised(block.iloc[:, place]), escaped) for place in places)
                if others:
                    column, causes = _joined([column, *others], name, parts_of[name])
                    bad[name].add(column, causes, rows.start + count)
                known, blanks = seen[name], NO_VALUE if name in IDENTIFIERS else {""}
                whole[name][span] = column.recode(
                    EMPTY if one in blanks else known.setdefault(one, len(known)) for one in column.texts
                )
            elif pd.api.types.is_numeric_dtype(series):
                whole[name][span] = series.to_numpy(float, na_value=np.nan)
            else:
                written[name] = _factorised(series)
        texts = [text for column in written.values() for text in column.texts]
        notation = notation or cells.Notation.of(texts, usual_decimal)
        for name, column in written.items():
            whole[name][span], causes = numbers_in(column, notation, name)
            bad[name].add(column, causes, rows.start + count)
            if causes and name in may_be_text:
                remarks[name] += column.where(map(cells.is_remark, column.texts)).sum()
        count += len(block)

    ignored = [*header.ignored, *nameless.values()]
    for name in may_be_text:
        n_filled = np.count_nonzero(~np.isnan(whole[name][:count])) + len(bad[name].causes)
        if 2 * remarks[name] > n_filled or not n_filled:
            ignored.append(f"{name!r} ({'text' if n_filled else 'empty'})")
            del whole[name]
    for name in whole:
        on_fault(bad[name].fault(source))
    if ignored:
        Origin(source).warn(f"ignored the column{'s' * (len(set(ignored)) > 1)} {', '.join(dict.fromkeys(ignored))}")

    present, used = {}, np.zeros(count, bool)
    for name in list(whole):
        values = whole.pop(name)[:count]
        filled = values != EMPTY if name in seen else ~np.isnan(values)
        used |= filled
        if name not in schema.optional or filled.any():
            present[name] = values
    kept = slice(None) if used.all() else used
    return Table(
        source,
        np.arange(rows.start, rows.start + count, dtype=np.int32)[kept],
        {name: LabelColumn(list(seen[name]), values[kept]) for name, values in present.items() if name in seen},
        {name: values[kept] for name, values in present.items() if name not in seen},
        header._replace(nameless=list(nameless)),
        usual_decimal,
    )


def numbers_in(
    column: LabelColumn, notation: cells.Notation, name: str
) -> tuple[Float[np.ndarray, " rows"], dict[int, str]]:
    """With NaN for each text that is not a number, and why not by its code."""
    causes = {}
    try:
        values = notation.numbers(column.texts)
    except cells.BadNumber:
        values = np.full(len(column.texts), np.nan)
        for code, text in enumerate(column.texts):
            try:
                (values[code],) = notation.numbers([text])
            except cells.BadNumber as bad:
                causes[code] = f"{text.strip()[:40]!r} in the column {name!r} {bad.cause}"
    return np.append(values, np.nan)[column.codes], causes


def _factorised(series: pd.Series) -> LabelColumn:
    try:
        codes, distinct = pd.factorize(series)
    except TypeError:
        # Lists and arrays, as Parquet holds tuples.
        codes, distinct = pd.factorize(series.map(as_label, na_action="ignore"))
    # As a Python float, a single-precision 0.1 would be 0.10000000149.
    is_single = str(distinct.dtype).lower() == "float32"
    values = list(np.asarray(distinct, np.float32)) if is_single else np.asarray(distinct, object).tolist()
    return LabelColumn([value if type(value) is str else as_label(value) for value in values], codes)


def _cleaned(column: LabelColumn, escaped: bool) -> LabelColumn:
    texts = map(trimmed, column.texts)
    return column._replace(texts=list(map(cells.unescape, texts) if escaped else texts))


def _joined(
    parts: list[LabelColumn], name: str, parts_of: dict[str, tuple[str, ...]]
) -> tuple[LabelColumn, dict[int, str]]:
    """And why, by its code, any text was left empty. `parts_of` holds what each label so far was made of."""
    codes = np.zeros(len(parts[0].codes), np.int64)
    for part in parts:
        codes = pd.factorize(codes * (len(part.texts) + 1) + part.codes + 1)[0]
    first = np.unique(codes, return_index=True)[1]
    texts, causes = [], {}
    for code, row in enumerate(
        zip(*(np.array([*part.texts, ""], object)[part.codes[first]] for part in parts), strict=True)
    ):
        label, plain = cells.joined(row), tuple(map(cells.plain_spelling, row))
        if NO_VALUE.issuperset(row):
            label = ""
        elif not all(row):
            causes[code] = f"a part of the {name} {label!r} is missing"
        elif parts_of.setdefault(label, plain) != plain:
            causes[code] = f"the {name} {label!r} is ambiguous, since both {row} and {parts_of[label]} join into it"
        texts.append("" if code in causes else label)
    return LabelColumn(texts, codes), causes
