"""What is known of each subject, and the columns of numbers that it makes."""

from __future__ import annotations

import itertools
import math
import numbers
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.errors import InputError, Origin
from jbirl.labels import Labels, as_label, counted


class Design(NamedTuple):
    """A column for each numeric covariate, and for each level of a text one but its first."""

    names: list[str]
    values: Float[np.ndarray, "listed columns"]
    """For all who are listed, with NaN for a level that no fitted subject has."""


class Covariates:
    """`columns` maps each covariate's name to a number or a text for each of `subjects`."""

    def __init__(
        self, subjects: Iterable[Any], columns: Mapping[Any, Iterable[Any]], origin: Origin | None = None
    ) -> None:
        self.origin = origin or Origin("covariates")
        self.subjects = Labels(map(as_label, subjects))
        is_repeat = np.ones(len(self.subjects), bool)
        is_repeat[np.unique(self.subjects.to_array(), return_index=True)[1]] = False
        self.origin.refuse(is_repeat, lambda row: f"the subject {self.subjects[row]!r} is listed twice")
        self.columns = {as_label(name): self._checked(as_label(name), list(cells)) for name, cells in columns.items()}
        if not self.columns:
            raise self.origin.error("there are no covariates: add a column for each, beside 'subject'")

    def _checked(self, name: str, cells: list[Any]) -> np.ndarray:
        if len(cells) != len(self.subjects):
            raise self.origin.error(f"covariate {name!r} has {len(cells)} values for {len(self.subjects)} subjects")
        is_empty = np.array([_is_empty(cell) for cell in cells], bool)
        self.origin.refuse(is_empty, lambda row: f"the covariate {name!r} is empty for subject {self.subjects[row]!r}")
        is_numeric = all(isinstance(cell, numbers.Real) and not isinstance(cell, bool) for cell in cells)
        if is_numeric:
            return np.array(cells, float)
        groups, spellings = Labels(map(as_label, cells)), dict[str, str]()
        first = [spellings.setdefault(unicodedata.normalize("NFKC", one).casefold().rstrip("."), one) for one in groups]
        self.origin.refuse(
            groups.to_array() != np.array(first, object),
            lambda row: f"the covariate {name!r} has both {first[row]!r} and {groups[row]!r}; spell each group one way",
        )
        return groups.to_array()

    def rows_of(self, subjects: Labels) -> list[int]:
        if missing := [name for name in subjects if self.subjects.find(name) < 0]:
            others = f", as {'is' if len(missing) == 2 else 'are'} {len(missing) - 1:,} more" * (len(missing) > 1)
            raise self.origin.error(f"subject {missing[0]!r} has data but is missing here{others}")
        return [self.subjects.find(name) for name in subjects]

    def design(self, subjects: Labels) -> Design:
        """Numbers are centred and scaled over the fitted `subjects`."""
        fitted, names, parts = np.sort(self.rows_of(subjects)), list[str](), {}
        for name, cells in self.columns.items():
            levels = list(dict.fromkeys(cells[fitted]))
            if len(levels) < 2:
                raise self.origin.error(
                    f"covariate {name!r} is constant: all the subjects with data have {as_label(levels[0])!r}"
                )
            if cells.dtype != object:
                names.append(name)
                parts[name] = ((cells - cells[fitted].mean()) / cells[fitted].std(ddof=1))[:, None]
                continue
            if len(levels) == len(subjects) > 2:
                raise self.origin.error(f"covariate {name!r} is another text for each subject, so it makes no groups")
            names += [f"{name}[{level}]" for level in levels[1:]]
            parts[name] = np.where(
                np.isin(cells, levels)[:, None], cells[:, None] == np.array(levels[1:], object), np.nan
            )
        for (first, one), (later, other) in itertools.combinations(parts.items(), 2):
            both = np.hstack([one, other])[fitted]
            if one.shape == other.shape and np.linalg.matrix_rank(both - both.mean(axis=0), 1e-8) == one.shape[1]:
                raise self.origin.error(
                    f"covariate {later!r} is a copy of {first!r}, so their effects cannot be told apart"
                )
        return Design(names, np.hstack(list(parts.values())))

    def describe(self, subjects: Labels) -> str:
        fitted, parts = np.sort(self.rows_of(subjects)), []
        for name, cells in self.columns.items():
            own = cells[fitted]
            scale = f"against {own[0]!r}" if own.dtype == object else f"mean {own.mean():.4g}, sd {own.std(ddof=1):.4g}"
            parts.append(f"{name} ({scale})")
        unused = len(self.subjects) - len(subjects)
        return ", ".join(parts) + f"; {counted(unused, 'listed subject')} without data" * bool(unused)

    def __repr__(self) -> str:
        return f"Covariates({counted(len(self.subjects), 'subject')}: {', '.join(self.columns)})"


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, numbers.Real):
        return not math.isfinite(cell)
    return cell is None or str(cell).strip() in ("", "<NA>")


def require_covariates(covariates: Any) -> None:
    if not isinstance(covariates, Covariates | None):
        raise InputError("covariates must come from `jbirl.read_subjects` or `jbirl.Covariates`")
