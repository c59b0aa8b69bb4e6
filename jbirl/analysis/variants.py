"""Playing under types, conditions and drift. A *variant* is a type in a regime, and each draw has a θ for each.

Players count variant v of draw d as their draw d × variants + v, so they need know nothing more of these.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jbirl.analysis.batches import Draws
from jbirl.core.sparse import rank_in_group
from jbirl.data.conditions import Codes, Source, regimes_in
from jbirl.mdp.task_table import Positions
from jbirl.problem import Problem


@dataclasses.dataclass(frozen=True, eq=False)
class Variants:
    problem: Problem
    draws: Draws
    subject_types: Int[np.ndarray, " subjects"] | None = None
    """Where each subject has one type, those to play with. By default they are drawn by the shares."""

    @staticmethod
    def of(problem: Problem, draws: Draws) -> Variants | None:
        return Variants(problem, draws) if problem.types or problem.conditions else None

    @functools.cached_property
    def regimes(self) -> tuple[Codes, Positions]:
        """And that of each observed decision."""
        return regimes_in(self.problem.conditions, Source.all_of(self.problem.demos, None))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.draws), self.problem.types or 1, len(self.regimes[0])

    def theta(self, number: Positions, columns: Int[np.ndarray, "lanes pooled"]) -> Draws:
        """Of the pooled model. With subjects, it is at these `columns` of a draw."""
        (draw, kind, regime), mixture = np.unravel_index(number, self.shape), self.problem.mixture
        if mixture is None:
            theta = self.draws[draw[:, None], columns].astype(float)
        else:
            theta = mixture.chances.by_type(self.draws.T.astype(float))[:, kind, draw].T
        if self.problem.conditions:
            regimes = self.problem.regimes(self.regimes[0][regime])
            theta[:, regimes.plain] = regimes(theta.T[..., None])[..., 0].T
        return theta

    def drawn_types(self, generator: np.random.Generator, subject: Positions, draw: Positions) -> Positions:
        """By the shares, for these of the problem's subjects."""
        if self.problem.mixture is None:
            return 0 * subject
        shares = np.exp(self.problem.mixture.chances.log_shares(self.draws.T.astype(float)))
        return _drawn(generator, shares[subject * (len(shares) > 1), :, draw])

    def rows(self, episode: Positions, made: Any) -> Positions:
        """The observed decisions whose conditions hold after so many in these episodes, or else their last."""
        order, edges = self._by_episode
        return order[np.minimum(edges[episode] + made, edges[episode + 1] - 1)]

    def columns(self, episode: Positions, made: Positions) -> dict[str, np.ndarray]:
        return {name: self.problem.demos.table.columns[name][self.rows(episode, made)] for name in self.problem.columns}

    @functools.cached_property
    def _by_episode(self) -> tuple[Positions, Positions]:
        episode = self.problem.demos.table.episode
        return np.argsort(episode, kind="stable"), np.append(0, np.cumsum(np.bincount(episode)))


class Course:
    """The variants that some episodes pass through. Each is a copy of an `observed` one, played under its `draw`."""

    def __init__(
        self, generator: np.random.Generator, variants: Variants, observed: Positions, draw: Positions
    ) -> None:
        self.generator, self.variants, self.observed, self.draw = generator, variants, observed, draw
        table = variants.problem.demos.table
        subject = table.subject[variants.rows(observed, 0)]
        self._first = variants.drawn_types(generator, subject, draw)
        if variants.subject_types is not None:
            self._first = variants.subject_types[subject]
        elif variants.problem.type_by == "subject":
            # Where an observed episode comes again, so does its subject, as a new one.
            copy = rank_in_group(np.unique(draw * np.int64(table.n_episodes) + observed, return_inverse=True)[1])
            _, first, who = np.unique([draw, subject, copy], return_index=True, return_inverse=True, axis=1)
            self._first = self._first[first][who.ravel()]
        self._type, self._made = self._first.copy(), np.zeros(len(observed), int)

    @property
    def is_steady(self) -> bool:
        """Whether every episode stays in one variant."""
        regime, episode = self.variants.regimes[1], self.variants.problem.demos.table.episode
        return self._switch is None and bool((regime == regime[self.variants.rows(episode, 0)]).all())

    def draws(self, episode: Positions, made: Any, regime: Positions | None = None) -> Positions:
        """The players' draw for each episode's next decision, after so many. An episode's must be asked for in turn."""
        if self._switch is not None and len(due := np.unique(episode[made > self._made[episode]])):
            self._type[due] = _drawn(self.generator, self._switch[self._type[due], :, self.draw[due]])
            self._made[due] += 1
        kind = np.where(made, self._type[episode], self._first[episode])
        regime = (
            self.variants.regimes[1][self.variants.rows(self.observed[episode], made)] if regime is None else regime
        )
        return np.ravel_multi_index((self.draw[episode], kind, regime), self.variants.shape)

    @functools.cached_property
    def _switch(self) -> Float[np.ndarray, "before after draws"] | None:
        mixture = self.variants.problem.mixture
        if mixture is None or mixture.by != "decision":
            return None
        return mixture.chances.switch(self.variants.draws.T.astype(float))


def draws_of_rows(generator: np.random.Generator, variants: Variants, draw: int) -> Positions:
    """The players' draw for each observed decision, if it were made again where it was."""
    table, regime = variants.problem.demos.table, variants.regimes[1]
    course = Course(generator, variants, np.arange(table.n_episodes), np.full(table.n_episodes, draw))
    made = rank_in_group(table.episode) * (variants.problem.type_by == "decision")
    numbers = np.empty(len(table), int)
    for rows in np.split(np.argsort(made, kind="stable"), np.cumsum(np.bincount(made))[:-1]):
        numbers[rows] = course.draws(table.episode[rows], made[rows], regime[rows])
    return numbers


def _drawn(generator: np.random.Generator, chances: Float[np.ndarray, "n types"]) -> Positions:
    return (chances.cumsum(axis=1)[:, :-1] < generator.random(len(chances))[:, None]).sum(axis=1)
