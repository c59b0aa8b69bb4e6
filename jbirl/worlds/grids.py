"""The slippery grid, and random worlds of treasure and hazards on it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.tracing import key_words
from jbirl.mdp.mdp import MDP
from jbirl.model.rewards import Features

MOVES = {"L": (0, -1), "R": (0, 1), "U": (-1, 0), "D": (1, 0)}
# The reward of each terrain, and its number of cells in every twenty.
TERRAINS = {
    "Treasure": (20.0, 1),
    "Bomb": (-10.0, 2),
    "Mud": (-0.5, 3),
    "Water": (-0.75, 2),
    "Mountain": (-1.0, 1),
}


class RandomWorld(NamedTuple):
    mdp: MDP
    reward: Float[np.ndarray, " states"]
    terrain: Int[np.ndarray, " states"]
    """Each cell's position in `features.names`, or −1 for a plain cell."""
    features: Features
    """One indicator for each terrain."""


@functools.lru_cache(maxsize=4)
def grid_world(size: int, *, discount: float = 0.9, slip: float = 0.2) -> MDP:
    """Cells are numbered row by row. A move slips to each side with probability `slip` / 2; off the grid, it stays."""
    if size < 1:
        raise InputError(f"a grid's size must be at least 1, got {size}")
    if not 0 <= slip <= 1:
        raise InputError(f"the slip must be a probability, got {slip}")
    limits.require_within(size * size, limits.MAX_STATES, "states", "the grid")
    cells = np.arange(size * size, dtype=np.int32)
    layout = np.stack(np.divmod(cells, size), axis=-1)
    ahead = np.array(list(MOVES.values()), np.int32)
    outcomes = np.stack([ahead, ahead[:, ::-1], -ahead[:, ::-1]], axis=1)
    row, column = (np.clip(layout[:, axis, None, None] + outcomes[..., axis], 0, size - 1) for axis in (0, 1))
    entries = (
        cells[:, None, None],
        np.arange(4, dtype=np.int32)[:, None],
        row * size + column,
        [1 - slip, slip / 2, slip / 2],
    )
    state, action, next_state, probability = (part.ravel() for part in np.broadcast_arrays(*entries))
    return MDP.from_sparse(state, action, next_state, probability, discount, actions=MOVES, layout=layout)


def random_world(key: PRNGKeyArray, size: int) -> RandomWorld:
    if size < 3:
        raise InputError(f"a random world's size must be at least 3, got {size}")
    mdp = grid_world(size)
    rewards, shares = zip(*TERRAINS.values(), strict=True)
    placed = np.repeat(np.arange(len(TERRAINS)), np.array(shares) * max(1, round(size * size / 20)))
    terrain = np.full(mdp.n_states, -1)
    terrain[np.random.default_rng(key_words(key)).permutation(mdp.n_states)[: len(placed)]] = placed
    indicators = terrain[:, None] == np.arange(len(TERRAINS))
    return RandomWorld(mdp, indicators @ np.array(rewards), terrain, Features(indicators, TERRAINS))
