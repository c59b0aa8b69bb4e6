"""Judgements of which of two segments of behaviour is better, checked against a world."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from jbirl.core import limits
from jbirl.core.digest import digest
from jbirl.core.errors import InputError, Origin
from jbirl.core.labelled import defined, is_empty
from jbirl.core.labels import Labels, counted
from jbirl.core.sparse import find, rank_in_group, spans
from jbirl.data.decisions import UNSEEN, as_column
from jbirl.data.demonstrations import whole_counts
from jbirl.data.episodes import break_in, shift_to
from jbirl.mdp.mdp import MDP

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from jbirl.mdp.glued import Glued
    from jbirl.mdp.tasks import Tasks

Positions = Int[np.ndarray, " n"]


class Segments(NamedTuple):
    """A row for each visit to a state, each segment's in order. Actions are positions in `action_names`.

    An `action` or `next_state` not seen is −1. `time` matters only with a horizon, and only in a segment's first row.
    """

    labels: Sequence[str]
    """Several tasks may each have a segment of one label."""
    segment: Positions
    task: Positions
    state: Positions
    action: Positions
    next_state: Positions
    time: Positions


class Judged(NamedTuple):
    better: Positions
    worse: Positions
    tie: Bool[np.ndarray, " n"]
    count: Positions  # type: ignore[assignment]
    subject: Positions


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Preferences:
    """Make them with `jbirl.read_preferences` or `from_episodes`."""

    states: Labels
    actions: Labels
    tasks: Labels
    """Empty unless the segments name theirs."""
    segments: Segments
    """Sorted by segment, with a row for each one's last state too."""
    judged: Judged
    subjects: Labels
    """Who judged. Empty if that is not known."""
    first_step: float | None = dataclasses.field(default=None, kw_only=True)
    """As in `Demonstrations`, of the segments."""
    skipped: pd.DataFrame | None = dataclasses.field(default=None, kw_only=True)
    """As in `Demonstrations`, of the judgements."""
    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, kw_only=True)
    """Any others that a model asks for, with a number or a text for each row of `judged`."""

    @staticmethod
    def from_positions(
        world: MDP | Tasks,
        segments: Segments,
        better: ArrayLike,
        worse: ArrayLike,
        *,
        tie: ArrayLike | None = None,
        count: ArrayLike | None = None,
        subject: ArrayLike | None = None,
        subjects: Iterable[Any] | None = None,
        origin: Origin | None = None,
        segments_origin: Origin | None = None,
    ) -> Preferences:
        """From positions in `segments.labels` and in `subjects`. A row stands for `count` judgements, or one."""
        origin = origin or Origin("preferences")
        judged, labels = checked_judgements(segments.labels, better, worse, tie, count, subject, subjects, origin)
        tasks = world.names if not isinstance(world, MDP) and world.are_named else Labels()
        checked = _checked(world, segments, segments_origin or Origin("segments"))
        return Preferences(world.states, world.action_names, tasks, checked, judged, labels)

    @staticmethod
    def from_episodes(
        mdp: MDP,
        segments: Mapping[Any, Sequence[Sequence[Any]]],
        judgements: Iterable[Sequence[Any]],
        *,
        subjects: Iterable[Any] | None = None,
    ) -> Preferences:
        """From named lists of steps `(state, action)`, each of which may end on a `(state,)`.

        A judgement is `(better, worse)`, or `(one, other, True)` for a tie. `subjects` names who made each.
        """
        labels = Labels.of(segments, len(segments), "segment")
        rows = [(number, *step, None)[:3] for number, steps in enumerate(segments.values()) for step in steps]
        segment, blank = np.array([row[0] for row in rows], int), np.zeros(len(rows), int)
        state = mdp.states.locate([row[1] for row in rows], "state", Origin("segments"))
        action = np.array([UNSEEN if is_empty(row[2]) else mdp.action_names.position(row[2], "action") for row in rows])
        visits = Segments(labels, segment, blank, state, action, blank + UNSEEN, blank)
        unjudged = Preferences.from_positions(mdp, visits, blank[:0], blank[:0])
        return unjudged.with_judgements(judgements, subjects=subjects)

    def with_judgements(
        self, judgements: Iterable[Sequence[Any]], *, subjects: Iterable[Any] | None = None
    ) -> Preferences:
        """The same segments, with these judgements alone. They are given as to `from_episodes`."""
        listed, origin = [(*one, False)[:3] for one in judgements], Origin("preferences")
        labels, uses = Labels(self.segments.labels), Counter(self.segments.labels if listed else ())
        better, worse = (labels.locate([one[side] for one in listed], "segment", origin) for side in (0, 1))
        for label in (labels[at] for at in (*better, *worse) if uses[labels[at]] > 1):
            raise origin.error(f"{uses[label]} segments are called {label!r}, so that name picks none")
        (names, subject), tie = defined(subjects, "subject", origin), np.array([one[2] for one in listed])
        judged, who = checked_judgements(labels, better, worse, tie, None, subject, names, origin)
        return dataclasses.replace(self, judged=judged, subjects=who, columns={})

    @property
    def n_judgements(self) -> int:
        return int(self.judged.count.sum())

    @property
    def task_of_segment(self) -> Positions:
        return self.segments.task[rank_in_group(self.segments.segment) == 0]

    def check_world(self, world: MDP | Tasks) -> None:
        if (self.states, self.actions) != (world.states, world.action_names):
            raise InputError("the preferences were read for a world with other states or actions")

    def timed_like(self, fitted: Preferences | None) -> Preferences:
        """As `Demonstrations.timed_like`."""
        if fitted is None or not (shift := shift_to(fitted.first_step, self.first_step, Origin("segments"))):
            return self
        if shift < 0 or shift % 1:
            raise InputError(f"segments: step {self.first_step:.15g} is none of the run's, which start later")
        segments = self.segments._replace(time=self.segments.time + int(shift))
        return dataclasses.replace(self, segments=segments, first_step=fitted.first_step)

    def with_judged(self, judged: Judged) -> Preferences:
        """Other judgements of the same segments. They keep the `columns` only if they are as many."""
        columns = self.columns if len(judged.better) == len(self.judged.better) else {}
        return dataclasses.replace(self, judged=judged, columns=columns)

    def take(self, rows: np.ndarray) -> Preferences:
        """These rows of `judged`, with all the segments and subjects."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        return dataclasses.replace(self, judged=Judged(*(part[rows] for part in self.judged)), columns=columns)

    def of_subject(self, name: str) -> Preferences:
        """With the segments that this subject judged, and no others."""
        judged = (own := self.take(self.judged.subject == self.subjects.find(name))).judged
        own = dataclasses.replace(own, judged=judged._replace(subject=0 * judged.subject), subjects=Labels([name]))
        return own.among(np.union1d(judged.better, judged.worse))

    def among(self, kept: Positions) -> Preferences:
        """With these sorted segments alone, and the judgements between them."""
        segment, judged = self.segments.segment, self.judged
        _, rows = spans(np.searchsorted(segment, kept), np.searchsorted(segment, kept, "right"))
        labels = [self.segments.labels[one] for one in kept]
        segments = Segments(labels, find(kept, segment[rows]), *(part[rows] for part in self.segments[2:]))
        judged = judged._replace(better=find(kept, judged.better), worse=find(kept, judged.worse))
        between = (judged.better >= 0) & (judged.worse >= 0)
        return dataclasses.replace(self, segments=segments, judged=judged).take(between)

    def in_tasks(self, tasks: Tasks) -> Preferences:
        """With the numbering of `tasks`, which must have all of these."""
        if not self.tasks:
            if len(tasks) > 1:
                raise InputError(f"there are {len(tasks):,} tasks, so the segments must name theirs")
            return self
        task = tasks.names.locate(self.tasks, "task", Origin("segments"))[self.segments.task]
        return dataclasses.replace(self, tasks=tasks.names, segments=self.segments._replace(task=task))

    def on(self, glued: Glued, stand_in: Positions | None = None) -> Preferences:
        """Those among `glued`'s tasks, in its world. A task's segments may be moved to another, its `stand_in`."""
        moved = np.arange(len(glued.tasks)) if stand_in is None else stand_in
        some = self.among(np.flatnonzero(np.isin(moved[self.task_of_segment], glued.places.task)))
        task, visits = moved[some.segments.task], some.segments
        state, next_state = glued.position(task, visits.state), glued.position(task, visits.next_state)
        segments = visits._replace(task=0 * task, state=state, next_state=next_state)
        return dataclasses.replace(some, states=glued.mdp.states, tasks=Labels(), segments=segments)

    def __add__(self, other: Preferences) -> Preferences:
        """The segments stay apart, unless both sides have the very same. Subjects are matched by label."""
        if (self.states, self.actions, bool(self.tasks)) != (other.states, other.actions, bool(other.tasks)):
            raise InputError("these preferences were read for worlds with other tasks, states or actions")
        tasks, task = _merged(self.tasks, other.tasks, other.segments.task)
        subjects, subject = _merged(self.subjects, other.subjects, other.judged.subject)
        segments, judged = self.segments, other.judged._replace(subject=subject)
        theirs = other.segments._replace(task=task)
        if tuple(segments.labels) != tuple(theirs.labels) or not all(map(np.array_equal, segments[1:], theirs[1:])):
            before = len(segments.labels)
            later = theirs._replace(segment=theirs.segment + before)
            segments = Segments([*segments.labels, *later.labels], *map(np.append, segments[1:], later[1:]))
            judged = judged._replace(better=judged.better + before, worse=judged.worse + before)
        judged = Judged(*map(np.append, self.judged, judged))
        if any(one.n_judgements and not one.subjects for one in (self, other)):
            judged, subjects = judged._replace(subject=0 * judged.subject), Labels()
        first = self.first_step if self.first_step == other.first_step else None
        shared = (name for name in self.columns if name in other.columns)
        columns = {name: np.append(self.columns[name], other.columns[name]) for name in shared}
        parts = tasks, segments, judged, subjects
        return Preferences(self.states, self.actions, *parts, first_step=first, columns=columns)

    @property
    def fingerprint(self) -> str:
        return digest(self.tasks, *self.segments[1:], *self.judged[:4])

    def describe(self) -> str:
        segments = counted(len(np.union1d(self.judged.better, self.judged.worse)), "segment")
        ties = int(self.judged.count @ self.judged.tie)
        by = f", by {counted(len(self.subjects), 'subject')}" * (len(self.subjects) > 1)
        return f"{counted(self.n_judgements, 'judgement')}{f' ({ties:,} tied)' * bool(ties)} of {segments}{by}"

    def to_dataset(self) -> xr.Dataset:
        import xarray as xr

        variables: dict[str, Any] = {name: ("judgement", part) for name, part in self.judged._asdict().items()}
        variables |= {f"visit_{name}": ("visit", getattr(self.segments, name)) for name in Segments._fields[1:]}
        variables |= {f"column_{at}": ("judgement", one) for at, one in enumerate(self.columns.values())}
        names = {"segment": self.segments.labels, "task": self.tasks, "judge": self.subjects, "column": [*self.columns]}
        coordinates = {name: np.array(labels, object) for name, labels in names.items() if labels}
        return xr.Dataset(variables, coordinates, {} if self.first_step is None else {"first_step": self.first_step})

    @staticmethod
    def from_dataset(saved: xr.Dataset, world: MDP | Tasks) -> Preferences:
        labels, tasks, subjects, names = (
            Labels(saved[name].values.tolist() if name in saved else ())
            for name in ("segment", "task", "judge", "column")
        )
        columns = {name: as_column(saved[f"column_{at}"].values) for at, name in enumerate(names)}
        segments = Segments(labels, *(saved[f"visit_{name}"].values for name in Segments._fields[1:]))
        judged = Judged(*(saved[name].values for name in Judged._fields))
        parts, first = (tasks, segments, judged, subjects), saved.attrs.get("first_step")
        return Preferences(world.states, world.action_names, *parts, first_step=first, columns=columns)

    def __repr__(self) -> str:
        return f"Preferences({self.describe()})"


def checked_judgements(
    segments: Sequence[str],
    better: ArrayLike,
    worse: ArrayLike,
    tie: ArrayLike | None,
    count: ArrayLike | None,
    subject: ArrayLike | None,
    subjects: Iterable[Any] | None,
    origin: Origin,
) -> tuple[Judged, Labels]:
    """The checked rows that count, and the subjects who made them."""
    names = [] if subject is None else list(subjects or ())
    better, worse = np.asarray(better, np.int64), np.asarray(worse, np.int64)
    limits.require_within(better.size, limits.MAX_DECISIONS, "preferences", origin.name)
    ties, who = (0 * better if one is None else np.asarray(one) for one in (tie, subject))
    counts = 0 * better + 1 if count is None else whole_counts(count, origin)
    if {np.shape(one) for one in (better, worse, ties, who, counts)} != {(better.size,)}:
        raise origin.error("better, worse and all that goes with them must be flat and of one length")
    for faulty, cause in (
        ((np.minimum(better, worse) < 0) | (np.maximum(better, worse) >= len(segments)), "unknown segment"),
        (~np.isin(ties, (0, 1)), "the tie must be 0 or 1"),
        ((who < 0) | (who >= max(len(names), 1)), "the subject is missing"),
    ):
        origin.refuse(faulty, cause)
    twice = "is named twice, as the better and as the worse"
    origin.refuse(better == worse, lambda row: f"segment {segments[better[row]]!r} {twice}")
    judged = Judged(*(part[counts > 0] for part in (better, worse, ties.astype(bool), counts, who)))
    present, who = np.unique(judged.subject, return_inverse=True)
    labels = Labels.of([names[one] for one in present], len(present), "subject") if names else Labels()
    return judged._replace(subject=who), labels


def _merged(first: Labels, later: Labels, positions: Positions) -> tuple[Labels, Positions]:
    """The labels of both, and `positions` in the later ones as positions in those."""
    labels = Labels(dict.fromkeys((*first, *later)))
    return labels, np.array([labels.positions[name] for name in later] or [0])[positions]


def _checked(world: MDP | Tasks, segments: Segments, origin: Origin) -> Segments:
    from jbirl.data.task_demonstrations import TaskDemonstrations
    from jbirl.mdp.tasks import Tasks

    tasks, order = Tasks.of(world), np.argsort(segments.segment, kind="stable")
    segment, task, state, action, given, time = (np.asarray(part, np.int64)[order] for part in segments[1:])
    origin, task = origin.among(order), task.clip(0)
    if len(empty := np.setdiff1d(np.arange(len(segments.labels)), segment)):
        raise origin.error(f"segment {segments.labels[empty[0]]!r} is empty")
    goes_on, place = np.diff(segment, append=-1) == 0, rank_in_group(segment)
    next_state = np.where(goes_on, np.roll(state, -1), given)
    if fault := break_in(
        tasks.states, state, given, goes_on, origin, lambda row: f"segment {segments.labels[segment[row]]!r}"
    ):
        raise fault
    origin.refuse(~tasks.has(task, state), lambda row: f"there is no {tasks.describe_place(task[row], state[row])}")
    time = place + (time[place == 0][segment] if tasks.horizon else 0)
    moves = np.flatnonzero((action != UNSEEN) | (next_state != UNSEEN))
    action[moves] = TaskDemonstrations.from_positions(
        *(tasks, task[moves], state[moves], action[moves]),
        next_state=next_state[moves],
        episode=segment[moves],
        origin=origin.among(moves),
        time=time[moves],
    ).table.action
    ends = np.flatnonzero(~goes_on & (next_state != UNSEEN))
    visits = segment, task, state, action, next_state, time
    last: Any = segment[ends], task[ends], next_state[ends], UNSEEN, UNSEEN, time[ends] + 1
    return Segments(segments.labels, *(np.insert(part, ends + 1, end) for part, end in zip(visits, last, strict=True)))
