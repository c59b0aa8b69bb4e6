"""How far one answer is expected to lower the regret of the mean policy.

    fall = Σ_y P(y) · E[V^π(y) − V^π | y]        π(y) is optimal for the mean reward once y is known

An answer moves that mean by Cov(P(y | θ), reward) / P(y). A policy that is chosen for an estimate of the move looks
good under that estimate even if it is all noise. So each half of the chains chooses, and the other half judges.
Inferred discounts and probabilities move likewise, and values are then taken in the mean world.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Float

from jbirl.analysis.batches import Draws, Worlds, chunk_rows, chunks, evenly_thinned, visits_in
from jbirl.analysis.risk import split_chains
from jbirl.analysis.scenarios import Coefficients, Scenarios
from jbirl.mdp.policies import greedy_policy
from jbirl.posterior import Posterior

# The probability of each answer, for one chunk of the draws after another.
Answers = Callable[[Draws], Iterator[Float[np.ndarray, "chunk queries answers"]]]
# The reward's coefficients, then whatever differs between the draws' worlds.
Points = Float[np.ndarray, "rows numbers"]

MAX_DRAWS = 4096
MIN_QUERIES, MAX_QUERIES, MAX_NUMBERS, DIRECT_SOLVE_COST = 16, 512, 2**23, 8
# Of an answer that is worth a solve, and of a gain beside the values that it is the difference of.
LEAST_CHANCE, LEAST_GAIN = 1e-9, 1e-10


def affordable_queries(scenarios: Scenarios, draws: Draws, answers: int) -> int:
    size = max(scenarios.mdp.legal.size, _points(scenarios, draws[:1]).size)
    size *= DIRECT_SOLVE_COST if scenarios.mdp.kernel.solves_directly else 1
    return int(np.clip(MAX_NUMBERS // (answers * size), MIN_QUERIES, MAX_QUERIES))


def expected_falls(
    scenarios: Scenarios, posterior: Posterior, answers: Answers, start: Float[np.ndarray, " states"]
) -> Float[np.ndarray, " queries"]:
    draws = posterior.flat_draws
    sums = (_points(scenarios, chunk)[:count].sum(axis=0) for chunk, count in chunks(scenarios.mdp, draws))
    mean = sum(sums, np.zeros(1)) / len(draws)
    halves = [
        evenly_thinned(half.reshape(-1, draws.shape[1]), MAX_DRAWS // 2) for half in split_chains(posterior.draws)
    ]
    chances, moves = map(np.stack, zip(*(_moves(scenarios, half, answers) for half in halves), strict=True))
    half, query, answer = np.nonzero(np.broadcast_to(chances.min(axis=0) > LEAST_CHANCE, chances.shape))
    present = _policies(scenarios, mean[None][next(chunk_rows(scenarios.mdp, 1))[0]])[0]
    falls, of_present = np.zeros(chances.shape[1]), None

    def collected(policies: Float[np.ndarray, "chunk states actions"], worlds: Worlds) -> Coefficients:
        return scenarios.collected(policies, visits_in(scenarios.mdp, policies, start, worlds), worlds.probabilities)

    for rows, count in chunk_rows(scenarios.mdp, len(half)):
        policies = _policies(scenarios, mean + moves[half[rows], query[rows], answer[rows]])
        if (policies == present).all():
            continue
        judging = 1 - half[rows], query[rows], answer[rows]
        coefficients, worlds = _apart(scenarios, mean + moves[judging])
        if of_present is None or scenarios.world_varies:
            of_present = collected(np.broadcast_to(present, policies.shape), worlds)
        after, before = coefficients * collected(policies, worlds), coefficients * of_present
        gains = (after - before).sum(axis=1)
        gains *= np.abs(gains) > LEAST_GAIN * np.abs(before).sum(axis=1)
        falls += np.bincount(query[rows[:count]], (chances[judging] * gains)[:count], len(falls)) / 2
    return np.maximum(falls, 0)


def _moves(
    scenarios: Scenarios, draws: Draws, answers: Answers
) -> tuple[Float[np.ndarray, "queries answers"], Float[np.ndarray, "queries answers numbers"]]:
    """Each answer's probability, and how it would move the mean."""
    done, chances, products, total = 0, np.zeros(()), np.zeros(()), np.zeros(())
    for table in answers(draws):
        points = _points(scenarios, draws[done : done + len(table)])
        chances, products = chances + table.sum(axis=0), products + np.tensordot(table, points, (0, 0))
        done, total = done + len(table), total + points.sum(axis=0)
    return chances / done, products / np.maximum(chances, np.finfo(float).tiny)[..., None] - total / done


def _policies(scenarios: Scenarios, chunk: Points) -> Float[np.ndarray, "chunk states actions"]:
    with jax.enable_x64(True):
        q = np.asarray(scenarios.solve(*_apart(scenarios, chunk)))
    return np.asarray(greedy_policy(scenarios.to_act_on(q)))


def _points(scenarios: Scenarios, draws: Draws) -> Points:
    discount, probabilities = scenarios.worlds(draws)
    return np.column_stack(
        [scenarios.coefficients(draws), discount, *([] if probabilities is None else [probabilities])]
    )


def _apart(scenarios: Scenarios, points: Points) -> tuple[Coefficients, Worlds]:
    """A move that was estimated on half of the draws may overshoot a bound."""
    mdp = scenarios.mdp.rolled
    last = points.shape[1] - 1 - scenarios.probabilities_vary * len(mdp.transitions.state)
    discount = points[:, last].clip(0 if scenarios.discount_varies else mdp.discount, mdp.discount)
    probabilities = scenarios.normalised(points[:, last + 1 :]) if scenarios.probabilities_vary else None
    return points[:, :last], Worlds(discount, probabilities)
