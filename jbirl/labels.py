"""Names of states, actions and parameters."""

from __future__ import annotations

import functools
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int

from jbirl.errors import InputError, Origin


def as_label(value: Any) -> str:
    """A value's text. Whole floats lose their `.0`, which arrays and data frames add to integers."""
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
        return {unicodedata.normalize("NFC", label): position for position, label in enumerate(self)}

    def find(self, label: str) -> int:
        """Its position, or −1. An accent may be joined to its letter or follow it."""
        position = self.positions.get(label)
        return self._composed.get(unicodedata.normalize("NFC", label), -1) if position is None else position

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
