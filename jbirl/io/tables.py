"""From a file or a data frame to clean columns of labels and of numbers."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jbirl import limits
from jbirl.errors import InputError, Origin
from jbirl.io import cells
from jbirl.io.delimited import DelimitedFile
from jbirl.io.lost_rows import check_titles, data_test, without_swallowed_rows
from jbirl.labels import Labels, as_label
from jbirl.mdp.mdp import MDP
from jbirl.tasks.tasks import Tasks

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
EMPTY = -1
LABEL_COLUMNS = ("subject", "task", "episode", "state", "action", "next_state")


class Schema(NamedTuple):
    """A kind of table. With `open_ended`, every other named column holds numbers and keeps its own name."""

    kind: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    open_ended: bool = False
    renamed: tuple[tuple[str, str], ...] = ()
    """Headings, and the names under which their columns are read."""
    dispensable: tuple[str, ...] = ()
    """Those of `required` that the reader can sometimes do without."""

    def column(self, heading: str) -> str | None:
        if name := dict(self.renamed).get(heading):
            return name
        squeezed = re.sub(r"[\s_.-]", "", cells.as_shown(heading)).casefold()
        return next((name for name in self.required + self.optional if name.replace("_", "") == squeezed), None)

    def score(self, headings: list[str]) -> int:
        """How much a row looks like the header. A title has one cell, so it loses a tie."""
        return 2 * len(set(map(self.column, headings)) & set(self.required)) + (sum(map(bool, headings)) > 1)

    def holds_labels(self, name: str) -> bool:
        return name in LABEL_COLUMNS and name in self.required + self.optional


class LabelColumn(NamedTuple):
    texts: list[str]
    """Distinct, in order of first appearance."""
    codes: Int[np.ndarray, " rows"]
    """Positions in `texts`, or `EMPTY`."""

    def recode(self, new: Iterable[int]) -> Int[np.ndarray, " rows"]:
        """The entry of `new` for each row's text. Empty cells stay `EMPTY`."""
        return np.array([*new, EMPTY], np.int32)[self.codes]


@dataclass(frozen=True)
class Table:
    """The rows that hold anything. An empty cell is `EMPTY` among labels and NaN among numbers."""

    name: str
    rows: Int[np.ndarray, " rows"]
    """The number that a spreadsheet shows beside each row."""
    labels: dict[str, LabelColumn]
    numbers: dict[str, Float[np.ndarray, " rows"]]
    headings: tuple[str, ...] = ()

    @property
    def origin(self) -> Origin:
        return Origin(self.name, self.rows)

    def __contains__(self, name: str) -> bool:
        return name in self.labels or name in self.numbers

    def label(self, name: str, row: int) -> str:
        return self.labels[name].texts[self.labels[name].codes[row]]

    def refuse(self, faulty: Bool[np.ndarray, " rows"], cause: str) -> None:
        if faulty.any():
            raise self.origin.error(cause, np.argmax(faulty))

    def positions(self, name: str, known: Labels, *, allow_empty: bool = False) -> Int[np.ndarray, " rows"]:
        """Each row's position in `known`. With `allow_empty`, `NA` and the like are `EMPTY` unless known."""
        column = self.labels[name]
        if not allow_empty:
            self.refuse(column.codes == EMPTY, f"the {name} is missing")
        found = [known.positions.get(text, EMPTY) for text in column.texts]
        unmatched = [
            code
            for code, text in enumerate(column.texts)
            if found[code] == EMPTY and not (allow_empty and text in cells.NO_VALUE)
        ]
        spellings = _by_plain_spelling(known) if unmatched else {}
        for code in unmatched:
            found[code] = spellings.get(cells.plain_spelling(column.texts[code]), EMPTY)
            if found[code] == EMPTY:
                self.refuse(column.codes == code, known.unknown(column.texts[code], name.removeprefix("next_")))
        return column.recode(found)

    @staticmethod
    def are_among(texts: Iterable[str], known: Labels) -> list[bool]:
        """Whether `positions` would find each."""
        spellings = _by_plain_spelling(known)
        return [text in known.positions or spellings.get(cells.plain_spelling(text), EMPTY) != EMPTY for text in texts]

    def require(self, schema: Schema, *names: str) -> None:
        """Refuse a table without these columns, which `schema` leaves optional."""
        _find_columns(list(self.headings), schema._replace(required=names, optional=(), open_ended=False), self.name)
        for name in names:
            self.refuse(np.full(len(self.rows), name not in self), f"the {name} is missing")

    def define(self, *names: str, allow_empty: tuple[str, ...] = ()) -> tuple[Labels, list[Int[np.ndarray, " rows"]]]:
        """The labels that these columns introduce, and each column as positions among them.

        They come in order of first appearance, or in numeric order if all are integers.
        """
        for name in names:
            if name not in allow_empty:
                self.refuse(self.labels[name].codes == EMPTY, f"the {name} is missing")
        spelling_of: dict[str, str] = {}
        plain = {name: self._plain_spellings(name) for name in names}
        for name in names:
            for key, text in zip(plain[name], self.labels[name].texts, strict=True):
                spelling_of.setdefault(key, text)
        integers = all(map(cells.INTEGER.fullmatch, spelling_of))
        keys = sorted(spelling_of, key=int) if integers else list(spelling_of)
        position = {key: at for at, key in enumerate(keys)}
        columns = [self.labels[name].recode(map(position.__getitem__, plain[name])) for name in names]
        return Labels(keys if integers else spelling_of.values()), columns

    def _plain_spellings(self, name: str) -> list[str]:
        column = self.labels[name]
        for mark in cells.DITTO_MARKS.intersection(column.texts):
            self.refuse(column.codes == column.texts.index(mark), f"the {name} is a ditto mark; write the label out")
        keys = list(map(cells.plain_spelling, column.texts))
        for group in twins(keys):
            first, *others = (column.texts[code] for code in group)
            for code, text in zip(group[1:], others, strict=True):
                if cells.as_shown(text) != cells.as_shown(first):
                    self.refuse(column.codes == code, ambiguous(name, text, first))
        return keys


def twins(keys: Sequence[Hashable]) -> list[list[int]]:
    """The positions of each key that occurs more than once."""
    groups: dict[Hashable, list[int]] = {}
    if len(set(keys)) < len(keys):
        for position, key in enumerate(keys):
            groups.setdefault(key, []).append(position)
    return [group for group in groups.values() if len(group) > 1]


def ambiguous(kind: str, label: str, twin: str) -> str:
    return (
        f"the {kind} {label!r} is ambiguous beside {twin!r}: "
        "spell them alike if they are the same, and rename one if they are not"
    )


def read_table(source: Source, schema: Schema, most_rows: int, mdp: MDP | Tasks | None = None) -> Table:
    """An optional column with nothing in it counts as absent. The labels of `mdp` help to tell data from prose."""
    if isinstance(source, pd.DataFrame):
        limits.require_within(len(source), most_rows, "rows", schema.kind)
        frame = source.reset_index([name for name in source.index.names if name and name not in source])
        columns = _find_columns([str(heading).strip() for heading in frame.columns], schema, schema.kind)
        rows = range(1, 1 + len(frame))
        return _collect([frame], columns, schema, schema.kind, rows, usual_decimal=".", escaped=False)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{schema.kind}: expected a path or a pandas DataFrame, got {type(source).__name__}")
    file = DelimitedFile.open(source, most_rows, schema.score)
    columns = _find_columns(file.header, schema, file.name)
    rows = file.rows()
    is_data = data_test(columns.places, schema.holds_labels, mdp)
    check_titles(file, is_data)
    return _collect(
        without_swallowed_rows(file, file.blocks({*columns.places.values(), *columns.nameless}), len(rows), is_data),
        columns,
        schema,
        file.name,
        rows,
        usual_decimal="." if file.delimiter == "," else None,
        escaped=True,
    )


class _Columns(NamedTuple):
    places: dict[str, int]
    nameless: list[int]
    """In an open-ended table these must be empty, since they would be read if they had a name."""
    ignored: list[str]
    headings: tuple[str, ...]


def _find_columns(headings: list[str], schema: Schema, source: str) -> _Columns:
    places: dict[str, int] = {}
    nameless, ignored = [], []
    for place, heading in enumerate(headings):
        name = schema.column(heading)
        # pandas writes its index under no name, reads that back as `Unnamed: 0`, and resets it as `index`.
        index = heading.startswith("Unnamed: 0") or (place == 0 and heading in ("", "index"))
        unnamed = not heading or heading.startswith("Unnamed: ")
        if name is None and (index or not (unnamed or schema.open_ended)):
            ignored.append(repr(heading) if heading else "1 (no name)")
        elif unnamed:
            nameless.append(place)
        elif places.setdefault(name or heading, place) != place:
            raise InputError(f"{source}: there are two columns for {name or heading!r}")
    if missing := [name for name in schema.required if name not in (*places, *schema.dispensable)]:
        found = ", ".join(repr(heading[:40]) for heading in headings[:12]) or "no columns"
        raise InputError(
            f"{source}: the column {missing[0]!r} is missing "
            f"(the {schema.kind} must have {', '.join(schema.required)}; found {found})"
        )
    return _Columns(places, nameless, ignored, tuple(headings))


def _collect(
    blocks: Iterable[pd.DataFrame],
    columns: _Columns,
    schema: Schema,
    source: str,
    rows: range,
    *,
    usual_decimal: str | None,
    escaped: bool,
) -> Table:
    """Python sees each distinct text of a block once; the rows themselves stay in NumPy."""
    places, nameless, ignored, headings = columns
    seen: dict[str, dict[str, int]] = {name: {} for name in places if schema.holds_labels(name)}
    # Allocated once: pieces joined at the end would leave their memory behind in the heap.
    whole = {name: np.empty(len(rows), np.int32 if name in seen else float) for name in places}
    # In an open-ended table, a column that holds more remarks than anything else is no column of numbers.
    may_be_text = [name for name in places if name not in schema.required + schema.optional]
    faults: dict[str, InputError] = {}
    remarks: Counter[str] = Counter()
    notation, count = None, 0
    for block in blocks:
        for place in nameless:
            if any(map(str.strip, _factorised(block.iloc[:, place]).texts)):
                if schema.open_ended:
                    raise InputError(f"{source}: column {place + 1} has values but no name")
                ignored.append(f"{place + 1} (no name)")
        written, span = {}, slice(count, count + len(block))
        for name, place in places.items():
            series = block.iloc[:, place]
            if name in seen:
                whole[name][span] = _label_codes(_factorised(series), seen[name], escaped)
            elif pd.api.types.is_numeric_dtype(series):
                whole[name][span] = series.to_numpy(float, na_value=np.nan)
            else:
                written[name] = _factorised(series)
        texts = [text for column in written.values() for text in column.texts]
        notation = notation or cells.Notation.of(texts, usual_decimal)
        for name, column in written.items():
            try:
                whole[name][span] = _numbers(column, notation, name, Origin(source, rows[span]))
            except InputError as fault:
                if name not in may_be_text:
                    raise
                faults.setdefault(name, fault)
                remarks[name] += (column.recode(map(cells.is_remark, column.texts)) > 0).sum()
                filled = column.recode(text.strip() not in cells.NO_VALUE for text in column.texts) > 0
                whole[name][span] = np.where(filled, 0, np.nan)
        count += len(block)

    for name in may_be_text:
        n_filled = np.count_nonzero(~np.isnan(whole[name][:count]))
        if 2 * remarks[name] > n_filled or not n_filled:
            ignored.append(f"{name!r} ({'text' if n_filled else 'empty'})")
            del whole[name]
        elif name in faults:
            raise faults[name]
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
        headings,
    )


def _factorised(series: pd.Series) -> LabelColumn:
    codes, distinct = pd.factorize(series)
    values = np.asarray(distinct, object).tolist()
    return LabelColumn([value if type(value) is str else as_label(value) for value in values], codes)


def _label_codes(column: LabelColumn, seen: dict[str, int], escaped: bool) -> Int[np.ndarray, " rows"]:
    texts = map(str.strip, column.texts)
    labels = map(cells.unescape, texts) if escaped else texts
    return column.recode(seen.setdefault(label, len(seen)) if label else EMPTY for label in labels)


def _numbers(column: LabelColumn, notation: cells.Notation, name: str, origin: Origin) -> Float[np.ndarray, " rows"]:
    try:
        return np.append(notation.numbers(column.texts), np.nan)[column.codes]
    except cells.BadNumber as bad:
        first = np.argmax(column.codes == column.texts.index(bad.cell))
        raise origin.error(f"{bad.cell.strip()[:40]!r} in the column {name!r} {bad.cause}", first) from None


def _by_plain_spelling(known: Labels) -> dict[str, int]:
    """A spelling that two labels share stands for neither."""
    positions: dict[str, int] = {}
    for position, label in enumerate(known):
        key = cells.plain_spelling(label.strip())
        positions[key] = EMPTY if key in positions else position
    return positions
