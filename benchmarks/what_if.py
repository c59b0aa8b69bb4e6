"""Predictions from saved runs, and fits of single choices."""

from __future__ import annotations

import importlib.util
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jbirl as jb
from benchmarks.harness import Bench, Process

ALTERNATIVES = 5
# The posterior's long-run replacements a month in the buses, by quadrature.
REPLACEMENTS, REPLACEMENTS_SD = 0.010936, 0.000515


def predictions(bench: Bench) -> None:
    prices = ",".join(map(str, range(1, 21)))
    process, table = _predict(bench, "bus", "--long-run", f"--set=replacement_cost={prices}")
    is_right = abs(table.loc[("baseline", "action", "replace"), "mean"] - REPLACEMENTS) < 0.3 * REPLACEMENTS_SD
    bench.within("bus: a demand curve of 20 prices", process, 0.2, 1, is_right)

    trips, closure = pd.read_csv(bench.reference("roads") / "demos.csv"), bench.fresh_folder() / "closure.csv"
    link = _busiest_with_a_way_round(trips, pd.read_csv(bench.reference("roads") / "transitions.csv"))
    jb.write_table(pd.DataFrame({"state": [link], "closed": 1}), closure)
    process, table = _predict(bench, "roads", f"--change={closure}")
    is_right = (
        table.loc[("scenario", "visits", str(link)), "mean"] < 1e-9 < table["mean"]["baseline", "visits", str(link)]
    )
    bench.within("roads: every link's flow, with one closed", process, 1, 2, is_right)

    process, table = _predict(bench, "balloons1500", "--set=effort=2*effort")
    is_right = table.loc[("difference", "length", ""), "q95"] < 0
    bench.within("balloons1500: mean length under another weight", process, 0.5, 2, is_right)


def choices(bench: Bench) -> None:
    generator = np.random.default_rng(0)
    truth = generator.normal(size=10) / 2
    process, posterior = _fit(bench, _simulated(generator, truth[None], 100_000).drop(columns="subject"))
    is_right = posterior.converged and (np.abs(posterior.mean - truth) < 4.5 * posterior.sd).all()
    bench.within("--choices: 100,000 situations, 5 alternatives, 10 features", process, 0.4, 1.5, is_right)

    truth = np.array([-1.0, 0.5, 1.0, -0.5])
    table = _simulated(generator, generator.multivariate_normal(truth, 0.3 * np.eye(4) + 0.2, 250), 12)
    process, posterior = _fit(bench, table)
    is_right = posterior.converged and (np.abs(posterior.mean[:4] - truth) < 4.5 * posterior.sd[:4]).all()
    bench.within("--choices: a mixed logit of 250 subjects with 12 choices each", process, 0.5, 1, is_right)
    if importlib.util.find_spec("xlogit") is None:
        print("Skipped xlogit's point estimate: pip install xlogit.")
    else:
        bench.record("mixed logit", {"jbirl seconds": process.seconds, "xlogit seconds": _xlogit_seconds(table)})


def _simulated(generator: np.random.Generator, weights: np.ndarray, choices: int) -> pd.DataFrame:
    """So many `choices` by each subject, who has a row of `weights`."""
    features = generator.normal(size=(len(weights), choices, ALTERNATIVES, weights.shape[1])).round(3)
    utility = np.einsum("scaf,sf->sca", features, weights) + generator.gumbel(size=features.shape[:3])
    situation, action = np.divmod(np.arange(utility.size), ALTERNATIVES)
    table = pd.DataFrame({"subject": situation // choices, "situation": situation, "action": action})
    table["chosen"] = (utility == utility.max(axis=2, keepdims=True)).ravel().astype(int)
    return table.join(pd.DataFrame(features.reshape(len(table), -1)).add_prefix("x"))


def _xlogit_seconds(table: pd.DataFrame) -> float:
    """Without its imports. It has independent weights, and its default number of simulation draws."""
    from xlogit import MixedLogit

    features, start = table.filter(regex=r"^x\d"), time.perf_counter()
    keys = {"alts": table["action"], "ids": table["situation"], "panels": table["subject"]}
    MixedLogit().fit(
        features, table["chosen"], list(features), **keys, randvars=dict.fromkeys(features, "n"), verbose=0
    )
    return time.perf_counter() - start


def _busiest_with_a_way_round(trips: pd.DataFrame, moves: pd.DataFrame) -> int:
    """Among the links that are far from where any trip starts or stops."""
    ends = set(trips["state"][(trips["step"] <= 2) | (trips["action"].shift(-2) == "stop")])
    ends |= set(moves["state"][moves["action"] == "stop"])
    return int(trips["state"][~trips["state"].isin(ends)].mode()[0])


def _predict(bench: Bench, task: str, *options: str) -> tuple[Process, pd.DataFrame]:
    run: Path = bench.fit(bench.reference(task), repeat=False)["folder"]
    process = bench.run("jbirl", "predict", run, *options)
    table = pd.read_csv(run / "prediction.csv", dtype={"label": str}, keep_default_na=False)
    return process, table.set_index(["case", "quantity", "label"])


def _fit(bench: Bench, table: pd.DataFrame) -> tuple[Process, jb.Posterior]:
    jb.write_table(table, file := bench.fresh_folder() / "choices.csv")
    return bench.fit_with(f"--choices={file}", "--prior=normal:0,2")
