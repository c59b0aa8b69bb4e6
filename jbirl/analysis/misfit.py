"""Whether the model predicts decisions clearly worse than counting them does: overall, or for one action.

An action taken k times in n, where the model gives it the probability p, has the evidence

    log B(k + ½, n − k + ½) / B(½, ½) − k·log p − (n − k)·log(1 − p)

which is how much better it is predicted by counting, one decision at a time. If p is right, the evidence exceeds x
with a probability below e⁻ˣ, for few decisions or many (Ville's inequality).
Where the action was not seen, the next state takes its place. With subjects or a habit, p is the mean over the n
decisions, which makes the count vary less and the check more cautious.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import betaln, expit, logit, xlog1py, xlogy

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.choices import log_sum
from jbirl.analysis.evaluation import PSEUDOCOUNT, log_counting
from jbirl.analysis.forecasts import Forecast
from jbirl.analysis.judgements import JudgementForecast
from jbirl.analysis.tasks import Decisions, Part
from jbirl.inference.posterior import Posterior
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.tallies import MoveTally, Tally

if TYPE_CHECKING:
    import pandas as pd

    from jbirl.tasks.demonstrations import TaskDemonstrations

FALSE_ALARMS = 1e-5
STANDARD_ERRORS = 3.0
POSTERIOR_SDS = 5.0
# With enough decisions every model is off somewhere, so one action's count must also be off by this factor.
NOTABLE_RATIO = 2.0
# Draws are solved until transitions × horizon × members × draws reaches this, which takes some tens of milliseconds.
WORK, MIN_DRAWS, MAX_DRAWS = 2**20, 32, 1024
# Enough for the mean prediction of the fitted decisions, where each draw is costly.
MIN_DRAWS_IF_LARGE = 8
LOGIT_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class FitCheck:
    """The mean log2 probability of a decision under three predictors, NaN without any, and the signs of misfit."""

    model_bits: float
    counting_bits: float
    """From the fitted counts, with the decision itself left out."""
    uniform_bits: float
    findings: tuple[str, ...]
    """A sentence for each way in which the model is clearly worse than counting, or for judgements than chance."""
    preference_bits: float | None = None
    """The mean log2 probability of a fitted judgement. Chance has −1."""
    pools_subjects: bool = False
    """Whether the fit treated several subjects as one."""

    @property
    def misfits(self) -> bool:
        return bool(self.findings)

    def warning(self) -> str:
        """What to tell the user if the model misfits."""
        rival = "chance" if math.isnan(self.model_bits) else "counting the choices"
        remedies = "letting the subjects vary, " * self.pools_subjects + "other features, a lapse rate or a wider prior"
        advice = f"Do not rely on its rewards, policies or risks. Try {remedies}."
        return " ".join([f"MISFIT: the model predicts clearly worse than {rival}.", *self.findings, advice])

    def __str__(self) -> str:
        lines = []
        if not math.isnan(self.model_bits):
            lines.append(
                f"Bits a decision (higher is better): model {self.model_bits:z.3f}, "
                f"leave-one-out counting {self.counting_bits:z.3f}, uniform guessing {self.uniform_bits:z.3f}."
            )
        if self.preference_bits is not None:
            lines.append(f"Bits a judgement (higher is better): model {self.preference_bits:z.3f}, chance -1.000.")
        return "\n".join(lines + [self.warning()] * self.misfits)


class _Predicted(NamedTuple):
    log_model: Float[np.ndarray, " observations"]
    counts: Float[np.ndarray, "draws places outcomes"]
    """What each draw expects."""
    variance: Float[np.ndarray, "places outcomes"]
    """Of the counts, under the mean prediction."""
    model_nats: Float[np.ndarray, " draws"]
    """What each draw expects the sum of `log_model` over the decisions to be."""


def check_fit(posterior: Posterior, demos: Demonstrations | TaskDemonstrations | None = None) -> FitCheck:
    """Check the model against the fitted evidence, or against `demos`.

    It takes a few draws, and for decisions compiles nothing.
    """
    decisions, problem = Decisions.of(posterior, demos), posterior.require_problem()
    is_own, preferences = demos is None or demos is problem.demos, problem.preferences
    if not is_own or preferences is None or not preferences.n_judgements:
        return _check_decisions(posterior, decisions.required(), is_own)
    has_decisions = decisions.demos.n_decisions
    check = (
        _check_decisions(posterior, decisions, True) if has_decisions else FitCheck(math.nan, math.nan, math.nan, ())
    )
    forecast, counts = JudgementForecast(problem, preferences, posterior.flat_draws), preferences.judged.count
    nats = forecast.thinned(MIN_DRAWS, MAX_DRAWS, 32 * WORK).log_means()[forecast.observation]
    bits, lead, findings = float(counts @ nats / (counts.sum() * math.log(2))), -math.log(2) - nats, check.findings
    if _is_clear(counts @ lead, counts @ lead**2):
        findings += (f"It loses {-1 - bits:.2g} bits a judgement against tossing a coin.",)
    return dataclasses.replace(check, findings=findings, preference_bits=bits, pools_subjects=_pools(posterior))


def expected_counts(posterior: Posterior) -> pd.DataFrame:
    """A row for each possible outcome at each state with a fitted decision, summed over subjects and last actions.

    `state` is in words that name any task and step. `outcome` is an action's label or, where only the next state
    was seen, "a move to 'x'". Then come the `decisions` there, how many had this outcome (`observed`), how many the
    model `expected` to, and the `sd` of that count. Rows with the same `place`, a number, share their decisions.
    """
    import pandas as pd

    tables, places = [], 0
    for forecast, _ in _forecasts(posterior, Decisions.of(posterior).required(), is_own=True):
        situations, predicted = forecast.situations, _predicted(forecast)
        mdp, tallies = situations.mdp, situations.decisions.tallies
        moves = (f"a move to {state!r}" for state in mdp.rolled.states if isinstance(tallies[-1], MoveTally))
        seen = place, _ = np.nonzero(situations.possible)
        counts = situations.by_place(tally.counts for tally in tallies)
        columns = {
            "place": places + place,
            "state": mdp.states.to_array()[np.concatenate([tally.state for tally in tallies])[place]],
            "outcome": np.array([*mdp.action_names, *moves], object)[situations.codes[seen]],
            "decisions": counts.sum(axis=1)[place],
            "observed": counts[seen],
            "expected": predicted.counts.mean(axis=0)[seen],
            "sd": np.sqrt(predicted.variance[seen]),
        }
        tables.append(pd.DataFrame(columns))
        places += len(counts)
    return pd.concat(tables, ignore_index=True)


def _check_decisions(posterior: Posterior, decisions: Decisions, is_own: bool) -> FitCheck:
    nats, total, squares, allowed, worst = np.zeros(3), 0.0, 0.0, 0.0, list[str]()
    for forecast, is_fitted in _forecasts(posterior, decisions, is_own):
        situations, predicted = forecast.situations, _predicted(forecast)
        # Left out for other decisions too, since some of them may be among the fitted ones.
        counting = log_counting(situations, forecast.part.problem.decisions, leave_one_out=True)
        seen = situations.place[situations.situation], situations.column
        uniform = situations.log_uniform(forecast.mean_probabilities)
        nats += np.array([predicted.log_model, counting[seen], uniform[seen]]) @ situations.counts
        lead = counting[seen] - predicted.log_model
        total, squares = total + situations.counts @ lead, squares + situations.counts @ lead**2

        # New decisions can be many enough to show where in the posterior the truth lies, which is no misfit.
        allowance = 0.0 if is_fitted else POSTERIOR_SDS
        allowed += allowance * np.std(np.tensordot(predicted.counts, counting) - predicted.model_nats)
        alarms, found = FALSE_ALARMS * situations.counts.sum() / decisions.demos.n_decisions, []
        for tally, expected in zip(situations.decisions.tallies, situations.by_tally(predicted.counts), strict=True):
            found += _worst_outcome(tally, expected, allowance, alarms)
        worst = max(worst, found, key=len)
    model, counted, guessed = (nats / (decisions.demos.n_decisions * math.log(2))).tolist()
    overall = [f"It loses {counted - model:.2g} bits a decision overall."] * _is_clear(total, squares, allowed)
    return FitCheck(model, counted, guessed, (*overall, *worst), pools_subjects=_pools(posterior))


def _pools(posterior: Posterior) -> bool:
    return len(posterior.require_problem().subjects) > 1 and not posterior.sections.subjects


def _is_clear(lead: float, squares: float, allowed: float = 0.0) -> bool:
    """From the sum of a rival's leads in nats, and that of their squares."""
    return bool(lead == math.inf or lead > max(STANDARD_ERRORS * math.sqrt(squares), -math.log(FALSE_ALARMS)) + allowed)


def _forecasts(posterior: Posterior, decisions: Decisions, is_own: bool) -> Iterator[tuple[Forecast, bool]]:
    """Each with whether its decisions are the fitted ones."""
    draws = decisions.affordable(posterior.flat_draws, MIN_DRAWS_IF_LARGE if is_own else MIN_DRAWS, 8 * WORK)
    are_known = not posterior.sections.subjects or decisions.rows.subjects == posterior.sections.subjects
    for part in decisions.parts():
        is_fitted = is_own or (
            are_known and part.situations.decisions.fingerprint == part.problem.decisions.fingerprint
        )
        yield Forecast(posterior, part, _few(draws, part, is_fitted), LOGIT_TOLERANCE), is_fitted


def _few(draws: Draws, part: Part, is_fitted: bool) -> Draws:
    mdp = part.problem.mdp
    sweeps = WORK / (len(part.members) * max(len(mdp.transitions.state), mdp.legal.size / 4))
    least = np.clip(sweeps, MIN_DRAWS_IF_LARGE, MIN_DRAWS) if is_fitted else MIN_DRAWS
    discount = min(float(part.problem.space.split(draws)["discount"].max()), part.problem.highest_discount)
    affordable = sweeps / mdp.unrolled.kernel.solver.steps(discount)
    # After unseen actions, a habit makes as many situations as there are decisions.
    affordable = min(affordable, 8 * WORK / (len(part.situations.place) * part.situations.width))
    return evenly_thinned(draws, int(np.clip(affordable, least, MAX_DRAWS)))


def _predicted(forecast: Forecast) -> _Predicted:
    situations, draws = forecast.situations, len(forecast.draws)
    visits = np.bincount(situations.situation, situations.counts)[:, None]
    counts, variance = (
        np.zeros((len(situations.possible), draws, situations.width)),
        np.zeros(situations.possible.shape),
    )
    log_model, nats = np.empty(len(forecast)), np.zeros(draws)
    for member, tiles in itertools.groupby(forecast.outcomes(forecast.members), lambda tile: tile[0]):
        (own, seen), log_outcomes = situations.of_member(member), np.concatenate([tile[2] for tile in tiles])
        log_mean, expected = log_sum(log_outcomes) - math.log(draws), np.exp(log_outcomes) * visits[own]
        log_model[seen] = log_mean[situations.situation[seen] - own.start, situations.column[seen]]
        places, firsts = np.unique(situations.place[own], return_index=True)
        counts[places] += np.add.reduceat(expected.swapaxes(0, 1), firsts)
        variance[places] += np.add.reduceat(-visits[own] * np.exp(log_mean) * np.expm1(log_mean), firsts)
        nats += np.tensordot(expected, np.where(np.isfinite(log_mean), log_mean, 0))
    return _Predicted(log_model, counts.swapaxes(0, 1), variance.clip(0), nats)


def _worst_outcome(
    tally: Tally, by_draw: Float[np.ndarray, "draws visited outcomes"], allowance: float, false_alarms: float
) -> list[str]:
    """A sentence on the outcome that is most clearly mispredicted, at one state or over all, if there is one."""
    mdp, counts, visited = tally.mdp, tally.counts, tally.state
    chances = counts.sum(axis=1, keepdims=True) * tally.possible

    def with_total(table: Float[np.ndarray, "*draws visited actions"]) -> Float[np.ndarray, "*draws rows actions"]:
        return np.concatenate([table, table.sum(axis=-2, keepdims=True)], axis=-2) if tally.has_totals else table

    taken, trials = with_total(counts), np.maximum(with_total(chances), 1)
    shares = np.clip(with_total(by_draw) / trials, np.finfo(float).tiny, 1 - np.finfo(float).eps)
    mean, margin = shares.mean(axis=0), allowance * logit(shares).std(axis=0)
    share = np.clip(taken / trials, expit(logit(mean) - margin), expit(logit(mean) + margin))
    by_counting = betaln(taken + PSEUDOCOUNT, trials - taken + PSEUDOCOUNT) - betaln(PSEUDOCOUNT, PSEUDOCOUNT)
    evidence = by_counting - xlogy(taken, share) - xlog1py(trials - taken, -share)
    notable = (taken > NOTABLE_RATIO * trials * share) | (NOTABLE_RATIO * taken < trials * share)
    clear = notable & (evidence > math.log(np.count_nonzero(with_total(chances)) / false_alarms))
    if not clear.any():
        return []
    # An action that is taken too often is the easier one to read, and one state the easier place to look.
    for preferred in (taken > trials * mean, np.arange(len(taken))[:, None] < len(visited)):
        clear = clear & preferred if (clear & preferred).any() else clear
    row, action = np.unravel_index(np.where(clear, evidence, -np.inf).argmax(), clear.shape)
    place = f"At state {mdp.states[visited[row]]!r}" if row < len(visited) else "Over all states"
    outcome, expected = tally.outcome(int(row), int(action)), trials[row, action] * mean[row, action]
    times = f"{expected:,.0f}" if expected >= 10 else f"{expected:.2g}"
    return [f"{place} it expects {outcome} {times} times, and the data have {taken[row, action]:,}."]
