"""A reward that depends on the last state or action is an ordinary one, in a world whose states remember that.

The wider world has the user's own states first, for an episode's first decision. Then it has a copy of each for every
state or action that can lead to it. Actions and probabilities are those of the original.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.sparse import find, spans
from jbirl.mdp.glued import Glued
from jbirl.mdp.mdp import MDP
from jbirl.mdp.states import PREVIOUS, described, facts_of, history_of
from jbirl.mdp.task_table import SHARED, Positions, TaskTable
from jbirl.mdp.tasks import Outcomes, Pairs, Places, Tasks

if TYPE_CHECKING:
    import pandas as pd

Previous = Literal["previous_state", "previous_action"]
NOTHING = -1


class Copies(NamedTuple):
    """What each state of a wider world stands for, as positions in the user's labels."""

    column: str
    state: Positions
    previous: Positions
    """In the states or the actions, or `NOTHING`."""

    @staticmethod
    def of(wide: MDP | Tasks) -> Copies:
        (labels, state), column = own_states(wide.states), str(history_of(wide.states))
        before = labels if column == "previous_state" else wide.action_names
        previous = [before.positions.get(label, NOTHING) for label in facts_of(wide.states)[column]]
        return Copies(column, state, np.array(previous))

    def find(self, state: Positions, previous: Positions) -> Positions:
        """The copy of each state with that before it, or −1 if there is none."""
        size = np.int64(len(self.state))
        keys = (self.previous + 1) * size + self.state
        found = find(keys[order := np.argsort(keys)], (previous + 1) * size + state)
        return np.where((found >= 0) & (state >= 0), order[found], -1)

    def after(self, state: Positions, action: Positions, next_state: Positions) -> Positions:
        """The copy that each of these moves of the user's world leads to, or −1."""
        previous = state if self.column == "previous_state" else action
        return np.where(previous < 0, -1, self.find(next_state, previous))

    def of_each(self, state: Positions) -> tuple[Positions, Positions]:
        """All the copies of these states: which state each is of, and its position."""
        order = np.argsort(self.state, kind="stable")
        owner, at = spans(*(np.searchsorted(self.state[order], state, side) for side in ("left", "right")))
        return owner, order[at]


def own_states(states: Labels) -> tuple[Labels, Positions]:
    """The user's states, and the position among those of each of a world's, which may have a history."""
    if (column := history_of(states)) is None:
        return states, np.arange(len(states))
    facts = facts_of(states)
    labels = Labels(states[: np.count_nonzero(facts[column] == "")])
    return labels, np.array([labels.positions[label] for label in facts["state"]])


def over_copies(counts: np.ndarray, states: Labels) -> np.ndarray:
    """Counts by state, with those at each copy moved to the user's own state."""
    totals = np.zeros_like(counts)
    np.add.at(totals, own_states(states)[1], counts)
    return totals


def with_history(world: Any, column: Previous | str | None) -> Any:
    """The `MDP` or `Tasks` whose states also remember the `"previous_state"` or the `"previous_action"`.

    `Problem` does this itself for features that are keyed by one. With None, the world stays as it is.
    """
    if column not in (None, *get_args(Previous)):
        raise InputError(f"a history is of the {' or the '.join(map(repr, PREVIOUS))}, got {column!r}")
    if column is None or history_of(world.states) == column:
        return world
    if history_of(world.states) is not None:
        raise InputError("a reward may depend on the previous state or on the previous action, but not on both")
    if world.is_uncertain:
        raise InputError(f"a reward that depends on the {column} needs known probabilities; give the transitions")
    wide = _widened(Tasks.of(world), column)
    return wide if isinstance(world, Tasks) else Glued.alone(wide, 0).mdp


def without_history(wide: Any) -> Any:
    """The user's own world."""
    if history_of(wide.states) is None:
        return wide
    tasks, (labels, original) = Tasks.of(wide), own_states(wide.states)
    pairs = np.flatnonzero(tasks.pairs.state < len(labels))
    pair, outcome = tasks.outcomes_of(pairs)
    next_state = original[tasks.outcomes.next_state[outcome]]
    order = np.lexsort((next_state, pair))
    ends, dead_ends = tasks.ends.state < len(labels), tasks.dead_ends
    narrow = dataclasses.replace(
        tasks,
        states=labels,
        pairs=Pairs(*(part[pairs] for part in tasks.pairs)),
        outcomes=Outcomes(pair[order], next_state[order], tasks.outcomes.probability[outcome][order]),
        ends=Places(*(part[ends] for part in tasks.ends)),
        dead_ends=None if dead_ends is None else dead_ends[dead_ends < len(labels)],
        layout=tasks.layout and dataclasses.replace(tasks.layout, states=labels),
    )
    return narrow if isinstance(wide, Tasks) else Glued.alone(narrow, 0).mdp


def for_every_copy(table: TaskTable, wide: MDP | Tasks) -> TaskTable:
    """A row at one of the user's own states also holds at each copy of it that has none. Next states become copies."""
    import pandas as pd

    copies, keys = Copies.of(wide), [name for name in ("action", "next_state") if getattr(table, name) is not None]
    rows = pd.DataFrame({name: getattr(table, name) for name in ("task", "state", *keys)}).reset_index(names="row")
    is_default = copies.previous[table.state] == NOTHING
    owner, copy = copies.of_each(table.state[is_default])
    specific, spread = rows[~is_default], rows[is_default].iloc[owner].assign(state=copy)
    taken = pd.MultiIndex.from_frame(specific.drop(columns="row"))
    is_taken = [
        pd.MultiIndex.from_frame(one.drop(columns="row")).isin(taken) for one in (spread, spread.assign(task=SHARED))
    ]
    rows = pd.concat([specific, spread[~(is_taken[0] | is_taken[1])]])
    if "next_state" in keys:
        moves = wide.listed_moves
        leads = {"state": moves.state, "action": moves.action, "next_state": copies.state[moves.next_state]}
        rows = rows.merge(pd.DataFrame(leads | {"copy": moves.next_state}).drop_duplicates())
        rows, keys = rows.assign(next_state=rows["copy"]), ["action", "next_state"]
    row, positions = rows["row"].to_numpy(), {name: rows[name].to_numpy() for name in ("task", "state", *keys)}
    return dataclasses.replace(table, values=table.values[row], origin=table.origin.among(row), **positions)


def history_apart(table: pd.DataFrame, states: Labels) -> pd.DataFrame:
    """An output with the user's own states, and a column for what came before, where `states` remember that."""
    import pandas as pd

    if (column := history_of(states)) is None or "state" not in table:
        return table
    facts, known, table = facts_of(states), pd.Index(states.to_array()), table.copy()
    position = {
        name: known.get_indexer(table[name].astype(object)) for name in ("state", "next_state") if name in table
    }
    for name, at in position.items():
        table[name] = np.append(facts["state"], np.array([None]))[at]
    table[column] = np.where(facts[column] == "", None, facts[column])[position["state"]]  # type: ignore[call-overload]
    return table


def _widened(tasks: Tasks, column: str) -> Tasks:
    moves, size = tasks.listed_moves, tasks.n_states
    before, labels = (moves.state, tasks.states) if column == "previous_state" else (moves.action, tasks.actions)
    state, previous = np.divmod(np.unique(moves.next_state * np.int64(len(labels)) + before), len(labels))
    copies = Copies(column, np.append(np.arange(size), state), np.append(np.full(size, NOTHING), previous))
    source = f"the world, with the {column}"
    limits.require_within(len(copies.state), limits.MAX_STATES, "states", source)
    limits.require_within(int(np.bincount(copies.state)[moves.state].sum()), limits.MAX_TRANSITIONS, "moves", source)
    reached = copies.after(moves.state, moves.action, moves.next_state)

    def can_occur(task: Positions, copy: Positions) -> np.ndarray:
        """Tasks that share no rows each have only the copies that their own moves lead to."""
        occurs = np.isin(task * np.int64(len(copies.state)) + copy, moves.task * np.int64(len(copies.state)) + reached)
        return occurs | (copy < size) | (tasks.n_shared > 0)

    pair, copy = copies.of_each(tasks.pairs.state)
    order = np.lexsort((pair, copy, tasks.pairs.task[pair]))
    pair, copy = (part[order][can_occur(tasks.pairs.task[pair], copy)[order]] for part in (pair, copy))
    pairs = Pairs(tasks.pairs.task[pair], copy.astype(np.int32), tasks.pairs.action[pair])
    # Copies are in the order of their states, so each pair's outcomes stay sorted.
    owner, outcome = tasks.outcomes_of(pair)
    outcomes = Outcomes(owner, reached[outcome].astype(np.int32), tasks.outcomes.probability[outcome])

    # No move leads to a terminal state as it is at a first decision, so only a row among the ends can name it.
    named = tasks.named_places
    is_end = tasks.is_terminal(*named) & (
        (named.task == SHARED) | ~np.isin(named.state, named.state[named.task == SHARED])
    )
    end, at = copies.of_each(tasks.ends.state)
    keys = np.append(tasks.ends.task[end][may := can_occur(tasks.ends.task[end], at)], named.task[is_end]) + 1
    keys = np.unique(keys * np.int64(len(copies.state)) + np.append(at[may], named.state[is_end]))
    ends = Places(keys // len(copies.state) - 1, keys % len(copies.state))

    facts = {"state": tasks.states.to_array()[copies.state], column: np.append(labels.to_array(), "")[copies.previous]}
    names = [*tasks.states, *(facts["state"] + " (after " + facts[column] + ")")[size:]]
    states = described(Labels.of(names, len(names), "state"), facts)
    return dataclasses.replace(
        tasks,
        states=states,
        pairs=pairs,
        outcomes=outcomes,
        ends=ends,
        unknown=False,
        dead_ends=None if tasks.dead_ends is None else np.sort(copies.of_each(tasks.dead_ends)[1]).astype(np.int32),
        layout=tasks.layout and dataclasses.replace(tasks.layout, states=states),
    )
