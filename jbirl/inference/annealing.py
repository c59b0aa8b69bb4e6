"""CoolingPolicyWalk: PolicyWalk under a falling temperature, which looks for the posterior's mode."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jbirl.errors import InputError
from jbirl.inference.estimate import PointEstimate
from jbirl.inference.policywalk import WalkState, walk
from jbirl.inference.sampler import unvisited
from jbirl.inference.starts import feasible_starts
from jbirl.model.precision import needs_float64
from jbirl.model.problem import Problem
from jbirl.targets.modes import mode_target
from jbirl.targets.target import Target
from jbirl.tracing import in_precision, key_words

# Annealing has no stationary distribution to keep, so the step widths follow the temperature all the way down.
GAIN = 0.5


@dataclass(frozen=True)
class CoolingPolicyWalk:
    """A step is a pass through all the parameters. The temperature falls geometrically from step to step."""

    steps: int = 300
    restarts: int = 32
    first_temperature: float = 5.0
    last_temperature: float = 0.001

    def __post_init__(self) -> None:
        if self.steps < 1 or self.restarts < 1:
            raise InputError(f"annealing needs at least 1 step and 1 restart, got {self.steps} and {self.restarts}")
        if not 0 < self.last_temperature <= self.first_temperature < np.inf:
            raise InputError("the temperatures must be above 0, and the last no higher than the first")

    @property
    def temperatures(self) -> Float[np.ndarray, " steps"]:
        return np.geomspace(self.first_temperature, self.last_temperature, self.steps)


def anneal(key: PRNGKeyArray, problem: Problem, cooling: CoolingPolicyWalk | None = None) -> PointEstimate:
    """The best θ that any restart reached, and each restart's log density after each step."""
    cooling, target = cooling or CoolingPolicyWalk(), mode_target(problem)
    starts = feasible_starts(target, problem.parameters, key_words(key).tolist(), cooling.restarts)
    best, best_theta, trace = -np.inf, starts[0], []
    with jax.enable_x64(needs_float64(problem)):
        state, uploaded = (
            in_precision(WalkState.at(target, unvisited(target, starts))),
            jax.device_put(in_precision(target)),
        )
        for step, temperature in enumerate(cooling.temperatures):
            state = _cool(uploaded, state, key, step, temperature)
            trace.append(np.asarray(state.point.log_density, float))
            if trace[-1].max() > best:
                best, best_theta = trace[-1].max(), np.asarray(state.point.theta, float)[trace[-1].argmax()]
    return PointEstimate.at(problem, best_theta, np.stack(trace, axis=1) + target.log_likelihood_offset, converged=None)


@jax.jit
def _cool(target: Target, state: WalkState, key: PRNGKeyArray, step: int, temperature: float) -> WalkState:
    def one_restart(state: WalkState, key: PRNGKeyArray) -> WalkState:
        return walk(target, state, key, GAIN, temperature)[0]

    return jax.vmap(one_restart)(state, jax.random.split(jax.random.fold_in(key, step), len(state.widths)))
