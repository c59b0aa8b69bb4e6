"""Fit HMC's force to where the chains are: how few sweeps it can make do with, and how much to smooth it."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jbirl.mdp.fixed_point import best_momentum, sweeps_to_shrink
from jbirl.model.likelihood import Truncation
from jbirl.model.problem import Problem

# A force error e, in whitened units, puts the energy of a trajectory of unit length out by about |e|.
FORWARD_ERROR = 0.5
ADJOINT_ERROR = 0.2
PROBED_MOVES = 2000
# Turns a median absolute deviation into one and a half sds.
TIE_SPREAD = 2.2


def _truncation(forward: tuple[int, float], adjoint: tuple[int, float], width: float = 0.0) -> Truncation:
    return Truncation(*(np.array(number) for number in (*forward, *adjoint, width)))


def _cautious(problem: Problem) -> tuple[int, float]:
    """Pairs of sweeps, and a momentum, that are enough on any world."""
    sweeps = sweeps_to_shrink(0.01 / math.sqrt(1 + problem.demos.n_decisions), problem.mdp.discount)
    return math.ceil(sweeps / 2), 1.0


def cautious_truncation(problem: Problem) -> Truncation:
    return _truncation(_cautious(problem), _cautious(problem))


def tie_width(problem: Problem, hints: Float[np.ndarray, "chains states"], step_size: float) -> float:
    """About how far one leapfrog step moves the gap between two actions' Q.

    The gradient jumps where the greedy action changes, and each jump costs leapfrog energy. Spreading it over a
    step or so allows longer steps. The chains' differences in value between neighbouring states stand in for the gaps.
    """
    state, _, next_state, _ = problem.mdp.transitions
    moves = np.flatnonzero((problem.demos.counts.sum(axis=1)[state] > 0) & (state != next_state))
    if not len(moves):
        return 0.0
    moves = moves[:: math.ceil(len(moves) / PROBED_MOVES)]
    gaps = hints[:, state[moves]] - hints[:, next_state[moves]]
    return TIE_SPREAD * step_size * float(np.median(np.abs(gaps - np.median(gaps, axis=0))))


def cheapest_truncation(
    problem: Problem, width: float, whitened_forces: Callable[[Truncation], Float[np.ndarray, "probes free"]]
) -> Truncation:
    most, _ = _cautious(problem)
    ample = 2 * most, 1.0
    boost = best_momentum(problem.mdp.discount) - 1

    def cheapest(truncate: Callable[[tuple[int, float]], Truncation], allowed: float) -> tuple[int, float]:
        exact = whitened_forces(truncate(ample))

        def is_enough(pairs: int, momentum: float) -> bool:
            with np.errstate(all="ignore"):
                errors = np.square(whitened_forces(truncate((pairs, momentum))) - exact).sum(axis=1)
            # A rare large error, from a changed greedy action, loses one proposal however large it is.
            return bool(np.minimum(errors, 25).mean() <= allowed**2)

        best = ample
        for momentum in (1 + boost, 1 + boost / 2, 1.0):
            # Momentum has no guarantee, so it counts only where it clearly saves sweeps.
            low, high = 0, min(best[0] - 1, most if momentum == 1 else most * 2 // 3)
            if high < 1 or not is_enough(high, momentum):
                continue
            while high - low > max(1, high // 8):
                middle = (low + high) // 2
                low, high = (low, middle) if is_enough(middle, momentum) else (middle, high)
            best = high, momentum
        return best

    forward = cheapest(lambda choice: _truncation(choice, (most, 1.0), width), FORWARD_ERROR)
    return _truncation(forward, cheapest(lambda choice: _truncation(forward, choice, width), ADJOINT_ERROR), width)
