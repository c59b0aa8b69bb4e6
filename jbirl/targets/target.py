"""What all of a model's targets share: a likelihood, and coordinates for its prior."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jbirl.core.tracing import pytree
from jbirl.inference.target import Box, Guess, PerLane, Point, Points, Position, Probe, Target, Vector, Window
from jbirl.model.likelihood import Likelihood
from jbirl.targets.coordinates import Coordinates
from jbirl.targets.starts import feasible_starts

MAX_SMALL_UNKNOWNS = 400


@pytree
class ModelTarget(Target):
    """Each kind of coordinates is a subclass."""

    likelihood: Likelihood
    coordinates: Coordinates

    def sample_prior(self, seed: Sequence[int], count: int) -> Points:
        return self.coordinates.prior.sample(seed, count).draws

    def made_feasible(self, starts: Points, names: Sequence[str], seed: Sequence[int]) -> Points:
        if not self.likelihood.may_be_zero:
            return starts
        return feasible_starts(self.likelihood, self.sample_prior, starts, names, seed)

    def adapted(self, window: Window, probe: Probe | None) -> Self:
        if not self.is_blurred:
            return self
        speeds, coordinates = window.speeds(), self.coordinates
        coordinates = dataclasses.replace(coordinates, speeds=np.where(speeds > 0, speeds, coordinates.speeds))
        return dataclasses.replace(self, coordinates=coordinates)

    def eased(self, on: bool) -> Self:
        return dataclasses.replace(self, coordinates=dataclasses.replace(self.coordinates, is_eased=np.array(on)))

    def within_walls(self, point: Point) -> Point:
        if self.coordinates.soft_walls is None:
            return point
        return point._replace(position=self.unconstrain(point.theta).astype(point.position.dtype))

    @property
    def has_outlier_term(self) -> bool:
        return "lapse" in self.likelihood.space

    def with_outlier_term(self, on: bool) -> Self:
        return dataclasses.replace(self, likelihood=dataclasses.replace(self.likelihood, lapse_scale=float(on)))

    @property
    def tuning(self) -> Any:
        return dataclasses.replace(self, likelihood=None)  # type: ignore[arg-type]

    def with_tuning(self, tuning: Any) -> Self:
        return dataclasses.replace(tuning, likelihood=self.likelihood)

    @property
    def is_blurred(self) -> bool:
        """Whether the gradient smooths anything over a distance that `speeds` sets."""
        return bool(self.is_walled.any())

    @property
    def is_walled(self) -> Bool[np.ndarray, " parameters"]:
        boxes = [box for box in (self.coordinates.walls, self.coordinates.soft_walls) if box is not None]
        return np.isfinite(np.reshape(boxes, (-1, self.size))).sum(axis=0) > 0

    @property
    def walls(self) -> Box | None:
        return self.coordinates.walls

    @property
    def spread(self) -> Vector:
        return np.asarray(self.coordinates.spread)

    @property
    def size(self) -> int:
        return len(self.coordinates.spread)

    @property
    def unknowns(self) -> int:
        return self.likelihood.unknowns

    @property
    def log_likelihood_offset(self) -> float:
        return float(self.likelihood.baseline)

    @property
    def cost(self) -> float:
        return self.likelihood.cost

    @property
    def lanes(self) -> int:
        return self.likelihood.lanes

    @property
    def is_small(self) -> bool:
        return self.unknowns <= MAX_SMALL_UNKNOWNS

    @property
    def numbers_a_chain(self) -> int:
        return super().numbers_a_chain + self.likelihood.memory

    def _point(self, position: Position, theta: Position, log_prior: PerLane, total: PerLane, guess: Guess) -> Point:
        return Point(position, theta, log_prior + self.power * total, total, jnp.asarray(guess))
