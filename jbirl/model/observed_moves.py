"""Where actions were seen to lead, to set beside the probabilities that were inferred."""

from __future__ import annotations

import numpy as np

from jbirl.core.sparse import find
from jbirl.data.decisions import UNSEEN
from jbirl.data.tallies import Indices
from jbirl.model.model import Model


def observed_moves(model: Model) -> tuple[Indices, Indices]:
    """For each listed move, how often it was made, and how often its action was seen with where it led."""
    pooled = model.in_tasks
    tasks, (task, state, action, reached) = pooled.mdp, pooled.demos.table.moves
    pair, size = tasks.outcomes.pair, np.int64(tasks.n_states)
    seen = np.flatnonzero((action != UNSEEN) & (reached != UNSEEN))
    keys = tasks.pair_of(task[seen], state[seen], action[seen]) * size + reached[seen]
    move = find(pair * size + tasks.outcomes.next_state, keys)
    made = np.bincount(move, pooled.demos.table.weights[seen], len(pair))
    return made.astype(np.int64), np.bincount(pair, made)[pair].astype(np.int64)
