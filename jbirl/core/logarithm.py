"""A logarithm that XLA can vectorise in float64. Its own calls the C library, and holds up the whole loop around it."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jbirl.core.tracing import namespace

MANTISSA_BITS, LOWEST, DEGREE = 52, math.sqrt(0.5), 18


def log_of_moderate(x: Any) -> Any:
    """For numbers that are not subnormal. The error is that of rounding, beside 1 or the result."""
    return _by_polynomial(x) if _is_slow(x) else namespace(x).log(x)


def log1p_of_moderate(x: Any) -> Any:
    return _by_polynomial(1 + x) if _is_slow(x) else namespace(x).log1p(x)


def _is_slow(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype == jnp.float64


@jax.custom_jvp
@jax.jit
def _by_polynomial(x: Array) -> Array:
    """x is a power of 2 times 1 + t. There is no division, at which XLA would split the loop."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - np.float64(LOWEST).view(np.int64)) >> MANTISSA_BITS
    power = t = jax.lax.bitcast_convert_type(bits - (exponent << MANTISSA_BITS), jnp.float64) - 1
    terms = _coefficients()
    # Estrin's scheme, whose products do not wait for one another.
    while len(terms) > 1:
        pairs = [low + high * power for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, power = pairs + terms[2 * len(pairs) :], power * power
    at_edges = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), exponent * math.log(2) + t * terms[0], at_edges)


_by_polynomial.defjvps(lambda change, _, x: change / x)


def _coefficients() -> list[Any]:
    """Of log(1 + t) / t."""
    series = np.polynomial.Chebyshev.interpolate(lambda t: np.log1p(t) / t, DEGREE, [LOWEST - 1, 2 * LOWEST - 1])
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()
