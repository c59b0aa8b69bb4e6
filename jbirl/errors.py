"""The error for bad input, and the place in the input that it points to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int


class InputError(ValueError):
    """Input that jbirl refuses. The message names the place and the cause."""


@dataclass(frozen=True)
class Origin:
    """Where a table came from: its name and, if they are not 1, 2, 3, ..., the numbers of its rows."""

    name: str
    rows: Int[np.ndarray, " rows"] | Sequence[int] | None = None

    def error(self, cause: str, index: int | np.integer | None = None) -> InputError:
        if index is None:
            return InputError(f"{self.name}: {cause}")
        row = index + 1 if self.rows is None else self.rows[int(index)]
        return InputError(f"{self.name}, row {row}: {cause}")
