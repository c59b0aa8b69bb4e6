"""What is known of each subject, and the columns of numbers that it makes."""

from __future__ import annotations

import itertools
import json
import numbers
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float

from jbirl.core.errors import InputError, Origin
from jbirl.core.labels import Labels, as_label, counted
from jbirl.core.spellings import NO_VALUE, NUMBER, as_shown, is_code
from jbirl.core.wording import option

Names: TypeAlias = str | Iterable[str] | None

# A number, perhaps with a currency or a unit, that is no ordinal such as `4th`.
_AMOUNT = re.compile(r"[$£€¥<>~]?\s*([+-]?\d[\d.,]*)\s*(?!(?:st|nd|rd|th)\b)((?:[^\W\d]|[%°$£€¥]).*)?")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*")


class Design(NamedTuple):
    """A column for each numeric covariate, and for each level of a factor but its first."""

    names: list[str]
    values: Float[np.ndarray, "listed columns"]
    """For all who are listed, with NaN for an empty cell and for a level that no fitted subject has."""


class Covariates:
    """`columns` maps each covariate's name to a value for each of `subjects`.

    Numbers have a slope. Text makes groups, in order of first appearance, and a pandas category in its own order.
    Where a covariate could be either, such as 1, 2, 3, it must be named in `factor` or in `numeric`.
    """

    def __init__(
        self,
        subjects: Iterable[Any],
        columns: Mapping[Any, Iterable[Any]],
        origin: Origin | None = None,
        *,
        factor: Names = None,
        numeric: Names = None,
    ) -> None:
        self.origin = origin or Origin("covariates")
        self.subjects = Labels(map(as_label, subjects))
        is_repeat = np.ones(len(self.subjects), bool)
        is_repeat[np.unique(self.subjects.to_array(), return_index=True)[1]] = False
        self.origin.refuse(is_repeat, lambda row: f"the subject {self.subjects[row]!r} is listed twice")
        given = {as_label(name): cells for name, cells in columns.items()}
        if not given:
            raise self.origin.error("there are no covariates: add a column for each, beside 'subject'")
        kinds = stated_kinds(list(given), factor, numeric, self.origin)
        self.columns: dict[str, np.ndarray] = {}
        """Floats, with NaN for an empty cell, or else labels, with `""`."""
        self._order: dict[str, list[str]] = {}
        """Of the levels of each category."""
        self._unstated: set[str] = set()
        """Those taken to be numeric. A row without data, such as a sheet's mean, can hide that they are codes."""
        for name, cells in given.items():
            if isinstance(dtype := getattr(cells, "dtype", None), pd.CategoricalDtype) and kinds.get(name) != "numeric":
                self._order[name], kinds[name] = [_level(one) for one in dtype.categories], "factor"
            self.columns[name] = self._checked(name, self._in_order(name, cells, subjects), kinds.get(name))

    def _in_order(self, name: str, cells: Any, subjects: Any) -> list[Any]:
        """A value for each subject. A mapping, or a series whose index is the subjects, is aligned with them."""
        if isinstance(cells, pd.Series) and not isinstance(cells.index, pd.RangeIndex):
            is_beside = isinstance(subjects, pd.Series) and subjects.index.equals(cells.index)
            if not is_beside and cells.index.is_unique and set(map(as_label, cells.index)) >= set(self.subjects):
                cells = cells.to_dict()
        if isinstance(cells, Mapping):
            return list(map({as_label(subject): cell for subject, cell in cells.items()}.get, self.subjects))
        if not isinstance(cells, Iterable) or getattr(cells, "ndim", 1) != 1:
            raise self.origin.error(f"covariate {name!r} must be a sequence with one value for each subject")
        values = [np.asarray(cell)[()] if hasattr(cell, "__array__") else cell for cell in cells]
        if len(values) != len(self.subjects):
            raise self.origin.error(f"covariate {name!r} has {len(values)} values for {len(self.subjects)} subjects")
        return values

    def _checked(self, name: str, cells: list[Any], kind: str | None) -> np.ndarray:
        blanks = NO_VALUE.difference(self._order.get(name, ())) | {""}
        texts = Labels("" if cell is None or _level(cell) in blanks else _level(cell) for cell in cells)
        filled = [cell for cell, text in zip(cells, texts, strict=True) if text]
        if not filled:
            raise self.origin.error(f"the covariate {name!r} is empty")
        if kind == "numeric" or (kind is None and all(map(_is_number, filled))):
            values = np.array(
                [self._number(name, row, cell) if texts[row] else np.nan for row, cell in enumerate(cells)]
            )
            self.origin.refuse(np.isinf(values), f"the covariate {name!r} is not a finite number")
            if kind is None:
                self._unstated.add(name)
                self._refuse_codes(name, values[~np.isnan(values)])
            return values
        levels = Labels(dict.fromkeys(filter(None, texts)))
        levels.refuse_lookalikes(f"{name} level", self.origin, [np.array([*map(levels.find, texts)])])
        if kind is None and (amount := _an_amount(levels)):
            raise self.origin.error(
                f"the covariate {name!r} is text, but {amount!r} looks like an amount. Give plain numbers for a slope, "
                f"or pass {option('factor', name)} to make a group of each value",
                texts.index(amount),
            )
        return texts.to_array()

    def _refuse_codes(self, name: str, values: Float[np.ndarray, " subjects"]) -> None:
        if may_be_groups(distinct := np.unique(values), len(values)):
            raise self.origin.error(
                f"the covariate {name!r} has the values {', '.join(map(as_label, distinct))}, which may be groups or "
                f"amounts. Pass {option('factor', name)} to compare the groups, or {option('numeric', name)} for one "
                "slope"
            )

    def _number(self, name: str, row: int, cell: Any) -> float:
        try:
            return float(cell)
        except (TypeError, ValueError):
            raise self.origin.error(f"{as_label(cell)!r} in the covariate {name!r} is not a number", row) from None

    def rows_of(self, subjects: Labels) -> list[int]:
        if missing := [name for name in subjects if self.subjects.find(name) < 0]:
            others = f", as {'is' if len(missing) == 2 else 'are'} {len(missing) - 1:,} more" * (len(missing) > 1)
            raise self.origin.error(f"subject {missing[0]!r} has data but is missing here{others}")
        return [self.subjects.find(name) for name in subjects]

    def levels(self, name: str, subjects: Labels) -> list[str]:
        """The groups of a factor that these `subjects` are in. The others' effects are against the first."""
        present = dict.fromkeys(self.columns[name][np.sort(self.rows_of(subjects))])
        return [level for level in self._order.get(name, present) if level in present]

    def design(self, subjects: Labels) -> Design:
        """Numbers are centred and scaled over the fitted `subjects`. Only those need every covariate."""
        fitted, names, parts = np.sort(self.rows_of(subjects)), list[str](), {}
        for name, cells in self.columns.items():
            self._require_filled(name, np.isin(np.arange(len(cells)), fitted))
            if len(set(cells[fitted])) < 2:
                raise self.origin.error(
                    f"covariate {name!r} is constant: all the subjects with data have {as_label(cells[fitted[0]])!r}"
                )
            if name in self._unstated:
                self._refuse_codes(name, cells[fitted])
            if cells.dtype != object:
                names.append(name)
                parts[name] = ((cells - cells[fitted].mean()) / cells[fitted].std(ddof=1))[:, None]
                continue
            if len(levels := self.levels(name, subjects)) == len(subjects) > 2:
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

    def _require_filled(self, name: str, is_fitted: Bool[np.ndarray, " listed"]) -> None:
        cells = self.columns[name]
        is_empty = cells == "" if cells.dtype == object else np.isnan(cells)
        self.origin.refuse(
            is_empty & is_fitted, lambda row: f"the covariate {name!r} is empty for subject {self.subjects[row]!r}"
        )

    def describe(self, subjects: Labels) -> str:
        fitted, parts = np.sort(self.rows_of(subjects)), []
        for name, cells in self.columns.items():
            if cells.dtype == object:
                parts.append(f"{name} (against {self.levels(name, subjects)[0]!r})")
            else:
                parts.append(f"{name} (mean {cells[fitted].mean():.4g}, sd {cells[fitted].std(ddof=1):.4g})")
        unused = len(self.subjects) - len(subjects)
        return ", ".join(parts) + f"; {counted(unused, 'listed subject')} without data" * bool(unused)

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset(
            {f"covariate_{at}": ("subject", cells) for at, cells in enumerate(self.columns.values())},
            {"subject": self.subjects.to_array(), "covariate": Labels(self.columns).to_array()},
            {"levels": json.dumps(self._order)},
        )

    @staticmethod
    def from_dataset(saved: xr.Dataset) -> Covariates:
        """As they were fitted, so nothing is asked or checked again."""
        loaded = object.__new__(Covariates)
        loaded.origin, loaded.subjects = Origin("covariates"), Labels(saved["subject"].values.tolist())
        loaded._unstated = set()
        loaded.columns, loaded._order = {}, json.loads(saved.attrs.get("levels", "{}"))
        for at, name in enumerate(saved["covariate"].values.tolist()):
            cells = saved[f"covariate_{at}"].values
            loaded.columns[name] = cells if cells.dtype.kind == "f" else np.array(cells.tolist(), object)
        return loaded

    def __repr__(self) -> str:
        return f"Covariates({counted(len(self.subjects), 'subject')}: {', '.join(self.columns)})"


def stated_kinds(names: list[str], factor: Names, numeric: Names, origin: Origin) -> dict[str, str]:
    """`factor` or `numeric`, for each of the covariates `names` that the user has named as one."""
    kinds: dict[str, str] = {}
    for kind, stated in (("factor", factor), ("numeric", numeric)):
        for name in map(as_label, [stated] if isinstance(stated, str) else () if stated is None else stated):
            if name not in names:
                raise origin.error(f"{option(kind, name)}: {Labels(names).unknown(name, 'covariate')}")
            if kinds.setdefault(name, kind) != kind:
                raise origin.error(f"{option('factor', name)} and {option('numeric', name)} clash")
    return kinds


def _level(cell: Any) -> str:
    return as_shown(as_label(cell).strip())


def _is_number(cell: Any) -> bool:
    return isinstance(cell, numbers.Real | Decimal) and not isinstance(cell, bool)


def may_be_groups(distinct: Float[np.ndarray, " distinct"], n_subjects: int) -> bool:
    """Codes count from 0 or 1, though some may be unused, or stand apart as 99 does. A group has several members."""
    if not 3 <= len(distinct) <= min(9, n_subjects - 1) or (distinct != np.round(distinct)).any():
        return False
    return bool(distinct[0] in (0, 1) and (distinct[-1] <= 9 or distinct[1] == distinct[0] + 1))


def _an_amount(levels: Labels) -> str | None:
    """One of `levels`, if they are mostly dates, or amounts such as `23y`. Two groups say the same as a slope."""
    found = {level: match for level in levels if (match := _AMOUNT.fullmatch(level))}
    values, units = {match[1] for match in found.values()}, {match[2] for match in found.values() if match[2]}
    if all(map(NUMBER.fullmatch, levels)):
        distinct = np.unique([float(level) for level in levels])
        # Ages from 08 to 45 are padded too, but codes count from 0 or 1.
        are_codes = distinct[0] in (0, 1) and any(map(is_code, levels))
        if are_codes or may_be_groups(distinct, len(levels) + 1) or all(map(is_code, levels)):
            return None
    # Classes such as 1a, 1b, 2a and 2b have as many letters as numbers.
    amounts = [*found] if len(values) > len(units) else []
    amounts += filter(_DATE.fullmatch, levels)
    if len(amounts) < 3 or 2 * len(amounts) <= len(levels):
        return None
    return next((level for level in amounts if not NUMBER.fullmatch(level)), amounts[0])


def require_covariates(covariates: Any) -> None:
    if not isinstance(covariates, Covariates | None):
        raise InputError("covariates must come from `jbirl.read_subjects` or `jbirl.Covariates`")
