"""A figure of several maps of one world, each with room for a title and a colour bar."""

from __future__ import annotations

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from jbirl.mdp.mdp import MDP
from jbirl.plot.canvas import FONT_SIZE, add_axes, new_figure
from jbirl.plot.maps import map_shape

MIN_INCHES, MAX_INCHES, INCHES_A_CELL = 2.9, 9.0, 0.16
TITLE_INCHES, SCALE_INCHES = 0.45, 0.95


class MapSheet:
    """Panels grow with the world, so that a cell keeps room for its arrow."""

    def __init__(self, mdp: MDP, panels: int, *, converged: bool = True, note: str = "") -> None:
        rows, columns = map_shape(mdp)
        is_wide = columns >= 2 * rows
        longest = max(rows, columns)
        side = float(np.clip(INCHES_A_CELL * longest, MIN_INCHES * (1.5 if is_wide else 1), MAX_INCHES))
        self.width, self.height = max(side * columns / longest, MIN_INCHES), max(side * rows / longest, 0.8)
        self.across = min(panels, 2 if is_wide or panels == 4 else 3)
        self.down, self.used = math.ceil(panels / self.across), 0
        top = self.down * (self.height + TITLE_INCHES) + 0.15
        self.figure: Figure = new_figure(
            self.across * (self.width + SCALE_INCHES) + 0.2,
            top + 0.3 * bool(note),
            converged=converged,
        )
        if note:
            self.figure.text(0.5, (top + 0.05) / self.figure.get_figheight(), note, ha="center", fontsize=FONT_SIZE + 1)

    def next_panel(self) -> Axes:
        row, column = divmod(self.used, self.across)
        self.used += 1
        self.left = 0.2 + column * (self.width + SCALE_INCHES)
        self.bottom = 0.2 + (self.down - 1 - row) * (self.height + TITLE_INCHES)
        return add_axes(self.figure, self.left, self.bottom, self.width, self.height)

    def add_scale(self, image: AxesImage, extend: str = "neither") -> None:
        """A colour bar beside the latest panel."""
        ax = add_axes(self.figure, self.left + self.width + 0.08, self.bottom, 0.12, self.height)
        self.figure.colorbar(image, ax, extend=extend)
        ax.locator_params(axis="y", nbins=4)
        ax.ticklabel_format(axis="y", useOffset=False)
