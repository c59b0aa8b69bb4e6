"""Parameters that drift, each over time within its band."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from jbirl.model.regimes import drifting_values
from jbirl.plot.canvas import FONT_SIZE, POSTERIOR, TRUTH, add_axes, new_figure, plain, plain_style
from jbirl.plot.intervals import WIDTH, Truth, true_parameters
from jbirl.posterior import Posterior

MAX_PANELS, PANEL_INCHES, GAP_INCHES = 6, 1.6, 0.6
MAX_MARKED = 60


def plot_drift(posterior: Posterior, *, truth: Truth = None) -> Figure:
    """The mean and the 90% band of each parameter that drifts, or of those that move most. `truth` is a whole θ."""
    table, problem = posterior.by_time(), posterior.require_problem()
    table["truth"] = drifting_values(problem, true_parameters(posterior, truth)[None])[1][0]
    assert problem.shifts is not None
    columns = {name: one.column for one, names in problem.shifts.walks for name in names}
    paths = {str(name): own.droplevel("parameter") for name, own in table.groupby("parameter", sort=False)}
    moved = [np.ptp(own["mean"]) / max(own["sd"].median(), 1e-300) for own in paths.values()]
    shown = [list(paths)[at] for at in np.sort(np.argsort(moved, kind="stable")[-MAX_PANELS:])]

    top = len(shown) * (PANEL_INCHES + GAP_INCHES)
    figure = new_figure(WIDTH, top + 0.6, converged=posterior.converged)
    for row, name in enumerate(shown):
        own, bottom = paths[name], top - PANEL_INCHES - row * (PANEL_INCHES + GAP_INCHES)
        ax, times = add_axes(figure, 0.95, bottom, WIDTH - 1.2, PANEL_INCHES), own.index.to_numpy(float)
        ax.fill_between(times, own["q05"], own["q95"], color=POSTERIOR, alpha=0.2, linewidth=0)
        ax.plot(times, own["mean"], "o-" if len(own) <= MAX_MARKED else "-", color=POSTERIOR, markersize=3)
        ax.plot(times, own["truth"], color=TRUTH, linewidth=1)
        ax.set_ylabel(plain(name, 22), fontsize=FONT_SIZE + 1, **plain_style())
        column = columns.get(name) or columns[name.rpartition("[")[0]]
        ax.set_xlabel(plain(column), fontsize=FONT_SIZE, **plain_style())
        ax.locator_params(axis="y", nbins=5)
    key = "Posterior mean and 90% interval at each time" + " for the typical subject" * bool(
        posterior.sections.subjects
    )
    key += "" if truth is None else ", and the truth (orange)"
    if len(shown) < len(paths):
        key += f"\nThese are the {len(shown)} of {len(paths):,} parameters that move most clearly"
    figure.text(0.5, (top + 0.5) / figure.get_figheight(), key, ha="center", va="top", fontsize=FONT_SIZE + 1)
    return figure
