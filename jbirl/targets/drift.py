"""The target of a model that may drift. Warm-up measures what the data say of each walk, which sets its coordinates."""

from __future__ import annotations

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float

from jbirl.core.tracing import pytree
from jbirl.inference.target import Point
from jbirl.model.parameters.priors import JointPrior
from jbirl.model.parameters.walks import Walks
from jbirl.targets.rewards import RewardTarget

# New coordinates cost the metric, so they are taken only if some walk's information is out by this factor.
LEAST_FACTOR = 3.0


@pytree
class DriftTarget(RewardTarget):
    @property
    def drifts(self) -> bool:
        return isinstance(self.coordinates.prior.blocks[0], Walks)

    def recentred(self, seen: Point) -> Self | None:
        if not self.drifts:
            return super().recentred(seen)
        prior, change = _informed(self.coordinates.prior, seen.theta.astype(float))
        if not change > np.log(LEAST_FACTOR):
            return None
        moved = dataclasses.replace(self, coordinates=dataclasses.replace(self.coordinates, prior=prior))
        positions = moved.unconstrain(seen.theta.reshape(-1, self.size)).reshape(seen.theta.shape)
        scale = np.median(positions.std(axis=1), axis=0).clip(1e-3 * self.first_scale)
        return dataclasses.replace(moved, coordinates=dataclasses.replace(moved.coordinates, scale=scale))

    @classmethod
    def like(cls, target: RewardTarget) -> Self:
        """With room for the scales from the start, since a checkpoint and the compiled program keep one shape."""
        coordinates = dataclasses.replace(target.coordinates, scale=target.first_scale)
        return cls(**vars(dataclasses.replace(target, coordinates=coordinates)))


def _informed(prior: JointPrior, theta: Float[np.ndarray, "chains draws size"]) -> tuple[JointPrior, float]:
    """And the log of the largest factor by which an information changed. Each column of times has one block."""
    if not isinstance(walks := prior.blocks[0], Walks):
        return prior, 0.0
    values, size = theta[..., list(prior.indices[0])], walks.others.size
    levels = walks.unconstrain(values.reshape(-1, values.shape[-1]))[:, :size].reshape(*theta.shape[:2], size)
    information = 1 / levels.var(axis=(0, 1)).clip(1e-300) @ np.asarray(walks.is_start)
    others, change = _informed(walks.others, values[..., :size])
    change = max(change, np.abs(np.log(information / walks.information)).max())
    walks = dataclasses.replace(walks, others=others, information=information)
    return dataclasses.replace(prior, blocks=(walks, *prior.blocks[1:])), change
