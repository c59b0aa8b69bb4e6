"""CoolingPolicyWalk: PolicyWalk under a falling temperature, which looks for the posterior's mode."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jbirl.core.errors import InputError
from jbirl.core.tracing import in_precision
from jbirl.inference.policywalk import WalkState, walk
from jbirl.inference.sampler import unvisited
from jbirl.inference.target import Points, Target, Vector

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


def annealed(
    key: PRNGKeyArray, target: Target, starts: Points, cooling: CoolingPolicyWalk
) -> tuple[Vector, Float[np.ndarray, "restarts steps"]]:
    """The best θ that any restart reached, and each one's log density after each step."""
    best, best_theta, trace = -np.inf, starts[0], []
    state, uploaded = (
        in_precision(WalkState.at(target, unvisited(target, starts))),
        jax.device_put(in_precision(target)),
    )
    for step, temperature in enumerate(cooling.temperatures):
        state = _cool(uploaded, state, key, step, temperature)
        trace.append(np.asarray(state.point.log_density, float))
        if trace[-1].max() > best:
            best, best_theta = trace[-1].max(), np.asarray(state.point.theta, float)[trace[-1].argmax()]
    return best_theta, np.stack(trace, axis=1)


@jax.jit
def _cool(target: Target, state: WalkState, key: PRNGKeyArray, step: int, temperature: float) -> WalkState:
    def one_restart(state: WalkState, key: PRNGKeyArray) -> WalkState:
        return walk(target, state, key, GAIN, temperature)[0]

    return jax.vmap(one_restart)(state, jax.random.split(jax.random.fold_in(key, step), len(state.widths)))
