"""Which targets suit a problem. All have the same posterior, so the choice changes only the speed."""

from __future__ import annotations

import dataclasses

import numpy as np

from jbirl.mdp.certain import CertainSweeps
from jbirl.model.likelihood import Likelihood
from jbirl.model.problem import Problem
from jbirl.targets import fitted
from jbirl.targets.coordinates import Coordinates
from jbirl.targets.forces import Force
from jbirl.targets.neighbours import loose_parameters, neighbours_of
from jbirl.targets.rewards import RewardTarget
from jbirl.targets.target import Target
from jbirl.targets.truncated import TruncatedForce
from jbirl.targets.values import ValueTarget
from jbirl.targets.walls import WalledBeta

# In nats, if the errors of all decisions were as large as they can be and of one sign.
SOLVE_ERROR = 0.01
# Below this many transitions a solve costs about as little as the steps of a fitted force.
MIN_FITTED_TRANSITIONS = 1000
# The metric over values is dense, and a soft expert's Jacobian is a dense determinant.
MAX_VALUE_STATES = {"boltzmann": 1100, "maxent": 300}


def smooth_target(problem: Problem) -> Target:
    """In unbounded coordinates, for methods that know nothing of walls."""
    if problem.sections.subjects:
        return _of_subjects(problem)
    problem = problem.fastest_form
    return (_on_routes if problem.is_linear else _in_rewards)(problem, walled=False)


def fast_targets(problem: Problem) -> list[Target]:
    """For a sampler that reflects at walls, the most promising first."""
    if problem.sections.subjects:
        return [_of_subjects(problem)]
    if (problem := problem.fastest_form).is_linear:
        return [_on_routes(problem, walled=True)]
    general = _in_rewards(problem, walled=True)
    return [ValueTarget.of(problem, _likelihood(problem)), general] if _suits_values(problem) else [general]


def _likelihood(problem: Problem) -> Likelihood:
    return dataclasses.replace(problem.likelihood, error=SOLVE_ERROR)


def _of_subjects(problem: Problem) -> Target:
    from jbirl.targets.subjects import SubjectTarget

    return SubjectTarget.of(problem, _likelihood(problem))


def _on_routes(problem: Problem, *, walled: bool) -> RewardTarget:
    from jbirl.targets.routes import RouteTarget

    return RouteTarget.of(problem, with_force=walled)


def _in_rewards(problem: Problem, *, walled: bool) -> RewardTarget:
    likelihood, (sweep_cost, sweeps) = _likelihood(problem), problem.cost_of_solving
    transitions = len(problem.mdp.transitions.state) * (problem.mdp.horizon or 1)
    is_swept = problem.kernel.sweeps and likelihood.turns == 1 and likelihood.plans == [likelihood.soft]
    is_few = problem.space.size <= fitted.MAX_PARAMETERS
    # Those solves end sooner than a fixed number of sweeps can, and few parameters seldom meet a tie.
    is_quick = is_few and problem.reward is not None and isinstance(likelihood.kernel.solver, CertainSweeps)
    force = TruncatedForce.of(problem) if is_swept and not is_quick else Force()
    is_costly = problem.kernel.solves_directly or max(transitions, likelihood.terms / 10) >= MIN_FITTED_TRANSITIONS
    if is_few and is_costly:
        force = fitted.FittedForce.around(force, problem.space.size, problem.scaled_by)
    neighbours, loose = neighbours_of(problem), loose_parameters(problem)
    # A reflection needs a column of the covariance, which only a dense metric has.
    coordinates = Coordinates.of(problem, walled=walled and neighbours is None and not loose)
    return RewardTarget(likelihood, coordinates, 1.0, neighbours, force, sweep_cost, sweeps, loose=loose)


def _suits_values(problem: Problem) -> bool:
    mdp, prior = problem.mdp, problem.joint_prior
    if problem.reward is not None or "discount" in problem.space.inferred or mdp.discount == 1 or mdp.horizon:
        return False
    if problem.preferences is not None or problem.dynamics is not None:
        return False
    if mdp.n_states > MAX_VALUE_STATES[problem.expert.name] or len(mdp.transitions.state) > mdp.legal.sum():
        return False
    # Soft values hold an entropy bonus over α, a ridge that chains cannot follow as α falls.
    if problem.expert.soft and "alpha" in problem.space.inferred:
        return False
    # The reward must be its prior's own free coordinate.
    draws = prior.survey().draws
    walled, weights = Coordinates.of(problem, walled=True).prior, slice(problem.space.weights)
    has_layers = any(isinstance(block, WalledBeta) and block.layer is not None for block in walled.blocks)
    return not has_layers and np.median(np.abs(walled.unconstrain(draws) - draws)[:, weights], axis=0).max() == 0
