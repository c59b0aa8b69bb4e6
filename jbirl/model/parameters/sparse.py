"""`sparse:S`: most rewards are close to their mean, and a few are not (Piironen and Vehtari 2017)."""

from __future__ import annotations

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray

from jbirl.core.labels import Labels
from jbirl.model.parameters.declared import Parameter
from jbirl.model.parameters.learned_prior import Prior

# The integral over λ takes this many nodes, and ends at this many sds. The log density is then right to 1e-4.
NODES, FURTHEST_SDS = 32, 6.0
# In units of S. The density has a logarithmic pole at 0, with no mass to speak of within this.
NEAREST = 1e-10
# Near the pole the density is proportional to asinh(POLE·τ / x). It is exp(−Euler's γ / 2) / √2.
POLE = 0.53
NEWTON_STEPS = 4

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
        return self._log_prob_at(jnp.abs(value - self.loc) / self.slab)

    def _log_prob_at(self, x: Array) -> Array:
        """At the distance x from the mean, in units of S. With t = 1 / τλ,

        p(x) = φ(x) · 2τ/π · ∫ √(1 + t²) · exp(−x²t² / 2) / (1 + τ²t²) dt

        The integrand is smooth and even in v, where t = unit·sinh(v), so the midpoint rule converges geometrically.
        """
        x = jnp.maximum(x, NEAREST)
        unit = jax.lax.stop_gradient(jax.lax.rsqrt(1 + self.tau**2 + x**2))
        step = jax.lax.stop_gradient(jnp.arcsinh(FURTHEST_SDS / (x * unit)) / NODES)
        rising = jnp.exp((jnp.arange(NODES) + 0.5).reshape(-1, *[1] * x.ndim) * step)
        squares, slope = (unit * (rising - 1 / rising) / 2) ** 2, unit * (rising + 1 / rising) / 2
        terms = slope * jnp.sqrt(1 + squares) * jnp.exp(-(x**2) * squares / 2) / (1 + self.tau**2 * squares)
        return jnp.log(self.tau / self.slab * step * terms.sum(0)) - x**2 / 2 + math.log(math.sqrt(2) / math.pi**1.5)

    # Chains move in u, with (1 + even)·du = (asinh(POLE / y) + even)·dy, where y is the distance from the mean in
    # widths of the spike. That cancels the pole, is a log in the tails, and is linear where data or the slab decide.

    def placed(self, position: Weights, sharpness: Weights) -> tuple[Weights, Array, Array]:
        """The weights, their log density, and the log Jacobian. The data alone would leave an sd of 1 / `sharpness`."""
        width, even = self._widths(sharpness)
        y = _unstretched((1 + even) * jnp.maximum(jnp.abs(position), 1e-6), even)
        log_slopes = jnp.log(self.slab * width * (1 + even) / (jnp.arcsinh(POLE / y) + even))
        weights = self.loc + jnp.sign(position) * self.slab * width * y
        return weights, self._log_prob_at(width * y).sum(), log_slopes.sum()

    def position_of(self, weights: Weights, sharpness: Weights) -> Weights:
        (width, even), offset = self._widths(sharpness), (weights - self.loc) / self.slab
        return jnp.sign(offset) * _stretched(jnp.maximum(jnp.abs(offset), NEAREST) / width, even)[0] / (1 + even)

    def _widths(self, sharpness: Weights) -> tuple[Weights, Weights]:
        """The spike's as the data narrow it, in units of S, and the even part of the density within that."""
        spike = self.tau * jax.lax.rsqrt(1 + self.tau**2)
        narrowing = spike * sharpness * self.slab
        return spike * jax.lax.rsqrt(1 + narrowing**2), jnp.arcsinh(narrowing) + np.pi / 2 * self.tau


def _stretched(y: Weights, even: Weights) -> tuple[Weights, Weights]:
    """The integral of asinh(POLE / y) + even from 0, and its derivative by log y."""
    by_log = y * (jnp.arcsinh(POLE / y) + even)
    return by_log + POLE * jnp.arcsinh(y / POLE), by_log


def _unstretched(wanted: Weights, even: Weights) -> Weights:
    """Newton's method on the logs of both sides. Its last step alone gives the root's derivative."""

    def improved(log_y: Weights, wanted: Weights, even: Weights) -> Weights:
        reached, by_log = _stretched(jnp.exp(log_y), even)
        return log_y + jnp.log(wanted / reached) * jax.lax.stop_gradient(reached / by_log)

    fixed = jax.lax.stop_gradient((wanted, even))
    # Each of these is above the root.
    log_y = jnp.minimum(jnp.log(fixed[0] / fixed[1]), jnp.log(fixed[0]) + fixed[0] / POLE)
    log_y = jax.lax.fori_loop(0, NEWTON_STEPS, lambda _, log_y: improved(log_y, *fixed), log_y)
    return jnp.exp(improved(log_y, wanted, even))
