"""The log probability of each judgement under each draw, from the model's own evidence."""

from __future__ import annotations

import numpy as np

from jbirl.analysis.batches import Draws
from jbirl.analysis.kinds import KindForecast
from jbirl.analysis.units import Rows
from jbirl.core.errors import InputError
from jbirl.data.preferences import Judged, Preferences
from jbirl.data.tallies import Indices
from jbirl.mdp.glued import Glued
from jbirl.model.evidence.judges import Judgements, distinct_judgements
from jbirl.model.evidence.observations import Observations
from jbirl.problem import Problem


class JudgementForecast(KindForecast):
    """Its rows are those of `preferences.judged`. It has all of `draws` until it is `thinned`."""

    def __init__(self, problem: Problem, preferences: Preferences, draws: Draws) -> None:
        if not isinstance(preferences, Preferences):
            raise InputError("preferences must come from `jbirl.read_preferences` or `jbirl.Preferences`")
        if not preferences.n_judgements:
            raise InputError("there are no preferences to score")
        world = _in_one_world(problem.pooled, preferences.timed_like(problem.preferences))
        placed = world.preferences
        assert placed is not None

        def observe(rows: Indices) -> tuple[Observations, Indices]:
            own = placed.with_judged(Judged(*(part[rows] for part in placed.judged)))
            own = own.among(np.union1d(own.judged.better, own.judged.worse))
            return world.observations_of(None, own)[0], distinct_judgements(own)[1]

        fitted = problem.preferences
        is_fitted = (
            fitted is not None
            and fitted.subjects == preferences.subjects
            and fitted.fingerprint == preferences.fingerprint
        )
        is_theirs = (lambda kind: isinstance(kind, Judgements)) if is_fitted else None
        super().__init__(problem, world, draws, Rows.of_judgements(placed), observe, placed, is_theirs)


def _in_one_world(pooled: Problem, preferences: Preferences) -> Problem:
    if pooled.preferences is None:
        raise InputError("this run was fitted without preferences, so it has no judge to predict them with")
    if preferences.tasks and not (pooled.has_tasks and pooled.mdp.are_named):
        raise InputError("these segments have tasks, and the run was fitted without any")
    problem = pooled if preferences is pooled.preferences else pooled.with_demos(pooled.demos, preferences)
    if not problem.has_tasks:
        return problem
    assert problem.preferences is not None
    glued = Glued.of(problem.mdp, np.unique(problem.preferences.segments.task))
    return problem.on(glued, problem.demos.on(glued))
