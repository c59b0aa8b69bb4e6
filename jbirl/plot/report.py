"""One page on a run, which opens offline."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jbirl.analysis.choices import mean_choices
from jbirl.analysis.decisions import mean_policy, optimal_action_probabilities
from jbirl.analysis.evaluation import MIN_DRAWS, mean_bits
from jbirl.analysis.misfit import check_fit
from jbirl.analysis.prior_checks import check_priors
from jbirl.analysis.risk import Risk, Start, assess_risk, check_share
from jbirl.analysis.tasks import in_few_worlds
from jbirl.errors import InputError
from jbirl.inference.diagnostics import MAX_R_HAT, MIN_TAIL_ESS
from jbirl.inference.posterior import Posterior
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import as_probabilities
from jbirl.mdp.solvers import Policy
from jbirl.plot.canvas import BEHIND_ARROWS
from jbirl.plot.choices import outcomes, plot_choices
from jbirl.plot.figures import plot_intervals, plot_traces, plot_world
from jbirl.plot.intervals import Intervals
from jbirl.plot.maps import draw_map, draw_policy
from jbirl.plot.markup import code, facts, image, page, paragraph, table
from jbirl.plot.provenance import describe_run, python_settings
from jbirl.plot.sheet import MapSheet
from jbirl.tasks.problem import TaskProblem

MAX_ROWS = 2000
MISFITS_SHOWN = 8

PerPair = Float[np.ndarray, "states actions"]


def report_html(
    posterior: Posterior, *, policy: Policy | None = None, level: float = 0.95, start: Start = None, task: Any = None
) -> str:
    """A self-contained page on a converged run.

    It shows `policy`, by default that of `mean_policy`, with its risk as `assess_risk` gives it. Where there
    are tasks, that is in `task`, by default the one with the most decisions.
    """
    posterior.require_converged()
    # First, so that a bad policy or level is refused before the rest is computed.
    problem, decision = posterior.require_problem(), []
    if isinstance(problem, TaskProblem) and problem.mdp.are_named:
        busiest = np.bincount(problem.demos.task, problem.demos.order.decisions_by_row(), 1).argmax()
        task = problem.mdp.names[busiest] if task is None else task
        decision.append(paragraph(f"In task {str(task)!r}. For another, use jbirl decide with that task."))
    decision += _policy(posterior.in_task(task), policy, level, start)
    sections = {
        "What was fitted": [facts(describe_run(posterior))],
        "Rewards": _rewards(posterior),
        "Convergence": _convergence(posterior),
        "Choices": _choices(posterior),
        "Policy and risk": decision,
        "Reproduce": _reproduction(posterior),
    }
    return page("jbirl report", _banner(posterior), sections)


def _banner(posterior: Posterior) -> str:
    if posterior.require_problem().demos.n_decisions and (check := check_fit(posterior)).misfits:
        return paragraph(check.warning(), "alarm") + paragraph(posterior.verdict())
    return paragraph(posterior.verdict(), "good")


def _rewards(posterior: Posterior) -> list[str]:
    pieces = [paragraph(message, "caution") for message in check_priors(posterior).messages()]
    if posterior.require_problem().has_map:
        pieces.append(image(plot_world(posterior), "Maps of the demonstrations and of what was inferred"))
    pieces.append(image(plot_intervals(posterior), "Each parameter's posterior interval beside its prior's"))
    intervals, (bulk, tail, r_hat) = Intervals.of(posterior), posterior.diagnostics
    listed, note = _longest_list(np.abs(posterior.mean) / posterior.sd, "parameters that are most surely not 0")
    rows = (
        [
            posterior.parameters[i],
            *intervals.as_text(i),
            *map(_number, (posterior.sd[i], posterior.prior_sd[i])),
            f"{bulk[i]:,.0f}",
            f"{tail[i]:,.0f}",
            f"{r_hat[i]:.3f}",
        ]
        for i in listed
    )
    header = ["parameter", "mean", "5%", "95%", "sd", "prior sd", "bulk ESS", "tail ESS", "R-hat"]
    return [*pieces, *note, table(header, rows)]


def _convergence(posterior: Posterior) -> list[str]:
    pieces = [
        paragraph(
            f"The chains started apart and now agree (R-hat at most {MAX_R_HAT}), and they hold enough "
            f"draws for each mean (bulk ESS at least {posterior.target_ess:,.0f}) and each interval (tail "
            f"ESS at least {MIN_TAIL_ESS}). So the numbers describe this model's posterior; whether the "
            "model suits the data shows under Choices. These are the parameters with the worst "
            "diagnostics. Traces should overlap, and ranks should be pale and even."
        ),
        image(plot_traces(posterior), "Trace and rank plots of the parameters with the worst diagnostics"),
    ]
    for caution in posterior.cautions():
        pieces.append(paragraph(caution, "caution"))
    return pieces


def _choices(posterior: Posterior) -> list[str]:
    if not posterior.require_problem().demos.n_decisions:
        return [paragraph("There were no demonstrations, so the posterior is the prior.")]
    part, seen = next(in_few_worlds(posterior, least_draws=MIN_DRAWS))
    total = posterior.require_problem().demos.n_decisions
    note = paragraph(f"The tasks are large, so this section covers {seen.n_decisions:,} of the {total:,} decisions.")
    return [note] * (seen.n_decisions < total) + _choices_in_one_world(part)


def _choices_in_one_world(posterior: Posterior) -> list[str]:
    problem = posterior.require_problem()
    mdp, demos = problem.mdp.unrolled, problem.decisions
    log_policy = mean_choices(posterior).log_policy
    bits = mean_bits(demos, log_policy, demos, leave_one_out=True)
    predicted, (model, counting, uniform) = np.exp(log_policy), map(_number, bits.values())
    kind, row, column, taken, visits, probability = outcomes(demos, predicted)
    expected = visits * probability
    order = np.argsort(
        -np.abs(taken - expected) / np.sqrt(np.maximum(expected * (1 - probability), 1e-12)), kind="stable"
    )
    # The worst outcome of each of the worst states.
    worst = order[np.sort(np.unique((row * len(demos.tallies) + kind)[order], return_index=True)[1])][:MISFITS_SHOWN]
    rows = []
    for at in worst:
        tally = demos.tallies[kind[at]]
        outcome = mdp.actions[column[at]] if tally.has_totals else tally.outcome(row[at], column[at])
        rows.append(
            [mdp.states[tally.state[row[at]]], outcome, f"{visits[at]:,}", f"{taken[at]:,}", _number(expected[at])]
        )
    return [
        paragraph(
            f"The demonstrated decisions have a mean log2 probability of {model} bits under the posterior, "
            f"{counting} under leave-one-out counting and {uniform} under uniform guessing. They are the fitted "
            "decisions, which flatters the model; jbirl evaluate scores held-out ones. Points near the diagonal "
            "are well predicted, and larger ones have more decisions behind them."
        ),
        image(plot_choices(demos, predicted), "Observed shares of choices against their predicted probabilities"),
        paragraph("The states at which the counts are furthest from the prediction, in standard deviations:"),
        table(["state", "action", "decisions there", "times taken", "predicted"], rows, labels=2),
    ]


def _policy(posterior: Posterior, given: Policy | None, level: float, start: Start) -> list[str]:
    world = posterior.require_problem().mdp
    mdp, chosen = world.unrolled, mean_policy(posterior, start=start) if given is None else given
    check_share("level", level)
    try:
        risk = assess_risk(posterior, chosen, level=level, start=start)
    except InputError as error:
        if given is not None or start is not None:
            raise
        return [paragraph(f"No policy is shown: {error}.", "caution")]
    policy, optimal = np.asarray(as_probabilities(mdp, chosen)), optimal_action_probabilities(posterior)
    optimal = optimal.reshape(-1, mdp.n_actions)
    subject = "the policy of lowest mean regret" if given is None else "the given policy"
    origin = f"state {str(start)!r}" if np.isscalar(start) else "the given distribution of starts"
    origin = "a uniformly random non-terminal state" if start is None else origin
    drawn = "reward and discount" if "discount" in posterior.expert_parameters else "reward"
    pieces = [
        paragraph(
            f"This is {subject}. Its regret is the value that it loses against the best policy for a drawn "
            f"{drawn}, from {origin}, over {risk.draws:,} draws."
        ),
        _risk_table(risk),
    ]
    if world.layout is not None:
        pieces.append(_policy_map(world, policy[: world.n_states], optimal[: world.n_states]))
    state, action = np.nonzero(policy)
    listed, note = _longest_list(-optimal[state, action], "choices that are least surely optimal")
    rows = (
        [mdp.states[s], mdp.action_label(s, a), f"{policy[s, a]:.3f}", f"{optimal[s, a]:.3f}"]
        for s, a in zip(state[listed], action[listed], strict=True)
    )
    header = ["state", "action", "probability of taking it", "probability that it is optimal"]
    return [*pieces, *note, table(header, rows, labels=2)]


def _risk_table(risk: Risk) -> str:
    level, tail, confidence = (f"{100 * share:g}%" for share in (risk.level, 1 - risk.level, risk.confidence))
    bound = _number(risk.regret_var_bound) if math.isfinite(risk.regret_var_bound) else "too few draws"
    estimates = {
        "mean": (risk.mean_regret, risk.mean_regret_mcse),
        f"{level} value at risk (VaR)": (risk.regret_var, risk.regret_var_mcse),
        f"mean of the worst {tail} (CVaR)": (risk.regret_cvar, risk.regret_cvar_mcse),
    }
    rows = [[name, _number(value), _number(error, 2)] for name, (value, error) in estimates.items()]
    rows.append([f"upper bound on the VaR, with {confidence} confidence", bound, ""])
    return table(["regret", "value", "Monte Carlo error"], rows)


def _policy_map(mdp: MDP, policy: PerPair, optimal: PerPair) -> str:
    sheet, title = MapSheet(mdp, panels=1), f"Probability that the choice{' at step 0' * bool(mdp.horizon)} is optimal"
    ax, sureness = sheet.next_panel(), np.where(mdp.terminal, np.nan, (policy * optimal).sum(axis=1))
    sheet.add_scale(draw_map(ax, mdp, sureness, title=title, limits=(0, 1), cmap=BEHIND_ARROWS))
    draw_policy(ax, mdp, policy)
    return image(sheet.figure, "The policy as arrows, over the probability that each choice is optimal")


def _reproduction(posterior: Posterior) -> list[str]:
    if posterior.command is not None:
        return [paragraph("This command made the run:"), code(posterior.command)]
    return [paragraph("The run was made in Python, with these settings:"), code(python_settings(posterior))]


def _longest_list(interest: Float[np.ndarray, " rows"], which: str) -> tuple[Int[np.ndarray, " listed"], list[str]]:
    """The rows that a table has room for, in their own order, and a note if some are left out."""
    listed = np.sort(np.argsort(-interest, kind="stable")[:MAX_ROWS])
    note = paragraph(f"Of {len(interest):,} rows, the table lists the {MAX_ROWS:,} {which}.")
    return listed, [note] if len(interest) > MAX_ROWS else []


def _number(value: float, digits: int = 3) -> str:
    return (f"{value:,.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:z.{digits}g}").replace("-", "−")
