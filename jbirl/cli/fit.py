"""`jbirl fit` and `jbirl demo`: from demonstrations to a saved posterior."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

import jbirl as jb
from jbirl.cli import options

ROWS_SHOWN = 12
# A world needs a discount of its own, even where a prior takes its place.
UNUSED_DISCOUNT = 0.9
ANALYSES = ("evaluation.csv", "policy.csv", "risk.csv", "queries.csv", "report.html")
FIGURES = ("intervals.png", "world.png", "traces.png")
DEMO_INPUTS = ("transitions.csv", "demos.csv", "layout.csv", "rewards.csv")
TOWN_INPUTS = {"transitions": "network.csv", "features": "features.csv", "layout": "layout.csv", "demos": "trips.csv"}


def fit(
    demos: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="CSV of state, action (where seen), and optionally subject, task, episode, step, next_state, count.",
        ),
    ],
    discount: Annotated[str, Option(metavar="NUMBER|PRIOR", help="From 0 to 1. With a prior it is inferred.")],
    transitions: options.Transitions = None,
    gym: options.Gym = None,
    gym_option: options.GymOptions = None,
    horizon: options.Horizon = None,
    goal: Annotated[
        Literal["last"] | None, Option(help="Make a task of each state that an episode ends at, terminal in it.")
    ] = None,
    features: Annotated[
        Path | None,
        Option(metavar="FILE", help="CSV of state, optionally task, action and next_state, and a column a feature."),
    ] = None,
    layout: Annotated[
        Path | None, Option(metavar="FILE", help="CSV of state and row, column or x, y, for maps.")
    ] = None,
    reward_on: options.RewardOn = "occupying",
    expert: options.ExpertName = "boltzmann",
    alpha: Annotated[str, Option(metavar="NUMBER|PRIOR", help="Rationality. With a prior it is inferred.")] = "1",
    lapse: Annotated[str, Option(metavar="NUMBER|PRIOR", help="The share of choices made at random.")] = "0",
    prior: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PRIOR",
            help="normal:MEAN,SD, uniform:LOW,HIGH or beta:A,B,LOW,HIGH, for all parameters or for one. "
            "Repeatable. The default is normal:0,1, but --features needs a prior.",
        ),
    ] = None,
    sampler: Annotated[Literal["hmc", "nuts", "policywalk"], Option(help="hmc is by far the fastest.")] = "hmc",
    chains: Annotated[int | None, Option(help="By default, as many as suit the machine.")] = None,
    ess: Annotated[float, Option(help="The bulk effective sample size that every parameter must reach.")] = 1000,
    max_draws: Annotated[int | None, Option(help="Give up after this many draws a chain.")] = None,
    draw_memory: Annotated[
        float | None, Option(metavar="MB", help="Thin the stored draws to stay within this.")
    ] = None,
    seed: options.Seed = 0,
    resume: Annotated[bool, Option("--resume", help="Go on with, or extend, the run that --out holds.")] = False,
    overwrite: options.Overwrite = False,
    out: options.Out = Path("jbirl-fit"),
) -> None:
    """Infer the posterior over the reward behind demonstrations."""
    options.require_one_world(transitions, gym, gym_option)
    _set_up_jax()
    model = jb.EXPERTS[expert](options.number_or_prior(alpha, "--alpha"), options.number_or_prior(lapse, "--lapse"))
    priors = options.priors_by_name(prior)
    if features is not None and priors is None:
        raise jb.InputError("--features needs a --prior, such as normal:0,10, since only you know their scale")
    setting = options.number_or_prior(discount, "--discount")
    own = UNUSED_DISCOUNT if isinstance(setting, str) else setting
    mdp = options.gym_world(str(gym), own, gym_option).mdp if transitions is None else jb.read_mdp(transitions, own)
    mdp = mdp.with_horizon(horizon)
    if layout is not None:
        mdp = jb.read_layout(layout, mdp)
    problem = jb.Problem(
        mdp,
        jb.read_demonstrations(demos, mdp, goal=goal),
        prior=priors,
        expert=model,
        reward=None if features is None else jb.read_features(features, mdp),
        reward_on=reward_on,
        discount=setting,
    )
    figures = [name for name in FIGURES if name != "world.png" or problem.has_map]
    inputs = transitions, demos, features, layout
    folder = jb.RunFolder(out, resume=resume, overwrite=overwrite, extras=figures, inputs=inputs)
    settings = {"ess": ess, "chains": chains, "max_draws": max_draws, "draw_memory_mb": draw_memory}
    with _fitted(problem, folder, seed, sampler=jb.SAMPLERS[sampler], **settings) as (posterior, scratch):
        jb.save_figures(posterior, scratch)
        for message in jb.check_priors(posterior).messages() if posterior.converged else ():
            print(message)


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
    _set_up_jax()
    {"grid": _grid_demo, "routes": _routes_demo}[example](size, seed, overwrite, out)


def _routes_demo(size: int, seed: int, overwrite: bool, out: Path) -> None:
    folder = jb.RunFolder(out, overwrite=overwrite, extras=[*FIGURES, *TOWN_INPUTS.values()])
    town = jb.random_town(seed, size)
    mdp = jb.read_mdp(town.network, 1, layout=town.layout)
    trips, features = jb.read_demonstrations(town.trips, mdp, goal="last"), jb.read_features(town.features, mdp)
    problem = jb.Problem(mdp, trips, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    with _fitted(problem, folder, seed) as (posterior, scratch):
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
    with _fitted(problem, folder, seed) as (posterior, scratch):
        jb.save_figures(posterior, scratch, truth=world.reward)
        for name, table in zip(DEMO_INPUTS, tables, strict=True):
            jb.write_table(table, scratch / name)
        inferred, true = (jb.zero_one_loss(mdp, reward, problem.demos) for reward in (posterior.mean, world.reward))
        print(f"0-1 policy loss on the demonstrations: {inferred:.3f} (the true reward's is {true:.3f})")
    print(f"Open {out / 'world.png'} to see the world and what was inferred.")


def _set_up_jax() -> None:
    jb.use_all_cores()
    jb.use_compilation_cache()


@contextlib.contextmanager
def _fitted(
    problem: jb.Problem, folder: jb.RunFolder, seed: int, **settings: Any
) -> Iterator[tuple[jb.Posterior, Path]]:
    """Sample, yield the posterior and a folder for more of the run's files, save, and end on the verdict."""
    import jax
    import numpy as np

    for title, description in problem.describe().items():
        print(f"{title}: {description}", flush=True)
    try:
        posterior = jb.sample(
            jax.random.key(seed),
            problem,
            resume=folder.checkpoint,
            on_checkpoint=folder.write_checkpoint,
            allow_unconverged=True,
            **settings,
        )
    except jb.InputError as error:
        folder.close()
        if not folder.resumes_an_overwrite:
            raise
        raise jb.InputError(
            f"{error}. {folder.path / 'checkpoint.nc'} is from an unfinished fit; "
            "delete it to go on with the finished run beside it instead"
        ) from None
    except KeyboardInterrupt:
        typer.echo(
            "Interrupted. `jbirl fit` with the same options and --resume goes on from the last checkpoint.",
            err=True,
        )
        raise typer.Exit(options.INTERRUPTED) from None
    arguments = [argument for argument in sys.argv[1:] if argument not in ("--resume", "--overwrite")]
    posterior = dataclasses.replace(posterior, command=shlex.join(["jbirl", *arguments]))
    if posterior.converged:
        _print_posterior(posterior)
    with folder.writing(posterior) as scratch:
        yield posterior, scratch
        written = sorted(file.name for file in scratch.iterdir())
    print(f"Wrote {', '.join(written)} to {folder.path}")
    stale = [name for name in (*ANALYSES, *FIGURES) if name not in written and (folder.path / name).exists()]
    if stale and (folder.checkpoint is None or not np.array_equal(folder.checkpoint.draws, posterior.draws)):
        print(f"These are left from before, and do not describe the new draws: {', '.join(stale)}")
    if not posterior.converged:
        typer.echo(
            f"{options.why_unconverged(jb.NotConvergedError(posterior))}\nThe saved draws are marked as not converged.",
            err=True,
        )
        raise typer.Exit(options.NOT_CONVERGED)


def _print_posterior(posterior: jb.Posterior) -> None:
    print(posterior.verdict())
    table = posterior.summary()[["mean", "sd", "q05", "q95"]]
    if len(table) <= ROWS_SHOWN:
        print(table.reset_index().to_string(index=False, float_format="{:.4g}".format))
    for message in posterior.cautions():
        print(message)
    if posterior.require_problem().demos.n_decisions:
        print(jb.check_fit(posterior))
