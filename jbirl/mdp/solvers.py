"""From a reward to values and policies.

    Q(s, a) = r(s, a) + γ Σ P(s' | s, a) V(s')
    V(s)    = max Q(s, ·)                    hard
            = logsumexp(α·Q(s, ·)) / α       soft

A reward is an array [states], paid on `occupying` or on `arrival`, or [states, actions], or [states, actions, next
states]. In the last two, −inf makes an action illegal. A plain call computes in float64 and returns NumPy arrays.
Under `jit`, `vmap` or `grad` the functions follow JAX's precision setting.
With a horizon, values, Q and policies have a first axis of steps.
At discount 1 only policies that are sure to end count, and a state without one has the value −inf. So has one that
cannot be sure to avoid a dead end, at any discount. If a cycle pays, a plain call names it in an `InputError`, and a
transformed one gives +inf.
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

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.tracing import AnyArray, in_float64, in_precision, is_traced, require_float64
from jbirl.mdp import methods
from jbirl.mdp.absorbing import Absorbing, absorbing_kernel, leading_to
from jbirl.mdp.accuracy import levelled_q
from jbirl.mdp.endings import paying_cycle, require_no_dead_end, unending
from jbirl.mdp.fixed_point import Ending
from jbirl.mdp.kernel import BARRED, MAX_SWEPT_DISCOUNT, Backup, Kernel, RewardOn
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.moves import PerSlot
from jbirl.mdp.plan import Method, plan_by, solve_linear
from jbirl.mdp.policies import as_probabilities
from jbirl.mdp.rewards import Reward, checked_reward

Policy = Int[ArrayLike, " states"] | Float[ArrayLike, "states actions"]


class Solution(NamedTuple):
    values: Float[AnyArray, " states"]
    q: Float[AnyArray, "states actions"]
    """−inf where the action is illegal, and exactly equal among a state's best actions."""
    policy: Int[AnyArray, " states"]
    """The first of the best actions under `q`, or at discount 1 one that ends. −1 where there is no decision."""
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
    values = mdp.aligned(values, "values")
    if np.shape(values) != (mdp.n_states,):
        raise InputError(f"expected {mdp.n_states} values, one a state, got the shape {np.shape(values)}")
    mdp.require_known()
    checked, on = checked_reward(mdp, reward, reward_on)
    gamma = _checked_discount(mdp, discount)
    return _look_ahead(in_precision(mdp.kernel_for(0.0)), checked, gamma, jnp.asarray(values, float), on)


@in_float64
def occupancy(
    mdp: MDP, policy: Policy, start: Float[ArrayLike, " states"], *, discount: ScalarLike | None = None
) -> Float[AnyArray, " states"]:
    """The expected discounted visits to each state under `policy`, from the distribution `start`.

    With a horizon they are [steps + 1, states], since the state that the last decision reaches is visited too.
    """
    start = mdp.aligned(start, "start", absent=0)
    if np.shape(start) != (mdp.n_states,):
        raise InputError(f"expected {mdp.n_states} start probabilities, got the shape {np.shape(start)}")
    if mdp.horizon is not None:
        first = jnp.pad(jnp.asarray(start, float), (0, mdp.horizon * mdp.n_states))
        return occupancy(mdp.unrolled, policy, first, discount=discount).reshape(-1, mdp.n_states)
    gamma = _checked_discount(mdp, discount)
    mdp = _at_discount(mdp, gamma)
    table, idle = as_probabilities(mdp, policy), np.zeros(mdp.n_states, bool)
    if mdp.rolled.dead_ends is not None and not is_traced(table, start):
        require_no_dead_end(mdp, np.asarray(table), np.asarray(start) != 0)
    if mdp.may_not_end and not is_traced(table):
        idle = unending(mdp, np.asarray(table))
        if not is_traced(start) and (lost := idle & (np.asarray(start) != 0)).any():
            raise InputError(
                f"at discount 1 episodes must end, and from state {mdp.states[lost.argmax()]!r} "
                "this policy is not sure to"
            )
    return _occupancy(_kernel(mdp, gamma), table, gamma, jnp.asarray(start, float), idle)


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
        highest = 1 if mdp.unrolled.kernel.solver.is_exact else highest
        return traced * jnp.where((traced >= 0) & (traced <= highest), 1, jnp.nan)
    check_discount(number := float(np.asarray(discount)))
    return number


def _at_discount(mdp: MDP, discount: ScalarLike) -> MDP:
    """A world that agrees with `discount` on whether episodes must end."""
    differs = isinstance(discount, float) and (discount == 1) != (mdp.discount == 1)
    return dataclasses.replace(mdp.rolled, discount=discount).unrolled if differs else mdp  # type: ignore[arg-type]


def _kernel(mdp: MDP, discount: ScalarLike, reward: AnyArray | None = None) -> Kernel:
    mdp.require_known()
    known = discount if isinstance(discount, float) else mdp.discount
    kernel = mdp.kernel_for(known)
    if mdp.may_not_end and isinstance(reward, np.ndarray) and reward.ndim == 2 and (reward == -np.inf)[mdp.legal].any():
        kernel = absorbing_kernel(mdp.transitions, mdp.legal, mdp.exits(reward > -np.inf))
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
    if mdp.horizon is not None:
        flat = _solve(mdp.unrolled, reward, reward_on, discount, method, alpha, policy, tolerance, most)
        return Solution._make((*map(mdp.unrolled.by_step, flat[:3]), *flat[3:]))
    gamma = _checked_discount(mdp, discount)
    mdp = _at_discount(mdp, gamma)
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
            label = mdp.action_label(state, action)
            raise InputError(f"policy: action {label!r} at state {mdp.states[state]!r} is illegal: its reward is -inf")
    kernel = _kernel(mdp, gamma, checked)
    if mdp.discount == 1 and most is not None:
        raise InputError("max_iterations needs a discount below 1, since at 1 values are found exactly or not at all")
    if kernel.solver.is_exact and (method is methods.fastest or mdp.discount == 1):
        method = methods.exact
    solution = _solution(
        kernel, checked, gamma, alpha, fixed, 0.0 if tolerance is None else tolerance, most, on, method
    )
    if mdp.may_not_end and not is_traced(solution) and (infinite := np.asarray(solution.values) == np.inf).any():
        raise paying_cycle(mdp, np.where(infinite, np.asarray(solution.policy), -1), soft=alpha is not None)
    if mdp.rolled.dead_ends is not None and not mdp.may_not_end:
        return _with_dead_ends(solution, kernel, fixed, mdp.hopeless.copy())
    return solution


@jax.jit
def _with_dead_ends(
    solution: Solution, kernel: Kernel, policy: Float[Array, "states actions"] | None, hopeless: Bool[Array, " states"]
) -> Solution:
    lost = hopeless[:, None]
    if policy is not None:
        lost = leading_to(kernel, _policy_slots(kernel, policy) > 0, lost)
    q = jnp.where(kernel.from_slots(kernel.moves.expect(lost.astype(float))[..., 0], 0) > 0, -jnp.inf, solution.q)
    best = jnp.where(q.max(-1) == -jnp.inf, -1, q.argmax(-1))
    return solution._replace(values=jnp.where(lost[:, 0], -jnp.inf, solution.values), q=q, policy=best)


def _policy_slots(kernel: Kernel, policy: Float[Array, "states actions"]) -> PerSlot:
    slots = jnp.asarray(kernel.to_slots(policy))
    slots = slots if kernel.barred is None else slots.at[0].add(~slots.any(0))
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
    values, residual, iterations, converged = (x[..., 0] for x in point[:4])
    q = _q_table(kernel, slot_q, reward)
    # A residual that rounds to 0 says nothing about errors below the last digit.
    error_bound = (residual + jnp.finfo(q.dtype).eps * jnp.abs(values).max()) / (1 - discount)
    error_bound = jax.lax.stop_gradient(residual if method is methods.exact else error_bound)
    converged &= jnp.isfinite(error_bound) & ((tolerance == 0) | (error_bound <= tolerance * 1.01))
    converged &= jnp.isfinite(backup.reward.sum())
    # Values as low as BARRED may have come from an illegal action.
    if kernel.barred is not None or on == "pair":
        converged &= (values.min() > BARRED / 2) | (kernel.barred is None and reward.min() > -jnp.inf)
    if backup.fixed is not None and on == "pair":
        converged &= ~((backup.fixed > 0) & (backup.reward == BARRED)).any()
    best = q.argmax(-1) if kernel.slot_used is None else jnp.where(kernel.slot_used[0], q.argmax(-1), -1)
    solution = Solution(values, q, best, iterations, error_bound, converged)
    return solution if point.ending is None else _with_infinities(solution, backup, point.ending)


def _with_infinities(solution: Solution, backup: Backup, ending: Ending) -> Solution:
    kernel, (infinite, trap, policy) = backup.kernel, (x[..., 0] for x in ending)
    assert isinstance(kernel.solver, Absorbing)
    hopeless, extreme = kernel.solver.hopeless, jnp.inf if backup.fixed is None else -jnp.inf
    leads_there = kernel.from_slots(kernel.moves.expect(ending.infinite.astype(float))[..., 0], 0) > 0
    q = jnp.where((solution.q < BARRED / 2) | hopeless[:, None], -jnp.inf, jnp.where(leads_there, extreme, solution.q))
    best = q.argmax(-1)
    if backup.fixed is None:
        # The first of the best actions may be one that never ends.
        best = jnp.where(trap | (backup.alpha is None), kernel.from_slots(policy, 0).argmax(-1), best)
    return solution._replace(
        values=jnp.where(hopeless, -jnp.inf, jnp.where(infinite, extreme, solution.values)),
        q=q,
        policy=jnp.where((q.max(-1) == -jnp.inf) | (infinite & ~trap), -1, best),
    )


@functools.partial(jax.jit, static_argnames="on")
def _look_ahead(
    kernel: Kernel, reward: Array, discount: ScalarLike, values: Array, on: RewardOn
) -> Float[Array, "states actions"]:
    lost = _lane(values) == -jnp.inf
    q = levelled_q(_backup(kernel, reward, on, discount), jnp.where(lost, BARRED, _lane(values)))
    return _q_table(kernel, jnp.where(kernel.moves.expect(lost.astype(float)) > 0, -jnp.inf, q), reward)


@jax.jit
def _occupancy(
    kernel: Kernel, policy: Float[Array, "states actions"], discount: ScalarLike, start: Array, idle: Array
) -> Float[Array, " states"]:
    """`idle` states are never reached, and would make the system singular."""
    slots = _policy_slots(kernel, policy) * ~idle[:, None]
    return solve_linear(kernel, slots, _lane(discount), _lane(start), transposed=True)[:, 0]


@jax.jit
def _discounted_return(rewards: Float[Array, " steps"], discount: ScalarLike) -> Float[Array, ""]:
    return (rewards * jnp.asarray(discount, float) ** jnp.arange(len(rewards))).sum()
