"""The log probability of each judgement under each draw, from the model's own evidence."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.pointwise import Pointwise, Tile, members_of, own_draws
from jbirl.analysis.tasks import SWEEPS_COST
from jbirl.errors import InputError
from jbirl.model.evidence import Evidence
from jbirl.model.judges import distinct_judgements
from jbirl.model.likelihood import log_probabilities_at
from jbirl.model.preferences import Judged, Preferences
from jbirl.model.problem import Problem
from jbirl.subjects.padding import stacked
from jbirl.tasks.glued import Glued
from jbirl.tasks.problem import TaskProblem
from jbirl.tracing import in_precision

VALUES_AT_ONCE, MAX_LANES = 2**19, 256


class JudgementForecast(Pointwise):
    """Its rows are those of `preferences.judged`. It has all of `draws` until it is `thinned`."""

    def __init__(self, problem: Problem, preferences: Preferences, draws: Draws) -> None:
        if not isinstance(preferences, Preferences):
            raise InputError("preferences must come from `jbirl.read_preferences` or `jbirl.Preferences`")
        if not preferences.n_judgements:
            raise InputError("there are no preferences to score")
        world = _in_one_world(problem.pooled, preferences.timed_like(problem.preferences))
        assert world.preferences is not None
        self.whole, self.draws, judged = problem, draws, world.preferences.judged
        names, of_subject = members_of(problem, preferences.subjects)
        present, member = np.unique(of_subject[judged.subject], return_inverse=True)
        self.members, self.rows = [names[one] for one in present], np.arange(len(member))
        self.observation, evidence, edges = np.empty(len(member), np.int64), list[Evidence](), [0]
        for rows in np.split(np.argsort(member, kind="stable"), np.cumsum(np.bincount(member))[:-1]):
            own = world.preferences.with_judged(Judged(*(part[rows] for part in judged)))
            own = own.among(np.union1d(own.judged.better, own.judged.worse))
            evidence += world.evidence_of(None, own)
            self.observation[rows] = edges[-1] + distinct_judgements(own)[1]
            edges.append(edges[-1] + len(evidence[-1].counts))
        # Equal in size, so that one program serves all the members.
        self.edges, self._evidence, self._likelihood = np.array(edges), stacked(evidence), world.likelihood
        self._size = world.mdp.unrolled.legal.size + sum(leaf[0].size for leaf in jax.tree.leaves(self._evidence))
        solving = SWEEPS_COST * world.mdp.unrolled.legal.size if evidence[0].reads else 0
        self.cost = len(self.members) * (self._size + solving)

    def thinned(self, least: int, most: int, work: float) -> JudgementForecast:
        self.draws = evenly_thinned(self.draws, int(np.clip(work / self.cost, least, most)))
        return self

    def tiles(self, members: range) -> Iterator[Tile]:
        count = len(self.draws)
        lanes = int(np.clip(VALUES_AT_ONCE // self._size, 1, min(MAX_LANES, count)))
        with jax.enable_x64(True):
            likelihood = jax.device_put(in_precision(dataclasses.replace(self._likelihood, evidence=())))
        for member in members:
            own, seen = own_draws(self.whole, self.draws, self.members[member]), slice(*self.edges[member : member + 2])
            evidence = jax.tree.map(lambda leaf, at=member: leaf[at], self._evidence)
            for first in range(0, count, lanes):
                theta = own[np.minimum(np.arange(first, first + lanes), count - 1)].T.astype(float)
                with jax.enable_x64(True):
                    one = dataclasses.replace(likelihood, evidence=(in_precision(evidence),))
                    terms = np.asarray(log_probabilities_at(one, theta)[0])[: seen.stop - seen.start, : count - first].T
                # Where values are infinite, no judgement has a probability.
                yield Tile(seen, slice(first, first + len(terms)), np.where(np.isnan(terms), -np.inf, terms))


def _in_one_world(pooled: Problem, preferences: Preferences) -> Problem:
    if pooled.preferences is None:
        raise InputError("this run was fitted without preferences, so it has no judge to predict them with")
    if preferences.tasks and not (isinstance(pooled, TaskProblem) and pooled.mdp.are_named):
        raise InputError("these segments have tasks, and the run was fitted without any")
    problem = pooled if preferences is pooled.preferences else pooled.with_demos(pooled.demos, preferences)
    if not isinstance(problem, TaskProblem):
        return problem
    assert problem.preferences is not None
    glued = Glued.of(problem.mdp, np.unique(problem.preferences.segments.task))
    return problem.on(glued, problem.demos.on(glued))
