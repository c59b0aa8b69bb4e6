"""The fixed structure of the world that agents and a user's evidence see."""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.core import limits
from jbirl.core.digest import digest
from jbirl.core.labels import Labels
from jbirl.core.sparse import rank_in_group
from jbirl.mdp.glued import Glued
from jbirl.mdp.kernel import slot_of
from jbirl.mdp.mdp import MDP

BySuccessor = Int[np.ndarray, "places actions successors"]


class Places:
    """A place is a state in a task, and with a horizon at a step. Actions are positions in the world's labels.

    Compiled programs hold these tables as constants, and are shared between equal worlds.
    """

    def __init__(self, mdp: MDP, within: Glued | None) -> None:
        self.rolled, self.mdp, self.within = mdp, mdp.unrolled, within
        self.states = mdp.states if within is None else within.tasks.states
        self.actions = mdp.action_names
        self.tasks = within.tasks.names if within is not None and within.tasks.are_named else Labels()
        self._require_room(1)
        task, state = (np.zeros(mdp.n_states, int), np.arange(mdp.n_states)) if within is None else within.places
        self.task, self.state = self.mdp.at_every_step(task), self.mdp.at_every_step(state)
        self.step = np.arange(self.mdp.n_states) // mdp.n_states
        self._identity = mdp.fingerprint, self.states, self.tasks, digest(task, state)

    def find(self, task: Int[np.ndarray, " n"], state: Int[np.ndarray, " n"], step: np.ndarray) -> np.ndarray:
        """The place of each, or −1."""
        place = state if self.within is None else self.within.position(task, state)
        return np.where((place >= 0) & (step >= 0) & (step <= self.step[-1]), place + step * self.rolled.n_states, -1)

    @functools.cached_property
    def legal(self) -> Bool[np.ndarray, "places actions"]:
        return self.slot >= 0

    @functools.cached_property
    def slot(self) -> Int[np.ndarray, "places actions"]:
        """Of each action in the kernel, or −1."""
        place, column = np.nonzero(self.mdp.legal)
        table = np.full((self.mdp.n_states, len(self.actions)), -1, np.int32)
        table[place, self.mdp.action_at(place, column)] = slot_of(self.mdp.legal)[place, column]
        return table

    @functools.cached_property
    def action_in_slot(self) -> Int[np.ndarray, "slots places"]:
        """The inverse of `slot`."""
        place, action = np.nonzero(self.legal)
        table = np.full((self.slot.max() + 1, self.mdp.n_states), -1, np.int32)
        table[self.slot[place, action], place] = action
        return table

    @functools.cached_property
    def is_safe(self) -> Bool[np.ndarray, "places actions"]:
        """As `MDP.safe`."""
        place, column = np.nonzero(self.mdp.safe)
        table = np.zeros_like(self.legal)
        table[place, self.mdp.action_at(place, column)] = True
        return table

    @functools.cached_property
    def successors(self) -> tuple[BySuccessor, BySuccessor]:
        """Where each action may lead, and 1 + that move's position among the world's transitions. Padding is 0."""
        place, column, reached, _ = self.mdp.transitions
        action, size = self.mdp.action_at(place, column), self.rolled.n_states
        rank = rank_in_group(self.mdp.listed_moves.pair)
        self._require_room(width := int(rank.max()) + 1)
        successor, transition = np.zeros((2, *self.legal.shape, width), np.int32)
        successor[place, action, rank] = reached
        transition[place, action, rank] = 1 + self.rolled.transition_of(place % size, column, reached % size)
        return successor, transition

    @functools.cached_property
    def leads_on(self) -> Bool[np.ndarray, "places actions"]:
        """Whether the action may lead to a place that is not terminal."""
        successor, transition = self.successors
        return ((transition > 0) & ~self.mdp.terminal[successor]).any(axis=-1)

    @property
    def probabilities(self) -> Float[np.ndarray, " transitions"]:
        return self.rolled.transitions.probability

    def _require_room(self, successors: int) -> None:
        cells = self.mdp.n_states * len(self.actions) * successors
        limits.require_within(cells, limits.MAX_AGENT_CELLS, "cells", "the tables that an agent or evidence sees")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Places) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity[0])
