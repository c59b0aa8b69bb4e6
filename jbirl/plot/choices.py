"""Observed choices and judgements against the model's probabilities."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jbirl.plot.canvas import FONT_SIZE, POSTERIOR, add_axes, new_figure, set_title

if TYPE_CHECKING:
    import pandas as pd

BINS, JUDGEMENTS_A_BIN = 10, 30

Numbers = Float[np.ndarray, " outcomes"]


def plot_choices(counts: pd.DataFrame) -> Figure:
    """From `expected_counts`: how often each choice was made against its probability, one by one and pooled."""
    taken, chances, expected = (counts[name].to_numpy(float) for name in ("observed", "decisions", "expected"))
    figure = new_figure(9.0, 4.3)
    pairs, pooled = add_axes(figure, 0.8, 0.55, 3.4, 3.4), add_axes(figure, 5.3, 0.55, 3.4, 3.4)
    sizes = 5 + 70 * np.sqrt(chances / chances.max())
    opacity = float(np.clip(8 / np.sqrt(len(taken)), 0.08, 0.6))
    pairs.scatter(expected / chances, taken / chances, sizes, color=POSTERIOR, alpha=opacity, linewidth=0)
    _draw_pooled(pooled, expected / chances, taken, chances, BINS)
    for ax, title in ((pairs, "Each choice at each visited state"), (pooled, "Pooled by the model's probability")):
        _frame(ax, 0, title, "the model's probability of the choice", "share of decisions in which it was made")
    return figure


def plot_judgements(chance: Float[np.ndarray, " judgements"], count: Int[np.ndarray, " judgements"]) -> Figure:
    """`chance` is the model's probability of each verdict."""
    figure, bins = new_figure(4.6, 4.3), int(np.clip(count.sum() // JUDGEMENTS_A_BIN, 2, BINS))
    ax, favourite = add_axes(figure, 0.8, 0.55, 3.4, 3.4), np.maximum(chance, 1 - chance)
    _draw_pooled(ax, favourite, count * np.heaviside(chance - 0.5, 0.5), 1.0 * count, 2 * bins)
    labels = "the model's probability of the segment that it favours", "share of judgements that went to it"
    _frame(ax, 0.5, "Pooled by the model's probability", *labels)
    return figure


def _draw_pooled(ax: Axes, probability: Numbers, taken: Numbers, chances: Numbers, bins: int) -> None:
    group = np.minimum(probability * bins, bins - 1).astype(int)
    total, expected, observed = (np.bincount(group, part) for part in (chances, chances * probability, taken))
    filled = total > 0
    ax.plot(expected[filled] / total[filled], observed[filled] / total[filled], "o-", color=POSTERIOR)


def _frame(ax: Axes, lowest: float, title: str, across: str, up: str) -> None:
    ax.plot([lowest, 1], [lowest, 1], color="#999999", linewidth=0.8, zorder=0)
    ax.set(xlim=(lowest - 0.04, 1.04), ylim=(-0.04, 1.04))
    ax.set_xlabel(across, fontsize=FONT_SIZE)
    ax.set_ylabel(up, fontsize=FONT_SIZE)
    set_title(ax, title)
