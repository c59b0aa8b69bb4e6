"""Q of one large network under many rewards: soft by the linear path, and hard by shortest paths."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jbirl.core.labels import Labels
from jbirl.fast.routes.values import RouteValues
from jbirl.mdp.glued import Glued
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.model.payments import Payments, shared_table

# Totals along two paths that agree to this are a tie.
ROUNDING = 1e-13


class RouteOptimum:
    def __init__(self, mdp: MDP, reward_on: RewardOn) -> None:
        glued, shape = Glued.itself(mdp), mdp.legal.shape if reward_on == "pair" else (mdp.n_states,)
        cells = shared_table(mdp, np.arange(np.prod(shape)).reshape(*shape, 1), Labels(["cell"]))
        payments = Payments.of(glued.tasks, cells, reward_on, "rewards")
        self.mdp, self.cell, self.row = mdp, cells.values[:, 0], payments.for_moves(*glued.moves())
        self.values = RouteValues(payments, glued.places, glued.places, is_reused=False)

    def __call__(
        self, reward: Float[np.ndarray, "states *actions"], alpha: float | None
    ) -> Float[np.ndarray, "states actions"] | None:
        """None if some value is infinite."""
        paid, (state, column, next_state, _) = reward.ravel()[self.cell], self.mdp.transitions
        if alpha is None:
            values = self.values.best(paid)
        else:
            values = None if (sums := self.values(alpha * paid)) is None else sums.values / alpha
        if values is None:
            return None
        q = np.full(self.mdp.legal.shape, -np.inf)
        q[state, column] = paid[self.row] + values[next_state]
        best = q.max(axis=1, keepdims=True)
        return np.where(self.mdp.legal & (q >= best - ROUNDING * np.abs(best)), best, q)
