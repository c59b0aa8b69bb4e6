"""PolicyWalk (Ramachandran and Amir 2007): Metropolis–Hastings on one reward at a time.

Each proposal is a symmetric step in a free coordinate, so a bounded prior needs no clipping, and its policy is
re-solved from the last solution. One draw is a pass through all the parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from jbirl.inference.sampler import ChainState, Outcome, StepOnce, Trace, metropolis, normals_and_uniforms
from jbirl.model.density import Density, Hint, Position, Scalar
from jbirl.model.problem import Problem

TARGET_ACCEPTANCE = 0.44
MIN_PROPOSALS_A_DRAW = 12
WINDOWS = (20, 100, 100)
STEERING = (1.5, 0.3, 0.1, 0.0)


def proposals_a_draw(free: int) -> int:
    return free * math.ceil(MIN_PROPOSALS_A_DRAW / free)


def walk_start(problem: Problem, positions: Float[np.ndarray, "chains free"]) -> ChainState:
    return ChainState.at(problem, positions, np.tile(problem.prior_survey.spread, (len(positions), 1)))


def walk(
    log_density: Callable[[Position, Hint], tuple[Scalar, Hint]],
    state: ChainState,
    key: PRNGKeyArray,
    steering: ScalarLike,
    temperature: ScalarLike = 1.0,
) -> tuple[ChainState, Outcome]:
    """One pass, accepting with exp(Δ log density / temperature)."""
    free = len(state.position)
    proposals = proposals_a_draw(free)
    steps, uniforms = normals_and_uniforms(key, proposals, proposals)

    def propose(index: int, carry: tuple[ChainState, Outcome]) -> tuple[ChainState, Outcome]:
        state, so_far = carry
        chosen = jnp.arange(free) == index % free
        position = jnp.where(chosen, state.position + state.step_size * steps[index], state.position)
        value, hint = log_density(position, jnp.asarray(state.hint))
        proposed = state._replace(position=position, log_density=value, hint=hint)
        state, acceptance = metropolis(state, proposed, (value - state.log_density) / temperature, uniforms[index])
        step_size = state.step_size * jnp.where(chosen, jnp.exp(steering * (acceptance - TARGET_ACCEPTANCE)), 1)
        outcome = Outcome(so_far.acceptance + acceptance / proposals, so_far.diverged | jnp.isnan(value))
        return state._replace(step_size=step_size), outcome

    return jax.lax.fori_loop(0, proposals, propose, (state, Outcome(jnp.zeros(()), jnp.zeros((), bool))))


@dataclass(frozen=True)
class PolicyWalk:
    """Its tuning is one number: how fast the step widths adapt, which is 0 once warm-up is over."""

    name: ClassVar[str] = "policywalk"
    draws_an_effective_sample: ClassVar[int] = 1000

    def windows(self, chains: int, problem: Problem) -> tuple[int, ...]:
        return WINDOWS

    def start(self, problem: Problem, positions: Float[np.ndarray, "chains free"]) -> tuple[ChainState, np.ndarray]:
        return walk_start(problem, positions), np.zeros(())

    def step(
        self,
        density: Density,
        tuning: Float[Array, ""],
        state: ChainState,
        key: PRNGKeyArray,
        phase: Float[Array, ""],
    ) -> tuple[ChainState, Outcome]:
        return walk(density.log_density, state, key, tuning)

    def adapt(
        self,
        problem: Problem,
        stage: int,
        window: Trace | None,
        state: ChainState,
        tuning: np.ndarray,
        step: StepOnce,
    ) -> tuple[ChainState, np.ndarray]:
        if window is None:
            state = state._replace(log_density=np.full_like(state.log_density, -np.inf))
        elif stage == len(WINDOWS):
            pooled = np.exp(np.log(window.step_size).mean(axis=(0, 1)))
            state = state._replace(step_size=np.tile(pooled, (len(state.position), 1)))
        return state, np.array(STEERING[stage])
