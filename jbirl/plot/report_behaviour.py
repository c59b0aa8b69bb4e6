"""The report's comparison of groups in units of behaviour, as `jbirl predict --given` makes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from jbirl.analysis.whatif.predict import predict
from jbirl.analysis.whatif.prediction import DIFFERENCE
from jbirl.core.errors import InputError
from jbirl.plot.markup import paragraph, table
from jbirl.plot.report_tables import estimate, number
from jbirl.posterior import Posterior
from jbirl.problem import Problem

COMPARISONS, ROWS_A_QUANTITY = 4, 4
DRAWS = 100
WORDS = {"length": "decisions{}", "action": "times that {} is taken", "ends": "chance of ending at {}"}


def in_behaviour(posterior: Posterior, problem: Problem) -> list[str]:
    pieces = [
        paragraph(
            "What that comes to in one episode: every subject is given the one value and then the other, and keeps all "
            "else that is its own. jbirl predict --given has more."
        )
    ]
    for column, values in itertools.islice(_comparisons(problem), COMPARISONS):
        try:
            prediction = predict(posterior, given={column: values}, draws=DRAWS)
        except InputError as error:
            return [paragraph(f"The groups are not compared in units of behaviour here, since {error}.")]
        found, rows = prediction.summary(), []
        change = found.loc[DIFFERENCE, "mean"].abs()
        for quantity, words in WORDS.items():
            for label in change[change.index.get_level_values(0) == quantity].nlargest(ROWS_A_QUANTITY).index:
                if found.loc[(DIFFERENCE, *label), "sd"] > 1e-9:
                    cells = (found.loc[(case, *label), ["mean", "q05", "q95"]] for case in prediction.cases)
                    rows.append([words.format(label[1]), *(estimate(*cell) for cell in cells)])
        names = (f"{column} {value if isinstance(value, str) else number(value)}" for value in values)
        pieces.append(table(["expected", *names, "difference"], rows))
    return pieces


def _comparisons(problem: Problem) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Each level against the first, and one sd above a number's mean against that mean."""
    assert problem.covariates is not None
    for column, cells in problem.covariates.columns.items():
        if cells.dtype == object:
            first, *others = problem.covariates.levels(column, problem.subjects)
            yield from ((column, (first, level)) for level in others)
        else:
            fitted = cells[problem.covariates.rows_of(problem.subjects)]
            yield column, (fitted.mean(), fitted.mean() + fitted.std(ddof=1))
