"""Decisions in tasks, as decisions in one world, so that the analyses of choices need know nothing of tasks.

That world is the tasks glued. On the linear path it is only the menus of options at the states that were visited.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jbirl.analysis.batches import Draws
from jbirl.analysis.scenarios import Scenarios
from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.mdp.mdp import is_mostly_illegal
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.problem import Problem
from jbirl.model.rewards import Gathered, rewards_on_host
from jbirl.tasks.demonstrations import TaskDemonstrations
from jbirl.tasks.glued import Glued
from jbirl.tasks.problem import TaskProblem, as_tasks, has_tasks, in_tasks
from jbirl.tasks.tasks import Places

# Draws are thinned to about this many pairs × tasks × draws, which takes some tens of seconds.
WORK = 1e9
GLUED_COST = 10
NARROW_MENU = 16


def in_one_world(posterior: Posterior, demos: Any = None, *, least_draws: int) -> tuple[Posterior, Demonstrations]:
    """The posterior, of at least `least_draws` draws, and `demos` or the fitted ones. Without tasks nothing changes."""
    return next(in_few_worlds(posterior, demos, least_draws=least_draws, may_split=False))


def in_few_worlds(
    posterior: Posterior, demos: Any = None, *, least_draws: int, work: float = WORK, may_split: bool = True
) -> Iterator[tuple[Posterior, Demonstrations]]:
    """As `in_one_world`, in parts: large tasks a batch at a time, and states of very many actions on their own."""
    problem = posterior.require_problem()
    if not has_tasks(problem.mdp, demos, None):
        yield posterior, problem.demos if demos is None else demos
        return
    if not isinstance(demos, Demonstrations | TaskDemonstrations | None):
        raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
    fitted = as_tasks(problem)
    if not fitted.mdp.are_named and isinstance(demos, TaskDemonstrations) and demos.mdp.are_named:
        raise InputError("these demonstrations have tasks, and the run was fitted without any")
    scored = fitted if demos is None or demos is problem.demos else fitted.with_demos(demos)
    assert isinstance(scored, TaskProblem)
    tasks, seen = scored.mdp, scored.demos
    before = in_tasks(tasks, fitted.demos)
    sizes = np.bincount(tasks.pairs.task + 1, minlength=len(tasks) + 1)
    cost = (sizes[0] + sizes[seen.used + 1]).sum() * (1 if scored.is_linear else GLUED_COST * (tasks.horizon or 1))
    thinned = _thinned(posterior, max(least_draws, int(work / max(cost, 1))))
    if not scored.is_linear:
        used = seen.used if seen.n_decisions else tasks.pairs.task[-1:].clip(0)
        for batch in tasks.batches(used) if may_split else [used]:
            glued = Glued.of(tasks, batch)
            yield dataclasses.replace(thinned, problem=scored.on(glued, before.on(glued))), seen.on(glued)
        return

    visited = seen.visited
    widths = np.bincount(tasks.options(*visited)[0])
    is_apart = may_split and is_mostly_illegal(len(widths), widths.max(), widths.sum(), 0)
    bands = [widths <= NARROW_MENU, widths > NARROW_MENU] if is_apart else [widths > 0]
    for band in filter(np.any, bands):
        menus = Glued.menus(tasks, Places(*(part[band] for part in visited)))
        yield dataclasses.replace(thinned, problem=Menus(scored, menus, before.on(menus))), seen.on(menus)


def _thinned(posterior: Posterior, most: int) -> Posterior:
    (chains, length, _), checkpoint = posterior.draws.shape, posterior.checkpoint
    kept = slice(None, None, max(1, length // -(-most // chains)))
    stats = {name: column[:, kept] for name, column in checkpoint.stats.items()}
    return dataclasses.replace(
        posterior, checkpoint=dataclasses.replace(checkpoint, draws=checkpoint.draws[:, kept], stats=stats)
    )


@jax.tree_util.register_static
class Menus(Problem):
    """Its Q is not that of its own world, but that of the `routes` which it was cut from."""

    def __new__(cls, *_: Any) -> Menus:
        return object.__new__(cls)

    def __init__(self, routes: TaskProblem, menus: Glued, demos: Demonstrations) -> None:
        unused = Gathered(routes.reward_map, np.zeros(menus.mdp.n_states, int), routes.reward_parameters)
        super().__init__(menus.mdp, demos, prior=routes.prior, expert=routes.expert, reward=unused, vary="none")
        self.routes, self.menus = routes, menus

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

    def mean_optimum(self, draws: Draws) -> Float[np.ndarray, "states actions"]:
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
        from jbirl.routes.values import RouteValues

        payments, places = self.problem.routes.payments, self.problem.menus.places
        tasks = payments.tasks
        place, pair = tasks.options(*places)
        keys, reached = np.unique(tasks.key(places.task[place], tasks.outcomes.next_state[pair]), return_inverse=True)
        values = RouteValues(payments, tasks.places(keys), places, is_reused=False)
        return values, payments.for_pairs(places.task[place], pair), reached
