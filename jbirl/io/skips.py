"""The rows of demonstrations or preferences that are left out, and why."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jbirl.core.errors import InputError, Origin, RowError
from jbirl.core.labels import counted
from jbirl.io.tables import Table

Result = TypeVar("Result")


class Skips:
    """Unless they are `allowed`, a fault is raised."""

    def __init__(self, allowed: bool = False) -> None:
        self.allowed = allowed
        self.faults: list[RowError] = []
        self.rows: Int[np.ndarray, " skipped"] = np.zeros(0, np.int32)

    def copy(self) -> Skips:
        other = Skips(self.allowed)
        other.faults, other.rows = list(self.faults), self.rows
        return other

    def take(self, fault: RowError | None) -> None:
        if fault is None:
            return
        if not self.allowed:
            raise fault
        self.faults.append(fault)
        self.rows = np.union1d(self.rows, fault.rows)

    def has(self, rows: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        return np.isin(rows, self.rows) if self.faults else np.zeros(len(rows), bool)

    def until_sound(self, attempt: Callable[[], Result]) -> Result:
        """`attempt` must leave out the rows skipped so far. It is repeated once for each kind of fault."""
        while True:
            try:
                return attempt()
            except RowError as fault:
                if self.has(fault.rows).all():
                    raise
                self.take(fault)

    def require_some(self, kept: Bool[np.ndarray, " rows"], unit: str = "decision") -> None:
        if self.faults and not kept.any():
            commonest = max(self.faults, key=lambda fault: len(fault.rows))
            raise InputError(f"{commonest}. Skipping the invalid rows would leave no {unit}")

    def report(self, table: Table) -> pd.DataFrame:
        """Say how many rows were skipped. Each is listed with its first fault and its cells, as they were read."""
        rows = np.concatenate([self.rows[:0], *(fault.rows for fault in self.faults)])
        causes = np.array([cause for fault in self.faults for cause in fault.causes()], object)
        skipped = pd.DataFrame({"row": self.rows, "cause": causes[np.unique(rows, return_index=True)[1]]})
        if len(skipped):
            Origin(table.name).warn(
                f"skipped {counted(len(skipped), 'invalid row')} of {len(np.union1d(table.rows, rows)):,}. "
                f"The first is row {self.rows[0]}: {skipped['cause'][0]}"
            )
        part = table.among(self.has(table.rows))
        cells = {name: np.array([*texts, None], object)[codes] for name, (texts, codes) in part.labels.items()}
        numbers = pd.DataFrame(part.numbers, part.rows).convert_dtypes()
        # A trial or a trip in one row is shown by its first decision.
        is_first = ~numbers.index.duplicated()
        return skipped.join(pd.DataFrame(cells, part.rows)[is_first], "row").join(numbers[is_first], "row")
