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
    BlockState,
    BlockTuning,
    iterate,
)
from jbirl.fast.subjects.proposals import Proposals, Samples
from jbirl.fast.subjects.schedule import (
    CHOICE,
    EARLY,
    MODES,
    SUBJECTS,
    SURROGATES,
    costs_of,
    in_turn,
    rescheduled,
    tuned_for,
)
from jbirl.fast.subjects.target import SubjectTarget, Terms
from jbirl.inference.hamiltonian import FINE_METRIC, METRIC, ROUGH_METRIC, STEP_SIZE, within_chains
from jbirl.inference.metric import dense_metric, metric_width
from jbirl.inference.sampler import APPROACH, Ensemble, Info, Phase, StepOnce, Trace
from jbirl.inference.target import Point, Points

PHASES = (
    *[Phase(SUBJECTS, 8, 1.5)] * 3,
    Phase(APPROACH, 10, 1.5),
    Phase(MODES, 12, 1.5),
    Phase(SURROGATES, 30, 0.6),
    Phase(ROUGH_METRIC, 30, 0.5),
    Phase(METRIC, 40, 0.4),
    Phase(CHOICE, 30, 0.3),
    Phase(FINE_METRIC, 50, 0.3),
    Phase(STEP_SIZE, 20, 0.2),
)
FIRST_STEPS = 0.15, 0.05, 0.1, 0.15, 0.02
MOST_REFINEMENT, EARLY_POINTS, MOST_POINTS = 6, 64, 400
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
        is_needed = {MODES: target.subjects_have_modes, CHOICE: terms > 0}
        phases = [phase for phase in PHASES if is_needed.get(phase.name, True)]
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
            when_carried=np.zeros(2),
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
            return rescheduled(phase, Ensemble(target, tuning, state), late)
        if phase.name not in (SUBJECTS, MODES) and (usable := np.isfinite(late.gradient).all(axis=(1, 2))).any():
            moved = within_chains(late.point.position[usable, :, :size]), within_chains(late.gradient[usable])
            tuning = tuning._replace(metric=tuning.metric.updated(*moved, np.zeros(size), arrived=not is_early))
        if (is_exact := late.move[0] >= ALONE_EXACTLY).any():
            seen = _proposals(late, is_exact)
            target = target.refitted(seen.theta.T, seen.slopes, seen.levels)
        # The last fits would have fewer samples than the one before them.
        if not is_early and (phase.name not in (CHOICE, FINE_METRIC) or is_exact.any()):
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
            proposals=Proposals.fitted(standard),
            widths=_widths(standard[:, EARLY_POINTS:]),
            refinement=np.array(_refinement(target, late)),
        )
        return rescheduled(phase, Ensemble(target, tuning, state), late)

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        if phase.name == MODES:
            ensemble = ensemble._replace(tuning=ensemble.tuning._replace(chains=np.array(len(ensemble.state.move))))
            ensemble = exploring.scattered(ensemble, np.array(FIRST_STEPS)[:, None])
        target, tuning, state = ensemble
        assert isinstance(target, SubjectTarget)
        if phase.iterations:
            tuning = tuned_for(phase, target, tuning, np.median(state.steps, axis=0))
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
