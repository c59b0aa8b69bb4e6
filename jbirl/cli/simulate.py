"""`jbirl simulate`: a run's study again, with a known truth."""

from __future__ import annotations

import shlex
from typing import Any, cast

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.analyse import Out, Run, load, run_file

DEMOS, PREFERENCES, TRUTH = "simulated.csv", "simulated_preferences.csv", "simulated_truth.csv"


def simulate(
    run: Run,
    seed: options.Seed = 0,
    expert: options.OwnAgents = None,
    overwrite: options.Overwrite = False,
    out: Out = None,
) -> None:
    """Make a run's data again under one posterior draw, to see whether a fit recovers that draw."""
    import jax

    posterior, file = load(run, expert), run_file(run)
    problem = posterior.require_problem()
    is_of_choices = not problem.has_tasks and problem.mdp.is_of_choices
    flags = {DEMOS: "--choices" if is_of_choices else "--demos"} if problem.demos.n_decisions else {}
    flags |= {} if problem.preferences is None else {PREFERENCES if flags else DEMOS: "--preferences"}
    folder = jb.OutputFolder(out or file.parent, [*flags, TRUTH], overwrite=overwrite, inputs=[file])
    study = jb.simulate_study(jax.random.key(seed), posterior)
    print(" ".join(study.notes))
    with folder.writing() as scratch:
        for name, flag in flags.items():
            made: Any = study.preferences if flag == "--preferences" else study.demos
            if flag == "--choices":
                table = jb.choices_table(made, cast(jb.Features, problem.reward))
            else:
                table = jb.demonstrations_table(made) if flag == "--demos" else jb.preferences_table(made)
            jb.write_table(table, scratch / name)
            print(f"{name}: {made.describe()}")
        jb.write_table(study.truth, scratch / TRUTH)
    print(f"Wrote {', '.join(flags)} and {TRUTH} to {folder.path}")
    arguments = " ".join(f"{flag} {shlex.quote(str(folder.path / name))}" for name, flag in flags.items())
    print(f"To check recovery, fit again with {arguments} and another --out, and compare with {TRUTH}.")
    if layouts := [
        flag for flag in ("--stage", "--path", "--missed", "--constants") if flag in (posterior.command or "")
    ]:
        print(f"Leave out {' and '.join(layouts)}, which the new data have no need of.")
    if "--column" in (posterior.command or ""):
        print("The new data have jbirl's own headings, so leave out any --column that no other file needs.")
