"""`jbirl demo`: a small study, written as input files and fitted."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.fitting import fitted, set_up_jax

DEMO_INPUTS = ("transitions.csv", "demos.csv", "layout.csv", "rewards.csv")
STUDY_INPUTS = ("transitions", "features", "demos", "subjects")
TOWN_INPUTS = {"transitions": "network.csv", "features": "features.csv", "layout": "layout.csv", "demos": "trips.csv"}


def demo(
    example: Annotated[
        Literal["grid", "routes", "subjects", "learners", "types"],
        Option(
            help="A tutor in a random grid world, trips through a town, two groups of subjects who take risks, "
            "two groups who learn on and off a drug, or walkers of three types."
        ),
    ] = "grid",
    size: Annotated[
        int,
        Option(
            min=3,
            max=32,
            help="The side of the grid, the town's in junctions, a balloon's most pumps, or tens of trials.",
        ),
    ] = 8,
    seed: options.Seed = 0,
    figures: options.Figures = "png",
    overwrite: options.Overwrite = False,
    out: options.Out = Path("jbirl-demo"),
) -> None:
    """Make a small study, write it as input files, and infer its reward."""
    set_up_jax()
    examples = {"grid": _grid_demo, "routes": _routes_demo, "subjects": _subjects_demo, "types": _types_demo}
    (examples | {"learners": _learners_demo})[example](size, seed, overwrite, out, figures)


def _subjects_demo(size: int, seed: int, overwrite: bool, out: Path, figures: options.Figures) -> None:
    study, files = jb.balloon_study(seed, size), {name: f"{name}.csv" for name in STUDY_INPUTS}
    mdp, covariates = jb.read_mdp(study.transitions, 1), jb.read_subjects(study.subjects)
    demos, features = jb.read_demonstrations(study.demos, mdp), jb.read_features(study.features, mdp)
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,2", expert=jb.MaxEnt(), covariates=covariates)
    folder = jb.RunFolder(out, overwrite=overwrite, extras=[*jb.RunFolder.extras_of(problem, figures), *files.values()])
    print("Simulated subjects in two groups pump balloons for points, and bank them or burst the balloon.")
    with fitted(problem, folder, seed) as (posterior, scratch):
        jb.save_figures(posterior, scratch, truth=[study.truth[name] for name in posterior.parameters], format=figures)
        for option, name in files.items():
            jb.write_table(getattr(study, option), scratch / name)
        print("The truth:", ", ".join(f"{name} {study.truth[name]:g}" for name in posterior.summary().index))
    inputs = (f"--{option}={out / name}" for option, name in files.items())
    command = ["jbirl", "fit", *inputs, "--discount=1", "--expert=maxent", f"--prior={problem.prior}"]
    print(f"Open {out / f'subjects.{figures}'} to see the subjects. This fits the same files:\n  {shlex.join(command)}")


def _learners_demo(size: int, seed: int, overwrite: bool, out: Path, figures: options.Figures) -> None:
    study, files = jb.bandit_study(seed, trials=10 * size), {name: f"{name}.csv" for name in ("demos", "subjects")}
    learner, vary, within = (
        jb.QLearning(outcomes="points", reset="session"),
        ["points", "learning_rate"],
        "learning_rate:session",
    )
    mdp, demos, _ = jb.read_world_of_log(study.demos, expert=learner)
    population: dict[str, Any] = {
        "vary": vary,
        "population": "independent",
        "covariates": jb.read_subjects(study.subjects),
    }
    problem = jb.Problem(mdp, demos, prior="normal:0,5", expert=learner, within=within, **population)
    folder = jb.RunFolder(out, overwrite=overwrite, extras=[*jb.RunFolder.extras_of(problem, figures), *files.values()])
    print("Simulated subjects in two groups learn which of two arms pays more often, on a placebo and on a drug.")
    with fitted(problem, folder, seed) as (posterior, scratch):
        jb.save_figures(posterior, scratch, truth=[study.truth[name] for name in posterior.parameters], format=figures)
        for option, name in files.items():
            jb.write_table(getattr(study, option), scratch / name)
        print("The truth:", ", ".join(f"{name} {study.truth[name]:g}" for name in posterior.summary().index))
    command = ["jbirl", "fit", *(f"--{option}={out / name}" for option, name in files.items()), "--expert=q-learning"]
    command += ["--outcome=points", f"--prior={problem.prior}", "--reset=session", f"--within={within}"]
    command += [*(f"--vary={name}" for name in vary), "--population=independent"]
    print(f"Open {out / f'subjects.{figures}'} to see the subjects. This fits the same files:\n  {shlex.join(command)}")


def _types_demo(size: int, seed: int, overwrite: bool, out: Path, figures: options.Figures) -> None:
    study, files = jb.park_study(seed, size), {name: f"{name}.csv" for name in jb.ParkStudy._fields[:-1]}
    mdp = jb.read_mdp(study.transitions, 0.8, layout=study.layout)
    demos, features = jb.read_demonstrations(study.demos, mdp), jb.read_features(study.features, mdp)
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,2", expert=jb.MaxEnt(), types=3)
    folder = jb.RunFolder(out, overwrite=overwrite, extras=[*jb.RunFolder.extras_of(problem, figures), *files.values()])
    print("Simulated subjects each take a walk in a park. Some seek food, some shade, and some a crowd.")
    with fitted(problem, folder, seed) as (posterior, scratch):
        jb.save_figures(posterior, scratch, truth=[study.truth[name] for name in posterior.parameters], format=figures)
        for option, name in files.items():
            jb.write_table(getattr(study, option), scratch / name)
        print("The truth:", ", ".join(f"{name} {value:g}" for name, value in study.truth.items()))
    inputs = (f"--{option}={out / name}" for option, name in files.items())
    model = f"--discount={mdp.discount}", "--expert=maxent", f"--prior={problem.prior}", f"--types={problem.types}"
    command = shlex.join(["jbirl", "fit", *inputs, *model])
    print(f"Open {out / f'types.{figures}'} to see the types. This fits the same files:\n  {command}")


def _routes_demo(size: int, seed: int, overwrite: bool, out: Path, figures: options.Figures) -> None:
    town = jb.random_town(seed, size)
    mdp = jb.read_mdp(town.network, 1, layout=town.layout)
    trips, features = jb.read_demonstrations(town.trips, mdp, goal="last"), jb.read_features(town.features, mdp)
    problem = jb.Problem(mdp, trips, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    folder = jb.RunFolder(
        out, overwrite=overwrite, extras=[*jb.RunFolder.extras_of(problem, figures), *TOWN_INPUTS.values()]
    )
    with fitted(problem, folder, seed) as (posterior, scratch):
        jb.save_figures(posterior, scratch, truth=town.truth, format=figures)
        for name, table in zip(TOWN_INPUTS.values(), town, strict=False):
            jb.write_table(table, scratch / name)
        print(
            "The truth:", ", ".join(f"{name} {value:g}" for name, value in zip(features.names, town.truth, strict=True))
        )
    files = (f"--{option}={out / name}" for option, name in TOWN_INPUTS.items())
    command = ["jbirl", "fit", *files, "--goal=last", "--discount=1", "--expert=maxent", f"--prior={problem.prior}"]
    print(f"Open {out / f'world.{figures}'} to see the flows. This fits the same files:\n  {shlex.join(command)}")


def _grid_demo(size: int, seed: int, overwrite: bool, out: Path, figures: options.Figures) -> None:
    world, problem = jb.demo_problem(seed, size)
    folder = jb.RunFolder(out, overwrite=overwrite, extras=[*jb.RunFolder.extras_of(problem, figures), *DEMO_INPUTS])
    mdp = world.mdp
    tables = (
        jb.transitions_table(mdp),
        jb.demonstrations_table(problem.demos),
        jb.layout_table(mdp),
        jb.rewards_table(mdp, world.reward),
    )
    with fitted(problem, folder, seed) as (posterior, scratch):
        jb.save_figures(posterior, scratch, truth=world.reward, format=figures)
        for name, table in zip(DEMO_INPUTS, tables, strict=True):
            jb.write_table(table, scratch / name)
        if posterior.converged and jb.check_fit(posterior).misfits:
            print(
                "That misfit is real: the tutor takes the best action however small its lead, and the model does not."
            )
        inferred, true = (jb.zero_one_loss(mdp, reward, problem.demos) for reward in (posterior.mean, world.reward))
        print(f"0-1 policy loss on the demonstrations: {inferred:.3f} (the true reward's is {true:.3f})")
    print(f"Open {out / f'world.{figures}'} to see the world and what was inferred.")
