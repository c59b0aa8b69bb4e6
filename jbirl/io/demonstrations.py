"""Demonstrations from a table."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import numpy as np

from jbirl import limits
from jbirl.errors import InputError, Origin
from jbirl.io import cells
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Renamed
from jbirl.io.log import Flags, Log, read_log
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import DEMONSTRATIONS
from jbirl.io.skips import Skips
from jbirl.io.tables import EMPTY, Table, twins
from jbirl.io.task_readers import require_goals_as_tasks, tasks_of_goals, tasks_of_rows
from jbirl.labels import Labels
from jbirl.mdp.mdp import MDP
from jbirl.model.demonstrations import Demonstrations
from jbirl.tasks.demonstrations import TaskDemonstrations
from jbirl.tasks.glued import Glued
from jbirl.tasks.table import SHARED, Positions
from jbirl.tasks.tasks import Tasks

Goal = Literal["last"] | None


def read_demonstrations(
    source: Source, mdp: MDP | Tasks, *, goal: Goal = None, columns: Renamed = None, skip_invalid: bool = False
) -> Any:
    """From `state, action` and optionally `subject, task, episode, next_state`, and `step` or `count`.

    An episode may end on a bare state. A decision may lack its action, if its next state is known. With
    `goal="last"`, each state that an episode ends at makes a task, in which it is terminal. Where there are tasks, the
    result's `mdp` has them all. With `skip_invalid`, rows that would be refused are listed in its `skipped` instead.
    """
    by_goal, skips = is_by_goal(goal, mdp), Skips(skip_invalid)
    with explaining_clashes(source, DEMONSTRATIONS, limits.MAX_DECISIONS, columns) as renamed:
        return demonstrations_of(
            read_table(source, DEMONSTRATIONS, limits.MAX_DECISIONS, renamed, mdp, skips.take), mdp, by_goal, skips
        )


def is_by_goal(goal: Goal, mdp: MDP | Tasks | None = None) -> bool:
    if goal not in (None, "last"):
        raise InputError(f"the goal must be 'last' or None, got {goal!r}")
    return goal is not None or (isinstance(mdp, Tasks) and mdp.by_goal)


def log_in_world(
    table: Table, mdp: MDP | Tasks, by_goal: bool, skips: Skips, *, consecutive: bool
) -> tuple[Log, Tasks | None, Positions]:
    """And the world with the tasks that the rows name, unless it is a single one, and each row's."""
    has_tasks = by_goal or isinstance(mdp, Tasks) or mdp.packing is not None or "task" in table
    world = Tasks.of(mdp) if has_tasks else None

    def tasks_of(rows: Table) -> tuple[Tasks | None, Positions]:
        is_shared = world is None or by_goal
        return (world, np.full(len(rows.rows), SHARED, np.int32)) if is_shared else tasks_of_rows(rows, world or mdp)

    def is_terminal(rows: Table, state: Positions) -> Flags:
        tasks, task = tasks_of(rows)
        return mdp.terminal[state] if tasks is None else tasks.is_terminal(task, state) & tasks.has(task, state)

    log = read_log(table, mdp.states, mdp.action_names, is_terminal, skips, consecutive=consecutive)
    tasks, task = tasks_of(log.table)
    return log, tasks, task[log.order]


def demonstrations_of(
    table: Table, mdp: MDP | Tasks, by_goal: bool, skips: Skips
) -> Demonstrations | TaskDemonstrations:
    # Moves are the evidence for unknown probabilities, so there an episode's order is enough to show them.
    log, tasks, task = log_in_world(table, mdp, by_goal, skips, consecutive=mdp.unknown)
    if len(log.order) and not log.decided.any():
        skips.require_some(log.decided)
        raise table.origin.error("no row has an action or a next state")
    subjects, (subject,) = log.table.define("subject") if "subject" in table else (None, [None])
    if subjects is not None and (alike := twins(list(map(cells.loose_spelling, subjects)))):
        first, other = alike[0][:2]
        table.origin.warn(f"the subject {subjects[other]!r} is taken to differ from {subjects[first]!r}")
    if by_goal:
        tasks, task = skips.until_sound(lambda: goals_of(log, mdp, skips))
    columns = {"task": task, "state": log.state, "action": log.action, "next_state": log.next_state}
    columns |= {"episode": log.episode, "row": log.rows}
    for name, values in (("subject", subject), ("count", log.table.numbers.get("count"))):
        if values is not None:
            columns[name] = values[log.order]
    if mdp.horizon is not None:
        columns["time"] = _times(log, table, skips)
    if skips.allowed and ("episode" in table or "step" in table) and "count" not in table:
        columns["after_hole"] = log.after_hole
    if not log.decided.all():
        columns = {name: values[log.decided] for name, values in columns.items()}
    source, as_read = table.name, table if skips.allowed else None
    # Checking the decisions is the peak of memory.
    del table, log, task, subject

    def attempt() -> Demonstrations | TaskDemonstrations:
        kept = ~skips.has(columns["row"])
        skips.require_some(kept)
        rows: dict[str, Any] = {name: values[kept] if skips.faults else values for name, values in columns.items()}
        origin, task = Origin(source, rows.pop("row")), rows.pop("task")
        if "after_hole" in rows:
            # What follows a skipped row starts afresh, so that no habit carries across it.
            rows["episode"] = rows["episode"] + np.cumsum(rows.pop("after_hole") | np.roll(~kept, 1)[kept])
        if tasks is None:
            assert isinstance(mdp, MDP)
            return Demonstrations.from_positions(mdp, **rows, subjects=subjects, origin=origin)
        world, task = _without_idle_tasks(mdp, tasks, task) if skips.faults else (tasks, task)
        demos = TaskDemonstrations.from_positions(world, task, **rows, subjects=subjects, origin=origin)
        return demos.on(Glued.itself(mdp)) if isinstance(mdp, MDP) and not world.are_named else demos

    demos = skips.until_sound(attempt)
    return demos if as_read is None else dataclasses.replace(demos, skipped=skips.report(as_read))


def goals_of(log: Log, mdp: MDP | Tasks, skips: Skips) -> tuple[Tasks, Positions]:
    """The world with a task for each state that an episode ends at, and each row's."""
    last = np.flatnonzero(np.diff(log.episode, append=-1))
    is_lost = (log.before_hole[last] | (skips.has(log.rows[last]) & (log.next_state[last] == EMPTY)))[log.episode]
    skips.take(log.origin.fault(is_lost, "the episode's goal is unknown, since what may be its last row is skipped"))
    skips.require_some(~is_lost)
    rows, task = np.flatnonzero(~is_lost), np.full(len(is_lost), SHARED)
    moves = np.stack([log.state, log.action, log.next_state])[:, rows]
    tasks, task[rows] = tasks_of_goals(mdp, log.episode[rows], moves, log.origin.among(rows))
    is_known = np.zeros(len(is_lost), bool)
    is_known[log.order[rows]] = True
    in_file_order = task[rows[np.argsort(log.order[rows])]]
    require_goals_as_tasks(log.table.among(is_known) if is_lost.any() else log.table, tasks, in_file_order)
    return tasks, task


def _times(log: Log, whole: Table, skips: Skips) -> np.ndarray:
    """Skipped rows count too, so that the others keep their times."""
    if "step" in whole:
        return log.times(np.nanmin(whole.numbers["step"], initial=np.inf))
    if log.after_hole.any():
        is_late = np.maximum.accumulate(np.where(log.after_hole, log.episode, -1)) == log.episode
        cause = "the decision's time is unknown, since a skipped row before it may be of its episode"
        skips.take(log.origin.fault(is_late & log.decided, cause))
    return log.times(0)


def _without_idle_tasks(mdp: MDP | Tasks, tasks: Tasks, task: Positions) -> tuple[Tasks, Positions]:
    """A task that only skipped rows name, such as a misspelt one, is not added to the world."""
    if tasks.by_goal or not tasks.are_named:
        return tasks, task
    used, which = np.unique(task, return_inverse=True)
    fewer = Tasks.of(mdp).with_names(Labels(tasks.names[one] for one in used))
    return fewer, np.array([fewer.names.find(tasks.names[one]) for one in used])[which]
