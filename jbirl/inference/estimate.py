"""The result of annealing or optimisation: one value of θ, and the curvature there."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jbirl.inference.curvature import standard_errors
from jbirl.labels import Labels
from jbirl.model.problem import Problem
from jbirl.targets.modes import mode_target

if TYPE_CHECKING:
    import pandas as pd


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

    @staticmethod
    def at(
        problem: Problem, theta: np.ndarray, trace: np.ndarray, converged: bool | None, **facts: bool
    ) -> PointEstimate:
        log_density, log_likelihood = float(problem.log_density(theta)), float(problem.log_likelihood(theta))
        return PointEstimate(problem, theta, log_density, log_likelihood, trace, converged, **facts)

    @property
    def parameters(self) -> Labels:
        return self.problem.parameters

    @functools.cached_property
    def standard_errors(self) -> Float[np.ndarray, " parameters"]:
        """From the Hessian of what was maximised. Infinite where that is flat, and NaN at a bound or if unconverged."""
        if self.converged is False:
            return np.full(len(self.theta), np.nan)
        return standard_errors(mode_target(self.problem, with_prior=self.with_prior), self.theta)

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
        facts = self._fault, f"{len(self.parameters)} parameters", f"log density {self.log_density:.3f}"
        return f"PointEstimate({', '.join(filter(None, facts))})"
