"""A table of only the rows that change, and what it does to a world's moves and to its features.

A key that a row leaves out matches every value.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jbirl.core import limits
from jbirl.core.labels import Labels
from jbirl.io.changes import as_long_changes
from jbirl.io.columns import Columns
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import Schema
from jbirl.io.tables import EMPTY, Table
from jbirl.mdp.mdp import SUM_TOLERANCE
from jbirl.mdp.task_table import SHARED, Positions, TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.problem import Problem

PAIR = ["task", "state", "action"]
KEYS = [*PAIR, "next_state"]
CHANGES = Schema("changes", (), (*KEYS, "probability", "closed"), open_ended=True)


@dataclasses.dataclass(frozen=True)
class Change:
    table: Table

    @staticmethod
    def all_in(source: Source, problem: Problem, columns: Columns) -> list[Change]:
        """A file of links or of choices changes both the moves and the features."""
        parts = as_long_changes(source, problem, columns)
        if parts is None:
            return [Change.read(source, columns)]
        return [Change.read(part.dropna(axis=1, how="all"), Columns.of(None)) for part in parts if part is not None]

    @staticmethod
    def read(source: Source, columns: Columns) -> Change:
        table = read_table(source, CHANGES, limits.MAX_TRANSITIONS, columns)
        if not (len(table.rows) and {"state", "action", "next_state"} & table.labels.keys()):
            raise table.origin.error("no row names a state, an action, a link or a situation to change")
        if not table.numbers:
            # An edge list.
            table.require(CHANGES, "state", "next_state")
            table = dataclasses.replace(table, numbers={"probability": np.ones(len(table.rows))})
        change = Change(table)
        table.refuse(~np.isin(np.nan_to_num(change.column("closed")), (0, 1)), "closed must be 0 or 1")
        chance = change.column("probability")
        table.refuse((chance < 0) | (chance > 1), "a probability must be from 0 to 1")
        table.refuse((chance > 0) & (change.column("closed") == 1), "this move is closed, and has a probability too")
        return change

    @property
    def features(self) -> list[str]:
        return [name for name in self.table.numbers if name not in CHANGES.names]

    @property
    def moves(self) -> Bool[np.ndarray, " rows"] | None:
        """The rows that change the world, if any do."""
        rows = (self.column("closed") == 1) | ~np.isnan(self.column("probability"))
        return rows if rows.any() else None

    def column(self, name: str) -> np.ndarray:
        return self.table.numbers.get(name, np.full(len(self.table.rows), np.nan))

    def with_new_labels(self, tasks: Tasks) -> Tasks:
        """Only a possible move brings in a state or an action."""
        adding = self._in_full.among(self.column("probability") > 0)

        def joined(known: Labels, *names: str) -> Labels:
            texts = [text for name in names if name in adding for text in adding.labels[name].texts]
            new = [text for text, is_known in zip(texts, adding.are_among(texts, known), strict=True) if not is_known]
            return Labels([*known, *dict.fromkeys(new)]) if new else known

        states, actions = joined(tasks.states, "state", "next_state"), joined(tasks.actions, "action")
        return dataclasses.replace(tasks, states=states, actions=actions)

    def keys(self, tasks: Tasks, rows: Bool[np.ndarray, " rows"], *, in_full: bool = False) -> pd.DataFrame:
        """Of these rows, with −1 for a key that is left out, and each one's position as `row`."""
        table = (self._in_full if in_full else self.table).among(rows)
        if "task" in table and not tasks.are_named:
            raise table.origin.error("it names tasks, and the run has none")
        known = zip(KEYS, (tasks.names, tasks.states, tasks.actions, tasks.states), strict=True)
        found = {name: table.positions(name, own, allow_empty=True) if name in table else EMPTY for name, own in known}
        keys = pd.DataFrame({**found, "row": np.flatnonzero(rows)}, dtype=np.int64)
        self.refuse(keys["row"][(keys[KEYS[1:]] == EMPTY).all(axis=1)], "the row names no state or action")
        self.refuse(keys["row"][keys.duplicated(KEYS)], "an earlier row has the same keys")
        return keys

    def refuse(self, rows: Positions | pd.Series, cause: str) -> None:
        self.table.refuse(np.isin(np.arange(len(self.table.rows)), rows), cause)

    @property
    def _in_full(self) -> Table:
        """As in an edge list, a move without an action is named after where it leads."""
        labels = self.table.labels
        if "action" in labels or "next_state" not in labels:
            return self.table
        return dataclasses.replace(self.table, labels=labels | {"action": labels["next_state"]})


def changed_moves(
    moves: pd.DataFrame, change: Change, tasks: Tasks, *, are_inferred: bool
) -> tuple[pd.DataFrame, Positions]:
    """The moves afterwards, sorted, and the states that lost their last action in some task."""
    closing = change.keys(tasks, change.column("closed") == 1)
    # To close a state is to close every way into it.
    is_state = (closing["action"] == EMPTY) & (closing["next_state"] == EMPTY)
    closing.loc[is_state, ["state", "next_state"]] = closing.loc[is_state, ["next_state", "state"]].to_numpy()
    listed = change.keys(tasks, ~np.isnan(change.column("probability")), in_full=True)
    change.refuse(
        listed["row"][(listed[KEYS[1:]] == EMPTY).any(axis=1)], "a probability needs a state and a next_state"
    )

    for_one_task = pd.concat([closing, listed.assign(next_state=EMPTY)]).query("task != @SHARED")
    moves = before = _unshared(moves, _matches(moves, for_one_task.assign(task=SHARED), KEYS[1:])[0], len(tasks))
    closed, row = _matches(moves, closing, KEYS)
    change.refuse(np.setdiff1d(closing["row"], row), "the world has no such move to close")
    moves = moves[~_is_in(moves, moves.iloc[closed], PAIR)]

    owners = before[PAIR].drop_duplicates()
    for_all = listed[listed["task"] == SHARED].drop(columns="task").merge(owners, "left").fillna({"task": SHARED})
    listed = pd.concat([for_all.astype(int), listed[listed["task"] != SHARED]]).drop_duplicates(KEYS, keep="last")
    listed = listed.assign(probability=change.column("probability")[listed["row"]], source=-1)
    is_idle = (listed["probability"] == 0) & ~_is_in(listed, before, KEYS)
    change.refuse(np.setdiff1d(listed["row"], listed["row"][~is_idle]), "the world has no such move to remove")
    # Rows that sum to 1 are the whole of their pair, and others change it in part.
    is_whole = listed.groupby(PAIR)["probability"].transform("sum") >= 1 - SUM_TOLERANCE
    moves = moves[~_is_in(moves, listed[is_whole], PAIR) & ~_is_in(moves, listed, KEYS)]
    is_rest = _is_in(moves, listed, PAIR)
    if are_inferred:
        cause = "this action's probabilities were inferred, so give those of all its next states"
        change.refuse(listed["row"][_is_in(listed, moves[is_rest & (moves["source"] >= 0)], PAIR)], cause)
    moves = pd.concat([moves.assign(source=moves["source"].mask(is_rest, -1)), listed[moves.columns]])
    moves = moves[moves["probability"] > 0].sort_values(KEYS, ignore_index=True)
    total = moves.groupby(PAIR)["probability"].transform("sum")
    for faulty in moves[(total - 1).abs() > SUM_TOLERANCE].head(1).index:
        cause = (
            f"this action's probabilities would sum to {total[faulty]:.6g}; change those of its other next states too"
        )
        change.refuse(listed["row"][_is_in(listed, moves.loc[[faulty]], PAIR)], cause)

    has_actions = _is_in(before, moves, PAIR[:2]) | _is_in(before.assign(task=SHARED), moves, PAIR[:2])
    return moves.assign(probability=moves["probability"] / total), before["state"][~has_actions].unique()


def changed_features(table: TaskTable, change: Change, tasks: Tasks) -> TaskTable:
    """An empty cell keeps the fitted value."""
    for name in (name for name in change.features if table.columns.find(name) < 0):
        raise change.table.origin.error(table.columns.unknown(name, "feature"))
    given = np.full((len(change.table.rows), len(table.columns)), np.nan)
    given[:, [*map(table.columns.find, change.features)]] = np.column_stack([*map(change.column, change.features)])
    change.table.refuse(np.isinf(given).any(axis=1), "a feature must be a finite number")
    own = [name for name in KEYS if getattr(table, name) is not None]
    keys = change.keys(tasks, ~np.isnan(given).all(axis=1), in_full="action" in own and "next_state" not in own)
    if "next_state" in own and "action" not in own and "next_state" not in change.table:
        keys["next_state"] = np.array([*map(tasks.states.find, tasks.actions), EMPTY])[keys["action"]]
    # A key that the features lack is only of use beside a probability, or where it says no more than the others.
    for name in set(KEYS).difference(own):
        is_implied = table.on_pairs and len(tasks.outcomes.pair) == len(tasks.pairs.state)
        is_extra = (keys[name] != EMPTY) & np.isnan(change.column("probability"))[keys["row"]] & (not is_implied)
        change.refuse(keys["row"][is_extra], f"the fitted features do not depend on the {name}")
    change.refuse(
        keys["row"][(keys[own[1:]] == EMPTY).all(axis=1)], f"the features are keyed by {' and '.join(own[1:])}"
    )

    rows = pd.DataFrame({name: getattr(table, name) for name in own}).assign(source=np.arange(len(table.state)))
    # A task's own row starts as a copy of the shared one.
    for_one_task = keys[keys["task"] != SHARED]
    shared, row = _matches(rows, for_one_task.assign(task=SHARED), own[1:])
    copies = rows.iloc[shared].assign(task=for_one_task.set_index("row")["task"][row].to_numpy())
    rows = pd.concat([rows, copies[rows["task"].to_numpy()[shared] == SHARED]]).drop_duplicates(own)
    new = keys[~keys["row"].isin(_matches(rows, keys, own)[1])]
    change.refuse(new["row"][(new[own[1:]] == EMPTY).any(axis=1)], "the features have no such row")
    if table.on_pairs:
        absent = np.setdiff1d(new["row"], _matches(pd.DataFrame(tasks.listed_moves._asdict()), new, own[1:])[1])
        change.refuse(absent, "the world has no such move; to add it, give its next_state and probability")
    change.refuse(new["row"][np.isnan(given[new["row"]]).any(axis=1)], "this is new, so it needs every feature")
    rows = pd.concat([rows, new[own].drop_duplicates().assign(source=0)], ignore_index=True)

    values, (target, row) = table.values[rows["source"]], _matches(rows, keys, own)
    for column, numbers in enumerate(given[row].T):
        cells = pd.DataFrame({"target": target, "number": numbers, "row": row}).dropna()
        cause = f"an earlier row gives {table.columns[column]!r} another value here"
        change.refuse(cells["row"][cells.duplicated("target") & ~cells.duplicated(["target", "number"])], cause)
        values[cells["target"], column] = cells["number"]
    return dataclasses.replace(table, values=values, **{name: rows[name].to_numpy() for name in own})


def _matches(rows: pd.DataFrame, patterns: pd.DataFrame, keys: list[str]) -> tuple[Positions, Positions]:
    """Each match's position in `rows`, and its pattern's `row`."""

    def merged() -> Iterator[np.ndarray]:
        yield np.zeros((0, 2), int)
        is_given = patterns[keys].to_numpy() != EMPTY
        for form in np.unique(is_given, axis=0):
            named, alike = np.array(keys)[form].tolist(), patterns[(is_given == form).all(axis=1)]
            yield rows[named].assign(at=np.arange(len(rows))).merge(alike[[*named, "row"]])[["at", "row"]].to_numpy()

    at, row = np.vstack(list(merged())).T
    return at, row


def _is_in(rows: pd.DataFrame, others: pd.DataFrame, keys: list[str]) -> Bool[np.ndarray, " rows"]:
    return (rows[keys].merge(others[keys].drop_duplicates(), "left", indicator=True)["_merge"] == "both").to_numpy()


def _unshared(moves: pd.DataFrame, some: Positions, tasks: int) -> pd.DataFrame:
    """With the shared pairs of `some` moves as each task's own, so that one task's can change."""
    is_copied = _is_in(moves, moves.iloc[some], PAIR) & (moves["task"] == SHARED)
    copies = moves[is_copied].drop(columns="task").merge(pd.DataFrame({"task": np.arange(tasks)}), "cross")
    return pd.concat([moves[~is_copied], copies[~_is_in(copies, moves, PAIR)]], ignore_index=True)
