"""Studies of subjects, and the commands that take their runs."""

from __future__ import annotations

import json
from pathlib import Path

import pandas as pd

import jbirl as jb
from benchmarks import tasks
from benchmarks.harness import Bench


def subjects(bench: Bench) -> None:
    for name, most, memory in (("balloons100", 0.25, 1), ("balloons1500", 1.2, 2), ("mazes", 1.5, 2)):
        bench.fit_within(ours := bench.fit(bench.reference(name)), most, memory)
    bench.target("mazes: share of the truth in the 90% intervals", ours["coverage"], 0.82, 0.97, counts=ours["counts"])


def own_alphas(bench: Bench) -> None:
    """In `mazes`, choices then fix only the products of each subject's α and weights."""
    task, alphas = (
        bench.reference("mazes"),
        ["--vary=reward", "--vary=discount", "--vary=alpha", "--alpha=uniform:0.1,10"],
    )
    plain, ours = bench.fit(task), bench.fit(task, *alphas)
    bench.target(
        "mazes with α varying too: time ÷ without", ours["total"] / plain["total"], high=2, counts=ours["counts"]
    )


def drivers(bench: Bench) -> None:
    """The trips of `roads`, dealt out in turn."""
    folder = tasks.copy_of(roads := bench.reference("roads"), bench.fresh_folder() / "roads, 30 drivers", "demos.csv")
    trips = pd.read_csv(roads / "demos.csv")
    jb.write_table(trips.assign(subject=pd.factorize(trips["episode"])[0] % 30), folder / "demos.csv")
    bench.fit_within(bench.fit(folder, "--vary=reward", repeat=False), 6, 2)


def against_nuts_on_subjects(bench: Bench) -> None:
    task, work = bench.reference("balloons100"), "balloons100: the population's ESS/s"
    ours, plain = bench.fit(task), bench.job("plain_hierarchy", task).result
    bench.record("subjects", {"work": work, "jbirl": ours["population ESS/s"], "plain NUTS": plain["ESS/s sampling"]})
    gain, counts = ours["population ESS/s"] / plain["ESS/s sampling"], ours["counts"] and plain["right"]
    bench.target(f"{work} while sampling ÷ non-centred NUTS's", gain, low=20, counts=counts)


def small_studies(bench: Bench) -> None:
    for discount, most in ((0.95, 0.6), (1, 1)):
        bench.fit_within(bench.fit(_few_mazes(bench, discount)), most, 2)


def commands(bench: Bench) -> None:
    for name in ("grid10", "balloons100"):
        fit, demos = bench.fit(bench.reference(name)), bench.reference(name) / "demos.csv"
        run = fit["folder"]
        for line in (["evaluate", f"--demos={demos}"], ["decide"], ["ask"], ["compare", run, f"--out={run}"]):
            seconds, most = bench.run("jbirl", *line, run).seconds, max(0.5, 0.06 * bench.unit / fit["total"])
            bench.target(f"{line[0]} on {name}: time ÷ the fit's", seconds / fit["total"], high=most)


def _few_mazes(bench: Bench, discount: float) -> Path:
    """Fifteen subjects in three mazes, who each have three weights and a habit."""
    source, folder = bench.reference("mazes"), bench.fresh_folder() / f"15 subjects in 3 mazes, γ {discount}"
    folder.mkdir()
    for name in tasks.FILES[:3]:
        table = pd.read_csv(source / f"{name}.csv").query("task in ['m0', 'm1', 'm2']")
        if name == "demos":
            table = table[table["subject"].isin(table["subject"].unique()[:15])]
        elif name == "features":
            # At discount 1 every episode earns the goal, and it is the steps that must cost.
            table = table.drop(columns=["beside_gap", "goal"]).assign(per_step=1.0)
        jb.write_table(table, folder / f"{name}.csv")
    settings = {"discount": discount, "prior": "normal:0,10", "repeat": "normal:0,1", "vary": ["reward", "repeat"]}
    (folder / "task.json").write_text(json.dumps(settings))
    return folder
