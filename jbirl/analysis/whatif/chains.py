"""Expected visits in a Markov chain whose edges are fixed, under one set of chances for each lane."""

from __future__ import annotations

import functools

import numpy as np
import scipy.sparse as sparse
from jaxtyping import Bool, Float
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from jbirl.mdp.graph import levels_of
from jbirl.mdp.task_table import Positions

ByNode = Float[np.ndarray, "nodes lanes"]
ByEdge = Float[np.ndarray, "edges lanes"]

# Rounding may put a result out by this share, and does so from a pivot of about the second number down.
MAX_ERROR, LEAST_PIVOT = 1e-4, 1e-11


def summing(group: Positions, groups: int) -> sparse.csr_array:
    """The matrix that adds up rows by their group."""
    return sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))), (groups, len(group)))


class Chain:
    """A walk stops at a node that has no edges."""

    def __init__(self, tail: Positions, head: Positions, size: int) -> None:
        self.tail, self.head, self.size = tail, head, size
        self.stops = np.bincount(tail, minlength=size) == 0
        self._arriving = summing(head, size)

    def after(self, taken: ByEdge) -> ByNode:
        return self._arriving @ taken

    @functools.cached_property
    def closed_class(self) -> Positions:
        """Numbers the sets of nodes that a walk goes round for ever, with −1 for every other node."""
        graph = sparse.csr_array((np.ones(len(self.tail)), (self.tail, self.head)), (self.size,) * 2)
        count, part = connected_components(graph, connection="strong")
        is_closed = np.ones(count, bool)
        is_closed[part[self.tail[part[self.tail] != part[self.head]]]] = is_closed[part[self.stops]] = False
        return np.where(is_closed, np.cumsum(is_closed) - 1, -1)[part]

    def visits(self, start: ByNode, chances: ByEdge) -> ByNode | None:
        """x = start + Pᵀx, until the walk stops or enters a closed class. None if that takes too long for float64."""
        if self._levels is not None:
            visits = start.copy()
            for nodes, edges, arriving in self._levels:
                visits[nodes] += arriving @ (visits[self.tail[edges]] * chances[edges])
            return visits
        goes_on = ~self.stops & (self.closed_class < 0)
        if (factors := _factorised(self._balance(goes_on, chances))) is None:
            return None
        visits = factors.solve(start.T.ravel()).reshape(-1, self.size).T
        lost = np.abs(visits[~goes_on].sum(axis=0) - start.sum(axis=0))
        return visits.clip(0) if (lost <= MAX_ERROR * start.sum(axis=0)).all() else None

    def long_run(self, start: ByNode, chances: ByEdge) -> ByNode | None:
        """Each closed class's stationary π = Pᵀπ, times the chance of entering it. None if walks mix too slowly."""
        members, lanes = np.flatnonzero(self.closed_class >= 0), start.shape[1]
        _, first, which = np.unique(self.closed_class[members], return_index=True, return_inverse=True)
        if len(first) == 1:
            entering = start.sum(axis=0, keepdims=True)
        elif (visits := self.visits(start, chances)) is not None:
            entering = summing(which, len(first)) @ visits[members]
        else:
            return None
        # A class's balance equations add up to 0, so adding Σπ to one of them makes it say what that sum is.
        sums = sparse.csc_array((np.ones(len(members)), (members[first][which], members)), (self.size,) * 2)
        system = self._balance(self.closed_class >= 0, chances) + sparse.kron(sparse.eye_array(lanes), sums, "csc")
        if (factors := _factorised(system)) is None or np.abs(factors.U.diagonal()).min() < LEAST_PIVOT:
            return None
        known = np.zeros((lanes, self.size))
        known[:, members[first]] = entering.T
        return factors.solve(known.ravel()).reshape(known.shape).T.clip(0)

    def _balance(self, goes_on: Bool[np.ndarray, " nodes"], chances: ByEdge) -> sparse.csc_array:
        """I − Pᵀ, a block for each lane. The diagonal is summed from the ways out, since 1 − P(stay) loses digits."""
        edges = np.flatnonzero(goes_on[self.tail] & (self.tail != self.head))
        leaving = summing(self.tail[edges], self.size) @ chances[edges] + ~goes_on[:, None]
        nodes, block = np.arange(self.size), self.size * np.arange(chances.shape[1])[:, None]
        row, column = ((block + np.append(end[edges], nodes)).ravel() for end in (self.head, self.tail))
        return sparse.csc_array((np.vstack([-chances[edges], leaving]).T.ravel(), (row, column)), (leaving.size,) * 2)

    @functools.cached_property
    def _levels(self) -> list[tuple[Positions, Positions, sparse.csr_array]] | None:
        """Without cycles: nodes in an order in which each follows all that lead to it, and the edges into them."""
        if (level := levels_of(self.tail, self.head, self.stops)) is None:
            return None
        order, found = np.argsort(-level[self.head], kind="stable"), []
        for edges in np.split(order, np.flatnonzero(np.diff(level[self.head[order]])) + 1):
            nodes, which = np.unique(self.head[edges], return_inverse=True)
            found.append((nodes, edges, summing(which, len(nodes))))
        return found


def _factorised(system: sparse.csc_array) -> sparse.linalg.SuperLU | None:
    try:
        return splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0.1, options={"SymmetricMode": True, "Equil": False})
    except RuntimeError:
        return None
