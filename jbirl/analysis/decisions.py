"""Policies that act on a posterior.

Each function plans in the fitted world, or in `mdp`: another whose states, and for a reward on pairs its
actions, are matched by label. With its own `features`, matched by name, it may have any states.
A discount that was inferred is each draw's own in any world, and so are inferred probabilities in the fitted one.
With a horizon, policies have a first axis of steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jbirl.analysis.batches import ChunkQ, chunks, evenly_thinned
from jbirl.analysis.policy_search import Objective, PolicySearch, lowest_mean_regret
from jbirl.analysis.policy_values import Probabilities
from jbirl.analysis.risk import Risk, Start, check_share, pair_visits, regrets_of, split_chains
from jbirl.analysis.scenarios import Scenarios
from jbirl.core.errors import InputError
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import best_actions, greedy_policy, start_distribution
from jbirl.model.rewards import Features
from jbirl.posterior import Posterior

# The linear program's time grows with the draws in the tail, so tuning draws are thinned to leave this many.
TAIL_DRAWS = 400
MIN_TUNING_DRAWS = 2000


class FrontierPoint(NamedTuple):
    mean_weight: float
    policy: Probabilities
    risk: Risk


def mean_policy(
    posterior: Posterior, *, start: Start = None, mdp: MDP | None = None, features: Features | None = None
) -> Probabilities:
    """The optimal policy of the posterior mean reward, which has the lowest mean regret from every start.

    With an inferred discount or probabilities, that policy in the mean world is improved against the draws,
    for `start`.
    """
    scenarios = Scenarios.of(posterior, mdp, features)
    begin = start_distribution(scenarios.mdp, start)
    return scenarios.mdp.by_step(lowest_mean_regret(scenarios, posterior.flat_draws, begin))


def cvar_policy(
    posterior: Posterior,
    *,
    level: float = 0.95,
    start: Start = None,
    mdp: MDP | None = None,
    features: Features | None = None,
) -> Probabilities:
    """The policy [states, actions] with the lowest mean regret over the worst 1 − `level` of the draws.

    It is tuned to the first half of the chains, and `assess_risk` judges it by the others. At states that it
    never reaches from `start` it takes the best action for their mean reward. With an inferred discount or
    probabilities it is the best policy in the mean world, improved by a local search against the draws.
    """
    scenarios = Scenarios.of(posterior, mdp, features)
    return scenarios.mdp.by_step(_tuned_policies(posterior, scenarios, level, start, [0.0])[0])


def cvar_frontier(
    posterior: Posterior,
    *,
    mean_weights: Sequence[float] = (0.0, 0.25, 0.5, 0.75, 1.0),
    level: float = 0.95,
    start: Start = None,
    mdp: MDP | None = None,
    features: Features | None = None,
) -> list[FrontierPoint]:
    """For each weight w, the policy with the lowest w · mean + (1 − w) · CVaR of regret, and its risk."""
    if not len(mean_weights) or not all(0 <= weight <= 1 for weight in mean_weights):
        raise InputError(f"expected one or more weights of the mean from 0 to 1, got {list(mean_weights)}")
    scenarios = Scenarios.of(posterior, mdp, features)
    policies = _tuned_policies(posterior, scenarios, level, start, mean_weights)
    held_out = split_chains(posterior.draws)[1]
    begin = start_distribution(scenarios.mdp, start)
    regrets = regrets_of(scenarios, held_out.reshape(-1, held_out.shape[-1]), policies, begin)
    return [
        FrontierPoint(float(weight), scenarios.mdp.by_step(policy), Risk.of(row.reshape(held_out.shape[:2]), level))
        for weight, policy, row in zip(mean_weights, policies, regrets, strict=True)
    ]


def optimal_action_probabilities(
    posterior: Posterior, *, mdp: MDP | None = None, features: Features | None = None
) -> Probabilities:
    """The posterior probability that each action is optimal. With ties a row sums to over 1."""
    scenarios, draws = Scenarios.of(posterior, mdp, features), posterior.flat_draws
    total = np.zeros(scenarios.mdp.legal.shape)
    with jax.enable_x64(True):
        for chunk, count in chunks(scenarios.mdp, draws):
            total += np.asarray(_times_best(scenarios.optimum(chunk), count))
    return scenarios.mdp.by_step(total / len(draws))


@jax.jit
def _times_best(q: ChunkQ, count: int) -> Int[Array, "states actions"]:
    return (best_actions(q) & (jnp.arange(len(q)) < count)[:, None, None]).sum(axis=0)


def _tuned_policies(
    posterior: Posterior, scenarios: Scenarios, level: float, start: Start, mean_weights: Sequence[float]
) -> list[Probabilities]:
    from jbirl.analysis.cvar_program import CvarProgram

    check_share("level", level)
    begin = start_distribution(scenarios.mdp, start)
    draws = split_chains(posterior.draws)[0].reshape(-1, len(posterior.parameters))
    draws = evenly_thinned(draws, max(MIN_TUNING_DRAWS, math.ceil(TAIL_DRAWS / (1 - level))))
    fallback, fixed = np.asarray(greedy_policy(scenarios.mean_optimum(draws))), scenarios.in_mean_world(draws)
    visits, regrets = pair_visits(fixed.mdp, fallback, begin), regrets_of(scenarios, draws, [fallback], begin)[0]
    # At discount 1 a draw's reward may have infinite values under other probabilities than its own.
    in_program = regrets_of(fixed, draws, [fallback], begin)[0] if scenarios.discount_varies else regrets
    program = CvarProgram(fixed, begin, level, fixed.coefficients(draws), visits, in_program)
    policies = []
    for weight in mean_weights:
        best = program.solve(weight)
        total = best.sum(axis=1, keepdims=True)
        policies.append(np.divide(best, total, out=fallback.copy(), where=total > 0))
    if not scenarios.world_varies:
        return policies
    search = PolicySearch(scenarios, draws, begin, fallback, regrets)
    return [search.improve(one, Objective(weight, level)) for one, weight in zip(policies, mean_weights, strict=True)]
