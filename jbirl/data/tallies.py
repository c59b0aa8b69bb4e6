"""Decisions counted by their state and by what was seen of them: the action, or else only where it led."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.core.sparse import rank_in_group, spans
from jbirl.mdp.mdp import MDP

if TYPE_CHECKING:
    from jbirl.data.demonstrations import Demonstrations

Counts = Int[np.ndarray, "rows outcomes"]
Indices = Int[np.ndarray, " n"]


@dataclass(frozen=True, eq=False)
class Tally:
    """A row for each state at which there was such a decision. Its distinct observations are `np.nonzero(counts)`."""

    # Whether a column means the same in every row.
    has_totals: ClassVar[bool]

    mdp: MDP
    state: Int[np.ndarray, " rows"]
    counts: Counts
    possible: Bool[np.ndarray, "rows outcomes"]

    def log_outcomes(
        self,
        log_policy: Float[np.ndarray, "*draws n actions"],
        rows: Indices,
        probabilities: Float[np.ndarray, "*draws transitions"],
    ) -> Float[np.ndarray, "*draws n outcomes"]:
        """At these rows, which may repeat, given the `probabilities` of the rolled world's transitions."""
        raise NotImplementedError

    def counts_in(self, demos: Demonstrations) -> Counts:
        """How often other demonstrations show each of these outcomes."""
        raise NotImplementedError

    def chances(self) -> Float[np.ndarray, "observations actions"]:
        """The probability that each action would give each distinct observation."""
        raise NotImplementedError

    def outcome(self, row: int, column: int) -> str:
        raise NotImplementedError

    def codes(self) -> Counts:
        """A number for each outcome: an action's position, or the number of actions plus a next state's."""
        raise NotImplementedError


class ActionTally(Tally):
    @property
    def has_totals(self) -> bool:  # type: ignore[override]
        return self.mdp.packing is None

    @staticmethod
    def of(mdp: MDP, counts: Int[np.ndarray, "states actions"]) -> ActionTally:
        state = np.flatnonzero(counts.any(axis=1))
        return ActionTally(mdp, state, counts[state], mdp.legal[state])

    def log_outcomes(self, log_policy: np.ndarray, rows: Indices, probabilities: np.ndarray) -> np.ndarray:
        return log_policy

    def counts_in(self, demos: Demonstrations) -> Counts:
        return demos.counts[self.state]

    def chances(self) -> np.ndarray:
        return 1.0 * (np.nonzero(self.counts)[1][:, None] == np.arange(self.mdp.n_actions))

    def outcome(self, row: int, column: int) -> str:
        label = self.mdp.actions[column] if self.has_totals else self.mdp.action_label(self.state[row], column)
        return f"action {label!r}"

    def codes(self) -> Counts:
        return self.mdp.action_at(self.state[:, None], np.indices(self.counts.shape)[1])


@dataclass(frozen=True, eq=False)
class MoveTally(Tally):
    """A row's outcomes are its state's successors: P(s' | s) = Σ π(a | s) P(s' | s, a)."""

    has_totals = False

    # Of each possible outcome, in order, as state × states + next state.
    keys: Int[np.ndarray, " possible"]
    # The transitions from these states, in the order of their outcomes.
    row: Int[np.ndarray, " entries"]
    action: Int[np.ndarray, " entries"]
    probability: Float[np.ndarray, " entries"]
    outcome_of: Int[np.ndarray, " entries"]

    @staticmethod
    def of(mdp: MDP, state: Indices, next_state: Indices, repeats: Indices) -> MoveTally:
        states = np.unique(state)
        row, action, reached, probability = mdp.transitions_from(states)
        keys, first, outcome = np.unique(_keys(mdp, states[row], reached), return_index=True, return_inverse=True)
        column = rank_in_group(row[first])
        possible = np.zeros((len(states), column.max() + 1), bool)
        possible[row[first], column] = True
        order, counts = (
            np.argsort(outcome, kind="stable"),
            _counted(keys, possible, _keys(mdp, state, next_state), repeats),
        )
        return MoveTally(mdp, states, counts, possible, keys, *(x[order] for x in (row, action, probability, outcome)))

    def log_outcomes(self, log_policy: np.ndarray, rows: Indices, probabilities: np.ndarray) -> np.ndarray:
        at, entry = spans(np.searchsorted(self.row, rows), np.searchsorted(self.row, rows, "right"))
        with np.errstate(divide="ignore"):
            terms = log_policy[..., at, self.action[entry]] + np.log(probabilities[..., self._transition[entry]])
        firsts = np.flatnonzero(np.diff(self.outcome_of[entry], prepend=-1) | np.diff(at, prepend=-1))
        table = np.full((*terms.shape[:-1], len(rows), self.counts.shape[1]), -np.inf)
        table[..., self.possible[rows]] = np.logaddexp.reduceat(terms, firsts, axis=-1)
        return table

    @functools.cached_property
    def _transition(self) -> Int[np.ndarray, " entries"]:
        world = self.mdp.rolled
        state, next_state = self.state[self.row] % world.n_states, self.keys[self.outcome_of] % world.n_states
        return world.transition_of(state, self.action, next_state)

    def counts_in(self, demos: Demonstrations) -> Counts:
        _, state, _, next_state = demos.steps
        return _counted(self.keys, self.possible, _keys(self.mdp, state, next_state), demos.table.weights)

    def chances(self) -> np.ndarray:
        table = np.zeros((len(self.keys), self.mdp.n_actions))
        table[self.outcome_of, self.action] = self.probability
        return table[self.counts[self.possible] > 0]

    def outcome(self, row: int, column: int) -> str:
        key = self.keys[np.searchsorted(self.keys, self.state[row] * self.mdp.n_states) + column]
        return f"a move to {self.mdp.rolled.states[key % self.mdp.rolled.n_states]!r}"

    def codes(self) -> Counts:
        codes = np.zeros_like(self.counts)
        codes[self.possible] = len(self.mdp.action_names) + self.keys % self.mdp.rolled.n_states
        return codes

    def observation_of(self, state: Indices, next_state: Indices) -> Indices:
        """The position of each of these moves among the distinct observations."""
        return np.searchsorted(self.keys[self.counts[self.possible] > 0], _keys(self.mdp, state, next_state))


def _keys(mdp: MDP, state: Indices, next_state: Indices) -> Indices:
    return np.where(next_state < 0, -1, state.astype(np.int64) * mdp.n_states + next_state)


def _counted(keys: Indices, possible: Bool[np.ndarray, "rows outcomes"], seen: Indices, repeats: Indices) -> Counts:
    place, counts = np.minimum(np.searchsorted(keys, seen), len(keys) - 1), np.zeros(possible.shape, np.int64)
    counts[possible] = np.bincount(place, repeats * (keys[place] == seen), len(keys))
    return counts
