"""The factor L of the metric: samplers move along L·p for a standard normal p.

It is learned from the positions and gradients of all chains. For a Gaussian posterior the covariance of the gradients
is the precision, so the two together give the metric long before the chains have mixed.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.sparse import SparseMatrix
from jbirl.core.tracing import AnyArray, pytree
from jbirl.inference.target import Target

# Whitened sds. Wide directions are stretched, unless one is so wide that it shows a curved ridge.
WIDE, CURVED = 1.15, 2.0
# A slow direction is spread over several columns of a sparse factor, so each shows only part of its width.
SPARSE_WIDE, SPARSE_STRETCH = 1.05, 1.6

Samples = Float[np.ndarray, "samples size"]
Vector = Float[np.ndarray, " size"]
Lanes = Float[Array, "size lanes"]


@pytree
class DenseMetric:
    factor: Float[AnyArray, "size size"]
    # Stored, because XLA's product with a transposed matrix is five times slower.
    whitening: Float[AnyArray, "size size"]
    covariance: Float[AnyArray, "size size"]

    @staticmethod
    def of(factor: Float[np.ndarray, "size size"]) -> DenseMetric:
        return DenseMetric(factor, np.ascontiguousarray(factor.T), factor @ factor.T)

    def velocity(self, momentum: Lanes) -> Lanes:
        return jnp.matmul(self.factor, momentum, precision="highest")

    def whiten(self, gradient: Lanes) -> Lanes:
        return jnp.matmul(self.whitening, gradient, precision="highest")

    def whiten_on_host(self, gradients: Samples) -> Samples:
        return gradients @ np.asarray(self.factor)

    def updated(self, positions: Samples, gradients: Samples, walls: Vector, *, arrived: bool) -> DenseMetric:
        """The Σ with Σ·Cov(gradient)·Σ = Cov(position), which makes the posterior most like a standard normal.

        `walls` is added to the variance of each gradient.
        """
        count, size = positions.shape
        factor = np.asarray(self.factor, float)
        # In the present metric's coordinates, so that what few samples cannot tell stays as it was.
        x, g = np.linalg.solve(factor, positions.T).T, gradients @ factor
        spread, precision = x.T @ x / count, g.T @ g / count + (factor.T * walls) @ factor
        scale = _diagonal_scale(np.diag(spread), np.diag(precision))
        weight, scales = size / (size + count) / 4, np.outer(scale, scale)
        root = np.linalg.cholesky(_shrunk(precision * scales, weight))
        eigenvalues, eigenvectors = np.linalg.eigh(root.T @ _shrunk(spread / scales, weight) @ root)
        width = np.maximum(eigenvalues, 1e-12) ** 0.25
        if arrived and width.max() < CURVED:
            # Between hard walls the posterior is wider than its gradients say, and those directions would mix last.
            width *= np.maximum(width / WIDE, 1)
        update = np.linalg.solve(root.T, eigenvectors * width)
        return DenseMetric.of(factor @ (scale[:, None] * update))


@pytree
class SparseMetric:
    """A sparse triangular factor: each state's gradient is regressed on those of the nearby states before it.

    Choices fix differences of values, and a reward is a local difference of values, so the posterior
    covariance of state rewards is mostly local even though its precision is not.
    """

    whitening: SparseMatrix
    factor: SparseMatrix
    # Each row's earlier neighbours, padded with −1.
    parents: Int[AnyArray, "size parents"]

    @staticmethod
    def from_rows(
        parents: Int[np.ndarray, "size parents"], weights: Float[np.ndarray, "size parents+1"]
    ) -> SparseMetric:
        size = len(parents)
        columns = np.column_stack([parents, np.arange(size)])
        row, place = np.nonzero(columns >= 0)
        column, weight = columns[row, place], weights[row, place]
        whitening = SparseMatrix.from_entries(row, column, weight, size)
        return SparseMetric(whitening, SparseMatrix.from_entries(column, row, weight, size), parents)

    @staticmethod
    def diagonal(parents: Int[np.ndarray, "size parents"], scale: Vector) -> SparseMetric:
        return SparseMetric.from_rows(parents, np.column_stack([np.zeros(parents.shape), scale]))

    def velocity(self, momentum: Lanes) -> Lanes:
        return self.factor @ momentum

    def whiten(self, gradient: Lanes) -> Lanes:
        return self.whitening @ gradient

    def whiten_on_host(self, gradients: Samples) -> Samples:
        return self.whitening.multiply_on_host(gradients.T).T

    def updated(self, positions: Samples, gradients: Samples, walls: Vector, *, arrived: bool) -> SparseMetric:
        parents = np.asarray(self.parents)
        if not arrived:
            # The regression reads the precision off the gradients alone, which holds only within the posterior.
            return SparseMetric.diagonal(parents, _diagonal_scale(positions.var(axis=0), gradients.var(axis=0)))
        (count, size), width = gradients.shape, parents.shape[1]
        gradient_sd = gradients.std(axis=0) + 1e-30
        standard = np.vstack([(gradients / gradient_sd).T, np.zeros(count)]).astype(np.float32)
        columns = np.column_stack([parents, np.arange(size)])
        weights = np.empty((size, width + 1))
        ridge = np.eye(width + 1) * (width / (width + count) / 4 + 1e-4)
        for rows in np.array_split(np.arange(size), 1 + size * (width + 1) * count // 2**22):
            local = standard[columns[rows]]
            last = np.linalg.inv(local @ local.transpose(0, 2, 1) / count + ridge)[:, -1]
            weights[rows] = last / np.sqrt(last[:, -1:]) / gradient_sd[columns[rows]]
        return SparseMetric.from_rows(parents, weights * _stretches(columns, weights, positions)[:, None])


def _stretches(
    columns: Int[np.ndarray, "size width"], weights: Float[np.ndarray, "size width"], positions: Samples
) -> Vector:
    """For each column of a sparse factor, a factor from how much wider the positions are along it than usual."""
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import spsolve_triangular

    row, place = np.nonzero(columns >= 0)
    factor = csr_array((weights[row, place], (columns[row, place], row)), shape=(len(columns),) * 2)
    widths = spsolve_triangular(factor, positions.T, lower=False).std(axis=1)
    return np.clip(widths / (SPARSE_WIDE * np.median(widths) + 1e-300), 1, CURVED) ** SPARSE_STRETCH


@pytree
class PartlyDenseMetric:
    """Dense in the first coordinates, and diagonal in the rest."""

    first: DenseMetric
    scale: Float[AnyArray, " rest"]

    def velocity(self, momentum: Lanes) -> Lanes:
        rest = len(self.scale)
        return jnp.concatenate([self.first.velocity(momentum[:-rest]), self.scale[:, None] * momentum[-rest:]])

    def whiten(self, gradient: Lanes) -> Lanes:
        rest = len(self.scale)
        return jnp.concatenate([self.first.whiten(gradient[:-rest]), self.scale[:, None] * gradient[-rest:]])

    def whiten_on_host(self, gradients: Samples) -> Samples:
        rest = len(self.scale)
        return np.hstack([self.first.whiten_on_host(gradients[:, :-rest]), self.scale * gradients[:, -rest:]])

    def updated(self, positions: Samples, gradients: Samples, walls: Vector, *, arrived: bool) -> PartlyDenseMetric:
        rest = len(self.scale)
        first = self.first.updated(positions[:, :-rest], gradients[:, :-rest], walls[:-rest], arrived=arrived)
        whitened = positions[:, -rest:] / self.scale, gradients[:, -rest:] * self.scale
        return PartlyDenseMetric(first, self.scale * _diagonal_scale(*(part.var(axis=0) for part in whitened)))


Metric = DenseMetric | SparseMetric | PartlyDenseMetric


def dense_metric(scale: Vector, loose: int) -> DenseMetric | PartlyDenseMetric:
    first = DenseMetric.of(np.diag(scale[: len(scale) - loose]))
    return PartlyDenseMetric(first, scale[-loose:]) if loose else first


def metric_width(target: Target) -> int:
    """How many other parameters the metric relates each one to."""
    return target.size - target.loose if target.neighbours is None else target.neighbours.shape[1]


def diagonal_metric(target: Target) -> Metric:
    """A first metric, with the structure that suits the target."""
    if target.neighbours is None:
        return dense_metric(target.first_scale, target.loose)
    nearby = np.asarray(target.neighbours)
    parents = -np.sort(-np.where(nearby < np.arange(target.size)[:, None], nearby, -1), axis=1)
    return SparseMetric.diagonal(parents[:, : (parents >= 0).sum(axis=1).max()].astype(np.int32), target.first_scale)


def _diagonal_scale(position_variance: Vector, gradient_variance: Vector) -> Vector:
    known = (position_variance > 0) & (gradient_variance > 0)
    return np.divide(position_variance, gradient_variance, out=np.ones(len(known)), where=known) ** 0.25


def _shrunk(covariance: Float[np.ndarray, "size size"], weight: float) -> Float[np.ndarray, "size size"]:
    return (1 - weight) * covariance + np.diag(weight * np.diag(covariance) + 1e-12)
