"""Improving a policy against draws that each have their own discount, which no linear program can do.

    minimise    w · mean(regret) + (1 − w) · min_σ (σ + mean(max(regret − σ, 0)) / (1 − level))

by policy iteration and then L-BFGS, with the maximum smoothed less and less. A value's derivative by π(a | s) is the
state's visits times Q(s, a). Values are linear in the reward and smooth in log(1 − γ), so every draw's follows from
the visits at a few Chebyshev nodes, and a step costs as many solves as there are nodes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from numpy.polynomial import chebyshev
from scipy.special import expit

from jbirl.analysis.batches import Draws, chunks, evenly_thinned, visits_at
from jbirl.analysis.scenarios import Scenarios
from jbirl.mdp.policies import greedy_policy, uniform_policy
from jbirl.mdp.solvers import policy_evaluation
from jbirl.tracing import AnyArray

Probabilities = Float[np.ndarray, "states actions"]
PerDraw = Float[np.ndarray, " draws"]

# About six digits in any world, since a value's poles keep π/2 from the real line of log(1 − γ).
NODES_A_LOG_UNIT, MIN_NODES, NODES_A_CHUNK = 4, 5, 16
# As shares of the mean regret.
SMOOTHINGS = (3e-2, 3e-3, 3e-4)
STEPS = (1.0, 0.25, 0.0625)
MAX_ITERATIONS, MAX_EVALUATIONS = 10, 50
LEAST_SCALE = 1e-3
MAX_COEFFICIENTS = 2**24
NEGLIGIBLE = 1e-9


class Objective(NamedTuple):
    mean_weight: float
    level: float

    def value(self, regrets: PerDraw) -> float:
        var = np.quantile(regrets, self.level, method="inverted_cdf")
        cvar = var + np.maximum(regrets - var, 0).mean() / (1 - self.level)
        return self.mean_weight * regrets.mean() + (1 - self.mean_weight) * cvar

    def smoothed(self, regrets: PerDraw, smoothing: float) -> tuple[float, PerDraw]:
        """The value with a softplus of this width for the maximum, and its derivative by each regret."""
        from scipy.optimize import brentq

        if self.mean_weight == 1:
            return regrets.mean(), np.full(len(regrets), 1 / len(regrets))
        ends = regrets.min() - 50 * smoothing, regrets.max() + 50 * smoothing
        var = brentq(lambda var: expit((regrets - var) / smoothing).mean() - (1 - self.level), *ends)
        excess, tail_weight = (regrets - var) / smoothing, (1 - self.mean_weight) / (1 - self.level)
        beyond = tail_weight * smoothing * np.logaddexp(0, excess).mean()
        value = self.mean_weight * regrets.mean() + (1 - self.mean_weight) * var + beyond
        return value, (self.mean_weight + tail_weight * expit(excess)) / len(regrets)


def lowest_mean_regret(scenarios: Scenarios, draws: Draws, start: Float[np.ndarray, " states"]) -> Probabilities:
    """At one discount it is the optimal policy of the mean reward, from every start."""
    greedy = np.asarray(greedy_policy(scenarios.mean_optimum(draws)))
    if not scenarios.discount_varies:
        return greedy
    draws = evenly_thinned(draws, max(1, MAX_COEFFICIENTS // scenarios.coefficients(draws[:1]).size))
    # The mean's minimum does not depend on where regrets are measured from.
    return PolicySearch(scenarios, draws, start, greedy, np.zeros(len(draws))).improve(greedy, Objective(1.0, 0.0))


class PolicySearch:
    """`regrets` are the `reference` policy's under the draws. It also acts wherever a result never goes."""

    def __init__(
        self,
        scenarios: Scenarios,
        draws: Draws,
        start: Float[np.ndarray, " states"],
        reference: Probabilities,
        regrets: PerDraw,
    ) -> None:
        self.scenarios, self.mdp, self.start, self.reference = scenarios, scenarios.mdp, start, reference
        self.coefficients, discounts = scenarios.coefficients(draws), scenarios.split(draws)["discount"]
        self.nodes, self.interpolation = _interpolation(discounts)
        self.optimal_values = self._values(reference)[0] + regrets
        # The search is local, so it also starts from what suits the most and least patient draws, and from guessing.
        extremes = np.argsort(discounts)[: len(draws) // 10 + 1], np.argsort(-discounts)[: len(draws) // 10 + 1]
        self.starts = [np.asarray(greedy_policy(scenarios.mean_optimum(draws[some]))) for some in extremes]
        self.starts += [reference, uniform_policy(self.mdp)]
        self.unit = regrets.mean() or np.abs(self.optimal_values - self._values(self.starts[-1])[0]).mean() or 1.0

    def improve(self, initial: Probabilities, objective: Objective) -> Probabilities:
        """A policy that is no worse than `initial`."""

        def cost(policy: Probabilities) -> float:
            return objective.value(self._regrets(policy))

        starts = {policy.tobytes(): policy for policy in (initial, *self.starts)}.values()
        found = [initial, min((self._iterate(policy, objective) for policy in starts), key=cost)]
        for smoothing in SMOOTHINGS[-1:] if objective.mean_weight == 1 else SMOOTHINGS:
            found.append(self._descend(found[-1], objective, smoothing))
        costs = np.array([cost(policy) for policy in found])
        best = found[np.argmax(costs < costs.min() + NEGLIGIBLE)]
        return np.where(self._values(best)[1].max(axis=0)[:, None] > 0, best, self.reference)

    def _iterate(self, policy: Probabilities, objective: Objective) -> Probabilities:
        """Policy iteration that goes only as far towards the greedy policy as helps."""
        for _ in range(MAX_ITERATIONS):
            value, gain = self._value_and_gain(policy, objective, SMOOTHINGS[0])
            greedy = np.where(
                gain.any(axis=1, keepdims=True), greedy_policy(np.where(self.mdp.legal, gain, -np.inf)), policy
            )
            for trial in ((1 - step) * policy + step * greedy for step in STEPS):
                if objective.smoothed(self._regrets(trial), SMOOTHINGS[0])[0] < value - NEGLIGIBLE:
                    policy = trial
                    break
            else:
                break
        return policy

    def _descend(self, initial: Probabilities, objective: Objective, smoothing: float) -> Probabilities:
        """L-BFGS, over odds that need not sum to 1."""
        from scipy.optimize import Bounds, minimize

        def normalised(odds: Float[np.ndarray, " pairs"]) -> tuple[Probabilities, Float[np.ndarray, "states 1"]]:
            table = np.zeros(self.mdp.legal.shape)
            table[self.mdp.legal] = odds
            total = table.sum(axis=1, keepdims=True)
            return np.divide(table, total, out=initial.copy(), where=total > 0), np.where(total > 0, total, 1)

        def value_and_gradient(odds: Float[np.ndarray, " pairs"]) -> tuple[float, Float[np.ndarray, " pairs"]]:
            policy, total = normalised(odds)
            value, gain = self._value_and_gain(policy, objective, smoothing)
            return value, (((gain * policy).sum(axis=1, keepdims=True) - gain) / total)[self.mdp.legal]

        # On the scale of its visits, a step changes the regret about equally at every state.
        visits = self._values(initial)[1].mean(axis=0)
        odds = (initial * np.maximum(visits / visits.max(), LEAST_SCALE)[:, None])[self.mdp.legal]
        options = {"maxfun": MAX_EVALUATIONS, "ftol": NEGLIGIBLE, "gtol": NEGLIGIBLE}
        return normalised(minimize(value_and_gradient, odds, jac=True, bounds=Bounds(0), options=options).x)[0]

    def _value_and_gain(
        self, policy: Probabilities, objective: Objective, smoothing: float
    ) -> tuple[float, Probabilities]:
        """The smoothed objective, and how fast each probability lowers it."""
        values, visits = self._values(policy)
        value, weights = objective.smoothed((self.optimal_values - values) / self.unit, smoothing)
        return value, self._gradient(policy, visits, weights / self.unit)

    def _regrets(self, policy: Probabilities) -> PerDraw:
        return (self.optimal_values - self._values(policy)[0]) / self.unit

    def _values(self, policy: Probabilities) -> tuple[PerDraw, Float[np.ndarray, "nodes states"]]:
        """The start's value under each draw, and the visits to each state at each node."""
        parts = [visits_at(self.mdp, policy, self.start, nodes)[:count] for nodes, count in self._chunks(self.nodes)]
        visits = np.concatenate(parts)
        at_nodes = self.coefficients @ self.scenarios.collected(policy, visits).T
        return (self.interpolation * at_nodes).sum(axis=1), visits

    def _gradient(
        self, policy: Probabilities, visits: Float[np.ndarray, "nodes states"], weights: PerDraw
    ) -> Probabilities:
        """Of the draws' weighted values by the policy's probabilities."""
        rewards = self.scenarios.rewards_of((weights[:, None] * self.interpolation).T @ self.coefficients)

        def q_of(reward: AnyArray, discount: AnyArray) -> AnyArray:
            on = self.scenarios.problem.reward_on
            return policy_evaluation(self.mdp, reward, policy, reward_on=on, discount=discount).q

        chunked = zip(self._chunks(rewards), self._chunks(self.nodes), strict=True)
        with jax.enable_x64(True):
            parts = [np.asarray(jax.vmap(q_of)(reward, nodes))[:count] for (reward, count), (nodes, _) in chunked]
        return np.einsum("ks,ksa->sa", visits, np.where(self.mdp.legal, np.concatenate(parts), 0))

    def _chunks(self, by_node: Float[np.ndarray, "nodes ..."]) -> Iterator[tuple[Float[np.ndarray, "chunk ..."], int]]:
        return chunks(self.mdp, by_node, NODES_A_CHUNK)


def _interpolation(discounts: PerDraw) -> tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, "draws nodes"]]:
    """The nodes' discounts, and the weights that make a value at each draw's discount from values at theirs."""
    places = np.log1p(-discounts)
    low, width = places.min(), np.ptp(places)
    count = MIN_NODES + math.ceil(NODES_A_LOG_UNIT * width)
    points = chebyshev.chebpts1(count)
    at_draws = chebyshev.chebvander(2 * (places - low) / (width or 1) - 1, count - 1)
    nodes = -np.expm1(low + width * (points + 1) / 2)
    # What is interpolated is (1 − γ) times the value, which stays bounded.
    weights = at_draws @ np.linalg.inv(chebyshev.chebvander(points, count - 1))
    return nodes, weights * (1 - nodes) / (1 - discounts[:, None])
