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
from jbirl.model.parameters.correlations import Correlations, lkj_partials
from jbirl.model.parameters.declared import Parameter
from jbirl.model.parameters.held import Held
from jbirl.model.parameters.layout import Layout
from jbirl.model.parameters.prior_text import is_number
from jbirl.model.parameters.priors import Block, JointPrior, Normal, compact
from jbirl.model.parameters.scales import Scales
from jbirl.model.parameters.space import Sections
from jbirl.model.populations.population import Links, Population, link_scales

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
                + (f"pool with {option('vary', 'none')}, or add more" if subjects else "add a column 'subject'")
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
        shifted_by: Mapping[str, tuple[str, float]],
        *,
        by_state: bool,
    ) -> Hierarchy:
        """`priors` replace defaults. With rewards `by_state`, the weights share one sd.

        `shifted_by` has the parameter that each effect of a condition shifts, and its scale.
        """
        modelled = pooled.space.size - sections.probabilities
        what, remedy = "subjects × parameters²", "the hierarchy (use features, or pool the subjects)"
        limits.require_within(len(subjects) * modelled**2, limits.MAX_SUBJECT_TERMS, what, remedy)
        listed = Design([], np.zeros((len(subjects), 0))) if covariates is None else covariates.design(subjects)
        design = listed.values if covariates is None else listed.values[covariates.rows_of(subjects)]

        varying = _varying(pooled, sections, vary, shifted_by)
        own, sharing = [pooled.names[at] for at in varying], by_state * int(np.sum(varying < pooled.space.weights))
        correlated = _correlated(correlation, len(own) - sharing, sharing)
        survey = pooled.prior.survey()
        low, high, scales = (
            survey.low[varying],
            survey.high[varying],
            zip(own, link_scales(survey)[varying], strict=True),
        )
        scale = np.array([shifted_by[name][1] if name in shifted_by else s for name, s in scales])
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

        prior = pooled.prior.extended(prior_with_defaults(sds, priors, SD, lambda rest: Scales(sd_scale[rest])))
        if (
            partials := prior_with_defaults(pairs, priors, CORRELATION, lambda rest: lkj_partials(correlated, rest))
        ).size:
            prior = prior.extended(
                JointPrior.of(Correlations(partials, _held(pairs, priors), correlated), partials.size)
            )
        prior = prior.extended(
            prior_with_defaults(
                effects, priors, EFFECT, lambda rest: Normal(0 * effect_scale[rest], effect_scale[rest])
            )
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


def is_of_population(name: str) -> bool:
    return name.startswith(("sd(", "cor(")) or ":" in name


def _varying(
    pooled: Layout, sections: Sections, vary: tuple[str, ...] | None, shifted_by: Mapping[str, tuple[str, float]]
) -> np.ndarray:
    """A condition's effect on a parameter that varies does so too."""
    chosen = pooled.chosen(vary or ["reward"], pooled.space.size - sections.probabilities, "vary by subject")
    if not len(chosen):
        raise InputError(
            f"the reward is fixed, so say what differs by subject with {option('vary', 'NAME')}, "
            f"or pool them with {option('vary', 'none')}"
        )
    names, shifts = {pooled.names[at] for at in chosen}, sections.slices(pooled.space.size, len(pooled.space.inferred))
    for name in names.intersection(pooled.names[shifts["shifts"].start : shifts["walks"].stop]).difference(shifted_by):
        raise InputError(f"{name} cannot vary by subject, since the subjects share one walk")
    effects = [pooled.names.find(effect) for effect, (name, _) in shifted_by.items() if name in names]
    return np.union1d(chosen, [at for at in effects if at >= 0]).astype(int)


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


def prior_with_defaults(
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
