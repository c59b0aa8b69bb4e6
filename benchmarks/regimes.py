"""Types, switching, history and drift."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jbirl as jb
from benchmarks import tasks
from benchmarks.harness import Bench

TIMES, EPISODES_A_TIME, DRIFTS = 50, 20, (1.0, 0.3, 0.0)


def types(bench: Bench) -> None:
    for task in ("walkers", "moods"):
        folder = bench.reference(task)
        process, posterior = bench.fit_with(*tasks.fit_options(folder))
        summary = posterior.summary().loc[pd.read_csv(folder / "reference.csv")["parameter"]]
        is_right = posterior.converged and tasks.agrees(folder, *summary[["mean", "sd", "ess_bulk"]].to_numpy().T)
        bench.within(task, process, 0.3, 1, is_right)
        plain = bench.run("benchmarks.regimes", folder)
        speeds = posterior.diagnostics.ess_bulk.min() / process.seconds, plain.result["ess"] / plain.seconds
        bench.target(f"{task}: ESS a second ÷ plain NUTS's", speeds[0] / speeds[1], low=20, counts=bool(is_right))


def mouse(bench: Bench) -> None:
    folder, features = bench.reference("mouse"), bench.fresh_folder() / "features.csv"
    jb.write_table(_turning_back(pd.read_csv(folder / "transitions.csv")), features)
    options = tasks.fit_options(folder, f"--features={features}", "--per-state=normal:0,1")
    process, posterior = bench.fit_with(*options)
    bench.within("mouse, with a cost of turning back", process, 0.5, 1, posterior.converged)
    process, posterior = bench.fit_with(*options, "--types=2", "--type-by=decision")
    bench.within("mouse, with that and two switching types", process, 10, 2, posterior.converged)


def drift(bench: Bench) -> None:
    folder = bench.fresh_folder() / "drift"
    truth = write_drift(folder)
    process, posterior = bench.fit_with(*tasks.fit_options(folder, "--drift=time"))
    table = posterior.by_time()
    is_right = posterior.converged and (np.abs(table["mean"] - truth.ravel()) < 4.5 * table["sd"]).all()
    bench.within(f"3 weights drifting over {TIMES} times, in 100 states", process, 1, 1, is_right)


def write_drift(folder: Path) -> np.ndarray:
    """One weight drifts far, one a little and one not at all. It gives their values by time."""
    (problem, first), generator, logs = tasks.grid_problem(10, 10, features=3), np.random.default_rng(0), []
    steps = generator.normal(0, np.divide(DRIFTS, (TIMES - 1) ** 0.5), (TIMES - 1, 3))
    truth, mdp = np.vstack([first, steps]).cumsum(axis=0), problem.mdp
    for number, weights in enumerate(truth):
        policy = problem.expert.policy(mdp, problem.reward.values @ weights)
        walks = jb.demonstrations_table(
            jb.simulate(jax.random.key(number), mdp, policy, episodes=EPISODES_A_TIME, steps=10)
        )
        logs.append(walks.assign(episode=walks["episode"] + number * EPISODES_A_TIME, time=number))
    jb.write_table(pd.concat(logs), tasks.write_task(folder, problem) / "demos.csv")
    return truth


def _turning_back(transitions: pd.DataFrame) -> pd.DataFrame:
    """A feature of each move, which is 1 where it leads to the state before."""
    moves = transitions[["state", "action"]].assign(back=0)
    return pd.concat([moves, moves.assign(back=1, previous_state=transitions["next_state"].astype("Int64"))])


def _plain_nuts(folder: Path) -> None:
    """NumPyro's defaults on the same likelihood. One chain, whose types then need no relabelling."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.diagnostics import effective_sample_size
    from numpyro.infer import MCMC, NUTS

    task = json.loads((folder / "task.json").read_text())
    mdp, count = jb.read_mdp(folder / "transitions.csv", task["discount"]), task["types"]
    demos, reward = jb.read_demonstrations(folder / "demos.csv", mdp), jb.read_features(folder / "features.csv", mdp)
    problem = jb.Problem(
        mdp, demos, reward=reward, prior=task["prior"], expert=jb.MaxEnt(), types=count, type_by=task.get("type_by")
    )
    weights, sd = count * len(reward.names), float(task["prior"].rpartition(",")[2])

    def model() -> None:
        rows = (len(problem.parameters) - weights) // count
        parts = dist.Normal(0, sd).expand([weights]), dist.Dirichlet(np.ones((rows, count)))
        theta = jax.numpy.concatenate([numpyro.sample(str(at), part).ravel() for at, part in enumerate(parts)])
        problem.observe("choices", numpyro.deterministic("theta", theta))

    start, mcmc = time.perf_counter(), MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)
    with jax.enable_x64(True):
        mcmc.run(jax.random.key(0))
    ess = effective_sample_size(np.asarray(mcmc.get_samples()["theta"])[None]).min()
    print(json.dumps({"ess": float(ess), "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    _plain_nuts(Path(sys.argv[1]))
