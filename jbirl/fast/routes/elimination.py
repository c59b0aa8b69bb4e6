"""A few sums over paths, without a solve for every sink.

Nodes are eliminated in rounds, those of a round being no neighbours of one another:

    M[i, j] += M[i, k] · M[k, j] / (1 − M[k, k])

Each node that is asked about has a source, which is one more row of M, and each sink is one more column. The entry of a
source and a sink is formed only if it is asked for. Which products make each entry is worked out once, so a round is
then one sparse product. The well-connected core that remains is solved densely.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse as sparse
from jaxtyping import Bool, Float
from scipy.linalg import lapack

from jbirl.core.sparse import find, spans
from jbirl.fast.routes.network import Indices, Network, Sums, Vector

# In floating-point operations of dense algebra.
TERM_COST, ROUND_COST = 150, 2e6
MAX_TERMS, MAX_CORE = 20_000_000, 3000
CANDIDATE_SHARE = 0.2


class Round(NamedTuple):
    """Consecutive entries from `first`, each Σ left · right over its terms. Pivots come first, and their rows next."""

    first: int
    starts: Indices
    left: Indices
    right: Indices
    pivots: int
    pivot_of_row: Indices

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + len(self.starts) - 1)

    @property
    def rows(self) -> slice:
        return slice(self.first + self.pivots, self.first + self.pivots + len(self.pivot_of_row))

    def add_up(self, entries: Vector) -> None:
        factors = entries.take(self.left, mode="wrap"), self.right, self.starts
        entries[self.span] = sparse.csr_array(factors, (len(self.starts) - 1, len(entries))) @ entries

    def pull_back(self, entries: Vector, by_entry: Vector) -> None:
        by_term = np.repeat(by_entry[self.span], np.diff(self.starts))
        np.add.at(by_entry, self.left, by_term * entries[self.right])
        np.add.at(by_entry, self.right, by_term * entries[self.left])


class Elimination(NamedTuple):
    """The entries are 1, the arcs' weights, those of the `rounds`, the core's, its solution, and the `answers`."""

    rounds: list[Round]
    core: Round
    core_row: Indices
    core_column: Indices
    core_shape: tuple[int, int]
    """Its nodes and the sinks."""
    answers: Round

    @staticmethod
    def plan(network: Network, node: Indices, sink: Indices) -> Elimination | None:
        """None if the network is so well connected that it would take too much memory."""
        return _Planner(network, node, sink).plan()

    def __call__(self, weights: Vector) -> Sums | None:
        """None if some sum is infinite, or a pivot overflows."""
        entries, gains = np.empty(self.answers.span.stop), []
        entries[0], entries[1 : 1 + len(weights)] = 1, weights
        for one in self.rounds:
            one.add_up(entries)
            pivots = 1 - entries[one.first : one.first + one.pivots]
            if not pivots.min() > 0:
                return None
            gains.append(1 / pivots[one.pivot_of_row])
            entries[one.rows] *= gains[-1]
        self.core.add_up(entries)
        (size, sinks), solution = self.core_shape, slice(self.core.span.stop, self.answers.first)
        # The sources' entries come last in the core, and take no part in its solve.
        inner = slice(self.core.first, self.core.first + len(self.core_row))
        dense = np.zeros((size, size + sinks), order="F")
        dense[self.core_row, self.core_column] = entries[inner]
        if (system := _Dense.of(dense[:, :size])) is None:
            return None
        sums = system.solve(dense[:, size:])
        entries[solution] = sums.ravel("F")
        self.answers.add_up(entries)

        def pull_back(by_value: Vector) -> Vector:
            by_entry = np.zeros(len(entries))
            by_entry[self.answers.span] = by_value
            self.answers.pull_back(entries, by_entry)
            adjoint = system.solve_transposed(by_entry[solution].reshape(sums.shape, order="F"))
            by_entry[inner] = np.hstack([adjoint @ sums.T, adjoint])[self.core_row, self.core_column]
            self.core.pull_back(entries, by_entry)
            for one, gain in zip(self.rounds[::-1], gains[::-1], strict=True):
                by_entry[one.rows] *= gain
                by_pivot = np.bincount(one.pivot_of_row, by_entry[one.rows] * entries[one.rows], one.pivots)
                by_entry[one.first : one.first + one.pivots] = by_pivot
                one.pull_back(entries, by_entry)
            return by_entry[1 : 1 + len(weights)]

        return Sums(entries[self.answers.span], pull_back)


class _Dense(NamedTuple):
    """The factors of ((I − M)·scale)ᵀ. Its diagonal dominates, so LAPACK swaps no rows, which would cost digits."""

    factors: Float[np.ndarray, "size size"]
    swaps: Indices
    scale: Float[np.ndarray, "size 1"]

    @staticmethod
    def of(weights: Float[np.ndarray, "size size"]) -> _Dense | None:
        system, ones = np.eye(len(weights)) - weights, np.ones((len(weights), 1))
        factors, swaps, _ = lapack.dgetrf(system.T)
        plain = _Dense(factors, swaps, ones)
        if (plain.swaps == np.arange(len(weights))).all():
            return plain if (plain.factors.diagonal() > 0).all() else None
        # This is positive exactly when the sums are finite.
        scale = plain.solve(ones)
        if not (np.isfinite(scale) & (scale > 0)).all():
            return None
        factors, swaps, _ = lapack.dgetrf((system * scale.T).T)
        return _Dense(factors, swaps, scale)

    def solve(self, columns: Float[np.ndarray, "size n"]) -> Float[np.ndarray, "size n"]:
        return self.scale * lapack.dgetrs(self.factors, self.swaps, columns, trans=1)[0]

    def solve_transposed(self, columns: Float[np.ndarray, "size n"]) -> Float[np.ndarray, "size n"]:
        return lapack.dgetrs(self.factors, self.swaps, self.scale * columns)[0]


class _Planner:
    """An entry's key is row × width + column. Rows from `nodes` on are sources, and such columns are sinks."""

    def __init__(self, network: Network, node: Indices, sink: Indices) -> None:
        self.nodes, self.sinks, self.width = network.nodes, network.sinks, np.int64(network.nodes + network.sinks)
        asked, source = np.unique(node, return_inverse=True)
        self.questions, self.sink = np.argsort(source, kind="stable"), self.nodes + sink
        self.questions_from = np.searchsorted(source[self.questions], np.arange(len(asked) + 1))
        arcs = len(network.tail)
        rows, columns = np.append(network.tail, self.nodes + np.arange(len(asked))), np.append(network.head, asked)
        keys = rows * self.width + columns
        # The key that each term adds to, and the numbers of its two factors. Entry 0 is the number 1.
        self.terms = [_term(keys, np.append(1 + np.arange(arcs), np.zeros(len(asked), int)), np.zeros(len(keys)))]
        self.answer_terms: list[tuple[Indices, Indices, Indices]] = []
        self.keys, self.remains, self.count = _distinct(keys), np.ones(self.nodes, bool), 1 + arcs
        self.numbered: list[tuple[int, Indices, int, Indices]] = []

    def plan(self) -> Elimination | None:
        generator = np.random.default_rng(0)
        while self._eliminate(generator):
            pass
        size = int(self.remains.sum())
        if size > MAX_CORE:
            return None
        row, column = np.divmod(self.keys, self.width)
        place, in_core = np.append(np.cumsum(self.remains) - 1, size + np.arange(self.sinks)), row < self.nodes
        first = self._number(self.keys)
        question, entry = self._questions(row)
        solution = self.count + (self.sink[question] - self.nodes) * size + place[column[entry]]
        self.answer_terms.append(_term(question, first + entry, solution))
        self.count += size * self.sinks

        keys = np.concatenate([keys for _, keys, _, _ in self.numbered])
        order, lowest = np.argsort(keys).astype(np.int32), self.numbered[0][0]
        keys = keys[order]
        for at, (key, left, right) in enumerate(self.terms):
            self.terms[at] = order[np.searchsorted(keys, key)], left, right
        starts, left, right = _by_target(self.terms, len(keys))
        rounds = []
        for first, keys, pivots, pivot_of_row in self.numbered:
            own = starts[first - lowest : first - lowest + len(keys) + 1]
            terms = slice(own[0], own[-1])
            rounds.append(
                Round(first, own - own[0], left[terms].astype(np.intp), right[terms].copy(), pivots, pivot_of_row)
            )
        answers = Round(self.count, *_by_target(self.answer_terms, len(self.sink)), 0, np.zeros(0, int))
        cells = place[row[in_core]], place[column[in_core]]
        return Elimination(rounds[:-1], rounds[-1], *cells, (size, self.sinks), answers)

    def _eliminate(self, generator: np.random.Generator) -> bool:
        """One more round, if that is cheaper than leaving its nodes to the core."""
        nodes, size = self.nodes, int(self.remains.sum())
        row, column = np.divmod(self.keys, self.width)
        is_pivot = np.zeros(max(self.width, row.max() + 1), bool)
        is_pivot[:nodes] = self._independent(row, column, generator)
        pivots, off_diagonal = np.flatnonzero(is_pivot), row != column
        in_row, in_column = is_pivot[row], is_pivot[column]
        rows, columns = np.flatnonzero(in_row & off_diagonal), np.flatnonzero(in_column & off_diagonal)
        # A source is multiplied only by the part of the pivot's row that leads to nodes.
        ends = column[columns] * self.width + np.where(row[columns] < nodes, self.width, nodes)
        begin, end = (np.searchsorted(self.keys[rows], key) for key in (column[columns] * self.width, ends))
        terms = int((end - begin).sum())
        is_dearer = TERM_COST * terms + ROUND_COST > len(pivots) * (2 * size**2 + 4 * size * self.sinks)
        if is_dearer or len(pivots) == size or terms + sum(len(part[0]) for part in self.terms) > MAX_TERMS:
            return False

        keys = np.concatenate([pivots * self.width + pivots, self.keys[rows], self.keys[columns]])
        first_row = self._number(keys, len(pivots), np.searchsorted(pivots, row[rows])) + len(pivots)
        first_column = first_row + len(rows)
        left, right = spans(begin, end)
        made = row[columns][left] * self.width + column[rows][right]
        self.terms.append(_term(made, first_column + left, first_row + right))
        question, entry = self._questions(row[columns])
        found = find(self.keys[rows], column[columns][entry] * self.width + self.sink[question])
        exists = found >= 0
        self.answer_terms.append(_term(question[exists], first_column + entry[exists], first_row + found[exists]))
        self.keys = _distinct(np.append(self.keys[~(in_row | in_column)], made))
        self.remains[pivots] = False
        return True

    def _independent(self, row: Indices, column: Indices, generator: np.random.Generator) -> Bool[np.ndarray, " nodes"]:
        """Nodes of few neighbours, no two of which are neighbours."""
        inner = (row < self.nodes) & (column < self.nodes) & (row != column)
        tail, head = row[inner], column[inner]
        fill = np.bincount(tail, minlength=self.nodes) * np.bincount(head, minlength=self.nodes)
        fill = fill + generator.random(self.nodes)
        is_open = self.remains & (fill <= np.quantile(fill[self.remains], CANDIDATE_SHARE))
        chosen = np.zeros(self.nodes, bool)
        while is_open.any():
            both = is_open[tail] & is_open[head]
            tail, head, lowest = tail[both], head[both], is_open.copy()
            lowest[np.where(fill[tail] > fill[head], tail, head)] = False
            chosen |= lowest
            is_open &= ~lowest
            is_open[tail[lowest[head]]] = is_open[head[lowest[tail]]] = False
        return chosen

    def _number(self, keys: Indices, pivots: int = 0, pivot_of_row: Indices | None = None) -> int:
        self.numbered.append((self.count, keys, pivots, np.zeros(0, int) if pivot_of_row is None else pivot_of_row))
        self.count += len(keys)
        return self.count - len(keys)

    def _questions(self, row: Indices) -> tuple[Indices, Indices]:
        """Each question with each of these entries that is in its source's row."""
        entries = np.flatnonzero(row >= self.nodes)
        source = row[entries] - self.nodes
        entry, at = spans(self.questions_from[source], self.questions_from[source + 1])
        return self.questions[at], entries[entry]


def _term(target: Indices, left: np.ndarray, right: np.ndarray) -> tuple[Indices, Indices, Indices]:
    return target, left.astype(np.int32), right.astype(np.int32)


def _distinct(keys: Indices) -> Indices:
    keys = np.sort(keys)
    return keys[np.append(True, keys[1:] != keys[:-1])]


def _by_target(terms: list[tuple[Indices, Indices, Indices]], targets: int) -> tuple[Indices, Indices, Indices]:
    target, left, right = map(np.concatenate, zip(*terms, strict=True))
    terms.clear()
    # Converting to rows is a counting sort.
    place = np.arange(len(target), dtype=np.int32)
    rows = sparse.csr_array((np.ones(len(place), bool), (target.astype(np.int32), place)), (targets, len(place)))
    return rows.indptr, left[rows.indices], right[rows.indices]
