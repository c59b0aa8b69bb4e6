"""Subjects on the linear path of route choice: one factorisation for each, for all of its destinations."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jbirl.core.tracing import pytree, static
from jbirl.fast.routes import likelihood as routes
from jbirl.fast.routes.likelihood import Trips, log_likelihoods
from jbirl.fast.routes.network import Vector
from jbirl.fast.shortcut import shortcut
from jbirl.mdp.moves import PerState
from jbirl.model.likelihood import Likelihood
from jbirl.model.model import Model
from jbirl.model.subject_likelihood import PerSubject, ThetaBySubject


class TripsBySubject(Trips):
    """Its inputs end with the subject's position."""

    def __init__(self, each: list[Trips]) -> None:
        self.each = each

    def __call__(self, inputs: Vector) -> tuple[float, Callable[[], Vector]]:
        total, gradient = self.each[round(inputs[-1])](inputs[:-1])
        return total, lambda: np.append(gradient(), 0)


@pytree
class RouteGroup:
    pooled: routes.RouteLikelihood
    trips: TripsBySubject = static()

    baseline: ClassVar[float] = 0.0
    unknowns: ClassVar[int] = 0
    may_be_zero: ClassVar[bool] = True

    @property
    def observations(self) -> float:
        return float(self.pooled.observations)

    @property
    def cost(self) -> float:
        return len(self.trips.each) * self.pooled.cost

    def __call__(self, whole: Likelihood, theta: ThetaBySubject, guess: PerState) -> tuple[PerSubject, PerState]:
        own = dataclasses.replace(self.pooled, space=whole.space, lapse_scale=whole.lapse_scale)
        inputs, subject = own.inputs(theta.reshape(len(theta), -1)), np.indices(theta.shape[1:])[0].ravel()
        return log_likelihoods(self.trips, jnp.column_stack([inputs, subject])).reshape(theta.shape[1:]), guess


@shortcut(routes.SUPPORTED)
def on_routes(pooled: Model) -> tuple[RouteGroup] | None:
    if (likelihood := routes.likelihood(pooled)) is None:
        return None
    model, has_lapses = pooled.in_tasks, likelihood.trips.has_lapses
    # A planned elimination for each subject would take too much memory.
    own = (model.demos.of_subject(name) for name in model.subjects)
    each = [Trips(model.payments, demos, has_lapses=has_lapses, is_reused=False) for demos in own]
    return (RouteGroup(likelihood, TripsBySubject(each)),)
