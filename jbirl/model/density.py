"""The posterior density as a pytree: what a `Problem` hands to compiled code.

It holds no labels, and data only as arrays, so problems of the same shape share their compiled programs.
A `position` is a point in the free coordinates that samplers move in; `theta` is the parameters there.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from jbirl.mdp.kernel import BARRED
from jbirl.model.likelihood import Inputs, Likelihood, Truncation
from jbirl.model.priors import Prior
from jbirl.model.rewards import RewardArray, RewardMap
from jbirl.tracing import AnyArray, pytree, static

Position = Float[Array, " free"]
Theta = Float[Array, " parameters"]
Hint = Float[Array, " states"]
Scalar = Float[Array, ""]


class Behaviour(NamedTuple):
    """What the expert's choices depend on. `lapse` is None for an expert without one."""

    reward: RewardArray
    alpha: Scalar
    lapse: Scalar | None


@pytree
class Density:
    likelihood: Likelihood
    prior: Prior
    reward: RewardMap
    # None for one that is inferred, and for a lapse rate of 0.
    alpha: ScalarLike | None
    lapse: ScalarLike | None
    weights: int = static()
    # Added to the log of the lapse rate: an argument, so that switching lapses off needs no second compilation.
    lapse_offset: ScalarLike = 0.0
    # Set where α is inferred; see `constrain`.
    coupling: Float[AnyArray, " free"] | None = None

    @property
    def has_lapses(self) -> bool:
        inferred = sum(len(block.indices) for block in self.prior.blocks) - self.weights
        return self.lapse is not None or inferred > (self.alpha is None)

    def without_lapses(self) -> Density:
        return dataclasses.replace(self, lapse_offset=BARRED)

    def with_coupling(self, coupling: Float[AnyArray, " free"] | None) -> Density:
        """The same posterior in other coordinates. With None they are the prior's own."""
        return dataclasses.replace(self, coupling=coupling)

    def constrain(self, position: Position) -> tuple[Theta, Scalar, Scalar]:
        """The parameters at a position, their log prior, and the log Jacobian of the map.

        Choices fix α × reward, a curved ridge that narrows as α grows. So with α inferred, weights are held in units
        of 1 / α, where it is straight, except where α is too low for choices to tell anything.
        """
        if self.coupling is None:
            return self.prior.constrain(position)
        alpha = self.prior.constrain(position)[0][self.weights]
        scale = jnp.hypot(1, alpha * self.coupling)
        theta, log_prior, log_jacobian = self.prior.constrain(position / scale)
        return theta, log_prior, log_jacobian - jnp.log(scale).sum()

    def behaviour(self, theta: Theta) -> Behaviour:
        """θ is the reward's weights, then α if it is inferred, then the lapse rate if it is."""
        inferred = [theta[index] for index in range(self.weights, len(theta))]
        alpha = inferred.pop(0) if self.alpha is None else jnp.asarray(self.alpha, theta.dtype)
        lapse = inferred.pop() if inferred else None if self.lapse is None else jnp.asarray(self.lapse, theta.dtype)
        return Behaviour(jnp.asarray(self.reward(theta[: self.weights]), theta.dtype), alpha, lapse)

    def _inputs(self, theta: Theta) -> Inputs:
        reward, alpha, lapse = self.behaviour(theta)
        if self.likelihood.on == "pair":
            reward = jnp.asarray(self.likelihood.kernel.to_slots(reward))
        if lapse is None:
            return Inputs(reward, alpha, None)
        log_lapse = jnp.where(lapse > 0, jnp.log(jnp.where(lapse > 0, lapse, 1)), BARRED)
        return Inputs(reward, alpha, log_lapse + self.lapse_offset)

    def cold_hint(self) -> Hint:
        return jnp.zeros(self.likelihood.kernel.states)

    def log_likelihood(self, theta: Theta, hint: Hint) -> tuple[Scalar, Hint]:
        """Exact and differentiable, less the constant `likelihood.saturated`."""
        return _differentiable(self.likelihood, self._inputs(theta), jax.lax.stop_gradient(hint))

    def log_density(self, position: Position, hint: Hint) -> tuple[Scalar, Hint]:
        """What samplers draw from: exact and differentiable, up to a constant."""
        theta, log_prior, log_jacobian = self.constrain(position)
        log_likelihood, hint = self.log_likelihood(theta, hint)
        return log_likelihood + log_prior + log_jacobian, hint

    def force(self, position: Position, anchor: Hint, truncation: Truncation) -> tuple[Position, Hint]:
        """A cheap stand-in for the gradient of `log_density`. Direct solves are not truncated."""
        if self.likelihood.kernel.solves_directly:
            return jax.grad(self.log_density, has_aux=True)(position, anchor)

        def unpack(position: Position) -> tuple[Inputs, Scalar]:
            theta, log_prior, log_jacobian = self.constrain(position)
            return self._inputs(theta), log_prior + log_jacobian

        (inputs, log_prior), pull_back = jax.vjp(unpack, position)
        gradient, hint = self.likelihood.truncated_gradient(inputs, anchor, truncation)
        return pull_back((gradient, jnp.ones_like(log_prior)))[0], hint


@jax.custom_jvp
def _differentiable(likelihood: Likelihood, inputs: Inputs, hint: Hint) -> tuple[Scalar, Hint]:
    return likelihood.value(inputs, hint)


@_differentiable.defjvp
def _implicit_derivative(primals: Any, tangents: Any) -> tuple[tuple[Scalar, Hint], tuple[Scalar, Hint]]:
    likelihood, inputs, hint = primals
    value, hint, gradient = likelihood.value_and_gradient(inputs, hint)
    change = sum(jax.tree.leaves(jax.tree.map(lambda slope, step: (slope * step).sum(), gradient, tangents[1])))
    return (value, hint), (jnp.asarray(change), jnp.zeros_like(hint))
