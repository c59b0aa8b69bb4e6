"""What must hold of every model, built in or not. A new kind of model needs only a line in `models.py`."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from chosen import certain_of
from models import BUILT_IN, MODELS, model

import jbirl as jb
from jbirl.analysis.predictions import expected_counts
from jbirl.fast.shortcut import switched_off
from jbirl.model.observed_moves import observed_moves

RECORDED = json.loads((Path(__file__).parent / "saved_runs" / "log_densities.json").read_text())
# Each costs some seconds of compilation, so the quick tier has only these.
QUICK = "boltzmann", "subjects in tasks", "own learners in tasks", "own evidence of subjects"


def every_model(names=MODELS, *, long=False):
    marks = [pytest.mark.slow, *[pytest.mark.long] * long]
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks * (n not in QUICK)) for n in names])


@functools.cache
def theta_of(name):
    if name in RECORDED:
        return np.array(list(RECORDED[name]["theta"].values()))
    return model(name).sample_prior(jax.random.key(0), 1).draws[0]


def density_and_gradient(name):
    with jax.enable_x64(True):
        return np.append(*jax.value_and_grad(model(name).log_density)(theta_of(name)))


def test_every_released_model_is_recorded():
    assert set(RECORDED) == set(BUILT_IN)


@every_model(RECORDED, long=True)
def test_the_density_and_its_gradient_are_as_released(name):
    recorded = RECORDED[name]
    assert list(model(name).parameters) == list(recorded["theta"])
    expected = np.append(recorded["log_density"], recorded["gradient"])
    np.testing.assert_allclose(density_and_gradient(name), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("name", RECORDED)
def test_the_fingerprint_is_as_released(name):
    digests = {part: mark.digest for part, mark in model(name).fingerprint.items()}
    # Episodes in tasks were read task by task. A run's own data show that these have not changed, but not a digest.
    reordered = {"demonstrations", "subjects"} if name == "subjects in tasks" else set()
    assert {part for part, one in RECORDED[name]["fingerprint"].items() if digests[part] != one} <= reordered


@every_model(long=True)
def test_fast_equals_plain(name):
    fast = density_and_gradient(name)
    with switched_off():
        np.testing.assert_allclose(density_and_gradient(name), fast, rtol=1e-8, atol=1e-8)
    assert np.isfinite(fast).all()


@every_model()
def test_pointwise_terms_sum_to_the_total(name):
    problem, theta = model(name), theta_of(name)
    run = certain_of(problem, theta)
    total = sum(terms.values[0, 0].sum() for terms in jb.to_arviz(run)["log_likelihood"].data_vars.values())
    if problem.sections.probabilities:
        total += observed_moves(problem)[0] @ np.log(run.inferred_transitions()["mean"])
    with jax.enable_x64(True):
        assert total == pytest.approx(problem.log_likelihood(theta), rel=1e-7)


@every_model()
def test_simulation_matches_the_likelihood(name):
    """Given what came before it, each choice is made as often as its probability says."""
    problem, theta = model(name), theta_of(name)
    if problem.expert.remembers:
        problem = problem.with_demos(sum([problem.demos] * 49, problem.demos))
        demos = jb.replay(jax.random.key(0), problem, theta)
    elif problem.demos.table.count is not None:
        many = dataclasses.replace(
            problem.demos, table=problem.demos.table.replace(count=100 * problem.demos.table.count)
        )
        demos = jb.simulate_study(jax.random.key(0), certain_of(problem.with_demos(many), theta)).demos
    else:
        demos = jb.replay(jax.random.key(0), problem, theta, times=50)
    counts = expected_counts(certain_of(problem.with_demos(demos), theta))
    telling = counts[counts["sd"] > 2]
    assert len(telling) >= 4
    assert (abs(telling["observed"] - telling["expected"]) / telling["sd"]).max() < 4.5


@every_model()
def test_a_saved_run_comes_back_the_same(name, tmp_path):
    problem, run = model(name), certain_of(model(name), theta_of(name))
    settings = dataclasses.replace(run.checkpoint.settings, fingerprint=problem.fingerprint)
    jb.save_run(dataclasses.replace(run, checkpoint=dataclasses.replace(run.checkpoint, settings=settings)), tmp_path)
    loaded = jb.load_run(tmp_path, expert=type(problem.expert))
    loaded = loaded if loaded.problem is not None else jb.load_run(tmp_path, problem)
    np.testing.assert_array_equal(loaded.draws, run.draws)
    assert (loaded.parameters, loaded.sections) == (run.parameters, run.sections)
    assert loaded.problem.describe() == problem.describe()
    assert all(mark.matches(loaded.problem.fingerprint[part]) for part, mark in problem.fingerprint.items())
    assert jb.demonstrations_table(loaded.problem.demos).equals(jb.demonstrations_table(problem.demos))
