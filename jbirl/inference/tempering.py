"""Sequential Monte Carlo from the prior to the posterior, for chains that settled in separate modes.

The likelihood's power rises from 0 to 1. While it is low, particles cross between modes, and after that resampling
carries each mode's weight along. Each group of chains does this on its own, with more particles than it has chains.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jbirl.inference.groups import Indices, chain_levels, groups_of, level_sd, reach_of, spread_out
from jbirl.inference.sampler import Trace

ITERATIONS_A_STAGE = 4
# The share of the effective particles that one rise in the power keeps.
KEPT = 0.7
# The least factor by which the power rises, which bounds the stages in many dimensions.
LEAST_RISE = 1.12
MAX_COPIES, MAX_PARTICLES, WORK_AN_ITERATION = 16, 512, 1e8
# In nats, beyond the noise in a level.
LEVEL_MARGIN = 4.0


def copies(chains: int, cost: float) -> int:
    """The particles for each chain."""
    return max(1, int(min(MAX_COPIES * chains, MAX_PARTICLES, WORK_AN_ITERATION / cost) // chains))


def next_power(power: float, log_likelihood: Float[np.ndarray, " particles"]) -> float:
    finite = log_likelihood[np.isfinite(log_likelihood)].astype(float)
    rises = (1 - power) * np.geomspace(1, 1e-15, 300)
    weights = np.exp(rises[:, None] * (finite - finite.max()))
    keeps_enough = weights.mean(axis=1) ** 2 >= KEPT * np.square(weights).mean(axis=1)
    return 1.0 if keeps_enough[0] else min(1.0, max(power + rises[keeps_enough.argmax() or -1], LEAST_RISE * power))


def resampled(log_weights: Float[np.ndarray, " particles"], chains: int, generator: np.random.Generator) -> Indices:
    """Systematic resampling within each group."""
    source, log_weights = np.arange(len(log_weights)), np.nan_to_num(log_weights.astype(float), nan=-np.inf)
    for group in groups_of(chains, len(log_weights) // chains):
        total = np.cumsum(np.exp(log_weights[group] - log_weights[group].max()))
        source[group] = group[
            np.searchsorted(total, total[-1] * (generator.random() + np.arange(len(group))) / len(group))
        ]
    return source


def survivors(window: Trace, settled: Float[np.ndarray, "chains size"], settled_levels: np.ndarray) -> Indices:
    """The chains to go on with, from the particles followed by the chains that had `settled` before tempering.

    Tempering can miss a narrow mode, so a settled chain counts if it is about as high as the particles. Each group
    keeps its members that are furthest apart, so that no mode that survived is lost here, and R-hat sees them all.
    """
    chains, size = settled.shape
    levels = np.concatenate([chain_levels(window), settled_levels])
    positions = np.concatenate([window.point.position[:, -1], settled]) / reach_of(window)
    counts = np.arange(len(levels)) < len(levels) - chains
    counts |= levels > np.median(levels[counts]) - LEVEL_MARGIN - level_sd(size)
    source = np.empty(chains, int)
    for places, group in zip(groups_of(chains), groups_of(chains, len(levels) // chains), strict=True):
        members = group[counts[group]]
        source[places] = members[spread_out(positions[members], levels[members], len(places))]
    return source
