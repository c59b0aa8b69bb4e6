"""Regret against the number of demonstrated decisions, at the states that jbirl asks for and at random ones."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd
from common import Experiment, draw_band, over_worlds, progress
from matplotlib.figure import Figure

import jbirl as jb

STRATEGIES = ("chosen", "random")
# A few decisions can leave two modes, between which chains move slowly.
MAX_DRAWS = 100_000


def learning_curve(
    experiment: Experiment, untaught: jb.Posterior, number: int, strategy: str, rounds: int
) -> Iterator[dict]:
    model = untaught.require_problem()
    mdp, truth = model.mdp, model.sample_prior(experiment.key(1, number), 1).draws[0]
    expert, learner = (
        model.expert.policy(mdp, truth),
        jb.ActiveLearner(experiment.key(2, number), untaught, max_draws=MAX_DRAWS),
    )
    for asked in range(1, rounds + 1):
        state = learner.ask()[0] if strategy == "chosen" else None
        demos = jb.simulate(experiment.key(3, number, asked), mdp, expert, episodes=1, steps=1, start=state)
        regret = jb.true_regret(mdp, truth, jb.mean_policy(learner.tell(demos)))
        yield {"strategy": strategy, "world": number, "decisions": asked, "regret": regret}


def savings(summary: pd.DataFrame) -> pd.DataFrame:
    """How many chosen decisions first match the mean regret of each number of random ones."""
    chosen, random = (summary[summary["strategy"] == name].set_index("decisions")["regret"] for name in STRATEGIES)
    needed = [chosen.index[chosen <= regret].min() for regret in random]
    return pd.DataFrame({"random_decisions": random.index, "regret": random.to_numpy(), "chosen_decisions": needed})


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    size, worlds, rounds = (3, 2, 3) if experiment.quick else (4, 50, 20)
    model = jb.Problem(jb.grid_world(size), expert=jb.Boltzmann(3.0))
    untaught = jb.sample(experiment.key(0), model, chains=16, progress=False)
    rows = []
    for number in progress(range(worlds), "worlds"):
        for strategy in STRATEGIES:
            rows += learning_curve(experiment, untaught, number, strategy, rounds)
    runs = pd.DataFrame(rows)
    summary = over_worlds(runs, ["strategy", "decisions"], ["regret"])

    figure = Figure(figsize=(5.5, 3.6))
    axes = figure.subplots()
    for strategy in STRATEGIES:
        draw_band(axes, summary[summary["strategy"] == strategy], "decisions", "regret", f"{strategy} states")
    axes.set(xlabel="demonstrated decisions", ylabel="true regret of the mean policy", ylim=(0, None))
    axes.legend()
    experiment.save_table("runs", runs, show=False)
    experiment.save_table("summary", summary, show=False)
    experiment.save_table("savings", savings(summary))
    experiment.save_figure("queries", figure)


if __name__ == "__main__":
    main()
