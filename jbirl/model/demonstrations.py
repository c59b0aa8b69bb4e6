"""Observed decisions, checked against a world."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from jbirl import limits
from jbirl.digest import digest
from jbirl.errors import InputError, Origin
from jbirl.labels import Labels, as_label, counted
from jbirl.mdp.mdp import MDP

if TYPE_CHECKING:
    import xarray as xr
    from scipy.sparse import csr_array

UNSEEN = -1


class Steps(NamedTuple):
    """Decisions in order, as positions in the world's labels. `next_state` is −1 where it was not recorded."""

    episode: Int[np.ndarray, " decisions"]
    state: Int[np.ndarray, " decisions"]
    action: Int[np.ndarray, " decisions"]
    next_state: Int[np.ndarray, " decisions"]


class Subjects(NamedTuple):
    labels: Labels
    of_episode: Int[np.ndarray, " episodes"]
    """Positions in `labels`."""


@dataclass(frozen=True, eq=False, repr=False)
class Demonstrations:
    """The likelihood needs only `counts`. `steps` is None when they are all that is known."""

    mdp: MDP
    counts: Int[np.ndarray, "states actions"]
    n_episodes: int
    steps: Steps | None = None
    repeats: Int[np.ndarray, " decisions"] | None = None
    """If rows were counted, how many decisions each of `steps` stands for. Their order then means nothing."""
    subjects: Subjects | None = None

    @staticmethod
    def none(mdp: MDP) -> Demonstrations:
        return Demonstrations.from_episodes(mdp, [])

    @staticmethod
    def from_positions(
        mdp: MDP,
        state: Int[ArrayLike, " decisions"],
        action: Int[ArrayLike, " decisions"],
        *,
        next_state: Int[ArrayLike, " decisions"] | None = None,
        episode: ArrayLike | None = None,
        count: ArrayLike | None = None,
        subject: Int[ArrayLike, " decisions"] | None = None,
        subjects: Iterable[Any] | None = None,
        origin: Origin | None = None,
    ) -> Demonstrations:
        """From positions in `mdp.states`, `mdp.actions` and `subjects`. A row stands for `count` decisions, or one.

        An episode is known by `subject` and `episode` together. Without them, all decisions are one episode.
        """
        origin = origin or Origin("demonstrations")
        rows = np.size(state)
        limits.require_within(rows, limits.MAX_DECISIONS, "decisions", origin.name)
        _require_one_length(origin, state, action, next_state, episode, count, subject)
        steps = Steps(
            np.zeros(rows, np.int32) if episode is None else _ranks(episode),
            _positions(state, 0, mdp.n_states, "state", origin),
            _positions(action, 0, mdp.n_actions, "action", origin),
            _positions(
                np.full(rows, UNSEEN) if next_state is None else next_state, UNSEEN, mdp.n_states, "state", origin
            ),
        )
        repeats = None if count is None else _whole_counts(count, origin)
        taken = np.ones(rows, bool) if repeats is None else repeats > 0
        _check_possible(mdp, steps, taken, origin)
        if repeats is not None:
            steps, repeats = Steps(*(part[taken] for part in steps)), repeats[taken]
            steps = steps._replace(episode=_ranks(steps.episode))
        who = None
        if subject is not None and taken.any():
            names = list(range(np.max(subject) + 1) if subjects is None else subjects)
            position = _positions(subject, 0, len(names), "subject", origin)[taken]
            numbers, who = _episodes_of_subjects(steps.episode, position, Labels.of(names, len(names), "subject"))
            steps = steps._replace(episode=numbers)
        pair = np.ravel_multi_index((steps.state, steps.action), mdp.legal.shape)
        counts = np.bincount(pair, repeats, mdp.legal.size).astype(np.int64, copy=False).reshape(mdp.legal.shape)
        return Demonstrations(mdp, counts, int(steps.episode.max(initial=-1)) + 1, steps, repeats, who)

    @staticmethod
    def from_arrays(
        mdp: MDP,
        states: Iterable[Any],
        actions: Iterable[Any],
        *,
        next_states: Iterable[Any] | None = None,
        episodes: ArrayLike | None = None,
        subjects: Iterable[Any] | None = None,
    ) -> Demonstrations:
        """From the labels of each decision's state and action. The number 3 is the label "3".

        With `episodes` and no `next_states`, each decision leads to the state of its episode's next one.
        """
        origin = Origin("demonstrations")
        state, action = mdp.states.locate(states, "state", origin), mdp.actions.locate(actions, "action", origin)
        next_state = None if next_states is None else mdp.states.locate(next_states, "state", origin)
        names: dict[str, int] = {}
        subject = None
        if subjects is not None:
            subject = np.array([names.setdefault(as_label(name), len(names)) for name in subjects], int)
        _require_one_length(origin, state, action, next_state, episodes, subject)
        if episodes is not None and next_state is None:
            episode = _ranks(episodes) * max(len(names), 1) + (0 if subject is None else subject)
            order = np.argsort(episode, kind="stable")
            goes_on = episode[order[1:]] == episode[order[:-1]]
            next_state = np.full(len(state), UNSEEN)
            next_state[order[:-1][goes_on]] = state[order[1:][goes_on]]
        return Demonstrations.from_positions(
            mdp, state, action, next_state=next_state, episode=episodes, subject=subject, subjects=names
        )

    @staticmethod
    def from_episodes(mdp: MDP, episodes: Iterable[Iterable[Sequence[Any]]]) -> Demonstrations:
        """From lists of labelled steps `(state, action)` or `(state, action, next_state)`.

        An episode may end with the state that it reached, as `(state,)` or `(state, None)`.
        """
        rows = []
        for number, episode in enumerate(episodes):
            try:
                rows += [(number, *step) for step in _episode_positions(mdp, episode)]
            except InputError as error:
                raise InputError(f"demonstrations, episode {number}: {error}") from None
        episode_of, state, action, next_state = np.array(rows, np.int32).reshape(-1, 4).T
        return Demonstrations.from_positions(mdp, state, action, next_state=next_state, episode=episode_of)

    @staticmethod
    def from_counts(mdp: MDP, counts: Int[ArrayLike, "states actions"], *, n_episodes: int = 0) -> Demonstrations:
        table, origin = np.asarray(counts), Origin("counts")
        if table.shape != mdp.legal.shape:
            raise origin.error(f"expected the shape {mdp.legal.shape}, got {table.shape}")
        table = _whole_counts(table, origin)
        if len(illegal := np.argwhere((table > 0) & ~(mdp.legal & mdp.deciding[:, None]))):
            raise origin.error(_why_illegal(mdp, *illegal[0]))
        return Demonstrations(mdp, table, n_episodes)

    @functools.cached_property
    def n_decisions(self) -> int:
        return int(self.counts.sum())

    def counts_by_unit(self) -> csr_array | None:
        """Counts [units, states × actions] by subject or, without two subjects, by episode.

        None without two episodes either. The independent units are then the decisions, which `counts` describes.
        """
        from scipy.sparse import csr_array

        if self.steps is None or self.n_episodes < 2:
            return None
        unit = self.steps.episode
        if self.subjects is not None and len(self.subjects.labels) > 1:
            unit = self.subjects.of_episode[unit]
        pair = np.ravel_multi_index((self.steps.state, self.steps.action), self.counts.shape)
        return csr_array((self._decisions_by_row(), (unit, pair)), shape=(unit.max() + 1, self.counts.size))

    @property
    def fingerprint(self) -> str:
        """Of the counts, which are all that the posterior depends on."""
        return digest(self.counts)

    def check_world(self, mdp: MDP) -> None:
        """Refuse a world in which these counts would mean something else."""
        if mdp is self.mdp:
            return
        if (mdp.states, mdp.actions) != (self.mdp.states, self.mdp.actions):
            raise InputError("the demonstrations were read for a world with other states or actions")
        Demonstrations.from_counts(mdp, self.counts)

    def require_no_lapses(self, mdp: MDP) -> None:
        if mdp.may_not_end and len(lapses := np.argwhere((self.counts > 0) & ~mdp.safe)):
            state, action = lapses[0]
            raise InputError(
                f"at discount 1 only a lapse takes action {mdp.actions[action]!r} at state {mdp.states[state]!r}, "
                "since after it no policy is sure to end; give the expert a lapse rate"
            )

    def describe(self) -> str:
        units = [counted(self.n_episodes, "episode")] if self.n_episodes else []
        if self.subjects is not None and len(self.subjects.labels) > 1:
            units.insert(0, f"{counted(len(self.subjects.labels), 'subject')} (pooled as if they were one)")
        visited = counted(int(self.counts.any(axis=1).sum()), "state")
        return ", ".join([*units, f"{counted(self.n_decisions, 'decision')} at {visited}"])

    def to_dataset(self) -> xr.Dataset:
        import xarray as xr

        labels = {"state": self.mdp.states.to_array(), "action": self.mdp.actions.to_array()}
        variables: dict[str, Any] = {"counts": (("state", "action"), self.counts)}
        if self.steps is not None:
            for name, part in self.steps._asdict().items():
                variables[f"decision_{name}"] = "decision", part.astype(np.int32, copy=False)
        if self.repeats is not None:
            variables["decision_count"] = "decision", self.repeats
        if self.subjects is not None:
            labels["subject"] = self.subjects.labels.to_array()
            variables["episode_subject"] = "episode", self.subjects.of_episode
        return xr.Dataset(variables, labels, {"episodes": self.n_episodes})

    @staticmethod
    def from_dataset(saved: xr.Dataset, mdp: MDP) -> Demonstrations:
        steps = repeats = subjects = None
        if "decision_state" in saved:
            steps = Steps(*(saved[f"decision_{name}"].values for name in Steps._fields))
        if "decision_count" in saved:
            repeats = saved["decision_count"].values
        if "subject" in saved:
            subjects = Subjects(Labels(saved["subject"].values.tolist()), saved["episode_subject"].values)
        return Demonstrations(mdp, saved["counts"].values, int(saved.attrs["episodes"]), steps, repeats, subjects)

    def __add__(self, other: Demonstrations) -> Demonstrations:
        """The episodes stay apart. Subjects are matched by label, and are kept if both sides name them."""
        other.check_world(self.mdp)
        totals = (self.mdp, self.counts + other.counts, self.n_episodes + other.n_episodes)
        if self.steps is None or other.steps is None:
            return Demonstrations(*totals)
        later = other.steps._replace(episode=other.steps.episode + self.n_episodes)
        steps = Steps(*map(np.concatenate, zip(self.steps, later, strict=True)))
        repeats = None
        if self.repeats is not None or other.repeats is not None:
            repeats = np.concatenate([self._decisions_by_row(), other._decisions_by_row()])
        return Demonstrations(
            *totals, steps, repeats, _joined([side.subjects for side in (self, other) if side.n_episodes])
        )

    def __repr__(self) -> str:
        subjects = "" if self.subjects is None else f"{len(self.subjects.labels)} subjects, "
        return f"Demonstrations({subjects}{self.n_episodes} episodes, {self.n_decisions} decisions)"

    def _decisions_by_row(self) -> Int[np.ndarray, " decisions"]:
        return np.ones(self.n_decisions, np.int64) if self.repeats is None else self.repeats


def _ranks(values: ArrayLike) -> Int[np.ndarray, " decisions"]:
    return np.unique(values, return_inverse=True)[1]


def _require_one_length(origin: Origin, state: ArrayLike, *others: Any) -> None:
    if {np.shape(part) for part in (state, *others) if part is not None} != {(np.size(state),)}:
        raise origin.error("states, actions and all that goes with them must be flat and of one length")


def _whole_counts(values: ArrayLike, origin: Origin) -> Int[np.ndarray, " *shape"]:
    counts = np.asarray(values, float)
    if (faulty := ~(np.isfinite(counts) & (counts >= 0) & (counts == np.round(counts)))).any():
        row = np.argmax(faulty) if counts.ndim == 1 else None
        raise origin.error("every count must be a whole number, 0 or more", row)
    limits.require_within(int(counts.sum()), limits.MAX_COUNTED_DECISIONS, "decisions", origin.name)
    return counts.astype(np.int64)


def _episodes_of_subjects(
    episode: Int[np.ndarray, " decisions"], subject: Int[np.ndarray, " decisions"], labels: Labels
) -> tuple[Int[np.ndarray, " decisions"], Subjects]:
    """Numbers that tell different subjects' episodes apart, and the subjects who made a decision."""
    keys, numbers = np.unique(episode.astype(np.int64) * len(labels) + subject, return_inverse=True)
    present, of_episode = np.unique(keys % len(labels), return_inverse=True)
    return numbers, Subjects(Labels(labels[position] for position in present), of_episode)


def _joined(sides: list[Subjects | None]) -> Subjects | None:
    names: dict[str, int] = {}
    of_episode = []
    for side in sides:
        if side is None:
            return None
        of_episode.append(np.array([names.setdefault(name, len(names)) for name in side.labels])[side.of_episode])
    return Subjects(Labels(names), np.concatenate(of_episode)) if names else None


def _positions(values: ArrayLike, lowest: int, count: int, kind: str, origin: Origin) -> Int[np.ndarray, " decisions"]:
    positions = np.asarray(values)
    if positions.size and positions.dtype.kind not in "iu":
        raise origin.error(f"{kind}s must be given as positions 0, 1, 2, ...; for labels use `from_arrays`")
    if (outside := (positions < lowest) | (positions >= count)).any():
        first = np.argmax(outside)
        raise origin.error(f"unknown {kind}: position {positions.flat[first]} of {count}", first)
    return positions.astype(np.int32)


def _episode_positions(mdp: MDP, episode: Iterable[Sequence[Any]]) -> list[tuple[int, int, int]]:
    steps = list(episode)
    if any(isinstance(step, str) or not hasattr(step, "__len__") or not 1 <= len(step) <= 3 for step in steps):
        raise InputError("each step must be (state, action) or (state, action, next_state)")
    states = [mdp.states.position(step[0], "state") for step in steps] + [UNSEEN]
    rows = []
    for time, step in enumerate(steps):
        _, action, next_state = (*step, None, None)[:3]
        if action is not None:
            reached = states[time + 1] if next_state is None else mdp.states.position(next_state, "state")
            rows.append((states[time], mdp.actions.position(action, "action"), reached))
        elif time < len(steps) - 1 and not (mdp.terminal[states[time]] and states[time + 1] == states[time]):
            raise InputError(f"step {time} has no action, and only the last step may lack one")
    return rows


def _why_illegal(mdp: MDP, state: int, action: int) -> str:
    if mdp.terminal[state]:
        return f"state {mdp.states[state]!r} is terminal, so action {mdp.actions[action]!r} cannot be taken there"
    if mdp.hopeless[state]:
        return f"at discount 1 there is no decision at state {mdp.states[state]!r}: no policy is sure to end from there"
    legal = ", ".join(repr(mdp.actions[a]) for a in np.flatnonzero(mdp.legal[state])[:8])
    return f"action {mdp.actions[action]!r} is illegal at state {mdp.states[state]!r} (legal there: {legal})"


def _check_possible(mdp: MDP, steps: Steps, taken: Bool[np.ndarray, " decisions"], origin: Origin) -> None:
    _, state, action, next_state = steps
    if (illegal := taken & ~(mdp.legal[state, action] & mdp.deciding[state])).any():
        first = np.argmax(illegal)
        raise origin.error(_why_illegal(mdp, state[first], action[first]), first)
    seen = np.flatnonzero(taken & (next_state != UNSEEN))
    if len(impossible := seen[mdp.probability(state[seen], action[seen], next_state[seen]) == 0]):
        first = impossible[0]
        raise origin.error(
            f"the transition from state {mdp.states[state[first]]!r} by action {mdp.actions[action[first]]!r} "
            f"to state {mdp.states[next_state[first]]!r} has probability 0",
            first,
        )
