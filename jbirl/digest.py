"""Short digests, by which each part of a model tells a changed self from the same one. Saved runs hold them."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float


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
