"""A logarithm that XLA can vectorise in float64. Its own calls the C library, and holds up the whole loop around it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jbirl.core.tracing import namespace


def log_of_moderate(x: Any) -> Any:
    """For numbers within float32's range. The error is that of rounding, beside 1 or the result."""
    return _from_float32(x) if _is_slow(x) else namespace(x).log(x)


def log1p_of_moderate(x: Any) -> Any:
    return _from_float32(1 + x) if _is_slow(x) else namespace(x).log1p(x)


def _is_slow(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype == jnp.float64


@jax.custom_jvp
def _from_float32(x: Array) -> Array:
    rough = jnp.log(jnp.asarray(x, jnp.float32)).astype(jnp.float64)
    # What is left is log(1 + miss), of which two terms are enough.
    miss = x * jnp.exp(-rough) - 1
    return rough + jnp.where(jnp.isfinite(miss), miss - miss**2 / 2, 0)


_from_float32.defjvps(lambda change, _, x: change / x)
