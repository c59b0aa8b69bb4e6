"""Do 90% intervals for a what-if hold the truth 90% of the time?

Each world is a balloon that bursts with unknown chances, and subjects who differ in what a pump costs them. All is
drawn from the priors. The what-if is the number of pumps at half that cost, as a mean over the subjects. Beside the
whole posterior's interval are two shortcuts: the same draws with the chances of a burst fixed at their estimates, and
the typical subject alone.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from common import Experiment, over_worlds, progress
from matplotlib.figure import Figure

import jbirl as jb

SUBJECTS, BALLOONS, MOST_PUMPS = 40, 6, 4
PRIOR = {"points": "normal:1,0.2", "effort": "lognormal:0,0.3", "sd(effort)": "uniform:0.8,1.2"}


def balloons() -> jb.Problem:
    """Each pump doubles the points. Its decisions only say who has how many balloons."""
    moves = [(pumps, "bank", "banked") for pumps in range(MOST_PUMPS + 1)]
    moves += [(pumps, "pump", reached) for pumps in range(MOST_PUMPS) for reached in (pumps + 1, "burst")]
    table = pd.DataFrame(moves, columns=["state", "action", "next_state"])
    pairs, world = table[["state", "action"]].drop_duplicates(), jb.read_mdp(table, 1)
    banks = pairs["action"] == "bank"
    features = jb.read_features(pairs.assign(points=2.0 ** pairs["state"] * banks, effort=banks - 1.0), world)
    subject, episode = np.divmod(np.arange(SUBJECTS * BALLOONS), BALLOONS)
    log = pd.DataFrame({"subject": subject, "episode": episode, "state": 0, "action": "pump", "next_state": "burst"})
    demos = jb.read_demonstrations(log, world)
    return jb.Problem(world, demos, reward=features, prior=PRIOR, expert=jb.MaxEnt(), vary="effort")


def pumps(problem: jb.Problem, draws: np.ndarray) -> np.ndarray:
    return jb.predict(problem, draws=draws, set={"effort": "effort/2"}).draws("action", "pump", "scenario")


def one_world(experiment: Experiment, model: jb.Problem, number: int) -> list[dict[str, object]]:
    theta = model.sample_prior(experiment.key(0, number), 1).draws
    log = jb.demonstrations_table(jb.replay(experiment.key(1, number), model, theta[0]))
    problem = model.with_demos(jb.read_demonstrations(log, model.mdp))
    posterior = jb.sample(experiment.key(2, number), problem, ess=400, allow_unconverged=True, progress=False)
    draws = posterior.flat_draws[np.linspace(0, len(posterior.flat_draws) - 1, 400, dtype=int)]
    estimated, part = draws.copy(), posterior.part("probabilities")
    estimated[:, part] = posterior.mean[part]
    methods = {
        "whole posterior": pumps(problem, draws),
        "estimated transitions as known": pumps(problem, estimated),
        "typical subject alone": pumps(problem.pooled, draws[:, : len(problem.pooled.parameters)]),
    }
    truth, rows = pumps(problem, theta)[0], []
    for method, found in methods.items():
        low, high = np.quantile(found, [0.05, 0.95])
        scores = {"coverage": low < truth < high, "width": high - low, "error": abs(found.mean() - truth)}
        rows.append({"world": number, "method": method, "converged": posterior.converged, **scores})
    return rows


def main() -> None:
    experiment, model = Experiment.from_command_line(__file__, __doc__, worlds=([60], [1])), balloons()
    worlds = progress(range(experiment.sizes["worlds"][0]), "worlds")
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
