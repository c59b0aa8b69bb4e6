"""`jbirl evaluate`: how well a run predicts held-out decisions and preferences."""

from __future__ import annotations

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.analyse import Out, Run, load, print_misfit, run_file
from jbirl.cli.fitting import SKIPPED
from jbirl.cli.grouping import in_groups
from jbirl.cli.held_out import HeldOut

SCORES, BY_SUBJECT = "evaluation.csv", "evaluation_by_subject.csv"
# Apart from the list that `fit` may have left in the same folder.
SKIPPED_HERE = f"evaluation_{SKIPPED}"


@in_groups
def evaluate(
    run: Run,
    held_out: HeldOut,
    expert: options.OwnAgents = None,
    overwrite: options.Overwrite = False,
    out: Out = None,
) -> None:
    """Score the posterior's predictions of held-out decisions or preferences, beside baselines."""
    import pandas as pd

    file, names = run_file(run), [SCORES, BY_SUBJECT, *[SKIPPED_HERE] * held_out.tables.skip_invalid]
    folder = jb.OutputFolder(out or file.parent, names, overwrite=overwrite, inputs=[file, *held_out.files])
    posterior, demos, judged, skipped = held_out.read(load(run, expert))
    tables = options.given({SKIPPED_HERE: skipped})

    scores = jb.evaluate(posterior, demos, judged)
    _print(scores, has_population=bool(posterior.sections.subjects))
    if demos is not None and posterior.require_problem().expert.remembers:
        print("Each subject's memory started afresh at its first decision here, so hold out whole subjects or blocks.")
    print_misfit(posterior, demos, judged)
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
