"""What is known of a unit's type before each of its observations.

With types, an observation is scored given those before it in its subject or episode. A unit's terms then add up to
the log of its probability with the types summed out, and no observation helps to predict itself.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jbirl.analysis.batches import Draws
from jbirl.analysis.choices import log_sum
from jbirl.analysis.units import Rows
from jbirl.core.sparse import rank_in_group
from jbirl.data.tallies import Indices
from jbirl.model.memberships import assessed
from jbirl.problem import Problem

# It stands for the log of 0 in running sums.
LEAST_LOG = -1e4

ByType = Float[np.ndarray, "types draws rows"]


class Filter:
    """For some `rows`, in their `episode`s if they have any.

    A fitted subject that has one type starts from what its fitted data say of that. If these rows are among those data,
    `is_theirs` picks out their kind of observations, and only the kinds before it count.
    """

    def __init__(
        self, problem: Problem, rows: Rows, episode: Indices | None, is_theirs: Callable[[Any], bool] | None
    ) -> None:
        assert problem.mixture is not None
        self.problem, self.mixture, self.rows, self._is_theirs = problem, problem.mixture, rows, is_theirs
        alone = np.arange(len(rows.counts)) if episode is None else episode
        unit = np.where(rows.subject >= 0, -1 - rows.subject, alone) if self.mixture.by == "subject" else alone
        self._order = np.lexsort((alone, unit))
        self._step = rank_in_group(np.unique(unit[self._order], return_inverse=True)[1])

    def plain_draws(self, draws: Draws) -> Draws:
        """Of the pooled model, for each type in turn."""
        by_type = self.mixture.chances.by_type(draws.T.astype(float))
        return by_type.reshape(len(by_type), -1).T

    def log_weights(self, logs: ByType, draws: Draws) -> ByType:
        """Before each row, from the `logs` of the rows' probabilities under each type."""
        terms = (logs.clip(LEAST_LOG) * self.rows.counts)[..., self._order]
        weights = self._start(draws)[..., self.rows.subject[self._order]]
        if self.mixture.by == "decision":
            switch = self.mixture.chances.switch(draws.T.astype(float))[..., None]
            for rows in np.split(np.argsort(self._step, kind="stable"), np.cumsum(np.bincount(self._step))[:-1])[1:]:
                last = np.exp(_normalised(weights[..., rows - 1] + terms[..., rows - 1]))
                weights[..., rows] = _log((last[:, None] * switch).sum(axis=0))
        else:
            before = terms.cumsum(axis=-1) - terms
            weights = _normalised(weights + before - before[..., np.arange(len(self._step)) - self._step])
        return weights[..., np.argsort(self._order)]

    def log_weights_after_all(self, logs: ByType, draws: Draws) -> ByType:
        """After its unit's last row, for rows whose order means nothing."""
        after = self.log_weights(logs, draws) + logs.clip(LEAST_LOG) * self.rows.counts
        unit = np.cumsum(self._step == 0) - 1
        last = self._order[np.cumsum(np.bincount(unit)) - 1]
        return _normalised(after[..., last[unit][np.argsort(self._order)]])

    def terms(self, logs: ByType, log_weights: ByType) -> Float[np.ndarray, "draws rows"]:
        """Of one of the observations that each row counts."""
        return log_sum(log_weights + logs * self.rows.counts) / self.rows.counts

    def _start(self, draws: Draws) -> Float[np.ndarray, "types draws subjects+1"]:
        shares = self.mixture.shares_of([*self.rows.subjects, None], draws)
        fitted = np.array([*map(self.problem.subjects.find, self.rows.subjects), -1])
        if self.mixture.by == "subject" and (fitted >= 0).any() and (likelihood := self._earlier_data()) is not None:
            memberships = np.concatenate([some for _, some in assessed(likelihood, draws)])
            shares[fitted >= 0] = memberships.transpose(1, 2, 0)[fitted[fitted >= 0]]
        return _log(np.moveaxis(shares, 0, -1))

    def _earlier_data(self) -> Any:
        likelihood: Any = self.problem.likelihood
        if self._is_theirs is None:
            return likelihood
        kinds, units = likelihood.world.evidence, likelihood.units
        first = next(at for at, one in enumerate(kinds) if self._is_theirs(one.kind))
        counts = units.counts * (units.cell <= sum(one.counts.size for one in kinds[:first]))
        return dataclasses.replace(likelihood, units=dataclasses.replace(units, counts=counts)) if first else None


def _normalised(logs: ByType) -> ByType:
    return logs - log_sum(logs)


def _log(chances: np.ndarray) -> np.ndarray:
    return np.log(chances.clip(np.finfo(float).tiny))
