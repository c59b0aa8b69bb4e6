"""A world without cycles, solved exactly in one pass from its ends to its beginnings, at any discount.

The pass is one loop over blocks of one shape. A block holds rows of transitions from one level of the topological
order. A wide level takes several blocks, and a pair with many successors several rows, so neither pads the others.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.sparse import add_up, by_lane, rank_in_group, take_rows
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.mdp.fixed_point import FixedPoint, Solver, discounted_steps
from jbirl.mdp.moves import Entries, Operator, PerLane, PerSlot, PerState, SparseMoves

if TYPE_CHECKING:
    from jbirl.mdp.kernel import Backup, Kernel

MAX_WIDTH = 16
# What a row costs beyond its terms, in terms, and what a block costs beyond its rows, in rows.
ROW_COST, BLOCK_COST = 6, 4

Rows = Float[Array, "rows lanes"]
Indices = Int[np.ndarray, " terms"]


@pytree
class Pass:
    """Each row adds Σ weight · known[source] to sums[target], which brings the result at `state` up to date."""

    state: Int[AnyArray, "blocks rows"]
    target: Int[AnyArray, "blocks rows"]
    source: Int[AnyArray, "blocks width rows"]
    weight: Float[AnyArray, "blocks width rows"]

    @staticmethod
    def build(target: Indices, source: Indices, weight: Float[np.ndarray, " terms"], levels: Indices) -> Pass:
        """Low levels come first. A target is a state, or a slot of one as slot × states + state."""
        rank, terms = rank_in_group(target), np.bincount(target)
        width = min(range(1, MAX_WIDTH + 1), key=lambda width: (-(-terms // width)).sum() * (width + ROW_COST))
        keys, row = np.unique(target.astype(np.int64) * terms.max() + rank // width, return_inverse=True)
        row_target = keys // terms.max()
        level = levels[row_target % len(levels)]
        sizes = np.bincount(level)
        heights = np.unique(np.append(np.quantile(sizes, np.linspace(0, 1, 9)), sizes.mean()).astype(int).clip(1))
        height = min(heights, key=lambda height: (-(-sizes // height)).sum() * (height + BLOCK_COST))
        blocks = -(-sizes // height)
        block, place = np.divmod((np.cumsum(blocks) - blocks)[level] * height + rank_in_group(level), height)

        targets = np.zeros((blocks.sum(), height), np.int32)
        # Padding adds 0 to the block's first target.
        targets[block[place == 0]] = row_target[place == 0, None]
        targets[block, place] = row_target
        sources, weights = np.zeros((len(targets), width, height), np.int32), np.zeros((len(targets), width, height))
        at = block[row], rank % width, place[row]
        sources[at], weights[at] = source, weight
        return Pass(targets % len(levels), targets, sources, weights)

    def added(self, sums: Rows, known: Rows, factor: PerLane | float = 1.0) -> Rows:
        """The sums with all rows added at once."""
        width, weight = range(self.source.shape[-2]), by_lane(self.weight, self.source.ndim)
        terms = (take_rows(known, self.source[..., k, :]) * weight[..., k, :, :] for k in width)
        return sums.at[self.target].add(factor * add_up(terms), mode="promise_in_bounds")

    def run(
        self, sums: Rows, known: Rows, factor: PerLane, update: Callable[[Rows, Rows, Array], Rows]
    ) -> tuple[Rows, Rows]:
        """Block by block. After each, `update(sums, known, states)` gives what is then known."""

        def advance(carry: tuple[Rows, Rows], block: Pass) -> tuple[tuple[Rows, Rows], None]:
            sums, known = carry
            sums = block.added(sums, known, factor)
            return (sums, update(sums, known, jnp.asarray(block.state))), None

        return jax.lax.scan(advance, (sums, known), self)[0]


@pytree
class LevelMoves:
    """The passes' rows as a layout of the transitions. They are narrow, so they compile faster than `SparseMoves`."""

    backward: Pass
    forward: Pass
    slots: int = static()

    def expect(self, values: PerState) -> PerSlot:
        sums = jnp.zeros((self.slots * len(values), values.shape[-1]), values.dtype)
        return self.backward.added(sums, values).reshape(self.slots, *values.shape)

    expect_by_slot = expect

    def carrier(self, policy: PerSlot) -> Operator:
        def carry(mass: PerState) -> PerState:
            flows = policy * mass
            return self.forward.added(jnp.zeros_like(flows[0]), _flat(flows))

        return carry


@pytree
class Levels(Solver):
    is_exact: ClassVar[bool] = True

    backward: Pass
    forward: Pass
    depth: int = static()

    def steps(self, discount: float) -> float:
        return min(self.depth + 1, discounted_steps(discount))

    def fixed_point(self, backup: Backup, start: PerState, tolerance: PerLane) -> FixedPoint:
        return FixedPoint.exactly(self._values(backup))

    def linear(
        self, kernel: Kernel, policy: PerSlot, discount: PerLane, source: PerState, *, transposed: bool
    ) -> PerState:
        if not transposed:
            return self._values(kernel.evaluator(policy, discount, source))
        shares = _flat(policy)

        def update(mass: Rows, flows: Rows, state: Array) -> Rows:
            pairs = _pairs(state, *policy.shape[:2])
            return flows.at[pairs].set(take_rows(shares, pairs) * take_rows(mass, state), mode="promise_in_bounds")

        return self.forward.run(source, _flat(policy * source), discount, update)[0]

    def _values(self, backup: Backup) -> PerState:
        immediate = backup.immediate()

        def update(q: Rows, values: Rows, state: Array) -> Rows:
            pairs = _pairs(state, *immediate.shape[:2])
            fixed = None if backup.fixed is None else take_rows(_flat(backup.fixed), pairs)
            chosen = dataclasses.replace(backup, fixed=fixed).choose(take_rows(q, pairs))
            return values.at[state].set(chosen, mode="promise_in_bounds")

        # Only the terminal states keep these, and with one slot they need no soft maximum.
        at_ends = dataclasses.replace(backup, alpha=None).choose(immediate)
        return self.backward.run(_flat(immediate), at_ends, backup.discount, update)[1]


def levels_kernel(kernel: Kernel, entries: Entries, levels: Int[np.ndarray, " states"]) -> Kernel:
    pair, depth = entries.slot * len(levels) + entries.state, int(levels.max())
    backward = Pass.build(pair, entries.next_state, entries.weight, levels)
    forward = Pass.build(entries.next_state, pair, entries.weight, depth - levels)
    if isinstance(kernel.moves, SparseMoves):
        kernel = dataclasses.replace(kernel, moves=LevelMoves(backward, forward, int(entries.slot.max()) + 1))
    return dataclasses.replace(kernel, solver=Levels(backward, forward, depth))


def _flat(x: PerSlot) -> Rows:
    return x.reshape(-1, x.shape[-1])


def _pairs(state: Int[Array, " rows"], slots: int, states: int) -> Int[Array, "slots rows"]:
    return state + states * jnp.arange(slots, dtype=state.dtype)[:, None]
