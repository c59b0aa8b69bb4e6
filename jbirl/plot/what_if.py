"""A prediction's figure: a curve with its band, flows and their change on the map, or else intervals."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jbirl.analysis.whatif.prediction import BASELINE, DIFFERENCE, SCENARIO, Prediction
from jbirl.core.errors import InputError
from jbirl.core.spellings import NUMBER
from jbirl.io.output import OutputFolder
from jbirl.io.writers import write_table
from jbirl.mdp.states import facts_of
from jbirl.mdp.task_table import SHARED
from jbirl.mdp.tasks import GRID
from jbirl.plot.canvas import (
    ENCODERS,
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
from jbirl.plot.flows import network_of

PANELS, PANELS_A_ROW, LABELS_SHOWN = 6, 3, 8
MAP_INCHES, ROW_INCHES = 3.8, 0.26
COLOURS = {BASELINE: "#777777", SCENARIO: POSTERIOR, DIFFERENCE: TRUTH}


def save_prediction(
    prediction: Prediction,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    format: Literal["png", "svg", "pdf"] = "png",
) -> list[Path]:
    """Write `prediction.csv`, and its figure as `prediction.png` or in another `format`."""
    if format not in ENCODERS:
        raise InputError(f"the format of figures must be 'png', 'svg' or 'pdf', got {format!r}")
    table, figure = names = "prediction.csv", f"prediction.{format}"
    with OutputFolder(folder, names, overwrite=overwrite).writing() as scratch:
        write_table(prediction.summary(), scratch / table)
        (scratch / figure).write_bytes(ENCODERS[format](plot_prediction(prediction)))
    return [Path(folder, name) for name in names]


def plot_prediction(prediction: Prediction) -> Figure:
    """Curves if a parameter was set to several values, maps of the visits if there is a layout, or else intervals."""
    table, layout = prediction.summary(), prediction.world.layout
    if prediction.curve is not None:
        return _curves(table, prediction)
    is_one_map = layout is not None and ((layout.task == SHARED).all() or len(prediction.tasks) == 1)
    return _maps(table, prediction) if is_one_map else _intervals(table, prediction.cases)


def _curves(table: pd.DataFrame, prediction: Prediction) -> Figure:
    assert prediction.curve is not None
    name, texts = prediction.curve
    are_numbers = all(map(NUMBER.fullmatch, texts))
    x = np.array(texts, float) if are_numbers else np.arange(len(texts))
    cases = np.array([f"{SCENARIO} {name}={text}" for text in texts])[np.argsort(x)]
    means = pd.concat([table.loc[case, "mean"] for case in cases], axis=1).drop("visits")
    change = (means.max(axis=1) - means.min(axis=1)) / means.abs().max(axis=1)
    rows = change.index[change.index.isin(change.fillna(0).nlargest(PANELS).index)]
    columns, lines = min(len(rows), PANELS_A_ROW), math.ceil(len(rows) / PANELS_A_ROW)
    figure = new_figure(max(3.5 * columns, 7) + 0.2, 2.9 * lines + 0.4)
    for at, row in enumerate(rows):
        ax = add_axes(figure, 0.8 + 3.5 * (at % columns), 0.55 + 2.9 * (lines - 1 - at // columns), 2.7, 2.0)
        own = table.loc[[(case, *row) for case in cases]]
        ax.fill_between(np.sort(x), own["q05"], own["q95"], color=POSTERIOR, alpha=0.25, linewidth=0)
        ax.plot(np.sort(x), own["mean"], ".-", color=POSTERIOR)
        if BASELINE in prediction.cases:
            ax.axhline(table.loc[(BASELINE, *row), "mean"], color=COLOURS[BASELINE], linestyle="--", linewidth=0.8)
        if not are_numbers:
            ax.set_xticks(x, [plain(text, 36 // len(texts) + 3) for text in texts], **plain_style())
        ax.set_xlabel(plain(name), fontsize=FONT_SIZE, **plain_style())
        set_title(ax, plain(" ".join(row).strip(), 36))
    return _captioned(figure, "Posterior means and 90% intervals. A dashed line is the baseline.")


def _maps(table: pd.DataFrame, prediction: Prediction) -> Figure:
    world, cases, links = prediction.world, prediction.cases, facts_of(prediction.world.states)
    points, _, lines = network_of(world, prediction.tasks[0])
    is_grid, shown = world.layout is not None and world.layout.columns == GRID, np.isfinite(points).all(axis=1)
    visits = {case: table.loc[case].loc["visits", "mean"].to_numpy()[shown] for case in cases}
    most = max(visits[case].max(initial=1e-12) for case in prediction.totals)
    figure = new_figure((MAP_INCHES + 0.3) * len(cases) + 0.3, MAP_INCHES + 1.5)
    for at, (case, values) in enumerate(visits.items()):
        left = 0.3 + (MAP_INCHES + 0.3) * at
        ax = add_axes(figure, left, 0.75, MAP_INCHES, MAP_INCHES)
        largest = np.abs(values).max(initial=1e-12) if case == DIFFERENCE else most
        colours = ScalarMappable(Normalize(-largest, largest), "RdBu")
        if case != DIFFERENCE:
            colours = ScalarMappable(Normalize(0, largest), "Blues")
        if is_grid:
            _on_grid(ax, points[shown], values, colours)
        elif "from_x" in links:
            along = np.column_stack([links[f"to_{axis}"] - links[f"from_{axis}"] for axis in "xy"])
            streets = np.stack([points - along, points], axis=1)[shown]
            _on_links(ax, streets, values / largest, np.asarray(colours.to_rgba(values)))
        else:
            _on_network(ax, points[shown], lines, values / largest, np.asarray(colours.to_rgba(values)))
        ax.set(xticks=[], yticks=[])
        ax.spines[:].set(visible=True, color="#888888")
        set_title(ax, case)
        figure.colorbar(
            colours,
            add_axes(figure, left + 0.4, 0.45, MAP_INCHES - 0.8, 0.12),
            orientation="horizontal",
            ticks=MaxNLocator(5),
        )
    return _captioned(figure, "Expected visits to each state: the posterior mean.")


def _on_grid(ax: Axes, cells: np.ndarray, values: np.ndarray, colours: ScalarMappable) -> None:
    row, column = (np.unique(axis, return_inverse=True)[1] for axis in cells.T)
    grid = np.full((row.max(initial=0) + 1, column.max(initial=0) + 1), np.nan)
    grid[row, column] = 0
    np.add.at(grid, (row, column), values)
    ax.imshow(grid, cmap=colours.cmap, vmin=colours.get_clim()[0], vmax=colours.get_clim()[1], interpolation="nearest")
    ax.set_facecolor("#bdbdbd")


def _on_links(ax: Axes, streets: np.ndarray, shares: np.ndarray, colours: np.ndarray) -> None:
    order, widest = np.argsort(np.abs(shares)), float(np.clip(80 / np.sqrt(len(streets) + 1), 2, 5))
    ax.add_collection(LineCollection(list(streets), colors="#d9d9d9", linewidths=0.4))
    ax.add_collection(LineCollection(list(streets[order]), colors=colours[order], lw=widest * np.abs(shares[order])))
    ax.autoscale()
    ax.set(aspect="equal", adjustable="datalim")


def _on_network(ax: Axes, points: np.ndarray, lines: np.ndarray, shares: np.ndarray, colours: np.ndarray) -> None:
    order, area = np.argsort(np.abs(shares)), float(np.clip(25_000 / (len(points) + 1), 25, 200))
    ax.add_collection(LineCollection(list(lines), colors="#d9d9d9", linewidths=0.4, zorder=0))
    x, y = points[order].T
    ax.scatter(x, y, s=area * np.abs(shares[order]), c=colours[order], edgecolors=INK, linewidths=0.2)
    ax.set(aspect="equal", adjustable="datalim")


def _intervals(table: pd.DataFrame, cases: list[str]) -> Figure:
    """A panel for each quantity, with any differences beside it. Of many labels, those that change most."""
    size = table.loc[cases[-1], "mean"].abs()
    shown = size.index[size.index.isin(size.groupby("quantity", group_keys=False).nlargest(LABELS_SHOWN).index)]
    sides = [[case for case in cases if case != DIFFERENCE], *[[DIFFERENCE]] * (DIFFERENCE in cases)]
    quantities = shown.get_level_values("quantity")
    top = ROW_INCHES * len(shown) + 0.7 * quantities.nunique()
    figure = new_figure(max(2.2 + 3.4 * len(sides), 7), top + 0.5)
    for quantity in quantities.unique():
        rows = shown[quantities == quantity]
        top -= ROW_INCHES * len(rows) + 0.7
        for at, side in enumerate(sides):
            ax = add_axes(figure, 2.1 + 3.4 * at, top + 0.4, 3.0, ROW_INCHES * len(rows))
            for place, case in enumerate(side):
                own, y = table.loc[case].loc[rows], np.arange(len(rows)) + 0.3 * (place - (len(side) - 1) / 2)
                ax.hlines(y, own["q05"], own["q95"], color=COLOURS[case])
                ax.plot(own["mean"], y, "o", color=COLOURS[case], markersize=3.5)
            ax.set_yticks(range(len(rows)), ["" if at else plain(label) for _, label in rows], **plain_style())
            ax.locator_params(axis="x", nbins=4)
            ax.set_ylim(len(rows) - 0.5, -0.5)
            set_title(ax, f"{quantity}: {DIFFERENCE}" if at else quantity)
            if at:
                ax.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
    key = " The baseline is grey, and the scenario blue." * (DIFFERENCE in cases)
    return _captioned(figure, f"Posterior means and 90% intervals, for up to {LABELS_SHOWN} of each.{key}")


def _captioned(figure: Figure, text: str) -> Figure:
    figure.text(0.3 / figure.get_figwidth(), 1 - 0.25 / figure.get_figheight(), text, fontsize=FONT_SIZE)
    return figure
