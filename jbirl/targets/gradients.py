"""The likelihood's gradient in a trajectory, which may be approximate.

Leapfrog is reversible and keeps volume under any fixed function of position, and the Metropolis test uses the exact
density. So a poor gradient can cost acceptance, but cannot change the posterior.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Float

from jbirl.core.tracing import pytree
from jbirl.inference.target import Guess, PerLane, Window
from jbirl.model.likelihood import Likelihood, Theta

TryOut = Callable[["Gradient"], Float[np.ndarray, "probes parameters"]]


@pytree
class Gradient:
    """The exact gradient. Subclasses are cheaper."""

    def __call__(self, likelihood: Likelihood, theta: Theta, guess: Guess, step_size: PerLane) -> tuple[Theta, Guess]:
        """And a new guess. An exact solve may start from `guess`; one that stops short must not."""
        total, pull_back, guess = jax.vjp(lambda theta: likelihood(theta, guess), theta, has_aux=True)
        return pull_back(jax.numpy.ones_like(total))[0], guess

    def adapted(self, likelihood: Likelihood, window: Window, try_out: TryOut | None) -> Self:
        return self

    def cost(self, likelihood: Likelihood) -> float:
        return 2 * likelihood.cost

    @property
    def step_range(self) -> tuple[float, float] | None:
        return None
