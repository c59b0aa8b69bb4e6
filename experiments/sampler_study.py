"""PolicyWalk, cooling, NUTS, HMC and MAP on random worlds, each with the same time for a fit.

Compilation is not counted. A method that converges sooner stops there.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from common import Experiment, cloned_policy, draw_band, log_densities, optimal_policy, over_worlds, progress
from jaxtyping import Float, PRNGKeyArray
from matplotlib.figure import Figure

import jbirl as jb

PRIOR, EXPERT, STEPS = "normal:0,5", jb.Boltzmann(alpha=0.5), 10
METHODS = ("hmc", "nuts", "policywalk", "cooling", "map")
BASELINES = {"true reward": "k", "cloning": "tab:brown", "prior draw": "tab:gray"}
QUALITY = {
    "loss": "0-1 loss, demonstrations",
    "held_out_loss": "0-1 loss, held out",
    "regret": "regret",
    "log_posterior_gap": "log posterior below the best",
}
SAMPLING = {"ess_a_second": "lowest bulk ESS a second", "converged": "share converged"}


class Budget(NamedTuple):
    seconds: float
    cooling: jb.CoolingPolicyWalk
    map_steps: int


class Fit(NamedTuple):
    reward: Float[np.ndarray, " states"]
    facts: dict[str, Any]
    result: jb.Posterior | jb.PointEstimate


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def calibrate(key: PRNGKeyArray, problem: jb.Problem, seconds: float, chains: int) -> Budget:
    """Turn seconds into steps for the two optimisers, by timing them once they are compiled."""
    steps = 20
    jb.anneal(key, problem, jb.CoolingPolicyWalk(steps=2, restarts=chains))
    for _ in range(4):
        cooling = jb.CoolingPolicyWalk(steps=steps, restarts=chains)
        steps = max(2, round(steps * seconds / timed(functools.partial(jb.anneal, key, problem, cooling))[1]))
    jb.map_estimate(problem)
    estimate, map_time = timed(lambda: jb.map_estimate(problem))
    return Budget(seconds, cooling, max(2, round(estimate.trace.size * seconds / map_time)))


def fit(key: PRNGKeyArray, method: str, problem: jb.Problem, budget: Budget) -> Fit:
    if method in ("cooling", "map"):
        estimate, seconds = timed(
            lambda: (
                jb.anneal(key, problem, budget.cooling)
                if method == "cooling"
                else jb.map_estimate(problem, max_steps=budget.map_steps)
            )
        )
        return Fit(estimate.theta, {"log_posterior": estimate.log_density, "seconds": seconds}, estimate)
    posterior = jb.sample(
        key,
        problem,
        jb.SAMPLERS[method],
        chains=budget.cooling.restarts,
        max_seconds=budget.seconds,
        allow_unconverged=True,
        progress=False,
    )
    seconds = sum(posterior.seconds.values()) - posterior.seconds["compilation"]
    some = posterior.flat_draws[np.linspace(0, len(posterior.flat_draws) - 1, 4096).astype(int)]
    facts = {
        "log_posterior": log_densities(problem.log_density, np.vstack([some, posterior.mean])).max(),
        "seconds": seconds,
        "ess_a_second": np.nan_to_num(posterior.diagnostics.ess_bulk).min() / seconds,
        "converged": float(posterior.converged),
    }
    return Fit(posterior.mean, facts, posterior)


def tutor_problem(key: PRNGKeyArray, world: jb.RandomWorld, episodes: int) -> jb.Problem:
    demos = jb.simulate(key, world.mdp, jb.tutor_policy(world.mdp, world.reward), episodes=episodes, steps=STEPS)
    return jb.Problem(world.mdp, demos, prior=PRIOR, expert=EXPERT)


def scores(key: PRNGKeyArray, world: jb.RandomWorld, problem: jb.Problem, fits: dict[str, Fit]) -> Iterator[dict]:
    held_out_key, prior_key = jax.random.split(key)
    held_out = tutor_problem(held_out_key, world, 200).demos
    rewards = {"true reward": world.reward, "prior draw": problem.sample_prior(prior_key, 1).draws[0]}
    facts = {name: {"log_posterior": float(problem.log_density(reward))} for name, reward in rewards.items()}
    rewards |= {method: one.reward for method, one in fits.items()}
    facts |= {method: one.facts for method, one in fits.items()}
    best = max(fact["log_posterior"] for fact in facts.values())
    policies = {name: optimal_policy(world.mdp, reward) for name, reward in rewards.items()}
    for method, policy in (policies | {"cloning": cloned_policy(problem.demos)}).items():
        row = {"method": method, "regret": jb.true_regret(world.mdp, world.reward, policy), **facts.get(method, {})}
        for name, demos in (("loss", problem.demos), ("held_out_loss", held_out)):
            row[name] = (demos.counts * (1 - policy)).sum() / demos.n_decisions
        yield row | {"log_posterior_gap": best - row.get("log_posterior", np.nan)}


def plot_measures(summary: pd.DataFrame, measures: dict[str, str]) -> Figure:
    sizes = summary["size"].unique()
    figure = Figure(figsize=(2 + 2.9 * len(sizes), 0.5 + 2.1 * len(measures)))
    grid = figure.subplots(len(measures), len(sizes), sharex=True, sharey="row", squeeze=False)
    for row, (measure, label) in zip(grid, measures.items(), strict=True):
        for axes, size in zip(row, sizes, strict=True):
            for method in (*METHODS, *BASELINES):
                rows = summary[(summary["size"] == size) & (summary["method"] == method)].dropna(subset=measure)
                style = {"color": BASELINES[method], "linestyle": "--"} if method in BASELINES else {}
                if len(rows):
                    draw_band(axes, rows, "episodes", measure, method, **style)
            axes.set_xscale("log")
            if measure in ("regret", "log_posterior_gap", "ess_a_second"):
                axes.set_yscale("symlog", linthresh=1)
        row[0].set_ylabel(label)
        row[0].set_ylim(bottom=0)
    for top, bottom, size in zip(grid[0], grid[-1], sizes, strict=True):
        top.set_title(f"{size}×{size}")
        bottom.set_xlabel(f"trajectories of {STEPS} steps")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def plot_example(world: jb.RandomWorld, fits: dict[str, Fit], budget: Budget) -> Figure:
    figure = Figure(figsize=(13, 7))
    maps, traces, schedules = figure.subfigures(3, 1, height_ratios=[1.1, 1, 1])
    rewards = {"true reward": world.reward} | {method: one.reward for method, one in fits.items()}
    for axes, (name, reward) in zip(maps.subplots(1, len(rewards)), rewards.items(), strict=True):
        unconverged = name in jb.SAMPLERS and not fits[name].facts["converged"]
        title = name + " (not converged)" * unconverged
        image = jb.draw_map(axes, world.mdp, reward, title=title, limits=(-20, 20))
    maps.colorbar(image, ax=maps.axes, label="reward")
    for axes, method in zip(traces.subplots(1, 3, sharey=True), jb.SAMPLERS, strict=True):
        axes.plot(fits[method].result.draws[:4, :, world.reward.argmax()].T, linewidth=0.7)
        axes.set(title=f"{method}: four chains", xlabel="draw", ylabel="a treasure's reward")
    schedule, cooling, climb = schedules.subplots(1, 3)
    schedule.semilogy(budget.cooling.temperatures)
    schedule.set(title="cooling schedule", xlabel="pass over the rewards", ylabel="temperature")
    best = max(fits[method].result.log_density for method in ("cooling", "map"))
    for axes, method, step in ((cooling, "cooling", "pass over the rewards"), (climb, "map", "L-BFGS step")):
        axes.plot(best - fits[method].result.trace[:8].T, linewidth=0.7)
        axes.set_yscale("symlog", linthresh=0.1)
        axes.set(title=method, xlabel=step, ylabel="log posterior below the best", ylim=(0, None))
    return figure


def cooling_against_walk(rows: pd.DataFrame) -> pd.DataFrame:
    """Cooling's figure less the plain walk's, world by world."""
    measures = ["log_posterior", "held_out_loss", "regret"]
    by_method = rows.set_index(["method", "size", "episodes", "world"])[measures]
    difference = (by_method.loc["cooling"] - by_method.loc["policywalk"]).reset_index()
    return over_worlds(difference, ["size", "episodes"], measures)


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    sizes, worlds, amounts, seconds = ([5], 2, [1, 10], 0.2) if experiment.quick else ([5, 8, 10], 20, [1, 10, 100], 1)
    rows = []
    for size in sizes:
        trial = tutor_problem(experiment.key(0, size), jb.random_world(experiment.key(1, size), size), 10)
        budget = calibrate(experiment.key(2, size), trial, seconds, chains=32)
        for number in progress(range(worlds), f"{size}×{size} worlds"):
            world = jb.random_world(experiment.key(3, size, number), size)
            for episodes in amounts:
                demos_key, fit_key, score_key = jax.random.split(experiment.key(4, size, number, episodes), 3)
                problem = tutor_problem(demos_key, world, episodes)
                fits = {method: fit(fit_key, method, problem, budget) for method in METHODS}
                place = {"size": size, "episodes": episodes, "world": number}
                rows += [place | row for row in scores(score_key, world, problem, fits)]
            experiment.save_table("runs", pd.DataFrame(rows), show=False)
            if number == 0:
                experiment.save_figure(f"example_{size}", plot_example(world, fits, budget))
    runs = pd.DataFrame(rows)
    summary = over_worlds(runs, ["size", "episodes", "method"], [*QUALITY, *SAMPLING, "seconds"])
    experiment.save_table("summary", summary)
    experiment.save_table("cooling_against_walk", cooling_against_walk(runs))
    experiment.save_figure("quality", plot_measures(summary, QUALITY))
    experiment.save_figure("sampling", plot_measures(summary, SAMPLING))


if __name__ == "__main__":
    main()
