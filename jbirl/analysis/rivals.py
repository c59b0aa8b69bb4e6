"""Rivals that predict each decision from those before it, and the evidence for each against the model.

The evidence is the log of the rival's probability of the data over the model's. If the model is right, it exceeds x
with a probability below e⁻ˣ, for few decisions or many (Ville's inequality), and so does that of a mixture of rivals.
Each check gets an equal part of `FALSE_ALARMS`, which therefore bounds the chance that any of them fires.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import gammaln, rel_entr

from jbirl.analysis.choices import log_sum
from jbirl.analysis.evaluation import PSEUDOCOUNT
from jbirl.data.tallies import Indices

FALSE_ALARMS = 0.01
# Counting by state, by situation and by subject; one outcome; a habit, the last choice, its outcome and time; moves;
# judgements.
CHECKS = 10
ALARMS_A_CHECK = FALSE_ALARMS / CHECKS
CLEAR = -math.log(ALARMS_A_CHECK)
# How many decisions the model's own prediction is worth to a rival that counts.
TRUST = 4.0 ** np.arange(6)
HABITS = np.concatenate([sign * 2 ** np.arange(-3, 3.1, 0.5) for sign in (1, -1)])
LAPSES = 3.0 ** -np.arange(1, 8)
LEAST = 1e-300

PerRow = Float[np.ndarray, " rows"]


class Finding(NamedTuple):
    nats: float
    """The evidence for it, by which findings are ranked."""
    text: str
    cure: str
    is_local: bool = False


class Counted(NamedTuple):
    """Rows in groups, as a cell for each outcome that a group has."""

    row: Indices
    """One of the cell's."""
    taken: Float[np.ndarray, " cells"]
    total: Float[np.ndarray, " cells"]
    """Of its group."""

    @staticmethod
    def of(group: Indices, outcome: Indices, counts: Indices) -> Counted:
        cell = grouped(group, outcome)
        row = np.empty(cell.max() + 1, np.int64)
        row[cell] = np.arange(len(cell))
        return Counted(row, np.bincount(cell, counts), np.bincount(group, counts)[group[row]])

    def evidence(self, chance: PerRow) -> float:
        """For counting within each group, from a start at `chance`, against `chance`, which a group's rows share."""
        in_company = self.total > 1
        count, total, share = self.taken[in_company], self.total[in_company], chance[self.row[in_company]]
        sizes, which = np.unique(total, return_inverse=True)
        groups, again = np.bincount(which, count) / sizes, count > 1
        singles, count, share = np.count_nonzero(~again), count[again], share[again]
        return mixed(
            singles * math.log(trust)
            + (gammaln(trust * share + count) - gammaln(trust * share) - count * np.log(share)).sum()
            - groups @ (gammaln(trust + sizes) - gammaln(trust))
            for trust in TRUST
        )

    def left_out(self, outcomes: Indices) -> float:
        """The log probability of all, each from the others in its group. `outcomes` is how many each row has."""
        others = (self.taken - 1 + PSEUDOCOUNT) / (self.total - 1 + PSEUDOCOUNT * outcomes[self.row])
        return float(self.taken @ np.log(others))

    def most_surprising(self, chance: PerRow) -> tuple[int, float, float, float]:
        """Of the outcome that most exceeds what is expected: a row, its group's size, and the two counts."""
        expected = self.total * chance[self.row]
        surprise = rel_entr(self.taken, expected) + rel_entr(self.total - self.taken, self.total - expected)
        cell = np.where(self.taken > expected, surprise, -1).argmax()
        return int(self.row[cell]), self.total[cell], expected[cell], self.taken[cell]


def grouped(*keys: Indices) -> Indices:
    """A number from 0 for each distinct combination of keys, which are −1 or more."""
    import pandas as pd

    group = keys[0].astype(np.int64)
    for key in keys[1:]:
        group = pd.factorize(group * (int(key.max()) + 2) + key + 1)[0]
    return group


def mixed(evidence: Iterable[float]) -> float:
    """For an even mixture of rivals."""
    each = np.array(list(evidence), float)
    return float(log_sum(each)) - math.log(len(each))


def for_a_habit(chance: PerRow, is_repeat: Bool[np.ndarray, " rows"]) -> Float[np.ndarray, " habits"]:
    """For adding each of `HABITS` to the logit of an action, to which the model gives this `chance`."""
    chances, counts = np.unique(chance, return_counts=True)
    return np.array([habit * is_repeat.sum() - counts @ np.log1p(chances * math.expm1(habit)) for habit in HABITS])


def for_lapses(chance: PerRow, uniform: PerRow, counts: Indices) -> float:
    return mixed(counts @ np.log1p(lapse * (uniform / chance - 1)) for lapse in LAPSES)


def expectation(outcome: str, expected: float, observed: float) -> str:
    times = f"{expected:,.0f}" if expected >= 10 else f"{expected:.2g}"
    return f"it expects {outcome} {times} times, and the data have {observed:,.0f}"
