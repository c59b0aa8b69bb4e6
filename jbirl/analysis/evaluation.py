"""How well a posterior, or one reward, predicts decisions."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float

from jbirl.analysis.choices import mean_choices
from jbirl.analysis.scenarios import Scenarios
from jbirl.analysis.tasks import in_few_worlds
from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import greedy_policy
from jbirl.mdp.solvers import Reward, solve
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.tallies import Tally

PSEUDOCOUNT = 0.5
# Of a run with many large tasks, whose draws are thinned.
MIN_DRAWS = 64

PerPair = Float[np.ndarray, "states actions"]


def predictive_policy(posterior: Posterior) -> PerPair:
    """The posterior probability of each of the expert's next choices."""
    return Scenarios.of(posterior).mdp.by_step(np.exp(mean_choices(posterior).log_policy))


def evaluate(posterior: Posterior, demos: Demonstrations) -> dict[str, float]:
    """The mean log2 probability of a decision, beside two baselines, and the mean reward's 0-1 loss.

    The counting baseline predicts from the fitted demonstrations' counts plus 0.5.
    """
    if demos is None:
        raise InputError("there are no decisions to score")
    parts = in_few_worlds(posterior, demos, least_draws=MIN_DRAWS)
    scores, weights = zip(*((_scores(part, seen), seen.n_decisions) for part, seen in parts), strict=True)
    return {name: float(np.average([one[name] for one in scores], weights=weights)) for name in scores[0]}


def _scores(posterior: Posterior, demos: Demonstrations) -> dict[str, float]:
    scenarios = Scenarios.of(posterior)
    demos = checked_decisions(demos, scenarios.mdp.rolled)
    bits = mean_bits(demos, mean_choices(posterior).log_policy, scenarios.problem.decisions)
    return bits | {"zero_one_loss": _loss(scenarios.mean_optimum(posterior.flat_draws), demos)}


def zero_one_loss(mdp: MDP, reward: Reward, demos: Demonstrations, *, reward_on: RewardOn = "occupying") -> float:
    """The share of decisions at which the reward's greedy policy differs. A tie among k costs 1 − 1/k.

    If only the move was seen, an action counts by its chance of making that move, over the likeliest action's.
    """
    world, demos = mdp.unrolled, checked_decisions(demos, mdp)
    return _loss(np.asarray(solve(world, reward, reward_on=reward_on).q), demos)


def mean_bits(
    demos: Demonstrations, log_policy: PerPair, fitted: Demonstrations, *, leave_one_out: bool = False
) -> dict[str, float]:
    """The mean log2 probability of a decision under the model, counting in `fitted`, and uniform guessing."""
    totals = np.zeros(3)
    for tally in demos.tallies:
        legal, seen = demos.mdp.legal[tally.state], tally.counts > 0
        model = tally.log_probabilities(log_policy[tally.state])
        uniform = tally.log_probabilities(np.broadcast_to(-np.log(legal.sum(axis=1, keepdims=True)), legal.shape))
        counting = log_counting(tally, fitted, leave_one_out=leave_one_out)
        totals += [tally.counts[seen] @ table[seen] for table in (model, counting, uniform)]
    bits = totals / (demos.n_decisions * math.log(2))
    return dict(zip(("model_bits", "counting_bits", "uniform_bits"), bits.tolist(), strict=True))


def log_counting(tally: Tally, fitted: Demonstrations, *, leave_one_out: bool) -> Float[np.ndarray, "rows outcomes"]:
    """The log probability of each outcome from smoothed counts, if asked with one decision for it left out."""
    counts = tally.counts_in(fitted)
    smoothed, left_out = counts + PSEUDOCOUNT, leave_one_out & (counts > 0)
    return np.log((smoothed - left_out) / ((smoothed * tally.possible).sum(axis=1, keepdims=True) - left_out))


def checked_decisions(demos: Demonstrations, mdp: MDP) -> Demonstrations:
    """In `mdp.unrolled`."""
    if not isinstance(demos, Demonstrations):
        raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
    decisions = demos.unrolled(mdp)
    if not demos.n_decisions:
        raise InputError("there are no decisions to score")
    return decisions


def _loss(q: PerPair, demos: Demonstrations) -> float:
    policy = greedy_policy(q)
    misses = (demos.counts * (1 - policy)).sum()
    if (moves := demos.moves) is not None:
        chances, seen = moves.chances(), np.nonzero(moves.counts)
        misses += moves.counts[seen] @ (1 - (policy[moves.state[seen[0]]] * chances).sum(axis=1) / chances.max(axis=1))
    return float(misses / demos.n_decisions)
