"""MAP and maximum-likelihood estimates, by optax's L-BFGS in float64."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jbirl.errors import InputError
from jbirl.inference.estimate import PointEstimate
from jbirl.model.density import Density, Scalar, Theta
from jbirl.model.problem import Problem
from jbirl.tracing import in_precision

MAX_STEPS = 2000
# Done once this many steps together have gained less than GAIN.
PATIENCE, GAIN = 10, 1e-7
SCALE_PROBES = 8
OPTIMISER = optax.lbfgs(memory_size=30)

Vector = Float[Array, " free"]


def map_estimate(problem: Problem, *, max_steps: int = MAX_STEPS) -> PointEstimate:
    """The θ of highest posterior density that is reached from the middle of the prior."""
    return _maximise(problem, max_steps, with_prior=True)


def maximum_likelihood(problem: Problem, *, max_steps: int = MAX_STEPS) -> PointEstimate:
    """The θ of highest likelihood within the prior's support. Beyond that, the prior only gives the start."""
    return _maximise(problem, max_steps, with_prior=False)


def _maximise(problem: Problem, max_steps: int, *, with_prior: bool) -> PointEstimate:
    if max_steps < 1:
        raise InputError(f"max_steps must be at least 1, got {max_steps}")
    survey = problem.prior_survey
    trace: list[float] = []
    with jax.enable_x64(True):
        density = jax.device_put(in_precision(problem.density))
        position, reach = np.median(survey.positions, axis=0), survey.spread
        converged = False
        # L-BFGS stalls at the kinks of a hard maximum and on badly scaled features, so it starts afresh, with
        # new scales, until a whole round gains nothing.
        while not converged and len(trace) < max_steps:
            scale = reach = _scale(density, position, reach, survey.spread, with_prior)
            before = trace[-1] if trace else -np.inf
            position = _climb(density, position, scale, with_prior, trace, max_steps)
            converged = len(trace) < max_steps and trace[-1] - before < 1e3 * GAIN
        theta = np.asarray(_objective(density, position, with_prior)[0][1])
    values = np.array([trace]) + problem.density.likelihood.saturated
    log_density, log_likelihood = float(problem.log_density(theta)), float(problem.log_likelihood(theta))
    return PointEstimate(problem.parameters, theta, log_density, log_likelihood, values, bool(converged))


def _scale(
    density: Density, position: np.ndarray, reach: np.ndarray, widest: np.ndarray, with_prior: bool
) -> Float[np.ndarray, " free"]:
    """For each coordinate, about the distance over which the objective bends by 1, from gradients around `position`."""
    offsets = np.random.default_rng(0).normal(size=(SCALE_PROBES, len(position)))
    for _ in range(4):
        slopes = np.array([_objective(density, position + reach * offset, with_prior)[1] for offset in offsets])
        reach = np.fmin(np.sqrt(reach / (slopes.std(axis=0) + 1e-300)), widest)
    return reach


def _climb(
    density: Density,
    origin: np.ndarray,
    scale: np.ndarray,
    with_prior: bool,
    trace: list[float],
    max_steps: int,
) -> Float[np.ndarray, " free"]:
    """One round of L-BFGS. It adds the best value so far to `trace` at each step, and returns where that was."""
    offset = best = np.zeros_like(origin)
    state, first = OPTIMISER.init(offset), len(trace)
    while len(trace) < max_steps and (len(trace) - first <= PATIENCE or trace[-1] - trace[-1 - PATIENCE] >= GAIN):
        here = offset
        value, offset, state = _step(density, origin, scale, here, state, with_prior)
        if not trace or float(value) > trace[-1]:
            best = here
        trace.append(float(np.fmax(float(value), trace[-1] if trace else -np.inf)))
    return origin + scale * np.asarray(best)


def _value(density: Density, position: Vector, with_prior: bool) -> tuple[Scalar, Theta]:
    theta, log_prior, _ = density.prior.constrain(position)
    log_likelihood, _ = density.log_likelihood(theta, density.cold_hint())
    return (log_likelihood + log_prior if with_prior else log_likelihood), theta


_objective = jax.jit(jax.value_and_grad(_value, argnums=1, has_aux=True), static_argnums=2)


@functools.partial(jax.jit, static_argnames="with_prior")
def _step(
    density: Density, origin: Vector, scale: Vector, offset: Vector, state: Any, with_prior: bool
) -> tuple[Scalar, Vector, Any]:
    def loss(offset: Vector) -> Scalar:
        return -_value(density, origin + scale * offset, with_prior)[0]

    value, slope = jax.value_and_grad(loss)(offset)
    update, state = OPTIMISER.update(slope, state, offset, value=value, grad=slope, value_fn=loss)
    return -value, offset + jnp.asarray(update), state
