"""NumPy functions inside compiled programs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arguments: Array) -> Array:
    """`function` of arrays of one float type, giving one of this `shape`. It has no derivative."""
    dtype = arguments[0].dtype
    words = dtype.itemsize // 4

    # The callback's thread does not inherit `enable_x64`, so float64 crosses as pairs of words.
    def in_words(*given: Any) -> np.ndarray:
        result = function(*(np.ascontiguousarray(one).view(dtype)[..., 0].astype(float) for one in given))
        return np.ascontiguousarray(result, dtype)[..., None].view(np.uint32)

    def in_place(_context: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = in_words(*buffers)

    result = jax.ShapeDtypeStruct((*shape, words), np.uint32)
    sent = (jax.lax.bitcast_convert_type(one, jnp.uint32).reshape(*one.shape, words) for one in arguments)
    if jax.default_backend() == "cpu":
        # `pure_callback` copies its arguments on the thread pool that runs the devices, and can deadlock.
        returned = buffer_callback(in_place, result, vmap_method="sequential")(*sent)
    else:
        returned = jax.pure_callback(in_words, result, *sent, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(returned, dtype).reshape(shape)
