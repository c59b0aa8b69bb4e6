"""Point estimates of θ, by optimisation or by annealing, and the curvature there."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jbirl import paths
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.tracing import key_words
from jbirl.core.wording import either
from jbirl.fast.summits import highest_summits, needs_climbs
from jbirl.inference.annealing import CoolingPolicyWalk, annealed
from jbirl.inference.curvature import rises_for_ever, standard_errors
from jbirl.inference.optimisation import maximised
from jbirl.problem import Problem
from jbirl.targets.modes import ModeTarget

if TYPE_CHECKING:
    import pandas as pd

MAX_STEPS, FEASIBLE_DRAWS, RESTARTS = 2000, 8, 8
NAMES_SHOWN = 6


@dataclass(frozen=True, eq=False)
class PointEstimate:
    problem: Problem
    theta: Float[np.ndarray, " parameters"]
    log_density: float
    log_likelihood: float
    trace: Float[np.ndarray, "restarts steps"]
    """What was maximised, along each restart's path."""
    converged: bool | None
    """Whether the optimiser reached a maximum. None for annealing, which has no test of that."""
    with_prior: bool = True
    has_maximum: bool = True
    """False where the likelihood goes on rising for ever, as when one action was always taken."""

    @property
    def parameters(self) -> Labels:
        return self.problem.parameters

    @functools.cached_property
    def standard_errors(self) -> Float[np.ndarray, " parameters"]:
        """From the Hessian of what was maximised. Infinite where that is flat, and NaN at a bound or if unconverged."""
        if self.converged is False:
            return np.full(len(self.theta), np.nan)
        return standard_errors(mode_target(self.problem, with_prior=self.with_prior), self.theta)

    @property
    def n_free(self) -> int:
        """How many parameters were estimated."""
        return len(self.parameters) if self.problem.mixture is None else self.problem.mixture.n_free

    @property
    def n_observations(self) -> int:
        """The decisions, judgements and rows of any other evidence."""
        judged = 0 if self.problem.preferences is None else self.problem.preferences.n_judgements
        return int(self.problem.demos.n_decisions + judged + sum(one.counts.sum() for one in self.problem.evidence))

    @property
    def aic(self) -> float:
        return 2 * self.n_free - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return self.n_free * math.log(max(self.n_observations, 1)) - 2 * self.log_likelihood

    def cautions(self) -> list[str]:
        """Sentences on why an estimate or its standard error is not what it seems."""
        if self._fault:
            cause = ", since some weights can grow for ever and explain the data better" * (not self.has_maximum)
            return [f"{self._fault}{cause}. A prior settles that: use {either('map_estimate', '--map')}, or sample."]
        errors, names = self.standard_errors, self.parameters.to_array()
        causes = {
            "The data do not fix {}, so other values fit as well.": np.isinf(errors),
            "At a bound of the prior, with no standard error: {}.": np.isnan(errors),
        }
        return [
            cause.format(", ".join(names[some][:NAMES_SHOWN]) + ", ..." * int(some.sum() > NAMES_SHOWN))
            for cause, some in causes.items()
            if some.any()
        ]

    def as_dict(self) -> dict[str, float]:
        return dict(zip(self.parameters, self.theta.tolist(), strict=True))

    def summary(self) -> pd.DataFrame:
        """`estimate` and `standard_error` for each parameter. Every row of an unconverged estimate says so."""
        import pandas as pd

        columns = {"estimate": self.theta, "standard_error": self.standard_errors}
        table = pd.DataFrame(columns, index=pd.Index(list(self.parameters), name="parameter"))
        return table.assign(warning=self._fault) if self._fault else table

    @property
    def _fault(self) -> str:
        if not self.has_maximum:
            return "NOT CONVERGED: the likelihood has no maximum"
        return "NOT CONVERGED" if self.converged is False else ""

    def __repr__(self) -> str:
        facts = [self._fault, f"{len(self.parameters)} parameters", f"log likelihood {self.log_likelihood:.3f}"]
        facts += [f"log density {self.log_density:.3f}"] * self.with_prior
        return f"PointEstimate({', '.join(filter(None, facts))})"


def map_estimate(problem: Problem, *, max_steps: int = MAX_STEPS) -> PointEstimate:
    """The θ of highest posterior density that is reached from the middle of the prior."""
    return _maximise(problem, max_steps, with_prior=True)


def maximum_likelihood(problem: Problem, *, max_steps: int = MAX_STEPS) -> PointEstimate:
    """The θ of highest likelihood within the prior's support. Beyond that, the prior only gives the start."""
    return _maximise(problem, max_steps, with_prior=False)


def anneal(key: PRNGKeyArray, problem: Problem, cooling: CoolingPolicyWalk | None = None) -> PointEstimate:
    """The best θ that any restart reached, and each restart's log density after each step."""
    cooling, target, seed = cooling or CoolingPolicyWalk(), mode_target(problem), key_words(key).tolist()
    starts = target.made_feasible(target.sample_prior(seed, cooling.restarts), problem.parameters, seed)
    with jax.enable_x64(paths.needs_float64(problem)):
        theta, trace = annealed(key, target, starts, cooling)
    scores = float(problem.log_density(theta)), float(problem.log_likelihood(theta))
    return PointEstimate(problem, theta, *scores, trace + target.log_likelihood_offset, converged=None)


def mode_target(problem: Problem, *, with_prior: bool = True) -> ModeTarget:
    return ModeTarget.of(problem, problem.likelihood, with_prior=with_prior)


def _maximise(problem: Problem, max_steps: int, *, with_prior: bool) -> PointEstimate:
    if max_steps < 1:
        raise InputError(f"max_steps must be at least 1, got {max_steps}")
    target, names = mode_target(problem, with_prior=with_prior), problem.parameters
    start = np.median(target.unconstrain(problem.joint_prior.survey().draws), axis=0)
    if target.likelihood.may_be_zero:
        # Values are convex in the reward, so a mean of feasible draws is mostly feasible too, and far from the edge.
        middle = target.made_feasible(target.sample_prior([0], FEASIBLE_DRAWS), names, [0]).mean(axis=0, keepdims=True)
        start = target.unconstrain(target.made_feasible(middle, names, [0]))[0]
    # Where all types are alike, as in the middle of their prior, there is a saddle.
    starts = [] if problem.types else [start]
    if problem.mixture and needs_climbs(problem, target):
        # L-BFGS would take thousands of steps from each start.
        starts = [one.position for one in highest_summits(target, problem.mixture.chances, [0])[:1]]
    if problem.types and not starts:
        starts = list(target.unconstrain(target.made_feasible(target.sample_prior([0], RESTARTS), names, [0])))
    climbs = [(start, *maximised(target, start, max_steps)) for start in starts]
    start, best, trace, converged = max(climbs, key=lambda climb: np.nan_to_num(climb[2][-1], nan=-np.inf))
    has_maximum, offset = with_prior or not rises_for_ever(target, start, best.position), target.log_likelihood_offset
    log_likelihood = float(best.log_likelihood) + offset
    with jax.enable_x64(True):
        scores = log_likelihood + float(problem.log_prior(best.theta)), log_likelihood
    verdict = converged and has_maximum, with_prior, has_maximum
    return PointEstimate(problem, best.theta, *scores, np.array([trace]) + offset, *verdict)
