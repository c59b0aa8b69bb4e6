"""Refusals of tasks that the files do not name alike, whose rows would otherwise apply to nothing."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.spellings import ambiguous, lookalike_pairs
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import Positions, TaskTable
from jbirl.mdp.tasks import Tasks


def require_named_alike(given: MDP | Tasks, tasks: Tasks, used: Positions, reward: Any) -> None:
    tables = [table for table in (reward, tasks.layout) if isinstance(table, TaskTable)]
    if isinstance(given, Tasks):
        require_used_tasks(given, tasks, used, tables)
    for table in tables:
        require_known_tasks(tasks, table)


def require_alike_throughout(demos: Any, preferences: Any, evidence: tuple[Any, ...]) -> None:
    """Refuse a subject or a task that one kind of data spells almost as another does."""
    sources = []
    if demos is not None:
        tasks = demos.mdp.names if isinstance(demos.mdp, Tasks) else ()
        sources.append(("demonstrations", {"subject": demos.table.subject_labels, "task": tasks}))
    if preferences is not None:
        sources.append(("preferences", {"subject": preferences.subjects, "task": preferences.tasks}))
    sources += [(one.name, {kind: one.labels(kind) for kind in ("subject", "task")}) for one in evidence]
    for (first, known), (later, own) in itertools.combinations(sources, 2):
        for kind, labels in own.items():
            for label, twin in lookalike_pairs(labels, known[kind], kind).items():
                raise InputError(f"{later} and {first}: {ambiguous(kind, label, twin)}")


def require_worlds(tasks: Tasks, evidence: tuple[Any, ...]) -> None:
    """Without shared rows, a task that the transitions do not name has no world for its evidence to be in."""
    for one in () if tasks.n_shared else evidence:
        known = Labels(tasks.names[task] for task in np.unique(tasks.pairs.task))
        for name in (name for name in one.labels("task") if known.find(name) < 0):
            raise InputError(f"{one.name}: {known.unknown(name, 'task')}, which has no world")


def require_known_tasks(tasks: Tasks, table: TaskTable) -> None:
    """Of a table that was read from a file. Where goals make the tasks, any state may yet become one."""
    if table.origin.rows is None:
        return
    known = tasks.states if tasks.by_goal else tasks.names
    is_stray = np.array([*(known.find(name) < 0 for name in table.tasks), False])
    table.origin.refuse(is_stray[table.task], lambda row: _stray(table.tasks[table.task[row]], tasks))


def require_spelt_alike(tasks: Tasks, table: TaskTable) -> None:
    twins = lookalike_pairs((name for name in table.tasks if tasks.names.find(name) < 0), tasks.names, "task")
    is_twin = np.array([*(name in twins for name in table.tasks), False])
    table.origin.refuse(is_twin[table.task], lambda row: _stray(table.tasks[table.task[row]], tasks))


def require_used_tasks(given: Tasks, tasks: Tasks, used: Positions, tables: list[TaskTable]) -> None:
    """A task that only the transitions name may be one that is `used` under another name, with no rows of its own."""
    if given.origin is None or not len(plain := used[~tasks.has_own_rows(used)]):
        return
    named = Labels([*(tasks.names[one] for one in used), *(name for table in tables for name in table.tasks)])
    for task in np.flatnonzero(given.has_own_rows(np.arange(len(given)))):
        if named.find(name := given.names[task]) < 0:
            raise given.origin.error(
                f"nothing else names the task {name!r}, and the evidence has the task {tasks.names[plain[0]]!r}, "
                "which has no rows here. If they are one, name them alike; if not, remove its rows, or name it in "
                "the features or the layout too",
                task,
            )


def _stray(name: str, tasks: Tasks) -> str:
    if twin := lookalike_pairs([name], tasks.names, "task").get(name):
        return ambiguous("task", name, twin)
    known = ", ".join(map(repr, tasks.names[:6])) + ", ..." * (len(tasks) > 6) if tasks.are_named else "none"
    return f"this row is for the task {name!r}, which neither the transitions nor the evidence name (they name {known})"
