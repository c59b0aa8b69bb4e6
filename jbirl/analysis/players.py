"""Experts under many θ at once, one a lane: their Q in the tasks that each plays, and their choices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jbirl import limits
from jbirl.analysis.batches import Draws, chunk_rows
from jbirl.analysis.numpy_solver import solve_in_numpy
from jbirl.analysis.scenarios import LEAST_PROBABILITY
from jbirl.errors import InputError
from jbirl.model.problem import Problem
from jbirl.model.rewards import rewards_on_host
from jbirl.sparse import spans
from jbirl.tasks.glued import Glued
from jbirl.tasks.problem import TaskProblem, as_tasks
from jbirl.tasks.solving import solved_linearly, with_rewards
from jbirl.tasks.table import Positions
from jbirl.tasks.tasks import Places

# Lanes are played together until their tables have this many entries, since a step's cost is mostly fixed.
ENTRIES_AT_ONCE = 2**22

Shares = Float[np.ndarray, " n"]
Menu = tuple[Positions, Positions, Shares]
"""For each option at some places: its place, its position in the tasks' pairs, and a number."""


@dataclasses.dataclass(frozen=True, eq=False)
class Players:
    """Lane `draw × subjects + subject` is that subject under that draw. Pooled subjects count as one."""

    problem: TaskProblem
    draws: Draws
    columns: Int[np.ndarray, "subjects pooled"]
    """Where each subject's θ of the pooled problem is in a draw."""
    tolerance: float = 0.0
    """How far a logit may be out, beyond rounding."""

    @staticmethod
    def of(problem: Problem, draws: Draws, tolerance: float = 0.0) -> Players:
        if np.shape(draws)[1:] != (len(problem.parameters),):
            raise InputError(f"expected {len(problem.parameters)} parameters, got the shape {np.shape(draws)[1:]}")
        columns = np.stack([problem.columns_of(name) for name in problem.sections.subjects or [None]])
        return Players(as_tasks(problem), draws, columns, tolerance)

    def lane(self, draw: Positions | int, subject: Positions) -> Positions:
        return draw * len(self.columns) + subject * (len(self.columns) > 1)

    def theta(self, lanes: Positions) -> Draws:
        draw, subject = np.divmod(lanes, len(self.columns))
        return self.draws[draw[:, None], self.columns[subject]].astype(float)

    def plans(self, lane: Positions, task: Positions) -> Iterator[tuple[Positions, Positions, Plans]]:
        """These rows a part at a time: their positions, their lanes among the part's plans, and those plans."""
        tasks, is_linear = self.problem.mdp, self.problem.mdp.are_routes and self.problem.expert.soft
        for rows in self._parts(lane, task, is_linear):
            used = np.unique(task[rows])
            for batch in tasks.batches(used):
                inside = rows[np.isin(task[rows], batch)]
                if is_linear and (plans := self._linear(lane[inside[:1]], batch)) is not None:
                    yield inside, 0 * inside, plans
                    continue
                glued, (lanes, own) = Glued.of(tasks, batch), np.unique(lane[inside], return_inverse=True)
                size = glued.mdp.legal.size * (tasks.horizon or 1) + self.problem.space.size
                size += len(tasks.outcomes.pair) * (self.problem.dynamics is not None)
                for first in range(0, len(lanes), width := max(1, ENTRIES_AT_ONCE // size)):
                    now = (own >= first) & (own < first + width)
                    yield inside[now], own[now] - first, self._tabled(lanes[first : first + width], glued)

    def _parts(self, lane: Positions, task: Positions, is_linear: bool) -> list[Positions]:
        """Rows that are solved together, so that a subject's lanes solve only the tasks that it did."""
        tasks, part = self.problem.mdp, 0 * lane
        if is_linear:
            part = lane
        # Where episodes must end the solver is compiled, so there all subjects share one world.
        elif len(lane) and (tasks.discount < 1 or tasks.horizon):
            count = len(self.columns)
            played, subject = np.divmod(np.unique(task * np.int64(count) + lane % count), count)
            used, first = np.unique(played, return_index=True)
            casts: dict[bytes, int] = {}
            cast = [casts.setdefault(who.tobytes(), len(casts)) for who in np.split(subject, first[1:])]
            part = np.array(cast)[np.searchsorted(used, task)]
        order = np.argsort(part, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(part[order])) + 1)

    def _split(self, theta: Draws) -> dict[str, Any]:
        named = self.problem.space.split(theta)
        # A draw that was stored in float32 may have been rounded up to 1.
        highest = limits.MAX_DISCOUNT if "discount" in self.problem.space.inferred else 1
        return named | {"discount": np.minimum(named["discount"], highest)}

    def _linear(self, lanes: Positions, batch: Positions) -> Plans | None:
        problem, named = self.problem, self._split(self.theta(lanes))
        payments = with_rewards(problem.payments, rewards_on_host(problem.reward_map, named["reward"])[0])
        if (solved := solved_linearly(payments, float(named["alpha"][0]), batch)) is None:
            return None

        def q(lane: Positions, here: Places, step: Positions) -> Menu:
            keys, which = np.unique(problem.mdp.key(*here), return_inverse=True)
            place, pair, values = solved.q(*problem.mdp.places(keys))
            owner, option = spans(np.searchsorted(place, which), np.searchsorted(place, which, "right"))
            return owner, pair[option], values[option]

        return Plans(problem, named, q, None)

    def _tabled(self, lanes: Positions, glued: Glued) -> Plans:
        problem, tasks, theta = self.problem, glued.tasks, self.theta(lanes)
        named, dynamics = self._split(theta), problem.dynamics
        believed = None if dynamics is None else np.maximum(dynamics.on_host(named["world"]), LEAST_PROBABILITY)
        place, pair = tasks.options(*glued.places)
        table = self._solved(theta, glued, None if believed is None else believed[:, glued.outcomes])
        keys, edges = tasks.key(*glued.places), np.searchsorted(place, np.arange(glued.mdp.n_states + 1))

        def q(lane: Positions, here: Places, step: Positions) -> Menu:
            at = np.searchsorted(keys, tasks.key(*here))
            owner, option = spans(edges[at], edges[at + 1])
            return owner, pair[option], table[lane[owner], step[owner] if tasks.horizon else 0, option]

        return Plans(problem, named, q, believed if dynamics is not None and dynamics.are_true else None)

    def _solved(
        self, theta: Draws, glued: Glued, believed: Float[np.ndarray, "lanes transitions"] | None
    ) -> Float[np.ndarray, "lanes steps options"]:
        problem, payments, mdp = self.problem, self.problem.payments, glued.mdp
        paid = payments.for_moves(*glued.moves()) if payments.on == "pair" else payments.rows_in(glued)
        firsts = np.flatnonzero(np.diff(mdp.listed_moves.pair, prepend=-1))
        # Sweeps go on until the most patient lane of a chunk has settled.
        order = np.argsort(self._split(theta)["discount"])
        table = np.empty((len(theta), mdp.horizon or 1, len(firsts)))
        for rows, _ in chunk_rows(mdp.unrolled, len(theta), len(theta)):
            named, own = self._split(theta[order[rows]]), None if believed is None else believed[order[rows]]
            rewards = rewards_on_host(problem.reward_map, named["reward"])[:, paid]
            if payments.on == "pair":
                terms = rewards * (mdp.transitions.probability if own is None else own)
                rewards = np.zeros((len(rows), *mdp.legal.shape))
                rewards[:, mdp.legal] = np.add.reduceat(terms, firsts, axis=1)
            softness, tolerance = named["alpha"] if problem.expert.soft else None, self.tolerance / named["alpha"]
            q = solve_in_numpy(mdp.unrolled, rewards, payments.on, named["discount"], softness, tolerance, own)
            table[order[rows]] = q.reshape(len(q), -1, *mdp.legal.shape)[:, : mdp.horizon or 1, mdp.legal]
        return table


class Plans(NamedTuple):
    """What some lanes do in some tasks."""

    problem: TaskProblem
    settings: dict[str, Float[np.ndarray, " lanes"]]
    q: Callable[[Positions, Places, Positions], Menu]
    probabilities: Float[np.ndarray, "lanes outcomes"] | None
    """Those by which each lane's world moves, unless they are the tasks' own."""

    def choices(self, lane: Positions, here: Places, step: Positions, last: Positions) -> Menu:
        """Each option's probability, after the `last` action or −1. A place with no decision to make has none."""
        tasks, (owner, pair, q) = self.problem.mdp, self.q(lane, here, step)
        for at in owner[~(q < np.inf)]:
            place = tasks.describe_place(here.task[at], here.state[at])
            raise InputError(f"at discount 1 the values are infinite at {place}, since a cycle pays")
        alpha, lapse, repeat = (self.settings[name][lane[owner]] for name in ("alpha", "lapse", "repeat"))
        logits, best = alpha * q + repeat * (tasks.pairs.action[pair] == last[owner]), np.full(len(lane), -np.inf)
        np.maximum.at(best, owner, logits)
        kept = best[owner] > -np.inf
        owner, pair, lapse, odds = owner[kept], pair[kept], lapse[kept], np.exp(logits[kept] - best[owner[kept]])
        return owner, pair, (1 - lapse) * odds / np.bincount(owner, odds)[owner] + lapse / np.bincount(owner)[owner]

    def moves(self, lane: Positions, pair: Positions) -> Menu:
        """Each of these pairs' next states, with its probability."""
        outcomes, (owner, outcome) = self.problem.mdp.outcomes, self.problem.mdp.outcomes_of(pair)
        known = self.probabilities is None
        chances = outcomes.probability[outcome] if known else self.probabilities[lane[owner], outcome]  # type: ignore[index]
        return owner, outcomes.next_state[outcome], chances
