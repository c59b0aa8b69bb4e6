"""A sparse matrix that multiplies a batch of vectors, with the batch as the last axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.tracing import AnyArray, pytree

MAX_UNROLLED_WIDTH = 48
# An entry outside the padded table is scattered, which costs about this many gathers.
SCATTER_COST = 4


def take_rows(x: Float[Array, "rows lanes"], index: Int[AnyArray, "*index"]) -> Float[Array, "*index lanes"]:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def by_lane(weights: AnyArray, axes: int) -> AnyArray:
    """Weights of so many `axes` with one more for lanes, which they have already if each lane has its own."""
    return weights if weights.ndim > axes else weights[..., None]


def add_up(terms: Iterable[Array]) -> Array:
    """An unrolled sum, which XLA fuses into one loop where it would not fuse a reduction."""
    return functools.reduce(operator.add, terms)


def rank_in_group(group: Int[np.ndarray, " entries"]) -> Int[np.ndarray, " entries"]:
    """How many earlier entries belong to the same group."""
    order = np.argsort(group, kind="stable")
    sizes = np.bincount(group).astype(np.int32)
    rank = np.empty(len(group), np.int32)
    rank[order] = np.arange(len(group), dtype=np.int32) - np.repeat(np.cumsum(sizes, dtype=np.int32) - sizes, sizes)
    return rank


def spans(
    begin: Int[np.ndarray, " spans"], end: Int[np.ndarray, " spans"]
) -> tuple[Int[np.ndarray, " members"], Int[np.ndarray, " members"]]:
    """The members of all the ranges from `begin` to `end`: which range each is in, and its own number."""
    sizes = end - begin
    span = np.repeat(np.arange(len(sizes)), sizes)
    return span, np.arange(len(span)) + (begin - np.cumsum(sizes) + sizes)[span]


def find(known: Int[np.ndarray, " known"], wanted: Int[np.ndarray, " wanted"]) -> Int[np.ndarray, " wanted"]:
    """Each wanted key's position among the sorted `known` ones, or −1."""
    if not len(known):
        return np.full(np.shape(wanted), -1)
    place = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
    return np.where(known[place] == wanted, place, -1)


@pytree
class SparseMatrix:
    """Rows padded to one width, and a list of the entries that overflow it, so that a long row costs only itself."""

    columns: Int[AnyArray, "width rows"]
    weights: Float[AnyArray, "width rows"]
    overflow_rows: Int[AnyArray, " overflow"]
    overflow_columns: Int[AnyArray, " overflow"]
    overflow_weights: Float[AnyArray, " overflow"]

    @staticmethod
    def from_entries(
        row: Int[np.ndarray, " entries"],
        column: Int[np.ndarray, " entries"],
        weight: Float[np.ndarray, " entries"],
        rows: int,
    ) -> SparseMatrix:
        rank = rank_in_group(row)
        # One more column of the table pays while it takes enough entries out of the overflow.
        width = max(1, int((SCATTER_COST * np.bincount(rank) >= rows).sum()))
        fits = rank < width
        columns, weights = np.zeros((width, rows), np.int32), np.zeros((width, rows))
        columns[rank[fits], row[fits]] = column[fits]
        weights[rank[fits], row[fits]] = weight[fits]
        return SparseMatrix(
            columns, weights, row[~fits].astype(np.int32), column[~fits].astype(np.int32), weight[~fits]
        )

    def padded_product(self, x: Float[Array, "columns lanes"], rows: slice) -> Float[Array, "rows lanes"]:
        """Without the overflow."""
        columns, weights = self.columns[:, rows], self.weights[:, rows]
        if len(columns) > MAX_UNROLLED_WIDTH:
            return (take_rows(x, columns) * by_lane(weights, 2)).sum(0)
        return add_up(take_rows(x, columns[k]) * by_lane(weights[k], 1) for k in range(len(columns)))

    def __matmul__(self, x: Float[Array, "columns lanes"]) -> Float[Array, "rows lanes"]:
        product = self.padded_product(x, slice(None))
        if not len(self.overflow_rows):
            return product
        extra = take_rows(x, self.overflow_columns) * by_lane(self.overflow_weights, 1)
        return product.at[self.overflow_rows].add(extra, mode="promise_in_bounds")

    def multiply_on_host(self, x: Float[np.ndarray, "columns lanes"]) -> Float[np.ndarray, "rows lanes"]:
        """The same product in NumPy, where a compilation would cost more than it saves."""
        product = np.zeros((self.columns.shape[1], x.shape[1]))
        for columns, weights in zip(self.columns, self.weights, strict=True):
            product += x[columns] * weights[:, None]
        np.add.at(product, self.overflow_rows, x[self.overflow_columns] * self.overflow_weights[:, None])
        return product
