"""Sweeps for certain moves under a hard maximum, where momentum only does harm.

Each state then has one successor. Plain sweeps are exact once they have covered its way to an end or to a cycle.
What is left in a cycle shrinks by exactly γ a sweep, so after whole rounds the rest of that series can be added up.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jbirl.core.tracing import pytree
from jbirl.mdp.fixed_point import SWEEPS_A_CHECK, FixedPoint, Sweeps, most_sweeps, residual_limit
from jbirl.mdp.moves import Operator, PerLane, PerState


@pytree
class CertainSweeps(Sweeps):
    @staticmethod
    def iterate(operator: Operator, start: PerState, discount: PerLane, tolerance: PerLane | float = 0.0) -> FixedPoint:
        shrinkage = discount**SWEEPS_A_CHECK

        def advance(point: FixedPoint) -> FixedPoint:
            swept = jax.lax.fori_loop(0, SWEEPS_A_CHECK // 2, lambda _, x: operator(operator(x)), point.values)
            summed = swept + (swept - point.values) * (shrinkage / (1 - shrinkage))
            of_swept, of_summed = (jnp.abs(operator(x) - x).max(0) for x in (swept, summed))
            is_better = of_summed < of_swept
            values, residual = jnp.where(is_better, summed, swept), jnp.where(is_better, of_summed, of_swept)
            converged = residual <= residual_limit(values, tolerance)
            return FixedPoint(values, residual, point.iterations + SWEEPS_A_CHECK, converged)

        return jax.lax.while_loop(lambda point: point.unfinished(most_sweeps(discount)), advance, FixedPoint.at(start))
