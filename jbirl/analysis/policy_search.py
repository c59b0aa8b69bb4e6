"""Improving a policy against draws that each have their own world, which no linear program can do.

    minimise    w · mean(regret) + (1 − w) · min_σ (σ + mean(max(regret − σ, 0)) / (1 − level))

by policy iteration and then L-BFGS, with the maximum smoothed less and less.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jbirl.analysis.batches import MAX_CHUNK, Draws, evenly_thinned
from jbirl.analysis.policy_values import PerDraw, PolicyValues, Probabilities
from jbirl.analysis.scenarios import Scenarios
from jbirl.mdp.endings import unending
from jbirl.mdp.policies import greedy_policy

# As shares of the mean regret.
SMOOTHINGS = (3e-2, 3e-3, 3e-4)
STEPS = (1.0, 0.25, 0.0625)
MAX_ITERATIONS, MAX_EVALUATIONS = 10, 50
LEAST_SCALE = 1e-3
MAX_NUMBERS = 2**24
NEGLIGIBLE = 1e-9
# With its own probabilities each draw costs a solve at every step, so the search sees only some chunks of them.
TRANSITIONS_SEARCHED, MAX_CHUNKS_SEARCHED = 2**18, 4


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
    """In one world it is the optimal policy of the mean reward, from every start."""
    greedy = np.asarray(greedy_policy(scenarios.mean_optimum(draws)))
    if not scenarios.world_varies:
        return greedy
    size = scenarios.coefficients(draws[:1]).size + scenarios.probabilities_vary * _transitions(scenarios)
    draws = evenly_thinned(draws, max(1, MAX_NUMBERS // size))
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
        self.mdp, self.start, self.reference = scenarios.mdp, start, reference
        self.values = self.all_values = PolicyValues.of(scenarios, draws, start)
        self.optimal_values = self.all_optimal_values = self.values(reference)[0] + regrets
        most = MAX_CHUNK * np.clip(
            TRANSITIONS_SEARCHED // (MAX_CHUNK * _transitions(scenarios)), 1, MAX_CHUNKS_SEARCHED
        )
        if scenarios.probabilities_vary and len(draws) > most:
            some = evenly_thinned(np.arange(len(draws)), most)
            self.values = self.all_values.standing_in(some)
            self.optimal_values = self.values(reference)[0] + regrets[some]
        # The search is local, so it also starts from what suits the most and least patient draws, and from guessing.
        discounts = scenarios.split(draws)["discount"]
        extremes = [np.argsort(sign * discounts)[: len(draws) // 10 + 1] for sign in (1, -1) if np.ptp(discounts)]
        self.starts = [np.asarray(greedy_policy(scenarios.mean_optimum(draws[some]))) for some in extremes]
        self.starts += [reference, self.mdp.safe / np.maximum(self.mdp.safe.sum(axis=1, keepdims=True), 1)]
        self.unit = regrets.mean() or np.abs(self.optimal_values - self.values(self.starts[-1])[0]).mean() or 1.0

    def improve(self, initial: Probabilities, objective: Objective) -> Probabilities:
        """A policy that is no worse than `initial` or the reference, on all the draws."""
        starts = {policy.tobytes(): policy for policy in (initial, *self.starts) if self._ends(policy)}.values()
        iterated = (self._iterate(policy, objective) for policy in starts)
        found = [min(iterated, key=lambda policy: objective.value(self._regrets(policy)))]
        for smoothing in SMOOTHINGS[-1:] if objective.mean_weight == 1 else SMOOTHINGS:
            found.append(self._descend(found[-1], objective, smoothing))
        found = [
            *{policy.tobytes(): policy for policy in (initial, self.reference, *found) if self._ends(policy)}.values()
        ]
        costs = np.array([objective.value(self.all_optimal_values - self.all_values(policy)[0]) for policy in found])
        best = found[np.argmax(costs < costs.min() + NEGLIGIBLE * self.unit)]
        return np.where(self.values(best)[1].max(axis=0)[:, None] > 0, best, self.reference)

    def _iterate(self, policy: Probabilities, objective: Objective) -> Probabilities:
        """Policy iteration that goes only as far towards the greedy policy as helps."""
        for _ in range(MAX_ITERATIONS):
            value, gain = self._value_and_gain(policy, objective, SMOOTHINGS[0])
            greedy = np.where(
                gain.any(axis=1, keepdims=True), greedy_policy(np.where(self.mdp.safe, gain, -np.inf)), policy
            )
            if np.array_equal(greedy, policy):
                break
            for trial in filter(self._ends, ((1 - step) * policy + step * greedy for step in STEPS)):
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
            table[self.mdp.safe] = odds
            total = table.sum(axis=1, keepdims=True)
            return np.divide(table, total, out=initial.copy(), where=total > 0), np.where(total > 0, total, 1)

        def value_and_gradient(odds: Float[np.ndarray, " pairs"]) -> tuple[float, Float[np.ndarray, " pairs"]]:
            policy, total = normalised(odds)
            if not self._ends(policy):
                # Any value above the first sends the line search back.
                return objective.smoothed(self._regrets(initial), smoothing)[0] + 1, 0 * odds
            value, gain = self._value_and_gain(policy, objective, smoothing)
            return value, (((gain * policy).sum(axis=1, keepdims=True) - gain) / total)[self.mdp.safe]

        # On the scale of its visits, a step changes the regret about equally at every state.
        visits = self.values(initial)[1].mean(axis=0)
        odds = (initial * np.maximum(visits / visits.max(), LEAST_SCALE)[:, None])[self.mdp.safe]
        options = {"maxfun": MAX_EVALUATIONS, "ftol": NEGLIGIBLE, "gtol": NEGLIGIBLE}
        return normalised(minimize(value_and_gradient, odds, jac=True, bounds=Bounds(0), options=options).x)[0]

    def _value_and_gain(
        self, policy: Probabilities, objective: Objective, smoothing: float
    ) -> tuple[float, Probabilities]:
        """The smoothed objective, and how fast each probability lowers it."""
        values, visits = self.values(policy)
        value, weights = objective.smoothed((self.optimal_values - values) / self.unit, smoothing)
        return value, self.values.gradient(policy, visits, weights / self.unit)

    def _regrets(self, policy: Probabilities) -> PerDraw:
        return (self.optimal_values - self.values(policy)[0]) / self.unit

    def _ends(self, policy: Probabilities) -> bool:
        return not (self.mdp.may_not_end and unending(self.mdp, policy)[self.start > 0].any())


def _transitions(scenarios: Scenarios) -> int:
    mdp = scenarios.mdp.rolled
    return len(mdp.transitions.state) * (mdp.horizon or 1)
