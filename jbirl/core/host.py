"""NumPy functions inside compiled programs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arguments: Array | np.ndarray) -> Array:
    """`function` of NumPy arrays, giving one of this `shape` and the first's float type. It has no derivative."""
    arguments = tuple(map(jnp.asarray, arguments))
    types = [one.dtype for one in arguments]
    dtype = types[0]

    # The callback's thread does not inherit `enable_x64`, so float64 crosses as pairs of words.
    def in_words(*given: Any) -> np.ndarray:
        pairs = zip(map(np.ascontiguousarray, given), types, strict=True)
        result = function(*(_widened(words.view(own).reshape(words.shape[:-1])) for words, own in pairs))
        return np.ascontiguousarray(result, dtype)[..., None].view(np.uint32)

    def in_place(_context: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = in_words(*buffers)

    result = jax.ShapeDtypeStruct((*shape, dtype.itemsize // 4), np.uint32)
    sent = (
        jax.lax.bitcast_convert_type(one, jnp.uint32).reshape(*one.shape, one.dtype.itemsize // 4) for one in arguments
    )
    if jax.default_backend() == "cpu":
        # `pure_callback` copies its arguments on the thread pool that runs the devices, and can deadlock.
        returned = buffer_callback(in_place, result, vmap_method="sequential")(*sent)
    else:
        returned = jax.pure_callback(in_words, result, *sent, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(returned, dtype).reshape(shape)


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(float if array.dtype.kind == "f" else array.dtype)
