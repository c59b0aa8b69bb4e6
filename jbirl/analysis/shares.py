"""Whether an inferred probability contradicts the share of its action's moves that were seen."""

from __future__ import annotations

import numpy as np
from scipy.special import betainc

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.rivals import ALARMS_A_CHECK, Finding
from jbirl.core.wording import either
from jbirl.model.dynamics import move_labels
from jbirl.model.observed_moves import observed_moves
from jbirl.problem import Problem

PROBABILITIES, MIN_DRAWS = 2**22, 32


def contradicted_move(problem: Problem, draws: Draws) -> list[Finding]:
    """The choices inform the probabilities too, and a wrong model of them can outweigh what was seen.

    Each count gets a binomial test, with the check's false alarms shared among them all.
    """
    if problem.dynamics is None or not problem.dynamics.are_true:
        return []
    made, taken = observed_moves(problem)
    some = evenly_thinned(
        problem.space.split(problem.typical(draws))["world"], max(MIN_DRAWS, PROBABILITIES // len(made))
    )
    inferred = problem.dynamics.on_host(some).mean(axis=0)
    tested = np.flatnonzero((taken > 0) & (inferred < 1))
    # Too few of one move are too many of the others, so both tails are upper ones.
    counts, chances = np.array([made, taken - made])[:, tested], np.array([inferred, 1 - inferred])[:, tested]
    tail = np.where(counts > 0, betainc(counts.clip(1), taken[tested] - counts + 1, chances.clip(0, 1)), 1).min(axis=0)
    if not (failed := tail * counts.size < ALARMS_A_CHECK).any():
        return []
    is_in_excess = (made > taken * inferred)[tested]
    worst = np.lexsort((tail, ~is_in_excess, ~failed))[0]
    move = tested[worst]
    labels = {name: column[move] for name, column in move_labels(problem.mdp).items()}
    task = f" in task {labels['task']!r}" if labels.get("task") else ""
    others = len(np.unique(problem.mdp.listed_moves.pair[tested[failed]])) - 1
    text = (
        f"At state {labels['state']!r}{task}, action {labels['action']!r} led to {labels['next_state']!r} "
        f"{made[move]:,} times in {taken[move]:,}, a share of {made[move] / taken[move]:.3f}, but the probability is "
        f"inferred as {inferred[move]:.3f}" + f"; as clearly off: {others:,} more of the actions" * bool(others) + "."
    )
    cure = (
        f"giving the probabilities in {either('the transitions', '--transitions')}, "
        "since the choices pull them away from what was seen"
    )
    return [Finding(-float(np.log(max(tail[worst], 1e-300))), text, cure)]
