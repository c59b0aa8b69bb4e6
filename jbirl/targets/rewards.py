"""The general target: chains move in the parameters, and the world is solved at each proposal."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jbirl.core.tracing import pytree
from jbirl.inference.target import Guess, PerLane, Point, Points, Position, Probe, Window
from jbirl.model.likelihood import Likelihood
from jbirl.model.model import Model
from jbirl.targets.coordinates import Coordinates
from jbirl.targets.gradients import Gradient
from jbirl.targets.neighbours import loose_parameters, neighbours_of
from jbirl.targets.target import ModelTarget


@pytree
class RewardTarget(ModelTarget):
    name: ClassVar[str] = "rewards"

    of_likelihood: Gradient

    @classmethod
    def of(cls, model: Model, likelihood: Likelihood, gradient: Gradient, *, walled: bool) -> Self:
        neighbours, loose = neighbours_of(model), loose_parameters(model)
        # A reflection needs a column of the covariance, which only a dense metric has.
        coordinates = Coordinates.of(model, likelihood.observations, walled=walled and neighbours is None and not loose)
        return cls(likelihood, coordinates, gradient, neighbours=neighbours, loose=loose)

    def evaluate(self, position: Position, guess: Guess) -> Point:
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
        return theta, log_prior + log_jacobian

    def unconstrain(self, theta: Points) -> Points:
        return self.coordinates.scaled(self.coordinates.prior.unconstrain(theta), theta)

    def adapted(self, window: Window, probe: Probe | None) -> Self:
        target = super().adapted(window, probe)
        try_out = None if probe is None else lambda trial: probe(dataclasses.replace(target, of_likelihood=trial))
        return dataclasses.replace(target, of_likelihood=self.of_likelihood.adapted(self.likelihood, window, try_out))

    @property
    def step_range(self) -> tuple[float, float]:
        return self.of_likelihood.step_range or super().step_range

    @property
    def gradient_cost(self) -> float:
        return self.of_likelihood.cost(self.likelihood)
