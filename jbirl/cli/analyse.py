"""The commands that put a saved run to work: `decide`, `ask` and `report`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import jbirl as jb
from jbirl.cli import options
from jbirl.cli.options import Overwrite

QUERIES_SHOWN = 10

Run = Annotated[Path, Argument(metavar="RUN", help="A folder that `jbirl fit` wrote.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder to write into. By default, RUN.")]


def decide(
    run: Run,
    task: options.Task = None,
    objective: Annotated[
        Literal["mean", "cvar"] | None,
        Option(help="Minimise the mean regret (the default), or that of the worst draws."),
    ] = None,
    level: Annotated[float, Option(help="The level of the value at risk and the CVaR.")] = 0.95,
    start: Annotated[
        str | None, Option(metavar="STATE", help="By default, uniform over the non-terminal states.")
    ] = None,
    policy: Annotated[Path | None, Option(metavar="FILE", help="Assess this policy instead of choosing one.")] = None,
    transitions: Annotated[
        Path | None, Option(metavar="FILE", help="Plan in another world with the same states or features.")
    ] = None,
    features: Annotated[Path | None, Option(metavar="FILE", help="The other world's features.")] = None,
    max_regret: Annotated[
        float | None, Option(help="Say whether the demonstrations are enough for this regret.")
    ] = None,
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
    whole = load(run)
    posterior = _in_task(whole, task, any_will_do=transitions is not None and features is not None)
    mdp = posterior.require_problem().mdp
    world: dict[str, Any] = {}
    if transitions is not None:
        mdp = world["mdp"] = jb.read_mdp(transitions, mdp.discount, horizon=mdp.horizon)
    if features is not None:
        world |= {"mdp": mdp, "features": jb.read_features(features, mdp)}

    if policy is not None:
        chosen, name = jb.read_policy(policy, mdp), f"the policy in {policy}"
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
    count: Annotated[int | None, Option(help="How many states to list. By default, all.")] = None,
    overwrite: Overwrite = False,
    out: Out = None,
) -> None:
    """Rank the states by what one more decision there would tell about the reward."""
    folder = _output(run, out, ["queries.csv"], overwrite)
    queries = jb.best_queries(_in_task(load(run), task), count)
    print("The best states to demonstrate at, with the bits that one decision there is expected to give:")
    table = _table(queries, "state", "information_bits")
    names = table["state"]
    if isinstance(names[0], tuple):
        table["state"], table["step"] = zip(*names, strict=True)
        names = table["state"] + " at step " + table["step"].astype(str)
    _print(dict(zip(names[:QUERIES_SHOWN], queries.values(), strict=False)))
    _write(folder, {"queries.csv": table})


def report(run: Run, task: options.Task = None, overwrite: Overwrite = False, out: Out = None) -> None:
    """Write one self-contained HTML page about a run."""
    folder = _output(run, out, ["report.html"], overwrite)
    page = jb.report_html(load(run), task=task)
    with folder.writing() as scratch:
        (scratch / "report.html").write_text(page, encoding="utf-8")
    print(f"Wrote {folder.path / 'report.html'}")


def load(run: Path) -> jb.Posterior:
    jb.use_compilation_cache()
    try:
        return jb.load_run(run)
    except jb.NotConvergedError as error:
        raise jb.InputError(f"{run} cannot be used: {options.why_unconverged(error)}") from None


def _in_task(posterior: jb.Posterior, task: str | None, *, any_will_do: bool = False) -> jb.Posterior:
    tasks = posterior.require_problem().mdp
    if task is None and isinstance(tasks, jb.Tasks) and len(tasks) > 1:
        if not any_will_do:
            raise jb.InputError(f"this run has {len(tasks):,} tasks, so choose one, as in --task {tasks.names[0]}")
        task = tasks.names[0]
    return posterior.in_task(task)


def run_file(run: Path) -> Path:
    return run if run.is_file() else run / "posterior.nc"


def _output(run: Path, out: Path | None, names: list[str], overwrite: bool, *inputs: Path | None) -> jb.OutputFolder:
    file = run_file(run)
    return jb.OutputFolder(out or file.parent, names, overwrite=overwrite, inputs=[file, *inputs])


def print_misfit(posterior: jb.Posterior, held_out: jb.Demonstrations | None = None) -> None:
    problem = posterior.require_problem()
    has_evidence = problem.demos.n_decisions or problem.preferences is not None
    for demos in (problem.demos if has_evidence else None, held_out):
        if demos is not None and (check := jb.check_fit(posterior, demos)).misfits:
            print(check.warning())
            return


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
