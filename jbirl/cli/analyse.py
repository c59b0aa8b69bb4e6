"""The commands that put a saved run to work: `decide`, `ask` and `report`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.fitting import set_up_jax
from jbirl.cli.options import Overwrite

QUERIES_SHOWN = 10

Run = Annotated[Path, Argument(metavar="RUN", help="A folder that `jbirl fit` wrote.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder to write into. By default, RUN.")]
Subject = Annotated[str | None, Option(metavar="NAME", help="One of the subjects. By default, the typical one.")]
Kind = Annotated[int | None, Option("--type", metavar="K", help="One of the types. By default, any, by their shares.")]
Given = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN=VALUE", help="A condition or a time. By default, the first level, the mean or the first time."
    ),
]
Start = Annotated[
    str | None,
    Option(metavar="STATE", help="Where regret is measured from. By default, uniform over the non-terminal states."),
]


def decide(
    run: Run,
    task: options.Task = None,
    subject: Subject = None,
    kind: Kind = None,
    given: Given = None,
    objective: Annotated[
        Literal["mean", "cvar"] | None,
        Option(help="Minimise the mean regret (the default), or that of the worst draws."),
    ] = None,
    level: Annotated[float, Option(help="The level of the value at risk and the CVaR.")] = 0.95,
    start: Start = None,
    policy: Annotated[Path | None, Option(metavar="FILE", help="Assess this policy instead of choosing one.")] = None,
    transitions: Annotated[
        Path | None, Option(metavar="FILE", help="Plan in another world with the same states or features.")
    ] = None,
    features: Annotated[Path | None, Option(metavar="FILE", help="The other world's features.")] = None,
    max_regret: Annotated[float | None, Option(help="Say whether the data are enough for this regret.")] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    expert: options.OwnAgents = None,
    overwrite: Overwrite = False,
    out: Out = None,
) -> None:
    """Choose a policy, or take yours, and bound its regret."""
    if policy is not None and objective is not None:
        raise jb.InputError("--objective chooses a policy and --policy gives one; use one of the two")
    # A policy that is assessed where it would be written is left as it is.
    in_place = _output(run, out, [], overwrite, policy).is_input("policy.csv")
    names = ["risk.csv"] if in_place else ["policy.csv", "risk.csv"]
    folder = _output(run, out, names, overwrite, policy, transitions, features)
    whole = load(run, expert)
    fitted = whole.require_problem().mdp
    goals = fitted.names if isinstance(fitted, jb.Tasks) and fitted.by_goal else ()
    is_other_world = transitions is not None and features is not None and not goals
    posterior = _in_task(_in_regime(_of_subject(whole, subject, kind), given), task, any_will_do=is_other_world)
    mdp = posterior.require_problem().mdp
    world: dict[str, Any] = {}
    columns = options.columns(column, encoding)
    if transitions is not None:
        mdp = jb.read_mdp(transitions, mdp.discount, horizon=mdp.horizon, columns=columns)
        mdp = jb.with_history(mdp, fitted.history)
        mdp = world["mdp"] = _to_goal(mdp, task or goals[0], transitions) if goals else mdp
    if features is not None:
        world["features"] = jb.read_features(features, mdp, columns=columns)
    own = None if policy is None else jb.read_policy(policy, mdp, columns=columns)
    columns.require_used()

    if own is not None:
        chosen, name = own, f"the policy in {policy}"
    elif objective == "cvar":
        chosen, name = (
            jb.cvar_policy(posterior, level=level, start=start, **world),
            "the policy of lowest CVaR",
        )
    else:
        chosen, name = jb.mean_policy(posterior, start=start, **world), "the policy of lowest mean regret"
    risk = jb.assess_risk(posterior, chosen, level=level, start=start, **world)
    verdict = None if max_regret is None else risk.verdict(max_regret)
    print(f"The regret of {name}, over {risk.draws:,} draws, with Monte Carlo errors:")
    print(f"  mean: {risk.mean_regret:.4g} +/- {risk.mean_regret_mcse:.2g}")
    bound = f"at most {risk.regret_var_bound:.4g} with {risk.confidence:.0%} confidence"
    print(f"  {100 * level:g}% value at risk: {risk.regret_var:.4g} +/- {risk.regret_var_mcse:.2g} ({bound})")
    print(f"  {100 * level:g}% CVaR: {risk.regret_cvar:.4g} +/- {risk.regret_cvar_mcse:.2g}")
    if verdict is not None:
        print(verdict)
    print_misfit(whole)

    tables = {
        "policy.csv": jb.policy_table(mdp, chosen),
        "risk.csv": _table(risk.metrics(), "metric", "value"),
    }
    _write(folder, {name: tables[name] for name in names})


def ask(
    run: Run,
    task: options.Task = None,
    subject: Subject = None,
    kind: Kind = None,
    given: Given = None,
    about: Annotated[
        Literal["states", "pairs"] | None,
        Option(help="States to demonstrate at, or pairs of segments to judge: the default if there are any segments."),
    ] = None,
    segments: Annotated[
        Path | None, Option(metavar="FILE", help="The segments to choose pairs from. By default, the run's own.")
    ] = None,
    by: Annotated[
        Literal["information", "regret"],
        Option(help="Rank by the bits that one answer gives, or by how far it lowers the regret of `decide`'s policy."),
    ] = "information",
    start: Start = None,
    count: Annotated[int | None, Option(help="How many to list. By default, all states or 100 pairs.")] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    expert: options.OwnAgents = None,
    overwrite: Overwrite = False,
    out: Out = None,
) -> None:
    """Rank states to demonstrate at, or pairs of segments to judge, by what one answer would be worth."""
    folder = _output(run, out, ["queries.csv"], overwrite, segments)
    whole = load(run, expert)
    posterior, problem = (
        _in_task(_in_regime(_of_subject(whole, subject, kind), given), task),
        whole.require_problem().pooled,
    )
    if about == "pairs" and segments is None and problem.preferences is None:
        raise jb.InputError("this run has no preferences, so give the segments to choose pairs from: --segments FILE")
    columns = options.columns(column, encoding)
    if segments is not None:
        unjudged = jb.read_preferences(None, segments, problem.mdp, columns=columns)
        problem = problem.with_demos(problem.demos, unjudged.timed_like(problem.preferences))
    columns.require_used()
    pool = None if about == "states" and segments is None else problem.in_task(task).preferences
    # A subject may be asked about segments that only others have judged, unless each has their own of one label.
    if pool is not None and segments is None and len(set(pool.segments.labels)) < len(pool.segments.labels):
        pool = posterior.require_problem().preferences
    table = jb.queries_table(posterior, count, about=about, by=by, segments=pool, start=start)

    if pool is None:
        print(f"The best states to demonstrate at, for an expert that is {problem.expert.describe()}:")
    else:
        print(f"The best pairs to judge by {problem.judge}, among {len(pool.segments.labels):,} segments:")
    print_table(table.head(QUERIES_SHOWN))
    print("information_bits is what one answer is expected to tell, and regret_fall how far it would lower the regret.")
    if not table["regret_fall"].any():
        print("None of these answers alone would change the policy for the better, though several together may.")
    if pool is not None and about is None and problem.demos.n_decisions:
        print("For states to demonstrate at, add --about states.")
    _write(folder, {"queries.csv": table})


def report(
    run: Run, task: options.Task = None, expert: options.OwnAgents = None, overwrite: Overwrite = False, out: Out = None
) -> None:
    """Write one self-contained HTML page about a run."""
    folder = _output(run, out, ["report.html"], overwrite)
    page = jb.report_html(load(run, expert), task=task)
    with folder.writing() as scratch:
        (scratch / "report.html").write_text(page, encoding="utf-8")
    print(f"Wrote {folder.path / 'report.html'}")


def load(run: Path, agents: list[str] | None) -> jb.Posterior:
    set_up_jax()
    try:
        return jb.load_run(run, expert=[options.agent(text) for text in agents or ()])
    except jb.NotConvergedError as error:
        raise jb.InputError(f"{run} cannot be used: {options.why_unconverged(error)}") from None


def _in_regime(posterior: jb.Posterior, given: list[str] | None) -> jb.Posterior:
    for text in (text for text in given or () if "=" not in text):
        raise jb.InputError(f"--given takes COLUMN=VALUE, got {text!r}")
    values = dict(text.split("=", 1) for text in given or ())
    own, conditions = posterior.given(values), posterior.require_problem().conditions
    shown = (f"{one.column}={values.get(one.column, one.reference)}" for one in conditions)
    if conditions:
        print(f"This is at {', '.join(dict.fromkeys(shown))}. For other values, add --given COLUMN=VALUE.")
    return own


def _of_subject(posterior: jb.Posterior, subject: str | None, kind: int | None) -> jb.Posterior:
    subjects = posterior.sections.subjects
    if kind is not None:
        if subject is not None:
            raise jb.InputError("members of a type are alike, so give --type or --subject, and not both")
        own = posterior.of_type(kind)
        print(f"This is for type {kind}.")
        return own
    if posterior.sections.types:
        own, who = posterior.of_subject(subject), "someone new" if subject is None else f"subject {subject!r}"
        print(f"This is for {who}, whose type is uncertain. To choose one, add --type 1.")
        return own
    if not subjects:
        if subject is not None:
            is_pooled = len(posterior.require_problem().subjects) > 1
            cause = "it was fitted with --vary none" if is_pooled else "its data do not name two subjects"
            raise jb.InputError(f"--subject needs a run in which subjects differ, and this one has none: {cause}")
        return posterior
    own = posterior.of_subject(subject)
    if subject is None:
        option = f"--subject {shlex.quote(subjects[0])}"
        print(f"This is for the typical subject. To choose one of the {len(subjects):,}, add {option}.")
    else:
        print(f"This is for subject {subject!r}.")
    return own


def _in_task(posterior: jb.Posterior, task: str | None, *, any_will_do: bool = False) -> jb.Posterior:
    tasks = posterior.require_problem().mdp
    if task is None and isinstance(tasks, jb.Tasks) and len(tasks) > 1:
        if not any_will_do:
            raise jb.InputError(f"this run has {len(tasks):,} tasks, so choose one, as in --task {tasks.names[0]}")
        task = tasks.names[0]
    return posterior.in_task(task)


def _to_goal(network: jb.MDP | jb.Tasks, goal: str, file: Path) -> jb.MDP:
    try:
        return jb.Tasks.of(network).with_goals([goal])[goal]
    except jb.InputError as error:
        raise jb.InputError(f"{file}: the run's trips end at the goal {goal!r}: {error}") from None


def run_file(run: Path) -> Path:
    return run if run.is_file() else run / "posterior.nc"


def _output(run: Path, out: Path | None, names: list[str], overwrite: bool, *inputs: Path | None) -> jb.OutputFolder:
    file = run_file(run)
    return jb.OutputFolder(out or file.parent, names, overwrite=overwrite, inputs=[file, *inputs])


def print_misfit(
    posterior: jb.Posterior, held_out: jb.Demonstrations | None = None, judged: jb.Preferences | None = None
) -> None:
    """Of the scored data if there are any, whose counts are then the only ones quoted."""
    problem, is_scoring = posterior.require_problem(), held_out is not None or judged is not None
    has_evidence = problem.demos.n_decisions or problem.preferences is not None
    if is_scoring and (check := jb.check_fit(posterior, held_out, judged)).misfits:
        print(check.warning())
    elif has_evidence and (check := jb.check_fit(posterior)).misfits:
        elsewhere = "MISFIT in the fitted data, which the scored data do not show; `jbirl report` has the findings."
        print(elsewhere if is_scoring else check.warning())


def print_table(table: Any) -> None:
    """With its index, if that is named."""
    rows = table.reset_index(drop=not any(table.index.names))
    shown = rows.to_string(index=False, na_rep="", float_format="{:.4g}".format)
    print("\n".join(f"  {line}" for line in shown.splitlines()))


def _print(values: Mapping[str, float]) -> None:
    width = max(map(len, values))
    for name, value in values.items():
        print(f"  {name:<{width}}  {value:8.4f}")


def _table(values: Mapping[Any, float], *columns: str) -> Any:
    import pandas as pd

    return pd.DataFrame(list(values.items()), columns=list(columns))


def _write(folder: jb.OutputFolder, tables: dict[str, Any]) -> None:
    with folder.writing() as scratch:
        for name, table in tables.items():
            jb.write_table(table, scratch / name)
    print(f"Wrote {' and '.join(tables)} to {folder.path}")
