"""Some tasks as one world, in which each has its own copy of its states. One program then solves them all."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Int

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.sparse import find, rank_in_group
from jbirl.mdp.mdp import MDP, SMALL_TABLE, Packing, Transitions, is_mostly_illegal
from jbirl.mdp.states import states_among
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import GRID, Places, Tasks


@dataclasses.dataclass(frozen=True, eq=False)
class Glued:
    tasks: Tasks
    mdp: MDP
    places: Places
    """The task and the state that each of `mdp`'s states is."""

    @staticmethod
    def alone(tasks: Tasks, task: int) -> Glued:
        """One task, with its own labels and its layout."""
        places = tasks.places_of(np.array([task]))
        mdp = _world(tasks, places, states_among(tasks.states, places.state), SMALL_TABLE)
        if tasks.layout is not None and (row := tasks.layout.for_tasks(tasks).rows(*places)).max() >= 0:
            spots = np.where(row[:, None] >= 0, tasks.layout.values[row], np.nan)
            if tasks.layout.columns == GRID:
                mdp = dataclasses.replace(mdp, layout=np.nan_to_num(spots, nan=-1).astype(np.int32))
            else:
                mdp = dataclasses.replace(mdp, points=spots)
        return Glued(tasks, mdp, places)

    @staticmethod
    def itself(mdp: MDP) -> Glued:
        return Glued(Tasks.of(mdp), mdp, Places(np.zeros(mdp.n_states, int), np.arange(mdp.n_states)))

    @staticmethod
    def of(tasks: Tasks, chosen: Positions) -> Glued:
        limits.require_within(tasks.size_of(chosen), limits.MAX_STATES, "states", "the tasks, taken together")
        return Glued.at(tasks, tasks.places_of(chosen))

    @staticmethod
    def at(tasks: Tasks, places: Places) -> Glued:
        """Only these sorted places, which no move may leave."""
        return Glued(tasks, _world(tasks, places, _labels(tasks, places)), places)

    @staticmethod
    def menus(tasks: Tasks, places: Places) -> Glued:
        """Only the choices at these sorted places: every action ends the episode, at one more state."""
        place, pair = tasks.options(*places)
        labels = Labels([*_labels(tasks, places), "the end"])
        column, actions, packing = _columns(tasks, len(labels), place, pair)
        ends = np.full(len(place), len(labels) - 1, np.int32)
        transitions = Transitions(place.astype(np.int32), column.astype(np.int32), ends, np.ones(len(place)))
        return Glued(tasks, MDP(labels, actions, transitions, tasks.discount, packing=packing), places)

    def position(self, task: Positions, state: Positions) -> Positions:
        """Among `mdp`'s states, or −1."""
        return np.where(state < 0, -1, find(self.tasks.key(*self.places), self.tasks.key(task, state)))

    @property
    def outcomes(self) -> Positions:
        """The position among the tasks' outcomes of each of `mdp`'s transitions."""
        return self.tasks.outcomes_of(self.tasks.options(*self.places)[1])[1]

    def moves(self) -> tuple[Int[np.ndarray, " transitions"], ...]:
        """The task, state, action and next state of each of `mdp`'s transitions, as positions in the tasks' labels."""
        (state, column, next_state, _), (task, original) = self.mdp.transitions, self.places
        return task[state], original[state], self.mdp.action_at(state, column), original[next_state]


def _labels(tasks: Tasks, places: Places) -> Labels:
    suffixes = [f" in task {name}" if tasks.are_named else "" for name in tasks.names]
    return Labels(tasks.states[state] + suffixes[task] for task, state in np.column_stack(places).tolist())


def _columns(
    tasks: Tasks, states: int, place: Positions, pair: Positions, small: int = 0
) -> tuple[Positions, Labels, Packing | None]:
    """Each pair's column in tables, and the columns' labels. Tables of up to `small` cells are never packed."""
    if not is_mostly_illegal(states, tasks.n_actions, len(pair), small):
        return tasks.pairs.action[pair], tasks.actions, None
    column = rank_in_group(place)
    width, source = int(column.max()) + 1, "the states, each with room for the most actions that one has"
    limits.require_within(states * width, limits.MAX_PAIRS, "pairs", source)
    table = np.full((states, width), -1, np.int32)
    table[place, column] = tasks.pairs.action[pair]
    return column, Labels(f"#{rank}" for rank in range(width)), Packing(tasks.actions, table)


def _world(tasks: Tasks, places: Places, labels: Labels, small: int = 0) -> MDP:
    place, pair = tasks.options(*places)
    if not len(pair):
        raise InputError(f"there is no decision to make{tasks.in_task(places.task[0])}: every state is terminal")
    column, actions, packing = _columns(tasks, len(labels), place, pair, small)
    option, outcome = tasks.outcomes_of(pair)
    reached = find(tasks.key(*places), tasks.key(places.task[place[option]], tasks.outcomes.next_state[outcome]))
    positions = (part.astype(np.int32) for part in (place[option], column[option], reached))
    transitions = Transitions(*positions, tasks.outcomes.probability[outcome])  # type: ignore[call-arg]
    facts: dict[str, Any] = {"packing": packing, "horizon": tasks.horizon, "unknown": tasks.unknown}
    dead_ends = np.flatnonzero(tasks.is_dead_end(*places)).astype(np.int32)
    return MDP(labels, actions, transitions, tasks.discount, dead_ends=dead_ends if len(dead_ends) else None, **facts)
