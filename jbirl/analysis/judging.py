"""The observed pairs of segments, judged by each one's subject under given draws."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Float

from jbirl.analysis.players import Players
from jbirl.errors import InputError
from jbirl.model.judges import distinct_judgements
from jbirl.model.likelihood import Likelihood, Theta
from jbirl.model.preferences import Judged, Preferences
from jbirl.model.problem import Problem
from jbirl.subjects.padding import stacked
from jbirl.tracing import in_precision

SUBJECTS_AT_ONCE = 16


def chances_of_better(problem: Problem, players: Players) -> Float[np.ndarray, "draws judgements"]:
    """The probability that each row of the problem's `judged` goes to its `better` segment."""
    world = problem.pooled.general_form
    preferences, count = world.preferences, len(players.columns)
    assert preferences is not None
    judged = preferences.judged._replace(tie=np.zeros(len(preferences.judged.tie), bool))
    subject = np.array([problem.subjects.positions[name] for name in preferences.subjects] or [0])[judged.subject]
    width = min(count, SUBJECTS_AT_ONCE)
    group, place = np.divmod(players.lane(0, subject), width)
    groups = np.split(np.argsort(group, kind="stable"), np.cumsum(np.unique(group, return_counts=True)[1])[:-1])
    parts = [preferences.with_judged(Judged(*(column[rows] for column in judged))) for rows in groups]
    parts = [part.among(np.union1d(part.judged.better, part.judged.worse)) for part in parts]
    # Of one shape, so that one program serves all the subjects.
    evidence = stacked([world.evidence_of(None, part)[0] for part in parts])
    chances = np.empty((len(players.draws), len(group)))
    with jax.enable_x64(True):
        for at, (rows, part) in enumerate(zip(groups, parts, strict=True)):
            own = jax.tree.map(lambda leaf, at=at: leaf[at], evidence)
            likelihood = in_precision(dataclasses.replace(world.likelihood, evidence=(own,)))
            who, which = np.minimum(group[rows[0]] * width + np.arange(width), count - 1), distinct_judgements(part)[1]
            for draw in range(len(chances)):
                logs = np.asarray(_log_chances(likelihood, players.theta(players.lane(draw, who)).T))
                chances[draw, rows] = np.exp(logs[which, place[rows]])
    if np.isnan(chances).any():
        raise InputError("the segments cannot be judged under these parameters: their values are not finite")
    return chances


def judged_again(generator: np.random.Generator, problem: Problem, players: Players) -> Preferences:
    """Under the first of the players' draws."""
    assert problem.preferences is not None
    old = problem.preferences.judged
    upheld = generator.binomial(old.count, chances_of_better(problem, players)[0])
    both = Judged(old.better, old.worse, 0 * old.count > 0, upheld, old.subject)
    reversed_ = both._replace(better=old.worse, worse=old.better, count=old.count - upheld)
    new = Judged(*(np.column_stack(columns).ravel() for columns in zip(both, reversed_, strict=True)))
    return problem.preferences.with_judged(Judged(*(column[new.count > 0] for column in new)))


@jax.jit
def _log_chances(likelihood: Likelihood, theta: Theta) -> Float[Array, "judgements lanes"]:
    return likelihood.log_probabilities(likelihood.behaviour(theta))[0]
