"""From a reward to values and policies.

    Q(s, a) = r(s, a) + γ Σ P(s' | s, a) V(s')
    V(s)    = max Q(s, ·)                    hard
            = logsumexp(α·Q(s, ·)) / α       soft

A reward is an array [states], paid on `occupying` or on `arrival`, or [states, actions]. A plain call computes in
float64 and returns NumPy arrays. Under `jit` or `vmap` the functions follow JAX's precision setting.
"""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, ScalarLike

from jbirl.errors import InputError
from jbirl.mdp.fixed_point import FixedPoint, iterate, solve_backup, solve_transposed
from jbirl.mdp.kernel import Backup, Kernel, RewardOn, best_slot, slot_max, slot_sum
from jbirl.mdp.mdp import MDP
from jbirl.mdp.moves import PerSlot
from jbirl.mdp.policies import as_probabilities, greedy_actions
from jbirl.tracing import AnyArray, in_float64, in_precision, is_traced, lanes_last, require_float64

Reward = Float[ArrayLike, " states"] | Float[ArrayLike, "states actions"]
Policy = Int[ArrayLike, " states"] | Float[ArrayLike, "states actions"]
Method = Literal["automatic", "sweeps", "policies"]


class Solution(NamedTuple):
    values: Float[AnyArray, " states"]
    q: Float[AnyArray, "states actions"]
    """−inf where the action is illegal."""
    policy: Int[AnyArray, " states"]
    """The first of the best actions under `q`, or −1 at a terminal state."""
    iterations: Int[AnyArray, ""]
    error_bound: Float[AnyArray, ""]
    """No value is further than this from the true one."""
    converged: Bool[AnyArray, ""]


def solve(
    mdp: MDP,
    reward: Reward,
    *,
    reward_on: RewardOn = "occupying",
    alpha: ScalarLike | None = None,
    tolerance: float | None = None,
) -> Solution:
    """Optimal values, soft ones if `alpha` is given, by sweeps or, at a discount near 1, by Newton's method.

    `tolerance` bounds the error of the values. By default they are as exact as the precision allows.
    """
    return _solve(mdp, reward, reward_on, "automatic", alpha, None, tolerance, None)


def value_iteration(
    mdp: MDP,
    reward: Reward,
    *,
    reward_on: RewardOn = "occupying",
    alpha: ScalarLike | None = None,
    tolerance: float | None = None,
    max_iterations: int | None = None,
) -> Solution:
    """As `solve`, always by sweeps."""
    return _solve(mdp, reward, reward_on, "sweeps", alpha, None, tolerance, max_iterations)


def policy_iteration(
    mdp: MDP, reward: Reward, *, reward_on: RewardOn = "occupying", max_iterations: int | None = None
) -> Solution:
    """Optimal values by evaluating and improving a policy until no action is better by more than rounding."""
    return _solve(mdp, reward, reward_on, "policies", None, None, None, max_iterations)


def policy_evaluation(
    mdp: MDP,
    reward: Reward,
    policy: Policy,
    *,
    reward_on: RewardOn = "occupying",
    tolerance: float | None = None,
) -> Solution:
    """The values of `policy`: the position of an action for each state, or probabilities [states, actions]."""
    return _solve(mdp, reward, reward_on, "automatic", None, policy, tolerance, None)


@in_float64
def q_values(
    mdp: MDP, reward: Reward, values: Float[ArrayLike, " states"], *, reward_on: RewardOn = "occupying"
) -> Float[AnyArray, "states actions"]:
    """One step of look-ahead from `values`, with −inf where the action is illegal. At `values` of 0 it is r(s, a)."""
    if np.shape(values) != (mdp.n_states,):
        raise InputError(f"expected {mdp.n_states} values, one a state, got the shape {np.shape(values)}")
    checked, on = _checked_reward(mdp, reward, reward_on)
    return _look_ahead(in_precision(mdp.kernel), checked, jnp.asarray(values, float), on)


@in_float64
def occupancy(mdp: MDP, policy: Policy, start: Float[ArrayLike, " states"]) -> Float[AnyArray, " states"]:
    """The expected discounted visits to each state under `policy`, from the distribution `start`."""
    if np.shape(start) != (mdp.n_states,):
        raise InputError(f"expected {mdp.n_states} start probabilities, got the shape {np.shape(start)}")
    _require_precision(mdp)
    return _occupancy(in_precision(mdp.kernel), as_probabilities(mdp, policy), jnp.asarray(start, float))


@in_float64
def discounted_return(rewards: Float[ArrayLike, " steps"], discount: ScalarLike) -> Float[AnyArray, ""]:
    """Σ γ^t · rewards[t]."""
    return _discounted_return(jnp.asarray(rewards, float), discount)


def check_alpha(alpha: ScalarLike) -> None:
    if not is_traced(alpha) and not 0 < float(np.asarray(alpha)) < np.inf:
        raise InputError(f"alpha must be a positive number, got {alpha}")


def check_reward_on(reward_on: str, *, on_pairs: bool) -> RewardOn:
    """How a reward is paid, given whether it has a value for each action."""
    if reward_on == "arrival" and on_pairs:
        raise InputError("a reward on state-action pairs is paid when the action is taken, not on arrival")
    if reward_on == "arrival":
        return "arrival"
    if reward_on == "occupying" or (reward_on == "pair" and on_pairs):
        return "pair" if on_pairs else "occupying"
    raise InputError(f"a reward on states is paid on 'occupying' or on 'arrival', got {reward_on!r}")


def _require_precision(mdp: MDP) -> None:
    if mdp.kernel.system is not None:
        require_float64(f"for a discount of {mdp.discount}")


def _checked_reward(mdp: MDP, reward: Reward, reward_on: RewardOn) -> tuple[AnyArray, RewardOn]:
    table = jnp.asarray(reward, float) if is_traced(reward) else np.array(reward, float)
    if table.shape not in (mdp.legal.shape, (mdp.n_states,)):
        raise InputError(f"expected a reward of shape {(mdp.n_states,)} or {mdp.legal.shape}, got {table.shape}")
    on = check_reward_on(reward_on, on_pairs=table.ndim == 2)
    if on == "pair":
        table = mdp.kernel.to_slots(table)
    if isinstance(table, np.ndarray) and not np.isfinite(table).all():
        state = mdp.states[np.nonzero(~np.isfinite(table))[-1][0]]
        raise InputError(f"the reward at state {state!r} is not a finite number")
    return table, on


@in_float64
def _solve(
    mdp: MDP,
    reward: Reward,
    reward_on: RewardOn,
    method: Method,
    alpha: ScalarLike | None,
    policy: Policy | None,
    tolerance: float | None,
    most: int | None,
) -> Solution:
    _require_precision(mdp)
    if alpha is not None:
        check_alpha(alpha)
    checked, on = _checked_reward(mdp, reward, reward_on)
    fixed = None if policy is None else as_probabilities(mdp, policy)
    return _solution(in_precision(mdp.kernel), checked, alpha, fixed, on, method, tolerance, most)


def _policy_slots(kernel: Kernel, policy: Float[Array, "states actions"]) -> Float[Array, "slots states"]:
    slots = jnp.asarray(kernel.to_slots(policy))
    return slots if kernel.slot_used is None else slots.at[0].add(~kernel.slot_used[0])


@functools.partial(jax.jit, static_argnames=("on", "method", "tolerance", "most"))
def _solution(
    kernel: Kernel,
    reward: Array,
    alpha: ScalarLike | None,
    policy: Float[Array, "states actions"] | None,
    on: RewardOn,
    method: Method,
    tolerance: float | None,
    most: int | None,
) -> Solution:
    @lanes_last
    def run(kernel: Kernel, lanes: tuple[Array, Array | None, Array | None]) -> tuple[FixedPoint, PerSlot]:
        reward, alpha, fixed = lanes
        backup = Backup(kernel, kernel.slot_rewards(reward, on), alpha, fixed)
        start = jnp.zeros(reward.shape[-2:], reward.dtype)
        residual = (tolerance or 0.0) * (1 - kernel.discount)
        if method == "policies":
            point = _improve_policies(backup, start, most)
        elif method == "sweeps":
            point = iterate(backup, start, kernel.discount, residual, most)
        else:
            point = solve_backup(backup, start, residual, most)
        return point, backup.q(point.values)

    softness = None if alpha is None else jnp.asarray(alpha, float)
    point, slot_q = run(kernel, (reward, softness, None if policy is None else _policy_slots(kernel, policy)))
    q = kernel.from_slots(slot_q, -jnp.inf)
    # A residual that rounds to 0 says nothing about errors below the last digit.
    residual = point.residual + jnp.finfo(q.dtype).eps * jnp.abs(point.values).max()
    error_bound = residual / (1 - kernel.discount)
    converged = (
        point.converged & jnp.isfinite(reward).all() & (True if tolerance is None else error_bound <= tolerance * 1.01)
    )
    return Solution(point.values, q, greedy_actions(q), point.iterations, error_bound, converged)


def _improve_policies(optimal: Backup, start: Array, most: int | None) -> FixedPoint:
    kernel = optimal.kernel
    steps = 100 + kernel.states if most is None else most

    def improve(carry: tuple[FixedPoint, PerSlot]) -> tuple[FixedPoint, PerSlot]:
        point, policy = carry
        floor = jnp.finfo(start.dtype).eps * jnp.abs(point.values).max(0)
        evaluated = solve_backup(Backup(kernel, optimal.reward, fixed=policy), point.values, floor)
        q = optimal.q(evaluated.values)
        # Only a gain beyond the evaluation's own error counts, or tied actions would take turns for ever.
        noise = 4 * evaluated.residual + 16 * jnp.finfo(q.dtype).eps * jnp.abs(evaluated.values).max(0)
        better = slot_max(q) - slot_sum(policy * q) > noise
        residual = jnp.abs(slot_max(q) - evaluated.values).max(0)
        point = FixedPoint(evaluated.values, residual, point.iterations + 1, evaluated.converged & ~better.any(0))
        return point, jnp.where(better, best_slot(q), policy)

    return jax.lax.while_loop(
        lambda carry: carry[0].unfinished(steps), improve, (FixedPoint.at(start), best_slot(optimal.q(start)))
    )[0]


@functools.partial(jax.jit, static_argnames="on")
def _look_ahead(kernel: Kernel, reward: Array, values: Array, on: RewardOn) -> Float[Array, "states actions"]:
    q = kernel.q(kernel.slot_rewards(reward[..., None], on), values[:, None])
    return kernel.from_slots(q[..., 0], -jnp.inf)


@jax.jit
def _occupancy(kernel: Kernel, policy: Float[Array, "states actions"], start: Array) -> Float[Array, " states"]:
    visits = lanes_last(lambda kernel, lanes: solve_transposed(kernel, *lanes))
    return visits(kernel, (_policy_slots(kernel, policy), start))


@jax.jit
def _discounted_return(rewards: Float[Array, " steps"], discount: ScalarLike) -> Float[Array, ""]:
    return (rewards * jnp.asarray(discount, float) ** jnp.arange(len(rewards))).sum()
