"""The prior of unknown probabilities: uniform over each pair's successors.

The parameters are all but the last of each pair's probabilities. Their free coordinates are the logits of each one's
share of what the earlier ones leave, which observed moves alone would leave independent.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import AnyArray, namespace, pytree, static
from jbirl.model.parameters.priors import FURTHEST_FREE, Constrained, Draws, Lanes, PerLane, PriorDraws


@pytree
class Simplices:
    # For each parameter, how many of its pair's come before it, and how many successors the pair has.
    rank: Int[AnyArray, " size"]
    successors: Int[AnyArray, " size"]
    # Each pair's last parameter.
    ends: Int[AnyArray, " pairs"]
    log_density: Float[AnyArray, ""]
    widest: int = static()

    @staticmethod
    def of(pair: Int[np.ndarray, " moves"]) -> tuple[Simplices, Int[np.ndarray, " moves"]]:
        """And where each move's probability is in the result of a call."""
        rank, successors = rank_in_group(pair), np.bincount(pair)[pair]
        is_free, is_implied = rank < successors - 1, (rank == successors - 1) & (rank > 0)
        index = np.full(len(pair), is_free.sum() + is_implied.sum())
        index[is_free], index[is_implied] = np.arange(is_free.sum()), is_free.sum() + np.arange(is_implied.sum())
        ends, log_density = index[np.flatnonzero(is_implied) - 1], np.log(rank[is_free] + 1.0).sum()
        return Simplices(rank[is_free], successors[is_free], ends, log_density, int(rank.max())), index

    @property
    def size(self) -> int:
        return len(self.rank)

    def __call__(self, values: Float[AnyArray, "size *lanes"]) -> Float[Any, "all *lanes"]:
        """The parameters, each pair's last probability, and 1."""
        xp = namespace(values)
        return xp.concatenate([values, (1 - self._so_far(values)[self.ends]).clip(0), xp.ones_like(values[:1])])

    def log_prob(self, values: Lanes) -> PerLane:
        inside = ((values >= 0) & (self._so_far(values) <= 1)).all(0)
        return jnp.where(inside, self.log_density, -jnp.inf)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        log_share, log_rest = jax.nn.log_sigmoid(free), jax.nn.log_sigmoid(-free)
        log_left = self._so_far(log_rest)
        log_prior = jnp.zeros_like(free[0]) + self.log_density
        return Constrained(jnp.exp(log_share + log_left - log_rest), log_prior, (log_share + log_left).sum(0))

    def unconstrain(self, values: Draws) -> Draws:
        tiny = math.exp(-FURTHEST_FREE)
        return np.log(values.clip(tiny)) - np.log((1 - self._so_far(values.T).T).clip(tiny))

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        successors = np.asarray(self.successors)
        log_rest = np.log1p(-generator.beta(1, successors - 1 - self.rank, (count, self.size))).T
        draws = np.exp(self._so_far(log_rest) - log_rest) * -np.expm1(log_rest)
        sd = np.sqrt((successors - 1) / (successors + 1)) / successors
        return PriorDraws(draws.T, sd, np.zeros(self.size), np.ones(self.size))

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.unique(self.successors, return_inverse=True)[1]

    def _so_far(self, values: Any) -> Any:
        """Running sums within each pair, by doubling. One sum over all pairs would lose digits."""
        xp, rank = namespace(values), self.rank.reshape(-1, *[1] * (values.ndim - 1))
        for level in range((self.widest - 1).bit_length()):
            values = values + xp.where(rank >= 2**level, xp.roll(values, 2**level, axis=0), 0)
        return values
