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
import numpy as np

from jbirl.core.tracing import pytree
from jbirl.fast import fitted
from jbirl.fast.shortcut import PLAIN_PLANNER, shortcut
from jbirl.inference.climbing import Climber, Matrix, Summit
from jbirl.inference.resources import MIN_CPU_CHAINS
from jbirl.inference.target import Point, Points, Vector, Window
from jbirl.model.likelihood import Likelihood
from jbirl.model.model import Model
from jbirl.model.parameters.priors import Beta, Normal
from jbirl.model.rewards import RewardFunction
from jbirl.targets.gradients import Gradient, TryOut
from jbirl.targets.neighbours import MAX_DENSE_STATES
from jbirl.targets.rewards import RewardTarget

STARTS_TRIED = 512
# Starts are this many times as spread as the posterior, so that R-hat has something to see.
OVERDISPERSION = 2.0
SHORT_WARM_UP = 0.25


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
            if not _has_one_mode(model) or (found := _summit(target)) is None:
                return target
            target = dataclasses.replace(target, mode=found.position, root=found.root)
            if not with_gradient:
                return target
            # With α inferred the posterior is a ridge, which no approximation at its mode covers.
            if size == model.space.weights and (polynomial := confirmed_polynomial(likelihood, target.at)):
                return dataclasses.replace(target, likelihood=polynomial, of_likelihood=Gradient())
            return target._with_quadratic()

    def starts(self, seed: Sequence[int], count: int) -> Points:
        return super().starts(seed, count) if self.mode is None else self._about_mode(seed, count, OVERDISPERSION).theta

    def _about_mode(self, seed: Sequence[int], count: int, spread: float) -> Point:
        assert self.mode is not None and self.root is not None
        climber, points = _climber(self), []
        for offset in spread * np.random.default_rng(list(seed)).standard_normal((count, self.size)) @ self.root.T:
            while not np.isfinite((point := climber.at(self.mode + offset)).log_density):
                offset = offset / 2
            points.append(point)
        return jax.tree.map(lambda *parts: np.stack(parts), *points)

    def at(self, offsets: Points) -> Point:
        """From the mode, in the sds of the Gaussian there."""
        assert self.mode is not None and self.root is not None
        points = map(_climber(self).at, self.mode + offsets @ self.root.T)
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
    if not (model.expert.soft and model.reward is not None and mdp.has_certain_moves):
        return None
    if not (fitted.MAX_PARAMETERS < size == model.space.weights <= MAX_DENSE_STATES and _has_one_mode(model)):
        return None
    target = ConcaveTarget.of(model, likelihood, gradient, walled=False)
    if (found := _summit(target)) is None:
        return None
    return dataclasses.replace(target, mode=found.position, root=found.root, share=SHORT_WARM_UP)


def _has_one_mode(model: Model) -> bool:
    """Lapses, reward functions and priors that are not log-concave can each make more."""
    prior = model.layout.prior
    weights = [block for block, at in zip(prior.blocks, prior.indices, strict=True) if at[0] < model.space.weights]
    is_concave = all(
        isinstance(one, Normal) or (isinstance(one, Beta) and np.min([one.a, one.b]) >= 1) for one in weights
    )
    return is_concave and "lapse" not in model.space and not isinstance(model.reward, RewardFunction)


def _summit(target: ConcaveTarget) -> Summit | None:
    climber, draws = _climber(target), target.unconstrain(target.sample_prior([0], STARTS_TRIED))
    # Mild rewards first: the sums of extreme ones underflow, which is slow to mend.
    nearest = draws[np.argsort(np.square((draws - np.median(draws, axis=0)) / target.spread).sum(axis=1))]
    start = next((one for one in nearest if np.isfinite(climber.at(one).log_density)), None)
    return None if start is None else climber.climb(start)


def _climber(target: ConcaveTarget) -> Climber:
    """Without what the target learns, so that it is compiled once."""
    return Climber(RewardTarget(target.likelihood, target.coordinates, Gradient()))
