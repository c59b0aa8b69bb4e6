"""log det(I − γ·P_π) in a world whose moves are certain: the Jacobian of the map from values to rewards."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jbirl.core.tracing import AnyArray
from jbirl.mdp.moves import PerLane, PerSlot


def of_greedy_policy(successor: Int[Array, "states lanes"], discount: PerLane) -> PerLane:
    """Σ log(1 − γ^length) over the cycles. The `successor` of a terminal state is the number of states.

    Each state learns, by doubling, the lowest state that it reaches and how soon. If that is itself, it is the
    lowest state of a cycle, and the time is the cycle's length.
    """
    states = len(successor)
    ahead = jnp.concatenate([successor, jnp.full_like(successor[:1], states)])

    def double(round: Array, known: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, lowest, time = known
        further, later, delay = (jnp.take_along_axis(x, known[0], 0, mode="promise_in_bounds") for x in known)
        is_lower = later < lowest
        return (
            further,
            jnp.where(is_lower, later, lowest),
            jnp.where(is_lower, delay + (1 << round).astype(time.dtype), time),
        )

    rounds = jnp.int32(math.ceil(math.log2(states + 1)))
    _, lowest, time = jax.lax.fori_loop(jnp.int32(0), rounds, double, (ahead, ahead, jnp.ones_like(ahead)))
    leads_a_cycle = lowest[:-1] == jnp.arange(states)[:, None]
    return jnp.where(leads_a_cycle, jnp.log1p(-(discount ** time[:-1].astype(discount.dtype))), 0).sum(0)


def of_random_policy(successors: Int[AnyArray, "slots states"], policy: PerSlot, discount: PerLane) -> PerLane:
    """By factorising each lane's matrix. `successors` is the number of states where a slot leads nowhere."""
    states = successors.shape[1]

    def one(flow: Array) -> Array:
        matrix = jnp.eye(states, dtype=flow.dtype).at[jnp.arange(states), successors].add(-flow, mode="drop")
        return jnp.log(jnp.abs(jnp.diagonal(jax.lax.linalg.lu(matrix)[0]))).sum()

    flows = jnp.moveaxis(discount * policy, -1, 0)
    # One lane at a time on a CPU: jaxlib's batched LU waits on the thread pool that runs the devices.
    return jax.lax.map(one, flows) if jax.default_backend() == "cpu" else jax.vmap(one)(flows)
