"""One policy's value under every draw, where draws differ in their worlds, and its derivative by the policy.

That derivative by π(a | s) is the state's visits times Q(s, a). Values are linear in the reward and smooth in
log(1 − γ), so if only the discount differs, every draw's follows from the visits at a few Chebyshev nodes.
A draw with its own probabilities is its own node.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float
from numpy.polynomial import chebyshev

from jbirl.analysis.batches import MAX_CHUNK, Draws, Rows, Worlds, chunk_rows, in_each_world, visits_in
from jbirl.analysis.scenarios import Coefficients, Scenarios
from jbirl.core.tracing import AnyArray
from jbirl.mdp.mdp import MDP
from jbirl.mdp.solvers import policy_evaluation

Probabilities = Float[np.ndarray, "states actions"]
PerDraw = Float[np.ndarray, " draws"]
NodeVisits = Float[np.ndarray, "nodes states"]

# About six digits in any world, since a value's poles keep π/2 from the real line of log(1 − γ).
NODES_A_LOG_UNIT, MIN_NODES, NODES_A_CHUNK = 4, 5, 16


@dataclasses.dataclass(frozen=True, eq=False)
class PolicyValues:
    scenarios: Scenarios
    start: Float[np.ndarray, " states"]
    coefficients: Coefficients
    nodes: Worlds
    interpolation: Float[np.ndarray, "draws nodes"] | None
    """The weights that make a value at each draw's discount from values at the nodes'."""

    @staticmethod
    def of(scenarios: Scenarios, draws: Draws, start: Float[np.ndarray, " states"]) -> PolicyValues:
        worlds = scenarios.worlds(draws)
        nodes = (worlds, None) if scenarios.probabilities_vary else _interpolation(worlds.discount)
        return PolicyValues(scenarios, start, scenarios.coefficients(draws), *nodes)

    def standing_in(self, some: Rows) -> PolicyValues:
        """Some draws that are their own nodes, shifted to the mean reward of all, which removes most of their noise."""
        kept = self.coefficients[some]
        shifted = kept - kept.mean(axis=0) + self.coefficients.mean(axis=0)
        return dataclasses.replace(self, coefficients=shifted, nodes=self.nodes.take(some))

    def __call__(self, policy: Probabilities) -> tuple[PerDraw, NodeVisits]:
        """The start's value under each draw, and the visits that go with it."""
        parts = []
        for rows, count in self._chunks():
            worlds = self.nodes.take(rows)
            some = visits_in(self.scenarios.mdp, policy, self.start, worlds)
            parts.append((some[:count], self.scenarios.collected(policy, some, worlds.probabilities)[:count]))
        visits, collected = map(np.concatenate, zip(*parts, strict=True))
        at_draws = collected if self.interpolation is None else self.interpolation @ collected
        return (self.coefficients * at_draws).sum(axis=1), visits

    def gradient(self, policy: Probabilities, visits: NodeVisits, weights: PerDraw) -> Probabilities:
        """Of the draws' weighted values by the policy's probabilities."""
        mdp, on, weighted = self.scenarios.mdp, self.scenarios.problem.reward_on, weights[:, None] * self.coefficients
        at_nodes = weighted if self.interpolation is None else self.interpolation.T @ weighted
        rewards = self.scenarios.rewards_of(at_nodes, self.nodes.probabilities)

        def q_of(world: MDP, discount: AnyArray, reward: AnyArray) -> AnyArray:
            return policy_evaluation(world, reward, policy, reward_on=on, discount=discount).q

        with jax.enable_x64(True):
            parts = [
                np.asarray(in_each_world(mdp, self.nodes.take(rows), q_of, rewards[rows]))[:count]
                for rows, count in self._chunks()
            ]
        q = np.concatenate(parts)
        is_finite = np.isfinite(q)
        # An action after which the policy would never end counts as the worst.
        worst = np.where(is_finite, q, 0).min(axis=-1, keepdims=True)
        return mdp.safe * np.einsum("ks,ksa->sa", visits, np.where(is_finite, q, worst))

    def _chunks(self) -> Iterator[tuple[Rows, int]]:
        most = MAX_CHUNK if self.interpolation is None else NODES_A_CHUNK
        return chunk_rows(self.scenarios.mdp, len(self.nodes.discount), most)


def _interpolation(discounts: PerDraw) -> tuple[Worlds, Float[np.ndarray, "draws nodes"]]:
    places = np.log1p(-discounts)
    low, width = places.min(), np.ptp(places)
    count = MIN_NODES + math.ceil(NODES_A_LOG_UNIT * width)
    points = chebyshev.chebpts1(count)
    at_draws = chebyshev.chebvander(2 * (places - low) / (width or 1) - 1, count - 1)
    nodes = -np.expm1(low + width * (points + 1) / 2)
    # What is interpolated is (1 − γ) times the value, which stays bounded.
    weights = at_draws @ np.linalg.inv(chebyshev.chebvander(points, count - 1))
    return Worlds(nodes), weights * (1 - nodes) / (1 - discounts[:, None])
