"""How well a posterior, or one reward, predicts decisions and judgements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jbirl.analysis.aftermath import Payoffs, aftermath_of
from jbirl.analysis.choices import mean_choices
from jbirl.analysis.forecasts import forecast_of
from jbirl.analysis.judgements import JudgementForecast
from jbirl.analysis.kinds import EvidenceForecast
from jbirl.analysis.scenarios import Scenarios
from jbirl.analysis.situations import Situations
from jbirl.analysis.tasks import WORK, Decisions
from jbirl.analysis.units import Rows
from jbirl.core.errors import InputError
from jbirl.core.labels import counted
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import greedy_policy
from jbirl.mdp.solvers import Reward, solve
from jbirl.model.evidence.own import Evidence
from jbirl.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

    from jbirl.data.task_demonstrations import TaskDemonstrations

PSEUDOCOUNT = 0.5
# Of a run with many large tasks or many subjects, whose draws are thinned.
MIN_DRAWS = 64
# A judgement whose log probability is within this of a coin's is called neither way.
UNDECIDED = 1e-9

ByRow = dict[str, Float[np.ndarray, " rows"]]


class Evaluation(dict[str, float]):
    """Each metric's mean by name. `standard_errors` has the same keys."""

    standard_errors: dict[str, float]
    lead: tuple[float, float] | None
    """`model_bits` less `counting_bits`, and the standard error of that difference."""
    units: list[str]
    """What was scored, and what the standard errors treat as independent, in words."""
    by_subject: pd.DataFrame | None
    """Whether each was `fitted`, its numbers of `decisions` and `judgements`, and its scores. None without subjects."""

    def metrics(self) -> dict[str, float]:
        """The `metric, value` rows of `evaluation.csv`."""
        lead = dict(zip(("lead_bits", "lead_bits_se"), self.lead or (), strict=False))
        return self | {f"{name}_se": error for name, error in self.standard_errors.items()} | lead


def predictive_policy(posterior: Posterior) -> Float[np.ndarray, "states actions"]:
    """The posterior probability of each of the expert's next choices.

    With subjects it is the typical one's, and with a habit that of an episode's first decision.
    """
    return Scenarios.of(posterior).mdp.by_step(np.exp(mean_choices(posterior).log_policy))


def evaluate(
    posterior: Posterior,
    demos: Demonstrations | TaskDemonstrations | None = None,
    preferences: Preferences | None = None,
    evidence: Evidence | Sequence[Evidence] = (),
) -> Evaluation:
    """The mean log2 probability of a decision, beside two baselines, and the mean reward's 0-1 loss.

    The counting baseline predicts from the fitted demonstrations' counts plus 0.5. Preferences get their bits, those
    of chance, and the share judged right. Fitted subjects are scored by their own draws, and others by the population.
    Your own `evidence` gets `NAME_bits`. An agent's memory starts afresh at each subject's first decision in `demos`,
    and it gets one more baseline, which counts by the last choice at the state and what came of it.
    """
    import pandas as pd

    kinds = list(evidence) if isinstance(evidence, Sequence) else [evidence]
    if demos is None and preferences is None and not kinds:
        raise InputError("there are no decisions or preferences to score")
    posterior.require_converged()
    scores, problem, tables = Evaluation(), posterior.require_problem(), []
    scores.standard_errors, scores.lead, scores.units = {}, None, []

    def add(rows: Rows, by_row: ByRow, noun: str | None) -> None:
        table = {} if noun is None else {f"{noun}s": _by_subject(rows, 1).astype(int)}
        for name, terms in by_row.items():
            scores[name], scores.standard_errors[name] = rows.mean(terms)
            table[name] = _by_subject(rows, terms) / _by_subject(rows, 1)
        tables.append(pd.DataFrame(table, pd.Index(rows.subjects, name="subject")))
        if noun is not None:
            scores.units.append(_units_in_words(rows, noun))

    if demos is not None:
        decisions = Decisions.of(posterior, demos).required()
        add(decisions.rows, by_row := _decision_scores(posterior, decisions), "decision")
        scores.lead = decisions.rows.mean(by_row["model_bits"] - by_row["counting_bits"])
    if preferences is not None:
        forecast = JudgementForecast(problem, preferences, posterior.flat_draws)
        bits = forecast.thinned(MIN_DRAWS, len(forecast.draws), WORK).log_means()[forecast.observation] / math.log(2)
        rows, strict = Rows.of_judgements(preferences), ~preferences.judged.tie
        add(rows, {"preference_bits": bits, "chance_bits": np.full(len(bits), -1.0)}, "judgement")
        if strict.any():
            right = np.where(np.abs(bits + 1) < UNDECIDED, 0.5, bits > -1)
            add(rows.among(strict), {"share_right": right[strict]}, None)
    for kind in kinds:
        own = EvidenceForecast(problem, kind, posterior.flat_draws).thinned(MIN_DRAWS, len(posterior.flat_draws), WORK)
        add(
            Rows.of_evidence(kind),
            {f"{kind.name}_bits": own.log_means()[own.observation] / math.log(2)},
            f"{kind.name} row",
        )
    named = [table for table in tables if len(table)]
    scores.by_subject = pd.concat(named, axis=1) if named else None
    if scores.by_subject is not None:
        nouns = "decisions", "judgements", *(f"{kind.name} rows" for kind in kinds)
        counts = {name: int for name in nouns if name in scores.by_subject}
        scores.by_subject = scores.by_subject.fillna(dict.fromkeys(counts, 0)).astype(counts)
        scores.by_subject.insert(0, "fitted", [problem.subjects.find(name) >= 0 for name in scores.by_subject.index])
    return scores


def zero_one_loss(mdp: MDP, reward: Reward, demos: Demonstrations, *, reward_on: RewardOn = "occupying") -> float:
    """The share of decisions at which the reward's greedy policy differs. A tie among k costs 1 − 1/k.

    If only the move was seen, an action counts by its chance of making that move, over the likeliest action's.
    """
    if not isinstance(demos, Demonstrations):
        raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
    world, decisions = mdp.unrolled, demos.unrolled(mdp)
    if not decisions.n_decisions:
        raise InputError("there are no decisions to score")
    policy = np.asarray(greedy_policy(np.asarray(solve(world, reward, reward_on=reward_on).q)), float)
    situations = Situations(decisions, 0 * decisions.table.weights, has_habit=False)
    misses = situations.misses(situations.of_member(0)[1], policy, mdp.transitions.probability)
    return float(situations.counts @ misses / decisions.n_decisions)


def log_counting(
    situations: Situations, fitted: Demonstrations, *, leave_one_out: bool
) -> Float[np.ndarray, "places outcomes"]:
    """The log probability of each outcome from smoothed counts, if asked with one decision for it left out."""
    counts = situations.by_place(tally.counts_in(fitted) for tally in situations.decisions.tallies)
    smoothed, left_out = counts + PSEUDOCOUNT, leave_one_out & (counts > 0)
    return np.log((smoothed - left_out) / ((smoothed * situations.possible).sum(axis=1, keepdims=True) - left_out))


def _decision_scores(posterior: Posterior, decisions: Decisions) -> ByRow:
    by_row, draws = np.empty((4, len(decisions.rows.counts))), decisions.affordable(posterior.flat_draws, MIN_DRAWS)
    for part in decisions.parts():
        forecast, situations = forecast_of(posterior, part, draws), part.situations
        seen = situations.place[situations.situation], situations.column
        counting = log_counting(situations, part.problem.decisions, leave_one_out=False)
        nats = forecast.log_means(), counting[seen], situations.log_uniform(forecast.mean_probabilities)[seen]
        by_row[:, part.rows] = np.vstack([np.array(nats) / math.log(2), forecast.misses()])[:, forecast.observation]
    scores = dict(zip(("model_bits", "counting_bits", "uniform_bits", "zero_one_loss"), by_row, strict=True))
    if decisions.pooled.expert.remembers:
        scores["last_choice_bits"] = _by_last_choice(decisions, Payoffs.of(posterior), 2 ** -scores["uniform_bits"])
    return scores


def _by_last_choice(decisions: Decisions, payoffs: Payoffs, options: np.ndarray) -> Float[np.ndarray, " rows"]:
    """Counting the fitted decisions that had the same state, last choice there, and outcome of that choice."""
    sides = [one for one in (decisions.fitted, decisions.demos) if one.n_decisions]
    afters = [aftermath_of(one, decisions.pooled.expert, payoffs) for one in sides]
    keys = np.hstack(
        [[*one.table.moves[:2], *after[1:], one.table.action] for one, after in zip(sides, afters, strict=True)]
    )
    groups, fitted = (
        (np.unique(part, return_inverse=True, axis=1)[1].ravel() for part in (keys, keys[:-1])),
        len(decisions.fitted.table),
    )
    taken, total = (np.bincount(one[:fitted], minlength=one.max() + 1)[one[fitted:]] for one in groups)
    return np.log2((taken + PSEUDOCOUNT) / (total + PSEUDOCOUNT * options))


def _by_subject(rows: Rows, terms: Any) -> Float[np.ndarray, " subjects"]:
    return np.bincount(rows.subject + 1, rows.counts * terms, len(rows.subjects) + 1)[1:]


def _units_in_words(rows: Rows, noun: str) -> str:
    total = counted(int(rows.counts.sum()), noun)
    if rows.are_by_subject:
        return f"{total} by {rows.n_units:,} subjects, who are the independent units"
    if (rows.episode >= 0).any():
        return f"{total} in {rows.n_units:,} episodes, which are the independent units"
    return f"{total}, taken as independent"
