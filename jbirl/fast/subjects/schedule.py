"""Which moves a hierarchy's chains make, how often, and with how many steps.

Warm-up measures how fast the slowest parameter moves, for its cost, while the population carries the subjects on the
surrogates' gradient. Then it tries the exact gradient if that promises more, or else a few subjects try moving with the
population. A trial that proves slower is undone.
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
from jbirl.inference.hamiltonian import FINE_METRIC, STEP_SIZE
from jbirl.inference.sampler import APPROACH, Ensemble, Phase

SUBJECTS, MODES, SURROGATES, CHOICE = "subjects alone", "subjects' modes", "surrogates", "choice of moves"
EARLY = SUBJECTS, APPROACH, MODES
TURNS = 60
CARRIED_TURNS = np.repeat([ALONE, TOGETHER], TURNS // 2)
JOINT_TURNS = np.repeat([ALONE, TOGETHER], [TURNS // 4, TURNS - TURNS // 4])
# While they are tuned, the exact moves need many turns. After that, each kind has its share of the time.
EXACT_TURNS = np.repeat([ALONE, ALONE_EXACTLY, TOGETHER_EXACTLY], [TURNS // 2, TURNS // 6, TURNS // 3])
TIME_SHARES = np.array([0.25, 0, 0.15, 0.6])
# So in their trial they seem up to this many times slower than they will be.
EXACT_MARGIN = 4
# On the surrogates, 15 or 27 subjects mix three times as fast if they move with the population, and 100 no faster.
MIN_CARRIED_SUBJECTS = 100
# In multiplications for each of a subject's parameters, what any leapfrog takes.
LEAPFROG_COST = 500
# What any iteration takes, in multiplications.
ITERATION_COST = 2e5
# The rate at which a parameter forgets its past is measured over this many iterations. On the exact gradient it is
# about this much an iteration, in so many leapfrogs.
LAG, HOPED_RATE, HOPED_LEAPFROGS = 6, 1.2, 8
MOST_LEAPFROGS, EXPLORING_LEAPFROGS, LONGEST_EARLY_STEP = np.array([12, 24, 32, 48, 12]), 4, 20.0
# In the posterior's sds. A trajectory of this length forgets its start.
LENGTH = 1.7
# A step on the surrogates' gradient that is shorter than this only follows their errors more closely.
SURROGATE_STEP = 0.5
# Among many subjects one is always far out, where its surrogate's gradient is wrong. So some moves are fresh draws.
FRESH_SHARE = 0.4

Schedule = Int[np.ndarray, " turns"]


def in_turn(*moves: int) -> Schedule:
    return np.sort(np.resize(moves, TURNS))


def costs_of(target: Any, leapfrogs: Any) -> Float[np.ndarray, " 4"]:
    """Of each move, in multiplications."""
    steps, is_exact = leapfrogs[:CENTRED] + 1, np.arange(CENTRED) >= ALONE_EXACTLY
    return np.where(is_exact, steps * target.gradient_cost, target.cost) + steps * _step_cost(target)


def rescheduled(phase: Phase, ensemble: Ensemble, seen: BlockState) -> Ensemble:
    """After a phase that is not early."""
    (target, tuning, state), rates = ensemble, _rates(seen)
    schedule, speed = tuning.schedule, rates.min() / costs_of(target, tuning.leapfrogs)[tuning.schedule].mean()
    is_exact = TOGETHER_EXACTLY in schedule
    if phase.name == SURROGATES:
        schedule = CARRIED_TURNS if _may_use_surrogates(target) else EXACT_TURNS
    elif phase.name == CHOICE and not is_exact:
        schedule = _trial(target, speed)
        tuning = tuning._replace(when_carried=np.array([speed, state.steps[0, TOGETHER, 0]]))
    elif phase.name == FINE_METRIC and np.array_equal(schedule, CARRIED_TURNS):
        # The population needs both kinds of move, and the subjects only their own.
        hyper, own = np.split(rates, [seen.gradient.shape[-1]])
        together = round(TURNS * np.clip(own.min() / hyper.min() / 3, 1 / 6, 1 / 2))
        schedule = np.repeat([ALONE, TOGETHER], [TURNS - together, together])
    elif phase.name == FINE_METRIC and speed * (EXACT_MARGIN if is_exact else 1) < tuning.when_carried[0]:
        schedule = CARRIED_TURNS
        state = state._replace(steps=np.where(np.arange(5)[:, None] == TOGETHER, tuning.when_carried[1], state.steps))
    elif phase.name == STEP_SIZE and is_exact:
        schedule = _by_shares_of_time(target, tuning)
    return Ensemble(target, tuning._replace(schedule=schedule), state)


def _may_use_surrogates(target: Any) -> bool:
    """They say nothing of probabilities, and with many parameters a quadratic is never close enough."""
    return target.surrogates.correction is not None and len(target.arguments) == target.population.pooled


def _trial(target: Any, speed: float) -> Schedule:
    if speed < HOPED_RATE / costs_of(target, np.full(5, HOPED_LEAPFROGS))[TOGETHER_EXACTLY]:
        return EXACT_TURNS
    return JOINT_TURNS if target.population.shape[1] < MIN_CARRIED_SUBJECTS else CARRIED_TURNS


def _by_shares_of_time(target: Any, tuning: BlockTuning) -> Schedule:
    # With many parameters, the cheap move achieves little.
    shares = TIME_SHARES * [0.1 if target.surrogates.correction is None else 1, 1, 1, 1]
    often = shares / costs_of(target, tuning.leapfrogs)
    turns = np.ceil(TURNS * often / often.sum()).astype(int)
    turns[turns.argmax()] += TURNS - turns.sum()
    return np.repeat(np.arange(CENTRED), turns)


def tuned_for(phase: Phase, target: SubjectTarget, tuning: BlockTuning, steps: np.ndarray) -> BlockTuning:
    """`steps` [moves, subjects] are the usual chain's."""
    is_early, is_first = phase.name in EARLY, phase.name in (*EARLY, SURROGATES)
    schedule = _first_schedule(phase, target) if is_first else tuning.schedule
    is_exact, is_joint = TOGETHER_EXACTLY in schedule, np.array_equal(schedule, JOINT_TURNS)
    joins, lengths = (is_exact and not is_early) or is_joint, np.full_like(steps, LENGTH)
    lengths[[ALONE, ALONE_EXACTLY]] *= tuning.widths
    lengths[[TOGETHER, TOGETHER_EXACTLY]] *= np.quantile(tuning.widths, 0.9) if joins else 1
    leapfrogs = _leapfrogs(phase, target, lengths, steps, is_joint=is_joint)
    # Until the last phase, trajectories may yet get by with fewer steps.
    longest = lengths / leapfrogs.clip(1)[:, None] * (1.15 if phase.name == STEP_SIZE else 2)
    longest[ALONE] = np.minimum(lengths[ALONE] / max(leapfrogs[ALONE], 1), SURROGATE_STEP)
    if is_joint:
        longest[TOGETHER] = lengths[TOGETHER] / leapfrogs[TOGETHER]
    fresh_share = 0.5 if is_early else FRESH_SHARE * (len(tuning.proposals.weight) > 1)
    if is_exact and not is_early and target.surrogates.correction is not None:
        # The surrogates' gradient was found wanting, so the cheap moves are all fresh draws.
        fresh_share, leapfrogs[ALONE] = 1.0, 0
    # A stiff subject goes more slowly, so that it does not hold the others back.
    own = steps[ALONE_EXACTLY if is_exact else ALONE]
    return tuning._replace(
        schedule=schedule,
        leapfrogs=leapfrogs,
        longest=np.full_like(longest, LONGEST_EARLY_STEP) if is_early else longest,
        pace=(own / np.median(own)).clip(0, joins),
        fresh_share=fresh_share,
        is_climbing=np.array(is_early),
    )


def _first_schedule(phase: Phase, target: SubjectTarget) -> Schedule:
    if phase.name == MODES:
        return in_turn(ALONE_EXACTLY)
    # Surrogates say little at first of shared parameters, or of many.
    is_rough = target.surrogates.correction is None or target.population.shape[0] < target.population.pooled
    together = () if phase.name == SUBJECTS else (TOGETHER_EXACTLY if is_rough else TOGETHER,)
    return in_turn(ALONE, ALONE_EXACTLY, *together)


def _leapfrogs(
    phase: Phase, target: SubjectTarget, lengths: np.ndarray, steps: np.ndarray, *, is_joint: bool
) -> np.ndarray:
    if phase.name == MODES:
        return EXPLORING_LEAPFROGS * (np.arange(5) == ALONE_EXACTLY)
    population, wanted = target.population, np.quantile(lengths / steps.clip(1e-9), 0.95, axis=1)
    wanted[ALONE] = lengths[ALONE].max() / SURROGATE_STEP
    wanted[TOGETHER] = np.inf if is_joint else wanted[TOGETHER]
    # Steps on the surrogates should not cost much more than the one likelihood that follows them.
    affordable = max(3, (target.cost + ITERATION_COST) / _step_cost(target))
    wanted[:ALONE_EXACTLY] = wanted[:ALONE_EXACTLY].clip(0, affordable)
    if phase.name in (*EARLY, SURROGATES):
        wanted[ALONE_EXACTLY:CENTRED] = np.sqrt([population.shape[0], population.hyperprior.size]) / 2
        wanted[CENTRED] *= phase.name != SUBJECTS
    return np.minimum(np.ceil(wanted), MOST_LEAPFROGS).astype(int)


def _step_cost(target: Any) -> float:
    return LEAPFROG_COST * math.prod(target.population.shape)


def _rates(seen: BlockState) -> Float[np.ndarray, " parameters"]:
    """At which each one's autocorrelation falls, an iteration. One jump says little, since the next may undo it."""
    theta = seen.point.theta
    unlike = np.square(theta[:, LAG:] - theta[:, :-LAG]).mean(axis=(0, 1)) / (2 * theta.var(axis=(0, 1)) + 1e-300)
    return -np.log1p(-unlike.clip(1e-9, 0.9)) / LAG
