"""A polynomial in place of a smooth and costly log likelihood, once it is confirmed at fresh points.

A log-concave posterior of a few parameters is pinned down by a few hundred values, where sampling takes thousands.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.fast.polynomials import factors_of, terms_at
from jbirl.inference.target import Point, Points
from jbirl.mdp.moves import PerLane, PerState
from jbirl.model.likelihood import Likelihood, Theta

DEGREES, POINTS_A_TERM, MAX_POINTS = range(3, 9), 2, 1000
# The share of the posterior that lies beyond the ball in which a polynomial is fitted and checked.
BEYOND_TAILS = 1e-4
CHECKS_INSIDE, CHECKS_AT_EDGE = 30, 20

# From offsets in the unit ball, to θ there and the log likelihoods [points, ...].
At = Callable[[Points], tuple[Points, np.ndarray]]


@pytree
class Polynomial:
    """One or several, over the ball that `whitening` takes to the unit one."""

    centre: Float[AnyArray, " parameters"]
    whitening: Float[AnyArray, "parameters parameters"]
    coefficients: Float[AnyArray, "*several terms"]
    degree: int = static()

    @staticmethod
    def confirmed(at: At, size: int, error: Any) -> Polynomial | None:
        """The lowest degree that is within `error` of fresh values, if any is."""
        generator, needed = np.random.default_rng(0), functools.partial(_points_needed, size)
        if not (affordable := [degree for degree in DEGREES if needed(degree) <= MAX_POINTS]):
            return None
        checked, exact = at(np.vstack([_in_ball(generator, CHECKS_INSIDE, size), at_edge(size)]))
        centre, *units = at(np.vstack([np.zeros(size), np.eye(size) / reach_of(size)]))[0]
        whitening = np.linalg.inv((np.array(units) - centre).T * reach_of(size))
        theta, values = checked[:0], exact[:0]
        for degree in affordable:
            more = at(_in_ball(generator, needed(degree) - len(values), size))
            theta, values = np.vstack([theta, more[0]]), np.concatenate([values, more[1]])
            if not (np.isfinite(exact).all() and np.isfinite(values).all()):
                return None
            terms = Polynomial(centre, whitening, np.zeros(0), degree).terms
            coefficients = np.linalg.lstsq(terms(theta.T).T, values, rcond=None)[0]
            if (np.abs(terms(checked.T).T @ coefficients - exact) <= error).all():
                return Polynomial(centre, whitening, coefficients.T, degree)
        return None

    def offsets(self, theta: Any) -> Any:
        return (self.whitening[..., None] * (theta - self.centre[:, None])).sum(1)

    def terms(self, theta: Any) -> Any:
        """At the nearest point of the ball."""
        offsets = self.offsets(theta)
        return terms_at(offsets / (offsets**2).sum(0).clip(1) ** 0.5, factors_of(len(theta), self.degree))

    def __call__(self, theta: Float[Any, "parameters lanes"]) -> Float[Any, "*several lanes"]:
        """Beyond the ball it falls as the Gaussian that the ball was drawn for, since the polynomial might rise."""
        beyond = (self.offsets(theta) ** 2).sum(0).clip(1) - 1
        return (self.coefficients[..., None] * self.terms(theta)).sum(-2) - reach_of(len(theta)) ** 2 / 2 * beyond


@pytree
class PolynomialLikelihood(Likelihood):
    polynomial: Polynomial

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        total = self.polynomial(theta)
        return total, jnp.zeros_like(total)[None]

    @property
    def cost(self) -> float:
        return float(self.memory * self.polynomial.degree)

    @property
    def memory(self) -> int:
        return 4 * len(self.polynomial.coefficients)

    @property
    def lanes(self) -> int:
        return 16


def confirmed_polynomial(exact: Likelihood, at: Callable[[Points], Point]) -> PolynomialLikelihood | None:
    """`at` gives exact points at offsets from the mode, in the sds of its Gaussian approximation."""
    size, reach = exact.space.size, reach_of(exact.space.size)

    def in_ball(offsets: Points) -> tuple[Points, np.ndarray]:
        return (points := at(reach * offsets)).theta, points.log_likelihood

    # The posterior must fall off about as its approximation does, or mass would lie beyond all the checks.
    top, *edge = at(reach * np.vstack([np.zeros(size), at_edge(size)])).log_density
    if top - max(edge) < reach**2 / 3 or not (polynomial := Polynomial.confirmed(in_ball, size, exact.error)):
        return None
    return PolynomialLikelihood(exact.space, polynomial)


@functools.cache
def reach_of(size: int) -> float:
    """The radius, in sds, that holds all but the tails of a Gaussian."""
    return math.sqrt(chdtri(size, BEYOND_TAILS))


def at_edge(size: int) -> Points:
    normals = np.random.default_rng(1).standard_normal((CHECKS_AT_EDGE, size))
    return normals / np.linalg.norm(normals, axis=1, keepdims=True)


def _in_ball(generator: np.random.Generator, count: int, size: int) -> Points:
    """Denser towards the edge, as Chebyshev's points are."""
    normals = generator.standard_normal((count, size + 1))
    return normals[:, :size] / np.linalg.norm(normals, axis=1, keepdims=True)


def _points_needed(size: int, degree: int) -> int:
    return POINTS_A_TERM * math.comb(size + degree, size)
