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

from jbirl.core.tracing import lanewise
from jbirl.mdp.fixed_point import FixedPoint
from jbirl.mdp.kernel import Backup, Kernel
from jbirl.mdp.moves import Operator, PerLane, PerSlot, PerState

Planned = tuple[FixedPoint, Any]
# From a backup, a start, a tolerance and the most iterations allowed, to a fixed point and perhaps its Q.
Method = Callable[[Backup, PerState, PerLane, ScalarLike | None], Planned]


def plan(backup: Backup, start: PerState, tolerance: PerLane | float = 0.0) -> FixedPoint:
    """The backup's fixed point, to a residual of `tolerance` or to rounding. Its `values` are differentiable."""
    return plan_by(_kernels_own, backup, start, tolerance, None)[0]


def _kernels_own(backup: Backup, start: PerState, tolerance: PerLane, _: ScalarLike | None) -> Planned:
    return backup.kernel.solver.fixed_point(backup, start, tolerance), None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def plan_by(
    method: Method, backup: Backup, start: PerState, tolerance: PerLane | float, most: ScalarLike | None
) -> Planned:
    """`plan` by any method. Values that `most` cuts short are no fixed point, and their derivative is NaN."""

    @lanewise
    def run(shared: tuple[Kernel, ScalarLike | None], lanes: Any) -> Planned:
        (kernel, most), (parts, start, tolerance) = shared, lanes
        return method(Backup(kernel, *parts), start, tolerance, most)

    parts = backup.reward, backup.discount, backup.alpha, backup.fixed
    return run((backup.kernel, most), (parts, start, jnp.asarray(tolerance, start.dtype)))


@functools.partial(plan_by.defjvp, symbolic_zeros=True)
def _implicit_derivative(method: Method, primals: Any, tangents: Any) -> tuple[Planned, Planned]:
    backup, *_, most = primals
    point, q = plan_by(method, *primals)
    policy = point.policy(backup)
    leaves, structure = jax.tree.flatten(backup)
    moved = {i: step for i, step in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(step, SymbolicZero)}
    changed = {i: leaves[i] for i in moved}

    def backup_at(changed: dict[int, Any]) -> Backup:
        return jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])

    # Both sides of the linear system must break a tie the same way.
    held: dict[str, Any] = {"fixed": policy} if backup.alpha is None and backup.fixed is None else {}
    source = jax.jvp(lambda at: dataclasses.replace(backup_at(at), **held)(point.values), (changed,), (moved,))[1]
    change = solve_linear(backup.kernel, policy, backup.discount, source)
    if most is not None:
        change *= jnp.where(point.converged, 1, jnp.nan)
    q_change = None
    if q is not None:
        q_change = jax.jvp(lambda at, values: backup_at(at).q(values), (changed, point.values), (moved, change))[1]
    return (point, q), (FixedPoint(change, *jax.tree.map(zero_from_primal, point[1:])), q_change)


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
