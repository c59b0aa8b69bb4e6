"""Refuse, before any sampling, the decisions that an agent of the user's own could never make."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from jbirl.core.tracing import in_precision
from jbirl.core.wording import option
from jbirl.mdp.kernel import BARRED
from jbirl.model.agents.planners import EXPERTS
from jbirl.model.likelihood import log_probabilities_at
from jbirl.model.model import Model

PROBES, VALUES_AT_ONCE = 32, 2**23


def require_possible(model: Model) -> None:
    """A decision is impossible if it is under each of some draws from the prior."""
    agent, demos = model.expert, model.demos
    if agent.is_planner or type(agent) in EXPERTS.values() or not (demos.n_decisions and demos.has_all_actions):
        return
    world = model.in_one_world
    sequences, position = world.sequences_of(world.decisions)
    count = int(np.clip(VALUES_AT_ONCE // (sequences.counts.size * len(world.places.actions)), 4, PROBES))
    likelihood = dataclasses.replace(world.plain_likelihood, evidence=(sequences,))
    with jax.enable_x64(True):
        (table,) = log_probabilities_at(in_precision(likelihood), world.joint_prior.survey().draws[:count].T)
        logs = np.asarray(table).reshape(sequences.counts.size, -1)[position]
    origin = world.decisions.origin
    # For one that plans, NaN may only mean that these draws have infinite values.
    origin.refuse(np.isnan(logs).all(axis=1) & (not agent.plans), f"the logits of {agent.name} are not numbers (NaN)")
    cause = f"{agent.name} gives this action a logit of -inf; allow for slips with {option('lapse', 'beta:1,9,0,1')}"
    origin.refuse((logs < BARRED / 2).all(axis=1), cause)
