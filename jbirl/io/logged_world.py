"""The world that a log shows, where there is no table of transitions."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbirl import limits
from jbirl.errors import InputError, Origin
from jbirl.io import cells
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Columns, Renamed
from jbirl.io.demonstrations import Goal, demonstrations_of, is_by_goal
from jbirl.io.log import Flags, read_log
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import DEMONSTRATIONS, SEGMENTS, TRANSITIONS
from jbirl.io.seen import END
from jbirl.io.skips import Skips
from jbirl.io.tables import EMPTY, Table, in_order
from jbirl.io.worlds import world_of
from jbirl.labels import Labels, counted
from jbirl.mdp.mdp import check_discount
from jbirl.model.demonstrations import whole_counts
from jbirl.tasks.table import Positions

PLACE, PAIR, MOVE = ["task", "state"], ["task", "state", "action"], ["task", "state", "action", "next_state"]
FEW, STATES_NAMED = 5, 20


class LoggedWorld(NamedTuple):
    mdp: Any
    """An `MDP`, or `Tasks` if the log names any."""
    demos: Any
    """The log's own decisions in that world, or None if there were only segments."""
    table: pd.DataFrame
    """`[task,] state, [action,] next_state, moves_seen`, from which `read_mdp` makes the same world."""


def read_world_of_log(
    source: Source | None,
    discount: float,
    *,
    segments: Source | None = None,
    horizon: int | None = None,
    goal: Goal = None,
    columns: Renamed = None,
    skip_invalid: bool = False,
) -> LoggedWorld:
    """The pairs and successors that demonstrations and any `segments` show, with unknown probabilities.

    A state that is never left is terminal, and a pair that is never seen to lead anywhere leads to the terminal state
    `(end)`. Without actions the world is an edge list. An `InputWarning` says how much rests on how little data.
    """
    check_discount(discount)
    by_goal, skips, columns = is_by_goal(goal), Skips(skip_invalid), Columns.of(columns)
    logs: list[tuple[Table, Skips]] = []
    with contextlib.ExitStack() as stack:
        # A log that also serves as the segments shows each move only once.
        if segments is not None and not _are_one(segments, source):
            # `read_preferences` gives the notes on this file.
            with warnings.catch_warnings(action="ignore"):
                logs.append((read_table(segments, SEGMENTS, limits.MAX_DECISIONS, columns), Skips()))
        if source is not None:
            stack.enter_context(explaining_clashes(source, DEMONSTRATIONS, limits.MAX_DECISIONS, columns))
            table = read_table(source, DEMONSTRATIONS, limits.MAX_DECISIONS, columns, on_fault=skips.take)
            if "count" in table:
                table = table.among(table.numbers["count"] != 0)
            logs.insert(0, (table, skips.copy()))
        if not logs:
            raise InputError("a world needs transitions, or else demonstrations or segments that show them")
        origin = Origin(" and ".join(dict.fromkeys(log.name for log, _ in logs)))
        labels = _labels([log for log, _ in logs], by_goal)
        with warnings.catch_warnings(action="ignore"):
            visits = pd.concat([_visits(log, labels, skipped) for log, skipped in logs])
        moves = _moves(visits, labels, origin)
        frame = _named(moves, labels)
        rows = read_table(frame, TRANSITIONS, limits.MAX_TRANSITIONS, Columns())
        rows = dataclasses.replace(rows, name=origin.name, rows=moves["row"].to_numpy())
        mdp = world_of(rows, discount).with_horizon(horizon)
        demos = None if source is None else demonstrations_of(table, mdp, by_goal, skips)
    _say_what_it_rests_on(moves, labels, origin)
    return LoggedWorld(mdp, demos, frame)


def _are_one(first: Source, other: Source | None) -> bool:
    if isinstance(first, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return os.path.realpath(first) == os.path.realpath(other)
    return first is other


def _labels(logs: list[Table], by_goal: bool) -> dict[str, Labels]:
    def shown(*names: str) -> Labels:
        texts = (
            text
            for name in names
            for log in logs
            for text in (log.labels[name].texts if name in log else ())
            if text not in cells.DITTO_MARKS and (name in ("task", "state") or text not in cells.NO_VALUE)
        )
        return in_order((cells.plain_spelling(text), text) for text in texts)[0]

    states = shown("state", "next_state")
    if blanks := sorted(cells.NO_VALUE.intersection(states)):
        Origin(logs[0].name).warn(f"{blanks[0]!r} is taken to be a state; if it means that one is missing, clear it")
    states = Labels(dict.fromkeys([*states, END]))
    return {
        "task": Labels() if by_goal else shown("task"),
        "state": states,
        "action": shown("action"),
        "next_state": states,
    }


def _visits(table: Table, labels: dict[str, Labels], skips: Skips) -> pd.DataFrame:
    """Each distinct `MOVE`, which for a bare state has neither action nor next state, its `count` and first `row`."""
    states, actions, has_tasks = labels["state"], labels["action"], bool(labels["task"]) and "task" in table
    # Until the world is known, rows may pad an episode at any state where no action is ever taken.
    may_pad = np.full(len(states), bool(actions))
    if "action" in table:
        may_pad[table.find("state", states)[0][table.find("action", actions)[0] != EMPTY]] = False

    def is_terminal(rows: Table, state: Positions) -> Flags:
        if has_tasks:
            rows.positions("task", labels["task"])
        return may_pad[state]

    log = read_log(table, states, actions, is_terminal, skips, consecutive=True)
    count = log.table.numbers["count"][log.order] if "count" in table else np.ones(len(log.order))

    def sound_rows() -> Positions:
        kept = np.flatnonzero(~skips.has(log.rows))
        whole_counts(count[kept], log.origin.among(kept))
        return kept

    task = log.table.positions("task", labels["task"])[log.order] if has_tasks else 0 * log.state + EMPTY
    next_state = np.where(log.decided, log.next_state, EMPTY)
    rows = pd.DataFrame(dict(zip(MOVE, (task, log.state, log.action, next_state), strict=True)))
    rows = rows.assign(count=count, row=log.rows).iloc[skips.until_sound(sound_rows)]
    return rows.groupby(MOVE, as_index=False).agg({"count": "sum", "row": "min"})


def _moves(visits: pd.DataFrame, labels: dict[str, Labels], origin: Origin) -> pd.DataFrame:
    """The world's rows, sorted, with how often each was seen as its `count`, and its pair as `decisions`."""
    has_next = visits["next_state"] != EMPTY
    if labels["action"]:
        decisions = visits[visits["action"] != EMPTY]
    else:
        # Rows that stay for good at one state are padding at a terminal one.
        leaves = (has_next & (visits["next_state"] != visits["state"])).to_numpy()
        is_left = visits.assign(leaves=leaves).groupby(PLACE)["leaves"].transform("any")
        decisions = visits.assign(action=visits["next_state"])[(has_next & is_left).to_numpy()]
    if not (decisions["next_state"] != EMPTY).any():
        raise origin.error(
            "no move is observed, so the world cannot be inferred. Give the transitions, or show where decisions led "
            "with a column 'next_state', 'episode' or 'step' (whole steps must count 0, 1, 2, ...)"
        )
    decisions = decisions.groupby(MOVE, as_index=False).agg({"count": "sum", "row": "min"})
    by_pair, is_seen = decisions.groupby(PAIR), decisions["next_state"] != EMPTY
    moves = decisions.assign(
        next_state=decisions["next_state"].where(is_seen, labels["state"].find(END)),
        count=decisions["count"].where(is_seen, 0),
        decisions=by_pair["count"].transform("sum"),
    )[is_seen | (by_pair["next_state"].transform("max") == EMPTY)]
    # A state that no move starts or ends at, such as an episode of one row, needs a row of its own.
    named = pd.concat([moves[PLACE], moves[["task", "next_state"]].set_axis(PLACE, axis=1)])
    alone = visits[~pd.MultiIndex.from_frame(visits[PLACE]).isin(pd.MultiIndex.from_frame(named))].drop_duplicates(
        PLACE
    )
    alone = alone.assign(action=EMPTY, next_state=EMPTY, count=0, decisions=0)
    return pd.concat([moves, alone]).sort_values(MOVE, ignore_index=True)


def _named(moves: pd.DataFrame, labels: dict[str, Labels]) -> pd.DataFrame:
    columns = {name: np.array([*labels[name], None], object)[moves[name]] for name in MOVE if labels[name]}
    return pd.DataFrame(columns).assign(moves_seen=moves["count"].astype(np.int64))


def _say_what_it_rests_on(rows: pd.DataFrame, labels: dict[str, Labels], origin: Origin) -> None:
    states, end = labels["state"], labels["state"].find(END)
    moves = rows[rows["action"] != EMPTY]
    pairs = moves.drop_duplicates(PAIR)
    seen, menus = pairs["decisions"], pairs.groupby(PLACE).size()
    pair, within = ("pair" if labels["action"] else "edge"), " in their tasks" * bool(labels["task"])
    origin.warn(
        f"with no transitions given, the world is what the log shows: {counted(len(pairs), f'legal {pair}')} at "
        f"{counted(len(menus), 'state')}{within}, from {counted(int(moves['count'].sum()), 'move')}. "
        f"{pair.capitalize()}s seen only once: {(seen == 1).sum():,}; fewer than {FEW} times: {(seen < FEW).sum():,}. "
        f"States with one legal action, where no choice is left to explain: {(menus == 1).sum():,}. An action that was "
        "never taken at a state is illegal there, and an outcome that was never seen is impossible. That can shift "
        "estimates a long way, and the intervals do not allow for it"
    )
    reached = rows.assign(state=rows["next_state"].where(rows["action"] != EMPTY, rows["state"]))
    arrivals = reached[reached["state"] != end].groupby(PLACE)["count"].sum()
    ends = arrivals[~arrivals.index.isin(menus.index)].reset_index().groupby("state")
    if len(terminal := ends.agg({"task": "size", "count": "sum"}).sort_values("count", ascending=False, kind="stable")):
        names = [
            repr(states[state]) + f" in {counted(tasks, 'task')}" * bool(labels["task"]) + f" ({int(count):,})"
            for state, tasks, count in terminal[:STATES_NAMED].itertuples()
        ]
        more = f", and {len(terminal) - len(names):,} more" * (len(terminal) > len(names))
        origin.warn(
            f"these states are never left, and so are terminal (with the number of arrivals): "
            f"{', '.join(names)}{more}. A log that was merely cut off makes false terminal states"
        )
    if len(cut := moves[(moves["next_state"] == end) & (moves["count"] == 0)]):
        first = f"action {labels['action'][cut['action'].iloc[0]]!r} at state {states[cut['state'].iloc[0]]!r}"
        origin.warn(
            f"the log never shows what follows {counted(len(cut), 'pair')}, such as {first}, so each leads to the "
            f"added terminal state {END!r}. That too is false where the log was merely cut off"
        )
