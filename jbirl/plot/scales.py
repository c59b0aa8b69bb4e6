"""Colour scales for maps, chosen so that neither a large goal nor a cost on every step hides the differences."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.colors import Colormap, LinearSegmentedColormap

# In medians, since goals can be a large share of the few cells of a sparse reward that are not 0. A size that would
# leave the median cell all but white makes the scale stop short of those that are outlying.
OVERWHELMING, OUTLYING = 10.0, 4.0
ROUNDING = 1e-9
# Pale enough for arrows to show on the darkest cells. Red and blue are kept for below and above 0.
SIGNED, ABOUT_THE_MEDIAN = (
    LinearSegmentedColormap.from_list(name, colormaps[name](np.linspace(0.15, 0.85, 15))) for name in ("RdBu", "BrBG")
)

Values = Float[np.ndarray, " cells"]


class Scale(NamedTuple):
    limits: tuple[float, float]
    colours: str | Colormap
    extend: Literal["neither", "min", "max", "both"] = "neither"
    """The ends beyond which some values lie."""

    @staticmethod
    def of_sizes(values: Values, colours: str | Colormap) -> Scale:
        limit = _reach(values)
        return Scale((0, limit), colours, "max" if (values > limit).any() else "neither")

    @staticmethod
    def of_rewards(values: Values) -> Scale:
        """White is 0, or the median if most cells share a cost or a gain that is larger than their differences."""
        values = values[np.isfinite(values)]
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75], method="lower") if len(values) else np.zeros(3)
        centre = float(median) if abs(median) > high - low else 0.0
        reach = _reach(values - centre, ROUNDING * abs(centre))
        below, above = bool((centre - values > reach).any()), bool((values - centre > reach).any())
        extend: Literal["neither", "min", "max", "both"] = (
            "both" if below and above else "min" if below else "max" if above else "neither"
        )
        return Scale((centre - reach, centre + reach), ABOUT_THE_MEDIAN if centre else SIGNED, extend)


def _reach(values: Values, negligible: float = 0.0) -> float:
    sizes = np.abs(values[np.isfinite(values) & (np.abs(values) > negligible)])
    if not len(sizes):
        return 1.0
    median = np.quantile(sizes, 0.5, method="lower")
    return float(sizes.max() if sizes.max() < OVERWHELMING * median else sizes[sizes <= OUTLYING * median].max())
