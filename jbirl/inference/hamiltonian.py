"""The warm-up that HMC and NUTS share: one metric and one step size, pooled over the chains.

In warm-up each chain steers its own step size, so one that starts on a cliff does not hold the others back.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, ScalarLike

from jbirl.inference.metric import Metric, diagonal_metric, metric_width
from jbirl.inference.sampler import ChainState, Trace
from jbirl.model.problem import Problem

WINDOWS = (10, 16, 30, 80, 30)
STEERING = (1.5, 0.6, 0.4, 0.3, 0.2, 0.0)
SAMPLING = len(WINDOWS)
MAX_STEP_SIZE = 4.0
DIVERGENT_ENERGY = 1000.0


def windows(chains: int, problem: Problem) -> tuple[int, ...]:
    """Longer with few chains or a large metric, which needs some twenty samples for each column."""
    stretch = min(max(1.0, max(800, 20 * metric_width(problem)) / (chains * max(WINDOWS))), 6)
    return tuple(math.ceil(stretch * length) for length in WINDOWS)


def start(problem: Problem, positions: Float[np.ndarray, "chains free"]) -> tuple[ChainState, Metric]:
    state = ChainState.at(problem, positions, np.full(len(positions), 0.1))
    return state, diagonal_metric(problem, problem.prior_survey.spread)


def steered(step_size: ScalarLike, acceptance: ScalarLike, target: float, steering: ScalarLike) -> Float[Array, ""]:
    return jnp.minimum(step_size * jnp.exp(steering * (acceptance - target)), MAX_STEP_SIZE)


def adapt(stage: int, window: Trace, state: ChainState, metric: Metric) -> tuple[ChainState, Metric]:
    """The last window tunes only the step size, which depends on the metric."""
    late = slice(window.position.shape[1] // 4, None)
    usable = np.isfinite(window.force[:, late]).all(axis=(1, 2))
    if stage < SAMPLING and usable.any():
        positions, forces = (_within_chains(x[usable, late]) for x in (window.position, window.force))
        metric = metric.updated(positions, forces, arrived=stage > 1)
    if stage == SAMPLING:
        pooled = np.exp(np.log(window.step_size[:, late]).mean())
        state = state._replace(step_size=np.full_like(state.step_size, pooled))
    return state, metric


def _within_chains(samples: Float[np.ndarray, "chains iterations free"]) -> Float[np.ndarray, "samples free"]:
    """Less each chain's own mean. A straggler's steady pull would pass for stiffness, and bar its way in."""
    return (samples - samples.mean(axis=1, keepdims=True, dtype=float)).reshape(-1, samples.shape[-1])
