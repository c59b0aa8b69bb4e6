"""Types: each has its own copy of some parameters, and a subject, an episode or a decision is of one of them.

A whole θ is the pooled one with each such parameter once for each type, and then the shares, the chances of a switch
and the effects of covariates on the shares. Arrays end in lanes, and NumPy arrays stay so.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jbirl.core.tracing import AnyArray, namespace, pytree, static
from jbirl.model.parameters.priors import FURTHEST_FREE, Constrained, Draws, Lanes, PerLane, PriorDraws

# By how much shares that were written down to a few digits may miss their sum.
ROUNDING = 1e-4


@pytree
class Types:
    """Each table holds places among θ's entries and then the `constants`."""

    constants: Float[AnyArray, " constants"]
    source: Int[AnyArray, "pooled types"]
    share: Int[AnyArray, " types"]
    switches: Int[AnyArray, "types types"] | None
    # On the log odds against the first type, whose own are 0.
    effects: Int[AnyArray, "types covariates"]
    # Without covariates, one row stands for all the subjects.
    design: Float[AnyArray, "subjects covariates"]

    def by_type(self, theta: Any) -> Float[Any, "pooled types lanes"]:
        """Each type's θ of the pooled model."""
        return self._known(theta)[self.source]

    def log_shares(self, theta: Any, design: Any = None) -> Float[Any, "subjects types lanes"]:
        """A `design` may take the place of the fitted subjects'."""
        xp, known, design = namespace(theta), self._known(theta), self.design if design is None else design
        logits = xp.log(known[self.share].clip(xp.finfo(known.dtype).tiny))
        logits = logits + (known[self.effects] * design[:, None, :, None]).sum(2)
        logits = logits - logits.max(1, keepdims=True)
        return logits - xp.log(xp.exp(logits).sum(1, keepdims=True))

    def switch(self, theta: Any) -> Float[Any, "before after lanes"]:
        return self._known(theta)[self.switches]

    def renumbered(
        self, values: Float[np.ndarray, "draws size"], order: Int[np.ndarray, "draws types"]
    ) -> Float[np.ndarray, "draws size"]:
        """With each draw's types in its `order`. A prior's free coordinates go along in the same way."""
        before = self._known(values.T).T
        after, draw = before.copy(), np.arange(len(values))[:, None, None]
        by_type = np.vstack([self.source, self.share]).T
        after[:, by_type] = before[draw, by_type[order]]
        if self.switches is not None:
            after[:, self.switches] = before[draw, self.switches[order[:, :, None], order[:, None]]]
        effects = before[draw, self.effects[order]]
        after[:, self.effects] = effects - effects[:, :1]
        return np.ascontiguousarray(after[:, : values.shape[1]])

    def alike(self, values: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
        """With every type given the mean of them all."""
        turns = np.array([np.roll(np.arange(len(self.share)), turn) for turn in range(len(self.share))])
        return self.renumbered(np.tile(values, (len(turns), 1)), turns).mean(axis=0)

    def _known(self, theta: Any) -> Any:
        xp = namespace(theta)
        constants = xp.asarray(self.constants, theta.dtype)[:, None]
        return xp.concatenate([theta, xp.broadcast_to(constants, (len(constants), theta.shape[1]))])


@pytree
class Shares:
    """Uniform over the numbers that add up to `total`.

    The free coordinates are their logs plus a common number, which is given a normal of its own. That treats all the
    types alike, where leaving the last share out would not.
    """

    total: Float[AnyArray, ""]
    size: int = static()

    def log_prob(self, values: Lanes) -> PerLane:
        is_inside = (values >= 0).all(0) & (jnp.abs(values.sum(0) - self.total) < ROUNDING)
        return jnp.where(is_inside, self._log_density, -jnp.inf)

    def constrain(self, free: Lanes, blur: Lanes | None) -> Constrained:
        logs, of_common = jax.nn.log_softmax(free, axis=0), -(free.sum(0) ** 2) / (2 * self.size)
        log_jacobian = logs.sum(0) + (self.size - 1) * jnp.log(self.total)
        return Constrained(jnp.exp(logs) * self.total, self._log_density + of_common, log_jacobian)

    def unconstrain(self, values: Draws) -> Draws:
        logs = np.log(values.clip(math.exp(-FURTHEST_FREE)))
        return logs - logs.mean(axis=1, keepdims=True)

    def sample(self, generator: np.random.Generator, count: int) -> PriorDraws:
        total, ones = float(self.total), np.ones(self.size)
        sd = math.sqrt((self.size - 1) / (self.size + 1)) / self.size
        return PriorDraws(total * generator.dirichlet(ones, count), total * sd * ones, 0 * ones, total * ones)

    @property
    def kinds(self) -> Int[np.ndarray, " size"]:
        return np.zeros(self.size, int)

    @property
    def _log_density(self) -> Any:
        return math.lgamma(self.size) - (self.size - 1) * jnp.log(self.total)
