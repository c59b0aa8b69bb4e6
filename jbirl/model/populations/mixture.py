"""From a user's choices to types: what differs between them, the names, the priors, and which can swap numbers."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int

from jbirl.core.digest import digest
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, counted
from jbirl.core.wording import option
from jbirl.data.covariates import Covariates, Design
from jbirl.model.parameters.declared import Parameter, Setting
from jbirl.model.parameters.layout import Layout
from jbirl.model.parameters.prior_text import is_number, prior_content
from jbirl.model.parameters.priors import JointPrior, Normal
from jbirl.model.populations.hierarchy import EFFECT, NAMES_SHOWN, prior_with_defaults
from jbirl.model.populations.types import ROUNDING, Shares, Types

TypeBy = Literal["subject", "episode", "decision"]
CHANCE = Parameter(0.5, 0, 1)
# It stands in the pooled model for a weight of which only the types' copies have priors. Nothing is sampled under it.
ANY_PRIOR = "normal:0,1"
_OF_A_TYPE = re.compile(r"(.+)\[\d+(?:,\d+)?\]|share\[\d+\]:.+")

Declared = list[tuple[str, Parameter, Setting]]
LayOut = Callable[[Labels, Any, Declared, Callable[[str], Sequence[str]]], Layout]
"""A layout with other weights, priors and settings, given the copies that each pooled parameter has there."""


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    chances: Types
    by: TypeBy
    varying: Labels
    layout: Layout
    """Of the start of θ, with the copies."""
    names: Labels
    """Of all of θ."""
    prior: JointPrior
    kinds: Int[np.ndarray, " types"]
    """Types of one kind have the same priors, and so can swap numbers."""
    covariates: Covariates | None
    listed: Design
    """With a row for all whom the covariates list."""

    @staticmethod
    def of(
        pooled: Layout,
        lay_out: LayOut,
        weights: Labels,
        prior: Any,
        declared: Declared,
        count: int,
        by: TypeBy,
        vary: tuple[str, ...] | None,
        covariates: Covariates | None,
        subjects: Labels,
    ) -> Mixture:
        """`prior` has those of the weights, and all that name a type."""
        varying, numbers = _varying(pooled, vary), range(1, count + 1)
        given: dict[Any, Any] = dict(prior) if isinstance(prior, Mapping) else {None: prior}

        def copies(name: str) -> list[str]:
            return [f"{name}[{k}]" for k in numbers] if name in varying.positions else [name]

        listed = Design([], np.zeros((1, 0))) if covariates is None else covariates.design(subjects)
        shares, effects = _row("share[{}]", count), [f"share[{k}]:{x}" for k in numbers for x in listed.names]
        switches = [_row(f"switch[{j},{{}}]", count) for j in numbers if by == "decision"]
        free_effects = effects[len(listed.names) :]
        known = [
            *(one for name in varying for one in copies(name)),
            *shares,
            *itertools.chain(*switches),
            *free_effects,
        ]
        for name in given.keys() - {None, *weights, *known}:
            raise InputError(f"a prior is given for an {Labels(known).unknown(name, 'parameter')}")

        # A setting goes by its name in θ, which is another where a weight has its own.
        in_theta = {name: pooled.names[pooled.space.index(name)] for name in pooled.space.inferred}
        settings = [
            (one, kind, given.get(one, setting)) if one != name and in_theta[name] in varying else (name, kind, setting)
            for name, kind, setting in declared
            for one in (copies(in_theta[name]) if name in in_theta else [name])
        ]
        of_weights = {one: given.get(one, given.get(name)) for name in weights for one in copies(name)}
        own = {name: one for name, one in (of_weights | {None: given.get(None)}).items() if one is not None}
        layout = lay_out(Labels.of(list(of_weights), len(of_weights), "parameter"), own, settings, copies)

        priors = {name: given.get(None) if one is None else one for name, one in of_weights.items()}
        priors |= {name: one for name, _, one in settings if name not in priors}
        priors |= {name: given[name] for name in free_effects if name in given}
        joint = layout.prior
        for row in (shares, *switches):
            fixed, block = _simplex(row, given)
            priors, joint = priors | fixed, joint.extended(block)
        joint = joint.extended(
            prior_with_defaults(free_effects, given, EFFECT, lambda at: Normal(np.zeros(len(at)), np.ones(len(at))))
        )
        later = [*shares, *itertools.chain(*switches), *free_effects]
        names = [*layout.names, *(name for name in later if not is_number(priors.get(name)))]
        labels = Labels.of(names, len(names), "parameter")

        priors |= dict.fromkeys(effects[: len(listed.names)], 0.0)
        constants = [name for name, one in priors.items() if is_number(one) and name not in labels.positions]
        tables = [np.resize(copies(name), count) for name in pooled.names], shares, switches, effects
        place = np.vectorize(Labels([*names, *constants]).positions.__getitem__, otypes=[int])
        source, share, switch, effect = map(place, tables)
        chances = Types(
            np.array([priors[name] for name in constants], float),
            source.reshape(-1, count),
            share,
            switch if switches else None,
            effect.reshape(count, len(listed.names)),
            listed.values if covariates is None else listed.values[covariates.rows_of(subjects)],
        )
        contents = np.array([prior_content(priors[name]) if name in priors else "" for name in (*names, *constants)])
        return Mixture(chances, by, varying, layout, labels, joint, _kinds(chances, contents), covariates, listed)

    @property
    def count(self) -> int:
        return len(self.kinds)

    @property
    def n_free(self) -> int:
        """θ's entries, less one for each row of chances, which adds up to 1."""
        return self.prior.size - sum(isinstance(block, Shares) for block in self.prior.blocks)

    def design_of(self, subjects: Sequence[str | None]) -> Float[np.ndarray, "subjects covariates"]:
        """NaN for anyone whose covariates are not known."""
        rows = [0 if self.covariates is None else self.covariates.subjects.find(name or "") for name in subjects]
        return np.vstack([self.listed.values, np.full(len(self.listed.names), np.nan)])[rows]

    def shares_of(
        self, subjects: Sequence[str | None], draws: Float[np.ndarray, "draws parameters"]
    ) -> Float[np.ndarray, "subjects types draws"]:
        """Before any of their data. One whose covariates are not listed is like a fitted subject chosen at random."""
        design, theta = self.design_of(subjects), draws.T.astype(float)
        is_known = ~np.isnan(design).any(axis=1)
        for name in (name for name, known in zip(subjects, is_known, strict=True) if name and not known):
            if self.covariates is not None and self.covariates.subjects.find(name) >= 0:
                raise InputError(f"subject {name!r} has an empty covariate, or is in a group that no fitted one is in")
        shares = np.exp(self.chances.log_shares(theta, np.nan_to_num(design)))
        if not is_known.all():
            shares[~is_known] = np.exp(self.chances.log_shares(theta)).mean(axis=0)
        return shares

    def describe(self, subjects: Labels) -> str:
        count = len(self.varying)
        varying = ", ".join(self.varying) if count <= NAMES_SHOWN else counted(count, "parameter")
        unit = "switching from one decision to the next" if self.by == "decision" else f"one for each {self.by}"
        shifted = "" if self.covariates is None else f"; the shares depend on {self.covariates.describe(subjects)}"
        return f"{self.count}, {unit}, each with its own {varying}{shifted}"

    @property
    def fingerprint(self) -> str:
        return digest(self.count, self.by, self.varying, self.listed.names, np.float32(self.chances.design))


def is_of_types(name: str) -> bool:
    return _OF_A_TYPE.fullmatch(name) is not None


def pooled_priors(prior: Any, of_types: Mapping[str, Any], weights: Collection[str]) -> Any:
    """So that a weight whose copies have priors or numbers of their own is a parameter of the pooled model."""
    for name, one in of_types.items():
        weight = (match := _OF_A_TYPE.fullmatch(name)) and match[1]
        if weight in weights and ((own := prior.get(weight, prior.get(None))) is None or is_number(own)):
            prior = {**prior, weight: ANY_PRIOR if is_number(one) else one}
    return prior


def _varying(pooled: Layout, vary: tuple[str, ...] | None) -> Labels:
    if vary == ():
        raise InputError(f"types must differ in something, and {option('vary', 'none')} makes them alike")
    chosen = pooled.chosen(vary or ["reward"], pooled.space.size, "differ by type")
    if not len(chosen):
        raise InputError(f"the reward is fixed, so say what differs by type with {option('vary', 'NAME')}")
    if chosen[-1] >= pooled.space.weights + len(pooled.space.inferred):
        raise InputError(
            f"{pooled.names[chosen[-1]]} cannot differ by type: only the reward's parameters and settings such as "
            "alpha can, and the types share the rest"
        )
    if pooled.learned is not None and pooled.learned.reads_inputs and chosen[0] < pooled.space.weights:
        raise InputError(
            f"the prior {pooled.learned.name} learns from one reward, so the reward cannot differ by type under it; "
            "give it one such as shrink:1 or normal:0,1"
        )
    return Labels(pooled.names[at] for at in chosen)


def _row(form: str, count: int) -> list[str]:
    return [form.format(k) for k in range(1, count + 1)]


def _simplex(names: list[str], given: Mapping[Any, Any]) -> tuple[dict[str, float], JointPrior]:
    """Those that are fixed, and the prior of the rest. A last free one is fixed by the others."""
    for name in given.keys() & set(names):
        if not is_number(given[name]):
            raise InputError(f"{name} is uniform over the chances that add up to 1; it can only be fixed, by a number")
        CHANCE.check(name, given[name])
    fixed = {name: float(given[name]) for name in names if name in given}
    free, left = [name for name in names if name not in fixed], 1 - sum(fixed.values())
    if left < -ROUNDING or (left > ROUNDING and not free):
        raise InputError(f"{', '.join(names)} must add up to 1, and those that are fixed add up to {1 - left:.6g}")
    if len(free) > 1 and left > 0:
        return fixed, JointPrior.of(Shares(np.array(left), len(free)), len(free))
    return fixed | dict.fromkeys(free, max(round(left, 12), 0.0)), JointPrior((), ())


def _kinds(chances: Types, contents: np.ndarray) -> Int[np.ndarray, " types"]:
    """Each type's lowest number among those that it can swap with, which is so if the swap changes no prior."""
    count = len(chances.share)
    by_type, effects = contents[np.vstack([chances.source, chances.share])], contents[chances.effects]
    switches = np.zeros((count, count)) if chances.switches is None else contents[chances.switches]
    # The effects are against the first type, so another can take its place only if they all have the default prior.
    effects[0] = "" if (effects[1:] == "").all() else "1"
    kinds = np.arange(count)
    for first, later in itertools.combinations(range(count), 2):
        order = np.arange(count)
        order[[first, later]] = later, first
        pairs = (by_type, by_type[:, order]), (effects, effects[order]), (switches, switches[np.ix_(order, order)])
        if all(np.array_equal(*pair) for pair in pairs):
            kinds[later] = min(kinds[later], first)
    return kinds
