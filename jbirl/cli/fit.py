"""`jbirl fit`: from evidence to a saved posterior."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.fitting import INFERRED_WORLD, SKIPPED, fitted, set_up_jax

# A world needs a discount of its own, even where a prior takes its place.
UNUSED_DISCOUNT = 0.9
SETTING = "NUMBER|PRIOR"


class FitHelp(options.GroupedHelp):
    first_options: ClassVar[dict[str, str]] = {
        "discount": "World",
        "demos": "Evidence",
        "features": "Reward and prior",
        "expert": "Expert",
        "subjects": "Subjects",
        "sampler": "Sampling",
        "out": "Output",
    }


def fit(
    discount: Annotated[str, Option(metavar=SETTING, help="From 0 to 1. With a prior it is inferred.")],
    transitions: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Table of state, action, next_state, probability, or an edge list; optionally task. Without "
            "probabilities they are inferred. Without this file, the world is what the evidence shows.",
        ),
    ] = None,
    gym: options.Gym = None,
    gym_option: options.GymOptions = None,
    horizon: options.Horizon = None,
    goal: Annotated[
        Literal["last"] | None, Option(help="Make a task of each state that an episode ends at, terminal in it.")
    ] = None,
    offered: Annotated[
        Literal["seen", "all"] | None,
        Option(help="Without --transitions: whether a state offers only the actions seen there, or all of them."),
    ] = None,
    layout: Annotated[
        Path | None, Option(metavar="FILE", help="Table of state and row, column or x, y, for maps.")
    ] = None,
    demos: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Table of state, action (where seen), and optionally subject, task, episode, step, next_state, count.",
        ),
    ] = None,
    last_action: Annotated[
        Literal["ends", "cut"] | None,
        Option(
            help="Where probabilities are inferred: whether an action that an episode stops on ended it, or the "
            "log was cut off there."
        ),
    ] = None,
    preferences: Annotated[
        Path | None,
        Option(metavar="FILE", help="Table of better, worse, which name segments, and optionally tie, subject, count."),
    ] = None,
    segments: Annotated[
        Path | None, Option(metavar="FILE", help="The episodes that were judged, in the format of --demos.")
    ] = None,
    judge: Annotated[
        Literal["return", "regret"] | None, Option(help="What a segment is judged by. The default is its return.")
    ] = None,
    judge_alpha: Annotated[
        str | None, Option(metavar=SETTING, help="The judge's rationality, by default 1. With a prior it is inferred.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    skip_invalid: options.SkipInvalid = False,
    features: Annotated[
        Path | None,
        Option(metavar="FILE", help="Table of state, optionally task, action and next_state, and a column a feature."),
    ] = None,
    reward_on: options.RewardOn = "occupying",
    prior: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PRIOR",
            help="normal:MEAN,SD, uniform:LOW,HIGH or beta:A,B,LOW,HIGH, for all parameters or for one. "
            "NAME=NUMBER fixes any parameter. Repeatable. The default is normal:0,1, but --features needs a prior.",
        ),
    ] = None,
    expert: Annotated[
        str,
        Option(
            metavar="NAME|FILE.py:NAME",
            help="boltzmann plans with a hard maximum, and maxent with a soft one. Or a jbirl.Agent of your own, whose "
            "parameters --prior sets.",
        ),
    ] = "boltzmann",
    alpha: Annotated[
        str | None, Option(metavar=SETTING, help="Rationality, by default 1. With a prior it is inferred.")
    ] = None,
    lapse: Annotated[
        str | None, Option(metavar=SETTING, help="The share of choices made at random, by default 0.")
    ] = None,
    repeat: Annotated[
        str | None,
        Option(metavar=SETTING, help="A habit, added to the logit of the action that the episode took last."),
    ] = None,
    subjects: Annotated[
        Path | None, Option(metavar="FILE", help="Table of subject and a column a covariate, of numbers or text.")
    ] = None,
    factor: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A covariate whose numbers name groups. Repeatable.")
    ] = None,
    numeric: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A covariate whose numbers are amounts. Repeatable.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|none",
            help="A parameter that differs by subject. Repeatable. By default the reward's do; none pools them.",
        ),
    ] = None,
    population: Annotated[
        Literal["correlated", "independent"] | None,
        Option(help="How a subject's parameters go together. By default, correlated for up to 10."),
    ] = None,
    sampler: Annotated[Literal["hmc", "nuts", "policywalk"], Option(help="hmc is by far the fastest.")] = "hmc",
    chains: Annotated[int | None, Option(help="By default, as many as suit the machine.")] = None,
    ess: Annotated[float, Option(help="The bulk effective sample size that every parameter must reach.")] = 1000,
    max_draws: Annotated[int | None, Option(help="Give up after this many draws a chain.")] = None,
    draw_memory: Annotated[
        float | None, Option(metavar="MB", help="Thin the stored draws to stay within this.")
    ] = None,
    seed: options.Seed = 0,
    out: options.Out = Path("jbirl-fit"),
    figures: options.Figures = "png",
    resume: Annotated[bool, Option("--resume", help="Go on with, or extend, the run that --out holds.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Infer the posterior over the reward behind demonstrations or preferences.

    A table is a CSV file, which may be compressed, an .xlsx workbook or a Parquet file.
    """
    options.require_one_world(transitions, gym, gym_option, may_be_none=True)
    if demos is None and preferences is None and segments is None:
        raise jb.InputError("give the evidence with --demos FILE, or with --preferences FILE and --segments FILE")
    _require("--segments FILE", segments, preferences=preferences)
    _require("--preferences FILE", preferences, segments=segments, judge=judge, judge_alpha=judge_alpha)
    _require("--demos FILE", demos, last_action=last_action)
    _require("--subjects FILE", subjects, factor=factor or None, numeric=numeric or None)
    if offered is not None and (transitions or gym):
        raise jb.InputError("--offered is for a log alone; here the world says which actions are on offer")
    set_up_jax()
    texts = {"alpha": alpha, "lapse": lapse, "repeat": repeat}
    behaviour = {name: options.number_or_prior(text, f"--{name}") for name, text in texts.items() if text is not None}
    model: dict[str, Any] = {
        "expert": options.agent(expert).with_settings(**behaviour),
        "prior": options.priors_by_name(prior),
        "discount": options.number_or_prior(discount, "--discount"),
        "judge": judge,
        "judge_alpha": None if judge_alpha is None else options.number_or_prior(judge_alpha, "--judge-alpha"),
        "vary": vary or None,
        "population": population,
    }
    if demos is None:
        _require_no_expert(model["expert"])
    if features is not None and model["prior"] is None:
        raise jb.InputError("--features needs a --prior, such as normal:0,10, since only you know their scale")

    own = UNUSED_DISCOUNT if isinstance(model["discount"], str) else model["discount"]
    columns, tables = options.columns(column, encoding), {}
    reading: dict[str, Any] = {"goal": goal, "last_action": last_action, "columns": columns}
    reading |= {"skip_invalid": skip_invalid, "expert": model["expert"]}
    if transitions is None and gym is None:
        mdp, decisions, tables[INFERRED_WORLD] = jb.read_world_of_log(
            demos, own, segments=segments, horizon=horizon, offered=offered, **reading
        )
    else:
        mdp = (
            options.gym_world(str(gym), own, gym_option).mdp
            if transitions is None
            else jb.read_mdp(transitions, own, columns=columns)
        ).with_horizon(horizon)
        decisions = None if demos is None else jb.read_demonstrations(demos, mdp, **reading)
    if layout is not None:
        mdp = jb.read_layout(layout, mdp, columns=columns)
    if preferences is not None and segments is not None:
        if goal is not None and demos is None:
            # With no demonstrations to make the tasks, the segments do.
            mdp = dataclasses.replace(jb.Tasks.of(mdp).with_goals([]), by_goal=True)
        world = decisions.mdp if isinstance(decisions, jb.TaskDemonstrations) else mdp
        model["preferences"] = jb.read_preferences(
            preferences, segments, world, columns=columns, skip_invalid=skip_invalid
        )
    if skip_invalid:
        tables[SKIPPED] = options.skipped_rows((demos, decisions), (preferences, model.get("preferences")))
    if features is not None:
        model["reward"] = jb.read_features(features, mdp, columns=columns)
    if subjects is not None:
        model["covariates"] = jb.read_subjects(subjects, factor=factor, numeric=numeric, columns=columns)
    columns.require_used()
    given = {name: value for name, value in model.items() if value is not None}
    problem = jb.Problem(mdp, decisions, reward_on=reward_on, **given)

    extras = [*jb.RunFolder.extras_of(problem, figures), *tables]
    inputs = transitions, demos, preferences, segments, features, layout, subjects
    folder = jb.RunFolder(out, resume=resume, overwrite=overwrite, extras=extras, inputs=inputs)
    settings = {"ess": ess, "chains": chains, "max_draws": max_draws, "draw_memory_mb": draw_memory}
    with fitted(problem, folder, seed, sampler=jb.SAMPLERS[sampler], **settings) as (posterior, scratch):
        jb.save_figures(posterior, scratch, format=figures)
        for name, table in tables.items():
            jb.write_table(table, scratch / name)
        if INFERRED_WORLD in tables:
            print(f"The world came from the log. Check {out / INFERRED_WORLD}, mend it, and pass it as --transitions.")
        if len(tables.get(SKIPPED, ())):
            print(f"Rows skipped: {len(tables[SKIPPED]):,}. {out / SKIPPED} lists them with their causes.")


def _require_no_expert(expert: jb.Agent) -> None:
    """Preferences say nothing of how an expert chooses."""
    settings = {"alpha": (expert.alpha, 1), "lapse": (expert.lapse, 0), "repeat": (expert.repeat, 0)}
    for name, (value, default) in settings.items():
        cause = f"--{name} is the demonstrator's, and there are no --demos"
        advice = "; the judge has --judge-alpha" * (name == "alpha")
        if isinstance(value, str) or (name == "repeat" and value != default):
            raise jb.InputError(cause + advice)
        if value != default:
            print(f"Note: {cause}, so it does not affect the fit{advice}")


def _require(needed: str, value: Path | None, **dependants: Any) -> None:
    for name, given in dependants.items():
        if value is None and given not in (None, False):
            raise jb.InputError(f"--{name.replace('_', '-')} has no meaning without {needed}")
