"""Demonstrations from a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.core import limits
from jbirl.core.errors import InputError, Origin, RowError
from jbirl.core.labels import Labels, counted
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.episodes import LastAction, check_last_action, is_bandit, with_last_moves
from jbirl.data.history import remembering
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Renamed, Rule
from jbirl.io.episodes import episodes_as_lived
from jbirl.io.kept import Keep, kept_column
from jbirl.io.log import Flags, Log, read_log
from jbirl.io.log_format import LogFormat
from jbirl.io.parsing import Source
from jbirl.io.skips import Skips
from jbirl.io.tables import EMPTY, Table
from jbirl.io.task_readers import require_goals_as_tasks, tasks_of_goals, tasks_of_rows
from jbirl.io.wide import Stage
from jbirl.mdp.glued import Glued
from jbirl.mdp.history import without_history
from jbirl.mdp.mdp import MDP
from jbirl.mdp.states import facts_of
from jbirl.mdp.task_table import SHARED, Positions
from jbirl.mdp.tasks import Tasks
from jbirl.model.agents.agent import Agent
from jbirl.problem import Problem

Goal = Literal["last"] | None


class Reading(NamedTuple):
    """What the file itself cannot say. See `read_demonstrations`."""

    by_goal: bool
    last_action: LastAction
    first_step: float | None
    expert: Agent | None
    form: LogFormat


def read_demonstrations(
    source: Source,
    mdp: MDP | Tasks,
    *,
    goal: Goal = None,
    last_action: LastAction = None,
    first_step: float | None = None,
    columns: Renamed = None,
    keep: Keep = (),
    missed: Any = (),
    reset: str | None = None,
    stages: Iterable[Stage] = (),
    path: str | None = None,
    path_separator: str = " ",
    skip_invalid: bool = False,
    expert: Agent | None = None,
) -> Any:
    """From `state, action` and optionally `subject, task, episode, next_state`, and `step` or `count`.

    An episode may end on a bare state. A decision may lack its action, if its next state is known. With
    `goal="last"`, each state that an episode ends at makes a task, which only that state ends. Where there are tasks,
    the result's `mdp` has them all. Where probabilities are unknown, `last_action` says whether an action that an
    episode stops on `"ends"` it, or the log was `"cut"` there. With a horizon, times count from `first_step`, by
    default the file's smallest. With `skip_invalid`, rows that would be refused are listed in the result's `skipped`
    instead, and so are decisions that a problem with this `expert` would refuse.

    Other columns are kept if the `expert` reads them, or `keep` names them. As a mapping, it says whether each is
    `"numeric"`, a `"factor"`, or a `"condition"`, which may be either but not codes such as 1, 2, 3. An action among
    `missed`, or for a learner an empty one, is no response: it is no decision, and ends its episode. Episodes' numbers
    may start again where the column `reset` changes, by default the expert's.

    With `stages`, such as `["action=choice1", "state=planet,action=choice2,points=reward"]`, a row is a trial, and each
    stage a decision. With `path`, a row is a trip, whose states that column lists between `path_separator`s.
    """
    check_last_action(last_action)
    layout: Any = {"keep": keep, "missed": missed, "reset": reset, "stages": stages}
    form = LogFormat.of(expert, may_be_bandit=is_bandit(mdp), path=path, path_separator=path_separator, **layout)
    reading, skips = Reading(is_by_goal(goal, mdp), last_action, first_step, expert, form), Skips(skip_invalid)
    with explaining_clashes(source, form.schema, limits.MAX_DECISIONS, columns) as renamed:
        own = without_history(mdp)
        return remembering(demonstrations_of(form.read(source, renamed, own, skips.take), own, reading, skips), mdp)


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

    # A goal comes from an episode's last row, and without steps a time from its first.
    is_whole = by_goal or (mdp.horizon is not None and "step" not in table)
    log = read_log(
        table, mdp.states, mdp.action_names, is_terminal, skips, consecutive=consecutive, whole_episodes=is_whole
    )
    _require_links_to_meet(log, mdp.states, skips)
    tasks, task = tasks_of(log.table)
    return log, tasks, task[log.order]


def _require_links_to_meet(log: Log, states: Labels, skips: Skips) -> None:
    if "from" not in (links := facts_of(states)):
        return
    ends, starts = links["to"][log.state], links["from"][log.next_state]

    def cause(row: int) -> str:
        return (
            f"links {states[log.state[row]]!r} and {states[log.next_state[row]]!r} do not meet: the first ends at node "
            f"{ends[row]!r}, and the second starts at {starts[row]!r}"
        )

    skips.take(log.origin.fault(log.decided & (np.minimum(log.state, log.next_state) >= 0) & (ends != starts), cause))


def demonstrations_of(
    table: Table, mdp: MDP | Tasks, reading: Reading, skips: Skips
) -> Demonstrations | TaskDemonstrations:
    # Where moves are evidence or are learnt from, an episode's order is enough to show them.
    form = reading.form
    log, tasks, task = log_in_world(table, mdp, reading.by_goal, skips, consecutive=mdp.unknown or form.is_of_learner)
    if len(log.order) and not log.decided.any():
        skips.require_some(log.decided)
        raise table.origin.error("no row has an action or a next state")
    subjects, (subject,) = log.table.define("subject") if "subject" in table else (None, [None])
    if reading.by_goal:
        tasks, task = skips.until_sound(lambda: goals_of(log, mdp, skips))
    if mdp.unknown:
        log = _with_last_moves(log, Tasks.of(mdp) if tasks is None else tasks, task, reading, skips)
    columns = {"task": task, "state": log.state, "action": log.action, "next_state": log.next_state}
    columns |= {"episode": log.episode, "row": log.rows}
    for name, values in (("subject", subject), ("count", log.table.numbers.get("count"))):
        if values is not None:
            columns[name] = values[log.order]
    if mdp.horizon is not None:
        columns["time"] = _times(log, skips)
    steps = (columns["time"], log.rows) if "time" in columns and "step" in table else None
    if skips.allowed and ("episode" in table or "step" in table) and "count" not in table:
        columns["after_hole"] = log.after_hole
    if log.missed.any():
        columns["after_miss"] = _after_misses(log)
    columns |= {f"kept {name}": values for name, values in _kept_columns(log, form, skips).items()}
    facts: dict[str, Any] = {}
    if "episode" in log.table:
        facts["episode_labels"] = Labels(map(str, log.table.labels["episode"].texts))
        columns["episode_label"] = log.table.labels["episode"].codes[log.order]
    if "step" in log.table and not log.table.step_is_time:
        columns["step"] = log.table.numbers["step"][log.order]
    columns["episode"], facts["is_ordered"] = episodes_as_lived(
        log.table, log.order, log.episode, columns.get("subject"), form.reset
    )
    if not log.decided.all() or (np.diff(columns["episode"]) < 0).any():
        lived = np.flatnonzero(log.decided)[np.argsort(columns["episode"][log.decided], kind="stable")]
        columns = {name: values[lived] for name, values in columns.items()}
    source, as_read = table.name, table if skips.allowed else None
    # Checking the decisions is the peak of memory.
    del table, log, task, subject

    def attempt() -> Demonstrations | TaskDemonstrations:
        kept = ~skips.has(columns["row"])
        skips.require_some(kept)
        rows: dict[str, Any] = {name: values[kept] if skips.faults else values for name, values in columns.items()}
        origin, task = Origin(source, rows.pop("row")), rows.pop("task")
        rows |= {"columns": {name: rows.pop(f"kept {name}") for name in form.kept}, **facts}
        if steps is not None:
            first = first_step_of(steps[0][~skips.has(steps[1])]) if reading.first_step is None else reading.first_step
            rows |= {"time": rows["time"] - first, "first_step": first}
        if "after_hole" in rows:
            # What follows a skipped row starts afresh, so that no habit carries across it.
            rows["episode"] = rows["episode"] + np.cumsum(rows.pop("after_hole") | np.roll(~kept, 1)[kept])
        if "after_miss" in rows:
            rows["episode"] = rows["episode"] + np.cumsum(rows.pop("after_miss"))
        if tasks is None:
            assert isinstance(mdp, MDP)
            return Demonstrations.from_positions(mdp, **rows, subjects=subjects, check_episodes=False, origin=origin)
        world, task = _without_idle_tasks(mdp, tasks, task) if skips.faults else (tasks, task)
        demos = TaskDemonstrations.from_positions(world, task, **rows, subjects=subjects, origin=origin)
        return demos.on(Glued.itself(mdp)) if isinstance(mdp, MDP) and not world.are_named else demos

    demos = skips.until_sound(lambda: _possible_for(reading.expert if skips.allowed else None, attempt()))
    return demos if as_read is None else dataclasses.replace(demos, skipped=skips.report(as_read))


def _after_misses(log: Log) -> Flags:
    """The rows that follow one with no response. Says how many of those there are."""
    follows = np.roll(log.missed, 1) & (np.diff(log.episode, prepend=-1) == 0)
    # The rest of an episode that was missed is often filled with the same code.
    misses = np.flatnonzero(log.missed & ~follows)
    log.origin.warn(
        f"{counted(len(misses), 'missed response')}, from here on. Each is no decision, and ends its episode",
        misses[np.argmin(log.rows[misses])],
    )
    return follows


def _kept_columns(log: Log, form: LogFormat, skips: Skips) -> dict[str, np.ndarray]:
    is_decision = np.zeros(len(log.order), bool)
    is_decision[log.order] = log.decided
    kept = {
        name: kept_column(log.table, name, kind, is_decision, skips.take)[log.order] for name, kind in form.kept.items()
    }
    for name in form.outcomes:
        is_stray = ~(log.decided | log.missed) & (np.nan_to_num(kept[name]) != 0)
        cause = (
            f"this row is no decision, yet has a value for {name!r}; put that in the row of the decision that paid it"
        )
        if fault := log.origin.fault(is_stray, cause):
            raise InputError(str(fault))
    return kept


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


def first_step_of(steps: Float[np.ndarray, " rows"]) -> float:
    """The smallest. Beside whole steps, one with a fraction is a fault of its own row."""
    whole = steps[steps == np.round(steps)]
    return float(np.nanmin(whole if len(whole) else steps)) if len(steps) else 0.0


def _with_last_moves(log: Log, tasks: Tasks, task: Positions, reading: Reading, skips: Skips) -> Log:
    is_sound = ~skips.has(log.rows)
    if log.has_order and (gaps := log.is_open & is_sound & (np.diff(log.episode, append=-1) == 0)).any():
        log.origin.warn(
            f"the steps have {counted(gaps.sum(), 'gap')}, as after this row, so where {gaps.sum():,} of the "
            f"{log.decided.sum():,} decisions led is not known. If no row is missing, as when steps are times, number "
            f"them 0, 1, 2, ..., or to use the rows' order pass {Rule('step', ())}",
            np.argmax(gaps),
        )
    if reading.by_goal:
        # The last action led to the goal.
        return log
    (stops, is_short), moves = log.stops(tasks.horizon), (task, log.state, log.action, log.next_state)
    next_state, fault = with_last_moves(tasks, moves, stops & is_sound, is_short, reading.last_action, log.origin)
    skips.take(fault)
    return log._replace(next_state=next_state)


def _possible_for(expert: Agent | None, demos: Any) -> Any:
    """`demos`, unless some are decisions that only a problem can tell to be impossible."""
    if expert is not None and (demos.mdp.discount == 1 or demos.mdp.dead_ends is not None):
        try:
            Problem(demos.mdp, demos, expert=expert, vary="none")
        except RowError:
            raise
        except InputError:
            # No row is at fault, and the rest of the user's problem may settle it.
            pass
    return demos


def _times(log: Log, skips: Skips) -> np.ndarray:
    """Steps as they stand. Without them skipped rows count too, so that the others keep their times."""
    if "step" in log.table:
        return log.times(0)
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
