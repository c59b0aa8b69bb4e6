"""Comparing models by leave-one-out prediction, with Pareto-smoothed importance sampling (PSIS).

    elpd = Σ_i log p(y_i | the other decisions)        (Vehtari, Gelman and Gabry 2017)

Decisions for the same action at the same state have the same term, so it is computed once for each such observation.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.choices import log_policies, log_sum
from jbirl.analysis.scenarios import Scenarios
from jbirl.analysis.tasks import in_one_world
from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.model.demonstrations import Demonstrations

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_PARETO_K = 0.7
MIN_DRAWS, MAX_DRAWS = 2000, 40_000
MIN_DRAWS_OF_TASKS = 320
VALUES_A_BLOCK = 2**25
# Weights that all lie within this of each other, in logs, can do no harm whatever their tail's shape.
EVEN_WEIGHTS = 0.01
# With draws thinned to a few hundred, some of thousands of estimates of k are high by chance, so more count as even.
EVEN_WEIGHTS_IF_THINNED = 1.0
TIE_BREAK = 1e-9


class Observation(NamedTuple):
    """In words, which do not depend on the order of a world's labels. Only a horizon tells steps apart."""

    state: str
    outcome: str
    step: int | None

    def __str__(self) -> str:
        return f"{self.outcome} at state {self.state!r}{'' if self.step is None else f' (step {self.step})'}"


Observations = dict[Observation, int]
"""How often each was seen, in the order of `pointwise_log_likelihood`."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    table: pd.DataFrame
    """`run, elpd, elpd_se, difference, difference_se, worst_k`, in nats, best first."""
    units: int
    """How many subjects, episodes or decisions the standard errors treat as independent."""
    cautions: tuple[str, ...]
    """A sentence for each run whose `elpd` cannot be trusted."""

    def __repr__(self) -> str:
        return "\n".join([self.table.to_string(index=False, float_format="{:z.2f}".format), *self.cautions])


class LeaveOneOut(NamedTuple):
    elpd: Float[np.ndarray, " observations"]
    pareto_k: Float[np.ndarray, " observations"]
    """−inf where the weights are even."""
    trusted_k: float


def compare(runs: Mapping[str, Posterior] | Sequence[Posterior], *, names: Sequence[str] | None = None) -> Comparison:
    """Rank runs on the same observations by `elpd`. They are named by their keys, by `names`, or from 0."""
    labels, posteriors = _named(runs, names)
    whole, posteriors = posteriors, [in_one_world(run, least_draws=MIN_DRAWS_OF_TASKS)[0] for run in posteriors]
    all_demos = [Scenarios.of(posterior).problem.decisions for posterior in posteriors]
    observations = [_observations(demos) for demos in all_demos]
    timed = [demos.mdp.rolled is not demos.mdp for demos in all_demos]
    finest = int(np.argmax(timed))
    keys, orders = sorted(observations[finest]), []
    for label, seen, has_steps in zip(labels, observations, timed, strict=True):
        own, expected = [key if has_steps else key._replace(step=None) for key in keys], Counter[Observation]()
        for key, finer in zip(own, keys, strict=True):
            expected[key] += observations[finest][finer]
        _require_same(labels[finest], dict(expected), label, seen)
        position = {key: at for at, key in enumerate(seen)}
        orders.append(np.array([position[key] for key in own]))
    if not observations[0]:
        raise InputError("there are no decisions to compare the runs on")
    counts = np.array([observations[finest][key] for key in keys])
    by_unit = _coarsest_units(
        [run[:2] for run in zip(all_demos, orders, timed, strict=True) if run[2] == timed[finest]]
    )

    results = [
        leave_one_out(run, EVEN_WEIGHTS_IF_THINNED if run.draws.size < given.draws.size else EVEN_WEIGHTS)
        for run, given in zip(posteriors, whole, strict=True)
    ]
    elpd = np.array([result.elpd[order] for result, order in zip(results, orders, strict=True)])
    difference = elpd - elpd[np.argmax(elpd @ counts)]
    worst = np.array([result.pareto_k.max() for result in results])
    table = pd.DataFrame(
        {
            "run": labels,
            "elpd": elpd @ counts,
            "elpd_se": [_standard_error(row, counts, by_unit) for row in elpd],
            "difference": difference @ counts,
            "difference_se": [_standard_error(row, counts, by_unit) for row in difference],
            "worst_k": np.where(worst > -np.inf, worst, 0.0),
        }
    )
    return Comparison(
        table.sort_values("elpd", ascending=False, kind="stable", ignore_index=True),
        int(counts.sum()) if by_unit is None else by_unit.shape[0],
        tuple(caution for run in zip(labels, observations, results, strict=True) for caution in _cautions(*run)),
    )


def leave_one_out(posterior: Posterior, even: float = EVEN_WEIGHTS) -> LeaveOneOut:
    from arviz_stats.base import array_stats

    scenarios = Scenarios.of(posterior)
    count = sum(np.count_nonzero(tally.counts) for tally in scenarios.problem.decisions.tallies)
    draws = evenly_thinned(posterior.flat_draws, int(np.clip(VALUES_A_BLOCK // count, MIN_DRAWS, MAX_DRAWS)))
    efficiency = min(1.0, float(np.median(posterior.diagnostics.ess_bulk)) / len(draws))
    elpd, pareto_k = np.empty((2, count))
    # Solving again for each block keeps the memory bounded.
    for block in np.array_split(np.arange(count), math.ceil(count * len(draws) / VALUES_A_BLOCK)):
        for index, terms in zip(block, pointwise_log_likelihood(scenarios, draws, block).T, strict=True):
            if np.ptp(terms) < even:
                elpd[index], pareto_k[index] = math.log(len(terms)) - log_sum(-terms), -np.inf
                continue
            with np.errstate(all="ignore"):
                log_weights, k = array_stats.psislw(np.ascontiguousarray(terms), r_eff=efficiency)
            elpd[index] = log_sum(log_weights + terms)
            pareto_k[index] = np.inf if np.isnan(k) else k
    return LeaveOneOut(elpd, pareto_k, min(MAX_PARETO_K, 1 - 1 / math.log10(len(draws))))


def pointwise_log_likelihood(
    scenarios: Scenarios, draws: Draws, observations: Int[np.ndarray, " observations"]
) -> Float[np.ndarray, "draws observations"]:
    """At the given positions among the distinct observations, with no ties between draws."""
    tallies = scenarios.problem.decisions.tallies
    terms, done = np.empty((len(draws), len(observations))), 0
    for log_policy in log_policies(scenarios, draws):
        kinds = [tally.log_probabilities(log_policy[:, tally.state])[:, tally.counts > 0] for tally in tallies]
        terms[done : done + len(log_policy)] = np.hstack(kinds)[:, observations]
        done += len(log_policy)
    # ArviZ refuses a constant tail, which a forced move has.
    terms -= np.linspace(0, TIE_BREAK, len(draws))[:, None]
    return terms


def _named(
    runs: Mapping[str, Posterior] | Sequence[Posterior], names: Sequence[str] | None
) -> tuple[list[str], list[Posterior]]:
    posteriors = list(runs.values()) if isinstance(runs, Mapping) else runs
    if not isinstance(posteriors, Sequence) or not all(isinstance(run, Posterior) for run in posteriors):
        raise InputError("expected a list of posteriors, or a mapping from names to them; `load_run` reads a folder")
    if len(posteriors) < 2:
        raise InputError(f"a comparison needs two runs or more, got {len(posteriors)}")
    labels = names if names is not None else runs if isinstance(runs, Mapping) else range(len(runs))
    if len(labels) != len(posteriors):
        raise InputError(f"expected {len(posteriors)} names, one a run, got {len(labels)}")
    return list(map(str, labels)), list(posteriors)


def _observations(demos: Demonstrations) -> Observations:
    world, found = demos.mdp.rolled, {}
    for tally in demos.tallies:
        for row, column in np.argwhere(tally.counts):
            step, state = divmod(int(tally.state[row]), world.n_states)
            key = Observation(world.states[state], tally.outcome(row, column), step if world.horizon else None)
            found[key] = int(tally.counts[row, column])
    return found


def _require_same(first_name: str, first: Observations, name: str, other: Observations) -> None:
    if first != other:
        pair = next(pair for pair in first | other if first.get(pair) != other.get(pair))
        raise InputError(
            f"runs {first_name!r} and {name!r} were fitted to different observations: {pair} "
            f"has the count {first.get(pair, 0):,} in one and {other.get(pair, 0):,} in the other"
        )


def _coarsest_units(runs: list[tuple[Demonstrations, Int[np.ndarray, " observations"]]]) -> csr_array | None:
    """Counts [units, observations], from the run that groups the decisions most. Some may know only their counts."""
    tables = [
        table[:, np.flatnonzero(table.sum(axis=0))[order]]
        for demos, order in runs
        if (table := demos.counts_by_unit()) is not None
    ]
    tables = [table[np.flatnonzero(table.sum(axis=1))] for table in tables]
    return min((table for table in tables if table.shape[0] > 1), key=lambda table: table.shape[0], default=None)


def _standard_error(
    terms: Float[np.ndarray, " observations"], counts: Int[np.ndarray, " observations"], by_unit: csr_array | None
) -> float:
    """Of the sum over decisions: √(units × the variance between units)."""
    totals, repeats = (terms, counts) if by_unit is None else (by_unit @ terms, np.ones(by_unit.shape[0]))
    units = float(repeats.sum())
    squares = repeats @ np.square(totals - repeats @ totals / units)
    return math.sqrt(units * squares / (units - 1)) if units > 1 else math.inf


def _cautions(name: str, observations: Observations, result: LeaveOneOut) -> list[str]:
    high = result.pareto_k > result.trusted_k
    if not high.any():
        return []
    worst = list(observations)[result.pareto_k.argmax()]
    return [
        f"The elpd of {name!r} cannot be trusted, and is probably too high: Pareto k is above {result.trusted_k:.2g} "
        f"for {high.sum():,} of {len(high):,} distinct observations, and is {result.pareto_k.max():.2f} for "
        f"{worst}. Such a decision sways the fit alone; evaluate on held-out decisions instead."
    ]
