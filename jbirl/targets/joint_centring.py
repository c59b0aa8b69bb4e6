"""The coordinates of `centring.py` for a multivariate normal prior, whose covariance has the Cholesky factor L.

The Gaussian that stands in for the likelihood has observed y = Wᵀθ with standard normal noise. With θ = mean + L·z and
V = LᵀW, it leaves z normal with the covariance (I + VVᵀ)⁻¹. A position is z standardised under that:

    z = V·(RRᵀ)⁻¹·(y − Wᵀ·mean) + (I − V·R⁻ᵀ·(R + I)⁻¹·Vᵀ)·position        RRᵀ = I + VᵀV

A large L is too dear for every step of a trajectory. So the gradient has exact columns only for the states that the
likelihood is most sensitive to, and rescales the rest from the typical L of warm-up. The density has them all.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float, Int, ScalarLike

from jbirl.core.tracing import AnyArray, in_precision, pytree, static
from jbirl.model.parameters.learned_prior import LearnedBlock, quickly_compiled

EXACT_COLUMNS = 192
# With more states than that: the least and the most columns of W.
RANKS = 32, 96
# The other states whose variance, given the first, sets the scale of the rest.
PROBED_STATES = 16
# The typical factor puts a trajectory's energy out by about a third of the root of the information on the rest. Beyond
# this much, each step factorises it anew, at three times the cost.
MOST_INFORMATION = 4.0

Weights = Float[Array, " weights"]
Matrix = Float[Any, "rows columns"]


class Seen(NamedTuple):
    """Typical values in a window of warm-up. Weights are times the `gain`, and slopes over it."""

    hyper: Float[np.ndarray, " inferred"]
    gain: float
    weights: Float[np.ndarray, " weights"]
    slope: Float[np.ndarray, " weights"]
    deviations: Float[np.ndarray, "draws weights"]
    """A root of the covariance of the log likelihood's gradient, which is about its curvature."""
    draws: Float[np.ndarray, "draws weights"] | None = None


class Factor(NamedTuple):
    """L = [first, 0; between·first⁻ᵀ, scale·rest], or `first` alone."""

    first: Matrix
    between: Matrix | None = None
    rest: Matrix | None = None
    scale: Array | float = 1.0
    # The transpose of `rest` times the later rows of W, which is known beforehand.
    rest_observer: Matrix | float = 0.0

    def times(self, z: Weights) -> Weights:
        if self.between is None:
            return _product(z, self._upper)
        leading, later = jnp.split(z, [len(self.first)])
        explained = _product(self.between, solve_triangular(self.first, leading, trans=1, lower=True))
        return jnp.concatenate([_product(self.first, leading), explained + self.scale * _product(self.rest, later)])

    def transposed_times(self, observer: Matrix) -> Matrix:
        if self.between is None:
            return _product(self._upper, observer)
        leading, later = jnp.split(observer, [len(self.first)])
        explained = solve_triangular(self.first, _product(later.T, self.between).T, lower=True)
        return jnp.concatenate([_product(leading.T, self.first).T + explained, self.scale * self.rest_observer])

    @property
    def _upper(self) -> Matrix:
        """LAPACK's own order in memory. XLA would fold the transpose away, and then copy the matrix to undo it."""
        return jax.lax.optimization_barrier(self.first.T)


@pytree
class Jointly:
    """Its arrays, and positions, have the states in `order`."""

    order: Int[AnyArray, " weights"]
    place: Int[AnyArray, " weights"]
    observer: Float[AnyArray, "weights rank"]
    observed: Float[AnyArray, " rank"]
    # The last block of the typical factor, in units of the probed states' sd, and its transpose times W.
    rest: Float[AnyArray, "rest rest"]
    rest_observer: Float[AnyArray, "rest rank"]
    # log det R there, which keeps the log density's level from one refit to the next.
    level: ScalarLike
    # What the data tell of the states in that block, over what the prior does; and whether each step factorises it.
    information: float
    renews_rest: bool = static(default=False)

    @staticmethod
    def of(block: LearnedBlock, seen: Seen, rank: int | None = None) -> Jointly:
        """Without a `rank`, it is about twice the number of directions in which the data tell more than the prior."""
        from scipy.linalg import eigh, lapack

        with jax.enable_x64(True):
            covariance = np.asarray(_whole_covariance(in_precision(block), seen.hyper.astype(float)))
        size, order = len(covariance), np.arange(len(covariance))
        exact = min(size, EXACT_COLUMNS) if block.read(lambda given: hasattr(given, "covariance")) else size
        if size <= EXACT_COLUMNS:
            rank = size
        elif rank is None:
            told = np.linalg.eigvalsh(seen.gain**2 * seen.deviations @ covariance @ seen.deviations.T) > 1
            rank = int(np.clip(16 * math.ceil(told.sum() / 8), *RANKS))
        if exact < size:
            sensitivity = np.linalg.norm(seen.deviations, axis=0)
            sensitivity += 0.01 * sensitivity.mean() + 1e-30
            order = lapack.dpstrf(covariance * np.outer(sensitivity, sensitivity), tol=0, lower=1)[1] - 1
        factor = np.linalg.cholesky(covariance[np.ix_(order, order)])

        whitened = seen.gain * seen.deviations[:, order] @ factor
        variances, directions = eigh(whitened.T @ whitened, subset_by_index=(size - rank, size - 1))
        # Along a direction of curvature c, under a standard normal prior, the gradient's variance is c² / (1 + c).
        variances = variances.clip(1e-4)
        curvatures = (variances + np.sqrt(variances**2 + 4 * variances)) / 2
        # This is L⁻ᵀ times the directions, less what the data never saw of them.
        observer = seen.deviations[:, order].T @ (whitened @ directions) * np.sqrt(curvatures) / variances
        if seen.draws is not None:
            # Between walls the posterior is wider than its gradients say. As for a metric, the geometric mean suits it.
            excess = (seen.draws[:, order] @ observer).var(axis=0) * (1 + curvatures) / curvatures
            softened = ((1 + curvatures) / np.sqrt(excess.clip(1)) - 1).clip(curvatures / 100)
            observer, curvatures = observer * np.sqrt(softened / curvatures), softened
        pull = seen.gain * seen.slope[order] @ factor @ directions / np.sqrt(curvatures)
        observed = seen.weights[order] @ observer + pull

        rest = factor[exact:, exact:]
        rest = rest / np.sqrt(np.square(rest[_probed(len(rest))]).sum(axis=1).mean()) if len(rest) else rest
        level, information = np.log1p(curvatures).sum() / 2, np.square(whitened[:, exact:]).sum()
        return Jointly(
            order, np.argsort(order), observer, observed, rest, rest.T @ observer[exact:], level, information
        )

    def suits(self, seen: Seen, scale: float) -> bool:
        """Never so well that a refit is not worth the metric, whose work it does."""
        return False

    def refitted(self, block: LearnedBlock, seen: Seen) -> Jointly:
        return Jointly.of(block, seen, len(self.observed))

    def placed(self, distribution: Any, position: Weights, gain: Array, roughly: bool) -> tuple[Weights, Array, Array]:
        """The weights, their log prior density, and the log Jacobian."""
        factor = self._factor(distribution, roughly)
        mean, seen, root, centre = self._posterior(distribution, factor, gain)
        inner = solve_triangular(root + jnp.eye(len(root)), _product(position, seen), lower=True)
        z = centre + position - _product(seen, solve_triangular(root, inner, trans=1, lower=True))
        # It is in both the density and the Jacobian, so a gradient can do without the part that it lacks.
        log_determinant = jnp.log(jnp.diag(factor.first)).sum()
        log_prior = -(z**2).sum() / 2 - log_determinant - len(z) / 2 * math.log(2 * math.pi)
        log_jacobian = log_determinant - jnp.log(jnp.diag(root)).sum() + self.level
        return (mean + factor.times(z))[self.place], log_prior, log_jacobian

    def position_of(self, distribution: Any, weights: Weights, gain: Array) -> Weights:
        factor = self._factor(distribution, roughly=False)
        mean, seen, root, centre = self._posterior(distribution, factor, gain)
        offset = solve_triangular(factor.first, weights[self.order] - mean, lower=True) - centre
        return offset + seen @ solve_triangular(root + jnp.eye(len(root)), offset @ seen, trans=1, lower=True)

    def _posterior(self, distribution: Any, factor: Factor, gain: Array) -> tuple[Weights, Matrix, Matrix, Weights]:
        """The prior's mean, V, R, and the mean of z."""
        mean, seen = distribution.mean[self.order], gain * factor.transposed_times(self.observer)
        root = _cholesky(jnp.eye(seen.shape[1]) + _product(seen.T, seen))
        surprise = self.observed - gain * _product(mean, self.observer)
        return mean, seen, root, _product(seen, cho_solve((root, True), surprise))

    def _factor(self, distribution: Any, roughly: bool) -> Factor:
        if not (roughly and self.has_rough_form):
            return Factor(_cholesky(covariance_of(distribution, self.order, self.order)))
        leading, later = jnp.split(self.order, [len(self.order) - len(self.rest)])
        first, probed = _cholesky(distribution.covariance(leading, leading)), later[_probed(len(later))]
        explained = solve_triangular(first, distribution.covariance(leading, probed), lower=True)
        scale = jnp.sqrt((distribution.variance[probed] - (explained**2).sum(0)).mean())
        rest, of_rest = self.rest, self.rest_observer
        if self.renews_rest:
            whole = self._factor(jax.lax.stop_gradient(distribution), roughly=False).first
            rest = whole[len(leading) :, len(leading) :] / jax.lax.stop_gradient(scale)
            of_rest = _product(self.observer[len(leading) :].T, rest).T
        return Factor(first, distribution.covariance(later, leading), rest, scale, of_rest)

    def eased(self, on: bool) -> Jointly:
        return dataclasses.replace(self, renews_rest=not on and self.is_informed)

    @property
    def is_informed(self) -> bool:
        return bool(self.information > MOST_INFORMATION)

    @property
    def has_rough_form(self) -> bool:
        return len(self.rest) > 0

    @property
    def cost(self) -> float:
        """Of the exact density, in multiplications."""
        return len(self.order) ** 3 / 3


def is_multivariate_normal(distribution: Any) -> bool:
    from numpyro.distributions import MultivariateNormal

    return hasattr(distribution, "covariance") or isinstance(distribution, MultivariateNormal)


def _probed(count: int) -> Int[np.ndarray, " probed"]:
    """Mostly among the first, which matter most."""
    return (np.linspace(0, 1, PROBED_STATES, endpoint=False) ** 2 * count).astype(int)


def _product(left: Any, right: Any) -> Array:
    return jnp.matmul(left, right, precision="highest")


def _cholesky(matrix: Matrix) -> Matrix:
    return jax.lax.linalg.cholesky(jax.lax.optimization_barrier(matrix).T, symmetrize_input=False)


def covariance_of(distribution: Any, rows: Any, columns: Any) -> Matrix:
    if hasattr(distribution, "covariance"):
        return distribution.covariance(rows, columns)
    return jnp.asarray(distribution.covariance_matrix)[rows][:, columns]


@quickly_compiled
def _whole_covariance(block: LearnedBlock, hyper: Array) -> Matrix:
    states = jnp.arange(len(block.names))
    return covariance_of(block.distribution(hyper), states, states)
