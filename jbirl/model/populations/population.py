"""Each subject's parameters, about the typical one's:  g(θᵢ) = g(θ) + Σ effect · xᵢ + uᵢ,  uᵢ ~ Normal(0, Σ).

A whole θ begins with the hyperparameters: the pooled model's parameters, the sds, the correlations and the effects.
Each subject's values follow. Arrays end in lanes, and NumPy arrays stay so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.core.matrices import inverse_root, times
from jbirl.core.tracing import AnyArray, namespace, pytree, static
from jbirl.model.parameters.correlations import symmetric
from jbirl.model.parameters.held import Held, filled, free_places
from jbirl.model.parameters.priors import (
    FURTHEST_FREE,
    Constrained,
    Draws,
    JointPrior,
    Lanes,
    PerLane,
    PriorDraws,
    quartile_sd,
)

DRAWS_FOR_AN_SD = 4096
FURTHEST_UNROUNDED = 25.0

BySubject = Float[Any, "varying subjects lanes"]


@pytree
class Links:
    """g for each of some parameters: log(θ − low) − log(high − θ), without the term of a bound that it lacks."""

    low: Float[AnyArray, " size"]
    high: Float[AnyArray, " size"]
    has_low: tuple[bool, ...] = static()
    has_high: tuple[bool, ...] = static()

    @staticmethod
    def of(low: np.ndarray, high: np.ndarray) -> Links:
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        return Links(
            np.where(has_low, low, 0), np.where(has_high, high, 0), tuple(has_low.tolist()), tuple(has_high.tolist())
        )

    def linked(self, values: Any) -> Any:
        if not any(self.has_low + self.has_high):
            return values
        above, below, has_low, has_high = self._gaps(values)
        xp = namespace(values)
        return xp.where(has_low | has_high, xp.log(above) - xp.log(below), values)

    def log_slope(self, values: Any) -> Any:
        above, below, has_low, has_high = self._gaps(values)
        return namespace(values).log(has_low / above + has_high / below + ~(has_low | has_high))

    def unlinked(self, linked: Any) -> Any:
        if not any(self.has_low + self.has_high):
            return linked
        xp, (low, high, has_low, has_high) = namespace(linked), self._columns(linked)
        odds = xp.exp(xp.where(has_low | has_high, linked, 0).clip(-FURTHEST_FREE, FURTHEST_FREE))
        one_sided = xp.where(has_low, low + odds, xp.where(has_high, high - 1 / odds, linked))
        return xp.where(has_low & has_high, low + (high - low) / (1 + 1 / odds), one_sided)

    def is_rounded(self, linked: Any) -> Any:
        """Whether the way through θ and back would lose digits that matter."""
        _, _, has_low, has_high = self._columns(linked)
        return (has_low | has_high) & (abs(linked) > FURTHEST_UNROUNDED)

    def _gaps(self, values: Any) -> tuple[Any, ...]:
        xp, (low, high, has_low, has_high) = namespace(values), self._columns(values)
        least = math.exp(-FURTHEST_FREE)
        above, below = (
            xp.where(has, gap.clip(least), 1) for has, gap in ((has_low, values - low), (has_high, high - values))
        )
        return above, below, has_low, has_high

    def _columns(self, like: Any) -> list[Any]:
        columns = self.low, self.high, np.array(self.has_low), np.array(self.has_high)
        return [column.reshape(-1, *[1] * (like.ndim - 1)) for column in columns]


def link_scales(survey: PriorDraws) -> Float[np.ndarray, " size"]:
    """s for each parameter: its prior's sd where g is the identity, and otherwise 1."""
    sd = np.where(np.isfinite(survey.sd), survey.sd, quartile_sd(survey.draws))
    return np.where(np.isfinite(survey.low) | np.isfinite(survey.high), 1.0, sd)


class Spread(NamedTuple):
    """Σ, as sds and the inverse root of the correlations among the last parameters."""

    sd: Float[Any, "varying lanes"]
    root: Float[Any, "correlated correlated lanes"] | None
    log_determinant: Float[Any, " lanes"]
    """Of the map to standard normals."""

    def standardised(self, deviations: BySubject) -> BySubject:
        scaled = deviations / self.sd[:, None]
        if self.root is None:
            return scaled
        count = len(self.root)
        return namespace(scaled).concatenate([scaled[:-count], times(self.root[:, :, None], scaled[-count:])])

    def log_density(self, deviations: BySubject) -> Float[Any, "subjects lanes"]:
        squares = (self.standardised(deviations) ** 2).sum(0) + len(self.sd) * math.log(2 * math.pi)
        return self.log_determinant - squares / 2

    @property
    def precision(self) -> Float[Any, "varying varying lanes"]:
        root = self.standardised(namespace(self.sd).eye(len(self.sd))[..., None])
        return (root[:, :, None] * root[:, None]).sum(0)


@pytree
class Population:
    """The prior of a whole θ."""

    hyperprior: JointPrior
    # The sds, correlations and effects that are fixed. Places among the hyperparameters below count them too.
    held: Held | None
    links: Links
    design: Float[AnyArray, "subjects covariates"]
    # The place of each varying parameter among the pooled ones, and of its sd among the sds.
    varying: Int[AnyArray, " varying"]
    sd_of: Int[AnyArray, " varying"]
    pooled: int = static()
    sds: int = static()
    # How many of the varying parameters, from the last, are correlated.
    correlated: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        """The varying parameters and the subjects."""
        return len(self.varying), len(self.design)

    @property
    def size(self) -> int:
        return self.hyperprior.size + math.prod(self.shape)

    def split(self, theta: Any) -> tuple[Any, BySubject]:
        own = theta[self.hyperprior.size :]
        return theta[: self.hyperprior.size], own.reshape(*self.shape[::-1], -1).swapaxes(0, 1)

    def joined(self, hyper: Any, own: BySubject) -> Any:
        return namespace(own).concatenate([hyper, own.swapaxes(0, 1).reshape(-1, own.shape[-1])])

    def for_each(self, theta: Any) -> Float[Any, "pooled subjects lanes"]:
        """Each subject's θ of the pooled model."""
        hyper, own = self.split(theta)
        return jnp.repeat(hyper[: self.pooled, None], self.shape[1], axis=1).at[self.varying].set(own)

    def columns_of(self, subject: int) -> Int[np.ndarray, " pooled"]:
        """Where in θ that subject's θ of the pooled model is."""
        columns, count = np.arange(self.pooled), len(self.varying)
        columns[self.varying] = self.hyperprior.size + subject * count + np.arange(count)
        return columns

    @property
    def places(self) -> Int[np.ndarray, " hyper"]:
        """Of each inferred hyperparameter, among them all."""
        return np.asarray(free_places(self.held, self.hyperprior.size))

    @property
    def is_sd(self) -> Bool[np.ndarray, " hyper"]:
        return (self.places >= self.pooled) & (self.places < self.pooled + self.sds)

    @property
    def first_effect(self) -> int:
        return self.pooled + self.sds + math.comb(self.correlated, 2)

    def centres(self, hyper: Any, design: Any = None) -> BySubject:
        """Where subjects are expected, on the scale of g. `design` [subjects, covariates, lanes] may replace theirs."""
        design = self.design[..., None] if design is None else design
        effects = filled(self.held, hyper)[self.first_effect :].reshape(
            len(self.varying), 1, design.shape[1], hyper.shape[-1]
        )
        return self.links.linked(hyper[self.varying])[:, None] + (effects * design).sum(2)

    def spread(self, hyper: Any) -> Spread:
        hyper = filled(self.held, hyper)
        sd, xp = hyper[self.pooled + self.sd_of], namespace(hyper)
        if not self.correlated:
            return Spread(sd, None, -xp.log(sd).sum(0))
        root, log_determinant = inverse_root(
            symmetric(hyper[self.pooled + self.sds : self.first_effect], self.correlated)
        )
        return Spread(sd, root, log_determinant - xp.log(sd).sum(0))

    def log_prob(self, theta: Lanes) -> PerLane:
        hyper, own = self.split(theta)
        linked = self.links.linked(own)
        members = self.spread(hyper).log_density(linked - self.centres(hyper)) + self.links.log_slope(own).sum(0)
        is_inside = (jnp.abs(self.links.unlinked(linked) - own) <= 1e-9 * (1 + jnp.abs(own))).all((0, 1))
        of_hyper = self.hyperprior.log_prob(hyper)
        return jnp.where(is_inside & (of_hyper > -jnp.inf), of_hyper + members.sum(0), -jnp.inf)

    def constrain(self, free: Lanes, blur: Lanes | None = None) -> Constrained:
        """A subject's free coordinates are its distances from where it is expected, in the population's sds."""
        of_hyper, standard = self.split(free)
        hyper, log_prior, log_jacobian = self.hyperprior.constrain(of_hyper)
        spread = self.spread(hyper)
        deviations = spread.sd[:, None] * standard
        own = self.links.unlinked(self.centres(hyper) + deviations)
        log_slope = self.links.log_slope(own).sum((0, 1))
        log_prior += spread.log_density(deviations).sum(0) + log_slope
        log_jacobian += self.shape[1] * jnp.log(spread.sd).sum(0) - log_slope
        return Constrained(self.joined(hyper, own), log_prior, log_jacobian)

    def unconstrain(self, theta: Draws) -> Draws:
        hyper, own = self.split(theta.T.astype(float))
        standard = (self.links.linked(own) - self.centres(hyper)) / self.spread(hyper).sd[:, None]
        return self.joined(self.hyperprior.unconstrain(hyper.T).T, standard).T

    def members(self, generator: np.random.Generator, hyper: np.ndarray, design: Any = None) -> BySubject:
        """Subjects' values, drawn under each lane's hyperparameters."""
        centres, (sd, root, _) = self.centres(hyper, design), self.spread(hyper)
        noise = generator.standard_normal(centres.shape)
        if root is not None:
            factor = np.linalg.inv(root.transpose(2, 0, 1)).transpose(1, 2, 0)
            noise[-len(root) :] = times(factor[:, :, None], noise[-len(root) :])
        return self.links.unlinked(centres + sd[:, None] * noise)

    def sample(self, seed: Sequence[int], count: int) -> PriorDraws:
        hyper, generator = self.hyperprior.sample(seed, count), np.random.default_rng([*seed, 1])
        draws = self.joined(hyper.draws.T, self.members(generator, hyper.draws.T)).T
        # One sd for all the subjects, as that of one who is chosen at random.
        many = self.hyperprior.sample([0], min(DRAWS_FOR_AN_SD, 2**22 // self.hyperprior.size + 32)).draws.T
        design = np.asarray(self.design)[np.arange(many.shape[1]) % self.shape[1]].T[None]
        sd = self.members(np.random.default_rng(0), many, design).std(axis=(1, 2))
        own = sd, hyper.low[self.varying], hyper.high[self.varying]
        return PriorDraws(
            draws, *(np.append(first, np.tile(rest, self.shape[1])) for first, rest in zip(hyper[1:], own, strict=True))
        )

    def survey(self) -> PriorDraws:
        return self.sample([0], 32)

    def interval(self, share: float) -> Float[np.ndarray, "2 size"]:
        own = self.split(self.sample([0], max(32, DRAWS_FOR_AN_SD // self.shape[1])).draws.T)[1]
        ends = np.quantile(own, [(1 - share) / 2, (1 + share) / 2], axis=(1, 2))
        return np.hstack([self.hyperprior.interval(share), np.tile(ends, self.shape[1])])
