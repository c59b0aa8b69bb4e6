"""Columns of the data that shift parameters from one decision to the next: conditions, and times.

A *regime* is one combination of their values. Its *codes* are a level's position, an amount or a time for each.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jbirl.core import limits
from jbirl.core.errors import InputError, Origin
from jbirl.core.labels import Labels, as_label, counted
from jbirl.core.wording import either, option
from jbirl.data.in_world import InWorld
from jbirl.data.preferences import Preferences

Codes = Float[np.ndarray, "*regimes conditions"]


class Source(NamedTuple):
    """The rows of the demonstrations, or of the preferences."""

    columns: Mapping[str, np.ndarray]
    counts: Int[np.ndarray, " rows"]
    subjects: Labels
    subject: Int[np.ndarray, " rows"]
    origin: Origin

    @staticmethod
    def all_of(demos: InWorld | None, preferences: Preferences | None) -> list[Source]:
        sources = []
        if demos is not None and demos.n_decisions:
            table = demos.table
            sources.append(Source(table.columns, table.weights, table.subject_labels, table.subject, demos.origin))
        if preferences is not None and preferences.n_judgements:
            judged, columns = preferences.judged, preferences.columns
            sources.append(Source(columns, judged.count, preferences.subjects, judged.subject, Origin("preferences")))
        return sources

    def cells(self, column: str) -> np.ndarray:
        """Numbers or text, of which none is missing."""
        if column not in self.columns:
            remedy = either(f"; read them with keep=[{column!r}]", "")
            raise self.origin.error(f"the column {column!r}, which shifts parameters, is missing{remedy}")
        cells = self.columns[column]
        is_missing = cells == "" if cells.dtype == object else ~np.isfinite(cells)
        self.origin.refuse(is_missing, f"the {column} is missing, or is not a finite number")
        return cells

    @property
    def file_order(self) -> Int[np.ndarray, " rows"]:
        return np.arange(len(self.counts)) if self.origin.rows is None else np.argsort(self.origin.rows, kind="stable")


class Condition(NamedTuple):
    """As the fitted data have it, so that it means the same in any other data."""

    column: str
    shifted: Sequence[str]
    """The names of parameters, among which `reward` stands for all the reward's."""
    kind: Literal["levels", "slope", "drift"]
    values: Sequence[Any]
    """The levels, the mean and the sd, or the times."""
    counts: Sequence[float] = ()
    """Of the observations at each time."""

    @property
    def effects(self) -> list[str]:
        """What follows `NAME:` in the name of each effect."""
        if self.kind == "levels":
            return [f"{self.column}[{level}]" for level in self.values[1:]]
        return [self.column] * (self.kind == "slope")

    @property
    def reference(self) -> str:
        """The value at which it shifts nothing."""
        return self.values[0] if self.kind == "levels" else f"{self.values[0]:.6g}"

    def design(self, code: Float[np.ndarray, "*regimes"]) -> list[Float[np.ndarray, "*regimes"]]:
        """What each effect is multiplied by."""
        if self.kind == "levels":
            return [1.0 * (code == level) for level in range(1, len(self.values))]
        return [(code - self.values[0]) / self.values[1]]

    def coded(self, cells: np.ndarray, origin: Origin) -> Float[np.ndarray, " rows"]:
        if self.kind == "levels":
            return 1.0 * Labels(self.values).locate(cells, f"{self.column} level", origin)
        if cells.dtype == object:
            origin.refuse(_are_text(cells), lambda row: f"the {self.column} must be a number, got {cells[row]!r}")
        return cells.astype(float)

    def value_of(self, code: float) -> Any:
        return self.values[int(code)] if self.kind == "levels" else float(code)

    def describe(self) -> str:
        first, last = self.values[0], self.values[-1]
        if self.kind == "drift":
            scale = f"a random walk over {counted(len(self.values), 'time')}, from {first:.6g} to {last:.6g}"
        else:
            scale = f"against {first!r}" if self.kind == "levels" else f"mean {first:.4g}, sd {last:.4g}"
        return f"{self.column} ({scale}) shifts {', '.join(self.shifted)}"


def conditions_of(
    within: Any, drift: str | Iterable[str], varying: Sequence[str], sources: list[Source]
) -> tuple[Condition, ...]:
    """From entries `NAME:COLUMN`, and `COLUMN`, which shifts those that are `varying`. A saved run's are ready made."""
    if isinstance(within, tuple) and all(isinstance(one, Condition) for one in within) and not drift:
        return within
    shifted: dict[tuple[str, str], list[str]] = {}
    for flag, entries in (("within", within), ("drift", drift)):
        if not isinstance(entries, Iterable) or not all(isinstance(one, str) for one in entries):
            raise InputError(f"{flag} must be a column's name or a list of them, got {entries!r}")
        for entry in [entries] if isinstance(entries, str) else entries:
            if not sources:
                raise InputError(f"{option(flag, entry)} needs demonstrations or preferences with that column")
            name, _, column = ("", "", entry) if entry in sources[0].columns else entry.rpartition(":")
            shifted.setdefault((flag, column), []).extend([name] if name else varying)
    return tuple(
        (_within if flag == "within" else _drift)(column, tuple(dict.fromkeys(names)), sources)
        for (flag, column), names in shifted.items()
    )


def regimes_in(conditions: Sequence[Condition], sources: list[Source]) -> tuple[Codes, Int[np.ndarray, " rows"]]:
    """The distinct regimes, and which one each row of the sources is in."""
    rows = sum(len(source.counts) for source in sources)
    codes, regime = np.zeros((rows, len(conditions))), np.zeros(rows, np.int64)
    if not (rows and conditions):
        return codes_of(conditions, {})[None], regime
    for at, one in enumerate(conditions):
        codes[:, at] = np.concatenate([one.coded(source.cells(one.column), source.origin) for source in sources])
        own = np.unique(codes[:, at], return_inverse=True)[1]
        _, first, regime = np.unique(regime * rows + own, return_index=True, return_inverse=True)
    return codes[first], regime


def codes_of(conditions: Sequence[Condition], values: Mapping[str, Any]) -> Codes:
    """Of one regime. A column that is left out is at its first level, its mean or its first time."""
    columns = Labels(dict.fromkeys(one.column for one in conditions))
    for column in values.keys() - set(columns):
        raise InputError(columns.unknown(column, "condition") if columns else f"no column {column!r} shifts this model")
    cells = [as_label(values.get(one.column, one.values[0])) for one in conditions]
    for one, cell in zip(conditions, cells, strict=True):
        if one.kind != "levels" and _are_text([cell]).any():
            raise InputError(f"the {one.column} must be a number, got {cell!r}")
    return np.array(
        [
            Labels(one.values).position(cell, f"{one.column} level") if one.kind == "levels" else float(cell)
            for one, cell in zip(conditions, cells, strict=True)
        ],
        float,
    )


def _within(column: str, shifted: tuple[str, ...], sources: list[Source]) -> Condition:
    cells, counts = [one.cells(column) for one in sources], np.concatenate([one.counts for one in sources])
    if any(own.dtype == object for own in cells):
        in_order = (as_label(cell) for one, own in zip(sources, cells, strict=True) for cell in own[one.file_order])
        condition = Condition(column, shifted, "levels", levels := Labels(dict.fromkeys(in_order)))
        limits.require_within(len(levels), limits.MAX_LEVELS, f"levels of {column!r}", sources[0].origin.name)
        levels.refuse_lookalikes(f"{column} level", sources[0].origin)
    else:
        mean = np.average(values := np.concatenate(cells), weights=counts)
        sd = np.sqrt(counts @ np.square(values - mean) / max(counts.sum() - 1, 1))
        condition = Condition(column, shifted, "slope", (float(mean), float(sd)))

    codes, regime = regimes_in([condition], sources)
    if len(codes) < 2:
        level = as_label(condition.value_of(codes[0, 0]))
        raise sources[0].origin.error(
            f"the condition {column!r} has one level, {level!r}, so it has no effect to infer"
        )
    subjects = Labels(dict.fromkeys(name for one in sources for name in one.subjects))
    if len(subjects) > 1 and all(one.subjects for one in sources):
        subject = np.concatenate([np.array([*map(subjects.find, one.subjects)])[one.subject] for one in sources])
        if len(np.unique(subject * len(codes) + regime)) == len(subjects):
            raise sources[0].origin.error(
                f"the condition {column!r} is constant within every subject, so it is a covariate; "
                f"give it with {either('covariates=', '--subjects FILE')}"
            )
    return condition


def _drift(column: str, shifted: tuple[str, ...], sources: list[Source]) -> Condition:
    codes, regime = regimes_in([Condition(column, shifted, "drift", [0.0])], sources)
    origin, times = sources[0].origin, codes[:, 0].tolist()
    if len(times) < 2:
        raise origin.error(f"the column {column!r} has one value, {as_label(times[0])}, so nothing can drift over it")
    limits.require_within(len(times), limits.MAX_TIMES, f"distinct values of {column!r} (round them)", origin.name)
    counts = np.bincount(regime, np.concatenate([one.counts for one in sources]))
    return Condition(column, shifted, "drift", times, counts.tolist())


def _are_text(cells: Iterable[str]) -> np.ndarray:
    def is_text(cell: str) -> bool:
        try:
            return not np.isfinite(float(cell))
        except ValueError:
            return True

    return np.fromiter(map(is_text, cells), bool)
