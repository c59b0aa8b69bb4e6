"""Observed decisions, checked against a world."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int

from jbirl import limits
from jbirl.errors import InputError, Origin
from jbirl.mdp.mdp import MDP

UNSEEN = -1


class Steps(NamedTuple):
    """Decisions in order, as positions in the world's labels. `next_state` is −1 where it was not recorded."""

    episode: Int[np.ndarray, " decisions"]
    state: Int[np.ndarray, " decisions"]
    action: Int[np.ndarray, " decisions"]
    next_state: Int[np.ndarray, " decisions"]


@dataclass(frozen=True, eq=False, repr=False)
class Demonstrations:
    """The likelihood needs only `counts`. `steps` is None when they are all that is known, as in a saved run."""

    mdp: MDP
    counts: Int[np.ndarray, "states actions"]
    n_episodes: int
    steps: Steps | None = None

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
        origin: Origin | None = None,
    ) -> Demonstrations:
        """From positions in `mdp.states` and `mdp.actions`. Without `episode`, all decisions are one episode."""
        origin = origin or Origin("demonstrations")
        count = np.size(state)
        limits.require_within(count, limits.MAX_DECISIONS, "decisions", origin.name)
        steps = Steps(
            np.zeros(count, np.int32) if episode is None else np.unique(episode, return_inverse=True)[1],
            _positions(state, 0, mdp.n_states, "state", origin),
            _positions(action, 0, mdp.n_actions, "action", origin),
            _positions(
                np.full(count, UNSEEN) if next_state is None else next_state,
                UNSEEN,
                mdp.n_states,
                "state",
                origin,
            ),
        )
        if {part.shape for part in steps} != {(count,)}:
            raise origin.error("states, actions, next states and episodes must be flat and of one length")
        _check_possible(mdp, steps, origin)
        pair = np.ravel_multi_index((steps.state, steps.action), mdp.legal.shape)
        counts = np.bincount(pair, minlength=mdp.legal.size).reshape(mdp.legal.shape)
        return Demonstrations(mdp, counts, int(steps.episode.max(initial=-1)) + 1, steps)

    @staticmethod
    def from_arrays(
        mdp: MDP,
        states: Iterable[Any],
        actions: Iterable[Any],
        *,
        next_states: Iterable[Any] | None = None,
        episodes: ArrayLike | None = None,
    ) -> Demonstrations:
        """From the labels of each decision's state and action. The number 3 is the label "3"."""
        origin = Origin("demonstrations")
        return Demonstrations.from_positions(
            mdp,
            mdp.states.locate(states, "state", origin),
            mdp.actions.locate(actions, "action", origin),
            next_state=None if next_states is None else mdp.states.locate(next_states, "state", origin),
            episode=episodes,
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
        if not (np.isfinite(table) & (table >= 0) & (table == np.round(table))).all():
            raise origin.error("every count must be a whole number, 0 or more")
        if len(illegal := np.argwhere((table > 0) & ~mdp.legal)):
            raise origin.error(_why_illegal(mdp, *illegal[0]))
        return Demonstrations(mdp, table.astype(np.int64), n_episodes)

    @functools.cached_property
    def n_decisions(self) -> int:
        return int(self.counts.sum())

    def check_world(self, mdp: MDP) -> None:
        """Refuse a world in which these counts would mean something else."""
        if mdp is self.mdp:
            return
        if (mdp.states, mdp.actions) != (self.mdp.states, self.mdp.actions):
            raise InputError("the demonstrations were read for a world with other states or actions")
        Demonstrations.from_counts(mdp, self.counts)

    def __add__(self, other: Demonstrations) -> Demonstrations:
        other.check_world(self.mdp)
        steps = None
        if self.steps is not None and other.steps is not None:
            later = other.steps._replace(episode=other.steps.episode + self.n_episodes)
            steps = Steps(*map(np.concatenate, zip(self.steps, later, strict=True)))
        return Demonstrations(self.mdp, self.counts + other.counts, self.n_episodes + other.n_episodes, steps)

    def __repr__(self) -> str:
        return f"Demonstrations({self.n_episodes} episodes, {self.n_decisions} decisions)"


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
        elif time < len(steps) - 1:
            raise InputError(f"step {time} has no action, and only the last step may lack one")
    return rows


def _why_illegal(mdp: MDP, state: int, action: int) -> str:
    if mdp.terminal[state]:
        return f"state {mdp.states[state]!r} is terminal, so action {mdp.actions[action]!r} cannot be taken there"
    legal = ", ".join(repr(mdp.actions[a]) for a in np.flatnonzero(mdp.legal[state])[:8])
    return f"action {mdp.actions[action]!r} is illegal at state {mdp.states[state]!r} (legal there: {legal})"


def _check_possible(mdp: MDP, steps: Steps, origin: Origin) -> None:
    _, state, action, next_state = steps
    if (illegal := ~mdp.legal[state, action]).any():
        first = np.argmax(illegal)
        raise origin.error(_why_illegal(mdp, state[first], action[first]), first)
    seen = np.flatnonzero(next_state != UNSEEN)
    if len(impossible := seen[mdp.probability(state[seen], action[seen], next_state[seen]) == 0]):
        first = impossible[0]
        raise origin.error(
            f"the transition from state {mdp.states[state[first]]!r} by action {mdp.actions[action[first]]!r} "
            f"to state {mdp.states[next_state[first]]!r} has probability 0",
            first,
        )
