"""Posterior intervals beside the prior's: a labelled row each for a few, a column each for many."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jbirl.core.errors import InputError
from jbirl.core.labelled import aligned
from jbirl.core.labels import Labels
from jbirl.plot.canvas import FONT_SIZE, INK, POSTERIOR, PRIOR, TRUTH, add_axes, plain, plain_style
from jbirl.posterior import Posterior

WIDTH = 10.0
MAX_ROWS, LONGEST_LABEL = 30, 32
MAX_UNSORTED = 200
ROW_INCHES, COLUMNS_INCHES, MARGIN_INCHES = 0.27, 3.9, 0.85
# Beyond this ratio of sizes, one axis would flatten the smaller parameters to points.
MAX_SCALE_RATIO = 20

Truth = Float[ArrayLike, " parameters"] | Sequence[float] | None


class Intervals(NamedTuple):
    """90% intervals. What is not known is NaN."""

    low: Float[np.ndarray, " parameters"]
    mean: Float[np.ndarray, " parameters"]
    high: Float[np.ndarray, " parameters"]
    prior_low: Float[np.ndarray, " parameters"]
    prior_high: Float[np.ndarray, " parameters"]
    truth: Float[np.ndarray, " parameters"]

    @staticmethod
    def of(posterior: Posterior, truth: Truth = None) -> Intervals:
        (low, high), (prior_low, prior_high) = posterior.interval, _prior_interval(posterior)
        return Intervals(low, posterior.mean, high, prior_low, prior_high, true_parameters(posterior, truth))

    def take(self, positions: Int[np.ndarray, " chosen"]) -> Intervals:
        return Intervals(*(part[positions] for part in self))

    def over(self, scale: Float[np.ndarray, " parameters"]) -> Intervals:
        return Intervals(*(part / np.where(scale > 0, scale, 1) for part in self))

    @property
    def size(self) -> Float[np.ndarray, " parameters"]:
        return np.fmax(np.abs(self.low), np.abs(self.high))

    @property
    def prior_size(self) -> Float[np.ndarray, " parameters"]:
        return np.fmax(np.abs(self.prior_low), np.abs(self.prior_high))


def interval_as_text(mean: float, low: float, high: float) -> list[str]:
    """The mean and the interval's ends, to two digits of the interval's width."""
    width = high - low
    decimals = 1 - math.floor(math.log10(width)) if 0 < width < math.inf else math.inf
    form = f"z.{max(decimals, 0)}f" if -5 <= decimals <= 6 else ".3g" if width > abs(mean) / 10 else ".6g"
    return [format(number, form).replace("-", "−") for number in (mean, low, high)]


def true_parameters(posterior: Posterior, truth: Truth) -> Float[np.ndarray, " parameters"]:
    """A value for every parameter, with NaN for all but the reward's if `truth` leaves them out."""
    count, total = posterior.part("reward").stop, len(posterior.parameters)
    named = Labels(posterior.parameters[: count if np.shape(truth) == (count,) else total])  # type: ignore[arg-type]
    values = np.asarray(() if truth is None else aligned(truth, "truth", ("parameter", named)), float)
    if truth is not None and values.shape not in ((count,), (total,)):
        whole = f" of the reward, or of all {total:,}" * (total > count)
        raise InputError(f"expected the true values of {count} parameters{whole}, got the shape {values.shape}")
    return np.concatenate([values, np.full(total - len(values), np.nan)])


Views = list[tuple[Intervals, str]]
"""The intervals on each axis, with its label. The first is the one that shows the prior."""


def section_height(count: int) -> float:
    return MARGIN_INCHES + (ROW_INCHES * (count + 0.5) if count <= MAX_ROWS else COLUMNS_INCHES)


def draw_section(
    figure: Figure, bottom: float, names: list[str], intervals: Intervals, *, unit: str, one_unit: bool, left: float
) -> None:
    """Fill `section_height` inches of `figure`. `one_unit` says that the parameters can share an axis."""
    if _differ(intervals.prior_size):
        views = [
            (intervals.over(intervals.prior_size), f"{unit.splitlines()[0]},\nrescaled so that each prior reaches ±1")
        ]
    else:
        views = [(intervals, unit)]
    if not one_unit and _differ(intervals.size):
        views.append((intervals.over(intervals.size), "the same, rescaled so that\neach interval reaches ±1"))
    if len(names) <= MAX_ROWS:
        _draw_rows(figure, left, bottom, names, intervals, views)
    else:
        _draw_columns(figure, bottom, names, views)


def label_width(names: list[str]) -> float:
    """The inches that a section needs to the left of its axis."""
    labels = [plain(name, LONGEST_LABEL) for name in names] if len(names) <= MAX_ROWS else [""]
    return min(3.0, 0.3 + 0.08 * max(len(label) * (1 if label.isascii() else 1.7) for label in labels))


def _draw_rows(
    figure: Figure, left: float, bottom: float, names: list[str], intervals: Intervals, views: Views
) -> None:
    labels = [plain(name, LONGEST_LABEL) for name in names]
    width, height = (WIDTH - 2.6 - left) / len(views), section_height(len(names)) - MARGIN_INCHES
    rows = np.arange(len(names))
    for number, (view, unit) in enumerate(views):
        ax = add_axes(figure, left + number * width, bottom + 0.75, width - 0.25, height)
        if number == 0:
            ax.hlines(rows, view.prior_low, view.prior_high, color=PRIOR, linewidth=11)
            ax.set_yticks(rows, labels, **plain_style())
        else:
            ax.set(yticks=[], xlim=(-1.15, 1.15))
        ax.axvline(0, color="#999999", linewidth=0.6)
        ax.hlines(rows, view.low, view.high, color=POSTERIOR, linewidth=2.5)
        ax.plot(view.mean, rows, "o", color=POSTERIOR, markersize=5)
        ax.plot(view.truth, rows, "x", color=TRUTH, markersize=6, markeredgewidth=1.5)
        ax.set_ylim(len(names) - 0.25, -0.75)
        ax.set_xlabel(unit, fontsize=FONT_SIZE)
        ax.locator_params(axis="x", nbins=6 // len(views) + 1)
    for row in range(len(names)):
        numbers = "{}  [{}, {}]".format(*interval_as_text(intervals.mean[row], intervals.low[row], intervals.high[row]))
        ax.text(1.04, row, numbers, transform=ax.get_yaxis_transform(), va="center", fontsize=FONT_SIZE)


def _draw_columns(figure: Figure, bottom: float, names: list[str], views: Views) -> None:
    count = len(names)
    is_crowded = count > MAX_UNSORTED
    order = np.argsort(views[0][0].mean, kind="stable") if is_crowded else np.arange(count)
    height = COLUMNS_INCHES / len(views)
    for number, (view, unit) in enumerate(views):
        ax = add_axes(figure, 1.0, bottom + 0.75 + (len(views) - 1 - number) * height, WIDTH - 1.5, height - 0.1)
        _draw_bars(ax, view.take(order))
        ax.set_ylabel(unit, fontsize=FONT_SIZE)
        if number == 0:
            edges = np.repeat(np.arange(count + 1) - 0.5, 2)[1:-1]
            low, high = np.repeat([view.prior_low[order], view.prior_high[order]], 2, axis=1)
            ax.fill_between(edges, low, high, color=PRIOR, linewidth=0)
    ticks = np.linspace(0, count - 1, 7).round().astype(int)
    ax.set_xticks(ticks, [plain(names[position], 14) for position in order[ticks]], **plain_style())
    ax.set_xlabel(f"{count:,} parameters" + ", in the order of their means" * is_crowded, fontsize=FONT_SIZE)


def _draw_bars(ax: Axes, view: Intervals) -> None:
    count = len(view.mean)
    columns, column_points = np.arange(count), 72 * ax.bbox.width / ax.figure.dpi / count
    is_crowded = count > MAX_UNSORTED
    ax.axhline(0, color="#999999", linewidth=0.6)
    # One line with gaps draws several times faster than a line for each parameter.
    ends = np.stack([view.low, view.high, np.full(count, np.nan)], axis=1).ravel()
    width = column_points if is_crowded else min(2.5, column_points / 3)
    ax.plot(np.repeat(columns, 3), ends, color="#7da7d9" if is_crowded else POSTERIOR, lw=width, snap=False)
    size = float(np.clip(0.65 * column_points, 1.5, 5))
    ax.plot(columns, view.mean, "o", color=INK if is_crowded else POSTERIOR, markersize=size, mew=0)
    ax.plot(columns, view.truth, "x", color=TRUTH, markersize=size + 0.5, mew=min(1, size / 3))
    ax.set(xlim=(-1, count), xticks=[])
    ax.locator_params(axis="y", nbins=5)


def _differ(sizes: Float[np.ndarray, " parameters"]) -> bool:
    return bool(sizes.max() > MAX_SCALE_RATIO * sizes.min())


def _prior_interval(posterior: Posterior) -> Float[np.ndarray, "2 parameters"]:
    interval = np.full((2, len(posterior.parameters)), np.nan)
    if posterior.problem is not None:
        interval[:] = posterior.problem.joint_prior.interval(0.9)
    return interval
