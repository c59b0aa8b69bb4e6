"""Options that several commands share, and what they stand for."""

from __future__ import annotations

import ast
import runpy
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import jbirl as jb

BAD_INPUT, NOT_CONVERGED, INTERRUPTED = 2, 3, 130
SETTING = "NUMBER|PRIOR"

Transitions = Annotated[
    Path | None,
    Option(metavar="FILE", help="Table of state, action, next_state, probability, or an edge list; optionally task."),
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
OwnAgents = Annotated[
    list[str] | None,
    Option("--expert", metavar="FILE.py:NAME", help="The agent of a run that was fitted with one of your own."),
]
Column = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="NAME=THEIRS",
        help="Read a column under another name, in every file that has it. state=x,y joins two, and count= ignores "
        "one. Repeatable.",
    ),
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of text files that are not UTF-8, such as cp1252.")]
SkipInvalid = Annotated[
    bool,
    Option(
        "--skip-invalid",
        help="Drop the rows of the evidence that would be refused, and list them in a file.",
    ),
]
Figures = Annotated[Literal["png", "svg", "pdf"], Option(help="The format of the figures.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write into.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")]
Overwrite = Annotated[
    bool,
    Option(
        "--overwrite", help="Replace an earlier run, and files that jbirl did not write or that were changed since."
    ),
]


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def columns(texts: list[str] | None, encoding: str | None) -> jb.Columns:
    """To give every reader. Once all files are read, `require_used` refuses a column that none has."""
    pairs = []
    for text in texts or []:
        name, equals, theirs = text.partition("=")
        if not (name.strip() and equals):
            raise jb.InputError(f"--column {text!r}: expected NAME=THEIRS, such as task=maze, state=x,y or count=")
        pairs.append((name, theirs))
    return jb.Columns(pairs, encoding=encoding)


def skipped_rows(*evidence: tuple[Path | None, Any]) -> Any:
    """One table of what was skipped in each file. Its `file` is named where there are several."""
    import pandas as pd

    tables = {str(file): read.skipped for file, read in evidence if file is not None}
    if len(tables) == 1:
        return tables.popitem()[1]
    return pd.concat(tables, names=["file"]).reset_index("file").reset_index(drop=True)


def require_one_world(
    transitions: Path | None, gym: str | None, gym_options: list[str] | None, *, may_be_none: bool = False
) -> None:
    if (transitions is None) == (gym is None) and not (may_be_none and gym is None):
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


def agent(text: str, **settings: Any) -> jb.Agent:
    """A built-in one, or from FILE.py:NAME a class or an instance. That file is run."""
    if text in jb.EXPERTS:
        return jb.EXPERTS[text](**settings)
    file, _, name = text.rpartition(":")
    if not file.endswith(".py"):
        raise jb.InputError(f"--expert takes {', '.join(jb.EXPERTS)} or FILE.py:NAME, got {text!r}")
    if not Path(file).is_file():
        raise jb.InputError(f"--expert {text}: there is no file {file}")
    sys.path.insert(0, str(Path(file).resolve().parent))
    members = runpy.run_path(file, run_name=Path(file).stem)
    agents = {
        key: one for key, one in members.items() if issubclass(one if isinstance(one, type) else type(one), jb.Agent)
    }
    if name not in agents:
        raise jb.InputError(
            f"--expert {text}: {file} has no jbirl.Agent of that name (it has {', '.join(agents) or 'none'})"
        )
    return (agents[name]() if isinstance(agents[name], type) else agents[name]).with_settings(**settings)


def number_or_prior(text: str, option: str) -> float | str:
    if ":" in text:
        return text
    try:
        return float(text)
    except ValueError:
        raise jb.InputError(f"{option} takes a number or a prior such as uniform:0,1, got {text!r}") from None


def priors_by_name(texts: list[str] | None) -> dict[str | None, float | str] | None:
    """From `PRIOR` and `NAME=PRIOR`. The prior of all unnamed parameters has the key None."""
    priors: dict[str | None, float | str] = {}
    for text in texts or []:
        label, equals, prior = text.rpartition("=")
        name = label.strip() if equals else None
        if name in priors:
            raise jb.InputError(f"--prior is given twice for {'all parameters' if name is None else repr(name)}")
        priors[name] = prior if prior.strip()[:1].isalpha() else number_or_prior(prior, "--prior")
    return priors or None


def why_unconverged(error: jb.NotConvergedError) -> str:
    more = "and more --max-seconds" if "--max-seconds" in (error.posterior.command or "") else "--max-draws {}"
    return f"{error.posterior.verdict()} {error.advice(f'repeat the `jbirl fit` command with --resume {more}')}"
