"""The parameters of a case: the fitted draws, with some set to other values or with a covariate given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.analysis.batches import Draws
from jbirl.analysis.derived import fixed_numbers, value_of
from jbirl.analysis.expressions import Expression, Value
from jbirl.analysis.players import Players
from jbirl.analysis.whatif.starts import Design
from jbirl.analysis.whatif.worlds import moved_to
from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, as_label
from jbirl.model.assembly import at_discount
from jbirl.model.memberships import assessed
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


class Cast(NamedTuple):
    """Who plays the episodes of a case."""

    types: list[Players]
    """One for each type, or one in all. Their subjects are the design's members."""
    shares: Float[np.ndarray, "#subjects types draws"]
    switch: Float[np.ndarray, "types types draws"] | None
    """The chance of each type after each, if they change within an episode."""

    @property
    def problem(self) -> Problem:
        return self.types[0].problem

    @property
    def n_draws(self) -> int:
        return self.shares.shape[-1]

    def weights(self, design: Design, rows: Any, draw: Any) -> Float[np.ndarray, "n types"]:
        """Of these episodes of the design under these draws, shared among the types."""
        return design.weight[rows, None] * self.shares[design.owner[rows] * (len(self.shares) > 1), :, draw]


def cast_of(
    whole: Problem, case: Problem, draws: Draws, design: Design, given: Mapping[str, Any], settings: Settings
) -> Cast:
    """In the `case`'s world, under draws of the `whole` problem. Each member's own values go into the `settings`."""
    names, fixed, mixture = whole.pooled.parameters, fixed_numbers(whole.pooled), whole.mixture
    conditions = {column: value for column, value in given.items() if column in whole.columns}
    covariates = _design_given(whole, {column: given[column] for column in given.keys() - conditions.keys()})
    by_type = mixture.chances.by_type(draws.T).T[:, :, None] if mixture else _of_subjects(whole, draws, covariates)
    theta = np.empty((len(draws), by_type.shape[1], len(design.members), len(names)))
    for member, (who, regime) in enumerate(design.members):
        own = whole.pooled.shifted(by_type[:, :, who].reshape(-1, len(names)), regime | conditions)
        theta[:, :, member] = own.reshape(len(draws), -1, len(names))
    if (carried := getattr(case, "carried", None)) is not None:
        if whole.hierarchy is not None or whole.conditions:
            raise InputError(f"state {carried.new[0]!r} is new, and rewards carry over only from a fit of one for all")
        kept, drawn = [at for at, name in enumerate(names) if name not in carried.new], carried(theta[:, 0, 0])
        drawn = np.broadcast_to(drawn[:, None, None, carried.fitted < 0], (*theta.shape[:3], len(carried.new)))
        names, theta = Labels([*(names[at] for at in kept), *carried.new]), np.append(theta[..., kept], drawn, axis=-1)

    def named(name: str) -> Value:
        if (at := names.find(name)) >= 0:
            return Value(theta[..., at].copy())
        return value_of(name, whole.parameters, draws[:, None, None], fixed)

    for name, value in {name: expression(named).draws for name, expression in settings.items()}.items():
        case = _checked_and_fixed(whole, case, name, value)
        if name in names.positions:
            theta[..., names.positions[name]] = value
    columns = np.arange(theta[0, 0].size).reshape(-1, len(names))[:, [*map(names.find, case.parameters)]]
    types = [
        Players(case, own.reshape(len(draws), -1), columns, LOGIT_TOLERANCE, whole.in_tasks)
        for own in theta.swapaxes(0, 1)
    ]
    if mixture is None:
        return Cast(types, np.ones((1, 1, len(draws))), None)
    shares = np.exp(mixture.chances.log_shares(draws.T, covariates))
    if mixture.by == "subject" and len(only := np.unique(design.owner[design.weight > 0])) == 1 and covariates is None:
        # One subject's own data say which type it is.
        likelihood: Any = whole.likelihood
        shares = np.concatenate([some[:, only] for _, some in assessed(likelihood, draws)]).transpose(1, 2, 0)
    return Cast(types, shares, mixture.chances.switch(draws.T) if mixture.by == "decision" else None)


def _checked_and_fixed(whole: Problem, case: Problem, name: str, value: Any) -> Problem:
    """A parameter that θ lacks is changed in the problem. So is the discount, which chooses the solver."""
    is_weight, is_free = case.reward_parameters.find(name) >= 0, case.parameters.find(name) >= 0
    setting, ranges = name.removesuffix(" (expert)"), case.expert.declared | {"discount": DISCOUNT}
    beliefs = () if case.dynamics is None or case.dynamics.beliefs is None else case.dynamics.names
    if not (is_weight or setting in ranges or name in beliefs):
        if whole.parameters.find(name) >= 0:
            raise InputError(
                f"{name} cannot be set, since only the reward's and the agent's own parameters can, for all alike"
            )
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


def _of_subjects(whole: Problem, draws: Draws, covariates: Any) -> Float[np.ndarray, "draws 1 subjects pooled"]:
    """Under other `covariates`, each keeps its own distance from where it is expected."""
    if covariates is not None and whole.hierarchy is not None:
        population = whole.hierarchy.population
        hyper, own = population.split(draws.T)
        shift = population.centres(hyper, covariates[..., None]) - population.centres(hyper)
        draws = population.joined(hyper, population.links.unlinked(population.links.linked(own) + shift)).T
    return draws[:, None, np.stack([whole.columns_of(name) for name in whole.sections.subjects or [None]])]


def _design_given(whole: Problem, given: Mapping[str, Any]) -> Float[np.ndarray, "subjects columns"] | None:
    """The covariates' columns of numbers, with these values for every subject."""
    covariates, subjects = whole.covariates, whole.subjects
    for column in given:
        if not (known := Labels([*(covariates.columns if covariates else ()), *whole.columns])):
            raise InputError(f"{column!r} cannot be given, since this run has no covariates or conditions")
        if column not in known:
            raise InputError(known.unknown(column, "covariate or condition"))
    if not given or covariates is None:
        return None
    names, listed = covariates.design(subjects)
    design = listed[rows := covariates.rows_of(subjects)]
    for column, value in given.items():
        if (cells := covariates.columns[column][rows]).dtype == object:
            levels = Labels(covariates.levels(column, subjects))
            chosen = levels[levels.position(value, f"{column} level")]
            design[:, [names.index(f"{column}[{level}]") for level in levels[1:]]] = np.equal(levels[1:], chosen)
        else:
            design[:, names.index(column)] = (_number(column, value) - cells.mean()) / cells.std(ddof=1)
    return design


def _number(column: str, value: Any) -> float:
    try:
        number = float(value)
    except ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise InputError(f"{column!r} holds numbers, and {as_label(value)!r} is none")
    return number
