"""The rows of a prediction, and what each decision and each ending adds to them."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sparse
from jaxtyping import Bool, Float

from jbirl.core.labels import Labels
from jbirl.mdp.task_table import Positions, TaskTable
from jbirl.problem import Problem

Totals = Float[np.ndarray, "quantities draws"]


class Quantities:
    """Of one problem in tasks. Each but `value` is linear in how often each move is made."""

    def __init__(self, problem: Problem) -> None:
        tasks, has_features = problem.mdp, isinstance(problem.reward, TaskTable)
        self.payments, one = problem.payments, Labels([""])
        features = self.payments.table.columns if has_features else Labels()
        self.labels = {"visits": tasks.states, "action": tasks.actions, "feature": features, "ends": tasks.states}
        self.labels |= {"length": one, "value": one}
        edges = np.cumsum([0, *map(len, self.labels.values())]).tolist()
        self.first, self.size = dict(zip(self.labels, edges, strict=False)), edges[-1]

    def zeros(self, draws: int) -> Totals:
        return np.zeros((self.size, draws))

    def of(self, totals: Totals, quantity: str) -> Totals:
        return totals[self.first[quantity] :][: len(self.labels[quantity])]

    def of_decisions(self, state: Positions, action: Positions, paid: Positions) -> sparse.csc_array:
        """A column for each decision. `paid` is its row among the payments."""
        return self._columns(paid, np.ones(len(state), bool), visits=state, action=action, length=0 * state)

    def of_endings(self, state: Positions, paid: Positions, is_terminal: Bool[np.ndarray, " n"]) -> sparse.csc_array:
        """A column for each episode that can go no further. Only a terminal state counts as visited."""
        return self._columns(paid, is_terminal, visits=state, ends=state)

    def of_moves(
        self, task: Positions, state: Positions, action: Positions, reached: Positions, is_time_up: np.ndarray | bool
    ) -> sparse.csc_array:
        """A column for each decision, with the ending that it brings about, if any."""
        made = self.of_decisions(state, action, self.payments.for_moves(task, state, action, reached))
        is_terminal = self.payments.tasks.is_terminal(task, reached)
        paid = np.where(is_terminal | is_time_up, self.payments.for_ends(task, reached), -1)
        return made + self.of_endings(reached, paid, is_terminal)

    def _columns(self, paid: Positions, counts: Bool[np.ndarray, " n"], **labels: Positions) -> sparse.csc_array:
        features = np.arange(len(self.labels["feature"]))
        collected = self.payments.table.values[paid[:, None], features] * (paid >= 0)[:, None]
        ones = np.column_stack([self.first[name] + label for name, label in labels.items()])
        rows = np.hstack([ones, np.broadcast_to(self.first["feature"] + features, collected.shape)])
        entries = np.hstack([np.broadcast_to(counts[:, None], ones.shape), collected])
        edges = np.arange(len(paid) + 1) * rows.shape[1]
        return sparse.csc_array((entries.ravel(), rows.ravel(), edges), (self.size, len(paid)))
