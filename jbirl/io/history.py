"""Tables that are keyed by `previous_state` or `previous_action` too."""

from __future__ import annotations

import dataclasses
from typing import Any

from jbirl.io.seen import shown_by_log, with_free_end
from jbirl.io.tables import EMPTY, LabelColumn, Table
from jbirl.io.task_readers import task_table
from jbirl.mdp.history import Copies, for_every_copy, own_states, with_history, without_history
from jbirl.mdp.mdp import MDP
from jbirl.mdp.states import PREVIOUS, history_of
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import Tasks


def keyed_rows(table: Table, world: MDP | Tasks) -> TaskTable:
    """Features or rewards. If the table or the world has a history, they are over the wider world's states."""
    wide: Any = world
    for column in filter(table.__contains__, PREVIOUS):
        wide = with_history(wide, column)
    table = shown_by_log(table, without_history(world))
    if history_of(wide.states) is None:
        return with_free_end(task_table(table, world), world)
    rows = task_table(at_copies(table, wide), wide)
    if rows.state.min() >= len(own_states(wide.states)[0]):
        raise table.origin.error(
            f"every row has a {history_of(wide.states)}, so none holds at an episode's first decision; add rows with "
            "that cell empty"
        )
    return for_every_copy(with_free_end(rows, wide), wide)


def at_copies(table: Table, wide: MDP | Tasks) -> Table:
    """With each row at the copy of its state that it is for. One with nothing before it stays at the user's own."""
    copies, (states, _) = Copies.of(wide), own_states(wide.states)
    if (column := copies.column) not in table:
        return table
    labels = states if column == "previous_state" else wide.action_names
    state, previous = table.positions("state", states), table.positions(column, labels, allow_empty=True)
    copy = copies.find(state, previous)
    table.refuse(
        copy == EMPTY, lambda row: f"the {column} {labels[previous[row]]!r} cannot lead to state {states[state[row]]!r}"
    )
    return dataclasses.replace(table, labels=table.labels | {"state": LabelColumn([*wide.states], copy)})
