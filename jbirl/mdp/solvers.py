"""From a reward to values and policies.

    Q(s, a) = r(s, a) + γ Σ P(s' | s, a) V(s')
    V(s)    = max Q(s, ·)                    hard
            = logsumexp(α·Q(s, ·)) / α       soft

A reward is an array [states], paid on `occupying` or on `arrival`, or [states, actions], or [states, actions, next
states]. In the last two, −inf makes an action illegal. A plain call computes in float64 and returns NumPy arrays.
Under `jit`, `vmap` or `grad` the functions follow JAX's precision setting.
`discount` replaces the world's. It may be traced, and is then solved for by the method that suits the world's own.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, ScalarLike

from jbirl import limits
from jbirl.errors import InputError
from jbirl.mdp import methods
from jbirl.mdp.accuracy import levelled_q
from jbirl.mdp.kernel import BARRED, MAX_SWEPT_DISCOUNT, Backup, Kernel, RewardOn
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.moves import PerSlot
from jbirl.mdp.plan import Method, plan_by, solve_linear
from jbirl.mdp.policies import as_probabilities
from jbirl.mdp.rewards import Reward, checked_reward
from jbirl.tracing import AnyArray, in_float64, in_precision, is_traced, require_float64

Policy = Int[ArrayLike, " states"] | Float[ArrayLike, "states actions"]


class Solution(NamedTuple):
    values: Float[AnyArray, " states"]
    q: Float[AnyArray, "states actions"]
    """−inf where the action is illegal, and exactly equal among a state's best actions."""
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
    discount: ScalarLike | None = None,
    alpha: ScalarLike | None = None,
    tolerance: float | None = None,
) -> Solution:
    """Optimal values, soft ones if `alpha` is given, by sweeps or, at a discount near 1, by Newton's method.

    `tolerance` bounds the error of the values. By default they are as exact as the precision allows.
    """
    return _solve(mdp, reward, reward_on, discount, methods.fastest, alpha, None, tolerance, None)


def value_iteration(
    mdp: MDP,
    reward: Reward,
    *,
    reward_on: RewardOn = "occupying",
    discount: ScalarLike | None = None,
    alpha: ScalarLike | None = None,
    tolerance: float | None = None,
    max_iterations: int | None = None,
) -> Solution:
    """As `solve`, always by sweeps. With `max_iterations` they are the textbook's: from 0, without momentum."""
    return _solve(mdp, reward, reward_on, discount, methods.sweeps, alpha, None, tolerance, max_iterations)


def policy_iteration(
    mdp: MDP,
    reward: Reward,
    *,
    reward_on: RewardOn = "occupying",
    discount: ScalarLike | None = None,
    max_iterations: int | None = None,
) -> Solution:
    """Optimal values by evaluating and improving a policy until no action is better by more than rounding."""
    return _solve(mdp, reward, reward_on, discount, methods.policies, None, None, None, max_iterations)


def policy_evaluation(
    mdp: MDP,
    reward: Reward,
    policy: Policy,
    *,
    reward_on: RewardOn = "occupying",
    discount: ScalarLike | None = None,
    tolerance: float | None = None,
) -> Solution:
    """The values of `policy`: the position of an action for each state, or probabilities [states, actions]."""
    return _solve(mdp, reward, reward_on, discount, methods.fastest, None, policy, tolerance, None)


@in_float64
def q_values(
    mdp: MDP,
    reward: Reward,
    values: Float[ArrayLike, " states"],
    *,
    reward_on: RewardOn = "occupying",
    discount: ScalarLike | None = None,
) -> Float[AnyArray, "states actions"]:
    """One step of look-ahead from `values`, with −inf where the action is illegal. At `values` of 0 it is r(s, a)."""
    if np.shape(values) != (mdp.n_states,):
        raise InputError(f"expected {mdp.n_states} values, one a state, got the shape {np.shape(values)}")
    checked, on = checked_reward(mdp, reward, reward_on)
    return _look_ahead(
        in_precision(mdp.kernel), checked, _checked_discount(mdp, discount), jnp.asarray(values, float), on
    )


@in_float64
def occupancy(
    mdp: MDP, policy: Policy, start: Float[ArrayLike, " states"], *, discount: ScalarLike | None = None
) -> Float[AnyArray, " states"]:
    """The expected discounted visits to each state under `policy`, from the distribution `start`."""
    if np.shape(start) != (mdp.n_states,):
        raise InputError(f"expected {mdp.n_states} start probabilities, got the shape {np.shape(start)}")
    gamma = _checked_discount(mdp, discount)
    return _occupancy(_kernel(mdp, gamma), as_probabilities(mdp, policy), gamma, jnp.asarray(start, float))


@in_float64
def discounted_return(rewards: Float[ArrayLike, " steps"], discount: ScalarLike) -> Float[AnyArray, ""]:
    """Σ γ^t · rewards[t]."""
    return _discounted_return(jnp.asarray(rewards, float), discount)


def check_alpha(alpha: ScalarLike) -> None:
    if not is_traced(alpha) and not 0 < float(np.asarray(alpha)) < np.inf:
        raise InputError(f"alpha must be a positive number, got {alpha}")


def _checked_discount(mdp: MDP, discount: ScalarLike | None) -> ScalarLike:
    if discount is None:
        return float(mdp.discount)
    if np.ndim(discount):
        raise InputError(f"the discount must be one number, got the shape {np.shape(discount)}; use `vmap` for several")
    if is_traced(discount):
        traced = jnp.asarray(discount, float)
        # What a plain call would refuse cannot be refused here, so it is made to fail.
        highest = limits.MAX_DISCOUNT if traced.dtype == jnp.float64 else MAX_SWEPT_DISCOUNT
        return traced * jnp.where((traced >= 0) & (traced <= highest), 1, jnp.nan)
    check_discount(number := float(np.asarray(discount)))
    return number


def _kernel(mdp: MDP, discount: ScalarLike) -> Kernel:
    known = discount if isinstance(discount, float) else mdp.discount
    kernel = mdp.kernel_for(known)
    if kernel.solves_directly:
        require_float64(f"for a discount of {known}")
    return in_precision(kernel)


@in_float64
def _solve(
    mdp: MDP,
    reward: Reward,
    reward_on: RewardOn,
    discount: ScalarLike | None,
    method: Method,
    alpha: ScalarLike | None,
    policy: Policy | None,
    tolerance: float | None,
    most: int | None,
) -> Solution:
    gamma = _checked_discount(mdp, discount)
    if alpha is not None:
        check_alpha(alpha)
    if not (tolerance is None or is_traced(tolerance) or 0 <= tolerance < np.inf):
        raise InputError(f"the tolerance must be a number that is not negative, got {tolerance}")
    if not (most is None or is_traced(most) or (np.issubdtype(type(most), np.integer) and 0 <= most < 2**31)):
        raise InputError(f"max_iterations must be a whole number from 0 to {2**31 - 1:,}, got {most!r}")
    checked, on = checked_reward(mdp, reward, reward_on)
    fixed = None if policy is None else as_probabilities(mdp, policy)
    if fixed is not None and on == "pair" and not is_traced(fixed, checked):
        for state, action in np.argwhere((fixed > 0) & (checked == -np.inf)):
            raise InputError(
                f"policy: action {mdp.actions[action]!r} at state {mdp.states[state]!r} is illegal: its reward is -inf"
            )
    return _solution(
        _kernel(mdp, gamma), checked, gamma, alpha, fixed, 0.0 if tolerance is None else tolerance, most, on, method
    )


def _policy_slots(kernel: Kernel, policy: Float[Array, "states actions"]) -> PerSlot:
    slots = jnp.asarray(kernel.to_slots(policy))
    slots = slots if kernel.slot_used is None else slots.at[0].add(~kernel.slot_used[0])
    # As a plain call does, so that a derivative is that of the plain call.
    return (slots / slots.sum(0))[..., None]


def _lane(x: ArrayLike) -> Array:
    return jnp.asarray(x, float)[..., None]


def _backup(kernel: Kernel, reward: Array, on: RewardOn, discount: ScalarLike) -> Backup:
    if on == "pair":
        reward = jnp.asarray(kernel.to_slots(jnp.where(reward == -jnp.inf, BARRED, reward)))
    return Backup(kernel, kernel.slot_rewards(_lane(reward), on), _lane(discount))


def _q_table(kernel: Kernel, q: PerSlot, reward: Array) -> Float[Array, "states actions"]:
    table = kernel.from_slots(q[..., 0], -jnp.inf)
    return jnp.where(reward == -jnp.inf, -jnp.inf, table) if reward.ndim == 2 else table


@functools.partial(jax.jit, static_argnames=("on", "method"))
def _solution(
    kernel: Kernel,
    reward: Array,
    discount: ScalarLike,
    alpha: ScalarLike | None,
    policy: Float[Array, "states actions"] | None,
    tolerance: ScalarLike,
    most: ScalarLike | None,
    on: RewardOn,
    method: Method,
) -> Solution:
    backup = dataclasses.replace(
        _backup(kernel, reward, on, discount),
        alpha=None if alpha is None else _lane(alpha),
        fixed=None if policy is None else _policy_slots(kernel, policy),
    )
    point, slot_q = plan_by(method, backup, jnp.zeros((kernel.states, 1)), _lane(tolerance), most)
    values, residual, iterations, converged = (x[..., 0] for x in point)
    q = _q_table(kernel, slot_q, reward)
    # A residual that rounds to 0 says nothing about errors below the last digit.
    error_bound = jax.lax.stop_gradient((residual + jnp.finfo(q.dtype).eps * jnp.abs(values).max()) / (1 - discount))
    converged &= jnp.isfinite(error_bound) & ((tolerance == 0) | (error_bound <= tolerance * 1.01))
    converged &= jnp.isfinite(backup.reward.sum())
    # Values as low as BARRED may have come from an illegal action.
    if kernel.barred is not None or on == "pair":
        converged &= (values.min() > BARRED / 2) | (kernel.barred is None and reward.min() > -jnp.inf)
    if backup.fixed is not None and on == "pair":
        converged &= ~((backup.fixed > 0) & (backup.reward == BARRED)).any()
    best = q.argmax(-1) if kernel.slot_used is None else jnp.where(kernel.slot_used[0], q.argmax(-1), -1)
    return Solution(values, q, best, iterations, error_bound, converged)


@functools.partial(jax.jit, static_argnames="on")
def _look_ahead(
    kernel: Kernel, reward: Array, discount: ScalarLike, values: Array, on: RewardOn
) -> Float[Array, "states actions"]:
    return _q_table(kernel, levelled_q(_backup(kernel, reward, on, discount), _lane(values)), reward)


@jax.jit
def _occupancy(
    kernel: Kernel, policy: Float[Array, "states actions"], discount: ScalarLike, start: Array
) -> Float[Array, " states"]:
    return solve_linear(kernel, _policy_slots(kernel, policy), _lane(discount), _lane(start), transposed=True)[:, 0]


@jax.jit
def _discounted_return(rewards: Float[Array, " steps"], discount: ScalarLike) -> Float[Array, ""]:
    return (rewards * jnp.asarray(discount, float) ** jnp.arange(len(rewards))).sum()
