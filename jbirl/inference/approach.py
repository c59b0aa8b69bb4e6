"""The first stage of warm-up: when have dispersed chains reached the posterior, and which never will?

A chain can settle in a local mode, or on the plateau where a bounded parameter saturates. It is restarted from a
better chain only if it lies so low that even a region as wide as the prior would hold no mass worth counting there.
Chains in any other mode stay, so that R-hat shows them.
"""

from __future__ import annotations

import math

import jax
import numpy as np
from jaxtyping import Float

from jbirl.errors import InputError
from jbirl.inference.checkpoint import Counters
from jbirl.inference.sampler import ChainState, Trace

MAX_WINDOWS = 100
# Windows to wait, once the median chain has stopped climbing, before restarting the hopeless and before going on.
WAIT_TO_RESTART, WAIT_TO_GO_ON = 3, 8
SATURATED_ACCEPTANCE = 0.9


def chain_levels(window: Trace) -> Float[np.ndarray, " chains"]:
    """Each chain's mean log density late in the window."""
    late = window.log_density[:, window.log_density.shape[1] // 2 :]
    return np.where(np.isfinite(late), late, -np.inf).mean(axis=1, dtype=float)


def floor_of(window: Trace) -> float:
    """The log density below which a chain is not in the best chain's typical set, whose sd is about √(d/2)."""
    return float(chain_levels(window).max()) - 10 - 6 * math.sqrt(window.position.shape[-1] / 2)


def approach(
    window: Trace, state: ChainState, counters: Counters, prior_spread: Float[np.ndarray, " free"]
) -> tuple[ChainState, bool]:
    """The chains after any restarts, and whether they have arrived."""
    levels, floor = chain_levels(window), floor_of(window)
    if not math.isfinite(floor):
        raise InputError("the log density is not finite at any chain's start; check the prior and the reward")
    level = float(np.median(levels[np.isfinite(levels)]))
    noise = 0.5 + math.sqrt(len(prior_spread) / 8)
    steady = counters.warm_started if counters.level is None else level - counters.level < noise
    steady = steady and window.acceptance.mean() < SATURATED_ACCEPTANCE
    counters.level = level
    counters.approach_windows += 1
    counters.steady_windows += bool(steady)

    leaders = np.flatnonzero(levels > floor)
    reach = np.sqrt(window.position[leaders].var(axis=1, dtype=float).mean(axis=0))
    log_volume = np.log(np.clip(prior_spread / (reach + 1e-300), 1, 1e30)).sum()
    hopeless = np.flatnonzero(levels < floor - log_volume)
    if len(hopeless) and steady and counters.steady_windows >= WAIT_TO_RESTART:
        source = np.arange(len(levels))
        source[hopeless] = np.resize(leaders, len(hopeless))
        counters.restarts += len(hopeless)
        counters.steady_windows = 0
        return jax.tree.map(lambda x: x[source], state), counters.approach_windows >= MAX_WINDOWS
    together = len(leaders) == len(levels) or counters.steady_windows >= WAIT_TO_GO_ON
    return state, bool(steady and together) or counters.approach_windows >= MAX_WINDOWS
