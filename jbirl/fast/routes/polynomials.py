"""Polynomials in place of each subject's likelihood of routes, wherever they are confirmed. Elsewhere it is exact.

One elimination gives every subject's likelihood at a point, so all share the points of one ball about the pooled mode.
A subject whose posterior reaches beyond that has a ball of its own.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jbirl.core.tracing import pytree
from jbirl.fast.concave import ConcaveTarget
from jbirl.fast.routes.likelihood import Trips, log_likelihoods
from jbirl.fast.routes.network import Vector
from jbirl.fast.routes.subjects import RouteGroup, TripsBySubject
from jbirl.fast.routes.values import RouteValues
from jbirl.fast.shortcut import PLAIN_PLANNER, shortcut
from jbirl.fast.surrogate import Polynomial, reach_of
from jbirl.inference.target import Points
from jbirl.mdp.moves import PerState
from jbirl.model.model import Model
from jbirl.model.subject_likelihood import PerSubject, SubjectLikelihood, ThetaBySubject

# Of the full radius. A ball that is not confirmed may hold weights at which a cycle pays.
SHARED_RADII, OWN_RADIUS = (1, 0.6, 0.35, 0.2), 0.8
# In its sds. A subject's posterior that is this far inside the shared ball seldom needs an exact value.
MARGIN = 3
# Rounds of expectation-maximisation. A few leave the population wider than it is, which is the safe side.
ROUNDS = 5
DIFFERENCE = 1e-4

Matrix = Float[np.ndarray, "rows columns"]


class FittedTrips(TripsBySubject):
    """Its inputs are θ, 1 if a polynomial will do even beyond its ball, and the subject's position."""

    def __init__(self, each: list[Trips], base: Vector, slopes: Matrix) -> None:
        """The inputs of `each` are `base` + θ @ `slopes`."""
        self.each, self.base, self.slopes = each, base, slopes
        self.polynomials: list[list[Polynomial]] = [[] for _ in each]

    def __call__(self, inputs: Vector) -> tuple[float, Callable[[], Vector]]:
        theta, is_eased, subject = inputs[:-2], inputs[-2], round(inputs[-1])
        covering = (one for one in self.polynomials[subject] if is_eased or _radius(one, theta) <= 1)
        if (polynomial := next(covering, None)) is None:
            total, gradient = self.each[subject](self.base + theta @ self.slopes)
            return total, lambda: np.append(self.slopes @ gradient(), [0, 0])
        return polynomial(theta[:, None])[0], lambda: np.append(_gradient(polynomial, theta), [0, 0])

    def fit_to_all(self, pooled: Model, centre: Vector, root: Matrix, error: float) -> Polynomial | None:
        keys = np.unique(np.concatenate([trips.keys for trips in self.each]))
        values = RouteValues(pooled.payments, pooled.mdp.places(keys), pooled.demos.visited, is_reused=True)
        places = [np.searchsorted(keys, trips.keys) for trips in self.each]

        def totals(inputs: Vector) -> list[float]:
            if (sums := values(inputs[:-1])) is None:
                return [-np.inf] * len(self.each)
            return [trips.total(inputs, sums.values[own]) for trips, own in zip(self.each, places, strict=True)]

        found = (self._confirmed(totals, centre, radius * root, error) for radius in SHARED_RADII)
        if (shared := next(filter(None, found), None)) is not None:
            self.polynomials = [[dataclasses.replace(shared, coefficients=own)] for own in shared.coefficients]
        return shared

    def fit_to_outliers(self, shared: Polynomial, error: float) -> None:
        for subject, (mean, covariance) in enumerate(zip(*self._posteriors(shared), strict=True)):
            root, trips = np.linalg.cholesky(covariance), self.each[subject]
            if _radius(shared, mean) + MARGIN * np.linalg.norm(shared.whitening @ root, 2) > 1:
                own = self._confirmed(lambda inputs, trips=trips: trips(inputs)[0], mean, OWN_RADIUS * root, error)  # type: ignore[misc]
                self.polynomials[subject][:0] = [own] if own else []

    def _confirmed(
        self, total: Callable[[Vector], Any], centre: Vector, root: Matrix, error: float
    ) -> Polynomial | None:
        def at(offsets: Points) -> tuple[Points, np.ndarray]:
            theta = centre + reach_of(len(centre)) * offsets @ root.T
            return theta, np.array([total(self.base + one @ self.slopes) for one in theta])

        return Polynomial.confirmed(at, len(centre), error)

    def _posteriors(self, shared: Polynomial) -> tuple[Points, Float[np.ndarray, "subjects size size"]]:
        """Each subject's mean and covariance, roughly, in a Gaussian population that is fitted to them."""
        centre, whitening, count = np.asarray(shared.centre), np.asarray(shared.whitening), len(self.each)
        steps = np.linalg.inv(whitening).T / reach_of(len(centre))
        falls = np.array([_gradient(shared, centre - step) - _gradient(shared, centre + step) for step in steps])
        curvatures = np.linalg.solve(2 * steps, falls.transpose(2, 0, 1))
        curvatures = (curvatures + curvatures.mT) / 2
        means, precision = np.tile(centre, (count, 1)), whitening.T @ whitening
        for _ in range(ROUNDS):
            covariances = np.linalg.inv(curvatures + precision)
            slopes = np.array([self(np.append(mean, [0, subject]))[1]()[:-2] for subject, mean in enumerate(means)])
            means = means + np.einsum("sab,sb->sa", covariances, slopes - (means - means.mean(axis=0)) @ precision)
            deviations = means - means.mean(axis=0)
            precision = np.linalg.inv(deviations.T @ deviations / count + covariances.mean(axis=0))
        return means, covariances


@pytree
class FittedGroup(RouteGroup):
    def __call__(self, whole: Any, theta: ThetaBySubject, guess: PerState) -> tuple[PerSubject, PerState]:
        subject = np.indices(theta.shape[1:])[:1]
        inputs = jnp.concatenate([theta, whole.is_eased + 0.0 * subject, subject]).reshape(len(theta) + 2, -1)
        return log_likelihoods(self.trips, inputs.T).reshape(theta.shape[1:]), guess


@shortcut(PLAIN_PLANNER - {"lapse"} | {"tasks", "subjects"})
def fitted(model: Model, likelihood: SubjectLikelihood) -> SubjectLikelihood | None:
    group, pooled, size = likelihood.groups[0], model.pooled, model.space.size
    if not isinstance(group, RouteGroup) or size > model.space.weights:
        return None
    # Only a likelihood that is concave in θ has a mode to be found, and its rewards are linear.
    if (target := ConcaveTarget.about_mode(pooled, group.pooled, with_gradient=False)).mode is None:
        return None
    with jax.enable_x64(True):
        centre, *units = target.at(np.vstack([np.zeros(size), np.eye(size)])).theta
        base, *rows = np.asarray(group.pooled.inputs(jnp.eye(size, size + 1, 1)))
    trips, error = FittedTrips(group.trips.each, base, np.array(rows) - base), np.asarray(likelihood.error).item()
    root = math.sqrt(len(trips.each)) * (np.array(units) - centre).T
    if (shared := trips.fit_to_all(pooled.in_tasks, centre, root, error)) is None:
        return None
    trips.fit_to_outliers(shared, error)
    return dataclasses.replace(likelihood, groups=(FittedGroup(group.pooled, trips),))


def _radius(polynomial: Polynomial, theta: Vector) -> float:
    return math.hypot(*polynomial.offsets(theta[:, None])[:, 0])


def _gradient(polynomial: Polynomial, theta: Vector) -> Any:
    """By central differences, as [parameters, ...]."""
    steps = DIFFERENCE / np.linalg.norm(polynomial.whitening, axis=0)
    up, down = (polynomial(theta[:, None] + sign * np.diag(steps)) for sign in (1, -1))
    return ((up - down) / (2 * steps)).T
