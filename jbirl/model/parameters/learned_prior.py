"""A prior over the reward's weights that has parameters of its own, which are inferred with them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, ScalarLike

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.tracing import in_precision, pytree, static
from jbirl.model.parameters.declared import Parametric
from jbirl.model.parameters.prior_text import is_prior
from jbirl.model.parameters.priors import Constrained, Draws, JointPrior, Lanes, PerLane, PriorDraws, quartile_sd

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

DRAWS_AT_A_TIME = 256


class Prior(Parametric):
    """A prior that learns. Declare its `Parameter`s, write `distribution`, and give an instance as `prior=`.

    It covers all of the reward's parameters that have no prior or number of their own.
    """

    def distribution(self, names: Labels) -> Distribution:
        """The NumPyro distribution of each of the weights with these names, or of all of them jointly."""
        raise NotImplementedError


@pytree
class LearnedBlock:
    """The weights, and then the prior's inferred parameters.

    Where the distribution has a location and a scale, a weight's free coordinate is its standardised value.
    """

    is_joint: ClassVar[bool] = True

    hyperprior: JointPrior
    fixed: dict[str, ScalarLike]
    form: Prior = static()
    names: Labels = static()
    inferred: tuple[str, ...] = static()

    @staticmethod
    def of(prior: Prior, names: Labels) -> LearnedBlock:
        inferred, hyperprior = tuple(name for name, one in prior.settings.items() if is_prior(one)), JointPrior((), ())
        for name in inferred:
            hyperprior = hyperprior.extended(JointPrior.of(prior.declared[name].block(name, prior.settings[name])))
        fixed: Any = {name: float(one) for name, one in prior.settings.items() if name not in inferred}
        block = LearnedBlock(hyperprior, fixed, prior.form, names, inferred)
        jax.eval_shape(lambda hyper: block._distribution(hyper).batch_shape, np.zeros(len(inferred)))
        return block

    def log_prob(self, values: Lanes) -> PerLane:
        def of_weights(weights: Array, hyper: Array) -> Array:
            distribution = self._distribution(hyper)
            return jnp.where(distribution.support(weights).all(), distribution.log_prob(weights), -jnp.inf)

        weights, hyper = jnp.split(values, [len(self.names)])
        of_hyper = self.hyperprior.log_prob(hyper)
        return jnp.where(of_hyper > -jnp.inf, of_hyper + jax.vmap(of_weights, 1)(weights, hyper), -jnp.inf)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        def of_weights(standard: Array, hyper: Array) -> tuple[Array, Array, Array]:
            distribution = self._distribution(hyper)
            weights = (transform := _transform_to(distribution))(standard)
            return weights, distribution.log_prob(weights), transform.log_abs_det_jacobian(standard, weights).sum()

        standard, of_hyper = jnp.split(free, [len(self.names)])
        hyper = self.hyperprior.constrain(of_hyper)
        weights, log_prior, log_jacobian = jax.vmap(of_weights, 1, (1, 0, 0))(standard, hyper.values)
        values = jnp.concatenate([weights, hyper.values])
        return Constrained(values, log_prior + hyper.log_prior, log_jacobian + hyper.log_jacobian)

    def unconstrain(self, values: Draws) -> Draws:
        weights, hyper = np.split(values, [len(self.names)], axis=1)
        with jax.enable_x64(True):
            return np.hstack([_standardised(in_precision(self), weights, hyper), self.hyperprior.unconstrain(hyper)])

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        batches = -(-count // DRAWS_AT_A_TIME)
        hyper = self.hyperprior.sample(generator.integers(2**32, size=2).tolist(), batches * DRAWS_AT_A_TIME)
        words = generator.integers(2**32, size=(batches, DRAWS_AT_A_TIME, 2), dtype=np.uint32)
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            parts = map(functools.partial(_drawn, in_precision(self)), words, np.split(hyper.draws, batches))
            weights, low, high = map(np.concatenate, zip(*jax.device_get(list(parts)), strict=True))
        own = weights, quartile_sd(weights), low.min(axis=0), high.max(axis=0)
        joined = PriorDraws(*(np.concatenate(both, axis=-1) for both in zip(own, hyper, strict=True)))
        return joined._replace(draws=joined.draws[:count])

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.arange(len(self.names) + len(self.inferred))

    def _distribution(self, hyper: Float[Array, " inferred"]) -> Any:
        """Of all the weights, as one event."""
        given = self.form.at(self.fixed | dict(zip(self.inferred, hyper, strict=True))).distribution(self.names)
        if not hasattr(given, "log_prob") or given.shape() not in ((), (len(self.names),)) or given.is_discrete:
            raise InputError(
                f"{self.form.name}.distribution must give a continuous NumPyro distribution of one weight, or of all "
                f"{len(self.names):,}"
            )
        return given if given.event_dim else given.expand((len(self.names),)).to_event(1)


def _transform_to(distribution: Any) -> Any:
    import numpyro.distributions as dist

    inner = distribution
    while isinstance(inner, dist.Independent | dist.ExpandedDistribution):
        inner = inner.base_dist
    if isinstance(inner, dist.MultivariateNormal):
        return dist.transforms.LowerCholeskyAffine(inner.loc, inner.scale_tril)
    if inner.support is dist.constraints.real and hasattr(inner, "loc") and hasattr(inner, "scale"):
        return dist.transforms.AffineTransform(inner.loc, inner.scale)
    return dist.biject_to(distribution.support)


@jax.jit
def _standardised(block: LearnedBlock, weights: Array, hyper: Array) -> Float[Array, "draws weights"]:
    return jax.vmap(lambda weights, hyper: _transform_to(block._distribution(hyper)).inv(weights))(weights, hyper)


@jax.jit
def _drawn(block: LearnedBlock, words: Array, hyper: Array) -> tuple[Array, ...]:
    """Weights, and their lower and upper bounds."""

    def one(words: Array, hyper: Array) -> tuple[Array, ...]:
        distribution = block._distribution(hyper)
        weights = distribution.sample(jax.random.wrap_key_data(words, impl="threefry2x32"))
        support = getattr(distribution.support, "base_constraint", distribution.support)
        ends = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
        return weights, *(jnp.broadcast_to(end, weights.shape) for end in ends)

    return jax.vmap(one)(words, hyper)
