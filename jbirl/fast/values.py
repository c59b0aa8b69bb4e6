"""Where moves are certain and each state has its own reward, chains move in the states' values.

    R(s) = V(s) − γ·max V(next)        |∂R/∂V| = det(I − γ·P_π)

This solves nothing, whatever the discount. And where a loop begins to pay more than the goal, the likelihood falls
off a cliff of height 1 / (1 − γ) in R, but down a gentle slope in V. For a reward on arrival, R + γV takes V's place.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.sparse import add_up, take_rows
from jbirl.core.tracing import AnyArray, in_precision, pytree
from jbirl.fast import determinants, planners
from jbirl.fast.shortcut import shortcut
from jbirl.inference.target import Guess, PerLane, Point, Points, Position
from jbirl.mdp.kernel import BARRED, best_slot, odds, slot_max, slot_sum, softmax
from jbirl.mdp.moves import PerSlot, PerState
from jbirl.model.evidence.observations import Behaviour
from jbirl.model.likelihood import Likelihood, WorldLikelihood
from jbirl.model.model import Model
from jbirl.targets.coordinates import Coordinates, blur_of
from jbirl.targets.funnel import has_no_funnel
from jbirl.targets.target import ModelTarget
from jbirl.targets.walls import WalledBeta

TIE_BLUR = 0.7
# A soft expert's Jacobian is a dense determinant.
MAX_SOFT_STATES = 300


@pytree
class Successors:
    """Where each slot leads. Of several slots that lead to one state, the first stands for all.

    A state that no observed choice can lead to counts as terminal, and so keeps its reward as its coordinate.
    Nothing holds its value, which is 1 / (1 − γ) times as wide wherever a loop pays.
    """

    matters: Bool[AnyArray, " states"]
    # The number of states where a slot leads nowhere.
    state: Int[AnyArray, "slots states"]
    # The log of the number of slots that this one stands for.
    log_count: Float[AnyArray, "slots states"]
    stays: Float[AnyArray, "slots states"]
    # The flat index of the slot that undoes this one's move, and 1 where there is one.
    back: Int[AnyArray, "slots states"]
    returns: Float[AnyArray, "slots states"]

    @staticmethod
    def of(model: Model) -> Successors:
        mdp, states = model.mdp, model.mdp.n_states
        table = np.zeros(mdp.legal.shape, np.int32)
        source, action, next_state, _ = mdp.transitions
        chooses = (model.demos.visits > 0) & (mdp.legal.sum(axis=1) > 1)
        matters = mdp.reached_from(np.isin(np.arange(states), next_state[chooses[source]]))
        table[source, action] = (next_state + 1) * matters[source]
        ahead = np.asarray(mdp.kernel.to_slots(table)) - 1
        slot, state = np.nonzero(ahead >= 0)
        target = ahead[slot, state].astype(np.int64)
        moves, first, count = np.unique(state * states + target, return_index=True, return_counts=True)
        slot, state, target = slot[first], state[first], target[first]
        log_count, stays, returns = np.full(ahead.shape, BARRED), np.zeros(ahead.shape), np.zeros(ahead.shape)
        log_count[0, mdp.terminal | ~matters], log_count[slot, state], stays[slot, state] = (
            0,
            np.log(count),
            state == target,
        )
        reverse = np.searchsorted(moves, target * states + state) % max(len(moves), 1)
        back = np.zeros(ahead.shape, np.int32)
        back[slot, state] = slot[reverse] * states + state[reverse]
        returns[slot, state] = (moves[reverse] == target * states + state) & (state != target)
        return Successors(
            matters, np.where(ahead >= 0, ahead, states).astype(np.int32), log_count, stays, back, returns
        )

    def short_cycles_gradient(self, policy: PerSlot, discount: PerLane) -> PerSlot:
        """By the policy, of the log determinant as far as cycles of one and two moves make it up:

        Σ log(1 − γ·π(s→s)) + Σ log(1 − flow(s→t)·flow(t→s)),    flow(s→t) = γ·π(s→t) / (1 − γ·π(s→s))
        """
        stays = self.stays[..., None]
        scale = discount / (1 - discount * slot_sum(policy * stays))
        flow = scale * policy
        back = take_rows(flow.reshape(-1, flow.shape[-1]), self.back) * self.returns[..., None]
        by_flow = -back / (1 - flow * back)
        return scale * (by_flow - (1 - slot_sum(by_flow * flow)) * stays)


@pytree
class ValueTarget(ModelTarget):
    name: ClassVar[str] = "values"

    likelihood: WorldLikelihood
    successors: Successors

    def evaluate(self, position: Position, guess: Guess) -> Point:
        free, log_jacobian = self.coordinates.unscaled(position)
        behaviour, successors = self._behaviour(free), jnp.asarray(self.successors.state)
        q = self._q(free, behaviour)
        if self.likelihood.soft:
            policy, onward = softmax(q, behaviour.alpha), _soft_maximum(q, behaviour.alpha)
            log_determinant = determinants.of_random_policy(successors, policy, behaviour.discount)
        else:
            greedy, onward = slot_sum(best_slot(q).astype(successors.dtype) * successors[..., None]), slot_max(q)
            log_determinant = determinants.of_greedy_policy(greedy, behaviour.discount)
        theta, log_prior = self.coordinates.constrain(self._with_rewards(free, onward, behaviour))
        log_prior += log_jacobian + self._jacobian_power * log_determinant
        total = add_up(kind.total(q, behaviour) for kind in self.likelihood.evidence)
        return self._point(position, theta, log_prior, total, guess)

    def gradient(self, position: Position, guess: Guess, step_size: PerLane) -> tuple[Position, Guess]:
        """With a smoothed maximum and short cycles. Autodiff would make three times as many passes over the slots."""
        (free, log_jacobian), unscale = jax.vjp(self.coordinates.unscaled, position)
        behaviour, unpack = jax.vjp(self._behaviour, free)
        q, log_count, soft = self._q(free, behaviour), self.successors.log_count[..., None], self.likelihood.soft
        if soft:
            sharpness = behaviour.alpha
            policy, onward = softmax(sharpness * q + log_count, 1.0), _soft_maximum(q, sharpness)
        else:
            # A reward is a gap between neighbouring values, so other such gaps move about as fast.
            sharpness = 1 / (TIE_BLUR * blur_of(step_size) * self.coordinates.speeds[: self.unknowns, None])
            policy = softmax(sharpness * (q - slot_max(q)) + jnp.minimum(log_count, 0), 1.0)
            onward = slot_sum(policy * q)

        def log_prior(free: Position, onward: PerState) -> Array:
            return self.coordinates.constrain(self._with_rewards(free, onward, behaviour), step_size)[1].sum()

        by_free, by_onward = jax.grad(log_prior, (0, 1))(free, onward)
        by_q, direct = jax.tree.map(lambda x: self.power * x, planners.by_q(self.likelihood, q, behaviour))
        by_policy = self._jacobian_power * self.successors.short_cycles_gradient(policy, behaviour.discount)
        by_logit = policy * (by_policy - slot_sum(policy * by_policy))
        if not soft:
            by_logit += by_onward * policy * (q - onward)
        by_q += by_onward * policy + sharpness * by_logit
        by_values = self.likelihood.kernel.moves.carrier(by_q)(jnp.ones_like(onward)) * self._factors(behaviour)[0]
        by_free = by_free.at[: self.unknowns].add(by_values) + unpack(direct)[0]
        return unscale((by_free, jnp.ones_like(log_jacobian)))[0], guess

    def _behaviour(self, free: Position) -> Behaviour:
        """Its reward is not the true one, which choices do not depend on once Q is known."""
        return self.likelihood.behaviour(self.coordinates.prior.constrain(free).values)

    def _factors(self, behaviour: Behaviour) -> tuple[Any, Any]:
        """The discount comes before the maximum, or for a reward on arrival after it."""
        return (1.0, behaviour.discount) if self.likelihood.on == "arrival" else (behaviour.discount, 1.0)

    def _q(self, free: Position, behaviour: Behaviour) -> PerSlot:
        kernel = self.likelihood.kernel
        q = self._factors(behaviour)[0] * kernel.moves.expect(free[: self.unknowns])
        return q if kernel.barred is None else q + kernel.barred[..., None]

    def _with_rewards(self, free: Position, onward: PerState, behaviour: Behaviour) -> Position:
        onward = self._factors(behaviour)[1] * onward
        return free.at[: self.unknowns].add(jnp.where(self.successors.matters[:, None], -onward, 0))

    @property
    def _jacobian_power(self) -> Array:
        """0 while eased. The Jacobian's jumps are small beside the climb, but would keep its steps short."""
        return jnp.where(self.coordinates.is_eased, 0, 1)

    def unconstrain(self, theta: Points) -> Points:
        free = self.coordinates.prior.unconstrain(theta)
        theta = np.hstack([free[:, : self.unknowns], theta[:, self.unknowns :]])
        with jax.enable_x64(True):
            values = np.asarray(_values(in_precision(self.likelihood), theta.T)).T
        free[:, : self.unknowns] = np.where(self.successors.matters, values, free[:, : self.unknowns])
        return self.coordinates.scaled(free, theta)

    @property
    def is_blurred(self) -> bool:
        return True

    @property
    def cost(self) -> float:
        return self.gradient_cost + self.likelihood.soft * self.unknowns**3

    @property
    def gradient_cost(self) -> float:
        return 120.0 * self.successors.state.size + self.size**2


@shortcut(frozenset({"planner", "alpha", "lapse", "discount", "repeat", "unseen actions", "learned prior"}))
def target(model: Model, likelihood: Likelihood) -> ValueTarget | None:
    mdp, soft = model.mdp, model.expert.soft
    is_certain = mdp.has_certain_moves and not mdp.hopeless.any()
    if model.reward is not None or mdp.discount == 1 or not is_certain:
        return None
    # Soft values hold an entropy bonus over α, a ridge that chains cannot follow as α falls.
    if soft and (mdp.n_states > MAX_SOFT_STATES or "alpha" in model.space.inferred):
        return None
    if not has_no_funnel(model, likelihood):
        return None
    coordinates = Coordinates.of(model, likelihood.observations, walled=True, reflected=False)
    # The reward must be its prior's own free coordinate.
    prior, draws = coordinates.prior, model.joint_prior.survey().draws
    has_layers = any(isinstance(block, WalledBeta) and block.layer is not None for block in prior.blocks)
    if has_layers or np.median(np.abs(prior.unconstrain(draws) - draws)[:, : mdp.n_states], axis=0).any():
        return None
    assert isinstance(likelihood, WorldLikelihood)
    return ValueTarget(likelihood, coordinates, Successors.of(model))


def _soft_maximum(q: PerSlot, alpha: PerLane) -> PerState:
    return slot_max(q) + jnp.log(slot_sum(odds(q, alpha))) / alpha


@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
def _values(likelihood: WorldLikelihood, theta: Position) -> PerState:
    behaviour = likelihood.behaviour(theta)
    values = likelihood.solve(behaviour, likelihood.soft, None).guess
    values += slot_max(likelihood.backup(behaviour, likelihood.soft).reward)
    return behaviour.reward + behaviour.discount * values if likelihood.on == "arrival" else values
