"""Groups of chains that never exchange members.

Warm-up may replace a chain by a copy of a better one, but only from its own group. So the groups share no ancestor,
and R-hat, which compares all chains, passes only if they found the same posterior on their own.
"""

from __future__ import annotations

import math

import jax
import numpy as np
from jaxtyping import Float, Int

from jbirl.inference.sampler import State, Trace

GROUPS = 4

Indices = Int[np.ndarray, " chosen"]


def groups_of(chains: int, copies: int = 1) -> list[Indices]:
    """Each group's members, among `copies` sets of `chains` that follow one another."""
    group = np.tile(np.arange(chains) * min(GROUPS, chains) // chains, copies)
    return [np.flatnonzero(group == number) for number in range(group.max() + 1)]


def copied(state: State, source: Indices) -> State:
    return jax.tree.map(lambda x: x[source], state)


def chain_levels(window: Trace) -> Float[np.ndarray, " chains"]:
    """Each chain's mean log density late in the window."""
    late = window.late(0.5).point.log_density
    return np.where(np.isfinite(late), late, -np.inf).mean(axis=1, dtype=float)


def level_sd(size: int) -> float:
    """About the sd of the log density within one mode."""
    return math.sqrt(size / 2)


def floor_of(window: Trace) -> float:
    """The log density below which a chain is not in the best chain's typical set."""
    return float(chain_levels(window).max()) - 10 - 6 * level_sd(window.point.position.shape[-1])


def reach_of(window: Trace) -> Float[np.ndarray, " size"]:
    """The sd of each coordinate within a chain."""
    return np.sqrt(window.point.position.var(axis=1, dtype=float).mean(axis=0)) + 1e-30


def spread_out(
    positions: Float[np.ndarray, "members size"], levels: Float[np.ndarray, " members"], count: int
) -> Indices:
    """The highest member, and then each time the one furthest from all so far, so that every mode keeps a chain."""
    chosen, distance = [int(levels.argmax())], np.full(len(levels), np.inf)
    while len(chosen) < count:
        distance = np.minimum(distance, np.square(positions - positions[chosen[-1]]).sum(axis=1))
        chosen.append(int(distance.argmax()))
    return np.array(chosen)
