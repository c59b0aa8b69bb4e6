"""The result of `predict`: draws of each quantity in each case."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jbirl.analysis.whatif.quantities import Totals
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, as_label
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Tasks

BASELINE, SCENARIO, DIFFERENCE = "baseline", "scenario", "difference"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Each quantity under each posterior draw: as fitted (`baseline`), in each `scenario`, and their `difference`."""

    rows: pd.MultiIndex
    """Each `quantity` and `label`."""
    totals: dict[str, Float[np.ndarray, "halves rows draws"]]
    """By case, without the differences. A simulation has two independent halves, and an exact result one."""
    notes: list[str]
    """Sentences on what was predicted, and how exactly."""
    world: Tasks
    """The scenario's, for maps."""
    tasks: Positions
    """Those in which the episodes are."""
    curve: tuple[str, list[str]] | None = None
    """The parameter that was set to several values, and those."""

    @property
    def cases(self) -> list[str]:
        scenarios = [case for case in self.totals if case != BASELINE] * (BASELINE in self.totals)
        return [*self.totals, *(DIFFERENCE + case.removeprefix(SCENARIO) for case in scenarios)]

    @property
    def is_exact(self) -> bool:
        return len(next(iter(self.totals.values()))) == 1

    def draws(self, quantity: str, label: Any = "", case: str = BASELINE) -> Float[np.ndarray, " draws"]:
        """Of one row of the `summary`, such as `draws("action", "replace", "difference")`."""
        Labels(self.cases).position(case, "case")
        quantities, labels = (self.rows.get_level_values(level) for level in (0, 1))
        if not len(rows := np.flatnonzero(quantities == quantity)):
            raise InputError(f"this prediction has no {quantity!r}; it has {', '.join(quantities.unique())}")
        return self._halves(case)[:, rows[Labels(labels[rows]).position(as_label(label), "label")]].mean(axis=0)

    def summary(self) -> pd.DataFrame:
        """`mean, sd, q05, q95` for each `case`, `quantity` and `label`, and any `simulation_error` of one draw."""
        tables = {}
        for case, draws, error in self._each_case():
            q05, q95 = np.quantile(draws, [0.05, 0.95], axis=1)
            sd = draws.std(axis=1, ddof=int(draws.shape[1] > 1))
            columns = {"mean": draws.mean(axis=1), "sd": sd, "q05": q05, "q95": q95}
            tables[case] = pd.DataFrame(columns | ({} if self.is_exact else {"simulation_error": error}), self.rows)
        return pd.concat(tables, names=["case"])

    @property
    def relative_error(self) -> float:
        """The simulation's error over the sd: the median over the rows that vary, in the case where that is largest."""
        ratios = [0.0]
        for _, draws, error in self._each_case():
            sd = draws.std(axis=1)
            varies = sd > 1e-9 * np.abs(draws).max()
            ratios += [float(np.median(error[varies] / sd[varies]))] if varies.any() else []
        return max(ratios)

    def _each_case(self) -> Iterator[tuple[str, Totals, Float[np.ndarray, " rows"]]]:
        for case in self.cases:
            halves = self._halves(case)
            yield case, halves.mean(axis=0), np.sqrt(halves.var(axis=0).mean(axis=1))

    def _halves(self, case: str) -> Float[np.ndarray, "halves rows draws"]:
        if case in self.totals:
            return self.totals[case]
        return self.totals[SCENARIO + case.removeprefix(DIFFERENCE)] - self.totals[BASELINE]

    def __repr__(self) -> str:
        return f"Prediction({', '.join(self.cases)}. {' '.join(self.notes)})"
