"""The nearest mode of a smooth density and the curvature there, by BFGS from a measured Hessian.

It copes with stiffness that would take L-BFGS thousands of steps, but not with kinks or with many parameters.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.tracing import in_precision
from jbirl.inference.curvature import evaluate
from jbirl.inference.target import Point, Target, Vector

MAX_STEPS, STEPS_A_PARAMETER, MAX_HALVINGS = 200, 5, 20
# In the prior's sds, and in nats.
DIFFERENCE, SETTLED = 1e-6, 0.01
LEAST_CURVATURE = 0.1
MAX_SIZE = 1000

Matrix = Float[np.ndarray, "size size"]


class Summit(NamedTuple):
    position: Vector
    level: float
    root: Matrix
    """Of the inverse of the curvature."""


class Climber:
    """A target's density on the host, one position at a time."""

    def __init__(self, target: Target) -> None:
        self.unit, self.no_guess = target.spread, np.zeros(target.unknowns)
        with jax.enable_x64(True):
            self.target = jax.device_put(in_precision(target))

    def at(self, position: Vector) -> Point:
        with jax.enable_x64(True):
            return jax.device_get(_point(self.target, position, self.no_guess))

    def climb(self, position: Vector) -> Summit | None:
        """None if it meets a kink or a wall."""
        (point, slope), root = self._with_slope(position, self.no_guess), self._root(position)
        inverse, is_measured = root @ root.T, True
        for _ in range(MAX_STEPS + STEPS_A_PARAMETER * len(position)):
            if not np.isfinite(promise := (step := inverse @ slope) @ slope):
                return None
            if promise < SETTLED and is_measured:
                return Summit(position, float(point.log_density), self.unit[:, None] * root)
            if promise < SETTLED / 4:
                root = self._root(position)
                inverse, is_measured = root @ root.T, True
                continue
            step = step / max(1.0, float(np.linalg.norm(step)))
            for _ in range(MAX_HALVINGS):
                higher, later = self._with_slope(position + self.unit * step, point.guess)
                if higher.log_density > point.log_density:
                    break
                step = step / 2
            else:
                return None
            inverse, is_measured = _updated(inverse, step, slope - later), False
            position, point, slope = position + self.unit * step, higher, later
        return None

    def _with_slope(self, position: Vector, guess: Vector) -> tuple[Point, Vector]:
        """In units of the prior's sds."""
        with jax.enable_x64(True):
            slope, point = jax.device_get(_slope_and_point(self.target, position, guess))
        return point, self.unit * slope

    def _root(self, position: Vector) -> Matrix:
        """It costs a gradient for each parameter. They start from no guess, so that their solves all err alike."""
        steps = np.vstack([np.zeros(len(position)), np.diag(DIFFERENCE * self.unit)])
        slopes = np.array([self._with_slope(position + step, self.no_guess)[1] for step in steps])
        if not np.isfinite(change := slopes[0] - slopes[1:]).all():
            return np.full_like(change, np.nan)
        values, vectors = np.linalg.eigh((change + change.T) / (2 * DIFFERENCE))
        return vectors / np.sqrt(np.maximum(np.abs(values), LEAST_CURVATURE))


def _updated(inverse: Matrix, step: Vector, change: Vector) -> Matrix:
    """BFGS's inverse of the curvature, after a step over which the gradient fell by `change`."""
    if not (bend := change @ step) > 0:
        return inverse
    miss = (step - inverse @ change) / bend
    half = np.outer(miss - (miss @ change) / (2 * bend) * step, step)
    return inverse + half + half.T


_point = jax.jit(evaluate)


@jax.jit
def _slope_and_point(target: Target, position: Array, guess: Array) -> tuple[Array, Point]:
    return jax.grad(lambda x: ((point := evaluate(target, x, guess)).log_density, point), has_aux=True)(position)
