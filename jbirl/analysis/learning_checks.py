"""A learner's data against studies simulated from its fit: learning curves, and which choices are repeated."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jbirl.analysis.aftermath import CERTAIN, LIKELY, UNLIKELY, Aftermath, Payoffs
from jbirl.analysis.episode_checks import MIN_STUDIES, PATIENCE, SUFFIXES, observed_and_simulated, whole_lives
from jbirl.analysis.players import Players
from jbirl.analysis.playing import Observed, decisions
from jbirl.core.errors import InputError
from jbirl.core.sparse import rank_in_group
from jbirl.data.decisions import Decisions
from jbirl.data.tallies import Indices
from jbirl.mdp.tasks import Tasks
from jbirl.model.evidence.sequences import life_of_each_row
from jbirl.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

PERIODS, RESULTS_SHOWN = 20, 3
MOVES = {CERTAIN: "", LIKELY: "likely", UNLIKELY: "unlikely"}


@dataclasses.dataclass(frozen=True, eq=False)
class LearningCheck:
    """Each measure as observed, and with `_simulated`, `_q05` and `_q95` its mean and 90% interval in simulations."""

    curves: pd.DataFrame
    """By the mean `episode` of each period, from 1. `best` is the share of choices of the action that paid most at that
    state in that period, or without outcomes that its chooser took most. Then comes the `payoff`, or else `length`."""
    repeats: pd.DataFrame
    """The share of choices that `repeat` the last one at their state, by its `result` and by how likely its `move` was.
    Where some moves are likelier than others, only the choices after those count."""


def check_learning(posterior: Posterior, *, seed: int = 0) -> LearningCheck:
    """Play the fitted subjects' lives again, as `replay` does, in 19 studies under draws from the posterior."""
    import pandas as pd

    posterior.require_converged()
    problem, payoffs = posterior.require_problem(), Payoffs.of(posterior)
    if not (problem.expert.remembers and problem.demos.n_decisions):
        raise InputError("only the decisions of an agent that remembers have learning curves")
    tasks, (studies, life) = problem.in_tasks.mdp, _studies(posterior, np.random.default_rng(seed))
    trial = rank_in_group(life)
    period = trial // -(-(trial.max() + 1) // PERIODS)
    curves = np.array([_curves(tasks, study, life, period, payoffs) for study in studies])
    columns = {"episode": 1 + np.bincount(period, trial) / np.bincount(period)}
    for name, values in zip(("best", "payoff" if payoffs.weights else "length"), curves.swapaxes(0, 1), strict=True):
        columns |= _beside_simulated(name, values)

    afters = [Aftermath.of(tasks, study, life[study.episode], payoffs) for study in studies]
    moves = [LIKELY, UNLIKELY] if (afters[0].move == UNLIKELY).any() else [CERTAIN]
    counts = np.bincount(afters[0].result[np.isin(afters[0].move, moves)])
    cells = [(result, move) for result in np.argsort(-counts)[:RESULTS_SHOWN] if counts[result] for move in moves]
    cells.sort(key=lambda cell: -cell[0])
    shares = np.array([[_repeated(*both, *cell) for cell in cells] for both in zip(studies, afters, strict=True)])
    names = ["paid less", "paid more"] if payoffs.weights else [f"ended at {state}" for state in tasks.states]
    index = pd.MultiIndex.from_tuples([(names[one], MOVES[move]) for one, move in cells], names=["result", "move"])
    repeats = pd.DataFrame(_beside_simulated("repeat", shares), index).dropna()
    return LearningCheck(pd.DataFrame(columns).set_index("episode"), repeats)


def _studies(posterior: Posterior, generator: np.random.Generator) -> tuple[list[Decisions], Indices]:
    """The observed study and then the simulated ones, with the same episodes, and each episode's life."""
    problem, flat = posterior.require_problem(), posterior.flat_draws
    demos, names = problem.in_tasks.demos, problem.expert.outcomes
    observed, life = Observed.of(demos, PATIENCE), np.zeros(demos.n_episodes, int)
    life[demos.table.episode] = life_of_each_row(demos.table, problem.expert)
    kept = whole_lives(generator, observed)
    starts, draw = observed.starts.take(np.tile(kept, MIN_STUDIES)), np.arange(MIN_STUDIES).repeat(len(kept))
    players = Players.of(problem, flat[generator.choice(len(flat), MIN_STUDIES)])
    steps = list(decisions(generator, players, starts, draw))
    episode, _, state, action, reached = (np.concatenate([step[at] for step in steps]) for at in range(5))
    outcomes = {name: np.concatenate([step.columns[name] for step in steps]) for name in names}
    played = Decisions(episode, starts.task[episode], state, action, reached, columns=outcomes)
    studies = [played.take(np.flatnonzero(draw[episode] == study)) for study in range(MIN_STUDIES)]
    first = demos.table.take(np.flatnonzero(np.isin(demos.table.episode, kept)))
    return [first, *studies], np.unique(life[kept], return_inverse=True)[1]


def _curves(
    tasks: Tasks, study: Decisions, life: Indices, period: Indices, payoffs: Payoffs
) -> Float[np.ndarray, "2 periods"]:
    place = np.unique(tasks.key(study.task, study.state), return_inverse=True)[1]
    # Payoffs may change over time, and what a life takes most is its own.
    within = (period if payoffs.weights else life)[study.episode]
    place = np.unique(within * np.int64(place.max() + 1) + place, return_inverse=True)[1]
    _, first, pair, times = np.unique(place * np.int64(len(tasks.actions)) + study.action, True, True, True)
    merit = np.bincount(pair, payoffs.from_there(study)) / times if payoffs.weights else times
    order, best = np.argsort(merit, kind="stable"), np.empty(place.max() + 1, int)
    best[place[first][order]] = order
    when, amounts = period[study.episode], payoffs.at_once(study) if payoffs.weights else None
    return np.array(
        [np.bincount(when, best[place] == pair) / np.bincount(when), np.bincount(when, amounts) / np.bincount(period)]
    )


def _repeated(study: Decisions, after: Aftermath, result: int, move: int) -> float:
    rows = (after.result == result) & (after.move == move)
    return float((study.action == after.action)[rows].mean()) if rows.any() else np.nan


def _beside_simulated(name: str, values: Float[np.ndarray, "studies n"]) -> dict[str, np.ndarray]:
    return {name + suffix: part for suffix, part in zip(SUFFIXES, observed_and_simulated(values), strict=True)}
