"""Names of states, actions and parameters."""

from __future__ import annotations

import functools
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
    return str(value)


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

    def locate(self, values: Iterable[Any], kind: str, origin: Origin) -> Int[np.ndarray, " values"]:
        """The position of each value. An unknown one is refused."""
        labels = [as_label(value) for value in values]
        found = np.fromiter((self.positions.get(label, -1) for label in labels), np.int32, len(labels))
        if (found < 0).any():
            first = int(np.argmax(found < 0))
            raise origin.error(self.unknown(labels[first], kind), first)
        return found

    def position(self, value: Any, kind: str) -> int:
        label = as_label(value)
        if label not in self.positions:
            raise InputError(self.unknown(label, kind))
        return self.positions[label]

    def unknown(self, label: str, kind: str) -> str:
        """The cause to give when `label` is none of these."""
        known = ", ".join(map(repr, self[:6])) + (", ..." if len(self) > 6 else "")
        return f"unknown {kind} {label!r} (the {kind}s are {known})"
