"""The report's section on an agent that learns: its curves, and which choices it repeats."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jbirl.analysis.episode_checks import MIN_STUDIES
from jbirl.analysis.learning_checks import LearningCheck, check_learning
from jbirl.core.errors import InputError
from jbirl.plot.canvas import FONT_SIZE, INK, POSTERIOR, add_axes, new_figure, plain, plain_style, set_title
from jbirl.plot.episodes import LEFTS, PANEL_HEIGHT, PANEL_WIDTH, ROW_INCHES, SIMULATED, columns_of, is_outside
from jbirl.plot.intervals import WIDTH
from jbirl.plot.markup import caution, image, paragraph, table
from jbirl.plot.report_tables import estimate, number
from jbirl.posterior import Posterior

# With very many decisions every model is off somewhere, so a share must also be off by this much.
NOTABLE_GAP = 0.05


def learning(posterior: Posterior) -> list[str]:
    try:
        check = check_learning(posterior)
    except InputError as error:
        return [paragraph(f"Learning is not checked: {error}.")]
    text = (
        f"The subjects' lives were played again {MIN_STUDIES} times under draws from the posterior, each with its own "
        "choices to learn from. A model can predict each next choice well, and still fail to learn as they do."
    )
    if "payoff" in check.curves:
        text += (
            " An outcome is drawn from those that followed the same move at about the same trial, and the payoff "
            "weighs the outcomes as the typical subject does."
        )
    pieces = [paragraph(text), image(plot_curves(check), "Observed and simulated learning curves")]
    if check.repeats.empty:
        return pieces
    observed, mean, low, high = columns_of(check.repeats, "repeat").T
    names = [
        f"{result}, after {'an' if move[0] == 'u' else 'a'} {move} move" if move else result
        for result, move in check.repeats.index
    ]
    # Twice as wide as a 90% interval, which the data of a right model would often leave.
    is_off = is_outside(observed, low - (high - low) / 2, high + (high - low) / 2) & (
        abs(observed - mean) > NOTABLE_GAP
    )
    fault = (
        "The model does not repeat a choice as the subjects do, where its episode "
        f"{'; '.join(np.array(names)[is_off])}. Try stickiness, a negative rate, a trace or lookahead."
    )
    text = (
        "How often a choice repeats the last one at its state, by what came of that one. Learning from outcomes alone "
        "repeats whatever paid. Planning does so less after an unlikely move, which the other choice makes"
        " more often."
    )
    rows = (
        [name, number(one), estimate(*rest)] for name, one, *rest in zip(names, observed, mean, low, high, strict=True)
    )
    return [
        *pieces,
        *[caution(fault)] * bool(is_off.any()),
        paragraph(text),
        image(plot_repeats(check.repeats), "The observed and simulated chance of repeating a choice"),
        table(["its episode", "repeated", "simulated: mean [90% interval]"], rows),
    ]


def plot_curves(check: LearningCheck) -> Figure:
    figure, has_payoff = new_figure(WIDTH, ROW_INCHES + 0.2), "payoff" in check.curves
    titles = {
        "best": f"Share of choices of actions that {'paid most at the time' if has_payoff else 'their maker took most'}"
    }
    titles |= {"payoff": "Payoff of an episode"} if has_payoff else {"length": "Decisions in an episode"}
    for left, (name, title) in zip(LEFTS, titles.items(), strict=True):
        ax, episode = add_axes(figure, left, 0.75, PANEL_WIDTH, PANEL_HEIGHT), check.curves.index
        observed, mean, low, high = columns_of(check.curves, name).T
        ax.fill_between(episode, low, high, color=SIMULATED, linewidth=1, label="simulated (90% interval)")
        ax.plot(episode, mean, color=POSTERIOR, linewidth=1)
        ax.plot(episode, observed, "o-", color=INK, linewidth=1, markersize=3.5, label="observed")
        ax.set_xlabel("episode", fontsize=FONT_SIZE)
        set_title(ax, title)
    _legend(figure.axes[0])
    return figure


def plot_repeats(repeats: pd.DataFrame) -> Figure:
    figure, places = new_figure(2.4 + 1.1 * len(repeats), ROW_INCHES + 0.2), np.arange(len(repeats))
    ax = add_axes(figure, 0.8, 0.7, 1.2 + 1.1 * len(repeats), PANEL_HEIGHT)
    observed, _, low, high = columns_of(repeats, "repeat").T
    ax.bar(places, high - low, 0.5, low, color=SIMULATED, edgecolor=SIMULATED, label="simulated (90% interval)")
    ax.plot(places, observed, "o", color=INK, markersize=5, label="observed")
    labels = [plain(result, 18) + f"\n{move} move" * bool(move) for result, move in repeats.index]
    ax.set_xticks(places, labels, **plain_style())
    ax.set(
        xlim=(-0.6, len(places) - 0.4),
        ylim=(min(observed.min(), low.min()) - 0.05, max(observed.max(), high.max()) + 0.05),
    )
    set_title(ax, "Chance of repeating a choice")
    _legend(ax)
    return figure


def _legend(ax: Axes) -> None:
    ax.figure.legend(*ax.get_legend_handles_labels(), fontsize=FONT_SIZE, frameon=False, loc="lower center", ncols=2)
