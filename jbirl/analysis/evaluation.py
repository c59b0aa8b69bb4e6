"""How well a posterior, or one reward, predicts decisions."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jbirl.analysis.choices import mean_choices
from jbirl.analysis.scenarios import Scenarios
from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import greedy_policy, uniform_policy
from jbirl.mdp.solvers import Reward, solve
from jbirl.model.demonstrations import Demonstrations

PSEUDOCOUNT = 0.5


def predictive_policy(posterior: Posterior) -> Float[np.ndarray, "states actions"]:
    """The posterior probability of each of the expert's next choices."""
    return mean_choices(posterior).policy


def evaluate(posterior: Posterior, demos: Demonstrations) -> dict[str, float]:
    """The mean log2 probability of a decision, beside two baselines, and the mean reward's 0-1 loss.

    The counting baseline predicts from the fitted demonstrations' counts plus 0.5.
    """
    scenarios = Scenarios.of(posterior)
    problem, mdp = scenarios.problem, scenarios.mdp
    loss = zero_one_loss(mdp, scenarios.mean_reward(posterior.flat_draws), demos, reward_on=problem.reward_on)
    smoothed = problem.demos.counts + PSEUDOCOUNT * mdp.legal
    policies = {
        "model_bits": predictive_policy(posterior),
        "counting_bits": smoothed / np.maximum(smoothed.sum(axis=1, keepdims=True), PSEUDOCOUNT),
        "uniform_bits": uniform_policy(mdp),
    }
    seen = demos.counts > 0
    with np.errstate(divide="ignore"):
        bits = {name: demos.counts[seen] @ np.log2(policy[seen]) for name, policy in policies.items()}
    return {name: float(total / demos.n_decisions) for name, total in bits.items()} | {"zero_one_loss": loss}


def zero_one_loss(mdp: MDP, reward: Reward, demos: Demonstrations, *, reward_on: RewardOn = "occupying") -> float:
    """The share of decisions at which the reward's greedy policy differs. A tie among k costs 1 − 1/k."""
    demos.check_world(mdp)
    if not demos.n_decisions:
        raise InputError("there are no decisions to score")
    greedy = greedy_policy(solve(mdp, reward, reward_on=reward_on).q)
    return float((demos.counts * (1 - greedy)).sum() / demos.n_decisions)
