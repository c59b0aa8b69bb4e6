"""A world from a table of transitions."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Float

from jbirl.core.labels import Labels
from jbirl.core.spellings import NO_VALUE
from jbirl.io.columns import Rule
from jbirl.io.schema import TRANSITIONS
from jbirl.io.seen import SeenStates
from jbirl.io.tables import EMPTY, Table
from jbirl.io.task_readers import task_column
from jbirl.mdp.mdp import MDP, is_mostly_illegal
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import NO_ACTION, Pairs, Tasks


def world_of(table: Table, discount: float) -> MDP | Tasks:
    if not len(table.rows):
        raise table.origin.error("there are no transitions")
    is_unknown, is_logged = "action" in table and "probability" not in table, "moves_seen" in table
    if is_unknown:
        _require_no_probabilities(table)
    elif "probability" in table:
        table.require(TRANSITIONS, "state", "action", "next_state", "probability")
    names, task = task_column(table)
    table = _with_ends_emptied(table, task)
    may_be_empty = ("action", "next_state") if names or is_logged else ()
    states, (state, next_state) = table.define("state", "next_state", allow_empty=may_be_empty)
    if "action" not in table:
        actions, action = _edges(table, states, task, state, next_state)
        probability = np.ones(len(state))
    else:
        actions, (action,) = table.define("action", allow_empty=may_be_empty)
        table.refuse((action != EMPTY) & (next_state == EMPTY), "the next_state is missing")
        moves = (next_state != EMPTY) & (next_state != state)
        table.refuse((action == EMPTY) & moves, "the action is missing, though the row has a next_state")
        table.refuse_lookalikes("action", actions, (action,), state)
        probability = _uniform(task, state, action, next_state) if is_unknown else table.numbers["probability"]
    table.refuse_lookalikes("state", states, (state, next_state), action)
    origin = table.origin
    # Building the MDP is the peak of memory, and the table's own codes are no longer needed.
    del table
    world: MDP | Tasks
    if not names and action.min() != NO_ACTION and not is_mostly_illegal(len(states), len(actions), len(state)):
        del task
        world = MDP.from_sparse(
            state, action, next_state, probability, discount, states=states, actions=actions, origin=origin
        )
    else:
        rows = Pairs(task, state, action)
        world = tasks = Tasks.from_rows(names, states, actions, rows, next_state, probability, discount, origin)
        if names:
            world = dataclasses.replace(
                tasks, origin=origin.among(np.unique(task, return_index=True)[1][-len(names) :])
            )
        # One state with very many actions would pad all the others.
        if not (names or is_mostly_illegal(len(states), np.bincount(tasks.pairs.state).max(), len(state))):
            world = tasks[None]
    if not (is_unknown or is_logged):
        return world
    return dataclasses.replace(world, unknown=is_unknown, states=(SeenStates if is_logged else Labels)(world.states))


def _with_ends_emptied(table: Table, task: Positions) -> Table:
    """R writes the row of a terminal state with `NA` as its next state, and as any action."""
    state, reached = table.labels["state"], table.labels["next_state"]
    blanks = NO_VALUE.intersection(reached.texts).difference(state.texts)
    if not blanks:
        return table
    is_end = reached.where(text in blanks for text in reached.texts)
    if "action" in table:
        is_end &= ~table.labels["action"].where(text not in NO_VALUE for text in table.labels["action"].texts)
    else:
        is_end &= ~pd.DataFrame({"task": task, "state": state.codes}).duplicated(keep=False).to_numpy()
    emptied = {
        name: column._replace(codes=np.where(is_end, EMPTY, column.codes)).among(np.ones(len(task), bool))
        for name, column in table.labels.items()
        if name in ("action", "next_state")
    }
    return dataclasses.replace(table, labels=table.labels | emptied)


def _require_no_probabilities(table: Table) -> None:
    """Any column that is not read may be the probabilities under another name."""
    header, advice = table.header, "If the probabilities are unknown and to be inferred, remove that column"
    if "probability" in header.places:
        raise table.origin.error(f"the probability is missing in every row. {advice}")
    if header.nameless:
        raise table.origin.error(
            f"the column 'probability' is missing, and column {header.nameless[0] + 1} has values but no name. {advice}"
        )
    if header.unread:
        heading = next((one for one in header.unread if one.lower().startswith("p")), header.unread[0])
        raise table.origin.error(
            f"the column 'probability' is missing, and the column {heading!r} is not read. If it holds the "
            f"probabilities, pass {Rule('probability', (heading,))}. {advice}, or pass {Rule(heading, ())}"
        )


def _edges(
    table: Table, states: Labels, task: Positions, state: Positions, next_state: Positions
) -> tuple[Labels, Positions]:
    """The actions of an edge list, which are named after where they lead, and each row's."""

    def repeated(row: int) -> str:
        reached = "" if next_state[row] == EMPTY else f", next_state {states[next_state[row]]!r}"
        return f"state {states[state[row]]!r}{reached} is listed twice"

    table.refuse_repeats(((task + 1) * np.int64(len(states)) + state) * (len(states) + 1) + next_state, repeated)
    reached = np.unique(next_state[next_state != EMPTY])
    action = np.where(next_state == EMPTY, NO_ACTION, np.searchsorted(reached, next_state))
    return Labels(states[one] for one in reached), action


def _uniform(task: Positions, state: Positions, action: Positions, next_state: Positions) -> Float[np.ndarray, " n"]:
    """Even over each pair's distinct successors."""
    rows = pd.DataFrame({"task": task, "state": state, "action": action, "next_state": next_state})
    is_first = ~rows.duplicated()
    return (is_first / is_first.groupby([task, state, action]).transform("sum")).to_numpy(float)
