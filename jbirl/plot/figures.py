"""The figures of a run. In each, `truth` holds the true values of the reward's parameters, or of all."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from jbirl.analysis.batches import chunks, evenly_thinned
from jbirl.analysis.numpy_solver import solve_in_numpy
from jbirl.analysis.scenarios import Scenarios
from jbirl.core.errors import InputError
from jbirl.io.output import OutputFolder
from jbirl.mdp.history import over_copies
from jbirl.mdp.policies import greedy_policy, uniform_policy
from jbirl.mdp.tasks import POINTS, Tasks
from jbirl.plot.canvas import BEHIND_ARROWS, ENCODERS, FONT_SIZE, add_axes, new_figure, plain, set_title
from jbirl.plot.drift import plot_drift
from jbirl.plot.intervals import WIDTH, Intervals, Truth, draw_section, label_width, section_height, true_parameters
from jbirl.plot.maps import draw_choices, draw_map
from jbirl.plot.scales import Scale
from jbirl.plot.sheet import MapSheet
from jbirl.plot.subjects import plot_subjects
from jbirl.plot.traces import MAX_TRACES, draw_ranks, draw_traces, worst_parameters
from jbirl.plot.types import plot_types
from jbirl.posterior import Posterior

WORST_SHOWN = 4
CORRELATION = "correlation over subjects"
# Enough for the colours of a map.
MAP_DRAWS = 4000


def save_figures(
    posterior: Posterior,
    folder: str | os.PathLike[str],
    *,
    truth: Truth = None,
    overwrite: bool = False,
    format: Literal["png", "svg", "pdf"] = "png",
) -> list[Path]:
    """Write `intervals.png`, `world.png` with a layout, and `traces.png` if unconverged.

    A run that has them also gets `subjects.png`, `types.png` and `drift.png`. In another `format` the names end in it,
    and text stays text.
    """
    if format not in ENCODERS:
        raise InputError(f"the format of figures must be 'png', 'svg' or 'pdf', got {format!r}")
    figures = {f"intervals.{format}": plot_intervals(posterior, truth=truth)}
    if posterior.problem is not None and posterior.problem.has_map:
        figures[f"world.{format}"] = plot_world(posterior, truth=truth)
    if posterior.sections.subjects:
        figures[f"subjects.{format}"] = plot_subjects(posterior, truth=truth)
    if posterior.problem is not None and posterior.sections.types:
        figures[f"types.{format}"] = plot_types(posterior, truth=truth)
    if posterior.problem is not None and posterior.sections.walks:
        figures[f"drift.{format}"] = plot_drift(posterior, truth=truth)
    if not posterior.converged:
        figures[f"traces.{format}"] = plot_traces(posterior)
    with OutputFolder(folder, figures, overwrite=overwrite).writing() as scratch:
        for name, figure in figures.items():
            (scratch / name).write_bytes(ENCODERS[format](figure))
    return [Path(folder, name) for name in figures]


def plot_world(posterior: Posterior, *, truth: Truth = None) -> Figure:
    """Maps of the true reward, the demonstrations, the reward's posterior, and the policy for its mean.

    An inferred discount is at its mean too. A reward on pairs is drawn as its mean over each state's actions.
    Of tasks it draws a few side by side, and of a layout with x and y the observed and expected flows.
    With subjects, the reward and the policy are the typical one's. With types, each has its own maps.
    """
    problem = posterior.require_problem()
    if problem.has_map and Tasks.of(problem.mdp).layout.columns == POINTS:  # type: ignore[union-attr]
        from jbirl.plot.flows import plot_flows

        return plot_flows(posterior)
    if problem.types:
        return _plot_each_type(posterior)
    if isinstance(problem.mdp, Tasks):
        from jbirl.plot.tasks import plot_tasks

        return plot_tasks(posterior)
    mdp, on_pairs = problem.mdp, problem.reward_on == "pair"
    has_demos = problem.preferences is None or problem.demos.n_decisions > 0
    sheet = MapSheet(
        mdp, panels=3 + has_demos + (truth is not None), converged=posterior.converged, note=map_note(posterior)
    )
    scenarios = Scenarios.unchecked(posterior)
    mean, sd = reward_on_map(scenarios, posterior)
    subject = "reward, mean over actions" if on_pairs else "reward"

    true = (
        None if truth is None else _by_state(scenarios, scenarios.rewards(true_parameters(posterior, truth)[None])[0])
    )
    scale = Scale.of_rewards(mean if true is None else np.append(true, mean))
    coloured: dict[str, Any] = {"limits": scale.limits, "cmap": scale.colours}
    if true is not None:
        sheet.add_scale(draw_map(sheet.next_panel(), mdp, true, title=f"True {subject}", **coloured), scale.extend)

    if has_demos:
        ax, visits = sheet.next_panel(), over_copies(problem.demos.visits, mdp.states)
        title = f"Demonstrations: {problem.demos.n_decisions:,} decisions"
        sheet.add_scale(draw_map(ax, mdp, visits, title=title, limits=(0, max(visits.max(), 1)), cmap=BEHIND_ARROWS))
        draw_choices(ax, mdp, over_copies(problem.demos.likely_counts(), mdp.states))

    sheet.add_scale(
        draw_map(sheet.next_panel(), mdp, mean, title=f"Posterior mean {subject}", **coloured), scale.extend
    )
    limits = (0, np.nan_to_num(sd).max() or 1.0)
    sheet.add_scale(
        draw_map(sheet.next_panel(), mdp, sd, title="Posterior sd of the reward", limits=limits, cmap="Purples")
    )

    ax = sheet.next_panel()
    draw_map(
        ax, mdp, mean, title=f"Policy{' at step 0' * bool(mdp.horizon)} for the mean reward", **coloured
    ).set_alpha(0.45)
    ax.set_facecolor("white")
    draw_choices(ax, mdp, mean_choices_on_map(scenarios, posterior))
    return sheet.figure


def _plot_each_type(posterior: Posterior) -> Figure:
    """A row of maps for each type, on common scales. Of tasks, it takes the one with the most decisions."""
    problem, task, note = posterior.require_problem(), None, map_note(posterior)
    if problem.has_tasks and problem.mdp.are_named:
        busiest = np.argsort(-np.bincount(problem.demos.task, problem.demos.table.weights, len(problem.mdp)))
        with_maps = (name for name in problem.mdp.names.to_array()[busiest] if problem.pooled.in_task(name).has_map)
        task = next(with_maps, problem.mdp.names[0])
        note = f"In task {plain(task)!r}. {note}"
    runs = [posterior.of_type(k + 1).in_task(task) for k in range(posterior.sections.types)]
    scenarios, mdp = list(map(Scenarios.unchecked, runs)), runs[0].require_problem().mdp
    means, sds = zip(*map(reward_on_map, scenarios, runs), strict=True)
    scale, widest = Scale.of_rewards(np.concatenate(means)), np.nan_to_num(sds).max() or 1.0
    coloured: dict[str, Any] = {"limits": scale.limits, "cmap": scale.colours}
    sheet = MapSheet(mdp, panels=3 * len(runs), converged=posterior.converged, note=note)
    for k, (run, own, mean, sd) in enumerate(zip(runs, scenarios, means, sds, strict=True), 1):
        sheet.add_scale(
            draw_map(sheet.next_panel(), mdp, mean, title=f"Type {k}: mean reward", **coloured), scale.extend
        )
        sheet.add_scale(
            draw_map(sheet.next_panel(), mdp, sd, title=f"Type {k}: its sd", limits=(0, widest), cmap="Purples")
        )
        draw_map(ax := sheet.next_panel(), mdp, mean, title=f"Type {k}: policy for the mean", **coloured).set_alpha(
            0.45
        )
        ax.set_facecolor("white")
        draw_choices(ax, mdp, mean_choices_on_map(own, run))
    return sheet.figure


def map_note(posterior: Posterior) -> str:
    problem = posterior.require_problem()
    values = ", ".join(dict.fromkeys(plain(f"{one.column} {one.reference}") for one in problem.conditions))
    whose = ["the typical subject's"] * bool(posterior.sections.subjects) + [f"at {values}"] * bool(values)
    decisions = ", and the decisions are " + ("all of them" if values or problem.mdp.history else "everyone's")
    decisions *= bool(problem.demos.n_decisions and not problem.types)
    whose += ["at an episode's first decision"] * bool(problem.mdp.history)
    return f"The reward and the policy are {' '.join(whose)}{decisions}." * bool(whose)


def reward_on_map(scenarios: Scenarios, posterior: Posterior) -> tuple[Float[np.ndarray, " states"], ...]:
    """The reward's mean and sd at each state."""
    return _by_state(scenarios, scenarios.mean_reward(posterior.flat_draws)), _reward_sd(scenarios, posterior)


def mean_choices_on_map(scenarios: Scenarios, posterior: Posterior) -> Float[np.ndarray, "states actions"]:
    """The best actions for the mean reward, at step 0. None where values are not finite."""
    reward, shape = scenarios.mean_reward(posterior.flat_draws), scenarios.mdp.rolled.legal.shape
    if not np.isfinite(reward).all():
        return np.zeros(shape)
    discount = np.array([scenarios.mean_discount(posterior.flat_draws)])
    q = solve_in_numpy(scenarios.mdp, reward[None], scenarios.problem.reward_on, discount)[0, : shape[0]]
    return np.asarray(greedy_policy(q)) * (q < np.inf).all(axis=1, keepdims=True)


def plot_intervals(posterior: Posterior, *, truth: Truth = None) -> Figure:
    """The mean and 90% interval of each parameter of the summary, over the 90% interval of its prior."""
    intervals, problem, sections = Intervals.of(posterior, truth), posterior.problem, _kinds(posterior)[::-1]
    heights = np.cumsum([0, *(section_height(len(section)) for _, section in sections)])
    figure = new_figure(WIDTH, heights[-1] + 0.3, converged=posterior.converged)
    names = [[posterior.parameters[position] for position in section] for _, section in sections]
    left, by_state = max(map(label_width, names)), problem is not None and problem.reward is None
    for (unit, section), own, bottom in zip(sections, names, heights, strict=False):
        one_unit = unit == CORRELATION or (by_state and section[0] == 0)
        draw_section(figure, bottom, own, intervals.take(section), unit=unit, one_unit=one_unit, left=left)
    key = "Posterior mean and 90% interval (blue)"
    key += "" if problem is None else ", prior 90% interval (grey)"
    key += "" if truth is None else ", truth (orange ×)"
    figure.text(0.5, (heights[-1] + 0.05) / figure.get_figheight(), key, ha="center", fontsize=FONT_SIZE + 1)
    return figure


def plot_traces(posterior: Posterior) -> Figure:
    """Trace and rank plots of the worst parameters. Mixed chains have pale, even ranks."""
    worst, chains = worst_parameters(posterior, WORST_SHOWN), len(posterior.draws)
    row_height = 1.75
    figure = new_figure(WIDTH, row_height * len(worst) + 0.25, converged=posterior.converged)
    for row, position in enumerate(worst[::-1]):
        bottom, draws = 0.5 + row * row_height, posterior.draws[:, :, position]
        traces, ranks = add_axes(figure, 0.8, bottom, 5.7, 1.15), add_axes(figure, 6.9, bottom, 2.1, 1.15)
        draw_traces(traces, draws)
        image = draw_ranks(ranks, draws)
        bulk, tail, r_hat = (measure[position] for measure in posterior.diagnostics)
        evidence = f"R-hat {r_hat:.3f}, bulk ESS {bulk:,.0f}, tail ESS {tail:,.0f}"
        evidence = "too few draws, or a stuck chain" if np.isnan(r_hat) else evidence
        set_title(traces, f"{plain(posterior.parameters[position])}: {evidence}")
        traces.set_ylabel("value", fontsize=FONT_SIZE)
        ranks.set_ylabel("chains", fontsize=FONT_SIZE)
        if row == 0:
            traces.set_xlabel(f"draw ({min(chains, MAX_TRACES)} of {chains} chains)", fontsize=FONT_SIZE)
            ranks.set_xlabel("rank among all draws", fontsize=FONT_SIZE)
            _add_rank_scale(figure, image, bottom)
    return figure


def _kinds(posterior: Posterior) -> list[tuple[str, Int[np.ndarray, " section"]]]:
    """The parameters that share an axis, from the top down, with its label."""
    positions, problem, varying = np.arange(len(posterior.parameters)), posterior.problem, posterior.sections.varying
    weights, population = positions[posterior.part("reward")], positions[posterior.part("population")]

    def whose(section: np.ndarray) -> str:
        return " for the typical subject" * any(posterior.parameters[at] in varying.positions for at in section)

    by_state = problem is not None and problem.reward is None
    kinds = [(("reward" if by_state else "reward parameter") + whose(weights), weights)]
    # Settings and beliefs are not in the reward's units, nor in each other's.
    settings = positions[np.r_[posterior.part("settings"), posterior.part("beliefs")]]
    # The types' copies of a setting are.
    bases = [posterior.parameters[at].rpartition("[")[0] * bool(posterior.sections.types) or at for at in settings]
    alike = (settings[[base == own for base in bases]] for own in dict.fromkeys(bases))
    kinds += [("value" + whose(one), one) for one in alike]
    shifts, linked = positions[posterior.part("shifts")], "\n(log or logit scale for a bounded parameter)"
    is_drift = np.array([posterior.parameters[at].startswith("drift(") for at in shifts], bool)
    kinds.append((f"effect of a condition's level, or of one sd of it{linked}", shifts[~is_drift]))
    kinds.append((f"sd of the whole change over time{linked}", shifts[is_drift]))
    if posterior.sections.types:
        is_effect = np.array([":" in posterior.parameters[at] for at in population], bool)
        kinds += [
            ("probability", population[~is_effect]),
            ("effect on the log odds against type 1", population[is_effect]),
        ]
        population = population[:0]
    prefixes = np.array([posterior.parameters[at].partition("(")[0] for at in population], object)
    sds = np.logical_and.accumulate(prefixes == "sd").sum()
    correlations = np.logical_and.accumulate(prefixes[sds:] == "cor").sum()
    links = getattr(getattr(problem, "population", None), "links", None)
    scale = linked * (links is None or any(links.has_low + links.has_high))
    units = f"sd between subjects{scale}", CORRELATION, f"effect of a group, or of one sd of a covariate{scale}"
    kinds += zip(units, np.split(population, [sds, sds + correlations]), strict=True)
    return [kind for kind in kinds if len(kind[1])]


def _by_state(
    scenarios: Scenarios, reward: Float[np.ndarray, "... states *actions"]
) -> Float[np.ndarray, "... states"]:
    """A reward on pairs, averaged over each state's legal actions. One on states stays as it is."""
    return (
        (reward * uniform_policy(scenarios.mdp.rolled)).sum(axis=-1)
        if scenarios.problem.reward_on == "pair"
        else reward
    )


def _reward_sd(scenarios: Scenarios, posterior: Posterior) -> Float[np.ndarray, " states"]:
    draws = evenly_thinned(posterior.flat_draws[:, : scenarios.problem.space.size], MAP_DRAWS)
    mean, squares = _by_state(scenarios, scenarios.mean_reward(draws)), np.zeros(scenarios.mdp.rolled.n_states)
    for chunk, count in chunks(scenarios.mdp, draws):
        squares += np.square(_by_state(scenarios, scenarios.rewards(chunk)[:count]) - mean).sum(axis=0)
    return np.sqrt(squares / len(draws))


def _add_rank_scale(figure: Figure, image: AxesImage, bottom: float) -> None:
    bar = figure.colorbar(image, add_axes(figure, 9.15, bottom, 0.12, 1.15))
    bar.set_ticks([0, 1, 2], labels=["none", "even", "twice"])
