"""Solving a world for many draws, in chunks of one size: one compilation, and memory that stays bounded."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float

from jbirl.errors import InputError
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.solvers import occupancy, solve
from jbirl.tracing import AnyArray

Draws = Float[np.ndarray, "draws parameters"]
ChunkQ = Float[AnyArray, "chunk states actions"]

MAX_CHUNK = 128
# Sweeps are fastest while a chunk's values stay in the processor's cache.
VALUES_A_CHUNK = 2**15
MATRIX_ENTRIES_A_CHUNK = 2**22


def evenly_thinned(draws: Draws, most: int) -> Draws:
    kept = min(most, len(draws))
    return draws[np.arange(kept) * len(draws) // kept]


def chunks(mdp: MDP, draws: Draws, most: int = MAX_CHUNK) -> Iterator[tuple[Draws, int]]:
    """Chunks in float64, each with the number of its rows that count. The last is padded with repeats."""
    size = min(most, VALUES_A_CHUNK // mdp.n_states, MATRIX_ENTRIES_A_CHUNK // mdp.legal.size)
    if mdp.kernel.solves_directly:
        size = min(size, MATRIX_ENTRIES_A_CHUNK // mdp.n_states**2)
    size = 2 ** (max(size, 1).bit_length() - 1)
    for first in range(0, len(draws), size):
        rows = np.minimum(np.arange(first, first + size), len(draws) - 1)
        yield draws[rows].astype(float), min(size, len(draws) - first)


def solve_chunk(
    mdp: MDP,
    rewards: Float[np.ndarray, "chunk states"] | Float[np.ndarray, "chunk states actions"],
    reward_on: RewardOn,
    discount: Float[np.ndarray, " chunk"],
    alpha: Float[np.ndarray, " chunk"] | None = None,
) -> ChunkQ:
    """Optimal Q for each reward, soft if `alpha` is given. Call it with float64 enabled."""
    # No `jit` here: it would key on the MDP itself, while the one inside `solve` keys on its shape.
    solution = jax.vmap(lambda r, g, a: solve(mdp, r, reward_on=reward_on, discount=g, alpha=a))(
        rewards, discount, alpha
    )
    if not np.asarray(solution.converged).all():
        raise InputError("the world could not be solved under some draws; check that their rewards are finite")
    return solution.q


def visits_at(
    mdp: MDP,
    policy: Float[np.ndarray, "states actions"],
    start: Float[np.ndarray, " states"],
    discount: Float[np.ndarray, " chunk"],
) -> Float[np.ndarray, "chunk states"]:
    """The policy's expected discounted visits to each state, at each discount."""
    with jax.enable_x64(True):
        return np.maximum(np.asarray(jax.vmap(lambda one: occupancy(mdp, policy, start, discount=one))(discount)), 0)
