"""The expert's choices, averaged over the posterior."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.analysis.batches import ChunkQ, Draws, chunks, solve_chunk
from jbirl.analysis.scenarios import Scenarios
from jbirl.inference.posterior import Posterior
from jbirl.mdp.policies import choice_policy
from jbirl.model.problem import Problem


class MeanChoices(NamedTuple):
    policy: Float[np.ndarray, "states actions"]
    entropy: Float[np.ndarray, " states"]
    """The mean over draws of the entropy of one draw's choice, in bits."""


def mean_choices(posterior: Posterior) -> MeanChoices:
    scenarios, draws = Scenarios.of(posterior), posterior.flat_draws
    problem, mdp = scenarios.problem, scenarios.mdp
    policy, entropy = np.zeros(mdp.legal.shape), np.zeros(mdp.n_states)
    with jax.enable_x64(True):
        for chunk, count in chunks(mdp, draws):
            alpha, lapse = _setting(problem, "alpha", chunk), _setting(problem, "lapse", chunk)
            softness = alpha if problem.expert.soft else None
            q = solve_chunk(mdp, scenarios.rewards(chunk), problem.reward_on, softness)
            sums = jax.device_get(_sums(q, alpha, lapse, count))
            policy += sums[0]
            entropy += sums[1]
    return MeanChoices(policy / len(draws), entropy / len(draws))


def _setting(problem: Problem, name: str, draws: Draws) -> Float[np.ndarray, " draws"]:
    if name in problem.expert_parameters:
        return draws[:, len(problem.reward_parameters) + problem.expert_parameters.index(name)]
    return np.full(len(draws), problem.expert.number(name))


@jax.jit
def _sums(
    q: ChunkQ, alpha: Float[Array, " chunk"], lapse: Float[Array, " chunk"], count: int
) -> tuple[Float[Array, "states actions"], Float[Array, " states"]]:
    policy = jax.vmap(choice_policy)(q, alpha, lapse)
    counted = (jnp.arange(len(q)) < count).astype(q.dtype)
    entropy = -policy * jnp.log2(jnp.where(policy > 0, policy, 1))
    return jnp.tensordot(counted, policy, 1), jnp.tensordot(counted, entropy, 1).sum(axis=-1)
