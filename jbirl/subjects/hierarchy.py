"""From a user's choices to a population: what varies, what is correlated, the names, and the default priors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jbirl import limits
from jbirl.errors import InputError
from jbirl.labels import Labels
from jbirl.model.parameters import SETTINGS
from jbirl.model.prior_text import OnePrior
from jbirl.model.priors import Block, Normal, Prior, block_of, bounded_block, compact, quartile_sd
from jbirl.model.problem import Problem
from jbirl.subjects.covariates import Design
from jbirl.subjects.population import Links, Population
from jbirl.subjects.spread_priors import Correlations, HalfNormal, lkj_partials
from jbirl.wording import option

MAX_CORRELATED_BY_DEFAULT, MAX_CORRELATED = 10, 30


class Hierarchy(NamedTuple):
    population: Population
    varying: Labels
    names: Labels
    """Of the sds, the correlations and the effects."""


def hierarchy_of(
    pooled: Problem, vary: list[str] | None, kind: str | None, design: Design, priors: Mapping[str, OnePrior]
) -> Hierarchy:
    """`design` has a row for each of the subjects, and `priors` replace defaults."""
    varying = _varying(pooled, vary)
    own = [pooled.parameters[index] for index in varying]
    by_state = int(np.sum(varying < pooled.space.weights)) if pooled.reward is None else 0
    correlated = _correlated(kind, len(own) - by_state, by_state)
    modelled = pooled.space.size - pooled.sections.probabilities
    limits.require_within(
        len(design.values) * modelled**2,
        limits.MAX_SUBJECT_TERMS,
        "subjects × parameters²",
        "the hierarchy (use features, or pool the subjects)",
    )
    survey = pooled.joint_prior.survey()
    low, high, sd = survey.low[varying], survey.high[varying], survey.sd[varying]
    sd = np.where(np.isfinite(sd), sd, quartile_sd(survey.draws)[varying])
    scale = np.where(np.isfinite(low) | np.isfinite(high), 1.0, sd)
    sd_of = np.maximum(np.arange(len(own)) - max(by_state - 1, 0), 0)
    sd_scale = np.sqrt(np.bincount(sd_of, scale**2) / np.bincount(sd_of))
    effect_scale = np.repeat(scale, len(design.names))

    sds = [f"sd({name})" for name in ["reward"] * bool(by_state) + own[by_state:]]
    pairs = [f"cor({first},{later})" for first, later in itertools.combinations(own[len(own) - correlated :], 2)]
    effects = [f"{name}:{column}" for name in own for column in design.names]
    names = Labels([*sds, *pairs, *effects])
    for name in priors.keys() - names.positions.keys():
        raise InputError(f"a prior is given for an {Labels([*names, *pooled.parameters]).unknown(name, 'parameter')}")
    for name in priors.keys() & set(pairs[correlated - 1 :]):
        raise InputError(
            f"{name} cannot have a prior of its own, since the correlations before it limit what it can be; "
            f"only those with {own[-correlated]!r} can"
        )

    head = pooled.joint_prior.extended(_prior(sds, priors, lambda rest: HalfNormal(sd_scale[rest]), (np.inf, 0.0)))
    if pairs:
        partials = _prior(pairs, priors, lambda rest: lkj_partials(correlated, rest), (1.0, -1.0))
        head = head.extended(Prior.of(Correlations(partials, correlated), len(pairs)))
    if effects:
        head = head.extended(_prior(effects, priors, lambda rest: Normal(0 * effect_scale[rest], effect_scale[rest])))
    population = Population(
        head, Links.of(low, high), design.values, varying, sd_of, pooled.space.size, len(sds), correlated
    )
    return Hierarchy(population, Labels(own), names)


def _varying(pooled: Problem, vary: list[str] | None) -> np.ndarray:
    space, weights = pooled.space, list(range(pooled.space.weights))
    known = Labels(pooled.parameters[: space.size - pooled.sections.probabilities])
    chosen = weights if vary is None else []
    for name in vary or ():
        if known.find(name) >= 0:
            chosen.append(known.find(name))
        elif name == "reward":
            chosen += weights
        elif name == "none":
            raise InputError(f"{option('vary', 'none')} pools the subjects, so it cannot stand beside other names")
        elif name in SETTINGS:
            raise InputError(f"{name} cannot vary by subject, since it is not inferred; give it a prior")
        else:
            raise InputError(f"cannot vary an {known.unknown(name, 'parameter')}")
    return np.unique(chosen)


def _correlated(kind: str | None, others: int, by_state: int) -> int:
    if kind not in (None, "correlated", "independent"):
        raise InputError(f"the population must be 'correlated' or 'independent', got {kind!r}")
    if kind == "correlated":
        if by_state > 1 and others < 2:
            raise InputError("rewards by state share one sd(reward) and have no correlations; features can have them")
        limits.require_within(others, MAX_CORRELATED, "correlated parameters", "the population")
    is_correlated = others <= MAX_CORRELATED_BY_DEFAULT if kind is None else kind == "correlated"
    return others if is_correlated and others > 1 else 0


def _prior(
    names: list[str], given: Mapping[str, OnePrior], default: Callable[[list[int]], Block], bounds: Any = None
) -> Prior:
    rest = [index for index, name in enumerate(names) if name not in given]
    parts = [(default(rest), rest)] if rest else []
    for index, name in enumerate(names):
        if name in given:
            parts.append(
                (block_of(given[name], 1) if bounds is None else bounded_block(name, given[name], *bounds), [index])
            )
    return Prior(tuple(block for block, _ in parts), tuple(compact(covered) for _, covered in parts))
