"""What the prior, α, the lapse rate and the reward model do to the posterior, as demonstrations accumulate."""

from __future__ import annotations

from typing import NamedTuple

import jax
import pandas as pd
from common import Experiment, draw_band, optimal_policy, over_worlds, progress, recovery
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure

import jbirl as jb

SIZE, STEPS, ALPHA = 5, 5, 0.5


class Setting(NamedTuple):
    tutor: bool = False
    """Whether the demonstrator is the tutor, or else a Boltzmann expert at ALPHA."""
    prior: str = "normal:0,8"
    alpha: float = ALPHA
    lapse: float = 0.0
    features: bool = False


QUESTIONS = {
    "Prior": {
        "Gaussian": Setting(),
        "uniform": Setting(prior="uniform:-25,25"),
        "Beta": Setting(prior="beta:3,5,-20,35"),
    },
    "Rationality": {
        "right α": Setting(),
        "α 4 times too low": Setting(alpha=ALPHA / 4),
        "α 4 times too high": Setting(alpha=ALPHA * 4),
    },
    "The tutor": {"no lapse rate": Setting(tutor=True), "lapse rate 0.05": Setting(tutor=True, lapse=0.05)},
    "Reward model": {"a reward a cell": Setting(), "five terrain features": Setting(features=True)},
}
MEASURES = {"error": "RMS error of reward differences", "regret": "regret", "coverage": "share in the 90% intervals"}


def measure(key: PRNGKeyArray, world: jb.RandomWorld, setting: Setting, episodes: int) -> dict[str, float]:
    mdp, (demos_key, fit_key) = world.mdp, jax.random.split(key)
    policy = jb.tutor_policy(mdp, world.reward) if setting.tutor else jb.Boltzmann(ALPHA).policy(mdp, world.reward)
    problem = jb.Problem(
        mdp,
        jb.simulate(demos_key, mdp, policy, episodes=episodes, steps=STEPS),
        prior=setting.prior,
        expert=jb.Boltzmann(setting.alpha, setting.lapse),
        reward=world.features if setting.features else None,
    )
    posterior = jb.sample(fit_key, problem, max_draws=2000, allow_unconverged=True, progress=False)
    rewards = posterior.flat_draws @ world.features.values.T if setting.features else posterior.flat_draws
    level = rewards.mean(axis=1)
    return {
        **recovery(rewards, world.reward),
        "regret": jb.true_regret(mdp, world.reward, optimal_policy(mdp, rewards.mean(axis=0))),
        "sd_of_differences": (rewards - level[:, None]).std(axis=0).mean(),
        "sd_of_level": level.std(),
        "converged": float(posterior.converged),
    }


def plot_questions(summary: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(12, 7))
    grid = figure.subplots(len(MEASURES), len(QUESTIONS), sharex=True, sharey="row")
    for column, (question, settings) in zip(grid.T, QUESTIONS.items(), strict=True):
        for axes, name in zip(column, MEASURES, strict=True):
            for label in settings:
                draw_band(axes, summary[summary["setting"] == label], "decisions", name, label)
        column[0].set(title=question, xscale="log")
        column[0].legend()
        column[-1].axhline(0.9, color="k", linestyle=":", linewidth=0.8)
        column[-1].set_xlabel("decisions")
    for axes, label in zip(grid[:, 0], MEASURES.values(), strict=True):
        axes.set_ylabel(label)
    return figure


def plot_narrowing(summary: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(5.5, 3.4))
    axes, cells = figure.subplots(), summary[summary["setting"] == "a reward a cell"]
    draw_band(axes, cells, "decisions", "sd_of_differences", "a cell less the mean of all")
    draw_band(axes, cells, "decisions", "sd_of_level", "the mean of all cells")
    axes.axhline(8 / SIZE, color="k", linestyle=":", linewidth=0.8, label="the prior sd of that mean")
    axes.set(xscale="log", xlabel="decisions", ylabel="posterior sd", ylim=(0, None))
    axes.legend()
    return figure


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    worlds, amounts = (1, [2, 20]) if experiment.quick else (20, [2, 20, 200, 2000])
    labelled = {label: setting for settings in QUESTIONS.values() for label, setting in settings.items()}
    rows = []
    for number in progress(range(worlds), "worlds"):
        world = jb.random_world(experiment.key(0, number), SIZE)
        for episodes in amounts:
            key = experiment.key(1, number, episodes)
            found = {setting: measure(key, world, setting, episodes) for setting in set(labelled.values())}
            place = {"decisions": episodes * STEPS, "world": number}
            rows += [{"setting": label, **place, **found[setting]} for label, setting in labelled.items()]
    runs = pd.DataFrame(rows)
    summary = over_worlds(runs, ["setting", "decisions"], [*MEASURES, "sd_of_differences", "sd_of_level", "converged"])
    experiment.save_table("runs", runs, show=False)
    experiment.save_table("summary", summary)
    experiment.save_figure("priors", plot_questions(summary))
    experiment.save_figure("narrowing", plot_narrowing(summary))


if __name__ == "__main__":
    main()
