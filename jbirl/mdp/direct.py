"""Direct solves of (I − γ·P_π) x = b and of its transpose, for discounts at which sweeps take too long."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, UInt32

from jbirl.mdp.moves import DenseMoves, Entries, Moves, PerSlot, PerState

MAX_FACTORISED_STATES = 256
KRYLOV_STEPS = 60

DirectSystem = DenseMoves | Entries


def choose_system(moves: Moves, entries: Entries, slots: int, states: int) -> DirectSystem:
    if isinstance(moves, DenseMoves):
        return moves
    return DenseMoves.build(entries, slots, states) if states <= MAX_FACTORISED_STATES else entries


def solve_directly(system: DirectSystem, policy: PerSlot, target: PerState, *, transposed: bool) -> PerState:
    if isinstance(system, DenseMoves):
        chain = jnp.einsum(
            "asl,ast->lts" if transposed else "asl,ast->lst", policy, system.weights, precision="highest"
        )
        systems = jnp.eye(len(target)) - chain, target.T
        if jax.default_backend() != "cpu":
            return jax.vmap(jnp.linalg.solve)(*systems).T
        # One lane at a time: jaxlib's batched LU waits on the thread pool that runs the devices, and can deadlock.
        return jax.lax.map(lambda one: jnp.linalg.solve(*one), systems).T

    # The callback's thread does not inherit `enable_x64`, so float64 crosses as pairs of words.
    def as_words(x: Array) -> UInt32[Array, "lanes n 2"]:
        return jax.lax.bitcast_convert_type(x.T, jnp.uint32)

    weight = policy[system.slot, system.state] * system.weight[:, None]
    row, column = (system.next_state, system.state) if transposed else (system.state, system.next_state)
    words = as_words(target)
    result, arguments = jax.ShapeDtypeStruct(words.shape, words.dtype), (row, column, as_words(weight), words)
    if jax.default_backend() == "cpu":
        # `pure_callback` copies its arguments on the thread pool that runs the devices, and can deadlock.
        solution = buffer_callback(_solve_in_place, result, vmap_method="sequential")(*arguments)
    else:
        solution = jax.pure_callback(_solve_on_host, result, *arguments, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(solution, jnp.float64).T


def _solve_in_place(_context: Any, out: Any, *buffers: Any) -> None:
    np.asarray(out)[...] = _solve_on_host(*buffers)


def _solve_on_host(
    row: Array, column: Array, weight_words: Array, target_words: Array
) -> UInt32[np.ndarray, "lanes states 2"]:
    import scipy.sparse
    from scipy.sparse.linalg import bicgstab, splu

    weights, targets = (np.ascontiguousarray(words).view(np.float64)[..., 0] for words in (weight_words, target_words))
    states = targets.shape[1]
    edges = np.asarray(row), np.asarray(column)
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
            solution[:] = splu(matrix).solve(target)
    return solutions[..., None].view(np.uint32)
