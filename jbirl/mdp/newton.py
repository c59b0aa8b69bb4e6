"""Newton's method, with direct solves of (I − γ·P_π) x = b, for discounts at which sweeps take too long."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.host import on_host
from jbirl.core.sparse import by_lane
from jbirl.core.tracing import pytree
from jbirl.mdp.fixed_point import FixedPoint, Solver, residual_limit
from jbirl.mdp.moves import DenseMoves, Entries, PerLane, PerSlot, PerState

if TYPE_CHECKING:
    from jbirl.mdp.kernel import Backup, Kernel

MAX_FACTORISED_STATES = 256
KRYLOV_STEPS = 60


@pytree
class Newton(Solver):
    """On the hard operator it is policy iteration, stopped by the residual, so ties cannot cycle."""

    factorises: ClassVar[bool] = True

    system: DenseMoves | Entries

    @staticmethod
    def build(moves: object, entries: Entries, slots: int, states: int) -> Newton:
        if isinstance(moves, DenseMoves):
            return Newton(moves)
        return Newton(DenseMoves.build(entries, slots, states) if states <= MAX_FACTORISED_STATES else entries)

    def fixed_point(self, backup: Backup, start: PerState, tolerance: PerLane) -> FixedPoint:
        def advance(point: FixedPoint) -> FixedPoint:
            policy, gap = backup.policy(backup.q(point.values)), backup(point.values) - point.values
            values = point.values + self.linear(backup.kernel, policy, backup.discount, gap, transposed=False)
            residual = jnp.abs(backup(values) - values).max(0)
            return FixedPoint(values, residual, point.iterations + 1, residual <= residual_limit(values, tolerance))

        # News of a reward may travel one state a step.
        return jax.lax.while_loop(lambda point: point.unfinished(100 + len(start)), advance, FixedPoint.at(start))

    def linear(
        self, kernel: Kernel, policy: PerSlot, discount: PerLane, source: PerState, *, transposed: bool
    ) -> PerState:
        return _solve_directly(self.system, discount * policy, source, transposed=transposed)


def _solve_directly(system: DenseMoves | Entries, policy: PerSlot, target: PerState, *, transposed: bool) -> PerState:
    if isinstance(system, DenseMoves):
        own_weights = jnp.moveaxis(system.weights, -1, 0) if system.weights.ndim > 3 else None

        def solve(policy: Array, target: Array, weights: Array | None) -> Array:
            chain = (policy[..., None] * (system.weights if weights is None else weights)).sum(0)
            return jnp.linalg.solve(jnp.eye(len(target)) - (chain.T if transposed else chain), target)

        lanes = jnp.moveaxis(policy, -1, 0), target.T, own_weights
        if jax.default_backend() != "cpu":
            return jax.vmap(solve)(*lanes).T
        # One lane at a time: jaxlib's batched LU waits on the thread pool that runs the devices, and can deadlock.
        return jax.lax.map(lambda one: jax.lax.cond(one[1].any(), solve, lambda *_: one[1], *one), lanes).T

    weight = policy[system.slot, system.state] * by_lane(system.weight, 1)
    row, column = (system.next_state, system.state) if transposed else (system.state, system.next_state)
    return on_host(_solve_on_host, target.T.shape, target.T, weight.T.astype(target.dtype), row, column).T


def _solve_on_host(
    targets: Float[np.ndarray, "lanes states"],
    weights: Float[np.ndarray, "lanes entries"],
    *edges: Int[np.ndarray, " entries"],
) -> Float[np.ndarray, "lanes states"]:
    import scipy.sparse
    from scipy.sparse.linalg import bicgstab, splu

    states = targets.shape[1]
    solutions = np.full(targets.shape, np.nan)
    for weight, target, solution in zip(weights, targets, solutions, strict=True):
        if not (np.isfinite(weight).all() and np.isfinite(target).all()):
            continue
        matrix = scipy.sparse.eye_array(states, format="csc") - scipy.sparse.csc_array((weight, edges), (states,) * 2)
        # Well-connected worlds fill a factorisation in but suit Krylov steps; for local ones it is the reverse.
        with np.errstate(all="ignore"):
            solution[:] = bicgstab(matrix, target, rtol=1e-12, maxiter=KRYLOV_STEPS)[0]
            solved = np.linalg.norm(matrix @ solution - target) <= 1e-10 * np.linalg.norm(target)
        if not solved:
            solution[:] = np.nan
            # At discount 1, a policy that never ends makes the matrix singular.
            with contextlib.suppress(RuntimeError):
                solution[:] = splu(matrix).solve(target)
    return solutions
