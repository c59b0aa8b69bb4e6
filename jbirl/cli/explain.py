"""`jbirl explain`: what the model makes of each decision."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.analyse import Out, Run, load, run_file
from jbirl.cli.fitting import SKIPPED
from jbirl.cli.grouping import in_groups
from jbirl.cli.groups.tables import Tables
from jbirl.cli.held_out import HeldOut

DECISIONS, SKIPPED_HERE = "decisions.csv", f"decisions_{SKIPPED}"


@in_groups
def explain(
    run: Run,
    tables: Tables,
    demos: Annotated[Path | None, Option(metavar="FILE", help="Other decisions than the fitted ones.")] = None,
    expert: options.OwnAgents = None,
    overwrite: options.Overwrite = False,
    out: Out = None,
) -> None:
    """List each decision with its probability, its value and a learner's prediction error."""
    if demos is None:
        tables.require_no_demos()
        tables.refuse("has no meaning without --demos FILE", "column", "encoding", "skip_invalid")
    file, names = run_file(run), [DECISIONS, *[SKIPPED_HERE] * tables.skip_invalid]
    folder = jb.OutputFolder(out or file.parent, names, overwrite=overwrite, inputs=[file, demos])
    posterior, others, skipped = load(run, expert), None, None
    if demos is not None:
        posterior, others, _, skipped = HeldOut(demos, tables=tables).read(posterior)
    written = options.given({DECISIONS: jb.explain(posterior, others), SKIPPED_HERE: skipped})
    with folder.writing() as scratch:
        for name, table in written.items():
            jb.write_table(table, scratch / name)
    columns = list(written[DECISIONS].loc[:, "probability":])
    print(f"{len(written[DECISIONS]):,} decisions, with the posterior mean of: {', '.join(columns)}.")
    print("The column 'row' is each one's row in the file that was read.")
    print(f"Wrote {' and '.join(written)} to {folder.path}")
