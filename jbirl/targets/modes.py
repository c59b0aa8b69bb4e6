"""The target whose highest point is the mode of θ."""

from __future__ import annotations

from typing import ClassVar

import jax
from jaxtyping import ScalarLike

from jbirl.errors import InputError
from jbirl.model.problem import Problem
from jbirl.targets.coordinates import Coordinates
from jbirl.targets.target import Guess, Point, Points, Position, Target
from jbirl.tracing import pytree
from jbirl.wording import option


@pytree
class ModeTarget(Target):
    """In the prior's free coordinates, but without their Jacobian, which would move the mode."""

    name: ClassVar[str] = "mode"

    # 0 for the mode of the likelihood, within the prior's support.
    prior_power: ScalarLike

    def evaluate(self, position: Position, guess: Guess) -> Point:
        theta, log_prior, _ = self.coordinates.prior.constrain(position)
        total, guess = self.likelihood(theta, jax.lax.stop_gradient(guess))
        return self._point(position, theta, log_prior * self.prior_power, total, guess)

    def unconstrain(self, theta: Points) -> Points:
        return self.coordinates.prior.unconstrain(theta)


def mode_target(problem: Problem, *, with_prior: bool = True) -> ModeTarget:
    if problem.sections.subjects:
        raise InputError(
            "a hierarchy has no useful mode, since its density grows without bound as an sd goes to 0; "
            f"sample it, or pool the subjects with {option('vary', 'none')}, "
            "or take one with `problem.of_subject(name)`"
        )
    problem = problem.fastest_form
    return ModeTarget(
        problem.likelihood, Coordinates.of(problem, walled=False, scaled=False), 1.0, None, float(with_prior)
    )
