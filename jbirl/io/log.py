"""The rows of demonstrations or segments, in order and with where each led."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jbirl.core.errors import Origin
from jbirl.core.labels import Labels
from jbirl.core.sparse import rank_in_group
from jbirl.data.episodes import break_in, stops_in
from jbirl.io.columns import Rule
from jbirl.io.episodes import timeline
from jbirl.io.skips import Skips
from jbirl.io.tables import EMPTY, Table
from jbirl.io.task_readers import task_column
from jbirl.mdp.task_table import Positions

Flags = Bool[np.ndarray, " rows"]


class Log(NamedTuple):
    """Episode by episode and step by step. A skipped row keeps its place, if that is known."""

    table: Table
    order: Positions
    """Positions in the table."""
    episode: Positions
    state: Positions
    action: Positions
    next_state: Positions
    decided: Flags
    """Whether the row is a decision, and not a bare state."""
    before_hole: Flags
    """Whether a skipped row, whose episode or step is unknown, may have come next."""
    after_hole: Flags
    missed: Flags
    """Whether there was no response, which is no decision and ends the episode."""

    @property
    def rows(self) -> Positions:
        """Their numbers in the file."""
        return self.table.rows[self.order]

    @property
    def origin(self) -> Origin:
        return Origin(self.table.name, self.rows)

    @property
    def is_open(self) -> Flags:
        """Whether the row has an action, and nothing shows where that led."""
        return (self.action != EMPTY) & (self.next_state == EMPTY) & ~self.before_hole

    @property
    def has_order(self) -> bool:
        return ("episode" in self.table or "step" in self.table) and "count" not in self.table

    def stops(self, horizon: int | None) -> tuple[Flags, Flags]:
        """As `stops_in`. Where rows have no order, any empty `next_state` may be where an episode stopped."""
        if not self.has_order:
            return self.is_open & ("next_state" in self.table), np.ones(len(self.order), bool)
        stops, is_short = stops_in(self.episode, self.decided, self.is_open, horizon)
        if "step" in self.table and stops.any():
            # One that runs to the last step only lacks some rows.
            step = self.table.numbers["step"][self.order]
            is_short &= step < step[self.decided].max()
        return stops, is_short

    def name(self, row: int) -> str:
        return f"episode {self.table.label('episode', self.order[row])!r}" if "episode" in self.table else "the episode"

    def times(self, first_step: float) -> Float[np.ndarray, " rows"]:
        """How many decisions of its episode came before each row."""
        if self.table.step_is_time:
            raise self.table.origin.error(
                "with a horizon, steps must count the decisions, and these are dates or times; number them, or to use "
                f"the rows' order pass {Rule('step', ())}"
            )
        if "step" in self.table:
            return self.table.numbers["step"][self.order] - first_step
        time = rank_in_group(self.episode)
        time[self.decided] = rank_in_group(self.episode[self.decided])
        return time.astype(float)


def read_log(
    whole: Table,
    states: Labels,
    actions: Labels,
    is_terminal: Callable[[Table, Positions], Flags],
    skips: Skips,
    *,
    consecutive: bool,
    whole_episodes: bool = False,
) -> Log:
    """Every file of episodes is read here. With `whole_episodes`, a row's meaning depends on all of its episode."""
    consecutive |= whole_episodes
    if whole.has_no_response.any():
        # Where there was no response, what stands for the state may be only a code.
        whole.among(~whole.has_no_response).positions("state", states, on_fault=skips.take)
        state = whole.find("state", states)[0]
    else:
        state = whole.positions("state", states, on_fault=skips.take)
    action = given = np.full(len(state), EMPTY, np.int32)
    no_action = np.ones(len(state), bool)
    if "action" in whole:
        action = whole.positions("action", actions, allow_empty=True, on_fault=skips.take)
        no_action = action == EMPTY
        if skips.faults:
            no_action &= ~whole.find("action", actions, allow_empty=True)[1]
    if len(state) and no_action.all() and not any(name in whole for name in ("episode", "step", "next_state")):
        cause = "no row has an action" if "action" in whole else "the column 'action' is missing"
        raise whole.origin.error(f"{cause}, and states alone need a column 'episode', 'step' or 'next_state'")
    if "next_state" in whole:
        answered = whole.labels["next_state"]._replace(
            codes=np.where(whole.has_no_response, EMPTY, whole.labels["next_state"].codes)
        )
        moves = dataclasses.replace(whole, labels={"next_state": answered})
        given = moves.positions("next_state", states, allow_empty=True, on_fault=skips.take)
    if "count" in whole and "step" in whole:
        raise whole.origin.error(
            "the column 'count' is ambiguous beside 'step', since a step is one decision; remove or rename one"
        )

    # A row whose subject, task, episode or step is at fault has no place, and leaves a hole.
    placeless = Skips(skips.allowed)

    def attempt() -> Log:
        kept = ~placeless.has(whole.rows)
        placeless.require_some(kept)
        table, rows = (whole, slice(None)) if kept.all() else (whole.among(kept), kept)
        columns = state[rows], action[rows], given[rows], no_action[rows]
        return _in_order(table, states, *columns, is_terminal, skips, placeless, consecutive, whole_episodes)

    log = placeless.until_sound(attempt)
    for fault in placeless.faults:
        skips.take(fault)
    return log


def _in_order(
    table: Table,
    states: Labels,
    state: Positions,
    action: Positions,
    given: Positions,
    no_action: Flags,
    is_terminal: Callable[[Table, Positions], Flags],
    skips: Skips,
    placeless: Skips,
    consecutive: bool,
    whole_episodes: bool,
) -> Log:
    group = table.define("subject")[1][0] if "subject" in table else None
    group = group if table.apart is None else table.apart
    at_terminal = is_terminal(table, state) & (state != EMPTY)
    missed = table.has_no_response & ~at_terminal
    no_action = no_action & ~missed
    if "task" in table:
        named = task_column(table)[1].astype(np.int64) + 1
        group = named if group is None else group * (named.max(initial=0) + 1) + named
    has_next = (given != EMPTY) & ~((given == state) & at_terminal)
    if "count" in table:
        is_blank = no_action & ~has_next & (table.numbers["count"] > 1)
        skips.take(table.origin.fault(is_blank, "the action is missing, though the row has a count"))
    ends = np.where(at_terminal, state, EMPTY)
    order, episode, followed, moved, shows_gaps = timeline(
        table, group if len(state) else None, no_action, ends, has_next, skips.take, consecutive=consecutive
    )
    state, action, given, has_next, no_action = (part[order] for part in (state, action, given, has_next, no_action))
    missed = missed[order]
    before_hole, after_hole = np.zeros((2, len(order)), bool)
    if len(holes := np.setdiff1d(np.append(skips.rows, placeless.rows), table.rows) if skips.allowed else ()):
        above = np.searchsorted(holes, table.rows)
        before_hole, after_hole = np.diff(above, append=len(holes))[order] > 0, np.diff(above, prepend=0)[order] > 0
        goes_on = np.diff(episode) == 0
        spans_hole = np.diff(above[order]) != 0
        if shows_gaps:
            spans_hole &= np.diff(table.numbers["step"][order]) != 1
        before_hole[:-1][goes_on] = after_hole[1:][goes_on] = spans_hole[goes_on]
    next_state = np.where(given != EMPTY, given, np.where((followed | moved) & ~before_hole, np.roll(state, -1), EMPTY))
    decided = ~no_action | moved | (has_next & (given != state))
    # In a log that has all its actions, a last row that repeats its state is a bare one.
    if (decided & no_action & ~skips.has(table.rows[order])).any() or no_action.all():
        decided |= has_next
    log = Log(table, order, episode, state, action, next_state, decided & ~missed, before_hole, after_hole, missed)
    if whole_episodes and "episode" not in table and "step" not in table and table.apart is None:
        is_parted = np.isin(log.rows + 1, table.blank_breaks()) & (np.diff(episode, append=-1) == 0) & ~before_hole
        if is_parted.any():
            raise log.origin.error("with no column 'episode', one episode would run on from here", is_parted.argmax())
    if "next_state" in table and "count" not in table and ("episode" in table or whole_episodes):
        goes_on = (np.diff(episode, append=-1) == 0) & ~before_hole & (followed | (not shows_gaps))
        advice = "" if "step" in table else ", or show its order and any gaps with a column 'step'"
        advice = f"; give each episode its own label{advice}"
        spoilt = episode if whole_episodes else None
        skips.take(break_in(states, state, given, goes_on, log.origin, log.name, episode=spoilt, advice=advice))
    return log
