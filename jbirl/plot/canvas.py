"""What every figure shares: its colours, its frame, its plain-text labels and its encoding.

Axes are placed by hand, in inches, because a layout pass takes longer than the drawing does.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import Any

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

DPI = 100
# Of the maps and colour bars inside a vector figure.
PRINT_DPI = 300
FONT_SIZE = 9
BANNER_INCHES = 0.45
POSTERIOR, PRIOR, TRUTH, ALARM, INK = "#1f5fa8", "#d9d9d9", "#d95f02", "#c00000", "#222222"
# Pale enough throughout for arrows to show on it.
BEHIND_ARROWS = LinearSegmentedColormap.from_list("greens", ["white", "#c7e9c0", "#74c476", "#31a354"])
# Matplotlib's own font lacks Chinese, Japanese and Korean.
FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "WenQuanYi Zen Hei",
    "Droid Sans Fallback",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)


def new_figure(width: float, height: float, *, converged: bool = True) -> Figure:
    """A figure with that many inches to draw in, under a red banner if the run has not converged."""
    total = height + (0 if converged else BANNER_INCHES)
    figure = Figure(figsize=(width, total), dpi=DPI, facecolor="white")
    figure.set_layout_engine("none")
    if not converged:
        figure.text(
            0.5,
            1 - BANNER_INCHES / 2 / total,
            "NOT CONVERGED: do not trust these draws",
            color="white",
            backgroundcolor=ALARM,
            fontsize=15,
            fontweight="bold",
            ha="center",
            va="center",
        )
    return figure


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Axes at a place given in inches from the bottom left."""
    across, up = figure.get_size_inches()
    ax = figure.add_axes((left / across, bottom / up, width / across, height / up))
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=FONT_SIZE)
    return ax


def set_title(ax: Axes, title: str) -> None:
    # A given `y` spares Matplotlib from measuring everything else in order to find room.
    ax.set_title(title, y=1, fontsize=FONT_SIZE + 1, **plain_style())


def plain_style() -> dict[str, Any]:
    """Text properties under which `$x$` is three characters and not mathematics."""
    # The last is for readers of an SVG who have none of the others.
    return {"parse_math": False, "usetex": False, "fontfamily": [*_families(), "sans-serif"]}


def plain(label: str, longest: int = 28) -> str:
    """A label cut in the middle to `longest` characters, with escapes for any that the fonts lack."""
    text = "".join(c if c.isprintable() and _has_glyph(c) else ascii(c)[1:-1] for c in label)
    # A CJK character is as wide as two others.
    longest = longest // 2 if any(ord(c) >= 0x2E80 for c in text) else longest
    if len(text) <= longest:
        return text
    tail = (longest - 1) // 3
    return f"{text[: longest - 1 - tail]}…{text[len(text) - tail :]}"


def as_png(figure: Figure, *, compression: int = 1) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI, pil_kwargs={"compress_level": compression})
    return buffer.getvalue()


def _as_vectors(figure: Figure, *, format: str, date: str) -> bytes:
    """Text stays text that can be searched and edited, and the same figure gives the same bytes."""
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jbirl", "svg.image_inline": True, "pdf.fonttype": 42}):
        figure.savefig(buffer, format=format, dpi=PRINT_DPI, metadata={date: None})
    return buffer.getvalue()


ENCODERS: dict[str, Callable[[Figure], bytes]] = {
    "png": as_png,
    "svg": functools.partial(_as_vectors, format="svg", date="Date"),
    "pdf": functools.partial(_as_vectors, format="pdf", date="CreationDate"),
}


@functools.cache
def _families() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist if font.weight == 400}
    return ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in installed)]


def _has_glyph(character: str) -> bool:
    paths = (font_manager.findfont(family) for family in _families())
    return character.isascii() or any(font_manager.get_font(p).get_char_index(ord(character)) for p in paths)
