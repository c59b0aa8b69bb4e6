"""`jbirl compare`: which of several models predicts the observations best."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.analyse import load, run_file


def compare(
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="Folders of fits to the same observations.")],
    by: Annotated[
        Literal["decision", "episode", "subject"] | None,
        Option(help="What is left out in turn. By default subjects, if the runs name them, or else decisions."),
    ] = None,
    expert: options.OwnAgents = None,
    overwrite: options.Overwrite = False,
    out: options.Out = Path("jbirl-compare"),
) -> None:
    """Rank runs by how well they predict each subject, episode or decision when it is left out."""
    files = [run_file(Path(run)) for run in runs]
    folder = jb.OutputFolder(out, ["comparison.csv"], overwrite=overwrite, inputs=files)
    comparison = jb.compare([load(Path(run), expert) for run in runs], names=runs, by=by)
    print("elpd is the log probability of the left-out observations in nats, so higher is better.")
    print(comparison)
    with folder.writing() as scratch:
        jb.write_table(comparison.table, scratch / "comparison.csv")
    print(f"Wrote comparison.csv to {out}")
