"""Functions of the parameters, taken draw by draw."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jbirl.analysis.expressions import Expression, Value
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.posterior import Posterior
from jbirl.problem import Problem

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class Derived:
    """The result of `derive`."""

    draws: dict[str, Float[np.ndarray, " samples"]]
    """By name, in the order of `Posterior.flat_draws`."""
    no_mean: dict[str, str]
    """Why a quantity has no mean or sd, for those that have none."""

    def summary(self) -> pd.DataFrame:
        """`mean, sd, q05, median, q95` and `above_zero`, the probability of a value above 0."""
        import pandas as pd

        rows = {}
        for name, draws in self.draws.items():
            moments = (np.nan, np.nan) if name in self.no_mean else (draws.mean(), draws.std(ddof=1))
            rows[name] = *moments, *np.quantile(draws, [0.05, 0.5, 0.95]), np.mean(draws > 0)
        columns = ["mean", "sd", "q05", "median", "q95", "above_zero"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="parameter"), columns)


def derive(posterior: Posterior, expressions: Mapping[str, str] | None = None, /, **more: str) -> Derived:
    """Expressions of the parameters, by name, as in `derive(posterior, minutes="left_turn / time")`.

    They may have arithmetic, comparisons (1 where true), `exp`, `log`, `abs`, `min`, `max`, fixed parameters and
    earlier results. Other names than plain words go in backticks.
    """
    posterior.require_converged()
    fixed = {} if posterior.problem is None else fixed_numbers(posterior.problem)
    found: dict[str, Value] = {}

    def named(name: str) -> Value:
        return found[name] if name in found else value_of(name, posterior.parameters, posterior.flat_draws, fixed)

    for name, text in {**(expressions or {}), **more}.items():
        if posterior.parameters.find(name) >= 0:
            raise InputError(f"{name!r} is a parameter already; give the result another name")
        found[name] = Expression(str(text))(named)
    if not found:
        raise InputError("there is no expression to derive")
    why = "the draws of its denominator, {}, cross 0, so it can be of any size and has no mean or sd; use its median"
    return Derived(
        {name: np.zeros(len(posterior.flat_draws)) + value.draws for name, value in found.items()},
        {name: why.format(value.pole) for name, value in found.items() if value.pole},
    )


def fixed_numbers(problem: Problem) -> dict[str, float]:
    """The weights and settings that are not inferred."""
    space = problem.space
    parts = space.split(np.full(space.size, np.nan))
    numbers = {name: parts[name] for name in (*problem.expert.declared, *space.fixed) if name in parts}
    if space.held is not None:
        numbers |= dict(zip(problem.reward_parameters, parts["reward"], strict=True))
    return {name: float(number) for name, number in numbers.items() if not np.isnan(number)}


def value_of(name: str, parameters: Labels, draws: np.ndarray, fixed: Mapping[str, float]) -> Value:
    if (at := parameters.find(name)) >= 0:
        return Value(draws[..., at].astype(float))
    if name not in fixed:
        raise InputError(f"{parameters.unknown(name, 'parameter')}; other names than plain words go in backticks")
    return Value(np.float64(fixed[name]))
