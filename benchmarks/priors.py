"""Priors that learn, and many small fits in one process."""

from __future__ import annotations

import jax
import pandas as pd

import jbirl as jb
from benchmarks import tasks
from benchmarks.harness import Bench


def learned_priors(bench: Bench) -> None:
    for name, prior, most in (("grid10", "shrink:1", 0.2), ("grid10", "sparse:1", 0.6), ("mouse", "shrink:1", 0.4)):
        bench.fit_within(bench.fit(bench.reference(name), f"--prior={prior}", repeat=False), most)
    bench.fit(bench.reference("wide12"), "--prior=shrink:10", repeat=False)


def objectworld(bench: Bench) -> None:
    """32×32 with `smooth`, from eight demonstrations."""
    world, expert = jb.objectworld(jax.random.key(1)), jb.MaxEnt(5.0)
    demos = jb.simulate(jax.random.key(0), world.mdp, expert.policy(world.mdp, world.reward), episodes=8, steps=8)
    problem = jb.Problem(world.mdp, demos, prior="normal:0,1", reward=world.features, expert=expert)
    task = tasks.write_task(bench.fresh_folder() / "32×32 Objectworld", problem)
    bench.fit_within(bench.fit(task, "--prior=smooth:1", repeat=False), 8, 2)


def small_fits(bench: Bench) -> None:
    """The experiment on the QVIRL paper's 100 grids."""
    process = bench.run("benchmarks.priors", "--best_end=1", f"--out={(out := bench.fresh_folder())}")
    runs = pd.read_csv(out / "runs.csv")
    counts, coverage = bool(runs["converged"].all()), runs["coverage"].mean()
    bench.record("small fits", {"seconds": process.seconds, "compiling after the first": runs["compiling"][1:].sum()})
    bench.within("100 small fits", process, 3, counts=counts)
    bench.target("100 small fits: share of the truth in the 90% intervals", coverage, 0.885, 0.915, counts=counts)


if __name__ == "__main__":
    import runpy
    import sys
    from pathlib import Path

    script = Path(__file__).parent.parent / "experiments" / "qvirl_grids.py"
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")
