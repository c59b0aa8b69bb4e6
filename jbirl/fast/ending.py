"""Discount 1 under a hard maximum: sweeps find the best policy, so that policy iteration has only to confirm it.

Sweeps alone could settle on a cycle that pays 0, or never settle. A lane in which their greedy policy is not sure to
end starts as it would without them.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jbirl.core.tracing import pytree
from jbirl.mdp.absorbing import ROUNDING, Absorbing, leading_to
from jbirl.mdp.fixed_point import SWEEPS_A_CHECK, FixedPoint
from jbirl.mdp.kernel import Backup, best_slot
from jbirl.mdp.moves import PerLane, PerSlot, PerState


@pytree
class SweptFirst(Absorbing):
    def first_guess(self, backup: Backup, start: PerState) -> tuple[PerState, PerSlot]:
        blank, way_out = super().first_guess(backup, start)

        def advance(point: FixedPoint) -> FixedPoint:
            values = jax.lax.fori_loop(0, SWEEPS_A_CHECK // 2, lambda _, x: backup(backup(x)), point.values)
            residual = jnp.abs(backup(values) - values).max(0)
            return FixedPoint(values, residual, point.iterations + SWEEPS_A_CHECK, residual == 0)

        # No certain way out has more steps than there are states.
        values = jax.lax.while_loop(lambda point: point.unfinished(len(start)), advance, FixedPoint.at(blank)).values
        greedy, is_end = best_slot(backup.q(values)), (blank == 0) & (self.way_out < 0)[:, None]
        ends = leading_to(backup.kernel, greedy > 0, is_end).all(0) & jnp.isfinite(values).all(0)
        return jnp.where(ends, values, blank), jnp.where(ends, greedy, way_out)

    def worth_solving(self, gap: PerState, size: PerLane) -> PerState:
        return gap * (jnp.abs(gap).max(0) > ROUNDING * size)
