"""CoolingPolicyWalk: PolicyWalk under a falling temperature, which looks for the posterior's mode."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jbirl.errors import InputError
from jbirl.inference.estimate import PointEstimate
from jbirl.inference.policywalk import walk, walk_start
from jbirl.inference.sampler import ChainState
from jbirl.model.density import Density, Hint, Position, Scalar
from jbirl.model.problem import Problem
from jbirl.tracing import in_precision

# Annealing has no stationary distribution to keep, so the step widths follow the temperature all the way down.
STEERING = 0.5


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
    cooling = cooling or CoolingPolicyWalk()
    state = walk_start(problem, problem.sample_prior(key, cooling.restarts).positions)
    best, best_theta, trace = -np.inf, problem.prior_survey.draws[0], []
    with jax.enable_x64(problem.needs_float64):
        density = jax.device_put(in_precision(problem.density))
        for step, temperature in enumerate(cooling.temperatures):
            state, theta = _cool(density, state, key, step, temperature)
            trace.append(np.asarray(state.log_density, float))
            if trace[-1].max() > best:
                best, best_theta = trace[-1].max(), np.asarray(theta, float)[trace[-1].argmax()]
    return PointEstimate(
        problem.parameters,
        best_theta,
        float(problem.log_density(best_theta)),
        float(problem.log_likelihood(best_theta)),
        np.stack(trace, axis=1) + problem.density.likelihood.saturated,
        converged=None,
    )


@jax.jit
def _cool(
    density: Density, state: ChainState, key: PRNGKeyArray, step: int, temperature: float
) -> tuple[ChainState, Float[Array, "restarts parameters"]]:
    def log_posterior(position: Position, hint: Hint) -> tuple[Scalar, Hint]:
        # No Jacobian: the mode wanted is that of θ, not of the free coordinates.
        theta, log_prior, _ = density.prior.constrain(position)
        log_likelihood, hint = density.log_likelihood(theta, hint)
        return log_prior + log_likelihood, hint

    def one_restart(state: ChainState, key: PRNGKeyArray) -> tuple[ChainState, Array]:
        state, _ = walk(log_posterior, state, key, STEERING, temperature)
        return state, density.prior.constrain(jnp.asarray(state.position))[0]

    return jax.vmap(one_restart)(state, jax.random.split(jax.random.fold_in(key, step), len(state.position)))
