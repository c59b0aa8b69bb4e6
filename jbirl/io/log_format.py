"""The ways in which a study may keep its decisions. Each becomes the one long table that the readers take."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import as_label
from jbirl.core.spellings import NO_VALUE
from jbirl.core.wording import either
from jbirl.data.episodes import BANDIT
from jbirl.io import cells
from jbirl.io.blocks import in_blocks
from jbirl.io.columns import Columns
from jbirl.io.kept import Keep, Kinds, keeping, kinds_of, listed
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import DEMONSTRATIONS, Schema
from jbirl.io.tables import EMPTY, LabelColumn, OnFault, Table
from jbirl.io.wide import MOVE, Stage, along_paths, in_stages, parsed_stage
from jbirl.mdp.mdp import MDP
from jbirl.mdp.tasks import Tasks
from jbirl.model.agents.agent import Agent

OF_A_TRIAL = ("subject", "task", "episode")


@dataclasses.dataclass(frozen=True)
class LogFormat:
    """See `read_demonstrations`."""

    kept: Kinds
    outcomes: list[str]
    missed: list[str]
    reset: str | None
    stages: list[dict[str, str]]
    path: str | None
    separator: str
    is_of_learner: bool
    may_be_bandit: bool

    @staticmethod
    def of(
        expert: Agent | None,
        *,
        may_be_bandit: bool,
        keep: Keep = (),
        missed: Any = (),
        reset: str | None = None,
        stages: Iterable[Stage] = (),
        path: str | None = None,
        path_separator: str = " ",
    ) -> LogFormat:
        if isinstance(expert, type):
            raise InputError(f"expert= takes an instance: write {expert.__name__}(), with brackets")
        parsed, kept = [*map(parsed_stage, [stages] if isinstance(stages, str) else stages)], kinds_of(keep)
        if parsed and path is not None:
            raise InputError(f"{either('stages= and path=', '--stage and --path')} clash: a row is a trial or a trip")
        if not path_separator:
            raise InputError("the separator of a path's states is empty")
        is_of_learner, reset = expert is not None and expert.remembers, reset or getattr(expert, "reset", None)
        numeric = [] if expert is None else [*expert.columns, *expert.outcomes]
        staged = [name for name in dict.fromkeys(itertools.chain(*parsed)) if name not in MOVE]
        outcomes = [name for name in staged if name not in kept] if expert is None else list(expert.outcomes)
        if unread := [name for name in staged if name not in (*kept, *numeric, *outcomes, reset)]:
            raise InputError(
                f"a stage names {unread[0]!r}, which the model does not read; if it is what a decision paid, pass "
                + either(f"outcomes=[{unread[0]!r}] to a learner", f"--outcome {unread[0]} to a learner")
            )
        if parsed and (unplaced := [name for name in outcomes if name not in staged]):
            raise InputError(f"no stage names the outcome {unplaced[0]!r}; add {unplaced[0]}=THEIRS where it is paid")
        kept |= dict.fromkeys((*numeric, *outcomes), "numeric")
        if reset is not None:
            kept[reset] = kept.get(reset) or "factor"
        labels = [*map(as_label, [missed] if np.isscalar(missed) else missed), *[""] * is_of_learner]
        return LogFormat(kept, outcomes, labels, reset, parsed, path, path_separator, is_of_learner, may_be_bandit)

    @property
    def schema(self) -> Schema:
        if self.path is not None:
            trips = Schema("demonstrations", (self.path,), (*OF_A_TRIAL, "count"), texts=(self.path,))
            return keeping(trips, self.kept)
        if not self.stages:
            schema = keeping(DEMONSTRATIONS, self.kept)
            return schema._replace(dispensable=("state", "action")) if self.may_be_bandit else schema
        theirs = listed(name for stage in self.stages for name in stage.values())
        trials = Schema("demonstrations", tuple(theirs), OF_A_TRIAL, texts=tuple(theirs))
        made = {"state", "step", *theirs, *itertools.chain(*self.stages)}
        return keeping(trials, [name for name in self.kept if name not in made])

    def read(self, source: Source, columns: Columns, mdp: MDP | Tasks | None, on_fault: OnFault) -> Table:
        table = read_table(source, self.schema, limits.MAX_DECISIONS, columns, mdp, on_fault)
        if self.stages:
            table = in_stages(table, self.stages, self.outcomes)
        elif self.path is not None:
            table = along_paths(table, self.path, self.separator, on_fault)
        elif "state" not in table:
            table = _as_bandit(table)
        if self.is_of_learner:
            _require_actions_in_order(table)
        table = self._with_missed(table)
        if self.stages:
            table = table.among(~_are_never_reached(table))
        return in_blocks(table, self.reset) if self.is_of_learner or self.reset is not None else table

    def _with_missed(self, table: Table) -> Table:
        """With the rows that have no response marked, and their actions emptied."""
        labels = set(map(cells.plain_spelling, self.missed))
        if "action" not in table or not (labels or table.is_of_bandit):
            return table
        action, are_empty = table.labels["action"], "" in labels or table.is_of_bandit
        labels |= NO_VALUE if are_empty else set()
        missed = action.where(cells.plain_spelling(text) in labels for text in action.texts)
        missed |= (action.codes == EMPTY) & are_empty
        answers = action._replace(codes=np.where(missed, EMPTY, action.codes)).among(np.ones(len(missed), bool))
        return dataclasses.replace(table, labels=table.labels | {"action": answers}, missed=missed)


def _as_bandit(table: Table) -> Table:
    """Every decision is at one state, and is an episode."""
    table.require(DEMONSTRATIONS._replace(dispensable=()), "action", *["state"] * ("next_state" in table))
    state = LabelColumn([BANDIT], np.zeros(len(table.rows), np.int32))
    rows = np.arange(len(table.rows))
    return dataclasses.replace(table, labels=table.labels | {"state": state}, apart=rows, is_of_bandit=True)


def _require_actions_in_order(table: Table) -> None:
    if "count" in table:
        raise table.origin.error("a learner needs what was done, in order, and counts have no order")
    if "action" not in table or NO_VALUE.issuperset(table.labels["action"].texts):
        raise table.origin.error("a learner needs what was done, in order, and no row has an action")


def _are_never_reached(stages: Table) -> np.ndarray:
    """A trial's later stages that have neither a state nor an action."""
    state, action = stages.labels["state"], stages.labels["action"]
    has_state, has_action = (one.where(text not in NO_VALUE for text in one.texts) for one in (state, action))
    return ~(has_state | has_action) & (stages.numbers["step"] > 0) & ~stages.has_no_response
