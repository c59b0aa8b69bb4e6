"""Many-chain Hamiltonian Monte Carlo, the default sampler.

All chains take the same number of leapfrog steps, so none waits for another. The steps follow the target's cheap
gradient, and the Metropolis test uses its exact density.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from jbirl.core.tracing import AnyArray
from jbirl.inference import hamiltonian, reflection
from jbirl.inference.bridges import JUMP_SHARE, JUMPS
from jbirl.inference.hamiltonian import FINE_METRIC, METRIC, ROUGH_METRIC, STEP_SIZE, HamiltonianState
from jbirl.inference.metric import DenseMetric, Metric, diagonal_metric
from jbirl.inference.sampler import (
    APPROACH,
    Ensemble,
    Info,
    Phase,
    StepOnce,
    Trace,
    forgetting_density,
    in_lanes,
    metropolis,
    normals_and_uniforms,
)
from jbirl.inference.target import Point, Target, Window

TARGET_ACCEPTANCE = 0.7
FIRST_LENGTH, LENGTH_FACTORS = 1.6, np.geomspace(0.6, 2, 30)
# R-hat is noisy, so the chance that a parameter's is the highest grows about as this power of its autocorrelation time.
NORM_OF_TIMES = 8
MAX_LEAPFROGS = 512.0
# Until there is a metric, long trajectories are wasted. These are for up to 100 parameters.
EARLY_LEAPFROGS = {APPROACH: 6.0, ROUGH_METRIC: 24.0}
LONGEST_APPROACH_STEP = 100.0
NUDGE = 0.01
PROBED_POSITIONS, PROBED_UNKNOWNS = 128, 30_000


class HMCTuning(NamedTuple):
    metric: Metric
    length: ScalarLike
    leapfrogs: ScalarLike
    """The mean number of steps, or 0 to stay in place and only recompute the density and the gradient."""
    gain: ScalarLike
    step_range: Float[AnyArray, " 2"]
    jumps: Float[AnyArray, "jumps size"]
    """Between modes, and 0 while only one is known."""


@dataclass(frozen=True)
class HMC:
    name: ClassVar[str] = "hmc"
    draws_an_effective_sample: ClassVar[int] = 100
    follows_gradients: ClassVar[bool] = True

    def phases(self, chains: int, target: Target) -> tuple[Phase, ...]:
        return hamiltonian.phases(chains, target)

    def start(self, target: Target, point: Point) -> Ensemble:
        state, metric = hamiltonian.start(target, point)
        jumps = np.zeros((JUMPS, target.size))
        return Ensemble(target, HMCTuning(metric, FIRST_LENGTH, 0.0, 0.0, np.array(target.step_range), jumps), state)

    def step(
        self, target: Target, tuning: HMCTuning, state: HamiltonianState, key: PRNGKeyArray, share: Float[Array, ""]
    ) -> tuple[HamiltonianState, Info]:
        of_jumps = JUMP_SHARE * jnp.any(tuning.jumps != 0)
        leapfrogs = jnp.round(tuning.leapfrogs * _jitter((share - of_jumps) / (1 - of_jumps))) * (share >= of_jumps)
        shared = target, tuning, jnp.maximum(1, leapfrogs).astype(jnp.int32), share < of_jumps
        return _transition(shared, (state, *normals_and_uniforms(key, target.size, 2)))

    def work(self, ensemble: Ensemble) -> float:
        return ensemble.target.cost + float(ensemble.tuning.leapfrogs) * ensemble.target.gradient_cost

    def learn(self, phase: Phase, trace: Trace, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        target, tuning, state = ensemble
        state, metric = hamiltonian.learn(phase, trace, target, state, tuning.metric)
        tuning = tuning._replace(metric=metric)
        if phase.name in (METRIC, FINE_METRIC, STEP_SIZE):
            tuning = tuning._replace(
                length=_best_length(trace.state, tuning.leapfrogs, target.cost / (target.gradient_cost + target.size))
            )
        if phase.name == STEP_SIZE:
            return Ensemble(target, tuning, state)

        def whitened_gradients(trial: Target) -> Float[np.ndarray, "probes size"]:
            batches = math.ceil(min(PROBED_POSITIONS, PROBED_UNKNOWNS / target.unknowns) / len(state.step_size))
            points = (state.point._replace(position=x) for x in trace.point.position[:, ::-3].swapaxes(0, 1)[:batches])
            found = (_refreshed(Ensemble(trial, tuning, state._replace(point=point)), step) for point in points)
            return metric.whiten_on_host(np.concatenate([one.gradient for one in found]))

        def speeds() -> Float[np.ndarray, " size"]:
            assert isinstance(metric, DenseMetric)
            here, momenta = state.point, np.random.default_rng(0).normal(size=state.gradient.shape)
            nudged = here._replace(position=here.position + NUDGE * momenta @ metric.whitening)
            there = _refreshed(Ensemble(target, tuning, state._replace(point=nudged)), step).point
            moved = np.isfinite(there.log_density)
            return np.sqrt(np.square(there.theta - here.theta)[moved].sum(axis=0) / max(moved.sum(), 1)) / NUDGE

        seen, acceptance = trace.point, float(trace.late(0.5).info.acceptance.mean())
        window = Window(seen.theta, seen.log_likelihood, state.point.guess, acceptance, phase.name != APPROACH, speeds)
        probe = whitened_gradients if phase.name in (ROUGH_METRIC, FINE_METRIC) else None
        target = target.adapted(window, probe)
        is_due = phase.name in (ROUGH_METRIC, METRIC) or (phase.name == APPROACH and target.recentres_early)
        if is_due and (moved := target.recentred(trace.late(0.75).point)):
            if phase.name == APPROACH:
                # `unconstrain` is the inverse of the exact coordinates, and not of the eased ones.
                state = _refreshed(Ensemble(target.eased(False), tuning, state), step)
            point = state.point._replace(position=moved.unconstrain(state.point.theta))
            return Ensemble(moved, tuning._replace(metric=diagonal_metric(moved)), state._replace(point=point))
        return Ensemble(target, tuning, state)

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        target, tuning, state = ensemble
        # A chain far out in a tail may need steps of many posterior sds.
        step_range = np.array((0.0, LONGEST_APPROACH_STEP) if phase.name == APPROACH else target.step_range)
        state = state._replace(step_size=state.step_size.clip(*step_range))
        most = EARLY_LEAPFROGS.get(phase.name, math.inf) * max(1.0, target.size / 100) ** 0.5
        leapfrogs = min(float(tuning.length / np.median(state.step_size)), most, target.most_leapfrogs, MAX_LEAPFROGS)
        tuning = tuning._replace(leapfrogs=leapfrogs, gain=phase.gain, step_range=step_range, jumps=0 * tuning.jumps)
        return Ensemble(target, tuning, _refreshed(Ensemble(target, tuning, state), step))


def _refreshed(ensemble: Ensemble, step: StepOnce) -> HamiltonianState:
    target, tuning, state = ensemble
    blank = forgetting_density(state)._replace(gradient=np.zeros_like(state.gradient))
    return step(Ensemble(target, tuning._replace(leapfrogs=0.0), blank))


@in_lanes
def _transition(shared: tuple[Target, HMCTuning, Array, Array], lanes: Any) -> tuple[HamiltonianState, Info]:
    (target, tuning, leapfrogs, is_jump), (state, momentum, (jitter, uniform)) = shared, lanes
    metric, moving = tuning.metric, jnp.asarray(tuning.leapfrogs) > 0
    # Now and then a much shorter step frees a chain from a place that is stiffer than the rest.
    step_size = (moving & ~is_jump) * state.step_size * jnp.minimum(0.85 + 0.3 * jitter, 0.1 + 15 * jitter)
    # A jump is one leapfrog that only finds the gradient where it lands.
    jump = is_jump * jnp.concatenate([tuning.jumps, -tuning.jumps]).T[:, (2 * JUMPS * jitter).astype(jnp.int32)]

    def leapfrog(index: Array, flight: tuple[Array, ...]) -> tuple[Array, ...]:
        position, momentum, _, guess = flight
        if target.walls is None:
            position, impulse = position + step_size * metric.velocity(momentum), jnp.zeros(())
        else:
            assert isinstance(metric, DenseMetric)
            position, impulse = reflection.drift(metric, target.walls, position, metric.velocity(momentum), step_size)
        gradient, guess = target.gradient(position := position + jump, guess, state.step_size)
        kick = step_size * jnp.where(index == leapfrogs - 1, 0.5, 1.0) * gradient
        return position, momentum + metric.whiten(kick + impulse), gradient, guess

    start = (
        state.point.position,
        momentum + metric.whiten(step_size / 2 * state.gradient),
        state.gradient,
        state.point.guess,
    )
    position, last_momentum, gradient, guess = jax.lax.fori_loop(0, leapfrogs, leapfrog, start)
    point = target.evaluate(position, guess)
    kinetic = (momentum**2).sum(0) / 2
    spent = ((momentum - last_momentum) * (momentum + last_momentum)).sum(0) / 2
    log_ratio = jnp.where(moving, point.log_density - state.point.log_density + spent, 0)
    (point, gradient, kinetic), acceptance = metropolis(
        (state.point, state.gradient, kinetic),
        (point, gradient, kinetic - spent),
        point.log_density,
        log_ratio,
        uniform,
    )
    excess, gain = acceptance - TARGET_ACCEPTANCE, moving * tuning.gain
    state = HamiltonianState(
        point, gradient, hamiltonian.adapted_step_size(state.step_size, excess, gain, tuning.step_range)
    )
    # A proposal beyond a soft wall is refused in the ordinary way.
    diverged = jnp.isnan(log_ratio) | (jnp.isfinite(log_ratio) & (log_ratio < -hamiltonian.DIVERGENT_ENERGY))
    return state, Info(acceptance, diverged & ~is_jump, kinetic - point.log_density)


def _best_length(states: HamiltonianState, leapfrogs: float, overhead: float) -> float:
    """The trajectory length that brings the highest R-hat down soonest, if each parameter swings like a Gaussian's.

    One that suits the slowest parameter can swing the rest to their mirror images, which the folded R-hat sees through.
    `overhead` is what the exact density at its end costs, in leapfrogs.
    """
    position = states.point.position
    jumps = np.diff(position, axis=1)
    moved = jumps.any(axis=-1)
    length = max(leapfrogs, 1) * float(np.median(states.step_size))
    if moved.sum() < 10:
        return length
    correlation = 1 - np.square(jumps[moved]).mean(axis=0) / (2 * position.var(axis=(0, 1)))
    angles = np.arccos(correlation.clip(-0.9, 0.9)) * _jitter(np.linspace(0.1, 0.9, 5))[:, None]

    def cost(factor: float) -> float:
        cosines = np.cos(factor * angles)
        times = 2 / (TARGET_ACCEPTANCE * (1 - np.mean([cosines, cosines**2], axis=1))) - 1
        return (factor * max(leapfrogs, 1) + overhead) * np.linalg.norm(times.ravel(), NORM_OF_TIMES)

    return length * min(LENGTH_FACTORS, key=cost)


def _jitter(share: Any) -> Any:
    return 0.6 + 0.8 * share
