"""Decisions in tasks, as decisions in a few worlds, so that the analyses of choices need know nothing of tasks.

Such a world is some tasks glued. On the linear path it is only the menus of options at the states that were visited.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.filtering import Filter
from jbirl.analysis.pointwise import Member, in_regimes, members_of
from jbirl.analysis.scenarios import Scenarios
from jbirl.analysis.situations import Situations
from jbirl.analysis.units import Rows
from jbirl.core.errors import InputError
from jbirl.data import decisions
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.tallies import Indices
from jbirl.data.task_demonstrations import TaskDemonstrations, in_tasks
from jbirl.fast.routes import likelihood as routes
from jbirl.mdp.glued import Glued
from jbirl.mdp.mdp import MDP, is_mostly_illegal
from jbirl.mdp.tasks import Places, Tasks
from jbirl.model.evidence.habits import require_order
from jbirl.model.evidence.sequences import require_readable
from jbirl.model.rewards import Gathered, rewards_on_host
from jbirl.posterior import Posterior
from jbirl.problem import Problem

# Draws are thinned to about this many pairs × tasks × members × draws, which takes some tens of seconds.
WORK = 1e9
SWEEPS_COST, ONE_PASS_COST, SEQUENCE_COST, TYPE_COST = 10, 5, 2, 8
NARROW_MENU = 16
# Every member who did any task of a world solves them all. That may cost this many times the need, plus so many pairs.
MAX_WASTE, FREE_PAIRS = 3, 2**14
# On routes each member of a batch costs a factorisation, beside which further destinations cost little.
MAX_WASTE_ON_ROUTES = 30
# More worlds than this are solved in NumPy, to this error in the logits, since each would cost a compilation.
MAX_COMPILED, LOGIT_TOLERANCE = 4, 1e-8


class Part(NamedTuple):
    """Some `rows` of the decisions. `problem` is the pooled model in their world, with the fitted ones there."""

    problem: Problem
    rows: Indices
    members: list[Member]
    situations: Situations
    states: Indices
    """The position of each of its world's states among those of the tasks."""
    tolerance: float | None
    types: tuple[Filter, Part] | None = None
    """With types, all the rows are one member's, and this has them as the pooled model's."""

    @property
    def row_at_each_place(self) -> Indices:
        situations, row = self.situations, np.empty(len(self.situations.possible), np.int64)
        row[situations.place[situations.situation[situations.observation]]] = self.rows
        return row

    @property
    def codes(self) -> Int[np.ndarray, "places outcomes"]:
        """An action's position, or the number of actions plus a next state's position among those of the tasks."""
        actions = len(self.problem.mdp.action_names)
        return np.append(np.arange(actions), actions + self.states)[self.situations.codes]


@dataclasses.dataclass(frozen=True, eq=False)
class Decisions:
    """Those to be scored, and a `pooled` problem whose world has all their tasks."""

    pooled: Problem
    demos: Demonstrations | TaskDemonstrations
    fitted: Demonstrations | TaskDemonstrations
    members: list[Member]
    member: Indices
    """Of each row."""
    types: Filter | None = None

    @staticmethod
    def of(posterior: Posterior, demos: Any = None) -> Decisions:
        """`demos`, or the fitted ones."""
        posterior.require_converged()
        problem = posterior.require_problem()
        before: Demonstrations | TaskDemonstrations
        pooled, demos = problem.pooled, problem.demos if demos is None else demos
        if not isinstance(demos, Demonstrations | TaskDemonstrations):
            raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
        demos = demos.timed_like(problem.demos)
        if problem.has_tasks or isinstance(demos, TaskDemonstrations):
            fitted = problem.in_tasks
            if not fitted.mdp.are_named and isinstance(demos, TaskDemonstrations) and demos.mdp.are_named:
                raise InputError("these demonstrations have tasks, and the run was fitted without any")
            pooled = fitted if demos is problem.demos else fitted.with_demos(demos)
            demos, before = pooled.demos, in_tasks(pooled.mdp, fitted.demos)  # type: ignore[arg-type]
        else:
            demos.check_world(pooled.mdp)
            before = pooled.demos
        require_readable(pooled.expert, demos)
        if "repeat" in pooled.space:
            require_order(demos)
        rows = Rows.of_decisions(demos)
        members, of_subject = members_of(problem if problem.mixture is None else pooled, rows.subjects)
        member, types = of_subject[rows.subject], None
        if pooled.expert.is_stationary and demos.n_decisions:
            members, member = in_regimes(pooled, members, member, demos)
        if problem.mixture is not None and demos.n_decisions:
            if problem.mixture.by == "decision" and demos.table.count is not None:
                raise InputError("types that switch need each episode's decisions in order, which counts do not have")
            is_fitted = (
                demos.table.fingerprint(()) == before.table.fingerprint(())
                and rows.subjects == before.table.subject_labels
            )
            types = Filter(problem, rows, demos.table.episode, (lambda kind: True) if is_fitted else None)
        return Decisions(pooled, demos, before, members, member, types)

    def required(self) -> Decisions:
        if not self.demos.n_decisions:
            raise InputError("there are no decisions to score")
        return self

    @property
    def table(self) -> decisions.Decisions:
        return self.demos.table

    @functools.cached_property
    def rows(self) -> Rows:
        return Rows.of_decisions(self.demos)

    @property
    def is_linear(self) -> bool:
        return self.pooled.has_tasks and self.types is None and routes.likelihood(self.pooled) is not None

    def labels_of(self, rows: Indices) -> dict[str, np.ndarray]:
        """The `state` of these rows, with any `task` and `step`, as the user knows them."""
        world, labels = self.demos.mdp, {}
        if isinstance(world, Tasks) and world.are_named:
            labels["task"] = world.names.to_array()[self.table.task[rows]]
        labels["state"] = world.states.to_array()[self.table.state[rows]]
        if self.pooled.mdp.horizon is not None and self.table.time is not None:
            labels["step"] = self.table.time[rows]
        return labels

    def describe_place(self, row: int) -> str:
        labels = {name: column.tolist()[0] for name, column in self.labels_of(np.array([row])).items()}
        forms = {"state": "state {!r}", "task": " in task {!r}", "step": " (step {})"}
        return "".join(form.format(labels[name]) for name, form in forms.items() if name in labels)

    def describe_outcome(self, row: int) -> str:
        action, actions = self.table.action[row], len(self.demos.mdp.action_names)
        return self.describe_code(actions + self.table.next_state[row] if action == UNSEEN else action)

    def describe_code(self, code: int) -> str:
        """Of `Part.codes`."""
        actions, states = self.demos.mdp.action_names, self.demos.mdp.states
        return f"action {actions[code]!r}" if code < len(actions) else f"a move to {states[code - len(actions)]!r}"

    def affordable(self, draws: Draws, least: int, work: float = WORK) -> Draws:
        """At least so many of the draws. One member in one world gets them all."""
        mdp, members = self.pooled.mdp, len(np.unique(self.member))
        if self.types is not None:
            cost = self.types.mixture.count * (TYPE_COST * len(self.member) * len(mdp.action_names))
        elif not self.pooled.expert.is_stationary:
            cost = SEQUENCE_COST * len(self.member) * len(mdp.action_names)
        elif isinstance(mdp, MDP):
            if members <= 1:
                return draws
            cost = members * mdp.legal.sum() * (SWEEPS_COST if mdp.levels is None else ONE_PASS_COST)
        else:
            cost = sum(cost for _, cost in self._batches) * (1 if self.is_linear else SWEEPS_COST)
        return evenly_thinned(draws, max(least, int(work / max(cost * (mdp.horizon or 1), 1))))

    def parts(self) -> Iterator[Part]:
        """Large tasks come a batch at a time, and states of very many actions on their own."""
        if isinstance(self.demos, Demonstrations):
            if self.demos.n_decisions:
                yield self._part(
                    self.pooled, self.demos, np.arange(len(self.member)), np.arange(self.pooled.mdp.n_states)
                )
            return
        pooled, seen, before = self.pooled, self.demos, self.fitted
        assert isinstance(before, TaskDemonstrations)
        tolerance = LOGIT_TOLERANCE if len(self._batches) > MAX_COMPILED else None
        for batch, _ in self._batches:
            for glued in _menus(pooled, batch) if self.is_linear else [Glued.of(pooled.mdp, batch)]:
                fitted = before.on(glued)
                problem = Menus(pooled, glued, fitted) if self.is_linear else pooled.on(glued, fitted)
                rows = np.flatnonzero(glued.position(seen.task, seen.table.state) >= 0)
                yield self._part(problem, seen.on(glued), rows, glued.places.state)._replace(tolerance=tolerance)

    def _part(self, problem: Problem, demos: Demonstrations, rows: Indices, states: Indices) -> Part:
        present, member = np.unique(self.member[rows], return_inverse=True)
        facts = {"has_habit": "repeat" in problem.space, "apart": not problem.expert.is_stationary}
        unrolled, facts["apart"] = demos.unrolled(problem.mdp), facts["apart"] or self.types is not None
        situations = Situations(unrolled, member, **facts)
        part = Part(problem, rows, [self.members[one] for one in present], situations, states, None)
        if self.types is None:
            return part
        together = Situations(unrolled, 0 * member, **facts) if member.any() else situations
        return part._replace(members=[None], situations=together, types=(self.types, part))

    @functools.cached_property
    def _batches(self) -> list[tuple[Indices, int]]:
        """The tasks that are solved together, and their pairs × members."""
        assert isinstance(self.demos, TaskDemonstrations)
        tasks, used, count = self.demos.mdp, self.demos.used, np.int64(len(self.members))
        sizes = np.bincount(tasks.pairs.task + 1, minlength=len(tasks) + 1)
        sizes, batches = sizes[0] + sizes[1:], []
        if (not self.pooled.expert.is_planner or self.types is not None) and len(used):
            # A memory or a type lasts over tasks, and each world would cost a compilation.
            return [(used, int(sizes[used].sum()) * len(np.unique(self.member)))]
        task, member = np.divmod(np.unique(self.demos.task * count + self.member), count)
        who = dict(zip(used.tolist(), np.split(member, np.searchsorted(task, used[1:])), strict=False))
        waste = MAX_WASTE_ON_ROUTES if self.is_linear else MAX_WASTE
        for large in [used] if self.is_linear and len(used) else tasks.batches(used):
            batch, members, size, need = list[int](), set[int](), 0, 0
            for one in sorted(large.tolist(), key=lambda one: who[one][0]):
                more, own = members.union(who[one].tolist()), sizes[one] * len(who[one])
                if len(more) * (size + sizes[one]) > waste * (need + own) + FREE_PAIRS:
                    batches.append((np.sort(batch), len(members) * size))
                    batch, more, size, need = [], set(who[one].tolist()), 0, 0
                batch.append(one)
                members, size, need = more, size + sizes[one], need + own
            batches.append((np.sort(batch), len(members) * size))
        return batches


def _menus(pooled: Problem, batch: Indices) -> Iterator[Glued]:
    tasks, visited = pooled.mdp, pooled.demos.visited
    visited = Places(*(part[np.isin(visited.task, batch)] for part in visited))
    widths = np.bincount(tasks.options(*visited)[0])
    is_apart = is_mostly_illegal(len(widths), widths.max(), widths.sum(), 0)
    for band in filter(np.any, [widths <= NARROW_MENU, widths > NARROW_MENU] if is_apart else [widths > 0]):
        yield Glued.menus(tasks, Places(*(part[band] for part in visited)))


class Menus(Problem):
    """Its Q is not that of its own world, but that of the `routes` which it was cut from."""

    routes: Problem
    menus: Glued

    def __init__(self, routes: Problem, menus: Glued, demos: Demonstrations) -> None:
        unused = Gathered(routes.reward_map, np.zeros(menus.mdp.n_states, int), routes.reward_parameters)
        super().__init__(menus.mdp, demos, prior=routes.prior, expert=routes.expert, reward=unused, vary="none")
        vars(self).update(routes=routes, menus=menus)

    @functools.cached_property
    def scenarios(self) -> RouteScenarios:
        return RouteScenarios(self, self.mdp, None, None)


class RouteScenarios(Scenarios):
    problem: Menus

    def optimum(self, chunk: Draws, *, as_expert: bool = False) -> Float[np.ndarray, "chunk states actions"]:
        assert as_expert
        (values, row, reached), named = self._options, self.split(chunk.astype(float))
        q, rewards = np.full((len(chunk), *self.mdp.legal.shape), -np.inf), self._rewards(chunk)
        for at, (reward, alpha) in enumerate(zip(rewards, named["alpha"], strict=True)):
            # Chunks are padded with repeats.
            if at and (chunk[at] == chunk[at - 1]).all():
                q[at] = q[at - 1]
            elif (sums := values(alpha * reward)) is None:
                raise InputError("under some draws the values are infinite in these tasks: a cycle pays")
            else:
                q[at, self.mdp.legal] = reward[row] + sums.values[reached] / alpha
        return q

    def rough_optimum(self, chunk: Draws, tolerance: float) -> Float[np.ndarray, "chunk states actions"]:
        return self.optimum(chunk, as_expert=True)

    def mean_optimum(self, draws: Draws, *, as_expert: bool = False) -> Float[np.ndarray, "states actions"]:
        (values, row, reached), reward = self._options, self._rewards(draws).mean(axis=0)
        q = np.full(self.mdp.legal.shape, -np.inf)
        if (best := values.best(reward)) is None:
            raise InputError("under the mean reward the values are infinite in these tasks: a cycle pays")
        q[self.mdp.legal] = reward[row] + best[reached]
        return q

    def _rewards(self, draws: Draws) -> Float[np.ndarray, "draws rows"]:
        return rewards_on_host(self.problem.routes.reward_map, self.split(draws)["reward"].astype(float))

    @functools.cached_property
    def _options(self) -> tuple[Any, np.ndarray, np.ndarray]:
        from jbirl.fast.routes.values import RouteValues

        payments, places = self.problem.routes.payments, self.problem.menus.places
        tasks = payments.tasks
        place, pair = tasks.options(*places)
        keys, reached = np.unique(tasks.key(places.task[place], tasks.outcomes.next_state[pair]), return_inverse=True)
        values = RouteValues(payments, tasks.places(keys), places, is_reused=False)
        return values, payments.for_pairs(places.task[place], pair), reached
