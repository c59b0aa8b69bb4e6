"""The field's two benchmarks of rewards that are not linear in the features."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.tracing import key_words
from jbirl.mdp.mdp import MDP
from jbirl.model.rewards import Features
from jbirl.worlds.grids import MOVES

DISCOUNT, RANDOM_MOVES, OBJECTS_A_CELL = 0.9, 0.3, 0.05
COLOURS = "inner 1", "inner 2", "outer 1", "outer 2"
AROUND = "north west", "north", "north east", "west", "here", "east", "south west", "south", "south east"


class FeatureWorld(NamedTuple):
    mdp: MDP
    reward: Float[np.ndarray, " states"]
    features: Features


def objectworld(key: PRNGKeyArray, size: int = 32) -> FeatureWorld:
    """Of Levine, Popović and Koltun (2011). The features are the distances to the nearest object of each colour.

    A twentieth of the cells, and at least two, hold an object with an inner and an outer colour out of two. A cell
    within 3 of outer colour 1 pays +1 if it is also within 2 of outer colour 2, and otherwise −1. The rest pay 0.
    """
    from scipy.spatial import KDTree

    mdp, generator = _grid(size), np.random.default_rng(key_words(key))
    cells = np.stack(np.divmod(np.arange(size**2), size), axis=-1)
    objects = generator.choice(cells, max(2, round(OBJECTS_A_CELL * size**2)), replace=False)
    colours = np.zeros((2, len(objects)), int)
    # A colour that no object had would have no distance.
    while not np.ptp(colours, axis=1).all():
        colours = generator.integers(2, size=colours.shape)
    distances = [KDTree(objects[side == colour]).query(cells)[0] for side in colours for colour in (0, 1)]
    reward = np.where(distances[2] <= 3, np.where(distances[3] <= 2, 1.0, -1.0), 0.0)
    return FeatureWorld(mdp, reward, Features(np.column_stack(distances), COLOURS))


def binaryworld(key: PRNGKeyArray, size: int = 32) -> FeatureWorld:
    """Of Wulfmeier, Ondrúška and Posner (2015). The features say which of the nine cells around one are blue.

    Each is red or blue at random, and all is red beyond the edge. Exactly four blue pay +1, and exactly five −1.
    """
    mdp = _grid(size)
    is_blue = np.pad(np.random.default_rng(key_words(key)).integers(2, size=(size, size)), 1)
    around = np.lib.stride_tricks.sliding_window_view(is_blue, (3, 3)).reshape(size**2, 9)
    blue = around.sum(axis=1)
    return FeatureWorld(mdp, 1.0 * (blue == 4) - (blue == 5), Features(around, AROUND))


@functools.lru_cache(maxsize=4)
def _grid(size: int) -> MDP:
    """With four moves and a stay. Three times in ten, one of the five is made at random."""
    if size < 2:
        raise InputError(f"the world's size must be at least 2, got {size}")
    limits.require_within(25 * size**2, limits.MAX_TRANSITIONS, "transitions", "the world")
    moves, cells = MOVES | {"stay": (0, 0)}, np.arange(size**2)
    layout = np.stack(np.divmod(cells, size), axis=-1)
    reached = (layout[:, None] + list(moves.values())).clip(0, size - 1) @ [size, 1]
    chances = (1 - RANDOM_MOVES) * np.eye(5) + RANDOM_MOVES / 5
    entries = np.broadcast_arrays(cells[:, None, None], np.arange(5)[:, None], reached[:, None], chances)
    state, action, next_state, probability = (part.ravel() for part in entries)
    return MDP.from_sparse(state, action, next_state, probability, DISCOUNT, actions=moves, layout=layout)
