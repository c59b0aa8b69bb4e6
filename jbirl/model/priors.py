"""Priors: their text form, and the joint prior that maps a sampler's free coordinates to parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray

from jbirl.errors import InputError
from jbirl.labels import Labels, as_label
from jbirl.tracing import pytree, static

OnePrior: TypeAlias = str | dist.Distribution
PriorLike: TypeAlias = OnePrior | Mapping[Any, OnePrior]
"""One prior for every parameter, or a mapping from names to priors in which the key `None` covers the rest."""

FORMS = {"normal": "normal:MEAN,SD", "uniform": "uniform:LOW,HIGH", "beta": "beta:A,B,LOW,HIGH"}
NORMAL_IQR = 1.349


class StretchedBeta(dist.TransformedDistribution):
    """Beta(a, b) stretched over [low, high]."""

    def __init__(self, a: float, b: float, low: float, high: float, *, validate_args: bool | None = None) -> None:
        stretch = dist.transforms.AffineTransform(low, high - low, domain=dist.constraints.unit_interval)
        super().__init__(dist.Beta(a, b, validate_args=validate_args), stretch, validate_args=validate_args)

    @property
    def support(self) -> dist.constraints.Constraint:
        stretch: Any = self.transforms[0]
        return dist.constraints.interval(stretch.loc, stretch.loc + stretch.scale)

    @property
    def variance(self) -> Array:
        stretch: Any = self.transforms[0]
        return self.base_dist.variance * stretch.scale**2


def parse_prior(text: str, *, low: float = -math.inf, high: float = math.inf) -> dist.Distribution:
    """The distribution that `text` names. A normal is cut off at `low` and `high`; the others must lie within them."""

    def refuse(cause: str) -> InputError:
        return InputError(f"malformed prior {text!r}: {cause}")

    family, _, arguments = (part.strip() for part in text.lower().partition(":"))
    if family not in FORMS:
        raise refuse(f"expected one of {', '.join(FORMS.values())}")
    try:
        numbers = [float(argument) for argument in arguments.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != FORMS[family].count(",") + 1 or not all(map(math.isfinite, numbers)):
        raise refuse(f"expected {FORMS[family]} with a finite number in each place")

    # The numbers are checked here; NumPyro's own checks would each compile a program.
    if family == "normal":
        if numbers[1] <= 0:
            raise refuse("SD must be above 0")
        if low == -math.inf:
            return dist.Normal(*numbers, validate_args=False)
        return dist.TruncatedNormal(*numbers, low=low, high=None if high == math.inf else high, validate_args=False)
    if numbers[-2] >= numbers[-1]:
        raise refuse("LOW must be below HIGH")
    if numbers[-2] < low or numbers[-1] > high:
        raise refuse(f"LOW and HIGH must lie within [{low:g}, {high:g}]")
    if family == "uniform":
        return dist.Uniform(*numbers, validate_args=False)
    if min(numbers[:2]) <= 0:
        raise refuse("A and B must be above 0")
    return StretchedBeta(*numbers, validate_args=False)


def _distribution(prior: OnePrior) -> dist.Distribution:
    if isinstance(prior, str):
        return parse_prior(prior)
    if not isinstance(prior, dist.Distribution):
        raise InputError(f"a prior must be text such as 'normal:0,1' or a NumPyro distribution, got {prior!r}")
    return prior


def describe_prior(prior: PriorLike) -> str:
    if isinstance(prior, Mapping):
        named = [f"{name}={describe_prior(one)}" for name, one in prior.items() if name is not None]
        return "; ".join(([describe_prior(prior[None])] if None in prior else []) + named)
    return as_text(prior) or type(prior).__name__


def as_text(prior: OnePrior) -> str | None:
    """The text form of a prior, or None for a distribution that has none."""
    if isinstance(prior, str):
        family, _, arguments = prior.lower().partition(":")
        return _text(family.strip(), *map(float, arguments.split(",")))
    if prior.batch_shape or prior.event_shape:
        return None
    if type(prior) is dist.Normal:
        return _text("normal", prior.loc, prior.scale)
    if type(prior) is dist.Uniform:
        return _text("uniform", prior.low, prior.high)
    if type(prior) is dist.Beta:
        return _text("beta", prior.concentration1, prior.concentration0, 0, 1)
    return None


def _text(family: str, *numbers: Any) -> str:
    return f"{family}:" + ",".join(repr(float(number)).removesuffix(".0") for number in numbers)


def portable(prior: PriorLike) -> str | dict[str | None, str] | None:
    """The prior as text that can be saved, or None if some part of it is a custom distribution."""
    if not isinstance(prior, Mapping):
        return as_text(prior)
    texts = {None if name is None else as_label(name): as_text(one) or "" for name, one in prior.items()}
    return texts if all(texts.values()) else None


class PriorSurvey(NamedTuple):
    """Draws from a prior, in free coordinates and as parameters, and each parameter's sd and bounds."""

    positions: Float[np.ndarray, "draws free"]
    draws: Float[np.ndarray, "draws parameters"]
    sd: Float[np.ndarray, " parameters"]
    low: Float[np.ndarray, " parameters"]
    high: Float[np.ndarray, " parameters"]

    @property
    def spread(self) -> Float[np.ndarray, " free"]:
        return quartile_sd(self.positions)


def quartile_sd(draws: Float[np.ndarray, "draws size"]) -> Float[np.ndarray, " size"]:
    """An sd from the quartiles, which even a heavy-tailed prior has."""
    return np.diff(np.quantile(draws[:256], [0.25, 0.75], axis=0), axis=0)[0] / NORMAL_IQR


@pytree
class Block:
    """Some of the parameters and their distribution: one that each follows, or one over them all."""

    # The distribution's numbers, sorted. NumPyro's own order follows string hashes, and so differs between
    # processes, which must agree on it to share a run, a fingerprint or the compilation cache.
    numbers: tuple[Any, ...]
    places: tuple[int, ...] = static()
    structure: Any = static()
    indices: range | tuple[int, ...] = static()

    @staticmethod
    def of(prior: OnePrior, indices: range | tuple[int, ...]) -> Block:
        distribution = _distribution(prior)
        name, shape = type(distribution).__name__, distribution.shape()
        if distribution.support.is_discrete:
            raise InputError(f"the prior {name} is discrete, and parameters are continuous")
        if shape not in ((), (len(indices),)):
            raise InputError(f"the prior {name} has the shape {shape}, for {len(indices)} parameters")
        leaves, structure = jax.tree.flatten(distribution)
        order = sorted(range(len(leaves)), key=lambda i: (np.shape(leaves[i]), np.ravel(leaves[i]).tolist()))
        return Block(tuple(leaves[i] for i in order), tuple(np.argsort(order).tolist()), structure, indices)

    @property
    def distribution(self) -> dist.Distribution:
        return jax.tree.unflatten(self.structure, [self.numbers[place] for place in self.places])

    @property
    def bijection(self) -> dist.transforms.Transform:
        return dist.biject_to(self.distribution.support)

    @property
    def free_size(self) -> int:
        return self.bijection.inverse_shape((len(self.indices),))[0]

    def log_prob_at(self, free: Float[Array, " free"], values: Float[Array, " values"]) -> Float[Array, ""]:
        """A Beta's comes from the logits: with A or B below 1, much of its mass lies where values round to a bound."""
        beta, width = self.distribution, 1.0
        if isinstance(beta, StretchedBeta):
            beta, width = beta.base_dist, beta.support.upper_bound - beta.support.lower_bound
        if type(beta) is not dist.Beta:
            return self.distribution.log_prob(values).sum()
        a, b = beta.concentration1, beta.concentration0
        shape = (a - 1) * jax.nn.log_sigmoid(free) + (b - 1) * jax.nn.log_sigmoid(-free)
        return (shape - jax.scipy.special.betaln(a, b) - jnp.log(width)).sum()

    def survey(self, key: PRNGKeyArray, count: int) -> tuple[Array, ...]:
        shape = (len(self.indices),)
        distribution = self.distribution
        try:
            draws = distribution.sample(key, (count,) if distribution.shape() else (count, *shape))
        except NotImplementedError:
            raise InputError(f"the prior {type(distribution).__name__} is improper or cannot be drawn from") from None
        try:
            sd = jnp.sqrt(distribution.variance)
        except NotImplementedError:
            sd = draws.std(axis=0)
        support = getattr(distribution.support, "base_constraint", distribution.support)
        facts = sd, getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)
        # A draw can round to a bound, whose free coordinate is infinite.
        return (
            jnp.nan_to_num(self.bijection.inv(draws), posinf=40.0, neginf=-40.0),
            draws,
            *(jnp.broadcast_to(jnp.asarray(x, float), shape) for x in facts),
        )


@pytree
class Prior:
    """Independent blocks that together cover every parameter once."""

    blocks: tuple[Block, ...]

    @staticmethod
    def over(names: Labels, prior: PriorLike) -> Prior:
        if not isinstance(prior, Mapping):
            return Prior((Block.of(prior, range(len(names))),))
        named: dict[int, OnePrior] = {}
        for name, one in prior.items():
            if name is not None:
                if as_label(name) not in names.positions:
                    raise InputError(f"a prior is given for an {names.unknown(as_label(name), 'parameter')}")
                named[names.positions[as_label(name)]] = one
        for one in prior.values():
            _distribution(one)
        # Priors of the same text share a block: it shortens the compiled program, and a saved run groups them alike.
        groups: dict[str | int, tuple[OnePrior, list[int]]] = {}
        for index, name in enumerate(names):
            chosen = named.get(index, prior.get(None))
            if chosen is None:
                raise InputError(f"parameter {name!r} has no prior")
            same = as_text(chosen) or (index if index in named else -1)
            groups.setdefault(same, (chosen, []))[1].append(index)
        return Prior(tuple(Block.of(chosen, tuple(indices)) for chosen, indices in groups.values()))

    def extended(self, distribution: dist.Distribution) -> Prior:
        """This prior with one more parameter at the end."""
        size = sum(len(block.indices) for block in self.blocks)
        return Prior((*self.blocks, Block.of(distribution, (size,))))

    def _in_order(self, parts: list[Array]) -> Array:
        """Join the blocks' last axes, and sort them into the order of the parameters."""
        joined = jnp.concatenate(parts, axis=-1)
        order = np.argsort(np.concatenate([block.indices for block in self.blocks]))
        return joined if (np.diff(order) > 0).all() else joined[..., order]

    def log_prob(self, theta: Float[Array, " parameters"]) -> Float[Array, ""]:
        total = jnp.zeros(())
        for block in self.blocks:
            values = theta[np.asarray(block.indices)]
            # `Uniform.log_prob` is finite outside its support.
            inside = jnp.all(block.distribution.support(values))
            safe = jnp.where(inside, values, block.distribution.support.feasible_like(values))
            total += jnp.where(inside, block.distribution.log_prob(safe).sum(), -jnp.inf)
        return total

    def constrain(
        self, position: Float[Array, " free"]
    ) -> tuple[Float[Array, " parameters"], Float[Array, ""], Float[Array, ""]]:
        """The parameters at a sampler's position, their log prior, and the log Jacobian of the map."""
        parts, log_prior, log_jacobian, start = [], jnp.zeros(()), jnp.zeros(()), 0
        for block in self.blocks:
            bijection, size = block.bijection, block.free_size
            free = position[start : start + size]
            parts.append(bijection(free))
            log_prior += block.log_prob_at(free, parts[-1])
            log_jacobian += bijection.log_abs_det_jacobian(free, parts[-1]).sum()
            start += size
        return self._in_order(parts), log_prior, log_jacobian

    def survey(self, key: PRNGKeyArray, count: int) -> PriorSurvey:
        keys = [key] if len(self.blocks) == 1 else jax.random.split(key, len(self.blocks))
        positions, *rest = zip(
            *(block.survey(k, count) for block, k in zip(self.blocks, keys, strict=True)), strict=True
        )
        fields: list[Any] = [
            jnp.concatenate(positions, axis=-1),
            *(self._in_order(list(parts)) for parts in rest),
        ]
        return PriorSurvey(*fields)
