"""Counted choices of an agent whose logits depend on the state alone."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jbirl.core.tracing import AnyArray, pytree
from jbirl.data.demonstrations import Demonstrations
from jbirl.mdp.kernel import log_sum, slot_max, slot_sum
from jbirl.mdp.mdp import MDP
from jbirl.mdp.moves import PerLane, PerSlot, PerState
from jbirl.model.agents.choice_rule import log_choices
from jbirl.model.evidence.observations import Behaviour, Observations


@pytree
class Choices(Observations):
    """An observation for each slot of each state, so that other counts need no other program."""

    log_uniform: Float[AnyArray, " states"]

    @staticmethod
    def of(mdp: MDP, demos: Demonstrations) -> Choices:
        counts = np.asarray(mdp.kernel.to_slots(demos.counts.astype(float)))
        frequencies = np.where(counts > 0, counts / np.maximum(counts.sum(0), 1), 1.0)
        return Choices(counts, np.log(frequencies), log_uniform_of(mdp))

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> PerSlot:
        return log_choices(q, behaviour.alpha, behaviour.log_lapse, self.log_uniform[:, None])

    def total(self, q: PerSlot, behaviour: Behaviour) -> PerLane:
        return self.by_state(q, behaviour).sum(0) if behaviour.log_lapse is None else super().total(q, behaviour)

    def by_state(self, q: PerSlot, behaviour: Behaviour) -> PerState:
        """Without lapses a state's choices share one normaliser, which XLA would otherwise compute for each."""
        counts, logits = jnp.asarray(self.counts)[..., None], behaviour.alpha * (q - slot_max(q))
        visits, baseline = slot_sum(counts), slot_sum(counts * self.baseline[..., None])
        return jnp.where(visits > 0, slot_sum(counts * logits) - visits * log_sum(logits) - baseline, 0)


def log_uniform_of(mdp: MDP) -> Float[np.ndarray, " states"]:
    return -np.log(np.maximum(mdp.legal.sum(axis=1), 1))
