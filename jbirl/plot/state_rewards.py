"""The posterior of the reward as one number a state, which is what a map can show."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import uniform_policy
from jbirl.model.rewards import Features

# Enough draws of a reward function for its colours, within a bounded memory.
MAX_FUNCTION_DRAWS, MAX_FUNCTION_VALUES = 4000, 2**24

RewardTable = Float[np.ndarray, " states"] | Float[np.ndarray, "states actions"]


class RewardMoments(NamedTuple):
    mean: RewardTable
    sd: Float[np.ndarray, " states"]
    """The sd of the reward as `by_state` gives it."""


def reward_moments(posterior: Posterior) -> RewardMoments:
    problem = posterior.require_problem()
    mdp, count = problem.mdp, len(problem.reward_parameters)
    if problem.reward is None:
        return RewardMoments(posterior.mean[:count], posterior.sd[:count])
    weights = posterior.flat_draws[:, :count]
    if isinstance(problem.reward, Features):
        centred = weights - posterior.mean[:count]
        covariance = centred.T @ centred / max(len(centred) - 1, 1)
        features = by_state(mdp, problem.reward.values, on_pairs=problem.reward_on == "pair")
        variance = ((features @ covariance) * features).sum(axis=1)
        return RewardMoments(problem.reward.values @ posterior.mean[:count], np.sqrt(np.maximum(variance, 0)))
    most = min(MAX_FUNCTION_DRAWS, max(64, MAX_FUNCTION_VALUES // mdp.legal.size))
    chosen = np.linspace(0, len(weights) - 1, min(most, len(weights))).astype(int)
    rewards = np.asarray(jax.jit(jax.vmap(problem.reward, out_axes=-1))(weights[chosen]), float)
    spread = by_state(mdp, rewards, on_pairs=problem.reward_on == "pair").std(axis=-1)
    return RewardMoments(rewards.mean(axis=-1), spread)


def by_state(mdp: MDP, table: Float[np.ndarray, "states *rest"], *, on_pairs: bool) -> Float[np.ndarray, "states ..."]:
    """A table on pairs, averaged over each state's legal actions. One on states stays as it is."""
    if not on_pairs:
        return table
    legal = mdp.legal.reshape(mdp.legal.shape + (1,) * (table.ndim - 2))
    return np.einsum("sa,sa...->s...", uniform_policy(mdp), np.where(legal, table, 0))


def true_parameters(posterior: Posterior, truth: ArrayLike) -> Float[np.ndarray, " parameters"]:
    """A value for every parameter, with NaN for the expert's if `truth` leaves them out."""
    values, total = np.asarray(truth, float), len(posterior.parameters)
    count = total - len(posterior.expert_parameters)
    if values.shape not in ((count,), (total,)):
        raise InputError(f"expected the true values of {count} parameters, got the shape {values.shape}")
    return np.concatenate([values, np.full(total - len(values), np.nan)])
