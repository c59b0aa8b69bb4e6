"""Numbers by state that a prior reads, and that have no weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.core.labels import Labels


class Inputs(NamedTuple):
    states: Labels
    columns: Labels
    values: Float[np.ndarray, "states columns"]
    are_features: bool
    """If not, they are the layout."""

    def standardised(self, values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
        """Any rows, by the mean and the sd over the states. A constant column keeps its units."""
        sd = self.values.std(axis=0, ddof=min(1, len(self.values) - 1))
        return (values - self.values.mean(axis=0)) / np.where(np.ptp(self.values, axis=0) > 0, sd, 1)

    def of(self, states: Labels) -> Float[np.ndarray, "states columns"]:
        return self.values[[self.states.position(state, "state") for state in states]]
