import functools

import jax
import numpy as np
import pytest
import scipy.optimize
from cases import dense_log_likelihood, ferry, ferry_problem

import jbirl as jb

COUNTS = np.array([[2, 5, 0], [4, 6, 1], [0, 0, 0]])


def nelder_mead(objective, size):
    return scipy.optimize.minimize(lambda x: -objective(x), np.zeros(size), method="Nelder-Mead", tol=1e-7).x


@functools.cache
def ferry_mode():
    return nelder_mead(lambda x: dense_log_likelihood(ferry(), COUNTS, [x], 2.0, sweeps=150)[0] - x @ x / 2, 3)


@pytest.mark.slow
@pytest.mark.long
def test_map_matches_nelder_mead():
    estimate = jb.map_estimate(ferry_problem())
    assert estimate.converged
    np.testing.assert_allclose(estimate.theta, ferry_mode(), atol=1e-3)
    assert estimate.trace[0, -1] == pytest.approx(estimate.log_density)
    assert "NOT CONVERGED" in repr(jb.map_estimate(ferry_problem(), max_steps=2))


@pytest.mark.slow
def test_maximum_likelihood_ignores_the_prior_and_the_features_scales():
    scales = np.array([1e5, 1e-3])
    features = jb.Features(np.eye(3)[:, :2] * scales)
    estimate = jb.maximum_likelihood(ferry_problem(reward=features, prior="normal:0,1", expert=jb.MaxEnt(2.0)))
    best = nelder_mead(lambda x: dense_log_likelihood(ferry(), COUNTS, [np.r_[x, 0]], 2.0, soft=True, sweeps=200)[0], 2)
    assert estimate.converged
    np.testing.assert_allclose(estimate.theta * scales, best, atol=1e-4)


def test_annealing_reaches_the_mode_and_cools():
    cooling = jb.CoolingPolicyWalk()
    estimate = jb.anneal(jax.random.key(0), ferry_problem(), cooling)
    # At temperature T the log density lies about 1.5 T below its peak, for three parameters.
    assert ferry_problem().log_density(ferry_mode()) - estimate.log_density < 1.5 * cooling.last_temperature
    assert estimate.trace.shape == (cooling.restarts, cooling.steps)
    assert estimate.trace.max() == pytest.approx(estimate.log_density, abs=1e-3)
    assert estimate.trace[:, :20].std() > 100 * estimate.trace[:, -1].std()


def coin(heads, tails, prior="normal:0,1", features=((1.0,), (0.0,))):
    """One choice between two ends, which is a logistic regression."""
    mdp = jb.MDP.from_sparse([0, 0], [0, 1], [1, 1], [1.0, 1.0], 0.9)
    demos, table = jb.Demonstrations.from_counts(mdp, [[heads, tails], [0, 0]]), np.array([features] * 2)
    return jb.Problem(mdp, demos, reward=jb.Features(table), prior=prior)


@pytest.mark.slow
def test_standard_errors_are_those_of_a_logistic_regression():
    summary = jb.maximum_likelihood(coin(30, 10)).summary()
    assert summary.loc["0"].tolist() == pytest.approx([np.log(3), (1 / 30 + 1 / 10) ** 0.5], rel=1e-4)
    estimate = jb.map_estimate(coin(30, 10))
    share = 1 / (1 + np.exp(-estimate.theta))
    assert estimate.standard_errors == pytest.approx((40 * share * (1 - share) + 1) ** -0.5)


def test_a_likelihood_that_rises_for_ever_has_no_maximum():
    estimate = jb.maximum_likelihood(coin(20, 0))
    assert (estimate.converged, "no maximum" in repr(estimate)) == (False, True)
    assert np.isnan(estimate.standard_errors).all()
    assert jb.map_estimate(coin(20, 0)).converged


@pytest.mark.slow
def test_a_maximum_at_a_bound_or_along_a_ridge_has_no_finite_error():
    bounded = jb.maximum_likelihood(coin(20, 0, prior="uniform:-2,2"))
    assert bounded.converged
    assert bounded.theta == pytest.approx([2], abs=1e-4)
    assert np.isnan(bounded.standard_errors).all()
    ridge = jb.maximum_likelihood(coin(30, 10, features=((1.0, 2.0), (0.0, 0.0))))
    assert ridge.converged
    assert np.isinf(ridge.standard_errors).all()
