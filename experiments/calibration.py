"""Simulation-based calibration: draw a reward from the prior, simulate its expert, fit, and rank the truth.

Under the right posterior the ranks are uniform. A sampler that ignored the data would pass on the rewards alone,
so the log likelihood is ranked too, and a fit with a wrong α shows that the check can fail.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
from common import Experiment, log_densities, progress, world_from_prior
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jbirl as jb

DRAWS, ALPHA = 99, 2.0
QUANTITIES = ("middle parameter", "last parameter", "log likelihood")
# The ranks' ECDF is checked at every fifth of the 100 possible ranks.
CUTS = np.arange(5, DRAWS + 1, 5)
BAND_LEVEL = 0.99


class Case(NamedTuple):
    worlds: int
    size: int
    sampler: str = "hmc"
    expert: str = "boltzmann"
    slip: float = 0.2
    prior: str = "normal:0,1"
    features: int = 0
    discount: float | str = 0.9
    fitted_alpha: float = ALPHA


CASES = {
    "boltzmann": Case(300, 5),
    "maxent": Case(300, 5, expert="maxent"),
    "nuts": Case(100, 3, "nuts"),
    "policywalk": Case(100, 3, "policywalk"),
    "wrong α": Case(100, 5, fitted_alpha=3 * ALPHA),
    "in values, boltzmann": Case(200, 4, slip=0),
    "in values, maxent": Case(200, 4, expert="maxent", slip=0),
    "reflection": Case(200, 4, prior="uniform:-2,2"),
    "fitted gradient": Case(200, 10, features=3),
    "inferred discount": Case(200, 4, discount="uniform:0.5,0.95"),
}


def rank_world(experiment: Experiment, case: Case, path: tuple[int, int]) -> dict[str, float]:
    kind, mdp = jb.EXPERTS[case.expert], jb.grid_world(case.size, slip=case.slip)
    features = (
        jb.Features(np.random.default_rng(0).normal(size=(mdp.n_states, case.features))) if case.features else None
    )
    true, fitted = (
        jb.Problem(mdp, prior=case.prior, expert=kind(alpha), reward=features, discount=case.discount)
        for alpha in (ALPHA, case.fitted_alpha)
    )
    truth, observed = world_from_prior(experiment.key(0, *path), true, episodes=2 * case.size, steps=5)
    problem = fitted.with_demos(observed.demos)
    sampler = jb.SAMPLERS[case.sampler]
    posterior = jb.sample(experiment.key(1, *path), problem, sampler, allow_unconverged=True, progress=False)
    points = np.vstack([truth, few_draws(posterior)])
    values = points[:, len(truth) // 2], points[:, -1], log_densities(problem.log_likelihood, points)
    low, high = posterior.interval
    return {
        **dict(zip(QUANTITIES, map(rank_of_first, values), strict=True)),
        "coverage": np.mean((low < truth) & (truth < high)),
        "converged": posterior.converged,
    }


def few_draws(posterior: jb.Posterior) -> Float[np.ndarray, "draws parameters"]:
    """Spread over all chains, they are as good as independent."""
    return posterior.flat_draws[np.linspace(0, len(posterior.flat_draws) - 1, DRAWS).astype(int)]


def rank_of_first(values: Float[np.ndarray, " points"]) -> int:
    return int((values[1:] < values[0]).sum())


def ecdf_counts(ranks: Int[np.ndarray, "*sets worlds"]) -> Int[np.ndarray, "*sets cuts"]:
    return (ranks[..., None] < CUTS).sum(axis=-2)


def simultaneous_band(worlds: int) -> Float[np.ndarray, "2 cuts"]:
    """Pointwise binomial bounds, at the level at which uniform ranks stay inside all of them BAND_LEVEL of the time."""
    counts = scipy.stats.binom(worlds, CUTS / (DRAWS + 1))
    uniform = ecdf_counts(np.random.default_rng(0).integers(DRAWS + 1, size=(5000, worlds)))
    pointwise = np.quantile(np.minimum(counts.cdf(uniform), counts.sf(uniform - 1)).min(axis=1), 1 - BAND_LEVEL)
    return np.array([counts.ppf(pointwise), counts.ppf(1 - pointwise)])


def draw_ranks(axes: Axes, name: str, rows: pd.DataFrame, quantities: Sequence[str]) -> dict[str, object]:
    """From a row for each world. It gives a row of the summary."""
    share, worlds = CUTS / (DRAWS + 1), len(rows)
    low, high = simultaneous_band(worlds)
    band = f"{BAND_LEVEL:.0%} simultaneous band"
    axes.fill_between(share, low / worlds - share, high / worlds - share, color="0.88", label=band)
    row = {"case": name, "worlds": worlds, "converged": rows["converged"].mean()}
    row |= {"coverage": rows["coverage"].mean(), "coverage_se": rows["coverage"].sem()}
    for quantity in quantities:
        counts = ecdf_counts(rows[quantity].to_numpy())
        axes.plot(share, counts / worlds - share, label=quantity)
        row[f"{quantity} in band"] = bool(((low <= counts) & (counts <= high)).all())
    axes.set(title=f"{name}: {worlds} worlds", xlabel="rank of the truth, as a share")
    return row


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    figure = Figure(figsize=(13, 5.6))
    panels = figure.subplots(2, len(CASES) // 2).ravel()
    runs, summary = [], []
    for index, (axes, (name, case)) in enumerate(zip(panels, CASES.items(), strict=True)):
        if experiment.quick and index % 5:
            continue
        case = case._replace(worlds=2) if experiment.quick else case
        rows = pd.DataFrame([rank_world(experiment, case, (index, n)) for n in progress(range(case.worlds), name)])
        runs.append(rows.assign(case=name))
        summary.append(draw_ranks(axes, name, rows, QUANTITIES) | {"size": case.size})
    figure.supylabel("ECDF less uniform", fontsize="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    experiment.save_table("ranks", pd.concat(runs), show=False)
    experiment.save_table("summary", pd.DataFrame(summary))
    experiment.save_figure("calibration", figure)


if __name__ == "__main__":
    main()
