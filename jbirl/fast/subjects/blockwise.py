"""The default sampler of a hierarchy, and how its moves are tuned.

Subjects first move alone, since a population that moved before their surrogates were any good would shrink its sds to
nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jbirl.fast.subjects import exploring
from jbirl.fast.subjects.moves import (
    ALONE,
    ALONE_EXACTLY,
    CENTRED,
    TOGETHER,
    TOGETHER_EXACTLY,
    BlockState,
    BlockTuning,
    iterate,
)
from jbirl.fast.subjects.proposals import Proposals, Samples
from jbirl.fast.subjects.schedule import ITERATION_COST, costs_of, final_schedule, in_turn, next_schedule, step_cost
from jbirl.fast.subjects.target import SubjectTarget, Terms
from jbirl.inference.hamiltonian import FINE_METRIC, METRIC, ROUGH_METRIC, STEP_SIZE, within_chains
from jbirl.inference.metric import dense_metric, metric_width
from jbirl.inference.sampler import APPROACH, Ensemble, Info, Phase, StepOnce, Trace
from jbirl.inference.target import Point, Points

SUBJECTS, MODES, SURROGATES = "subjects alone", "subjects' modes", "surrogates"
EARLY = SUBJECTS, APPROACH, MODES
PHASES = (
    *[Phase(SUBJECTS, 8, 1.5)] * 3,
    Phase(APPROACH, 10, 1.5),
    Phase(MODES, 12, 1.5),
    Phase(SURROGATES, 30, 0.6),
    Phase(ROUGH_METRIC, 30, 0.5),
    Phase(METRIC, 40, 0.4),
    Phase(FINE_METRIC, 50, 0.3),
    Phase(STEP_SIZE, 20, 0.2),
)
FIRST_STEPS, LONGEST_EARLY_STEP = (0.15, 0.05, 0.1, 0.15, 0.02), 20.0
MOST_LEAPFROGS = np.array([12, 24, 32, 48, 12])
# In the posterior's sds. A trajectory of this length forgets its start.
LENGTH = 1.7
# A step on the surrogates' gradient that is shorter than this only follows their errors more closely.
SURROGATE_STEP = 0.5
# Among many subjects one is always far out, where its surrogate's gradient is wrong. So some moves are fresh draws.
FRESH_SHARE = 0.4
MOST_REFINEMENT = 6
EXPLORING_LEAPFROGS, EARLY_POINTS, MOST_POINTS = 4, 64, 400
# In nats: a proposal that is this much lower says nothing of the posterior.
WILD = 100.0
# For each term of a surrogate's correction.
SAMPLES_A_TERM = 16


@dataclass(frozen=True)
class Blockwise:
    name: ClassVar[str] = "hmc"
    draws_an_effective_sample: ClassVar[int] = 200
    follows_gradients: ClassVar[bool] = True

    def phases(self, chains: int, target: Any) -> tuple[Phase, ...]:
        """Longer with few chains, or where a surrogate or the metric has much to learn."""
        stretch = np.clip(max(8, len(target.arguments) / 2, metric_width(target) / 8) / chains, 1, 8)
        terms = 0 if target.surrogates.correction is None else target.surrogates.correction.terms
        lengths = {phase.name: stretch * phase.iterations for phase in PHASES}
        lengths[METRIC] = max(lengths[METRIC], SAMPLES_A_TERM * terms / chains)
        phases = [phase for phase in PHASES if phase.name != MODES or target.subjects_have_modes]
        return tuple(phase._replace(iterations=math.ceil(lengths[phase.name])) for phase in phases)

    def start(self, target: Any, point: Point) -> Ensemble:
        each: Any
        size, each = target.population.hyperprior.size, np.zeros((len(point.position), 1, target.population.shape[1]))
        slopes, steps = each + np.zeros((len(target.arguments), 1)), each + np.array(FIRST_STEPS)[:, None]
        terms = Terms(point.theta, each[:, 0, 0], each[:, 0] - np.inf, each[:, 0], slopes)
        metric = dense_metric(target.first_scale[:size], size - metric_width(target))
        ones = np.ones_like(steps[0])
        tuning = BlockTuning(
            metric=metric,
            proposals=Proposals.standard(*target.population.shape),
            early=np.zeros((EARLY_POINTS, target.size)),
            fresh_share=0.0,
            schedule=in_turn(ALONE),
            leapfrogs=np.zeros(5, int),
            longest=ones,
            pace=ones[0],
            widths=ones[0],
            is_climbing=np.array(False),
            gain=0.0,
            refinement=np.array(1),
            chains=np.array(0),
        )
        state = BlockState(point, terms, terms, np.zeros((len(each), size)), steps, np.zeros(len(each), int))
        return Ensemble(target, tuning, state)

    def step(
        self, target: Any, tuning: BlockTuning, state: BlockState, key: PRNGKeyArray, share: Float[Array, ""]
    ) -> tuple[BlockState, Info]:
        return iterate(target, tuning, state, key, share)

    def work(self, ensemble: Ensemble) -> float:
        return float(costs_of(ensemble.target, ensemble.tuning.leapfrogs)[ensemble.tuning.schedule].mean())

    def learn(self, phase: Phase, trace: Trace, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        (target, tuning, state), late = ensemble, trace.late(0.75).state
        assert isinstance(target, SubjectTarget)
        is_early, size = phase.name in EARLY, target.population.hyperprior.size
        if not is_early:
            state = state._replace(steps=0 * state.steps + np.exp(np.log(late.steps).mean(axis=(0, 1))))
        if phase.name == STEP_SIZE:
            return Ensemble(target, tuning._replace(schedule=final_schedule(target, tuning)), state)
        if phase.name not in (SUBJECTS, MODES) and (usable := np.isfinite(late.gradient).all(axis=(1, 2))).any():
            moved = within_chains(late.point.position[usable, :, :size]), within_chains(late.gradient[usable])
            tuning = tuning._replace(metric=tuning.metric.updated(*moved, np.zeros(size), arrived=not is_early))
        if (is_exact := late.move[0] >= ALONE_EXACTLY).any():
            seen = _proposals(late, is_exact)
            target = target.refitted(seen.theta.T, seen.slopes, seen.levels)
        # The last fit would have fewer samples than the one before it.
        if not is_early and (phase.name != FINE_METRIC or is_exact.any()):
            seen = _proposals(trace.state, slice(None))
            target = target.corrected(seen.theta.T, seen.totals, seen.levels)
        if is_early:
            ensemble = Ensemble(target, tuning, state)
            return exploring.gathered(ensemble, int(tuning.chains)) if phase.name == MODES else ensemble
        theta = late.point.theta.reshape(-1, target.size)
        if phase.name == SURROGATES:
            tuning = tuning._replace(early=theta[np.arange(EARLY_POINTS) * len(theta) // EARLY_POINTS])
        standard = _standard(target, np.vstack([tuning.early, theta[:: 1 + len(theta) // MOST_POINTS]]))
        tuning = tuning._replace(
            schedule=next_schedule(phase, target, tuning, late),
            proposals=Proposals.fitted(standard),
            widths=_widths(standard[:, EARLY_POINTS:]),
            refinement=np.array(_refinement(target, late)),
        )
        return Ensemble(target, tuning, state)

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        if phase.name == MODES:
            ensemble = ensemble._replace(tuning=ensemble.tuning._replace(chains=np.array(len(ensemble.state.move))))
            ensemble = exploring.scattered(ensemble, np.array(FIRST_STEPS)[:, None])
        target, tuning, state = ensemble
        assert isinstance(target, SubjectTarget)
        if phase.name in (*EARLY, SURROGATES):
            tuning = tuning._replace(schedule=_first_schedule(phase, target))
        if phase.iterations:
            tuning = _tuned_for(phase, target, tuning, np.median(state.steps, axis=0))
        tuning = tuning._replace(gain=phase.gain)
        # The density or the coordinates may have changed, so a move that goes nowhere finds the levels anew.
        point = state.point._replace(position=target.unconstrain(state.point.theta))
        terms = state.terms._replace(levels=np.full_like(state.terms.levels, -np.inf))
        blank = state._replace(point=point, terms=terms, steps=np.minimum(state.steps, tuning.longest))
        still = tuning._replace(fresh_share=0.0, schedule=in_turn(ALONE), leapfrogs=np.zeros(5, int), gain=0.0)
        return Ensemble(target, tuning, step(Ensemble(target, still, blank)))


def _proposals(seen: Any, iterations: Any) -> Any:
    """With chains and iterations on one last axis. In place of a divergent one stands the chain's own point."""
    proposed: Any
    proposed, kept = (
        Terms(*(np.moveaxis(part[:, iterations].reshape(-1, *part.shape[2:]), 0, -1) for part in terms))
        for terms in (seen.proposed, seen.terms)
    )
    new, old = (terms.log_prior + np.median(terms.levels, axis=0) for terms in (proposed, kept))
    is_sound = (new > old - WILD) & np.isfinite(proposed.theta).all(axis=0)
    return jax.tree.map(lambda *pair: np.where(is_sound, *pair), proposed, kept)


def _standard(target: SubjectTarget, theta: Points) -> Samples:
    return np.nan_to_num(target.population.split(target.unconstrain(theta).T)[1].transpose(1, 2, 0))


def _widths(standard: Samples) -> Float[np.ndarray, " subjects"]:
    """Each subject's sd in its widest direction. Along a curved ridge that is well above the 1 that is expected."""
    centred = standard - standard.mean(axis=1, keepdims=True)
    return np.sqrt(np.linalg.eigvalsh(centred.mT @ centred)[:, -1] / standard.shape[1]).clip(1)


def _refinement(target: SubjectTarget, seen: BlockState) -> int:
    """How much more tightly the subjects pin a typical value where its sd is three of its own sds lower, in logs."""
    logs = np.log(target.spread_at(seen.point.theta.reshape(-1, target.size)).sd.clip(1e-30))
    own = np.diagonal(target.surrogates.curvature)[:, : len(logs)] + 1e-30
    usual, low = ((own / (1 + own * np.exp(2 * (logs.mean(1) - sds * logs.std(1))))).sum(0) for sds in (0, 3))
    return round(np.sqrt(low / usual).max().clip(1, MOST_REFINEMENT))


def _first_schedule(phase: Phase, target: SubjectTarget) -> np.ndarray:
    if phase.name == MODES:
        return in_turn(ALONE_EXACTLY)
    # Surrogates say little at first of shared parameters, or of many.
    is_rough = target.surrogates.correction is None or target.population.shape[0] < target.population.pooled
    together = () if phase.name == SUBJECTS else (TOGETHER_EXACTLY if is_rough else TOGETHER,)
    return in_turn(ALONE, ALONE_EXACTLY, *together)


def _leapfrogs(phase: Phase, target: SubjectTarget, lengths: np.ndarray, steps: np.ndarray) -> np.ndarray:
    if phase.name == MODES:
        return EXPLORING_LEAPFROGS * (np.arange(5) == ALONE_EXACTLY)
    population, wanted = target.population, np.quantile(lengths / steps.clip(1e-9), 0.95, axis=1)
    wanted[ALONE] = lengths[ALONE].max() / SURROGATE_STEP
    # Steps on the surrogates should not cost much more than the one likelihood that follows them.
    wanted[:ALONE_EXACTLY] = wanted[:ALONE_EXACTLY].clip(0, max(3, (target.cost + ITERATION_COST) / step_cost(target)))
    if phase.name in (*EARLY, SURROGATES):
        wanted[ALONE_EXACTLY:CENTRED] = np.sqrt([population.shape[0], population.hyperprior.size]) / 2
        wanted[CENTRED] *= phase.name != SUBJECTS
    return np.minimum(np.ceil(wanted), MOST_LEAPFROGS).astype(int)


def _tuned_for(phase: Phase, target: SubjectTarget, tuning: BlockTuning, steps: np.ndarray) -> BlockTuning:
    is_early, lengths = phase.name in EARLY, np.full_like(steps, LENGTH)
    lengths[[ALONE, ALONE_EXACTLY]] *= tuning.widths
    lengths[TOGETHER_EXACTLY] *= np.quantile(tuning.widths, 0.9)
    leapfrogs = _leapfrogs(phase, target, lengths, steps)
    # Until the last phase, trajectories may yet get by with fewer steps.
    longest = lengths / leapfrogs.clip(1)[:, None] * (1.15 if phase.name == STEP_SIZE else 2)
    longest[ALONE] = np.minimum(lengths[ALONE] / max(leapfrogs[ALONE], 1), SURROGATE_STEP)
    longest = np.full_like(longest, LONGEST_EARLY_STEP) if is_early else longest
    # A stiff subject goes more slowly, so that it does not hold the others back.
    pace = (steps[ALONE_EXACTLY] / np.median(steps[ALONE_EXACTLY])).clip(0, not is_early)
    fresh_share = 0.5 if is_early else FRESH_SHARE * (len(tuning.proposals.weight) > 1)
    if TOGETHER_EXACTLY in tuning.schedule and not is_early and target.surrogates.correction is not None:
        # The surrogates' gradient was found wanting, so the cheap moves are all fresh draws.
        fresh_share, leapfrogs[ALONE] = 1.0, 0
    return tuning._replace(
        leapfrogs=leapfrogs, longest=longest, pace=pace, fresh_share=fresh_share, is_climbing=np.array(is_early)
    )
