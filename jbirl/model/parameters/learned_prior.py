"""A prior over the reward's weights that has parameters of its own, which are inferred with them."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, ScalarLike

from jbirl.core.digest import digest, rounded
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.tracing import AnyArray, in_precision, pytree, static
from jbirl.model.parameters.declared import Parameter, Parametric, describe_setting
from jbirl.model.parameters.inputs import Inputs
from jbirl.model.parameters.prior_text import is_prior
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

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

MAX_BATCH, NUMBERS_A_BATCH = 64, 2**21
DRAWS_FOR_AN_SD = 4096

Hyper = Float[Array, " inferred"]
# For programs that run for a moment, which optimising would cost more than it saves.
quickly_compiled = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})


class Prior(Parametric):
    """A prior that learns. Declare its `Parameter`s, write `distribution`, and give an instance as `prior=`.

    It covers all of the reward's parameters that have no prior or number of their own.

    One that `reads_inputs` is of a reward for each state. The states' features, or without them the layout, then have
    no weights, and `self.inputs` has a row of them for each name, with each column standardised. A parameter that is
    named in `by_input` is a vector, with an entry `NAME(COLUMN)` for each column.
    """

    reads_inputs: ClassVar[bool] = False
    by_input: ClassVar[tuple[str, ...]] = ()

    inputs: Float[Array, "names columns"]
    source: Inputs | None = None
    """Where the inputs come from, once a problem has found them."""
    text: str | None = None
    """Of a built-in one, such as `shrink:1`."""

    def distribution(self, names: Labels) -> Distribution:
        """The NumPyro distribution of each of the weights with these names, or of all of them jointly."""
        raise InputError(f"the prior {self.name} needs a method `distribution`")

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy whose parameters have these numbers or priors unless the user names others."""
        changed = {name: dataclasses.replace(self.declared[name], default=one) for name, one in defaults.items()}
        return self._declaring(self.declared | changed).at(defaults)

    def reading(self, source: Inputs) -> Self:
        declared: dict[str, Parameter] = {}
        settings = {}
        for name, setting in self.settings.items():
            for own in _entries(name, source) if name in self.by_input else [name]:
                declared[own], settings[own] = self.declared[name], setting
        return self._declaring(declared, source=source).at(settings)

    def _declaring(self, declared: dict[str, Parameter], **members: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(members, declared=declared)
        return other

    @property
    def form(self) -> Self:
        other = super().form
        for name in (*self.declared, *self.by_input, "declared", "source", "text"):
            vars(other).pop(name, None)
        return other

    def describe(self) -> str:
        read = f" over {', '.join(self.source.columns)}" if self.source else ""
        named = [
            f"{name} {describe_setting(one)}"
            for name, one in self.settings.items()
            if self.text is None or describe_setting(one) != describe_setting(self.declared[name].default)
        ]
        return ", ".join([(self.text or self.name) + read, *named])

    @property
    def content(self) -> tuple[Any, ...]:
        read = [digest(self.source.states, self.source.columns, rounded(self.source.values))] if self.source else []
        return self.text, *super().content, *read


def _entries(name: str, source: Inputs) -> tuple[str, ...]:
    return tuple(f"{name}({column})" for column in source.columns)


@pytree
class LearnedBlock:
    """The weights, and then the prior's inferred parameters. `targets/centring.py` gives chains better coordinates."""

    is_joint: ClassVar[bool] = True

    hyperprior: JointPrior
    fixed: dict[str, ScalarLike]
    inputs: Float[AnyArray, "names columns"] | None
    form: Prior = static()
    names: Labels = static()
    inferred: tuple[str, ...] = static()
    # The names of the entries of each parameter in `form.by_input`.
    vectors: tuple[tuple[str, ...], ...] = static()
    is_multivariate: bool = static(default=False)

    @staticmethod
    def of(prior: Prior, names: Labels) -> LearnedBlock:
        inferred, hyperprior = tuple(name for name, one in prior.settings.items() if is_prior(one)), JointPrior((), ())
        for name in inferred:
            hyperprior = hyperprior.extended(JointPrior.of(prior.declared[name].block(name, prior.settings[name])))
        fixed: Any = {name: float(one) for name, one in prior.settings.items() if name not in inferred}
        source = prior.source
        inputs = None if source is None else source.standardised(source.of(names))
        vectors = () if source is None else tuple(_entries(name, source) for name in prior.by_input)
        block = LearnedBlock(hyperprior, fixed, inputs, prior.form, names, inferred, vectors)
        return dataclasses.replace(block, is_multivariate=bool(block.read(lambda given: given.event_shape)))

    def distribution(self, hyper: Hyper) -> Any:
        """Of each weight, or of all."""
        values = self.fixed | dict(zip(self.inferred, hyper, strict=True))
        for name, entries in zip(self.form.by_input, self.vectors, strict=True):
            values[name] = jnp.stack([values.pop(entry) for entry in entries])
        prior = copy.copy(self.form)
        vars(prior).update(values, inputs=self.inputs)
        given = prior.distribution(self.names)
        if not hasattr(given, "log_prob") or given.shape() not in ((), (len(self.names),)) or given.is_discrete:
            raise InputError(
                f"{self.form.name}.distribution must give a continuous NumPyro distribution of one weight, or of all "
                f"{len(self.names):,}"
            )
        return given

    def read(self, question: Callable[[Any], Any]) -> Any:
        """Something of the distribution that does not depend on its numbers, such as its type."""
        answers = []
        with jax.enable_x64(True):
            arguments = in_precision((self, np.zeros(len(self.inferred))))
            jax.eval_shape(lambda block, hyper: answers.append(question(block.distribution(hyper))), *arguments)
        return answers[0]

    @property
    def batch(self) -> int:
        """How many draws the host hands to a compiled program at a time. A joint one may need a matrix for each."""
        return int(np.clip(NUMBERS_A_BATCH // len(self.names) ** (1 + self.is_multivariate), 1, MAX_BATCH))

    def in_batches(self, function: Callable[..., Any], shared: Any, *rows: np.ndarray) -> Any:
        """`function(shared, *rows)` in float64, so that one compiled program serves any number of rows."""
        count = len(rows[0])
        batches = np.resize(np.arange(count), (-(-count // self.batch), self.batch))
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            shared = jax.device_put(in_precision(shared))
            parts = [jax.device_get(function(shared, *(one[chosen] for one in rows))) for chosen in batches]
        return jax.tree.map(lambda *part: np.concatenate(part)[:count], *parts)

    def each(self, function: Callable[..., Any], *arrays: Array, axis: int = 0) -> Any:
        """`function` of each draw or lane along `axis`, which stays there in the results.

        A joint distribution takes them in turn. JAX's batched factorisations wait for threads of the pool that they
        run on, so on a CPU two at once can wait for ever.
        """
        if not self.is_multivariate:
            return jax.vmap(function, axis, -axis)(*arrays)
        results = jax.lax.map(lambda rows: function(*rows), [jnp.moveaxis(one, axis, 0) for one in arrays])
        return jax.tree.map(lambda one: jnp.moveaxis(one, 0, -axis), results)

    def log_prob(self, values: Lanes) -> PerLane:
        def of_weights(weights: Array, hyper: Hyper) -> Array:
            given = self.distribution(hyper)
            return jnp.where(given.support(weights).all(), given.log_prob(weights).sum(), -jnp.inf)

        weights, hyper = jnp.split(values, [len(self.names)])
        of_hyper = self.hyperprior.log_prob(hyper)
        return jnp.where(of_hyper > -jnp.inf, of_hyper + self.each(of_weights, weights, hyper, axis=1), -jnp.inf)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        def of_weights(own: Array, hyper: Hyper) -> tuple[Array, Array, Array]:
            given = self.distribution(hyper)
            weights = (bijection := _bijection(given))(own)
            return weights, given.log_prob(weights).sum(), bijection.log_abs_det_jacobian(own, weights).sum()

        own, of_hyper = jnp.split(free, [len(self.names)])
        hyper = self.hyperprior.constrain(of_hyper)
        weights, log_prior, log_jacobian = self.each(of_weights, own, hyper.values, axis=1)
        values = jnp.concatenate([weights, hyper.values])
        return Constrained(values, log_prior + hyper.log_prior, log_jacobian + hyper.log_jacobian)

    def unconstrain(self, values: Draws) -> Draws:
        weights, hyper = np.split(values, [len(self.names)], axis=1)
        own = self.in_batches(_unconstrained, self, weights, hyper)
        own = np.nan_to_num(own, posinf=FURTHEST_FREE, neginf=-FURTHEST_FREE)
        return np.hstack([own, self.hyperprior.unconstrain(hyper)])

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        seed = tuple(generator.integers(2**32, size=2).tolist())
        parts = [_batch_of_draws(self, (*seed, number)) for number in range(-(-max(count, 1) // self.batch))]
        draws, low, high = (np.concatenate(part) for part in zip(*parts, strict=True))
        of_hyper, sd = self.hyperprior.sample([0], 1), self._sd
        own = quartile_sd(draws[:, : len(self.names)]) if sd is None else sd, low.min(axis=0), high.max(axis=0)
        return PriorDraws(draws[:count], *(np.append(*both) for both in zip(own, of_hyper[1:], strict=True)))

    @functools.cached_property
    def _sd(self) -> Float[np.ndarray, " weights"] | None:
        """By the law of total variance. None where the distribution does not state its moments."""
        count = int(np.clip(NUMBERS_A_BATCH // len(self.names), MAX_BATCH, DRAWS_FOR_AN_SD))
        hyper = self.hyperprior.sample([0], count).draws
        try:
            with jax.enable_x64(True), jax.ensure_compile_time_eval():
                mean, variance = jax.device_get(_moments(in_precision(self), hyper))
        except NotImplementedError:
            return None
        sd = np.sqrt(np.nan_to_num(variance.mean(axis=0) + mean.var(axis=0), nan=np.inf, posinf=np.inf))
        return np.broadcast_to(sd, len(self.names))

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        of_weights = np.arange(len(self.names)) * bool(self.read(lambda given: given.shape()))
        return np.append(of_weights, of_weights[-1] + 1 + np.arange(len(self.inferred)))


def _bijection(given: Any) -> Any:
    from numpyro.distributions import biject_to

    return biject_to(given.support)


@quickly_compiled
def _unconstrained(block: LearnedBlock, weights: Array, hyper: Array) -> Float[Array, "draws weights"]:
    return jax.vmap(lambda weights, hyper: _bijection(block.distribution(hyper)).inv(weights))(weights, hyper)


@quickly_compiled
def _moments(block: LearnedBlock, hyper: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda hyper: ((given := block.distribution(hyper)).mean, given.variance))(hyper)


@functools.lru_cache(maxsize=256)
def _batch_of_draws(block: LearnedBlock, seed: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """And the weights' bounds. A fit surveys its prior many times, and each draw may cost a factorisation."""
    hyper = block.hyperprior.sample(seed, block.batch).draws
    words = np.random.default_rng([*seed, 1]).integers(2**32, size=(block.batch, 2), dtype=np.uint32)
    weights, low, high = block.in_batches(_drawn, block, words, hyper)
    return np.hstack([weights, hyper]), low.min(axis=0, keepdims=True), high.max(axis=0, keepdims=True)


@quickly_compiled
def _drawn(block: LearnedBlock, words: Array, hyper: Array) -> tuple[Array, ...]:
    def one(words: Array, hyper: Hyper) -> tuple[Array, ...]:
        given, key = block.distribution(hyper), jax.random.wrap_key_data(words, impl="threefry2x32")
        weights = given.sample(key, () if given.shape() else (len(block.names),))
        support = getattr(given.support, "base_constraint", given.support)
        ends = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
        return weights, *(jnp.broadcast_to(end, weights.shape) for end in ends)

    return block.each(one, words, hyper)
