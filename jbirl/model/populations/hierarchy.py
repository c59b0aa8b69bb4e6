"""From a user's choices to a population: what varies, what is correlated, the names, and the default priors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.core import limits
from jbirl.core.digest import digest
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, as_label, counted
from jbirl.core.wording import option
from jbirl.data.covariates import Covariates, Design
from jbirl.model.parameters.declared import Parameter
from jbirl.model.parameters.held import Held
from jbirl.model.parameters.layout import Layout
from jbirl.model.parameters.prior_text import is_number
from jbirl.model.parameters.priors import Block, JointPrior, Normal, compact, quartile_sd
from jbirl.model.parameters.space import COMMON, Sections
from jbirl.model.parameters.spread_priors import Correlations, HalfNormal, lkj_partials
from jbirl.model.populations.population import Links, Population

MAX_CORRELATED_BY_DEFAULT, MAX_CORRELATED = 10, 30
NAMES_SHOWN = 8
SD, CORRELATION, EFFECT = Parameter(1.0, 0, excluded=(0,)), Parameter(0.0, -1, 1, excluded=(-1, 1)), Parameter(0.0)


class Hierarchy(NamedTuple):
    population: Population
    subjects: Labels
    varying: Labels
    names: Labels
    """Of the sds, correlations and effects that are inferred, and then of each subject's values."""
    covariates: Covariates | None
    listed: Design
    """With a row for all whom the covariates list."""

    @staticmethod
    def require_subjects(subjects: Labels, named: list[tuple[str, Labels]]) -> None:
        """`named` has those that each kind of evidence names."""
        if len(subjects) < 2:
            raise InputError(
                f"parameters vary between subjects, and the data name {counted(len(subjects), 'subject')}; "
                "add a column 'subject'"
            )
        for kind in (kind for kind, names in named if not names):
            raise InputError(
                f"the {kind} name no subject, though the other evidence does; "
                f"add a column 'subject', or pool all with {option('vary', 'none')}"
            )

    @staticmethod
    def of(
        pooled: Layout,
        sections: Sections,
        subjects: Labels,
        vary: tuple[str, ...] | None,
        correlation: str | None,
        covariates: Covariates | None,
        priors: Mapping[str, Any],
        *,
        by_state: bool,
    ) -> Hierarchy:
        """`priors` replace defaults. With rewards `by_state`, the weights share one sd."""
        modelled = pooled.space.size - sections.probabilities
        what, remedy = "subjects × parameters²", "the hierarchy (use features, or pool the subjects)"
        limits.require_within(len(subjects) * modelled**2, limits.MAX_SUBJECT_TERMS, what, remedy)
        listed = Design([], np.zeros((len(subjects), 0))) if covariates is None else covariates.design(subjects)
        design = listed.values if covariates is None else listed.values[covariates.rows_of(subjects)]

        varying = _varying(pooled, Labels(pooled.names[:modelled]), vary)
        own, sharing = [pooled.names[at] for at in varying], by_state * int(np.sum(varying < pooled.space.weights))
        correlated = _correlated(correlation, len(own) - sharing, sharing)
        survey = pooled.prior.survey()
        low, high, sd = survey.low[varying], survey.high[varying], survey.sd[varying]
        sd = np.where(np.isfinite(sd), sd, quartile_sd(survey.draws)[varying])
        scale = np.where(np.isfinite(low) | np.isfinite(high), 1.0, sd)
        sd_of = np.maximum(np.arange(len(own)) - max(sharing - 1, 0), 0)
        sd_scale = np.sqrt(np.bincount(sd_of, scale**2) / np.bincount(sd_of))
        effect_scale = np.repeat(scale, len(listed.names))

        sds = [f"sd({name})" for name in ["reward"] * bool(sharing) + own[sharing:]]
        pairs = [f"cor({first},{later})" for first, later in itertools.combinations(own[len(own) - correlated :], 2)]
        effects = [f"{name}:{column}" for name in own for column in listed.names]
        names = [*pooled.names, *sds, *pairs, *effects]
        for name in priors.keys() - set(names):
            raise InputError(f"a prior is given for an {Labels([*sds, *pairs, *effects]).unknown(name, 'parameter')}")
        for name in priors.keys() & set(pairs[correlated - 1 :]):
            raise InputError(
                f"{name} cannot have a prior of its own, since the correlations before it limit what it can be; "
                f"only those with {own[-correlated]!r} can"
            )

        prior = pooled.prior.extended(_prior(sds, priors, SD, lambda rest: HalfNormal(sd_scale[rest])))
        if (partials := _prior(pairs, priors, CORRELATION, lambda rest: lkj_partials(correlated, rest))).size:
            prior = prior.extended(
                JointPrior.of(Correlations(partials, _held(pairs, priors), correlated), partials.size)
            )
        prior = prior.extended(
            _prior(effects, priors, EFFECT, lambda rest: Normal(0 * effect_scale[rest], effect_scale[rest]))
        )
        sizes = pooled.space.size, len(sds), correlated
        population = Population(prior, _held(names, priors), Links.of(low, high), design, varying, sd_of, *sizes)
        inferred = [name for name in names[pooled.space.size :] if not is_number(priors.get(name))]
        inferred += (f"{name}[{subject}]" for subject in subjects for name in own)
        return Hierarchy(population, subjects, Labels(own), Labels(inferred), covariates, listed)

    def newcomers(
        self, draws: Float[np.ndarray, "draws parameters"], name: Any, seed: int
    ) -> Float[np.ndarray, "draws pooled"]:
        """A new member under each draw: with the covariates listed for `name`, or else a fitted subject's."""
        generator, population = np.random.default_rng(seed), self.population
        design = np.asarray(population.design)[generator.integers(len(self.subjects), size=len(draws))]
        row = -1 if self.covariates is None or name is None else self.covariates.subjects.find(as_label(name))
        if row >= 0:
            design[:] = self.listed.values[row]
            if np.isnan(design).any():
                cause = "has an empty covariate, or is in a group that no fitted subject is in"
                raise InputError(f"subject {as_label(name)!r} {cause}")
        theta, hyper = draws[:, : population.pooled].astype(float), population.split(draws.T.astype(float))[0]
        theta[:, population.varying] = population.members(generator, hyper, design.T[None])[:, 0].T
        return theta

    def describe(self) -> str:
        count, kind = len(self.varying), "correlated" if self.population.correlated else "independent"
        varying = ", ".join(self.varying) if count <= NAMES_SHOWN else counted(count, "parameter")
        shifted = "" if self.covariates is None else f", shifted by {self.covariates.describe(self.subjects)}"
        return f"each with their own {varying}" + f" ({kind})" * (count > 1) + shifted

    @property
    def fingerprint(self) -> str:
        return digest(self.varying, self.population.correlated, self.listed.names, np.float32(self.population.design))


def _varying(pooled: Layout, known: Labels, vary: tuple[str, ...] | None) -> np.ndarray:
    weights = list(range(pooled.space.weights))
    chosen = weights if vary is None else []
    for name in vary or ():
        if pooled.learned is not None and name in pooled.learned.declared:
            raise InputError(f"{name} belongs to the prior, so it cannot vary by subject")
        if known.find(name) >= 0:
            chosen.append(known.find(name))
        elif name == "reward":
            chosen += weights
        elif name == "none":
            raise InputError(f"{option('vary', 'none')} pools the subjects, so it cannot stand beside other names")
        elif name in (*COMMON, *pooled.declared):
            raise InputError(f"{name} cannot vary by subject, since it is not inferred; give it a prior")
        else:
            raise InputError(f"cannot vary an {known.unknown(name, 'parameter')}")
    if not chosen:
        raise InputError(
            f"the reward is fixed, so say what differs by subject with {option('vary', 'NAME')}, "
            f"or pool them with {option('vary', 'none')}"
        )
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


def _held(names: list[str], given: Mapping[str, Any]) -> Held | None:
    return Held.of({at: given[name] for at, name in enumerate(names) if is_number(given.get(name))}, len(names))


def _prior(
    names: list[str], given: Mapping[str, Any], kind: Parameter, default: Callable[[list[int]], Block]
) -> JointPrior:
    """Of those of `names` that are not fixed."""
    for name in given.keys() & set(names):
        kind.check(name, given[name])
    free = [at for at, name in enumerate(names) if not is_number(given.get(name))]
    rest = [place for place, at in enumerate(free) if names[at] not in given]
    parts = [(default([free[place] for place in rest]), rest)] if rest else []
    parts += [(kind.block(names[at], given[names[at]]), [place]) for place, at in enumerate(free) if names[at] in given]
    return JointPrior(tuple(block for block, _ in parts), tuple(compact(covered) for _, covered in parts))
