"""One page on a run, which opens offline."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from jbirl.analysis.decisions import mean_policy, optimal_action_probabilities
from jbirl.analysis.evaluation import evaluate
from jbirl.analysis.misfit import FitCheck, check_fit
from jbirl.analysis.playing import Observed
from jbirl.analysis.prior_checks import check_priors
from jbirl.analysis.risk import Risk, Start, assess_risk, check_share
from jbirl.core.errors import InputError
from jbirl.inference.diagnostics import MAX_R_HAT, MIN_TAIL_ESS
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import as_probabilities
from jbirl.mdp.solvers import Policy
from jbirl.model.observed_moves import observed_moves
from jbirl.plot import report_behaviour, report_checks, report_learning, report_regimes, report_subjects
from jbirl.plot.canvas import BEHIND_ARROWS
from jbirl.plot.figures import plot_intervals, plot_traces, plot_world
from jbirl.plot.maps import draw_map, draw_policy
from jbirl.plot.markup import caution, cautions_in, code, facts, image, page, paragraph, table
from jbirl.plot.provenance import describe_run, python_settings
from jbirl.plot.report_tables import estimate, longest_list, number, parameter_table
from jbirl.plot.sheet import MapSheet
from jbirl.posterior import Posterior

PerPair = Float[np.ndarray, "states actions"]


def report_html(
    posterior: Posterior, *, policy: Policy | None = None, level: float = 0.95, start: Start = None, task: Any = None
) -> str:
    """A self-contained page on a converged run.

    It shows `policy`, by default that of `mean_policy`, with its risk as `assess_risk` gives it. Where there
    are tasks, that is in `task`, by default the one with the most decisions. With subjects it is the typical one's.
    """
    posterior.require_converged()
    # First, so that a bad policy or level is refused before the rest is computed.
    problem, decision = posterior.require_problem(), []
    if (pooled := problem.pooled).has_tasks and pooled.mdp.are_named:
        decisions = np.bincount(pooled.demos.task, pooled.demos.table.weights, len(pooled.mdp))
        task = pooled.mdp.names[max(pooled.used, key=decisions.__getitem__, default=0)] if task is None else task
        decision.append(paragraph(f"In task {str(task)!r}. For another, use jbirl decide with that task."))
    if posterior.sections.subjects:
        decision.append(paragraph("For the typical subject. For another, use jbirl decide with that subject."))
    decision += report_regimes.whose_policy(problem)
    # Where outcomes are the reward, the world does not say what a policy would earn.
    if has_policy := not problem.expert.weighed or policy is not None or start is not None:
        decision += _policy(posterior.of_subject().in_task(task), policy, level, start)

    fit, sections = check_fit(posterior) if problem.demos.n_decisions or problem.preferences else None, {}
    cautions = [caution(message) for message in check_priors(posterior).messages()]
    if problem.hierarchy is not None:
        sections["Population"] = cautions + report_subjects.population(posterior, problem)
        if problem.covariates is not None:
            sections["Group effects"] = report_subjects.effects(posterior, problem)
            sections["Group effects"] += report_behaviour.in_behaviour(posterior, problem)
        sections["Subjects"] = report_subjects.subjects(posterior, problem)
    else:
        sections["Rewards"] = cautions + _parameters(posterior)
    sections |= report_regimes.sections(posterior)
    if fit is not None and problem.demos.n_decisions:
        if problem.expert.remembers:
            sections["Learning"] = report_learning.learning(posterior)
        # A learner's trials have nothing more to show if they all end alike.
        if not problem.expert.remembers or _episodes_differ(problem.in_tasks.demos):
            sections["Episodes"] = report_checks.episodes(posterior)
        sections["Choices"] = report_checks.choices(posterior, fit)
    if problem.preferences is not None:
        sections["Preferences"] = report_checks.preferences(posterior)
    elif fit is None and not problem.evidence:
        sections["Choices"] = [paragraph("There were no demonstrations, so the posterior is the prior.")]
    if problem.evidence:
        sections["Other evidence"] = _own_evidence(posterior)
    if problem.dynamics is not None:
        sections["Probabilities"] = _probabilities(posterior)
    if problem.hierarchy is not None:
        sections["All parameters"] = _parameters(posterior)
    sections |= {"Convergence": _convergence(posterior), "Reproduce": _reproduction(posterior)}
    sections |= {"Policy and risk": decision} if has_policy else {}
    return page("jbirl report", _banner(posterior, fit, sections) + facts(describe_run(posterior)), sections)


def _episodes_differ(demos: Any) -> bool:
    observed = Observed.of(demos)
    ended = observed.has_ended
    return not ended.any() or bool(np.ptp(observed.length[ended]) or np.ptp(observed.end[ended]))


def _banner(posterior: Posterior, fit: FitCheck | None, sections: dict[str, list[str]]) -> str:
    """Every failed check, and only then that the sampler converged, which says nothing of the model."""
    failed = [paragraph(fit.warning(), "alarm")] if fit is not None and fit.misfits else []
    failed += cautions_in(sections)
    return "".join([*failed, paragraph(posterior.verdict(), "" if failed else "good")])


def _parameters(posterior: Posterior) -> list[str]:
    pieces = []
    if posterior.require_problem().has_map:
        pieces.append(image(plot_world(posterior), "Maps of the demonstrations and of what was inferred"))
    pieces.append(image(plot_intervals(posterior), "Each parameter's posterior interval beside its prior's"))
    return pieces + parameter_table(posterior, posterior.summarised)


def _own_evidence(posterior: Posterior) -> list[str]:
    kinds = posterior.require_problem().evidence
    scores = evaluate(posterior, evidence=kinds)
    rows = (
        [
            one.name,
            f"{one.counts.sum():,.0f}",
            *(number(of[f"{one.name}_bits"]) for of in (scores, scores.standard_errors)),
        ]
        for one in kinds
    )
    text = "The mean log2 probability, or density, of a fitted row. Higher is better; compare ranks models by it."
    return [paragraph(text), table(["kind", "rows", "bits a row", "standard error"], rows)]


def _probabilities(posterior: Posterior) -> list[str]:
    problem, moves = posterior.require_problem(), posterior.inferred_transitions()
    dynamics, (made, taken) = problem.dynamics, observed_moves(problem)
    assert dynamics is not None
    names = list(moves.columns[: moves.columns.get_loc("mean")])
    moves = moves.assign(made=made, taken=taken)[moves["q05"] < moves["q95"]]
    listed, note = longest_list(moves["sd"].to_numpy(), "moves whose probabilities are least certain")
    rows = (
        [
            *row[: len(names)],
            estimate(row.mean, row.q05, row.q95),
            f"{row.made / row.taken:.3f} ({row.made:,} of {row.taken:,})" if row.taken else "never seen",
        ]
        for row in moves.iloc[listed].itertuples(False)
    )
    whose = "typical subject" if posterior.sections.subjects else "expert"
    text = f"These are the probabilities that the {whose} believes in. The world moves by its own."
    if dynamics.are_true:
        text = "These were inferred together with the reward, from the observed moves and from the choices."
    header = [*(name.replace("_", " ") for name in names), "probability: mean [90% interval]", "observed share"]
    rest = " Those that no parameter changes are left out; inferred_transitions.csv has them all."
    return [paragraph(text + rest), *note, table(header, rows, labels=len(names))]


def _convergence(posterior: Posterior) -> list[str]:
    pieces = [
        paragraph(
            f"The chains started apart and now agree (R-hat at most {MAX_R_HAT}), and they hold enough "
            f"draws for each mean (bulk ESS at least {posterior.target_ess:,.0f}) and each interval (tail "
            f"ESS at least {MIN_TAIL_ESS}). So the numbers describe this model's posterior; whether the "
            "model suits the data shows in the checks above. These are the parameters with the worst "
            "diagnostics. Traces should overlap, and ranks should be pale and even."
        ),
        image(plot_traces(posterior), "Trace and rank plots of the parameters with the worst diagnostics"),
    ]
    return [*pieces, *map(caution, posterior.cautions())]


def _policy(posterior: Posterior, given: Policy | None, level: float, start: Start) -> list[str]:
    world = posterior.require_problem().mdp
    mdp, chosen = world.unrolled, mean_policy(posterior, start=start) if given is None else given
    check_share("level", level)
    try:
        risk = assess_risk(posterior, chosen, level=level, start=start)
    except InputError as error:
        if given is not None or start is not None:
            raise
        return [caution(f"No policy is shown: {error}.")]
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
    listed, note = longest_list(-optimal[state, action], "choices that are least surely optimal")
    rows = (
        [mdp.states[s], mdp.action_label(s, a), f"{policy[s, a]:.3f}", f"{optimal[s, a]:.3f}"]
        for s, a in zip(state[listed], action[listed], strict=True)
    )
    header = ["state", "action", "probability of taking it", "probability that it is optimal"]
    return [*pieces, *note, table(header, rows, labels=2)]


def _risk_table(risk: Risk) -> str:
    level, tail, confidence = (f"{100 * share:g}%" for share in (risk.level, 1 - risk.level, risk.confidence))
    bound = number(risk.regret_var_bound) if math.isfinite(risk.regret_var_bound) else "too few draws"
    estimates = {
        "mean": (risk.mean_regret, risk.mean_regret_mcse),
        f"{level} value at risk (VaR)": (risk.regret_var, risk.regret_var_mcse),
        f"mean of the worst {tail} (CVaR)": (risk.regret_cvar, risk.regret_cvar_mcse),
    }
    rows = [[name, number(value), number(error, 2)] for name, (value, error) in estimates.items()]
    rows.append([f"upper bound on the VaR, with {confidence} confidence", bound, ""])
    return table(["measure of regret", "value, in units of reward", "Monte Carlo error"], rows)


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
