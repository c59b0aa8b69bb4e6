"""The general target: chains move in the parameters, and the world is solved at each proposal."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jbirl.targets.forces import Force
from jbirl.targets.target import Guess, PerLane, Point, Points, Position, Probe, Target, Window
from jbirl.tracing import pytree


@pytree
class RewardTarget(Target):
    name: ClassVar[str] = "rewards"

    pull: Force
    # The multiplications in one sweep, and the sweeps that an exact solve is worth.
    sweep_cost: float
    solve_sweeps: float

    def evaluate(self, position: Position, guess: Guess) -> Point:
        theta, log_prior = self._prior(position)
        total, guess = self.likelihood(theta, jax.lax.stop_gradient(guess))
        return self._point(position, theta, log_prior, total, guess)

    def force(self, position: Position, guess: Guess, step_size: PerLane) -> tuple[Position, Guess]:
        (theta, log_prior), pull_back = jax.vjp(lambda position: self._prior(position, step_size), position)
        gradient, guess = self.pull.gradient(self.likelihood, theta, guess, step_size)
        return pull_back((self.power * gradient, jnp.ones_like(log_prior)))[0], guess

    def _prior(self, position: Position, step_size: PerLane | None = None) -> tuple[Position, PerLane]:
        free, log_jacobian = self.coordinates.unscaled(position)
        theta, log_prior = self.coordinates.constrain(free, step_size)
        return theta, log_prior + log_jacobian

    def unconstrain(self, theta: Points) -> Points:
        return self.coordinates.scaled(self.coordinates.prior.unconstrain(theta), theta)

    def adapted(self, window: Window, probe: Probe | None) -> Self:
        target = super().adapted(window, probe)
        try_out = None if probe is None else lambda pull: probe(dataclasses.replace(target, pull=pull))
        return dataclasses.replace(target, pull=self.pull.adapted(self.likelihood, window, try_out))

    @property
    def step_range(self) -> tuple[float, float]:
        return self.pull.step_range or super().step_range

    @property
    def lanes(self) -> int:
        # A direct solve gains nothing from lanes.
        return 1 if self.likelihood.kernel.solves_directly else super().lanes

    @property
    def cost(self) -> float:
        return float(self.sweep_cost * self.solve_sweeps)

    @property
    def force_cost(self) -> float:
        return float(self.sweep_cost * self.pull.sweeps(self.solve_sweeps))

    @property
    def numbers_a_chain(self) -> int:
        return super().numbers_a_chain + 2 * sum(leaf.size for leaf in jax.tree.leaves(self.likelihood.kernel.solver))
