"""Half-normal priors from 0 upwards, which sds and other scales have by default."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jbirl.core.tracing import pytree
from jbirl.model.parameters.priors import FURTHEST_FREE, Constrained, Draws, Lanes, PerLane, PriorDraws, Vector

KNEE = 5.0


@pytree
class Scales:
    """Its free coordinates are about 4·√(value / width), and logs only within a few thousandths of 0.

    Where the data allow 0, a log has a long tail to it and a wall at the other end, and no one step suits both.
    """

    widths: Vector

    def log_prob(self, values: Lanes) -> PerLane:
        inside = (
            -((values / self.widths[:, None]) ** 2).sum(0) / 2 - jnp.log(self.widths * math.sqrt(math.pi / 2)).sum()
        )
        return jnp.where((values >= 0).all(0), inside, -jnp.inf)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        root = jax.nn.softplus(KNEE * free) / (4 * KNEE)
        values, scale = root**2 * self.widths[:, None], self.widths[:, None]
        log_slopes = jnp.log(scale * root / 2) + jax.nn.log_sigmoid(KNEE * free)
        return Constrained(values, self.log_prob(values), log_slopes.sum(0))

    def unconstrain(self, values: Draws) -> Draws:
        above = 4 * KNEE * np.sqrt((values / np.asarray(self.widths)).clip(math.exp(-FURTHEST_FREE)))
        return (above + np.log(-np.expm1(-above))) / KNEE

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        scale = np.asarray(self.widths)
        draws = np.abs(generator.normal(0, scale, (count, len(scale))))
        return PriorDraws(draws, scale * math.sqrt(1 - 2 / math.pi), 0 * scale, np.inf * scale)

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.unique(self.widths, return_inverse=True)[1]
