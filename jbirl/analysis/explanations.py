"""Each decision as the model saw it: its probability, its value and, for a learner, its prediction error."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jbirl.analysis.batches import MAX_CHUNK, chunks, evenly_thinned
from jbirl.analysis.forecasts import Forecast, SequenceForecast, TypeForecast, forecast_of
from jbirl.analysis.tasks import Decisions
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.tallies import Indices
from jbirl.io.writers import demonstrations_table
from jbirl.model.evidence.sequences import Moment, shows_moves, where_each_led
from jbirl.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

    from jbirl.data.task_demonstrations import TaskDemonstrations

# The Monte Carlo error of a mean is then an eighth, or a thirtieth, of its posterior sd.
MIN_DRAWS, MAX_DRAWS = 64, 1024
VALUES_AT_ONCE = 2**24

Numbers = dict[str, Float[np.ndarray, "draws rows"]]


def explain(posterior: Posterior, demos: Demonstrations | TaskDemonstrations | None = None) -> pd.DataFrame:
    """The fitted decisions, or `demos`, in the order read, with the posterior means of what the agent made of each.

    `probability` and `value` are those of the action taken, and a learner adds its `prediction_error`. An agent of your
    own gives whatever its `explain` does. Subjects are scored as by `evaluate`.
    """
    decisions = Decisions.of(posterior, demos).required()
    draws, count = (
        evenly_thinned(decisions.affordable(posterior.flat_draws, MIN_DRAWS), MAX_DRAWS),
        len(decisions.table),
    )
    means = {"probability": np.empty(count)}
    for part in decisions.parts():
        forecast = forecast_of(posterior, part, draws)
        means["probability"][part.rows] = np.exp(forecast.log_means())[forecast.observation]
        for rows, _, numbers in _numbers(forecast):
            for name, table in numbers.items():
                means.setdefault(name, np.zeros(count))[part.rows[rows]] += table.sum(axis=0) / len(draws)
    rows = demonstrations_table(posterior.require_problem().demos if demos is None else demos, as_read=True)
    rows = rows.rename(columns={name: f"{name} (read)" for name in means})
    names = sorted(means, key=lambda name: (name != "probability", name != "value"))
    return rows.assign(**{name: means[name][rows.index] for name in names}).reset_index(drop=True)


def _numbers(forecast: Forecast) -> Iterator[tuple[Indices, slice, Numbers]]:
    """For some of its rows and some of its draws at a time."""
    situations = forecast.situations
    if isinstance(forecast, TypeForecast):
        yield from _over_types(forecast)
    elif isinstance(forecast, SequenceForecast):
        # A subject's last move may not have been seen, which the likelihood does not need.
        is_unseen = (where_each_led(situations.decisions) == UNSEEN) & shows_moves(situations.decisions)
        for member, draws, along in forecast.along(forecast.members, _explained):
            rows, numbers = situations.row[situations.of_member(member)[0]], {name: x.T for name, x in along.items()}
            if "prediction_error" in numbers:
                numbers["prediction_error"] = np.where(is_unseen[rows], np.nan, numbers["prediction_error"])
            yield rows, draws, numbers
    else:
        _, state, action, _ = situations.decisions.steps
        member_of = np.searchsorted(forecast.edges, forecast.observation, "right") - 1
        by_member = np.split(np.argsort(member_of, kind="stable"), np.cumsum(np.bincount(member_of))[:-1])
        for member, rows in enumerate(by_member):
            first, most = 0, int(np.clip(VALUES_AT_ONCE // len(rows), 1, MAX_CHUNK))
            for chunk, count in chunks(forecast.scenarios.mdp, forecast.own(member), most):
                with jax.enable_x64(True):
                    q = np.asarray(forecast.scenarios.optimum(chunk, as_expert=True))[:count]
                values = np.where(action[rows] == UNSEEN, np.nan, q[:, state[rows], action[rows]])
                yield rows, slice(first, first := first + count), {"value": values}


def _over_types(forecast: TypeForecast) -> Iterator[tuple[Indices, slice, Numbers]]:
    """Each type's, weighed by its chance given all of the unit's decisions, or where types switch those so far."""
    plain, count, types = copy.copy(forecast.plain), len(forecast.rows), forecast.filter
    weigh = types.log_weights if types.mixture.by == "decision" else types.log_weights_after_all
    for draws, _, logs in forecast.by_type():
        weights = np.exp(weigh(logs, forecast.draws[draws]))
        plain.draws, tables = types.plain_draws(forecast.draws[draws]), dict[str, np.ndarray]()
        for rows, some, numbers in _numbers(plain):
            for name, table in numbers.items():
                tables.setdefault(name, np.empty((len(plain.draws), count)))[some, rows] = table
        yield np.arange(count), draws, {name: (weights * x.reshape(weights.shape)).sum(0) for name, x in tables.items()}


@functools.partial(jax.jit, static_argnums=3)
def _explained(likelihood: Any, theta: Float[Array, "plain lanes"], regime: Any, regimes: int) -> dict[str, Array]:
    (shown,) = likelihood.shown(likelihood.behaviour(theta))
    return likelihood.evidence[0].along(Moment.explained, *shown, regime, regimes)
