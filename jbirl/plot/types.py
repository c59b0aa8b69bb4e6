"""Types: what each is like, and who belongs to which."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from jbirl.core.errors import InputError
from jbirl.plot.canvas import FONT_SIZE, TRUTH, add_axes, new_figure, plain, plain_style, set_title
from jbirl.plot.intervals import WIDTH, Truth, true_parameters
from jbirl.plot.subjects import COLOURS
from jbirl.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

MAX_PANELS, ACROSS, SHARE_DRAWS = 8, 4, 4000
MAX_NAMED, MAX_EPISODES, MAX_STEPS = 48, 40, 1000
LEFT, MEMBERS_INCHES, CURVE_INCHES = 0.95, 2.2, 1.2


def plot_types(posterior: Posterior, *, truth: Truth = None) -> Figure:
    """Each type's parameters, and the probability that each subject or episode is of each type.

    Of many parameters it draws those on which the types differ most. Where types switch, it draws the first
    episodes over time. `truth` is a whole θ.
    """
    mixture = posterior.require_problem().mixture
    if mixture is None:
        raise InputError("this run has no types")
    names, chances, count = posterior.require_problem().pooled.parameters, mixture.chances, mixture.count
    varying = np.array([names.positions[name] for name in mixture.varying])
    (low, high), true = posterior.interval, true_parameters(posterior, truth)
    intervals = chances.by_type(np.column_stack([low, posterior.mean, high, true, posterior.sd]))[varying]
    apart = np.ptp(intervals[..., 1], axis=1) / np.maximum(np.median(intervals[..., 4], axis=1), 1e-300)
    shown = np.sort(np.argsort(-apart, kind="stable")[:MAX_PANELS])

    is_switching, row_inches = mixture.by == "decision", 0.25 * count + 0.9
    below = 0.8 + MEMBERS_INCHES + (CURVE_INCHES + 0.75) * is_switching
    top = below + 0.3 + row_inches * math.ceil(len(shown) / ACROSS)
    figure, width = new_figure(WIDTH, top + 0.6, converged=posterior.converged), (WIDTH - 1.5) / min(len(shown), ACROSS)
    shares = np.exp(chances.log_shares(posterior.flat_draws[:: math.ceil(len(posterior.flat_draws) / SHARE_DRAWS)].T))
    labels = [f"type {k + 1} ({share:.0%})" for k, share in enumerate(shares.mean(axis=(0, 2)))]
    for number, at in enumerate(shown):
        row, column = divmod(number, ACROSS)
        ax = add_axes(figure, 1.4 + column * width, top - (row + 1) * row_inches + 0.45, width - 0.3, row_inches - 0.8)
        _draw_types(ax, intervals[at], None if column else labels)
        set_title(ax, plain(mixture.varying[at], 22))
    key = "Each type's posterior mean and 90% interval" + ("" if truth is None else ", and the truth (orange ×)")
    if len(shown) < len(varying):
        key += f"\nThese are the {len(shown)} of {len(varying):,} parameters on which the types differ most clearly"
    figure.text(0.5, (top + 0.45) / figure.get_figheight(), key, ha="center", va="top", fontsize=FONT_SIZE + 1)

    table = posterior.memberships()
    units, members = table.iloc[::count], table["probability"].to_numpy().reshape(-1, count)
    ax = add_axes(figure, LEFT, below - MEMBERS_INCHES, WIDTH - 1.2, MEMBERS_INCHES)
    if is_switching:
        episode = posterior.require_problem().demos.table.episode
        _draw_episodes(ax, add_axes(figure, LEFT, 0.6, WIDTH - 1.2, CURVE_INCHES), units, members, episode)
    else:
        _draw_members(ax, units, members, mixture.by)
    return figure


def colour_of(k: int) -> str:
    return COLOURS[k % len(COLOURS)]


def _draw_types(ax: Axes, intervals: Float[np.ndarray, "types 5"], labels: list[str] | None) -> None:
    for k, (low, mean, high, true, _) in enumerate(intervals):
        ax.plot([low, high], [k, k], color=colour_of(k), linewidth=2.5)
        ax.plot(mean, k, "o", color=colour_of(k), markersize=5)
        ax.plot(true, k, "x", color=TRUTH, markersize=6, markeredgewidth=1.5)
    ax.set(ylim=(len(intervals) - 0.5, -0.5), yticks=[])
    ax.locator_params(axis="x", nbins=4)
    if labels is not None:
        ax.set_yticks(range(len(labels)), labels)
        for k, label in enumerate(ax.get_yticklabels()):
            label.set_color(colour_of(k))


def _draw_stacked(ax: Axes, members: Float[np.ndarray, "units types"]) -> None:
    edges, tops = np.arange(len(members) + 1) - 0.5, members.cumsum(axis=1)
    for k in range(members.shape[1]):
        ax.stairs(tops[:, k], edges, baseline=tops[:, k] - members[:, k], fill=True, color=colour_of(k))
    ax.set(xlim=edges[[0, -1]], ylim=(0, 1))
    ax.set_ylabel("probability of each type", fontsize=FONT_SIZE)


def _draw_members(ax: Axes, units: pd.DataFrame, members: Float[np.ndarray, "units types"], by: str) -> None:
    order = np.lexsort((-members.max(axis=1), members.argmax(axis=1)))
    _draw_stacked(ax, members[order[:: math.ceil(len(order) / MAX_STEPS)]])
    ax.set_xticks([])
    if by == "subject" and len(order) <= MAX_NAMED:
        names = [plain(name, 8) for name in units["subject"].to_numpy()[order]]
        ax.set_xticks(range(len(order)), names, rotation=90, fontsize=FONT_SIZE - 1, **plain_style())
    sure = np.mean(members.max(axis=1) > 0.9)
    set_title(ax, f"{len(order):,} {by}s, by their likeliest type. For {sure:.0%} of them it is over 90% sure")


def _draw_episodes(
    ax: Axes, curve: Axes, units: pd.DataFrame, members: Float[np.ndarray, "units types"], episode: np.ndarray
) -> None:
    rows = [np.flatnonzero(episode == one)[:MAX_STEPS] for one in range(min(MAX_EPISODES, episode.max() + 1))]
    colours, image = (
        [to_rgb(colour_of(k)) for k in range(members.shape[1])],
        np.ones((len(rows), max(map(len, rows)), 3)),
    )
    for line, own in zip(image, rows, strict=True):
        line[: len(own)] = (members[own] @ colours).clip(0, 1)
    ax.imshow(image, aspect="auto", interpolation="nearest")
    ax.set_ylabel("episodes, in order", fontsize=FONT_SIZE)
    set_title(ax, f"The types' colours mixed by their probabilities, in {len(rows)} of {episode.max() + 1:,} episodes")
    longest = max(rows, key=len)
    _draw_stacked(curve, members[longest])
    curve.set_ylabel("probability", fontsize=FONT_SIZE)
    curve.set_xlabel("decisions so far", fontsize=FONT_SIZE)
    named = (
        f"{name} {plain(str(units[name].iloc[longest[0]]))}" for name in ("subject", "task", "episode") if name in units
    )
    set_title(curve, "Each type over time, in " + ", ".join(named))
