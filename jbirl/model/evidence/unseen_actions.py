"""Moves whose actions were not seen, as evidence: P(s' | s) = Σ π(a | s) P(s' | s, a)."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.sparse import take_rows
from jbirl.core.tracing import AnyArray, pytree
from jbirl.data.tallies import Indices, MoveTally
from jbirl.mdp.kernel import BARRED
from jbirl.mdp.mdp import MDP
from jbirl.mdp.moves import PerSlot
from jbirl.model.agents.choice_rule import log_choices
from jbirl.model.evidence.choices import log_uniform_of
from jbirl.model.evidence.observations import Behaviour, Observations


@pytree
class Chances:
    """The log probability that each slot's action gives what was seen of a decision."""

    logs: Float[AnyArray, "slots *moves"]
    # Where probabilities are inferred, 1 + the position of the one whose log is still to be added, or 0.
    transition: Int[AnyArray, "slots *moves"] | None

    @staticmethod
    def of(mdp: MDP, state: Indices, action: Indices, next_state: Indices, *, are_inferred: bool) -> Chances:
        """A decision whose action was seen says nothing of the probabilities here."""
        column, world = columns_of_slots(mdp, state), mdp.rolled
        found = world.transition_of(state % world.n_states, column.clip(0), next_state % world.n_states)
        found = np.where((column >= 0) & (action < 0), found, -1)
        logs = np.where((found >= 0) | ((column == action) & (action >= 0)), 0.0, BARRED)
        if are_inferred:
            return Chances(logs, found + 1)
        return Chances(logs + np.log(np.append(world.transitions.probability, 1.0)[found]), None)

    def __call__(self, behaviour: Behaviour) -> Float[Array, "slots *moves lanes"]:
        if self.transition is None or behaviour.probabilities is None:
            return jnp.asarray(self.logs)[..., None]
        logs = jnp.pad(jnp.log(behaviour.probabilities), ((1, 0), (0, 0)))
        return take_rows(logs, self.transition) + self.logs[..., None]


def columns_of_slots(mdp: MDP, state: Indices) -> Int[np.ndarray, "slots n"]:
    """The action in each slot of these states, or −1."""
    legal = mdp.legal[state]
    column = np.argsort(~legal, axis=1, kind="stable")[:, : mdp.legal.sum(axis=1).max()]
    return np.where(np.take_along_axis(legal, column, axis=1), column, -1).T


@pytree
class UnseenActions(Observations):
    """An observation for each distinct move."""

    # The states at which there are any, and the position among those of each move's.
    states: Int[AnyArray, " rows"]
    row: Int[AnyArray, " moves"]
    log_uniform: Float[AnyArray, " rows"]
    chances: Chances

    @staticmethod
    def of(tally: MoveTally, *, are_inferred: bool) -> UnseenActions:
        mdp, (row, _), keys = tally.mdp, np.nonzero(tally.counts), tally.keys[tally.counts[tally.possible] > 0]
        chances = Chances.of(mdp, tally.state[row], 0 * row - 1, keys % mdp.n_states, are_inferred=are_inferred)
        counts = tally.counts[tally.counts > 0].astype(float)
        baseline = np.log(counts / tally.counts.sum(axis=1)[row])
        return UnseenActions(counts, baseline, tally.state, row, log_uniform_of(mdp)[tally.state], chances)

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "moves lanes"]:
        log_policy = log_choices(q[:, self.states], behaviour.alpha, behaviour.log_lapse, self.log_uniform[:, None])
        return jax.nn.logsumexp(log_policy[:, self.row] + self.chances(behaviour), axis=0)
