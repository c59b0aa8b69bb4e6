"""α·V at chosen states of many tasks, with one factorisation for all that differ only in where they end.

A task that adds ways out has the sums P(·, its own sink). One with a goal g has z(g) · P(·, g) / P(g, g), since a path
to g in the shared network is a first arrival followed by returns. Any other task is factorised alone. So is every task
whose sums the shared network cannot give: they underflow, or only a cycle that it never goes round pays.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse as sparse
from jaxtyping import Bool, Int
from scipy.sparse.csgraph import dijkstra

from jbirl.fast.routes.elimination import Elimination
from jbirl.fast.routes.network import Factorisation, Indices, Network, Sums, Vector
from jbirl.mdp.task_table import SHARED
from jbirl.mdp.tasks import Places
from jbirl.model.payments import NOTHING, Payments

# Within these, whatever underflows on the way is too small to count.
SMALLEST_SUM, LARGEST_LOG_WEIGHT = 1e-200, 200.0
MAX_CANCELLATION = 1e4
# Planning an elimination pays for many sinks, if few nodes are asked about for each.
MIN_ELIMINATED_SINKS, MAX_ELIMINATED_QUESTIONS_A_NODE = 16, 2
NETWORKS_KEPT = 64


class Arcs(NamedTuple):
    """A network whose arcs pay for a move and, into a sink, for the terminal state too."""

    network: Network
    rows: Int[np.ndarray, "2 arcs"]
    node_of: Indices

    @staticmethod
    def of(tail: Indices, head: Indices, rows: Indices, size: tuple[int, int], starts: Indices) -> Arcs:
        network, kept, node_of = Network(tail, head, *size).pruned(starts)
        return Arcs(network, rows[:, kept], node_of)

    def log_weights(self, paid: Vector) -> Vector:
        return np.append(paid, 0)[self.rows].sum(axis=0)

    def by_row(self, by_log_weight: Vector, count: int) -> Vector:
        return sum(np.bincount(row % (count + 1), by_log_weight, count + 1) for row in self.rows)[:-1]  # type: ignore[index]


class RouteValues:
    """Values at the places `asked`. They are infinite if any is that can be reached from the places `visited`."""

    def __init__(self, payments: Payments, asked: Places, visited: Places, *, is_reused: bool) -> None:
        self.payments, self.asked, self.visited, tasks = payments, asked, visited, payments.tasks
        self.at_end = tasks.ends_well(*asked)
        self.end_rows = payments.for_ends(*(part[self.at_end] for part in asked))
        self.used = np.unique(visited.task)
        self.shared = _SharedTasks.of(self, is_reused=is_reused)
        self.others = self.used if self.shared is None else np.setdiff1d(self.used, self.shared.members)
        self.kept = {task: _OneTask(self, task) for task in self.others.tolist()}
        self.can_end = self.at_end.copy()
        for part in (self.shared, *self.kept.values()):
            if part is not None:
                self.can_end[part.answered] = True

    def __call__(self, paid: Vector) -> Sums | None:
        """From α × the reward of each row. −inf where no path ends, and None if the values are infinite."""
        values, pulls = np.full(len(self.at_end), -np.inf), []
        values[self.at_end], alone = np.append(paid, 0)[self.end_rows], self.others
        with np.errstate(all="ignore"):
            if self.shared is not None:
                sums, doubtful = self.shared(paid)
                alone = np.append(doubtful, alone)
                if sums is not None:
                    values[self.shared.answered] = sums.values
                    pulls.append((self.shared.answered, sums.pull_back))
            for task in alone.tolist():
                one = self._alone(task)
                if (found := one(paid)) is None:
                    return None
                values[one.answered] = found.values
                # Solved again if it is needed, so that memory does not hold a factorisation for every task.
                pulls.append((one.answered, functools.partial(self._pull_back_alone, task, paid)))

        def pull_back(by_value: Vector) -> Vector:
            by_row = np.bincount(self.end_rows % (len(paid) + 1), by_value[self.at_end], len(paid) + 1)[:-1]
            with np.errstate(all="ignore"):
                return sum((pull(by_value[answered]) for answered, pull in pulls), by_row)

        return Sums(values, pull_back)

    def _alone(self, task: int) -> _OneTask:
        """Of the tasks that usually share a network, the first few to need their own keep it."""
        one = self.kept.get(task) or _OneTask(self, task)
        if len(self.kept) < len(self.others) + NETWORKS_KEPT:
            self.kept[task] = one
        return one

    def best(self, rewards: Vector) -> Vector | None:
        """The hard optimum's values, or None if a cycle pays."""
        values = np.full(len(self.at_end), -np.inf)
        values[self.at_end] = np.append(rewards, 0)[self.end_rows]
        for task in self.used.tolist():
            one = self._alone(task)
            if (found := one.best(rewards)) is None:
                return None
            values[one.answered] = found
        return values

    def _pull_back_alone(self, task: int, paid: Vector, by_value: Vector) -> Vector:
        sums = self._alone(task)(paid)
        assert sums is not None
        return sums.pull_back(by_value)


class _SharedTasks:
    """Sink 0 is the shared terminal states, and each member has one more."""

    @staticmethod
    def of(routes: RouteValues, *, is_reused: bool) -> _SharedTasks | None:
        members = routes.used[_differ_only_in_ends(routes.payments, routes.used)]
        shared = _SharedTasks(routes, members, is_reused=is_reused) if len(members) else None
        return shared if shared is not None and len(shared.answered) else None

    def __init__(self, routes: RouteValues, members: Indices, *, is_reused: bool) -> None:
        payments, tasks, asked = routes.payments, routes.payments.tasks, routes.asked
        self.members, states = members, tasks.n_states
        pair = np.flatnonzero((tasks.pairs.task == SHARED) | np.isin(tasks.pairs.task, members))
        owner, tail, head = tasks.pairs.task[pair], tasks.pairs.state[pair], tasks.outcomes.next_state[pair]
        ends = tasks.ends_well(owner, head)
        rows = np.stack([payments.for_pairs(owner, pair), np.where(ends, payments.for_ends(owner, head), NOTHING)])
        head = np.where(ends, states + np.where(owner == SHARED, 0, 1 + np.searchsorted(members, owner)), head)
        goal_task, goal = _goals(payments, members)
        goal_sink = 1 + np.searchsorted(members, goal_task)
        self.arcs = Arcs.of(
            np.append(tail, goal),
            np.append(head, states + goal_sink),
            np.hstack([rows, np.full((2, len(goal)), NOTHING)]),
            (states, 1 + len(members)),
            routes.visited.state[np.isin(routes.visited.task, members)],
        )

        # Four sums for each place: from it and from its task's goal, to the shared sink and to its own.
        places = np.flatnonzero(np.isin(asked.task, members) & ~routes.at_end)
        sink = 1 + np.searchsorted(members, asked.task[places])
        goal_node, self.goal_row = np.full((2, 1 + len(members)), -1)
        goal_node[goal_sink], self.goal_row[goal_sink] = self.arcs.node_of[goal], payments.for_ends(goal_task, goal)
        node, size = self.arcs.node_of[asked.state[places]], np.int64(1 + len(members))
        keys = np.stack([node * size, node * size + sink, goal_node[sink] * size, goal_node[sink] * size + sink])
        questions, which = np.unique(keys, return_inverse=True)
        network = self.arcs.network
        exists = network.connects(*np.divmod(questions, size))
        which = np.where(exists, np.cumsum(exists) - 1, -1)[which.reshape(keys.shape)]
        can_end = which[:2].max(axis=0) >= 0
        self.answered, self.which, self.sink = places[can_end], which[:, can_end], sink[can_end]

        node, sink = np.divmod(questions[exists], size)
        is_sparing = len(members) >= MIN_ELIMINATED_SINKS and len(node) <= MAX_ELIMINATED_QUESTIONS_A_NODE * states
        planned = Elimination.plan(network, node, sink) if is_reused and is_sparing and len(node) else None
        self.sums = planned or Factorisation(network, node, sink)

    def __call__(self, paid: Vector) -> tuple[Sums | None, Indices]:
        """And the tasks for which these cannot be trusted."""
        log_weights = self.arcs.log_weights(paid)
        weights = np.exp(log_weights)
        if log_weights.max(initial=-np.inf) > LARGEST_LOG_WEIGHT or (sums := self.sums(weights)) is None:
            return None, self.members
        elsewhere, own, goal_elsewhere, returns = np.append(sums.values, 0)[self.which]
        has_goal, goal_row = self.which[3] >= 0, self.goal_row[self.sink]
        at_goal, returns = np.exp(np.append(paid, 0)[goal_row]), np.where(has_goal, returns, 1)
        # Paths that go on from the goal to a shared terminal state end at the goal instead.
        gain = np.where(has_goal, (at_goal - goal_elsewhere) / returns, 1)
        z = elsewhere + own * gain
        is_sound = np.isfinite(z) & (z > SMALLEST_SUM * np.maximum(gain, 1)) & (elsewhere < MAX_CANCELLATION * z)
        doubtful = np.unique(self.sink[~is_sound])
        is_trusted = ~np.isin(self.sink, doubtful)

        def pull_back(by_value: Vector) -> Vector:
            by_z = by_value / z
            by_goal = has_goal * by_z * own / returns
            parts = np.where(is_trusted, [by_z, by_z * gain, -by_goal, -by_goal * gain, by_goal * at_goal], 0)
            count = len(sums.values) + 1
            by_sum = np.bincount(self.which.ravel() % count, parts[:4].ravel(), count)[:-1]
            by_end = np.bincount(goal_row % (len(paid) + 1), parts[4], len(paid) + 1)[:-1]
            return self.arcs.by_row(sums.pull_back(by_sum) * weights, len(paid)) + by_end

        has_overflowed = not np.isfinite(sums.values).all()
        return (None, self.members) if has_overflowed else (Sums(np.log(z), pull_back), self.members[doubtful - 1])


class _OneTask:
    """Weights are rescaled by a guess at the values, which changes no sum but keeps all within float64."""

    def __init__(self, routes: RouteValues, task: int) -> None:
        payments, tasks, asked = routes.payments, routes.payments.tasks, routes.asked
        places = tasks.places_of(np.array([task]))
        place, pair = tasks.options(*places)
        owner, head = np.full(len(pair), task), tasks.outcomes.next_state[pair]
        ends = tasks.ends_well(owner, head)
        rows = np.stack([payments.for_pairs(owner, pair), np.where(ends, payments.for_ends(owner, head), NOTHING)])
        head, starts = np.where(ends, tasks.n_states, head), routes.visited.state[routes.visited.task == task]
        self.arcs = Arcs.of(places.state[place], head, rows, (tasks.n_states, 1), starts)
        here = np.flatnonzero(asked.task == task)
        node = self.arcs.node_of[asked.state[here]]
        self.answered, self.node = here[node >= 0], node[node >= 0]
        self.sums = Factorisation(self.arcs.network, self.node, 0 * self.node)

    def __call__(self, paid: Vector) -> Sums | None:
        network, log_weights = self.arcs.network, self.arcs.log_weights(paid)
        if not network.nodes:
            return Sums(np.zeros(0), lambda _: np.zeros(len(paid)))
        tail, head, size = network.tail, network.head, network.nodes + 1
        guess, swept = self._lower_bound(log_weights), 0
        while True:
            scaled = log_weights + guess[head] - guess[tail]
            if scaled.max() <= LARGEST_LOG_WEIGHT:
                weights = np.exp(scaled)
                if (sums := self.sums(weights)) is None:
                    return None
                if (np.isfinite(sums.values) & (sums.values > SMALLEST_SUM)).all():
                    break
            # As many sweeps as there are nodes settle the size of any finite value.
            if swept > 2 * size:
                return None
            for _ in range(sweeps := max(swept, 16)):
                guess, before = np.append(np.full(network.nodes, -np.inf), 0), guess
                np.logaddexp.at(guess, tail, log_weights + before[head])
            swept += sweeps

        def pull_back(by_value: Vector) -> Vector:
            return self.arcs.by_row(sums.pull_back(by_value / sums.values) * weights, len(paid))

        return Sums(np.log(sums.values) + guess[self.node], pull_back)

    def best(self, rewards: Vector) -> Vector | None:
        network, paid = self.arcs.network, self.arcs.log_weights(rewards)
        values = self._lower_bound(paid)
        for _ in range(network.nodes + 1):
            before = values.copy()
            np.maximum.at(values, network.tail, paid + before[network.head])
            if (values == before).all():
                return values[self.node]
        return None

    def _lower_bound(self, paid: Vector) -> Vector:
        """The best path's total from each node, if no arc paid more than 0."""
        network = self.arcs.network
        costs = np.maximum(-paid, np.finfo(float).tiny), (network.head, network.tail)
        return -dijkstra(sparse.csr_array(costs, (network.nodes + 1,) * 2), indices=network.nodes)


def _goals(payments: Payments, among: Indices) -> Places:
    """The terminal states of these tasks at which the shared rows do not end a trip."""
    tasks = payments.tasks
    task, state = tasks.ends
    is_goal = np.isin(task, among) & ~tasks.ends_well(0 * task + SHARED, state)
    return Places(task[is_goal], state[is_goal])


def _differ_only_in_ends(payments: Payments, among: Indices) -> Bool[np.ndarray, " among"]:
    """Whether each task is the shared network with either one goal, or more pairs into shared terminal states."""
    tasks, own = payments.tasks, slice(payments.tasks.n_shared, None)
    (task, state, action), head = (part[own] for part in tasks.pairs), tasks.outcomes.next_state[own]
    nobody, deciding = 0 * task + SHARED, tasks.pairs.state[: tasks.n_shared]
    is_exit = tasks.is_terminal(task, head) & (tasks.pair_of(nobody, state, action) < 0)
    # A way out of a state that the shared rows end at would reopen it.
    is_exit &= np.isin(state, deciding) | ~tasks.has(nobody, state)
    goals = _goals(payments, among)
    count = np.bincount(goals.task, minlength=len(tasks))[among]
    fits = ~np.isin(among, task[~is_exit]) & (count + np.isin(among, task) <= 1)

    pair = np.arange(tasks.n_shared)
    head, nobody = tasks.outcomes.next_state[pair], 0 * pair + SHARED
    ends = head[tasks.ends_well(nobody, head)]
    usual = payments.for_pairs(nobody, pair), payments.for_ends(0 * ends + SHARED, ends)
    for at in np.flatnonzero(fits & payments.table.has_own_rows(among)):
        is_taken = ~np.isin(deciding, goals.state[goals.task == among[at]])
        moves, worth = payments.for_pairs(0 * pair + among[at], pair), payments.for_ends(0 * ends + among[at], ends)
        fits[at] = (moves == usual[0])[is_taken].all() and (worth == usual[1]).all()
    return fits
