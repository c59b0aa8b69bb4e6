"""The error for bad input, the warning for doubtful input, and the place in the input that they point to."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int


class InputError(ValueError):
    """Input that jbirl refuses. The message names the place and the cause."""


class InputWarning(UserWarning):
    """Input that jbirl takes, but not as it stands: a column is ignored, say, or a sum renormalised."""


@dataclass(frozen=True)
class Origin:
    """Where a table came from: its name and, if they are not 1, 2, 3, ..., the numbers of its rows."""

    name: str
    rows: Int[np.ndarray, " rows"] | Sequence[int] | None = None

    def error(self, cause: str, index: int | np.integer | None = None) -> InputError:
        return InputError(self._message(cause, index))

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
