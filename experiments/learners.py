"""Learners: calibration of a population with a condition, and a hidden reward from a Q-learner's first episodes.

In the calibration all is drawn from the prior: 8 subjects choose between two arms for 60 trials, and a drug in every
other block of 10 shifts each one's learning rate. On FrozenLake the goal pays 1 and a hole costs 1, which only the
learner is told. The same episodes are then fitted by the learner's model and by the planner's.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from calibration import draw_ranks, few_draws, rank_of_first
from common import Experiment, draw_band, log_densities, over_worlds, progress
from matplotlib.figure import Figure

import jbirl as jb

SUBJECTS, TRIALS = 8, 60
EFFECT = "learning_rate:drug[on]"
POPULATION = ("points", "learning_rate", EFFECT, "sd(points)", f"sd({EFFECT})")
OWN = ("points[0]", "learning_rate[0]", f"{EFFECT}[0]", "log likelihood")

ALPHA, RATE, DISCOUNT = 5.0, 0.5, 0.95
MEASURES = {
    "error": "root mean square error of the rewards",
    "coverage": "rewards inside their 90% intervals",
    "correlation": "correlation with the true rewards",
}


def bandit_model() -> jb.Problem:
    """Its choices are random, and give only the design and the arms' payoffs."""
    generator, (subject, episode) = np.random.default_rng(0), np.indices((SUBJECTS, TRIALS)).reshape(2, -1)
    arm = generator.integers(2, size=len(subject))
    points = 1 * (generator.random(len(arm)) < np.where(arm == episode // 20 % 2, 0.8, 0.2))
    log = pd.DataFrame({"subject": subject, "episode": episode, "action": arm, "points": points})
    log["drug"], learner = np.where(episode // 10 % 2, "on", "off"), jb.QLearning(outcomes="points")
    mdp, demos, _ = jb.read_world_of_log(log, expert=learner, keep=["drug"])
    population = {"vary": ["points", "learning_rate"], "population": "independent", "within": "learning_rate:drug"}
    return jb.Problem(mdp, demos, expert=learner, prior="normal:3,1", **population)


def rank_study(experiment: Experiment, model: jb.Problem, number: int) -> dict[str, float]:
    truth = model.sample_prior(experiment.key(0, number), 1).draws[0]
    problem = model.with_demos(jb.replay(experiment.key(1, number), model, truth))
    posterior = jb.sample(experiment.key(2, number), problem, ess=400, allow_unconverged=True, progress=False)
    points, (low, high) = np.vstack([truth, few_draws(posterior)]), posterior.interval
    ranks = dict(zip(problem.parameters, map(rank_of_first, points.T), strict=True))
    ranks["log likelihood"] = rank_of_first(log_densities(problem.log_likelihood, points))
    inside, head = (low < truth) & (truth < high), posterior.summarised
    facts = {"population": inside[head].mean(), "subjects": np.delete(inside, head).mean()}
    return {name: ranks[name] for name in POPULATION + OWN} | facts | {"converged": posterior.converged}


def calibrate(experiment: Experiment, studies: int) -> None:
    model, figure, summary = bandit_model(), Figure(figsize=(9, 4.2)), []
    ranks = pd.DataFrame([rank_study(experiment, model, number) for number in progress(range(studies), "calibration")])
    for axes, name, quantities in zip(
        figure.subplots(1, 2), ("population", "subjects"), (POPULATION, OWN), strict=True
    ):
        summary.append(draw_ranks(axes, name, ranks.assign(coverage=ranks[name]), quantities))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
    figure.supylabel("ECDF less uniform", fontsize="medium")
    experiment.save_table("ranks", ranks, show=False)
    experiment.save_table("calibration", pd.DataFrame(summary))
    experiment.save_figure("learner_calibration", figure)


def two_fits(experiment: Experiment, lake: jb.GymWorld, episodes: int, number: int) -> list[dict[str, object]]:
    mdp, truth = lake.mdp, 1.0 * (lake.letters == "G") - (lake.letters == "H")
    # These give the learner its starts.
    walks = jb.simulate(experiment.key(3), mdp, jb.uniform_policy(mdp), episodes=episodes, steps=1000, start=lake.start)
    learning = jb.Problem(mdp, walks, expert=jb.QLearning(ALPHA), reward_on="arrival")
    demos, rows = jb.replay(experiment.key(4, number), learning, [*truth, RATE]), []
    for name, expert in (("learner", learning.expert), ("planner", jb.Boltzmann(ALPHA))):
        problem = jb.Problem(mdp, demos, expert=expert, reward_on="arrival")
        posterior = jb.sample(experiment.key(5, number), problem, ess=400, allow_unconverged=True, progress=False)
        mean, (low, high) = posterior.mean[: len(truth)], posterior.interval[:, : len(truth)]
        scores = {"error": np.sqrt(np.mean((mean - truth) ** 2)), "correlation": np.corrcoef(mean, truth)[0, 1]}
        scores |= {"coverage": np.mean((low < truth) & (truth < high)), "converged": posterior.converged}
        rows.append({"model": name, "episodes": episodes} | scores)
    return rows


def recover(experiment: Experiment, learners: int) -> None:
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


def main() -> None:
    sizes = {"studies": ([100], [0]), "learners": ([5], [1]), "episodes": ([10, 30, 100], [3])}
    experiment = Experiment.from_command_line(__file__, __doc__, **sizes)
    for part, name in ((calibrate, "studies"), (recover, "learners")):
        if count := experiment.sizes[name][0]:
            part(experiment, count)


if __name__ == "__main__":
    main()
