"""The expert's Q under very many draws, by the likelihood's own solver, for which a call costs next to nothing."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.analysis.batches import Draws
from jbirl.core import limits
from jbirl.core.compiling import small_program
from jbirl.core.tracing import in_precision
from jbirl.mdp.kernel import BARRED
from jbirl.mdp.mdp import MDP
from jbirl.mdp.reweighted import numbered_kernel
from jbirl.model.evidence.observations import Observations
from jbirl.model.likelihood import WorldLikelihood
from jbirl.problem import Problem

LOGIT_ERROR = 1e-10


class Planner:
    """`mdp` is the problem's world, unrolled, at the highest discount of any draw."""

    def __init__(self, problem: Problem, mdp: MDP) -> None:
        kernel = mdp.kernel if problem.dynamics is None else numbered_kernel(problem.mdp, mdp.discount)
        parts = {"kernel": kernel, "evidence": (Observations(np.zeros(1), np.zeros(1)),), "error": LOGIT_ERROR}
        with jax.enable_x64(True):
            self._likelihood = jax.device_put(in_precision(dataclasses.replace(problem.world_likelihood, **parts)))  # type: ignore[arg-type]

    def __call__(self, chunk: Draws) -> Float[np.ndarray, "chunk states actions"]:
        """Less a number at each state. Where a value is infinite, so is every Q.

        For an agent with logits of its own, they are those over α.
        """
        with jax.enable_x64(True):
            return np.asarray(_q(self._likelihood, chunk.T))


@small_program
def _q(likelihood: WorldLikelihood, theta: Float[Array, "pooled lanes"]) -> Float[Array, "lanes states actions"]:
    behaviour = likelihood.behaviour(theta)
    if "discount" in likelihood.space.inferred:
        # A draw that was stored in float32 may have been rounded up to 1.
        behaviour = behaviour._replace(discount=jnp.minimum(behaviour.discount, limits.MAX_DISCOUNT))
    ((logits, own),) = likelihood.shown(behaviour)
    q = jnp.where(logits < BARRED / 2, BARRED, logits * (own.alpha / behaviour.alpha))
    q = jnp.where(jnp.isnan(q), jnp.inf, jnp.where(q < BARRED / 2, -jnp.inf, q))
    return jax.vmap(lambda slots: likelihood.kernel.from_slots(slots, -jnp.inf), -1)(q)
