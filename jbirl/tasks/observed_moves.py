"""Where actions were seen to lead, to set beside the probabilities that were inferred."""

from __future__ import annotations

import numpy as np

from jbirl.model.demonstrations import UNSEEN
from jbirl.model.problem import Problem
from jbirl.model.tallies import Indices
from jbirl.sparse import find
from jbirl.tasks.problem import as_tasks


def observed_moves(problem: Problem) -> tuple[Indices, Indices]:
    """For each listed move, how often it was made, and how often its action was seen with where it led."""
    pooled = as_tasks(problem)
    tasks, (task, state, action, reached) = pooled.mdp, pooled.demos.decisions
    pair, size = tasks.outcomes.pair, np.int64(tasks.n_states)
    seen = np.flatnonzero((action != UNSEEN) & (reached != UNSEEN))
    keys = tasks.pair_of(task[seen], state[seen], action[seen]) * size + reached[seen]
    move = find(pair * size + tasks.outcomes.next_state, keys)
    made = np.bincount(move, pooled.demos.order.decisions_by_row()[seen], len(pair))
    return made.astype(np.int64), np.bincount(pair, made)[pair].astype(np.int64)
