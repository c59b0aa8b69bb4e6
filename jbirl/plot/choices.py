"""Predicted against observed choices."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from jbirl.model.demonstrations import Demonstrations
from jbirl.plot.canvas import FONT_SIZE, POSTERIOR, add_axes, new_figure, set_title

BINS = 10


def outcomes(demos: Demonstrations, predicted: Float[np.ndarray, "states actions"]) -> list[np.ndarray]:
    """For each possible outcome at each visited state: its tally, row and column, count, chances and probability."""
    parts = []
    for kind, tally in enumerate(demos.tallies):
        with np.errstate(divide="ignore"):
            probability = np.exp(tally.log_probabilities(np.log(predicted[tally.state])))
        row, column = at = np.nonzero(tally.possible)
        parts.append((0 * row + kind, row, column, tally.counts[at], tally.counts.sum(axis=1)[row], probability[at]))
    return list(map(np.concatenate, zip(*parts, strict=True)))


def plot_choices(demos: Demonstrations, predicted: Float[np.ndarray, "states actions"]) -> Figure:
    """How often each action was taken against its predicted probability: pair by pair, and pooled."""
    taken, chances, probability = outcomes(demos, predicted)[-3:]
    figure = new_figure(9.0, 4.3)
    pairs, pooled = add_axes(figure, 0.8, 0.55, 3.4, 3.4), add_axes(figure, 5.3, 0.55, 3.4, 3.4)
    sizes = 5 + 70 * np.sqrt(chances / chances.max())
    opacity = float(np.clip(8 / np.sqrt(len(taken)), 0.08, 0.6))
    pairs.scatter(probability, taken / chances, sizes, color=POSTERIOR, alpha=opacity, linewidth=0)

    group = np.minimum(probability * BINS, BINS - 1).astype(int)
    total, expected, observed = (np.bincount(group, part) for part in (chances, chances * probability, taken))
    filled = total > 0
    pooled.plot(expected[filled] / total[filled], observed[filled] / total[filled], "o-", color=POSTERIOR)

    for ax, title in (
        (pairs, "Each action at each visited state"),
        (pooled, "Pooled by predicted probability"),
    ):
        ax.plot([0, 1], [0, 1], color="#999999", linewidth=0.8, zorder=0)
        ax.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
        ax.set_xlabel("predicted probability", fontsize=FONT_SIZE)
        ax.set_ylabel("observed share", fontsize=FONT_SIZE)
        set_title(ax, title)
    return figure
