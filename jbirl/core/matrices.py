"""Many small matrices at once, with the batch on the last axes. NumPy arrays stay so."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.logarithm import log_of_moderate
from jbirl.core.sparse import add_up
from jbirl.core.tracing import AnyArray, namespace

MAX_UNROLLED = 10

Matrices = Float[AnyArray, "size size *batch"]
Vectors = Float[AnyArray, "size *batch"]


def identity_like(matrices: Matrices) -> Float[np.ndarray, "size size *ones"]:
    return np.eye(len(matrices)).reshape(*matrices.shape[:2], *[1] * (matrices.ndim - 2))


def times(matrices: Matrices, vectors: Vectors) -> Any:
    """Matrices with one axis fewer than the batch has are shared by its last."""
    is_shared = matrices.ndim == vectors.ndim
    if is_shared and len(vectors) > MAX_UNROLLED:
        options = {"optimize": True} if isinstance(matrices, np.ndarray) and isinstance(vectors, np.ndarray) else {}
        return (np if options else jnp).einsum("ab...,b...l->a...l", matrices, vectors, **options)
    matrices = matrices[..., None] if is_shared else matrices
    return add_up(matrices[:, column] * vectors[column] for column in range(len(vectors)))  # type: ignore[misc]


def inverse_root(matrices: Matrices) -> tuple[Any, Any]:
    """The lower triangular W with W·A·Wᵀ = I, and its log determinant. They are NaN unless A is positive definite."""
    size, xp = len(matrices), namespace(matrices)

    # By elimination, since LAPACK's calls would cost more than matrices this small do.
    def eliminate(rest: Array, index: Any) -> tuple[Array, tuple[Array, Array]]:
        scale = 1 / xp.sqrt(rest[index, index])
        row = scale * rest[index]
        return rest - row[:size, None] * row, (row[size:], scale)

    rest = xp.concatenate([matrices, xp.zeros_like(matrices) + identity_like(matrices)], axis=1)
    if xp is jnp:
        rows, scales = jax.lax.scan(eliminate, rest, np.arange(size), unroll=size <= 3)[1]
        return rows, log_of_moderate(scales).sum(0)
    found = []
    for index in range(size):
        rest, one = eliminate(rest, index)
        found.append(one)
    return np.stack([row for row, _ in found]), np.log([scale for _, scale in found]).sum(0)
