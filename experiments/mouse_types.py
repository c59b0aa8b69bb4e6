"""Mice in a labyrinth: how well one reward, a cost of turning back, and switching types predict held-out episodes.

Each model is taken at its posterior's mode. With types, a decision is predicted from those before it in its episode.
JBIRL_REFERENCE_DATA names a folder with mouse/ in it.
"""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import pandas as pd
from common import Experiment, reference_data
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from real_data import MOUSE_SOURCE, labyrinth_positions

import jbirl as jb

DISCOUNT, PRIOR, PSEUDOCOUNT = 0.95, "normal:0,1", 0.5


def turning_back(transitions: pd.DataFrame) -> pd.DataFrame:
    """A feature of each move, which is 1 where it leads to the state before."""
    moves = transitions[["state", "action"]].assign(back=0)
    return pd.concat([moves, moves.assign(back=1, previous_state=transitions["next_state"].astype("Int64"))])


def counting_bits(transitions: pd.DataFrame, fitted: pd.DataFrame, held_out: pd.DataFrame, keys: list[str]) -> float:
    """From the fitted counts of each action, given the `keys`."""
    fitted, held_out = (
        log.dropna(subset="action").assign(previous=lambda log: log.groupby("episode")["state"].shift(fill_value=-1))
        for log in (fitted, held_out)
    )
    taken, visits = (
        fitted.groupby(names).size().reindex(held_out.set_index(names).index, fill_value=0).to_numpy()
        for names in ([*keys, "action"], keys)
    )
    options = transitions.groupby("state")["action"].nunique()[held_out["state"]].to_numpy()
    return float(np.log2((taken + PSEUDOCOUNT) / (visits + PSEUDOCOUNT * options)).mean())


def draw_types(estimate: jb.PointEstimate, nodes: int) -> Figure:
    count, values = estimate.problem.types or 1, estimate.as_dict()
    positions, children = labyrinth_positions(nodes), np.arange(1, nodes)
    corridors = np.stack([positions[children], positions[(children - 1) // 2]], axis=1)
    rewards = np.array([[values[f"{node}[{k + 1}]"] for node in range(nodes)] for k in range(count)])
    rewards -= rewards.mean(axis=1, keepdims=True)
    figure, limit = Figure(figsize=(4.2 * count + 0.8, 4.4)), np.abs(rewards).max()
    for k, (axes, reward) in enumerate(zip(figure.subplots(1, count), rewards, strict=True), 1):
        axes.add_collection(LineCollection(corridors, color="0.7", zorder=0))
        colours = {"cmap": "RdBu", "vmin": -limit, "vmax": limit, "edgecolor": "0.3", "linewidth": 0.4}
        dots = axes.scatter(*positions.T, c=reward, s=80, **colours)
        lasts = 1 / (1 - values[f"switch[{k},{k}]"])
        axes.set(
            title=f"Type {k}: turning back {values[f'back[{k}]']:+.2f}; lasts {lasts:.0f} decisions", aspect="equal"
        )
        axes.set_axis_off()
    figure.colorbar(dots, ax=figure.axes, label="reward less its mean over nodes")
    return figure


def compare(experiment: Experiment, folder: Path) -> None:
    transitions, fitted, held_out = (
        pd.read_csv(folder / f"{name}.csv") for name in ("transitions", "demos", "heldout")
    )
    if experiment.quick:
        fitted = fitted[fitted["episode"] <= 10]
    mdp = jb.read_mdp(transitions, DISCOUNT)
    demos, scored = (jb.read_demonstrations(log, mdp) for log in (fitted, held_out))
    history = {"reward": jb.read_features(turning_back(transitions), mdp), "per_state": PRIOR}
    models = {"one reward": {}, "with a cost of turning back": history}
    for count in experiment.sizes["types"]:
        models[f"with that and {count} switching types"] = history | {"types": count, "type_by": "decision"}

    bits = {
        "counting by state": counting_bits(transitions, fitted, held_out, ["state"]),
        "counting by previous state and state": counting_bits(transitions, fitted, held_out, ["previous", "state"]),
    }
    for name, model in models.items():
        estimate = jb.map_estimate(jb.Problem(mdp, demos, expert=jb.MaxEnt(), prior=PRIOR, **model))
        nats = jb.Problem(mdp, scored, expert=jb.MaxEnt(), prior=PRIOR, **model).log_likelihood(estimate.theta)
        bits[name] = nats / (scored.n_decisions * math.log(2))
        print(f"{name}: {bits[name]:.4f} bits a decision", flush=True)
        if "types" in model:
            experiment.save_figure(f"{model['types']}_types", draw_types(estimate, mdp.n_states))
    experiment.save_table("held_out", pd.DataFrame(bits.items(), columns=["predictor", "bits"]))


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__, types=([2, 3], []))
    if folder := reference_data("mouse", MOUSE_SOURCE):
        compare(experiment, folder)


if __name__ == "__main__":
    main()
