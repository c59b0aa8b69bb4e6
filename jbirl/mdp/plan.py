"""Planning, and the one custom derivative: that of a fixed point V = T(V, θ), by the implicit function theorem.

    (I − γ·P_π) dV = ∂T/∂θ · dθ        π = ∂T/∂Q

θ is every float in the `Backup`: reward, discount, α, a fixed policy and the probabilities. A derivative costs one
linear solve, or one transposed solve in reverse mode, and the solvers' loops are never differentiated.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import ScalarLike

from jbirl.mdp.fixed_point import FixedPoint
from jbirl.mdp.kernel import Backup, Kernel
from jbirl.mdp.moves import Operator, PerLane, PerSlot, PerState
from jbirl.tracing import lanewise

# From a backup, a start, a tolerance and the most iterations allowed.
Method = Callable[[Backup, PerState, PerLane, ScalarLike | None], FixedPoint]


def plan(backup: Backup, start: PerState, tolerance: PerLane | float = 0.0) -> FixedPoint:
    """The backup's fixed point, to a residual of `tolerance` or to rounding. Its `values` are differentiable."""
    return plan_by(_kernels_own, backup, start, tolerance, None)


def _kernels_own(backup: Backup, start: PerState, tolerance: PerLane, _: ScalarLike | None) -> FixedPoint:
    return backup.kernel.solver.fixed_point(backup, start, tolerance)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def plan_by(
    method: Method, backup: Backup, start: PerState, tolerance: PerLane | float, most: ScalarLike | None
) -> FixedPoint:
    """`plan` by any method. Values that `most` cuts short are no fixed point, and their derivative is NaN."""

    @lanewise
    def run(shared: tuple[Kernel, ScalarLike | None], lanes: Any) -> FixedPoint:
        (kernel, most), (parts, start, tolerance) = shared, lanes
        return method(Backup(kernel, *parts), start, tolerance, most)

    parts = backup.reward, backup.discount, backup.alpha, backup.fixed
    return run((backup.kernel, most), (parts, start, jnp.asarray(tolerance, start.dtype)))


@functools.partial(plan_by.defjvp, symbolic_zeros=True)
def _implicit_derivative(method: Method, primals: Any, tangents: Any) -> tuple[FixedPoint, FixedPoint]:
    backup, *_, most = primals
    point = plan_by(method, *primals)
    policy = backup.policy(backup.relative_q(point.values))
    leaves, structure = jax.tree.flatten(backup)
    moved = {i: step for i, step in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(step, SymbolicZero)}

    def back_up(changed: dict[int, Any]) -> PerState:
        nearby = jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])
        if nearby.alpha is None and nearby.fixed is None:
            # Both sides of the linear system must break a tie the same way.
            nearby = dataclasses.replace(nearby, fixed=policy)
        return nearby(point.values)

    source = jax.jvp(back_up, ({i: leaves[i] for i in moved},), (moved,))[1]
    change = solve_linear(backup.kernel, policy, backup.discount, source)
    if most is not None:
        change *= jnp.where(point.converged, 1, jnp.nan)
    return point, FixedPoint(change, *map(zero_from_primal, point[1:]))


def solve_linear(
    kernel: Kernel, policy: PerSlot, discount: PerLane, source: PerState, *, transposed: bool = False
) -> PerState:
    """Σ_k (γ·P_π)^k source, differentiably. Transposed, it is the discounted occupancy from the start `source`."""

    def solver(transposed: bool) -> Callable[[Operator, PerState], PerState]:
        run = lanewise(lambda kernel, lanes: kernel.solver.linear(kernel, *lanes, transposed=transposed))
        return lambda _, source: run(kernel, (policy, discount, source))

    def product(x: PerState) -> PerState:
        if transposed:
            return x - discount * kernel.moves.carrier(policy)(x)
        return x - kernel.evaluator(policy, discount, jnp.zeros_like(x))(x)

    return jax.lax.custom_linear_solve(product, source, solver(transposed), solver(not transposed))
