"""Subjects' covariates from a table."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from jbirl.core import limits
from jbirl.core.spellings import NO_VALUE, is_code
from jbirl.data.covariates import Covariates, Names, stated_kinds
from jbirl.io import cells
from jbirl.io.clashes import explaining_clashes
from jbirl.io.collecting import numbers_in
from jbirl.io.columns import Renamed
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import SUBJECTS
from jbirl.io.tables import Table


def read_subjects(
    source: Source, *, factor: Names = None, numeric: Names = None, columns: Renamed = None
) -> Covariates:
    """From `subject`, then a column for each covariate.

    One of mostly numbers has a slope. Text, categories and codes such as `01` make groups. Where a covariate could be
    either, such as 1, 2, 3, it must be named in `factor` or in `numeric`.
    """
    with explaining_clashes(source, SUBJECTS, limits.MAX_DECISIONS, columns) as renamed:
        table = read_table(source, SUBJECTS, limits.MAX_DECISIONS, renamed)
    if not len(table.rows):
        raise table.origin.error("there are no subjects")
    subjects, (subject,) = table.define("subject")
    names = [name for name in table.labels if name != "subject"]
    kinds = stated_kinds(names, factor, numeric, table.origin)
    amounts = [name for name in names if (kinds[name] == "numeric" if name in kinds else holds_amounts(table, name))]
    notation = cells.Notation.of([text for name in amounts for text in table.labels[name].texts], table.usual_decimal)
    values = {name: _numbers(table, name, notation) if name in amounts else _levels(table, name) for name in names}
    stated = {kind: [name for name in kinds if kinds[name] == kind] for kind in ("factor", "numeric")}
    return Covariates([subjects[one] for one in subject], values, table.origin, **stated)


def holds_amounts(table: Table, name: str) -> bool:
    """`TRUE` and `FALSE` are two groups."""
    column = table.labels[name]
    if name in table.categories or any(map(is_code, column.texts)):
        return False
    filled = column.where(text not in NO_VALUE for text in column.texts)
    return 2 * column.where(cells.is_number(text) and not text.isalpha() for text in column.texts).sum() > filled.sum()


def _numbers(table: Table, name: str, notation: cells.Notation) -> Any:
    column = table.labels[name]
    values, causes = numbers_in(column, notation, name)
    table.refuse(np.isin(column.codes, list(causes)), lambda row: causes[column.codes[row]])
    return values


def _levels(table: Table, name: str) -> Any:
    levels, (level,) = table.define(name, allow_empty=(name,))
    if name in table.categories:
        texts, codes = table.labels[name]
        return pd.Categorical(np.array([*texts, None], object)[codes], table.categories[name])
    return np.array([*levels, None], object)[level]
