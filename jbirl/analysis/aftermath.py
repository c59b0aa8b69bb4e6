"""What a learner goes by, as the data alone show it: its last choice at a state, and what came of that choice."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.analysis.situations import rows_before
from jbirl.core.sparse import find
from jbirl.data.decisions import UNSEEN, Decisions
from jbirl.data.tallies import Indices
from jbirl.mdp.tasks import Tasks
from jbirl.model.agents.agent import Agent
from jbirl.model.evidence.sequences import life_of_each_row
from jbirl.posterior import Posterior

CERTAIN, LIKELY, UNLIKELY = range(3)


class Payoffs(NamedTuple):
    """What the agent's outcome columns are worth to the typical subject. One without a weight counts as it stands."""

    weights: dict[str, float]
    usual: float
    """The mean, over the fitted decisions, of what the rest of their episodes paid."""

    @staticmethod
    def of(posterior: Posterior) -> Payoffs:
        problem = posterior.require_problem()
        agent, table = problem.expert, problem.demos.table
        weights = dict.fromkeys(() if agent.is_stationary else agent.outcomes, 1.0)
        if agent.weighed:
            typical = problem.pooled.space.split(problem.typical(posterior.flat_draws))["reward"].mean(axis=0)
            weights = dict(zip(agent.weighed, typical[-len(weights) :].tolist(), strict=True))
        return Payoffs(weights, float(Payoffs(weights, 0).from_there(table).mean()) if len(table) else 0.0)

    def at_once(self, table: Decisions) -> Float[np.ndarray, " rows"]:
        return sum((weight * table.columns[name] for name, weight in self.weights.items()), np.zeros(len(table)))

    def from_there(self, table: Decisions) -> Float[np.ndarray, " rows"]:
        """From each decision to the end of its episode."""
        order, paid = np.argsort(table.episode, kind="stable"), self.at_once(table)
        totals, rest = np.cumsum(paid[order]), np.empty(len(table))
        rest[order] = totals[np.cumsum(np.bincount(table.episode))[table.episode[order]] - 1] - totals + paid[order]
        return rest


class Aftermath(NamedTuple):
    """For each decision, of its subject's last visit to that state in an earlier episode. Without one, all are −1."""

    row: Indices
    action: Indices
    move: Indices
    """Whether it led where it was `CERTAIN`, `LIKELY` or `UNLIKELY` to."""
    result: Indices
    """With outcomes, 1 if the episode went on to pay more than usual and else 0. Without, the state where it ended."""

    @staticmethod
    def of(tasks: Tasks, table: Decisions, life: Indices, payoffs: Payoffs) -> Aftermath:
        """`life` numbers the rows' subjects, or their stretches between resets."""
        order, earlier = np.argsort(table.episode, kind="stable"), np.empty(len(table), np.int64)
        place = np.unique(tasks.key(table.task, table.state), return_inverse=True)[1]
        place = np.unique(life * np.int64(place.max() + 1) + place, return_inverse=True)[1][order]
        _, first, visits = np.unique(place * np.int64(table.n_episodes) + table.episode[order], True, True)
        earlier[order] = np.append(order, -1)[rows_before(place)[first][visits]]

        reached, before = table.next_state.copy(), rows_before(table.episode)
        is_open = (before >= 0) & (reached[before] == UNSEEN)
        reached[before[is_open]] = table.state[is_open]
        end = np.where(reached == UNSEEN, table.state, reached)[order[np.cumsum(np.bincount(table.episode)) - 1]]
        result = payoffs.from_there(table) > payoffs.usual if payoffs.weights else end[table.episode]
        facts = table.action, _kinds_of_move(tasks, table, reached), result.astype(int)
        return Aftermath(earlier, *(np.where(earlier >= 0, fact[earlier], -1) for fact in facts))


def aftermath_of(demos: Any, agent: Agent, payoffs: Payoffs) -> Aftermath:
    life = life_of_each_row(demos.table, agent) if agent.remembers else demos.table.subject
    return Aftermath.of(Tasks.of(demos.mdp), demos.table, life, payoffs)


def _kinds_of_move(tasks: Tasks, table: Decisions, reached: Indices) -> Indices:
    """One counts as certain too if no successor is likelier than another, or if the episode may end with it."""
    (pair, next_state, probability), size = tasks.outcomes, np.int64(tasks.n_states)
    firsts = np.flatnonzero(np.diff(pair, prepend=-1))
    highest, lowest = (extreme.reduceat(probability, firsts)[pair] for extreme in (np.maximum, np.minimum))
    kind = np.where(np.isclose(highest, lowest), CERTAIN, np.where(np.isclose(probability, highest), LIKELY, UNLIKELY))
    move = find(pair * size + next_state, tasks.pair_of(table.task, table.state, table.action.clip(0)) * size + reached)
    is_known = (move >= 0) & (reached != UNSEEN) & (table.action != UNSEEN)
    return np.where(is_known & ~tasks.is_terminal(table.task, reached.clip(0)), kind[move], CERTAIN)
