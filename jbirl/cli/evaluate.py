"""`jbirl evaluate`: how well a run predicts held-out decisions and preferences."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.analyse import Out, Run, load, print_misfit, run_file
from jbirl.cli.fitting import SKIPPED

SCORES, BY_SUBJECT = "evaluation.csv", "evaluation_by_subject.csv"
# Apart from the list that `fit` may have left in the same folder.
SKIPPED_HERE = f"evaluation_{SKIPPED}"


def evaluate(
    run: Run,
    demos: Annotated[Path | None, Option(metavar="FILE", help="Held-out demonstrations.")] = None,
    preferences: Annotated[Path | None, Option(metavar="FILE", help="Held-out preferences.")] = None,
    segments: Annotated[Path | None, Option(metavar="FILE", help="The episodes that the preferences name.")] = None,
    transitions: Annotated[Path | None, Option(metavar="FILE", help="Another world, in which they were made.")] = None,
    features: Annotated[Path | None, Option(metavar="FILE", help="That world's features.")] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    skip_invalid: Annotated[
        bool,
        Option("--skip-invalid", help=f"Drop the rows that would be refused, and list them in {SKIPPED_HERE}."),
    ] = False,
    expert: options.OwnAgents = None,
    overwrite: options.Overwrite = False,
    out: Out = None,
) -> None:
    """Score the posterior's predictions of held-out decisions or preferences, beside baselines."""
    import pandas as pd

    if (preferences is None) != (segments is None):
        raise jb.InputError("--preferences FILE and --segments FILE go together")
    if demos is None and preferences is None:
        raise jb.InputError("give what to score with --demos FILE, or with --preferences FILE and --segments FILE")
    file, columns, tables = run_file(run), options.columns(column, encoding), dict[str, pd.DataFrame]()
    names, inputs = [SCORES, BY_SUBJECT, *[SKIPPED_HERE] * skip_invalid], [file, demos, preferences, segments]
    folder = jb.OutputFolder(out or file.parent, names, overwrite=overwrite, inputs=[*inputs, transitions, features])
    posterior, held_out, judged = load(run, expert), None, None
    if transitions is not None or features is not None:
        posterior = jb.transfer(posterior, transitions, features, columns=columns)
        print("The fitted decisions are of another world, so the counting baseline is a uniform guess.")
    problem = posterior.require_problem()
    reading: dict[str, Any] = {"columns": columns, "skip_invalid": skip_invalid}
    if demos is not None:
        # Only choices are scored, so it does not matter where a last action led.
        known: dict[str, Any] = {"first_step": problem.demos.first_step, "expert": problem.expert, "last_action": "cut"}
        held_out = jb.read_demonstrations(demos, problem.mdp, **reading, **known).timed_like(problem.demos)
        if not held_out.n_decisions:
            raise jb.InputError(f"{demos}: there are no decisions to score")
    if preferences is not None and segments is not None:
        judged = jb.read_preferences(preferences, segments, problem.mdp, **reading).timed_like(problem.preferences)
    if skip_invalid:
        tables[SKIPPED_HERE] = options.skipped_rows((demos, held_out), (preferences, judged))
    columns.require_used()

    scores = jb.evaluate(posterior, held_out, judged)
    _print(scores, has_population=bool(posterior.sections.subjects))
    print_misfit(posterior, held_out, judged)
    tables[SCORES] = pd.DataFrame(list(scores.metrics().items()), columns=["metric", "value"])
    if scores.by_subject is not None:
        tables[BY_SUBJECT] = scores.by_subject.reset_index()
    elif (folder.path / BY_SUBJECT).exists():
        # An earlier evaluation's rows would pass for this one's.
        tables[BY_SUBJECT] = pd.DataFrame(columns=["subject"])
    with folder.writing() as scratch:
        for name, table in tables.items():
            jb.write_table(table, scratch / name)
    print(f"Wrote {' and '.join(sorted(tables))} to {folder.path}")


def _print(scores: jb.Evaluation, *, has_population: bool) -> None:
    for words in scores.units:
        print(f"Scored {words}.")
    if has_population:
        fitted = [False] if scores.by_subject is None else scores.by_subject["fitted"].tolist()
        new = (
            "No subject is named, so all is" if scores.by_subject is None else f"New subjects: {fitted.count(False):,},"
        )
        known = [f"Fitted subjects: {sum(fitted):,}, scored by their own draws."] * any(fitted)
        print(*known, *[f"{new} scored by the population."] * (not all(fitted)))
    print("Bits are the mean log2 probability of one, so higher is better. With standard errors:")
    width = max(map(len, scores))
    for name, value in scores.items():
        print(f"  {name:<{width}}  {value:8.4f} +/- {scores.standard_errors[name]:.4f}")
    if scores.lead is not None:
        print("The model less counting: {:+.4f} +/- {:.4f} bits a decision.".format(*scores.lead))
