"""The Student, log-normal, gamma and half-normal priors, each cut off at the bounds of its parameter."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy import special

from jbirl.core.errors import InputError
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.model.parameters.priors import FURTHEST_FREE, Constrained, Draws, Lanes, PerLane, PriorDraws, Vector

# With less of a prior than this within the bounds, its quantiles there are mostly rounding.
LEAST_MASS = 1e-9
LEVELS_FOR_AN_SD = (np.arange(8192)[:, None] + 0.5) / 8192


class Student(NamedTuple):
    nu: Any
    mean: Any
    scale: Any

    def log_kernel(self, x: Any, log_x: Any) -> Any:
        return -(self.nu + 1) / 2 * jnp.log1p(((x - self.mean) / self.scale) ** 2 / self.nu)

    def log_normaliser(self) -> Any:
        return special.betaln(self.nu / 2, 0.5) + np.log(self.scale * np.sqrt(self.nu))

    def cdf(self, x: Any) -> Any:
        return special.stdtr(self.nu, (x - self.mean) / self.scale)

    def quantile(self, level: Any) -> Any:
        return self.mean + self.scale * special.stdtrit(self.nu, level)

    def sd(self) -> Any:
        return self.scale * np.sqrt(self.nu / np.maximum(self.nu - 2, 0))


class LogNormal(NamedTuple):
    mu: Any
    sigma: Any

    def log_kernel(self, x: Any, log_x: Any) -> Any:
        return -log_x - ((log_x - self.mu) / self.sigma) ** 2 / 2

    def log_normaliser(self) -> Any:
        return np.log(self.sigma * math.sqrt(2 * math.pi))

    def cdf(self, x: Any) -> Any:
        return special.ndtr((np.log(x) - self.mu) / self.sigma)

    def quantile(self, level: Any) -> Any:
        return np.exp(self.mu + self.sigma * special.ndtri(level))

    def sd(self) -> Any:
        return np.exp(self.mu + self.sigma**2 / 2) * np.sqrt(np.expm1(self.sigma**2))


class Gamma(NamedTuple):
    shape: Any
    rate: Any

    def log_kernel(self, x: Any, log_x: Any) -> Any:
        return (self.shape - 1) * log_x - self.rate * x

    def log_normaliser(self) -> Any:
        return special.gammaln(self.shape) - self.shape * np.log(self.rate)

    def cdf(self, x: Any) -> Any:
        return special.gammainc(self.shape, self.rate * x)

    def quantile(self, level: Any) -> Any:
        return special.gammaincinv(self.shape, level) / self.rate

    def sd(self) -> Any:
        return np.sqrt(self.shape) / self.rate


class HalfNormal(NamedTuple):
    scale: Any

    def log_kernel(self, x: Any, log_x: Any) -> Any:
        return -((x / self.scale) ** 2) / 2

    def log_normaliser(self) -> Any:
        return np.log(self.scale * math.sqrt(math.pi / 2))

    def cdf(self, x: Any) -> Any:
        return special.erf(x / self.scale / math.sqrt(2))

    def quantile(self, level: Any) -> Any:
        return math.sqrt(2) * self.scale * special.erfinv(level)

    def sd(self) -> Any:
        return self.scale * math.sqrt(1 - 2 / math.pi)


LAWS: dict[str, Any] = {"student": Student, "lognormal": LogNormal, "gamma": Gamma, "halfnormal": HalfNormal}


@pytree
class Family:
    """A free coordinate is the logit between two bounds, the log of the distance to one, or the parameter itself."""

    law: Student | LogNormal | Gamma | HalfNormal
    # The law's cumulative probability at each bound.
    levels: Float[AnyArray, "2 size"]
    log_normaliser: Float[AnyArray, ""]
    sd: Vector
    low: float = static()
    high: float = static()

    @staticmethod
    def of(family: str, numbers: list[np.ndarray], low: float = -math.inf, high: float = math.inf) -> Family:
        law, lowest = LAWS[family](*numbers), -math.inf if family == "student" else 0.0
        low = max(low, lowest)
        with np.errstate(all="ignore"):
            levels, sd = np.array([law.cdf(low), law.cdf(high)]), law.sd()
        if not ((mass := levels[1] - levels[0]) > LEAST_MASS).all():
            raise InputError(f"this {family} prior has next to no mass within [{low:g}, {high:g}]")
        if (low, high) != (lowest, math.inf):
            has_tail = math.isinf(high - low) & np.isinf(sd)
            sd = np.where(has_tail, np.inf, law.quantile(levels[0] + mass * LEVELS_FOR_AN_SD).std(axis=0))
        return Family(law, levels, (law.log_normaliser() + np.log(mass)).sum(), sd, low, high)

    def log_prob(self, values: Lanes) -> PerLane:
        inside = ((values >= self.low) & (values <= self.high)).all(0)
        log_values = jnp.log(jnp.maximum(values, jnp.finfo(values.dtype).tiny))
        return jnp.where(inside, self._log_prob(values, log_values), -jnp.inf)

    def _log_prob(self, values: Lanes, log_values: Lanes) -> PerLane:
        law = type(self.law)(*(number[:, None] for number in self.law))
        return law.log_kernel(values, log_values).sum(0) - self.log_normaliser

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        if math.isinf(self.low):
            values = free if math.isinf(self.high) else self.high - jnp.exp(-free)
            return Constrained(values, self.log_prob(values), -free.sum(0) * math.isfinite(self.high))
        log_above = log_jacobian = free
        if math.isfinite(self.high):
            log_above = math.log(self.high - self.low) + jax.nn.log_sigmoid(free)
            log_jacobian = log_above + jax.nn.log_sigmoid(-free)
        values = self.low + jnp.exp(log_above)
        # A gamma of a small shape has much of its mass where values round to 0.
        log_values = jnp.log(values) if self.low > 0 else log_above
        return Constrained(values, self._log_prob(values, log_values), log_jacobian.sum(0))

    def unconstrain(self, values: Draws) -> Draws:
        if math.isinf(self.low) and math.isinf(self.high):
            return values
        gaps = (1, values - self.low), (-1, self.high - values)
        least = math.exp(-FURTHEST_FREE)
        return np.sum([sign * np.log(np.where(np.isinf(gap), 1, gap.clip(least))) for sign, gap in gaps], axis=0)

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        sd, (first, last) = np.asarray(self.sd), np.asarray(self.levels)
        draws = self.law.quantile(generator.uniform(first, last, (count, len(sd))))
        return PriorDraws(draws.clip(self.low, self.high), sd, np.full(len(sd), self.low), np.full(len(sd), self.high))

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.unique(list(self.law), axis=1, return_inverse=True)[1].ravel()
