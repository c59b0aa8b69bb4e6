"""The result of annealing or optimisation: one value of θ, with no uncertainty."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jbirl.labels import Labels


@dataclass(frozen=True, eq=False)
class PointEstimate:
    parameters: Labels
    theta: Float[np.ndarray, " parameters"]
    log_density: float
    log_likelihood: float
    trace: Float[np.ndarray, "restarts steps"]
    """What was maximised, along each restart's path."""
    converged: bool | None
    """Whether the optimiser could climb no further. None for annealing, which has no test of that."""

    def as_dict(self) -> dict[str, float]:
        return dict(zip(self.parameters, self.theta.tolist(), strict=True))

    def __repr__(self) -> str:
        status = "NOT CONVERGED, " if self.converged is False else ""
        return f"PointEstimate({status}{len(self.parameters)} parameters, log density {self.log_density:.3f})"
