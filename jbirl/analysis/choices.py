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
from jbirl.model.agents import choice_rule
from jbirl.posterior import Posterior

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
    return choice_rule.log_policy(q, legal, alpha[:, None], lapse[:, None])


def log_sum(terms: Float[np.ndarray, "terms *rest"]) -> Float[np.ndarray, "*rest"]:
    """log Σ exp over the first axis, at a fraction of the cost of SciPy's."""
    largest = np.maximum(terms.max(axis=0), np.finfo(float).min)
    with np.errstate(divide="ignore"):
        return largest + np.log(np.exp(terms - largest).sum(axis=0))
