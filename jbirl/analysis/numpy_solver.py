"""Optimal Q in NumPy, for the few rewards that a fit checks and draws. Compiling `solve` would take longer."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np
import scipy.sparse as sparse
from jaxtyping import Float

from jbirl.analysis.batches import Worlds, solve_chunk
from jbirl.mdp.fixed_point import sweeps_to_shrink
from jbirl.mdp.kernel import MAX_SWEPT_DISCOUNT, RewardOn
from jbirl.mdp.mdp import MDP

ROUNDING = 1e-14

PerDraw = Float[np.ndarray, " draws"]
Expectation = Callable[[Float[np.ndarray, "states draws"]], Float[np.ndarray, "pairs draws"]]


def solve_in_numpy(
    mdp: MDP,
    rewards: Float[np.ndarray, "draws states *actions"],
    reward_on: RewardOn,
    discount: PerDraw,
    alpha: PerDraw | None = None,
    tolerance: PerDraw | float = 0.0,
    probabilities: Float[np.ndarray, "draws transitions"] | None = None,
) -> Float[np.ndarray, "draws states actions"]:
    """Soft if `alpha` is given. Values are right to `tolerance`, or by default to each one's own rounding.

    `mdp` has no horizon, or is unrolled. Each draw may have its own `probabilities`.
    """
    if mdp.may_not_end or mdp.rolled.dead_ends is not None:
        # Only the compiled solver tells infinite values from large ones.
        with jax.enable_x64(True):
            return np.asarray(solve_chunk(mdp, rewards, reward_on, Worlds(discount, probabilities), alpha))
    if probabilities is None:
        mdp.require_known()
    mdp, horizon = mdp.rolled, mdp.rolled.horizon
    state, action, next_state, known = mdp.transitions
    probability = known[:, None] if probabilities is None else probabilities.T
    # Arrays are [actions, states, draws], which makes the maximum over actions one pass.
    shape = mdp.n_actions, mdp.n_states, len(rewards)
    entries = np.arange(1, len(state) + 1), (action * mdp.n_states + state, next_state)
    moves = sparse.csr_array(entries, (mdp.legal.size, mdp.n_states))
    expect = _expectation(moves, probability)
    reward = expect(rewards.T).reshape(shape) if reward_on == "arrival" else rewards.T
    immediate = np.ascontiguousarray(np.where(mdp.legal.T[..., None], reward, -np.inf))
    # A terminal state gets one action, which leads nowhere.
    values = np.array(reward, float, order="C") if reward_on == "occupying" else np.zeros(shape[1:])
    immediate[0, mdp.terminal] = values[mdp.terminal]

    def choose(q: Float[np.ndarray, "actions states draws"]) -> Float[np.ndarray, "states draws"]:
        best = q.max(axis=0)
        return best if alpha is None else best + np.log(np.exp(alpha * (q - best)).sum(axis=0)) / alpha

    def table(q: np.ndarray, values: np.ndarray, steps: PerDraw | int) -> Float[np.ndarray, "draws states actions"]:
        # As `solve` does, make exact the ties that only a state's own rounding error breaks.
        size = np.where(mdp.legal.T[..., None], np.abs(reward) + expect(np.abs(values)).reshape(shape), 0)
        best = q.max(axis=0)
        error = np.where(q == best, size, 0).max(axis=0) * ROUNDING * steps
        return np.where(mdp.legal, np.where(q >= best - error, best, q).T, -np.inf)

    if horizon is not None:
        by_step = np.full((len(rewards), horizon + 1, *mdp.legal.shape), -np.inf)
        for step in reversed(range(horizon)):
            q = expect(discount * values).reshape(shape) + immediate
            by_step[:, step], values = table(q, values, horizon), choose(q)
        return by_step.reshape(len(rewards), -1, mdp.n_actions)
    if mdp.levels is not None:
        q = immediate
        for level in np.split(np.argsort(mdp.levels), np.bincount(mdp.levels).cumsum()[:-1]):
            rows = (np.arange(mdp.n_actions)[:, None] * mdp.n_states + level).ravel()
            q[:, level] += discount * _expectation(moves[rows], probability)(values).reshape(len(q), len(level), -1)
            values[level] = choose(q[:, level])
        return table(q, values, mdp.levels.max())

    values, by_newton = np.zeros(shape[1:]), discount.max() > MAX_SWEPT_DISCOUNT
    # News of a reward may travel one state a step.
    for _ in range(mdp.n_states + (100 if by_newton else sweeps_to_shrink(ROUNDING**2, discount.max()))):
        q = expect(discount * values).reshape(shape) + immediate
        backed_up = choose(q)
        change = backed_up - values
        if not (np.abs(change) > tolerance * (1 - discount) + ROUNDING * np.abs(values)).any():
            break
        if by_newton:
            is_best = np.arange(len(q))[:, None, None] == q.argmax(axis=0)
            policy = is_best if alpha is None else np.exp(alpha * (q - backed_up))
            change = _accumulated(mdp, (discount * policy)[action, state] * probability, change)
        values += change
    return table(q, values, 1 / (1 - discount))


def _expectation(moves: sparse.csr_array, probability: Float[np.ndarray, "transitions #draws"]) -> Expectation:
    """`moves` [pairs, states] holds 1 + the position of each transition."""
    weights = probability[moves.data - 1]
    if weights.shape[1] == 1:
        return sparse.csr_array((weights[:, 0], moves.indices, moves.indptr), moves.shape).dot
    total = sparse.csr_array((np.ones(moves.nnz), np.arange(moves.nnz), moves.indptr), (moves.shape[0], moves.nnz))
    return lambda values: total @ (weights * values[moves.indices])


def _accumulated(
    mdp: MDP, weights: Float[np.ndarray, "transitions draws"], gain: Float[np.ndarray, "states draws"]
) -> Float[np.ndarray, "states draws"]:
    """(I − γ·P_π)⁻¹ gain, for all the draws as one block-diagonal system. `weights` are the terms of γ·P_π."""
    from scipy.sparse.linalg import spsolve

    state, _, next_state, _ = mdp.transitions
    entry, draw = np.nonzero(weights)
    places = draw * mdp.n_states + state[entry], draw * mdp.n_states + next_state[entry]
    system = sparse.eye_array(gain.size, format="csc") - sparse.csc_array(
        (weights[entry, draw], places), (gain.size,) * 2
    )
    return spsolve(system, gain.T.ravel()).reshape(gain.T.shape).T
