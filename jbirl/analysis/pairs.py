"""Pairs of segments as queries: how each draw would judge them, and a search among too many to try them all."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.special import entr, expit

from jbirl.analysis.batches import MATRIX_ENTRIES_A_CHUNK, MAX_CHUNK, Draws, chunks, evenly_thinned
from jbirl.analysis.scenarios import Scenarios
from jbirl.core.errors import InputError
from jbirl.core.labels import counted
from jbirl.core.tracing import in_precision
from jbirl.data.preferences import Preferences
from jbirl.model.evidence.judges import Judgements, Scores
from jbirl.model.likelihood import log_probabilities_at

Pairs = Int[np.ndarray, "2 pairs"]
Logits = Float[np.ndarray, "draws segments"]

MAX_DRAWS = 4096
# The search sees this many draws and scores, and this many pairs, in blocks.
MIN_SEARCH_DRAWS, MAX_SEARCH_DRAWS, MAX_SCORES = 32, 256, 2**23
SEARCHED_PAIRS, BLOCKS = 2**23, 16
MIN_SHORTLIST, VARIED_PAIRS = 2048, 256


class Judging:
    """The run's judge, set to score `segments`."""

    def __init__(self, scenarios: Scenarios, segments: Preferences) -> None:
        self.scenarios, self.labels, fitted = scenarios, segments.segments.labels, scenarios.problem
        if len(self.labels) < 2:
            raise InputError(f"a pair takes two segments, and this world has {counted(len(self.labels), 'segment')}")
        label, uses = Counter(self.labels).most_common(1)[0]
        if uses > 1:
            raise InputError(
                f"{uses:,} segments are called {label!r}, so a pair could not name them; give candidates that each "
                "have their own label, or choose a subject to ask about the segments that they judged"
            )
        problem = fitted.with_demos(fitted.demos, segments.with_judgements([]))
        if problem.parameters != fitted.parameters:
            raise InputError("judge_alpha has a prior and the run has no preferences, so it has no draws of it")
        judge = problem.world_likelihood.evidence[-1]
        assert isinstance(judge, Judgements)
        self._likelihood = dataclasses.replace(problem.world_likelihood, evidence=(Scores.of(judge),))
        self._terms = judge.cell.size

    def logits(self, draws: Draws, pairs: int = 0) -> Iterator[Logits]:
        """β × each segment's score, a chunk of the draws at a time, with room to compare that many `pairs`."""
        most = np.clip(MATRIX_ENTRIES_A_CHUNK // max(self._terms, pairs, 1), 1, MAX_CHUNK)
        with jax.enable_x64(True):
            likelihood = jax.device_put(in_precision(self._likelihood))
        for chunk, count in chunks(self.scenarios.mdp, draws[:, : likelihood.space.size], int(most)):
            with jax.enable_x64(True):
                logits = np.asarray(log_probabilities_at(likelihood, chunk.T)[0]).T[:count]
            for faulty in np.flatnonzero(~np.isfinite(logits).all(axis=0)).tolist():
                raise InputError(
                    f"segment {self.labels[faulty]!r} has no score under some draws, since a cycle pays that can be "
                    "reached from it; leave it out"
                )
            yield logits

    def answers(self, pairs: Pairs, draws: Draws) -> Iterator[Float[np.ndarray, "chunk pairs 2"]]:
        for logits in self.logits(draws, pairs.shape[1]):
            first = expit(logits[:, pairs[0]] - logits[:, pairs[1]])
            yield np.stack([first, 1 - first], axis=-1)

    def information(self, pairs: Pairs, draws: Draws) -> Float[np.ndarray, " pairs"]:
        """In bits, between θ and one judgement."""
        draws, chances, entropy = evenly_thinned(draws, MAX_DRAWS), np.zeros(()), np.zeros(())
        for table in self.answers(pairs, draws):
            chances, entropy = chances + table.sum(axis=0), entropy + entr(table).sum(axis=0)
        return np.maximum((entr(chances / len(draws)) - entropy / len(draws)).sum(axis=-1), 0) / math.log(2)

    def shortlist(self, draws: Draws, wanted: int) -> Pairs:
        """Sorted pairs, among which the `wanted` most informative are likely to be."""
        size, count = len(self.labels), max(MIN_SHORTLIST, 2 * wanted)
        if size * (size - 1) // 2 <= count:
            return np.array(np.triu_indices(size, 1))
        some = evenly_thinned(draws, int(np.clip(MAX_SCORES // size, MIN_SEARCH_DRAWS, MAX_SEARCH_DRAWS)))
        return _searched(np.concatenate([*self.logits(some)]), count)


def _searched(logits: Logits, count: int) -> Pairs:
    """Each block sets some segments against all: first the least certain, then those in the best pairs so far."""
    size, mean = logits.shape[1], logits.mean(axis=0)
    # What all segments share says nothing about a pair.
    spread = logits - logits.mean(axis=1, keepdims=True)
    spread = (spread - spread.mean(axis=0)) / math.sqrt(len(logits))
    variance, height = np.square(spread).sum(axis=0), math.ceil(min(size, SEARCHED_PAIRS / size) / BLOCKS)
    best, partner, is_done = np.full(size, -1.0), np.full(size, -1), np.zeros(size, bool)
    keys, promises = np.zeros(0, np.int64), np.zeros(0)
    for block in range(min(BLOCKS, math.ceil(size / height))):
        waiting = np.flatnonzero(~is_done)
        rows = waiting[np.argsort(-(best if block else variance)[waiting], kind="stable")[:height]]
        of_lead = variance[rows, None] + variance - 2 * spread[:, rows].T @ spread
        promise = np.where(is_done, -1, _promise(mean[rows, None] - mean, of_lead))
        promise[:, rows] = np.where(np.tri(len(rows), dtype=bool), -1, promise[:, rows])
        is_done[rows] = True
        partner = np.where(promise.max(axis=0) > best, rows[promise.argmax(axis=0)], partner)
        best = np.maximum(best, promise.max(axis=0))
        row, column = np.divmod(top := _highest(promise.ravel(), count), size)
        keys, promises = np.append(keys, rows[row] * size + column), np.append(promises, promise.ravel()[top])
    # The best pairs tend to ask one thing, and what lowers the regret may be another.
    varied = evenly_thinned(np.flatnonzero(partner >= 0), VARIED_PAIRS)
    pairs = np.hstack([np.divmod(keys[_highest(promises, count)], size), [varied, partner[varied]]])
    return np.unique(np.sort(pairs, axis=0), axis=1)


def _promise(mean: Float[np.ndarray, "*pairs"], variance: Float[np.ndarray, "*pairs"]) -> Float[np.ndarray, "*pairs"]:
    """It rises and falls nearly as the information does, if the lead of one segment over the other is normal."""
    flattening = 1 / np.sqrt(1 + math.pi / 8 * np.maximum(variance, 0))
    odds = np.exp(-np.abs(flattening * mean))
    return (1 - flattening) * odds / np.square(1 + odds)


def _highest(promise: Float[np.ndarray, " pairs"], count: int) -> Int[np.ndarray, " kept"]:
    top = np.argpartition(-promise, min(count, len(promise)) - 1)[:count]
    return top[promise[top] >= 0]
