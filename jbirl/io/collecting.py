"""From blocks of unconverted cells to a `Table`'s columns of labels and of numbers."""

from __future__ import annotations

import itertools
import numbers
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jbirl.core.errors import InputError, Origin, RowError
from jbirl.core.labels import as_label
from jbirl.core.spellings import NO_VALUE, trimmed
from jbirl.io import cells, times
from jbirl.io.columns import IDENTIFIERS, Rule
from jbirl.io.schema import Header, Schema
from jbirl.io.tables import EMPTY, LabelColumn, OnFault, Table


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


def collect(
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
    clock: times.Times | None = None
    may_be_times = "episode" in schema.names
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
                # A column of text may yet turn out to hold numbers.
                is_covariate = name not in schema.names or name in schema.texts
                parts = [_cleaned(_factorised(block.iloc[:, place], is_covariate), escaped) for place in places]
                for part in parts:
                    bad[name].add(part, _faults(part, name), rows.start + count)
                column = parts[0]
                if len(parts) > 1:
                    column, causes = _joined(parts, name, parts_of[name])
                    bad[name].add(column, causes, rows.start + count)
                known, blanks = seen[name], NO_VALUE if name in IDENTIFIERS else {""}
                whole[name][span] = column.recode(
                    EMPTY if one in blanks or one in cells.FAULTS else known.setdefault(one, len(known))
                    for one in column.texts
                )
            elif pd.api.types.is_numeric_dtype(series):
                whole[name][span] = series.to_numpy(float, na_value=np.nan)
            elif name == "step" and may_be_times and series.dtype.kind in "Mm":
                clock = clock or times.Times(len(rows))
                clock.add_typed(series, span)
            else:
                written[name] = _factorised(series, typed=True)
        for name in written.keys() & {"tie", "chosen"} & set(schema.names):
            answers = [cells.YES_OR_NO.get(text.strip().lower(), text) for text in written[name].texts]
            written[name] = written[name]._replace(texts=answers)
        if may_be_times and "step" in written:
            step = written["step"]
            if clock is None and _are_times(step) and np.isnan(whole["step"][:count]).all():
                clock = times.Times(len(rows))
            if clock is not None:
                unread = (
                    code for code in clock.add(*written.pop("step"), span) if step.texts[code].strip() not in NO_VALUE
                )
                causes = {code: _cause(step.texts[code], "step", "is not a date or a time") for code in unread}
                bad["step"].add(step, causes, rows.start + count)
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
    for name in may_be_text:
        if name in whole and (key := header.keys.get(name)) and _is_key(key, name, whole[name][:count], header):
            raise InputError(
                f"{source}: the column {name!r} would be read as a feature, but seems to name the {key}, and "
                f"{schema.kind} cannot differ by {key}. Remove the column, or if it is a feature, rename it, as with "
                f"{Rule(f'{key}_feature', (name,))}"
            )
    for name in whole:
        on_fault(bad[name].fault(source))
    if clock is not None:
        owners = pd.DataFrame({name: whole[name][:count] for name in ("subject", "task", "episode") if name in whole})
        episode = owners.groupby(list(owners)).ngroup().to_numpy() if len(owners.columns) else np.zeros(count, int)
        whole["step"] = clock.seconds(episode, Origin(source, rows))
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
        step_is_time=clock is not None,
    )


def _is_key(key: str, name: str, values: Float[np.ndarray, " rows"], header: Header) -> bool:
    """A `step` that follows the state, and is one number or else 0, is the cost of a step, as is one with fractions."""
    if key != "step" or header.places[name] < header.places.get("state", (0,)):
        return True
    distinct = np.unique(values[~np.isnan(values)])
    return bool(np.count_nonzero(distinct) > 1 and distinct[0] >= 0 and (distinct == np.round(distinct)).all())


def _are_times(column: LabelColumn) -> bool:
    """By most of its first few texts, so that one mistyped cell is the one that is refused."""
    some = list(itertools.islice((text for text in column.texts if text.strip() not in NO_VALUE), 9))
    return 2 * sum(map(times.is_time, some)) > len(some)


def _faults(column: LabelColumn, name: str) -> dict[int, str]:
    if cells.FAULTS.keys().isdisjoint(column.texts):
        return {}
    return {code: _cause(text, name, "") for code, text in enumerate(column.texts) if text in cells.FAULTS}


def _cause(text: str, name: str, fault: str) -> str:
    if text in cells.FAULTS:
        return f"the cell in the column {name!r} {cells.FAULTS[text]}"
    return f"{text.strip()[:40]!r} in the column {name!r} {fault}"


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
                causes[code] = _cause(text, name, bad.cause)
    return np.append(values, np.nan)[column.codes], causes


def _factorised(series: pd.Series, typed: bool = False) -> LabelColumn:
    """With `typed`, the text of a number says that it was one."""
    try:
        codes, distinct = pd.factorize(series)
    except TypeError:
        # Lists and arrays, as Parquet holds tuples.
        codes, distinct = pd.factorize(series.map(as_label, na_action="ignore"))
    # As a Python float, a single-precision 0.1 would be 0.10000000149.
    is_single = str(distinct.dtype).lower() == "float32"
    values = list(np.asarray(distinct, np.float32)) if is_single else np.asarray(distinct, object).tolist()
    spell = _typed if typed else as_label
    return LabelColumn([value if type(value) is str else spell(value) for value in values], codes)


def _typed(value: object) -> str:
    is_number = isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool)
    return cells.Typed(as_label(value)) if is_number else as_label(value)


def levels_of(dtype: pd.CategoricalDtype) -> list[str]:
    """As their cells are read."""
    return list(dict.fromkeys(_cleaned(_factorised(pd.Series(dtype.categories)), escaped=False).texts))


def _cleaned(column: LabelColumn, escaped: bool) -> LabelColumn:
    clean = (lambda text: cells.unescape(trimmed(text))) if escaped else trimmed
    return column._replace(texts=[text if type(text) is cells.Typed else clean(text) for text in column.texts])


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
