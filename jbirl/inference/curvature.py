"""What the Hessian at the end of a climb tells: standard errors, and whether there is a maximum at all."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jbirl.core.errors import InputError
from jbirl.core.tracing import in_precision
from jbirl.inference.target import Point, Target

MAX_PARAMETERS = 5000
# Eigenvalues this far below the largest, with each parameter in its own units, are rounding.
FLAT = 1e-10
# A parameter that moves this little with its coordinate, beside what it does in the middle of its prior, is at a bound.
PINNED = 1e-4

Vector = Float[np.ndarray, " size"]


def evaluate(target: Target, position: Float[Array, " size"], guess: Array | None = None) -> Point:
    """In a single lane."""
    point = target.evaluate(position[:, None], (jnp.zeros(target.unknowns) if guess is None else guess)[:, None])
    return jax.tree.map(lambda x: x[..., 0], point)


def standard_errors(target: Target, theta: Vector) -> Vector:
    position = target.unconstrain(theta[None])[0]
    jacobian, free = _jacobian(target, position)
    eigenvalues, directions = _principal_axes(target, position, free)
    reach = jacobian[:, free] @ directions
    is_flat = eigenvalues <= FLAT * eigenvalues.max(initial=0)
    variances = np.square(reach[:, ~is_flat]) @ (1 / eigenvalues[~is_flat])
    is_adrift = np.square(reach[:, is_flat]).sum(axis=1) > 1e-8 * np.square(reach).sum(axis=1)
    return np.where(reach.any(axis=1), np.where(is_adrift, np.inf, np.sqrt(variances)), np.nan)


def rises_for_ever(target: Target, start: Vector, end: Vector) -> bool:
    """Whether a climb ended on an asymptote: part of its way mattered, though the curvature says that it did not."""
    if target.size > MAX_PARAMETERS:
        return False
    free, way = _jacobian(target, end)[1], np.zeros(target.size)
    eigenvalues, directions = _principal_axes(target, end, free)
    travelled = np.linalg.solve(directions, (end - start)[free])
    way[free] = directions @ np.where(travelled**2 * eigenvalues < 1e-3, travelled, 0)
    with jax.enable_x64(True):
        back, here, *onward = (
            float(point_and_slope(in_precision(target), end + k * way)[0].log_density) for k in (-1, 0, 1, 10)
        )
    return back < here - 1e-2 and min(onward) > here - 1e-4


def _jacobian(target: Target, position: Vector) -> tuple[Float[np.ndarray, "size size"], Bool[np.ndarray, " size"]]:
    """∂θ/∂position, and which coordinates are clear of their bounds."""
    if target.size > MAX_PARAMETERS:
        raise InputError(f"standard errors are limited to {MAX_PARAMETERS:,} parameters, and there are {target.size:,}")
    with jax.enable_x64(True):
        here, middle = (np.asarray(_theta_by_position(in_precision(target), x)) for x in (position, 0 * position))
    return here, np.abs(here).max(axis=0) > PINNED * np.abs(middle).max(axis=0)


def _principal_axes(
    target: Target, position: Vector, free: np.ndarray
) -> tuple[Vector, Float[np.ndarray, "free free"]]:
    """Of the negative Hessian in the `free` coordinates, each scaled by its own curvature."""
    with jax.enable_x64(True):
        uploaded = jax.device_put(in_precision(target))
        columns = [_derivatives(uploaded, position, axis)[2] for axis in np.eye(len(free))[free]]
    precision = -np.reshape(columns, (-1, len(free)))[:, free]
    diagonal = np.abs(np.diag(precision))
    scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(precision * np.outer(scale, scale))
    return eigenvalues, scale[:, None] * eigenvectors


def point_and_slope(target: Target, position: Vector) -> tuple[Point, Vector]:
    """Call it with float64 enabled."""
    point, slope, _ = _derivatives(target, position, np.zeros_like(position))
    return point, np.asarray(slope)


@jax.jit
def _theta_by_position(target: Target, position: Array) -> Float[Array, "size size"]:
    return jax.jacfwd(lambda x: evaluate(target, x).theta)(position)


@jax.jit
def _derivatives(target: Target, position: Array, direction: Array) -> tuple[Point, Array, Array]:
    """The point, the gradient, and the Hessian times `direction`. One program, since compiling costs most."""

    def log_density(position: Array) -> tuple[Array, Point]:
        point = evaluate(target, position)
        return point.log_density, point

    slope, bend, point = jax.jvp(jax.grad(log_density, has_aux=True), (position,), (direction,), has_aux=True)
    return point, slope, bend
