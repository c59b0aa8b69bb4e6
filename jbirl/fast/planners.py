"""A planner's logits are α·Q, so its evidence can read the kernel's slots, and alike tasks need one solve."""

from __future__ import annotations

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jbirl.core.sparse import add_up
from jbirl.fast.certain import CertainSweeps
from jbirl.fast.ending import SweptFirst
from jbirl.fast.shortcut import ANY_PLANNER, remembered, shortcut
from jbirl.mdp.absorbing import Absorbing
from jbirl.mdp.glued import Glued
from jbirl.mdp.kernel import slot_max, slot_sum, softmax
from jbirl.mdp.moves import PerSlot
from jbirl.mdp.task_table import Positions
from jbirl.model.agents.choice_rule import on_purpose_and_by_chance
from jbirl.model.evidence.choices import Choices
from jbirl.model.evidence.observations import Behaviour, Observations
from jbirl.model.likelihood import WorldLikelihood
from jbirl.model.model import Model

M = TypeVar("M", bound=Model)


@remembered
@shortcut(ANY_PLANNER)
def likelihood(world: Model) -> WorldLikelihood:
    found, mdp = world.likelihood_through(None), world.mdp
    if isinstance(solver := found.kernel.solver, Absorbing) and not found.soft:
        return dataclasses.replace(found, kernel=dataclasses.replace(found.kernel, solver=SweptFirst(**vars(solver))))
    if not (found.kernel.sweeps and not found.soft and mdp.has_certain_moves):
        return found
    return dataclasses.replace(found, kernel=dataclasses.replace(found.kernel, solver=CertainSweeps()))


def world_likelihood(world: Model) -> WorldLikelihood:
    return likelihood(world) or world.plain_likelihood


def twins(model: Model) -> Positions:
    """For each task, the one that is solved for it: itself, or the first of those with no rows of their own."""
    used, twin = model.used, np.arange(len(model.mdp))
    plain = used[~(model.mdp.has_own_rows(used) | model.payments.table.has_own_rows(used))]
    twin[plain] = plain[:1]
    return twin


@remembered
@shortcut(ANY_PLANNER | {"tasks"})
def with_twin_tasks_merged(model: M) -> M | None:
    if not model.has_tasks or len(solved := np.unique((twin := twins(model))[model.used])) == len(model.used):
        return None
    return model.on(Glued.of(model.mdp, solved), None, twin)


def by_q(likelihood: WorldLikelihood, q: PerSlot, behaviour: Behaviour) -> tuple[PerSlot, Behaviour]:
    """The gradient of the log likelihood, where all the evidence reads this one Q."""
    return jax.tree.map(lambda *parts: add_up(parts), *(_of_kind(kind, q, behaviour) for kind in likelihood.evidence))


def _of_kind(kind: Observations, q: PerSlot, behaviour: Behaviour) -> tuple[PerSlot, Behaviour]:
    if not isinstance(kind, Choices):
        return jax.grad(lambda *arguments: kind.total(*arguments).sum(), (0, 1))(q, behaviour)
    # Written out, which XLA fuses into half as many passes as autodiff's.
    alpha, log_lapse = behaviour.alpha, behaviour.log_lapse
    deliberate, by_lapse = jnp.asarray(kind.counts)[..., None], None
    if log_lapse is not None:
        on_purpose, by_chance = on_purpose_and_by_chance(q, alpha, log_lapse, kind.log_uniform[:, None])
        lapsed = deliberate * jax.nn.sigmoid(by_chance - on_purpose)
        deliberate = deliberate - lapsed
        by_lapse = (lapsed - deliberate / jnp.expm1(-log_lapse)).sum((0, 1))
    by_logit = deliberate - softmax(q, alpha) * slot_sum(deliberate)
    by_alpha = (by_logit * (q - slot_max(q))).sum((0, 1))
    return alpha * by_logit, jax.tree.map(jnp.zeros_like, behaviour)._replace(alpha=by_alpha, log_lapse=by_lapse)
