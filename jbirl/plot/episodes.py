"""Observed episodes against simulated ones: their lengths and their ends, overall and by subject and task."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jbirl.analysis.episode_checks import GOAL, SUFFIXES, EpisodeCheck, observed_and_simulated
from jbirl.core.labels import Labels
from jbirl.plot.canvas import (
    FONT_SIZE,
    INK,
    POSTERIOR,
    TRUTH,
    add_axes,
    new_figure,
    plain,
    plain_style,
    set_title,
)
from jbirl.plot.intervals import WIDTH

ENDS_SHOWN, MAX_POINTS = 8, 400
ROW_INCHES, PANEL_WIDTH, PANEL_HEIGHT, LEFTS = 3.4, 3.7, 2.5, (1.15, 6.15)
SIMULATED = "#9dbfe4"


def plot_episodes(check: EpisodeCheck) -> Figure:
    """Each measure for all the episodes, and then by each kind of unit."""
    across, down = len(check.measures), 1 + len(check.units)
    rows = -(-across * down // 2)
    figure = new_figure(WIDTH if across * down > 1 else WIDTH / 2, rows * ROW_INCHES)
    places = ((LEFTS[at % 2], 0.55 + (rows - 1 - at // 2) * ROW_INCHES) for at in range(across * down))
    panels = (add_axes(figure, *place, PANEL_WIDTH, PANEL_HEIGHT) for place in places)
    for name in check.measures:
        (_draw_lengths if name == "length" else _draw_ends)(next(panels), check)
    titles = {"length": "Mean decisions an episode", "usual_end": f"Share that {usual_end(check, 14)}"}
    for kind in check.units:
        table = check.summary(kind)  # type: ignore[arg-type]
        for name in check.measures:
            draw_against(next(panels), columns_of(table, name).T, f"{titles[name]}, by {kind}", Labels(table.index))
    return figure


def usual_end(check: EpisodeCheck, longest: int | None = None) -> str:
    """Words to follow "episodes that", with a label cut to `longest` for a figure."""
    if len(ends := np.unique(check.usual_end)) > 1:
        return "end where most in the task do"
    name = check.end_name(ends[0])
    return "end at " + (name if ends[0] == GOAL else f"state {name if longest is None else plain(name, longest)!r}")


def columns_of(summary: Any, name: str) -> Float[np.ndarray, "*units 4"]:
    """The observed value, and the mean and the interval of the simulated ones."""
    return summary[[name + suffix for suffix in SUFFIXES]].to_numpy()


def is_outside(observed: Any, low: Any, high: Any) -> Bool[np.ndarray, " units"]:
    return np.asarray((observed < low - 1e-9) | (observed > high + 1e-9))


def draw_against(ax: Axes, values: Float[np.ndarray, "4 units"], title: str, names: Labels) -> None:
    """A point for each unit, whose bar crosses the diagonal if the simulations cover what was observed."""
    observed, mean, low, high = values
    outside, crowding = is_outside(observed, low, high), float(np.clip(8 / np.sqrt(len(mean)), 0.3, 1))
    ax.hlines(observed, low, high, color=SIMULATED, linewidth=1.2 * crowding)
    for chosen, colour, marker in ((~outside, POSTERIOR, "o"), (outside, TRUTH, "D")):
        ax.plot(mean[chosen], observed[chosen], marker, color=colour, markersize=5 * crowding, mew=0)
    ends = min(low.min(), observed.min()), max(high.max(), observed.max())
    ax.plot(ends, ends, color="#999999", linewidth=0.8, zorder=0)
    if outside.any():
        worst = np.where(outside, np.abs(observed - mean), -1).argmax()
        side = "right" if mean[worst] > np.mean(ends) else "left"
        label, place = f" {plain(names[worst], 14)} ", (mean[worst], observed[worst])
        ax.text(*place, label, ha=side, va="bottom", fontsize=FONT_SIZE - 1, **plain_style())
    ax.set_xlabel("simulated: mean and 90% interval", fontsize=FONT_SIZE)
    ax.set_ylabel("observed", fontsize=FONT_SIZE)
    ax.locator_params(nbins=5)
    set_title(ax, title)


def _draw_lengths(ax: Axes, check: EpisodeCheck) -> None:
    longest = max(check.length[0].max(), np.quantile(check.length[1:], 0.99))
    grid = np.unique(np.linspace(0, longest + 1, MAX_POINTS).astype(int))
    shares = np.array([np.searchsorted(np.sort(study), grid, "right") / len(study) for study in check.length])
    observed, _, low, high = observed_and_simulated(shares)
    ax.fill_between(grid, low, high, step="post", color=SIMULATED, linewidth=1.5, label="simulated (90% interval)")
    ax.step(grid, observed, where="post", color=INK, linewidth=1.1, label="observed")
    ax.legend(fontsize=FONT_SIZE, frameon=False, loc="lower right" if observed.mean() > 0.4 else "upper left")
    ax.set_xlabel("decisions", fontsize=FONT_SIZE)
    ax.set_ylabel("share with at most so many", fontsize=FONT_SIZE)
    ax.locator_params(axis="x", integer=True, nbins=6)
    set_title(ax, "How long episodes are")


def _draw_ends(ax: Axes, check: EpisodeCheck) -> None:
    ends, which = np.unique(check.end, return_inverse=True)
    shares = np.array(
        [np.bincount(study, minlength=len(ends)) / len(study) for study in which.reshape(check.end.shape)]
    )
    shown = np.argsort(-(shares[0] + shares[1:].mean(axis=0)), kind="stable")[:ENDS_SHOWN]
    names, values = [plain(check.end_name(end), 14) for end in ends[shown]], shares[:, shown]
    if len(ends) > len(shown):
        names, values = [*names, "all others"], np.column_stack([values, 1 - values.sum(axis=1)])
    (observed, _, low, high), rows = observed_and_simulated(values), np.arange(len(names))
    ax.barh(rows, high - low, 0.5, low, color=SIMULATED, edgecolor=SIMULATED, linewidth=1.5)
    ax.plot(observed, rows, "o", color=INK, markersize=5)
    ax.set_yticks(rows, names, **plain_style())
    ax.set(ylim=(len(names) - 0.4, -0.6), xlim=(-0.02, 1.08 * values.max()))
    ax.set_xlabel("share of episodes: observed (dot) and simulated (bar)", fontsize=FONT_SIZE)
    set_title(ax, "The state at which episodes end")
