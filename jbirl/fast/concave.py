"""The target of a logit with a costly likelihood: routes, very many single choices, or paths through a world.

The likelihood is log-concave in α × the weights, so it has one mode. BFGS finds it, and the chains start spread about
it. With few weights, a polynomial fitted there is the density or, if it is not confirmed, a quadratic is the gradient.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.tracing import in_precision, pytree
from jbirl.fast import fitted
from jbirl.fast.shortcut import PLAIN_PLANNER, shortcut
from jbirl.inference.resources import MIN_CPU_CHAINS
from jbirl.inference.target import Point, Points, Target, Window
from jbirl.model.likelihood import Likelihood
from jbirl.model.model import Model
from jbirl.model.parameters.priors import Beta, Normal
from jbirl.model.rewards import RewardFunction
from jbirl.targets.gradients import Gradient, TryOut
from jbirl.targets.neighbours import MAX_DENSE_STATES
from jbirl.targets.rewards import RewardTarget

MAX_STEPS, STEPS_A_PARAMETER, MAX_HALVINGS = 200, 5, 20
# In the prior's sds, and in nats.
DIFFERENCE, SETTLED = 1e-6, 0.01
STARTS_TRIED = 512
# Starts are this many times as spread as the posterior, so that R-hat has something to see.
OVERDISPERSION = 2.0
SHORT_WARM_UP = 0.25

Vector = Float[np.ndarray, " size"]
Matrix = Float[np.ndarray, "size size"]


@pytree
class EarlyFittedGradient(fitted.FittedGradient):
    """It keeps its quadratic for as long as that is accepted, even before the chains have arrived."""

    def adapted(self, likelihood: Likelihood, window: Window, try_out: TryOut | None) -> Self:
        refitted = super().adapted(likelihood, window, try_out)
        return (
            self if self.is_used and not refitted.is_used and window.acceptance >= fitted.MIN_ACCEPTANCE else refitted
        )


@pytree
class ConcaveTarget(RewardTarget):
    name: ClassVar[str] = "concave"

    # The posterior's mode and a square root of its covariance there, if they were found.
    mode: Vector | None = None
    root: Matrix | None = None
    share: float = 1.0

    @staticmethod
    def about_mode(model: Model, likelihood: Likelihood, *, with_gradient: bool) -> ConcaveTarget:
        # Loaded here, since it needs SciPy, which most fits should not wait for.
        from jbirl.fast.surrogate import confirmed_polynomial

        target, size = ConcaveTarget.of(model, likelihood, Gradient(), walled=False), model.space.size
        if size > fitted.MAX_PARAMETERS:
            return target
        flat = fitted.FittedGradient.around(Gradient(), size, model.scaled_by)
        target = dataclasses.replace(target, of_likelihood=EarlyFittedGradient(**vars(flat)))
        with jax.enable_x64(True):
            if not _has_one_mode(model) or (found := _Climber(target).climb()) is None:
                return target
            target = dataclasses.replace(target, mode=found[0], root=found[1])
            if not with_gradient:
                return target
            # With α inferred the posterior is a ridge, which no approximation at its mode covers.
            if size == model.space.weights and (polynomial := confirmed_polynomial(likelihood, target._at)):
                return dataclasses.replace(target, likelihood=polynomial, of_likelihood=Gradient())
            return target._with_quadratic()

    def starts(self, seed: Sequence[int], count: int) -> Points:
        return super().starts(seed, count) if self.mode is None else self._about_mode(seed, count, OVERDISPERSION).theta

    def _about_mode(self, seed: Sequence[int], count: int, spread: float) -> Point:
        assert self.mode is not None and self.root is not None
        climber, points = _Climber(self), []
        for offset in spread * np.random.default_rng(list(seed)).standard_normal((count, self.size)) @ self.root.T:
            while not np.isfinite((point := climber.at(self.mode + offset)).log_density):
                offset = offset / 2
            points.append(point)
        return jax.tree.map(lambda *parts: np.stack(parts), *points)

    def _at(self, offsets: Points) -> Point:
        assert self.mode is not None and self.root is not None
        points = map(_Climber(self).at, self.mode + offsets @ self.root.T)
        return jax.tree.map(lambda *parts: np.stack(parts), *points)

    def _with_quadratic(self) -> ConcaveTarget:
        seen = self._about_mode([0], 25 + math.ceil(1.3 * math.comb(self.size + 2, 2)), 1.0)
        window = Window(seen.theta[None], seen.log_likelihood[None], seen.guess, 1.0, True, lambda: self.first_scale)
        gradient = self.of_likelihood.adapted(self.likelihood, window, None)
        return dataclasses.replace(self, of_likelihood=gradient, share=SHORT_WARM_UP if gradient.step_range else 1.0)

    @property
    def first_scale(self) -> Vector:
        return self.spread if self.root is None else np.linalg.norm(self.root, axis=1)

    @property
    def lanes(self) -> int:
        # The largest of many R-hats needs long chains, however many there are.
        return min(super().lanes, MIN_CPU_CHAINS) if self.size > fitted.MAX_PARAMETERS else super().lanes

    @property
    def first_factor(self) -> Matrix | None:
        return None if self.root is None else np.asarray(self.root)

    @property
    def warm_up_share(self) -> float:
        return float(self.share)


@shortcut(PLAIN_PLANNER - {"lapse", "learned prior"})
def of_soft_world(model: Model, likelihood: Likelihood, gradient: Gradient) -> ConcaveTarget | None:
    """With certain moves and a soft expert, a world is a logit over its paths too, apart from the discount.

    Much data on many weights make a posterior so stiff that chains from the prior would take minutes to reach it.
    """
    mdp, size = model.mdp, model.space.size
    if not (model.expert.soft and model.reward is not None and len(mdp.transitions.state) == mdp.legal.sum()):
        return None
    if not (fitted.MAX_PARAMETERS < size == model.space.weights <= MAX_DENSE_STATES and _has_one_mode(model)):
        return None
    target = ConcaveTarget.of(model, likelihood, gradient, walled=False)
    with jax.enable_x64(True):
        found = _Climber(target).climb()
    return None if found is None else dataclasses.replace(target, mode=found[0], root=found[1], share=SHORT_WARM_UP)


def _has_one_mode(model: Model) -> bool:
    """Lapses, reward functions and priors that are not log-concave can each make more."""
    prior = model.layout.prior
    weights = [block for block, at in zip(prior.blocks, prior.indices, strict=True) if at[0] < model.space.weights]
    is_concave = all(
        isinstance(one, Normal) or (isinstance(one, Beta) and np.min([one.a, one.b]) >= 1) for one in weights
    )
    return is_concave and "lapse" not in model.space and not isinstance(model.reward, RewardFunction)


class _Climber:
    """The density on the host, one position at a time. Use it with float64 enabled."""

    def __init__(self, target: ConcaveTarget) -> None:
        self.target = target
        bare = RewardTarget(target.likelihood, target.coordinates, Gradient())
        self.density = jax.device_put(in_precision(bare))

    def at(self, position: Vector) -> Point:
        return jax.device_get(_point(self.density, position))

    def gradient(self, position: Vector) -> Vector:
        return np.asarray(_gradient(self.density, position))

    def climb(self) -> tuple[Vector, Matrix] | None:
        target, unit = self.target, self.target.spread
        draws = target.unconstrain(target.sample_prior([0], STARTS_TRIED))
        # Mild rewards first: the sums of extreme ones underflow, which is slow to mend.
        nearest = draws[np.argsort(np.square((draws - np.median(draws, axis=0)) / unit).sum(axis=1))]
        if (position := next((one for one in nearest if np.isfinite(self.at(one).log_density)), None)) is None:
            return None
        level, slope = self.at(position).log_density, unit * self.gradient(position)
        curvature, is_measured = self._curvature(position, slope), True
        for _ in range(MAX_STEPS + STEPS_A_PARAMETER * target.size):
            if not np.isfinite(curvature).all():
                return None
            values, vectors = np.linalg.eigh(curvature)
            root = vectors / np.sqrt(np.maximum(np.abs(values), 0.1))
            step = root @ (root.T @ slope)
            if step @ slope < SETTLED and is_measured:
                return position, unit[:, None] * root
            if step @ slope < SETTLED / 4:
                curvature, is_measured = self._curvature(position, slope), True
                continue
            step = step / max(1.0, float(np.linalg.norm(step)))
            for _ in range(MAX_HALVINGS):
                if (higher := self.at(position + unit * step).log_density) > level:
                    break
                step = step / 2
            else:
                return None
            position, level, before = position + unit * step, higher, slope
            slope, is_measured = unit * self.gradient(position), False
            # BFGS, since measuring the curvature costs a gradient for each parameter.
            if (change := before - slope) @ step > 0:
                expected = curvature @ step
                curvature = curvature + np.outer(change, change) / (change @ step)
                curvature -= np.outer(expected, expected) / (expected @ step)
        return None

    def _curvature(self, position: Vector, slope: Vector) -> Matrix:
        unit = self.target.spread
        change = slope - np.array([unit * self.gradient(position + step) for step in np.diag(DIFFERENCE * unit)])
        return (change + change.T) / (2 * DIFFERENCE)


@jax.jit
def _point(target: Target, position: Float[Array, " size"]) -> Point:
    return jax.tree.map(lambda x: x[..., 0], target.evaluate(position[:, None], jnp.zeros((target.unknowns, 1))))


_gradient = jax.jit(jax.grad(lambda target, position: _point(target, position).log_density, argnums=1))
