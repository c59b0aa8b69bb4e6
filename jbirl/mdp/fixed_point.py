"""Fixed points of Bellman operators and of their transposes, for all lanes at once.

Sweeps carry momentum, x' = ω·T(x) + (1 − ω)·x_before, which cuts their number to about a third on slippery
worlds. On worlds with long cycles it diverges, so a lane that gains less than plain sweeps are sure to gain
loses its momentum. Every solve ends on the measured residual |T(x) − x|, which bounds the error by
residual / (1 − γ) however the iterate was reached.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, ScalarLike

from jbirl.mdp.direct import solve_directly
from jbirl.mdp.kernel import Backup, Kernel, PerLane
from jbirl.mdp.moves import Operator, PerSlot, PerState

SWEEPS_A_CHECK = 12
MAX_MOMENTUM = 1.3


class FixedPoint(NamedTuple):
    values: PerState
    residual: PerLane
    iterations: Int[Array, " lanes"]
    converged: Bool[Array, " lanes"]

    @staticmethod
    def at(start: PerState) -> FixedPoint:
        lanes = start.shape[1:]
        residual = jnp.full(lanes, jnp.inf, start.dtype)
        return FixedPoint(start, residual, jnp.zeros(lanes, jnp.int32), jnp.zeros(lanes, bool))

    def unfinished(self, most: int) -> Bool[Array, ""]:
        return (~self.converged & ~jnp.isnan(self.residual) & (self.iterations < most)).any()


def best_momentum(discount: float) -> float:
    """Chebyshev's ω for eigenvalues within ±γ, capped because transition matrices are far from symmetric."""
    return min(MAX_MOMENTUM, 2 / (1 + math.sqrt(1 - discount**2)))


def sweeps_to_shrink(factor: float, discount: float) -> int:
    """The plain sweeps that are sure to multiply an error by `factor` or less."""
    return math.ceil(math.log(factor) / math.log(max(discount, 1e-3)))


def sweep(
    operator: Operator, now: PerState, before: PerState, pairs: ScalarLike, momentum: PerLane | ScalarLike
) -> tuple[PerState, PerState]:
    """Take `pairs` pairs of sweeps. In a pair the two buffers trade places twice, so the loop copies neither."""

    def sweep_twice(_: int, iterates: tuple[PerState, PerState]) -> tuple[PerState, PerState]:
        now, before = iterates
        before = before + momentum * (operator(now) - before)
        return now + momentum * (operator(before) - now), before

    return jax.lax.fori_loop(0, pairs, sweep_twice, (now, before))


def _limit(values: PerState, tolerance: PerLane | float) -> PerLane:
    """The residual at which a lane is done: the one asked for, or the one that rounding leaves."""
    rounding = 1e-13 if values.dtype == jnp.float64 else 1e-6
    return jnp.maximum(tolerance, rounding * jnp.abs(values).max(0))


def iterate(
    operator: Operator, start: PerState, discount: float, tolerance: PerLane | float = 0.0, most: int | None = None
) -> FixedPoint:
    """Sweep until the residual is within `tolerance`, or for `most` sweeps."""
    if most is None:
        most = 10 * SWEEPS_A_CHECK + sweeps_to_shrink(1e-40, discount)
    Carry = tuple[FixedPoint, PerState, PerLane]

    def advance(carry: Carry) -> Carry:
        point, before, momentum = carry
        pairs = jnp.minimum(SWEEPS_A_CHECK, most - point.iterations[0]) // 2
        values, before = sweep(operator, point.values, before, pairs, momentum)
        residual = jnp.abs(operator(values) - values).max(0)
        lagging = residual > point.residual * discount**SWEEPS_A_CHECK
        momentum = jnp.where(lagging, 1 + (momentum - 1) / 3, momentum)
        converged = residual <= _limit(values, tolerance)
        return (
            FixedPoint(values, residual, jnp.minimum(point.iterations + SWEEPS_A_CHECK, most), converged),
            before,
            momentum,
        )

    momentum = jnp.full(start.shape[1:], best_momentum(discount), start.dtype)
    return jax.lax.while_loop(
        lambda carry: carry[0].unfinished(most), advance, (FixedPoint.at(start), start, momentum)
    )[0]


def newton(backup: Backup, start: PerState, tolerance: PerLane | float = 0.0, most: int | None = None) -> FixedPoint:
    """Newton's method. On the hard operator it is policy iteration, stopped by the residual, so ties cannot cycle."""
    system = backup.kernel.system
    assert system is not None
    if most is None:
        # News of a reward may travel one state a step.
        most = 100 + len(start)

    def advance(point: FixedPoint) -> FixedPoint:
        policy = backup.policy(backup.q(point.values))
        values = point.values + solve_directly(system, policy, backup(point.values) - point.values, transposed=False)
        residual = jnp.abs(backup(values) - values).max(0)
        return FixedPoint(values, residual, point.iterations + 1, residual <= _limit(values, tolerance))

    return jax.lax.while_loop(lambda point: point.unfinished(most), advance, FixedPoint.at(start))


def solve_backup(
    backup: Backup, start: PerState, tolerance: PerLane | float = 0.0, most: int | None = None
) -> FixedPoint:
    """The operator's fixed point, by the method that suits the discount."""
    if backup.kernel.system is None:
        return iterate(backup, start, backup.kernel.discount, tolerance, most)
    return newton(backup, start, tolerance, most)


def transposed_operator(kernel: Kernel, policy: PerSlot, source: PerState) -> Operator:
    carry = kernel.carrier(policy)
    return lambda mass: source + carry(mass)


def solve_transposed(kernel: Kernel, policy: PerSlot, source: PerState) -> PerState:
    """Σ_k (γ·P_πᵀ)^k source: the discounted occupancy from a start, or the adjoint of a value gradient."""
    if kernel.system is None:
        return iterate(transposed_operator(kernel, policy, source), source, kernel.discount).values
    return solve_directly(kernel.system, policy, source, transposed=True)
