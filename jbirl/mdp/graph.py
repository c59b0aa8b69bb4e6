"""What a world's moves allow, whatever they pay: its order, what can be reached, and where an end is sure."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.core.sparse import spans

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from jbirl.mdp.mdp import Transitions

Edges = Int[np.ndarray, " edges"]
States = Bool[np.ndarray, " states"]


class Exits(NamedTuple):
    """How episodes can be sure to end."""

    safe: Bool[np.ndarray, " entries"]
    """The transitions of the actions that keep an end sure."""
    taken: Int[np.ndarray, " deciding"]
    """A transition of each state that has a safe action. A policy of their actions is sure to end."""
    hopeless: States
    """Where no policy is sure to end."""


def levels_of(state: Edges, next_state: Edges, terminal: States) -> Int[np.ndarray, " states"] | None:
    """`MDP.levels`, by Kahn's algorithm."""
    if not terminal.any() or (state == next_state).any():
        return None
    count = len(terminal)
    predecessors = state[np.argsort(next_state, kind="stable")]
    fan_in, waiting = np.bincount(next_state, minlength=count), np.bincount(state, minlength=count)
    ends, levels = np.cumsum(fan_in), np.full(count, -1)
    front, level = np.flatnonzero(terminal), 0
    while len(front):
        levels[front], sizes = level, fan_in[front]
        before = predecessors[np.arange(sizes.sum()) + np.repeat(ends[front] - sizes.cumsum(), sizes)]
        np.subtract.at(waiting, before, 1)
        front, level = np.unique(before[waiting[before] == 0]), level + 1
    return levels if levels.min() >= 0 else None


def doomed(transitions: Transitions, dead_ends: Int[np.ndarray, " some"], count: int) -> States:
    """The dead ends, and the states at which every action risks a doomed one."""
    state, action, next_state, _ = transitions
    is_first = np.append(True, (np.diff(state) != 0) | (np.diff(action) != 0))
    order, owner = np.argsort(next_state, kind="stable"), state[is_first]
    pair, arrivals = (np.cumsum(is_first) - 1)[order], np.searchsorted(next_state[order], np.arange(count + 1))
    is_safe, left, is_doomed = np.ones(len(owner), bool), np.bincount(owner, minlength=count), np.zeros(count, bool)
    front = dead_ends
    while len(front):
        is_doomed[front] = True
        risky = np.unique(pair[spans(arrivals[front], arrivals[front + 1])[1]])
        risky = risky[is_safe[risky]]
        is_safe[risky] = False
        np.subtract.at(left, owner[risky], 1)
        front = np.unique(owner[risky][left[owner[risky]] == 0])
    return is_doomed


def reachable(source: Edges, target: Edges, start: States) -> States:
    """`start`, and all that edges lead to from it."""
    return np.isfinite(_distances(_graph(source, target, np.ones(len(source)), len(start)), start))


def exits_of(transitions: Transitions, terminal: States, allowed: Bool[np.ndarray, " entries"] | None = None) -> Exits:
    """By dropping the actions that risk a state with no way out, until none is left."""
    state, action, next_state, probability = transitions
    pair = np.cumsum(np.append(False, (np.diff(state) != 0) | (np.diff(action) != 0)))
    safe = np.ones(len(state), bool) if allowed is None else allowed
    # Likely moves are short, so that the policy does not wait on rare ones.
    length = 1 / np.maximum(probability, 1e-6)
    while True:
        distance = _distances(_graph(next_state[safe], state[safe], length[safe], len(terminal)), terminal)
        risky = safe & np.isinf(distance[next_state])
        if not risky.any():
            break
        safe = safe & (np.bincount(pair, risky) == 0)[pair]
    entries = np.flatnonzero(safe)
    entries = entries[np.lexsort((length[entries] + distance[next_state[entries]], state[entries]))]
    return Exits(safe, entries[np.diff(state[entries], prepend=-1) != 0], np.isinf(distance))


def closed_class(source: Edges, target: Edges, count: int) -> Int[np.ndarray, " members"]:
    """States that reach each other and nothing else, in the order of a walk. Every target must be a source too."""
    from scipy.sparse.csgraph import connected_components, depth_first_order

    graph = _graph(source, target, np.ones(len(source)), count)
    component = connected_components(graph, connection="strong")[1]
    leaky = component[source[component[source] != component[target]]]
    return depth_first_order(graph, source[~np.isin(component[source], leaky)][0], return_predecessors=False)


def _graph(source: Edges, target: Edges, length: Float[np.ndarray, " edges"], count: int) -> csr_array:
    """Of several edges between two states, the shortest counts."""
    from scipy.sparse import csr_array

    order = np.argsort(length, kind="stable")
    kept = order[np.unique((source.astype(np.int64) * count + target)[order], return_index=True)[1]]
    return csr_array((length[kept], (source[kept].astype(np.int32), target[kept].astype(np.int32))), (count, count))


def _distances(graph: csr_array, start: States) -> Float[np.ndarray, " states"]:
    from scipy.sparse.csgraph import dijkstra

    return dijkstra(graph, indices=np.flatnonzero(start), min_only=True) if start.any() else np.full(len(start), np.inf)
