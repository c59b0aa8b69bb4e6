"""Names of states, actions and parameters."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jbirl.core.errors import InputError, Origin
from jbirl.core.spellings import ambiguous, as_shown, lookalikes


def as_label(value: Any) -> str:
    """A value's text. Whole floats lose their `.0`, which arrays and data frames add to integers."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(_in_python_types(value) if isinstance(value, tuple | np.ndarray) else value)


def _in_python_types(value: Any) -> Any:
    """Inside a tuple, NumPy's 3 would be shown as `np.int64(3)`. A row of an array counts as a tuple."""
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        return value.item()
    if isinstance(value, tuple | np.ndarray):
        return getattr(value, "_make", tuple)(map(_in_python_types, value))
    return value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Labels(tuple[str, ...]):
    """Distinct names in a fixed order."""

    @classmethod
    def of(cls, names: Iterable[Any] | None, count: int, kind: str) -> Labels:
        """`count` labels from `names`, or 0, 1, 2, ... without them."""
        if names is None:
            return cls(map(str, range(count)))
        labels = names if isinstance(names, Labels) else cls(map(as_label, names))
        if len(labels) != count:
            raise InputError(f"expected {count} {kind} labels, got {len(labels)}")
        if len(set(labels)) != count:
            raise InputError(f"the {kind} label {Counter(labels).most_common(1)[0][0]!r} is used more than once")
        return labels

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {label: position for position, label in enumerate(self)}

    @functools.cached_property
    def _composed(self) -> dict[str, int]:
        return {as_shown(label): position for position, label in enumerate(self)}

    def find(self, label: str) -> int:
        """Its position, or −1. An accent may be joined to its letter or follow it, and invisible marks do not count."""
        position = self.positions.get(label)
        return self._composed.get(as_shown(label), -1) if position is None else position

    def refuse_lookalikes(
        self,
        kind: str,
        origin: Origin,
        columns: Sequence[Int[np.ndarray, " rows"]] | None = None,
        differ: Callable[[int, int], bool] = lambda one, other: False,
    ) -> None:
        """Refuse two labels that look the same, unless they are known to `differ`.

        `columns` hold each row's position among these. The rows with the rarer spelling are the ones at fault.
        """
        if not (groups := lookalikes(self, kind)):
            return
        rows = np.arange(len(self))[None] if columns is None else np.stack(columns)
        uses, twin = np.bincount(rows[rows >= 0], minlength=len(self)), np.full(len(self) + 1, -1)
        for group in groups:
            first, *others = sorted(group, key=lambda position: -uses[position])
            twin[[other for other in others if not differ(first, other)]] = first

        def cause(row: int) -> str:
            label = next(label for label in rows[:, row] if twin[label] >= 0)
            return ambiguous(kind, self[label], self[twin[label]])

        if columns is None and (twin >= 0).any():
            raise origin.error(cause(int(np.argmax(twin >= 0))))
        origin.refuse(np.logical_or.reduce(twin[rows] >= 0), cause)

    def to_array(self) -> np.ndarray:
        """As objects, since NumPy's own strings are all as long as the longest."""
        return np.array(self, object)

    def locate(self, values: Iterable[Any], kind: str, origin: Origin) -> Int[np.ndarray, " values"]:
        """The position of each value. An unknown one is refused."""
        labels = [as_label(value) for value in values]
        found = np.fromiter(map(self.find, labels), np.int32, len(labels))
        origin.refuse(found < 0, lambda row: self.unknown(labels[row], kind))
        return found

    def position(self, value: Any, kind: str) -> int:
        label = as_label(value)
        if (position := self.find(label)) < 0:
            raise InputError(self.unknown(label, kind))
        return position

    def unknown(self, label: str, kind: str) -> str:
        """The cause to give when `label` is none of these."""
        known = ", ".join(map(repr, self[:6])) + (", ..." if len(self) > 6 else "")
        return f"unknown {kind} {label!r} (the {kind}s are {known})"
