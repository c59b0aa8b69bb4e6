"""Preferences and their segments from tables."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd

from jbirl.core import limits
from jbirl.data.history import remembering_segments
from jbirl.data.preferences import Preferences, Segments, checked_judgements
from jbirl.data.task_demonstrations import goals_as_tasks
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Columns, Renamed
from jbirl.io.demonstrations import first_step_of, goals_of, is_by_goal, log_in_world
from jbirl.io.kept import Keep, Kinds, keeping, kept_column, kinds_of
from jbirl.io.log import Log
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import PREFERENCES, SEGMENTS
from jbirl.io.skips import Skips
from jbirl.io.tables import EMPTY, Table, refuse_any
from jbirl.mdp.history import without_history
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Tasks

# Which columns of a preference settle its label, in the order in which they are tried.
SETTLED_BY: tuple[list[str], ...] = ([], ["task"], ["subject"], ["task", "subject"])


def read_preferences(
    preferences: Source | None,
    segments: Source,
    mdp: MDP | Tasks,
    *,
    columns: Renamed = None,
    keep: Keep = (),
    skip_invalid: bool = False,
) -> Preferences:
    """From `better, worse` and optionally `tie, subject, count, task`. They name episodes among the `segments`.

    Those are in the format of demonstrations, and an episode's rows are consecutive steps. Where tasks are goals, a
    segment's is the one that its `task` names, or else the state that it ends at. With None for the `preferences`,
    the segments are yet to be judged. With `skip_invalid`, the preferences that would be refused are listed in the
    result's `skipped` instead. `keep` names other columns of the preferences, as for `read_demonstrations`.
    """
    columns, skips, wide, mdp = Columns.of(columns), Skips(skip_invalid), mdp, without_history(mdp)
    with explaining_clashes(segments, SEGMENTS, limits.MAX_DECISIONS, columns):
        log, world, task = _placed(read_table(segments, SEGMENTS, limits.MAX_DECISIONS, columns, mdp), mdp)
        has_times = mdp.horizon is not None and "step" in log.table
        first = first_step_of(log.times(0)) if has_times else None
        visits, rows = _visits(log, task, first)
        pool = Preferences.from_positions(world, visits, rows[:0], rows[:0], segments_origin=log.origin.among(rows))
        pool = remembering_segments(dataclasses.replace(pool, first_step=first), wide)
    if preferences is None:
        return pool
    schema = keeping(PREFERENCES, kinds := kinds_of(keep))
    with explaining_clashes(preferences, schema, limits.MAX_DECISIONS, columns):
        table = read_table(preferences, schema, limits.MAX_DECISIONS, columns, on_fault=skips.take)
        if not len(table.rows):
            skips.require_some(np.zeros(0, bool), "judgement")
            raise table.origin.error("there are no preferences")
        judged = skips.until_sound(lambda: _judged(pool, table, log, kinds, skips))
    return dataclasses.replace(judged, skipped=skips.report(table)) if skip_invalid else judged


def _judged(pool: Preferences, whole: Table, log: Log, kinds: Kinds, skips: Skips) -> Preferences:
    skips.require_some(kept := ~skips.has(whole.rows), "judgement")
    table = whole if kept.all() else whole.among(kept)
    subjects, (subject,) = table.define("subject") if "subject" in table else (None, [None])
    better, worse = (_named_segments(table, side, log) for side in ("better", "worse"))
    tie, count = table.numbers.get("tie"), table.numbers.get("count")
    tie = None if tie is None else np.where(np.isnan(tie), 0, tie)
    judged, who = checked_judgements(pool.segments.labels, better, worse, tie, count, subject, subjects, table.origin)
    counts = np.ones(len(better), bool) if count is None else count > 0
    others = {name: kept_column(table, name, kind, counts, refuse_any)[counts] for name, kind in kinds.items()}
    return dataclasses.replace(pool, judged=judged, subjects=who, columns=others)


def _placed(table: Table, mdp: MDP | Tasks) -> tuple[Log, MDP | Tasks, Positions]:
    """The rows in order, the world with their tasks, and each row's."""
    if not len(table.rows):
        raise table.origin.error("there are no segments")
    by_goal = is_by_goal(None, mdp)
    log, tasks, task = log_in_world(table, mdp, by_goal, Skips(), consecutive=True)
    if by_goal and "task" in table:
        goals = dataclasses.replace(table, labels={"goal": table.labels["task"]}).positions("goal", mdp.states)
        tasks, task = goals_as_tasks(Tasks.of(mdp), goals[log.order])
    elif by_goal:
        tasks, task = goals_of(log, mdp, Skips())
    return log, mdp if tasks is None else tasks, task


def _visits(log: Log, task: Positions, first_step: float | None) -> tuple[Segments, Positions]:
    """And their positions in the log."""
    table, is_first = log.table, np.diff(log.episode, prepend=-1) > 0
    labels = [table.label("episode", row) for row in log.order[is_first]]
    log.origin.refuse(
        log.decided & (log.next_state == EMPTY) & ~np.roll(is_first, -1),
        lambda row: f"segment {labels[log.episode[row]]!r} has no row for the step after this one",
    )
    time = np.zeros(len(task)) if first_step is None else log.times(first_step)
    # One row at a terminal state is a visit, and any more are padding.
    rows = np.flatnonzero(log.decided | is_first | np.roll(log.decided, 1))
    cause = "with a horizon, steps must be whole numbers that count the decisions"
    log.origin.refuse(is_first & (time != np.round(time)), cause)
    parts = log.episode, task, log.state, log.action, np.where(log.decided, log.next_state, EMPTY), np.nan_to_num(time)
    return Segments(labels, *(part[rows].astype(np.int32) for part in parts)), rows


def _named_segments(table: Table, side: str, log: Log) -> Positions:
    """Each preference's `better` or `worse`, as a position among the segments."""
    first = log.order[np.diff(log.episode, prepend=-1) > 0]
    table.refuse(table.labels[side].codes == EMPTY, f"the {side} segment is missing")
    labels, (label,) = log.table.define("episode")
    wanted, is_unknown = table.find(side, labels)
    table.refuse(is_unknown, lambda row: labels.unknown(table.label(side, row), "segment"))
    segments, asked = pd.DataFrame({"label": label[first]}), pd.DataFrame({"label": wanted})
    for name in ("task", "subject"):
        if name in table and name in log.table:
            known, (own,) = log.table.define(name)
            segments[name], asked[name] = own[first], table.find(name, known)[0]
    found = np.full(len(asked), EMPTY)
    for names in SETTLED_BY:
        if set(keys := ["label", *names]) <= set(asked):
            single = segments.reset_index().drop_duplicates(keys, keep=False)
            matches = asked[keys].merge(single, "left", keys)["index"].fillna(EMPTY).to_numpy(int)
            found = np.where(found == EMPTY, matches, found)

    def ambiguous(row: int) -> str:
        alike = first[label[first] == wanted[row]]
        kinds = [
            name for name in ("task", "subject") if name in log.table and np.ptp(log.table.labels[name].codes[alike])
        ]
        advice = f"name the {' and '.join(kinds)} of one in this row, or " if kinds else ""
        return (
            f"the segment {table.label(side, row)!r} is ambiguous, since {len(alike):,} in {log.table.name} have that "
            f"label; {advice}give each its own label"
        )

    table.refuse(found == EMPTY, ambiguous)
    return found
