"""`jbirl fit`: from evidence to a saved posterior."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.fitting import fitted, set_up_jax
from jbirl.cli.grouping import in_groups
from jbirl.cli.groups.sampling import Sampling
from jbirl.cli.study import ModelOptions


@in_groups
def fit(
    model: ModelOptions,
    sampling: Sampling,
    out: options.Out = Path("jbirl-fit"),
    figures: options.Figures = "png",
    resume: Annotated[bool, Option("--resume", help="Go on with, or extend, the run that --out holds.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Infer the posterior over the reward behind demonstrations or preferences.

    A table is a CSV file, which may be compressed, an .xlsx workbook or a Parquet file.
    """
    set_up_jax()
    study = model.read()
    extras = [*jb.RunFolder.extras_of(study.problem, figures), *study.tables]
    folder = jb.RunFolder(out, resume=resume, overwrite=overwrite, extras=extras, inputs=study.inputs)
    with fitted(study.problem, folder, sampling.seed, **sampling.arguments()) as (posterior, scratch):
        jb.save_figures(posterior, scratch, format=figures)
        study.write_tables(scratch, out)
