"""`shrink:S`: normal rewards whose mean and sd are learned."""

from __future__ import annotations

from typing import Self

import numpyro.distributions as dist

from jbirl.core.labels import Labels
from jbirl.model.parameters.declared import Parameter
from jbirl.model.parameters.learned_prior import Prior


class Shrink(Prior):
    """θ = m + τ·z."""

    prior_mean = Parameter(0.0)
    prior_scale = Parameter(1.0, 0, excluded=(0,))

    @classmethod
    def at_scale(cls, scale: float) -> Self:
        return cls().with_defaults(prior_scale=f"halfnormal:{scale}")

    def distribution(self, names: Labels) -> dist.Distribution:
        return dist.Normal(self.prior_mean, self.prior_scale, validate_args=False)
