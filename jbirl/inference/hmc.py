"""Many-chain Hamiltonian Monte Carlo, the default sampler.

All chains take the same number of leapfrog steps, so none waits for another. The force is a truncated gradient.
Leapfrog is reversible and keeps volume under any fixed function of position, and the Metropolis test uses the
exact density, so truncation can cost acceptance but cannot change the posterior.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jbirl.inference import hamiltonian
from jbirl.inference.metric import Metric
from jbirl.inference.sampler import ChainState, Outcome, StepOnce, Trace, metropolis, normals_and_uniforms
from jbirl.inference.truncation import cautious_truncation, cheapest_truncation, tie_width
from jbirl.model.density import Density
from jbirl.model.likelihood import Truncation
from jbirl.model.problem import Problem
from jbirl.tracing import AnyArray

TARGET_ACCEPTANCE = 0.7
TARGET_CORRELATION = 0.05
APPROACH_LEAPFROGS = 6.0
MAX_LEAPFROGS = 256.0
FIRST_LENGTH = 1.6
TRUNCATED_STAGES = (2, 4)
PROBED_POSITIONS = 128


class HMCTuning(NamedTuple):
    metric: Metric
    anchor: Float[AnyArray, " states"]
    """Where the force's sweeps start. Starting from the last step's values instead would break reversibility."""
    truncation: Truncation
    length: Float[AnyArray, ""]
    leapfrogs: Float[AnyArray, ""]
    """The mean number of steps, or 0 to stay in place and only recompute the density and the force."""
    steering: Float[AnyArray, ""]


@dataclass(frozen=True)
class HMC:
    name: ClassVar[str] = "hmc"
    draws_an_effective_sample: ClassVar[int] = 100

    def windows(self, chains: int, problem: Problem) -> tuple[int, ...]:
        return hamiltonian.windows(chains, problem)

    def start(self, problem: Problem, positions: Float[np.ndarray, "chains free"]) -> tuple[ChainState, HMCTuning]:
        state, metric = hamiltonian.start(problem, positions)
        anchor, truncation = np.zeros(problem.mdp.n_states), cautious_truncation(problem)
        return state, HMCTuning(metric, anchor, truncation, np.array(FIRST_LENGTH), np.zeros(()), np.zeros(()))

    def step(
        self,
        density: Density,
        tuning: HMCTuning,
        state: ChainState,
        key: PRNGKeyArray,
        phase: Float[Array, ""],
    ) -> tuple[ChainState, Outcome]:
        metric = tuning.metric
        momentum, (jitter, uniform) = normals_and_uniforms(key, len(state.position), 2)
        moving = jnp.asarray(tuning.leapfrogs) > 0
        leapfrogs = jnp.maximum(1, jnp.round(tuning.leapfrogs * (0.6 + 0.8 * phase))).astype(jnp.int32)
        # Now and then a much shorter step frees a chain from a place that is stiffer than the rest.
        step_size = moving * state.step_size * jnp.minimum(0.85 + 0.3 * jitter, 0.1 + 15 * jitter)

        def leapfrog(_: int, point: tuple[Array, ...]) -> tuple[Array, ...]:
            position, momentum, _force, kick, _hint = point
            momentum = momentum + kick / 2
            position = position + step_size * metric.velocity(momentum)
            force, hint = density.force(position, jnp.asarray(tuning.anchor), tuning.truncation)
            kick = step_size * metric.whiten(force)
            return position, momentum + kick / 2, force, kick, hint

        start = (
            state.position,
            momentum,
            state.force,
            step_size * metric.whiten(jnp.asarray(state.force)),
            state.hint,
        )
        position, last_momentum, force, _, hint = jax.lax.fori_loop(0, leapfrogs, leapfrog, start)
        log_density, hint = density.log_density(position, hint)
        log_ratio = (
            log_density - state.log_density + ((momentum - last_momentum) * (momentum + last_momentum)).sum() / 2
        )
        proposed = ChainState(position, log_density, force, hint, state.step_size)
        state, acceptance = metropolis(state, proposed, jnp.where(moving, log_ratio, 0), uniform)
        step_size = hamiltonian.steered(state.step_size, acceptance, TARGET_ACCEPTANCE, moving * tuning.steering)
        return state._replace(step_size=step_size), Outcome(acceptance, ~(log_ratio > -hamiltonian.DIVERGENT_ENERGY))

    def adapt(
        self,
        problem: Problem,
        stage: int,
        window: Trace | None,
        state: ChainState,
        tuning: HMCTuning,
        step: StepOnce,
    ) -> tuple[ChainState, HMCTuning]:
        def evaluate(state: ChainState, tuning: HMCTuning) -> ChainState:
            blank = state._replace(
                force=np.zeros_like(state.force), log_density=np.full_like(state.log_density, -np.inf)
            )
            return step(blank, tuning._replace(leapfrogs=np.zeros(())))

        if window is None:
            tuning = tuning._replace(truncation=cautious_truncation(problem))
        else:
            state, metric = hamiltonian.adapt(stage, window, state, tuning.metric)
            tuning = tuning._replace(metric=metric)
            if stage < hamiltonian.SAMPLING:
                tuning = tuning._replace(anchor=np.asarray(state.hint).mean(axis=0))
            if stage > 2:
                tuning = tuning._replace(length=np.array(_decorrelating_length(window, float(tuning.leapfrogs))))
            if stage in TRUNCATED_STAGES and not problem.mdp.kernel.solves_directly:
                batches = math.ceil(min(PROBED_POSITIONS, 30_000 / problem.mdp.n_states) / len(state.position))
                probes = window.position[:, ::-3].swapaxes(0, 1)[:batches]

                def whitened_forces(truncation: Truncation) -> Float[np.ndarray, "probes free"]:
                    trial = tuning._replace(truncation=truncation)
                    forces = [evaluate(state._replace(position=position), trial).force for position in probes]
                    return metric.whiten_on_host(np.concatenate(forces))

                width = tie_width(problem, np.asarray(state.hint), float(np.median(window.step_size)))
                tuning = tuning._replace(truncation=cheapest_truncation(problem, width, whitened_forces))

        leapfrogs = min(float(tuning.length / np.median(state.step_size)), MAX_LEAPFROGS)
        if stage < 2:
            size_factor = max(1.0, state.position.shape[1] / 100) ** 0.5
            leapfrogs = min(leapfrogs, APPROACH_LEAPFROGS * size_factor * (1 + 3 * stage))
        tuning = tuning._replace(leapfrogs=np.array(leapfrogs), steering=np.array(hamiltonian.STEERING[stage]))
        return evaluate(state, tuning), tuning


def _decorrelating_length(window: Trace, leapfrogs: float) -> float:
    """The trajectory length at which the slowest parameter forgets its start, if it swings like a Gaussian's."""
    position = window.position
    jumps = np.diff(position, axis=1)
    moved = jumps.any(axis=-1)
    length = max(leapfrogs, 1) * float(np.median(window.step_size))
    if moved.sum() < 10:
        return length
    correlation = 1 - np.square(jumps[moved]).mean(axis=0) / (2 * position.var(axis=(0, 1)))
    # The largest of many noisy estimates overstates the slowest parameter.
    slowest = correlation.max() - math.sqrt(2 * math.log(len(correlation)) / moved.sum())
    return length * float(np.clip(np.arccos(TARGET_CORRELATION) / np.arccos(np.clip(slowest, -0.9, 0.9)), 0.6, 2.0))
