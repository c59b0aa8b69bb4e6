"""Telling a run's own files by their content, where there is no record of them.

Version 0.1 kept no record, and `cp run/* elsewhere` leaves it behind.
"""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import pandas as pd

from jbirl.inference.posterior import Posterior
from jbirl.io.cells import escape

SUMMARY_COLUMNS = ["mean", "sd", "q05", "q95", "prior_sd", "ess_bulk", "ess_tail", "r_hat"]
FIGURE = re.compile(rb"\x89PNG.{46}Matplotlib.{,120}?IDATx\x01.*IEND.{4}", re.DOTALL)
"""A PNG that Matplotlib wrote at the fastest compression, which jbirl asks for and `savefig` by itself does not."""


def is_summary_of(posterior: Posterior, file: Path) -> bool:
    try:
        table = pd.read_csv(file, dtype=str, keep_default_na=False)
        numbers = table[SUMMARY_COLUMNS].to_numpy(object, copy=True)
        numbers = np.where(numbers == "", "nan", numbers).astype(float)
    except (ValueError, KeyError):
        return False
    return (
        list(table) == ["parameter", *SUMMARY_COLUMNS, *([] if posterior.converged else ["warning"])]
        and list(table["parameter"]) == list(map(escape, posterior.summary().index))
        and np.allclose(numbers, posterior.summary()[SUMMARY_COLUMNS], rtol=1e-6, atol=0, equal_nan=True)
    )


def is_figure_of(posterior: Posterior, file: Path) -> bool:
    has_layout = posterior.problem is None or posterior.problem.mdp.layout is not None
    expected = {"intervals.png": True, "world.png": has_layout, "traces.png": not posterior.converged}
    expected["subjects.png"] = bool(posterior.sections.subjects)
    return expected[file.name] and FIGURE.fullmatch(file.read_bytes()) is not None
