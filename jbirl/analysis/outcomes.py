"""The columns that an agent reads, for decisions that are played again. The model does not say where they come from.

One that is seen before a decision is that of the observed decision at the same step of the same episode. An outcome is
drawn from those that followed the same move at about the same time, so that payoffs which change still do.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jbirl.core.errors import InputError
from jbirl.core.sparse import find, rank_in_group
from jbirl.data.decisions import Decisions
from jbirl.mdp.task_table import Positions
from jbirl.model.agents.agent import Agent

NEAREST = 10
# The fewest rows that serve, for each of `Outcomes._keys`. A subject's own must be many.
LEAST = NEAREST, 1, NEAREST, 1, 1, 1
# Large and odd, so that keys which overflow stay apart.
MULTIPLIER = np.int64(0x3779B97F4A7C15)

Moves = tuple[Positions, Positions, Positions, Positions]
Columns = dict[str, Float[Any, " lanes"]]


class Outcomes:
    def __init__(self, table: Decisions, agent: Agent) -> None:
        self.table, self.agent = table.take(np.argsort(table.episode, kind="stable")), agent
        self._edges = np.searchsorted(self.table.episode, np.arange(table.n_episodes + 1))
        self._subject = self.table.subject
        self._trial = rank_in_group(self._subject)

    def row(self, episode: Positions, step: Positions) -> Positions:
        """Past an observed episode's end, its last."""
        return np.minimum(self._edges[episode] + step, self._edges[episode + 1] - 1)

    def columns(self, row: Positions) -> Columns:
        return {name: self.table.columns[name][row] for name in self.agent.columns}

    def drawn(self, generator: np.random.Generator, row: Positions, live: Positions, moves: Moves) -> Columns:
        """For the `live` lanes: from the subject's own rows if it has enough, and otherwise from anyone's."""
        if not self.agent.outcomes:
            return {}
        source, left = row.copy(), live
        for keys, (groups, edges, times, order, least) in zip(self._keys(row, moves), self._pools, strict=True):
            group = find(groups, keys[left])
            is_found = (group >= 0) & (np.diff(edges)[group] >= least)
            lanes, group, left = left[is_found], group[is_found], left[~is_found]
            size = np.minimum(np.diff(edges)[group], NEAREST)
            now = np.searchsorted(times, group * len(order) + self._trial[row[lanes]])
            source[lanes] = order[
                np.clip(now - size // 2, edges[group], edges[group + 1] - size) + generator.integers(size)
            ]
            if not len(left):
                return {name: self.table.columns[name][source] for name in self.agent.outcomes}
        raise InputError(f"an action that nobody took has no known {self.agent.outcomes[0]!r}, so it cannot be played")

    def _keys(self, row: Positions, moves: Moves) -> Iterator[Positions]:
        """From the most alike to the least."""
        (task, state, action, _), own = moves, self._subject[row]
        choice = task, state, action
        for columns in (own, *moves), moves, (own, *choice), choice, (state, action), (action,):
            yield functools.reduce(lambda key, one: key * MULTIPLIER + one + 1, columns, np.zeros(len(row), np.int64))

    @functools.cached_property
    def _pools(self) -> list[tuple[np.ndarray, ...]]:
        pools: list[tuple[np.ndarray, ...]] = []
        for level, keys in enumerate(self._keys(np.arange(len(self.table)), self.table.moves)):
            groups, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
            order = np.argsort(times := group * len(keys) + self._trial, kind="stable")
            pools.append((groups, np.append(0, np.cumsum(sizes)), times[order], order, np.array(LEAST[level])))
        return pools
