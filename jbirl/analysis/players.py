"""Experts under many θ at once, one a lane: their Q in the tasks that each plays, and their choices."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jbirl.analysis.batches import Draws, chunk_rows, chunks
from jbirl.analysis.numpy_solver import solve_in_numpy
from jbirl.analysis.planning import Planner
from jbirl.analysis.scenarios import LEAST_PROBABILITY
from jbirl.analysis.solving import Solved, solved_linearly, with_rewards
from jbirl.analysis.variants import Variants
from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.sparse import rank_in_group, spans
from jbirl.data.decisions import Decisions
from jbirl.fast.shortcut import ANY_PLANNER, may_take
from jbirl.mdp.glued import Glued
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Places
from jbirl.model.agents.choice_rule import log_policy
from jbirl.model.rewards import Linear, rewards_on_host
from jbirl.problem import Problem

# Lanes are played together until their tables have this many entries, since a step's cost is mostly fixed.
ENTRIES_AT_ONCE = 2**22
# What other evidence there is makes no difference to playing.
ROUTES = ANY_PLANNER | {"tasks", "evidence"}

Shares = Float[np.ndarray, " n"]
ByOption = Float[np.ndarray, "lanes steps options"]
Menu = tuple[Positions, Positions, Shares]
"""For each option at some places: its place, its position in the tasks' pairs, and a number."""


class Starts(NamedTuple):
    """Each episode starts at its `time`, and makes at most its `steps` decisions."""

    subject: Positions
    task: Positions
    state: Positions
    time: Positions
    steps: Positions
    observed: Positions
    """The episode that it is a copy of."""

    def take(self, episodes: Positions) -> Starts:
        return Starts(*(part[episodes] for part in self))


class Played(NamedTuple):
    """One decision in each of some episodes."""

    episode: Positions
    time: Positions
    state: Positions
    action: Positions
    reached: Positions
    columns: dict[str, Shares]


@dataclasses.dataclass(frozen=True, eq=False)
class Players:
    """Lane `draw × subjects + subject` is that subject under that draw. Pooled subjects count as one."""

    problem: Problem
    draws: Draws
    columns: Int[np.ndarray, "subjects pooled"]
    """Where each subject's θ of the pooled problem is in a draw."""
    tolerance: float = 0.0
    """How far a logit may be out, beyond rounding."""
    fitted: Problem | None = None
    """Under a scenario, whose `problem` lacks the data: the problem in tasks whose episodes are played again."""
    variants: Variants | None = None
    """With types or conditions. The draw of a lane is then one of its variants of a draw."""

    @staticmethod
    def of(problem: Problem, draws: Draws, tolerance: float = 0.0) -> Players:
        if np.shape(draws)[1:] != (len(problem.parameters),):
            raise InputError(f"expected {len(problem.parameters)} parameters, got the shape {np.shape(draws)[1:]}")
        columns = np.stack(
            [problem.columns_of(name) for name in problem.sections.subjects] or [problem.pooled.columns_of()]
        )
        return Players(problem.in_tasks, draws, columns, tolerance, variants=Variants.of(problem, draws))

    @property
    def observed(self) -> Decisions:
        return (self.fitted or self.problem).demos.table

    @functools.cached_property
    def in_one_world(self) -> Problem:
        """With the tasks of the observed episodes glued."""
        if self.fitted is None:
            return self.problem.in_one_world
        return self.problem.on(Glued.of(self.problem.mdp, self.fitted.used))

    def lane(self, draw: Positions | int, subject: Positions) -> Positions:
        return draw * len(self.columns) + subject * (len(self.columns) > 1)

    def theta(self, lanes: Positions) -> Draws:
        draw, subject = np.divmod(lanes, len(self.columns))
        if self.variants is not None:
            return self.variants.theta(draw, self.columns[subject])
        return self.draws[draw[:, None], self.columns[subject]].astype(float)

    def plans(self, lane: Positions, task: Positions) -> Iterator[tuple[Positions, Positions, Plans]]:
        """These rows a part at a time: their positions, their lanes among the part's plans, and those plans."""
        expert = self.problem.expert
        tasks, is_linear = (
            self.problem.mdp,
            self.problem.mdp.are_routes and expert.soft and may_take(self.problem, ROUTES),
        )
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
        elif len(lane) and self.problem.expert.is_planner and (tasks.discount < 1 or tasks.horizon):
            count = len(self.columns)
            played, subject = np.divmod(np.unique(task * np.int64(count) + lane % count), count)
            used, first = np.unique(played, return_index=True)
            casts: dict[bytes, int] = {}
            cast = [casts.setdefault(who.tobytes(), len(casts)) for who in np.split(subject, first[1:])]
            part = np.array(cast)[np.searchsorted(used, task)]
        order = np.argsort(part, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(part[order])) + 1)

    def split(self, theta: Draws) -> dict[str, Any]:
        named = self.problem.space.split(theta)
        # A draw that was stored in float32 may have been rounded up to 1.
        highest = limits.MAX_DISCOUNT if "discount" in self.problem.space.inferred else 1
        return named | {"discount": np.minimum(named["discount"], highest)}

    def _linear(self, lanes: Positions, batch: Positions) -> Plans | None:
        problem, theta = self.problem, self.theta(lanes)
        if (solved := self._solved_linearly(theta[0], batch)) is None:
            return None

        def q(lane: Positions, here: Places, step: Positions) -> Menu:
            keys, which = np.unique(problem.mdp.key(*here), return_inverse=True)
            place, pair, values = solved.q(*problem.mdp.places(keys))
            owner, option = spans(np.searchsorted(place, which), np.searchsorted(place, which, "right"))
            return owner, pair[option], values[option]

        return Plans(problem, self.split(theta), q, None)

    def _solved_linearly(self, theta: Float[np.ndarray, " pooled"], batch: Positions) -> Solved | None:
        problem, named = self.problem, self.split(theta[None])
        payments = with_rewards(problem.payments, rewards_on_host(problem.reward_map, named["reward"])[0])
        return solved_linearly(payments, float(named["alpha"][0]), batch)

    def _tabled(self, lanes: Positions, glued: Glued) -> Plans:
        problem, tasks, theta = self.problem, glued.tasks, self.theta(lanes)
        place, pair = tasks.options(*glued.places)
        table = self.q(theta, glued)
        keys, edges = tasks.key(*glued.places), np.searchsorted(place, np.arange(glued.mdp.n_states + 1))

        def q(lane: Positions, here: Places, step: Positions) -> Menu:
            at = np.searchsorted(keys, tasks.key(*here))
            owner, option = spans(edges[at], edges[at + 1])
            return owner, pair[option], table[lane[owner], step[owner] if tasks.horizon else 0, option]

        return Plans(problem, self.split(theta), q, self.true_probabilities(theta))

    def true_probabilities(self, theta: Draws) -> Float[np.ndarray, "lanes outcomes"] | None:
        """Where they are inferred."""
        return self._believed(theta) if self.problem.dynamics and self.problem.dynamics.are_true else None

    def _believed(self, theta: Draws) -> Float[np.ndarray, "lanes outcomes"] | None:
        dynamics = self.problem.dynamics
        return None if dynamics is None else np.maximum(dynamics.on_host(self.split(theta)["world"]), LEAST_PROBABILITY)

    def q(self, theta: Draws, glued: Glued) -> ByOption:
        """What the agent chooses by: its plan's Q, or else its own logits over α."""
        if self.problem.expert.is_planner:
            return self.planned_q(theta, glued)
        world, mdp = self.problem.on(glued), glued.mdp
        planner = Planner(world, dataclasses.replace(mdp, discount=world.highest_discount).unrolled)
        q = np.concatenate([planner(chunk)[:count] for chunk, count in chunks(mdp.unrolled, theta)])
        return q.reshape(len(q), -1, *mdp.legal.shape)[:, : mdp.horizon or 1, mdp.legal]

    def planned_q(self, theta: Draws, glued: Glued) -> ByOption:
        problem, mdp = self.problem, glued.mdp
        if mdp.is_large_network and problem.expert.soft and may_take(problem, ROUTES):
            each = (self._solved_linearly(one, np.unique(glued.places.task)) for one in theta)
            found = [solved.q(*glued.places)[2] for solved in each if solved is not None]
            if len(found) == len(theta):
                return np.array(found)[:, None]
        believed = None if (every := self._believed(theta)) is None else every[:, glued.outcomes]
        payments = problem.payments
        paid = payments.for_moves(*glued.moves()) if payments.on == "pair" else payments.rows_in(glued)
        firsts = np.flatnonzero(np.diff(mdp.listed_moves.pair, prepend=-1))
        # Sweeps go on until the most patient lane of a chunk has settled. One pass costs mostly the same for any.
        order = np.argsort(self.split(theta)["discount"])
        is_one_pass = (mdp.horizon or mdp.levels is not None) and mdp.dead_ends is None
        table = np.empty((len(theta), mdp.horizon or 1, len(firsts)))
        for rows in (
            [order] if is_one_pass else (order[some] for some, _ in chunk_rows(mdp.unrolled, *[len(theta)] * 2))
        ):
            named, own = self.split(theta[rows]), None if believed is None else believed[rows]
            rewards = self._rewards(named["reward"], paid)
            if payments.on == "pair":
                terms = rewards * (mdp.transitions.probability if own is None else own)
                rewards = np.zeros((len(rows), *mdp.legal.shape))
                rewards[:, mdp.legal] = np.add.reduceat(terms, firsts, axis=1)
            softness, tolerance = named["alpha"] if problem.expert.soft else None, self.tolerance / named["alpha"]
            q = solve_in_numpy(mdp.unrolled, rewards, payments.on, named["discount"], softness, tolerance, own)
            table[rows] = q.reshape(len(q), -1, *mdp.legal.shape)[:, : mdp.horizon or 1, mdp.legal]
        return table

    def _rewards(self, weights: Draws, rows: Positions) -> Float[np.ndarray, "lanes rows"]:
        """Of these rows of the payments, which may be few among very many."""
        if isinstance(reward_map := self.problem.reward_map, Linear):
            return weights @ np.asarray(reward_map.features)[rows].T
        return rewards_on_host(reward_map, weights)[:, rows]


class Plans(NamedTuple):
    """What some lanes do in some tasks."""

    problem: Problem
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
        alpha, lapse, repeat = (self.settings[name][lane] for name in ("alpha", "lapse", "repeat"))
        cell = owner, rank_in_group(owner)
        table, is_repeat = np.full((2, len(lane), cell[1].max(initial=0) + 1), [[[-np.inf]], [[0.0]]])
        table[cell], is_repeat[cell], legal = q, tasks.pairs.action[pair] == last[owner], np.zeros(table.shape, bool)
        legal[cell] = True
        shares = np.exp(
            log_policy(table, legal, alpha, lapse, repeat[:, None] * is_repeat if repeat.any() else None)[cell]
        )
        kept = np.bincount(owner, shares)[owner] > 0
        return owner[kept], pair[kept], shares[kept]

    def moves(self, lane: Positions, pair: Positions) -> Menu:
        """Each of these pairs' next states, with its probability."""
        outcomes, (owner, outcome) = self.problem.mdp.outcomes, self.problem.mdp.outcomes_of(pair)
        known = self.probabilities is None
        chances = outcomes.probability[outcome] if known else self.probabilities[lane[owner], outcome]  # type: ignore[index]
        return owner, outcomes.next_state[outcome], chances


def drawn(generator: np.random.Generator, menu: Menu) -> tuple[Positions, Positions]:
    """The places that have options, and one option of each."""
    place, option, shares = menu
    sizes = np.bincount(place)
    places = np.flatnonzero(sizes)
    end, cumulative = np.cumsum(sizes[places]), np.append(0, np.cumsum(shares))
    point = cumulative[end - sizes[places]] + generator.random(len(places))
    return places, option[np.minimum(np.searchsorted(cumulative, point, "right"), end) - 1]
