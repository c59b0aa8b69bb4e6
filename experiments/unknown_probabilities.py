"""Calibration with unknown probabilities, beside a fit that takes the counted ones for the truth.

Each world is a 3×3 grid whose probabilities and rewards are drawn from their priors. The plug-in estimate adds 1 to
each count, which is the best guess from the moves alone.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
from calibration import draw_ranks, few_draws, rank_of_first
from common import Experiment, progress
from matplotlib.figure import Figure

import jbirl as jb

WORLDS, EPISODES, STEPS = 100, 60, 5
GRID, EXPERT = jb.grid_world(3), jb.Boltzmann(4.0)
PAIR = np.unique(GRID.transitions[:2], axis=1, return_inverse=True)[1]
QUANTITIES = ("centre less corner", "spread of the rewards", "a probability")


def normalised(weights: np.ndarray) -> np.ndarray:
    return weights / np.bincount(PAIR, weights)[PAIR]


def rank_world(experiment: Experiment, number: int) -> list[dict[str, object]]:
    generator = np.random.default_rng([experiment.seed, number])
    reward, world = generator.normal(size=9), GRID.with_probabilities(normalised(generator.exponential(size=len(PAIR))))
    demos = jb.simulate(experiment.key(0, number), world, EXPERT.policy(world, reward), episodes=EPISODES, steps=STEPS)
    counted = normalised(1 + np.bincount(GRID.transition_of(*demos.steps[1:]), minlength=len(PAIR)))
    rows = []
    for name, mdp in {
        "inferred": dataclasses.replace(GRID, unknown=True),
        "plug-in": GRID.with_probabilities(counted),
    }.items():
        problem = jb.Problem(mdp, demos, expert=EXPERT)
        posterior = jb.sample(experiment.key(1, number), problem, allow_unconverged=True, progress=False)
        draws = few_draws(posterior)
        rewards = np.vstack([reward, draws[:, :9]])
        values = [
            rewards[:, 4] - rewards[:, 0],
            rewards.std(axis=1),
            np.append(world.transitions.probability[0], draws[:, 9:10]),
        ]
        # Choices cannot tell a constant that is added to every reward.
        centred = posterior.flat_draws[:, :9] - posterior.flat_draws[:, :9].mean(axis=1, keepdims=True)
        (low, high), truth = np.quantile(centred, [0.05, 0.95], axis=0), reward - reward.mean()
        row = {"case": name, "converged": posterior.converged, "coverage": np.mean((low < truth) & (truth < high))}
        row |= {"width": np.mean(high - low), "error": np.abs(centred.mean(axis=0) - truth).mean()}
        rows.append(row | dict(zip(QUANTITIES, map(rank_of_first, values), strict=True)))
    return rows


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    worlds = progress(range(2 if experiment.quick else WORLDS), "worlds")
    ranks = pd.DataFrame([row for number in worlds for row in rank_world(experiment, number)])
    figure, summary = Figure(figsize=(8, 3.4)), []
    for axes, (name, rows) in zip(figure.subplots(1, 2, sharey=True), ranks.groupby("case"), strict=True):
        row = draw_ranks(axes, name, rows, QUANTITIES[: 2 + (name == "inferred")])
        summary.append(row | rows[["width", "error"]].mean().to_dict())
    figure.supylabel("ECDF less uniform", fontsize="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    experiment.save_table("ranks", ranks, show=False)
    experiment.save_table("summary", pd.DataFrame(summary))
    experiment.save_figure("unknown_probabilities", figure)


if __name__ == "__main__":
    main()
