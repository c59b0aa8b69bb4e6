"""How well a posterior, or one reward, predicts decisions."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float

from jbirl.analysis.choices import mean_choices
from jbirl.analysis.scenarios import Scenarios
from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import greedy_policy
from jbirl.mdp.solvers import Reward, solve
from jbirl.model.demonstrations import Demonstrations

PSEUDOCOUNT = 0.5

PerPair = Float[np.ndarray, "states actions"]


def predictive_policy(posterior: Posterior) -> PerPair:
    """The posterior probability of each of the expert's next choices."""
    return np.exp(mean_choices(posterior).log_policy)


def evaluate(posterior: Posterior, demos: Demonstrations) -> dict[str, float]:
    """The mean log2 probability of a decision, beside two baselines, and the mean reward's 0-1 loss.

    The counting baseline predicts from the fitted demonstrations' counts plus 0.5.
    """
    scenarios = Scenarios.of(posterior)
    require_decisions(demos, scenarios.mdp)
    bits = mean_bits(demos, mean_choices(posterior).log_policy, log_counting(scenarios.problem.demos))
    return bits | {"zero_one_loss": _loss(scenarios.mean_optimum(posterior.flat_draws), demos)}


def zero_one_loss(mdp: MDP, reward: Reward, demos: Demonstrations, *, reward_on: RewardOn = "occupying") -> float:
    """The share of decisions at which the reward's greedy policy differs. A tie among k costs 1 − 1/k."""
    require_decisions(demos, mdp)
    return _loss(np.asarray(solve(mdp, reward, reward_on=reward_on).q), demos)


def mean_bits(demos: Demonstrations, log_model: PerPair, log_counted: PerPair) -> dict[str, float]:
    """The mean log2 probability of a decision under the model, counting and uniform guessing."""
    log_uniform = log_counting(Demonstrations.none(demos.mdp))
    seen, scale = demos.counts > 0, demos.n_decisions * math.log(2)
    log_policies = {"model_bits": log_model, "counting_bits": log_counted, "uniform_bits": log_uniform}
    return {name: float(demos.counts[seen] @ log_policy[seen] / scale) for name, log_policy in log_policies.items()}


def log_counting(demos: Demonstrations, *, leave_one_out: bool = False) -> PerPair:
    """The log probability of each legal action from smoothed counts, if asked with one decision for it left out."""
    smoothed = demos.counts + PSEUDOCOUNT
    total = np.maximum((smoothed * demos.mdp.legal).sum(axis=1, keepdims=True), PSEUDOCOUNT)
    left_out = leave_one_out & (demos.counts > 0)
    return np.log((smoothed - left_out) / (total - left_out))


def require_decisions(demos: Demonstrations, mdp: MDP) -> None:
    if not isinstance(demos, Demonstrations):
        raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
    demos.check_world(mdp)
    if not demos.n_decisions:
        raise InputError("there are no decisions to score")


def _loss(q: PerPair, demos: Demonstrations) -> float:
    return float((demos.counts * (1 - greedy_policy(q))).sum() / demos.n_decisions)
