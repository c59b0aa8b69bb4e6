"""The columns that make tasks, and the goals that do."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Int

from jbirl.core import limits
from jbirl.core.errors import Origin
from jbirl.core.labels import Labels
from jbirl.core.spellings import ambiguous, lookalike_pairs
from jbirl.data.episodes import END
from jbirl.data.task_demonstrations import goals_as_tasks
from jbirl.io.tables import EMPTY, Table
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import SHARED, Positions, TaskTable
from jbirl.mdp.tasks import Tasks


def task_column(table: Table) -> tuple[Labels, Positions]:
    """The tasks that the table names, and each row's, or −1 for every task."""
    if "task" not in table:
        return Labels(), np.full(len(table.rows), SHARED, np.int32)
    limits.require_within(len(table.labels["task"].texts), limits.MAX_TASKS, "tasks", table.name)
    names, (task,) = table.define("task", allow_empty=("task",))
    return names, task


def task_table(table: Table, world: MDP | Tasks) -> TaskTable:
    if not len(table.rows):
        raise table.origin.error("there are no rows under the header")
    actions = world.action_names
    keys = {"state": world.states, "action": actions, "next_state": world.states}
    positions = {name: table.positions(name, labels) for name, labels in keys.items() if name in table}
    names, task = task_column(table)
    values = np.column_stack(list(table.numbers.values()))
    rows = TaskTable(
        Labels(table.numbers), values, names, world.states, actions, task, **positions, origin=table.origin
    )

    def repeated(row: int) -> str:
        place = rows.describe_place(**{name: column[row] for name, column in positions.items()})
        return f"{place} is listed twice" + (f" in task {names[task[row]]!r}" if task[row] != SHARED else "")

    table.refuse(rows.repeats(), repeated)
    return rows


def tasks_of_rows(table: Table, world: MDP | Tasks) -> tuple[Tasks, Positions]:
    """The world with every task that these demonstrations name, and each row's."""
    tasks, (names, task) = Tasks.of(world), task_column(table)
    if "task" not in table and len(tasks) > 1:
        others = ", ".join(map(repr, table.header.headings[:12]))
        raise table.origin.error(f"the column 'task' is missing, and there are {len(tasks):,} tasks (found {others})")
    if "task" not in table:
        return tasks, 0 * task
    table.refuse(task == SHARED, "the task is missing")
    new = Labels(np.array(names, object)[np.logical_not(table.are_among(names, tasks.names))])
    if twins := lookalike_pairs(new, tasks.names, "task"):
        is_twin = np.array([name in twins for name in names])[task]
        table.refuse(is_twin, lambda row: ambiguous("task", names[task[row]], twins[names[task[row]]]))
    tasks = tasks.with_names(new)
    return tasks, table.positions("task", tasks.names)


def tasks_of_goals(
    world: MDP | Tasks, episode: Positions, moves: Int[np.ndarray, "3 rows"], origin: Origin
) -> tuple[Tasks, Positions]:
    """The world with a task for each state that an episode ends at, and each row's.

    `moves` are the state, action and next state of the rows, episode by episode. An episode may end on a bare state.
    """
    tasks, last = Tasks.of(world), np.flatnonzero(np.diff(episode, append=-1))
    state, action, next_state = moves[:, last]
    pair = tasks.pair_of(0 * state + SHARED, state, action)
    owner, outcome = tasks.outcomes_of(pair)
    is_certain = np.bincount(owner, minlength=len(pair)) == 1
    goal: Any = np.where((action == EMPTY) & (next_state == EMPTY), state, next_state)
    known = is_certain[owner] & (goal[owner] == EMPTY)
    goal[owner[known]] = tasks.outcomes.next_state[outcome[known]]

    def unknown(at: int) -> str:
        move = f"action {tasks.actions[action[at]]!r} at state {tasks.states[state[at]]!r}"
        leads = "may lead to several states" if goal[at] == EMPTY else "is never seen to lead anywhere"
        cause = "is illegal" if pair[at] < 0 else f"{leads}; end the episode with the one it reached"
        return f"the episode's goal is unknown, since its last {move} {cause}"

    origin.among(last).refuse((goal == EMPTY) | ((goal == tasks.states.find(END)) & (next_state == EMPTY)), unknown)

    tasks, task = goals_as_tasks(tasks, goal)
    return tasks, np.repeat(task, np.diff(last, prepend=-1))


def require_goals_as_tasks(table: Table, tasks: Tasks, task: Positions) -> None:
    if "task" not in table:
        return
    are_known = all(table.are_among(table.labels["task"].texts, tasks.names))
    if not are_known or (table.positions("task", tasks.names) != task).any():
        raise table.origin.error("goals make the tasks, so the column 'task' must name them or be left out")
