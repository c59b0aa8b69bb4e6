"""`shrink` and `sparse` beside three fixed priors, on random worlds of treasure and hazards."""

from __future__ import annotations

import jax
import numpy as np
import pandas as pd
from common import Experiment, optimal_policy, over_worlds, progress, recovery
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure

import jbirl as jb

ALPHA, STEPS, EPISODES_A_CELL = 0.5, 5, 2
PRIORS = "shrink:8", "sparse:15", "normal:0,8", "uniform:-25,25", "beta:3,5,-20,35"
MEASURES = {"error": "RMS error", "regret": "regret", "loss": "held-out 0-1 loss"}


def measure(key: PRNGKeyArray, size: int, prior: str) -> dict[str, float]:
    """The same key gives every prior the same world and demonstrations."""
    world_key, fit_key, *demos_keys = jax.random.split(key, 4)
    (mdp, reward, *_), expert = jb.random_world(world_key, size), jb.Boltzmann(ALPHA)
    settings = {"episodes": EPISODES_A_CELL * mdp.n_states, "steps": STEPS}
    demos, held_out = (jb.simulate(one, mdp, expert.policy(mdp, reward), **settings) for one in demos_keys)
    problem = jb.Problem(mdp, demos, prior=prior, expert=expert)
    posterior = jb.sample(fit_key, problem, ess=400, chains=16, max_draws=2000, allow_unconverged=True, progress=False)
    rewards = posterior.flat_draws[:, posterior.part("reward")]
    return {
        **recovery(rewards, reward),
        "regret": jb.true_regret(mdp, reward, optimal_policy(mdp, rewards.mean(axis=0))),
        "loss": jb.zero_one_loss(mdp, rewards.mean(axis=0), held_out),
        "converged": float(posterior.converged),
    }


def plot(summary: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 2.8))
    for axes, (name, label) in zip(figure.subplots(1, len(MEASURES), sharey=True), MEASURES.items(), strict=True):
        for at, (size, rows) in enumerate(summary.groupby("size")):
            heights, errors = -np.arange(len(rows)) - 0.15 * at, 2 * rows[f"{name}_se"]
            axes.errorbar(rows[name], heights, xerr=errors, fmt="o", markersize=4, label=f"{size}×{size}")
        axes.set(xlabel=f"{label} ± 2 standard errors", xlim=(0, None))
        axes.set_yticks(-np.arange(len(rows)), rows["prior"])
    axes.legend()
    return figure


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__, worlds=([20], [1]), size=([5, 8, 10], [3]))
    (worlds, *_), sizes = experiment.sizes.values()
    runs = pd.DataFrame(
        {"size": size, "prior": prior, "world": number, **measure(experiment.key(size, number), size, prior)}
        for size in sizes
        for prior in (PRIORS[:1] if experiment.quick else PRIORS)
        for number in progress(range(worlds), f"{prior} at {size}×{size}")
    )
    summary = over_worlds(runs, ["size", "prior"], [*MEASURES, "coverage", "converged"], errors=True)
    experiment.save_table("runs", runs, show=False)
    experiment.save_table("summary", summary)
    experiment.save_figure("learned_priors", plot(summary))


if __name__ == "__main__":
    main()
