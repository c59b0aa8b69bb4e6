"""Values and policies, drawn on a world's layout."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.image import AxesImage

from jbirl.core.errors import InputError
from jbirl.mdp.history import own_states
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import first_step
from jbirl.mdp.solvers import Policy
from jbirl.plot.canvas import FONT_SIZE, INK, set_title

# Clockwise from the right, as steps of (row, column).
COMPASS = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])
ARROWS = "→↘↓↙←↖↑↗"
STAYS, TERMINAL = "•", "■"
MAX_CELLS_A_STATE = 100
# The share of an action's moves that must go one way for it to point that way everywhere.
ONE_WAY_SHARE = 0.75


def draw_map(
    ax: Axes,
    mdp: MDP,
    values: Float[ArrayLike, " states"],
    *,
    title: str | None = None,
    limits: tuple[float, float] | None = None,
    cmap: str | Colormap = "RdBu",
    annotate: bool = False,
) -> AxesImage:
    """Colour each state's cell, and return the image for a colour bar. States that share a cell are averaged.

    By default red is negative and blue positive, within `limits` that are symmetric about 0.
    `annotate` writes each value in its cell.
    """
    table = np.asarray(mdp.aligned(values, "values"), float)
    if table.shape != (mdp.n_states,):
        raise InputError(f"expected {mdp.n_states} values, one a state, got the shape {table.shape}")
    cells, shown = cells_of(mdp)
    shown = shown & np.isfinite(table)
    total, count = np.zeros((2, *map_shape(mdp)))
    np.add.at(total, tuple(cells[shown].T), table[shown])
    np.add.at(count, tuple(cells[shown].T), 1)
    grid = np.where(count > 0, total / np.maximum(count, 1), np.nan)
    largest = float(np.abs(table[shown]).max(initial=0)) or 1.0
    low, high = limits or (-largest, largest)
    image = ax.imshow(grid, cmap=cmap, vmin=low, vmax=high, interpolation="nearest", origin="upper")
    _frame(ax, mdp)
    ax.set_facecolor("#bdbdbd")
    if title is not None:
        set_title(ax, title)
    if annotate:
        is_dark = np.asarray(image.to_rgba(grid))[..., :3] @ [0.3, 0.6, 0.1] < 0.5
        for row, column in np.argwhere(count > 0):
            colour = "white" if is_dark[row, column] else INK
            style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": FONT_SIZE - 1}
            ax.text(column, row, f"{grid[row, column]:z.2f}".rstrip("0").rstrip("."), color=colour, **style)
    return image


def draw_policy(ax: Axes, mdp: MDP, policy: Policy, *, color: str = INK) -> None:
    """Arrows, shorter for less probable actions, with a dot for staying and a square at a terminal state."""
    draw_choices(ax, mdp, first_step(mdp, policy), color=color)


def draw_choices(ax: Axes, mdp: MDP, weights: Float[np.ndarray, "states actions"], *, color: str = INK) -> None:
    """As `draw_policy`, for counts or other weights, which may all be 0 at a state."""
    cells, shown = cells_of(mdp)
    largest = weights.max(axis=1, keepdims=True)
    share = weights / np.where(largest > 0, largest, 1)
    drawn = (share > 0.1) & shown[:, None]
    state, action = np.nonzero(drawn)
    heading = action_directions(mdp)[state, action]
    # A lone arrow crosses its cell, and several fan out from the middle.
    is_alone = (drawn.sum(axis=1) == 1)[state, None]
    vector = heading * np.where(is_alone, 0.7, 0.45 * np.sqrt(share[state, action, None]))
    tail = cells[state] - is_alone * vector / 2
    moves = heading.any(axis=1)
    if moves.any():
        (y, x), (down, across) = tail[moves].T, vector[moves].T
        in_cells: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "xy"}
        width = 0.05 if max(map_shape(mdp)) <= 30 else 0.1
        ax.quiver(x, y, across, down, color=color, width=width, headwidth=4, **in_cells)
    cell_points = 72 * min(np.array(ax.bbox.size) / map_shape(mdp)[::-1]) / ax.figure.dpi
    for where, marker, size, face in (
        (tail[~moves], "o", 0.2, color),
        (cells[mdp.terminal & shown], "s", 0.4, "none"),
    ):
        if len(where):
            ax.scatter(where[:, 1], where[:, 0], (size * cell_points) ** 2, marker=marker, fc=face, ec=color, lw=0.8)
    _frame(ax, mdp)


def policy_as_text(mdp: MDP, policy: Policy) -> str:
    """Each state's most probable action as an arrow, with • for staying and ■ for a terminal state."""
    cells, shown = cells_of(mdp)
    action = first_step(mdp, policy).argmax(axis=1)
    heading = action_directions(mdp)[np.arange(mdp.n_states), action]
    symbols = np.where(heading.any(axis=1), np.array(list(ARROWS))[_compass_point(heading)], STAYS)
    grid = np.full(map_shape(mdp), " ")
    grid[tuple(cells[shown].T)] = np.where(mdp.terminal, TERMINAL, symbols)[shown]
    return "\n".join(" ".join(row).rstrip() for row in grid)


def action_directions(mdp: MDP) -> Float[np.ndarray, "states actions 2"]:
    """The unit step of (row, column) that each action stands for, or 0 if it goes nowhere on the map.

    An action that goes one way from most states points that way from all, also into a wall or over a cliff.
    Any other, such as a turn in a maze, points where it leads from each state.
    """
    cells, shown = cells_of(mdp)
    state, action, next_state, probability = mdp.transitions
    next_state = own_states(mdp.states)[1][next_state]
    step = (cells[next_state] - cells[state]) * (shown[state] & shown[next_state])[:, None]
    # Long jumps, such as a fall back to the start, say little about where an action was aimed.
    pull = step * (probability / np.maximum(np.square(step).sum(axis=1), 1))[:, None]
    local = np.zeros((*mdp.legal.shape, 2))
    np.add.at(local, (state, action), pull)
    overall = _unit(COMPASS[_compass_point(local.sum(axis=0))])
    goes_that_way = np.zeros(mdp.legal.shape, bool)
    along = (_unit(step) * overall[action]).sum(axis=1) > 0.999
    goes_that_way[state[along], action[along]] = True
    strength = np.linalg.norm(local, axis=-1)
    is_one_way = (strength * goes_that_way).sum(axis=0) > ONE_WAY_SHARE * strength.sum(axis=0) + 1e-9
    return np.where(is_one_way[:, None], overall, _unit(local))


def map_shape(mdp: MDP) -> tuple[int, int]:
    cells, shown = cells_of(mdp)
    rows, columns = cells[shown].max(axis=0, initial=0) + 1
    return int(rows), int(columns)


def cells_of(mdp: MDP) -> tuple[Int[np.ndarray, "states 2"], Bool[np.ndarray, " states"]]:
    """Each state's row and column, counted from the top left of the map, and whether it is on the map."""
    if not isinstance(mdp.layout, np.ndarray):
        raise InputError("a map needs a world with a layout, and no tasks: a row and a column for each state")
    shown = mdp.layout.min(axis=1) >= 0
    cells = np.zeros(mdp.layout.shape, int)
    if shown.any():
        cells[shown] = mdp.layout[shown] - mdp.layout[shown].min(axis=0)
    if np.prod(cells.max(axis=0) + 1.0) > MAX_CELLS_A_STATE * mdp.n_states:
        # Cells this far apart would be specks, so the empty rows and columns go.
        cells = np.stack([np.unique(axis, return_inverse=True)[1] for axis in cells.T], axis=1)
    return cells, shown


def _frame(ax: Axes, mdp: MDP) -> None:
    rows, columns = map_shape(mdp)
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xticks=[], yticks=[], aspect="equal")
    ax.spines[:].set(visible=True, color="#888888")


def _compass_point(vectors: Float[np.ndarray, "n 2"]) -> Int[np.ndarray, " n"]:
    return np.round(np.arctan2(vectors[:, 0], vectors[:, 1]) / (np.pi / 4)).astype(int) % 8


def _unit(vectors: Float[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch 2"]:
    length = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(length > 1e-12, length, np.inf)
