"""Learners: the reference tasks, a harder study, a user's own agent, Stan, and how the cost grows."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import expit

import jbirl as jb
from benchmarks import tasks
from benchmarks.harness import Bench
from benchmarks.jobs import best_time

VARY = ["gain", "loss", "learning_rate", "forgetting", "stickiness"]
# The Iowa gambling task's decks: what each pays, what it may cost, and how often it does.
GAINS, LOSSES, RISKS = np.array([[1, 1, 0.5, 0.5], [-2.5, -12.5, -0.5, -2.5], [0.5, 0.1, 0.5, 0.1]])
# Of `VARY`, on the scale of g.
TYPICAL, SD = np.array([[4, 2, -2.6, -1.5, 0.3], [5, 2, 1.5, 2.9, 1]])


class OwnLearner(jb.Agent):
    """The model of `decks`, as a user would write it."""

    outcomes, weighs_outcomes = ("gain", "loss"), True
    learning_rate = jb.Parameter("uniform:0,1", 0, 1)
    forgetting = jb.Parameter("uniform:0,1", 0, 1)
    stickiness = jb.Parameter("normal:0,1")

    def start(self, world: jb.World) -> Any:
        return jnp.zeros(len(world.actions)), jnp.zeros(len(world.actions))

    def logits(self, memory: Any, here: jb.Situation) -> Any:
        return self.alpha * memory[0] + self.stickiness * memory[1]

    def update(self, memory: Any, step: jb.Step) -> Any:
        q, last = memory
        learnt = q[step.action] + self.learning_rate * (step.reward - q[step.action])
        return ((1 - self.forgetting) * q).at[step.action].set(learnt), jnp.zeros_like(last).at[step.action].set(1)


def learners(bench: Bench) -> None:
    decks = bench.fit(folder := bench.reference("decks"))
    bench.fit_within(decks, 1, 1)
    bench.fit_within(bench.fit(bench.reference("twostep"), repeat=False), 2, 1.5)
    bench.fit_within(bench.fit(write_iowa(bench.fresh_folder() / "iowa")), 3)
    options = tasks.fit_options(folder, f"--expert={__file__}:OwnLearner")
    own = bench.run("jbirl", "fit", *options, f"--out={bench.fresh_folder()}")
    bench.target("decks by a user's own agent: time ÷ the built-in one's", own.seconds / decks["total"], high=1.5)
    if "CMDSTAN" not in os.environ:
        print("Skipped Stan: set CMDSTAN to the folder of CmdStan, which conda-forge has as `cmdstan`.")
        return
    ours = jb.load_run(decks["folder"], allow_unconverged=True).summary()["ess_bulk"].min() / decks["total"]
    work = "decks: lowest population ESS a second ÷ Stan's, without its compilation"
    bench.target(work, ours / _stan_ess_a_second(folder, bench.fresh_folder()), low=40, counts=decks["counts"])


def learner_scale(bench: Bench) -> None:
    """Of one gradient."""
    base, *larger = (bench.run("benchmarks.learners", *size) for size in ((130, 100), (130, 1000), (1300, 100)))
    for name, process in zip(("trials", "subjects"), larger, strict=True):
        bench.target(
            f"a learner's gradient at 10 times the {name}: time ÷ before", process.result / base.result, high=15
        )
        bench.target("the same: peak memory ÷ before", process.peak_gb / base.peak_gb, high=10)
    small, large = (bench.run("benchmarks.learners", side).result for side in (10, 32))
    bench.target("a learner's gradient in 1,024 states: time ÷ that in 100", large / small, high=2)


def iowa_study(subjects: int, trials: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A log and its truth. Many learn so slowly that only the product of their rate and a weight is known."""
    generator, everyone, rows = np.random.default_rng(0), np.arange(subjects), []
    own = generator.normal(TYPICAL, SD, (subjects, len(VARY)))
    own[:, 2:4] = expit(own[:, 2:4])
    (gain, loss, rate, forgetting, stickiness), (q, last) = own.T[..., None], np.zeros((2, subjects, len(GAINS)))
    for trial in range(trials):
        deck = (q + stickiness * last + generator.gumbel(size=q.shape)).argmax(axis=1)
        won, lost, last = (
            GAINS[deck],
            LOSSES[deck] * (generator.random(subjects) < RISKS[deck]),
            np.eye(len(GAINS))[deck],
        )
        q += np.where(last, rate * (gain * won[:, None] + loss * lost[:, None] - q), -forgetting * q)
        rows.append(pd.DataFrame({"subject": everyone, "episode": trial, "action": deck, "gain": won, "loss": lost}))
    truth = pd.DataFrame(own, pd.Index(everyone, name="subject"), pd.Index(VARY, name="parameter"))
    return pd.concat(rows).sort_values(["subject", "episode"]), truth.stack().rename("value").reset_index()


def write_iowa(folder: Path) -> Path:
    folder.mkdir()
    for name, table in zip(("demos", "truth"), iowa_study(130, 100), strict=True):
        jb.write_table(table, folder / f"{name}.csv")
    model = {"expert": "q-learning", "outcome": VARY[:2], "prior": "normal:0,5", "forgetting": "uniform:0,1"}
    model |= {"stickiness": "normal:0,1", "vary": VARY, "population": "independent"}
    (folder / "task.json").write_text(json.dumps(model))
    return folder


def _stan_ess_a_second(task: Path, scratch: Path) -> float:
    """One chain of 500 + 1,000 draws."""
    log, groups = pd.read_csv(task / "demos.csv"), pd.read_csv(task / "subjects.csv", index_col="subject")["group"]
    log["choice"] = 1 + pd.factorize(log["action"])[0]
    wide = {name: log.pivot(index="subject", columns="episode", values=name) for name in ("choice", "gain", "loss")}
    design = np.eye(groups.nunique())[pd.factorize(groups)[0][groups.index.get_indexer(wide["gain"].index)]][:, 1:]
    data = {name: table.to_numpy().tolist() for name, table in wide.items()} | {"design": design.T.tolist()}
    sizes = *wide["gain"].shape, log["action"].nunique(), design.shape[1]
    data |= dict(zip(("subjects", "trials", "arms", "covariates"), sizes, strict=True))
    (scratch / "data.json").write_text(json.dumps(data))
    shutil.copy(Path(__file__).with_name("decks.stan"), scratch)
    subprocess.run(["make", "STANCFLAGS=--O1", scratch / "decks"], cwd=os.environ["CMDSTAN"], check=True)
    start, settings = time.perf_counter(), "sample num_warmup=500 num_samples=1000 data file=data.json random seed=0"
    subprocess.run([scratch / "decks", *settings.split()], cwd=scratch, check=True, capture_output=True)
    seconds = time.perf_counter() - start
    draws = pd.read_csv(scratch / "output.csv", comment="#").filter(regex="^(typical|spread|effect)")
    return float(jb.diagnose(draws.to_numpy().reshape(2, 500, -1)).ess_bulk.min() / seconds)


def _gradient_seconds(*size: int) -> float:
    """For subjects and trials of a bandit, or for the side of a grid."""
    jax.config.update("jax_enable_x64", True)
    if len(size) == 1:
        mdp = jb.grid_world(size[0])
        walks = jb.simulate(jax.random.key(0), mdp, jb.uniform_policy(mdp), episodes=100, steps=50)
        problem = jb.Problem(mdp, walks, expert=jb.QLearning())
    else:
        agent = jb.QLearning(outcomes=VARY[:2], forgetting="uniform:0,1", stickiness="normal:0,1")
        mdp, demos, _ = jb.read_world_of_log(iowa_study(*size)[0], expert=agent)
        problem = jb.Problem(mdp, demos, expert=agent, prior="normal:0,5", vary=VARY)
    gradient, theta = jax.jit(jax.grad(problem.log_likelihood)), problem.sample_prior(jax.random.key(0), 1).draws[0]
    return best_time(lambda: jax.block_until_ready(gradient(theta)))


if __name__ == "__main__":
    print(_gradient_seconds(*map(int, sys.argv[1:])))
