"""`smooth:S`: states that are alike have like rewards, as in GPIRL (Levine, Popović and Koltun 2011)."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jbirl.core.labels import Labels
from jbirl.model.parameters.declared import Parameter
from jbirl.model.parameters.shrink import Shrink

# The variance that each state has alone, as a share of τ².
NUGGET = 0.01


class Smooth(Shrink):
    """A Gaussian process with mean m and covariance τ²·[exp(−½ Σ (ρ·Δx)²) + 0.01·[same state]]."""

    reads_inputs, by_input = True, ("relevance",)
    relevance = Parameter("halfnormal:1", 0)

    def distribution(self, names: Labels) -> dist.Distribution:
        return GaussianProcess(self.prior_mean, self.prior_scale, self.relevance, self.inputs)


class GaussianProcess(dist.Distribution):
    """A multivariate normal that can give a part of its covariance without the rest."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("loc", "scale", "relevance", "inputs")

    def __init__(self, loc: Any, scale: Any, relevance: Array, inputs: Float[Array, "states columns"]) -> None:
        self.loc, self.scale, self.relevance, self.inputs = loc, scale, relevance, jnp.asarray(inputs)
        super().__init__(event_shape=(len(inputs),), validate_args=False)

    def covariance(self, rows: Int[Array, " rows"], columns: Int[Array, " columns"]) -> Float[Array, "rows columns"]:
        left, right = (self.inputs[some] * self.relevance for some in (rows, columns))
        distances = (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * jnp.matmul(left, right.T, precision="highest")
        return self.scale**2 * (jnp.exp(-distances / 2) + NUGGET * (rows[:, None] == columns))

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:  # type: ignore[override]
        return self._whole().sample(key, sample_shape)

    def log_prob(self, value: Any) -> Array:  # type: ignore[override]
        return self._whole().log_prob(value)

    @property
    def mean(self) -> Array:
        return jnp.full(self.event_shape, self.loc)

    @property
    def variance(self) -> Array:
        return jnp.full(self.event_shape, self.scale**2 * (1 + NUGGET))

    def _whole(self) -> Any:
        states = jnp.arange(len(self.inputs))
        return dist.MultivariateNormal(self.mean, self.covariance(states, states), validate_args=False)
