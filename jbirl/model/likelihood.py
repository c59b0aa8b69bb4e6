"""The likelihood as a pytree: from θ to the expert's plan, and from the plan to the evidence, for all lanes at once.

It holds no labels, and data only as arrays, so problems of the same shape share their compiled programs.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, ScalarLike

from jbirl.mdp.kernel import BARRED, Backup, Kernel, RewardOn, slot_max
from jbirl.mdp.moves import PerLane, PerSlot, PerState
from jbirl.mdp.plan import plan
from jbirl.model.evidence import Behaviour, Evidence
from jbirl.model.parameters import ParameterSpace
from jbirl.model.rewards import RewardMap
from jbirl.sparse import add_up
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
        return self.kernel.states

    @property
    def may_be_zero(self) -> bool:
        return self.reached is not None

    @property
    def turns(self) -> int:
        """How many times one evaluation solves the kernel's world."""
        return 1

    def behaviour(self, theta: Theta) -> Behaviour:
        def reward_of(weights: Float[Array, " weights"]) -> Array:
            reward = jnp.asarray(self.reward_map(weights), theta.dtype)
            return jnp.asarray(self.kernel.to_slots(reward)) if self.on == "pair" else reward

        parts, log_lapse = self.space.split(theta, axis=0), None
        if "lapse" in self.space:
            lapse = parts["lapse"] * self.lapse_scale
            log_lapse = jnp.where(lapse > 0, jnp.log(jnp.where(lapse > 0, lapse, 1)), BARRED)
        return Behaviour(jax.vmap(reward_of, -1, -1)(parts["reward"]), parts["alpha"], log_lapse, parts["discount"])

    def backup(self, behaviour: Behaviour) -> Backup:
        reward = self.kernel.slot_rewards(behaviour.reward, self.on)
        return Backup(self.kernel, reward, behaviour.discount, behaviour.alpha if self.soft else None)

    def solve(self, behaviour: Behaviour, guess: PerState | None = None) -> tuple[PerSlot, PerState]:
        """Q less a number at each state, or NaN where the solve failed or the value is infinite; and a new guess."""
        q, guess, infinite = self._solve(behaviour, guess)
        return (q if infinite is None else jnp.where(infinite, jnp.nan, q)), guess

    def _solve(self, behaviour: Behaviour, guess: PerState | None) -> tuple[PerSlot, PerState, Array | None]:
        """Also the states whose values are infinite, where Q means nothing."""
        backup = self.backup(behaviour)
        immediate = slot_max(backup.reward)
        # A logit is out by at most twice α times the values' error. No logit can tell an error below rounding.
        in_logits = jnp.finfo(immediate.dtype).eps + self.error / (2 * self.observations + 1)
        start, tolerance = immediate if guess is None else guess + immediate, in_logits / behaviour.alpha
        point = plan(backup, start, (1 - behaviour.discount) * tolerance)
        # Sweeps that run to their limit have reached rounding, and rejecting their result would bias the chains.
        solved = point.converged if self.kernel.solves_directly else jnp.isfinite(point.residual)
        solved &= behaviour.discount <= 1 if self.kernel.solver.is_exact else behaviour.discount < 1
        q = backup.relative_q(point.values + jnp.where(solved, 0, jnp.nan))
        return q, point.values - immediate, None if point.ending is None else point.ending.infinite

    def total(self, q: PerSlot, behaviour: Behaviour) -> PerLane:
        """The log likelihood less `baseline`."""
        return add_up(kind.total(q, behaviour) for kind in self.evidence)

    def gradient(self, q: PerSlot, behaviour: Behaviour) -> tuple[PerSlot, Behaviour]:
        """Of `total`."""
        return jax.tree.map(lambda *parts: add_up(parts), *(kind.gradient(q, behaviour) for kind in self.evidence))

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        """The exact, differentiable log likelihood less `baseline`, and a new guess."""
        behaviour = self.behaviour(theta)
        q, guess, infinite = self._solve(behaviour, guess)
        total = self.total(q, behaviour)
        if infinite is not None and self.reached is not None:
            total = jnp.where((infinite & self.reached[:, None]).any(0), -jnp.inf, total)
        return total, guess
