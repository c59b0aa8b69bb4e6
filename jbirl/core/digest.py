"""Short digests, by which each part of a model tells a changed self from the same one. Saved runs hold them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

# Spreadsheets save 15 digits.
SKETCH_TOLERANCE = 1e-13


def digest(*parts: Any) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray | np.generic)
        hashed.update(np.asarray(part, "<f8").tobytes() if is_array else repr(part).encode())
    return hashed.hexdigest()[:16]


def probes(size: int) -> Float[np.ndarray, "4 size"]:
    """Fixed points of both signs. A function is known by its values at them."""
    return np.outer([1, -1, 0.3, 3], np.cos(np.arange(size) + 0.5))


def rounded(values: ArrayLike) -> np.ndarray:
    """To fewer digits than machines disagree on."""
    return np.nan_to_num(np.asarray(values, np.float32))


class Mark(NamedTuple):
    """Of one part of a model. Where two both have `numbers`, those decide, to within a share `tolerance`."""

    digest: str
    numbers: Sequence[float] = ()
    tolerance: float = 0.0

    def matches(self, other: Mark | None) -> bool:
        if other is None or not (self.numbers and other.numbers):
            return other is not None and self.digest == other.digest
        return len(self.numbers) == len(other.numbers) and np.allclose(self.numbers, other.numbers, self.tolerance, 0)


Fingerprint = dict[str, Mark]


def sketch(exact: str, table: Float[np.ndarray, "rows columns"], *labels: Any) -> Mark:
    """With a weighted sum of each column, which has no edges for a rounding to fall across, as a digest has."""
    weights = np.random.default_rng(int(digest(table.shape, *labels), 16)).uniform(1, 2, len(table))
    sums = [1 + weights[0], *((weights * (column + 2 * np.abs(column))).sum() for column in table.T)]
    return Mark(exact, np.array(sums).tolist(), SKETCH_TOLERANCE)


def changed_parts(before: Fingerprint, after: Fingerprint) -> list[str]:
    changed = [part for part in before | after if part not in before or not before[part].matches(after.get(part))]
    # What a user's code computes changes with every other part.
    return [f"the {part}" for part in changed if part != "code" or len(changed) == 1]
