"""The target of a model with types. Those with the same priors can swap numbers, which must not count as moving."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Float, Int

from jbirl.core.tracing import AnyArray, pytree
from jbirl.inference.target import Point, Points
from jbirl.model.memberships import numbering
from jbirl.model.model import Model
from jbirl.model.parameters.priors import quartile_sd
from jbirl.model.type_likelihood import TypeLikelihood
from jbirl.targets.coordinates import Coordinates, centred_for
from jbirl.targets.drift import DriftTarget
from jbirl.targets.gradients import Gradient
from jbirl.targets.neighbours import MAX_DENSE_PARAMETERS


@pytree
class TypeTarget(DriftTarget):
    """In the prior's free coordinates, which are renumbered just as θ is."""

    name: ClassVar[str] = "types"

    likelihood: TypeLikelihood
    kinds: Int[AnyArray, " types"]

    @staticmethod
    def of_types(model: Model, likelihood: TypeLikelihood) -> TypeTarget:
        assert model.mixture is not None
        prior = centred_for(model, model.mixture.prior, likelihood.observations)
        spread = quartile_sd(prior.unconstrain(prior.survey().draws))
        coordinates = Coordinates(prior, None, None, None, spread, spread, None, scale=spread)
        loose = max(0, prior.size - MAX_DENSE_PARAMETERS)
        return TypeTarget(likelihood, coordinates, Gradient(), model.mixture.kinds, loose=loose)

    def recentred(self, seen: Point) -> Self | None:
        """A refit of a prior that learns would give each type coordinates of its own."""
        return super().recentred(seen) if self.drifts else None

    @property
    def has_false_modes(self) -> bool:
        return True

    def relabelling(
        self, theta: Points, log_density: Float[np.ndarray, " points"], *, in_order: bool = True
    ) -> Callable[[Points], Points] | None:
        if len(set(kinds := np.asarray(self.kinds))) == len(kinds):
            return None
        order = numbering(self.likelihood, kinds, theta, log_density)
        if not in_order:
            order = order[:, np.argsort(order[np.nan_to_num(log_density, nan=-np.inf).argmax()])]
        return functools.partial(self.likelihood.types.renumbered, order=order)
