"""`jbirl compare`: which of several models predicts the observations best."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.analyse import load, run_file


def compare(
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="Folders of fits to the same observations.")],
    expert: options.OwnAgents = None,
    overwrite: options.Overwrite = False,
    out: options.Out = Path("jbirl-compare"),
) -> None:
    """Rank runs by how well they predict each decision or judgement when it is left out."""
    files = [run_file(Path(run)) for run in runs]
    folder = jb.OutputFolder(out, ["comparison.csv"], overwrite=overwrite, inputs=files)
    comparison = jb.compare([load(Path(run), expert) for run in runs], names=runs)
    print("elpd is the log probability of the left-out observations in nats, so higher is better.")
    print(comparison)
    with folder.writing() as scratch:
        jb.write_table(comparison.table, scratch / "comparison.csv")
    print(f"Wrote comparison.csv to {out}")
