"""Small things that the manual promises."""

import jax
import numpy as np
import pandas as pd
import pytest
from cases import ferry, ferry_posterior, ferry_problem
from chosen import certain_of
from models import FEATURES, IN_TASKS, SUBJECTS, study

import jbirl as jb
from jbirl.core.digest import changed_parts
from jbirl.inference import progress
from jbirl.paths import targets_of


def test_two_parameters_cannot_have_one_name():
    features = FEATURES.rename(columns={"time": "x", "sun": "x:age"})
    with pytest.raises(jb.InputError, match="x:age"):
        study(features=features, prior="normal:0,1", vary=None, covariates=jb.read_subjects(SUBJECTS))


def test_features_that_differ_by_rounding_are_the_same_model():
    before = study(features=FEATURES).fingerprint
    for factor, changed in (1 + 4e-16, []), (1 + 1e-9, ["the reward model"]):
        assert changed_parts(before, study(features=FEATURES.assign(sun=FEATURES.sun * factor)).fingerprint) == changed


def test_subclasses_work_and_save(tmp_path):
    class Named(jb.MaxEnt):
        name = "mine"

    class Study(jb.Problem):
        pass

    plain = study(expert=jb.MaxEnt(), vary=None)
    own, theta = Study(plain.mdp, plain.demos, expert=Named()), np.full(len(plain.parameters), 0.3)
    assert isinstance(own.of_subject("Al"), Study) and own.log_density(theta) == plain.log_density(theta)
    jb.save_run(certain_of(own, theta), tmp_path)
    assert jb.load_run(tmp_path).problem.expert.soft
    assert not hasattr(jb.read_mdp(IN_TASKS, 0.9), "legal")


def test_a_batch_of_keys_is_refused():
    with pytest.raises(jb.InputError, match="key"):
        jb.sample(jax.random.split(jax.random.key(0)), ferry_problem())


def test_theta_may_be_labelled():
    problem = ferry_problem()
    assert problem.log_density(pd.Series({"shore": 3.0, "quay": 1, "deck": 2})) == problem.log_density([1.0, 2, 3])


def test_no_total_passes_for_an_observations_log_likelihood(tmp_path):
    import arviz_stats
    import xarray as xr

    jb.save_run(ferry_posterior(), tmp_path)
    with xr.open_datatree(tmp_path / "posterior.nc") as tree:
        assert "total_log_likelihood" in tree["sample_stats"]
        with pytest.raises(TypeError, match="log likelihood not found"):
            arviz_stats.loo(tree)


def test_any_parameter_can_be_fixed():
    fixed, free = (
        jb.Problem(ferry(), ferry_problem().demos, prior={"deck": 0.5, "alpha": 2}),
        ferry_problem(expert=jb.Boltzmann(2.0)),
    )
    assert fixed.parameters == ("quay", "shore")
    assert fixed.log_likelihood([1.0, -1.0]) == pytest.approx(free.log_likelihood([1.0, 0.5, -1.0]))
    spread = study(features=FEATURES, prior={None: "normal:0,1", "sd(sun)": 0.3}, vary="sun")
    assert spread.parameters == ("time", "sun", "sun[Al]", "sun[Bo]", "sun[Cy]")


@pytest.mark.slow
def test_a_run_of_subjects_has_an_energy_and_shows_its_pooled_start(monkeypatch):
    shown = []
    update = progress.Progress.update
    monkeypatch.setattr(progress.Progress, "update", lambda own, *facts: (update(own, *facts), shown.append(str(own))))
    run = jb.sample(jax.random.key(0), study(features=FEATURES, vary="sun"), max_draws=50, allow_unconverged=True)
    kinetic = run.checkpoint.stats["energy"] + run.checkpoint.stats["lp"]
    assert kinetic.min() > 0 and kinetic.mean() == pytest.approx(len(run.parameters) / 2, rel=0.3)
    assert any("pooled" in line and "iteration" in line for line in shown)


@pytest.mark.slow
def test_the_chains_of_routes_call_no_host_so_their_program_can_be_cached():
    town = jb.random_town(0, 3, trips=3000, destinations=4)
    mdp = jb.read_mdp(town.network, 1)
    trips, features = jb.read_demonstrations(town.trips, mdp, goal="last"), town.features.drop(columns="junction")
    problem = jb.Problem(mdp, trips, reward=jb.read_features(features, mdp), prior="normal:0,3", expert=jb.MaxEnt())
    (target,) = targets_of(problem, follows_gradients=True)
    assert "callback" not in str(jax.make_jaxpr(target.evaluate)(np.zeros((2, 1)), np.zeros((1, 1))))
    assert "callback" in str(jax.make_jaxpr(problem.likelihood)(np.zeros((2, 1))))
