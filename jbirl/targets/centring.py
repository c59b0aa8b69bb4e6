"""Coordinates for a prior that learns, in which the weights hardly depend on its own parameters.

A scale that is inferred makes a funnel. Weights in their own units (centred) suit much data, and in units of that scale
(non-centred) little. Here each is measured in its sd under the prior times a Gaussian that stands in for the
likelihood, which passes from one form to the other (Papaspiliopoulos, Roberts and Sköld 2007). Warm-up fits the
Gaussian to the likelihood's gradients. The density is exact whatever it is.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.sparse import add_up
from jbirl.core.tracing import pytree
from jbirl.model.parameters.learned_prior import LearnedBlock, quickly_compiled
from jbirl.model.parameters.priors import Constrained, Draws, JointPrior, Lanes, PerLane, PriorDraws, Vector, compact
from jbirl.targets.joint_centring import Jointly, Seen, Weights, is_multivariate_normal

# New coordinates cost the metric, so they are taken only if the weights' centring changes by about this much.
LEAST_CHANGE = 0.5
# On the log of the scale, from the prior of each weight that is centred.
INFORMATION_A_WEIGHT = 2.0
# So few cost little when centred, and leave the scale so free that no one step would suit the non-centred form.
FEW_WEIGHTS = 10
# On their way to the posterior, chains are pushed back from below this quantile of a scale's prior.
FLOOR, FLOOR_SD, DRAWS_FOR_A_FLOOR = 0.25, 0.3, 201


class LocationScale(NamedTuple):
    distribution: Any

    def placed(self, position: Weights, sharpness: Weights) -> tuple[Weights, Array, Array]:
        unit, given = self._unit(sharpness), self.distribution
        # Beside the mean a tiny deviation is rounded to 0, where the density is highest, and that would trap a chain.
        about_zero = type(given)(**{name: getattr(given, name) for name in given.arg_constraints} | {"loc": 0.0})
        return given.loc + unit * position, about_zero.log_prob(unit * position).sum(), jnp.log(unit).sum()

    def position_of(self, weights: Weights, sharpness: Weights) -> Weights:
        return (weights - self.distribution.loc) / self._unit(sharpness)

    def _unit(self, sharpness: Weights) -> Weights:
        return self.distribution.scale * jax.lax.rsqrt(1 + (self.distribution.scale * sharpness) ** 2)


def _innermost(distribution: Any) -> Any:
    from numpyro.distributions import ExpandedDistribution, Independent

    is_wrapped = isinstance(distribution, Independent | ExpandedDistribution)
    return _innermost(distribution.base_dist) if is_wrapped else distribution


def _one_by_one(distribution: Any) -> Any:
    """What places weights that are independent given the prior's parameters, or None."""
    from numpyro import distributions as dist

    if hasattr(distribution := _innermost(distribution), "placed"):
        return distribution
    has_both = type(distribution).__module__.startswith("numpyro") and {"loc", "scale"} <= {
        *distribution.arg_constraints
    }
    return LocationScale(distribution) if has_both and distribution.support is dist.constraints.real else None


def is_location_scale(distribution: Any) -> bool:
    return isinstance(_one_by_one(distribution), LocationScale)


@pytree
class Separately:
    """Each weight has its own Gaussian."""

    cost: ClassVar[float] = 0.0
    has_rough_form: ClassVar[bool] = False

    # 1 / the sd that the data leave a weight if the others are known, at a gain of 1.
    sharpness: Vector

    def placed(self, distribution: Any, position: Weights, gain: Array, roughly: bool) -> tuple[Weights, Array, Array]:
        """The weights, their log prior density, and the log Jacobian."""
        return _one_by_one(distribution).placed(position, gain * self.sharpness)

    def position_of(self, distribution: Any, weights: Weights, gain: Array) -> Weights:
        return _one_by_one(distribution).position_of(weights, gain * self.sharpness)

    def suits(self, seen: Seen, scale: float) -> bool:
        both = self.sharpness, np.linalg.norm(seen.deviations, axis=0)
        before, after = (np.log(np.hypot(1, scale * seen.gain * one)) for one in both)
        return bool(np.std(after - before) + abs(np.mean(np.exp(-2 * after) - np.exp(-2 * before))) < LEAST_CHANGE)

    def refitted(self, block: LearnedBlock, seen: Seen) -> Separately:
        return Separately(np.linalg.norm(seen.deviations, axis=0))


@pytree
class Centred:
    """The block of the weights, the prior's parameters, and an inferred rationality.

    The Gaussian is of the weights times a gain. That is the rationality, since the data fix those products. But a few
    good choices fix only the reward's direction. The gain is then 1 / the prior's scale, which is the non-centred form.
    """

    is_joint: ClassVar[bool] = True

    learned: LearnedBlock
    # Of one parameter or of none.
    rationality: JointPrior
    gaussian: Separately | Jointly
    # In the free coordinates of the prior's parameters.
    floor: Vector
    # In the non-centred form, the typical product of the rationality and the scale. Otherwise 0.
    product: float = 0.0

    def gain(self, distribution: Any, alpha: Array) -> Array:
        scale = _scale_of(distribution)
        return alpha if scale is None else jnp.where(self.product > 0, self.product / scale, alpha)

    @property
    def _apart(self) -> JointPrior:
        return JointPrior.of(self.learned, len(self.learned.names) + len(self.learned.inferred)).extended(
            self.rationality
        )

    def _split(self, rows: Any, axis: int) -> list[Any]:
        ends = np.cumsum([len(self.learned.names), len(self.learned.inferred)]).tolist()
        return (np if isinstance(rows, np.ndarray) else jnp).split(rows, ends, axis)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        def placed(position: Weights, hyper: Array, alpha: Array) -> tuple[Weights, Array, Array]:
            given = self.learned.distribution(hyper)
            return self.gaussian.placed(given, position, self.gain(given, alpha.prod()), blur is not None)

        position, of_hyper, of_alpha = self._split(free, 0)
        hyper, alpha = self.learned.hyperprior.constrain(of_hyper), self.rationality.constrain(of_alpha)
        weights = self.learned.each(placed, position, hyper.values, alpha.values, axis=1)
        values, log_priors, log_jacobians = zip(weights, hyper, alpha, strict=True)
        return Constrained(jnp.concatenate(values), add_up(log_priors), add_up(log_jacobians))

    def barrier(self, free: Lanes) -> PerLane:
        """A log density for the approach. A start fits worse than no reward, and would fly down the funnel's neck."""
        return -(((self.floor[:, None] - self._split(free, 0)[1]).clip(0) / FLOOR_SD) ** 2).sum(0) / 2

    def unconstrain(self, values: Draws) -> Draws:
        weights, hyper, alpha = self._split(values, 1)
        position = self.learned.in_batches(_positions, self, weights, hyper, alpha.prod(axis=1))
        return np.hstack([position, self.learned.hyperprior.unconstrain(hyper), self.rationality.unconstrain(alpha)])

    def log_prob(self, values: Lanes) -> PerLane:
        return self._apart.log_prob(values)

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        parts = (block.sample(generator, count) for block in self._apart.blocks)
        return PriorDraws(*(np.concatenate(part, axis=-1) for part in zip(*parts, strict=True)))

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        own = self.learned.kinds
        return np.append(own, own.max() + 1 + np.arange(self.rationality.size))

    def refitted(
        self, values: Float[np.ndarray, "chains draws size"], slopes: Float[np.ndarray, "chains draws size"]
    ) -> Self | None:
        """From some draws and the log likelihood's gradients there. None if little would change."""
        weights, hyper, alpha = self._split(values, 2)
        alpha, slopes = alpha.prod(axis=2, keepdims=True), slopes[..., : weights.shape[2]]
        found = self.learned.in_batches(_means_and_scales, self.learned, np.concatenate(hyper))
        means, scales = (part.reshape(*alpha.shape[:2], -1) for part in found)
        typical, product = np.median(hyper, axis=(0, 1)), float(np.median(alpha * scales))

        def seen_at(gain: np.ndarray) -> Seen:
            level, slope = (np.median(part.mean(axis=1), axis=0) for part in (gain * weights, slopes / gain))
            draws = np.concatenate(gain * (weights - means))
            return Seen(typical, float(np.median(gain)), level, slope, _deviations(slopes / gain), draws)

        # Both measure the information on the log of the scale, given the positions: the less, the further it can move.
        with_data = np.square(_deviations(((weights - means) * slopes).sum(axis=2, keepdims=True))).sum()
        informed = 1 - 1 / (1 + np.square(product * _deviations(slopes / alpha)).sum(axis=0))
        has_scale = self.learned.read(lambda given: _scale_of(given) is not None)
        is_non_centred = has_scale and with_data < INFORMATION_A_WEIGHT * (informed.sum() - FEW_WEIGHTS)
        seen = seen_at(product / scales if is_non_centred else alpha)
        if is_non_centred == (self.product > 0) and self.gaussian.suits(seen, float(np.median(scales))):
            return None
        gaussian = self.gaussian.refitted(self.learned, seen)
        return dataclasses.replace(self, gaussian=gaussian, product=product * float(is_non_centred))


def _deviations(seen: Float[np.ndarray, "chains draws size"]) -> Float[np.ndarray, "samples size"]:
    """A root of the covariance within chains. One that lags behind meets far steeper slopes, and counts for less."""
    deviations = seen - seen.mean(axis=1, keepdims=True)
    sizes = np.linalg.norm(deviations, axis=(1, 2))
    deviations *= np.minimum(1, 2 * np.median(sizes) / (sizes + 1e-300))[:, None, None]
    return np.concatenate(deviations) / np.sqrt(len(seen) * (seen.shape[1] - 1))


def _scale_of(distribution: Any) -> Array | None:
    """What stretches all the weights about their mean. None for a distribution that places them itself."""
    if (own := _one_by_one(distribution)) is None:
        return jnp.sqrt(distribution.variance.mean())
    return jnp.mean(own.distribution.scale) if isinstance(own, LocationScale) else None


@quickly_compiled
def _means_and_scales(block: LearnedBlock, hyper: Array) -> tuple[Array, Array]:
    def one(hyper: Array) -> tuple[Array, Array]:
        scale = _scale_of(given := block.distribution(hyper))
        return _innermost(given).loc, jnp.sqrt(given.variance.mean()) if scale is None else scale

    return jax.vmap(one)(hyper)


@quickly_compiled
def _positions(block: Centred, weights: Array, hyper: Array, alpha: Array) -> Float[Array, "draws weights"]:
    def one(weights: Weights, hyper: Array, alpha: Array) -> Weights:
        given = block.learned.distribution(hyper)
        return block.gaussian.position_of(given, weights, block.gain(given, alpha))

    return block.learned.each(one, weights, hyper, alpha)


def centred(prior: JointPrior, sharpness: Float[np.ndarray, " parameters"], alpha_index: int | None) -> JointPrior:
    """The same prior with these coordinates, if it has a block that learns and whose distribution allows them.

    `sharpness` is a first guess at that of each weight, and `alpha_index` is the place of an inferred rationality.
    """
    parts = dict(zip(prior.indices, prior.blocks, strict=True))
    for covered, block in list(parts.items()):
        if not isinstance(block, LearnedBlock):
            continue
        own = [at for at in parts if list(at) == [alpha_index]]
        rationality = JointPrior.of(parts[own[0]]) if own else JointPrior((), ())
        draws, _, low, _ = block.hyperprior.sample([0], DRAWS_FOR_A_FLOOR)
        floor = np.where(low == 0, np.quantile(block.hyperprior.unconstrain(draws), FLOOR, axis=0), -np.inf)
        guess = sharpness[list(covered)[: len(block.names)]]
        gaussian: Separately | Jointly = Separately(guess)
        if block.read(is_multivariate_normal):
            hyper, alpha = (np.median(one, axis=0) for one in (draws, rationality.sample([0], len(draws)).draws))
            gaussian = Jointly.of(block, Seen(hyper, float(alpha.prod()), 0 * guess, 0 * guess, np.diag(guess)))
        elif block.read(lambda given: _one_by_one(given) is None):
            continue
        parts = {at: one for at, one in parts.items() if at not in (covered, *own)}
        parts = {compact([*covered, *(at[0] for at in own)]): Centred(block, rationality, gaussian, floor)} | parts
    return JointPrior(tuple(parts.values()), tuple(parts))


def centred_block(prior: Any) -> Centred | None:
    """It comes first, if there is one."""
    first = prior.blocks[0] if isinstance(prior, JointPrior) else None
    return first if isinstance(first, Centred) else None
