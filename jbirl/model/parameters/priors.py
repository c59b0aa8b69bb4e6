"""The joint prior: independent blocks, each with a map from free coordinates to its parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.sparse import add_up
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.model.parameters.prior_text import Form, OnePrior, PriorLike, form_of, parse_form

NORMAL_IQR = 1.349
# A draw can round to a bound, whose free coordinate is infinite.
FURTHEST_FREE = 40.0

Lanes = Float[Array, "size lanes"]
PerLane = Float[Array, " lanes"]
Draws = Float[np.ndarray, "draws size"]
Vector = Float[AnyArray, " size"]


class Constrained(NamedTuple):
    values: Lanes
    log_prior: PerLane
    log_jacobian: PerLane


class PriorDraws(NamedTuple):
    """Draws from a prior, and each parameter's sd and bounds."""

    draws: Draws
    sd: Float[np.ndarray, " size"]
    low: Float[np.ndarray, " size"]
    high: Float[np.ndarray, " size"]


class Block(Protocol):
    """The prior of some of the parameters, with as many free coordinates."""

    def log_prob(self, values: Lanes) -> PerLane: ...

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        """With a `blur`, the log prior may be smoothed over that distance, for the sake of a gradient."""

    def unconstrain(self, values: Draws) -> Draws: ...

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws: ...

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        """A number from 0 that is the same for parameters of one distribution."""


@pytree
class Normal:
    mean: Vector
    sd: Vector

    def log_terms(self, values: Lanes) -> Lanes:
        """Each parameter's log density, up to a constant."""
        return -(((values - self.mean[:, None]) / self.sd[:, None]) ** 2) / 2

    def log_prob(self, values: Lanes) -> PerLane:
        return self.log_terms(values).sum(0) - jnp.log(self.sd * math.sqrt(2 * math.pi)).sum()

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        return Constrained(free, self.log_prob(free), jnp.zeros_like(free[0]))

    def unconstrain(self, values: Draws) -> Draws:
        return values

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        draws, unbounded = generator.normal(self.mean, self.sd, (count, len(self.sd))), np.full(len(self.sd), np.inf)
        return PriorDraws(draws, np.asarray(self.sd), -unbounded, unbounded)

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.unique([self.mean, self.sd], axis=1, return_inverse=True)[1].ravel()


@pytree
class Beta:
    """Beta(a, b) stretched over [low, high], which includes the uniform. Its free coordinates are logits."""

    a: Vector
    b: Vector
    low: Vector
    high: Vector
    log_normaliser: Float[AnyArray, ""]

    @staticmethod
    def of(a: np.ndarray, b: np.ndarray, low: np.ndarray, high: np.ndarray) -> Beta:
        log_gamma = np.vectorize(math.lgamma)
        log_beta = log_gamma(a) + log_gamma(b) - log_gamma(a + b)
        return Beta(a, b, low, high, (log_beta + (a + b - 1) * np.log(high - low)).sum())

    def log_prob_at(self, log_above: Lanes, log_below: Lanes) -> PerLane:
        """From the logs of the distances to the bounds: with a or b below 1, much mass lies where values round."""
        return ((self.a[:, None] - 1) * log_above + (self.b[:, None] - 1) * log_below).sum(0) - self.log_normaliser

    def log_terms(self, values: Lanes) -> Lanes:
        above, below = values - self.low[:, None], self.high[:, None] - values
        inside = (above >= 0) & (below >= 0)
        log_above = jnp.log(jnp.where(inside & (self.a[:, None] != 1), above, 1))
        log_below = jnp.log(jnp.where(inside & (self.b[:, None] != 1), below, 1))
        return jnp.where(inside, (self.a[:, None] - 1) * log_above + (self.b[:, None] - 1) * log_below, -jnp.inf)

    def log_prob(self, values: Lanes) -> PerLane:
        return self.log_terms(values).sum(0) - self.log_normaliser

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        width = (self.high - self.low)[:, None]
        log_above, log_below = jnp.log(width) + jax.nn.log_sigmoid(free), jnp.log(width) + jax.nn.log_sigmoid(-free)
        values = jnp.where(free < 0, self.low[:, None] + jnp.exp(log_above), self.high[:, None] - jnp.exp(log_below))
        log_jacobian = (log_above + log_below - jnp.log(width)).sum(0)
        return Constrained(values, self.log_prob_at(log_above, log_below), log_jacobian)

    def unconstrain(self, values: Draws) -> Draws:
        with np.errstate(divide="ignore"):
            logits = np.log(np.maximum(values - self.low, 0)) - np.log(np.maximum(self.high - values, 0))
        return np.clip(logits, -FURTHEST_FREE, FURTHEST_FREE)

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        a, b, low, high = map(np.asarray, (self.a, self.b, self.low, self.high))
        sd = (high - low) * np.sqrt(a * b / (a + b + 1)) / (a + b)
        return PriorDraws(low + (high - low) * generator.beta(a, b, (count, len(a))), sd, low, high)

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.unique([self.a, self.b, self.low, self.high], axis=1, return_inverse=True)[1].ravel()


def block_of(prior: OnePrior, size: int) -> Block:
    form = form_of(prior)
    if form is None:
        from jbirl.model.parameters.numpyro_priors import NumPyroBlock

        return NumPyroBlock(prior, size)
    if (shape := np.broadcast_shapes(*map(np.shape, form.numbers))) not in ((), (size,)):
        raise InputError(f"the prior {type(prior).__name__} has the shape {shape}, for {size} parameters")
    if not all(np.isfinite(number).all() for number in form.numbers):
        raise InputError(f"the prior {type(prior).__name__} is improper: its numbers must be finite")
    return _block_of_forms([form], [size])


def bounded_block(name: str, prior: OnePrior, high: float, low: float = 0.0) -> Block:
    """Of one parameter that must lie between `low` and `high`. Text that states no bounds is cut off there."""
    if isinstance(prior, str) and (form := parse_form(prior, low, high)).family != "normal":
        return _block_of_forms([form], [1], low, high)
    from jbirl.model.parameters.numpyro_priors import NumPyroBlock, parse_prior

    distribution = parse_prior(prior, low=low, high=high) if isinstance(prior, str) else prior
    lowest, highest = NumPyroBlock(distribution, 1).bounds
    if lowest[0] < low or highest[0] > high:
        raise InputError(f"the prior of {name} must lie within [{low:g}, {high:g}]")
    return block_of(distribution, 1)


def _block_of_forms(forms: Sequence[Form], sizes: Sequence[int], *bounds: float) -> Block:
    rows = [(1, 1, *form.numbers) if form.family == "uniform" else form.numbers for form in forms]
    columns = [
        np.concatenate([np.full(size, number, float) for number, size in zip(numbers, sizes, strict=True)])
        for numbers in zip(*rows, strict=True)
    ]
    if (family := forms[0].family) in ("normal", "uniform", "beta"):
        return Normal(*columns) if family == "normal" else Beta.of(*columns)
    if family == "halfnormal" and (not bounds or (bounds[0] <= 0 and bounds[1] == math.inf)):
        from jbirl.model.parameters.scales import Scales

        return Scales(*columns)
    from jbirl.model.parameters.families import Family

    return Family.of(family, columns, *bounds)


@pytree
class JointPrior:
    """Blocks that together cover every parameter once. Free coordinates are in the parameters' order."""

    blocks: tuple[Block, ...]
    indices: tuple[range | tuple[int, ...], ...] = static()

    @staticmethod
    def over(names: Labels, prior: PriorLike) -> JointPrior:
        priors = prior if isinstance(prior, Mapping) else {None: prior}
        if priors.keys() == {None}:
            return JointPrior.of(block_of(priors[None], len(names)), len(names)) if names else JointPrior((), ())
        named = {names.position(name, "parameter"): one for name, one in priors.items() if name is not None}
        rest = [index for index in range(len(names)) if index not in named]
        if rest and None not in priors:
            raise InputError(f"parameter {names[rest[0]]!r} has no prior")
        parts = [(one, [index]) for index, one in sorted(named.items())] + ([(priors[None], rest)] if rest else [])
        blocks, indices = [], []
        # Priors of one family share a block, which keeps the compiled program short.
        families: dict[str, list[tuple[Any, list[int]]]] = {}
        for one, covered in parts:
            block = block_of(one, len(covered))
            if (form := form_of(one)) is not None:
                families.setdefault(form.family.replace("uniform", "beta"), []).append((form, covered))
            else:
                blocks.append(block)
                indices.append(covered)
        for members in families.values():
            blocks.append(_block_of_forms([form for form, _ in members], [len(covered) for _, covered in members]))
            indices.append([index for _, covered in members for index in covered])
        return JointPrior(tuple(blocks), tuple(map(compact, indices)))

    @property
    def size(self) -> int:
        return sum(map(len, self.indices))

    @staticmethod
    def of(block: Block, size: int = 1) -> JointPrior:
        return JointPrior((block,), (range(size),))

    def extended(self, later: JointPrior) -> JointPrior:
        """This prior's parameters, and then those of another."""
        moved = (compact((self.size + np.array(covered, int)).tolist()) for covered in later.indices)
        return JointPrior((*self.blocks, *later.blocks), (*self.indices, *moved))

    def log_prob(self, theta: Lanes) -> PerLane:
        return add_up([block.log_prob(theta[rows]) for block, rows in self._rows()] or [theta.sum(0)])

    def log_terms(self, theta: Lanes) -> Lanes:
        """If each block has them."""
        return jnp.concatenate([block.log_terms(theta[rows]) for block, rows in self._rows()])[self._order()]  # type: ignore[attr-defined]

    def constrain(self, free: Lanes, blur: Lanes | None = None) -> Constrained:
        if not self.blocks:
            return Constrained(free, free.sum(0), free.sum(0))
        parts = [block.constrain(free[rows], None if blur is None else blur[rows]) for block, rows in self._rows()]
        values, log_priors, log_jacobians = zip(*parts, strict=True)
        return Constrained(jnp.concatenate(values)[self._order()], add_up(log_priors), add_up(log_jacobians))

    def unconstrain(self, theta: Draws) -> Draws:
        parts = [block.unconstrain(theta[:, rows].astype(float)) for block, rows in self._rows()]
        return self.joined(parts) if parts else theta

    def sample(self, seed: Sequence[int], count: int) -> PriorDraws:
        if not self.blocks:
            return PriorDraws(np.zeros((count, 0)), *np.zeros((3, 0)))
        generator = np.random.default_rng(list(seed))
        return PriorDraws(
            *map(self.joined, zip(*(block.sample(generator, count) for block in self.blocks), strict=True))
        )

    def survey(self) -> PriorDraws:
        """Always the same draws, and enough of them to tell each parameter's scale."""
        return self.sample([0], int(np.clip(2**17 // self.size, 32, 512)))

    def interval(self, share: float) -> Float[np.ndarray, "2 size"]:
        """Each parameter's central interval, from draws."""
        draws = self.sample([0], int(np.clip(2**18 // self.size, 32, 4096))).draws
        ends, levels = np.empty((2, self.size)), [(1 - share) / 2, (1 + share) / 2]
        for block, covered in zip(self.blocks, map(np.array, self.indices), strict=True):
            # Parameters that share a distribution pool their draws, or noise would set their intervals apart.
            kinds = block.kinds
            for kind in range(kinds.max() + 1):
                ends[:, covered[kinds == kind]] = np.quantile(draws[:, covered[kinds == kind]], levels)[:, None]
        return ends

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """An array for each block, joined on the last axis in the parameters' order."""
        return np.concatenate(parts, axis=-1)[..., self._order()]

    def _rows(self) -> list[tuple[Block, Any]]:
        return [(block, _selector(covered)) for block, covered in zip(self.blocks, self.indices, strict=True)]

    def _order(self) -> Any:
        return _selector(compact(np.argsort(np.concatenate(self.indices)).tolist()))


def compact(indices: list[int]) -> range | tuple[int, ...]:
    run = range(indices[0], indices[0] + len(indices))
    return run if indices == list(run) else tuple(indices)


def _selector(indices: range | tuple[int, ...]) -> Any:
    return slice(indices.start, indices.stop) if isinstance(indices, range) else np.array(indices)


def quartile_sd(draws: Draws) -> Float[np.ndarray, " size"]:
    """An sd from the quartiles, which even a heavy-tailed prior has."""
    ordered = np.sort(draws, axis=0)
    return (ordered[3 * len(draws) // 4] - ordered[len(draws) // 4]) / NORMAL_IQR
