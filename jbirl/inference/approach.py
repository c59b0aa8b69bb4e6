"""The first phase of warm-up: have the dispersed chains reached the posterior, and which never will?"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from jbirl.inference.groups import Indices, chain_levels, floor_of, groups_of, level_sd, reach_of, spread_out
from jbirl.inference.sampler import Trace

# The windows over which a chain must have gained nothing to count as settled.
PATIENCE = 3

Levels = Sequence[Sequence[float]]


def steady_windows(levels: Levels, size: int) -> int:
    """For how many of the windows so far the median chain had stopped climbing. 0 if it is climbing now."""
    medians = [np.median([level for level in window if math.isfinite(level)]) for window in levels]
    is_steady = np.abs(np.diff(medians)) < 0.5 + level_sd(size) / 2
    return int(is_steady.sum()) if is_steady[-1:].any() else 0


def have_settled(levels: Levels, size: int) -> Bool[np.ndarray, " chains"]:
    return np.array(levels[-1]) <= np.array(levels[-1 - PATIENCE :][0]) + 2 + 2 * level_sd(size)


def are_together(window: Trace) -> bool:
    return bool(chain_levels(window).min() > floor_of(window))


def hopeless_chains(window: Trace, prior_spread: Float[np.ndarray, " size"]) -> Bool[np.ndarray, " chains"]:
    """Those so low that even a region as wide as the prior would hold no mass worth counting there."""
    levels, floor = chain_levels(window), floor_of(window)
    reach = np.sqrt(window.point.position[levels >= floor].var(axis=1, dtype=float).mean(axis=0))
    return levels < floor - math.fsum(np.log(np.clip(prior_spread / (reach + 1e-300), 1, 1e30)))


def replacements(window: Trace, hopeless: Bool[np.ndarray, " chains"]) -> Indices:
    """Each chain itself, or for a hopeless one a leader of its own group, if that has one."""
    source, leads = np.arange(len(hopeless)), chain_levels(window) > floor_of(window)
    for group in groups_of(len(hopeless)):
        if leads[group].any():
            source[group[hopeless[group]]] = np.resize(group[leads[group]], hopeless[group].sum())
    return source


def furthest_apart(window: Trace, may_stay: Bool[np.ndarray, " chains"], count: int) -> Indices:
    """The chains to go on with, where more explored than were asked for."""
    members = np.flatnonzero(may_stay) if may_stay.sum() >= count else np.arange(len(may_stay))
    positions = window.point.position[members, -1] / reach_of(window)
    return members[spread_out(positions, chain_levels(window)[members], count)]
