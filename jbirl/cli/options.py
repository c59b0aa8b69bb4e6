"""Options that several commands share, and what they stand for."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import jbirl as jb

BAD_INPUT, NOT_CONVERGED, INTERRUPTED = 2, 3, 130

Transitions = Annotated[
    Path | None,
    Option(metavar="FILE", help="CSV of state, action, next_state, probability, or an edge list; optionally task."),
]
Task = Annotated[str | None, Option(metavar="NAME", help="One of the tasks.")]
Gym = Annotated[str | None, Option(metavar="ID", help="A Gymnasium environment, in place of --transitions.")]
GymOptions = Annotated[
    list[str] | None,
    Option("--gym-option", metavar="KEY=VALUE", help="An argument of the environment. Repeatable."),
]
Discount = Annotated[float, Option(help="From 0 to 1. At 1, episodes must end.")]
Horizon = Annotated[
    int | None, Option(metavar="H", help="The most decisions in an episode. The policy depends on the time left.")
]
RewardOn = Annotated[Literal["occupying", "arrival"], Option(help="When a reward on states is paid.")]
ExpertName = Annotated[
    Literal["boltzmann", "maxent"], Option(help="Whether the expert plans with a hard or a soft maximum.")
]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write into.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")]
Overwrite = Annotated[
    bool,
    Option(
        "--overwrite", help="Replace an earlier run, and files that jbirl did not write or that were changed since."
    ),
]


def require_one_world(transitions: Path | None, gym: str | None, gym_options: list[str] | None) -> None:
    if (transitions is None) == (gym is None):
        raise jb.InputError("give the world with either --transitions FILE or --gym ID")
    if gym_options and gym is None:
        raise jb.InputError("--gym-option goes with --gym")


def gym_world(name: str, discount: float, options: list[str] | None) -> jb.GymWorld:
    arguments = {}
    for option in options or []:
        key, equals, text = option.partition("=")
        if not (key and equals):
            raise jb.InputError(f"--gym-option {option!r}: expected KEY=VALUE")
        arguments[key.strip()] = _literal(text.strip())
    return jb.gym_world(name, discount, **arguments)


def _literal(text: str) -> Any:
    """A Python value if the text is one. `false` counts too, since as a string it would mean true."""
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text


def number_or_prior(text: str, option: str) -> float | str:
    if ":" in text:
        return text
    try:
        return float(text)
    except ValueError:
        raise jb.InputError(f"{option} takes a number or a prior such as uniform:0,1, got {text!r}") from None


def priors_by_name(texts: list[str] | None) -> dict[str | None, str] | None:
    """From `PRIOR` and `NAME=PRIOR`. The prior of all unnamed parameters has the key None."""
    priors: dict[str | None, str] = {}
    for text in texts or []:
        label, equals, prior = text.rpartition("=")
        name = label.strip() if equals else None
        if name in priors:
            raise jb.InputError(f"--prior is given twice for {'all parameters' if name is None else repr(name)}")
        priors[name] = prior
    return priors or None


def why_unconverged(error: jb.NotConvergedError) -> str:
    return f"{error.posterior.verdict()} {error.advice('repeat the `jbirl fit` command with --resume --max-draws {}')}"
