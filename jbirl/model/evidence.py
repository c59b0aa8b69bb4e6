"""What the likelihood asks of a kind of evidence: the log probability of each observation, given the expert."""

from __future__ import annotations

from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jbirl.mdp.moves import PerLane, PerSlot, PerState
from jbirl.tracing import AnyArray, pytree


class Behaviour(NamedTuple):
    """What the expert's choices depend on, in each lane. What a model does not have is None."""

    reward: PerState | PerSlot
    alpha: PerLane
    log_lapse: PerLane | None
    discount: PerLane
    repeat: PerLane | None = None
    judge_alpha: PerLane | None = None
    probabilities: Float[Array, "transitions lanes"] | None = None
    move_rewards: Float[Array, "transitions lanes"] | None = None


@pytree
class Evidence:
    """Distinct observations. A subclass gives their `log_probabilities`, and ordinary autodiff does the rest.

    The `q` that it is given may be off by one number at each state.
    """

    # Whose Q it needs: the expert's, that of the hard optimum, or none, in which case nothing is solved for it.
    reads: ClassVar[Literal["expert", "optimum"] | None] = "expert"

    counts: Float[AnyArray, "*observations"]
    # Taken off each log probability, so that the sum stays small enough for float32 to resolve differences in it.
    baseline: Float[AnyArray, "*observations"]

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "*observations lanes"]:
        raise NotImplementedError

    def sharpness(self, behaviour: Behaviour) -> PerLane:
        """Half the most that a log probability moves with an error in the values."""
        return behaviour.alpha

    def total(self, q: PerSlot, behaviour: Behaviour) -> PerLane:
        """The log likelihood, less that of the baseline."""
        counts, excess = self.counts[..., None], self.log_probabilities(q, behaviour) - self.baseline[..., None]
        terms = jnp.where(counts > 0, counts * excess, 0)
        return terms.reshape(-1, terms.shape[-1]).sum(0)

    def gradient(self, q: PerSlot, behaviour: Behaviour) -> tuple[PerSlot, Behaviour]:
        """Of `total`. A subclass may give it in a form that compiles to faster code."""
        return jax.grad(lambda *arguments: self.total(*arguments).sum(), (0, 1))(q, behaviour)
