"""Decisions in one world, grouped by all that their probabilities depend on.

A *place* is a row of a tally: a state, and whether actions or only moves were seen there. A *situation* is a member,
a place and, under a habit, the last action. A distinct observation is a situation and an outcome.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jbirl.analysis.choices import log_choices, log_sum
from jbirl.core.sparse import rank_in_group
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.tallies import Indices

Probabilities = Float[np.ndarray, "draws transitions"]


class Situations:
    """Sorted by member. `decisions` are unrolled, and `member` numbers their rows' from 0.

    With `apart`, for an agent that is not stationary, no two rows are alike.
    """

    def __init__(self, decisions: Demonstrations, member: Indices, *, has_habit: bool, apart: bool = False) -> None:
        self.decisions, self.mdp, self.has_habit = decisions, decisions.mdp, has_habit
        (_, state, action, next_state), tallies, moves = decisions.steps, decisions.tallies, decisions.moves
        self.width = max(tally.counts.shape[1] for tally in tallies)
        self.possible = self.by_place(tally.possible for tally in tallies)
        self.first_move = len(self.possible) - (0 if moves is None else len(moves.state))
        place, column, unseen = np.searchsorted(tallies[0].state, state), action.astype(np.int64), action == UNSEEN
        if moves is not None:
            row, column[unseen] = np.argwhere(moves.counts)[moves.observation_of(state[unseen], next_state[unseen])].T
            place[unseen] = self.first_move + row

        before = rows_before(decisions.steps.episode) if has_habit else np.full(len(state), -1)
        repeated = np.where(before >= 0, self._column_of(state, state[before], action[before]), -1)
        # After an action that was not seen, the whole history matters, so such a decision is like no other.
        is_hidden = (before >= 0) & unseen[before]
        context = np.where(is_hidden, self.mdp.n_actions + np.cumsum(is_hidden), 1 + repeated)
        context = np.arange(len(state)) if apart else context
        keys = (member.astype(np.int64) * len(self.possible) + place) * (context.max() + 1) + context
        _, first, situation = np.unique(keys, return_index=True, return_inverse=True)
        self.place, self.state, self._repeated = place[first], state[first], repeated[first]
        self.row = first
        self.edges = np.searchsorted(member[first], np.arange(member.max() + 2))

        cells, example, self.observation = np.unique(situation * self.width + column, True, True)
        self.situation, self.column = np.divmod(cells, self.width)
        """Of each distinct observation."""
        self.counts = np.bincount(self.observation, decisions.table.weights)
        self._reached = np.where(unseen, next_state, UNSEEN)[example]
        self._observed_before = np.where(is_hidden, self.observation[before], -1)[first]
        self._depth = _depths(decisions.steps.episode, is_hidden)[first]

    def by_place(self, tables: Iterable[np.ndarray], filling: Any = 0) -> np.ndarray:
        """From a table for each tally, one [places, outcomes]."""
        return np.vstack([np.pad(t, ((0, 0), (0, self.width - t.shape[1])), constant_values=filling) for t in tables])

    def by_tally(self, table: np.ndarray) -> list[np.ndarray]:
        """The inverse of `by_place`, in the last two axes."""
        parts = np.split(table, [self.first_move], axis=-2)
        parts = [part for part in parts if part.shape[-2]]
        return [part[..., : tally.counts.shape[1]] for part, tally in zip(parts, self.decisions.tallies, strict=True)]

    def of_member(self, member: int) -> tuple[slice, slice]:
        """Its situations, and its observations."""
        return slice(*self.edges[member : member + 2]), slice(*self.observation_edges[member : member + 2])

    @functools.cached_property
    def observation_edges(self) -> Indices:
        return np.searchsorted(self.situation, self.edges)

    @functools.cached_property
    def codes(self) -> Int[np.ndarray, "places outcomes"]:
        """An action's position, or the number of actions plus a next state's."""
        return self.by_place(tally.codes() for tally in self.decisions.tallies)

    def log_outcomes(
        self,
        own: slice,
        q: Float[np.ndarray, "draws states actions"],
        named: dict[str, Float[np.ndarray, " draws"]],
        probabilities: Probabilities,
    ) -> Float[np.ndarray, "draws situations outcomes"]:
        """In one member's situations, from its Q and its settings."""
        log_policy, moves = self._log_policy(q, named, self.state[own], self._repeated[own]), self.decisions.moves
        if moves is None:
            return log_policy
        # The forward algorithm, for all the episodes at once.
        depth = self._depth[own]
        for rows in np.split(np.argsort(depth, kind="stable"), np.cumsum(np.bincount(depth))[:-1])[1:]:
            state, before = self.state[own][rows, None], self._observed_before[own][rows]
            with np.errstate(divide="ignore"):
                last = log_policy[:, self.situation[before] - own.start] + np.log(self.chances(before, probabilities))
            last = np.moveaxis(last, -1, 0)
            last = last - np.nan_to_num(log_sum(last), neginf=0)
            column = self._column_of(state, self.state[self.situation[before], None], np.arange(len(last)))
            given = self._log_policy(q, named, np.repeat(state, len(last)), column.ravel())
            given = given.reshape(len(q), *column.shape, -1)
            log_policy[:, rows] = log_sum(last[..., None] + np.moveaxis(given, 2, 0))

        table, seen = np.full((*log_policy.shape[:2], self.width), -np.inf), self.place[own] < self.first_move
        if seen.any():
            table[:, seen, : self.mdp.n_actions] = log_policy[:, seen]
        if not seen.all():
            rows = self.place[own][~seen] - self.first_move
            table[:, ~seen, : moves.counts.shape[1]] = moves.log_outcomes(log_policy[:, ~seen], rows, probabilities)
        return table

    def log_uniform(self, probabilities: Float[np.ndarray, " transitions"]) -> Float[np.ndarray, "places outcomes"]:
        """Under a uniform choice among the legal actions."""
        tables = []
        for tally in self.decisions.tallies:
            legal = self.mdp.legal[tally.state]
            log_policy = np.where(legal, -np.log(legal.sum(axis=1, keepdims=True)), -np.inf)
            tables.append(tally.log_outcomes(log_policy, np.arange(len(legal)), probabilities))
        return self.by_place(tables, -np.inf)

    def chances(self, observations: Indices, probabilities: np.ndarray) -> Float[np.ndarray, "*draws moves actions"]:
        """The probability that each action makes each of these observed moves."""
        padded = np.concatenate([probabilities, 0 * probabilities[..., :1]], axis=-1)
        return padded[..., self._transitions[observations]]

    def misses(
        self, observations: slice, policy: Float[np.ndarray, "states actions"], probabilities: np.ndarray
    ) -> Float[np.ndarray, " observations"]:
        """The 0-1 loss of each. For a move, an action counts by its chance of making it, over the likeliest one's."""
        state, is_move = self.state[self.situation[observations]], self._reached[observations] != UNSEEN
        hits = policy[state, np.where(is_move, 0, self.column[observations])]
        if is_move.any():
            chances = self.chances(observations.start + np.flatnonzero(is_move), probabilities)
            hits[is_move] = (policy[state[is_move]] * chances).sum(axis=1) / chances.max(axis=1)
        return 1 - hits

    @functools.cached_property
    def _transitions(self) -> Int[np.ndarray, "observations actions"]:
        world = self.mdp.rolled
        state, reached = (part[:, None] % world.n_states for part in (self.state[self.situation], self._reached))
        return world.transition_of(state, np.arange(world.n_actions), reached)

    def _column_of(self, state: Indices, last_state: Indices, last_column: Indices) -> Indices:
        """Where each state has the action that was taken last, or −1."""
        state, last_state, last_column = np.broadcast_arrays(state, last_state, last_column)
        column = self.mdp.column_of(state, self.mdp.action_at(last_state, last_column))
        return np.where(self.mdp.legal[state, column], column, -1)

    def _log_policy(self, q: np.ndarray, named: dict[str, Any], state: Indices, repeated: Indices) -> np.ndarray:
        if not self.has_habit:
            return log_choices(q[:, state], named["alpha"], named["lapse"], self.mdp.legal[state])
        habit = named["repeat"][:, None, None] * (repeated[:, None] == np.arange(self.mdp.n_actions))
        logits = named["alpha"][:, None, None] * q[:, state] + habit
        return log_choices(logits, np.ones(len(q)), named["lapse"], self.mdp.legal[state])


def rows_before(episode: Indices) -> Indices:
    """The row before each in its episode, or −1."""
    order, before = np.argsort(episode, kind="stable"), np.empty(len(episode), np.int64)
    before[order] = np.where(np.diff(episode[order], prepend=-1) == 0, np.roll(order, 1), -1)
    return before


def _depths(episode: Indices, is_hidden: np.ndarray) -> Indices:
    """How many unseen actions came right before each row."""
    order, depth = np.argsort(episode, kind="stable"), np.empty(len(episode), np.int32)
    depth[order] = rank_in_group(np.cumsum(~is_hidden[order]))
    return depth
