"""Which shortcuts a model takes. Each choice ends on the plain path, and all have the same posterior.

A shortcut gives None for a model that uses anything which it does not list as supported.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np

from jbirl.fast import concave, fitted, menus, planners, regimes, summits, truncated, turns, values
from jbirl.fast.planners import world_likelihood
from jbirl.fast.routes import likelihood as routes
from jbirl.fast.shortcut import remembered
from jbirl.inference.target import Target
from jbirl.model.likelihood import Likelihood, WorldLikelihood
from jbirl.model.model import Model
from jbirl.model.regimes import ShiftedLikelihood
from jbirl.model.type_likelihood import TypeLikelihood
from jbirl.targets.drift import DriftTarget
from jbirl.targets.gradients import Gradient
from jbirl.targets.precision import FLOAT32_IS_EXACT, float32_error
from jbirl.targets.rewards import RewardTarget
from jbirl.targets.types import TypeTarget

M = TypeVar("M", bound=Model)
# In nats, if the errors of all decisions were as large as they can be and of one sign.
SOLVE_ERROR = 0.01
# In grids, HMC in values is the faster at 256 states and patches are at 484. HMC's metric over values is dense.
MIN_PATCHED_STATES, MAX_DENSE_VALUES = 300, 1100


def one_world(model: M) -> M:
    """The pooled model with its tasks glued."""
    return planners.with_twin_tasks_merged(model.pooled) or model.in_one_world


def solved_form(pooled: Model) -> Likelihood | Model:
    """A likelihood that glues no tasks, or else the world to solve."""
    return routes.likelihood(pooled) or menus.likelihood(pooled) or turns.likelihood(pooled) or one_world(pooled)


@remembered
def likelihood_of(model: Model) -> Likelihood:
    if model.mixture is not None:
        return TypeLikelihood.of(model, world := one_world(model), world_likelihood(world))
    if model.hierarchy is None and model.conditions:
        return ShiftedLikelihood.of(world := one_world(model), world_likelihood(world))
    if model.hierarchy is None:
        return form if isinstance(form := solved_form(model), Likelihood) else world_likelihood(form)
    # Loaded here, since a fit without subjects should not wait for SciPy.
    from jbirl.fast.routes.subjects import on_routes
    from jbirl.fast.subjects.by_task import by_task
    from jbirl.model.subject_likelihood import Blocks, SubjectLikelihood

    if (groups := on_routes(model.pooled) or menus.by_subject(model.pooled) or by_task(model.pooled)) is None:
        world = one_world(model)
        groups = (Blocks.of([world], [world_likelihood(world)], model.subjects),)
    return SubjectLikelihood(model.space, model.hierarchy.population, groups)


def targets_of(model: Model, *, follows_gradients: bool) -> list[Target]:
    """The most promising first. Only a sampler that `follows_gradients` of the target's own can reflect at walls."""
    likelihood = dataclasses.replace(likelihood_of(model), error=SOLVE_ERROR)
    if model.hierarchy is not None:
        from jbirl.fast.routes import polynomials
        from jbirl.fast.subjects.products import in_products
        from jbirl.fast.subjects.target import subject_target

        if follows_gradients:
            likelihood = polynomials.fitted(model, likelihood) or likelihood
        if (by_subject := subject_target(model, likelihood)) is None:
            return [RewardTarget.of(model, likelihood, Gradient(), walled=False)]
        return [in_products(model, by_subject) or by_subject]
    if isinstance(likelihood, TypeLikelihood):
        return [summits.target(model, plain := TypeTarget.of_types(model, likelihood)) or plain]
    if isinstance(likelihood, ShiftedLikelihood):
        by_regime = regimes.gradient(one_world(model), likelihood) or Gradient()
        by_regime = fitted.gradient(model, likelihood, by_regime) or by_regime
        return [DriftTarget.like(RewardTarget.of(model, likelihood, by_regime, walled=follows_gradients))]
    if isinstance(likelihood, routes.RouteLikelihood | menus.MenuLikelihood):
        return [concave.ConcaveTarget.about_mode(model, likelihood, with_gradient=follows_gradients)]
    world: Any = one_world(model) if isinstance(likelihood, WorldLikelihood) else model
    gradient = truncated.gradient(world, likelihood) or Gradient()
    gradient = fitted.gradient(world, likelihood, gradient) or gradient
    from_mode = concave.of_soft_world(world, likelihood, gradient) if isinstance(likelihood, WorldLikelihood) else None
    general = from_mode or RewardTarget.of(world, likelihood, gradient, walled=follows_gradients)
    in_values = values.target(world, likelihood) if follows_gradients else None
    if in_values is None:
        return [general]
    in_patches = None
    if in_values.size >= MIN_PATCHED_STATES:
        from jbirl.fast import patchwise

        in_patches = patchwise.target(world, in_values)
    rivals = in_patches, in_values if in_values.size <= MAX_DENSE_VALUES else None, general
    return [one for one in rivals if one is not None]


def float32_error_of(model: Model) -> float:
    """Subjects, routes and a user's own code take float64."""
    likelihood = None if model.hierarchy is not None or model.has_own_code else likelihood_of(model)
    if isinstance(likelihood, turns.TurnLikelihood):
        return float32_error(model, likelihood.shared, likelihood.observations)
    return (
        float32_error(model, likelihood, likelihood.observations) if isinstance(likelihood, WorldLikelihood) else np.inf
    )


def needs_float64(model: Model) -> bool:
    """Whether to sample in float64: where float32 is too coarse, or the user has turned float64 on."""
    return float32_error_of(model) > FLOAT32_IS_EXACT or jax.dtypes.canonicalize_dtype(float) == np.float64
