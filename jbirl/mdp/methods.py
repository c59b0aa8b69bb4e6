"""The public solvers' methods. Each goes from a backup to its fixed point and Q, with `tolerance` on the values."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, ScalarLike

from jbirl.mdp.accuracy import levelled_q, refine
from jbirl.mdp.fixed_point import FixedPoint, iterate
from jbirl.mdp.kernel import Backup, slot_max, slot_sum
from jbirl.mdp.moves import PerLane, PerSlot, PerState

Solved = tuple[FixedPoint, PerSlot]


def fastest(backup: Backup, start: PerState, tolerance: PerLane, most: ScalarLike | None) -> Solved:
    if not backup.kernel.solves_directly:
        return sweeps(backup, start, tolerance, most)
    return refine(backup, _improve_and_sweep, FixedPoint.at(start), tolerance, 100 + len(start))


def exact(backup: Backup, start: PerState, tolerance: PerLane, most: ScalarLike | None) -> Solved:
    """By a solver that `is_exact`. The point's residual is summed over an episode, so it bounds the values' error."""
    kernel = backup.kernel
    point = kernel.solver.fixed_point(backup, start, tolerance)
    policy, values = point.policy(backup), point.values
    # Rounding follows the size of all the terms that a value sums.
    terms = jnp.concatenate([slot_sum(policy * jnp.abs(backup.reward)), jnp.ones_like(values)], axis=-1)
    twice = jnp.tile(policy, 2), jnp.tile(backup.discount, 2)
    scale, steps = jnp.split(kernel.solver.linear(kernel, *twice, terms, transposed=False), 2, axis=-1)
    q = levelled_q(dataclasses.replace(backup, fixed=None), values, jnp.maximum(scale, jnp.abs(values)))
    residual = jnp.abs(backup(values) - values) + jnp.finfo(values.dtype).eps * jnp.abs(values)
    if point.ending is not None:
        residual = jnp.where(point.ending.infinite, 0, residual)
        if backup.alpha is None and backup.fixed is None:
            # The best actions must include one that ends.
            q = jnp.where(policy > 0, slot_max(q), q)
    return point._replace(residual=residual.max(0) * steps.max(0)), q


def sweeps(backup: Backup, start: PerState, tolerance: PerLane, most: ScalarLike | None) -> Solved:
    """Value iteration. With `most` it is the textbook's, and without it momentum does the bulk of the work."""
    if most is not None:
        return refine(backup, None, FixedPoint.at(start), tolerance, most)
    point = iterate(backup, start, backup.discount, tolerance * (1 - backup.discount))
    # A value that is only error may be 0, which sweeps would approach all the way down to underflow.
    values = jnp.where(jnp.abs(point.values) * (1 - backup.discount) <= 2 * point.residual, 0, point.values)
    across_all_floats = 2 * jnp.log(jnp.finfo(start.dtype).tiny) / jnp.log(backup.discount)
    return refine(backup, None, point._replace(values=values), tolerance, point.iterations + 100 + across_all_floats)


def policies(backup: Backup, start: PerState, tolerance: PerLane, most: ScalarLike | None) -> Solved:
    """Policy iteration. It stops by the residual, so tied actions cannot take turns for ever."""
    # News of a reward may travel one state a step.
    return refine(backup, _improve, FixedPoint.at(start), tolerance, 100 + len(start) if most is None else most)


def _improve(backup: Backup, values: PerState, residual: PerState, _steps: Int[Array, ""]) -> PerState:
    """Newton's step: the values of the policy that is greedy for `values`."""
    kernel, policy = backup.kernel, backup.policy(backup.q(values))
    return values + kernel.solver.linear(kernel, policy, backup.discount, residual, transposed=False)


def _improve_and_sweep(backup: Backup, values: PerState, residual: PerState, steps: Int[Array, ""]) -> PerState:
    # A sweep carries news as far as a direct solve does, at a fraction of the cost.
    return jax.lax.fori_loop(0, steps, lambda _, x: backup(x), _improve(backup, values, residual, steps))
