"""The highest point of a target, by optax's L-BFGS in float64.

The line search runs on the host, since optax's would compile the likelihood several times over.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np
import optax
from jaxtyping import Float

from jbirl.core.tracing import in_precision
from jbirl.inference.curvature import point_and_slope
from jbirl.inference.target import Point, Target

# Done once this many steps together have gained less than GAIN.
PATIENCE, GAIN = 10, 1e-7
SCALE_PROBES = 8
LBFGS = optax.scale_by_lbfgs(memory_size=30)
# Along one line.
TRIALS = 40
# A step must gain this share of what the slope promised, and leave at most this share of the slope.
SUFFICIENT, FLATTENED = 1e-4, 0.9

Vector = Float[np.ndarray, " free"]


def maximised(target: Target, start: np.ndarray, max_steps: int) -> tuple[Point, list[float], bool]:
    """The best point, the best log density after each step, and whether the climb ended."""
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
        return jax.device_get(point_and_slope(uploaded, position)[0]), trace, bool(converged)


def _scale(target: Target, position: np.ndarray, reach: np.ndarray, widest: np.ndarray) -> Float[np.ndarray, " free"]:
    """For each coordinate, about the distance over which the objective bends by 1, from gradients around `position`."""
    offsets = np.random.default_rng(0).normal(size=(SCALE_PROBES, len(position)))
    for _ in range(4):
        slopes = np.array([point_and_slope(target, position + reach * offset)[1] for offset in offsets])
        before, reach = reach, np.fmin(np.sqrt(reach / (slopes.std(axis=0) + 1e-300)), widest)
        if np.allclose(reach, before, rtol=0.5, atol=0):
            break
    return reach


def _climb(
    target: Target,
    origin: np.ndarray,
    scale: np.ndarray,
    trace: list[float],
    max_steps: int,
) -> Float[np.ndarray, " free"]:
    """One round of L-BFGS. It adds the best value so far to `trace` at each step, and returns where that was."""

    def objective(offset: Vector) -> tuple[float, Vector]:
        point, slope = point_and_slope(target, origin + scale * offset)
        return float(point.log_density), scale * slope

    offset, first, memory = np.zeros_like(origin), len(trace), LBFGS.init(origin)
    value, slope = objective(offset)
    while len(trace) < max_steps and (len(trace) - first <= PATIENCE or trace[-1] - trace[-1 - PATIENCE] >= GAIN):
        descent, memory = _preconditioned(-slope, memory, offset)
        found = _line_search(objective, offset, value, slope, -np.asarray(descent))
        trace.append(value if found is None else found[1])
        if found is None:
            break
        offset, value, slope = found
    return origin + scale * offset


_preconditioned = jax.jit(LBFGS.update)


def _line_search(
    objective: Callable[[Vector], tuple[float, Vector]], origin: Vector, value: float, slope: Vector, direction: Vector
) -> tuple[Vector, float, Vector] | None:
    """A higher point, with its value and slope. Bisection to the weak Wolfe conditions copes with kinks and with −∞."""
    short, long, size, promise, found = 0.0, np.inf, 1.0, slope @ direction, None
    for _ in range(TRIALS):
        if not size * promise > np.finfo(float).eps * abs(value):
            break
        there, new_slope = objective(point := origin + size * direction)
        if there > value + SUFFICIENT * size * promise and np.isfinite(new_slope).all():
            short, found = size, (point, there, new_slope)
            if new_slope @ direction <= FLATTENED * promise:
                break
        else:
            long = size
        size = 2 * size if long == np.inf else (short + long) / 2
    return found
