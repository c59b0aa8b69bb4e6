"""A posterior in the form that ArviZ reads."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from jbirl.analysis.batches import Draws
from jbirl.analysis.forecasts import forecast_of
from jbirl.analysis.judgements import JudgementForecast
from jbirl.analysis.kinds import EvidenceForecast
from jbirl.analysis.pareto import TIE_BREAK
from jbirl.analysis.pointwise import Pointwise
from jbirl.analysis.tasks import Decisions
from jbirl.analysis.units import Rows
from jbirl.core.errors import InputError
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.data.tallies import Indices
from jbirl.io.named import BY_DRAW, named_draws
from jbirl.model.evidence.own import Evidence
from jbirl.posterior import Posterior
from jbirl.problem import Problem

# Fewer than this would leave Pareto smoothing too short a tail.
MIN_DRAWS = 1000
SAMPLE_STATS = ("lp", "energy", "diverging", "acceptance_rate")
POINTWISE = ("log_likelihood", "posterior_predictive", "observed_data")


def to_arviz(posterior: Posterior, *, pointwise: bool = True, memory_mb: float = 1024) -> xr.DataTree:
    """The groups `posterior` and `sample_stats` and, if `pointwise`, those that have a value for each observation.

    Those are `log_likelihood`, `posterior_predictive` and `observed_data`. Their variable `action` is by `decision`,
    and where only the move was seen it is the number of actions plus the next state's position. Their `preference` is
    by `judgement`: 1 for the segment named better, 0 for the other, and 0.5 for an observed tie. Your own
    evidence has a `log_likelihood` under its name. The draws are thinned
    if these would not fit in `memory_mb`. Without them an unconverged run is taken too.
    """
    if not memory_mb > 0:
        raise InputError(f"memory_mb must be a positive number, got {memory_mb}")
    decisions = Decisions.of(posterior) if pointwise else None
    step = 1 if decisions is None else _thinning(posterior, decisions, memory_mb)
    draws, stats = posterior.draws[:, ::step], posterior.checkpoint.stats
    groups = {
        "posterior": named_draws(posterior).isel(draw=slice(None, None, step)),
        "sample_stats": xr.Dataset({name: (BY_DRAW, stats[name][:, ::step]) for name in SAMPLE_STATS if name in stats}),
    }
    if decisions is not None:
        flat, problem, kinds = draws.reshape(-1, draws.shape[-1]), posterior.require_problem(), []
        if problem.demos.n_decisions:
            kinds.append(_variables("action", "decision", draws, *_by_decision(posterior, decisions, flat)))
        if problem.preferences is not None and problem.preferences.n_judgements:
            kinds.append(
                _variables("preference", "judgement", draws, *_by_judgement(problem, problem.preferences, flat))
            )
        kinds += ([_of_evidence(problem, one, draws), xr.Dataset(), xr.Dataset()] for one in problem.evidence)
        groups |= {name: xr.merge([kind[at] for kind in kinds]) for at, name in enumerate(POINTWISE)}
    places = {"chain": np.arange(len(draws)), "draw": np.arange(draws.shape[1])}
    facts = {"inference_library": "jbirl", "sample_dims": list(BY_DRAW), "thinning": step}
    return xr.DataTree.from_dict(
        {
            name: (group.assign_coords(places) if "chain" in group.dims else group).assign_attrs(facts)
            for name, group in groups.items()
            if group
        }
    )


def _thinning(posterior: Posterior, decisions: Decisions, memory_mb: float) -> int:
    (chains, length, _), preferences = posterior.draws.shape, decisions.pooled.preferences
    count, judgements = decisions.demos.n_decisions, 0 if preferences is None else preferences.n_judgements
    judgements += sum(int(one.counts.sum()) for one in decisions.pooled.evidence)
    mb_a_draw = (count * (8 + _action_type(decisions).itemsize) + judgements * (8 + 1)) / 2**20
    least = min(length, -(-MIN_DRAWS // chains))
    affordable = len(decisions.affordable(posterior.flat_draws[:, :0], MIN_DRAWS))
    for step in range(max(1, length // -(-affordable // chains)), length // least + 1):
        if (needed := chains * len(range(0, length, step)) * mb_a_draw) <= memory_mb:
            return step
    raise InputError(
        f"ArviZ needs a value for each of {count + judgements:,} observations and each draw, which takes {needed:,.0f} "
        f"MB even after thinning, and memory_mb is {memory_mb:g}. Raise memory_mb, or pass pointwise=False for the "
        "draws and the sampler's statistics alone. `jbirl.compare` does leave-one-out without this memory"
    )


def _variables(
    name: str,
    dimension: str,
    draws: np.ndarray,
    tables: list[np.ndarray],
    labels: dict[str, Any],
    facts: dict[str, Any],
) -> list[xr.Dataset]:
    """One for each of the `POINTWISE` groups."""
    # ArviZ refuses a constant tail, which a forced move has.
    tables[0] -= np.linspace(0, TIE_BREAK, len(tables[0]))[:, None]
    coordinates = {dimension: np.arange(len(tables[-1]))} | {key: (dimension, own) for key, own in labels.items()}
    shaped = [table if table.ndim == 1 else table.reshape(*draws.shape[:2], -1) for table in tables]
    return [xr.Dataset({name: ((*BY_DRAW, dimension)[-one.ndim :], one, facts)}, coordinates) for one in shaped]


def _by_decision(posterior: Posterior, decisions: Decisions, draws: Draws) -> tuple[list[np.ndarray], Any, Any]:
    world, count = decisions.pooled.mdp, decisions.demos.n_decisions
    terms, replicated = np.empty((len(draws), count)), np.empty((len(draws), count), _action_type(decisions))
    generator, done, observed, rows = np.random.default_rng(0), 0, [], []
    for part in decisions.parts():
        forecast, situations = forecast_of(posterior, part, draws), part.situations
        row, observation = _one_by_one(forecast, decisions.rows)
        situation, codes = situations.situation[observation], part.codes
        for member, some, log_outcomes in forecast.outcomes(forecast.members):
            own = situations.of_member(member)[0]
            begin, end = np.searchsorted(situation, [own.start, own.stop])
            at, here = situation[begin:end] - own.start, slice(done + begin, done + end)
            terms[some, here] = log_outcomes[:, at, situations.column[observation[begin:end]]]
            replicated[some, here] = codes[situations.place[own][at], _drawn(generator, log_outcomes, at)]
        if part.types is not None and decisions.table.count is not None:
            # Counts have no order in which to predict each outcome, but their terms still add up to their unit's.
            terms[:, done : done + len(row)] = forecast.terms(0, len(forecast)).T[:, observation]
        observed.append(codes[situations.place[situation], situations.column[observation]])
        rows.append(row)
        done += len(row)
    row = np.concatenate(rows)
    labels = decisions.labels_of(row) | _who("decided_by", decisions.rows, row)
    names = [*world.action_names, *(f"to {state}" for state in world.states if _has_unseen_actions(decisions))]
    return [terms, replicated, np.concatenate(observed).astype(replicated.dtype)], labels, {"labels": names}


def _by_judgement(problem: Problem, preferences: Preferences, draws: Draws) -> tuple[list[np.ndarray], Any, Any]:
    rows, judged = Rows.of_judgements(preferences), preferences.judged
    row = np.repeat(np.arange(len(rows.counts)), rows.counts)

    def terms_of(these: Preferences) -> Float[np.ndarray, "draws judgements"]:
        forecast = JudgementForecast(problem, these, draws)
        return np.ascontiguousarray(forecast.terms(0, len(forecast)).T[:, forecast.observation[row]])

    terms, generator = terms_of(preferences), np.random.default_rng(0)
    wins = terms_of(preferences.with_judged(judged._replace(tie=judged.tie & False))) if judged.tie.any() else terms
    replicated = np.array([generator.random(len(row)) < np.exp(one) for one in wins], np.int8)
    segments = np.array(preferences.segments.labels, object)
    labels = {"better": segments[judged.better[row]], "worse": segments[judged.worse[row]]}
    return [terms, replicated, 1 - judged.tie[row] / 2], labels | _who("judged_by", rows, row), {}


def _of_evidence(problem: Problem, evidence: Evidence, draws: np.ndarray) -> xr.Dataset:
    forecast = EvidenceForecast(problem, evidence, draws.reshape(-1, draws.shape[-1]))
    terms = forecast.terms(0, len(forecast)).T[:, np.repeat(forecast.observation, evidence.counts.astype(int))]
    return xr.Dataset({evidence.name: ((*BY_DRAW, f"{evidence.name}_row"), terms.reshape(*draws.shape[:2], -1))})


def _one_by_one(forecast: Pointwise, rows: Rows) -> tuple[Indices, Indices]:
    """The row and the observation of each decision, in the order of the observations."""
    order = np.argsort(forecast.observation, kind="stable")
    order = np.repeat(order, rows.counts[forecast.rows[order]])
    return forecast.rows[order], forecast.observation[order]


def _who(name: str, rows: Rows, row: Indices) -> dict[str, np.ndarray]:
    return {name: rows.subjects.to_array()[rows.subject[row]]} if rows.subjects else {}


def _drawn(
    generator: np.random.Generator, log_outcomes: Float[np.ndarray, "draws situations outcomes"], situation: Indices
) -> Int[np.ndarray, "draws decisions"]:
    """An outcome in each of these situations under each draw."""
    # One sorted list holds every situation's cumulative probabilities, each raised by the situation's position.
    cumulative = np.exp(log_outcomes).cumsum(axis=-1)
    edges = cumulative / cumulative[..., -1:] + np.arange(cumulative.shape[1])[:, None]
    found = [np.searchsorted(one.ravel(), situation + generator.random(len(situation))) for one in edges]
    return np.array(found) % cumulative.shape[-1]


def _has_unseen_actions(decisions: Decisions) -> bool:
    demos = decisions.demos
    return demos.moves is not None if isinstance(demos, Demonstrations) else not demos.has_all_actions


def _action_type(decisions: Decisions) -> np.dtype:
    world = decisions.pooled.mdp
    codes = len(world.action_names) + _has_unseen_actions(decisions) * world.n_states
    return np.promote_types(np.int16, np.min_scalar_type(-codes))
