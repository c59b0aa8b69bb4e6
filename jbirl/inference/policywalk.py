"""PolicyWalk (Ramachandran and Amir 2007): Metropolis–Hastings on one reward at a time.

Each proposal is a symmetric step in a free coordinate, so a bounded prior needs no clipping, and its policy is
re-solved from the last solution. One draw is a pass through all the parameters.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from jbirl.core.tracing import AnyArray, lanes_last
from jbirl.inference.sampler import (
    APPROACH,
    SAMPLING,
    Ensemble,
    Info,
    Phase,
    StepOnce,
    Trace,
    forgetting_density,
    metropolis,
    normals_and_uniforms,
)
from jbirl.inference.target import Point, Target

TARGET_ACCEPTANCE = 0.44
MIN_PROPOSALS_A_DRAW = 12
PHASES = Phase(APPROACH, 20, 1.5), Phase("rough step widths", 100, 0.3), Phase("step widths", 100, 0.1)


class WalkState(NamedTuple):
    point: Point
    widths: Float[AnyArray, "..."]

    @staticmethod
    def at(target: Target, point: Point) -> WalkState:
        return WalkState(point, np.tile(target.first_scale, (len(point.position), 1)))


def walk(
    target: Target,
    state: WalkState,
    key: PRNGKeyArray,
    gain: ScalarLike,
    temperature: ScalarLike = 1.0,
) -> tuple[WalkState, Info]:
    """One pass, accepting with exp(Δ log density / temperature)."""
    size = target.size
    proposals = size * math.ceil(MIN_PROPOSALS_A_DRAW / size)

    @lanes_last
    def one_pass(shared: tuple[Target, Array, Array], lanes: Any) -> tuple[WalkState, Info]:
        (target, gain, temperature), (state, steps, uniforms) = shared, lanes

        def propose(index: int, carry: tuple[WalkState, Info]) -> tuple[WalkState, Info]:
            (here, widths), info = carry
            chosen = (jnp.arange(size) == index % size)[:, None]
            there = target.evaluate(jnp.where(chosen, here.position + widths * steps[index], here.position), here.guess)
            log_ratio = (there.log_density - here.log_density) / temperature
            here, acceptance = metropolis(here, there, there.log_density, log_ratio, uniforms[index])
            widths = widths * jnp.where(chosen, jnp.exp(gain * (acceptance - TARGET_ACCEPTANCE)), 1)
            diverged = info.diverged | jnp.isnan(there.log_density)
            return WalkState(here, widths), Info(info.acceptance + acceptance / proposals, diverged, info.energy)

        zero = jnp.zeros_like(state.point.log_density)
        return jax.lax.fori_loop(0, proposals, propose, (state, Info(zero, zero > 0, zero + jnp.nan)))

    shared = target, jnp.asarray(gain, float), jnp.asarray(temperature, float)
    return one_pass(shared, (state, *normals_and_uniforms(key, proposals, proposals)))


@dataclass(frozen=True)
class PolicyWalk:
    """Its tuning is one number: how fast the step widths adapt, which is 0 once warm-up is over."""

    name: ClassVar[str] = "policywalk"
    draws_an_effective_sample: ClassVar[int] = 1000
    follows_gradients: ClassVar[bool] = False

    def phases(self, chains: int, target: Target) -> tuple[Phase, ...]:
        return PHASES

    def start(self, target: Target, point: Point) -> Ensemble:
        return Ensemble(target, 0.0, WalkState.at(target, point))

    def step(
        self, target: Target, tuning: Float[Array, ""], state: WalkState, key: PRNGKeyArray, share: Float[Array, ""]
    ) -> tuple[WalkState, Info]:
        return walk(target, state, key, tuning)

    def work(self, ensemble: Ensemble) -> float:
        return max(ensemble.target.size, MIN_PROPOSALS_A_DRAW) * ensemble.target.cost

    def learn(self, phase: Phase, trace: Trace, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        if phase != PHASES[-1]:
            return ensemble
        pooled = np.exp(np.log(trace.state.widths).mean(axis=(0, 1)))
        return ensemble._replace(state=ensemble.state._replace(widths=np.tile(pooled, (len(ensemble.state.widths), 1))))

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        if phase.name != APPROACH:
            return ensemble._replace(tuning=phase.gain)
        # The first step recomputes the density, and being of no width leaves the chain where it is.
        still = forgetting_density(ensemble.state)._replace(widths=np.zeros_like(ensemble.state.widths))
        point = step(ensemble._replace(tuning=SAMPLING.gain, state=still)).point
        return Ensemble(ensemble.target, phase.gain, ensemble.state._replace(point=point))
