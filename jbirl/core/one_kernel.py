"""Have XLA compute several arrays of one shape in a single loop.

On a CPU it gives each result a loop of its own, and repeats in each whatever work they share. A reduction is the one
operation that may have many results, so they are passed through one that changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

# Fewer numbers gain less from vectors than a loop loses by launching each of its operations.
MIN_VECTORISED = 256

_together = Primitive("together")
_together.multiple_results = True


def together(arrays: Sequence[Array], *, backward: bool = False) -> list[Array]:
    """The same arrays. With `backward` it is their cotangents that are computed together."""
    return _together.bind(*arrays, backward=backward)


def _reduced(*arrays: Array, backward: bool) -> Sequence[Array]:
    results = list(arrays)
    for shape in () if backward else {one.shape for one in arrays}:
        alike = [at for at, one in enumerate(arrays) if one.shape == shape]
        # An axis of one would be simplified away.
        twice = [jnp.broadcast_to(arrays[at][..., None], (*shape, 2)) for at in alike]
        twice.append(jnp.ones((*shape, 2), bool))
        reduced = lax.reduce(twice, [np.zeros((), one.dtype) for one in twice], _either, [len(shape)])
        for at, one in zip(alike, reduced[:-1], strict=True):
            results[at] = one
        if math.prod(shape) >= MIN_VECTORISED:
            results[alike[0]] = _behind_a_sort(results[alike[0]])
    return results


def _either(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    """XLA may combine in any order, so the last of each says whether the rest are more than the initial values."""
    return [lax.select(second[-1], other, one) for one, other in zip(first, second, strict=True)]


def _behind_a_sort(array: Array) -> Array:
    """The same array. XLA compiles a small loop as a whole, without vectors, unless the loop holds a sort."""
    flat = array.ravel()
    low, high = lax.sort(flat[:2], is_stable=False)
    return flat.at[0].set(jnp.where(low > high, low, flat[0])).reshape(array.shape)


def _of_nonzero(arrays: Sequence[Any], backward: bool) -> list[Any]:
    found = iter(together([one for one in arrays if not isinstance(one, ad.Zero)], backward=backward))
    return [one if isinstance(one, ad.Zero) else next(found) for one in arrays]


_together.def_impl(lambda *arrays, backward: arrays)
_together.def_abstract_eval(lambda *arrays, backward: arrays)
mlir.register_lowering(_together, lambda _, *arrays, backward: arrays)
mlir.register_lowering(_together, mlir.lower_fun(_reduced), platform="cpu")
ad.primitive_jvps[_together] = lambda arrays, tangents, backward: (
    together(arrays, backward=backward),
    _of_nonzero(tangents, backward),
)
ad.primitive_transposes[_together] = lambda cotangents, *_, backward: _of_nonzero(cotangents, not backward)
batching.primitive_batchers[_together] = lambda arrays, axes, backward: (together(arrays, backward=backward), axes)
