"""Does the value at risk bound the true regret, and which policy has the least? Worlds come from the prior."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from common import Experiment, cloned_policy, optimal_policy, over_worlds, progress, world_from_prior
from matplotlib.figure import Figure

import jbirl as jb

LEVEL = 0.95


def policies_in_world(experiment: Experiment, model: jb.Problem, number: int) -> Iterator[dict]:
    truth, problem = world_from_prior(experiment.key(0, number), model, episodes=6, steps=5)
    posterior = jb.sample(experiment.key(1, number), problem, progress=False)
    policies = {
        "mean": jb.mean_policy(posterior),
        "CVaR": jb.cvar_policy(posterior, level=LEVEL),
        "MAP": optimal_policy(problem.mdp, jb.map_estimate(problem).theta),
        "cloning": cloned_policy(problem.demos),
    }
    for name, policy in policies.items():
        risk, regret = jb.assess_risk(posterior, policy, level=LEVEL), jb.true_regret(problem.mdp, truth, policy)
        yield {
            "policy": name,
            "world": number,
            "regret": regret,
            "value_at_risk": risk.regret_var,
            "posterior_cvar": risk.regret_cvar,
            "under_var": float(regret <= risk.regret_var),
            "under_bound": float(regret <= risk.regret_var_bound),
        }


def tail_of_regret(runs: pd.DataFrame) -> pd.DataFrame:
    """The mean true regret in each policy's worst 1 − LEVEL of the worlds, with a 95% bootstrap interval."""
    rows = []
    for name, regrets in runs.groupby("policy", sort=False)["regret"]:
        samples = np.vstack([regrets, np.random.default_rng(0).choice(regrets, (2000, len(regrets)))])
        tails = np.sort(samples)[:, -max(1, round((1 - LEVEL) * len(regrets))) :].mean(axis=1)
        low, high = np.quantile(tails[1:], [0.025, 0.975])
        rows.append({"policy": name, "tail_regret": tails[0], "tail_regret_low": low, "tail_regret_high": high})
    return pd.DataFrame(rows)


def plot(runs: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 3.6))
    bounds, tails = figure.subplots(1, 2)
    mean = runs[runs["policy"] == "mean"]
    bounds.scatter(mean["value_at_risk"], mean["regret"], s=9, c=np.where(mean["under_var"], "tab:blue", "tab:red"))
    bounds.axline((0, 0), slope=1, color="k", linewidth=0.8)
    title = f"The mean policy: {mean['under_var'].mean():.1%} under the line"
    bounds.set(xlabel=f"{LEVEL:.0%} value at risk", ylabel="true regret", title=title)
    for name, regrets in runs.groupby("policy", sort=False)["regret"]:
        tails.ecdf(regrets, complementary=True, label=name)
    tails.set(xlabel="true regret", ylabel="share of worlds with more", yscale="log", title="The tail of each policy")
    tails.legend()
    return figure


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    size, worlds = (3, 3) if experiment.quick else (5, 200)
    model = jb.Problem(jb.grid_world(size), expert=jb.Boltzmann(2.0))
    runs = pd.DataFrame(
        [row for n in progress(range(worlds), "worlds") for row in policies_in_world(experiment, model, n)]
    )
    summary = over_worlds(runs, ["policy"], ["regret", "posterior_cvar", "under_var", "under_bound"])
    experiment.save_table("runs", runs, show=False)
    experiment.save_table("summary", summary.merge(tail_of_regret(runs)))
    experiment.save_figure("risk", plot(runs))
    print(f"The binomial standard error of a share of {LEVEL} is {np.sqrt(LEVEL * (1 - LEVEL) / worlds):.3f}.")


if __name__ == "__main__":
    main()
