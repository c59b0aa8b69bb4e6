"""Subjects' covariates from a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from jbirl import limits
from jbirl.io import cells
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Renamed
from jbirl.io.parsing import Source, numbers_in, read_table
from jbirl.io.schema import SUBJECTS
from jbirl.io.tables import EMPTY, Table, twins
from jbirl.subjects.covariates import Covariates


def read_subjects(source: Source, *, columns: Renamed = None) -> Covariates:
    """From `subject`, then a column for each covariate. One of mostly numbers is numeric, and others are text."""
    with explaining_clashes(source, SUBJECTS, limits.MAX_DECISIONS, columns) as renamed:
        table = read_table(source, SUBJECTS, limits.MAX_DECISIONS, renamed)
    if not len(table.rows):
        raise table.origin.error("there are no subjects")
    subjects, (subject,) = table.define("subject")
    names = [name for name in table.labels if name != "subject"]
    numeric = [name for name in names if _is_numeric(table, name)]
    notation = cells.Notation.of([text for name in numeric for text in table.labels[name].texts], table.usual_decimal)
    values = {name: _numbers(table, name, notation) if name in numeric else _levels(table, name) for name in names}
    return Covariates([subjects[one] for one in subject], values, table.origin)


def _is_numeric(table: Table, name: str) -> bool:
    """`TRUE` and `FALSE` are two groups."""
    column = table.labels[name]
    filled = column.where(text not in cells.NO_VALUE for text in column.texts)
    if not filled.any():
        raise table.origin.error(f"the covariate {name!r} is empty")
    return 2 * column.where(cells.is_number(text) and not text.isalpha() for text in column.texts).sum() > filled.sum()


def _numbers(table: Table, name: str, notation: cells.Notation) -> Any:
    column = table.labels[name]
    values, causes = numbers_in(column, notation, name)
    table.refuse(np.isin(column.codes, list(causes)), lambda row: causes[column.codes[row]])
    _require_filled(table, name, np.isnan(values))
    table.refuse(np.isinf(values), f"the covariate {name!r} is not a finite number")
    return values


def _levels(table: Table, name: str) -> list[str]:
    _require_filled(table, name, table.labels[name].codes == EMPTY)
    levels, (level,) = table.define(name)
    if blanks := sorted(cells.NO_VALUE.intersection(levels)):
        table.origin.warn(f"{blanks[0]!r} is taken to be a level of the covariate {name!r}, and not an empty cell")
    for first, other, *_ in twins(list(map(cells.loose_spelling, levels)))[:1]:
        table.origin.warn(f"the level {levels[other]!r} of {name!r} is taken to differ from {levels[first]!r}")
    return [levels[one] for one in level]


def _require_filled(table: Table, name: str, is_empty: np.ndarray) -> None:
    table.refuse(is_empty, lambda row: f"the covariate {name!r} is empty for subject {table.label('subject', row)!r}")
