"""`jbirl predict` and `jbirl derive`: what a run says about behaviour, and about functions of its parameters."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.analyse import Out, Run, load, print_table, run_file
from jbirl.cli.grouping import Group, in_groups

ROWS_SHOWN, CASES_SHOWN = 6, 3
# A name, perhaps in backticks, and an = that is no part of a comparison.
ASSIGNMENT = re.compile(r"\s*(?:`([^`]+)`\s*|([^=<>!]+))=(?!=)(.*\S.*)", re.DOTALL)


def derive(
    run: Run,
    expressions: Annotated[
        list[str],
        Argument(
            metavar="NAME=EXPRESSION...",
            help="Arithmetic, comparisons, exp, log, abs, min and max of parameters. Other names than plain words go "
            "in backticks, within single quotes.",
        ),
    ],
    expert: options.OwnAgents = None,
    overwrite: options.Overwrite = False,
    out: Out = None,
) -> None:
    """Take functions of the parameters draw by draw, such as a willingness to pay."""
    named, file = _assignments(expressions, "NAME=EXPRESSION, such as minutes=left_turn/time"), run_file(run)
    folder = jb.OutputFolder(out or file.parent, ["derived.csv"], overwrite=overwrite, inputs=[file])
    derived = jb.derive(load(run, expert), named)
    print_table(table := derived.summary())
    for name, cause in derived.no_mean.items():
        print(f"{name}: {cause}.")
    with folder.writing() as scratch:
        jb.write_table(table, scratch / "derived.csv")
    print(f"Wrote derived.csv to {folder.path}")


@dataclasses.dataclass
class Scenario(Group, heading="Scenario"):
    transitions: Annotated[Path | None, Option(metavar="FILE", help="Another world, in whole.")] = None
    features: Annotated[Path | None, Option(metavar="FILE", help="Other features, in whole.")] = None
    change: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Only the rows of transitions, links, choices or features that change. A probability of 0, or "
            "closed of 1, removes one. Repeatable.",
        ),
    ] = None
    set: Annotated[
        list[str] | None,
        Option(metavar="NAME=EXPRESSION", help="Another value of a parameter, or A,B,C for a curve. Repeatable."),
    ] = None
    given: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN=A,B",
            help="Give every subject this value of a covariate or condition: A in the baseline, B in the scenario.",
        ),
    ] = None

    def arguments(self) -> dict[str, Any]:
        pairs = _assignments(self.given, "--given COLUMN=A,B, such as --given group=control,patient")
        return {
            "mdp": self.transitions,
            "features": self.features,
            "change": list(self.change or ()),
            "set": _assignments(self.set, "--set NAME=EXPRESSION, such as --set cost=cost/2"),
            "given": {name: [value.strip() for value in text.split(",")] for name, text in pairs.items()},
        }


@dataclasses.dataclass
class Episodes(Group, heading="Episodes"):
    start: Annotated[str | None, Option(metavar="STATE", help="By default, where the observed ones started.")] = None
    starts: Annotated[
        Path | None, Option(metavar="FILE", help="Table of state, and optionally task and count, for totals.")
    ] = None
    steps: Annotated[int | None, Option(metavar="N", help="Stop each episode after this many decisions.")] = None
    long_run: Annotated[bool, Option("--long-run", help="Rates a decision, where episodes never end.")] = False
    subject: Annotated[str | None, Option(metavar="NAME", help="One of the subjects. By default, their mean.")] = None
    task: options.Task = None
    draws: Annotated[
        int | None, Option(metavar="N", help="How many posterior draws to use. By default, fewer the more each costs.")
    ] = None
    seed: options.Seed = 0


@in_groups
def predict(
    run: Run,
    scenario: Scenario,
    episodes: Episodes,
    column: options.Column = None,
    encoding: options.Encoding = None,
    expert: options.OwnAgents = None,
    figures: options.Figures = "png",
    overwrite: options.Overwrite = False,
    out: Out = None,
) -> None:
    """Say what the fitted expert would do, as things are and in a scenario, with intervals."""
    file, columns, names = run_file(run), options.columns(column, encoding), ["prediction.csv", f"prediction.{figures}"]
    inputs = [file, *scenario.files, *episodes.files, *(scenario.change or ())]
    folder, changes = (
        jb.OutputFolder(out or file.parent, names, overwrite=overwrite, inputs=inputs),
        scenario.arguments(),
    )
    prediction = jb.predict(load(run, expert), **changes, **vars(episodes), columns=columns)
    columns.require_used()
    print(" ".join(prediction.notes))
    print_table(_headlines(table := prediction.summary(), prediction.cases))
    with folder.writing() as scratch:
        jb.save_prediction(prediction, scratch, format=figures)
    print(f"Wrote {names[0]}, with all {len(table):,} rows, and {names[1]} to {folder.path}")


def _headlines(table: Any, cases: list[str]) -> Any:
    """Of each quantity the rows that change most, or are largest. Of a curve, only one row's scenarios."""
    last = (table := table.round(12) + 0.0).loc[cases[-1]]
    if len(cases) > CASES_SHOWN:
        row = last.loc[["action"], "mean"].abs().round(9).iloc[::-1].idxmax()
        return table.xs(row, level=[1, 2], drop_level=False).iloc[: (len(cases) + 1) // 2]
    last = last[last.any(axis=1)] if last.any(axis=None) else last
    rows = last["mean"].abs().groupby("quantity", group_keys=False).nlargest(ROWS_SHOWN // len(cases) + 1).index
    shown = [(case, *row) for row in last.index[last.index.isin(rows)] for case in cases]
    return table.loc[shown].reorder_levels([1, 2, 0])


def _assignments(texts: list[str] | None, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        if not (parts := ASSIGNMENT.fullmatch(text)):
            raise jb.InputError(f"expected {form}, got {text!r}")
        if (name := parts[1] or parts[2].strip()) in found:
            raise jb.InputError(f"{name} is given twice")
        found[name] = parts[3]
    return found
