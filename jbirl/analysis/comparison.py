"""Comparing models by leave-one-out prediction, with Pareto-smoothed importance sampling (PSIS).

    elpd = Σ_i log p(y_i | the other subjects, episodes or decisions)        (Vehtari, Gelman and Gabry 2017)

Each run computes a term once for each observation that its own model tells apart.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.forecasts import forecast_of
from jbirl.analysis.judgements import JudgementForecast
from jbirl.analysis.kinds import EvidenceForecast, KindForecast
from jbirl.analysis.marginals import TRIES, marginal_excess
from jbirl.analysis.matching import Matching, Observed, require_same_offers, shared_columns
from jbirl.analysis.pareto import has_small_weights, left_out
from jbirl.analysis.pointwise import Pointwise
from jbirl.analysis.tasks import WORK, Decisions
from jbirl.analysis.units import Rows
from jbirl.core.errors import InputError
from jbirl.core.wording import option
from jbirl.data.tallies import Indices
from jbirl.inference.progress import progress_display
from jbirl.posterior import Posterior

MAX_PARETO_K = 0.7
MIN_DRAWS, MAX_DRAWS = 2000, 40_000
# Of a run with many large tasks or many subjects.
MIN_DRAWS_IF_COSTLY = 320
VALUES_A_BLOCK = 2**25
BAR_WIDTH = 20
# Weights that all lie within this of each other, in logs, can do no harm whatever their tail's shape.
EVEN_WEIGHTS = 0.01
# With draws thinned to a few hundred, some of thousands of estimates of k are high by chance, so more count as even.
EVEN_WEIGHTS_IF_THINNED = 1.0
# The multiplications that integrating over subjects' own parameters may take, which is some tens of seconds.
MARGINAL_WORK, MARGINAL_DRAWS = 3e10, 750

By = Literal["decision", "episode", "subject"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    table: pd.DataFrame
    """`run, elpd, elpd_se, difference, difference_se, worst_k`, in nats, best first."""
    units: int
    """How many subjects, episodes, decisions or judgements the standard errors treat as independent."""
    cautions: tuple[str, ...]
    """A sentence for each run whose `elpd` cannot be trusted."""
    basis: str = ""
    """What was left out, and what the standard errors treat as independent, in words."""

    def __repr__(self) -> str:
        table = self.table.to_string(index=False, float_format="{:z.2f}".format)
        return "\n".join([table, self.basis, *self.cautions])


class LeaveOneOut(NamedTuple):
    elpd: Float[np.ndarray, " rows"]
    pareto_k: Float[np.ndarray, " rows"]
    """−inf where the weights are even, or too small for their tail to matter."""
    trusted_k: float


def compare(
    runs: Mapping[str, Posterior] | Sequence[Posterior],
    *,
    by: By | None = None,
    names: Sequence[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Rank runs on the same observations by `elpd`. They are named by their keys, by `names`, or from 0.

    What is left out is a `"subject"`, whose own parameters are integrated out, an `"episode"` or a `"decision"`. By
    default it is a subject if all the runs name them, and otherwise a decision.
    """
    labels, posteriors = _named(runs, names)
    decisions = [Decisions.of(run) for run in posteriors]
    observed = [Observed.of(one, shared_columns(decisions)) for one in decisions]
    # Terms are moved to the rows of the run that groups them most. Some may know only their counts.
    ranks = [(one.rows.n_units, not one.is_timed, -len(one.what)) for one in observed]
    base = ranks.index(min(ranks))
    matchings = [Matching.of(observed[base], one, (labels[base], at)) for at, one in zip(labels, observed, strict=True)]
    if not len((rows := observed[base].rows).counts):
        raise InputError("there are no decisions or preferences to compare the runs on")
    require_same_offers(decisions, labels)
    by = _checked(by, [one.rows for one in observed], labels)

    with progress_display(progress) as shown:

        def report(run: int, share: float) -> None:
            bar = f"{'#' * int(BAR_WIDTH * (run + share) / len(labels)):.<{BAR_WIDTH}}"
            shown.update(f"[{bar}] Scoring run {run + 1} of {len(labels)}, {share:.0%} done")

        inputs = enumerate(zip(posteriors, decisions, observed, strict=True))
        score = _leave_one_out if by == "decision" else functools.partial(_leave_units_out, by=by)
        results = [score(*run, functools.partial(report, at)) for at, run in inputs]
    elpd = np.array([matching.moved(result.elpd) for matching, result in zip(matchings, results, strict=True)])
    difference = elpd - elpd[np.argmax(elpd @ rows.counts)]
    worst = np.array([result.pareto_k.max() for result in results])
    table = pd.DataFrame(
        {
            "run": labels,
            "elpd": elpd @ rows.counts,
            "elpd_se": list(map(rows.standard_error, elpd)),
            "difference": difference @ rows.counts,
            "difference_se": list(map(rows.standard_error, difference)),
            "worst_k": np.where(worst > -np.inf, worst, 0.0),
        }
    )
    return Comparison(
        table.sort_values("elpd", ascending=False, kind="stable", ignore_index=True),
        rows.n_units,
        tuple(caution for run in zip(labels, observed, results, strict=True) for caution in _cautions(*run, by)),
        _basis(rows, by, posteriors),
    )


def _leave_one_out(
    posterior: Posterior, decisions: Decisions, observed: Observed, report: Callable[[float], None]
) -> LeaveOneOut:
    by_row, fewest, done = np.empty((2, len(observed.what))), MAX_DRAWS, 0
    report(0)
    for first_row, forecast in _forecasts(posterior, decisions):
        draws, found = len(forecast.draws), []
        efficiency = min(1.0, float(np.median(posterior.diagnostics.ess_bulk)) / draws)
        even = EVEN_WEIGHTS_IF_THINNED if draws < min(MIN_DRAWS, len(posterior.flat_draws)) else EVEN_WEIGHTS
        # Solving again for each block keeps the memory bounded.
        for first in range(0, len(forecast), size := max(1, VALUES_A_BLOCK // draws)):
            terms = forecast.terms(first, end := min(first + size, len(forecast)))
            elpd, shape = left_out(terms, efficiency, even)
            high = np.flatnonzero(shape > _trusted_k(draws))
            shape[high[has_small_weights(terms[high])]] = -np.inf
            found.append((elpd, shape))
            report((done + len(forecast.rows) * end / len(forecast)) / len(observed.what))
        by_row[:, first_row + forecast.rows], fewest = np.hstack(found)[:, forecast.observation], min(fewest, draws)
        done += len(forecast.rows)
    return LeaveOneOut(by_row[0], by_row[1], _trusted_k(fewest))


def _leave_units_out(
    posterior: Posterior, decisions: Decisions, observed: Observed, report: Callable[[float], None], by: By
) -> LeaveOneOut:
    """Each unit's term is shared out evenly among its rows."""
    rows, problem = observed.rows, posterior.require_problem()
    # Judgements and other evidence are in no episode, so each is a unit, however many its row counts.
    is_alone = (rows.episode < 0) & (by == "episode")
    unit = np.unique(rows.subject if by == "subject" else rows.episode, return_inverse=True)[1]
    unit = np.unique(np.where(is_alone, -1 - np.arange(len(unit)), unit), return_inverse=True)[1]
    counts, integrates = np.where(is_alone, 1, rows.counts), by == "subject" and problem.hierarchy is not None
    most = min(MARGINAL_WORK / (TRIES * problem.likelihood.cost), MARGINAL_DRAWS) if integrates else MAX_DRAWS
    most = np.clip(
        min(most, VALUES_A_BLOCK / (unit.max() + 1), 8 * VALUES_A_BLOCK / len(unit)), MIN_DRAWS_IF_COSTLY, 2 * MIN_DRAWS
    )
    draws = evenly_thinned(decisions.affordable(posterior.flat_draws, MIN_DRAWS_IF_COSTLY), int(most))
    report(0)
    terms = np.zeros((unit.max() + 1, len(draws)))
    for first_row, forecast in _forecasts(posterior, decisions, draws):
        _add_terms(terms, forecast, unit[first_row + forecast.rows], counts[first_row + forecast.rows])
    if integrates:
        terms += marginal_excess(posterior, draws, report)[list(map(problem.subjects.find, rows.subjects))]
    report(1)
    efficiency = min(1.0, float(np.median(posterior.diagnostics.ess_bulk)) / len(draws))
    elpd, shape = left_out(terms, efficiency, EVEN_WEIGHTS)
    high = np.flatnonzero(shape > _trusted_k(len(draws)))
    shape[high[has_small_weights(terms[high])]] = -np.inf
    return LeaveOneOut((elpd / np.bincount(unit, counts))[unit], shape[unit], _trusted_k(len(draws)))


def _add_terms(terms: Float[np.ndarray, "units draws"], forecast: Pointwise, unit: Indices, counts: Indices) -> None:
    from scipy.sparse import csr_array

    times = csr_array((1.0 * counts, (forecast.observation, unit)), (len(forecast), len(terms)))
    for observations, draws, logs in forecast.tiles(range(len(forecast.edges) - 1)):
        present = np.unique((own := times[observations]).indices)
        terms[present, draws] += own[:, present].T @ logs.T


def _checked(by: By | None, runs: Sequence[Rows], names: Sequence[str]) -> By:
    if by not in (None, *get_args(By)):
        raise InputError(f"what is left out is a 'decision', an 'episode' or a 'subject', got {by!r}")
    lacking = [not rows.are_by_subject for rows in runs]
    lacking = lacking if any(lacking) else [set(rows.subjects) != set(runs[0].subjects) for rows in runs]
    if by == "episode":
        sizes = [np.sort(np.bincount(rows.episode + 1, rows.counts)[1:]) for rows in runs]
        lacking = [len(own) < 2 or not np.array_equal(own, sizes[0]) for own in sizes]
    if by in ("episode", "subject") and any(lacking):
        raise InputError(
            f"{option('by', by)} needs the same {by}s, two or more, in every run, and {names[lacking.index(True)]!r} "
            f"does not name them; use {option('by', 'decision')}"
        )
    return by or ("decision" if any(lacking) else "subject")


def _trusted_k(draws: int) -> float:
    return min(MAX_PARETO_K, 1 - 1 / math.log10(max(draws, 2)))


def _forecasts(
    posterior: Posterior, decisions: Decisions, same: Draws | None = None
) -> Iterator[tuple[int, Pointwise]]:
    """Each with the row from which its own are counted. They have the `same` draws, or as many as each can afford."""

    def wanted(observations: int) -> int:
        return int(np.clip(VALUES_A_BLOCK // observations, MIN_DRAWS, MAX_DRAWS))

    problem, draws = posterior.require_problem(), decisions.affordable(posterior.flat_draws, MIN_DRAWS_IF_COSTLY)
    for part in decisions.parts():
        own = evenly_thinned(draws, wanted(len(part.situations.counts))) if same is None else same
        yield 0, forecast_of(posterior, part, own)
    draws = posterior.flat_draws if same is None else same
    others: list[KindForecast] = [EvidenceForecast(problem, one, draws) for one in problem.evidence]
    if problem.preferences is not None and problem.preferences.n_judgements:
        others.insert(0, JudgementForecast(problem, problem.preferences, draws))
    firsts = np.cumsum([len(decisions.rows.counts), *(len(one.rows) for one in others)])
    for first, forecast in zip(firsts, others, strict=False):
        yield first, forecast.thinned(MIN_DRAWS_IF_COSTLY, wanted(len(forecast)), WORK) if same is None else forecast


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


def _basis(rows: Rows, by: By, runs: Sequence[Posterior]) -> str:
    units = "subjects" if rows.are_by_subject else "episodes" if (rows.episode >= 0).all() else "units"
    has_population, what = any(run.sections.subjects for run in runs), "Whole episodes"
    what = "Single decisions or judgements" if by == "decision" else what
    if by == "subject":
        words = "Whole subjects were left out" + ", with their own parameters integrated out" * has_population + "."
    elif rows.are_by_subject:
        words = (
            f"{what} of known subjects were left out, and not whole subjects. So this does not rank the runs for new "
            f"subjects, and it says little of a group effect, which a subject's other decisions stand in for. For "
            f"that, use {option('by', 'subject')}."
        )
    else:
        words = f"{what} were left out."
    if by != "subject" and any(run.require_problem().expert.remembers for run in runs):
        words += " For a learner that hides only their probability, and not what was learnt from them."
    if by != "subject" and any(run.require_problem().type_by == "subject" for run in runs):
        words += " A subject's type is weighed only by its earlier decisions, which counts against types."
    return f"{words} The standard errors treat {rows.n_units:,} {units} as independent."


def _cautions(name: str, observed: Observed, result: LeaveOneOut, by: By) -> list[str]:
    high, rows, worst = result.pareto_k > result.trusted_k, observed.rows, int(result.pareto_k.argmax())
    if not high.any():
        return []
    how_many, which = f"{rows.counts[high].sum():,} of {rows.counts.sum():,} observations", observed.describe(worst)
    if by == "subject":
        how_many = f"{len(np.unique(rows.subject[high])):,} of {len(rows.subjects):,} subjects"
        which = f"subject {rows.subjects[rows.subject[worst]]!r}"
    elif by == "episode" and rows.episode[worst] >= 0:
        how_many, which = f"the episodes of {how_many}", f"one with {which}"
    return [
        f"The elpd of {name!r} cannot be trusted, and is probably too high: Pareto k is above {result.trusted_k:.2g} "
        f"for {how_many}, and is {result.pareto_k.max():.2f} for {which}. Such "
        f"{'a subject' if by == 'subject' else 'an observation'} sways the fit alone; evaluate on held-out ones "
        "instead."
    ]
