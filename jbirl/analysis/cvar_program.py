"""The linear program for the lowest CVaR of regret, adapted from BROIL (Brown, Niekum and Petrik 2020).

    minimise    w · mean(regret) + (1 − w) · (σ + Σ z_i / ((1 − level) · draws))
    subject to  Σ_a u(s, a) − γ Σ P(s | s', a') u(s', a') = start(s)    u are a policy's discounted visits
                y = B·(u − u0)                                          how they change what is collected
                z_i ≥ regret_i(u0) − c_i·y − σ,    u, σ, z ≥ 0          c_i make up a draw's reward

Measuring from a reference policy u0 keeps the numbers at the size of a regret, however large the values are.
Only draws in the tail bind, so rows are added until none left out lies above σ. The optimum is exact.
"""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sparse
from jaxtyping import Bool, Float
from scipy.optimize import linprog

from jbirl.analysis.risk import Visits
from jbirl.analysis.scenarios import Scenarios

# HiGHS's own tolerance on a constraint.
TOLERANCE = 1e-7
# As a share of the largest reward. A unit of regret far below that would make the matrix ill-conditioned.
SMALLEST_UNIT = 1e-3


class CvarProgram:
    """`regrets` and `visits` are the reference policy's, with a regret for each row of `coefficients`."""

    def __init__(
        self,
        scenarios: Scenarios,
        start: Float[np.ndarray, " states"],
        level: float,
        coefficients: Float[np.ndarray, "draws coefficients"],
        visits: Visits,
        regrets: Float[np.ndarray, " draws"],
    ) -> None:
        mdp = scenarios.mdp
        self.legal, self.reference = mdp.legal, visits
        if mdp.may_not_end or mdp.rolled.dead_ends is not None:
            # Visits could otherwise go round a cycle that pays, without ever having arrived there.
            self.legal = mdp.safe & mdp.reached_from(start > 0, lapses=False)[:, None]
        flow, collected = (matrix[:, self.legal[mdp.legal]] for matrix in _flow_and_collection(scenarios))
        # HiGHS's tolerances are absolute, so regrets and each coefficient are brought to about 1.
        sizes = np.abs(coefficients).max(axis=0)
        collected = sparse.diags_array(sizes) @ collected
        unit = max(regrets.mean(), SMALLEST_UNIT * abs(collected).max()) or 1.0
        collected /= unit
        self.coefficients, self.regrets = coefficients / np.where(sizes > 0, sizes, 1), regrets / unit
        self.equalities = sparse.block_array([[flow, None], [collected, -sparse.eye_array(len(sizes))]])
        self.targets = np.concatenate([start[~scenarios.mdp.terminal], collected @ visits[self.legal]])
        self.tail = (1 - level) * len(regrets)
        self.rows = np.zeros(len(regrets), bool)
        self.rows[np.argsort(-regrets)[: math.ceil(2 * self.tail)]] = True

    def solve(self, mean_weight: float) -> Visits:
        """The best visits, with those that are 0 within the tolerance set to 0."""
        if not self.regrets.any():
            return self.reference
        while True:
            pairs, change, threshold = self._solve_with(self.rows, mean_weight)
            excess = np.where(self.rows, -np.inf, self.regrets - self.coefficients @ change - threshold)
            if mean_weight == 1 or excess.max() <= TOLERANCE:
                break
            # With the worst come some near misses, which would otherwise cost another round.
            self.rows[np.argsort(-excess)[: math.ceil(self.tail / 2)]] = True
        visits = np.zeros(self.legal.shape)
        visits[self.legal] = np.where(pairs > TOLERANCE, pairs, 0)
        return visits

    def _solve_with(
        self, rows: Bool[np.ndarray, " draws"], mean_weight: float
    ) -> tuple[Float[np.ndarray, " pairs"], Float[np.ndarray, " coefficients"], float]:
        """u, y and σ, in the order of the variables; z comes last."""
        pairs, width, count = self.legal.sum(), self.coefficients.shape[1], rows.sum()
        cost = np.concatenate(
            [
                np.zeros(pairs),
                -mean_weight * self.coefficients.mean(axis=0),
                (1 - mean_weight) * np.append(1, np.full(count, 1 / self.tail)),
            ]
        )
        dense = sparse.csr_array(np.column_stack([self.coefficients[rows], np.ones(count)]))
        bounds = np.tile([0, np.inf], (len(cost), 1))
        bounds[pairs : pairs + width, 0] = -np.inf
        result = linprog(
            cost,
            A_ub=-sparse.hstack([sparse.csr_array((count, pairs)), dense, sparse.eye_array(count)]),
            b_ub=-self.regrets[rows],
            A_eq=sparse.hstack([self.equalities, sparse.csr_array((len(self.targets), 1 + count))]),
            b_eq=self.targets,
            bounds=bounds,
            # As fast as the simplex method at 100 states, and six times faster at 1,000.
            method="highs-ipm",
        )
        if not result.success:
            raise RuntimeError(f"the linear program for the CVaR policy failed: {result.message}")
        return result.x[:pairs], result.x[pairs : pairs + width], result.x[pairs + width]


def _flow_and_collection(scenarios: Scenarios) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The maps from legal pairs' visits to each state's net outflow, and to each coefficient's multiplier."""
    mdp, moves = scenarios.mdp, scenarios.mdp.transitions
    legal = np.flatnonzero(mdp.legal)
    column = np.searchsorted(legal, moves.state.astype(np.int64) * mdp.n_actions + moves.action)
    shape, ones, each = (mdp.n_states, len(legal)), np.ones(len(legal)), np.arange(len(legal))
    leaving = sparse.csr_array((ones, (legal // mdp.n_actions, each)), shape)
    arriving = sparse.csr_array((moves.probability, (moves.next_state, column)), shape)
    if scenarios.problem.reward_on == "pair":
        collected = sparse.csr_array((ones, (legal, each)), (mdp.legal.size, len(legal)))
    elif scenarios.problem.reward_on == "arrival":
        collected = arriving
    else:
        collected = leaving + sparse.diags_array(mdp.discount * mdp.terminal) @ arriving
    if (layers := mdp.n_states // mdp.rolled.n_states) > 1:
        collected = sparse.hstack([sparse.eye_array(collected.shape[0] // layers)] * layers, format="csr") @ collected
    if scenarios.basis is not None:
        collected = sparse.csr_array(scenarios.basis.T) @ collected
    return (leaving - mdp.discount * arriving)[np.flatnonzero(~mdp.terminal)], collected
