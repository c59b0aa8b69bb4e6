"""The parameters of a case: the fitted draws, with some set to other values or with a covariate given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jbirl.analysis.batches import Draws
from jbirl.analysis.derived import fixed_numbers, value_of
from jbirl.analysis.expressions import Expression, Value
from jbirl.analysis.players import Players
from jbirl.analysis.whatif.worlds import moved_to
from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, as_label
from jbirl.model.assembly import at_discount
from jbirl.model.model import DISCOUNT
from jbirl.problem import Problem

# Far below what a posterior's sd could show.
LOGIT_TOLERANCE = 1e-7

Settings = dict[str, Expression]


def settings_of_each_case(given: Mapping[str, Any]) -> tuple[dict[str, Settings], str | None]:
    """By what follows `scenario` in the case's name; and the parameter that has several values, if one does."""
    values = {}
    for name, value in given.items():
        listed = [value] if isinstance(value, str) else np.ravel(np.array(value, object))
        values[as_label(name)] = [one for text in listed for one in Expression(as_label(text)).alternatives()]
    for name in (name for name, some in values.items() if len({one.text for one in some}) != max(len(some), 1)):
        raise InputError(f"{name} must be set to one value or to several that differ")
    first = {name: some[0] for name, some in values.items()}
    if not (curves := [name for name, some in values.items() if len(some) > 1]):
        return {"": first}, None
    if len(curves) > 1:
        raise InputError(f"only one parameter may be set to several values, and both {curves[0]} and {curves[1]} are")
    return {f" {curves[0]}={one.text}": first | {curves[0]: one} for one in values[curves[0]]}, curves[0]


def players_of(whole: Problem, case: Problem, draws: Draws, settings: Settings) -> Players:
    """In the `case`'s world, under draws of the `whole` problem. Each subject's own values go into the `settings`."""
    pooled, fixed = whole.pooled.parameters, fixed_numbers(whole)
    columns = np.stack([whole.columns_of(name) for name in whole.sections.subjects or [None]])

    def named(name: str) -> Value:
        if (at := pooled.find(name)) >= 0:
            return Value(draws[:, columns[:, at]])
        return value_of(name, whole.parameters, draws[:, None], fixed)

    values = {name: expression(named).draws for name, expression in settings.items()}
    for name, value in values.items():
        case = _checked_and_fixed(whole, case, name, value)
    for name in values.keys() & set(case.parameters):
        columns[:, pooled.find(name)] = draws.shape[1] + np.arange(len(columns))
        draws = np.hstack([draws, np.broadcast_to(values[name], (len(draws), len(columns)))])
    return Players(case, draws, columns[:, [*map(pooled.find, case.parameters)]], LOGIT_TOLERANCE, whole.in_tasks)


def _checked_and_fixed(whole: Problem, case: Problem, name: str, value: Any) -> Problem:
    """A parameter that θ lacks is changed in the problem. So is the discount, which chooses the solver."""
    is_weight, is_free = case.reward_parameters.find(name) >= 0, case.parameters.find(name) >= 0
    setting, ranges = name.removesuffix(" (expert)"), case.expert.declared | {"discount": DISCOUNT}
    beliefs = () if case.dynamics is None or case.dynamics.beliefs is None else case.dynamics.names
    if not (is_weight or setting in ranges or name in beliefs):
        if whole.parameters.find(name) >= 0:
            raise InputError(f"{name} cannot be set, since only the reward's and the agent's own parameters can")
        raise InputError(f"cannot set an {Labels([*case.reward_parameters, *ranges]).unknown(name, 'parameter')}")
    if np.ndim(value) and not is_free:
        raise InputError(f"{name} was not inferred, so it can be set only to a number that is the same in every draw")
    if is_weight:
        priors = case.prior if isinstance(case.prior, Mapping) else {None: case.prior}
        return case if is_free else case.replace(prior={**priors, name: float(value)})
    for extreme in (np.min(value), np.max(value)) if setting in ranges else ():
        ranges[setting].check(name, float(extreme))
    if setting == "discount" and not np.ndim(value):
        tasks = at_discount(case.mdp, float(value), limits.MAX_DISCOUNT)
        return case.replace(discount=float(value), **moved_to(case, tasks))
    return case if is_free else case.replace(expert=case.expert.at({setting: float(value)}))


def as_given(whole: Problem, draws: Draws, given: Mapping[str, Any]) -> Draws:
    """With every subject at these values of covariates. Each keeps its own distance from where it is expected."""
    if not given:
        return draws
    population = _hierarchy(whole, next(iter(given))).population
    hyper, own = population.split(draws.T)
    design = design_given(whole, given)[..., None]
    shift = population.centres(hyper, design) - population.centres(hyper)
    return population.joined(hyper, population.links.unlinked(population.links.linked(own) + shift)).T


def design_given(whole: Problem, given: Mapping[str, Any]) -> Float[np.ndarray, "subjects columns"]:
    covariates, subjects = whole.covariates, whole.subjects
    assert covariates is not None
    names, listed = covariates.design(subjects)
    design = listed[rows := covariates.rows_of(subjects)]
    for column, value in given.items():
        Labels(covariates.columns).position(column, "covariate")
        if (cells := covariates.columns[column][rows]).dtype == object:
            levels = Labels(covariates.levels(column, subjects))
            chosen = levels[levels.position(value, f"{column} level")]
            design[:, [names.index(f"{column}[{level}]") for level in levels[1:]]] = np.equal(levels[1:], chosen)
        else:
            design[:, names.index(column)] = (_number(column, value) - cells.mean()) / cells.std(ddof=1)
    return design


def _hierarchy(whole: Problem, column: str) -> Any:
    if whole.covariates is None:
        raise InputError(f"{column!r} cannot be given, since this run has no covariates or conditions")
    return whole.hierarchy


def _number(column: str, value: Any) -> float:
    try:
        number = float(value)
    except ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise InputError(f"{column!r} holds numbers, and {as_label(value)!r} is none")
    return number
