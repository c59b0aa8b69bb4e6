"""`jbirl fit`: from evidence to a saved posterior."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.fitting import FIGURES, fitted, set_up_jax

# A world needs a discount of its own, even where a prior takes its place.
UNUSED_DISCOUNT = 0.9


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
    set_up_jax()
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
    with fitted(problem, folder, seed, sampler=jb.SAMPLERS[sampler], **settings) as (posterior, scratch):
        jb.save_figures(posterior, scratch)
        for message in jb.check_priors(posterior).messages() if posterior.converged else ():
            print(message)
