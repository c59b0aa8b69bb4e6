"""Solving a world for many draws, in chunks of one size: one compilation, and memory that stays bounded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jbirl.core.errors import InputError
from jbirl.core.tracing import AnyArray
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.solvers import occupancy, solve

Draws = Float[np.ndarray, "draws parameters"]
ChunkQ = Float[AnyArray, "chunk states actions"]
Rows = Int[np.ndarray, " chunk"]

MAX_CHUNK = 128
# Sweeps are fastest while a chunk's values stay in the processor's cache.
VALUES_A_CHUNK = 2**15
MATRIX_ENTRIES_A_CHUNK = 2**22


class Worlds(NamedTuple):
    """What may differ from one draw's world to the next. Without `probabilities` they all have the MDP's."""

    discount: Float[np.ndarray, " rows"]
    probabilities: Float[np.ndarray, "rows transitions"] | None = None
    """Of the rolled world's transitions."""

    def take(self, rows: Rows) -> Worlds:
        return Worlds(self.discount[rows], None if self.probabilities is None else self.probabilities[rows])


def evenly_thinned(draws: Draws, most: int) -> Draws:
    kept = min(most, len(draws))
    return draws[np.arange(kept) * len(draws) // kept]


def chunks(mdp: MDP, draws: Draws, most: int = MAX_CHUNK) -> Iterator[tuple[Draws, int]]:
    """Chunks in float64, each with the number of its rows that count. The last is padded with repeats."""
    return ((draws[rows].astype(float), count) for rows, count in chunk_rows(mdp, len(draws), most))


def chunk_rows(mdp: MDP, total: int, most: int = MAX_CHUNK) -> Iterator[tuple[Rows, int]]:
    """As `chunks`, with the positions of each one's rows."""
    size = min(most, VALUES_A_CHUNK // mdp.n_states, MATRIX_ENTRIES_A_CHUNK // mdp.legal.size)
    if mdp.kernel.solves_directly:
        size = min(size, MATRIX_ENTRIES_A_CHUNK // mdp.n_states**2)
    size = 2 ** (max(size, 1).bit_length() - 1)
    for first in range(0, total, size):
        yield np.minimum(np.arange(first, first + size), total - 1), min(size, total - first)


def in_each_world(mdp: MDP, worlds: Worlds, function: Callable[..., Any], *rows: np.ndarray | None) -> Any:
    """`function(world, discount, *row)` for a chunk of worlds. Call it with float64 enabled."""
    # No `jit` here: it would key on the MDP itself, while the one inside each solver keys on its shape.
    if worlds.probabilities is None:
        return jax.vmap(functools.partial(function, mdp))(worlds.discount, *rows)
    if worlds.probabilities.size > MATRIX_ENTRIES_A_CHUNK and len(worlds.discount) > 1:
        halves = [
            in_each_world(mdp, worlds.take(half), function, *(None if row is None else row[half] for row in rows))
            for half in np.array_split(np.arange(len(worlds.discount)), 2)
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *halves)
    own = mdp.rolled.with_probabilities
    return jax.vmap(lambda p, *row: function(own(p).unrolled, *row))(worlds.probabilities, worlds.discount, *rows)


def solve_chunk(
    mdp: MDP,
    rewards: Float[np.ndarray, "chunk states"] | Float[np.ndarray, "chunk states actions"],
    reward_on: RewardOn,
    worlds: Worlds,
    alpha: Float[np.ndarray, " chunk"] | None = None,
) -> ChunkQ:
    """Optimal Q for each reward, soft if `alpha` is given. Call it with float64 enabled."""
    solution = in_each_world(
        mdp, worlds, lambda world, g, r, a: solve(world, r, reward_on=reward_on, discount=g, alpha=a), rewards, alpha
    )
    if not np.asarray(solution.converged).all():
        raise InputError("the world could not be solved under some draws; check that their rewards are finite")
    return solution.q


def visits_in(
    mdp: MDP, policy: Float[np.ndarray, "*chunk states actions"], start: Float[np.ndarray, " states"], worlds: Worlds
) -> Float[np.ndarray, "chunk states"]:
    """The expected discounted visits to each state in each world, under one policy or under its own."""

    def visits(world: MDP, discount: AnyArray, own: AnyArray | None) -> AnyArray:
        return occupancy(world, policy if own is None else own, start, discount=discount)

    with jax.enable_x64(True):
        return np.maximum(np.asarray(in_each_world(mdp, worlds, visits, policy if policy.ndim > 2 else None)), 0)
