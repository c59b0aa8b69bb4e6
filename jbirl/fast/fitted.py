"""A gradient that solves nothing: that of a quadratic fitted to the log likelihoods seen in warm-up.

With few parameters and much data the fit is close, and a draw then costs one solve and no gradient.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, ScalarLike

from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.fast.shortcut import shortcut
from jbirl.inference.target import Guess, PerLane, Window
from jbirl.model.likelihood import Likelihood, Theta, WorldLikelihood
from jbirl.model.model import Model
from jbirl.model.parameters.space import ParameterSpace
from jbirl.targets.gradients import Gradient, TryOut

MAX_PARAMETERS = 32
# Below this many transitions a solve costs about as little as the steps on a fitted gradient.
MIN_TRANSITIONS = 1000
# The sd, in nats, by which the quadratic may miss points that it was not fitted to.
MAX_MISFIT = 0.7
MIN_ACCEPTANCE = 0.4
MAX_POINTS = 1500
# Steps are nearly free, and shorter ones than this would only chase the misfit.
STEP_RANGE = 0.04, 0.3


class Quadratic(NamedTuple):
    """slope·δ − δ·curvature·δ / 2 at δ from `centre`. Beyond the bulk it falls only linearly, as logits do."""

    centre: Float[AnyArray, " parameters"]
    slope: Float[AnyArray, " parameters"]
    curvature: Float[AnyArray, "parameters parameters"]

    def gradient(self, x: Theta) -> Theta:
        offset = x - self.centre[:, None]
        pull = jnp.matmul(self.curvature, offset, precision="highest")
        knee = len(x) + math.sqrt(2 * len(x))
        return -pull * jax.lax.rsqrt(jnp.maximum((offset * pull).sum(0) / knee, 1)) + self.slope[:, None]

    @staticmethod
    def fitted(x: Float[np.ndarray, "points parameters"], y: Float[np.ndarray, " points"]) -> tuple[Quadratic, float]:
        """And the sd of its errors with each point left out in turn."""
        centre, scale = x.mean(axis=0), x.std(axis=0) + 1e-300
        z, (row, column) = (x - centre) / scale, np.triu_indices(x.shape[1])
        design = np.column_stack([np.ones(len(z)), z, z[:, row] * z[:, column]])
        basis, triangle = np.linalg.qr(design)
        coefficients = np.linalg.lstsq(triangle, basis.T @ y, rcond=1e-12)[0]
        misfit = np.std((y - design @ coefficients) / np.maximum(1 - np.square(basis).sum(axis=1), 1e-9))
        upper = np.zeros((len(scale),) * 2)
        upper[row, column] = coefficients[1 + len(scale) :]
        eigenvalues, eigenvectors = np.linalg.eigh(-(upper + upper.T))
        curvature = (eigenvectors * eigenvalues.clip(0)) @ eigenvectors.T / np.outer(scale, scale)
        return Quadratic(centre, coefficients[1 : 1 + len(scale)] / scale, curvature), float(misfit)


@pytree
class FittedGradient(Gradient):
    """The quadratic's gradient while it `is_used`, and otherwise the `fallback`."""

    fallback: Gradient
    quadratic: Quadratic
    is_used: Bool[ScalarLike, ""]
    # The rationality, if any, through whose product with the weights the evidence depends on them. The quadratic is
    # then fitted in that product.
    scaled_by: str | None = static()

    @staticmethod
    def around(fallback: Gradient, size: int, scaled_by: str | None) -> FittedGradient:
        flat = Quadratic(np.zeros(size), np.zeros(size), np.zeros((size, size)))
        return FittedGradient(fallback, flat, np.array(False), scaled_by)

    def __call__(self, likelihood: Likelihood, theta: Theta, guess: Guess, step_size: PerLane) -> tuple[Theta, Guess]:
        def of_quadratic() -> tuple[Theta, Guess]:
            x, pull_back = jax.vjp(lambda theta: self._arguments(likelihood.space, theta), theta)
            return pull_back(self.quadratic.gradient(x))[0], guess

        return jax.lax.cond(self.is_used, of_quadratic, lambda: self.fallback(likelihood, theta, guess, step_size))

    def adapted(self, likelihood: Likelihood, window: Window, try_out: TryOut | None) -> Self:
        has_failed = self.is_used and window.acceptance < MIN_ACCEPTANCE
        if window.arrived and not has_failed and (quadratic := self._fit(likelihood.space, window)) is not None:
            return dataclasses.replace(self, quadratic=quadratic, is_used=np.array(True))

        def try_fallback(fallback: Gradient) -> np.ndarray:
            assert try_out is not None
            return try_out(dataclasses.replace(self, fallback=fallback, is_used=np.array(False)))

        fallback = self.fallback.adapted(likelihood, window, None if try_out is None else try_fallback)
        return dataclasses.replace(self, fallback=fallback, is_used=np.array(False))

    def cost(self, likelihood: Likelihood) -> float:
        return 0 if self.is_used else self.fallback.cost(likelihood)

    @property
    def step_range(self) -> tuple[float, float] | None:
        return STEP_RANGE if self.is_used else None

    def _fit(self, space: ParameterSpace, window: Window) -> Quadratic | None:
        theta, values = window.theta.reshape(-1, space.size), window.log_likelihood.ravel()
        # A rejection repeats a point, which would vouch for itself when left out.
        fresh = np.flatnonzero(np.diff(theta, axis=0, prepend=np.nan).any(axis=1) & np.isfinite(values))
        fresh = fresh[:: math.ceil(max(len(fresh), 1) / MAX_POINTS)]
        if len(fresh) < 20 + 1.2 * math.comb(space.size + 2, 2):
            return None
        quadratic, misfit = Quadratic.fitted(self._arguments(space, theta[fresh].T.astype(float)).T, values[fresh])
        return quadratic if misfit <= MAX_MISFIT else None

    def _arguments(self, space: ParameterSpace, theta: Any) -> Any:
        if self.scaled_by is None:
            return theta
        is_weight = (np.arange(space.size) < space.weights)[:, None]
        return theta * (is_weight * (space.split(theta, axis=0)[self.scaled_by] - 1) + 1)


@shortcut(None)
def gradient(model: Model, likelihood: Likelihood, fallback: Gradient) -> FittedGradient | None:
    is_cheap = False
    if isinstance(likelihood, WorldLikelihood) and not likelihood.kernel.solves_directly:
        transitions = len(model.mdp.transitions.state) * (model.mdp.horizon or 1)
        is_cheap = max(transitions, likelihood.terms / 10) < MIN_TRANSITIONS
    if is_cheap or model.space.size > MAX_PARAMETERS:
        return None
    return FittedGradient.around(fallback, model.space.size, model.scaled_by)
