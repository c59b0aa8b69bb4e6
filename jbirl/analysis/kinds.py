"""Forecasts of evidence other than decisions, by the likelihood's own code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.filtering import Filter
from jbirl.analysis.pointwise import Pointwise, Tile, in_regimes, members_of, own_draws
from jbirl.analysis.tasks import SWEEPS_COST
from jbirl.analysis.units import Rows
from jbirl.core.errors import InputError
from jbirl.core.stacking import stacked
from jbirl.core.tracing import in_precision
from jbirl.data.tallies import Indices
from jbirl.model.evidence.observations import Observations
from jbirl.model.evidence.own import Evidence, OwnObservations
from jbirl.model.likelihood import log_probabilities_at
from jbirl.problem import Problem

VALUES_AT_ONCE, MAX_LANES = 2**19, 256


class KindForecast(Pointwise):
    """Of `rows` in the pooled model's `world`. `observe` gives some of them as observations, and which each one is.

    Conditions are those of the judgements in `data`. With types each row is an observation, given those before it.
    """

    def __init__(
        self,
        problem: Problem,
        world: Problem,
        draws: Draws,
        rows: Rows,
        observe: Callable[[Indices], tuple[Observations, Indices]],
        data: Any,
        is_theirs: Callable[[Observations], bool] | None,
    ) -> None:
        self.whole, self.draws = problem if problem.mixture is None else problem.pooled, draws
        names, of_subject = members_of(self.whole, rows.subjects)
        names, member = in_regimes(self.whole, names, of_subject[rows.subject], data)
        present, member = np.unique(member, return_inverse=True)
        self.members, self.rows = [names[one] for one in present], np.arange(len(member))
        self.observation, evidence, edges = np.empty(len(member), np.int64), list[Observations](), [0]
        for own in np.split(np.argsort(member, kind="stable"), np.cumsum(np.bincount(member))[:-1]):
            kind, observation = observe(own)
            self.observation[own] = edges[-1] + observation
            evidence.append(kind)
            edges.append(edges[-1] + len(kind.counts))
        # Equal in size, so that one program serves all the members.
        self.edges, self._evidence, self._likelihood = np.array(edges), stacked(evidence), world.world_likelihood
        self._size = world.mdp.unrolled.legal.size + sum(leaf[0].size for leaf in jax.tree.leaves(self._evidence))
        solving = SWEEPS_COST * world.mdp.unrolled.legal.size if evidence[0].reads else 0
        self.cost = len(self.members) * (self._size + solving) * (problem.types or 1)
        self._edges, self._observation, self._filter = self.edges, self.observation, None
        if problem.mixture is not None:
            self.edges, self.observation = np.array([0, len(self.rows)]), self.rows
            self._filter = Filter(problem, rows, None, is_theirs)

    def thinned(self, least: int, most: int, work: float) -> Self:
        self.draws = evenly_thinned(self.draws, int(np.clip(work / self.cost, least, most)))
        return self

    def tiles(self, members: range) -> Iterator[Tile]:
        if (types := self._filter) is None:
            yield from self._tiles(members, self.draws)
            return
        count, size = len(self.draws), int(np.clip(VALUES_AT_ONCE // len(self.rows), 1, len(self.draws)))
        for first in range(0, count, size):
            plain = types.plain_draws(self.draws[np.minimum(np.arange(first, first + size), count - 1)])
            table, own = np.empty((len(plain), self._edges[-1])), slice(first, min(first + size, count))
            for observations, draws, terms in self._tiles(range(len(self.members)), plain):
                table[draws, observations] = terms
            logs = table.reshape(-1, size, self._edges[-1])[:, : count - first, self._observation]
            yield Tile(slice(0, len(self)), own, types.terms(logs, types.log_weights(logs, self.draws[own])))

    def _tiles(self, members: range, draws: Draws) -> Iterator[Tile]:
        count = len(draws)
        lanes = int(np.clip(VALUES_AT_ONCE // self._size, 1, min(MAX_LANES, count)))
        with jax.enable_x64(True):
            likelihood = jax.device_put(in_precision(dataclasses.replace(self._likelihood, evidence=())))
        for member in members:
            own, seen = own_draws(self.whole, draws, self.members[member]), slice(*self._edges[member : member + 2])
            evidence = jax.tree.map(lambda leaf, at=member: leaf[at], self._evidence)
            for first in range(0, count, lanes):
                theta = own[np.minimum(np.arange(first, first + lanes), count - 1)].T.astype(float)
                with jax.enable_x64(True):
                    one = dataclasses.replace(likelihood, evidence=(in_precision(evidence),))
                    terms = np.asarray(log_probabilities_at(one, theta)[0])[: seen.stop - seen.start, : count - first].T
                # Where values are infinite, nothing has a probability.
                yield Tile(seen, slice(first, first + len(terms)), np.where(np.isnan(terms), -np.inf, terms))


class EvidenceForecast(KindForecast):
    def __init__(self, problem: Problem, evidence: Evidence, draws: Draws) -> None:
        if not isinstance(evidence, Evidence) or evidence.name not in (one.name for one in problem.evidence):
            raise InputError(f"this run was fitted without evidence of the kind {type(evidence).__name__}")
        pooled, evidence = problem.pooled, evidence.counting_from(problem.demos.first_step)
        others = [evidence if one.name == evidence.name else one for one in pooled.evidence]
        world = (
            pooled if any(one is evidence for one in pooled.evidence) else pooled.with_demos(pooled.demos, None, others)
        )
        world = world.in_one_world

        def observe(rows: Indices) -> tuple[Observations, Indices]:
            return evidence.among(rows).observations(world.places), np.arange(len(rows))

        def is_theirs(kind: Any) -> bool:
            return isinstance(kind, OwnObservations) and kind.form.name == evidence.name

        is_fitted = any(one.content == evidence.content for one in problem.evidence)
        super().__init__(
            problem, world, draws, Rows.of_evidence(evidence), observe, None, is_theirs if is_fitted else None
        )

    def drawn(self, generator: np.random.Generator, evidence: Evidence) -> Evidence:
        """Its rows, one for each count, with new responses under the first draw."""
        evidence = evidence.among(np.repeat(self.rows, evidence.counts.astype(int)), count=None)
        rows, table, places = Rows.of_evidence(evidence), evidence.table, self._likelihood.places
        assert places is not None
        names, of_subject = members_of(self.whole, rows.subjects)
        for member in np.unique(of_subject[rows.subject]):
            own = np.flatnonzero(of_subject[rows.subject] == member)
            theta, key = own_draws(self.whole, self.draws[:1], names[member]), jax.random.key(generator.integers(2**31))
            with jax.enable_x64(True):
                likelihood = dataclasses.replace(self._likelihood, evidence=(evidence.among(own).observations(places),))
                responses = jax.device_get(_drawn(key, in_precision(likelihood), theta.T.astype(float)))
            for name, values in responses.items():
                table[name] = table[name].copy()
                table[name][own] = evidence.in_labels(name, values[:, 0], places)
        return evidence.among(np.arange(len(evidence)), **table)


@jax.jit
def _drawn(key: PRNGKeyArray, likelihood: Any, theta: Float[Array, "pooled lanes"]) -> dict[str, Array]:
    return likelihood.evidence[0].drawn(key, *likelihood.shown(likelihood.behaviour(theta))[0])
