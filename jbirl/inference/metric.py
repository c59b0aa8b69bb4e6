"""The factor L of the metric: samplers move along L·p for a standard normal p.

It is learned from the positions and forces of all chains. For a Gaussian posterior the covariance of the forces
is the precision, so the two together give the metric long before the chains have mixed.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.mdp.mdp import MDP
from jbirl.mdp.sparse import SparseMatrix, rank_in_group
from jbirl.model.problem import Problem
from jbirl.tracing import AnyArray, lanes_last, pytree

MAX_DENSE_STATES = 400
MAX_DENSE_PARAMETERS = 2000
NEIGHBOURS = 40
ADJACENT = 8
# Whitened sds. Wide directions are stretched, unless one is so wide that it shows a curved ridge.
WIDE, CURVED = 1.15, 2.0

Samples = Float[np.ndarray, "samples free"]
Vector = Float[Array, " free"]


@pytree
class DenseMetric:
    factor: Float[AnyArray, "free free"]
    # Stored, because XLA's product with a transposed matrix is five times slower.
    whitening: Float[AnyArray, "free free"]

    @staticmethod
    def of(factor: Float[np.ndarray, "free free"]) -> DenseMetric:
        return DenseMetric(factor, np.ascontiguousarray(factor.T))

    def velocity(self, momentum: Vector) -> Vector:
        return jnp.matmul(momentum, self.whitening, precision="highest")

    def whiten(self, force: Vector) -> Vector:
        return jnp.matmul(force, self.factor, precision="highest")

    def whiten_on_host(self, forces: Samples) -> Samples:
        return forces @ np.asarray(self.factor)

    def updated(self, positions: Samples, forces: Samples, *, arrived: bool) -> DenseMetric:
        """The Σ with Σ·Cov(force)·Σ = Cov(position), which makes the posterior most like a standard normal."""
        count, size = positions.shape
        factor = np.asarray(self.factor, float)
        # In the present metric's coordinates, so that what few samples cannot tell stays as it was.
        x, g = np.linalg.solve(factor, positions.T).T, forces @ factor
        scale = _diagonal_scale(x, g)
        spread, precision = (_shrunk_covariance(y, size / (size + count) / 4) for y in (x / scale, g * scale))
        root = np.linalg.cholesky(precision)
        eigenvalues, eigenvectors = np.linalg.eigh(root.T @ spread @ root)
        width = np.maximum(eigenvalues, 1e-12) ** 0.25
        if arrived and width.max() < CURVED:
            # Between hard walls the posterior is wider than its forces say, and those directions would mix last.
            width *= np.maximum(width / WIDE, 1)
        update = np.linalg.solve(root.T, eigenvectors * width)
        return DenseMetric.of(factor @ (scale[:, None] * update))


@pytree
class SparseMetric:
    """A sparse triangular factor: each state's force is regressed on those of the nearby states before it.

    Choices fix differences of values, and a reward is a local difference of values, so the posterior
    covariance of state rewards is mostly local even though its precision is not.
    """

    whitening: SparseMatrix
    factor: SparseMatrix
    # Each row's earlier neighbours, padded with −1.
    parents: Int[AnyArray, "free parents"]

    @staticmethod
    def from_rows(
        parents: Int[np.ndarray, "free parents"], weights: Float[np.ndarray, "free parents+1"]
    ) -> SparseMetric:
        size = len(parents)
        columns = np.column_stack([parents, np.arange(size)])
        row, place = np.nonzero(columns >= 0)
        column, weight = columns[row, place], weights[row, place]
        whitening = SparseMatrix.from_entries(row, column, weight, size)
        return SparseMetric(whitening, SparseMatrix.from_entries(column, row, weight, size), parents)

    @staticmethod
    def diagonal(parents: Int[np.ndarray, "free parents"], scale: Float[np.ndarray, " free"]) -> SparseMetric:
        return SparseMetric.from_rows(parents, np.column_stack([np.zeros(parents.shape), scale]))

    def velocity(self, momentum: Vector) -> Vector:
        return _sparse_product(self.factor, momentum)

    def whiten(self, force: Vector) -> Vector:
        return _sparse_product(self.whitening, force)

    def whiten_on_host(self, forces: Samples) -> Samples:
        return self.whitening.multiply_on_host(forces.T).T

    def updated(self, positions: Samples, forces: Samples, *, arrived: bool) -> SparseMetric:
        parents = np.asarray(self.parents)
        if not arrived:
            # The regression reads the precision off the forces alone, which holds only within the posterior.
            return SparseMetric.diagonal(parents, _diagonal_scale(positions, forces))
        (count, size), width = forces.shape, parents.shape[1]
        force_sd = forces.std(axis=0) + 1e-30
        standard = np.vstack([(forces / force_sd).T, np.zeros(count)]).astype(np.float32)
        columns = np.column_stack([parents, np.arange(size)])
        weights = np.empty((size, width + 1))
        ridge = np.eye(width + 1) * (width / (width + count) / 4 + 1e-4)
        for rows in np.array_split(np.arange(size), 1 + size * (width + 1) * count // 2**22):
            local = standard[columns[rows]]
            last = np.linalg.inv(local @ local.transpose(0, 2, 1) / count + ridge)[:, -1]
            weights[rows] = last / np.sqrt(last[:, -1:]) / force_sd[columns[rows]]
        return SparseMetric.from_rows(parents, weights)


Metric = DenseMetric | SparseMetric

_sparse_product = lanes_last(lambda matrix, x: matrix @ x)


def metric_width(problem: Problem) -> int:
    """How many other parameters the metric relates each one to."""
    free = problem.prior_survey.positions.shape[1]
    if problem.reward is None and free == len(problem.parameters):
        return free if free <= MAX_DENSE_STATES else NEIGHBOURS
    return free if free <= MAX_DENSE_PARAMETERS else 0


def diagonal_metric(problem: Problem, scale: Float[np.ndarray, " free"]) -> Metric:
    """A first metric, with the structure that suits the problem."""
    size, width = len(scale), metric_width(problem)
    if width == size:
        return DenseMetric.of(np.diag(scale))
    parents = np.full((size, 0), -1)
    if width:
        position_of = np.argsort(np.concatenate([block.indices for block in problem.density.prior.blocks]))
        nearby = _nearest_states(problem.mdp, width)
        parents = np.full((size, nearby.shape[1]), -1)
        parents[position_of[: len(nearby)]] = np.where(nearby >= 0, position_of[nearby], -1)
        parents = -np.sort(-np.where(parents < np.arange(size)[:, None], parents, -1), axis=1)
        parents = parents[:, : (parents >= 0).sum(axis=1).max()]
    return SparseMetric.diagonal(parents.astype(np.int32), scale)


def _diagonal_scale(positions: Samples, forces: Samples) -> Float[np.ndarray, " free"]:
    position_sd, force_sd = positions.std(axis=0), forces.std(axis=0)
    known = (position_sd > 0) & (force_sd > 0)
    return np.sqrt(np.divide(position_sd, force_sd, out=np.ones(len(known)), where=known))


def _shrunk_covariance(centred: Samples, weight: float) -> Float[np.ndarray, "free free"]:
    covariance = centred.T @ centred / len(centred)
    return (1 - weight) * covariance + np.diag(weight * np.diag(covariance) + 1e-12)


def _nearest_states(mdp: MDP, count: int) -> Int[np.ndarray, "states count"]:
    """For each state, the others that are fewest transitions away in either direction, padded with −1."""
    state, _, next_state, _ = mdp.transitions
    size = np.int64(mdp.n_states)
    source, target = np.divmod(np.unique(np.concatenate([state * size + next_state, next_state * size + state])), size)
    rank = rank_in_group(source)
    # The extra row makes the padding its own neighbour.
    adjacent = np.full((size + 1, ADJACENT), -1, np.int32)
    adjacent[source[rank < ADJACENT], rank[rank < ADJACENT]] = target[rank < ADJACENT]
    found = np.arange(size, dtype=np.int32)[:, None]
    for _ in range(count // 2):
        candidates = np.hstack([found, adjacent[found].reshape(size, -1)])
        order = np.argsort(candidates, axis=1, kind="stable")
        repeated = np.diff(np.take_along_axis(candidates, order, axis=1), axis=1, prepend=-1) == 0
        np.put_along_axis(candidates, order, np.where(repeated, -1, np.take_along_axis(candidates, order, 1)), axis=1)
        first = np.argsort(candidates < 0, axis=1, kind="stable")[:, : count + 1]
        found, before = np.take_along_axis(candidates, first, axis=1), found
        if np.array_equal(found, before):
            break
    return found[:, 1:]
