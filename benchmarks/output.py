"""The results as CSV tables, one Markdown page and plots, with the versions and hardware that they came from."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import textwrap
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import jbirl as jb
from benchmarks.harness import Row

PHASES = ["import", "compilation", "warm-up", "sampling", "diagnostics, input, output"]
PACKAGES = ("jbirl", "jax", "numpyro", "numpy", "scipy", "quantecon")


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [f"{name} {found.version}" for name in PACKAGES for found in importlib.metadata.distributions(name=name)]
    hardware = f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    return f"{hardware}; Python {platform.python_version()}, {', '.join(dict.fromkeys(versions))}"


def write_results(rows: dict[str, list[Row]], out: Path) -> None:
    tables = {name: pd.DataFrame(table) for name, table in rows.items()}
    with jb.staged(out) as folder:
        page = [f"# Benchmarks\n\n{machine()}"]
        for name, table in tables.items():
            jb.write_table(table, folder / f"{name}.csv")
            page.append(f"## {name}\n\n{_markdown(table)}")
        (folder / "benchmarks.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")
        for name, plot in {"runs": _plot_runs, "scale": _plot_scale}.items():
            if name in tables:
                figure = plot(tables[name])
                figure.supxlabel(textwrap.fill(machine(), 150), fontsize=8)
                figure.savefig(folder / f"{name}.png", dpi=110)


def _markdown(table: pd.DataFrame) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float) and value == value:
            return f"{value:,.0f}" if value >= 100 else f"{value:.4g}"
        return "" if pd.isna(value) else str(value)

    lines = [list(table), ["---"] * table.shape[1], *(map(cell, row) for row in table.itertuples(index=False))]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plot_runs(runs: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(12, 1.6 + 0.28 * len(runs)), layout="constrained")
    shares, speed = figure.subplots(1, 2, sharey=True)
    labels = [
        f"{row.run}{'' if row.cores == 1 else f', {row.cores} cores'} ({row.total:.1f} s)" for row in runs.itertuples()
    ]
    parts = runs[PHASES].div(runs["total"], axis=0)
    for phase in PHASES:
        shares.barh(labels, parts[phase], left=parts.cumsum(axis=1)[phase] - parts[phase], label=phase)
    shares.set(xlabel="share of the whole process")
    shares.invert_yaxis()
    speed.plot(runs["ESS/s"], labels, "ko", label="whole process")
    speed.plot(runs["ESS/s sampling"], labels, "ko", fillstyle="none", label="while sampling")
    speed.set(xscale="log", xlabel="lowest bulk ESS a second")
    speed.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=7, frameon=False)
    return figure


def _plot_scale(scale: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    measures = ("ms an iteration", "fit seconds", "peak GB")
    grid = figure.subplots(len(measures), scale["varied"].nunique(), sharex="col", sharey="row", squeeze=False)
    for column, (varied, rows) in zip(grid.T, scale.groupby("varied", sort=False), strict=True):
        for axes, measure in zip(column, measures, strict=True):
            axes.plot(rows["value"], rows[measure], "o-")
            axes.set(xscale="log", yscale="linear" if measure == "peak GB" else "log")
            axes.grid(alpha=0.3)
        column[-1].set_xlabel(varied)
    for axes, measure in zip(grid[:, 0], measures, strict=True):
        axes.set_ylabel(measure)
    grid[-1, 0].set_ylim(0, 1.15 * scale["peak GB"].max())
    return figure
