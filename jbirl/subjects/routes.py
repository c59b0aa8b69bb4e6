"""Subjects on the linear path of route choice: one factorisation for each, for all of its destinations."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbirl.mdp.moves import PerState
from jbirl.routes.likelihood import RouteLikelihood, Trips, log_likelihoods
from jbirl.routes.network import Vector
from jbirl.tracing import pytree, static

if TYPE_CHECKING:
    from jbirl.subjects.likelihood import PerSubject, SubjectLikelihood, ThetaBySubject

MULTIPLICATIONS_A_PAIR = 5000.0


class TripsBySubject(Trips):
    """Its inputs end with the subject's position."""

    def __init__(self, each: list[Trips]) -> None:
        self.each = each

    def __call__(self, inputs: Vector) -> tuple[float, Callable[[], Vector]]:
        total, gradient = self.each[round(inputs[-1])](inputs[:-1])
        return total, lambda: np.append(gradient(), 0)


@pytree
class RouteGroup:
    pooled: RouteLikelihood
    trips: TripsBySubject = static()
    cost: float = static()

    @staticmethod
    def of(routes: Any) -> RouteGroup:
        each = [
            Trips(routes.payments, routes.demos.of_subject(name), has_lapses="lapse" in routes.space)
            for name in routes.subjects
        ]
        return RouteGroup(
            routes.likelihood, TripsBySubject(each), MULTIPLICATIONS_A_PAIR * len(each) * len(routes.mdp.pairs.state)
        )

    @property
    def unknowns(self) -> int:
        return 0

    def __call__(self, whole: SubjectLikelihood, theta: ThetaBySubject, guess: PerState) -> tuple[PerSubject, PerState]:
        own = dataclasses.replace(self.pooled, space=whole.space, lapse_scale=whole.lapse_scale)
        inputs, subject = own.inputs(theta.reshape(len(theta), -1)), np.indices(theta.shape[1:])[0].ravel()
        return log_likelihoods(self.trips, jnp.column_stack([inputs, subject])).reshape(theta.shape[1:]), guess
