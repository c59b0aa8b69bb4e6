"""Simulation-based calibration: draw a reward from the prior, simulate its expert, fit, and rank the truth.

Under the right posterior the ranks are uniform. A sampler that ignored the data would pass on the rewards alone,
so the log likelihood is ranked too, and a fit with a wrong α shows that the check can fail.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
from common import Experiment, log_densities, progress, world_from_prior
from jaxtyping import Float, Int
from matplotlib.figure import Figure

import jbirl as jb

DRAWS, ALPHA = 99, 2.0
QUANTITIES = ("corner reward", "centre reward", "log likelihood")
# The ranks' ECDF is checked at every fifth of the 100 possible ranks.
CUTS = np.arange(5, DRAWS + 1, 5)
BAND_LEVEL = 0.99


class Case(NamedTuple):
    sampler: str
    expert: str
    size: int
    worlds: int
    fitted_alpha: float = ALPHA


CASES = {
    "hmc, boltzmann": Case("hmc", "boltzmann", 5, 500),
    "hmc, maxent": Case("hmc", "maxent", 5, 500),
    "nuts": Case("nuts", "boltzmann", 3, 100),
    "policywalk": Case("policywalk", "boltzmann", 3, 100),
    "hmc, wrong α": Case("hmc", "boltzmann", 5, 200, fitted_alpha=3 * ALPHA),
}


def rank_world(experiment: Experiment, case: Case, path: tuple[int, int]) -> dict[str, float]:
    kind = jb.EXPERTS[case.expert]
    model = jb.Problem(jb.grid_world(case.size), expert=kind(case.fitted_alpha))
    truth, problem = world_from_prior(experiment.key(0, *path), model, kind(ALPHA), episodes=2 * case.size, steps=5)
    sampler = jb.SAMPLERS[case.sampler]
    posterior = jb.sample(experiment.key(1, *path), problem, sampler, allow_unconverged=True, progress=False)
    # Spread over all chains, these few draws are as good as independent.
    draws = posterior.flat_draws[np.linspace(0, len(posterior.flat_draws) - 1, DRAWS).astype(int)]
    points = np.vstack([truth, draws])
    values = points[:, 0], points[:, len(truth) // 2], log_densities(problem.log_likelihood, points)
    low, high = posterior.interval
    return {
        **{name: int((value[1:] < value[0]).sum()) for name, value in zip(QUANTITIES, values, strict=True)},
        "coverage": np.mean((low < truth) & (truth < high)),
        "converged": posterior.converged,
    }


def ecdf_counts(ranks: Int[np.ndarray, "*sets worlds"]) -> Int[np.ndarray, "*sets cuts"]:
    return (ranks[..., None] < CUTS).sum(axis=-2)


def simultaneous_band(worlds: int) -> Float[np.ndarray, "2 cuts"]:
    """Pointwise binomial bounds, at the level at which uniform ranks stay inside all of them BAND_LEVEL of the time."""
    counts = scipy.stats.binom(worlds, CUTS / (DRAWS + 1))
    uniform = ecdf_counts(np.random.default_rng(0).integers(DRAWS + 1, size=(5000, worlds)))
    pointwise = np.quantile(np.minimum(counts.cdf(uniform), counts.sf(uniform - 1)).min(axis=1), 1 - BAND_LEVEL)
    return np.array([counts.ppf(pointwise), counts.ppf(1 - pointwise)])


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    figure = Figure(figsize=(13, 3.2))
    panels = figure.subplots(1, len(CASES))
    share, runs, summary = CUTS / (DRAWS + 1), [], []
    for index, (axes, (name, case)) in enumerate(zip(panels, CASES.items(), strict=True)):
        case = case._replace(size=3, worlds=4) if experiment.quick else case
        rows = pd.DataFrame([rank_world(experiment, case, (index, n)) for n in progress(range(case.worlds), name)])
        runs.append(rows.assign(case=name))
        low, high = simultaneous_band(case.worlds)
        band = f"{BAND_LEVEL:.0%} simultaneous band"
        axes.fill_between(share, low / case.worlds - share, high / case.worlds - share, color="0.88", label=band)
        row = {"case": name, "size": case.size, "worlds": case.worlds, "converged": rows["converged"].mean()}
        row |= {"coverage": rows["coverage"].mean(), "coverage_se": rows["coverage"].sem()}
        for quantity in QUANTITIES:
            counts = ecdf_counts(rows[quantity].to_numpy())
            axes.plot(share, counts / case.worlds - share, label=quantity)
            row[f"{quantity} in band"] = bool(((low <= counts) & (counts <= high)).all())
        summary.append(row)
        axes.set(title=f"{name}: {case.worlds} worlds", xlabel="rank of the truth, as a share")
    panels[0].set_ylabel("ECDF less uniform")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    experiment.save_table("ranks", pd.concat(runs), show=False)
    experiment.save_table("summary", pd.DataFrame(summary))
    experiment.save_figure("calibration", figure)


if __name__ == "__main__":
    main()
