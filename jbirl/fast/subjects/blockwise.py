"""The default sampler of a hierarchy: which moves it makes, and how they are tuned.

Subjects first glide alone, since a population that moved before their stand-ins were any good would shrink its sds to
nothing. Early phases fit the stand-ins to the gradients of glides. Later ones try the cheap moves, each of which costs
one exact value, and go back to gradients only where those have to be short.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jbirl.fast.subjects.block_moves import (
    CENTRED,
    FEW_SUBJECTS,
    GLIDE,
    LEAP,
    POPULATION,
    BlockState,
    BlockTuning,
    iterate,
)
from jbirl.fast.subjects.target import SubjectTarget, Visit
from jbirl.inference.hamiltonian import FINE_METRIC, METRIC, STEP_SIZE, within_chains
from jbirl.inference.metric import dense_metric, metric_width
from jbirl.inference.sampler import APPROACH, Ensemble, Info, Phase, StepOnce, Trace
from jbirl.inference.target import Point

ALONE, STAND_INS = "subjects alone", "stand-ins"
PHASES = (
    *[Phase(ALONE, 4, 1.5)] * 3,
    Phase(APPROACH, 4, 1.5),
    Phase(STAND_INS, 14, 0.6),
    Phase(METRIC, 36, 0.4),
    Phase(FINE_METRIC, 60, 0.3),
    Phase(STEP_SIZE, 16, 0.2),
)
FIRST_STEPS, LONGEST_STEPS, LONGEST_EARLY_STEP = (0.05, 0.15, 0.1, 0.02), (0.4, 0.3, 1.2, 0.4), 20.0
# Shorter steps do little for a move that bears many stand-ins' errors, so it aims lower.
ACCEPTANCE, ROUGH_ACCEPTANCE = (0.6, 0.5, 0.7, 0.8), 0.35
# A trajectory of this length forgets its start. A leap may be longer, as a ridge is wider than its stand-in says.
LENGTH, LONGEST_LEAPS = 1.6, (1.8, 2.6)
CHEAP_LEAPFROGS, LEAP_LEAPFROGS, MAX_LEAPFROGS = 12, 6, 48
# Few subjects move with the population, along their curved ridges, which take this many times as long to learn.
RIDGE_STRETCH = 2.5
# Moves on gradients cost about ten times as much. They pay below this length of a leap, and below this mean squared
# jump of the population, in its variances.
SHORTEST_LEAP, LEAST_JUMP = 0.45, 0.15


@dataclass(frozen=True)
class Blockwise:
    name: ClassVar[str] = "hmc"
    draws_an_effective_sample: ClassVar[int] = 100
    follows_gradients: ClassVar[bool] = True

    def phases(self, chains: int, target: Any) -> tuple[Phase, ...]:
        """Longer with few chains, or where a stand-in or the metric has much to learn."""
        stretch = np.clip(max(8, len(target.arguments) / 2, metric_width(target) / 8) / chains, 1, 8)
        # One subject whose ridge the bends miss holds a whole small study back.
        follows_ridges = target.population.shape[1] <= FEW_SUBJECTS and target.stand_ins.bends is not None
        longer = dict.fromkeys((METRIC, FINE_METRIC), max(stretch, RIDGE_STRETCH * follows_ridges))
        return tuple(
            phase._replace(iterations=math.ceil(longer.get(phase.name, stretch) * phase.iterations)) for phase in PHASES
        )

    def start(self, target: Any, point: Point) -> Ensemble:
        each: Any
        size, each = target.population.hyperprior.size, np.zeros((len(point.position), 1, target.population.shape[1]))
        slopes, steps = each + np.zeros((len(target.arguments), 1)), each + np.array(FIRST_STEPS)[:, None]
        visit = Visit(point.theta, each[:, 0, 0], each[:, 0] - np.inf, each[:, 0], slopes)
        metric = dense_metric(target.first_scale[:size], size - metric_width(target))
        moves = np.array([LEAP, GLIDE]), np.zeros(4, int), np.ones(4), np.ones(4), np.arange(3) == GLIDE
        tuning = BlockTuning(metric, *moves, np.array(False), np.array(False), 0.0)
        return Ensemble(target, tuning, BlockState(point, visit, np.zeros((len(each), size)), steps))

    def step(
        self, target: Any, tuning: BlockTuning, state: BlockState, key: PRNGKeyArray, share: Float[Array, ""]
    ) -> tuple[BlockState, Info]:
        return iterate(target, tuning, state, key)

    def work(self, ensemble: Ensemble) -> float:
        tuning = ensemble.tuning
        values = np.where(tuning.is_exact, 3 * (tuning.leapfrogs[:CENTRED] + 1), 1)
        return ensemble.target.cost * float(values[tuning.moves[0] : tuning.moves[1] + 1].sum())

    def learn(self, phase: Phase, trace: Trace, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        (target, tuning, state), late = ensemble, trace.late(0.75).state
        assert isinstance(target, SubjectTarget)
        if phase.name not in (ALONE, APPROACH):
            state = state._replace(steps=0 * state.steps + np.exp(np.log(late.steps).mean(axis=(0, 1))))
        if phase.name == STEP_SIZE:
            return Ensemble(target, tuning, state)
        if phase.name != ALONE and (usable := np.isfinite(late.gradient).all(axis=(1, 2))).any():
            size = target.population.hyperprior.size
            moved = within_chains(late.point.position[usable, :, :size]), within_chains(late.gradient[usable])
            metric = tuning.metric.updated(*moved, np.zeros(size), arrived=phase.name != APPROACH)
            tuning = tuning._replace(metric=metric)
        if phase.name == FINE_METRIC and _is_slow(late.point.position[..., : target.population.hyperprior.size]):
            tuning = tuning._replace(is_exact=np.arange(3) != LEAP)
        if tuning.moves[1] == GLIDE:
            seen = _side_by_side(late.visit)
            target = target.refitted(seen.theta.T, seen.slopes, seen.levels)
        if phase.name not in (ALONE, APPROACH):
            seen = _side_by_side(trace.state.visit)
            target = target.bent(seen.theta.T, seen.totals, seen.levels)
        return Ensemble(target, tuning, state)

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        target, tuning, state = ensemble
        assert isinstance(target, SubjectTarget)
        tuning = _moves_for(phase, target, tuning, np.median(state.steps, axis=0))
        # The density or the coordinates may have changed, so a glide that goes nowhere finds the levels anew.
        point = state.point._replace(position=target.unconstrain(state.point.theta))
        visit = state.visit._replace(levels=np.full_like(state.visit.levels, -np.inf))
        blank = state._replace(point=point, visit=visit, steps=np.minimum(state.steps, tuning.longest[:, None]))
        still = tuning._replace(moves=np.array([GLIDE, GLIDE]), leapfrogs=np.zeros(4, int), gain=0.0)
        return Ensemble(target, tuning, step(Ensemble(target, still, blank)))


def _side_by_side(visits: Any) -> Any:
    """With chains and iterations on one last axis."""
    return Visit(*(np.moveaxis(part.reshape(-1, *part.shape[2:]), 0, -1) for part in visits))


def _is_slow(positions: Float[np.ndarray, "chains iterations size"]) -> bool:
    return bool(
        (np.square(np.diff(positions, axis=1)).mean(axis=(0, 1)) < LEAST_JUMP * positions.var(axis=(0, 1))).any()
    )


def _moves_for(
    phase: Phase, target: SubjectTarget, before: BlockTuning, steps: Float[np.ndarray, "4 subjects"]
) -> BlockTuning:
    population, is_early = target.population, phase.name in (ALONE, APPROACH)
    is_exact, glides = bool(before.is_exact[POPULATION]), bool(before.leapfrogs[GLIDE])
    # With many parameters a subject, a quadratic alone is never close enough.
    is_rough = target.stand_ins.bends is None
    if is_early or phase.name in (STAND_INS, METRIC):
        # Stand-ins say nothing of probabilities, and at first little of other shared parameters.
        is_exact = is_rough or (population.shape[0] if is_early else len(target.arguments)) < population.pooled
        glides = is_early or is_rough or before.leapfrogs[LEAP] * np.median(steps[LEAP]) < SHORTEST_LEAP
    elif phase.name in (FINE_METRIC, STEP_SIZE):
        glides |= before.leapfrogs[LEAP] * steps[LEAP].min() < SHORTEST_LEAP

    are_few = population.shape[1] <= FEW_SUBJECTS and not is_early
    cheap, leap = CHEAP_LEAPFROGS * (1 + are_few), LEAP_LEAPFROGS * (1 + are_few)
    most = np.array([MAX_LEAPFROGS if is_exact else cheap, leap, MAX_LEAPFROGS * glides, CHEAP_LEAPFROGS])
    if is_early:
        most[GLIDE], most[CENTRED] = math.ceil(population.shape[0] ** 0.5 / 2), most[CENTRED] * (phase.name != ALONE)
        most[POPULATION] = math.ceil(population.hyperprior.size**0.5 / 2) if is_exact else CHEAP_LEAPFROGS
    leapfrogs = np.minimum(np.ceil(LENGTH / np.quantile(steps, 0.02, axis=1).clip(1e-9)), most).astype(int)
    longest = np.full(4, LONGEST_EARLY_STEP) if is_early else 1.15 * LENGTH / leapfrogs.clip(1)
    if phase.name in (STAND_INS, METRIC, FINE_METRIC):
        # Trajectories may yet get by with fewer steps.
        longest = np.minimum(2 * longest, LONGEST_STEPS)
    leapfrogs[LEAP], longest[LEAP] = 0 if is_rough else leap, LONGEST_LEAPS[are_few] / leap
    moves = LEAP if phase.name == ALONE else POPULATION, GLIDE if glides or phase.name == STAND_INS else LEAP
    exact = np.array([is_exact, False, True])
    takes_subjects, acceptance = are_few and (is_exact or phase.name not in (STAND_INS, METRIC)), np.array(ACCEPTANCE)
    if takes_subjects and not is_exact:
        acceptance[POPULATION] = ROUGH_ACCEPTANCE
    flags = exact, np.array(is_early), np.array(takes_subjects)
    return BlockTuning(before.metric, np.array(moves), leapfrogs, longest, acceptance, *flags, phase.gain)
