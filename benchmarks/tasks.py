"""Tasks in the layout of the reference ones: `transitions.csv`, `demos.csv`, `task.json` and `truth.csv`."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

import jbirl as jb

FILES = ("transitions", "demos", "features", "subjects", "preferences", "segments")

PerParameter = Float[np.ndarray, " parameters"]


def grid_problem(
    size: int, decisions: int, *, discount: float = 0.9, alpha: float = 2.0, features: int = 0
) -> tuple[jb.Problem, Float[np.ndarray, " parameters"]]:
    """A slippery grid, true parameters drawn from the prior, and a Boltzmann expert's episodes of ten steps."""
    mdp, generator, expert = jb.grid_world(size, discount=discount), np.random.default_rng(size), jb.Boltzmann(alpha)
    truth = generator.normal(size=features or mdp.n_states)
    table = generator.normal(size=(mdp.n_states, features)) / max(features, 1) ** 0.5
    policy = expert.policy(mdp, table @ truth if features else truth)
    demos = jb.simulate(jax.random.key(size), mdp, policy, episodes=decisions // 10, steps=10)
    reward = jb.Features(table, [f"f{index}" for index in range(features)]) if features else None
    return jb.Problem(mdp, demos, prior="normal:0,1", expert=expert, reward=reward), truth


def taxi_problem() -> jb.Problem:
    taxi = jb.gym_world("Taxi-v4", 0.95)
    tutor = jb.tutor_policy(taxi.mdp, taxi.reward, accuracy=1.0)
    return jb.Problem(
        taxi.mdp, jb.simulate(jax.random.key(0), taxi.mdp, tutor, episodes=200, steps=100, start=taxi.start)
    )


def write_task(folder: Path, problem: jb.Problem, truth: PerParameter | None = None) -> Path:
    folder.mkdir()
    mdp, expert = problem.mdp, problem.expert
    jb.write_table(jb.transitions_table(mdp), folder / "transitions.csv")
    jb.write_table(jb.demonstrations_table(problem.demos), folder / "demos.csv")
    if truth is not None:
        jb.write_table(pd.DataFrame({"parameter": problem.parameters, "value": truth}), folder / "truth.csv")
    if isinstance(problem.reward, jb.Features):
        features = pd.DataFrame(problem.reward.values, pd.Index(mdp.states, name="state"), list(problem.reward.names))
        jb.write_table(features, folder / "features.csv")
    settings = {"discount": mdp.discount, "expert": expert.name, "alpha": expert.alpha, "prior": problem.prior}
    (folder / "task.json").write_text(json.dumps(settings))
    return folder


def copy_of(task: Path, folder: Path, *left_out: str) -> Path:
    """Without its reference, which is for other inputs."""
    shutil.copytree(task, folder, ignore=shutil.ignore_patterns("reference.csv", *left_out)).chmod(0o700)
    return folder


def write_preferences(folder: Path, judge: str, *, ends: bool = False, count: int = 10_000, steps: int = 10) -> Path:
    """Each judgement is of two random walks of its own, in a slippery 10×10 grid with six features.

    If it `ends`, that is in its last cell, nothing is discounted, and the features are costs.
    """
    (problem, truth), start = grid_problem(10, 10, features=6), None
    if ends:
        mdp = jb.read_mdp(jb.transitions_table(problem.mdp).query("state != '99'"), 1)
        costs, truth = jb.Features(np.abs(problem.reward.values), problem.reward.names), -np.abs(truth)
        # Too far from the end for any walk to reach it.
        start = np.array([sum(divmod(int(cell), 10)) < 18 - steps for cell in mdp.states], float)
        demos = jb.simulate(jax.random.key(0), mdp, jb.uniform_policy(mdp), episodes=1, steps=1)
        problem, start = jb.Problem(mdp, demos, prior="normal:0,1", reward=costs), start / start.sum()
    mdp, reward = problem.mdp, problem.reward.values @ truth
    walks = jb.simulate(jax.random.key(0), mdp, jb.uniform_policy(mdp), episodes=2 * count, steps=steps, start=start)
    _, state, action, next_state = (part.reshape(-1, steps) for part in walks.steps)
    q, values = (getattr(jb.solve(mdp, reward), name) for name in ("q", "values"))
    terms = q[state, action] - values[state] if judge == "regret" else reward[np.hstack([state, next_state[:, -1:]])]
    scores, first = terms @ mdp.discount ** np.arange(terms.shape[1]), 2 * np.arange(count)
    second_wins = np.random.default_rng(0).logistic(size=count) > scores[first] - scores[first + 1]
    write_task(folder, problem, truth).joinpath("demos.csv").unlink()
    jb.write_table(jb.demonstrations_table(walks), folder / "segments.csv")
    jb.write_table(
        pd.DataFrame({"better": first + second_wins, "worse": first + ~second_wins}), folder / "preferences.csv"
    )
    (folder / "task.json").write_text(json.dumps({"discount": mdp.discount, "prior": problem.prior, "judge": judge}))
    return folder


def fit_options(folder: Path, *changes: str) -> list[str]:
    """The task's own options, but for those in `changes`."""
    settings = json.loads((folder / "task.json").read_text())
    files = {name: folder / f"{name}.csv" for name in FILES}
    settings |= {name: file for name, file in files.items() if file.exists()}
    changed = {change.removeprefix("--").partition("=")[0] for change in changes}
    own = {
        name: value if isinstance(value, list) else [value] for name, value in settings.items() if name not in changed
    }
    return [*(f"--{name.replace('_', '-')}={value}" for name, values in own.items() for value in values), *changes]


def agrees(folder: Path, mean: PerParameter, sd: PerParameter, ess: PerParameter) -> bool | None:
    """Means within 4.5 Monte Carlo errors plus 0.01 sd, and sds within 10% at an ESS of 4,000. None if no reference."""
    if not (folder / "reference.csv").exists():
        return None
    reference = pd.read_csv(folder / "reference.csv")
    allowed = 4.5 * np.hypot(reference["mcse"], sd / np.sqrt(ess)) + 0.01 * reference["sd"]
    same_sd = ess.min() < 4000 or np.allclose(sd, reference["sd"], rtol=0.1, atol=0)
    return bool(same_sd and (np.abs(mean - reference["mean"]) <= allowed).all())


def coverage(folder: Path, posterior: jb.Posterior) -> float | None:
    """The share of the true parameters within their 90% intervals."""
    if not (folder / "truth.csv").exists():
        return None
    truth = pd.read_csv(folder / "truth.csv", dtype={"subject": str, "parameter": str})
    table = (posterior.by_subject() if "subject" in truth else posterior.summary()).reset_index().merge(truth)
    return float(table["value"].between(table["q05"], table["q95"]).mean())
