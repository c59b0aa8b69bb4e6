"""How many draws a prediction takes. It is counted from the problem's size, so the same question has one answer."""

from __future__ import annotations

import math

import numpy as np

from jbirl.analysis.whatif.cases import Cast
from jbirl.analysis.whatif.quantities import Quantities
from jbirl.analysis.whatif.routes import is_network
from jbirl.analysis.whatif.starts import FOR_EVER, Design
from jbirl.core import limits
from jbirl.mdp.graph import levels_of
from jbirl.problem import Problem

# Work is counted in moves of a world that is solved in one pass. These are measured against that.
WITH_CYCLES, A_STEP, ON_A_NETWORK, A_SIMULATED_DECISION = 25, 0.05, 40, 6
# Draws × √work is held to this, so a problem that is 100 times as costly takes 10 times as long.
EFFORT = 1.6e5
MIN_DRAWS, MAX_DRAWS = 40, 4000
MAX_NUMBERS, MAX_WORK = 2**25, 10**9
# Of each half of a round.
MIN_REPLAYS, MAX_REPLAYS = 8, 128
DECISIONS_A_ROUND, MAX_DECISIONS = 2e6, 5e7


def draws_to_use(whole: Problem, scenario: Problem, design: Design, cases: int) -> int:
    work = cases * (whole.types or 1) * _work(whole, scenario, design)
    limits.require_within(int(work), MAX_WORK, "operations a draw", "the prediction (choose a subject or a task)")
    most = MAX_NUMBERS / (cases * max(Quantities(scenario).size, len(design.members) * scenario.space.size))
    return int(np.clip(min(EFFORT / math.sqrt(work), most), MIN_DRAWS, MAX_DRAWS))


def replays(cast: Cast, design: Design, cases: int) -> tuple[int, int]:
    """How often each half of a round plays the episodes, and the most rounds."""
    decisions = 2 * cases * len(cast.types) * cast.n_draws * _decisions(cast.types[0].observed.episode, design)
    times = int(np.clip(DECISIONS_A_ROUND / decisions, MIN_REPLAYS, MAX_REPLAYS))
    return times, int(np.clip(MAX_DECISIONS / (times * decisions), 1, 25))


def _decisions(episode: np.ndarray, design: Design) -> float:
    steps = design.starts.steps
    return float(np.where(steps == FOR_EVER, np.bincount(episode)[design.starts.observed], steps).sum())


def _work(whole: Problem, scenario: Problem, design: Design) -> float:
    """Of one case under one draw."""
    tasks, starts = scenario.mdp, design.starts
    if not whole.expert.is_stationary:
        return 2 * MIN_REPLAYS * A_SIMULATED_DECISION * _decisions(whole.demos.table.episode, design)
    if is_network(scenario, design):
        return ON_A_NETWORK * len(np.unique(starts.subject)) * len(tasks.pairs.state)
    sizes = np.bincount(tasks.listed_moves.task + 1, minlength=len(tasks) + 1)
    moves = (sizes[0] + sizes[np.unique([starts.task, starts.subject], axis=1)[0] + 1]).sum()
    state, is_never_left = tasks.listed_moves.state, np.bincount(tasks.pairs.state, minlength=tasks.n_states) == 0
    levels = levels_of(state, tasks.outcomes.next_state, is_never_left)
    if levels is not None and levels.max() == 1:
        # Single choices: each subject has only its own.
        return float(len(starts.state) * len(state) / (~is_never_left).sum())
    steps = starts.steps[starts.steps < FOR_EVER].max(initial=0)
    return float(moves * (A_STEP * steps + (tasks.horizon or (1 if levels is not None else WITH_CYCLES))))
