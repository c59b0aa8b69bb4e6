"""Which moves a hierarchy's chains make, and how often.

Warm-up measures how fast the slowest parameter moves on the surrogates' gradient. If the exact gradient promises more
for its cost, the chains take that instead.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jbirl.fast.subjects.moves import (
    ALONE,
    ALONE_EXACTLY,
    CENTRED,
    TOGETHER,
    TOGETHER_EXACTLY,
    BlockState,
    BlockTuning,
)
from jbirl.fast.subjects.target import SubjectTarget
from jbirl.inference.hamiltonian import FINE_METRIC, METRIC, ROUGH_METRIC
from jbirl.inference.sampler import Phase

TURNS = 60
# While they are tuned, the exact moves need many turns. After that, each kind has its share of the time.
EXACT_TURNS = np.repeat([ALONE, ALONE_EXACTLY, TOGETHER_EXACTLY], [TURNS // 2, TURNS // 6, TURNS // 3])
TIME_SHARES = np.array([0.25, 0, 0.15, 0.6])
# In multiplications for each of a subject's parameters, what any leapfrog takes; and in values, what a gradient does.
LEAPFROG_COST, GRADIENT_COST = 500, 2.5
# What any iteration takes, in multiplications.
ITERATION_COST = 2e5
# The rate at which a parameter forgets its past is measured over this many iterations. On the exact gradient it is
# about this much an iteration, in so many leapfrogs.
LAG, HOPED_RATE, HOPED_LEAPFROGS = 6, 0.9, 8


def in_turn(*moves: int) -> Int[np.ndarray, " turns"]:
    return np.sort(np.resize(moves, TURNS))


def costs_of(target: Any, leapfrogs: Any) -> Float[np.ndarray, " 4"]:
    """Of each move, in multiplications."""
    steps, is_exact = leapfrogs[:CENTRED] + 1, np.arange(CENTRED) >= ALONE_EXACTLY
    values = np.where(is_exact, GRADIENT_COST * steps, 1)
    return values * target.cost + steps * step_cost(target)


def step_cost(target: Any) -> float:
    return LEAPFROG_COST * math.prod(target.population.shape)


def next_schedule(phase: Phase, target: SubjectTarget, tuning: BlockTuning, seen: BlockState) -> np.ndarray:
    if phase.name not in (ROUGH_METRIC, METRIC, FINE_METRIC):
        # Surrogates say nothing of probabilities, and with many parameters a quadratic is never close enough.
        may_do = target.surrogates.correction is not None and len(target.arguments) == target.population.pooled
        return in_turn(ALONE, TOGETHER) if may_do else EXACT_TURNS
    if TOGETHER_EXACTLY in tuning.schedule:
        return EXACT_TURNS
    if phase.name == METRIC:
        cost = costs_of(target, tuning.leapfrogs)[tuning.schedule].mean()
        hoped_for = HOPED_RATE / costs_of(target, np.full(5, HOPED_LEAPFROGS))[TOGETHER_EXACTLY]
        if _rates(seen).min() / cost < hoped_for:
            return EXACT_TURNS
    if phase.name != FINE_METRIC:
        return np.asarray(tuning.schedule)
    rates, size = _rates(seen), target.population.hyperprior.size
    # The population needs both kinds of move, and the subjects only their own.
    together = round(TURNS * np.clip(rates[size:].min() / rates[:size].min() / 3, 1 / 6, 1 / 2))
    return np.repeat([ALONE, TOGETHER], [TURNS - together, together])


def final_schedule(target: SubjectTarget, tuning: BlockTuning) -> np.ndarray:
    if TOGETHER_EXACTLY not in tuning.schedule:
        return np.asarray(tuning.schedule)
    # With many parameters, the cheap move achieves little.
    shares = TIME_SHARES * [0.1 if target.surrogates.correction is None else 1, 1, 1, 1]
    often = shares / costs_of(target, tuning.leapfrogs)
    turns = np.ceil(TURNS * often / often.sum()).astype(int)
    turns[turns.argmax()] += TURNS - turns.sum()
    return np.repeat(np.arange(CENTRED), turns)


def _rates(seen: BlockState) -> Float[np.ndarray, " parameters"]:
    """At which each one's autocorrelation falls, an iteration. One jump says little, since the next may undo it."""
    theta = seen.point.theta
    unlike = np.square(theta[:, LAG:] - theta[:, :-LAG]).mean(axis=(0, 1)) / (2 * theta.var(axis=(0, 1)) + 1e-300)
    return -np.log1p(-unlike.clip(1e-9, 0.9)) / LAG
