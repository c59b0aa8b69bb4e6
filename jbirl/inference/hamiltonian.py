"""The warm-up that HMC and NUTS share: one metric and one step size, pooled over the chains.

In warm-up each chain adapts its own step size, so one that starts on a cliff does not hold the others back.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, ScalarLike

from jbirl.core.tracing import AnyArray
from jbirl.inference.metric import DenseMetric, Metric, diagonal_metric, metric_width
from jbirl.inference.sampler import APPROACH, Phase, Trace
from jbirl.inference.target import Point, Target

ROUGH_METRIC, METRIC, FINE_METRIC, STEP_SIZE = "rough metric", "metric", "fine metric", "step size"
PHASES = (
    Phase(APPROACH, 10, 1.5),
    Phase(ROUGH_METRIC, 16, 0.6),
    Phase(METRIC, 30, 0.4),
    Phase(FINE_METRIC, 80, 0.3),
    Phase(STEP_SIZE, 30, 0.2),
)
FIRST_STEP_SIZE, LEAST_STEP_SHARE = 0.1, 0.2
DIVERGENT_ENERGY = 1000.0


class HamiltonianState(NamedTuple):
    point: Point
    gradient: Float[AnyArray, "..."]
    step_size: Float[AnyArray, "..."]


def phases(chains: int, target: Target) -> tuple[Phase, ...]:
    """Longer with few chains or a large metric, which needs some twenty samples for each column."""
    longest = max(phase.iterations for phase in PHASES)
    stretch = min(max(1.0, max(800, 20 * metric_width(target)) / (chains * longest)), 6) * target.warm_up_share
    return tuple(phase._replace(iterations=math.ceil(stretch * phase.iterations)) for phase in PHASES)


def start(target: Target, point: Point) -> tuple[HamiltonianState, Metric]:
    state = HamiltonianState(point, np.zeros_like(point.position), np.full(len(point.position), FIRST_STEP_SIZE))
    return state, diagonal_metric(target) if target.first_factor is None else DenseMetric.of(target.first_factor)


def adapted_step_size(step_size: AnyArray, excess_acceptance: Array, gain: ScalarLike, bounds: AnyArray) -> Array:
    return jnp.clip(step_size * jnp.exp(gain * excess_acceptance), bounds[0], bounds[1])


def learn(
    phase: Phase, trace: Trace, target: Target, state: HamiltonianState, metric: Metric
) -> tuple[HamiltonianState, Metric]:
    """The last phase tunes only the step size, which depends on the metric."""
    late = trace.late(0.75).state
    if phase.name == STEP_SIZE:
        # Where a chain's gradient is wrong, its step falls without helping it, and must not drag the others' down.
        steps = late.step_size.clip(np.median(late.step_size) * LEAST_STEP_SHARE)
        return state._replace(step_size=np.full_like(state.step_size, np.exp(np.log(steps).mean()))), metric
    usable = np.isfinite(late.gradient).all(axis=(1, 2))
    if not usable.any():
        return state, metric
    positions, gradients = late.point.position[usable], late.gradient[usable]
    arrived = phase.name != APPROACH
    # Under a flat prior nothing else need hold a parameter, and its gradient need not vary at all.
    walls = target.is_walled / target.spread**2 / (target.size if arrived else 1) + _reflections(target, positions)
    return state, metric.updated(within_chains(positions), within_chains(gradients), walls, arrived=arrived)


def within_chains(samples: Float[np.ndarray, "chains iterations size"]) -> Float[np.ndarray, "samples size"]:
    """Less each chain's own mean. A straggler's steady pull would pass for stiffness, and bar its way in."""
    return (samples - samples.mean(axis=1, keepdims=True, dtype=float)).reshape(-1, samples.shape[-1])


def _reflections(target: Target, positions: Float[np.ndarray, "chains iterations size"]) -> np.ndarray:
    """What reflections would add to the variance of each gradient. For a uniform density it is 1 / its variance."""
    if (walls := target.walls) is None:
        return np.zeros(target.size)
    sd = np.maximum(positions.std(axis=(0, 1), dtype=float), 1e-6 * target.spread)
    is_near = np.minimum(positions - walls.low, walls.high - positions) < sd / 2
    return 3.5 * is_near.mean(axis=(0, 1)) / sd**2
