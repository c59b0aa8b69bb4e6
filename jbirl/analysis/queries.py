"""What to ask next: a state at which to demonstrate, or a pair of segments to judge."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import entr

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.choices import log_policies, mean_choices
from jbirl.analysis.pairs import Judging
from jbirl.analysis.regret_falls import affordable_queries, expected_falls
from jbirl.analysis.risk import Start
from jbirl.analysis.scenarios import Scenarios
from jbirl.core.errors import InputError
from jbirl.data.preferences import Preferences
from jbirl.mdp.history import history_apart
from jbirl.mdp.policies import start_distribution
from jbirl.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

# A state's label, with a horizon that and a step, or the labels of two segments.
Query = str | tuple[str, int] | tuple[str, str]
About = Literal["states", "pairs"]
By = Literal["information", "regret"]
Columns = dict[str, np.ndarray]

SCORES = {"information": "information_bits", "regret": "regret_fall"}
DEFAULT_PAIRS, MAX_PAIRS = 100, 100_000
ROUNDING_BITS = 1e-12


class Candidates(NamedTuple):
    names: Columns
    information: Float[np.ndarray, " candidates"]
    answers: Callable[[Int[np.ndarray, " queries"], Draws], Iterator[Float[np.ndarray, "chunk queries answers"]]]
    n_answers: int


def information_scores(posterior: Posterior) -> Float[np.ndarray, " states"]:
    """The mutual information in bits between θ and the expert's action at each state: H(E π) − E H(π).

    With a horizon it is [steps, states].
    """
    log_policy, entropy = mean_choices(posterior)
    total = entr(np.exp(log_policy)).sum(axis=1) / np.log(2)
    mdp = posterior.require_problem().in_task().mdp
    return mdp.unrolled.by_step(np.where(total > entropy + ROUNDING_BITS, total - entropy, 0.0))


def best_queries(
    posterior: Posterior,
    count: int | None = None,
    *,
    about: About | None = None,
    by: By = "information",
    segments: Preferences | None = None,
    start: Start = None,
) -> dict[Query, float]:
    """The queries of `queries_table`, best first, each with the score that they are ranked `by`."""
    names, scores = _ranked(posterior, count, about, by, segments, start, with_falls=by == "regret")
    columns = [column.tolist() for column in names.values()]
    queries: Any = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
    return dict(zip(queries, scores[SCORES[by]].tolist(), strict=True))


def queries_table(
    posterior: Posterior,
    count: int | None = None,
    *,
    about: About | None = None,
    by: By = "information",
    segments: Preferences | None = None,
    start: Start = None,
) -> pd.DataFrame:
    """The `count` best queries, by default all non-terminal states or 100 pairs.

    They are `about` pairs if there are `segments` or the run has preferences, whose segments are then the candidates.
    `information_bits` is the mutual information between θ and one answer. `regret_fall` is how far that answer is
    expected to lower the mean policy's regret from `start`; it is NaN beyond the few hundred queries that get one.
    """
    import pandas as pd

    names, scores = _ranked(posterior, count, about, by, segments, start, with_falls=True)
    table = pd.DataFrame(names | scores)
    table = table[["state", "information_bits", "step", "regret_fall"]] if "step" in names else table
    return history_apart(table, posterior.require_problem().mdp.states)


def _ranked(
    posterior: Posterior,
    count: int | None,
    about: About | None,
    by: By,
    segments: Preferences | None,
    start: Start,
    *,
    with_falls: bool,
) -> tuple[Columns, Columns]:
    if not (count is None or (isinstance(count, numbers.Integral) and count >= 1)):
        raise InputError(f"the number of queries must be a whole number, at least 1, got {count}")
    if by not in SCORES:
        raise InputError(f"queries are ranked by 'information' or by 'regret', got {by!r}")
    scenarios = Scenarios.of(posterior)
    begin, pool = start_distribution(scenarios.mdp, start), _pool(scenarios, about, segments)
    if pool is None:
        candidates = _states(scenarios, posterior)
    else:
        candidates = _pairs(scenarios, posterior, pool, count := count or DEFAULT_PAIRS)
    order, falls = np.argsort(-candidates.information, kind="stable"), np.full(len(candidates.information), np.nan)
    if with_falls:
        most = affordable_queries(scenarios, posterior.flat_draws, candidates.n_answers)
        scored = order[:count][:most]
        if by == "regret":
            # The most informative tend to ask one thing, so half of the places go to a sample of the others.
            scored = np.append(order[: most // 2], evenly_thinned(order[most // 2 :], most // 2))
        falls[scored] = expected_falls(scenarios, posterior, functools.partial(candidates.answers, scored), begin)
    if by == "regret":
        order = order[np.argsort(-np.nan_to_num(falls[order]), kind="stable")]
    scores = dict(zip(SCORES.values(), (candidates.information, falls), strict=True))
    names, scores = (
        {name: column[order[:count]] for name, column in one.items()} for one in (candidates.names, scores)
    )
    return names, scores


def _pool(scenarios: Scenarios, about: About | None, segments: Preferences | None) -> Preferences | None:
    """The segments to pair, or None to ask about states."""
    if about not in (None, "states", "pairs"):
        raise InputError(f"queries are about 'states' or about 'pairs', got {about!r}")
    if not isinstance(segments, Preferences | None):
        raise InputError("segments must come from `jbirl.read_preferences` or `jbirl.Preferences`")
    if about == "states" and segments is not None:
        raise InputError("segments are candidates for pairs, so they do not go with queries about states")
    pool = scenarios.problem.preferences if segments is None else segments
    if about == "pairs" and pool is None:
        raise InputError("this run has no preferences, so give the segments to choose pairs from")
    return None if about == "states" else pool


def _states(scenarios: Scenarios, posterior: Posterior) -> Candidates:
    mdp, information = scenarios.mdp.rolled, information_scores(posterior).ravel()
    places = np.flatnonzero(np.tile(mdp.deciding, mdp.horizon or 1))
    step, state = np.divmod(places, mdp.n_states)
    names = {"state": mdp.states.to_array()[state]} | ({} if mdp.horizon is None else {"step": step})

    def answers(some: Int[np.ndarray, " queries"], draws: Draws) -> Iterator[np.ndarray]:
        return (np.exp(table[:, places[some]]) for table in log_policies(scenarios, draws))

    return Candidates(names, information[places], answers, mdp.n_actions)


def _pairs(scenarios: Scenarios, posterior: Posterior, pool: Preferences, count: int) -> Candidates:
    judging, draws = Judging(scenarios, pool), posterior.flat_draws
    if min(count, len(judging.labels) * (len(judging.labels) - 1) // 2) > MAX_PAIRS:
        raise InputError(f"at most {MAX_PAIRS:,} pairs can be listed, and {count:,} were asked for")
    pairs = judging.shortlist(draws, count)
    names = dict(zip(("first", "second"), np.array(judging.labels, object)[pairs], strict=True))
    return Candidates(names, judging.information(pairs, draws), lambda at, some: judging.answers(pairs[:, at], some), 2)
