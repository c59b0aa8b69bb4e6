"""Two real data sets: bus engine replacements in Madison, and mice in a labyrinth.

The buses are from Rust (1987). The mice were recorded by Rosenberg, Zhang, Perona and Meister (2021), and cut into
episodes by Ke et al. (2025). JBIRL_REFERENCE_DATA names a folder with bus/raw/ and mouse/ in it.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from common import Experiment, reference_data
from jaxtyping import Float, Int
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

import jbirl as jb

BUS_SOURCE = "Its raw/a530875.asc is in data/original_data of github.com/OpenSourceEconomics/zurcher-data."
MOUSE_SOURCE = (
    "Its transitions.csv, demos.csv and heldout.csv (every fifth episode) are made from trans_probs.npy and "
    "emissions500new.npy in labyrinth/data of github.com/BRAINML-GT/SWIRL; see docs/experiments.md."
)
MILEAGE_STATES, MILES_A_STATE = 90, 5000
HEADER, NUMBERS_A_BUS, REPLACEMENT_ODOMETERS = 11, 128, [5, 8]
PUBLISHED = {"replacement_cost": 10.0750, "mileage_cost": 2.2930}


def read_buses(file: Path) -> tuple[Int[np.ndarray, "buses months"], Int[np.ndarray, "buses months"]]:
    """Each bus's mileage state in each month, and whether its engine was replaced before the next reading."""
    buses = np.loadtxt(file).reshape(-1, NUMBERS_A_BUS)
    odometer, replacements = buses[:, HEADER:], buses[:, None, REPLACEMENT_ODOMETERS]
    engine_start = np.where(odometer[..., None] >= replacements, replacements, 0).max(axis=-1)
    state = np.maximum(np.ceil((odometer - engine_start) / MILES_A_STATE) - 1, 0).astype(int)
    return state, (np.diff(engine_start, append=engine_start[:, -1:]) > 0).astype(int)


def bus_problem(state: Int[np.ndarray, "buses months"], replaced: Int[np.ndarray, "buses months"]) -> jb.Problem:
    rises = np.bincount(np.where(replaced[:, :-1], state[:, 1:] + 1, np.diff(state)).ravel())
    mileage = np.arange(MILEAGE_STATES)
    probabilities = np.zeros((MILEAGE_STATES, 2, MILEAGE_STATES))
    for rise, share in enumerate(rises / rises.sum()):
        probabilities[mileage, 0, np.minimum(mileage + rise, MILEAGE_STATES - 1)] += share
        probabilities[:, 1, rise] = share
    mdp = jb.MDP.from_dense(probabilities, 0.9999, actions=["keep", "replace"])
    features = np.zeros((MILEAGE_STATES, 2, 2))
    features[:, 1, 0], features[:, 0, 1] = -1, -0.001 * mileage
    # A bus's first month has no transition into it, and Rust leaves it out.
    demos = jb.Demonstrations.from_positions(mdp, state[:, 1:].ravel(), replaced[:, 1:].ravel())
    return jb.Problem(mdp, demos, reward=jb.Features(features, PUBLISHED), prior="uniform:0,30", expert=jb.MaxEnt())


def buses(experiment: Experiment, folder: Path) -> None:
    problem = bus_problem(*read_buses(folder / "raw" / "a530875.asc"))
    posterior = jb.sample(experiment.key(0), problem, ess=400 if experiment.quick else 4000)
    estimate = jb.maximum_likelihood(problem)
    table = posterior.summary().assign(maximum_likelihood=estimate.theta, published=PUBLISHED.values())
    experiment.save_table("bus_posterior", table.reset_index())

    some = posterior.flat_draws[:: len(posterior.flat_draws) // 400]
    rates = np.array([problem.expert_policy(theta)[:, 1] for theta in some])
    counts, bands = problem.demos.counts, np.arange(MILEAGE_STATES) // 10
    months, seen, fitted = (np.bincount(bands, x) for x in (counts.sum(1), counts[:, 1], counts.sum(1) * rates.mean(0)))
    middle = (np.arange(len(months)) + 0.5) * 10 * MILES_A_STATE / 1000
    by_band = pd.DataFrame({"thousand_miles": middle, "months": months, "observed": seen, "fitted": fitted})
    by_band = by_band[months > 0]
    experiment.save_table("bus_replacements", by_band)

    figure = Figure(figsize=(9, 3.6))
    joint, hazard = figure.subplots(1, 2)
    joint.scatter(*posterior.flat_draws.T, s=3, alpha=0.2, linewidth=0, label="posterior draws")
    joint.scatter(*PUBLISHED.values(), marker="x", color="tab:red", label="Rust's estimate")
    joint.set(xlabel="replacement cost", ylabel="mileage cost")
    miles = (np.arange(MILEAGE_STATES) + 0.5) * MILES_A_STATE / 1000
    hazard.plot(miles, rates.mean(axis=0), label="fitted, with its 90% interval")
    hazard.fill_between(miles, *np.quantile(rates, [0.05, 0.95], axis=0), alpha=0.2)
    rate = by_band["observed"] / by_band["months"]
    error = np.sqrt(rate * (1 - rate) / by_band["months"])
    hazard.errorbar(
        by_band["thousand_miles"], rate, error, fmt="ko", markersize=3, label="observed, ± 1 standard error"
    )
    hazard.set(xlabel="thousand miles since replacement", ylabel="replacements a month")
    joint.legend()
    hazard.legend(loc="upper left")
    experiment.save_figure("bus", figure)


def labyrinth_positions(nodes: int) -> Float[np.ndarray, "nodes 2"]:
    """An H-tree: node n has the children 2n + 1 and 2n + 2, and corridors halve at every second junction."""
    positions = np.zeros((nodes, 2))
    for node in range(1, nodes):
        depth = (node + 1).bit_length() - 2
        positions[node] = positions[(node - 1) // 2]
        positions[node, depth % 2] += (-1) ** node / 2 ** (depth // 2)
    return positions


def mice(experiment: Experiment, folder: Path) -> None:
    mdp = jb.read_mdp(folder / "transitions.csv", 0.95)
    problem = jb.Problem(mdp, jb.read_demonstrations(folder / "demos.csv", mdp), expert=jb.MaxEnt())
    posterior = jb.sample(experiment.key(1), problem, chains=8 if experiment.quick else None)
    scores = jb.evaluate(posterior, jb.read_demonstrations(folder / "heldout.csv", mdp))
    experiment.save_table("mouse_posterior", posterior.summary().reset_index(), show=False)
    experiment.save_table("mouse_held_out", pd.DataFrame(scores.items(), columns=["metric", "value"]))

    positions, children = labyrinth_positions(mdp.n_states), np.arange(1, mdp.n_states)
    corridors = np.stack([positions[children], positions[(children - 1) // 2]], axis=1)
    differences = posterior.flat_draws - posterior.flat_draws.mean(axis=1, keepdims=True)
    limit = np.abs(differences.mean(axis=0)).max()
    panels = {
        "Reward less its mean over nodes": (differences.mean(axis=0), {"cmap": "RdBu", "vmin": -limit, "vmax": limit}),
        "Its posterior sd": (differences.std(axis=0), {"cmap": "Purples", "vmin": 0}),
    }
    figure = Figure(figsize=(10, 4.3))
    for axes, (title, (values, colours)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.add_collection(LineCollection(corridors, color="0.7", zorder=0))
        figure.colorbar(axes.scatter(*positions.T, c=values, s=90, edgecolor="0.3", linewidth=0.4, **colours))
        axes.annotate("entry", (0, 0), (0, 7), textcoords="offset points", ha="center", fontsize=8)
        axes.set(title=title, aspect="equal")
        axes.set_axis_off()
    experiment.save_figure("mouse", figure)


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    for task, source, study in (("bus", BUS_SOURCE, buses), ("mouse", MOUSE_SOURCE, mice)):
        if folder := reference_data(task, source):
            study(experiment, folder)


if __name__ == "__main__":
    main()
