"""Where moves are certain and each state has its own reward, chains move in the states' values.

    R(s) = V(s) − γ·max V(next)        |∂R/∂V| = det(I − γ·P_π)

This solves nothing, whatever the discount. And where a loop begins to pay more than the goal, the likelihood falls
off a cliff of height 1 / (1 − γ) in R, but down a gentle slope in V. For a reward on arrival, R + γV takes V's place.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.mdp.kernel import BARRED, best_slot, slot_max, slot_sum, softmax
from jbirl.mdp.moves import PerSlot, PerState
from jbirl.model.evidence import Behaviour
from jbirl.model.likelihood import Likelihood
from jbirl.model.problem import Problem
from jbirl.sparse import take_rows
from jbirl.targets import determinants
from jbirl.targets.coordinates import Coordinates, blur_of
from jbirl.targets.target import Guess, PerLane, Point, Points, Position, Target
from jbirl.tracing import AnyArray, in_precision, pytree

TIE_BLUR = 0.7
START_SPREAD = 3.0


@pytree
class Successors:
    """Where each slot leads. Of several slots that lead to one state, the first stands for all."""

    # The number of states where a slot leads nowhere.
    state: Int[AnyArray, "slots states"]
    # The log of the number of slots that this one stands for.
    log_count: Float[AnyArray, "slots states"]
    stays: Float[AnyArray, "slots states"]
    # The flat index of the slot that undoes this one's move, and 1 where there is one.
    back: Int[AnyArray, "slots states"]
    returns: Float[AnyArray, "slots states"]

    @staticmethod
    def of(problem: Problem) -> Successors:
        mdp, states = problem.mdp, problem.mdp.n_states
        table = np.zeros(mdp.legal.shape, np.int32)
        table[mdp.transitions.state, mdp.transitions.action] = mdp.transitions.next_state + 1
        ahead = np.asarray(mdp.kernel.to_slots(table)) - 1
        slot, state = np.nonzero(ahead >= 0)
        target = ahead[slot, state].astype(np.int64)
        moves, first, count = np.unique(state * states + target, return_index=True, return_counts=True)
        slot, state, target = slot[first], state[first], target[first]
        log_count, stays, returns = np.full(ahead.shape, BARRED), np.zeros(ahead.shape), np.zeros(ahead.shape)
        log_count[0, mdp.terminal], log_count[slot, state], stays[slot, state] = 0, np.log(count), state == target
        reverse = np.minimum(np.searchsorted(moves, target * states + state), len(moves) - 1)
        back = np.zeros(ahead.shape, np.int32)
        back[slot, state] = slot[reverse] * states + state[reverse]
        returns[slot, state] = (moves[reverse] == target * states + state) & (state != target)
        return Successors(np.where(ahead >= 0, ahead, states).astype(np.int32), log_count, stays, back, returns)

    def round_trips(self, flow: PerSlot) -> PerSlot:
        """Each move's flow times that of the move back. By symmetry, its gradient is twice that by the first."""
        back = take_rows(jax.lax.stop_gradient(flow).reshape(-1, flow.shape[-1]), self.back)
        return flow * back * self.returns[..., None]


@pytree
class ValueTarget(Target):
    name: ClassVar[str] = "values"

    successors: Successors

    @staticmethod
    def of(problem: Problem, likelihood: Likelihood) -> ValueTarget:
        coordinates = Coordinates.of(problem, walled=True, reflected=False)
        return ValueTarget(likelihood, coordinates, 1.0, None, Successors.of(problem))

    def evaluate(self, position: Position, guess: Guess) -> Point:
        free, log_jacobian = self.coordinates.unscaled(position)
        behaviour, values = self._behaviour(free), free[: self.unknowns]
        q = self._q(self.likelihood.kernel.moves.expect(values), behaviour)
        onward, successors = slot_max(q), jnp.asarray(self.successors.state)
        if self.likelihood.soft:
            onward += jnp.log(slot_sum(jnp.exp(behaviour.alpha * (q - onward)))) / behaviour.alpha
            log_determinant = determinants.of_random_policy(successors, softmax(q, behaviour.alpha), behaviour.discount)
        else:
            greedy = slot_sum(best_slot(q).astype(successors.dtype) * successors[..., None])
            log_determinant = determinants.of_greedy_policy(greedy, behaviour.discount)
        log_jacobian += self._jacobian_power * log_determinant
        theta, log_prior = self.coordinates.constrain(self._with_rewards(free, onward, behaviour))
        return self._point(position, theta, log_prior + log_jacobian, self.likelihood.total(q, behaviour), values)

    def force(self, position: Position, guess: Guess, step_size: PerLane) -> tuple[Position, Guess]:
        """With a smoothed maximum, and a Jacobian that counts only the cycles of one and two moves."""
        moves, successors, soft = self.likelihood.kernel.moves, self.successors, self.likelihood.soft
        (free, log_jacobian), unscale = jax.vjp(self.coordinates.unscaled, position)

        def log_density(free: Position, ahead: PerSlot) -> PerLane:
            behaviour = self._behaviour(free)
            q, discount, stays = self._q(ahead, behaviour), behaviour.discount, successors.stays[..., None]
            if soft:
                logits = behaviour.alpha * q + successors.log_count[..., None]
                policy, best = softmax(logits, 1.0), jax.lax.stop_gradient(slot_max(logits))
                onward = (best + jnp.log(slot_sum(jnp.exp(logits - best)))) / behaviour.alpha
            else:
                # A reward is a gap between neighbouring values, so other such gaps move about as fast.
                width = TIE_BLUR * blur_of(step_size) * self.coordinates.speeds[: self.unknowns, None]
                policy = softmax(ahead / width + jnp.minimum(successors.log_count, 0)[..., None], 1.0)
                onward = slot_sum(policy * self._q(ahead, behaviour, barred=False))
            leaving = 1 - discount * slot_sum(policy * stays)
            cycles = jnp.log(leaving) + slot_sum(jnp.log(1 - successors.round_trips(discount * policy / leaving)))
            log_prior = self.coordinates.constrain(self._with_rewards(free, onward, behaviour), step_size)[1]
            return (
                log_prior + self._jacobian_power * cycles.sum(0) + self.power * self.likelihood.total(q, behaviour)
            ).sum()

        # The transpose of `expect` is a gather too, where autodiff's would be a scatter.
        by_free, by_ahead = jax.grad(log_density, (0, 1))(free, moves.expect(free[: self.unknowns]))
        by_values = moves.carrier(by_ahead)(jnp.ones_like(by_ahead[0]))
        return unscale((by_free.at[: self.unknowns].add(by_values), jnp.ones_like(log_jacobian)))[0], guess

    def _behaviour(self, free: Position) -> Behaviour:
        """Its reward is not the true one, which choices do not depend on once Q is known."""
        return self.likelihood.behaviour(self.coordinates.prior.constrain(free).values)

    def _q(self, ahead: PerSlot, behaviour: Behaviour, *, barred: bool = True) -> PerSlot:
        q, kernel = ahead if self.likelihood.on == "arrival" else behaviour.discount * ahead, self.likelihood.kernel
        return q + kernel.barred[..., None] if barred and kernel.barred is not None else q

    def _with_rewards(self, free: Position, onward: PerState, behaviour: Behaviour) -> Position:
        return free.at[: self.unknowns].add(-(behaviour.discount if self.likelihood.on == "arrival" else 1) * onward)

    @property
    def _jacobian_power(self) -> Array:
        """0 while eased. The Jacobian's jumps are small beside the climb, but would keep its steps short."""
        return jnp.where(self.coordinates.is_eased, 0, 1)

    def starts(self, seed: Sequence[int], count: int) -> Points:
        """Drawn in towards the prior's middle, so that values spread as rewards do and not 1 / (1 − γ) times as far."""
        theta, rewards = super().starts(seed, count), slice(self.unknowns)
        middle = np.median(self.coordinates.prior.survey().draws[:, rewards], axis=0)
        shrinkage = np.minimum(1, START_SPREAD * (1 - self.likelihood.space.split(theta)["discount"][:, None]))
        theta[:, rewards] = middle + shrinkage * (theta[:, rewards] - middle)
        return theta

    def unconstrain(self, theta: Points) -> Points:
        free = self.coordinates.prior.unconstrain(theta)
        theta = np.hstack([free[:, : self.unknowns], theta[:, self.unknowns :]])
        with jax.enable_x64(True):
            free[:, : self.unknowns] = _values(in_precision(self.likelihood), theta.T).T
        return self.coordinates.scaled(free, theta)

    @property
    def is_blurred(self) -> bool:
        return True

    @property
    def cost(self) -> float:
        return 20.0 * self.successors.state.size + 2 * self.size**2


@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
def _values(likelihood: Likelihood, theta: Position) -> PerState:
    behaviour = likelihood.behaviour(theta)
    values = likelihood.solve(behaviour)[1] + slot_max(likelihood.backup(behaviour).reward)
    return behaviour.reward + behaviour.discount * values if likelihood.on == "arrival" else values
