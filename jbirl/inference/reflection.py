"""A leapfrog drift that bounces off the walls of a box. Like a free one, it is reversible and keeps volume."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jbirl.inference.metric import DenseMetric, Lanes
from jbirl.inference.target import Box

SPARE_BOUNCES = 10


def drift(
    metric: DenseMetric, walls: Box, position: Lanes, velocity: Lanes, time: Float[Array, " lanes"]
) -> tuple[Lanes, Lanes]:
    """The position after `time`, or NaN after too many bounces; and the impulse that the walls gave."""
    low, high, covariance = walls.low[:, None], walls.high[:, None], jnp.asarray(metric.covariance)
    Flight = tuple[Array, Lanes, Lanes, Lanes, Array]

    def to_next_wall(flight: Flight) -> Flight:
        bounces, position, velocity, impulse, time = flight
        times = jnp.where(velocity == 0, jnp.inf, (jnp.where(velocity > 0, high, low) - position) / velocity)
        wall, until = times.argmin(0), jnp.maximum(times.min(0), 0)
        is_hit = (jnp.arange(len(position))[:, None] == wall) & (until < time)
        push = jnp.where(is_hit, -2 * velocity / jnp.diagonal(covariance)[:, None], 0)
        position = jnp.clip(position + jnp.minimum(until, time) * velocity, low, high)
        left = jnp.where(until < time, time - until, 0)
        return bounces + 1, position, velocity + push.sum(0) * covariance[wall].T, impulse + push, left

    def is_flying(flight: Flight) -> Array:
        return (flight[0] < SPARE_BOUNCES + len(position)) & (flight[-1] > 0).any()

    start = jnp.zeros((), jnp.int32), position, velocity, jnp.zeros_like(position), time
    _, position, _, impulse, left = jax.lax.while_loop(is_flying, to_next_wall, start)
    return jnp.where(left > 0, jnp.nan, position), impulse
