"""The world that a log shows, where there is no table of transitions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jbirl.core import limits
from jbirl.core.errors import InputError, Origin
from jbirl.core.labels import Labels, counted
from jbirl.core.spellings import NO_VALUE, ambiguous, lookalikes
from jbirl.core.wording import either, option
from jbirl.data.demonstrations import whole_counts
from jbirl.data.episodes import BANDIT, END, LastAction, ask_about_last_actions, check_last_action
from jbirl.io import cells
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Columns, Renamed
from jbirl.io.demonstrations import Goal, Reading, demonstrations_of, is_by_goal
from jbirl.io.log import Flags, read_log
from jbirl.io.log_format import LogFormat
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import SEGMENTS, TRANSITIONS
from jbirl.io.skips import Skips
from jbirl.io.tables import EMPTY, Table, in_order
from jbirl.io.worlds import world_of
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.task_table import Positions
from jbirl.model.agents.agent import Agent

PLACE, PAIR, MOVE = ["task", "state"], ["task", "state", "action"], ["task", "state", "action", "next_state"]
FEW, STATES_NAMED = 5, 20
# Each is a parameter of the fit, with a thousand draws or more to store.
MAX_UNSEEN_MOVES = 1_000_000

Offered = Literal["seen", "all"] | None


class LoggedWorld(NamedTuple):
    mdp: Any
    """An `MDP`, or `Tasks` if the log names any."""
    demos: Any
    """The log's own decisions in that world, or None if there were only segments."""
    table: Any
    """`[task,] state, [action,] next_state, moves_seen`, which `read_mdp` reads as this world. None for a bandit."""


def read_world_of_log(
    source: Source | None,
    discount: float | None = None,
    *,
    segments: Source | None = None,
    horizon: int | None = None,
    goal: Goal = None,
    last_action: LastAction = None,
    offered: Offered = None,
    columns: Renamed = None,
    skip_invalid: bool = False,
    expert: Agent | None = None,
    **layout: Any,
) -> LoggedWorld:
    """The pairs and successors that demonstrations and any `segments` show, with unknown probabilities.

    A state that is never left is terminal, and a pair that is never seen to lead anywhere leads to the terminal state
    `(end)`. Without actions the world is an edge list. An `InputWarning` says how much rests on how little data.
    Where a state lacks an action that others have, `offered` says whether only those `"seen"` were on offer there, or
    `"all"`, under which an untaken pair may lead to any state. The other arguments are those of `read_demonstrations`.

    A log with no `state` is of a bandit, if the `expert` is no planner or no `discount` is given: there is one state,
    with the actions that anyone took, and each decision is an episode. A learner's episodes that all have one row
    likewise end there, and need no discount.
    """
    if discount is not None:
        check_discount(discount)
    check_last_action(last_action)
    if offered not in (None, "seen", "all"):
        raise InputError(f"the actions offered must be 'seen', 'all' or None, got {offered!r}")
    if goal is not None and last_action == "ends":
        raise InputError(
            f"with {option('goal', 'last')} an episode ends at its goal, not by {option('last_action', 'ends')}"
        )
    by_goal, skips, columns = is_by_goal(goal), Skips(skip_invalid), Columns.of(columns)
    logs: list[tuple[Table, Skips]] = []
    may_be_bandit = segments is None and (discount is None or not (expert is None or expert.is_planner))
    form = LogFormat.of(expert, may_be_bandit=may_be_bandit, **layout)
    with contextlib.ExitStack() as stack:
        # A log that also serves as the segments shows each move only once.
        if segments is not None and not _are_one(segments, source):
            # `read_preferences` gives the notes on this file.
            with warnings.catch_warnings(action="ignore"):
                logs.append((read_table(segments, SEGMENTS, limits.MAX_DECISIONS, columns), Skips()))
        if source is not None:
            stack.enter_context(explaining_clashes(source, form.schema, limits.MAX_DECISIONS, columns))
            table = form.read(source, columns, None, skips.take)
            if "count" in table:
                table = table.among(table.numbers["count"] != 0)
            logs.insert(0, (table, skips.copy()))
        if not logs:
            raise InputError("a world needs transitions, or else demonstrations or segments that show them")
        origin = Origin(" and ".join(dict.fromkeys(log.name for log, _ in logs)))
        labels = _labels(logs, by_goal, origin)
        if source is not None and table.is_of_bandit:
            if by_goal or horizon is not None:
                raise origin.error("with no column 'state' this is a bandit, which has no use for a goal or a horizon")
            mdp: Any = _bandit(labels["action"], 1.0 if discount is None else discount, origin)
            return LoggedWorld(
                mdp, demonstrations_of(table, mdp, Reading(False, None, None, expert, form), skips), None
            )
        if segments is None and form.is_of_learner and last_action is None and _has_one_row_an_episode(table):
            last_action, discount = "ends", 1.0 if discount is None else discount
        if discount is None:
            raise InputError(f"give the discount with {either('discount=', '--discount')}: from 0 to 1")
        with warnings.catch_warnings(action="ignore"):
            # Segments are cut from longer episodes, and with goals a last action leads to one.
            endings = ["cut" if at or source is None or by_goal else last_action for at in range(len(logs))]
            parts = zip(logs, endings, strict=True)
            visits = pd.concat([_visits(log, labels, skipped, ending, horizon) for (log, skipped), ending in parts])
        moves = _with_untaken_pairs(_moves(visits, labels, origin), labels, offered, origin)
        frame = _named(moves, labels)
        rows = read_table(frame, TRANSITIONS, limits.MAX_TRANSITIONS, Columns())
        rows = dataclasses.replace(rows, name=origin.name, rows=moves["row"].to_numpy())
        mdp = world_of(rows, discount).with_horizon(horizon)
        reading = Reading(by_goal, last_action or "cut", None, expert, form)
        demos = None if source is None else demonstrations_of(table, mdp, reading, skips)
    _say_what_it_rests_on(moves, labels, offered, origin)
    return LoggedWorld(mdp, demos, frame)


def _bandit(actions: Labels, discount: float, origin: Origin) -> MDP:
    if len(actions) < 2:
        raise origin.error("with no column 'state' this is a bandit, and one needs two actions or more that were taken")
    arm = np.arange(len(actions))
    return MDP.from_sparse(0 * arm, arm, 0 * arm + 1, 0 * arm + 1, discount, states=(BANDIT, END), actions=actions)


def _has_one_row_an_episode(log: Table) -> bool:
    keys = {name: log.labels[name].codes for name in ("subject", "task", "episode") if name in log}
    episodes = pd.DataFrame(keys).assign(apart=log.apart)
    return "episode" in log and "next_state" not in log and not episodes.duplicated().any()


def _are_one(first: Source, other: Source | None) -> bool:
    if isinstance(first, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return os.path.realpath(first) == os.path.realpath(other)
    return first is other


def _labels(logs: list[tuple[Table, Skips]], by_goal: bool, origin: Origin) -> dict[str, Labels]:
    def shown(*names: str) -> Labels:
        texts = (
            text
            for name in names
            for log, _ in logs
            for text in (log.labels[name].texts if name in log else ())
            if text not in cells.DITTO_MARKS and (name in ("task", "state") or text not in NO_VALUE)
        )
        labels = in_order((cells.plain_spelling(text), text) for text in texts)[0]
        if names == ("task",):
            limits.require_within(len(labels), limits.MAX_TASKS, "tasks", origin.name)
            return labels
        return _without_lookalikes(labels, names, logs)

    states = shown("state", "next_state")
    if blanks := sorted(NO_VALUE.intersection(states)):
        origin.warn(f"{blanks[0]!r} is taken to be a state; if it means that one is missing, clear it")
    states = Labels(dict.fromkeys([*states, END]))
    return {
        "task": Labels() if by_goal else shown("task"),
        "state": states,
        "action": shown("action"),
        "next_state": states,
    }


def _without_lookalikes(labels: Labels, names: tuple[str, ...], logs: list[tuple[Table, Skips]]) -> Labels:
    """The rarer of two spellings is refused in the rows that have it, or else left out, so that they are skipped."""
    if not (groups := lookalikes(labels, names[0])):
        return labels
    columns = [(log, skips, log.find(name, labels)[0]) for log, skips in logs for name in names if name in log]
    uses = np.bincount(np.concatenate([column for *_, column in columns]) + 1, minlength=len(labels) + 1)[1:]
    ranked = (sorted(group, key=lambda at: -uses[at]) for group in groups)
    twin = {other: first for first, *others in ranked for other in others}

    def cause(column: Positions, row: int) -> str:
        return ambiguous(names[0], labels[column[row]], labels[twin[column[row]]])

    for log, skips, column in columns:
        skips.take(log.origin.fault(np.isin(column, list(twin)), functools.partial(cause, column)))
    return Labels(label for at, label in enumerate(labels) if at not in twin)


def _visits(
    table: Table, labels: dict[str, Labels], skips: Skips, last_action: LastAction, horizon: int | None
) -> pd.DataFrame:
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
        kept = np.flatnonzero(~skips.has(log.rows) & ~log.missed)
        whole_counts(count[kept], log.origin.among(kept))
        return kept

    task = log.table.positions("task", labels["task"])[log.order] if has_tasks else 0 * log.state + EMPTY
    next_state = np.where(log.decided, log.next_state, EMPTY)
    stops, is_short = log.stops(horizon)
    if last_action == "ends":
        next_state[stops] = states.find(END)
    rows = pd.DataFrame(dict(zip(MOVE, (task, log.state, log.action, next_state), strict=True)))
    rows = rows.assign(count=count, row=log.rows).iloc[kept := skips.until_sound(sound_rows)]
    if last_action is None and (stops & is_short).any():
        # A pair that is never seen to lead anywhere leads to the end either way.
        may_go_on = (rows.groupby(PAIR)["next_state"].transform("max") != EMPTY).to_numpy()
        ask_about_last_actions(log.origin.among(kept), (stops & is_short)[kept] & may_go_on)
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


def _with_untaken_pairs(
    moves: pd.DataFrame, labels: dict[str, Labels], offered: Offered, origin: Origin
) -> pd.DataFrame:
    if offered == "all" and not labels["action"]:
        raise origin.error(f"{option('offered', 'all')} needs actions, and this log has only states")
    if offered == "seen" or not labels["action"]:
        return moves
    pairs = moves.loc[moves["action"] != EMPTY, PAIR].drop_duplicates()
    actions, menus = pairs[["action"]].drop_duplicates(), pairs.groupby(PLACE).size()
    if not len(lacking := (len(actions) - menus)[menus < len(actions)]):
        return moves
    if offered is None:
        task, state = lacking.index[0]
        action = np.setdiff1d(actions, pairs.loc[(pairs["task"] == task) & (pairs["state"] == state), "action"])[0]
        within = f" in task {labels['task'][task]!r}" if labels["task"] else ""
        raise origin.error(
            f"action {labels['action'][action]!r} is never taken at state {labels['state'][state]!r}{within}, and the "
            f"log does not say whether it was on offer there ({counted(lacking.sum(), 'such pair')}). If each state "
            f"offers only the actions seen there, pass {option('offered', 'seen')}; if all offer every action, pass "
            f"{option('offered', 'all')}. The estimates depend on which"
        )
    reached = moves.loc[moves["next_state"] != EMPTY, ["task", "next_state"]]
    anywhere = pd.concat([moves[PLACE].set_axis(list(reached), axis=1), reached]).drop_duplicates()
    unseen = int(lacking.groupby("task").sum().mul(anywhere.groupby("task").size()).sum())
    if unseen > MAX_UNSEEN_MOVES:
        raise origin.error(
            f"with {option('offered', 'all')}, {counted(lacking.sum(), 'untaken pair')} may lead to any state, and "
            f"their {unseen:,} unknown probabilities are more than the limit of {MAX_UNSEEN_MOVES:,}; give the "
            "transitions, which need only list where each pair may lead"
        )
    untaken = lacking.index.to_frame(index=False).merge(actions, "cross")
    untaken = untaken[~pd.MultiIndex.from_frame(untaken).isin(pd.MultiIndex.from_frame(pairs))]
    added = untaken.merge(anywhere, on="task").assign(count=0, decisions=0, row=moves["row"].min())
    return pd.concat([moves, added]).sort_values(MOVE, ignore_index=True)


def _named(moves: pd.DataFrame, labels: dict[str, Labels]) -> pd.DataFrame:
    columns = {name: np.array([*labels[name], None], object)[moves[name]] for name in MOVE if labels[name]}
    return pd.DataFrame(columns).assign(moves_seen=moves["count"].astype(np.int64))


def _say_what_it_rests_on(rows: pd.DataFrame, labels: dict[str, Labels], offered: Offered, origin: Origin) -> None:
    states, end = labels["state"], labels["state"].find(END)
    moves = rows[rows["action"] != EMPTY]
    pairs = moves.drop_duplicates(PAIR)
    seen, menus = pairs["decisions"], pairs.groupby(PLACE).size()
    pair, within = ("pair" if labels["action"] else "edge"), " in their tasks" * bool(labels["task"])
    untaken = f"Pairs never taken, which may lead to any state: {(seen == 0).sum():,}. " * (offered == "all")
    origin.warn(
        f"with no transitions given, the world is what the log shows: {counted(len(pairs), f'legal {pair}')} at "
        f"{counted(len(menus), 'state')}{within}, from {counted(int(moves['count'].sum()), 'move')}. "
        f"{pair.capitalize()}s seen only once: {(seen == 1).sum():,}; fewer than {FEW} times: {(seen < FEW).sum():,}. "
        + untaken
        + f"States with one legal action, where no choice is left to explain: {(menus == 1).sum():,}. "
        + ("A taken pair has only the outcomes that were seen" if labels["action"] else "An unseen edge is illegal")
        + ", and the intervals do not allow for others"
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
    if len(cut := moves[(moves["next_state"] == end) & (moves["count"] == 0) & (moves["decisions"] > 0)]):
        first = f"action {labels['action'][cut['action'].iloc[0]]!r} at state {states[cut['state'].iloc[0]]!r}"
        origin.warn(
            f"the log never shows what follows {counted(len(cut), 'pair')}, such as {first}, so each leads to the "
            f"added terminal state {END!r}. That too is false where the log was merely cut off"
        )
