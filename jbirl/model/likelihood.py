"""The log likelihood of counted choices, and its implicit gradient, for all lanes at once.

With ℓ(Q) the log likelihood and π = ∂V/∂Q the policy of the Bellman operator at its fixed point,

    λ = γ·Pᵀ(∂ℓ/∂Q) + γ·P_πᵀ λ        ∂ℓ/∂r = ∂ℓ/∂Q + π·λ

so a gradient costs one transposed solve, whatever the number of parameters.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.mdp.fixed_point import sweep, transposed_operator
from jbirl.mdp.kernel import Backup, Kernel, PerLane, RewardOn, log_softmax, normalised, odds, slot_max, slot_sum
from jbirl.mdp.moves import PerSlot, PerState
from jbirl.mdp.plan import plan, solve_linear
from jbirl.tracing import AnyArray, lanes_last, pytree, static

# In logits. It keeps the best action above the cut in float32.
LEAST_TIE_WIDTH = 1e-5


class Inputs(NamedTuple):
    """The reward by state or by slot, and the expert. `log_lapse` is None for one without lapses."""

    reward: Array
    alpha: Array
    log_lapse: Array | None


class Truncation(NamedTuple):
    """How a force departs from the gradient: fixed pairs of sweeps in place of solves, and a smoothed policy."""

    forward_pairs: Int[AnyArray, ""]
    forward_momentum: Float[AnyArray, ""]
    adjoint_pairs: Int[AnyArray, ""]
    adjoint_momentum: Float[AnyArray, ""]
    tie_width: Float[AnyArray, ""]
    """Actions whose Q is within this of the best share the greedy policy, so that the force has no jumps."""


@pytree
class Likelihood:
    """Solves start from a `hint`: values less the best immediate reward, which moves less with θ than values do."""

    kernel: Kernel
    discount: float
    counts: Float[AnyArray, "slots states"]
    # Taken off each term, so that the sum stays small enough for float32 to resolve differences in it.
    log_frequencies: Float[AnyArray, "slots states"]
    log_uniform: Float[AnyArray, " states"]
    on: RewardOn = static()
    soft: bool = static()

    @staticmethod
    def build(
        kernel: Kernel,
        discount: float,
        counts: Int[np.ndarray, "states actions"],
        legal: Bool[np.ndarray, "states actions"],
        on: RewardOn,
        *,
        soft: bool,
    ) -> Likelihood:
        slots = np.asarray(kernel.to_slots(counts.astype(float)))
        frequencies = np.where(slots > 0, slots / np.maximum(slots.sum(0), 1), 1.0)
        return Likelihood(
            kernel, discount, slots, np.log(frequencies), -np.log(np.maximum(legal.sum(axis=1), 1)), on, soft
        )

    @property
    def saturated(self) -> Float[AnyArray, ""]:
        """The log likelihood of the observed frequencies, which `value` is measured from."""
        return (self.counts * self.log_frequencies).sum()

    def value(self, inputs: Inputs, hint: Float[Array, " states"]) -> tuple[Array, Float[Array, " states"]]:
        """The exact log likelihood less `saturated`, and a new hint."""
        return _value(self, (inputs, hint))

    def value_and_gradient(
        self, inputs: Inputs, hint: Float[Array, " states"]
    ) -> tuple[Array, Float[Array, " states"], Inputs]:
        return _value_and_gradient(self, (inputs, hint))

    def truncated_gradient(
        self, inputs: Inputs, hint: Float[Array, " states"], truncation: Truncation
    ) -> tuple[Inputs, Float[Array, " states"]]:
        """Nearly the gradient, as a fixed function of its arguments, and a new hint."""
        return _truncated_gradient((self, truncation), (inputs, hint))

    def _backup(self, inputs: Inputs) -> Backup:
        reward = self.kernel.slot_rewards(inputs.reward, self.on)
        return Backup(
            self.kernel, reward, jnp.full_like(inputs.alpha, self.discount), inputs.alpha if self.soft else None
        )

    def _routes(self, q: PerSlot, alpha: PerLane, log_lapse: PerLane) -> tuple[PerSlot, PerSlot]:
        """The log probability of making each choice on purpose, and by a lapse."""
        on_purpose = jnp.log(-jnp.expm1(log_lapse)) + log_softmax(q, alpha)
        return on_purpose, log_lapse + self.log_uniform[:, None]

    def _total(self, q: PerSlot, inputs: Inputs) -> PerLane:
        _, alpha, log_lapse = inputs
        log_choice = log_softmax(q, alpha) if log_lapse is None else jnp.logaddexp(*self._routes(q, alpha, log_lapse))
        counts = self.counts[..., None]
        return slot_sum(jnp.where(counts > 0, counts * (log_choice - self.log_frequencies[..., None]), 0)).sum(0)

    def _gradient(self, backup: Backup, q: PerSlot, inputs: Inputs, truncation: Truncation | None) -> Inputs:
        kernel, (_, alpha, log_lapse) = self.kernel, inputs
        weights = odds(q, alpha)
        choice, deliberate, by_lapse = normalised(weights), jnp.asarray(self.counts)[..., None], None
        if log_lapse is not None:
            on_purpose, by_chance = self._routes(q, alpha, log_lapse)
            lapsed = deliberate * jax.nn.sigmoid(by_chance - on_purpose)
            deliberate = deliberate - lapsed
            by_lapse = (lapsed - deliberate / jnp.expm1(-log_lapse)).sum((0, 1))
        by_logit = deliberate - choice * slot_sum(deliberate)
        by_q = alpha * by_logit

        if truncation is None or self.soft:
            policy = backup.policy(q)
        else:
            cut = jnp.exp(-alpha * truncation.tie_width - LEAST_TIE_WIDTH) * slot_max(weights)
            policy = normalised(jnp.where(weights > cut, weights - cut, 0))
        source = backup.discount * kernel.moves.carrier(by_q)(jnp.ones_like(q[0]))
        if truncation is None:
            adjoint = solve_linear(kernel, policy, backup.discount, source, transposed=True)
        else:
            operator = transposed_operator(kernel, policy, backup.discount, source)
            adjoint = sweep(operator, source, source, truncation.adjoint_pairs, truncation.adjoint_momentum)[0]

        advantage = q - slot_max(q)
        by_alpha = (by_logit * advantage).sum((0, 1))
        if self.soft:
            # ∂V/∂α is the policy's entropy over −α².
            by_alpha += (adjoint * jnp.where(choice > 0, choice * log_softmax(q, alpha), 0).sum(0)).sum(0) / alpha**2
        by_reward = by_q + policy * adjoint
        if self.on == "arrival":
            by_reward = kernel.arrival_transposed(by_reward)
        elif self.on == "occupying":
            # Summed over a state's actions, ∂ℓ/∂Q is 0 and the policy is 1.
            by_reward = adjoint
        return Inputs(by_reward, by_alpha, by_lapse)

    def _solved(self, inputs: Inputs, hint: PerState) -> tuple[Backup, PerState, PerLane, PerState]:
        backup = self._backup(inputs)
        immediate = slot_max(backup.reward)
        # An absolute floor, for values that are all 0: no logit can tell errors below it.
        floor = jnp.finfo(hint.dtype).eps * (1 - self.discount) / inputs.alpha
        point = plan(backup, hint + immediate, floor)
        # Sweeps that run to their limit have reached rounding, and rejecting their result would bias the chains.
        solved = point.converged if self.kernel.solves_directly else jnp.isfinite(point.residual)
        total = jnp.where(solved, self._total(backup.q(point.values), inputs), jnp.nan)
        return backup, point.values, total, point.values - immediate


Lanes = tuple[Inputs, PerState]


@lanes_last
def _value(likelihood: Likelihood, lanes: Lanes) -> tuple[PerLane, PerState]:
    return likelihood._solved(*lanes)[2:]


@lanes_last
def _value_and_gradient(likelihood: Likelihood, lanes: Lanes) -> tuple[PerLane, PerState, Inputs]:
    backup, values, total, hint = likelihood._solved(*lanes)
    return total, hint, likelihood._gradient(backup, backup.relative_q(values), lanes[0], None)


@lanes_last
def _truncated_gradient(shared: tuple[Likelihood, Truncation], lanes: Lanes) -> tuple[Inputs, PerState]:
    (likelihood, truncation), (inputs, hint) = shared, lanes
    backup = likelihood._backup(inputs)
    immediate = slot_max(backup.reward)
    start = hint + immediate
    values = sweep(backup, start, start, truncation.forward_pairs, truncation.forward_momentum)[0]
    # There is always a pair, but the branch makes XLA store Q instead of recomputing it for each use of each slot.
    blank = jnp.zeros((len(likelihood.counts), *values.shape), values.dtype)
    q = jax.lax.cond(truncation.forward_pairs > 0, lambda: backup.relative_q(values), lambda: blank)
    return likelihood._gradient(backup, q, inputs, truncation), values - immediate
