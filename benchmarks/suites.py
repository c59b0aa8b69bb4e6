"""The benchmarks, and the target of each."""

from __future__ import annotations

import json
import os

import numpy as np
import pandas as pd

import jbirl as jb
from benchmarks import learners, priors, regimes, studies, tasks, what_if
from benchmarks.harness import Bench, Row

LONG = "--ess=20000"


def ratio(bench: Bench, work: str, ours: Row, baseline: Row, measure: str, **bounds: float) -> None:
    bench.target(work, ours[measure] / baseline[measure], counts=ours["counts"], **bounds)


def grid10(bench: Bench) -> None:
    task = bench.reference("grid10")
    nuts, long, default = bench.plain_nuts(task), bench.fit(task, LONG), bench.fit(task)
    ratio(bench, "grid10 to ESS 20,000: whole-process ESS/s ÷ plain NUTS's", long, nuts, "ESS/s", low=140)
    ratio(bench, "the same, while sampling", long, nuts, "ESS/s sampling", low=400)
    bench.fit_within(default, 1 / 6)
    bench.fit_within(bench.fit(task, warm=True), 0.06)


def two_cores(bench: Bench) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        print("Skipped: this machine has one core.")
        return
    one, two = (bench.fit(bench.reference("grid10"), "--ess=50000", cores=cores) for cores in (1, 2))
    ratio(bench, "grid10: ESS/s while sampling, two cores ÷ one", two, one, "ESS/s sampling", low=1.7)


def other_grids(bench: Bench) -> None:
    for discount, alpha in ((0.8, 5.0), (0.95, 1.0)):
        task = bench.grid(f"10×10, γ {discount}, α {alpha:g}", 10, 400, discount=discount, alpha=alpha)
        work = f"{task.name}: whole-process ESS/s ÷ plain NUTS's"
        ratio(bench, work, bench.fit(task, LONG), bench.plain_nuts(task), "ESS/s", low=80)


def wide12(bench: Bench) -> None:
    task, work = bench.reference("wide12"), "wide12: ESS/s while sampling ÷ plain NUTS's"
    ratio(bench, work, bench.fit(task, "--ess=10000"), bench.plain_nuts(task), "ESS/s sampling", low=200)


def policywalk(bench: Bench) -> None:
    found = bench.job("policywalk", bench.reference("grid10")).result
    bench.record(
        "policywalk", {"steps/s": found["jbirl"], "NumPy steps/s": found["numpy"], "ESS/s": found["ess_a_second"]}
    )
    work = "PolicyWalk on grid10: steps/s ÷ NumPy's"
    bench.target(work, found["jbirl"] / found["numpy"], low=30, counts=found["right"])


def solvers(bench: Bench) -> None:
    for size, count, wanted in ((10, 256, 10), (100, 1, 1)):
        times = bench.job("solvers", size, count).result
        ours, best = times.pop("jbirl"), min(times, key=times.get)
        work = f"{count} at {size}×{size}"
        bench.record(
            "solvers", {"rewards": work, "jbirl ms": 1e3 * ours, "QuantEcon ms": 1e3 * times[best], "method": best}
        )
        bench.target(f"solving {work}: speed ÷ QuantEcon's best", times[best] / ours, low=wanted)


def grid32(bench: Bench) -> None:
    bench.fit_within(ours := bench.fit(bench.reference("grid32"), repeat=False), 5, 2)
    bench.target("grid32: share of the truth in the 90% intervals", ours["coverage"], 0.86, 0.94, counts=ours["counts"])


def real_data(bench: Bench) -> None:
    bench.fit_within(bench.fit(bench.reference("bus"), repeat=False), 0.15)
    mouse = bench.reference("mouse")
    bench.fit(mouse, repeat=False)
    tenfold = tasks.copy_of(mouse, bench.fresh_folder() / "mouse × 10", "demos.csv")
    demos = pd.read_csv(mouse / "demos.csv")
    copies = [demos.assign(episode=demos["episode"] + 1000 * copy) for copy in range(10)]
    jb.write_table(pd.concat(copies), tenfold / "demos.csv")
    bench.fit(tenfold, repeat=False)


def hard(bench: Bench) -> None:
    """Certain moves, bounded priors and separate modes."""
    nuts = bench.plain_nuts(bench.reference("grid10"))
    for name, options, most in (
        ("cliff", [], 0.4),
        ("field10", [], 0.5),
        ("mouse", ["--prior=uniform:-5,5"], 1),
        ("mouse", ["--prior=beta:2,2,-5,5"], 1),
        ("bus", ["--alpha=uniform:0.1,10"], 1),
        ("gates", [], 0.4),
    ):
        ours = bench.fit(bench.reference(name), *options, repeat=False)
        bench.fit_within(ours, most)
        if name == "cliff":
            ratio(bench, "cliff: ESS/s while sampling ÷ plain NUTS's on grid10", ours, nuts, "ESS/s sampling", low=150)


def large(bench: Bench) -> None:
    bench.fit_within(bench.fit(bench.grid("100×100, 20 features", 100, 4000, features=20), repeat=False), 0.3, 2)

    mdp, folder = jb.grid_world(1000), bench.fresh_folder()
    reward = np.random.default_rng(0).normal(size=mdp.n_states)
    jb.write_table(jb.transitions_table(mdp), folder / "transitions.csv")
    jb.write_table(jb.rewards_table(mdp, reward), folder / "rewards.csv")
    files = [f"--{name}={folder / name}.csv" for name in ("transitions", "rewards")]
    process = bench.run("jbirl", "solve", *files, "--discount=0.9", f"--out={folder}")
    bench.record(
        "solve", {"run": "jbirl solve, 1000×1000, from CSV", "seconds": process.seconds, "peak GB": process.peak_gb}
    )
    bench.target("solving 1000×1000: peak GB", process.peak_gb, high=2, counts=(folder / "values.csv").exists())


def scale(bench: Bench) -> None:
    """Five features throughout, so that only the one thing changes."""
    usual = {"size": 10, "chains": 16, "decisions": 1000}
    steps = {"size": (5, 10, 20, 40, 100), "chains": (4, 16, 64, 256), "decisions": (100, 10_000, 1_000_000)}
    for varied, values in steps.items():
        for value in values:
            size, chains, decisions = (usual | {varied: value}).values()
            process = bench.job("cost_of_a_fit", size, chains, decisions, 5)
            place = {"varied": "states", "value": size**2} if varied == "size" else {"varied": varied, "value": value}
            bench.record("scale", place | process.result | {"peak GB": process.peak_gb})


def a_reward_a_cell(bench: Bench) -> None:
    bench.fit_within(bench.fit(bench.grid("64×64, a reward a cell", 64, 4 * 64**2), repeat=False), 2.5, 2)


def taxi(bench: Bench) -> None:
    """A reward for each state, from 200 optimal episodes."""
    bench.fit_within(bench.fit(tasks.write_task(bench.fresh_folder() / "Taxi", tasks.taxi_problem())), 5, 2)


def hardest(bench: Bench) -> None:
    bench.fit_within(bench.fit(bench.grid("100×100, a reward a cell", 100, 4 * 100**2), repeat=False), 15, 2)


def stopping(bench: Bench) -> None:
    bench.fit_within(bench.fit(bench.reference("stopping")), 0.3, 1)


def horizons(bench: Bench) -> None:
    for horizon in (14, 140, 1400):
        process = bench.job("cost_of_a_horizon", 40, horizon)
        bench.record("horizons", {"states": 40**2, "horizon": horizon, **process.result, "peak GB": process.peak_gb})


def roads(bench: Bench) -> None:
    task = bench.reference("roads")
    bench.fit_within(bench.fit(task, repeat=False), 0.6, 2)
    found = bench.job("routes_against_scipy", task).result
    bench.record("one value of roads", found)
    work = "one likelihood of roads: speed ÷ SciPy's LU with a solve for every destination"
    bench.target(work, found["SciPy ms"] / found["jbirl ms"], low=2, counts=found["right"])


def routes(bench: Bench) -> None:
    """From about the size of roads to ten times its tasks, and ten times its links."""
    for size, destinations in ((43, 466), (43, 4660), (135, 466)):
        process = bench.job("cost_of_routes", size, destinations)
        bench.record("routes", process.result | {"peak GB": process.peak_gb})


def many_tasks(bench: Bench) -> None:
    for size, count in ((10, 25), (32, 25), (32, 250), (100, 250)):
        process = bench.job("cost_of_tasks", size, count)
        bench.record("tasks", process.result | {"peak GB": process.peak_gb})


def own_tasks(bench: Bench) -> None:
    for count in (20, 200):
        process = bench.job("cost_of_subjects", count, 3)
        bench.record("subjects with their own tasks", process.result | {"peak GB": process.peak_gb})


def evidence(bench: Bench) -> None:
    """Unknown probabilities, a log alone, and preferences."""
    grid = bench.reference("grid10")
    unknown = tasks.copy_of(grid, bench.fresh_folder() / "grid10, probabilities unknown", "transitions.csv")
    jb.write_table(pd.read_csv(grid / "transitions.csv").drop(columns="probability"), unknown / "transitions.csv")
    log = tasks.copy_of(bench.reference("mouse"), bench.fresh_folder() / "mouse from its log", "transitions.csv")
    (log / "task.json").write_text(json.dumps(json.loads((log / "task.json").read_text()) | {"offered": "seen"}))
    judged = [
        tasks.write_preferences(bench.fresh_folder() / f"10,000 preferences, {one}{', γ 1' * ends}", one, ends=ends)
        for one, ends in (("return", False), ("regret", False), ("regret", True))
    ]
    for task, most in zip((unknown, log, *judged), (0.4, 1, 0.3, 0.6, 0.4), strict=True):
        bench.fit_within(bench.fit(task, repeat=False), most)


def device(bench: Bench) -> None:
    """JAX's default devices, a GPU if there is one, against one CPU core."""
    name = bench.run("benchmarks.jobs", "devices", "[]", cores=None).result
    bench.record("device", {"default device": name})
    for task, options in ((bench.reference("grid10"), ["--ess=100000"]), (bench.reference("grid32"), [])):
        ours, one_core = (bench.fit(task, *options, cores=cores, repeat=False) for cores in (None, 1))
        ratio(bench, f"{task.name}: ESS/s while sampling, {name} ÷ one core", ours, one_core, "ESS/s sampling", low=1)


USUAL = (
    grid10,
    two_cores,
    other_grids,
    wide12,
    policywalk,
    solvers,
    grid32,
    real_data,
    hard,
    large,
    scale,
    a_reward_a_cell,
    taxi,
    stopping,
    horizons,
    roads,
    routes,
    many_tasks,
    studies.subjects,
    studies.own_alphas,
    studies.drivers,
    studies.against_nuts_on_subjects,
    studies.small_studies,
    studies.commands,
    own_tasks,
    evidence,
    learners.learners,
    learners.learner_scale,
    regimes.types,
    regimes.drift,
    regimes.mouse,
    what_if.predictions,
    what_if.choices,
    priors.learned_priors,
    priors.objectworld,
    priors.small_fits,
)
SUITES = {suite.__name__: suite for suite in (*USUAL, hardest, device)}
