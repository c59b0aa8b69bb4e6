"""The report's sections that set the data beside the model: episodes, single choices, and preferences."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import bdtrc

from jbirl.analysis.batches import evenly_thinned
from jbirl.analysis.episode_checks import MIN_STUDIES, EpisodeCheck, check_episodes, observed_and_simulated
from jbirl.analysis.misfit import FitCheck
from jbirl.analysis.players import Players
from jbirl.analysis.predictions import expected_counts
from jbirl.analysis.simulation import chances_of_better, chosen_again, has_episodes
from jbirl.core.errors import InputError
from jbirl.core.labels import counted
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.plot.canvas import add_axes, new_figure, plain
from jbirl.plot.choices import plot_choices, plot_judgements
from jbirl.plot.episodes import columns_of, draw_against, is_outside, plot_episodes, usual_end
from jbirl.plot.intervals import interval_as_text
from jbirl.plot.markup import caution, image, paragraph, table
from jbirl.plot.report_tables import estimate, number
from jbirl.posterior import Posterior

MISFITS_SHOWN, UNITS_LISTED = 8, 100
FALSE_ALARMS = 0.005
BY_CHANCE = "A right model leaves about one in ten outside, or fewer."
ADVICE = "Do not rely on it for whole episodes; try other features, another discount or a habit."


def episodes(posterior: Posterior) -> list[str]:
    try:
        check = check_episodes(posterior)
    except InputError as error:
        return [paragraph(f"Whole episodes are not checked: {error}."), *_shares_by_subject(posterior)]
    studies, checked = check.length.shape
    which = "The" if checked == check.total else f"A random {checked:,} of the {check.total:,}"
    who = "by their own subjects, " * bool(posterior.sections.subjects)
    text = (
        f"{which} episodes were played again {studies - 1} times, {who}in their tasks and from their starts, under "
        "draws from the posterior. A model can predict single choices well and still fail here. Simulated values are "
        "means with 90% intervals."
    )
    if check.is_ragged:
        text += (
            " Some episodes were cut off, at different lengths. Each of those is played for no longer than it was, and "
            "the others until they end, so the comparison is rough."
        )
    if not check.measures:
        return [paragraph(text), paragraph("Every simulated episode has the observed length and end.")]
    whole, names = check.summary().iloc[0], _names(check)
    sentences = ["The {} is {}, and in simulations {}.".format(names[name], *_cells(whole, name)) for name in names]
    observed, _, low, high = np.array([columns_of(whole, name) for name in names]).T
    # Twice as wide as a 90% interval, which the data of a right model would often leave.
    is_off = bool(is_outside(observed, low - (high - low) / 2, high + (high - low) / 2).any())
    sentences += [f"The data lie well outside what the model does. {ADVICE}"] * is_off
    pieces = [paragraph(text), (caution if is_off else paragraph)(" ".join(sentences))]
    pieces.append(image(plot_episodes(check), "The lengths and the ends of observed and simulated episodes"))
    return pieces + [piece for kind in check.units for piece in _by_unit(check, kind)]


def _names(check: EpisodeCheck) -> dict[str, str]:
    names = {"length": "mean length in decisions", "usual_end": f"share that {usual_end(check)}"}
    return {name: names[name] for name in check.measures}


def _by_unit(check: EpisodeCheck, kind: Any) -> list[str]:
    summary, names, outside, distance = check.summary(kind), _names(check), {}, 0
    for name in names:
        observed, mean, low, high = columns_of(summary, name).T
        outside[name] = is_outside(observed, low, high).sum()
        distance = np.maximum(distance, np.abs(observed - mean) / np.maximum(high - low, 1 / summary["episodes"]))
    worst = np.argsort(-np.asarray(distance), kind="stable")[:UNITS_LISTED]
    rows = (
        [unit, f"{row['episodes']:,.0f}", *(cell for name in names for cell in _cells(row, name))]
        for unit, row in summary.iloc[worst].iterrows()
    )
    header = [
        kind,
        "episodes",
        *(f"{name}: {source}" for name in names.values() for source in ("observed", "simulated")),
    ]
    counts = " and ".join(f"{count:,} in their {names[name]}" for name, count in outside.items())
    listed = f", and stops at {len(worst):,}" * (len(worst) < len(summary))
    text = (
        f"Of {counted(len(summary), kind)}, those outside their intervals (orange diamonds) are {counts}. {BY_CHANCE} "
        f"The table begins with those furthest from the simulations{listed}."
    )
    far = {name: check.far_off(kind, name, FALSE_ALARMS / len(names)) for name in names}
    faults = [
        "The {} is far from the simulations for {:,} of the {}, as for {!r}: {}, and in simulations {}.".format(
            names[name], len(units), counted(len(summary), kind), units[0], *_cells(summary.loc[units[0]], name)
        )
        for name, units in far.items()
        if units
    ]
    if not faults and _are_too_many(max(outside.values()), len(summary)):
        faults = [f"Of {counted(len(summary), kind)}, too many lie outside the simulations' 90% intervals: {counts}."]
    return [*([caution(" ".join([*faults, ADVICE]))] if faults else []), paragraph(text), table(header, rows)]


def _are_too_many(outside: int, units: int) -> bool:
    return bool(bdtrc(outside - 1, units, 0.1) < FALSE_ALARMS)


def _cells(row: Any, name: str) -> tuple[str, str]:
    observed, *simulated = columns_of(row, name)
    if name == "length":
        return interval_as_text(observed, *simulated[1:])[0], estimate(*simulated)
    return f"{observed:.1%}", "{:.1%} [{:.1%},\N{NO-BREAK SPACE}{:.1%}]".format(*simulated)


def _shares_by_subject(posterior: Posterior) -> list[str]:
    """Without episodes, what a subject does as a whole is how often it takes an action."""
    problem, generator = posterior.require_problem(), np.random.default_rng(0)
    pooled = problem.in_tasks
    demos, subjects = pooled.demos, pooled.demos.subjects
    if subjects is None or len(subjects.labels) < 2 or not demos.has_all_actions or has_episodes(pooled):
        return []
    usual = np.bincount(demos.table.action, demos.table.weights).argmax()

    def shares(study: TaskDemonstrations) -> np.ndarray:
        who, count = study.table.subject, study.table.weights
        return np.bincount(who, count * (study.table.action == usual)) / np.bincount(who, count)

    players = Players.of(problem, evenly_thinned(posterior.flat_draws, MIN_STUDIES))
    studies = [shares(chosen_again(generator, players, draw)) for draw in range(len(players.draws))]
    observed, _, low, high = values = observed_and_simulated(np.array([shares(demos), *studies]))
    figure, action = new_figure(5.4, 3.9), demos.mdp.actions[usual]
    title = f"Share of decisions that are {plain(action, 16)!r}, by subject"
    draw_against(add_axes(figure, 0.9, 0.55, 4.2, 3.0), values, title, subjects.labels)
    outside = is_outside(observed, low, high).sum()
    text = (
        f"Instead each decision was made again at its state, under {len(studies)} draws from the posterior. How often "
        f"a subject takes action {action!r} lies outside its interval for {outside:,} of "
        f"the {len(observed):,} subjects (orange diamonds). {BY_CHANCE}"
    )
    fault = (
        f"How often they take action {action!r} lies outside the model's 90% interval for {outside:,} of the "
        f"{len(observed):,} subjects, which is too many. Let more parameters vary by subject."
    )
    failed = [caution(fault)] * _are_too_many(outside, len(observed))
    return [
        *failed,
        paragraph(text),
        image(figure, "Each subject's observed share of an action against the simulated one"),
    ]


def choices(posterior: Posterior, fit: FitCheck) -> list[str]:
    counts, total = expected_counts(posterior), posterior.require_problem().demos.n_decisions
    counts = counts.assign(surprise=(counts["observed"] - counts["expected"]) / np.maximum(counts["sd"], 1e-6))
    worst = counts.sort_values("surprise", key=lambda sds: -sds.abs().round(6), kind="stable").drop_duplicates("place")
    where = [name for name in ("task", "state", "step") if name in counts]
    rows = (
        [
            *(str(getattr(row, name)) for name in where),
            row.outcome,
            f"{row.decisions:,}",
            f"{row.observed:,}",
            number(row.expected),
            number(row.surprise, 2),
        ]
        for row in worst[:MISFITS_SHOWN].itertuples()
    )
    header = [*where, "choice", "decisions there", "times it was made", "times the model expects it"]
    seen = counts["observed"].sum()
    return [
        paragraph(
            f"The demonstrated decisions have a mean log2 probability of {number(fit.model_bits)} bits under the "
            f"posterior, {number(fit.counting_bits)} under leave-one-out counting and {number(fit.uniform_bits)} under "
            "uniform guessing. They are the fitted decisions, which flatters the model; jbirl evaluate scores held-out "
            "ones. Points near the diagonal are well predicted, and larger ones have more decisions behind them."
            + f" The tasks are large, so the figure covers {seen:,} of the {total:,} decisions."
            * bool(seen < total)
        ),
        image(plot_choices(counts), "Observed shares of choices against the model's probabilities"),
        paragraph("The states at which a count is furthest from what the model expects:"),
        table([*header, "difference, in sds of the count"], rows, labels=len(where) + 1),
    ]


def preferences(posterior: Posterior) -> list[str]:
    problem = posterior.require_problem()
    assert problem.preferences is not None
    judged, segments, names = problem.preferences.judged, problem.preferences.segments, problem.preferences.subjects
    if not (strict := judged.count * ~judged.tie).any():
        return [paragraph("Every judgement is a tie, so there are no choices between segments to check.")]
    chance = chances_of_better(problem, posterior.flat_draws)
    agreed, expected = strict @ np.heaviside(chance - 0.5, 0.5), strict @ np.maximum(chance, 1 - chance)
    unlikely = np.flatnonzero(strict)[np.argsort(chance[strict > 0], kind="stable")[:MISFITS_SHOWN]]
    rows = (
        [
            *([names[judged.subject[row]]] if names else []),
            *(segments.labels[side[row]] for side in (judged.better, judged.worse)),
            f"{judged.count[row]:,}",
            number(chance[row], 2),
        ]
        for row in unlikely
    )
    labels = [*["subject"] * bool(names), "judged better", "judged worse"]
    return [
        paragraph(
            f"Of {counted(int(strict.sum()), 'judgement')} without a tie, {agreed / strict.sum():.1%} go to the "
            f"segment that the model favours, judging by {problem.judge}. If the model is right, about "
            f"{expected / strict.sum():.1%} should. They are the fitted judgements, which flatters the model."
        ),
        image(plot_judgements(chance, strict), "How often the model's favourite won, against its probability"),
        paragraph("The judgements that the model finds least likely:"),
        table([*labels, "times", "the model's probability of this verdict"], rows, labels=len(labels)),
    ]
