"""One statement for all the effects of a covariate. Correlated effects can each seem null, and together not be."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jbirl.analysis.batches import evenly_thinned
from jbirl.core.labels import counted
from jbirl.posterior import Posterior

DRAWS = 20_000
# With fewer effective draws than this for each effect, their covariance is mostly noise.
DRAWS_AN_EFFECT = 10
LEVEL = 0.9


class JointEffect(NamedTuple):
    covariate: str
    effects: tuple[str, ...]
    """On every varying parameter, and of every level."""
    distance: float
    """From their posterior mean to 0, in sds (Mahalanobis). NaN if the draws are too few to tell."""
    level: float
    """The share of the draws that are nearer to the mean than 0 is: that of the largest region which leaves 0 out."""
    given: tuple[str, ...] = ()
    """The other covariates, which are held fixed."""

    def __str__(self) -> str:
        whose = f"The {counted(len(self.effects), 'effect')} of {self.covariate!r}"
        whose += f", given {' and '.join(map(repr, self.given))}," * bool(self.given)
        if math.isnan(self.distance):
            return (
                f"{whose} are too many to judge jointly; that takes an ESS of {DRAWS_AN_EFFECT * len(self.effects):,}."
            )
        are = "is" if len(self.effects) == 1 else "are jointly"
        share = "over 99%" if self.level > 0.99 else f"{self.level:.0%}"
        verdict = f"outside the {LEVEL:.0%} region, so the data show an effect"
        if self.level <= LEVEL:
            verdict = f"inside the {LEVEL:.0%} region, so the data neither show an effect nor rule one out"
        return (
            f"{whose} {are} {self.distance:.1f} sd from 0, and {share} of the draws are nearer to the mean than 0 is. "
            f"0 lies {verdict}."
        )


def joint_effects(posterior: Posterior) -> list[JointEffect]:
    """For each condition and each covariate, how far its effects are from all being 0, given any others."""
    posterior.require_converged()
    problem, found = posterior.require_problem(), condition_effects(posterior)
    if problem.covariates is None:
        return found
    shifted = problem.sections.varying or [f"share[{k}]" for k in range(2, problem.sections.types + 1)]
    covariates, effects = list(problem.covariates.columns), dict[str, list[str]]()
    for column in problem.covariates.design(problem.subjects).names:
        owner = max((name for name in covariates if column == name or column.startswith(f"{name}[")), key=len)
        effects.setdefault(owner, []).extend(f"{name}:{column}" for name in shifted)
    return found + _given_the_others(posterior, effects)


def condition_effects(posterior: Posterior) -> list[JointEffect]:
    if (shifts := posterior.require_problem().shifts) is None:
        return []
    pairs = zip(shifts.conditions, shifts.shifted, strict=True)
    effects = {
        one.column: [f"{name}:{x}" for name in names for x in one.effects] for one, names in pairs if one.effects
    }
    return _given_the_others(posterior, effects)


def _given_the_others(posterior: Posterior, effects: dict[str, list[str]]) -> list[JointEffect]:
    """An effect that is fixed is not among the parameters."""
    places = {
        column: np.sort([at for at in map(posterior.parameters.find, own) if at >= 0])
        for column, own in effects.items()
    }
    return [
        _joint(posterior, column, own)._replace(given=tuple(other for other in effects if other != column))
        for column, own in places.items()
        if len(own)
    ]


def _joint(posterior: Posterior, covariate: str, positions: np.ndarray) -> JointEffect:
    names = tuple(posterior.parameters[at] for at in positions)
    draws = evenly_thinned(posterior.flat_draws[:, positions], max(DRAWS, DRAWS_AN_EFFECT * len(names))).astype(float)
    if min(len(draws), posterior.diagnostics.ess_bulk.min()) < DRAWS_AN_EFFECT * len(names):
        return JointEffect(covariate, names, math.nan, math.nan)
    mean, sd = draws.mean(axis=0), draws.std(axis=0).clip(1e-150)
    offsets = np.vstack([mean, draws - mean]) / sd
    precision = np.linalg.pinv(offsets[1:].T @ offsets[1:] / len(draws), hermitian=True)
    squares = ((offsets @ precision) * offsets).sum(axis=1)
    return JointEffect(covariate, names, math.sqrt(squares[0]), float(np.mean(squares[1:] < squares[0])))
