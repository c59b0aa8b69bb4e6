"""The error for bad input, the warning for doubtful input, and the place in the input that they point to."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Int

Cause: TypeAlias = str | Callable[[int], str]
"""What is wrong with a row, in words or as a function of its index."""


class InputError(ValueError):
    """Input that jbirl refuses. The message names the place and the cause."""


class RowError(InputError):
    """A fault of some rows. The message names one and counts them all."""

    def __init__(self, message: str, rows: Int[np.ndarray, " faulty"], causes: Callable[[], list[str]]) -> None:
        super().__init__(message)
        self.rows, self.causes = rows, causes

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


class InputWarning(UserWarning):
    """Input that jbirl takes, but not as it stands: a column is ignored, say, or a sum renormalised."""


@dataclass(frozen=True)
class Origin:
    """Where a table came from: its name and, if they are not 1, 2, 3, ..., the numbers of its rows."""

    name: str
    rows: Int[np.ndarray, " rows"] | Sequence[int] | None = None

    def error(self, cause: str, index: int | np.integer | None = None) -> InputError:
        return InputError(self._message(cause, index))

    def fault(
        self, faulty: Bool[np.ndarray, " rows"], cause: Cause, shown: int | np.integer | None = None
    ) -> RowError | None:
        """None if no row is `faulty`. The message names the one that is `shown`, or else the first."""
        if not len(indices := np.flatnonzero(faulty)):
            return None
        rows = np.asarray(self.among(indices).rows)
        why = cause if callable(cause) else lambda _: cause
        shown = int(indices[np.argmin(rows)] if shown is None else shown)
        shared = f"{len(rows):,} rows have this fault" if len(rows) > 1 else "only 1 row has this fault"
        return RowError(f"{self._message(why(shown), shown)} ({shared})", rows, lambda: [*map(why, indices.tolist())])

    def refuse(self, faulty: Bool[np.ndarray, " rows"], cause: Cause, shown: int | np.integer | None = None) -> None:
        if fault := self.fault(faulty, cause, shown):
            raise fault

    def among(self, indices: Int[np.ndarray, " some"]) -> Origin:
        """Of some of the rows."""
        return Origin(self.name, indices + 1 if self.rows is None else np.asarray(self.rows)[indices])

    def warn(self, cause: str, index: int | np.integer | None = None) -> None:
        warnings.warn(self._message(cause, index), InputWarning, stacklevel=2)

    def _message(self, cause: str, index: int | np.integer | None) -> str:
        if index is None:
            return f"{self.name}: {cause}"
        row = index + 1 if self.rows is None else self.rows[int(index)]
        return f"{self.name}, row {row}: {cause}"
