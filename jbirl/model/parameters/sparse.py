"""`sparse:S`: most rewards are close to their mean, and a few are not (Piironen and Vehtari 2017)."""

from __future__ import annotations

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray

from jbirl.core.labels import Labels
from jbirl.core.tracing import namespace
from jbirl.model.parameters.declared import Parameter
from jbirl.model.parameters.learned_prior import Prior

# The integral over λ takes this many nodes, and ends at this many sds. The log density is then right to 1e-4.
NODES, FURTHEST_SDS = 32, 6.0
# In units of S. The density has a logarithmic pole at 0, with no mass to speak of within this.
NEAREST = 1e-10
# For a gradient: the distance over which what is left of the pole is smoothed, and a table's steps in log x and log τ.
BLUR, SPACING = 0.05, 0.125
TABLED = np.arange(-20, 8, SPACING)

Weights = Float[Array, " weights"]


class Sparse(Prior):
    """θ = m + S·z·τλ / √(1 + τ²λ²), with a standard half-Cauchy λ for each, which is integrated out."""

    prior_mean = Parameter(0.0)
    prior_scale = Parameter("student:1,0,0.1", 0, excluded=(0,))
    slab: float

    @classmethod
    def at_scale(cls, scale: float) -> Self:
        prior = cls()
        prior.slab = scale
        return prior

    def distribution(self, names: Labels) -> dist.Distribution:
        return RegularisedHorseshoe(self.prior_mean, self.slab, self.prior_scale)


class RegularisedHorseshoe(dist.Distribution):
    support = dist.constraints.real
    pytree_data_fields = ("loc", "slab", "tau")

    def __init__(self, loc: Any, slab: Any, tau: Any) -> None:
        self.loc, self.slab, self.tau = loc, slab, tau
        super().__init__(validate_args=False)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:  # type: ignore[override]
        # A ratio of two normals is Cauchy.
        z, above, below = jax.random.normal(key, (3, *sample_shape))
        return self.loc + self.slab * z * self.tau * above / jnp.hypot(below, self.tau * above)

    @property
    def mean(self) -> Array:
        return jnp.asarray(self.loc)

    @property
    def variance(self) -> Array:
        return jnp.asarray(self.slab**2 * self.tau / (1 + self.tau))

    def log_prob(self, value: Any) -> Array:  # type: ignore[override]
        x = jnp.abs(value - self.loc) / self.slab
        return _log_against_slab(x, self.tau) - x**2 / 2 - jnp.log(self.slab)

    def placed(self, position: Weights, sharpness: Weights) -> tuple[Weights, Array, Array]:
        """The weights, their log density, and the log Jacobian. The data alone would leave an sd of 1 / `sharpness`."""

        def logs(distance: Weights, against_slab: Any) -> tuple[Array, Array]:
            x, slope = jax.jvp(lambda u: self._distance(u, sharpness), (distance,), (jnp.ones_like(distance),))
            return (against_slab(x, self.tau) - x**2 / 2 - jnp.log(self.slab)).sum(), jnp.log(self.slab * slope).sum()

        # The values are exact. Their gradients are far cheaper from a table, and bounded only with a blur.
        distance = jnp.maximum(jnp.abs(position), NEAREST)
        both = logs(distance, _log_against_slab), logs(jnp.sqrt(position**2 + BLUR**2), _from_table)
        log_prior, log_jacobian = (
            rough + jax.lax.stop_gradient(exact - rough) for exact, rough in zip(*both, strict=True)
        )
        return self.loc + jnp.sign(position) * self.slab * self._distance(distance, sharpness), log_prior, log_jacobian

    def position_of(self, weights: Weights, sharpness: Weights) -> Weights:
        """By bisection, on the log."""
        offset = (weights - self.loc) / self.slab

        def improved(step: int, log_u: Weights) -> Weights:
            return log_u + jnp.sign(jnp.abs(offset) - self._distance(jnp.exp(log_u), sharpness)) * 16 * 0.5**step

        return jnp.sign(offset) * jnp.exp(jax.lax.fori_loop(0, 50, improved, jnp.zeros_like(offset)))

    def _distance(self, u: Weights, sharpness: Weights) -> Weights:
        """From the mean, in units of S, of the weight whose position is u from 0.

        It starts slowly, which cancels the pole. It grows exponentially through the heavy tail, and then linearly where
        the data or the slab decide. So the posterior is about as wide at any position.
        """
        spike = self.tau * jax.lax.rsqrt(1 + self.tau**2)
        narrowing = spike * sharpness * self.slab
        # Within the spike, as the data narrow it, the density is about this much less the log of the distance.
        even = jnp.log(1 + narrowing) + np.pi / 2 * self.tau
        slowed = u * (1.5 + even) / (1.5 + even + jnp.log(jnp.sqrt(1 + u**2) / u))
        # softplus(v − log q) − softplus(−v − log q), in a form that neither overflows nor cancels.
        q, capped = 1 + 2 / even, jnp.minimum(slowed, 20)
        rising = jnp.expm1(capped)
        grown = jnp.log1p(rising * (rising + 2) / (q * (rising + 1) + 1)) + (slowed - capped)
        return spike * jax.lax.rsqrt(1 + narrowing**2) * (1 + 1 / even) * grown


def _log_against_slab(x: Any, tau: Any) -> Any:
    """log p(x) + x² / 2, at the distance x from the mean in units of S. With t = 1 / τλ,

    p(x) = φ(x) · 2τ/π · ∫ √(1 + t²) · exp(−x²t² / 2) / (1 + τ²t²) dt

    The integrand is smooth and even in v, where t = unit·sinh(v), so the midpoint rule converges geometrically.
    """
    xp = namespace(x, tau)
    x = xp.maximum(x, NEAREST)
    unit = (1 + tau**2 + x**2) ** -0.5
    step = xp.arcsinh(FURTHEST_SDS / (x * unit)) / NODES
    rising = xp.exp((xp.arange(NODES) + 0.5).reshape(-1, *[1] * step.ndim) * step)
    squares, slope = (unit * (rising - 1 / rising) / 2) ** 2, unit * (rising + 1 / rising) / 2
    terms = slope * xp.sqrt(1 + squares) * xp.exp(-(x**2) * squares / 2) / (1 + tau**2 * squares)
    return xp.log(tau * step * terms.sum(0) * math.sqrt(2) / math.pi**1.5)


@functools.cache
def _table() -> Float[np.ndarray, "x tau"]:
    return _log_against_slab(np.exp(TABLED)[:, None], np.exp(TABLED))


def _from_table(x: Weights, tau: Any) -> Weights:
    places = [(jnp.log(one) - float(TABLED[0])) / SPACING for one in jnp.broadcast_arrays(x, tau)]
    return map_coordinates(_table().astype(x.dtype), places, order=1, mode="nearest")
