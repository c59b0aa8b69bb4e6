"""Subjects within their population: a panel for each parameter that varies, and a colour for each group."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from jbirl.analysis.batches import evenly_thinned
from jbirl.core.errors import InputError
from jbirl.plot.canvas import FONT_SIZE, POSTERIOR, TRUTH, add_axes, new_figure, plain, plain_style
from jbirl.plot.intervals import WIDTH, Intervals, Truth, true_parameters
from jbirl.posterior import Posterior

MAX_PANELS, MAX_NAMED = 6, 48
COLOURS = POSTERIOR, "#1b8a5a", "#8e44ad", "#9a7b00", "#c2185b", "#00838f", "#6d4c41", "#546e7a"
PANEL_INCHES, NEWCOMERS = 1.75, 4000


class Groups(NamedTuple):
    """By the first text covariate with few enough levels. Without one, all the subjects are one group."""

    names: list[str]
    of_subject: Int[np.ndarray, " subjects"]
    covariate: str | None = None

    @staticmethod
    def of(posterior: Posterior) -> Groups:
        subjects, covariates = posterior.sections.subjects, getattr(posterior.problem, "covariates", None)
        if covariates is not None:
            rows = np.array(covariates.rows_of(subjects))
            for name, cells in covariates.columns.items():
                if cells.dtype == object and len(levels := covariates.levels(name, subjects)) <= len(COLOURS):
                    return Groups(levels, np.array([levels.index(cell) for cell in cells[rows]]), name)
        return Groups([""], np.zeros(len(subjects), int))


def plot_subjects(posterior: Posterior, *, truth: Truth = None) -> Figure:
    """Each subject's mean and 90% interval, over the range in which 90% of new subjects of its group would lie.

    Of many parameters it draws those on which the subjects differ most. `truth` is a whole θ.
    """
    subjects, varying = posterior.sections.subjects, posterior.sections.varying
    if not subjects:
        raise InputError("no parameter of this run differs by subject")
    own = np.arange(len(posterior.parameters))[posterior.part("subjects")].reshape(len(subjects), -1)
    (low, high), groups = posterior.interval, Groups.of(posterior)
    intervals = Intervals(low, posterior.mean, high, low, high, true_parameters(posterior, truth))
    shown, ranges = most_varied(posterior, MAX_PANELS), population_ranges(posterior, groups)
    labels = [plain(name, 12) for name in subjects] if len(subjects) <= MAX_NAMED else None
    longest = 0.075 * max(len(one) * (1 if one.isascii() else 1.7) for one in labels or [""])
    is_upright = (longest + 0.1) * len(subjects) > WIDTH - 1.2
    below = 0.3 + longest if is_upright else 0.4
    top = len(shown) * (PANEL_INCHES + below) + 0.3
    figure = new_figure(WIDTH, top + 0.7, converged=posterior.converged)
    for row, position in enumerate(shown):
        ax = add_axes(figure, 0.95, top - PANEL_INCHES - row * (PANEL_INCHES + below), WIDTH - 1.2, PANEL_INCHES)
        order = np.lexsort((posterior.mean[own[:, position]], groups.of_subject))
        for number, name in enumerate(groups.names):
            columns = np.flatnonzero(groups.of_subject[order] == number)
            members = intervals.take(own[order[columns], position])
            _draw_group(ax, columns, members, ranges[:, number, position], COLOURS[number], len(subjects))
            if not row and groups.covariate is not None:
                title = f"{plain(name, max(6, 90 * len(columns) // len(subjects) - 8))} ({len(columns):,})"
                style = {"ha": "center", "fontsize": FONT_SIZE + 1, "color": COLOURS[number], **plain_style()}
                ax.text(columns.mean(), 1.03, title, transform=ax.get_xaxis_transform(), **style)
        ax.set(xlim=(-0.5, len(subjects) - 0.5), xticks=[])
        if labels is not None:
            names = [labels[at] for at in order]
            ax.set_xticks(range(len(order)), names, rotation=90 * is_upright, fontsize=FONT_SIZE - 1, **plain_style())
        ax.set_ylabel(plain(full_name(posterior, varying[position]), 24), fontsize=FONT_SIZE + 1, **plain_style())
        ax.locator_params(axis="y", nbins=5)
    by_group = "" if groups.covariate is None else f"by {plain(groups.covariate)}, and then "
    ax.set_xlabel(
        f"{len(subjects):,} subjects, {by_group}in the order of their means in each panel",
        fontsize=FONT_SIZE,
        **plain_style(),
    )
    key = "Each subject's posterior mean and 90% interval" + ("" if truth is None else ", and the truth (orange ×)")
    if posterior.problem is not None:
        key += ". Band and dashes: 90% and the median of new subjects"
    if len(shown) < len(varying):
        key += f"\nThese are the {len(shown)} of {len(varying):,} parameters on which the subjects differ most clearly"
    figure.text(0.5, (top + 0.62) / figure.get_figheight(), key, ha="center", va="top", fontsize=FONT_SIZE + 1)
    return figure


def full_name(posterior: Posterior, parameter: str) -> str:
    """A state's label alone would not say that it stands for a reward."""
    problem = posterior.problem
    is_state = problem is not None and problem.reward is None and parameter in problem.reward_parameters.positions
    return f"reward at {parameter}" if is_state else parameter


def most_varied(posterior: Posterior, count: int) -> Int[np.ndarray, " count"]:
    """Positions among the varying parameters: those whose subjects' means differ most, for their uncertainty."""
    shape, part = (len(posterior.sections.subjects), -1), posterior.part("subjects")
    between, within = posterior.mean[part].reshape(shape).std(axis=0), posterior.sd[part].reshape(shape).mean(axis=0)
    return np.sort(np.argsort(-between / np.where(within > 0, within, 1), kind="stable")[:count])


def population_ranges(posterior: Posterior, groups: Groups) -> Float[np.ndarray, "3 groups varying"]:
    """The 5%, 50% and 95% points of new subjects, whose covariates are those of random members of each group."""
    problem, generator = posterior.problem, np.random.default_rng(0)
    ranges = np.full((3, len(groups.names), len(posterior.sections.varying)), np.nan)
    if problem is not None and problem.hierarchy is not None:
        population = problem.hierarchy.population
        hyper = evenly_thinned(posterior.flat_draws[:, : population.hyperprior.size], NEWCOMERS).T.astype(float)
        for number in range(len(groups.names) * bool(np.isfinite(hyper).all())):
            like = generator.choice(np.flatnonzero(groups.of_subject == number), hyper.shape[1])
            new = population.members(generator, hyper, np.asarray(population.design)[like].T[None])
            ranges[:, number] = np.quantile(new[:, 0], [0.05, 0.5, 0.95], axis=1)
    return ranges


def _draw_group(
    ax: Axes, columns: Int[np.ndarray, " n"], own: Intervals, population: np.ndarray, colour: str, total: int
) -> None:
    edges, points = [columns[0] - 0.5, columns[-1] + 0.5], 72 * ax.bbox.width / ax.figure.dpi / total
    ax.fill_between(edges, population[0], population[2], color=colour, alpha=0.1, linewidth=0)
    ax.plot(edges, [population[1]] * 2, "--", color=colour, linewidth=0.9, zorder=3)
    # Crowded intervals merge, and are pale so that the means show on them.
    is_crowded, size = points < 3, float(np.clip(0.65 * points, 1.8, 5))
    shade = (1 + np.array(to_rgb(colour))) / 2 if is_crowded else colour
    ends = np.stack([own.low, own.high, np.full(len(columns), np.nan)], axis=1).ravel()
    ax.plot(np.repeat(columns, 3), ends, color=shade, lw=points if is_crowded else min(2, points / 3), snap=False)
    ax.plot(columns, own.mean, "o", color=colour, markersize=size, mew=0)
    ax.plot(columns, own.truth, "x", color=TRUTH, markersize=size + 0.5, mew=min(1.2, size / 3))
