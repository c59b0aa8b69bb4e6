"""Bounded parameters in their own units, between walls.

A logit bends the straight ridges that data leave into curves. Without it a trajectory must turn round at a bound:
by reflection where the bound is a wall of a box in the chains' coordinates, and elsewhere by a steep gradient.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jbirl.core.tracing import AnyArray, pytree
from jbirl.inference.target import Box
from jbirl.model.parameters.priors import Beta, Constrained, Draws, Lanes, PerLane, PriorDraws, Vector

# A soft wall begins this many blurs inside the bound, which leaves about as much mass outside as it takes from inside.
SOFT_WALL_INSET = 1.25


def repulsion(box: Box, x: Lanes, blur: Lanes) -> PerLane:
    """A log density that takes the place of the walls."""
    depth = (jnp.maximum(box.low[:, None] - x, x - box.high[:, None]) + SOFT_WALL_INSET * blur).clip(0)
    return -((depth / blur) ** 2).sum(0) / 2


@pytree
class WalledBeta:
    """A `Beta` whose free coordinate is the parameter itself, except within `layer` of a bound of infinite density.

    There the distance to the bound is a power of the distance to the wall, which makes the density flat.
    """

    beta: Beta
    # None if the density is finite everywhere.
    layer: Vector | None

    @staticmethod
    def of(beta: Beta, resolution: Float[np.ndarray, " size"]) -> WalledBeta:
        """`resolution` is about how closely the data could fix each parameter."""
        is_finite = min(np.min(beta.a), np.min(beta.b)) >= 1
        return WalledBeta(beta, None if is_finite else np.minimum((beta.high - beta.low) / 4, resolution))

    @property
    def box(self) -> Box:
        beta = self.beta
        if self.layer is None:
            return Box(beta.low, beta.high)
        return Box(beta.low - self.layer * (1 / beta.a - 1).clip(0), beta.high + self.layer * (1 / beta.b - 1).clip(0))

    def log_prob(self, values: Lanes) -> PerLane:
        return self.beta.log_prob(values)

    def log_terms(self, values: Lanes) -> Lanes:
        return self.beta.log_terms(values)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        beta, box = self.beta, self.box
        values, log_distances, log_jacobian = free, [], jnp.zeros_like(free)
        for sign, wall, bound, shape in ((1, box.low, beta.low, beta.a), (-1, box.high, beta.high, beta.b)):
            if self.layer is not None:
                power, layer = jnp.maximum(1 / shape, 1)[:, None], self.layer[:, None]
                log_depth = jnp.minimum(_log(sign * (free - wall[:, None]) / (layer * power)), 0)
                log_distance = jnp.log(layer) + power * log_depth
                inside = (log_depth < 0) & (power > 1)
                values = jnp.where(inside, bound[:, None] + sign * jnp.exp(log_distance), values)
                log_jacobian += (power - 1) * log_depth
                log_distances.append((inside, log_distance))
        logs = []
        for side, (distance, shape) in enumerate(
            ((values - beta.low[:, None], beta.a), (beta.high[:, None] - values, beta.b))
        ):
            # Where the density falls to 0 its gradient would be infinite.
            log = _log(distance if blur is None else jnp.hypot(distance.clip(1e-18), blur * (shape[:, None] > 1)))
            logs.append(jnp.where(*log_distances[side], log) if log_distances else log)
        log_prior = beta.log_prob_at(*logs)
        if blur is None:
            is_within = ((free >= box.low[:, None]) & (free <= box.high[:, None])).all(0)
            log_prior = jnp.where(is_within, log_prior, -jnp.inf)
        return Constrained(values, log_prior, log_jacobian.sum(0))

    def unconstrain(self, values: Draws) -> Draws:
        beta, box = self.beta, self.box
        # A hair inside, so that rounding cannot put a start beyond a wall.
        margin = 1e-4 * (beta.high - beta.low)
        free = values
        if self.layer is not None:
            for sign, wall, bound, shape in ((1, box.low, beta.low, beta.a), (-1, box.high, beta.high, beta.b)):
                depth, power = np.maximum(sign * (values - bound) / self.layer, 0), np.maximum(1 / shape, 1)
                free = np.where(depth < 1, wall + sign * self.layer * power * depth ** (1 / power), free)
        return np.clip(free, box.low + margin, box.high - margin)

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        return self.beta.sample(generator, count)

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return self.beta.kinds


def _log(x: AnyArray) -> Lanes:
    return jnp.log(jnp.maximum(x, 1e-18))
