"""Which parameters a metric relates to which."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from jbirl.core.sparse import rank_in_group
from jbirl.mdp.mdp import MDP
from jbirl.model.model import Model
from jbirl.targets.joint_centring import EXACT_COLUMNS

MAX_DENSE_STATES = 400
MAX_DENSE_PARAMETERS = 2000
MAX_DENSE_PROBABILITIES = 100
NEIGHBOURS = 40
ADJACENT = 8


def neighbours_of(model: Model) -> Int[np.ndarray, "parameters neighbours"] | None:
    """None for all to all. Many states are each related to the nearest, and many other parameters to none."""
    size, is_by_state = len(model.parameters), model.reward is None and not model.has_tasks and model.space.held is None
    # The coordinates of a prior that reads inputs are not the states' own.
    is_whitened = model.layout.learned is not None and model.layout.learned.reads_inputs
    most = EXACT_COLUMNS if is_whitened else MAX_DENSE_STATES if is_by_state else MAX_DENSE_PARAMETERS
    if size - loose_parameters(model) <= most:
        return None
    if is_whitened or not is_by_state:
        return np.full((size, 0), -1, np.int32)
    nearby = _nearest_states(model.mdp, NEIGHBOURS)
    return np.pad(nearby, ((0, size - len(nearby)), (0, 0)), constant_values=-1)


def loose_parameters(model: Model) -> int:
    """How many of the last are related to none. Observed moves leave unknown probabilities nearly independent."""
    count = model.sections.probabilities
    return count if count > MAX_DENSE_PROBABILITIES else 0


def _nearest_states(mdp: MDP, count: int) -> Int[np.ndarray, "states count"]:
    """For each state, the others that are fewest transitions away in either direction, padded with −1."""
    state, _, next_state, _ = mdp.transitions
    size = np.int64(mdp.n_states)
    source, target = np.divmod(np.unique(np.concatenate([state * size + next_state, next_state * size + state])), size)
    rank = rank_in_group(source)
    # The extra row makes the padding its own neighbour.
    adjacent = np.full((size + 1, ADJACENT), -1, np.int32)
    adjacent[source[rank < ADJACENT], rank[rank < ADJACENT]] = target[rank < ADJACENT]
    found = np.arange(size, dtype=np.int32)[:, None]
    for _ in range(count // 2):
        candidates = np.hstack([found, adjacent[found].reshape(size, -1)])
        order = np.argsort(candidates, axis=1, kind="stable")
        repeated = np.diff(np.take_along_axis(candidates, order, axis=1), axis=1, prepend=-1) == 0
        np.put_along_axis(candidates, order, np.where(repeated, -1, np.take_along_axis(candidates, order, 1)), axis=1)
        first = np.argsort(candidates < 0, axis=1, kind="stable")[:, : count + 1]
        found, before = np.take_along_axis(candidates, first, axis=1), found
        if np.array_equal(found, before):
            break
    return found[:, 1:]
