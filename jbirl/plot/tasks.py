"""Maps of a few tasks side by side."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from jbirl.analysis.scenarios import Scenarios
from jbirl.core.errors import InputError
from jbirl.mdp.history import over_copies
from jbirl.mdp.mdp import MDP
from jbirl.plot.canvas import BEHIND_ARROWS, FONT_SIZE, INK, add_axes, new_figure, plain
from jbirl.plot.figures import map_note, mean_choices_on_map, reward_on_map
from jbirl.plot.maps import cells_of, draw_choices, draw_map, map_shape
from jbirl.plot.scales import Scale
from jbirl.posterior import Posterior

TASKS_SHOWN = 4
PANEL_INCHES, GAP_INCHES, LEFT_INCHES = 2.4, 0.15, 0.5


def plot_tasks(posterior: Posterior) -> Figure:
    """A column for each of the tasks with the most decisions. Each row of maps has one colour scale."""
    problem = posterior.require_problem().pooled
    assert problem.has_tasks
    tasks, demos = problem.mdp, problem.demos
    decisions = np.bincount(demos.task, demos.table.weights, len(tasks))
    shown = {}
    for task in np.argsort(-decisions, kind="stable"):
        if (run := posterior.in_task(tasks.names[task])).require_problem().mdp.layout is not None:
            shown[task] = run
        if len(shown) == TASKS_SHOWN:
            break
    if not shown:
        raise InputError("a map needs a layout: a row and a column for the states of some task")
    runs = [shown[task] for task in sorted(shown)]
    problems, scenarios = [run.require_problem() for run in runs], [Scenarios.unchecked(run) for run in runs]
    means, sds = zip(*(reward_on_map(one, posterior) for one in scenarios), strict=True)
    policies = [mean_choices_on_map(one, posterior) for one in scenarios]
    visits = [over_copies(one.demos.visits, one.mdp.states) for one in problems]
    choices = [over_copies(one.demos.likely_counts(), one.mdp.states) for one in problems]
    rewarded = "Mean reward, and its policy" + "\nat step 0" * bool(tasks.horizon)
    rows: Any = (
        ("Decisions", visits, Scale.of_sizes(np.concatenate(visits), BEHIND_ARROWS), choices),
        (rewarded, means, Scale.of_rewards(np.concatenate(means)), policies),
        ("Posterior sd of the reward", sds, Scale.of_sizes(np.concatenate(sds), "Purples"), None),
    )
    has_demos = problem.preferences is None or demos.n_decisions > 0
    rows = rows if has_demos else rows[1:]

    shapes = np.array([map_shape(one.mdp) for one in problems])
    width = float(np.clip(0.16 * shapes[:, 1].max(), PANEL_INCHES, 2 * PANEL_INCHES))
    height = float(np.clip(width * (shapes[:, 0] / shapes[:, 1]).max(), 1.9, 2 * PANEL_INCHES))
    typical = map_note(posterior)
    right, top = LEFT_INCHES + len(runs) * (width + GAP_INCHES), len(rows) * (height + GAP_INCHES)
    figure = new_figure(
        max(right + 0.8, 6.5 if typical else 4.5), top + 0.85 + 0.15 * bool(typical), converged=posterior.converged
    )
    for row, (title, values, (limits, colours, ends), arrows) in enumerate(rows):
        bottom = top - (row + 1) * (height + GAP_INCHES) + 0.2
        for column, (task, one) in enumerate(zip(sorted(shown), problems, strict=True)):
            ax = add_axes(figure, LEFT_INCHES + column * (width + GAP_INCHES), bottom, width, height)
            name = ": ".join(
                [plain(tasks.names[task])] * tasks.are_named + [f"{decisions[task]:,.0f} decisions"] * has_demos
            )
            image = draw_map(ax, one.mdp, values[column], title=None if row else name, limits=limits, cmap=colours)
            if arrows is not None:
                draw_choices(ax, one.mdp, arrows[column])
            draw_walls(ax, one.mdp)
            if not column:
                ax.set_ylabel(title, fontsize=FONT_SIZE)
        figure.colorbar(image, add_axes(figure, right, bottom, 0.12, height), extend=ends)
    note = "Dark lines and grey cells are walls."
    which = f"the {len(runs)} of {len(tasks):,} tasks with the most decisions" if has_demos else "some of the tasks"
    note += f" These are {which}." * (len(runs) < len(tasks))
    note = "\n".join(filter(None, [typical, note]))
    figure.text(LEFT_INCHES / figure.get_figwidth(), (top + 0.5) / figure.get_figheight(), note, fontsize=FONT_SIZE)
    return figure


def draw_walls(ax: Axes, mdp: MDP) -> None:
    """A line between neighbouring cells that no move joins."""
    (cells, shown), (state, _, next_state, _) = cells_of(mdp), mdp.transitions
    grid, size = np.full(map_shape(mdp), -1), np.int64(mdp.n_states)
    grid[tuple(cells[shown].T)] = np.flatnonzero(shown)
    joined, lines = np.minimum(state, next_state) * size + np.maximum(state, next_state), []
    for one, other, along in ((grid[:, :-1], grid[:, 1:], (0, 1)), (grid[:-1], grid[1:], (1, 0))):
        is_wall = ~np.isin(np.minimum(one, other) * size + np.maximum(one, other), joined) & (
            np.maximum(one, other) >= 0
        )
        is_wall &= ~((np.minimum(one, other) >= 0) & mdp.terminal[one] & mdp.terminal[other])
        corner = np.argwhere(is_wall)[:, ::-1] + 0.5
        lines += list(np.stack([corner - along, corner], axis=1))
    ax.add_collection(LineCollection(lines, colors=INK, linewidths=1.8, capstyle="projecting"), autolim=False)
