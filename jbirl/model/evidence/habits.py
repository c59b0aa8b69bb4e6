"""Choices under a habit, as evidence: `repeat` is added to the logit of the action that the episode took last."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.errors import InputError
from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import AnyArray, pytree
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.tallies import Indices
from jbirl.mdp.kernel import BARRED, slot_of
from jbirl.mdp.moves import PerSlot
from jbirl.model.agents.choice_rule import log_choices
from jbirl.model.evidence.choices import log_uniform_of
from jbirl.model.evidence.observations import Behaviour, Observations
from jbirl.model.evidence.unseen_actions import Chances, columns_of_slots


@pytree
class HabitualChoices(Observations):
    """An observation for each slot of each distinct state and last action."""

    state: Int[AnyArray, " rows"]
    is_repeat: Bool[AnyArray, "slots rows"]
    log_uniform: Float[AnyArray, " rows"]

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "slots rows lanes"]:
        return _with_habit(q[:, self.state], self.is_repeat, behaviour, self.log_uniform)


@pytree
class HiddenHabits(Observations):
    """Runs of decisions in which some action was not seen, so that the last one is known only in probability.

    An observation for each decision, given those before it (the forward algorithm). Runs lie end to end in rows.
    """

    state: Int[AnyArray, "steps rows"]
    log_uniform: Float[AnyArray, "steps rows"]
    chances: Chances
    # Whether each slot repeats the action in each slot of the decision before. A run's first has only one of those.
    is_repeat: Bool[AnyArray, "slots before steps rows"]
    goes_on: Bool[AnyArray, "steps rows"]

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "steps rows lanes"]:
        first = jnp.where(jnp.arange(len(q)) == 0, 0.0, BARRED)[:, None, None]

        def advance(log_last: Array, step: Any) -> tuple[Array, Array]:
            state, log_uniform, log_chances, is_repeat, goes_on = step
            given_last = jax.vmap(_with_habit, (None, 1, None, None))(q[:, state], is_repeat, behaviour, log_uniform)
            log_last = jnp.where(goes_on[:, None], log_last, first)
            joint = jax.nn.logsumexp(log_last[:, None] + given_last, axis=0) + log_chances
            total = jax.nn.logsumexp(joint, axis=0)
            return jnp.maximum(joint - total, BARRED), total

        chances, is_repeat = jnp.moveaxis(self.chances(behaviour), 1, 0), jnp.moveaxis(self.is_repeat, 2, 0)
        steps = self.state, self.log_uniform, chances, is_repeat, self.goes_on
        return jax.lax.scan(advance, jnp.zeros_like(q[:, self.state[0]]), steps)[1]


def _with_habit(q: PerSlot, is_repeat: AnyArray, behaviour: Behaviour, log_uniform: AnyArray) -> PerSlot:
    habit = jnp.where(is_repeat[..., None], behaviour.settings["repeat"], 0)
    return log_choices(q, behaviour.alpha, behaviour.log_lapse, log_uniform[:, None], habit)


def require_order(demos: Any) -> None:
    if demos.n_decisions and demos.table.count is not None:
        raise InputError("repeat needs each episode's decisions in order, which counts do not have")


def habit_evidence(demos: Demonstrations, *, are_inferred: bool) -> tuple[tuple[Observations, ...], Indices]:
    """And where each of `demos.steps` is among all their observations, flattened and joined."""
    mdp, order = demos.mdp, np.argsort(demos.steps.episode, kind="stable")
    episode, state, action, next_state = (part[order] for part in demos.steps)
    follows, name = np.diff(episode, prepend=-1) == 0, mdp.action_at(state, action)
    last, is_hidden = np.where(follows, np.roll(name, 1), UNSEEN), follows & np.roll(action == UNSEEN, 1)
    names = mdp.action_at(state, columns_of_slots(mdp, state))
    is_repeat, log_uniform = (names == last) & (names >= 0), log_uniform_of(mdp)[state]
    in_runs, observation = is_hidden | (action == UNSEEN), np.empty(len(order), np.int64)

    plain = np.flatnonzero(~in_runs)
    context = state[plain].astype(np.int64) * (len(names) + 1) + (1 + np.arange(len(names))) @ is_repeat[:, plain]
    _, first, row = np.unique(context, return_index=True, return_inverse=True)
    first, rows = (plain[first], len(first)) if len(plain) else (np.zeros(1, int), 1)
    observation[order[plain]] = slot_of(mdp.legal)[state[plain], action[plain]] * rows + row
    counts = np.bincount(observation[order[plain]], minlength=len(names) * rows).reshape(-1, rows).astype(float)
    baseline = np.log(np.where(counts > 0, counts / np.maximum(counts.sum(axis=0), 1), 1))
    evidence = HabitualChoices(counts, baseline, state[first], is_repeat[:, first], log_uniform[first])
    if not len(hidden := np.flatnonzero(in_runs)):
        return (evidence,), observation

    run = np.cumsum(~is_hidden[hidden]) - 1
    lengths = np.bincount(run)
    row = ((np.cumsum(lengths) - lengths) // lengths.max())[run]
    step = rank_in_group(row)
    table, counted = np.full((step.max() + 1, row.max() + 1), hidden[0]), np.zeros((step.max() + 1, row.max() + 1))
    table[step, row], counted[step, row] = hidden, 1
    observation[order[hidden]] = counts.size + step * table.shape[1] + row
    chances = Chances.of(
        mdp, state[table].ravel(), action[table].ravel(), next_state[table].ravel(), are_inferred=are_inferred
    )
    repeats = np.where(is_hidden[table], names[:, None, table] == names[None, :, table - 1], is_repeat[:, None, table])
    chances = jax.tree.map(lambda part: part.reshape(-1, *table.shape), chances)
    runs = HiddenHabits(counted, 0 * counted, state[table], log_uniform[table], chances, repeats, is_hidden[table])
    return (evidence, runs), observation
