"""Simulation-based calibration of types, switching, drift, and a population of learners with a condition.

Types are renumbered in a fit, so only quantities that do not depend on their numbers are ranked.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np
import pandas as pd
from calibration import draw_ranks, few_draws, rank_of_first
from common import Experiment, log_densities, progress
from matplotlib.figure import Figure

import jbirl as jb

GRID = jb.grid_world(3, discount=0.7)
MODEL = {"reward": jb.Features(np.random.default_rng(0).normal(size=(9, 2)), "xy"), "prior": "normal:0,1"}
SUBJECTS, STEPS, DAYS, TRIALS = 24, 12, 8, 40

Quantities = dict[str, Callable[[pd.DataFrame], pd.Series]]
OF_TYPES: Quantities = {
    "mean x": lambda draws: draws["share[1]"] * draws["x[1]"] + draws["share[2]"] * draws["x[2]"],
    "gap in y": lambda draws: (draws["y[1]"] - draws["y[2]"]).abs(),
    "larger share": lambda draws: draws[["share[1]", "share[2]"]].max(axis=1),
}


def walkers(**model: object) -> jb.Problem:
    """Only the design of its demonstrations is used."""
    walks = jb.simulate(jax.random.key(0), GRID, jb.uniform_policy(GRID), episodes=SUBJECTS, steps=STEPS)
    log = jb.demonstrations_table(walks)
    log = log.assign(subject=log["episode"], day=log["episode"] % DAYS)
    return jb.Problem(GRID, jb.read_demonstrations(log, GRID, keep=["day"]), expert=jb.MaxEnt(), **MODEL, **model)


def learners() -> jb.Problem:
    generator, (subject, trial) = np.random.default_rng(0), np.divmod(np.arange(8 * TRIALS), TRIALS)
    arm = generator.integers(2, size=len(trial))
    log = pd.DataFrame({"subject": subject, "episode": trial, "state": "start", "action": arm})
    log = log.assign(
        points=1.0 * (generator.random(len(arm)) < 0.3 + 0.4 * arm), drug=np.where(trial % 20 < 10, "off", "on")
    )
    bandit = jb.read_mdp(pd.DataFrame({"state": "start", "action": [0, 1], "next_state": "end", "probability": 1}), 1)
    expert = jb.QLearning(outcomes=["points"])
    demos = jb.read_demonstrations(log, bandit, keep=["drug"], expert=expert)
    return jb.Problem(bandit, demos, expert=expert, prior="normal:2,1", vary="learning_rate", within="drug")


def named(*names: str) -> Quantities:
    return {name: lambda draws, name=name: draws[name] for name in names}


CASES: dict[str, tuple[Callable[[], jb.Problem], Quantities]] = {
    "types by subject": (lambda: walkers(types=2), OF_TYPES),
    "switching": (
        lambda: walkers(types=2, type_by="decision"),
        OF_TYPES | {"switches": lambda draws: draws["switch[1,2]"] + draws["switch[2,1]"]},
    ),
    "drift": (lambda: walkers(drift="day", vary="none"), named("x", "drift(x)", "drift(y)", f"change(y)[{DAYS - 1}]")),
    "learners with a condition": (
        learners,
        named(
            "points",
            "learning_rate:drug[on]",
            "sd(learning_rate)",
            "sd(learning_rate:drug[on])",
            "learning_rate:drug[on][0]",
        ),
    ),
}


def rank_study(experiment: Experiment, model: jb.Problem, quantities: Quantities, path: tuple[int, int]) -> dict:
    truth = model.sample_prior(experiment.key(0, *path), 1).draws[0]
    problem = model.with_demos(jb.replay(experiment.key(1, *path), model, truth))
    posterior = jb.sample(experiment.key(2, *path), problem, ess=400, allow_unconverged=True, progress=False)
    points = pd.DataFrame(np.vstack([truth, few_draws(posterior)]), columns=list(problem.parameters))
    values = {name: of(points).to_numpy() for name, of in quantities.items()}
    values["log likelihood"] = log_densities(problem.log_likelihood, points.to_numpy())
    ranks = {name: rank_of_first(own) for name, own in values.items()}
    return ranks | {"coverage": np.mean([5 <= rank < 95 for rank in ranks.values()]), "converged": posterior.converged}


def main() -> None:
    sizes = {"studies": ([200], [2]), "cases": (list(range(len(CASES))), [0])}
    experiment, runs, summary = Experiment.from_command_line(__file__, __doc__, **sizes), [], []
    figure = Figure(figsize=(3.4 * len(experiment.sizes["cases"]) + 0.5, 3.8))
    panels = figure.subplots(1, len(experiment.sizes["cases"]), squeeze=False)[0]
    for axes, index in zip(panels, experiment.sizes["cases"], strict=True):
        name, (make, quantities) = list(CASES.items())[index]
        model, studies = make(), progress(range(experiment.sizes["studies"][0]), name)
        rows = pd.DataFrame([rank_study(experiment, model, quantities, (index, number)) for number in studies])
        found = draw_ranks(axes, name, rows, [*quantities, "log likelihood"])
        in_band = {key: found.pop(key) for key in list(found) if key.endswith(" in band")}
        summary.append(found | {"quantities": len(in_band), "in band": sum(in_band.values())})
        runs.append(rows.assign(case=name))
        axes.legend(fontsize=7)
    figure.supylabel("ECDF less uniform", fontsize="medium")
    experiment.save_table("ranks", pd.concat(runs), show=False)
    experiment.save_table("summary", pd.DataFrame(summary))
    experiment.save_figure("calibration", figure)


if __name__ == "__main__":
    main()
