"""`jbirl estimate`: the maximum of the likelihood, for checking a model against a paper."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.analyse import print_table
from jbirl.cli.grouping import in_groups
from jbirl.cli.study import ModelOptions

ROWS_SHOWN = 30
# Without `--map` a prior only says where the search starts, and how far it may go.
WIDE_PRIOR = "normal:0,10"


@in_groups
def estimate(
    model: ModelOptions,
    map: Annotated[bool, Option("--map", help="Maximise the likelihood times the prior.")] = False,
    out: options.Out = Path("jbirl-estimate"),
    overwrite: options.Overwrite = False,
) -> None:
    """Find the maximum-likelihood estimate, with its standard errors, AIC and BIC. Subjects are pooled."""
    subjects, has_types = model.subjects, model.variation.types is not None
    if not has_types and (subjects.subjects or subjects.population or (subjects.vary or ["none"]) != ["none"]):
        raise jb.InputError(
            "a population has no useful point estimate, since its density grows without bound as an sd goes to 0; "
            "use `jbirl fit`, or leave out --vary, --population and --subjects to pool the subjects"
        )
    jb.use_compilation_cache()
    if not map and None not in (options.priors_by_name(model.reward.prior) or {}):
        model.reward.prior = [WIDE_PRIOR, *(model.reward.prior or ())]
    study = model.read() if has_types else model.read(vary="none")
    folder = jb.OutputFolder(out, ["estimate.csv", *study.tables], overwrite=overwrite, inputs=study.inputs)
    if (count := len(study.problem.subjects)) > 1 and not has_types:
        print(f"The {count:,} subjects are pooled, so the standard errors do not allow for how they differ.")
    found = (jb.map_estimate if map else jb.maximum_likelihood)(study.problem)
    table = found.summary().rename(columns={"standard_error": "se"})
    print_table(table.head(ROWS_SHOWN))
    print(f"log likelihood: {found.log_likelihood:.4f}\nAIC: {found.aic:.4f}\nBIC: {found.bic:.4f}")
    print(f"Those count {found.n_free:,} free parameters and {found.n_observations:,} observations.", *found.cautions())
    with folder.writing() as scratch:
        jb.write_table(table, scratch / "estimate.csv")
        study.write_tables(scratch, out)
    print(f"Wrote estimate.csv to {folder.path}")
    if not found.converged:
        raise typer.Exit(options.NOT_CONVERGED)
