"""Three layouts of the transition tensor P[slot, state, next_state], and the choice among them.

Each gives the two products that all solvers are made of:

    expect(v)[a, s]       = Σ_t P(t | s, a) v[t]
    carrier(w)(mass)[t]   = Σ_{s,a} P(t | s, a) w[a, s] mass[s]

Where probabilities are inferred, the weights have a last axis of lanes too.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.sparse import SparseMatrix, add_up, by_lane, rank_in_group, take_rows
from jbirl.core.tracing import AnyArray, pytree

MAX_UNROLLED_SLOTS = 8
MAX_UNROLLED_TERMS = 64
MAX_PREDECESSORS = 12
MAX_PADDING = 6
# A GPU's matrix product beats its gathers on far emptier matrices than a CPU's does.
MIN_DENSE_SHARE_ON_CPU, MIN_DENSE_SHARE_ON_GPU = 0.15, 0.02

PerLane = Float[Array, " lanes"]
PerState = Float[Array, "states lanes"]
PerSlot = Float[Array, "slots states lanes"]
Operator = Callable[[PerState], PerState]


@pytree
class Entries:
    """The non-zero entries of P."""

    slot: Int[np.ndarray, " entries"]
    state: Int[np.ndarray, " entries"]
    next_state: Int[np.ndarray, " entries"]
    weight: Float[np.ndarray, " entries"]


@pytree
class LocalMoves:
    """One short list of successors a state, shared by its actions: grids, trees and chains."""

    successors: Int[AnyArray, "width states"]
    weights: Float[AnyArray, "slots width states"]
    predecessors: Int[AnyArray, "fan_in states"]
    incoming_weights: Float[AnyArray, "slots fan_in states"]

    @staticmethod
    def build(entries: Entries, slots: int, states: int) -> LocalMoves | None:
        """None if the world has hubs, or actions with little in common, that would be mostly padding."""
        edges, edge_of = np.unique(entries.state.astype(np.int64) * states + entries.next_state, return_inverse=True)
        source, target = (part.astype(np.int32) for part in np.divmod(edges, states))
        out_rank, in_rank = rank_in_group(source), rank_in_group(target)
        width, fan_in = int(out_rank.max()) + 1, int(in_rank.max()) + 1
        if (
            slots > MAX_UNROLLED_SLOTS
            or slots * width > MAX_UNROLLED_TERMS
            or slots * width * states > MAX_PADDING * len(entries.state)
            or fan_in > MAX_PREDECESSORS
        ):
            return None
        successors, predecessors = np.zeros((width, states), np.int32), np.zeros((fan_in, states), np.int32)
        weights, incoming = np.zeros((slots, width, states)), np.zeros((slots, fan_in, states))
        successors[out_rank, source] = target
        weights[entries.slot, out_rank[edge_of], entries.state] = entries.weight
        predecessors[in_rank, target] = source
        incoming[entries.slot, in_rank[edge_of], entries.next_state] = entries.weight
        return LocalMoves(successors, weights, predecessors, incoming)

    def expect(self, values: PerState) -> PerSlot:
        width = range(len(self.successors))
        return add_up(take_rows(values, self.successors[k]) * by_lane(self.weights[:, k], 2) for k in width)

    def expect_by_slot(self, values: PerState) -> list[PerState]:
        """`expect` with no array of all slots, so that XLA fuses a whole sweep into one pass over the states."""
        ahead = [take_rows(values, self.successors[k]) for k in range(len(self.successors))]
        slots = range(len(self.weights))
        return [add_up(value * by_lane(self.weights[a, k], 1) for k, value in enumerate(ahead)) for a in slots]

    def carrier(self, policy: PerSlot) -> Operator:
        slots, weights = range(len(policy)), self.incoming_weights
        incoming = [
            add_up(take_rows(policy[a], self.predecessors[j]) * by_lane(weights[a, j], 1) for a in slots)
            for j in range(len(self.predecessors))
        ]
        return lambda mass: add_up(incoming[j] * take_rows(mass, self.predecessors[j]) for j in range(len(incoming)))


@pytree
class SparseMoves:
    """A list of successors for each pair. A state with very many successors or predecessors pads no other."""

    forward: SparseMatrix
    backward: SparseMatrix

    @staticmethod
    def build(entries: Entries, slots: int, states: int) -> SparseMoves:
        pair = entries.slot * states + entries.state
        return SparseMoves(
            SparseMatrix.from_entries(pair, entries.next_state, entries.weight, slots * states),
            SparseMatrix.from_entries(entries.next_state, pair, entries.weight, states),
        )

    def expect(self, values: PerState) -> PerSlot:
        return (self.forward @ values).reshape(-1, *values.shape)

    def expect_by_slot(self, values: PerState) -> PerSlot | list[PerState]:
        """Into a single gather of all slots XLA would fuse the sweep before, and so repeat it for each."""
        (width, pairs), states = self.forward.columns.shape, len(values)
        slots = pairs // states
        if len(self.forward.overflow_rows) or slots > MAX_UNROLLED_SLOTS or slots * width > MAX_UNROLLED_TERMS:
            return self.expect(values)
        return [self.forward.padded_product(values, slice(first, first + states)) for first in range(0, pairs, states)]

    def carrier(self, policy: PerSlot) -> Operator:
        return lambda mass: self.backward @ (policy * mass).reshape(-1, mass.shape[-1])


@pytree
class DenseMoves:
    """The whole tensor, for matrix products. GPUs would round their factors without `precision`."""

    weights: Float[AnyArray, "slots states states"]

    @staticmethod
    def build(entries: Entries, slots: int, states: int) -> DenseMoves:
        weights = np.zeros((slots, states, states))
        weights[entries.slot, entries.state, entries.next_state] = entries.weight
        return DenseMoves(weights)

    def expect(self, values: PerState) -> PerSlot:
        if self.weights.ndim > 3:
            return (self.weights * values).sum(2)
        return jnp.einsum("ast,tl->asl", self.weights, values, precision="highest")

    expect_by_slot = expect

    def carrier(self, policy: PerSlot) -> Operator:
        if self.weights.ndim > 3:
            return lambda mass: (self.weights * (policy * mass)[:, :, None]).sum((0, 1))
        flat = jnp.asarray(self.weights).reshape(-1, self.weights.shape[-1]).T
        return lambda mass: jnp.matmul(flat, (policy * mass).reshape(-1, mass.shape[-1]), precision="highest")


Moves = LocalMoves | SparseMoves | DenseMoves


def choose_moves(entries: Entries, slots: int, states: int) -> Moves:
    if local := LocalMoves.build(entries, slots, states):
        return local
    share = MIN_DENSE_SHARE_ON_CPU if jax.default_backend() == "cpu" else MIN_DENSE_SHARE_ON_GPU
    if len(entries.state) >= share * slots * states * states:
        return DenseMoves.build(entries, slots, states)
    return SparseMoves.build(entries, slots, states)
