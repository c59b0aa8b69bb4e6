"""Agreement with posteriors that were computed by other code. Skipped without JBIRL_REFERENCE_DATA.

The benchmarks hold the slower tasks to their references.
"""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from cases import assert_agrees

import jbirl as jb

LONG = ("wide12", "hmc"), ("field10", "hmc"), ("grid5", "nuts"), ("grid10", "nuts"), ("grid5", "policywalk")


def task_problem(folder, **changes):
    task = {"expert": "boltzmann", "alpha": 1.0} | json.loads((folder / "task.json").read_text()) | changes
    mdp = jb.read_mdp(folder / "transitions.csv", task["discount"], horizon=task.get("horizon"))
    features = jb.read_features(folder / "features.csv", mdp) if (folder / "features.csv").exists() else None
    demos, expert = (
        jb.read_demonstrations(task.get("demos", folder / "demos.csv"), mdp),
        jb.EXPERTS[task["expert"]](task["alpha"]),
    )
    return jb.Problem(
        mdp, demos, prior=task["prior"], expert=expert, reward=features, population=task.get("population")
    )


def fit(problem, sampler):
    return jb.sample(jax.random.key(0), problem, jb.SAMPLERS[sampler], ess=4000, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "sampler"),
    [
        *(("corridor", sampler) for sampler in jb.SAMPLERS),
        *((task, "hmc") for task in ("grid5", "grid10", "mouse", "bus", "gates", "cliff")),
        *(pytest.param(*one, marks=pytest.mark.long) for one in LONG),
    ],
)
def test_posteriors(reference_data, task, sampler):
    posterior = fit(task_problem(reference_data / task), sampler)
    reference = pd.read_csv(reference_data / task / "reference.csv", dtype={"parameter": str}, index_col=0)
    assert_agrees(posterior, *reference.loc[list(posterior.parameters)].to_numpy().T)
    if task == "mouse":
        scores = jb.evaluate(
            posterior, jb.read_demonstrations(reference_data / task / "heldout.csv", posterior.problem.mdp)
        )
        found = [scores[f"{name}_bits"] for name in ("uniform", "counting", "model")]
        np.testing.assert_allclose(found, [-1.3279, -1.2604, -1.2605], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "mean", "sd"),
    [
        ({"prior": "uniform:-1,1"}, [-0.630, -0.158, 0.041], [0.230, 0.181, 0.575]),
        ({"prior": "beta:2,5,-2,1"}, [-1.020, -0.343, -1.215], [0.331, 0.197, 0.454]),
        ({"expert": "maxent"}, [-0.907, -0.361, 0.126], [0.296, 0.183, 0.989]),
    ],
)
@pytest.mark.parametrize("sampler", ["hmc", "policywalk", pytest.param("nuts", marks=pytest.mark.long)])
def test_corridor_under_other_models(reference_data, change, sampler, mean, sd):
    assert_agrees(fit(task_problem(reference_data / "corridor", **change), sampler), mean, sd, 0.003)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("population", "file"),
    [("correlated", "reference.csv"), pytest.param("independent", "independent.csv", marks=pytest.mark.long)],
)
def test_a_hundred_subjects(reference_data, population, file):
    posterior = fit(task_problem(reference_data / "balloons100", population=population), "hmc")
    reference = pd.read_csv(reference_data / "balloons100" / file, index_col=0)
    summary = posterior.summary().loc[reference.index]
    error = np.hypot(reference["mcse"], summary["sd"] / np.sqrt(summary["ess_bulk"]))
    np.testing.assert_array_less(abs(summary["mean"] - reference["mean"]), 4.5 * error + 0.01 * reference["sd"])
    np.testing.assert_allclose(summary["sd"], reference["sd"], rtol=0.1)


@pytest.mark.parametrize(
    ("expert", "log_likelihood", "values"),
    [
        ("boltzmann", -18.420406, [-0.318739, 0.053659, 0.2]),
        ("maxent", -27.481776, [1.489854, 1.750092, 0.2]),
    ],
)
def test_exact_corridor_values(reference_data, expert, log_likelihood, values):
    problem, theta = task_problem(reference_data / "corridor", expert=expert), [-0.3, -0.1, 0.2]
    assert problem.log_likelihood(theta) == pytest.approx(log_likelihood, abs=1e-6)
    np.testing.assert_allclose(problem.expert.solve(problem.mdp, theta).values, values, atol=1e-6)


@pytest.mark.parametrize(
    ("expert", "expected"),
    [("boltzmann", [-18.323176, -23.056829, -18.653369]), ("maxent", [-19.262828, -20.881843, -27.066841])],
)
def test_the_corridor_with_a_horizon_at_discount_1_and_without_actions(reference_data, expert, expected):
    folder, theta = reference_data / "corridor", [-0.3, -0.1, 0.2]
    moves = pd.read_csv(folder / "demos.csv").drop(columns="action")
    timed, undiscounted, unseen = (
        task_problem(folder, expert=expert, **change) for change in ({"horizon": 6}, {"discount": 1}, {"demos": moves})
    )
    found = timed.log_likelihood(theta), undiscounted.log_likelihood([-0.9, -0.7, 0.2]), unseen.log_likelihood(theta)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert (undiscounted.log_likelihood(theta) == -np.inf) == (expert == "maxent")


def test_the_stopping_task(reference_data):
    assert task_problem(reference_data / "stopping").log_likelihood([5.943, 0.053]) == pytest.approx(
        -6961.3137, abs=1e-4
    )


@pytest.mark.slow
def test_rusts_published_estimate(reference_data):
    estimate = jb.maximum_likelihood(task_problem(reference_data / "bus"))
    assert estimate.as_dict() == pytest.approx({"replacement_cost": 10.0750, "mileage_cost": 2.2930}, abs=5e-4)
    assert estimate.log_likelihood == pytest.approx(-163.584, abs=5e-4)
