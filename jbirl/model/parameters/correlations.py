"""The priors of a population's correlations."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jbirl.core.matrices import Matrices, inverse_root
from jbirl.core.tracing import namespace, pytree, static
from jbirl.model.parameters.held import Held, filled, free_places
from jbirl.model.parameters.priors import (
    Beta,
    Constrained,
    Draws,
    JointPrior,
    Lanes,
    PerLane,
    PriorDraws,
)

LKJ_SHAPE = 2.0


def lkj_partials(parameters: int, chosen: list[int]) -> Beta:
    """LKJ makes partial correlations independent Betas (Lewandowski, Kurowicka and Joe 2009)."""
    shape = LKJ_SHAPE + (parameters - 2 - np.triu_indices(parameters, 1)[0][chosen]) / 2
    return Beta.of(shape, shape, -np.ones(len(chosen)), np.ones(len(chosen)))


def symmetric(entries: Float[Any, "pairs *lanes"], size: int) -> Matrices:
    """With these entries above the diagonal, row by row, and 1 on it."""
    xp, place = namespace(entries), np.zeros((size, size), int)
    place[np.triu_indices(size, 1)] = 1 + np.arange(len(entries))
    return xp.concatenate([xp.ones((1, *entries.shape[1:]), entries.dtype), entries])[place + place.T]


@pytree
class Correlations:
    """The entry (a, b) of `partials` is the correlation of a and b given all that come before a."""

    partials: JointPrior
    # Only correlations with the first parameter can be fixed, since those are their own partials.
    held: Held | None
    parameters: int = static()

    def log_prob(self, values: Lanes) -> PerLane:
        partials = self._partials(filled(self.held, values))
        log_prob = self.partials.log_prob(self._free(partials)) - self._log_jacobian(partials)
        return jnp.where(jnp.isnan(log_prob), -jnp.inf, log_prob)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        inferred, log_prior, log_jacobian = self.partials.constrain(free)
        stretch = self._log_jacobian(partials := filled(self.held, inferred))
        return Constrained(self._free(self._correlations(partials)), log_prior - stretch, log_jacobian + stretch)

    def unconstrain(self, values: Draws) -> Draws:
        return self.partials.unconstrain(self._free(self._partials(filled(self.held, values.T))).T)

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        partials = self.partials.sample(generator.integers(2**32, size=2).tolist(), count)
        is_first = free_places(self.held, len(partials.sd)) < self.parameters - 1
        sd = np.where(is_first, partials.sd, (2 * LKJ_SHAPE + self.parameters - 1) ** -0.5)
        return partials._replace(draws=self._free(self._correlations(filled(self.held, partials.draws.T))).T, sd=sd)

    def _free(self, pairs: Any) -> Any:
        return pairs if self.held is None else pairs[self.held.free]

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.arange(self.partials.size)

    def _correlations(self, partials: Any) -> Any:
        xp, size = namespace(partials), self.parameters
        table = symmetric(partials, size) * np.tri(size)[..., None]
        log_left = xp.log1p(-xp.square(table * np.tri(size, k=-1)[..., None]))
        factor = table * xp.exp((log_left.cumsum(1) - log_left) / 2)
        first, later = np.triu_indices(size, 1)
        return (factor[first] * factor[later]).sum(1)

    def _partials(self, correlations: Any) -> Any:
        matrix, (first, later) = symmetric(correlations, self.parameters), np.triu_indices(self.parameters, 1)
        factor = (matrix[:, None] * inverse_root(matrix)[0]).sum(2)
        return factor[later, first] / (1 - (factor**2).cumsum(1) + factor**2)[later, first] ** 0.5

    def _log_jacobian(self, partials: Lanes) -> PerLane:
        powers = (self.parameters - 2 - np.triu_indices(self.parameters, 1)[0][:, None]) / 2
        return (powers * jnp.log1p(-jnp.square(partials * (powers > 0)))).sum(0)
