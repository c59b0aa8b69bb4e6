"""The one table of decisions, whatever world they were made in. Its episodes are numbered in the order lived."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int

from jbirl.core import limits
from jbirl.core.digest import digest
from jbirl.core.errors import Origin
from jbirl.core.labels import Labels, as_label
from jbirl.core.sparse import rank_in_group

if TYPE_CHECKING:
    import xarray as xr

UNSEEN = -1
AS_READ = "episode_label", "step"
BY_ROW = "episode", "task", "state", "action", "next_state", "count", "time", *AS_READ

Column = Int[np.ndarray, " rows"]


class Subjects(NamedTuple):
    labels: Labels
    of_episode: Int[np.ndarray, " episodes"]
    """Positions in `labels`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Decisions:
    """A row for each decision, as positions in the world's labels. An `action` or `next_state` not seen is −1."""

    episode: Column
    task: Column
    state: Column
    action: Column
    next_state: Column
    count: Column | None = None
    """If rows were counted, how many decisions each stands for. Their order then means nothing."""
    time: Column | None = None
    """In a world with a horizon, how many decisions of its episode came before each."""
    subjects: Subjects | None = None
    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Any others that a model asks for: numbers, or text."""
    first_step: float | None = None
    """If `time` was read from steps, the step of an episode's first decision."""
    is_ordered: bool = True
    """False where a subject's episode numbers came round again, so that the order lived is only the file's."""
    episode_label: Column | None = None
    """If they were read from a file, what it calls each one's episode, as a position in `episode_labels`."""
    episode_labels: Labels = Labels()  # noqa: RUF009
    step: np.ndarray | None = None
    """As the file numbers them, if it does."""

    @staticmethod
    def of(
        origin: Origin,
        task: ArrayLike,
        state: ArrayLike,
        action: ArrayLike,
        next_state: ArrayLike | None = None,
        *,
        episode: ArrayLike | None = None,
        count: ArrayLike | None = None,
        subject: ArrayLike | None = None,
        subjects: Iterable[Any] | None = None,
        time: ArrayLike | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
        **facts: Any,
    ) -> tuple[Decisions, Origin]:
        """Less the rows whose count is 0. An episode is known by `episode`, `task` and `subject` together."""
        size, kept = np.size(state), {name: as_column(values) for name, values in (columns or {}).items()}
        limits.require_within(size, limits.MAX_DECISIONS, "decisions", origin.name)
        require_one_length(origin, state, action, next_state, task, episode, count, subject, time, *kept.values())
        moves = task, state, action, np.full(size, UNSEEN) if next_state is None else next_state
        counts, times = (
            None if count is None else whole_counts(count, origin),
            None if time is None else np.asarray(time),
        )
        numbers, who = np.zeros(size, np.int32) if episode is None else ranks(episode), None
        if np.any(task):
            numbers = ranks(numbers * np.int64(np.max(task) + 1) + task)
        if subject is not None and size:
            names = list(range(np.max(subject) + 1) if subjects is None else subjects)
            keys = numbers * np.int64(len(names)) + positions(subject, 0, len(names), "subject", origin)
            keys, numbers = np.unique(keys, return_inverse=True)
            who = _present(Labels.of(names, len(names), "subject"), keys % len(names))
        table = Decisions(numbers, *(np.asarray(one, np.int32) for one in moves), counts, times, who, kept, **facts)  # type: ignore[arg-type, call-arg]
        if counts is None or counts.all():
            return table, origin
        return table.take(np.flatnonzero(counts)), origin.among(np.flatnonzero(counts))

    def __len__(self) -> int:
        return len(self.state)

    def replace(self, **changes: Any) -> Decisions:
        return dataclasses.replace(self, **changes)

    @property
    def moves(self) -> tuple[Column, Column, Column, Column]:
        return self.task, self.state, self.action, self.next_state

    @property
    def weights(self) -> Column:
        """How many decisions each row stands for."""
        return np.ones(len(self), np.int64) if self.count is None else self.count

    @property
    def n_episodes(self) -> int:
        return int(self.episode.max(initial=-1)) + 1

    @property
    def subject_labels(self) -> Labels:
        return Labels() if self.subjects is None else self.subjects.labels

    @property
    def subject(self) -> Column:
        """Positions in `subject_labels`, or 0 without any."""
        return 0 * self.episode if self.subjects is None else self.subjects.of_episode[self.episode]

    def take(self, rows: Column) -> Decisions:
        """These rows, with their episodes and subjects numbered afresh in the same order."""
        parts = {name: column[rows] for name in BY_ROW if (column := getattr(self, name)) is not None}
        episodes, parts["episode"] = np.unique(parts["episode"], return_inverse=True)
        who = self.subjects and _present(self.subjects.labels, self.subjects.of_episode[episodes])
        return self.replace(**parts, subjects=who, columns={name: one[rows] for name, one in self.columns.items()})

    def rows_of_subject(self, name: str) -> Column:
        (order, ends), at = self._by_subject, self.subject_labels.find(name)
        return order[ends[at] : ends[at + 1]] if at >= 0 else order[:0]

    @functools.cached_property
    def _by_subject(self) -> tuple[Column, Int[np.ndarray, " ends"]]:
        return np.argsort(self.subject, kind="stable"), np.append(0, np.cumsum(np.bincount(self.subject)))

    def __add__(self, later: Decisions) -> Decisions:
        """The episodes stay apart. Subjects are matched by label. Only what both sides have is kept."""
        if not (len(self) and len(later)):
            return self if len(self) else later
        sides = self, later.replace(episode=later.episode + self.n_episodes)
        steps = {self.first_step, later.first_step}
        first_step = None if None in steps else min(steps)  # type: ignore[type-var]
        if first_step is not None:
            # Rows that lack the start of every episode count from the other side's.
            sides = sides[0].counting_from(first_step), sides[1].counting_from(first_step)
        if self.count is not None or later.count is not None:
            sides = sides[0].replace(count=self.weights), sides[1].replace(count=later.weights)
        pairs = {name: [getattr(side, name) for side in sides] for name in BY_ROW if name not in AS_READ}
        parts: dict[str, Any] = {
            name: np.append(*pair) for name, pair in pairs.items() if all(one is not None for one in pair)
        }
        if self.subjects and later.subjects:
            labels = Labels(dict.fromkeys((*self.subject_labels, *later.subject_labels)))
            labels.refuse_lookalikes("subject", Origin("demonstrations"))
            moved = np.array(list(map(labels.find, later.subject_labels)))[later.subjects.of_episode]
            parts["subjects"] = Subjects(labels, np.append(self.subjects.of_episode, moved))
        columns = {
            name: np.append(one, later.columns[name]) for name, one in self.columns.items() if name in later.columns
        }
        return Decisions(
            **parts, columns=columns, first_step=first_step, is_ordered=self.is_ordered and later.is_ordered
        )

    def counting_from(self, first_step: float) -> Decisions:
        """Steps that begin at 0 or 1 are taken to hold some episode's first decision already."""
        if self.time is None or self.first_step in (None, 0, 1):
            return self
        return self.replace(time=self.time + int(self.first_step - first_step))  # type: ignore[operator]

    def fingerprint(self, columns: Iterable[str]) -> str:
        """Of each subject's decisions in the order lived, with these of the other columns."""
        lived = self.take(np.lexsort((self.episode, self.subject)))
        others = (one if (one := lived.columns[name]).dtype.kind == "f" else one.tolist() for name in columns)
        return digest(*lived.moves, np.diff(lived.episode) != 0, lived.subject, lived.count, lived.time, *others)

    def checksum(self, *, by_subject: bool) -> float:
        """Of the episodes, in whatever order they come."""
        terms = np.zeros(len(self), np.uint64)
        for column in (rank_in_group(self.episode), *self.moves, self.weights, self.subject * by_subject):
            terms = _mixed(terms + column.astype(np.uint64))
        totals = np.zeros(self.n_episodes, np.uint64)
        np.add.at(totals, self.episode, terms)
        return float(int(_mixed(totals).sum()) >> 12)

    def to_dataset(self) -> xr.Dataset:
        import xarray as xr

        variables = {
            f"decision_{name}": ("decision", one) for name in BY_ROW if (one := getattr(self, name)) is not None
        }
        variables |= {f"column_{at}": ("decision", one) for at, one in enumerate(self.columns.values())}
        labels = {"column": Labels(self.columns).to_array()} if self.columns else {}
        if self.episode_label is not None:
            labels["episode_label"] = self.episode_labels.to_array()
        if self.subjects is not None:
            labels["subject"] = self.subjects.labels.to_array()
            variables["episode_subject"] = "episode", self.subjects.of_episode
        first = {} if self.first_step is None else {"first_step": self.first_step}
        return xr.Dataset(variables, labels, {"is_ordered": int(self.is_ordered), **first})

    @staticmethod
    def from_dataset(saved: xr.Dataset) -> Decisions:
        parts: dict[str, Any] = {
            name: saved[f"decision_{name}"].values for name in BY_ROW if f"decision_{name}" in saved
        }
        if "subject" in saved:
            parts["subjects"] = Subjects(Labels(saved["subject"].values.tolist()), saved["episode_subject"].values)
        if "episode_label" in saved:
            parts["episode_labels"] = Labels(saved["episode_label"].values.tolist())
        names = saved["column"].values.tolist() if "column" in saved else []
        columns = {name: as_column(saved[f"column_{at}"].values) for at, name in enumerate(names)}
        first_step, is_ordered = saved.attrs.get("first_step"), bool(saved.attrs["is_ordered"])
        return Decisions(**parts, columns=columns, first_step=first_step, is_ordered=is_ordered)


def ranks(values: ArrayLike) -> Column:
    """Numbers keep their order, and text that of its first appearance."""
    if (array := np.asarray(values)).dtype.kind not in "OUS":
        return np.unique(array, return_inverse=True)[1]
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(as_label(value), len(numbers)) for value in array], int)


def positions(values: ArrayLike, lowest: int, count: int, kind: str, origin: Origin) -> Column:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise origin.error(f"{kind}s must be given as positions 0, 1, 2, ...; for labels use `from_arrays`")
    if (outside := (array < lowest) | (array >= count)).any():
        first = np.argmax(outside)
        raise origin.error(f"unknown {kind}: position {array.flat[first]} of {count}", first)
    return array.astype(np.int32)


def require_one_length(origin: Origin, state: ArrayLike, *others: Any) -> None:
    if {np.shape(part) for part in (state, *others) if part is not None} != {(np.size(state),)}:
        raise origin.error("states, actions and all that goes with them must be flat and of one length")


def whole_counts(values: ArrayLike, origin: Origin) -> Int[np.ndarray, " *shape"]:
    counts = np.asarray(values, float)
    if (faulty := ~(np.isfinite(counts) & (counts >= 0) & (counts == np.round(counts)))).any():
        cause = "every count must be a whole number, 0 or more"
        raise (counts.ndim == 1 and origin.fault(faulty, cause)) or origin.error(cause)
    limits.require_within(int(counts.sum()), limits.MAX_COUNTED_DECISIONS, "decisions", origin.name)
    return counts.astype(np.int64)


def as_column(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    return array.astype(float) if array.dtype.kind in "biuf" else np.array(list(map(as_label, array)), object)


def _present(labels: Labels, of_episode: Int[np.ndarray, " episodes"]) -> Subjects | None:
    present, of_episode = np.unique(of_episode, return_inverse=True)
    return Subjects(Labels(labels[one] for one in present), of_episode) if len(present) else None


def _mixed(values: np.ndarray) -> np.ndarray:
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(29))
