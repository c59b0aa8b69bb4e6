"""Arrays of different sizes as one, so that one compiled program serves them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def grown(array: Any, shape: Sequence[int], filling: float = 0) -> np.ndarray:
    """With `filling` at the ends of its first axes."""
    array = np.asarray(array)
    larger = np.full((*shape, *array.shape[len(shape) :]), filling, array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


def stacked(trees: Sequence[T], axis: int = 0) -> T:
    """Each leaf padded with zeros to the largest. In kernels and in evidence those stand for nothing."""

    def stack(*leaves: Any) -> np.ndarray:
        shape = np.max([np.shape(leaf) for leaf in leaves], axis=0).astype(int)
        return np.stack([leaf if np.shape(leaf) == tuple(shape) else grown(leaf, shape) for leaf in leaves], axis)

    return jax.tree.map(stack, *trees)
