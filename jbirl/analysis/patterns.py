"""Errors that depend on what a state does not hold: who decides, the last choice, or time.

Each check splits the decisions that the model takes to be alike, and counts within the parts. That must beat the
model, and also counting without the split, so that an error by state is not taken for a pattern.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jbirl.analysis.aftermath import CERTAIN, LIKELY, Aftermath, Payoffs, aftermath_of
from jbirl.analysis.predictions import Prediction
from jbirl.analysis.rivals import (
    CLEAR,
    HABITS,
    LEAST,
    Counted,
    Finding,
    PerRow,
    expectation,
    for_a_habit,
    grouped,
    mixed,
)
from jbirl.analysis.situations import rows_before
from jbirl.analysis.tasks import Decisions
from jbirl.core.sparse import rank_in_group
from jbirl.core.wording import either, option
from jbirl.data.decisions import UNSEEN
from jbirl.data.tallies import Indices

# With enough decisions every model is off somewhere, so a rival must also gain this share of the model's bits.
NOTABLE_SHARE = 0.01
SHORTEST_PERIOD, PERIODS_APART = 8, 4
REMEMBER = "a state that holds the last choice, with features of it"


class Split(NamedTuple):
    part: Indices
    """Of each row."""
    describe: Callable[[int], str]
    """A part, from one of its rows."""
    cure: str


class Errors:
    """Each row of the decisions beside what the model predicts there, once all the parts have been `add`ed."""

    def __init__(self, decisions: Decisions, payoffs: Payoffs) -> None:
        self.payoffs, self.remembers = payoffs, decisions.pooled.expert.remembers
        self.decisions, self.counts, self.subject = decisions, decisions.rows.counts, decisions.rows.subject
        self.place, self.situation, self.outcome, self.n_outcomes = np.full((4, len(self.counts)), -1)
        self.chance, self.chance_at_place, self.uniform, self.chance_of_last = np.zeros((4, len(self.counts)))
        self.episode, self._numbered = decisions.table.episode, 0
        self.before = rows_before(self.episode)
        self.last_action = np.where(self.before >= 0, decisions.table.action[self.before], UNSEEN)
        self._placebo, self._chance_of_placebo = _shuffled(self.last_action, self.subject), np.zeros(len(self.counts))
        self._chance_of_staying = np.zeros(len(self.counts))

    def add(self, predicted: Prediction) -> None:
        forecast, situations = predicted.forecast, predicted.forecast.situations
        rows, chances = forecast.rows, np.exp(predicted.log_mean)
        situation, column = (part[forecast.observation] for part in (situations.situation, situations.column))
        place, state, expected = situations.place[situation], situations.state[situation], predicted.counts.mean(axis=0)
        self.place[rows], self.situation[rows] = self._numbered + place, self._numbered + situation
        self._numbered += len(chances)
        self.outcome[rows], self.n_outcomes[rows] = column, situations.possible.sum(axis=1)[place]
        self.chance[rows] = chances[situation, column].clip(LEAST, 1)
        self.chance_at_place[rows] = (expected[place, column] / expected.sum(axis=1).clip(LEAST)[place]).clip(LEAST, 1)
        self.uniform[rows] = np.exp(situations.log_uniform(forecast.mean_probabilities))[place, column]
        wanted = [(self.last_action, self.chance_of_last), (self._placebo, self._chance_of_placebo)]
        for action, chance in wanted + ([(self.after.action, self._chance_of_staying)] if self.remembers else []):
            column = situations.mdp.column_of(state, action[rows])
            chance[rows] = np.where((column >= 0) & (place < situations.first_move), chances[situation, column], 0)

    @functools.cached_property
    def after(self) -> Aftermath:
        return aftermath_of(self.decisions.demos, self.decisions.pooled.expert, self.payoffs)

    def counted(self, *keys: Indices) -> Counted:
        return Counted.of(grouped(*keys), self.outcome, self.counts)

    @functools.cached_property
    def model_nats(self) -> float:
        return float(self.counts @ np.log(self.chance))

    @functools.cached_property
    def by_place(self) -> float:
        """The evidence for counting by state, which knows nothing of subjects and habits."""
        centred = self.counts @ np.log(self.chance_at_place) - self.model_nats
        return self.counted(self.place).evidence(self.chance_at_place) + centred

    @functools.cached_property
    def alike(self) -> list[tuple[Indices, float]]:
        """The model's situations, and then each subject's if it pools them, with the evidence for counting in them."""
        groups = [self.situation]
        if (own := grouped(self.situation, self.subject)).max() + 1 > self._numbered:
            groups.append(own)
        return [(group, self.counted(group).evidence(self.chance)) for group in groups]

    def is_clear(self, evidence: float) -> bool:
        return evidence > max(CLEAR, -NOTABLE_SHARE * self.model_nats)

    def bits(self, nats: float) -> str:
        return f"{nats / (self.counts.sum() * math.log(2)):.2g} bits a decision"

    def example(self, group: Indices, describe: Callable[[int], str] | None = None) -> str:
        counted = self.counted(group)
        row, size, expected, observed = counted.most_surprising(self.chance)
        who = self.subject[group == group[row]]
        whose = f" for subject {self.decisions.rows.subjects[who[0]]!r}" if self._is_one_of_many(who) else ""
        found = expectation(self.decisions.describe_outcome(row), expected, observed)
        return (
            f"at {self.decisions.describe_place(row)}{whose}{describe(row) if describe else ''}, {found} of {size:,.0f}"
        )

    def after_last_action(self, row: int) -> str:
        return _after(self.before, self.decisions.describe_outcome)(row)

    def _is_one_of_many(self, who: Indices) -> bool:
        return self.decisions.rows.are_by_subject and bool((who == who[0]).all())

    def between_subjects(self) -> list[Finding]:
        """Of a run that pools them."""
        group, evidence = self.alike[-1]
        if not self.is_clear(gain := evidence - max(self.alike[0][1], 0)):
            return []
        text = f"The subjects differ, and counting by subject gains {self.bits(gain)}: {self.example(group)}."
        return [Finding(gain, text, f"letting the subjects vary, without {option('vary', 'none')}")]

    def in_sequence(self, *, infers_habit: bool, is_known_well: bool) -> list[Finding]:
        """The better of time and the last choice, since either makes the other seem to matter, and any habit.

        Unless the model `is_known_well` in these situations, a habit only explains what another check has found.
        """
        if self.decisions.table.count is not None:
            return []
        found = self._within_lives(infers_habit, is_known_well)
        if self.remembers:
            return found + (self._tilt() if is_known_well else [])
        if self._is_sorted or any(_learner() in one.cure for one in found):
            return found
        return found + self._best("Its errors depend on earlier episodes", self._lessons())

    def _within_lives(self, infers_habit: bool, is_known_well: bool) -> list[Finding]:
        last = self._best("Its errors depend on the last choice", self._last_choices(infers_habit))
        time = self._best("Its errors depend on time", self._times())
        best = max(last + time, default=Finding(0, "", ""))
        if infers_habit or (self._is_sorted and not self._are_paths) or not (is_known_well or last):
            return [best] * bool(best.nats)
        habit, is_a_habit = self._habit()
        if is_a_habit and not (best in time and best.nats > habit.nats):
            return [habit] + [best] * (best.nats > 2 * habit.nats)
        if best in last and habit.nats > CLEAR:
            return [best._replace(text=f"{best.text} Of that, {habit.cure}, would gain only {self.bits(habit.nats)}.")]
        return [best] * bool(best.nats)

    def _best(self, claim: str, splits: Iterable[Split]) -> list[Finding]:
        tried = [
            (self.counted(group, split.part).evidence(self.chance), group, split)
            for split in splits
            for group, _ in self.alike
        ]
        without = max(0, *(evidence for _, evidence in self.alike))
        if not tried or not self.is_clear(gain := mixed(evidence for evidence, _, _ in tried) - without):
            return []
        _, group, split = max(tried, key=lambda one: one[0])
        example = self.example(grouped(group, split.part), split.describe)
        return [Finding(gain, f"{claim}, and allowing for it gains {self.bits(gain)}: {example}.", split.cure)]

    def _last_choices(self, infers_habit: bool) -> Iterator[Split]:
        decisions, steps = self.decisions, self.decisions.table

        if (self.before >= 0).any() and (self._are_paths or not self._is_sorted):
            # A habit cannot be measured here where actions were not seen, so it stays a candidate.
            is_hidden = (steps.action == UNSEEN).any() and not infers_habit
            cure = f"a habit, {_repeat()}, or " * bool(is_hidden) + REMEMBER
            came_from = np.where(self.before >= 0, steps.state[self.before], -1)
            if (steps.action != UNSEEN).all():
                yield Split(self.last_action, self.after_last_action, cure)
            yield Split(came_from, _after(self.before, decisions.describe_place), cure)
        if not self._is_sorted:
            earlier = self._visit_before
            describe = _after(earlier, lambda row: f"{decisions.describe_outcome(row)} on the last visit")
            # A habit ends with its episode, so it cannot show where every episode is one decision.
            joined = f", or each session as one episode with {_repeat()}" * bool((self.before < 0).all())
            cure = f"{REMEMBER}{joined}; if they learn, {_learner()}"
            yield Split(np.where(earlier >= 0, self.outcome[earlier], -1), describe, cure)

    def _lessons(self) -> Iterator[Split]:
        """What one who learns would go by."""
        if not (after := self.after).row.max() < 0:
            cure = f"a learner, {_learner()}"
            yield Split(after.action, _after(after.row, self._in_last_episode), cure)
            yield Split(grouped(after.action + 1, after.move, after.result), self._after_lesson, cure)

    def _in_last_episode(self, row: int) -> str:
        return f"{self.decisions.describe_outcome(row)} there in an earlier episode"

    def _after_lesson(self, row: int) -> str:
        after, words = self.after, _after(self.after.row, self._in_last_episode)(row)
        if after.row[row] < 0:
            return words
        words += f", {'a likely' if after.move[row] == LIKELY else 'an unlikely'} move" * bool(
            after.move[row] != CERTAIN
        )
        if self.payoffs.weights:
            return f"{words} and a {'better' if after.result[row] else 'worse'} outcome than usual"
        return f"{words} and an end at {self.decisions.demos.mdp.states[after.result[row]]!r}"

    def _tilt(self) -> list[Finding]:
        """To a learner no two decisions are alike, so this rival does not count.

        It adds to the logit of the last choice at a state, by an amount that depends on what came of that choice.
        """
        after, chance = self.after, self._chance_of_staying
        stays, rows = after.action == self.decisions.table.action, np.flatnonzero(chance > 0)
        if not len(rows):
            return []
        group = grouped(after.move[rows] + 1, after.result[rows])
        parts = np.split(rows[np.argsort(group, kind="stable")], np.cumsum(np.bincount(group))[:-1])
        each = [mixed([0, mixed(for_a_habit(chance[part].clip(max=1), stays[part]))]) for part in parts]
        if not self.is_clear(gain := sum(each)):
            return []
        part = parts[int(np.argmax(each))]
        what = self._after_lesson(part[0]).replace(
            self._in_last_episode(after.row[part[0]]), "a choice at the same state"
        )
        found = expectation("a repeat", chance[part].sum(), stays[part].sum())
        text = f"Its errors depend on what came of the last choice, and allowing for it gains {self.bits(gain)}:"
        text += f"{what.removeprefix(',')}, {found}."
        settings = (
            option(name, prior) for name, prior in (("stickiness", "normal:0,1"), ("negative_rate", "uniform:0,1"))
        )
        return [Finding(gain, text, f"another rule of learning, as with {', '.join(settings)}, a trace or lookahead")]

    def _times(self) -> Iterator[Split]:
        if self._are_paths and self.decisions.pooled.mdp.horizon is None:
            step = rank_in_group(self.episode)
            cure = f"a horizon, {either('mdp.with_horizon(H)', '--horizon H')}, or a state that holds the time"
            yield Split(step, lambda row: f", in decision {step[row] + 1:,} of an episode", cure)
            span = np.frexp(step + 1)[1]
            words = ", in decisions {:,} to {:,} of an episode"
            yield Split(span, lambda row: words.format(2 ** int(span[row] - 1), 2 ** int(span[row]) - 1), cure)
        visit, length = self._visit, SHORTEST_PERIOD
        cure = f"fitting the periods apart, or as tasks with features of their own; if they learn, {_learner()}"
        while length <= visit.max() and not self._is_sorted:

            def describe(row: int, length: int = length) -> str:
                first = visit[row] // length * length
                return f", in visits {first + 1:,} to {first + length:,} in the order of the episodes"

            yield Split(visit // length, describe, cure)
            length *= PERIODS_APART

    def _habit(self) -> tuple[Finding, bool]:
        """And whether it holds. A mere liking for an action gains as much from the last actions in a shuffled order."""
        action = self.decisions.table.action

        def evidence_for(last: Indices, chance: PerRow) -> np.ndarray:
            return for_a_habit(chance[chance > 0], (last == action)[chance > 0])

        each = evidence_for(self.last_action, self.chance_of_last)
        gain, by_liking = mixed(each), mixed(evidence_for(self._placebo, self._chance_of_placebo))
        repeats = np.sum((self.last_action == action) & (self.chance_of_last > 0), dtype=float)
        found = expectation("a repeat", self.chance_of_last.sum(), repeats)
        claim = "repeated more" if HABITS[each.argmax()] > 0 else "repeated less"
        text = f"The last action is {claim} often than it should be, and a habit gains {self.bits(gain)}: {found}."
        return Finding(gain, text, f"a habit, {_repeat()}"), self.is_clear(gain - max(by_liking, 0))

    @functools.cached_property
    def _lived(self) -> tuple[Indices, Indices]:
        """The rows in the order of their episodes, and in that order a number for each subject and state."""
        order = np.argsort(self.episode, kind="stable")
        return order, grouped(self.place, self.subject)[order]

    @functools.cached_property
    def _visit(self) -> Indices:
        """How often each row's subject had decided at its state."""
        (order, group), visit = self._lived, np.empty_like(self.place)
        visit[order] = rank_in_group(group)
        return visit

    @functools.cached_property
    def _visit_before(self) -> Indices:
        (order, group), earlier = self._lived, np.empty_like(self.place)
        earlier[order] = np.append(order, -1)[rows_before(group)]
        return earlier

    @functools.cached_property
    def _is_sorted(self) -> bool:
        """Whether each outcome comes in one run at each state, as when counts are written out. That is no history."""
        earlier = self._visit_before
        runs = np.count_nonzero((earlier < 0) | (self.outcome[earlier] != self.outcome))
        return bool(runs == grouped(self.place, self.subject, self.outcome).max() + 1)

    @functools.cached_property
    def _are_paths(self) -> bool:
        """Whether most of an episode's decisions are where the one before is known to have led."""
        steps, later = self.decisions.table, np.flatnonzero(self.before >= 0)
        return bool(2 * np.count_nonzero(steps.next_state[self.before[later]] == steps.state[later]) > len(later))


def _after(earlier: Indices, describe: Callable[[int], str]) -> Callable[[int], str]:
    return lambda row: ", at the start" if earlier[row] < 0 else f", after {describe(earlier[row])}"


def _learner() -> str:
    return either("expert=jbirl.QLearning()", "--expert q-learning")


def _repeat() -> str:
    return option("repeat", "normal:0,2")


def _shuffled(values: Indices, group: Indices) -> Indices:
    """Within each group, and always in the same way."""
    mixed_up, shuffled = np.random.default_rng(0).permutation(len(values)), np.empty_like(values)
    shuffled[np.argsort(group, kind="stable")] = values[mixed_up[np.argsort(group[mixed_up], kind="stable")]]
    return shuffled
