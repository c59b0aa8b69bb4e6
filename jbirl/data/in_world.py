"""What demonstrations in one world and those in tasks have in common: a table of decisions, and their world."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jbirl.core.errors import Origin
from jbirl.core.labels import counted
from jbirl.core.sparse import rank_in_group
from jbirl.data.decisions import UNSEEN, Decisions, Subjects
from jbirl.data.episodes import shift_to

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class InWorld:
    mdp: Any
    table: Decisions
    origin: Origin = Origin("demonstrations")  # noqa: RUF009
    """Of each row."""
    skipped: pd.DataFrame | None = None
    """If they were read with `skip_invalid`, the rows that were left out, with their causes."""
    stated_episodes: int | None = None
    """Where a table of counts is all that is known, how many episodes it is said to be of."""

    def check(self) -> None:
        """Refuse the decisions that cannot be made in this world."""
        raise NotImplementedError

    @property
    def n_episodes(self) -> int:
        return self.table.n_episodes if self.stated_episodes is None else self.stated_episodes

    @functools.cached_property
    def n_decisions(self) -> int:
        return int(self.table.weights.sum())

    @property
    def subjects(self) -> Subjects | None:
        return self.table.subjects

    @property
    def rows(self) -> np.ndarray:
        """Each decision's row in the input."""
        return np.asarray(self.origin.among(np.arange(len(self.table))).rows, np.int32)

    @property
    def first_step(self) -> float | None:
        return self.table.first_step

    @property
    def has_all_actions(self) -> bool:
        return bool((self.table.action != UNSEEN).all())

    @property
    def has_moves(self) -> bool:
        """Whether it is known where any decision led."""
        return bool((self.table.next_state != UNSEEN).any())

    def among(self, rows: np.ndarray) -> Self:
        return type(self)(self.mdp, self.table.take(rows), self.origin.among(rows))

    def of_subject(self, name: str) -> Self:
        return self if self.subjects is None else self.among(self.table.rows_of_subject(name))

    def timed_like(self, fitted: InWorld) -> Self:
        """With times that count from the first step of the `fitted` ones, which held-out rows need not include."""
        if (time := self.table.time) is None or self.first_step in (None, fitted.first_step):
            return self
        time = time + shift_to(fitted.first_step, self.first_step, self.origin)
        return self._timed(self.table.replace(time=time, first_step=fitted.first_step))

    def _timed(self, table: Decisions) -> Self:
        """With this table, once it is checked. Its times are by default each row's place in its episode."""
        time = None
        if self.mdp.horizon is not None and (table.count is None or not len(table)):
            given = np.asarray(rank_in_group(table.episode) if table.time is None else table.time, float)
            self.origin.refuse(given < 0, "the step comes before the first step of the run's episodes")
            faulty = ~(given >= 0) | (given != np.round(given))
            self.origin.refuse(faulty, "with a horizon, steps must be whole numbers that count the decisions")
            time = given.clip(0, np.iinfo(np.int32).max).astype(np.int32)
        elif self.mdp.horizon is not None:
            raise self.origin.error("with a horizon each decision needs its time, which a counted row does not have")
        timed = dataclasses.replace(self, table=table.replace(time=time))
        timed.check()
        return timed

    def _require_times(self) -> None:
        if self.mdp.horizon is not None and self.table.time is None and len(self.table):
            raise self.origin.error("they were read for a world without a horizon, so they lack times; read them again")

    def _described(self, where: str) -> str:
        table = self.table
        is_counted = table.count is not None and self.stated_episodes is None
        units = [counted(len(table.subject_labels), "subject")] * (len(table.subject_labels) > 1)
        units += [counted(self.n_episodes, "episode")] * bool(self.n_episodes and not is_counted)
        unseen = table.weights[table.action == UNSEEN].sum()
        note = f" ({unseen:,} known only by where they led)" if unseen else ""
        return ", ".join([*units, counted(self.n_decisions, "decision") + where + note])

    def to_dataset(self) -> xr.Dataset:
        stated = {} if self.stated_episodes is None else {"stated_episodes": self.stated_episodes}
        saved = self.table.to_dataset().assign_attrs(stated, episodes=self.n_episodes)
        return saved.assign(decision_row=("decision", self.rows))

    @classmethod
    def from_dataset(cls, saved: xr.Dataset, mdp: Any) -> Self:
        stated = saved.attrs.get("stated_episodes")
        origin = Origin("demonstrations", saved["decision_row"].values if "decision_row" in saved else None)
        return cls(mdp, Decisions.from_dataset(saved), origin, stated_episodes=None if stated is None else int(stated))
