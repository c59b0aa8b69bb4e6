"""Observed decisions, checked against a world."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jbirl.core.digest import digest
from jbirl.core.errors import InputError, Origin
from jbirl.core.labelled import defined, is_empty
from jbirl.core.labels import Labels, as_label, counted
from jbirl.data.decisions import UNSEEN, Decisions, positions, ranks, require_one_length, whole_counts
from jbirl.data.episodes import LastAction, break_in, check_last_action, stops_in, with_last_moves
from jbirl.data.in_world import InWorld
from jbirl.data.tallies import ActionTally, MoveTally, Tally
from jbirl.mdp.mdp import MDP
from jbirl.mdp.tasks import Tasks

if TYPE_CHECKING:
    import xarray as xr
    from scipy.sparse import csr_array


class Steps(NamedTuple):
    """Decisions in order, as indices of the world's tables. An `action` or `next_state` not seen is −1."""

    episode: Int[np.ndarray, " decisions"]
    state: Int[np.ndarray, " decisions"]
    action: Int[np.ndarray, " decisions"]
    next_state: Int[np.ndarray, " decisions"]


class Demonstrations(InWorld):
    """Decisions in one world. `table` has a row for each, and `counts` counts those whose actions were seen."""

    mdp: MDP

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
        columns: Mapping[str, ArrayLike] | None = None,
        last_action: LastAction = None,
        check_episodes: bool = True,
        origin: Origin | None = None,
        **facts: Any,
    ) -> Demonstrations:
        """From positions in `mdp.states`, `mdp.actions` and `subjects`. A row stands for `count` decisions, or one.

        An episode is known by `subject` and `episode` together. Without them, all decisions are one episode.
        An action of −1 was not seen, and needs a next state. With a horizon, `time` is by default the row's place in
        its episode, from 0. With `check_episodes`, each `next_state` must be the state of its episode's next decision,
        and `last_action` is as for `read_demonstrations`. `columns` are any others that an agent reads.
        """
        check_last_action(last_action)
        origin = origin or Origin("demonstrations")
        require_one_length(origin, state, action, next_state)
        state = positions(state, 0, mdp.n_states, "state", origin)
        column = positions(action, UNSEEN, mdp.n_actions, "action", origin)
        reached = positions(
            0 * state + UNSEEN if next_state is None else next_state, UNSEEN, mdp.n_states, "state", origin
        )
        facts |= {"episode": episode, "count": count, "subject": subject, "subjects": subjects, "time": time}
        table, origin = Decisions.of(origin, np.zeros_like(state), state, column, reached, columns=columns, **facts)
        steps = Steps(table.episode, *table.moves[1:])
        _check_possible(mdp, steps, origin)
        steps = _with_evident_actions(mdp, steps)
        demos = Demonstrations(mdp, table, origin)._timed(
            table.replace(action=mdp.action_at(steps.state, steps.action))
        )
        if check_episodes and episode is not None and next_state is not None and count is None:
            reached = _in_whole_episodes(mdp, steps, demos.table.time, np.asarray(episode), last_action, origin)
            return Demonstrations(mdp, demos.table.replace(next_state=reached), origin)
        return demos

    @staticmethod
    def from_arrays(
        mdp: MDP,
        states: Iterable[Any],
        actions: Iterable[Any] | None = None,
        *,
        next_states: Iterable[Any] | None = None,
        episodes: ArrayLike | None = None,
        subjects: Iterable[Any] | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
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
        require_one_length(origin, state, action, next_state, episodes, subject, *(columns or {}).values())
        if episodes is not None and next_state is None:
            episode = ranks(episodes) * max(len(names), 1) + (0 if subject is None else subject)
            order = np.argsort(episode, kind="stable")
            goes_on = episode[order[1:]] == episode[order[:-1]]
            next_state = np.full(len(state), UNSEEN)
            next_state[order[:-1][goes_on]] = state[order[1:][goes_on]]
        rows = np.arange(len(state))
        if episodes is not None and next_state is not None:
            rows = rows[(action != UNSEEN) | (next_state != UNSEEN)]
        given = {"next_state": next_state, "episode": episodes, "subject": subject}
        kept: dict[str, Any] = {name: np.asarray(one)[rows] for name, one in given.items() if one is not None}
        kept["columns"] = {name: np.asarray(one)[rows] for name, one in (columns or {}).items()}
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
        if len(illegal := np.argwhere((table > 0) & ~(mdp.legal & mdp.deciding[:, None]))):
            raise origin.error(_why_illegal(mdp, *illegal[0]))
        counted_rows = Demonstrations.from_positions(mdp, *np.nonzero(table), count=table[table > 0], origin=origin)
        return dataclasses.replace(counted_rows, stated_episodes=n_episodes)

    @functools.cached_property
    def steps(self) -> Steps:
        table = self.table
        return Steps(table.episode, table.state, self.mdp.column_of(table.state, table.action), table.next_state)

    @functools.cached_property
    def counts(self) -> Int[np.ndarray, "states actions"]:
        (_, state, column, _), size = self.steps, self.mdp.legal.size
        pair = np.where(column == UNSEEN, size, state * np.int32(self.mdp.n_actions) + column)
        return (
            np.bincount(pair, self.table.count, size)[:size].astype(np.int64, copy=False).reshape(self.mdp.legal.shape)
        )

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
        if not (unseen := self.table.action == UNSEEN).any():
            return None
        columns = self.table.state, self.table.next_state, self.table.weights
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
            return self if mdp is self.mdp else dataclasses.replace(self, mdp=mdp, table=self.table.replace(time=None))
        table = self.table
        before = (0 if table.time is None else table.time) * mdp.n_states
        next_state = np.where(table.next_state == UNSEEN, UNSEEN, before + mdp.n_states + table.next_state)
        unrolled = table.replace(state=before + table.state, next_state=next_state, time=None)
        return Demonstrations(mdp.unrolled, unrolled, self.origin)

    def counts_by_unit(self) -> csr_array | None:
        """Counts [units, states × actions] by subject or, without two subjects, by episode.

        None without two episodes either. Each distinct move whose action was not seen has a further column.
        """
        from scipy.sparse import csr_array

        if self.table.n_episodes < 2:
            return None
        episode, state, action, next_state = self.steps
        unit = self.table.subject if len(self.table.subject_labels) > 1 else episode
        column, width = state.astype(np.int64) * self.mdp.n_actions + action, self.counts.size
        if self.moves is not None:
            column = np.where(action == UNSEEN, width + self.moves.observation_of(state, next_state), column)
            width += int(np.count_nonzero(self.moves.counts))
        return csr_array((self.table.weights, (unit, column)), shape=(unit.max() + 1, width))

    @property
    def fingerprint(self) -> str:
        """Of the counts, which are all that the posterior depends on."""
        return digest(self.counts, *(() if self.moves is None else (self.moves.keys, self.moves.counts)))

    @property
    def sequence_fingerprint(self) -> str:
        """Of the decisions in order, with where they led."""
        return digest(*self.steps, self.table.count) if self.stated_episodes is None else digest(None)

    def check_world(self, mdp: MDP) -> None:
        """Refuse a world in which these counts would mean something else."""
        if mdp is self.mdp:
            return
        is_packed_alike = digest(*(mdp.packing or ())) == digest(*(self.mdp.packing or ()))
        if (mdp.states, mdp.actions) != (self.mdp.states, self.mdp.actions) or not is_packed_alike:
            raise InputError("the demonstrations were read for a world with other states or actions")
        if len(illegal := np.argwhere((self.counts > 0) & ~(mdp.legal & mdp.deciding[:, None]))):
            raise InputError(f"counts: {_why_illegal(mdp, *illegal[0])}")
        if len(unseen := np.flatnonzero(self.table.action == UNSEEN)):
            _check_possible(mdp, Steps(*(part[unseen] for part in self.steps)), self.origin.among(unseen))
        dataclasses.replace(self, mdp=mdp).check()

    def check(self) -> None:
        self._require_times()
        mdp, (state, time) = self.mdp, (self.table.state, self.table.time)
        if mdp.horizon is not None and time is not None:
            self.origin.refuse(
                time >= mdp.horizon,
                lambda row: (
                    f"the decision at state {mdp.states[state[row]]!r} is past the horizon: it is number "
                    f"{int(time[row]) + 1:,} of its episode, which has at most {mdp.horizon:,}"
                ),
            )

    def require_possible(self) -> None:
        _check_possible(self.mdp, self.steps, self.origin)

    def require_no_lapses(self) -> None:
        mdp = self.mdp
        if not (self.n_decisions and mdp.hopeless.any()):
            return
        _, state, action, next_state = self.steps
        is_lapse = ~mdp.safe[state, action]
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

        if self.stated_episodes is not None and is_lapse.any():
            raise InputError(cause(int(is_lapse.argmax())))
        self.origin.refuse(is_lapse, cause)

    def describe(self) -> str:
        return self._described(f" at {counted(int(np.count_nonzero(self.visits)), 'state')}")

    def to_dataset(self) -> xr.Dataset:
        labels = {"state": self.mdp.states.to_array(), "action": self.mdp.actions.to_array()}
        return super().to_dataset().assign(counts=(("state", "action"), self.counts)).assign_coords(labels)

    def __add__(self, other: Demonstrations) -> Demonstrations:
        """The episodes stay apart. Subjects are matched by label, and are kept if both sides name them."""
        other.check_world(self.mdp)
        if self.stated_episodes is None and other.stated_episodes is None:
            return Demonstrations(self.mdp, self.table + other.table)
        if not (self.has_all_actions and other.has_all_actions):
            raise InputError("counts alone cannot be added to decisions whose actions were not seen")
        return Demonstrations.from_counts(
            self.mdp, self.counts + other.counts, n_episodes=self.n_episodes + other.n_episodes
        )

    def __repr__(self) -> str:
        subjects = "" if self.subjects is None else f"{len(self.subjects.labels)} subjects, "
        return f"Demonstrations({subjects}{self.n_episodes} episodes, {self.n_decisions} decisions)"


def _with_evident_actions(mdp: MDP, steps: Steps) -> Steps:
    """Where every action is certain and has its own next state, to see a move is to see its action."""
    if not len(unseen := np.flatnonzero(steps.action == UNSEEN)):
        return steps
    moves = MoveTally.of(mdp, steps.state[unseen], steps.next_state[unseen], np.ones(len(unseen)))
    is_evident = (np.bincount(moves.row) == moves.possible.sum(axis=1)) & (
        np.bincount(moves.row, moves.probability < 1) == 0
    )
    rows, action = unseen[is_evident[np.searchsorted(moves.state, steps.state[unseen])]], steps.action.copy()
    action[rows] = moves.chances().argmax(axis=1)[moves.observation_of(steps.state[rows], steps.next_state[rows])]
    return steps._replace(action=action)


def _found(values: Iterable[Any], labels: Labels, kind: str, origin: Origin) -> Int[np.ndarray, " decisions"]:
    given = list(values)
    positions, seen = np.full(len(given), UNSEEN), np.flatnonzero([not is_empty(one) for one in given])
    positions[seen] = labels.locate([given[row] for row in seen], kind, origin.among(seen))
    return positions


def _in_whole_episodes(
    mdp: MDP, steps: Steps, times: np.ndarray | None, label: np.ndarray, last_action: LastAction, origin: Origin
) -> Int[np.ndarray, " decisions"]:
    """The next states, checked to join up, and with those that `last_action` adds."""
    reached = steps.next_state.copy()
    order = np.lexsort((steps.episode,) if times is None else (times, steps.episode))
    (episode, state, column, next_state), origin = (part[order] for part in steps), origin.among(order)
    goes_on = (np.diff(episode, append=-1) == 0) & (times is None or np.diff(times[order], append=-1) == 1)
    fault = break_in(
        mdp.states, state, next_state, goes_on, origin, lambda at: f"episode {as_label(label[order[at]])!r}"
    )
    if fault is None and mdp.unknown:
        stops = stops_in(episode, np.ones(len(state), bool), next_state == UNSEEN, mdp.horizon)
        moves = 0 * state, state, mdp.action_at(state, column), next_state
        reached[order], fault = with_last_moves(Tasks.of(mdp), moves, *stops, last_action, origin)
    if fault is not None:
        raise fault
    return reached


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


def _check_possible(mdp: MDP, steps: Steps, origin: Origin) -> None:
    _, state, action, next_state = steps
    unseen = action == UNSEEN
    for illegal in (~mdp.deciding[state], ~(unseen | mdp.legal[state, action])):
        origin.refuse(illegal, lambda row: _why_illegal(mdp, state[row], action[row]))
    blank = unseen & (next_state == UNSEEN)
    origin.refuse(blank, "the action is missing, and the next state is not known either")
    impossible = np.zeros(len(state), bool)
    if len(rows := np.flatnonzero(unseen)):
        size, known = np.int64(mdp.n_states), mdp.transitions
        impossible[rows] = ~np.isin(state[rows] * size + next_state[rows], known.state * size + known.next_state)
        origin.refuse(
            impossible,
            lambda row: (
                f"no action makes the move from state {mdp.states[state[row]]!r} "
                f"to state {mdp.states[next_state[row]]!r}"
            ),
        )
    seen = np.flatnonzero(~unseen & (next_state != UNSEEN))
    impossible[seen] = mdp.probability(state[seen], action[seen], next_state[seen]) == 0
    origin.refuse(
        impossible,
        lambda row: (
            f"the transition from state {mdp.states[state[row]]!r} by action "
            f"{mdp.action_label(state[row], action[row])!r} to state {mdp.states[next_state[row]]!r} has probability 0"
        ),
    )
