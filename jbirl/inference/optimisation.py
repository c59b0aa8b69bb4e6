"""The highest point of a target, by optax's L-BFGS in float64."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jbirl.core.tracing import in_precision
from jbirl.inference.curvature import evaluate
from jbirl.inference.target import Target

# Done once this many steps together have gained less than GAIN.
PATIENCE, GAIN = 10, 1e-7
SCALE_PROBES = 8
OPTIMISER = optax.lbfgs(memory_size=30)

Vector = Float[Array, " free"]


def maximised(target: Target, start: np.ndarray, max_steps: int) -> tuple[np.ndarray, np.ndarray, list[float], bool]:
    """The best position and θ there, the best log density after each step, and whether the climb ended."""
    trace: list[float] = []
    with jax.enable_x64(True):
        uploaded = jax.device_put(in_precision(target))
        position, scale, converged = start, target.spread, False
        # L-BFGS stalls at the kinks of a hard maximum and on badly scaled features, so it starts afresh, with
        # new scales, until a whole round gains nothing.
        while not converged and len(trace) < max_steps:
            scale = _scale(uploaded, position, scale, target.spread)
            before = trace[-1] if trace else -np.inf
            position = _climb(uploaded, position, scale, trace, max_steps)
            converged = len(trace) < max_steps and trace[-1] - before < 1e3 * GAIN
        return position, np.asarray(_objective(uploaded, position)[0][1]), trace, bool(converged)


def _scale(target: Target, position: np.ndarray, reach: np.ndarray, widest: np.ndarray) -> Float[np.ndarray, " free"]:
    """For each coordinate, about the distance over which the objective bends by 1, from gradients around `position`."""
    offsets = np.random.default_rng(0).normal(size=(SCALE_PROBES, len(position)))
    for _ in range(4):
        slopes = np.array([_objective(target, position + reach * offset)[1] for offset in offsets])
        reach = np.fmin(np.sqrt(reach / (slopes.std(axis=0) + 1e-300)), widest)
    return reach


def _climb(
    target: Target,
    origin: np.ndarray,
    scale: np.ndarray,
    trace: list[float],
    max_steps: int,
) -> Float[np.ndarray, " free"]:
    """One round of L-BFGS. It adds the best value so far to `trace` at each step, and returns where that was."""
    offset = best = np.zeros_like(origin)
    state, first = OPTIMISER.init(offset), len(trace)
    while len(trace) < max_steps and (len(trace) - first <= PATIENCE or trace[-1] - trace[-1 - PATIENCE] >= GAIN):
        here = offset
        value, offset, state = _step(target, origin, scale, here, state)
        if not trace or float(value) > trace[-1]:
            best = here
        trace.append(float(np.fmax(float(value), trace[-1] if trace else -np.inf)))
    return origin + scale * np.asarray(best)


def _value(target: Target, position: Vector) -> tuple[Float[Array, ""], Vector]:
    point = evaluate(target, position)
    return point.log_density, point.theta


_objective = jax.jit(jax.value_and_grad(_value, argnums=1, has_aux=True))


@jax.jit
def _step(
    target: Target, origin: Vector, scale: Vector, offset: Vector, state: Any
) -> tuple[Float[Array, ""], Vector, Any]:
    def loss(offset: Vector) -> Float[Array, ""]:
        return -_value(target, origin + scale * offset)[0]

    value, slope = jax.value_and_grad(loss)(offset)
    update, state = OPTIMISER.update(slope, state, offset, value=value, grad=slope, value_fn=loss)
    return -value, offset + jnp.asarray(update), state
