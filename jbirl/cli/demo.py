"""`jbirl demo`: a small study, written as input files and fitted."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.fitting import fitted, set_up_jax

STUDY_INPUTS = ("transitions", "features", "demos", "subjects")
TOWN_INPUTS = {"transitions": "network.csv", "features": "features.csv", "layout": "layout.csv", "demos": "trips.csv"}

# For each option, the name of its file and its table.
Files = dict[str, tuple[str, Any]]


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
    (examples | {"learners": _learners_demo})[example](size, _Run(seed, overwrite, out, figures))


class _Run(NamedTuple):
    seed: int
    overwrite: bool
    out: Path
    figures: options.Figures

    @contextlib.contextmanager
    def fitted(self, problem: jb.Problem, tables: dict[str, Any], truth: Any) -> Iterator[jb.Posterior]:
        extras = [*jb.RunFolder.extras_of(problem, self.figures), *tables]
        folder = jb.RunFolder(self.out, overwrite=self.overwrite, extras=extras)
        with fitted(problem, folder, self.seed) as (posterior, scratch):
            jb.save_figures(posterior, scratch, truth=truth, format=self.figures)
            for name, table in tables.items():
                jb.write_table(table, scratch / name)
            yield posterior

    def of_study(
        self, problem: jb.Problem, files: Files, truth: dict[str, float], model: list[str], figure: str, shown: str = ""
    ) -> None:
        """Fit it, and say what the truth was and which command fits the same files."""
        with self.fitted(problem, dict(files.values()), [truth[name] for name in problem.parameters]) as posterior:
            print("The truth:", ", ".join(f"{name} {truth[name]:g}" for name in posterior.summary().index))
        inputs = (f"--{option}={self.out / name}" for option, (name, _) in files.items())
        command = shlex.join(["jbirl", "fit", *inputs, *model, f"--prior={problem.prior}"])
        path = self.out / f"{figure}.{self.figures}"
        print(f"Open {path} to see the {shown or figure}. This fits the same files:\n  {command}")


def _subjects_demo(size: int, run: _Run) -> None:
    study = jb.balloon_study(run.seed, size)
    mdp, covariates = jb.read_mdp(study.transitions, 1), jb.read_subjects(study.subjects)
    demos, features = jb.read_demonstrations(study.demos, mdp), jb.read_features(study.features, mdp)
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,2", expert=jb.MaxEnt(), covariates=covariates)
    print("Simulated subjects in two groups pump balloons for points, and bank them or burst the balloon.")
    run.of_study(problem, _files(study, STUDY_INPUTS), study.truth, ["--discount=1", "--expert=maxent"], "subjects")


def _learners_demo(size: int, run: _Run) -> None:
    study, learner = jb.bandit_study(run.seed, trials=10 * size), jb.QLearning(outcomes="points", reset="session")
    mdp, demos, _ = jb.read_world_of_log(study.demos, expert=learner)
    vary, within, covariates = ["points", "learning_rate"], "learning_rate:session", jb.read_subjects(study.subjects)
    population: dict[str, Any] = {"vary": vary, "population": "independent", "covariates": covariates}
    problem = jb.Problem(mdp, demos, prior="normal:0,5", expert=learner, within=within, **population)
    model = ["--expert=q-learning", "--outcome=points", "--reset=session", f"--within={within}"]
    model += [*(f"--vary={name}" for name in vary), "--population=independent"]
    print("Simulated subjects in two groups learn which of two arms pays more often, on a placebo and on a drug.")
    run.of_study(problem, _files(study, ("demos", "subjects")), study.truth, model, "subjects")


def _types_demo(size: int, run: _Run) -> None:
    study = jb.park_study(run.seed, size)
    mdp = jb.read_mdp(study.transitions, 0.8, layout=study.layout)
    demos, features = jb.read_demonstrations(study.demos, mdp), jb.read_features(study.features, mdp)
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,2", expert=jb.MaxEnt(), types=3)
    model = [f"--discount={mdp.discount}", "--expert=maxent", f"--types={problem.types}"]
    print("Simulated subjects each take a walk in a park. Some seek food, some shade, and some a crowd.")
    run.of_study(problem, _files(study, jb.ParkStudy._fields[:-1]), study.truth, model, "types")


def _routes_demo(size: int, run: _Run) -> None:
    town = jb.random_town(run.seed, size)
    mdp = jb.read_mdp(town.network, 1, layout=town.layout)
    trips, features = jb.read_demonstrations(town.trips, mdp, goal="last"), jb.read_features(town.features, mdp)
    problem = jb.Problem(mdp, trips, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    files = {option: (name, table) for (option, name), table in zip(TOWN_INPUTS.items(), town, strict=False)}
    truth, model = (
        dict(zip(features.names, town.truth, strict=True)),
        ["--goal=last", "--discount=1", "--expert=maxent"],
    )
    run.of_study(problem, files, truth, model, "world", "flows")


def _files(study: Any, inputs: Iterable[str]) -> Files:
    return {name: (f"{name}.csv", getattr(study, name)) for name in inputs}


def _grid_demo(size: int, run: _Run) -> None:
    world, problem = jb.demo_problem(run.seed, size)
    mdp = world.mdp
    tables = {
        "transitions.csv": jb.transitions_table(mdp),
        "demos.csv": jb.demonstrations_table(problem.demos),
        "layout.csv": jb.layout_table(mdp),
        "rewards.csv": jb.rewards_table(mdp, world.reward),
    }
    with run.fitted(problem, tables, world.reward) as posterior:
        if posterior.converged and jb.check_fit(posterior).misfits:
            print(
                "That misfit is real: the tutor takes the best action however small its lead, and the model does not."
            )
        inferred, true = (jb.zero_one_loss(mdp, reward, problem.demos) for reward in (posterior.mean, world.reward))
        print(f"0-1 policy loss on the demonstrations: {inferred:.3f} (the true reward's is {true:.3f})")
    print(f"Open {run.out / f'world.{run.figures}'} to see the world and what was inferred.")
