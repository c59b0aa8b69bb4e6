"""How the posterior is drawn from, and when to stop."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, Literal

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.grouping import Group


@dataclasses.dataclass
class Sampling(Group, heading="Sampling"):
    sampler: Annotated[Literal["hmc", "nuts", "policywalk"], Option(help="hmc is by far the fastest.")] = "hmc"
    chains: Annotated[int | None, Option(help="By default, as many as suit the machine.")] = None
    ess: Annotated[float, Option(help="The bulk effective sample size that every parameter must reach.")] = 1000
    max_draws: Annotated[int | None, Option(help="Give up after this many draws a chain.")] = None
    max_seconds: Annotated[
        float | None, Option(help="Give up after sampling for this long. Reading and compiling do not count.")
    ] = None
    draw_memory: Annotated[float | None, Option(metavar="MB", help="Thin the stored draws to stay within this.")] = None
    seed: options.Seed = 0

    def __post_init__(self) -> None:
        if self.max_seconds is not None and not self.max_seconds > 0:
            raise jb.InputError(f"--max-seconds must be above 0, got {self.max_seconds:g}")

    def arguments(self) -> dict[str, Any]:
        """Of `jb.sample`."""
        limits = {"max_draws": self.max_draws, "max_seconds": self.max_seconds, "draw_memory_mb": self.draw_memory}
        return {"sampler": jb.SAMPLERS[self.sampler], "ess": self.ess, "chains": self.chains, **limits}
