"""Arrays that carry their own labels, as those of pandas and xarray do, put in the order of a world's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jbirl.core.errors import InputError, Origin
from jbirl.core.labels import Labels, as_label
from jbirl.core.spellings import NO_VALUE

Axis = tuple[str, Labels] | None
"""What an axis is of, such as "state", and its labels. None leaves it as it is."""


@dataclass(frozen=True)
class Labelled:
    """An array, and the labels of its first axes."""

    values: np.ndarray
    axes: list[Sequence[Any] | None]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype)


def labels_along(values: Any) -> list[Sequence[Any] | None]:
    """Each axis's own labels, of a Series, a DataFrame, a DataArray or a list of them. Empty for anything else."""
    if isinstance(values, list | tuple):
        return [None, *inner] if values and (inner := labels_along(values[0])) else []
    if isinstance(values, Labelled) or hasattr(values, "iloc"):
        return list(values.axes)
    return [values.indexes.get(name) for name in values.dims] if hasattr(values, "isel") else []


def aligned(values: Any, what: str, *axes: Axis, absent: float | None = None) -> Any:
    """Labelled `values` as a NumPy array whose first axes follow `axes`. Other values are returned as they are.

    A label that is unknown or repeated is refused, and so is one that is lacking, unless `absent` is its value.
    """
    if not (own := labels_along(values)):
        return values
    if isinstance(values, list | tuple):
        parts = [aligned(part, what, *axes[1:], absent=absent) for part in values]
        if len({np.shape(part) for part in parts}) > 1:
            raise InputError(f"{what}: its parts differ in shape")
        return np.array(parts)
    array = np.asarray(values)
    for number, (index, axis) in enumerate(zip(own, axes, strict=False)):
        if index is None or axis is None or (source := _sources(index, what, *axis)) is None:
            continue
        if absent is None and (source < 0).any():
            raise InputError(f"{what}: there is no entry for {axis[0]} {axis[1][np.argmin(source)]!r}")
        if (source < 0).any():
            array = np.insert(array, array.shape[number], absent or 0, number)
        array = array.take(source, number)
    return array


def is_numbering(index: Sequence[Any]) -> bool:
    """Whether it is 0, 1, 2, ..., which pandas gives to data without labels."""
    return np.asarray(index).dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def is_empty(value: Any) -> bool:
    """Whether it is what NumPy or pandas put in an empty cell."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def defined(values: Iterable[Any] | None, kind: str, origin: Origin) -> tuple[Labels, np.ndarray | None]:
    """The labels that these introduce, and each one's position, or None if all are empty. Some must not be."""
    texts = ["" if is_empty(value) else as_label(value) for value in (() if values is None else values)]
    texts = ["" if text in NO_VALUE else text for text in texts]
    if not any(texts):
        return Labels(), None
    origin.refuse(np.array([not text for text in texts]), f"the {kind} is missing")
    labels = Labels(dict.fromkeys(texts))
    positions = np.array([labels.positions[text] for text in texts])
    labels.refuse_lookalikes(kind, origin, [positions])
    return labels, positions


def _sources(index: Sequence[Any], what: str, kind: str, labels: Labels) -> np.ndarray | None:
    """Where each of `labels` is in `index`, or −1. None if `index` only numbers the entries."""
    found = np.array([labels.find(as_label(label)) for label in index], int)
    if is_numbering(index) and len(index) == len(labels):
        if (found < 0).any() or is_numbering(found.tolist()):
            return None
        raise InputError(
            f"{what}: the index 0, 1, 2, ... may be positions or the {kind}s of those names, which are in another "
            "order; give an array for positions, or an index of text for labels"
        )
    if (found < 0).any():
        raise InputError(f"{what}: {labels.unknown(as_label(index[int(np.argmin(found))]), kind)}")
    if (uses := np.bincount(found, minlength=1)).max() > 1:
        raise InputError(f"{what}: the {kind} {labels[uses.argmax()]!r} is listed twice")
    source = np.full(len(labels), -1)
    source[found] = np.arange(len(found))
    return source
