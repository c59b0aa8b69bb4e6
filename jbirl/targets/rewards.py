"""The general target: chains move in the parameters, and the world is solved at each proposal."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbirl.core.tracing import in_precision, pytree
from jbirl.inference.target import Guess, PerLane, Point, Points, Position, Probe, Vector, Window
from jbirl.model.likelihood import Likelihood
from jbirl.model.model import Model
from jbirl.model.parameters.learned_prior import quickly_compiled
from jbirl.targets.centring import Centred, centred_block
from jbirl.targets.coordinates import Coordinates
from jbirl.targets.gradients import Gradient
from jbirl.targets.neighbours import loose_parameters, neighbours_of
from jbirl.targets.target import ModelTarget

# How many of the likelihood's gradients a refit of the coordinates takes, for each weight and at the most.
SLOPES_A_WEIGHT, MAX_SLOPES = 16, 1024
# With a rough form: how far a chain may be from the rest, in median deviations, and the steps that are worth taking.
NEAR, ROUGH_LEAPFROGS = 4.5, 24.0


@pytree
class RewardTarget(ModelTarget):
    name: ClassVar[str] = "rewards"

    of_likelihood: Gradient

    @classmethod
    def of(cls, model: Model, likelihood: Likelihood, gradient: Gradient, *, walled: bool) -> Self:
        neighbours, loose = neighbours_of(model), loose_parameters(model)
        # A reflection needs a column of the covariance, which only a dense metric has.
        walled = walled and neighbours is None and not loose
        coordinates = Coordinates.of(model, likelihood.observations, walled=walled, centres=True)
        return cls(likelihood, coordinates, gradient, neighbours=neighbours, loose=loose)

    def evaluate(self, position: Position, guess: Guess) -> Point:
        if self.recentres_early:
            # Far from the posterior the rough form's errors meet steep slopes, so until then it is the density too.
            rough, exact = (functools.partial(self._prior, step_size=one) for one in (jnp.ones_like(position[0]), None))
            theta, log_prior = jax.lax.cond(self.coordinates.is_eased, rough, exact, position)
        else:
            theta, log_prior = self._prior(position)
        total, guess = self.likelihood(theta, jax.lax.stop_gradient(guess))
        return self._point(position, theta, log_prior, total, guess)

    def gradient(self, position: Position, guess: Guess, step_size: PerLane) -> tuple[Position, Guess]:
        (theta, log_prior), pull_back = jax.vjp(lambda position: self._prior(position, step_size), position)
        gradient, guess = self.of_likelihood(self.likelihood, theta, guess, step_size)
        return pull_back((self.power * gradient, jnp.ones_like(log_prior)))[0], guess

    def _prior(self, position: Position, step_size: PerLane | None = None) -> tuple[Position, PerLane]:
        free, log_jacobian = self.coordinates.unscaled(position)
        theta, log_prior = self.coordinates.constrain(free, step_size)
        if (block := centred_block(self.coordinates.prior)) is not None:
            log_prior += self.coordinates.is_eased * block.barrier(free[np.array(self.coordinates.prior.indices[0])])
        return theta, log_prior + log_jacobian

    def unconstrain(self, theta: Points) -> Points:
        return self.coordinates.scaled(self.coordinates.prior.unconstrain(theta), theta)

    def adapted(self, window: Window, probe: Probe | None) -> Self:
        target = super().adapted(window, probe)
        try_out = None if probe is None else lambda trial: probe(dataclasses.replace(target, of_likelihood=trial))
        return dataclasses.replace(target, of_likelihood=self.of_likelihood.adapted(self.likelihood, window, try_out))

    def recentred(self, seen: Point) -> Self | None:
        prior, (chains, length, _) = self.coordinates.prior, seen.theta.shape
        if (block := centred_block(prior)) is None:
            return None
        wanted = min(SLOPES_A_WEIGHT * len(block.learned.names), MAX_SLOPES) // chains
        theta = seen.theta[:, :: max(1, length // max(wanted, 4))].astype(float)
        parts, guess = jax.device_put(in_precision((self.of_likelihood, self.likelihood))), np.zeros((self.unknowns, 1))
        slopes = np.stack([_slopes(*parts, now.T, guess).T for now in theta.swapaxes(0, 1)], axis=1, dtype=float)
        slopes *= np.asarray(self.power)
        usable, covered = np.isfinite(slopes).all(axis=(1, 2)), list(prior.indices[0])
        if not usable.any() or theta.shape[1] < 2:
            return None
        if (block := block.refitted(theta[usable][..., covered], slopes[usable][..., covered])) is None:
            return None
        scale = np.median(seen.position.std(axis=1), axis=0).clip(1e-3 * self.first_scale)
        scale[covered[: len(block.learned.names)]] = 1
        return self._with_block(block, scale=scale.astype(float))

    def _with_block(self, block: Centred, **changes: Any) -> Self:
        """`changes` are of the coordinates."""
        prior = dataclasses.replace(self.coordinates.prior, blocks=(block, *self.coordinates.prior.blocks[1:]))
        return dataclasses.replace(self, coordinates=dataclasses.replace(self.coordinates, prior=prior, **changes))

    @property
    def recentres_early(self) -> bool:
        return (block := centred_block(self.coordinates.prior)) is not None and block.gaussian.has_rough_form

    def eased(self, on: bool) -> Self:
        target = super().eased(on)
        if not self.recentres_early:
            return target
        block = self.coordinates.prior.blocks[0]
        return target._with_block(dataclasses.replace(block, gaussian=block.gaussian.eased(on)))

    def are_near(self, seen: Point) -> bool:
        """The rough form is fitted at the typical parameters of the prior, which matters with much data."""
        prior = self.coordinates.prior
        if not (self.recentres_early and prior.blocks[0].gaussian.is_informed):
            return True
        hyper = seen.position[..., list(prior.indices[0])[len(prior.blocks[0].learned.names) :]]
        offsets = hyper - np.median(hyper, axis=(0, 1))
        return bool((np.abs(offsets.mean(axis=1)) <= NEAR * np.median(np.abs(offsets), axis=(0, 1))).all())

    @property
    def most_leapfrogs(self) -> float:
        return ROUGH_LEAPFROGS if self.recentres_early else super().most_leapfrogs

    @property
    def first_scale(self) -> Vector:
        return self.spread if self.coordinates.scale is None else np.asarray(self.coordinates.scale)

    @property
    def _cost_of_prior(self) -> float:
        return 0.0 if (block := centred_block(self.coordinates.prior)) is None else block.gaussian.cost

    @property
    def cost(self) -> float:
        return super().cost + self._cost_of_prior

    @property
    def lanes(self) -> int:
        # Each lane has its own factorisation.
        return 1 if self._cost_of_prior else super().lanes

    @property
    def step_range(self) -> tuple[float, float]:
        return self.of_likelihood.step_range or super().step_range

    @property
    def gradient_cost(self) -> float:
        return self.of_likelihood.cost(self.likelihood) + self._cost_of_prior


@quickly_compiled
def _slopes(gradient: Gradient, likelihood: Likelihood, theta: Position, guess: Guess) -> Position:
    lanes = jnp.zeros_like(theta[0])
    return gradient(likelihood, theta, guess + lanes, lanes)[0]
