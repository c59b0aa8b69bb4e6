"""Observed moves, as evidence about probabilities that are inferred."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.tracing import pytree
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.mdp.moves import PerSlot
from jbirl.model.evidence.observations import Behaviour, Observations


@pytree
class ObservedMoves(Observations):
    """Where the actions that were seen led: an observation for each transition."""

    reads: ClassVar[None] = None

    @staticmethod
    def of(demos: Demonstrations) -> ObservedMoves:
        """From the demonstrations in the rolled world."""
        mdp, counts = demos.mdp, np.zeros(demos.mdp.transitions.state.shape)
        seen = (demos.steps.action != UNSEEN) & (demos.steps.next_state != UNSEEN)
        found = mdp.transition_of(*(part[seen] for part in demos.steps[1:]))
        counts += np.bincount(found, demos.table.weights[seen], len(counts))
        pair = mdp.listed_moves.pair
        shares = np.where(counts > 0, counts / np.maximum(np.bincount(pair, counts), 1)[pair], 1)
        return ObservedMoves(counts, np.log(shares))

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "transitions lanes"]:
        assert behaviour.probabilities is not None
        return jnp.log(behaviour.probabilities)
