"""Numbers by state, pair or move, of which a task's own rows replace the shared ones."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.core.digest import digest
from jbirl.core.errors import Origin
from jbirl.core.labels import Labels
from jbirl.core.sparse import find
from jbirl.mdp.states import history_of

if TYPE_CHECKING:
    import xarray as xr

    from jbirl.mdp.tasks import Tasks

SHARED = -1
KEYS = ("task", "state", "action", "next_state")

Positions = Int[np.ndarray, " n"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TaskTable:
    """Features, rewards or a layout with a `task` column. Rows hold positions in the labels, and −1 for every task."""

    columns: Labels
    values: Float[np.ndarray, "rows columns"]
    tasks: Labels
    states: Labels
    actions: Labels
    task: Positions
    state: Positions
    action: Positions | None = None
    next_state: Positions | None = None
    origin: Origin = dataclasses.field(default_factory=lambda: Origin("the table"))

    @property
    def on_pairs(self) -> bool:
        return self.action is not None or self.next_state is not None

    @property
    def history(self) -> str | None:
        """`"previous_state"` or `"previous_action"`, if it is keyed by that."""
        return history_of(self.states)

    def for_tasks(self, world: Tasks) -> TaskTable:
        """With the world's numbering of the tasks. Others come after them."""
        if (self.states, self.actions) != (world.states, world.actions):
            raise self.origin.error("it was read for a world with other states or actions")
        if self.tasks == world.names:
            return self
        names = Labels([*world.names, *(name for name in self.tasks if world.names.find(name) < 0)])
        task = np.array([*map(names.find, self.tasks), SHARED])[self.task]
        return dataclasses.replace(self, tasks=names, task=task)

    def has_own_rows(self, task: Positions) -> Bool[np.ndarray, " n"]:
        return np.isin(task, self.task)

    def rows(
        self, task: Positions, state: Positions, action: Positions | None = None, next_state: Positions | None = None
    ) -> Positions:
        """The row that holds for each of these, or −1."""
        distinct, keys, order = self._index
        rank = find(distinct, self._place(state, action, next_state))
        own, shared = (find(keys, (owner + 1) * np.int64(len(distinct)) + rank) for owner in (task, SHARED))
        found = np.where(own >= 0, own, shared)
        return np.where((rank >= 0) & (found >= 0), order[found], -1)

    def repeats(self) -> Bool[np.ndarray, " rows"]:
        """The rows whose task and place an earlier row has."""
        _, keys, order = self._index
        again = np.zeros(len(order), bool)
        again[order[1:]] = keys[1:] == keys[:-1]
        return again

    def describe_place(self, state: int, action: int | None = None, next_state: int | None = None) -> str:
        parts = [f"state {self.states[state]!r}"]
        if self.action is not None and action is not None:
            parts.append(f"action {self.actions[action]!r}")
        if self.next_state is not None and next_state is not None:
            parts.append(f"next_state {self.states[next_state]!r}")
        return ", ".join(parts)

    @property
    def fingerprint(self) -> str:
        named = [self.tasks[task] for task in self.task[self.task != SHARED]]
        return digest(self.columns, self.values, named, self.task == SHARED, self.state, self.action, self.next_state)

    @property
    def keys_fingerprint(self) -> str:
        return dataclasses.replace(self, values=np.zeros(0)).fingerprint

    def to_dataset(self, name: str) -> xr.Dataset:
        import xarray as xr

        row, column = f"{name}_row", f"{name}_column"
        keys = {f"{name}_{key}": (row, part) for key in KEYS if (part := getattr(self, key)) is not None}
        labels = {column: self.columns.to_array()}
        if self.tasks:
            labels[f"{name}_task_name"] = self.tasks.to_array()
        return xr.Dataset({f"{name}_values": ((row, column), self.values), **keys}, labels)

    @staticmethod
    def from_dataset(saved: xr.Dataset, name: str, states: Labels, actions: Labels) -> TaskTable | None:
        def part(suffix: str) -> Any:
            return saved[f"{name}_{suffix}"].values if f"{name}_{suffix}" in saved.variables else None

        if part("values") is None:
            return None
        tasks = Labels(() if part("task_name") is None else part("task_name").tolist())
        return TaskTable(Labels(part("column").tolist()), part("values"), tasks, states, actions, *map(part, KEYS))

    def __repr__(self) -> str:
        return f"TaskTable({len(self.state)} rows of {', '.join(self.columns)})"

    def _place(self, state: Positions, action: Any, next_state: Any) -> Positions:
        place = state.astype(np.int64)
        if self.action is not None:
            place = place * len(self.actions) + action
        return place if self.next_state is None else place * len(self.states) + next_state

    @functools.cached_property
    def _index(self) -> tuple[Positions, Positions, Positions]:
        distinct, rank = np.unique(self._place(self.state, self.action, self.next_state), return_inverse=True)
        keys = (self.task + 1) * np.int64(len(distinct)) + rank
        order = np.argsort(keys, kind="stable")
        return distinct, keys[order], order
