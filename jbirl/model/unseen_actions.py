"""Moves whose actions were not seen, as evidence: P(s' | s) = Σ π(a | s) P(s' | s, a)."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.mdp.kernel import BARRED, slot_of
from jbirl.mdp.moves import PerSlot
from jbirl.model.choices import log_choices
from jbirl.model.evidence import Behaviour, Evidence
from jbirl.model.tallies import MoveTally
from jbirl.tracing import AnyArray, pytree


@pytree
class UnseenActions(Evidence):
    """An observation for each distinct move."""

    # The states at which there are any, and the position among those of each move's.
    states: Int[AnyArray, " rows"]
    row: Int[AnyArray, " moves"]
    log_uniform: Float[AnyArray, " rows"]
    log_chances: Float[AnyArray, "slots moves"]

    @staticmethod
    def of(tally: MoveTally) -> UnseenActions:
        legal, (row, _), chances = tally.mdp.legal, np.nonzero(tally.counts), tally.chances()
        move, action = np.nonzero(chances)
        log_chances = np.full((legal.sum(axis=1).max(), len(row)), BARRED)
        log_chances[slot_of(legal[tally.state])[row[move], action], move] = np.log(chances[move, action])
        counts, log_uniform = tally.counts[tally.counts > 0].astype(float), -np.log(legal[tally.state].sum(axis=1))
        baseline = np.log(counts / tally.counts.sum(axis=1)[row])
        return UnseenActions(counts, baseline, tally.state, row, log_uniform, log_chances)

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "moves lanes"]:
        log_policy = log_choices(q[:, self.states], behaviour, self.log_uniform)
        return jax.nn.logsumexp(log_policy[:, self.row] + self.log_chances[..., None], axis=0)
