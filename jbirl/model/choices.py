"""Counted choices as evidence: π(a | s) = (1 − lapse) · softmax(α·Q(s, ·)) + lapse / |A(s)|."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jbirl.mdp.kernel import log_softmax, slot_max, slot_sum, softmax
from jbirl.mdp.mdp import MDP
from jbirl.mdp.moves import PerLane, PerSlot
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.evidence import Behaviour, Evidence
from jbirl.tracing import AnyArray, pytree


@pytree
class Choices(Evidence):
    """An observation for each slot of each state, so that other counts need no other program."""

    log_uniform: Float[AnyArray, " states"]

    @staticmethod
    def of(mdp: MDP, demos: Demonstrations) -> Choices:
        counts = np.asarray(mdp.kernel.to_slots(demos.counts.astype(float)))
        frequencies = np.where(counts > 0, counts / np.maximum(counts.sum(0), 1), 1.0)
        return Choices(counts, np.log(frequencies), log_uniform_of(mdp))

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> PerSlot:
        return log_choices(q, behaviour, self.log_uniform)

    def gradient(self, q: PerSlot, behaviour: Behaviour) -> tuple[PerSlot, Behaviour]:
        alpha, log_lapse = behaviour.alpha, behaviour.log_lapse
        deliberate, by_lapse = jnp.asarray(self.counts)[..., None], None
        if log_lapse is not None:
            on_purpose, by_chance = _routes(q, alpha, log_lapse, self.log_uniform)
            lapsed = deliberate * jax.nn.sigmoid(by_chance - on_purpose)
            deliberate = deliberate - lapsed
            by_lapse = (lapsed - deliberate / jnp.expm1(-log_lapse)).sum((0, 1))
        by_logit = deliberate - softmax(q, alpha) * slot_sum(deliberate)
        by_alpha = (by_logit * (q - slot_max(q))).sum((0, 1))
        return alpha * by_logit, jax.tree.map(jnp.zeros_like, behaviour)._replace(alpha=by_alpha, log_lapse=by_lapse)


def log_uniform_of(mdp: MDP) -> Float[np.ndarray, " states"]:
    return -np.log(np.maximum(mdp.legal.sum(axis=1), 1))


def log_choices(q: PerSlot, behaviour: Behaviour, log_uniform: Float[AnyArray, " states"]) -> PerSlot:
    if behaviour.log_lapse is None:
        return log_softmax(q, behaviour.alpha)
    return jnp.logaddexp(*_routes(q, behaviour.alpha, behaviour.log_lapse, log_uniform))


def _routes(q: PerSlot, alpha: PerLane, log_lapse: PerLane, log_uniform: AnyArray) -> tuple[PerSlot, PerSlot]:
    """The log probability of making each choice on purpose, and by a lapse."""
    return jnp.log(-jnp.expm1(log_lapse)) + log_softmax(q, alpha), log_lapse + log_uniform[:, None]
