"""Where float32 is exact enough."""

from __future__ import annotations

import math

import numpy as np

from jbirl.core.errors import InputError
from jbirl.model.likelihood import WorldLikelihood
from jbirl.model.model import Model
from jbirl.model.parameters.priors import quartile_sd
from jbirl.model.rewards import rewards_on_host

# Bounds on `float32_error`, which errs on the high side.
FLOAT32_IS_EXACT = 0.02
FLOAT32_IS_USABLE = 0.5
REWARDS_SURVEYED = 2**20


def float32_error(model: Model, likelihood: WorldLikelihood, decisions: float) -> float:
    """Roughly how far float32 could put the log density out, for a reward that the prior expects."""
    # A pair's last probability is 1 less the others, which float32 rounds to 0 too soon.
    if model.sections.probabilities:
        return math.inf
    draws, kernel = model.joint_prior.survey().draws, likelihood.kernel
    some = model.space.split(draws[: max(16, REWARDS_SURVEYED // (kernel.states * kernel.actions))])
    rewards = rewards_on_host(model.reward_map, some["reward"])
    logit_sizes = np.maximum(some["alpha"], some["judge_alpha"]) * np.abs(rewards).reshape(len(rewards), -1).max(axis=1)
    logit_size = float(np.median(np.where(np.isnan(logit_sizes), np.inf, logit_sizes)))
    if not math.isfinite(logit_size):
        raise InputError("the reward is not finite for most draws from the prior")
    if kernel.solves_directly and likelihood.plans:
        return math.inf
    # Values grow with the horizon, and a sweep's rounding adds up over it.
    steps = kernel.solver.steps(model.highest_discount)
    if not likelihood.plans:
        steps = math.sqrt(max(float(np.max(getattr(kind, "lengths", 1))) for kind in likelihood.evidence))
    in_likelihood = (1 + logit_size) * math.sqrt(1 + decisions) * steps**2
    # A model that misfits leaves a sum as large as the number of decisions.
    in_likelihood += decisions
    with np.errstate(divide="ignore", invalid="ignore"):
        in_position = 100 * np.nanmax(np.abs(np.median(draws, axis=0)) / quartile_sd(draws), initial=0)
    return float(np.finfo(np.float32).eps * max(in_likelihood, in_position))
