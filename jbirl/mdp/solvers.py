"""From a reward to values and policies.

    Q(s, a) = r(s, a) + γ Σ P(s' | s, a) V(s')
    V(s)    = max Q(s, ·)                    hard
            = logsumexp(α·Q(s, ·)) / α       soft

A reward is an array [states], paid on `occupying` or on `arrival`, or [states, actions]. A plain call computes in
float64 and returns NumPy arrays. Under `jit`, `vmap` or `grad` the functions follow JAX's precision setting.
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
from jbirl.mdp.fixed_point import FixedPoint, iterate, residual_limit
from jbirl.mdp.kernel import MAX_SWEPT_DISCOUNT, Backup, Kernel, RewardOn, best_slot, slot_max, slot_sum
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.moves import PerLane, PerSlot, PerState
from jbirl.mdp.plan import Method, plan_by, solve_linear
from jbirl.mdp.policies import as_probabilities, greedy_actions
from jbirl.tracing import AnyArray, in_float64, in_precision, is_traced, require_float64

Reward = Float[ArrayLike, " states"] | Float[ArrayLike, "states actions"]
Policy = Int[ArrayLike, " states"] | Float[ArrayLike, "states actions"]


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
    discount: ScalarLike | None = None,
    alpha: ScalarLike | None = None,
    tolerance: float | None = None,
) -> Solution:
    """Optimal values, soft ones if `alpha` is given, by sweeps or, at a discount near 1, by Newton's method.

    `tolerance` bounds the error of the values. By default they are as exact as the precision allows.
    """
    return _solve(mdp, reward, reward_on, discount, _by_the_kernels_solver, alpha, None, tolerance, None)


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
    method = _sweep_with_momentum if max_iterations is None else _sweep_plainly
    return _solve(mdp, reward, reward_on, discount, method, alpha, None, tolerance, max_iterations)


def policy_iteration(
    mdp: MDP,
    reward: Reward,
    *,
    reward_on: RewardOn = "occupying",
    discount: ScalarLike | None = None,
    max_iterations: int | None = None,
) -> Solution:
    """Optimal values by evaluating and improving a policy until no action is better by more than rounding."""
    return _solve(mdp, reward, reward_on, discount, _improve_policies, None, None, None, max_iterations)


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
    return _solve(mdp, reward, reward_on, discount, _by_the_kernels_solver, None, policy, tolerance, None)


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
    checked, on = _checked_reward(mdp, reward, reward_on)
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


def check_reward_on(reward_on: str, *, on_pairs: bool) -> RewardOn:
    """How a reward is paid, given whether it has a value for each action."""
    if reward_on == "arrival" and on_pairs:
        raise InputError("a reward on state-action pairs is paid when the action is taken, not on arrival")
    if reward_on == "arrival":
        return "arrival"
    if reward_on == "occupying" or (reward_on == "pair" and on_pairs):
        return "pair" if on_pairs else "occupying"
    raise InputError(f"a reward on states is paid on 'occupying' or on 'arrival', got {reward_on!r}")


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
    if not (most is None or is_traced(most) or (np.issubdtype(type(most), np.integer) and 0 <= most < 2**31)):
        raise InputError(f"max_iterations must be a whole number from 0 to {2**31 - 1:,}, got {most!r}")
    checked, on = _checked_reward(mdp, reward, reward_on)
    fixed = None if policy is None else as_probabilities(mdp, policy)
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
    backup = Backup(
        kernel,
        kernel.slot_rewards(_lane(reward), on),
        _lane(discount),
        None if alpha is None else _lane(alpha),
        None if policy is None else _policy_slots(kernel, policy),
    )
    point = plan_by(method, backup, jnp.zeros((kernel.states, 1)), tolerance * (1 - backup.discount), most)
    q = kernel.from_slots(backup.q(point.values)[..., 0], -jnp.inf)
    values, residual, iterations, converged = (x[..., 0] for x in point)
    # A residual that rounds to 0 says nothing about errors below the last digit.
    error_bound = jax.lax.stop_gradient((residual + jnp.finfo(q.dtype).eps * jnp.abs(values).max()) / (1 - discount))
    converged &= jnp.isfinite(reward).all() & ((tolerance == 0) | (error_bound <= tolerance * 1.01))
    return Solution(values, q, greedy_actions(q), iterations, error_bound, converged)


def _by_the_kernels_solver(backup: Backup, start: PerState, tolerance: PerLane, _: ScalarLike | None) -> FixedPoint:
    return backup.kernel.solver.fixed_point(backup, start, tolerance)


def _sweep_with_momentum(backup: Backup, start: PerState, tolerance: PerLane, _: ScalarLike | None) -> FixedPoint:
    return iterate(backup, start, backup.discount, tolerance)


def _sweep_plainly(backup: Backup, start: PerState, tolerance: PerLane, most: ScalarLike | None) -> FixedPoint:
    assert most is not None

    def judged(values: PerState, iterations: Array) -> tuple[FixedPoint, PerState]:
        ahead = backup(values)
        residual = jnp.abs(ahead - values).max(0)
        return FixedPoint(values, residual, iterations, residual <= residual_limit(values, tolerance)), ahead

    return jax.lax.while_loop(
        lambda carry: carry[0].unfinished(most),
        lambda carry: judged(carry[1], carry[0].iterations + 1),
        judged(start, FixedPoint.at(start).iterations),
    )[0]


def _improve_policies(optimal: Backup, start: PerState, _: PerLane, most: ScalarLike | None) -> FixedPoint:
    kernel = optimal.kernel
    steps = 100 + kernel.states if most is None else most

    def improve(carry: tuple[FixedPoint, PerSlot]) -> tuple[FixedPoint, PerSlot]:
        point, policy = carry
        floor = jnp.finfo(start.dtype).eps * jnp.abs(point.values).max(0)
        evaluated = kernel.solver.fixed_point(dataclasses.replace(optimal, fixed=policy), point.values, floor)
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
def _look_ahead(
    kernel: Kernel, reward: Array, discount: ScalarLike, values: Array, on: RewardOn
) -> Float[Array, "states actions"]:
    q = Backup(kernel, kernel.slot_rewards(_lane(reward), on), _lane(discount)).q(_lane(values))
    return kernel.from_slots(q[..., 0], -jnp.inf)


@jax.jit
def _occupancy(
    kernel: Kernel, policy: Float[Array, "states actions"], discount: ScalarLike, start: Array
) -> Float[Array, " states"]:
    return solve_linear(kernel, _policy_slots(kernel, policy), _lane(discount), _lane(start), transposed=True)[:, 0]


@jax.jit
def _discounted_return(rewards: Float[Array, " steps"], discount: ScalarLike) -> Float[Array, ""]:
    return (rewards * jnp.asarray(discount, float) ** jnp.arange(len(rewards))).sum()
