"""The target whose highest point is the mode of θ."""

from __future__ import annotations

from typing import ClassVar

import jax
from jaxtyping import ScalarLike

from jbirl.core.errors import InputError
from jbirl.core.tracing import pytree
from jbirl.core.wording import option
from jbirl.inference.target import Guess, Point, Points, Position
from jbirl.model.likelihood import Likelihood
from jbirl.model.model import Model
from jbirl.targets.coordinates import Coordinates
from jbirl.targets.target import ModelTarget


@pytree
class ModeTarget(ModelTarget):
    """In the prior's free coordinates, but without their Jacobian, which would move the mode."""

    name: ClassVar[str] = "mode"

    # 0 for the mode of the likelihood, within the prior's support.
    prior_power: ScalarLike

    @staticmethod
    def of(model: Model, likelihood: Likelihood, *, with_prior: bool) -> ModeTarget:
        if model.hierarchy is not None:
            raise InputError(
                "a hierarchy has no useful mode, since its density grows without bound as an sd goes to 0; "
                f"sample it, or pool the subjects with {option('vary', 'none')}, "
                "or take one with `problem.of_subject(name)`"
            )
        if any(condition.kind == "drift" for condition in model.conditions):
            raise InputError("a drift has no useful mode, since it would follow every time's noise; sample it")
        if (learned := model.layout.learned) is not None and set(learned.declared) & set(model.space.inferred):
            raise InputError(
                f"the prior {learned.text or learned.name} has parameters of its own, and so no useful mode: its "
                "density grows without bound as a scale goes to 0. Sample it, or give a prior such as normal:0,1"
            )
        coordinates = Coordinates.of(model, likelihood.observations, walled=False, scaled=False)
        return ModeTarget(likelihood, coordinates, float(with_prior))

    def evaluate(self, position: Position, guess: Guess) -> Point:
        theta, log_prior, _ = self.coordinates.prior.constrain(position)
        total, guess = self.likelihood(theta, jax.lax.stop_gradient(guess))
        return self._point(position, theta, log_prior * self.prior_power, total, guess)

    def unconstrain(self, theta: Points) -> Points:
        return self.coordinates.prior.unconstrain(theta)
