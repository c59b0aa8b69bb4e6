"""Observed decisions, checked against a world."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jbirl import limits
from jbirl.digest import digest
from jbirl.errors import InputError, Origin
from jbirl.labelled import defined, is_empty
from jbirl.labels import Labels, as_label, counted
from jbirl.mdp.mdp import MDP
from jbirl.model.episodes import LastAction, break_in, check_last_action, shift_to, stops_in, with_last_moves
from jbirl.model.tallies import ActionTally, MoveTally, Tally
from jbirl.sparse import rank_in_group

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from scipy.sparse import csr_array

    from jbirl.tasks.demonstrations import TaskDemonstrations

UNSEEN = -1


class Steps(NamedTuple):
    """Decisions in order, as positions in the world's labels. An `action` or `next_state` not seen is −1."""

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
    """`counts` are of the actions that were seen. `steps` is None when they are all that is known."""

    mdp: MDP
    counts: Int[np.ndarray, "states actions"]
    n_episodes: int
    steps: Steps | None = None
    repeats: Int[np.ndarray, " decisions"] | None = None
    """If rows were counted, how many decisions each of `steps` stands for. Their order then means nothing."""
    subjects: Subjects | None = None
    times: Int[np.ndarray, " decisions"] | None = None
    """In a world with a horizon, how many decisions of its episode came before each of `steps`."""
    skipped: pd.DataFrame | None = dataclasses.field(default=None, kw_only=True)
    """If they were read with `skip_invalid`, the rows that were left out, with their causes."""
    first_step: float | None = dataclasses.field(default=None, kw_only=True)
    """If `times` were read from steps, the step of an episode's first decision."""
    origin: Origin = dataclasses.field(default=Origin("demonstrations"), kw_only=True)
    """Of each of `steps`."""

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
        time: ArrayLike | None = None,
        first_step: float | None = None,
        last_action: LastAction = None,
        check_episodes: bool = True,
        origin: Origin | None = None,
    ) -> Demonstrations:
        """From positions in `mdp.states`, `mdp.actions` and `subjects`. A row stands for `count` decisions, or one.

        An episode is known by `subject` and `episode` together. Without them, all decisions are one episode.
        An action of −1 was not seen, and needs a next state. With a horizon, `time` is by default the row's place in
        its episode, from 0. With `check_episodes`, each `next_state` must be the state of its episode's next decision,
        and `last_action` is as for `read_demonstrations`.
        """
        check_last_action(last_action)
        origin = origin or Origin("demonstrations")
        rows = np.size(state)
        limits.require_within(rows, limits.MAX_DECISIONS, "decisions", origin.name)
        _require_one_length(origin, state, action, next_state, episode, count, subject, time)
        steps = Steps(
            np.zeros(rows, np.int32) if episode is None else _ranks(episode),
            _positions(state, 0, mdp.n_states, "state", origin),
            _positions(action, UNSEEN, mdp.n_actions, "action", origin),
            _positions(
                np.full(rows, UNSEEN) if next_state is None else next_state, UNSEEN, mdp.n_states, "state", origin
            ),
        )
        repeats = None if count is None else whole_counts(count, origin)
        taken = np.ones(rows, bool) if repeats is None else repeats > 0
        _check_possible(mdp, steps, taken, origin)
        steps = _with_evident_actions(mdp, steps, taken)
        if subject is not None and taken.any():
            names = list(range(np.max(subject) + 1) if subjects is None else subjects)
            position = _positions(subject, 0, len(names), "subject", origin)
        if mdp.horizon is not None and repeats is not None:
            raise origin.error("with a horizon each decision needs its time, which a counted row does not have")
        if repeats is not None:
            steps, repeats = Steps(*(part[taken] for part in steps)), repeats[taken]
            steps, origin = steps._replace(episode=_ranks(steps.episode)), origin.among(np.flatnonzero(taken))
        who = None
        if subject is not None and taken.any():
            labels = Labels.of(names, len(names), "subject")
            numbers, who = _episodes_of_subjects(steps.episode, position[taken], labels)
            steps = steps._replace(episode=numbers)
        times = None
        if mdp.horizon is not None:
            times = _checked_times(mdp, steps.state, rank_in_group(steps.episode) if time is None else time, origin)
        if check_episodes and episode is not None and next_state is not None and repeats is None:
            steps = _in_whole_episodes(mdp, steps, times, np.asarray(episode), last_action, origin)
        parts = _counts(mdp, steps, repeats), int(steps.episode.max(initial=-1)) + 1, steps, repeats, who, times
        return Demonstrations(mdp, *parts, first_step=first_step, origin=origin)

    @staticmethod
    def from_arrays(
        mdp: MDP,
        states: Iterable[Any],
        actions: Iterable[Any] | None = None,
        *,
        next_states: Iterable[Any] | None = None,
        episodes: ArrayLike | None = None,
        subjects: Iterable[Any] | None = None,
        last_action: LastAction = None,
    ) -> Demonstrations:
        """From the labels of each decision's state and action. The number 3 is the label "3".

        With `episodes` and no `next_states`, each decision leads to the state of its episode's next one.
        None and NaN are empty cells. An empty action was not seen, and with no next state its row must end an episode.
        """
        origin = Origin("demonstrations")
        state = mdp.states.locate(states, "state", origin)
        action = _in_columns(
            mdp,
            state,
            _found([None] * len(state) if actions is None else actions, mdp.action_names, "action", origin),
            origin,
        )
        next_state = None if next_states is None else _found(next_states, mdp.states, "state", origin)
        names, subject = defined(subjects, "subject", origin)
        if episodes is not None and (values := np.asarray(episodes)).ndim == 1 and values.dtype.kind not in "iu":
            episodes = None if defined(values, "episode", origin)[1] is None else values
        _require_one_length(origin, state, action, next_state, episodes, subject)
        if episodes is not None and next_state is None:
            episode = _ranks(episodes) * max(len(names), 1) + (0 if subject is None else subject)
            order = np.argsort(episode, kind="stable")
            goes_on = episode[order[1:]] == episode[order[:-1]]
            next_state = np.full(len(state), UNSEEN)
            next_state[order[:-1][goes_on]] = state[order[1:][goes_on]]
        rows = np.arange(len(state))
        if episodes is not None and next_state is not None:
            rows = rows[(action != UNSEEN) | (next_state != UNSEEN)]
        columns = {"next_state": next_state, "episode": episodes, "subject": subject}
        kept: dict[str, Any] = {name: np.asarray(one)[rows] for name, one in columns.items() if one is not None}
        origin = Origin(origin.name, rows + 1)
        kept |= {"subjects": names, "last_action": last_action, "origin": origin}
        return Demonstrations.from_positions(mdp, state[rows], action[rows], **kept)

    @staticmethod
    def from_episodes(
        mdp: MDP, episodes: Iterable[Iterable[Sequence[Any]]], *, last_action: LastAction = None
    ) -> Demonstrations:
        """From lists of labelled steps `(state, action)` or `(state, action, next_state)`.

        An episode may end with the state that it reached, as `(state,)` or `(state, None)`. Before its
        end, such a step is a decision whose action was not seen.
        """
        rows = []
        for number, episode in enumerate(episodes):
            try:
                rows += [(number, *step) for step in _episode_positions(mdp, episode)]
            except InputError as error:
                raise InputError(f"demonstrations, episode {number}: {error}") from None
        episode_of, state, action, next_state = np.array(rows, np.int32).reshape(-1, 4).T
        return Demonstrations.from_positions(
            mdp, state, action, next_state=next_state, episode=episode_of, last_action=last_action
        )

    @staticmethod
    def from_counts(mdp: MDP, counts: Int[ArrayLike, "states actions"], *, n_episodes: int = 0) -> Demonstrations:
        table, origin = np.asarray(mdp.aligned(counts, "counts", absent=0)), Origin("counts")
        if table.shape != mdp.legal.shape:
            raise origin.error(f"expected the shape {mdp.legal.shape}, got {table.shape}")
        table = whole_counts(table, origin)
        if mdp.horizon is not None:
            raise origin.error("with a horizon each decision needs its time, which counts do not have")
        _check_legal(mdp, table, origin)
        return Demonstrations(mdp, table, n_episodes)

    @functools.cached_property
    def n_decisions(self) -> int:
        return int(self.visits.sum())

    @functools.cached_property
    def visits(self) -> Int[np.ndarray, " states"]:
        """The decisions at each state, whether or not their actions were seen."""
        visits = self.counts.sum(axis=1)
        if self.moves is not None:
            visits[self.moves.state] += self.moves.counts.sum(axis=1)
        return visits

    @functools.cached_property
    def moves(self) -> MoveTally | None:
        """The decisions whose actions were not seen, if there are any."""
        if self.steps is None or not (unseen := self.steps.action == UNSEEN).any():
            return None
        columns = self.steps.state, self.steps.next_state, self.decisions_by_row()
        return MoveTally.of(self.mdp, *(column[unseen] for column in columns))

    @functools.cached_property
    def tallies(self) -> list[Tally]:
        """One for each kind of decision that there is."""
        kinds = ActionTally.of(self.mdp, self.counts), self.moves
        return [kind for kind in kinds if kind is not None and len(kind.state)]

    def likely_counts(self) -> Float[np.ndarray, "states actions"]:
        """`counts`, with each unseen action shared among those that could have made its move."""
        table = self.counts.astype(float)
        if (moves := self.moves) is not None:
            chances, seen = moves.chances(), np.nonzero(moves.counts)
            np.add.at(table, moves.state[seen[0]], chances * (moves.counts[seen] / chances.sum(axis=1))[:, None])
        return table

    def unrolled(self, mdp: MDP) -> Demonstrations:
        """These decisions in `mdp.unrolled`, once they are checked against `mdp`."""
        self.check_world(mdp)
        if mdp.horizon is None:
            return self if mdp is self.mdp else dataclasses.replace(self, mdp=mdp, times=None)
        assert self.steps is not None
        assert self.times is not None
        before, (_, state, _, next_state) = self.times * mdp.n_states, self.steps
        next_state = np.where(next_state == UNSEEN, UNSEEN, before + mdp.n_states + next_state)
        steps = self.steps._replace(state=before + state, next_state=next_state)
        counts = _counts(mdp.unrolled, steps, None)
        return Demonstrations(mdp.unrolled, counts, self.n_episodes, steps, subjects=self.subjects, origin=self.origin)

    def timed_like(self, fitted: Demonstrations | TaskDemonstrations) -> Demonstrations:
        """With times that count from the first step of the `fitted` ones, which held-out rows need not include."""
        if self.steps is None or self.times is None or self.first_step in (None, fitted.first_step):
            return self
        times = self.times + shift_to(fitted.first_step, self.first_step, self.origin)
        times = _checked_times(self.mdp, self.steps.state, times, self.origin)
        return dataclasses.replace(self, times=times, first_step=fitted.first_step)

    def of_subject(self, name: str) -> Demonstrations:
        if self.steps is None or self.subjects is None:
            return self
        rows = self.rows_of_subject(name)
        steps = Steps(_ranks(self.steps.episode[rows]), *(part[rows] for part in self.steps[1:]))
        repeats, times = (None if part is None else part[rows] for part in (self.repeats, self.times))
        episodes = int(steps.episode.max(initial=-1)) + 1
        who = Subjects(Labels([name]), np.zeros(episodes, int))
        parts = _counts(self.mdp, steps, repeats), episodes, steps, repeats, who, times
        return Demonstrations(self.mdp, *parts, first_step=self.first_step, origin=self.origin.among(rows))

    def rows_of_subject(self, name: str) -> Int[np.ndarray, " rows"]:
        assert self.subjects is not None
        order, ends = self._by_subject
        at = self.subjects.labels.find(name)
        return order[ends[at] : ends[at + 1]] if at >= 0 else order[:0]

    @functools.cached_property
    def _by_subject(self) -> tuple[Int[np.ndarray, " decisions"], Int[np.ndarray, " ends"]]:
        assert self.steps is not None and self.subjects is not None
        subject = self.subjects.of_episode[self.steps.episode]
        sizes = np.bincount(subject, minlength=len(self.subjects.labels))
        return np.argsort(subject, kind="stable"), np.append(0, np.cumsum(sizes))

    @property
    def has_moves(self) -> bool:
        """Whether it is known where any decision led."""
        return self.steps is not None and bool((self.steps.next_state != UNSEEN).any())

    def counts_by_unit(self) -> csr_array | None:
        """Counts [units, states × actions] by subject or, without two subjects, by episode.

        None without two episodes either. The independent units are then the decisions, which `counts` describes.
        Each distinct move whose action was not seen has a further column.
        """
        from scipy.sparse import csr_array

        if self.steps is None or self.n_episodes < 2:
            return None
        unit = self.steps.episode
        if self.subjects is not None and len(self.subjects.labels) > 1:
            unit = self.subjects.of_episode[unit]
        _, state, action, next_state = self.steps
        column, width = state.astype(np.int64) * self.mdp.n_actions + action, self.counts.size
        if self.moves is not None:
            column = np.where(action == UNSEEN, width + self.moves.observation_of(state, next_state), column)
            width += int(np.count_nonzero(self.moves.counts))
        return csr_array((self.decisions_by_row(), (unit, column)), shape=(unit.max() + 1, width))

    @property
    def fingerprint(self) -> str:
        """Of the counts, which are all that the posterior depends on."""
        return digest(self.counts, *(() if self.moves is None else (self.moves.keys, self.moves.counts)))

    @property
    def sequence_fingerprint(self) -> str:
        """Of the decisions in order, with where they led."""
        return digest(*(self.steps or ()), self.repeats)

    def check_world(self, mdp: MDP) -> None:
        """Refuse a world in which these counts would mean something else."""
        if mdp is self.mdp:
            return
        is_packed_alike = digest(*(mdp.packing or ())) == digest(*(self.mdp.packing or ()))
        if (mdp.states, mdp.actions) != (self.mdp.states, self.mdp.actions) or not is_packed_alike:
            raise InputError("the demonstrations were read for a world with other states or actions")
        origin = Origin("demonstrations")
        _check_legal(mdp, self.counts, Origin("counts"))
        if self.steps is not None and self.moves is not None:
            _check_possible(mdp, self.steps, self.steps.action == UNSEEN, origin)
        if mdp.horizon is not None:
            if self.steps is None or self.times is None:
                raise origin.error("they were read for a world without a horizon, so they lack times; read them again")
            _checked_times(mdp, self.steps.state, self.times, origin)

    def require_no_lapses(self) -> None:
        mdp = self.mdp
        if not (self.n_decisions and mdp.hopeless.any()):
            return
        state, action = np.nonzero(self.counts) if self.steps is None else self.steps[1:3]
        next_state, is_lapse = state if self.steps is None else self.steps.next_state, ~mdp.safe[state, action]
        if len(unseen := np.flatnonzero(action == UNSEEN)):
            known, size = mdp.transitions, np.int64(mdp.n_states)
            safe_moves = (known.state * size + known.next_state)[mdp.safe[known.state, known.action]]
            is_lapse[unseen] = ~np.isin(state[unseen] * size + next_state[unseen], safe_moves)

        def cause(row: int) -> str:
            (when, goal), taken = _what_must_be_sure(mdp), f"a move to {mdp.states[next_state[row]]!r}"
            taken = taken if action[row] == UNSEEN else f"action {mdp.action_label(state[row], action[row])!r}"
            return (
                f"{when}only a lapse takes {taken} at state {mdp.states[state[row]]!r}, since it risks a state from "
                f"which no policy is sure to {goal}; give the expert a lapse rate"
            )

        if self.steps is None and is_lapse.any():
            raise InputError(cause(int(is_lapse.argmax())))
        self.origin.refuse(is_lapse, cause)

    def describe(self) -> str:
        units = [counted(self.n_episodes, "episode")] if self.n_episodes and self.repeats is None else []
        if self.subjects is not None and len(self.subjects.labels) > 1:
            units.insert(0, counted(len(self.subjects.labels), "subject"))
        visited = counted(int(np.count_nonzero(self.visits)), "state")
        unseen = "" if self.moves is None else f" ({self.moves.counts.sum():,} known only by where they led)"
        return ", ".join([*units, f"{counted(self.n_decisions, 'decision')} at {visited}{unseen}"])

    def to_dataset(self) -> xr.Dataset:
        import xarray as xr

        labels = {"state": self.mdp.states.to_array(), "action": self.mdp.actions.to_array()}
        variables: dict[str, Any] = {"counts": (("state", "action"), self.counts)}
        if self.steps is not None:
            for name, part in self.steps._asdict().items():
                variables[f"decision_{name}"] = "decision", part.astype(np.int32, copy=False)
        if self.repeats is not None:
            variables["decision_count"] = "decision", self.repeats
        if self.times is not None:
            variables["decision_time"] = "decision", self.times
        if self.subjects is not None:
            labels["subject"] = self.subjects.labels.to_array()
            variables["episode_subject"] = "episode", self.subjects.of_episode
        first = {} if self.first_step is None else {"first_step": self.first_step}
        return xr.Dataset(variables, labels, {"episodes": self.n_episodes, **first})

    @staticmethod
    def from_dataset(saved: xr.Dataset, mdp: MDP) -> Demonstrations:
        steps = repeats = subjects = None
        if "decision_state" in saved:
            steps = Steps(*(saved[f"decision_{name}"].values for name in Steps._fields))
        if "decision_count" in saved:
            repeats = saved["decision_count"].values
        if "subject" in saved:
            subjects = Subjects(Labels(saved["subject"].values.tolist()), saved["episode_subject"].values)
        times = saved["decision_time"].values if "decision_time" in saved else None
        parts = saved["counts"].values, int(saved.attrs["episodes"]), steps, repeats, subjects, times
        return Demonstrations(mdp, *parts, first_step=saved.attrs.get("first_step"))

    def __add__(self, other: Demonstrations) -> Demonstrations:
        """The episodes stay apart. Subjects are matched by label, and are kept if both sides name them."""
        other.check_world(self.mdp)
        totals = (self.mdp, self.counts + other.counts, self.n_episodes + other.n_episodes)
        if self.steps is None or other.steps is None:
            if self.moves is not None or other.moves is not None:
                raise InputError("counts alone cannot be added to decisions whose actions were not seen")
            return Demonstrations(*totals)
        later = other.steps._replace(episode=other.steps.episode + self.n_episodes)
        steps = Steps(*map(np.concatenate, zip(self.steps, later, strict=True)))
        repeats = None
        if self.repeats is not None or other.repeats is not None:
            repeats = np.concatenate([self.decisions_by_row(), other.decisions_by_row()])
        subjects = _joined([side.subjects for side in (self, other) if side.n_episodes])
        times = None if self.times is None or other.times is None else np.concatenate([self.times, other.times])
        firsts = {side.first_step for side in (self, other) if side.n_episodes}
        first = firsts.pop() if len(firsts) == 1 else None
        return Demonstrations(*totals, steps, repeats, subjects, times, first_step=first)

    def __repr__(self) -> str:
        subjects = "" if self.subjects is None else f"{len(self.subjects.labels)} subjects, "
        return f"Demonstrations({subjects}{self.n_episodes} episodes, {self.n_decisions} decisions)"

    def decisions_by_row(self) -> Int[np.ndarray, " decisions"]:
        assert self.steps is not None
        return np.ones(len(self.steps.state), np.int64) if self.repeats is None else self.repeats


def _counts(mdp: MDP, steps: Steps, repeats: Int[np.ndarray, " decisions"] | None) -> Int[np.ndarray, "states actions"]:
    size = mdp.legal.size
    pair = np.where(steps.action == UNSEEN, size, steps.state * np.int32(mdp.n_actions) + steps.action)
    return np.bincount(pair, repeats, size)[:size].astype(np.int64, copy=False).reshape(mdp.legal.shape)


def _checked_times(
    mdp: MDP, state: Int[np.ndarray, " decisions"], time: ArrayLike, origin: Origin
) -> Int[np.ndarray, " decisions"]:
    times = np.asarray(time, float)
    origin.refuse(times < 0, "the step comes before the first step of the run's episodes")
    faulty = ~(times >= 0) | (times != np.round(times))
    origin.refuse(faulty, "with a horizon, steps must be whole numbers that count the decisions")
    origin.refuse(
        times >= (mdp.horizon or 0),
        lambda row: (
            f"the decision at state {mdp.states[state[row]]!r} is past the horizon: it is number "
            f"{times[row] + 1:,.0f} of its episode, which has at most {mdp.horizon:,}"
        ),
    )
    return times.astype(np.int32)


def _with_evident_actions(mdp: MDP, steps: Steps, taken: Bool[np.ndarray, " decisions"]) -> Steps:
    """Where every action is certain and has its own next state, to see a move is to see its action."""
    if not len(unseen := np.flatnonzero(taken & (steps.action == UNSEEN))):
        return steps
    moves = MoveTally.of(mdp, steps.state[unseen], steps.next_state[unseen], np.ones(len(unseen)))
    is_evident = (np.bincount(moves.row) == moves.possible.sum(axis=1)) & (
        np.bincount(moves.row, moves.probability < 1) == 0
    )
    rows, action = unseen[is_evident[np.searchsorted(moves.state, steps.state[unseen])]], steps.action.copy()
    action[rows] = moves.chances().argmax(axis=1)[moves.observation_of(steps.state[rows], steps.next_state[rows])]
    return steps._replace(action=action)


def _ranks(values: ArrayLike) -> Int[np.ndarray, " decisions"]:
    """Numbers keep their order, and text that of its first appearance."""
    if (array := np.asarray(values)).dtype.kind not in "OUS":
        return np.unique(array, return_inverse=True)[1]
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(as_label(value), len(numbers)) for value in array], int)


def _found(values: Iterable[Any], labels: Labels, kind: str, origin: Origin) -> Int[np.ndarray, " decisions"]:
    given = list(values)
    positions, seen = np.full(len(given), UNSEEN), np.flatnonzero([not is_empty(one) for one in given])
    positions[seen] = labels.locate([given[row] for row in seen], kind, origin.among(seen))
    return positions


def _in_whole_episodes(
    mdp: MDP, steps: Steps, times: np.ndarray | None, label: np.ndarray, last_action: LastAction, origin: Origin
) -> Steps:
    """Checked to join up, and with the moves that `last_action` adds."""
    order = np.lexsort((steps.episode,) if times is None else (times, steps.episode))
    (episode, state, column, next_state), origin = (part[order] for part in steps), origin.among(order)
    goes_on = (np.diff(episode, append=-1) == 0) & (times is None or np.diff(times[order], append=-1) == 1)
    fault = break_in(
        mdp.states, state, next_state, goes_on, origin, lambda at: f"episode {as_label(label[order[at]])!r}"
    )
    if fault is None and mdp.unknown:
        from jbirl.tasks.tasks import Tasks

        stops = stops_in(episode, np.ones(len(state), bool), next_state == UNSEEN, mdp.horizon)
        moves = 0 * state, state, mdp.action_at(state, column), next_state
        steps.next_state[order], fault = with_last_moves(Tasks.of(mdp), moves, *stops, last_action, origin)
    if fault is not None:
        raise fault
    return steps


def _require_one_length(origin: Origin, state: ArrayLike, *others: Any) -> None:
    if {np.shape(part) for part in (state, *others) if part is not None} != {(np.size(state),)}:
        raise origin.error("states, actions and all that goes with them must be flat and of one length")


def whole_counts(values: ArrayLike, origin: Origin) -> Int[np.ndarray, " *shape"]:
    counts = np.asarray(values, float)
    if (faulty := ~(np.isfinite(counts) & (counts >= 0) & (counts == np.round(counts)))).any():
        cause = "every count must be a whole number, 0 or more"
        raise (counts.ndim == 1 and origin.fault(faulty, cause)) or origin.error(cause)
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
        reached = states[time + 1] if next_state is None else mdp.states.position(next_state, "state")
        if action is not None:
            position = np.array([mdp.action_names.position(action, "action")])
            rows.append((states[time], _in_columns(mdp, np.array([states[time]]), position, None)[0], reached))
        elif reached != UNSEEN and not (mdp.terminal[reached] and reached == states[time]):
            rows.append((states[time], UNSEEN, reached))
    return rows


def _in_columns(
    mdp: MDP, state: np.ndarray, action: np.ndarray, origin: Origin | None
) -> Int[np.ndarray, " decisions"]:
    """From positions in `mdp.action_names`."""
    if len(state) != len(action):
        return action
    column = mdp.column_of(state, action)
    for row in np.flatnonzero((column < 0) & (action != UNSEEN)):
        cause = f"action {mdp.action_names[action[row]]!r} is illegal at state {mdp.states[state[row]]!r}"
        raise InputError(cause) if origin is None else origin.error(cause, row)
    return column


def _check_legal(mdp: MDP, counts: Int[np.ndarray, "states actions"], origin: Origin) -> None:
    if len(illegal := np.argwhere((counts > 0) & ~(mdp.legal & mdp.deciding[:, None]))):
        raise origin.error(_why_illegal(mdp, *illegal[0]))


def _what_must_be_sure(mdp: MDP) -> tuple[str, str]:
    return ("at discount 1 ", "end") if mdp.rolled.dead_ends is None else ("", "reach the goal")


def _why_illegal(mdp: MDP, state: int, action: int) -> str:
    if mdp.terminal[state] and action == UNSEEN:
        return f"state {mdp.states[state]!r} is terminal, so no action makes a move from there"
    if mdp.terminal[state]:
        return f"state {mdp.states[state]!r} is terminal, so action {mdp.actions[action]!r} cannot be taken there"
    if mdp.hopeless[state]:
        when, goal = _what_must_be_sure(mdp)
        return f"{when}there is no decision at state {mdp.states[state]!r}: no policy is sure to {goal} from there"
    legal = ", ".join(repr(mdp.action_label(state, a)) for a in np.flatnonzero(mdp.legal[state])[:8])
    return (
        f"action {mdp.action_label(state, action)!r} is illegal at state {mdp.states[state]!r} (legal there: {legal})"
    )


def _check_possible(mdp: MDP, steps: Steps, taken: Bool[np.ndarray, " decisions"], origin: Origin) -> None:
    _, state, action, next_state = steps
    unseen = action == UNSEEN
    for illegal in (~mdp.deciding[state], ~(unseen | mdp.legal[state, action])):
        origin.refuse(taken & illegal, lambda row: _why_illegal(mdp, state[row], action[row]))
    blank = taken & unseen & (next_state == UNSEEN)
    origin.refuse(blank, "the action is missing, and the next state is not known either")
    impossible = np.zeros(len(state), bool)
    if len(rows := np.flatnonzero(taken & unseen)):
        size, known = np.int64(mdp.n_states), mdp.transitions
        impossible[rows] = ~np.isin(state[rows] * size + next_state[rows], known.state * size + known.next_state)
        origin.refuse(
            impossible,
            lambda row: (
                f"no action makes the move from state {mdp.states[state[row]]!r} "
                f"to state {mdp.states[next_state[row]]!r}"
            ),
        )
    seen = np.flatnonzero(taken & ~unseen & (next_state != UNSEEN))
    impossible[seen] = mdp.probability(state[seen], action[seen], next_state[seen]) == 0
    origin.refuse(
        impossible,
        lambda row: (
            f"the transition from state {mdp.states[state[row]]!r} by action "
            f"{mdp.action_label(state[row], action[row])!r} to state {mdp.states[next_state[row]]!r} has probability 0"
        ),
    )
