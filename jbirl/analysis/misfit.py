"""Whether the model's errors are more than chance, what they are, and what they point to. See `rivals` for the rule."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import betaln, expit, logit, xlog1py, xlogy

from jbirl.analysis.aftermath import Payoffs
from jbirl.analysis.evaluation import PSEUDOCOUNT, log_counting
from jbirl.analysis.judgements import JudgementForecast
from jbirl.analysis.patterns import REMEMBER, Errors
from jbirl.analysis.predictions import MAX_DRAWS, MIN_DRAWS, WORK, Prediction, predictions
from jbirl.analysis.rivals import ALARMS_A_CHECK, CLEAR, Finding, expectation, for_lapses
from jbirl.analysis.shares import contradicted_move
from jbirl.analysis.tasks import Decisions
from jbirl.core.wording import option
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.data.tallies import Tally
from jbirl.posterior import Posterior

if TYPE_CHECKING:
    from jbirl.data.task_demonstrations import TaskDemonstrations

POSTERIOR_SDS = 5.0
# With enough decisions every model is off somewhere, so one action's count must also be off by this factor.
NOTABLE_RATIO = 2.0
FEATURES = "features that tell these choices apart, or a wider prior"


@dataclasses.dataclass(frozen=True)
class FitCheck:
    """The mean log2 probability of a decision under some predictors, NaN without any, and the signs of misfit."""

    model_bits: float = math.nan
    counting_bits: float = math.nan
    """From the fitted counts, with the decision itself left out."""
    uniform_bits: float = math.nan
    findings: tuple[str, ...] = ()
    """A sentence for each fault, with its size."""
    preference_bits: float | None = None
    """The mean log2 probability of a judgement. Chance has −1."""
    subject_counting_bits: float | None = None
    """As `counting_bits`, from each subject's own counts. None without subjects, or for other data than the fitted."""
    cures: tuple[str, ...] = ()
    """What the findings point to, the most promising first."""
    is_local: bool = False
    """Whether all that was found is one choice or a few, in a model that is otherwise no worse than counting."""
    is_of_fitted: bool = True
    last_choice_bits: float | None = None
    """For a learner: as `counting_bits`, by the last choice at the state and what came of it too."""

    @property
    def misfits(self) -> bool:
        return bool(self.findings)

    def warning(self) -> str:
        """What to tell the user if the model misfits."""
        data = "fitted" if self.is_of_fitted else "scored"
        opening = f"MISFIT: the model does not describe the {data} data, so its estimates may mislead."
        if self.is_local:
            opening = (
                f"MISFIT: the model misses a part of the {data} data, though overall it predicts better than counting "
                f"({self.model_bits:z.3f} bits a decision against {self.counting_bits:z.3f})."
            )
        advice = (f"{'Or try' if later else 'Try'} {cure}." for later, cure in enumerate(self.cures))
        return " ".join([opening, *self.findings, *advice])

    def __str__(self) -> str:
        lines = []
        if not math.isnan(self.model_bits):
            own = "" if self.subject_counting_bits is None else f" (by subject {self.subject_counting_bits:z.3f})"
            if self.last_choice_bits is not None:
                own += f", by the last choice and its outcome {self.last_choice_bits:z.3f}"
            lines.append(
                f"Bits a decision (higher is better): model {self.model_bits:z.3f}, "
                f"leave-one-out counting {self.counting_bits:z.3f}{own}, uniform guessing {self.uniform_bits:z.3f}."
            )
        if self.preference_bits is not None:
            lines.append(f"Bits a judgement (higher is better): model {self.preference_bits:z.3f}, chance -1.000.")
        return "\n".join(lines + [self.warning()] * self.misfits)


class _Outlier(NamedTuple):
    """An outcome whose count is clearly off. The greatest is the one to quote."""

    is_at_a_state: bool
    is_in_excess: bool
    nats: float
    text: str


def check_fit(
    posterior: Posterior,
    demos: Demonstrations | TaskDemonstrations | None = None,
    preferences: Preferences | None = None,
) -> FitCheck:
    """Check the model against the fitted evidence, or against `demos` and `preferences`.

    It takes a few draws, and for decisions compiles nothing.
    """
    decisions, problem = Decisions.of(posterior, demos), posterior.require_problem()
    is_own = preferences is None and (demos is None or demos is problem.demos)
    preferences = problem.preferences if is_own else preferences
    check, findings = FitCheck(is_of_fitted=is_own), list[Finding]()
    has_judgements = preferences is not None and preferences.n_judgements
    if not has_judgements or (decisions.demos.n_decisions and (is_own or demos is not None)):
        check, findings = _check_decisions(posterior, decisions.required(), is_own)
    if is_own:
        findings += contradicted_move(problem, posterior.flat_draws)
    if preferences is not None and has_judgements:
        forecast, counts = JudgementForecast(problem, preferences, posterior.flat_draws), preferences.judged.count
        nats = forecast.thinned(MIN_DRAWS, MAX_DRAWS, 32 * WORK).log_means()[forecast.observation]
        bits = float(counts @ nats / (counts.sum() * math.log(2)))
        check = dataclasses.replace(check, preference_bits=bits)
        if (lead := float(counts @ (-math.log(2) - nats))) > CLEAR:
            text = f"It predicts judgements worse than chance. It loses {-1 - bits:.2g} bits a judgement to a coin."
            other = option("judge", "regret" if problem.judge == "return" else "return")
            findings.append(Finding(lead, text, f"{other}, other features or a wider prior"))
    return dataclasses.replace(
        check,
        findings=tuple(finding.text for finding in findings),
        cures=tuple(dict.fromkeys(finding.cure for finding in findings)),
        is_local=check.model_bits > check.counting_bits and {finding.is_local for finding in findings} == {True},
    )


def _check_decisions(posterior: Posterior, decisions: Decisions, is_own: bool) -> tuple[FitCheck, list[Finding]]:
    errors, nats, allowed, is_fitted = Errors(decisions, Payoffs.of(posterior)), np.zeros(3), 0.0, True
    outliers, places_off = list[_Outlier](), 0
    for predicted in predictions(posterior, decisions, is_own):
        errors.add(predicted)
        forecast, situations = predicted.forecast, predicted.forecast.situations
        # Left out for other decisions too, since some of them may be among the fitted ones.
        counting = log_counting(situations, forecast.part.problem.decisions, leave_one_out=True)
        seen = situations.place[situations.situation], situations.column
        model = predicted.log_mean[situations.situation, situations.column]
        uniform = situations.log_uniform(forecast.mean_probabilities)
        nats += np.array([model, counting[seen], uniform[seen]]) @ situations.counts
        # New decisions can be many enough to show where in the posterior the truth lies, which is no misfit.
        allowance, is_fitted = POSTERIOR_SDS * (not predicted.is_fitted), is_fitted and predicted.is_fitted
        allowed += allowance * np.std(np.tensordot(predicted.counts, counting) - predicted.model_nats)
        found, count = _outliers(decisions, predicted, allowance)
        outliers, places_off = outliers + found, places_off + count

    in_bits, has_population = 1 / (decisions.demos.n_decisions * math.log(2)), bool(posterior.sections.subjects)
    by_state, lead = [], float(nats[1] - nats[0])
    if (min(lead, errors.by_place) if is_fitted else lead - allowed) > CLEAR:
        by_state.append(Finding(lead, f"Counting the choices at each state gains {errors.bits(lead)} overall.", ""))
    for worst in sorted(outliers)[-1:]:
        among = f" States so far off: {places_off:,} of the {len(np.unique(errors.place)):,} with decisions."
        by_state.append(Finding(worst.nats, worst.text + among * worst.is_at_a_state, "", worst.is_at_a_state))
    if by_state:
        cure = _cure_by_state(errors, max(by_state).nats, "lapse" in posterior.expert_parameters)
        by_state = [finding._replace(cure=cure) for finding in by_state]

    patterns = [] if has_population else errors.between_subjects()
    patterns += _within_situations(errors, has_population, "repeat" in decisions.pooled.space) if is_fitted else []
    # Decisions by unnamed members of a population go together, as the model itself says.
    if not has_population or decisions.rows.subjects:
        is_known_well = is_fitted or bool(by_state)
        patterns += errors.in_sequence(
            infers_habit="repeat" in posterior.expert_parameters, is_known_well=is_known_well
        )
    patterns = list({finding.cure: finding for finding in sorted(patterns)}.values())
    # A pattern that is half the size of the errors by state is their likely cause, so it comes first.
    least = max((finding.nats / 2 for finding in by_state), default=0)
    first = sorted((finding for finding in patterns if finding.nats >= least), reverse=True)

    own = None
    if is_fitted and decisions.rows.are_by_subject:
        own = errors.counted(errors.place, errors.subject).left_out(errors.n_outcomes) * in_bits
    last = (
        errors.counted(errors.place, *errors.after[1:]).left_out(errors.n_outcomes) * in_bits
        if errors.remembers
        else None
    )
    model, counting, uniform = (nats * in_bits).tolist()
    check = FitCheck(model, counting, uniform, subject_counting_bits=own, is_of_fitted=is_own, last_choice_bits=last)
    return check, first + by_state + [finding for finding in patterns if finding not in first]


def _cure_by_state(errors: Errors, nats: float, infers_lapses: bool) -> str:
    if not infers_lapses and for_lapses(errors.chance, errors.uniform, errors.counts) > nats / 2:
        return f"a lapse rate, {option('lapse', 'beta:1,9,0,1')}, for the choices that it all but rules out"
    return FEATURES


def _within_situations(errors: Errors, has_population: bool, has_habit: bool) -> list[Finding]:
    """Counting that knows as much as a model with subjects or a habit does."""
    situation, evidence = errors.alike[0]
    if not (has_population or has_habit) or not errors.is_clear(evidence - max(errors.by_place, 0)):
        return []
    if (lead := errors.counted(situation).left_out(errors.n_outcomes) - errors.model_nats) <= 0:
        return []
    known = " and ".join(["subject"] * has_population + ["last action"] * has_habit)
    example = errors.example(situation, errors.after_last_action if has_habit else None)
    cures = ["more features, or more parameters that vary by subject"] * has_population + [REMEMBER] * has_habit
    return [
        Finding(lead, f"Counting by {known} at each state gains {errors.bits(lead)}: {example}.", ", or ".join(cures))
    ]


def _outliers(decisions: Decisions, predicted: Prediction, allowance: float) -> tuple[list[_Outlier], int]:
    """The worst of each tally, and the number of states that have any."""
    part, situations = predicted.forecast.part, predicted.forecast.situations
    found, places, first = [], 0, 0
    for tally, by_draw in zip(situations.decisions.tallies, situations.by_tally(predicted.counts), strict=True):
        alarms = ALARMS_A_CHECK * tally.counts.sum() / decisions.demos.n_decisions
        evidence, taken, expected, trials = _clear_errors(tally, by_draw, allowance, alarms)
        at_a_state, clear = np.arange(len(taken))[:, None] < len(tally.state), evidence > 0
        places += int((clear & at_a_state).any(axis=1).sum())
        # One state is the easier place to look, and an action that is taken too often the easier one to read.
        for preferred in (taken > expected, at_a_state):
            clear = clear & preferred if (clear & preferred).any() else clear
        if clear.any():
            cell = row, column = np.unravel_index(np.where(clear, evidence, 0).argmax(), clear.shape)
            where, code = f"Over all states{' of some tasks' * (len(part.rows) < len(decisions.member))}", column
            if is_at_a_state := bool(row < len(tally.state)):
                where = f"At {decisions.describe_place(part.row_at_each_place[first + row])}"
                code = part.codes[first + row, column]
            found_there = expectation(decisions.describe_code(int(code)), expected[cell], taken[cell])
            size = f" That state has {trials[cell]:,} of the {decisions.demos.n_decisions:,} decisions." * is_at_a_state
            is_in_excess = bool(taken[cell] > expected[cell])
            found.append(_Outlier(is_at_a_state, is_in_excess, evidence[cell], f"{where} {found_there}.{size}"))
        first += len(tally.state)
    return found, places


def _clear_errors(
    tally: Tally, by_draw: Float[np.ndarray, "draws visited outcomes"], allowance: float, false_alarms: float
) -> tuple[np.ndarray, ...]:
    """By state and outcome, with any row of totals: the evidence or 0, the two counts, and the decisions.

    The rival counts whether this outcome came. With subjects or a habit the model's chance is its mean over the
    decisions, which makes the count vary less and the check more cautious.
    """
    chances = tally.counts.sum(axis=1, keepdims=True) * tally.possible

    def with_total(table: Float[np.ndarray, "*draws visited actions"]) -> Float[np.ndarray, "*draws rows actions"]:
        return np.concatenate([table, table.sum(axis=-2, keepdims=True)], axis=-2) if tally.has_totals else table

    taken, trials = with_total(tally.counts), np.maximum(with_total(chances), 1)
    shares = np.clip(with_total(by_draw) / trials, np.finfo(float).tiny, 1 - np.finfo(float).eps)
    mean, margin = shares.mean(axis=0), allowance * logit(shares).std(axis=0)
    share = np.clip(taken / trials, expit(logit(mean) - margin), expit(logit(mean) + margin))
    by_counting = betaln(taken + PSEUDOCOUNT, trials - taken + PSEUDOCOUNT) - betaln(PSEUDOCOUNT, PSEUDOCOUNT)
    evidence = by_counting - xlogy(taken, share) - xlog1py(trials - taken, -share)
    notable = (taken > NOTABLE_RATIO * trials * share) | (NOTABLE_RATIO * taken < trials * share)
    clear = notable & (evidence > math.log(np.count_nonzero(with_total(chances)) / false_alarms))
    return np.where(clear, evidence, 0), taken, trials * mean, trials
