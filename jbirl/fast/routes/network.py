"""Weighted arcs between nodes and into sinks, and sums over their paths by a sparse factorisation.

    P(node, sink) = Σ over the paths from the node to the sink of Π weights = (I − M)⁻¹ B

All sums are finite exactly when all pivots of I − M are positive. With pivots on the diagonal nothing else is ever
subtracted, so even the smallest sum keeps its digits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sparse
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.sparse.linalg import splu

SINKS_AT_A_TIME = 32

Vector = Float[np.ndarray, " n"]
Indices = Int[np.ndarray, " n"]


class Sums(NamedTuple):
    values: Vector
    pull_back: Callable[[Vector], Vector]
    """From a function's derivatives by the values to those by the inputs."""


def reached(tail: Indices, head: Indices, size: int, starts: Indices) -> Bool[np.ndarray, " size"]:
    ends = np.append(tail, np.full(len(starts), size)), np.append(head, starts)
    graph = sparse.csr_array((np.ones(len(ends[0])), ends), (size + 1, size + 1))
    found = np.zeros(size + 1, bool)
    found[breadth_first_order(graph, size, return_predecessors=False)] = True
    return found[:size]


@dataclass(frozen=True, eq=False)
class Network:
    """A `head` from `nodes` on is a sink."""

    tail: Indices
    head: Indices
    nodes: int
    sinks: int

    def pruned(self, starts: Indices) -> tuple[Network, Indices, Indices]:
        """Only what lies on a path from a start to a sink; the arcs kept; and each node's new number, or −1."""
        size = self.nodes + self.sinks
        kept = reached(self.tail, self.head, size, starts)
        kept &= reached(self.head, self.tail, size, np.arange(self.nodes, size))
        kept[self.nodes :] = True
        arcs, number = np.flatnonzero(kept[self.tail] & kept[self.head]), np.where(kept, np.cumsum(kept) - 1, -1)
        network = Network(number[self.tail[arcs]], number[self.head[arcs]], int(kept.sum()) - self.sinks, self.sinks)
        return network, arcs, number[: self.nodes]

    def connects(self, node: Indices, sink: Indices) -> Bool[np.ndarray, " n"]:
        """Whether there is a path. The node −1 has none."""
        size = self.nodes + self.sinks
        graph = sparse.csr_array((np.ones(len(self.tail)), (self.head, self.tail)), (size, size))
        # A street network is nearly one strong component, so searches among components are short.
        count, component = connected_components(graph, connection="strong")
        ends = component[self.head], component[self.tail]
        between = sparse.csr_array((np.ones(len(self.tail)), ends), (count, count))
        found, order = np.zeros(len(node), bool), np.argsort(sink, kind="stable")
        for some in np.split(order, np.flatnonzero(np.diff(sink[order])) + 1) if len(order) else ():
            leads_there = np.zeros(count, bool)
            start = component[self.nodes + sink[some[0]]]
            leads_there[breadth_first_order(between, start, return_predecessors=False)] = True
            found[some] = leads_there[component[node[some]]]
        return found & (node >= 0)


class Factorisation:
    """P at the given nodes and sinks, by SuperLU and a solve for each sink."""

    def __init__(self, network: Network, node: Indices, sink: Indices) -> None:
        self.network, self.node, self.sink = network, node, sink
        self.inner = np.flatnonzero(network.head < network.nodes)
        self.exits = np.flatnonzero(network.head >= network.nodes)

    def __call__(self, weights: Vector) -> Sums | None:
        """None if some sum is infinite. One that overflows is not a finite number."""
        network, inner = self.network, self.inner
        tail, head, nodes = network.tail[inner], network.head[inner], network.nodes
        system = sparse.eye_array(nodes, format="csc") - sparse.csc_array((weights[inner], (tail, head)), (nodes,) * 2)
        try:
            factors = splu(
                system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True, "Equil": False}
            )
        except RuntimeError:
            return None
        if (factors.U.diagonal() <= 0).any() or (factors.perm_r != factors.perm_c).any():
            return None

        def solved() -> Iterator[tuple[Indices, Indices, Float[np.ndarray, "nodes sinks"], int]]:
            for first in range(0, network.sinks, SINKS_AT_A_TIME):
                count = min(SINKS_AT_A_TIME, network.sinks - first)
                asked = np.flatnonzero((self.sink >= first) & (self.sink < first + count))
                column = network.head[self.exits] - nodes - first
                exits, leaving = self.exits[(column >= 0) & (column < count)], np.zeros((nodes, count), order="F")
                np.add.at(leaving, (network.tail[exits], network.head[exits] - nodes - first), weights[exits])
                yield asked, exits, factors.solve(leaving), first

        def pull_back(by_value: Vector) -> Vector:
            by_weight = np.zeros(len(weights))
            for asked, exits, sums, first in solved():
                source = np.zeros_like(sums)
                np.add.at(source, (self.node[asked], self.sink[asked] - first), by_value[asked])
                adjoint = np.ascontiguousarray(factors.solve(source, "T"))
                by_weight[inner] += np.einsum("as,as->a", adjoint[tail], np.ascontiguousarray(sums)[head])
                by_weight[exits] = adjoint[network.tail[exits], network.head[exits] - nodes - first]
            return by_weight

        values = np.zeros(len(self.node))
        for asked, _, sums, first in solved():
            values[asked] = sums[self.node[asked], self.sink[asked] - first]
        return Sums(values, pull_back)
