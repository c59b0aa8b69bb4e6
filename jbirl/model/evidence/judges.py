"""Preferences as evidence: P(better) = sigmoid(β · (score of better − score of worse)).

A score is a discounted sum over a segment: of the rewards that it collects, or of its actions' Q*(s, a) − V*(s).
"""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.errors import InputError
from jbirl.core.sparse import add_up, rank_in_group, take_rows
from jbirl.core.tracing import AnyArray, pytree
from jbirl.data.decisions import UNSEEN
from jbirl.data.preferences import Positions, Preferences, Segments
from jbirl.mdp.kernel import RewardOn, slot_max, slot_of
from jbirl.mdp.mdp import MDP
from jbirl.mdp.moves import PerLane, PerSlot
from jbirl.model.evidence.observations import Behaviour, Observations, Reads

Judge = Literal["return", "regret"]
Paid = RewardOn | Literal["move"]

MAX_WIDTH = 16
# What a row of a segment's terms costs beyond them, in terms.
ROW_COST = 3
LEAST_ROOM = 32


@pytree
class Judgements(Observations):
    """An observation for each distinct judgement. Each segment's terms fill one or more rows of a table."""

    better: Int[AnyArray, " judgements"]
    worse: Int[AnyArray, " judgements"]
    is_tie: Bool[AnyArray, " judgements"]
    # 1 + the place of each term's payment, or 0 for padding.
    cell: Int[AnyArray, "width rows"]
    segment: Int[AnyArray, " rows"]
    # The time of each row's first term, and 0, 1, 2, ... up to the last.
    first: Int[AnyArray, " rows"]
    times: Float[AnyArray, " times"]
    lengths: Float[AnyArray, " segments"]

    @classmethod
    def of(cls, mdp: MDP, preferences: Preferences, paid: Paid) -> Self:
        """The observations are in the order of `distinct_judgements`, and all the segments get a score."""
        visits = preferences.segments
        scored, cell = cls._terms(mdp, visits, paid)
        segment = visits.segment[scored]
        time, lengths = rank_in_group(segment), np.bincount(segment, minlength=len(visits.labels))
        width = min(range(1, MAX_WIDTH + 1), key=lambda width: (-(-lengths // width)).sum() * (width + ROW_COST))
        begins = time % width == 0
        table = np.zeros((width, begins.sum()), np.int32)
        table[time % width, np.cumsum(begins) - 1] = cell + 1
        (better, worse, is_tie), which = distinct_judgements(preferences)
        counts = np.bincount(which, preferences.judged.count, len(better))
        times = np.arange(max(width, lengths.max(initial=0)), dtype=float)
        return cls(
            counts, 0 * counts, better, worse, is_tie > 0, table, segment[begins], time[begins], times, 1.0 * lengths
        )

    def padded(self) -> Self:
        """With judgements that count for nothing, so that a few more of them need no new program."""
        if not len(self.lengths):
            # Padding names the first segment, and a subject who judged nothing has none.
            return self
        step = max(LEAST_ROOM, 2 ** len(self.counts).bit_length() // 32)
        names, extra = ("counts", "baseline", "better", "worse", "is_tie"), -(len(self.counts) + 1) % step + 1
        return dataclasses.replace(self, **{name: np.pad(getattr(self, name), (0, extra)) for name in names})

    @staticmethod
    def _terms(mdp: MDP, visits: Segments, paid: Paid) -> tuple[Bool[np.ndarray, " visits"], Positions]:
        """The visits that add a term to a score, and the places of those terms among the `payments`."""
        raise NotImplementedError

    def payments(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "*places lanes"]:
        raise NotImplementedError

    def scores(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "segments lanes"]:
        paid = self.payments(q, behaviour)
        paid, powers = (
            jnp.pad(paid.reshape(-1, paid.shape[-1]), ((1, 0), (0, 0))),
            behaviour.discount ** self.times[:, None],
        )
        rows = take_rows(powers, self.first) * add_up(
            powers[k] * take_rows(paid, self.cell[k]) for k in range(len(self.cell))
        )
        return (
            jnp.zeros((len(self.lengths), paid.shape[-1]), paid.dtype)
            .at[self.segment]
            .add(rows, mode="promise_in_bounds")
        )

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "judgements lanes"]:
        scores = self.scores(q, behaviour)
        lead = behaviour.settings["judge_alpha"] * (take_rows(scores, self.better) - take_rows(scores, self.worse))
        return jax.nn.log_sigmoid(lead) - jnp.where(self.is_tie[:, None], lead / 2, 0)

    def sharpness(self, behaviour: Behaviour) -> PerLane:
        return behaviour.settings["judge_alpha"] * self.lengths.max(initial=1)


@pytree
class ByReturn(Judgements):
    reads: ClassVar[None] = None

    @staticmethod
    def _terms(mdp: MDP, visits: Segments, paid: Paid) -> tuple[Bool[np.ndarray, " visits"], Positions]:
        if paid in ("occupying", "arrival"):
            scored = rank_in_group(visits.segment) >= (paid == "arrival")
            return scored, visits.state[scored]
        scored, state, column = _decisions(mdp, visits, "a reward on actions")
        if paid == "pair":
            return scored, slot_of(mdp.legal)[state, column] * np.int64(mdp.unrolled.n_states) + state
        keys, wanted = (
            mdp.transitions.state * np.int64(mdp.n_actions) + mdp.transitions.action,
            state * mdp.n_actions + column,
        )
        first, end, reached = (
            np.searchsorted(keys, wanted),
            np.searchsorted(keys, wanted, "right"),
            visits.next_state[scored],
        )
        _refuse(
            mdp,
            visits,
            np.flatnonzero(scored)[(reached == UNSEEN) & (end - first > 1)],
            "the state that its last action led to, which a reward on transitions needs, is missing",
        )
        return scored, np.where(reached == UNSEEN, first, mdp.transition_of(state, column, reached.clip(0)))

    def payments(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "*places lanes"]:
        return behaviour.reward if behaviour.move_rewards is None else behaviour.move_rewards


@pytree
class ByRegret(Judgements):
    reads: ClassVar[Literal["optimum"]] = "optimum"

    @staticmethod
    def _terms(mdp: MDP, visits: Segments, paid: Paid) -> tuple[Bool[np.ndarray, " visits"], Positions]:
        scored, state, column = _decisions(mdp, visits, "regret")
        unsafe = np.flatnonzero(scored)[~mdp.safe[state, column]]
        _refuse(mdp, visits, unsafe, "at discount 1 its regret is infinite, since no policy is then sure to end")
        timed = state + (visits.time[scored] * mdp.n_states if mdp.horizon else 0)
        _refuse(
            mdp, visits, np.flatnonzero(scored)[timed >= (mdp.horizon or 1) * mdp.n_states], "it is past the horizon"
        )
        return scored, slot_of(mdp.legal)[state, column] * np.int64(mdp.unrolled.n_states) + timed

    def payments(self, q: PerSlot, behaviour: Behaviour) -> PerSlot:
        return q - slot_max(q)


@pytree
class Scores(Observations):
    """No observations. In place of their log probabilities it gives β × the score of each of a judge's segments."""

    judge: Judgements

    @staticmethod
    def of(judge: Judgements) -> Scores:
        return Scores(np.zeros(0), np.zeros(0), judge)

    @property
    def reads(self) -> Reads:  # type: ignore[override]
        return self.judge.reads

    def log_probabilities(self, q: PerSlot, behaviour: Behaviour) -> Float[Array, "segments lanes"]:
        return behaviour.settings["judge_alpha"] * self.judge.scores(q, behaviour)

    def sharpness(self, behaviour: Behaviour) -> PerLane:
        return self.judge.sharpness(behaviour)


JUDGES: dict[str, type[Judgements]] = {"return": ByReturn, "regret": ByRegret}


def distinct_judgements(preferences: Preferences) -> tuple[Int[np.ndarray, "3 distinct"], Positions]:
    """The better segment, the worse one and whether they tie; and which of these each row of `judged` is."""
    better, worse, tie = preferences.judged[:3]
    size = np.int64(len(preferences.segments.labels))
    _, first, which = np.unique((better * size + worse) * 2 + tie, return_index=True, return_inverse=True)
    return np.array([better[first], worse[first], tie[first]]), which


def _decisions(mdp: MDP, visits: Segments, need: str) -> tuple[Bool[np.ndarray, " visits"], Positions, Positions]:
    scored = (visits.action != UNSEEN) | (visits.next_state != UNSEEN)
    _refuse(
        mdp, visits, np.flatnonzero(scored & (visits.action == UNSEEN)), f"the action, which {need} needs, is missing"
    )
    state = visits.state[scored]
    column = mdp.column_of(state, visits.action[scored])
    _refuse(mdp, visits, np.flatnonzero(scored)[(column < 0) | ~mdp.legal[state, column]], "the action is illegal")
    return scored, state, column


def _refuse(mdp: MDP, visits: Segments, rows: Positions, cause: str) -> None:
    for row in rows:
        label, state = visits.labels[visits.segment[row]], mdp.states[visits.state[row]]
        raise InputError(f"segment {label!r}, at state {state!r}: {cause}")
