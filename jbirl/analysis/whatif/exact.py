"""Exact expectations for an agent with no memory, whose episodes are a Markov chain under each draw."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sparse
from jaxtyping import Bool, Float
from scipy.sparse.csgraph import dijkstra

from jbirl.analysis.whatif.cases import Cast
from jbirl.analysis.whatif.chains import ByEdge, ByNode, Chain
from jbirl.analysis.whatif.quantities import Quantities, Totals
from jbirl.analysis.whatif.starts import FOR_EVER, Design, stranded
from jbirl.core.errors import InputError
from jbirl.core.sparse import find, rank_in_group, spans
from jbirl.core.wording import either, option
from jbirl.mdp.glued import Glued
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Places
from jbirl.model.agents.choice_rule import log_policy
from jbirl.problem import Problem

ENTRIES_AT_ONCE = 2**21


class Walkers(NamedTuple):
    """Episodes under some lanes."""

    lane: Positions
    node: Positions
    time: Positions
    steps: Positions
    weight: Float[np.ndarray, "n types"]


def expected_totals(cast: Cast, design: Design) -> Totals:
    problem, starts = cast.problem, design.starts
    tasks, quantities = problem.mdp, Quantities(problem)
    totals = quantities.zeros(cast.n_draws)
    for batch in tasks.batches(np.unique(starts.task)):
        whole = Glued.of(tasks, batch)
        inside = design.take(np.flatnonzero(np.isin(starts.task, batch)))
        for at in np.flatnonzero(~whole.mdp.deciding[whole.position(inside.starts.task, inside.starts.state)]):
            raise stranded(tasks, inside.starts.task[at], inside.starts.state[at])
        if design.is_long_run and not design.is_given:
            Walks(cast, whole, whole).require_one_long_run()
        for part, reachable in _groups(cast.problem, whole, inside):
            is_all = reachable.all()
            glued = whole if is_all else Glued.at(tasks, Places(*(side[reachable] for side in whole.places)))
            # An agent's own code is shown the world that it was fitted in.
            Walks(cast, glued, glued if problem.expert.is_planner else whole).add_to(totals, quantities, part)
    return totals


def _groups(problem: Problem, whole: Glued, design: Design) -> Iterator[tuple[Design, Bool[np.ndarray, " places"]]]:
    """Subjects who can reach the same places share a chain, and no others are solved for."""
    starts, (state, _, next_state, _) = design.starts, whole.mdp.transitions
    graph = sparse.csr_array((np.ones(len(state)), (state, next_state)), (whole.mdp.n_states,) * 2)
    # Where the solver is compiled, each further world would cost a compilation.
    is_apart = problem.expert.is_planner and not whole.mdp.may_not_end and whole.mdp.dead_ends is None
    key = 2 * starts.subject * is_apart + (starts.steps == FOR_EVER)
    order, place = np.argsort(key, kind="stable"), whole.position(starts.task, starts.state)

    @functools.cache
    def reached_from(sources: tuple[int, ...]) -> bytes:
        return np.flatnonzero(np.isfinite(dijkstra(graph, indices=sources, unweighted=True, min_only=True))).tobytes()

    groups: dict[tuple[bytes, int], list[Positions]] = {}
    for rows in np.split(order, np.flatnonzero(np.diff(key[order])) + 1):
        groups.setdefault((reached_from(tuple(np.unique(place[rows]))), key[rows[0]] % 2), []).append(rows)
    for (places, _), members in groups.items():
        yield design.take(np.concatenate(members)), np.isin(np.arange(graph.shape[0]), np.frombuffer(places, int))


class Walks:
    """The chain of a world. Its first nodes are the places; under a habit, others stand for a place and a last action.

    A *choice* is an option at a node, and an edge is a choice and where it leads. `solved` includes `glued`.
    Episodes walk on a copy of the chain for each type, and a switch of type leads from one copy to another.
    """

    def __init__(self, cast: Cast, glued: Glued, solved: Glued) -> None:
        self.cast, self.glued, self.solved, self.tasks = cast, glued, solved, glued.tasks
        problem, tasks, mdp = cast.problem, glued.tasks, glued.mdp
        place, pair = tasks.options(*glued.places)
        at = solved.position(*glued.places)
        in_solved = np.flatnonzero(np.isin(np.nonzero(solved.mdp.legal)[0], at))
        is_open = solved.mdp.deciding[at][place]
        if problem.expert.plans and "lapse" not in problem.space:
            is_open &= solved.mdp.safe[solved.mdp.legal][in_solved]
        place, pair, in_solved = place[is_open], pair[is_open], in_solved[is_open]
        action, repeated = tasks.pairs.action[pair], np.arange(len(pair) * ("repeat" in problem.space))

        self.place = np.append(np.arange(mdp.n_states), place[repeated])
        node, option = spans(np.searchsorted(place, self.place), np.searchsorted(place, self.place, "right"))
        self.cell, self.option = (rank_in_group(node), node), in_solved[option]
        self.is_repeat = option == node - mdp.n_states
        self.choice, self.outcome = tasks.outcomes_of(pair[option])
        task, state = (side[place[option[self.choice]]] for side in glued.places)
        self.moves = task, state, action[option[self.choice]], tasks.outcomes.next_state[self.outcome]
        head = glued.position(task, self.moves[3])
        again = find((place * np.int64(tasks.n_actions) + action)[repeated], head * tasks.n_actions + self.moves[2])
        self.chain = Chain(node[self.choice], np.where(again >= 0, mdp.n_states + again, head), len(self.place))
        count = len(cast.types)
        self.switches = np.nonzero(np.eye(count) if cast.switch is None else np.ones((count, count)))
        ends = zip(self.switches, (self.chain.tail, self.chain.head), strict=True)
        tail, head = (np.add.outer(kind * self.chain.size, end).ravel() for kind, end in ends)
        self.copies = Chain(tail, head, count * self.chain.size)

    def add_to(self, totals: Totals, quantities: Quantities, design: Design) -> None:
        cast, tasks = self.cast, self.tasks
        design = design.take(np.argsort(design.starts.subject, kind="stable"))
        starts, place = design.starts, self.glued.position(design.starts.task, design.starts.state)
        self._require_an_answer(design)
        members, first = np.unique(starts.subject, return_index=True)
        edges, by_move = np.append(first, len(place)), quantities.of_moves(*self.moves, False)
        at_time_up = quantities.of_moves(*self.moves, True) - by_move if tasks.horizon else None
        size = max(len(self.copies.tail), self.solved.mdp.legal.size * (tasks.horizon or 1), cast.problem.space.size)
        count, width = cast.n_draws * len(members), max(1, ENTRIES_AT_ONCE // max(size, len(place) // len(members)))
        for begin in range(0, count, width):
            draw, who = np.divmod(np.arange(begin, min(begin + width, count)), len(members))
            lane, row = spans(edges[who], edges[who + 1])
            weights = cast.weights(design, row, draw[lane])
            walkers = Walkers(lane, place[row], starts.time[row], starts.steps[row], weights)
            thetas = [players.theta(players.lane(draw, members[who])) for players in cast.types]
            plans = [(theta, cast.types[0].q(theta, self.solved)) for theta in thetas]
            chances = functools.lru_cache(1)(functools.partial(self._chances_of_all, plans, draw))
            firsts, own = np.flatnonzero(np.diff(draw, prepend=-1)), totals[:, draw[0] : draw[-1] + 1]
            for adds, taken in zip((by_move, at_time_up), self._taken(chances, walkers, design), strict=True):
                if adds is not None:
                    own += adds @ np.add.reduceat(taken, firsts, axis=1).reshape(-1, adds.shape[1], len(firsts)).sum(0)
            for plan, weight in zip(plans, weights.T, strict=True) if cast.problem.expert.plans else ():
                values = weight * self._values(*plan, walkers)
                quantities.of(own, "value")[0] += np.bincount(draw[lane] - draw[0], values)

    def require_one_long_run(self) -> None:
        number, task = self.chain.closed_class, self.glued.places.task[self.place]
        nodes = np.flatnonzero(number >= 0)
        nodes = nodes[np.unique(number[nodes], return_index=True)[1]]
        nodes = nodes[np.argsort(task[nodes], kind="stable")]
        for at in np.flatnonzero(np.diff(task[nodes]) == 0):
            raise InputError(
                f"the long run depends on the start, since {self._name(nodes[at])} and {self._name(nodes[at + 1])} "
                f"never lead to each other; give one with {option('start', 'STATE')}"
            )

    def _require_an_answer(self, design: Design) -> None:
        if design.is_long_run:
            for node in self.chain.head[self.chain.stops[self.chain.head]]:
                raise InputError(
                    f"{option('long_run')} needs episodes that never end, and these can end at {self._name(node)}"
                )
        elif design.starts.steps[0] == FOR_EVER:
            for node in np.flatnonzero(self.chain.closed_class >= 0):
                raise InputError(
                    f"an episode that reaches {self._name(node)} is stranded, since no terminal state can be reached "
                    f"from there; to follow it for some decisions, give {_steps()}"
                )

    def _taken(self, chances: Callable[[int], ByEdge], walkers: Walkers, design: Design) -> tuple[ByEdge, ByEdge]:
        """How often each edge is taken, and how often with the last decision that a horizon allows."""
        chain, horizon, lanes, is_long_run = self.copies, self.tasks.horizon, walkers.lane[-1] + 1, design.is_long_run
        taken, last = np.zeros((2, len(chain.tail), lanes))

        def starting(some: np.ndarray | slice) -> ByNode:
            mass = np.zeros((len(self.cast.types), self.chain.size, lanes))
            for own, weight in zip(mass, walkers.weight.T, strict=True):
                np.add.at(own, (walkers.node[some], walkers.lane[some]), weight[some])
            return mass.reshape(-1, lanes)

        if walkers.steps[0] == FOR_EVER:
            visits = (chain.long_run if is_long_run else chain.visits)(starting(slice(None)), chances(0))
            if visits is None:
                what = "leave some states" if is_long_run else "end"
                raise InputError(f"under some draws episodes all but never {what}, so give a limit with {_steps()}")
            return visits[chain.tail] * chances(0), last
        # Without a horizon time means nothing, so shorter episodes start later, and all end together.
        time = walkers.time if horizon else walkers.steps.max() - walkers.steps
        for end in np.unique(ends := time + walkers.steps):
            mass, times = np.zeros((chain.size, lanes)), set(time[ends == end].tolist())
            for now in range(min(times), end):
                if now in times:
                    mass += starting((ends == end) & (time == now))
                flow = mass[chain.tail] * chances(now if horizon else 0)
                taken += flow
                mass = chain.after(flow)
            last += flow * (end == horizon)
        return taken, last

    def _chances_of_all(self, plans: list[tuple[np.ndarray, np.ndarray]], draw: Positions, step: int) -> ByEdge:
        """Of the edges of the `copies`, from each type's θ and Q."""
        each, (before, after) = [self._chances(*plan, step) for plan in plans], self.switches
        if (switch := self.cast.switch) is None:
            return np.vstack(each)
        return np.vstack([each[one] * switch[one, other, draw] for one, other in zip(before, after, strict=True)])

    def _chances(self, theta: np.ndarray, q: Float[np.ndarray, "lanes steps options"], step: int) -> ByEdge:
        named, offered = self.cast.types[0].split(theta), q[:, step].T[self.option]
        for node in self.cell[1][~(offered < np.inf).all(axis=1)]:
            raise InputError(f"at discount 1 the values are infinite at {self._name(node)}, since a cycle pays")
        shape = self.cell[0].max() + 1, self.chain.size
        table, legal, is_repeat = np.full((*shape, len(theta)), -np.inf), *np.zeros((2, *shape, 1), bool)
        table[self.cell], legal[self.cell], is_repeat[self.cell] = offered, True, self.is_repeat[:, None]
        habit = np.moveaxis(is_repeat * named["repeat"], 0, -1) if self.is_repeat.any() else None
        logs = log_policy(np.moveaxis(table, 0, -1), np.moveaxis(legal, 0, -1), named["alpha"], named["lapse"], habit)
        policy, inferred = np.exp(np.moveaxis(logs, -1, 0)[self.cell]), self.cast.types[0].true_probabilities(theta)
        moving = self.tasks.outcomes.probability[:, None] if inferred is None else inferred.T
        return policy[self.choice] * moving[self.outcome]

    def _values(self, theta: np.ndarray, q: np.ndarray, walkers: Walkers) -> Float[np.ndarray, " walkers"]:
        expert, node = self.cast.problem.expert, self.cell[1]
        planned = q if expert.is_planner else self.cast.types[0].planned_q(theta, self.solved)
        walker, choice = spans(np.searchsorted(node, walkers.node), np.searchsorted(node, walkers.node, "right"))
        table = np.full((self.cell[0].max() + 1, len(walkers.node)), -np.inf)
        table[self.cell[0][choice], walker] = planned[walkers.lane[walker], walkers.time[walker], self.option[choice]]
        alpha = self.cast.types[0].split(theta)["alpha"][walkers.lane]
        return np.logaddexp.reduce(alpha * table) / alpha if expert.soft else table.max(axis=0)

    def _name(self, node: int | np.integer) -> str:
        return self.tasks.describe_place(*(side[self.place[node]] for side in self.glued.places))


def _steps() -> str:
    return either("steps=N", "--steps N")
