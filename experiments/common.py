"""What every experiment shares: its options, its progress, its output, and intervals over worlds."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import jax
import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jbirl as jb

T = TypeVar("T")

STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 160,
}


@dataclass(frozen=True)
class Experiment:
    seed: int
    out: Path
    quick: bool
    sizes: dict[str, list[int]]

    @staticmethod
    def from_command_line(script: str, description: str | None, **sizes: tuple[list[int], list[int]]) -> Experiment:
        """Each of the `sizes` becomes an option, and has its full and its quick default."""
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--out", type=Path, default=Path("results") / Path(script).stem, metavar="DIR")
        parser.add_argument("--quick", action="store_true", help="a small version, to see that it runs")
        for name, (full, _) in sizes.items():
            parser.add_argument(f"--{name}", type=int, nargs="+", metavar="N", help=f"by default {full}")
        options = parser.parse_args()
        chosen = {name: getattr(options, name) or defaults[options.quick] for name, defaults in sizes.items()}
        jb.use_all_cores()
        jb.use_compilation_cache()
        matplotlib.rcParams.update(STYLE)
        return Experiment(options.seed, options.out, options.quick, chosen)

    def key(self, *path: int) -> PRNGKeyArray:
        """An independent key for each `path`."""
        words = np.random.SeedSequence(self.seed, spawn_key=path).generate_state(2)
        return jax.random.wrap_key_data(words)

    def save_table(self, name: str, table: pd.DataFrame, *, show: bool = True) -> None:
        with jb.staged(self.out) as folder:
            jb.write_table(table, folder / f"{name}.csv")
        if show:
            brief = table.filter(regex="(?<!_low)(?<!_high)$")
            print(f"\n{name}.csv\n{brief.to_string(index=False, float_format='{:.5g}'.format)}")

    def save_figure(self, name: str, figure: Figure) -> None:
        with jb.staged(self.out) as folder:
            figure.savefig(folder / f"{name}.png")


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Go through `items`, with a line on standard error every few seconds."""
    start, shown = time.monotonic(), -np.inf
    for done, item in enumerate(items):
        if time.monotonic() - shown > 5:
            shown = time.monotonic()
            print(f"{label}: {done} of {len(items)} done, {shown - start:.0f} s", file=sys.stderr)
        yield item


def over_worlds(rows: pd.DataFrame, groups: list[str], measures: list[str], *, errors: bool = False) -> pd.DataFrame:
    """Each measure's mean in each group, with the `_low` and `_high` ends of a 95% bootstrap interval.

    With `errors`, also its standard error `_se`.
    """
    generator = np.random.default_rng(0)
    summaries = []
    for names, group in rows.groupby(groups, sort=False):
        summary = dict(zip(groups, names, strict=True), worlds=len(group))
        for measure in measures:
            values = group[measure].dropna().to_numpy(float)
            if len(values):
                low, high = np.quantile(generator.choice(values, (2000, len(values))).mean(axis=1), [0.025, 0.975])
                summary |= {measure: values.mean(), f"{measure}_low": low, f"{measure}_high": high}
                summary |= {f"{measure}_se": group[measure].sem()} if errors else {}
        summaries.append(summary)
    return pd.DataFrame(summaries)


def draw_band(axes: Axes, summary: pd.DataFrame, x: str, measure: str, label: str, **style: object) -> None:
    """A line through a summary from `over_worlds`, inside its intervals."""
    (line,) = axes.plot(summary[x], summary[measure], label=label, **{"marker": "o", "markersize": 3, **style})
    low, high = summary[f"{measure}_low"], summary[f"{measure}_high"]
    axes.fill_between(summary[x], low, high, color=line.get_color(), alpha=0.13, linewidth=0)


def reference_data(task: str, source: str) -> Path | None:
    """The folder of a real data set, or None after saying where its files come from."""
    folder = Path(os.environ.get("JBIRL_REFERENCE_DATA", "")) / task
    if "JBIRL_REFERENCE_DATA" in os.environ and folder.is_dir():
        return folder
    print(f"Skipped {task}: set JBIRL_REFERENCE_DATA to a folder that holds {task}/. {source}")
    return None


def cloned_policy(demos: jb.Demonstrations) -> Float[np.ndarray, "states actions"]:
    """Behaviour cloning: each state's most frequent actions, which at an unvisited state are all of them."""
    return np.asarray(jb.greedy_policy(np.where(demos.mdp.legal, demos.counts, -np.inf)))


def optimal_policy(mdp: jb.MDP, reward: Float[np.ndarray, " states"]) -> Float[np.ndarray, "states actions"]:
    return np.asarray(jb.greedy_policy(jb.solve(mdp, reward).q))


def recovery(draws: Float[np.ndarray, "draws states"], truth: Float[np.ndarray, " states"]) -> dict[str, float]:
    """Of rewards less their mean over the states, since no decision depends on that where episodes never end."""
    differences, true_differences = draws - draws.mean(axis=1, keepdims=True), truth - truth.mean()
    low, high = np.quantile(differences, [0.05, 0.95], axis=0)
    return {
        "error": np.sqrt(np.mean((differences.mean(axis=0) - true_differences) ** 2)),
        "coverage": np.mean((low < true_differences) & (true_differences < high)),
    }


def log_densities(function: Callable[[Array], Array], thetas: Float[np.ndarray, "n parameters"]) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(jax.vmap(function)(thetas.astype(float)))


def world_from_prior(
    key: PRNGKeyArray, model: jb.Problem, episodes: int, steps: int
) -> tuple[Float[np.ndarray, " parameters"], jb.Problem]:
    """θ drawn from the model's prior, and the model with its expert's demonstrations under that θ."""
    theta_key, demos_key = jax.random.split(key)
    theta = model.sample_prior(theta_key, 1).draws[0]
    demos = jb.simulate(demos_key, model.mdp, model.expert_policy(theta), episodes=episodes, steps=steps)
    return theta, model.with_demos(demos)
