"""Whether the model predicts decisions clearly worse than counting them does: overall, or for one action.

An action taken k times in n, where the model gives it the probability p, has the evidence

    log B(k + ½, n − k + ½) / B(½, ½) − k·log p − (n − k)·log(1 − p)

which is how much better it is predicted by counting, one decision at a time. If p is right, the evidence exceeds x
with a probability below e⁻ˣ, for few decisions or many (Ville's inequality).
Where the action was not seen, the next state takes its place.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from jaxtyping import Float, Int
from scipy.special import betaln, expit, logit, xlog1py, xlogy

from jbirl.analysis.batches import Draws, chunks, evenly_thinned
from jbirl.analysis.choices import log_choices, log_sum
from jbirl.analysis.evaluation import PSEUDOCOUNT, checked_decisions, log_counting, mean_bits
from jbirl.analysis.scenarios import Scenarios
from jbirl.analysis.tasks import in_few_worlds
from jbirl.inference.posterior import Posterior
from jbirl.mdp.mdp import MDP
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.tallies import Tally

FALSE_ALARMS = 1e-5
STANDARD_ERRORS = 3.0
POSTERIOR_SDS = 5.0
# With enough decisions every model is off somewhere, so one action's count must also be off by this factor.
NOTABLE_RATIO = 2.0
# Draws are solved until transitions × horizon × draws reaches this, which takes some tens of milliseconds.
WORK, MIN_DRAWS, MAX_DRAWS = 2**20, 32, 1024
# Enough for the mean prediction of the fitted decisions, where each draw is costly.
MIN_DRAWS_IF_LARGE = 8
LOGIT_TOLERANCE = 1e-3

Choices = Float[np.ndarray, "draws visited actions"]


@dataclasses.dataclass(frozen=True)
class FitCheck:
    """The mean log2 probability of a decision under three predictors, and the signs of misfit."""

    model_bits: float
    counting_bits: float
    """From the fitted counts, with the decision itself left out."""
    uniform_bits: float
    findings: tuple[str, ...]
    """A sentence for each way in which the model is clearly worse than counting."""

    @property
    def misfits(self) -> bool:
        return bool(self.findings)

    def warning(self) -> str:
        """What to tell the user if the model misfits."""
        advice = "Do not rely on its rewards, policies or risks. Try other features, a lapse rate or a wider prior."
        return " ".join(["MISFIT: the model predicts clearly worse than counting the choices.", *self.findings, advice])

    def __str__(self) -> str:
        scores = (
            f"Bits a decision (higher is better): model {self.model_bits:z.3f}, "
            f"leave-one-out counting {self.counting_bits:z.3f}, uniform guessing {self.uniform_bits:z.3f}."
        )
        return f"{scores}\n{self.warning()}" if self.misfits else scores


def check_fit(posterior: Posterior, demos: Demonstrations | None = None) -> FitCheck:
    """Check the model against the fitted decisions, or against `demos`. It takes a few draws, and compiles nothing."""
    posterior.require_converged()
    is_fitted = demos is None or demos is posterior.require_problem().demos
    parts = in_few_worlds(posterior, demos, least_draws=MIN_DRAWS_IF_LARGE if is_fitted else MIN_DRAWS, work=8 * WORK)
    checks, weights = zip(*((_check(part, seen), seen.n_decisions) for part, seen in parts), strict=True)
    bits = np.average([dataclasses.astuple(check)[:3] for check in checks], axis=0, weights=weights).tolist()
    return FitCheck(*bits, findings=max((check.findings for check in checks), key=len))  # type: ignore[misc]


def _check(posterior: Posterior, demos: Demonstrations) -> FitCheck:
    scenarios = Scenarios.of(posterior)
    problem, fitted = scenarios.problem, scenarios.problem.decisions
    demos = checked_decisions(demos, problem.mdp)
    visited = np.flatnonzero(demos.visits)
    is_fitted, log_model = demos.fingerprint == fitted.fingerprint, np.zeros(demos.counts.shape)
    log_policies = _log_policies(scenarios, _affordable_draws(posterior, scenarios.mdp, is_fitted), visited)
    log_model[visited] = log_sum(log_policies) - math.log(len(log_policies))
    # Left out for other decisions too, since some of them may be among the fitted ones.
    bits = mean_bits(demos, log_model, fitted, leave_one_out=True)

    # New decisions can be many enough to show where in the posterior the truth lies, which is no misfit.
    allowance = 0.0 if is_fitted else POSTERIOR_SDS
    leads, findings = [], []
    for tally in demos.tallies:
        shares = np.exp(tally.log_probabilities(log_policies[:, np.searchsorted(visited, tally.state)]))
        lead = log_counting(tally, fitted, leave_one_out=True) - tally.log_probabilities(log_model[tally.state])
        leads.append(_lead(tally.counts, np.where(tally.possible, lead, 0), shares))
        findings += _worst_outcome(tally, shares, allowance)
    total, squares, expected = map(sum, zip(*leads, strict=True))
    noise = max(STANDARD_ERRORS * math.sqrt(squares), -math.log(FALSE_ALARMS))
    if total == math.inf or total > noise + allowance * np.std(expected):
        findings.insert(0, f"It loses {bits['counting_bits'] - bits['model_bits']:.2g} bits a decision overall.")
    return FitCheck(**bits, findings=tuple(findings))


def _affordable_draws(posterior: Posterior, mdp: MDP, is_fitted: bool) -> Draws:
    sweeps = WORK / max(len(mdp.rolled.transitions.state), mdp.rolled.legal.size / 4)
    least = np.clip(sweeps, MIN_DRAWS_IF_LARGE, MIN_DRAWS) if is_fitted else MIN_DRAWS
    affordable = sweeps / mdp.kernel.solver.steps(mdp.discount)
    return evenly_thinned(posterior.flat_draws, int(np.clip(affordable, least, MAX_DRAWS)))


def _log_policies(scenarios: Scenarios, draws: Draws, visited: Int[np.ndarray, " visited"]) -> Choices:
    mdp, parts = scenarios.mdp, []
    for chunk, count in chunks(mdp, draws):
        named, q = scenarios.split(chunk[:count]), scenarios.rough_optimum(chunk[:count], LOGIT_TOLERANCE)
        parts.append(log_choices(q[:, visited], named["alpha"], named["lapse"], mdp.legal[visited]))
    return np.concatenate(parts)


def _lead(
    counts: Int[np.ndarray, "rows outcomes"], lead: Float[np.ndarray, "rows outcomes"], shares: Choices
) -> tuple[float, float, Float[np.ndarray, " draws"]]:
    """The sum over decisions of counting's `lead` in nats, that of its square, and the sum that each draw expects."""
    seen, finite = counts > 0, np.where(np.isfinite(lead), lead, 0)
    expected = np.tensordot(shares, counts.sum(axis=1, keepdims=True) * finite)
    return counts[seen] @ lead[seen], counts[seen] @ lead[seen] ** 2, expected


def _worst_outcome(tally: Tally, policies: Choices, allowance: float) -> list[str]:
    """A sentence on the outcome that is most clearly mispredicted, at one state or over all, if there is one."""
    mdp, counts, visited = tally.mdp, tally.counts, tally.state
    chances = counts.sum(axis=1, keepdims=True) * tally.possible

    def with_total(table: Float[np.ndarray, "*draws visited actions"]) -> Float[np.ndarray, "*draws rows actions"]:
        return np.concatenate([table, table.sum(axis=-2, keepdims=True)], axis=-2) if tally.has_totals else table

    taken, trials = with_total(counts), np.maximum(with_total(chances), 1)
    shares = np.clip(with_total(chances * policies) / trials, np.finfo(float).tiny, 1 - np.finfo(float).eps)
    mean, margin = shares.mean(axis=0), allowance * logit(shares).std(axis=0)
    share = np.clip(taken / trials, expit(logit(mean) - margin), expit(logit(mean) + margin))
    by_counting = betaln(taken + PSEUDOCOUNT, trials - taken + PSEUDOCOUNT) - betaln(PSEUDOCOUNT, PSEUDOCOUNT)
    evidence = by_counting - xlogy(taken, share) - xlog1py(trials - taken, -share)
    notable = (taken > NOTABLE_RATIO * trials * share) | (NOTABLE_RATIO * taken < trials * share)
    clear = notable & (evidence > math.log(np.count_nonzero(with_total(chances)) / FALSE_ALARMS))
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


def expected_counts(posterior: Posterior):  # -> pd.DataFrame
    """A row for each possible outcome at each state with a fitted decision, summed over subjects and last actions.

    `state` is in words that name any task and step. `outcome` is an action's label or, where only the next state
    was seen, "a move to 'x'". Then come the `decisions` there, how many had this outcome (`observed`), how many the
    model `expected` to, and the `sd` of that count. Rows with the same `place`, a number, share their decisions.
    """
    raise NotImplementedError
