"""The choice among a problem's targets, where the most promising one turns out slow.

Each is judged by the work that it would take to converge, so the choice does not depend on the clock.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jbirl.inference.checkpoint import Counters

# In multiplications: some ten seconds, which is worth the compilation of another target.
SLOW = 3e11
# Chains that need more draws than this each are not mixing, and may need any number.
MAX_DRAWS = 3000
MAX_SHORTFALL = 100


def after_check(
    counters: Counters, names: Sequence[str], shortfall: float, work_an_iteration: float, *, is_favourite: bool = False
) -> str:
    """The target to go on with, given how many times as many draws the present one needs.

    A favourite is kept for as long as its chains mix at all.
    """
    if counters.target in counters.forecasts or len(names) == 1 or shortfall <= 1:
        return counters.target
    draws = min(shortfall, MAX_SHORTFALL) * counters.sampled
    forecast = draws * work_an_iteration + (SLOW if draws > MAX_DRAWS else 0)
    untried = [name for name in names if name not in (*counters.forecasts, counters.target)]
    if untried and (forecast < SLOW or (is_favourite and draws <= MAX_DRAWS)):
        return counters.target
    counters.forecasts = {**counters.forecasts, counters.target: forecast}
    return untried[0] if untried else _best(counters)


def during_trial(counters: Counters) -> str:
    """A target is given up once it has taken as much work as an earlier one would have needed in all."""
    if counters.target in counters.forecasts or counters.work <= min(counters.forecasts.values(), default=math.inf):
        return counters.target
    counters.forecasts = {**counters.forecasts, counters.target: math.inf}
    return _best(counters)


def _best(counters: Counters) -> str:
    return min(counters.forecasts, key=counters.forecasts.__getitem__)
