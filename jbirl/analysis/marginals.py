"""A subject's likelihood with its own parameters integrated out, under each draw φ of all the others.

    p(yᵢ | φ) = ∫ p(yᵢ | θᵢ, φ) · p(θᵢ | φ) dθᵢ

It is found by importance sampling, with the draw's own θᵢ as one of the tries. That is a draw from the integrand, which
makes 1 / p(yᵢ | φ) unbiased however few the tries are, and leaving a subject out needs only that reciprocal.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.special import gammaln

from jbirl import paths
from jbirl.analysis.batches import Draws
from jbirl.analysis.choices import log_sum
from jbirl.core.compiling import small_program
from jbirl.core.tracing import in_precision
from jbirl.posterior import Posterior

# As many as a fit has chains, for which blocks of subjects are sized.
TRIES = 8
# Most tries come from a Student t with these degrees of freedom. A share comes from the population, for skewed ones.
FREEDOM, FROM_POPULATION = 7, 0.15
VALUES_AT_ONCE = 2**21

Points = Float[np.ndarray, "*tries draws subjects varying"]
Matrices = Float[np.ndarray, "... varying varying"]


def marginal_excess(
    posterior: Posterior, draws: Draws, report: Callable[[float], None]
) -> Float[np.ndarray, "subjects draws"]:
    """log p(yᵢ | φ) − log p(yᵢ | θᵢ, φ), for each of these `draws`."""
    problem, generator = posterior.require_problem(), np.random.default_rng(0)
    assert problem.hierarchy is not None
    population, excess = problem.hierarchy.population, []
    (varying, subjects), proposal = population.shape, _Proposal(population, posterior.flat_draws)
    with jax.enable_x64(True):
        likelihood = jax.device_put(in_precision(dataclasses.replace(problem.likelihood, error=paths.SOLVE_ERROR)))
    for first in range(0, len(draws), size := max(1, VALUES_AT_ONCE // (subjects * varying * max(varying, TRIES)))):
        some = draws[first : first + size].astype(float)
        points, log_weights = proposal.tries(generator, some)
        logs, guess = np.empty_like(log_weights), np.zeros((likelihood.unknowns, TRIES))
        for at, draw in enumerate(some):
            theta = np.tile(draw[: population.pooled, None, None], (1, subjects, TRIES))
            theta[population.varying] = population.links.unlinked(points[:, at].T)
            with jax.enable_x64(True):
                totals, guess = _by_subject(likelihood, theta, guess)
            logs[:, at] = np.nan_to_num(np.asarray(totals).T, nan=-np.inf, neginf=-np.inf)
            report((first + at + 1) / len(draws))
        excess.append(log_sum(logs - logs[0] + log_weights) - math.log(TRIES))
    return np.concatenate(excess).T


class _Proposal:
    """On the scale of g: the population under a draw, times a Gaussian for what each subject's data add to it."""

    def __init__(self, population: Any, draws: Draws) -> None:
        self.population = population
        most = max(20 * population.shape[0], VALUES_AT_ONCE // math.prod(population.shape))
        own, centres, precision = self._parts(draws[:: -(-len(draws) // most)].astype(float))
        self.mean, self.usual_centre = own.mean(axis=0), centres.mean(axis=0)
        self.usual_precision = np.linalg.inv(np.linalg.inv(precision).mean(axis=0) + _covariance(centres))
        # A posterior is no wider than its population, and has some width even where the draws are all alike.
        root = np.linalg.cholesky(self.usual_precision)
        shares, axes = np.linalg.eigh(root.mT @ _covariance(own) @ root)
        axes = root @ axes
        self.from_data = (axes * (1 / shares.clip(1e-12, 1) - 1)[:, None]) @ axes.mT

    def tries(self, generator: np.random.Generator, draws: Draws) -> tuple[Points, Float[np.ndarray, "tries draws n"]]:
        """With each draw's own values first, and the log of the population's density over the proposal's."""
        own, centres, precision = self._parts(draws)
        pull = _times(precision, centres - self.mean) - _times(self.usual_precision, self.usual_centre - self.mean)
        covariance = np.linalg.inv(self.from_data + precision)
        mean, size = self.mean + _times(covariance, pull), own.shape[-1]
        roots = np.linalg.cholesky(covariance), np.linalg.cholesky(np.linalg.inv(precision))
        noise, shape = generator.standard_normal((TRIES, *own.shape)), (TRIES, *own.shape[:-1], 1)
        near = mean + _times(roots[0], noise * np.sqrt(FREEDOM / generator.chisquare(FREEDOM, shape)))
        points = np.where(generator.random(shape) < FROM_POPULATION, centres + _times(roots[1], noise), near)
        points[0] = own

        squares, log_scale = _standardised(points - centres, roots[1])
        of_population = -squares / 2 - log_scale - size * math.log(2 * math.pi) / 2
        squares, log_scale = _standardised(points - mean, roots[0])
        of_near = gammaln((FREEDOM + size) / 2) - gammaln(FREEDOM / 2) - size * math.log(FREEDOM * math.pi) / 2
        of_near = of_near - log_scale - (FREEDOM + size) / 2 * np.log1p(squares / FREEDOM)
        return points, -np.logaddexp(math.log(FROM_POPULATION), math.log1p(-FROM_POPULATION) + of_near - of_population)

    def _parts(self, draws: Draws) -> tuple[Points, Points, Float[np.ndarray, "draws 1 varying varying"]]:
        """The subjects' values, where the population expects them, and its precision."""
        hyper, own = self.population.split(draws.T)
        precision = np.moveaxis(self.population.spread(hyper).precision, -1, 0)[:, None]
        return self.population.links.linked(own).T, self.population.centres(hyper).T, precision


def _covariance(points: Points) -> Matrices:
    deviations = np.moveaxis(points - points.mean(axis=0), 0, -1)
    return deviations @ deviations.mT / len(points)


def _times(matrices: Matrices, points: Points) -> Points:
    return (matrices @ points[..., None])[..., 0]


def _standardised(deviations: Points, root: Matrices) -> tuple[np.ndarray, np.ndarray]:
    """Their squared lengths in units of `root`, and the log of its determinant."""
    squares = np.square(_times(np.linalg.inv(root), deviations)).sum(axis=-1)
    return squares, np.log(np.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1)


@small_program
def _by_subject(likelihood: Any, theta: Float[Array, "pooled subjects lanes"], guess: Any) -> tuple[Array, Array]:
    return likelihood.by_subject(theta, guess)
