"""The likelihood as a pytree: from θ to the expert's plan, and from the plan to the evidence, for all lanes at once.

It holds no labels, and data only as arrays, so problems of the same shape share their compiled programs.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, ScalarLike

from jbirl.mdp.kernel import BARRED, Backup, Kernel, RewardOn, slot_max
from jbirl.mdp.moves import PerLane, PerSlot, PerState
from jbirl.mdp.plan import plan
from jbirl.mdp.reweighted import with_probabilities
from jbirl.model.dynamics import in_lanes
from jbirl.model.evidence import Behaviour, Evidence
from jbirl.model.parameters import ParameterSpace
from jbirl.model.rewards import Gathered, MoveRewards, RewardMap
from jbirl.sparse import add_up, by_lane
from jbirl.tracing import AnyArray, pytree, static

Theta = Float[Array, "parameters lanes"]


@pytree
class Likelihood:
    """Solves start from a `guess`: values less the best immediate reward, which moves less with θ than values do."""

    kernel: Kernel
    space: ParameterSpace
    reward_map: RewardMap
    evidence: tuple[Evidence, ...]
    on: RewardOn = static()
    soft: bool = static()
    # How far a solve's error may put the log likelihood out, at the very worst.
    error: ScalarLike = 0.0
    # A number and not a flag, so that switching lapses off needs no second compilation.
    lapse_scale: ScalarLike = 1.0
    # Where values can be infinite, the states that the data can reach. An infinite value there has likelihood 0.
    reached: Bool[AnyArray, " states"] | None = None
    # Where the world has parameters, each transition's probability. The kernel is then a numbered one.
    probabilities: Gathered | None = None
    move_rewards: MoveRewards | None = None

    @property
    def baseline(self) -> Float[Array | np.ndarray, ""]:
        """What `total` is measured from."""
        return sum((kind.counts * kind.baseline).sum() for kind in self.evidence)  # type: ignore[return-value]

    @property
    def observations(self) -> Float[Array | np.ndarray, ""]:
        return sum(kind.counts.sum() for kind in self.evidence)  # type: ignore[return-value]

    @property
    def unknowns(self) -> int:
        """The length of a guess."""
        return self.kernel.states if self.plans else 1

    @property
    def plans(self) -> list[bool]:
        """For each solve that the evidence needs, whether it is soft."""
        return sorted({soft for kind in self.evidence if (soft := self._plan_of(kind)) is not None}, reverse=True)

    def _plan_of(self, kind: Evidence) -> bool | None:
        return None if kind.reads is None else self.soft and kind.reads == "expert"

    @property
    def terms(self) -> int:
        """Roughly the multiplications that the evidence takes, once the world is solved."""
        return sum(np.size(leaf) for leaf in jax.tree.leaves(self.evidence))

    @property
    def may_be_zero(self) -> bool:
        return self.reached is not None

    @property
    def turns(self) -> int:
        """How many times one evaluation solves the kernel's world."""
        return 1

    def behaviour(self, theta: Theta) -> Behaviour:
        def in_slots(reward: Array) -> Array:
            return jnp.asarray(self.kernel.to_slots(reward) if self.on == "pair" else reward, theta.dtype)

        parts, log_lapse, moves = self.space.split(theta, axis=0), None, self.move_rewards
        probabilities = None if self.probabilities is None else in_lanes(self.probabilities, parts["world"])
        paid = None if moves is None else moves(parts["reward"])
        if moves is None or paid is None or probabilities is None:
            reward = jax.vmap(lambda weights: in_slots(self.reward_map(weights)), -1, -1)(parts["reward"])
        else:
            reward = jax.vmap(lambda terms: in_slots(moves.expected(terms)), -1, -1)(probabilities * paid)
        if "lapse" in self.space:
            lapse = parts["lapse"] * self.lapse_scale
            log_lapse = jnp.where(lapse > 0, jnp.log(jnp.where(lapse > 0, lapse, 1)), BARRED)
        repeat, judge_alpha = (parts[name] if name in self.space else None for name in ("repeat", "judge_alpha"))
        return Behaviour(reward, parts["alpha"], log_lapse, parts["discount"], repeat, judge_alpha, probabilities, paid)

    def backup(self, behaviour: Behaviour) -> Backup:
        kernel = (
            self.kernel if behaviour.probabilities is None else with_probabilities(self.kernel, behaviour.probabilities)
        )
        reward = kernel.slot_rewards(behaviour.reward, self.on)
        return Backup(kernel, reward, behaviour.discount, behaviour.alpha if self.soft else None)

    def log_probabilities(self, behaviour: Behaviour) -> list[Float[Array, "*observations lanes"]]:
        """Of each kind of evidence. They are NaN where the solve failed, or a value is infinite."""
        tables: dict[bool | None, Any] = {None: None}
        for soft in self.plans:
            q, _, infinite = dataclasses.replace(self, soft=soft).solve(behaviour, None)
            tables[soft] = q if infinite is None else jnp.where(infinite, jnp.nan, q)
        return [kind.log_probabilities(tables[self._plan_of(kind)], behaviour) for kind in self.evidence]

    def solve(self, behaviour: Behaviour, guess: PerState | None) -> tuple[PerSlot, PerState, Array | None]:
        """Q less a number at each state; a new guess; and the states whose values are infinite, if any can be."""
        backup = self.backup(behaviour)
        immediate = slot_max(backup.reward)
        # A logit is out by at most twice α times the values' error. No logit can tell an error below rounding.
        in_logits = jnp.finfo(immediate.dtype).eps + self.error / (2 * self.observations + 1)
        sharpness = functools.reduce(jnp.maximum, [kind.sharpness(behaviour) for kind in self.evidence])
        start, tolerance = immediate if guess is None else guess + immediate, in_logits / sharpness
        point = plan(backup, start, (1 - behaviour.discount) * tolerance)
        # Sweeps that run to their limit have reached rounding, and rejecting their result would bias the chains.
        solved = point.converged if self.kernel.solves_directly else jnp.isfinite(point.residual)
        solved &= behaviour.discount <= 1 if self.kernel.solver.is_exact else behaviour.discount < 1
        q = backup.relative_q(point.values + jnp.where(solved, 0, jnp.nan))
        return q, point.values - immediate, None if point.ending is None else point.ending.infinite

    def total(self, q: PerSlot, behaviour: Behaviour) -> PerLane:
        """The log likelihood less `baseline`, where all the evidence reads one Q."""
        return add_up(kind.total(q, behaviour) for kind in self.evidence)

    def gradient(self, q: PerSlot, behaviour: Behaviour) -> tuple[PerSlot, Behaviour]:
        """Of `total`."""
        return jax.tree.map(lambda *parts: add_up(parts), *(kind.gradient(q, behaviour) for kind in self.evidence))

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        """The exact, differentiable log likelihood less `baseline`, and a new guess."""
        behaviour = self.behaviour(theta)
        tables: dict[bool | None, Any] = {None: None}
        lost, latest = [], jnp.zeros_like(behaviour.alpha)[None]
        for soft in self.plans:
            start = guess if soft == self.plans[-1] else None
            tables[soft], latest, infinite = dataclasses.replace(self, soft=soft).solve(behaviour, start)
            if infinite is not None and self.reached is not None:
                lost.append((infinite & by_lane(self.reached, 1)).any(0))
        total = add_up(kind.total(tables[self._plan_of(kind)], behaviour) for kind in self.evidence)
        return jnp.where(add_up(lost), -jnp.inf, total) if lost else total, latest


@jax.jit
def log_probabilities_at(likelihood: Likelihood, theta: Theta) -> tuple[Float[Array, "*observations lanes"], ...]:
    """Of each kind of evidence."""
    return tuple(likelihood.log_probabilities(likelihood.behaviour(theta)))
