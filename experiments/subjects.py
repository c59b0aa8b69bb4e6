"""Subjects: calibration of the hierarchy, and pooled, separate and hierarchical fits side by side.

Subjects decide in a 3×3 grid with two features. In the calibration, all is drawn from the prior, each subject has its
own weights and discount, there are two groups, and subjects have from 3 to 400 decisions.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from calibration import draw_ranks, few_draws, rank_of_first
from common import Experiment, draw_band, log_densities, over_worlds, progress
from jaxtyping import Float
from matplotlib.figure import Figure

import jbirl as jb

GRID = jb.grid_world(3)
MODEL = {"reward": jb.Features(np.random.default_rng(0).normal(size=(9, 2)), "xy"), "prior": "normal:0,1"}

CALIBRATED_STUDIES, UNEVEN_DECISIONS = 100, (3, 3, 12, 12, 60, 60, 400, 400)
POPULATION = ("x", "discount", "sd(y)", "sd(discount)", "cor(x,discount)", "discount:group[b]")
SUBJECTS = ("x[0]", "discount[0]", "x[7]", "discount[7]", "log likelihood")

STUDIES, COUNT, DECISIONS = 10, 12, (4, 16, 64, 256)
TYPICAL, SD = np.array([1.0, -0.5]), 0.4
MEASURES = {
    "subject_error": "mean error of a subject's weights",
    "subject_coverage": "subjects' weights inside their 90% intervals",
    "typical_coverage": "typical weights inside their 90% intervals",
}


def study(
    generator: np.random.Generator, model: jb.Problem, own: np.ndarray, decisions: tuple[int, ...]
) -> jb.Demonstrations:
    """Each subject's decisions at random states, under its own θ."""
    policies = np.array([model.expert_policy(theta) for theta in own]).reshape(len(own), -1)
    counts = generator.multinomial(decisions, policies / policies.sum(axis=1, keepdims=True)).reshape(
        -1, *GRID.legal.shape
    )
    subject, state, action = np.nonzero(counts)
    return jb.Demonstrations.from_positions(GRID, state, action, count=counts[counts > 0], subject=subject)


def rank_study(experiment: Experiment, number: int) -> dict[str, float]:
    generator, pooled = (
        np.random.default_rng([experiment.seed, number]),
        jb.Problem(GRID, **MODEL, discount="uniform:0.3,0.9"),
    )
    anything = study(generator, pooled, np.full((8, 3), 0.5), UNEVEN_DECISIONS)
    groups = jb.Covariates(range(8), {"group": "ab" * 4})
    model = jb.Problem(
        GRID, anything, **MODEL, discount=pooled.discount, vary=["x", "y", "discount"], covariates=groups
    )
    truth = model.sample_prior(experiment.key(0, number), 1).draws[0]
    own = np.array([model.theta_of(truth, name) for name in model.subjects])
    problem = model.with_demos(study(generator, pooled, own, UNEVEN_DECISIONS))
    posterior = jb.sample(experiment.key(1, number), problem, allow_unconverged=True, progress=False)
    points, (low, high) = np.vstack([truth, few_draws(posterior)]), posterior.interval
    ranks = dict(zip(problem.parameters, map(rank_of_first, points.T), strict=True))
    ranks["log likelihood"] = rank_of_first(log_densities(problem.log_likelihood, points))
    inside, head = (low < truth) & (truth < high), posterior.summarised
    facts = {
        "population": inside[head].mean(),
        "subjects": np.delete(inside, head).mean(),
        "converged": posterior.converged,
    }
    return {name: ranks[name] for name in POPULATION + SUBJECTS} | facts


def calibrate(experiment: Experiment) -> None:
    studies = progress(range(2 if experiment.quick else CALIBRATED_STUDIES), "calibration")
    ranks, figure, summary = (
        pd.DataFrame([rank_study(experiment, number) for number in studies]),
        Figure(figsize=(9, 4.2)),
        [],
    )
    for axes, name, quantities in zip(
        figure.subplots(1, 2), ("population", "subjects"), (POPULATION, SUBJECTS), strict=True
    ):
        summary.append(draw_ranks(axes, name, ranks.assign(coverage=ranks[name]), quantities))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
    figure.supylabel("ECDF less uniform", fontsize="medium")
    experiment.save_table("ranks", ranks, show=False)
    experiment.save_table("calibration", pd.DataFrame(summary))
    experiment.save_figure("subject_calibration", figure)


def scores(
    own: Float[np.ndarray, "subjects 2"], draws: list[np.ndarray], typical: np.ndarray | None
) -> dict[str, float]:
    """From the draws [draws, 2] of each subject, and of the typical one if the fit has one."""

    def coverage(draws: np.ndarray, truth: np.ndarray) -> float:
        return float(np.mean(np.abs((draws < truth).mean(axis=0) - 0.5) < 0.45))

    return {
        "subject_error": np.abs([one.mean(axis=0) for one in draws] - own).mean(),
        "subject_coverage": np.mean(list(map(coverage, draws, own))),
        "typical_coverage": np.nan if typical is None else coverage(typical, TYPICAL),
    }


def three_fits(experiment: Experiment, decisions: int, number: int) -> list[dict[str, object]]:
    generator = np.random.default_rng([experiment.seed, decisions, number])
    own = generator.normal(TYPICAL, SD, (COUNT, 2))
    problem = jb.Problem(GRID, study(generator, jb.Problem(GRID, **MODEL), own, (decisions,) * COUNT), **MODEL)
    hierarchy, pooled, *separate = (
        jb.sample(experiment.key(2, decisions, number), one, progress=False)
        for one in (problem, problem.pooled, *map(problem.of_subject, problem.subjects))
    )
    fits = {
        "pooled": ([pooled.flat_draws] * COUNT, pooled.flat_draws),
        "separate": ([one.flat_draws for one in separate], None),
        "hierarchical": (
            [hierarchy.of_subject(name).flat_draws for name in problem.subjects],
            hierarchy.of_subject().flat_draws,
        ),
    }
    return [{"fit": name, "decisions": decisions} | scores(own, *draws) for name, draws in fits.items()]


def set_side_by_side(experiment: Experiment) -> None:
    cases = [(decisions, number) for decisions in DECISIONS for number in range(STUDIES)]
    rows = [
        row
        for case in progress(cases[:1] if experiment.quick else cases, "fits")
        for row in three_fits(experiment, *case)
    ]
    summary, figure = over_worlds(pd.DataFrame(rows), ["fit", "decisions"], list(MEASURES)), Figure(figsize=(11, 3.2))
    for axes, (measure, title) in zip(figure.subplots(1, 3), MEASURES.items(), strict=True):
        for name, own in summary.groupby("fit", sort=False):
            draw_band(axes, own, "decisions", measure, name)
        if measure.endswith("coverage"):
            axes.axhline(0.9, color="0.6", linestyle=":")
        axes.set(title=title, xlabel="decisions a subject", xscale="log", ylim=(0, None))
        axes.set_xticks(DECISIONS, map(str, DECISIONS))
    figure.axes[0].legend()
    experiment.save_table("fits", summary)
    experiment.save_figure("pooling", figure)


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    calibrate(experiment)
    set_side_by_side(experiment)


if __name__ == "__main__":
    main()
