"""Entries of a vector that the user has fixed, and that θ therefore lacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jbirl.core.tracing import AnyArray, namespace, pytree


@pytree
class Held:
    values: Float[AnyArray, " held"]
    # The place of each free entry in the whole vector.
    free: Int[AnyArray, " free"]
    # The place of each of the whole vector's among the free entries and then the `values`.
    order: Int[AnyArray, " whole"]

    @staticmethod
    def of(numbers: Mapping[int, float], size: int) -> Held | None:
        """From the number at each fixed place. None if there is none."""
        if not numbers:
            return None
        free = np.setdiff1d(np.arange(size), list(numbers))
        return Held(np.array(list(numbers.values()), float), free, np.argsort(np.append(free, list(numbers))))


def filled(held: Held | None, free: Float[Any, "*before free *after"], axis: int = 0) -> Any:
    """The whole vector, along `axis`."""
    if held is None:
        return free
    xp = namespace(free)
    last = xp.moveaxis(free, axis, -1)
    values = xp.broadcast_to(xp.asarray(held.values, free.dtype), (*last.shape[:-1], len(held.values)))
    return xp.moveaxis(xp.concatenate([last, values], axis=-1)[..., held.order], -1, axis)


def free_places(held: Held | None, size: int) -> Int[AnyArray, " free"]:
    return np.arange(size) if held is None else held.free
