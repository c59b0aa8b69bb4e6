"""A polynomial in place of a smooth and costly log likelihood, once it is confirmed at fresh points.

A log-concave posterior of a few parameters is pinned down by a few hundred values, where sampling takes thousands.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from jbirl.core.tracing import AnyArray, namespace, pytree, static
from jbirl.fast.polynomials import factors_of, terms_at
from jbirl.inference.target import Point
from jbirl.mdp.moves import PerLane, PerState
from jbirl.model.likelihood import Likelihood, Theta

DEGREES, POINTS_A_TERM, MAX_POINTS = (3, 4, 5, 6), 1.5, 1000
# Fitted points are this many times as spread as the posterior.
SPREAD = 1.5
# The share of the posterior that lies beyond the points which check the tails.
BEYOND_TAILS = 1e-4
CHECKS_IN_BULK, CHECKS_IN_TAILS = 30, 20


@pytree
class PolynomialLikelihood(Likelihood):
    centre: Float[AnyArray, " parameters"]
    whitening: Float[AnyArray, "parameters parameters"]
    coefficients: Float[AnyArray, " terms"]
    degree: int = static()

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        total = jnp.matmul(self.coefficients, self.terms(theta), precision="highest")
        return total, jnp.zeros_like(total)[None]

    def terms(self, theta: Any) -> Any:
        """Beyond the tails, those above the second degree stay as they are, so that the density goes on falling."""
        xp, factors = namespace(theta), factors_of(len(theta), self.degree)
        standard = (self.whitening[..., None] * (theta - self.centre[:, None])).sum(1)
        inside = standard / ((standard**2).sum(0) / chdtri(len(theta), BEYOND_TAILS)).clip(1) ** 0.5
        return xp.where((factors > 0).sum(axis=1)[:, None] > 2, terms_at(inside, factors), terms_at(standard, factors))

    @property
    def cost(self) -> float:
        return 4.0 * len(self.coefficients) * self.degree

    @property
    def memory(self) -> int:
        return 4 * len(self.coefficients)

    @property
    def lanes(self) -> int:
        return 16


def confirmed_polynomial(exact: Likelihood, at: Callable[[np.ndarray], Point]) -> PolynomialLikelihood | None:
    """The lowest degree that is within `exact.error` of fresh values, if any is.

    `at` gives exact points at offsets [points, parameters] from the mode, in the sds of its Gaussian approximation.
    """
    size, generator = exact.space.size, np.random.default_rng(0)
    affordable = [degree for degree in DEGREES if POINTS_A_TERM * math.comb(size + degree, size) <= MAX_POINTS]
    if not affordable:
        return None
    offsets = generator.standard_normal((CHECKS_IN_BULK + CHECKS_IN_TAILS, size))
    is_tail, reach = np.arange(len(offsets)) >= CHECKS_IN_BULK, chdtri(size, BEYOND_TAILS)
    offsets[is_tail] *= np.sqrt(reach / np.square(offsets[is_tail]).sum(axis=1, keepdims=True))
    checks, (mode, *units) = at(offsets), at(np.vstack([np.zeros(size), np.eye(size)])).theta
    # The posterior must fall off about as its approximation does, or mass would lie beyond all the checks.
    falls = checks.log_density.max() - checks.log_density[is_tail]
    if not np.isfinite(checks.log_density).all() or falls.min() < reach / 3:
        return None
    whitening, theta, values = np.linalg.inv((np.array(units) - mode).T), np.empty((0, size)), np.empty(0)
    for degree in affordable:
        more = math.ceil(POINTS_A_TERM * math.comb(size + degree, size)) - len(values)
        seen = at(SPREAD * generator.standard_normal((more, size)))
        theta, values = np.vstack([theta, seen.theta]), np.append(values, seen.log_likelihood)
        if not np.isfinite(values).all():
            return None
        blank = PolynomialLikelihood(exact.space, mode, whitening, np.zeros(0), degree)
        coefficients = np.linalg.lstsq(_plain_terms(blank, theta), values, rcond=None)[0]
        errors = np.abs(coefficients @ blank.terms(checks.theta.T) - checks.log_likelihood)
        if (errors <= exact.error).all():
            return PolynomialLikelihood(exact.space, mode, whitening, coefficients, degree)
    return None


def _plain_terms(like: PolynomialLikelihood, theta: Float[np.ndarray, "points parameters"]) -> np.ndarray:
    return terms_at(np.asarray(like.whitening) @ (theta - like.centre).T, factors_of(theta.shape[1], like.degree)).T
