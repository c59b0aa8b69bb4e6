"""Flows of a soft planner on a network, for all destinations from one factorisation.

A trip's probability is proportional to exp(α × its reward), and α·V is the log of the sum of those. So the expected
number of times that a move is made is the derivative of α·V at the start by that move's α × reward.
"""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np
import scipy.sparse as sparse

from jbirl.analysis.whatif.cases import Cast
from jbirl.analysis.whatif.quantities import Quantities, Totals
from jbirl.analysis.whatif.starts import FOR_EVER, Design, stranded
from jbirl.core.errors import InputError
from jbirl.core.sparse import find
from jbirl.fast.routes.values import RouteValues
from jbirl.fast.shortcut import PLAIN_PLANNER, may_take
from jbirl.mdp.graph import levels_of
from jbirl.mdp.task_table import SHARED, Positions
from jbirl.model.payments import Payments
from jbirl.model.rewards import rewards_on_host
from jbirl.problem import Problem

SUPPORTED = (PLAIN_PLANNER | {"tasks"}) - {"lapse"}


@dataclasses.dataclass(frozen=True, eq=False)
class Itemised(Payments):
    """Pays as `Payments` does, but from a row of its own for each pair and each end, so that each can be counted."""

    keys: Positions
    """Sorted. Each is an item, which is a pair or after those a state, and the table's row that pays for it."""

    @staticmethod
    def split_from(payments: Payments) -> Itemised:
        tasks, unnumbered = payments.tasks, Itemised(payments.tasks, payments.table, payments.on, np.zeros(0, int))
        shared, states = np.arange(tasks.n_shared), np.arange(tasks.n_states)
        keys = unnumbered._of_pairs(tasks.pairs.task, np.arange(len(tasks.pairs.task)))
        for task in (SHARED, *np.flatnonzero(payments.table.has_own_rows(np.arange(len(tasks))))):
            own = unnumbered._of_pairs(0 * shared + task, shared), unnumbered._of_ends(0 * states + task, states)
            keys = np.union1d(keys, np.concatenate(own))
        return dataclasses.replace(unnumbered, keys=keys)

    def for_pairs(self, task: Positions, pair: Positions) -> Positions:
        return find(self.keys, self._of_pairs(task, pair))

    def for_ends(self, task: Positions, state: Positions) -> Positions:
        return find(self.keys, self._of_ends(task, state))

    @property
    def items_and_rows(self) -> tuple[Positions, Positions]:
        item, row = np.divmod(self.keys, len(self.table.state) + 1)
        return item, row - 1

    def _of_pairs(self, task: Positions, pair: Positions) -> Positions:
        return self._key(pair, super().for_pairs(task, pair))

    def _of_ends(self, task: Positions, state: Positions) -> Positions:
        return self._key(len(self.tasks.pairs.task) + state, super().for_ends(task, state))

    def _key(self, item: Positions, row: Positions) -> Positions:
        return item * np.int64(len(self.table.state) + 1) + row + 1


def is_network(problem: Problem, design: Design) -> bool:
    """One world without cycles is quicker in one pass for many draws."""
    tasks, runs_to_end = problem.mdp, (design.starts.steps == FOR_EVER).all() and not design.is_long_run
    if not (tasks.are_routes and problem.expert.soft and runs_to_end and may_take(problem, SUPPORTED)):
        return False
    is_never_left = np.bincount(tasks.pairs.state, minlength=tasks.n_states) == 0
    has_cycle = levels_of(tasks.pairs.state, tasks.outcomes.next_state, is_never_left) is None
    return has_cycle or bool(tasks.n_shared and np.ptp(design.starts.task))


def route_totals(cast: Cast, design: Design) -> Totals:
    problem, starts = cast.problem, design.starts
    tasks, quantities, payments = problem.mdp, Quantities(problem), Itemised.split_from(problem.payments)
    keys, origin = np.unique(tasks.key(starts.task, starts.state), return_inverse=True)
    values = RouteValues(payments, places := tasks.places(keys), places, is_reused=True)
    for at in np.flatnonzero(~values.can_end):
        raise stranded(tasks, places.task[at], places.state[at])
    item, row = payments.items_and_rows
    pair, end = item[item < len(tasks.pairs.task)], item[item >= len(tasks.pairs.task)] - len(tasks.pairs.task)
    made = quantities.of_decisions(tasks.pairs.state[pair], tasks.pairs.action[pair], row[: len(pair)])
    by_item = sparse.hstack([made, quantities.of_endings(end, row[len(pair) :], end >= 0)], "csr")

    totals = quantities.zeros(cast.n_draws)
    for member in np.unique(starts.subject):
        own = np.flatnonzero(starts.subject == member)
        for draw, (kind, players) in itertools.product(range(cast.n_draws), enumerate(cast.types)):
            trips = np.bincount(origin[own], cast.weights(design, own, draw)[:, kind], len(keys))
            named = players.split(players.theta(players.lane(draw, np.array([member]))))
            alpha, rewards = named["alpha"][0], rewards_on_host(problem.reward_map, named["reward"])[0]
            if (sums := values(alpha * np.append(rewards, 0)[row])) is None:
                raise InputError("at discount 1 the values are infinite under some draws, since a cycle pays")
            totals[:, draw] += by_item @ sums.pull_back(trips).clip(0)
            quantities.of(totals, "value")[0, draw] += trips @ sums.values / alpha
    return totals
