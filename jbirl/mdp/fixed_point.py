"""Fixed points of Bellman operators and of their transposes, for all lanes at once.

Sweeps carry momentum, x' = ω·T(x) + (1 − ω)·x_before, which cuts their number to about a third on slippery
worlds. On worlds with long cycles it diverges, so a lane that gains less than plain sweeps are sure to gain
loses its momentum. Every solve ends on the measured residual |T(x) − x|, which bounds the error by
residual / (1 − γ) however the iterate was reached.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, ScalarLike

from jbirl.core.tracing import pytree
from jbirl.mdp.moves import Operator, PerLane, PerSlot, PerState

if TYPE_CHECKING:
    from jbirl.mdp.kernel import Backup, Kernel

SWEEPS_A_CHECK = 12
MAX_MOMENTUM = 1.3


class Ending(NamedTuple):
    """What a solve at discount 1 finds beside the values."""

    infinite: Bool[Array, "states lanes"]
    """The values hold 0 there. They are +∞, or −∞ under a fixed policy, which is then not sure to end."""
    trap: Bool[Array, "states lanes"]
    """The infinite states among which `policy` stays for ever."""
    policy: PerSlot
    """Of a hard backup, a best policy that is sure to end from every finite state."""


class FixedPoint(NamedTuple):
    values: PerState
    residual: PerLane
    iterations: Int[Array, " lanes"]
    converged: Bool[Array, " lanes"]
    ending: Ending | None = None

    @staticmethod
    def exactly(values: PerState) -> FixedPoint:
        residual = 0 * values.sum(0)
        return FixedPoint(values, residual, jnp.ones(residual.shape, jnp.int32), residual == 0)

    def policy(self, backup: Backup) -> PerSlot:
        """∂V/∂Q, whose linear system is regular."""
        if self.ending is None:
            return backup.policy(backup.relative_q(self.values))
        is_hard = backup.alpha is None and backup.fixed is None
        policy = self.ending.policy if is_hard else backup.policy(backup.relative_q(self.values))
        return jnp.where(self.ending.infinite, 0, policy)

    @staticmethod
    def at(start: PerState) -> FixedPoint:
        lanes = start.shape[1:]
        residual = jnp.full(lanes, jnp.inf, start.dtype)
        return FixedPoint(start, residual, jnp.zeros(lanes, jnp.int32), jnp.zeros(lanes, bool))

    def unfinished(self, most: ScalarLike) -> Bool[Array, ""]:
        return (~self.converged & ~jnp.isnan(self.residual) & (self.iterations < most)).any()


class Solver:
    """A way to solve a world. `plan` makes it differentiable."""

    # Whether it solves to rounding from no start, at any discount up to 1.
    is_exact: ClassVar[bool] = False
    # Whether it factorises a matrix for each lane, which needs float64.
    factorises: ClassVar[bool] = False

    def steps(self, discount: float) -> float:
        """Roughly the most discounted steps that an episode takes."""
        return discounted_steps(discount)

    def fixed_point(self, backup: Backup, start: PerState, tolerance: PerLane) -> FixedPoint:
        raise NotImplementedError

    def linear(
        self, kernel: Kernel, policy: PerSlot, discount: PerLane, source: PerState, *, transposed: bool
    ) -> PerState:
        """The solution of (I − γ·P_π) x = source, or of its transpose."""
        raise NotImplementedError


@pytree
class Sweeps(Solver):
    @staticmethod
    def iterate(operator: Operator, start: PerState, discount: PerLane, tolerance: PerLane | float = 0.0) -> FixedPoint:
        return iterate(operator, start, discount, tolerance)

    def fixed_point(self, backup: Backup, start: PerState, tolerance: PerLane) -> FixedPoint:
        return self.iterate(backup, start, backup.discount, tolerance)

    def linear(
        self, kernel: Kernel, policy: PerSlot, discount: PerLane, source: PerState, *, transposed: bool
    ) -> PerState:
        if transposed:
            return self.iterate(transposed_operator(kernel, policy, discount, source), source, discount).values
        return self.iterate(kernel.evaluator(policy, discount, source), source, discount).values


def discounted_steps(discount: float) -> float:
    return 1 / (1 - discount) if discount < 1 else math.inf


def best_momentum(discount: PerLane | float) -> Any:
    """Chebyshev's ω for eigenvalues within ±γ, capped because transition matrices are far from symmetric."""
    smaller: Any = jnp.minimum if isinstance(discount, jax.Array) else min
    return smaller(MAX_MOMENTUM, 2 / (1 + (1 - discount**2) ** 0.5))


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


def residual_limit(values: PerState, tolerance: PerLane | float) -> PerLane:
    """The residual at which a lane is done: the one asked for, or the one that rounding leaves."""
    rounding = 1e-13 if values.dtype == jnp.float64 else 1e-6
    return jnp.maximum(tolerance, rounding * jnp.abs(values).max(0))


def most_sweeps(discount: PerLane) -> PerLane:
    """As many as plain ones take to gain 40 digits."""
    return 10 * SWEEPS_A_CHECK + jnp.where(discount < 1, math.log(1e-40) / jnp.log(discount), 0)


def iterate(operator: Operator, start: PerState, discount: PerLane, tolerance: PerLane | float = 0.0) -> FixedPoint:
    """Sweep until the residual is within `tolerance`."""
    most = most_sweeps(discount)
    Carry = tuple[FixedPoint, PerState, PerLane]

    def advance(carry: Carry) -> Carry:
        point, before, momentum = carry
        values, before = sweep(operator, point.values, before, SWEEPS_A_CHECK // 2, momentum)
        residual = jnp.abs(operator(values) - values).max(0)
        lagging = residual > point.residual * discount**SWEEPS_A_CHECK
        momentum = jnp.where(lagging, 1 + (momentum - 1) / 3, momentum)
        converged = residual <= residual_limit(values, tolerance)
        return FixedPoint(values, residual, point.iterations + SWEEPS_A_CHECK, converged), before, momentum

    momentum = jnp.full(start.shape[1:], best_momentum(discount), start.dtype)
    return jax.lax.while_loop(
        lambda carry: carry[0].unfinished(most), advance, (FixedPoint.at(start), start, momentum)
    )[0]


def transposed_operator(kernel: Kernel, policy: PerSlot, discount: PerLane, source: PerState) -> Operator:
    """The map mass → source + γ·P_πᵀ mass."""
    carry = kernel.moves.carrier(discount * policy)
    return lambda mass: source + carry(mass)
