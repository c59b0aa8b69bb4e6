"""Polynomials in several arguments, for NumPy and JAX arrays alike."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jbirl.core.tracing import namespace

Factors = Int[np.ndarray, "terms degree"]


@functools.cache
def factors_of(size: int, degree: int) -> Factors:
    """Of each term: 0 stands for 1, and k for the kth argument."""
    return np.array(list(itertools.combinations_with_replacement(range(size + 1), degree)))


def terms_at(x: Float[Any, "arguments *points"], factors: Factors) -> Float[Any, "terms *points"]:
    xp = namespace(x)
    with_one = xp.concatenate([xp.ones_like(x[:1]), x])
    return math.prod(with_one[column] for column in factors.T)


def differentiated(coefficients: Float[np.ndarray, "terms polynomials"], factors: Factors) -> np.ndarray:
    """The coefficients [arguments, terms, polynomials] of the gradient, whose degree is one lower."""
    size, degree = factors.max(), factors.shape[1]
    lower = {tuple(term): at for at, term in enumerate(factors_of(size, degree - 1))}
    gradient = np.zeros((size + 1, len(lower), coefficients.shape[1]))
    for (term, coefficient), place in itertools.product(zip(factors, coefficients, strict=True), range(degree)):
        gradient[term[place], lower[tuple(np.delete(term, place))]] += coefficient
    return gradient[1:]
