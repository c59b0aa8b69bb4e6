"""Solving until every state is accurate beside its own values, and telling true ties from close calls.

A value's rounding error follows its *scale*: the largest terms that were added up on the way to it,

    scale(s) = max( |V(s)|,  Σ π(a | s) · max(|r(s, a)|, γ Σ P(s' | s, a) scale(s')) )

which is tiny far from a lone goal, large where large rewards cancel, and blind to what the policy never meets.
Actions whose Q differ by no more than rounding at their scales are tied, and get exactly the same Q.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, ScalarLike

from jbirl.mdp.fixed_point import FixedPoint, residual_limit
from jbirl.mdp.kernel import Backup, best_slot, slot_max, slot_sum
from jbirl.mdp.moves import PerLane, PerSlot, PerState

# From values, their residual with rounding set to 0, and the number of steps so far, to better values.
Step = Callable[[Backup, PerState, PerState, Int[Array, ""]], PerState]

ROUNDINGS_A_BACKUP = 4
# Scales within this factor of each other are alike: the width of a tie has that much to spare.
ALIKE = 16


class _Progress(NamedTuple):
    point: FixedPoint
    scale: PerState
    q: PerSlot
    unfinished: Bool[Array, ""]


def refine(
    backup: Backup, step: Step | None, point: FixedPoint, tolerance: PerLane, most: ScalarLike
) -> tuple[FixedPoint, PerSlot]:
    """Take steps from `point`, or else sweeps, while any value or tie is in doubt, up to `most` iterations.

    `tolerance` bounds each value's error, and for a small value its relative error. Also gives Q.
    """
    discount, numbers = backup.discount, jnp.finfo(point.values.dtype)
    optimal, underflow = dataclasses.replace(backup, fixed=None), ROUNDINGS_A_BACKUP * numbers.tiny

    def advance(progress: _Progress) -> _Progress:
        values, iterations = progress.point.values, progress.point.iterations
        q, slot_scale = _look_ahead(optimal, values, jnp.maximum(progress.scale, jnp.abs(values)))
        best, change = slot_max(q), backup.choose(q) - values
        scale = jnp.maximum(slot_sum(backup.policy(q) * slot_scale), jnp.abs(values))
        levelled = jnp.where(_tied(q, _relative_error(discount) * slot_scale), best, q)
        residual, nearest = jnp.abs(change), -slot_max(jnp.where(levelled < best, q - best, -jnp.inf))
        largest_residual, largest_scale = _largest(residual, scale)

        allowed, rounding = tolerance * (1 - discount), residual_limit(largest_scale[None], 0.0)
        own_allowed = jnp.minimum(tolerance, 1e-3 * (1 - discount)) * scale
        floor = ROUNDINGS_A_BACKUP * numbers.eps * scale + underflow
        # A close call is a gap that is no tie so far, but that the world's largest errors could explain.
        reach = _relative_error(discount) * largest_scale + jnp.minimum(largest_residual, rounding) / (1 - discount)
        reach = jnp.where(ALIKE * scale < largest_scale, reach, jnp.minimum(reach, _widest_error(scale) * scale))
        coarse, inexact, close_call, spreading = (
            _largest(
                residual > jnp.maximum(100 * residual_limit(scale[None], underflow), own_allowed),
                residual > jnp.maximum(floor, jnp.minimum(allowed, own_allowed)),
                nearest <= 2 * reach,
                scale > 1.5 * progress.scale + underflow,
            )
            > 0
        )
        converged = ~coarse & (largest_residual <= jnp.maximum(rounding, allowed))
        unsettled = inexact & (~converged | close_call) & jnp.isfinite(largest_residual) & (iterations < most)
        need = _largest(2 * unsettled + (converged & close_call & spreading))[0]

        stepping = need > 1
        change = jnp.where(stepping & (residual > floor), change, 0)
        if step is None:
            better = values + change
        else:
            better = jax.lax.cond(stepping, lambda: step(backup, values, change, iterations[0]), lambda: values)
        return _Progress(
            FixedPoint(better, largest_residual, iterations + stepping, converged), scale, levelled, need > 0
        )

    blank = jnp.zeros_like(point.values)
    first = _Progress(point, blank, jnp.zeros_like(optimal.q(blank)), jnp.array(True))
    last = jax.lax.while_loop(lambda progress: progress.unfinished, advance, first)
    return last.point, last.q


def _largest(*arrays: Array) -> Array:
    """Each array's maximum over its first axis, as one reduction of floats: that compiles far faster than several."""
    return jnp.stack(arrays, axis=1).astype(float).max(0)


def _look_ahead(backup: Backup, values: PerState, scale: PerState) -> tuple[PerSlot, PerSlot]:
    """Q, and the scale of each of its entries."""
    ahead = backup.kernel.moves.expect(jnp.concatenate([values, scale], axis=-1))
    values_ahead, scale_ahead = (backup.discount * half for half in jnp.split(ahead, 2, axis=-1))
    return backup.q_from(values_ahead), jnp.maximum(jnp.abs(backup.reward), scale_ahead)


def levelled_q(backup: Backup, values: PerState, scale: PerState | None = None) -> PerSlot:
    """Q with its ties made exact, for values that are as accurate as `refine` leaves them."""
    q, slot_scale = _look_ahead(backup, values, jnp.abs(values))
    if scale is None:
        scale = jnp.maximum(slot_sum(best_slot(q) * slot_scale), jnp.abs(values))
    tied = _tied(q, _relative_error(backup.discount) * _look_ahead(backup, values, scale)[1])
    # Each tied action keeps its own derivative.
    held = jax.lax.stop_gradient(q)
    return jnp.where(tied, slot_max(held) + (q - held), q)


def _relative_error(discount: PerLane) -> PerLane:
    """Rounding adds up over the horizon."""
    roundings = ALIKE + ROUNDINGS_A_BACKUP / (1 - discount)
    return jnp.minimum(jnp.finfo(discount.dtype).eps * roundings, _widest_error(discount))


def _widest_error(like: Array) -> float:
    """Over a long horizon, error beyond this share of the scale is common to all of a state's actions."""
    return 5e-12 if like.dtype == jnp.float64 else 5e-6


def _tied(q: PerSlot, error: PerSlot) -> Bool[Array, "slots states lanes"]:
    return slot_max(q) - q <= error + slot_sum(best_slot(q) * error)
