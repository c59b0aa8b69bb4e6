"""The expert's choices under each draw, and averaged over the posterior."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import entr

from jbirl.analysis.batches import Draws, chunks
from jbirl.analysis.scenarios import Scenarios
from jbirl.inference.posterior import Posterior

LogPolicies = Float[np.ndarray, "draws states actions"]


class MeanChoices(NamedTuple):
    log_policy: Float[np.ndarray, "states actions"]
    entropy: Float[np.ndarray, " states"]
    """The mean over draws of the entropy of one draw's choice, in bits."""


def mean_choices(posterior: Posterior) -> MeanChoices:
    scenarios, draws = Scenarios.of(posterior), posterior.flat_draws
    log_total, entropy = np.full(scenarios.mdp.legal.shape, -np.inf), np.zeros(scenarios.mdp.n_states)
    for log_policy in log_policies(scenarios, draws):
        log_total = np.logaddexp(log_total, log_sum(log_policy))
        entropy += entr(np.exp(log_policy)).sum(axis=0).sum(axis=-1)
    return MeanChoices(log_total - math.log(len(draws)), entropy / (len(draws) * math.log(2)))


def log_policies(scenarios: Scenarios, draws: Draws) -> Iterator[LogPolicies]:
    """The log probability of each of the expert's choices, for one chunk of the draws after another."""
    for chunk, count in chunks(scenarios.mdp, draws):
        with jax.enable_x64(True):
            named, q = scenarios.split(chunk), np.asarray(scenarios.optimum(chunk, as_expert=True))
        yield log_choices(q, named["alpha"], named["lapse"], scenarios.mdp.legal)[:count]


def log_choices(
    q: Float[np.ndarray, "draws states actions"],
    alpha: Float[np.ndarray, " draws"],
    lapse: Float[np.ndarray, " draws"],
    legal: Bool[np.ndarray, "states actions"],
) -> LogPolicies:
    """The log of `choice_policy`, which stays finite where that would underflow. Infinite values allow no choice."""
    # With actions first, NumPy reduces over them many times faster.
    logits = np.ascontiguousarray(q.transpose(2, 0, 1)) * alpha[:, None]
    best = logits.max(axis=0)
    decides = np.isfinite(best)
    logits[:, best == np.inf] = -np.inf
    log_policy = logits - np.where(decides, log_sum(logits), 0)
    if lapse.any():
        with np.errstate(divide="ignore"):
            by_chance = np.log(lapse[:, None] * decides * legal.T[:, None] / np.maximum(legal.sum(axis=1), 1))
            log_policy = np.logaddexp(np.log1p(-lapse[:, None]) + log_policy, by_chance)
    return log_policy.transpose(1, 2, 0)


def log_sum(terms: Float[np.ndarray, "terms *rest"]) -> Float[np.ndarray, "*rest"]:
    """log Σ exp over the first axis, at a fraction of the cost of SciPy's."""
    largest = np.maximum(terms.max(axis=0), np.finfo(float).min)
    with np.errstate(divide="ignore"):
        return largest + np.log(np.exp(terms - largest).sum(axis=0))
