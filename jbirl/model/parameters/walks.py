"""The prior of parameters that drift: random walks from 0, whose sd is itself inferred.

That sd makes a funnel, and the centred and non-centred forms each fail at one end of it. So a walk is taken apart into
waves that are independent under both the prior and the data, and each is measured in its sd under the two together.
Slow waves, which the data pin, are then centred, and fast ones, or all when the sd nears 0, are not.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jbirl.core.tracing import AnyArray, namespace, pytree
from jbirl.model.parameters.priors import Constrained, Draws, JointPrior, Lanes, PerLane, PriorDraws

# A first guess, for a parameter whose prior's scale is 1. It errs towards the form that is safe near an sd of 0.
INFORMATION_AN_OBSERVATION = 0.05

Paths = Float[Any, "walks steps lanes"]


@pytree
class Walks:
    """All the other parameters, and then each walk's distance from its start at every time but the first.

    The free coordinate of a parameter that drifts is its mean over time, which the data fix whatever the walk does.
    """

    is_joint: ClassVar[bool] = True

    others: JointPrior
    # The place of each walk's sd among the others and then the `fixed` numbers.
    sd_at: Int[AnyArray, " walks"]
    fixed: Float[AnyArray, " walks"]
    is_start: Float[AnyArray, "others walks"]
    # Of each step, in the walk's sds; and the share of the observations at each time.
    step_sd: Float[AnyArray, " steps"]
    shares: Float[AnyArray, " steps"]
    # A walk is these columns times independent normals. Each has its `visibility` times the data's `information`.
    waves: Float[AnyArray, "steps steps"]
    visibility: Float[AnyArray, " steps"]
    # About 1 / the variance that the data would leave a parameter that did not drift. Any value gives the same density.
    information: Float[AnyArray, " walks"]

    @staticmethod
    def of(
        others: JointPrior, sd_at: Any, fixed: Any, is_start: np.ndarray, scales: Any, times: Any, counts: Any
    ) -> Walks:
        """`scales` are those of the parameters that drift, and `counts` those of the observations at the `times`."""
        step_sd, later = np.sqrt(np.diff(times) / (times[-1] - times[0])), np.divide(counts[1:], sum(counts))
        steps = np.tri(len(step_sd)) * step_sd
        visibility, rotation = np.linalg.eigh(steps.T @ (np.diag(later) - np.outer(later, later)) @ steps)
        # The sign of an eigenvector may differ between machines, and a checkpoint's coordinates may not.
        waves = steps @ (rotation * np.where(rotation[0] < 0, -1, 1))
        parts = np.array(sd_at), np.array(fixed, float), 1.0 * is_start, step_sd, later, waves, visibility.clip(0)
        return Walks(others, *parts, INFORMATION_AN_OBSERVATION * sum(counts) / np.square(scales))

    def log_prob(self, values: Lanes) -> PerLane:
        others, paths = self._split(values)
        scale = self._sd(others) * self.step_sd[:, None]
        of_paths = _log_normal(jnp.diff(paths, axis=1, prepend=0) / scale) - jnp.log(scale).sum((0, 1))
        return jnp.where((of_others := self.others.log_prob(others)) > -jnp.inf, of_others + of_paths, -jnp.inf)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        of_others, standard = self._split(free)
        sd = self._sd(self.others.constrain(of_others).values)
        narrowing = self._narrowing(sd)
        paths = sd * jnp.matmul(self.waves, narrowing * standard, precision="highest")
        others = self.others.constrain(of_others - self._means(paths))
        log_scale = jnp.log(sd * self.step_sd[:, None]).sum((0, 1))
        return Constrained(
            jnp.concatenate([others.values, paths.reshape(-1, free.shape[-1])]),
            others.log_prior + _log_normal(narrowing * standard) - log_scale,
            others.log_jacobian + jnp.log(narrowing).sum((0, 1)) + log_scale,
        )

    def unconstrain(self, values: Draws) -> Draws:
        others, paths = self._split(values.T)
        sd = self._sd(others).clip(1e-300)
        standard = np.linalg.solve(self.waves, paths) / (sd * self._narrowing(sd))
        of_others = self.others.unconstrain(others.T).T + self._means(paths)
        return np.concatenate([of_others, standard.reshape(-1, len(values))]).T

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        others = self.others.sample(generator.integers(2**32, size=2).tolist(), count)
        sd, step_sd = self._sd(others.draws.T), np.asarray(self.step_sd)
        paths = (sd * step_sd[:, None] * generator.standard_normal((len(sd), len(step_sd), count))).cumsum(axis=1)
        spread = np.sqrt(np.square(sd).mean(axis=-1) * np.cumsum(step_sd**2)).ravel()
        own = paths.reshape(-1, count).T, spread, np.full(len(spread), -np.inf), np.full(len(spread), np.inf)
        return PriorDraws(*(np.concatenate(both, axis=-1) for both in zip(others, own, strict=True)))

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.arange(self.others.size + len(self.sd_at) * len(self.step_sd))

    def _split(self, values: Any) -> tuple[Any, Paths]:
        return values[: self.others.size], values[self.others.size :].reshape(len(self.sd_at), len(self.step_sd), -1)

    def _sd(self, others: Any) -> Float[Any, "walks 1 lanes"]:
        xp = namespace(others)
        return xp.concatenate([others, self.fixed[:, None] * xp.ones_like(others[:1])])[self.sd_at, None]

    def _narrowing(self, sd: Any) -> Paths:
        """Each wave's sd given the data, over its sd under the prior."""
        return (1 + sd**2 * self.information[:, None, None] * self.visibility[:, None]) ** -0.5

    def _means(self, paths: Paths) -> Float[Any, "others lanes"]:
        return (self.is_start[..., None] * (self.shares[:, None] * paths).sum(1)).sum(1)


def _log_normal(standard: Paths) -> PerLane:
    return -(standard**2 + math.log(2 * math.pi)).sum((0, 1)) / 2
