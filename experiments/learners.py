"""A hidden reward from a Q-learner's first episodes on FrozenLake, by the learner's model and by the planner's.

The goal pays 1 and a hole costs 1, which only the learner is told.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from common import Experiment, draw_band, over_worlds, progress
from matplotlib.figure import Figure

import jbirl as jb

ALPHA, RATE, DISCOUNT = 5.0, 0.5, 0.95
MEASURES = {
    "error": "root mean square error of the rewards",
    "coverage": "rewards inside their 90% intervals",
    "correlation": "correlation with the true rewards",
}


def two_fits(experiment: Experiment, lake: jb.GymWorld, episodes: int, number: int) -> list[dict[str, object]]:
    mdp, truth = lake.mdp, 1.0 * (lake.letters == "G") - (lake.letters == "H")
    # These give the learner its starts.
    walks = jb.simulate(experiment.key(3), mdp, jb.uniform_policy(mdp), episodes=episodes, steps=1000, start=lake.start)
    learning = jb.Problem(mdp, walks, expert=jb.QLearning(ALPHA), reward_on="arrival")
    demos, rows = jb.replay(experiment.key(4, number), learning, [*truth, RATE]), []
    for name, expert in (("learner", learning.expert), ("planner", jb.Boltzmann(ALPHA))):
        problem = jb.Problem(mdp, demos, expert=expert, reward_on="arrival")
        limits = {"ess": 400, "chains": 16, "max_draws": 2000, "allow_unconverged": True}
        posterior = jb.sample(experiment.key(5, number), problem, **limits, progress=False)
        mean, (low, high) = posterior.mean[: len(truth)], posterior.interval[:, : len(truth)]
        scores = {"error": np.sqrt(np.mean((mean - truth) ** 2)), "correlation": np.corrcoef(mean, truth)[0, 1]}
        scores |= {"coverage": np.mean((low < truth) & (truth < high)), "converged": posterior.converged}
        rows.append({"model": name, "episodes": episodes} | scores)
    return rows


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__, learners=([8], [1]), episodes=([10, 30, 100], [3]))
    learners = experiment.sizes["learners"][0]
    lake = jb.gym_world("FrozenLake-v1", DISCOUNT)
    cases = [(episodes, number) for episodes in experiment.sizes["episodes"] for number in range(learners)]
    rows = [row for case in progress(cases, "FrozenLake") for row in two_fits(experiment, lake, *case)]
    summary = over_worlds(pd.DataFrame(rows), ["model", "episodes"], [*MEASURES, "converged"])
    figure = Figure(figsize=(11, 3.2))
    for axes, (measure, title) in zip(figure.subplots(1, 3), MEASURES.items(), strict=True):
        for name, own in summary.groupby("model", sort=False):
            draw_band(axes, own, "episodes", measure, name)
        axes.set(title=title, xlabel="the learner's first episodes")
    figure.axes[0].legend()
    experiment.save_table("frozen_lake", summary)
    experiment.save_figure("hidden_reward", figure)


if __name__ == "__main__":
    main()
