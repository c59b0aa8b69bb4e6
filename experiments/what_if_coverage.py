"""Do 90% intervals for a what-if hold the truth 90% of the time?

Each world is a machine that wears out at unknown rates, and operators who differ in what a replacement costs
them. All is drawn from the priors. The what-if is the long-run rate of replacement at twice that cost, as a mean over the
operators. Beside the whole posterior's interval are two shortcuts: the same draws with the rates of wear fixed at
their estimates, and the typical operator alone.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from common import Experiment, over_worlds, progress
from matplotlib.figure import Figure

import jbirl as jb

WORLDS, OPERATORS, DECISIONS, WORN_OUT = 60, 60, 12, 5
QUESTION = {"set": {"cost": "2*cost"}, "long_run": True}
PRIOR = {"cost": "lognormal:1,0.2", "wear": "normal:1,0.2", "sd(cost)": "uniform:0.5,1"}


def machines() -> jb.Problem:
    """Its decisions only say who operates a machine, and for how long."""
    moves = [(age, "replace", 0) for age in range(WORN_OUT + 1)]
    moves += [(age, "keep", min(age + step, WORN_OUT)) for age in range(WORN_OUT + 1) for step in (0, 1)]
    table = pd.DataFrame(moves, columns=["state", "action", "next_state"]).drop_duplicates()
    pairs = table[["state", "action"]].drop_duplicates()
    keeps = pairs["action"] == "keep"
    world = jb.read_mdp(table, 0.9)
    features = jb.read_features(pairs.assign(cost=keeps - 1.0, wear=-1.0 * pairs["state"] * keeps), world)
    operator, step = np.divmod(np.arange(OPERATORS * DECISIONS), DECISIONS)
    log = pd.DataFrame({"subject": operator, "episode": 0, "step": step, "state": 0, "action": "keep", "next_state": 0})
    demos = jb.read_demonstrations(log, world)
    return jb.Problem(world, demos, reward=features, prior=PRIOR, expert=jb.MaxEnt(), vary="cost")


def rates(run: jb.Posterior | jb.Problem, draws: np.ndarray | int) -> np.ndarray:
    return jb.predict(run, draws=draws, **QUESTION).draws("action", "replace", "scenario")


def one_world(experiment: Experiment, model: jb.Problem, number: int) -> list[dict[str, object]]:
    theta = model.sample_prior(experiment.key(0, number), 1).draws
    log = jb.demonstrations_table(jb.replay(experiment.key(1, number), model, theta[0]))
    problem = model.with_demos(jb.read_demonstrations(log, model.mdp))
    posterior = jb.sample(experiment.key(2, number), problem, ess=400, allow_unconverged=True, progress=False)
    draws = posterior.flat_draws[np.linspace(0, len(posterior.flat_draws) - 1, 400, dtype=int)]
    estimated, part = draws.copy(), posterior.part("probabilities")
    estimated[:, part] = posterior.mean[part]
    methods = {
        "whole posterior": rates(problem, draws),
        "estimated transitions as known": rates(problem, estimated),
        "typical subject alone": rates(problem.pooled, draws[:, : len(problem.pooled.parameters)]),
    }
    truth, rows = rates(problem, theta)[0], []
    for method, found in methods.items():
        low, high = np.quantile(found, [0.05, 0.95])
        scores = {"coverage": low < truth < high, "width": high - low, "error": abs(found.mean() - truth)}
        rows.append({"world": number, "method": method, "converged": posterior.converged, **scores})
    return rows


def main() -> None:
    experiment, model = Experiment.from_command_line(__file__, __doc__), machines()
    worlds = progress(range(1 if experiment.quick else WORLDS), "worlds")
    rows = pd.DataFrame([row for number in worlds for row in one_world(experiment, model, number)])
    summary = over_worlds(rows, ["method"], ["coverage", "width", "error", "converged"])
    figure = Figure(figsize=(6, 2))
    axes = figure.subplots()
    axes.hlines(summary["method"], summary["coverage_low"], summary["coverage_high"])
    axes.plot(summary["coverage"], summary["method"], "o")
    axes.axvline(0.9, color="grey", linestyle="--")
    axes.set(xlabel="share of worlds whose 90% interval holds the truth", ylim=(2.5, -0.5))
    experiment.save_table("worlds", rows, show=False)
    experiment.save_table("summary", summary)
    experiment.save_figure("what_if_coverage", figure)


if __name__ == "__main__":
    main()
