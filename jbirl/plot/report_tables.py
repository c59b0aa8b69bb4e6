"""Numbers and tables as the report's sections show them."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jbirl.plot.intervals import interval_as_text
from jbirl.plot.markup import paragraph, table
from jbirl.posterior import Posterior

MAX_ROWS = 2000


def number(value: float, digits: int = 3) -> str:
    return (f"{value:,.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:z.{digits}g}").replace("-", "−")


def estimate(mean: float, low: float, high: float) -> str:
    return "{} [{},\N{NO-BREAK SPACE}{}]".format(*interval_as_text(mean, low, high))


def estimate_of(draws: Float[np.ndarray, " draws"]) -> str:
    return estimate(draws.mean(dtype=float), *np.quantile(draws, [0.05, 0.95]))


def longest_list(interest: Float[np.ndarray, " rows"], which: str) -> tuple[Int[np.ndarray, " listed"], list[str]]:
    """The rows that a table has room for, in their own order, and a note if some are left out."""
    listed = np.sort(np.argsort(-interest, kind="stable")[:MAX_ROWS])
    note = paragraph(f"Of {len(interest):,} rows, the table lists the {len(listed):,} {which}.")
    return listed, [note] * (len(interest) > len(listed))


def parameter_table(posterior: Posterior, positions: Int[np.ndarray, " rows"]) -> list[str]:
    mean, sd, (low, high), (bulk, tail, r_hat) = posterior.mean, posterior.sd, posterior.interval, posterior.diagnostics
    listed, note = longest_list(np.abs(mean[positions]) / sd[positions], "parameters that are most surely not 0")
    rows = (
        [
            posterior.parameters[i],
            *interval_as_text(mean[i], low[i], high[i]),
            *map(number, (sd[i], posterior.prior_sd[i])),
            *(f"{bulk[i]:,.0f}", f"{tail[i]:,.0f}", f"{r_hat[i]:.3f}"),
        ]
        for i in positions[listed]
    )
    header = ["parameter", "posterior mean", "5% quantile", "95% quantile", "posterior sd", "prior sd"]
    return [*note, table([*header, "bulk ESS", "tail ESS", "R-hat"], rows)]
