"""Clean columns of labels and of numbers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.core.errors import Cause, Origin, RowError
from jbirl.core.labels import Labels
from jbirl.core.spellings import INTEGER, NO_VALUE, ambiguous, as_shown, twins
from jbirl.io import cells, times
from jbirl.io.schema import Header, Schema

EMPTY = -1
OnFault: TypeAlias = Callable[[RowError | None], None]
"""What becomes of faulty rows, if there are any: they are refused, or noted so as to be skipped."""


def refuse_any(fault: RowError | None) -> None:
    if fault is not None:
        raise fault


class LabelColumn(NamedTuple):
    texts: list[str]
    """Distinct, in order of first appearance."""
    codes: Int[np.ndarray, " rows"]
    """Positions in `texts`, or `EMPTY`."""

    def recode(self, new: Iterable[int]) -> Int[np.ndarray, " rows"]:
        """The entry of `new` for each row's text. Empty cells stay `EMPTY`."""
        return np.array([*new, EMPTY], np.int32)[self.codes]

    def where(self, flags: Iterable[bool]) -> Bool[np.ndarray, " rows"]:
        """The rows whose texts are flagged."""
        return np.array([*flags, False], bool)[self.codes]

    def among(self, rows: Bool[np.ndarray, " rows"]) -> LabelColumn:
        present = np.setdiff1d(codes := self.codes[rows], EMPTY)
        renumbered = np.where(codes == EMPTY, EMPTY, np.searchsorted(present, codes))
        return LabelColumn([self.texts[code] for code in present], renumbered)


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows that hold anything. An empty cell is `EMPTY` among labels and NaN among numbers."""

    name: str
    rows: Int[np.ndarray, " rows"]
    """The number that a spreadsheet shows beside each row."""
    labels: dict[str, LabelColumn]
    numbers: dict[str, Float[np.ndarray, " rows"]]
    header: Header
    usual_decimal: str | None
    """The decimal mark of a file of this kind, unless its numbers show another."""
    step_is_time: bool = False
    """Whether the steps were dates or times. Their seconds order the rows, and do not count decisions."""
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """The levels, in their order, of each column that pandas or Parquet held as a category."""
    apart: Int[np.ndarray, " rows"] | None = None
    """In a log, rows that differ here are of different episodes. Those that agree are of one subject."""
    missed: Bool[np.ndarray, " rows"] | None = None
    is_of_bandit: bool = False

    @property
    def origin(self) -> Origin:
        return Origin(self.name, self.rows)

    @property
    def has_no_response(self) -> Bool[np.ndarray, " rows"]:
        return np.zeros(len(self.rows), bool) if self.missed is None else self.missed

    def __contains__(self, name: str) -> bool:
        return name in self.labels or name in self.numbers

    def label(self, name: str, row: int) -> str:
        return self.labels[name].texts[self.labels[name].codes[row]]

    def step_text(self, row: int) -> str:
        step = self.numbers["step"][row]
        return times.as_text(step) if self.step_is_time and np.isfinite(step) else f"{step:.15g}"

    def blank_breaks(self) -> Int[np.ndarray, " breaks"]:
        """The numbers of the blank rows that lie inside an episode, unless the whole file is double-spaced."""
        is_gap = np.diff(self.rows) > 1
        owners = (self.labels[name].codes for name in ("subject", "task", "episode") if name in self.labels)
        inside = np.logical_and.reduce([is_gap & ~is_gap.all(), *(np.diff(codes) == 0 for codes in owners)])
        return self.rows[:-1][inside] + 1

    def among(self, rows: Bool[np.ndarray, " rows"]) -> Table:
        labels = {name: column.among(rows) for name, column in self.labels.items()}
        numbers = {name: values[rows] for name, values in self.numbers.items()}
        marks = {name: one[rows] for name in ("rows", "apart", "missed") if (one := getattr(self, name)) is not None}
        return dataclasses.replace(self, labels=labels, numbers=numbers, **marks)

    def refuse(self, faulty: Bool[np.ndarray, " rows"], cause: Cause) -> None:
        self.origin.refuse(faulty, cause)

    def positions(
        self, name: str, known: Labels, *, allow_empty: bool = False, on_fault: OnFault = refuse_any
    ) -> Int[np.ndarray, " rows"]:
        """Each row's position in `known`. With `allow_empty`, `NA` and the like are `EMPTY` unless known."""
        column = self.labels[name]
        if not allow_empty:
            on_fault(self.origin.fault(column.codes == EMPTY, f"the {name} is missing"))
        found, is_unknown = self.find(name, known, allow_empty=allow_empty)
        kind = name.removeprefix("next_").removeprefix("previous_")
        on_fault(self.origin.fault(is_unknown, lambda row: known.unknown(self.label(name, row), kind)))
        return found

    def find(
        self, name: str, known: Labels, *, allow_empty: bool = False
    ) -> tuple[Int[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
        """As `positions`, with `EMPTY` for the labels that are unknown; and which rows have those."""
        column = self.labels[name]
        found = [known.positions.get(text, EMPTY) for text in column.texts]
        is_blank = [allow_empty and text in NO_VALUE for text in column.texts]
        unmatched = [code for code, blank in enumerate(is_blank) if found[code] == EMPTY and not blank]
        spellings = _by_plain_spelling(known) if unmatched else {}
        for code in unmatched:
            found[code] = spellings.get(cells.plain_spelling(column.texts[code]), EMPTY)
        is_unknown = column.where(at == EMPTY and not blank for at, blank in zip(found, is_blank, strict=True))
        return column.recode(found), is_unknown

    @staticmethod
    def are_among(texts: Iterable[str], known: Labels) -> list[bool]:
        """Whether `positions` would find each."""
        spellings = _by_plain_spelling(known)
        return [text in known.positions or spellings.get(cells.plain_spelling(text), EMPTY) != EMPTY for text in texts]

    def require(self, schema: Schema, *names: str) -> None:
        """Refuse a table without these columns, which `schema` leaves optional."""
        schema._replace(required=names).require(self.header, self.name)
        for name in names:
            self.refuse(np.full(len(self.rows), name not in self), f"the {name} is missing")

    def refuse_repeats(self, keys: Int[np.ndarray, " rows"], cause: Cause) -> None:
        is_first = np.zeros(len(keys), bool)
        is_first[np.unique(keys, return_index=True)[1]] = True
        self.refuse(~is_first, cause)

    def define(self, *names: str, allow_empty: tuple[str, ...] = ()) -> tuple[Labels, list[Int[np.ndarray, " rows"]]]:
        """The labels that these columns introduce, and each column as positions among them.

        Subjects, tasks and episodes that look the same are refused. For states and actions, see `refuse_lookalikes`.
        """
        for name in names:
            if name not in allow_empty:
                self.refuse(self.labels[name].codes == EMPTY, f"the {name} is missing")
        plain = {name: self._plain_spellings(name) for name in names}
        spellings = (pair for name in names for pair in zip(plain[name], self.labels[name].texts, strict=True))
        labels, position = in_order(spellings)
        columns = [self.labels[name].recode(map(position.__getitem__, plain[name])) for name in names]
        if names == ("episode",):
            self._refuse_lookalike_episodes(labels, columns[0])
        elif names in (("subject",), ("task",)):
            self.refuse_lookalikes(names[0], labels, columns)
        return labels, columns

    def refuse_lookalikes(
        self,
        kind: str,
        labels: Labels,
        columns: Sequence[Int[np.ndarray, " rows"]],
        partner: Int[np.ndarray, " rows"] | None = None,
    ) -> None:
        """Refuse `Quay` beside `quay` among `labels`, in which `columns` hold positions.

        Two are shown to differ if, in the first column, both have a row with the same `partner`.
        """
        partners = _values_beside(columns[0], *(() if partner is None else (partner,)))
        labels.refuse_lookalikes(kind, self.origin, columns, lambda one, other: bool(partners(one) & partners(other)))

    def _refuse_lookalike_episodes(self, labels: Labels, episode: Int[np.ndarray, " rows"]) -> None:
        """Two differ if, for each subject and task that has both, both have the same step."""
        owner = np.zeros(len(episode), np.int64)
        for column in (self.labels[name] for name in ("subject", "task") if name in self):
            owner = owner * (len(column.texts) + 1) + column.codes + 1
        owners = _values_beside(episode, owner)
        moments = _values_beside(episode, owner, self.numbers["step"]) if "step" in self else _values_beside(episode)

        def differ(one: int, other: int) -> bool:
            return owners(one) & owners(other) <= {moment[:1] for moment in moments(one) & moments(other)}

        labels.refuse_lookalikes("episode", self.origin, [episode], differ)

    def _plain_spellings(self, name: str) -> list[str]:
        column = self.labels[name]
        if not cells.DITTO_MARKS.isdisjoint(column.texts):
            is_ditto = column.where(text in cells.DITTO_MARKS for text in column.texts)
            self.refuse(is_ditto, f"the {name} is a ditto mark; write the label out")
        keys = list(map(cells.plain_spelling, column.texts))
        twin_of = {
            code: column.texts[first]
            for first, *others in twins(keys)
            for code in others
            if as_shown(column.texts[code]) != as_shown(column.texts[first])
        }
        if twin_of:
            self.refuse(
                np.isin(column.codes, list(twin_of)),
                lambda row: ambiguous(name, self.label(name, row), twin_of[column.codes[row]]),
            )
        return keys


def _values_beside(labels: Int[np.ndarray, " rows"], *columns: np.ndarray) -> Callable[[int], set[tuple[float, ...]]]:
    """From a label to what `columns` hold in its rows. Lookalikes are rare, so rows are sorted on demand."""

    @functools.cache
    def by_label() -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(labels, kind="stable")
        return labels[order], order

    def beside(label: int) -> set[tuple[float, ...]]:
        in_turn, order = by_label()
        start, stop = in_turn.searchsorted(np.array([label, label + 1], in_turn.dtype))
        return set(zip(*(column[order[start:stop]].tolist() for column in columns), strict=True))

    return beside


def in_order(spellings: Iterable[tuple[str, str]]) -> tuple[Labels, dict[str, int]]:
    """Labels from plain spellings and their texts, and each plain spelling's position among them.

    They come in order of first appearance, or in numeric order if all are integers.
    """
    text_of: dict[str, str] = {}
    for key, text in spellings:
        text_of.setdefault(key, text)
    integers = all(map(INTEGER.fullmatch, text_of))
    keys = sorted(text_of, key=int) if integers else list(text_of)
    return Labels(keys if integers else map(str, text_of.values())), {key: at for at, key in enumerate(keys)}


def _by_plain_spelling(known: Labels) -> dict[str, int]:
    """A spelling that two labels share stands for neither."""
    positions: dict[str, int] = {}
    for position, label in enumerate(known):
        key = cells.plain_spelling(label.strip())
        positions[key] = EMPTY if key in positions else position
    return positions
