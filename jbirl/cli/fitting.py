"""What `fit` and `demo` share: sampling, saving, and the verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import jbirl as jb
from jbirl.cli import options

ROWS_SHOWN = 12
ANALYSES = (
    "evaluation.csv",
    "evaluation_by_subject.csv",
    "policy.csv",
    "risk.csv",
    "queries.csv",
    "report.html",
    "simulated.csv",
)
INFERRED_WORLD, SKIPPED = "inferred_world.csv", "skipped.csv"
FIGURES = [
    f"{name}.{kind}"
    for name in ("intervals", "world", "traces", "subjects", "types", "drift")
    for kind in ("png", "svg", "pdf")
]


def set_up_jax() -> None:
    jb.use_all_cores()
    jb.use_compilation_cache()


@contextlib.contextmanager
def fitted(
    problem: jb.Problem, folder: jb.RunFolder, seed: int, **settings: Any
) -> Iterator[tuple[jb.Posterior, Path]]:
    """Sample, yield the posterior and a folder for more of the run's files, save, and end on the verdict."""
    import jax
    import numpy as np

    for title, description in problem.describe().items():
        print(f"{title}: {description}", flush=True)
    try:
        posterior = jb.sample(
            jax.random.key(seed),
            problem,
            resume=folder.checkpoint,
            on_checkpoint=folder.write_checkpoint,
            allow_unconverged=True,
            **settings,
        )
    except jb.InputError as error:
        folder.close()
        if not folder.resumes_an_overwrite:
            raise
        raise jb.InputError(
            f"{error}. {folder.path / 'checkpoint.nc'} is from an unfinished fit; "
            "delete it to go on with the finished run beside it instead"
        ) from None
    except KeyboardInterrupt:
        typer.echo(
            "Interrupted. `jbirl fit` with the same options and --resume goes on from the last checkpoint.",
            err=True,
        )
        raise typer.Exit(options.INTERRUPTED) from None
    arguments = [argument for argument in sys.argv[1:] if argument not in ("--resume", "--overwrite")]
    posterior = dataclasses.replace(posterior, command=shlex.join(["jbirl", *arguments]))
    with folder.writing(posterior) as scratch:
        yield posterior, scratch
        written = sorted(file.name for file in scratch.iterdir())
    # Only now, since a reader such as `head` may have closed the output.
    if posterior.converged:
        _print_posterior(posterior)
    print(f"Wrote {', '.join(written)} to {folder.path}")
    others = (name for name in (*ANALYSES, *FIGURES, INFERRED_WORLD, SKIPPED) if name not in written)
    stale = [name for name in others if (folder.path / name).exists() and not folder.is_input(name)]
    if stale and (folder.checkpoint is None or not np.array_equal(folder.checkpoint.draws, posterior.draws)):
        print(f"These are left from before, and do not describe the new draws: {', '.join(stale)}")
    if not posterior.converged:
        typer.echo(
            f"{options.why_unconverged(jb.NotConvergedError(posterior))}\nThe saved draws are marked as not converged.",
            err=True,
        )
        raise typer.Exit(options.NOT_CONVERGED)


def _print_posterior(posterior: jb.Posterior) -> None:
    print(posterior.verdict())
    table = posterior.summary()[["mean", "sd", "q05", "q95"]]
    if len(table) <= ROWS_SHOWN:
        print(table.reset_index().to_string(index=False, float_format="{:.4g}".format))
    for message in posterior.cautions():
        print(message)
    if (problem := posterior.require_problem()).demos.n_decisions or problem.preferences is not None:
        print(jb.check_fit(posterior))
    for statement in (*jb.check_priors(posterior).messages(), *jb.joint_effects(posterior)):
        print(statement)
