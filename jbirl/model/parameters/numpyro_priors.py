"""NumPyro distributions as priors."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions.transforms import AffineTransform, ComposeTransform, IdentityTransform, Transform

from jbirl.core.digest import digest, probes, rounded
from jbirl.core.errors import InputError
from jbirl.core.tracing import in_precision, is_traced
from jbirl.model.parameters.prior_text import Form, parse_form
from jbirl.model.parameters.priors import FURTHEST_FREE, Constrained, Draws, Lanes, PerLane, PriorDraws

DRAWS_FOR_AN_SD = 4096


class StretchedBeta(dist.TransformedDistribution):
    """Beta(a, b) stretched over [low, high]."""

    def __init__(self, a: float, b: float, low: float, high: float, *, validate_args: bool | None = None) -> None:
        stretch = AffineTransform(low, high - low, domain=dist.constraints.unit_interval)
        super().__init__(dist.Beta(a, b, validate_args=validate_args), stretch, validate_args=validate_args)

    @property
    def support(self) -> dist.constraints.Constraint:
        stretch: Any = self.transforms[0]
        return dist.constraints.interval(stretch.loc, stretch.loc + stretch.scale)

    @property
    def variance(self) -> Array:
        stretch: Any = self.transforms[0]
        return self.base_dist.variance * stretch.scale**2


DISTRIBUTIONS: dict[str, Any] = {
    "normal": dist.Normal,
    "uniform": dist.Uniform,
    "beta": StretchedBeta,
    "student": dist.StudentT,
    "lognormal": dist.LogNormal,
    "gamma": dist.Gamma,
    "halfnormal": dist.HalfNormal,
}


@functools.lru_cache(maxsize=256)
def parse_prior(text: str, *, low: float = -math.inf, high: float = math.inf) -> dist.Distribution:
    """The distribution that `text` names. A normal or half-normal is cut off at `low` and `high`.

    The others must lie within them.
    """
    if not low < high:
        raise InputError(f"a prior's lower bound must be below its upper one, got {low} and {high}")
    family, numbers = parse_form(text, low, high)
    bounds = {name: bound for name, bound in (("low", low), ("high", high)) if math.isfinite(bound)}
    # The numbers are checked already; NumPyro's own checks would each compile a program.
    if family == "normal" and bounds:
        return dist.TruncatedNormal(*numbers, **bounds, validate_args=False)
    if family == "halfnormal" and (low > 0 or "high" in bounds):
        return dist.TruncatedNormal(0.0, *numbers, **bounds | {"low": max(low, 0.0)}, validate_args=False)
    if family not in ("uniform", "beta") and ("high" in bounds or low > (-math.inf if family == "student" else 0)):
        raise InputError(f"NumPyro cannot cut {text!r} off at {low:g} and {high:g}; give the text itself as the prior")
    return DISTRIBUTIONS[family](*numbers, validate_args=False)


def form_of_distribution(prior: Any) -> Form | None:
    if not isinstance(prior, dist.Distribution):
        raise InputError(f"a prior must be text such as 'normal:0,1' or a NumPyro distribution, got {prior!r}")
    if is_traced(prior):
        return None
    if type(prior) is dist.Normal:
        return Form("normal", (prior.loc, prior.scale))
    if type(prior) is dist.Uniform:
        return Form("uniform", (prior.low, prior.high))
    if type(prior) is dist.Beta:
        return Form("beta", (prior.concentration1, prior.concentration0, 0, 1))
    if type(prior) is StretchedBeta:
        beta, bounds = prior.base_dist, prior.support
        return Form("beta", (beta.concentration1, beta.concentration0, bounds.lower_bound, bounds.upper_bound))
    return None


@jax.tree_util.register_static
@dataclass(frozen=True)
class NumPyroBlock:
    """A distribution of each of `size` parameters, or of all. Compiled programs hold it as a constant."""

    distribution: Any
    size: int

    def __post_init__(self) -> None:
        name, shape = type(self.distribution).__name__, self.distribution.shape()
        if _base_and_transform(self.distribution)[0].support.is_discrete:
            raise InputError(f"the prior {name} is discrete, and parameters are continuous")
        if shape not in ((), (self.size,)):
            raise InputError(f"the prior {name} has the shape {shape}, for {self.size} parameters")

    def log_prob(self, values: Lanes) -> PerLane:
        base, transform = self._parts()

        def one(values: Float[Array, " size"]) -> Float[Array, ""]:
            x = transform.inv(values)
            # Some distributions' `log_prob` is finite outside their support.
            inside = jnp.all(base.support(x)) & jnp.isfinite(x).all()
            x = jnp.where(inside, x, base.support.feasible_like(x))
            return jnp.where(inside, _log_prob(base, transform, x), -jnp.inf)

        return jax.vmap(one, 1)(values)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        base, transform = self._parts()
        bijection = ComposeTransform([dist.biject_to(base.support), transform])
        (used,) = bijection.inverse_shape((self.size,))

        def one(free: Float[Array, " size"]) -> Constrained:
            x = bijection.parts[0](free[:used])
            values = transform(x)
            # A simplex needs fewer coordinates than it has values. The spare ones are standard normal.
            log_jacobian = bijection.log_abs_det_jacobian(free[:used], values).sum() - (free[used:] ** 2).sum() / 2
            return Constrained(values, _log_prob(base, transform, x), log_jacobian)

        return jax.vmap(one, 1, Constrained(1, 0, 0))(free)  # type: ignore[arg-type]

    def unconstrain(self, values: Draws) -> Draws:
        with jax.enable_x64(True):
            free = np.nan_to_num(_unconstrain(self, values), posinf=FURTHEST_FREE, neginf=-FURTHEST_FREE)
        return np.hstack([free, np.random.default_rng(0).normal(size=(len(free), self.size - free.shape[1]))])

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        # One compiled program serves all counts.
        batch = int(np.clip(2**20 // self.size, 32, DRAWS_FOR_AN_SD))
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            words = generator.integers(2**32, size=(math.ceil(count / batch), 2), dtype=np.uint32)
            parts = jax.device_get([_sample(self, word, batch) for word in words])
        return PriorDraws(np.concatenate([draws for draws, _ in parts])[:count], parts[0][1], *self.bounds)

    @property
    def is_joint(self) -> bool:
        """Whether each free coordinate may move all its parameters."""
        return bool(self.distribution.event_dim)

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.arange(self.size) * bool(self.distribution.shape())

    @property
    def bounds(self) -> Float[np.ndarray, "2 size"]:
        base, transform = self._parts()
        support = getattr(base.support, "base_constraint", base.support)
        ends = np.empty((2, self.size))
        ends[0], ends[1] = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
        if isinstance(transform, IdentityTransform):
            return ends
        if transform.domain.event_dim == 0:
            with jax.enable_x64(True), jax.ensure_compile_time_eval():
                ends = np.sort(transform(ends), axis=0)
            if not np.isnan(ends).any():
                return ends
        return np.outer([-np.inf, np.inf], np.ones(self.size))

    def _parts(self) -> tuple[Any, Transform]:
        return _base_and_transform(in_precision(self.distribution))


def _base_and_transform(distribution: Any) -> tuple[Any, Transform]:
    """A transformed distribution reports its last transform's codomain as its support, which may be wrong."""
    inner = distribution
    while isinstance(inner, dist.ExpandedDistribution | dist.Independent):
        inner = inner.base_dist
    if type(inner) is dist.TransformedDistribution:
        return inner.base_dist, ComposeTransform(inner.transforms)
    return distribution, IdentityTransform()


def _log_prob(base: Any, transform: Transform, x: Float[Array, " size"]) -> Float[Array, ""]:
    return base.log_prob(x).sum() - transform.log_abs_det_jacobian(x, transform(x)).sum()


# These run for milliseconds, so optimising them would cost more than it saves.
_quickly_compiled = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@_quickly_compiled
def _unconstrain(block: NumPyroBlock, values: Array) -> Float[Array, "draws used"]:
    base, transform = block._parts()
    return dist.biject_to(base.support).inv(transform.inv(values))


@functools.partial(_quickly_compiled, static_argnames="count")
def _sample(block: NumPyroBlock, words: Array, count: int) -> tuple[Float[Array, "count size"], Float[Array, " size"]]:
    distribution = in_precision(block.distribution)
    key: PRNGKeyArray = jax.random.wrap_key_data(words, impl="threefry2x32")
    try:
        draws = distribution.sample(key, (count,) if distribution.shape() else (count, block.size))
    except NotImplementedError:
        raise InputError(f"the prior {type(distribution).__name__} is improper or cannot be drawn from") from None
    try:
        sd = jnp.sqrt(distribution.variance)
    except NotImplementedError:
        sd = draws.std(axis=0)
    return draws, jnp.broadcast_to(jnp.asarray(sd, float), (block.size,))


def distribution_digest(distribution: Any) -> str:
    """From its density at fixed points and its numbers, which are sorted because NumPyro promises no order."""
    block = NumPyroBlock(distribution, math.prod(distribution.shape()))
    with jax.enable_x64(True):
        log_priors = _quickly_compiled(NumPyroBlock.constrain)(block, probes(block.size).T, None).log_prior
    numbers = sorted(jax.tree.leaves(distribution), key=lambda leaf: (np.shape(leaf), np.ravel(leaf).tolist()))
    return digest(rounded(log_priors), *map(rounded, numbers))
