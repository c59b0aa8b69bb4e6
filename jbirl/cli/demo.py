"""`jbirl demo`: a small study, written as input files and fitted."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.fitting import FIGURES, fitted, set_up_jax

DEMO_INPUTS = ("transitions.csv", "demos.csv", "layout.csv", "rewards.csv")
TOWN_INPUTS = {"transitions": "network.csv", "features": "features.csv", "layout": "layout.csv", "demos": "trips.csv"}


def demo(
    example: Annotated[
        Literal["grid", "routes"], Option(help="A tutor in a random grid world, or drivers' trips through a town.")
    ] = "grid",
    size: Annotated[int, Option(min=3, max=32, help="The side of the grid, or the town's in junctions.")] = 8,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    out: options.Out = Path("jbirl-demo"),
) -> None:
    """Make a small study, write it as input files, and infer its reward."""
    set_up_jax()
    {"grid": _grid_demo, "routes": _routes_demo}[example](size, seed, overwrite, out)


def _routes_demo(size: int, seed: int, overwrite: bool, out: Path) -> None:
    folder = jb.RunFolder(out, overwrite=overwrite, extras=[*FIGURES, *TOWN_INPUTS.values()])
    town = jb.random_town(seed, size)
    mdp = jb.read_mdp(town.network, 1, layout=town.layout)
    trips, features = jb.read_demonstrations(town.trips, mdp, goal="last"), jb.read_features(town.features, mdp)
    problem = jb.Problem(mdp, trips, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    with fitted(problem, folder, seed) as (posterior, scratch):
        jb.save_figures(posterior, scratch, truth=town.truth)
        for name, table in zip(TOWN_INPUTS.values(), town, strict=False):
            jb.write_table(table, scratch / name)
        print(
            "The truth:", ", ".join(f"{name} {value:g}" for name, value in zip(features.names, town.truth, strict=True))
        )
    files = (f"--{option}={out / name}" for option, name in TOWN_INPUTS.items())
    command = ["jbirl", "fit", *files, "--goal=last", "--discount=1", "--expert=maxent", f"--prior={problem.prior}"]
    print(f"Open {out / 'world.png'} to see the flows. This fits the same files:\n  {shlex.join(command)}")


def _grid_demo(size: int, seed: int, overwrite: bool, out: Path) -> None:
    folder = jb.RunFolder(out, overwrite=overwrite, extras=[*FIGURES, *DEMO_INPUTS])
    world, problem = jb.demo_problem(seed, size)
    mdp = world.mdp
    tables = (
        jb.transitions_table(mdp),
        jb.demonstrations_table(problem.demos),
        jb.layout_table(mdp),
        jb.rewards_table(mdp, world.reward),
    )
    with fitted(problem, folder, seed) as (posterior, scratch):
        jb.save_figures(posterior, scratch, truth=world.reward)
        for name, table in zip(DEMO_INPUTS, tables, strict=True):
            jb.write_table(table, scratch / name)
        inferred, true = (jb.zero_one_loss(mdp, reward, problem.demos) for reward in (posterior.mean, world.reward))
        print(f"0-1 policy loss on the demonstrations: {inferred:.3f} (the true reward's is {true:.3f})")
    print(f"Open {out / 'world.png'} to see the world and what was inferred.")
