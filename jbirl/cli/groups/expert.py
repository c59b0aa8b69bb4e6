"""How the one who is observed chooses."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.grouping import Group
from jbirl.cli.options import SETTING


@dataclasses.dataclass
class Expert(Group, heading="Expert"):
    expert: Annotated[
        str,
        Option(
            metavar="NAME|FILE.py:NAME",
            help="boltzmann plans with a hard maximum, and maxent with a soft one. q-learning and sarsa learn as they "
            "go. Or a jbirl.Agent of your own, whose parameters --prior sets.",
        ),
    ] = "boltzmann"
    alpha: Annotated[
        str | None, Option(metavar=SETTING, help="Rationality, by default 1. With a prior it is inferred.")
    ] = None
    lapse: Annotated[str | None, Option(metavar=SETTING, help="The share of choices made at random, by default 0.")] = (
        None
    )
    repeat: Annotated[
        str | None,
        Option(metavar=SETTING, help="A habit, added to the logit of the action that the episode took last."),
    ] = None

    def agent(self, **others: Any) -> jb.Agent:
        settings = {name: self.setting(name) for name in ("alpha", "lapse", "repeat")}
        return options.agent(self.expert, **options.given(settings), **others)


def require_no_settings(expert: jb.Agent) -> None:
    """Preferences say nothing of how an expert chooses."""
    settings = {"alpha": (expert.alpha, 1), "lapse": (expert.lapse, 0), "repeat": (expert.repeat, 0)}
    for name, (value, default) in settings.items():
        cause = f"--{name} is the demonstrator's, and there are no --demos"
        advice = "; the judge has --judge-alpha" * (name == "alpha")
        if isinstance(value, str) or (name == "repeat" and value != default):
            raise jb.InputError(cause + advice)
        if value != default:
            print(f"Note: {cause}, so it does not affect the fit{advice}")
