"""A gradient from a fixed number of sweeps, in place of the two solves that the gradient takes.

With ℓ(Q) the log likelihood and π = ∂V/∂Q the policy of the Bellman operator at its fixed point,

    λ = γ·Pᵀ(∂ℓ/∂Q) + γ·P_πᵀ λ        ∂ℓ/∂r = ∂ℓ/∂Q + π·λ

It is written out, and not left to autodiff, so that XLA fuses it into a few passes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jbirl.core.tracing import AnyArray, pytree
from jbirl.fast import fitted, planners
from jbirl.fast.certain import CertainSweeps
from jbirl.fast.shortcut import ANY_PLANNER, shortcut
from jbirl.inference.target import Guess, PerLane, Window
from jbirl.mdp.fixed_point import best_momentum, sweep, sweeps_to_shrink, transposed_operator
from jbirl.mdp.kernel import log_softmax, normalised, odds, slot_max
from jbirl.mdp.moves import PerSlot
from jbirl.model.likelihood import Likelihood, Theta, WorldLikelihood
from jbirl.model.model import Model
from jbirl.targets.gradients import Gradient, TryOut

# A gradient error e, in whitened units, puts the energy of a trajectory of unit length out by about |e|.
FORWARD_ERROR = 0.5
ADJOINT_ERROR = 0.2
# What the rest of a gradient is worth.
OTHER_SWEEPS = 12
PROBED_MOVES = 256
# Turns a median absolute deviation into one and a half sds.
TIE_SPREAD = 2.2
# In logits. It keeps the best action above the cut in float32.
LEAST_TIE_WIDTH = 1e-5


class Schedule(NamedTuple):
    pairs: int
    """Of sweeps."""
    momentum: float


@pytree
class TruncatedGradient(Gradient):
    # Where the sweeps start. Starting from the last step's values instead would break reversibility.
    anchor: Float[AnyArray, " states"]
    forward: Schedule
    adjoint: Schedule
    # About the sd of the gap between two actions' Q. The gradient jumps where the greedy action changes, and each
    # jump costs leapfrog energy, so actions within a step's worth of this from the best share the greedy policy.
    gap_sd: float
    # Moves out of visited states, whose differences in value take the place of those gaps.
    moves: Int[AnyArray, "2 moves"]

    @staticmethod
    def of(model: Model, likelihood: WorldLikelihood) -> TruncatedGradient:
        state, _, next_state, _ = model.mdp.transitions
        moves = np.flatnonzero(model.visited_in(model.demos, model.preferences)[state] & (state != next_state))
        probed = np.zeros((2, PROBED_MOVES), np.int32)
        if len(moves):
            probed[:] = np.stack([state, next_state])[:, moves[np.arange(PROBED_MOVES) * len(moves) // PROBED_MOVES]]
        enough = _enough(likelihood, model.highest_discount)
        return TruncatedGradient(np.zeros(model.mdp.n_states), enough, enough, 0.0, probed)

    def __call__(self, likelihood: Any, theta: Theta, guess: Guess, step_size: PerLane) -> tuple[Theta, Guess]:
        behaviour, pull_back = jax.vjp(likelihood.behaviour, theta)
        backup, alpha = likelihood.backup(behaviour, likelihood.soft), behaviour.alpha
        kernel, immediate = backup.kernel, slot_max(backup.reward)
        start = immediate + self.anchor[:, None]
        values = sweep(backup, start, start, *self.forward)[0]
        # There is always a pair, but the branch makes XLA store Q instead of recomputing it for each use of each slot.
        blank = jnp.zeros(jax.eval_shape(backup.relative_q, values).shape, values.dtype)
        q = jax.lax.cond(jnp.asarray(self.forward.pairs) > 0, lambda: backup.relative_q(values), lambda: blank)

        by_q, direct = planners.by_q(likelihood, q, behaviour)
        policy = backup.policy(q) if likelihood.soft else _nearly_greedy(q, alpha, step_size * self.gap_sd)
        source = kernel.moves.carrier(behaviour.discount * by_q)(jnp.ones_like(values))
        adjoint = sweep(transposed_operator(kernel, policy, behaviour.discount, source), source, source, *self.adjoint)[
            0
        ]

        by_reward = by_q + policy * adjoint
        by_discount = (by_reward * kernel.moves.expect(values)).sum((0, 1))
        if behaviour.probabilities is not None:
            by_probabilities = jax.grad(
                lambda at: (likelihood.backup(at, likelihood.soft).q(values) * by_reward).sum()
            )(behaviour)
            direct = direct._replace(probabilities=direct.probabilities + by_probabilities.probabilities)
        if likelihood.on == "arrival":
            by_reward = kernel.arrival_transposed(by_reward)
        elif likelihood.on == "occupying":
            # Summed over a state's actions, ∂ℓ/∂Q is 0 and the policy is 1.
            by_reward = adjoint
        by_alpha = direct.alpha
        if likelihood.soft:
            # ∂V/∂α is the policy's entropy over −α².
            by_alpha += (adjoint * jnp.where(policy > 0, policy * log_softmax(q, alpha), 0).sum(0)).sum(0) / alpha**2
        through = direct._replace(
            reward=by_reward + direct.reward, alpha=by_alpha, discount=by_discount + direct.discount
        )
        return pull_back(through)[0], values - immediate

    def cost(self, likelihood: Any) -> float:
        return float(likelihood.sweep_cost * (2 * (self.forward.pairs + self.adjoint.pairs) + OTHER_SWEEPS))

    def adapted(self, likelihood: Likelihood, window: Window, try_out: TryOut | None) -> Self:
        gradient = dataclasses.replace(self, anchor=np.nan_to_num(window.guess).mean(axis=0, dtype=float))
        if try_out is None:
            return gradient
        gaps = window.guess[:, self.moves[0]] - window.guess[:, self.moves[1]]
        gradient = dataclasses.replace(
            gradient, gap_sd=TIE_SPREAD * float(np.median(np.abs(gaps - np.median(gaps, axis=0))))
        )
        discount = float(likelihood.space.split(window.theta)["discount"].max())
        enough = _enough(likelihood, discount)

        def gradients(forward: Schedule, adjoint: Schedule) -> np.ndarray:
            return try_out(dataclasses.replace(gradient, forward=forward, adjoint=adjoint))

        forward = _cheapest(lambda schedule: gradients(schedule, enough), FORWARD_ERROR, enough.pairs, discount)
        adjoint = _cheapest(lambda schedule: gradients(forward, schedule), ADJOINT_ERROR, enough.pairs, discount)
        return dataclasses.replace(gradient, forward=forward, adjoint=adjoint)


@shortcut(ANY_PLANNER)
def gradient(model: Model, likelihood: Likelihood) -> TruncatedGradient | None:
    if not (isinstance(likelihood, WorldLikelihood) and model.kernel.sweeps and likelihood.plans == [likelihood.soft]):
        return None
    # Those solves end sooner than a fixed number of sweeps can, and few parameters seldom meet a tie.
    is_few = model.space.size <= fitted.MAX_PARAMETERS and model.reward is not None
    is_quick = is_few and isinstance(likelihood.kernel.solver, CertainSweeps)
    return None if is_quick else TruncatedGradient.of(model, likelihood)


def _nearly_greedy(q: PerSlot, alpha: PerLane, width: PerLane) -> PerSlot:
    weights = odds(q, alpha)
    cut = jnp.exp(-alpha * width - LEAST_TIE_WIDTH) * slot_max(weights)
    return normalised(jnp.where(weights > cut, weights - cut, 0))


def _enough(likelihood: Likelihood, discount: float) -> Schedule:
    """For any world."""
    return Schedule(math.ceil(sweeps_to_shrink(0.01 / math.sqrt(1 + likelihood.observations), discount) / 2), 1.0)


def _cheapest(gradients: Callable[[Schedule], np.ndarray], allowed: float, most: int, discount: float) -> Schedule:
    """The fewest sweeps whose gradients are within `allowed` of those that ample sweeps give."""
    exact, fewest, boost = gradients(Schedule(2 * most, 1.0)), 2 * most, best_momentum(discount) - 1
    best = Schedule(fewest, 1.0)

    def is_enough(pairs: int, momentum: float) -> bool:
        with np.errstate(all="ignore"):
            errors = np.square(gradients(Schedule(pairs, momentum)) - exact).sum(axis=1)
        # A rare large error, from a changed greedy action, loses one proposal however large it is.
        return bool(np.minimum(errors, 25).mean() <= allowed**2)

    for momentum in (1 + boost, 1 + boost / 2, 1.0):
        # Momentum has no guarantee, so it counts only where it clearly saves sweeps.
        low, high = 0, min(fewest - 1, most if momentum == 1 else most * 2 // 3)
        if high < 1 or not is_enough(high, momentum):
            continue
        while high - low > max(1, high // 8):
            middle = (low + high) // 2
            low, high = (low, middle) if is_enough(middle, momentum) else (middle, high)
        fewest, best = high, Schedule(high, momentum)
    return best
