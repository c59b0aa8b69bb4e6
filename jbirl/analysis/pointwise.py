"""The log probability of each distinct observation under each draw, whatever its kind and whoever made it.

Observations are scored by a *member's* draws. Each fitted subject of a hierarchy is a member, and so is each new one
whose covariates are listed. One more, named None, stands for anyone else, and in a pooled run for everyone. Under
conditions or drift, each of those is a member again in each regime.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jbirl.analysis.batches import Draws
from jbirl.analysis.choices import log_sum
from jbirl.core.labels import Labels
from jbirl.data.tallies import Indices
from jbirl.model.memberships import of_drawn_type
from jbirl.problem import Problem


class InRegime(NamedTuple):
    subject: str | None
    values: dict[str, Any]


Member = str | InRegime | None


def members_of(problem: Problem, subjects: Labels) -> tuple[list[Member], Indices]:
    """The members, and which of them each of `subjects` is, and last a row that names no subject."""
    fitted, covariates = problem.sections.subjects, problem.covariates
    apart = fitted if covariates is None else covariates.subjects
    members: dict[Member, int] = {None: 0}
    which = [members.setdefault(name if apart.find(name) >= 0 else None, len(members)) for name in subjects]
    return list(members), np.array([*which, 0])


def in_regimes(problem: Problem, members: list[Any], member: Indices, data: Any) -> tuple[list[Member], Indices]:
    """The same members in each regime that they have in these demonstrations or preferences, and each row's."""
    if not problem.conditions:
        return members, member
    values, regime = problem.regimes_of(data)
    pairs, member = np.unique(member * len(values) + regime, return_inverse=True)
    return [InRegime(members[pair // len(values)], values[pair % len(values)]) for pair in pairs], member


def own_draws(problem: Any, draws: Draws, member: Member) -> Draws:
    """From draws of the whole θ, the member's of the pooled model. A new one is drawn from each draw's population."""
    if isinstance(member, InRegime):
        return problem.shifted(own_draws(problem, draws, member.subject), member.values)
    if problem.pooled is problem:
        return draws
    if problem.mixture is not None:
        return of_drawn_type(problem, problem.likelihood, draws, member)
    if member is None or problem.subjects.find(member) < 0:
        return problem.hierarchy.newcomers(draws, member, 0)
    return draws.take(problem.columns_of(member), axis=1)


class Tile(NamedTuple):
    observations: slice
    draws: slice
    terms: Float[np.ndarray, "draws observations"]


class Pointwise:
    """Some rows of the data, as distinct observations in the order of their members."""

    draws: Draws
    rows: Indices
    observation: Indices
    """Of each of the `rows`."""
    edges: Int[np.ndarray, " members+1"]
    """Where each member's observations begin, and the last one's end."""

    def tiles(self, members: range) -> Iterator[Tile]:
        raise NotImplementedError

    def __len__(self) -> int:
        return int(self.edges[-1])

    def log_means(self) -> Float[np.ndarray, " observations"]:
        """The log of each one's posterior predictive probability."""
        totals = np.full(len(self), -np.inf)
        for observations, _, terms in self.tiles(range(len(self.edges) - 1)):
            totals[observations] = np.logaddexp(totals[observations], log_sum(terms))
        return totals - math.log(len(self.draws))

    def terms(self, begin: int, end: int) -> Float[np.ndarray, "observations draws"]:
        """Of these observations. Only their members' worlds are solved."""
        first, last = np.searchsorted(self.edges, [begin, end - 1], "right") - 1
        table = np.empty((end - begin, len(self.draws)))
        for observations, draws, terms in self.tiles(range(first, last + 1)):
            low, high = max(begin, observations.start), min(end, observations.stop)
            table[low - begin : high - begin, draws] = terms[:, low - observations.start : high - observations.start].T
        return table
