"""Cheap gradients under conditions and drift, where θ reaches the likelihood only through each regime's plain θ."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, ScalarLike

from jbirl.core.tracing import in_precision, pytree
from jbirl.fast import fitted, truncated
from jbirl.fast.fitted import STEP_RANGE, Quadratic
from jbirl.fast.shortcut import ANY_PLANNER, shortcut
from jbirl.inference.target import Guess, PerLane, Window
from jbirl.model.likelihood import Theta
from jbirl.model.model import Model
from jbirl.model.regimes import ShiftedLikelihood
from jbirl.targets.gradients import Gradient, TryOut

# Of one regime. A fit takes this many points for each coefficient, and each point costs a solve of every regime.
MAX_PLAIN_PARAMETERS, POINTS_A_COEFFICIENT = 10, 10
# The sd, in nats, by which the quadratics may together miss. That leaves a third of the proposals, each of which costs
# one solve of every regime where any other gradient costs dozens.
MAX_MISFIT, MIN_ACCEPTANCE = 1.4, 0.2


@pytree
class ThroughRegimes(Gradient):
    """A gradient of the plain likelihood, taken in every regime."""

    plain: Gradient

    def __call__(self, likelihood: Any, theta: Theta, guess: Guess, step_size: PerLane) -> tuple[Theta, Guess]:
        plain, pull_back = jax.vjp(likelihood.in_regimes, theta)
        slopes, found = self.plain(
            likelihood.plain, plain, likelihood.spread(guess), jnp.tile(step_size, likelihood.copies)
        )
        return pull_back(slopes)[0], found.reshape(guess.shape)

    def adapted(self, likelihood: Any, window: Window, try_out: TryOut | None) -> Self:
        chains = len(window.guess)
        guess = (
            window.guess.reshape(chains, -1, likelihood.copies).swapaxes(1, 2).reshape(chains * likelihood.copies, -1)
        )
        try_plain = None if try_out is None else lambda plain: try_out(ThroughRegimes(plain))
        return dataclasses.replace(
            self, plain=self.plain.adapted(likelihood.world, window._replace(guess=guess), try_plain)
        )

    def cost(self, likelihood: Any) -> float:
        return likelihood.copies * self.plain.cost(likelihood.world)


@pytree
class FittedByRegime(Gradient):
    """As `FittedGradient`, with a quadratic in each regime's few parameters where the whole θ has too many for one."""

    fallback: Gradient
    # With a first axis of regimes.
    quadratics: Quadratic
    is_used: Bool[ScalarLike, ""]

    def __call__(self, likelihood: Any, theta: Theta, guess: Guess, step_size: PerLane) -> tuple[Theta, Guess]:
        def of_quadratics() -> tuple[Theta, Guess]:
            plain, pull_back = jax.vjp(lambda theta: likelihood.regimes(theta[:, None]), theta)
            return pull_back(jax.vmap(Quadratic.gradient, (0, 1), 1)(self.quadratics, plain))[0], guess

        return jax.lax.cond(self.is_used, of_quadratics, lambda: self.fallback(likelihood, theta, guess, step_size))

    def adapted(self, likelihood: Any, window: Window, try_out: TryOut | None) -> Self:
        has_failed = self.is_used and window.arrived and window.acceptance < MIN_ACCEPTANCE
        if not has_failed and (quadratics := _fitted(likelihood, window)) is not None:
            return dataclasses.replace(self, quadratics=quadratics, is_used=np.array(True))
        unused = dataclasses.replace(self, is_used=np.array(False))
        try_fallback = None if try_out is None else lambda one: try_out(dataclasses.replace(unused, fallback=one))
        return dataclasses.replace(unused, fallback=self.fallback.adapted(likelihood, window, try_fallback))

    def cost(self, likelihood: Any) -> float:
        return 0 if self.is_used else self.fallback.cost(likelihood)

    @property
    def step_range(self) -> tuple[float, float] | None:
        return STEP_RANGE if self.is_used else None


@shortcut(ANY_PLANNER)
def gradient(world: Model, likelihood: ShiftedLikelihood) -> Gradient:
    plain, size = truncated.gradient(world, likelihood.world), likelihood.space.plain.size
    fallback = Gradient() if plain is None else ThroughRegimes(plain)
    if likelihood.space.size <= fitted.MAX_PARAMETERS or size > MAX_PLAIN_PARAMETERS:
        return fallback
    zeros = np.zeros((likelihood.copies, size))
    flat = Quadratic(zeros, zeros, np.zeros((likelihood.copies, size, size)))
    return FittedByRegime(fallback, flat, np.array(False))


def _fitted(likelihood: ShiftedLikelihood, window: Window) -> Quadratic | None:
    """From the later half of the window, if together they miss by little."""
    length, wanted = window.theta.shape[1], 20 + POINTS_A_COEFFICIENT * math.comb(likelihood.space.plain.size + 2, 2)
    times = np.unique(np.linspace(length // 2, length - 1, math.ceil(wanted / len(window.theta))).astype(int))
    theta, uploaded = window.theta[:, times].astype(float), jax.device_put(in_precision(likelihood))
    values = np.hstack([_by_regime(uploaded, now.T, window.guess.T) for now in theta.swapaxes(0, 1)])
    # A rejection repeats a point, which would vouch for itself when left out.
    points, fresh = np.unique(theta.swapaxes(0, 1).reshape(values.shape[1], -1), axis=0, return_index=True)
    if 2 * len(fresh) < wanted or not np.isfinite(values).all():
        return None
    by_regime = likelihood.regimes(points.T[:, None]).transpose(1, 2, 0)
    quadratics, misfits = zip(*map(Quadratic.fitted, by_regime, values[:, fresh]), strict=True)
    return Quadratic(*map(np.array, zip(*quadratics, strict=True))) if math.hypot(*misfits) <= MAX_MISFIT else None


@jax.jit
def _by_regime(likelihood: ShiftedLikelihood, theta: Theta, guess: Guess) -> Float[Array, "regimes lanes"]:
    return likelihood.plain(likelihood.in_regimes(theta), likelihood.spread(guess))[0].reshape(likelihood.copies, -1)
