"""What the model predicts of each decision, averaged over a few draws. It is cheap, and compiles nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.choices import log_sum
from jbirl.analysis.forecasts import Forecast, forecast_of
from jbirl.analysis.tasks import Decisions, Part
from jbirl.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

# Draws are solved until transitions × horizon × members × draws reaches this, which takes some tens of milliseconds.
WORK, MIN_DRAWS, MAX_DRAWS = 2**20, 32, 1024
# Enough for the mean prediction of the fitted decisions, where each draw is costly.
MIN_DRAWS_IF_LARGE = 8
LOGIT_TOLERANCE = 1e-3


class Prediction(NamedTuple):
    forecast: Forecast
    is_fitted: bool
    """Whether its decisions are the fitted ones."""
    log_mean: Float[np.ndarray, "situations outcomes"]
    counts: Float[np.ndarray, "draws places outcomes"]
    """What each draw expects."""
    variance: Float[np.ndarray, "places outcomes"]
    """Of the counts, under the mean prediction."""
    model_nats: Float[np.ndarray, " draws"]
    """What each draw expects the mean prediction's log probability of all the decisions to be."""


def predictions(posterior: Posterior, decisions: Decisions, is_own: bool) -> Iterator[Prediction]:
    """One for each part of the decisions."""
    draws = decisions.affordable(posterior.flat_draws, MIN_DRAWS_IF_LARGE if is_own else MIN_DRAWS, 8 * WORK)
    are_known = not posterior.sections.subjects or decisions.rows.subjects == posterior.sections.subjects
    if not (agent := decisions.pooled.expert).is_stationary:
        are_known &= decisions.table.fingerprint(agent.reads) == decisions.fitted.table.fingerprint(agent.reads)
    for part in decisions.parts():
        is_fitted = is_own or (
            are_known and part.situations.decisions.fingerprint == part.problem.decisions.fingerprint
        )
        yield _predicted(
            forecast_of(posterior, part, _few(posterior, draws, part, is_fitted), LOGIT_TOLERANCE), is_fitted
        )


def expected_counts(posterior: Posterior) -> pd.DataFrame:
    """A row for each possible outcome at each state with a fitted decision, summed over subjects and last actions.

    The `state` has any `task` before it and any `step` after. `outcome` is an action's label or, where only the next
    state was seen, "a move to 'x'". Then come the `decisions` there, how many had this outcome (`observed`), how many
    the model `expected` to, and the `sd` of that count. Rows with the same `place`, a number, share their decisions.
    """
    import pandas as pd

    decisions, tables, places = Decisions.of(posterior).required(), [], 0
    world = decisions.pooled.mdp
    outcomes = np.array([*world.action_names, *(f"a move to {state!r}" for state in world.states)], object)
    for predicted in predictions(posterior, decisions, is_own=True):
        part, situations = predicted.forecast.part, predicted.forecast.situations
        seen = place, _ = np.nonzero(situations.possible)
        counts = situations.by_place(tally.counts for tally in situations.decisions.tallies)
        columns = {
            "place": places + place,
            **decisions.labels_of(part.row_at_each_place[place]),
            "outcome": outcomes[part.codes[seen]],
            "decisions": counts.sum(axis=1)[place],
            "observed": counts[seen],
            "expected": predicted.counts.mean(axis=0)[seen],
            "sd": np.sqrt(predicted.variance[seen]),
        }
        tables.append(pd.DataFrame(columns))
        places += len(counts)
    return pd.concat(tables, ignore_index=True)


def _few(posterior: Posterior, draws: Draws, part: Part, is_fitted: bool) -> Draws:
    mdp = part.problem.mdp
    sweeps = WORK / (len(part.members) * max(len(mdp.transitions.state), mdp.legal.size / 4))
    least = np.clip(sweeps, MIN_DRAWS_IF_LARGE, MIN_DRAWS) if is_fitted else MIN_DRAWS
    typical = posterior.require_problem().typical(draws)
    discount = min(float(part.problem.space.split(typical)["discount"].max()), part.problem.highest_discount)
    affordable = sweeps / mdp.unrolled.kernel.solver.steps(discount)
    # After unseen actions, a habit makes as many situations as there are decisions.
    affordable = min(affordable, 8 * WORK / (len(part.situations.place) * part.situations.width))
    return evenly_thinned(draws, int(np.clip(affordable, least, MAX_DRAWS)))


def _predicted(forecast: Forecast, is_fitted: bool) -> Prediction:
    situations, draws = forecast.situations, len(forecast.draws)
    visits = np.bincount(situations.situation, situations.counts)[:, None]
    counts, variance = (
        np.zeros((len(situations.possible), draws, situations.width)),
        np.zeros(situations.possible.shape),
    )
    log_means, nats = np.empty((len(visits), situations.width)), np.zeros(draws)
    for member, tiles in itertools.groupby(forecast.outcomes(forecast.members), lambda tile: tile[0]):
        own, log_outcomes = situations.of_member(member)[0], np.concatenate([tile[2] for tile in tiles])
        log_mean, expected = log_sum(log_outcomes) - math.log(draws), np.exp(log_outcomes) * visits[own]
        log_means[own] = log_mean
        places, firsts = np.unique(situations.place[own], return_index=True)
        counts[places] += np.add.reduceat(expected.swapaxes(0, 1), firsts)
        variance[places] += np.add.reduceat(-visits[own] * np.exp(log_mean) * np.expm1(log_mean), firsts)
        nats += np.tensordot(expected, np.where(np.isfinite(log_mean), log_mean, 0))
    return Prediction(forecast, is_fitted, log_means, counts.swapaxes(0, 1), variance.clip(0), nats)
