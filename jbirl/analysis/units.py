"""Who made each row of the data, and standard errors over the units that are independent."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jbirl.core.labels import Labels
from jbirl.data.in_world import InWorld
from jbirl.data.preferences import Preferences
from jbirl.data.tallies import Indices
from jbirl.model.evidence.own import Evidence


class Rows(NamedTuple):
    """A `subject` or an `episode` that is not known is −1."""

    counts: Indices
    subject: Indices
    episode: Indices
    subjects: Labels

    @staticmethod
    def of_decisions(demos: InWorld) -> Rows:
        table = demos.table
        episode = np.where(table.n_episodes > 1, table.episode, -1)
        return Rows(table.weights, table.subject - (table.subjects is None), episode, table.subject_labels)

    @staticmethod
    def of_judgements(preferences: Preferences) -> Rows:
        judged, unknown = preferences.judged, np.full(len(preferences.judged.count), -1)
        return Rows(judged.count, judged.subject if preferences.subjects else unknown, unknown, preferences.subjects)

    @staticmethod
    def of_evidence(evidence: Evidence) -> Rows:
        subjects, unknown = evidence.labels("subject"), np.full(len(evidence), -1)
        subject = np.array(list(map(subjects.find, evidence.table["subject"]))) if subjects else unknown
        return Rows(evidence.counts.astype(np.int64), subject, unknown, subjects)

    def joined(self, later: Rows) -> Rows:
        """Subjects are matched by label. The `later` rows must have no episodes."""
        subjects = Labels(dict.fromkeys((*self.subjects, *later.subjects)))
        subject = np.array([*map(subjects.find, later.subjects), -1])[later.subject]
        return Rows(*map(np.append, self[:3], (later.counts, subject, later.episode)), subjects)  # type: ignore[call-arg, arg-type]

    def among(self, kept: Bool[np.ndarray, " rows"]) -> Rows:
        """Of rows without episodes."""
        present, subject = np.unique(self.subject[kept], return_inverse=True)
        subjects = Labels(self.subjects[one] for one in present if one >= 0)
        return Rows(self.counts[kept], subject - (present[0] < 0), self.episode[kept], subjects)

    @property
    def are_by_subject(self) -> bool:
        return len(self.subjects) > 1 and bool((self.subject >= 0).all())

    @property
    def unit(self) -> Indices:
        """Its subject or else its episode, or −1 where each decision or judgement is a unit."""
        return self.subject if self.are_by_subject else self.episode

    @property
    def n_units(self) -> int:
        return int(self.unit.max(initial=-1) + 1 + self.counts[self.unit < 0].sum())

    def standard_error(self, terms: Float[np.ndarray, " rows"]) -> float:
        """Of the sum over all that the rows stand for: √(units × the variance between units)."""
        unit, units = self.unit, float(self.n_units)
        if units < 2 or not np.isfinite(terms).all():
            return math.inf
        grouped = np.bincount(unit[unit >= 0], (self.counts * terms)[unit >= 0])
        totals, repeats = np.append(grouped, terms[unit < 0]), np.append(np.ones(len(grouped)), self.counts[unit < 0])
        return math.sqrt(units * (repeats @ np.square(totals - repeats @ totals / units)) / (units - 1))

    def mean(self, terms: Float[np.ndarray, " rows"]) -> tuple[float, float]:
        """And its standard error, which allows for units of different sizes."""
        total = float(self.counts.sum())
        mean = float(self.counts @ terms) / total
        return mean, self.standard_error(terms - mean) / total if math.isfinite(mean) else math.inf
