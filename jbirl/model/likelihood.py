"""The likelihood as a pytree: from θ to the plan, and from the plan to the observations, for all lanes at once.

It holds data only as arrays, so problems of the same shape share their compiled programs.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, ScalarLike

from jbirl.core.sparse import add_up, by_lane
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.mdp.kernel import BARRED, Backup, Kernel, RewardOn, slot_max
from jbirl.mdp.moves import PerLane, PerSlot, PerState
from jbirl.mdp.plan import plan
from jbirl.mdp.reweighted import with_probabilities
from jbirl.model.agents.agent import Agent, logits_everywhere
from jbirl.model.agents.choice_rule import log_of_lapse
from jbirl.model.agents.places import Places
from jbirl.model.agents.world import World
from jbirl.model.dynamics import in_lanes
from jbirl.model.evidence.observations import Behaviour, Observations, in_each_lane
from jbirl.model.parameters.space import ParameterSpace
from jbirl.model.rewards import Gathered, MoveRewards, RewardMap

Theta = Float[Array, "parameters lanes"]
# What an entry of the evidence costs, in multiplications, and what solves are worth, in sweeps.
TERM_COST, DIRECT_SOLVE_SWEEPS, ONE_PASS_SWEEPS = 6, 10_000.0, 4.0
# How much more than the built-in rule a user's code is allowed to magnify an error in the values.
OWN_SHARPNESS = 1000.0


@pytree
class Likelihood:
    """The exact, differentiable log likelihood of θ, however it is computed."""

    space: ParameterSpace
    # How far a solve's error may put the log likelihood out, at the very worst.
    error: ScalarLike = dataclasses.field(default=0.0, kw_only=True)
    # A number and not a flag, so that switching lapses off needs no second compilation.
    lapse_scale: ScalarLike = dataclasses.field(default=1.0, kw_only=True)

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        """The log likelihood less `baseline`, and a guess from which the next solve starts."""
        raise NotImplementedError

    @property
    def observations(self) -> Any:
        raise NotImplementedError

    @property
    def cost(self) -> float:
        """Roughly the multiplications in one lane's value."""
        raise NotImplementedError

    @property
    def memory(self) -> int:
        """Roughly the numbers that one lane works in."""
        raise NotImplementedError

    @property
    def baseline(self) -> Any:
        return 0.0

    @property
    def unknowns(self) -> int:
        """The length of a guess."""
        return 1

    @property
    def may_be_zero(self) -> bool:
        """Whether some θ make values infinite."""
        return False

    @property
    def lanes(self) -> int:
        """How many lanes one CPU core computes for little more than the cost of one."""
        return 1


class Plan(NamedTuple):
    q: PerSlot
    """Less a number at each state."""
    guess: PerState
    """The values less the best immediate reward, which moves less with θ than values do."""
    infinite: Bool[Array, "states lanes"] | None


@pytree
class WorldLikelihood(Likelihood):
    """Of observations in one world, which is solved once for each kind of plan that they read."""

    kernel: Kernel
    reward_map: RewardMap
    evidence: tuple[Observations, ...]
    # The multiplications in one sweep, and the sweeps that one solve is worth.
    sweep_cost: float
    solve_sweeps: float
    on: RewardOn = static()
    soft: bool = static()
    # None stands for a planner, whose Q is read straight from the kernel's slots.
    agent: Agent | None = static()
    places: Places | None = static()
    # Where values can be infinite, the states that the data can reach. An infinite value there has likelihood 0.
    reached: Bool[AnyArray, " states"] | None = None
    # Where the world has parameters, each transition's probability. The kernel is then a numbered one.
    probabilities: Gathered | None = None
    move_rewards: MoveRewards | None = None

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        shown, is_ruled_out, guess = self.solved(theta, guess)
        total = add_up(kind.total(*own) for kind, own in zip(self.evidence, shown, strict=True))
        return jnp.where(is_ruled_out, -jnp.inf, total), guess

    def solved(
        self, theta: Theta, guess: PerState | None
    ) -> tuple[list[tuple[Any, Behaviour]], Bool[AnyArray, " lanes"], PerState]:
        """What each kind of evidence is given, whether the data can reach an infinite value, and the next guess."""
        behaviour = self.behaviour(theta)
        plans = {soft: self.solve(behaviour, soft, guess if soft == self.plans[-1] else None) for soft in self.plans}
        is_ruled_out: AnyArray = np.zeros(theta.shape[-1], bool)
        for _, _, infinite in plans.values():
            if infinite is not None and self.reached is not None:
                is_ruled_out = is_ruled_out | (infinite & by_lane(self.reached, 1)).any(0)
        shown = [self.shown_to(kind, plans, behaviour) for kind in self.evidence]
        return shown, is_ruled_out, plans[self.plans[-1]].guess if plans else jnp.zeros_like(behaviour.alpha)[None]

    def shown(self, behaviour: Behaviour) -> list[tuple[Any, Behaviour]]:
        """What each kind of evidence is given. It is NaN where the solve failed, or a value is infinite."""
        plans = {}
        for soft in self.plans:
            q, guess, infinite = self.solve(behaviour, soft, None)
            plans[soft] = Plan(q if infinite is None else jnp.where(infinite, jnp.nan, q), guess, infinite)
        return [self.shown_to(kind, plans, behaviour) for kind in self.evidence]

    def shown_to(self, kind: Observations, plans: dict[bool, Plan], behaviour: Behaviour) -> tuple[Any, Behaviour]:
        own = None if (soft := self._plan_of(kind)) is None else plans[soft]
        if kind.sees_world:
            return self._world(own, behaviour), behaviour
        if kind.reads != "agent" or self.agent is None or self.places is None:
            return own and own.q, behaviour
        logits = in_each_lane(logits_everywhere, self.agent, self._world(own, behaviour), behaviour)
        action = self.places.action_in_slot
        in_slots = jnp.where((action >= 0)[..., None], logits[np.arange(len(logits)), action], BARRED)
        return in_slots, behaviour._replace(alpha=jnp.ones_like(behaviour.alpha))

    def behaviour(self, theta: Theta) -> Behaviour:
        def in_slots(reward: Array) -> Array:
            return jnp.asarray(self.kernel.to_slots(reward) if self.on == "pair" else reward, theta.dtype)

        parts, moves = self.space.split(theta, axis=0), self.move_rewards
        probabilities = None if self.probabilities is None else in_lanes(self.probabilities, parts["world"])
        paid = None if moves is None else moves(parts["reward"])
        if moves is None or paid is None or probabilities is None:
            reward = jax.vmap(lambda weights: in_slots(self.reward_map(weights)), -1, -1)(parts["reward"])
        else:
            reward = jax.vmap(lambda terms: in_slots(moves.expected(terms)), -1, -1)(probabilities * paid)
        log_lapse = log_of_lapse(parts["lapse"] * self.lapse_scale) if "lapse" in self.space else None
        others = {name: parts[name] for name in self.space.settings if name not in ("alpha", "lapse", "discount")}
        weighed = () if self.agent is None else self.agent.weighed
        weights = dict(zip(weighed, parts["reward"][-len(weighed) :], strict=True)) if weighed else None
        return Behaviour(reward, parts["alpha"], log_lapse, parts["discount"], others, probabilities, paid, weights)

    def backup(self, behaviour: Behaviour, soft: bool) -> Backup:
        kernel = (
            self.kernel if behaviour.probabilities is None else with_probabilities(self.kernel, behaviour.probabilities)
        )
        reward = kernel.slot_rewards(behaviour.reward, self.on)
        return Backup(kernel, reward, behaviour.discount, behaviour.alpha if soft else None)

    def solve(self, behaviour: Behaviour, soft: bool, guess: PerState | None) -> Plan:
        backup = self.backup(behaviour, soft)
        immediate = slot_max(backup.reward)
        # A logit is out by at most twice α times the values' error. No logit can tell an error below rounding.
        error = self.error / (2 * self.observations + 1) / (1 if self.places is None else OWN_SHARPNESS)
        sharpness = functools.reduce(jnp.maximum, [kind.sharpness(behaviour) for kind in self.evidence])
        tolerance = (jnp.finfo(immediate.dtype).eps + error) / sharpness
        point = plan(backup, immediate if guess is None else guess + immediate, (1 - behaviour.discount) * tolerance)
        # Sweeps that run to their limit have reached rounding, and rejecting their result would bias the chains.
        solved = point.converged if self.kernel.solves_directly else jnp.isfinite(point.residual)
        solved &= behaviour.discount <= 1 if self.kernel.solver.is_exact else behaviour.discount < 1
        q = backup.relative_q(point.values + jnp.where(solved, 0, jnp.nan))
        return Plan(q, point.values - immediate, None if point.ending is None else point.ending.infinite)

    def _world(self, planned: Plan | None, behaviour: Behaviour) -> World:
        assert self.places is not None
        paid, slot = self.backup(behaviour, self.soft).reward, self.places.slot

        def by_action(slots: PerSlot) -> Float[Array, "places actions lanes"]:
            rows = np.arange(len(slot))[:, None]
            return jnp.where((slot >= 0)[..., None], slots[slot.clip(0, len(slots) - 1), rows], 0)

        solved = None
        if planned is not None:
            shared = paid if len(paid) == 1 else 0
            solved = by_action(planned.q + shared), planned.guess + slot_max(paid) + 0 * planned.q[0]
        final = behaviour.reward if self.on == "occupying" else jnp.zeros_like(paid[0])
        moves = behaviour.reward if self.on == "arrival" else None, behaviour.move_rewards, behaviour.probabilities
        return World(
            self.places, by_action(paid), final, behaviour.discount, solved, *moves, behaviour.outcome_weights or {}
        )

    @property
    def plans(self) -> list[bool]:
        """For each solve that the evidence needs, whether it is soft."""
        return sorted({soft for kind in self.evidence if (soft := self._plan_of(kind)) is not None}, reverse=True)

    def _plan_of(self, kind: Observations) -> bool | None:
        if kind.reads is None or (kind.reads == "agent" and self.agent is not None and not self.agent.plans):
            return None
        return self.soft and kind.reads != "optimum"

    @property
    def baseline(self) -> Any:
        return sum((kind.counts * kind.baseline).sum() for kind in self.evidence)

    @property
    def observations(self) -> Any:
        return sum(kind.counts.sum() for kind in self.evidence)

    @property
    def unknowns(self) -> int:
        return self.kernel.states if self.plans else 1

    @property
    def may_be_zero(self) -> bool:
        return self.reached is not None

    @property
    def terms(self) -> int:
        """Roughly the multiplications that the evidence takes, once the world is solved."""
        return sum(np.size(leaf) for leaf in jax.tree.leaves(self.evidence))

    @property
    def cost(self) -> float:
        return float(
            max(self.sweep_cost, self.sweep_cost * self.solve_sweeps * len(self.plans) + TERM_COST * self.terms)
        )

    @property
    def memory(self) -> int:
        return 4 * self.terms + 30 * self.kernel.states + 2 * sum(map(np.size, jax.tree.leaves(self.kernel.solver)))

    @property
    def lanes(self) -> int:
        # A direct solve gains nothing from lanes.
        if self.kernel.solves_directly and self.plans:
            return 1
        return 32 if self.kernel.states <= 256 else 16


def solve_sweeps(kernel: Kernel, discount: float) -> float:
    if kernel.sweeps:
        return 10 / (1 - discount)
    return DIRECT_SOLVE_SWEEPS if kernel.solves_directly else ONE_PASS_SWEEPS


@jax.jit
def log_probabilities_at(likelihood: WorldLikelihood, theta: Theta) -> tuple[Float[Array, "*observations lanes"], ...]:
    """Of each kind of evidence."""
    shown = likelihood.shown(likelihood.behaviour(theta))
    return tuple(kind.log_probabilities(*own) for kind, own in zip(likelihood.evidence, shown, strict=True))
