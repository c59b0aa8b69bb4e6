"""Subjects on routes, whose likelihoods are polynomials wherever those are confirmed."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from cases import assert_agrees

import jbirl as jb
from jbirl.fast.routes.polynomials import FittedGroup
from jbirl.paths import targets_of


def drivers(trips, count):
    """Driver 0 minds left turns far more than the others do."""
    town = jb.random_town(0, 3, trips=trips, destinations=4)
    mdp, features = jb.read_mdp(town.network, 1), town.features.drop(columns="junction")
    log = town.trips.assign(next_state=town.trips.groupby("episode")["state"].shift(-1))
    lefts = log.merge(features).groupby("episode")["left_turn"].sum().reindex(log["episode"]).to_numpy()
    subject = pd.factorize(log["episode"])[0] % count
    log = town.trips.assign(subject=subject)[(subject > 0) | (lefts == 0) | (log["episode"] % 3 == 0)]
    model = {"reward": jb.read_features(features, mdp), "prior": "normal:0,3", "expert": jb.MaxEnt()}
    return jb.Problem(mdp, jb.read_demonstrations(log, mdp, goal="last"), **model)


def test_each_drivers_polynomial_is_right_inside_its_ball_and_gives_way_beyond_it():
    problem = drivers(8000, 4)
    (target,) = targets_of(problem, follows_gradients=True)
    (group,) = target.likelihood.groups
    assert isinstance(group, FittedGroup)
    balls = group.trips.polynomials
    assert len(balls[problem.subjects.find("0")]) == 2
    # Up to twice as far out as each one's first ball reaches.
    offsets = np.random.default_rng(0).uniform(-1.4, 1.4, (2, 60))
    theta = np.stack([own[0].centre[:, None] + np.linalg.solve(own[0].whitening, offsets) for own in balls], axis=1)

    def with_gradient(likelihood):
        totals, pull_back = jax.vjp(lambda theta: likelihood.by_subject(theta, np.zeros((1, 60)))[0], theta)
        return totals, pull_back(np.ones_like(totals))[0]

    with jax.enable_x64(True):
        (ours, slopes), (exact, exact_slopes) = map(with_gradient, (target.likelihood, problem.likelihood))
        eased = with_gradient(dataclasses.replace(target.likelihood, is_eased=True))[0]
    np.testing.assert_allclose(ours, exact, atol=0.01, rtol=0)
    np.testing.assert_allclose(slopes, exact_slopes, atol=0.02 * np.abs(exact_slopes).max())
    assert 0.1 < np.mean(np.abs(ours - exact) < 1e-9) < 0.9
    assert np.abs(eased - exact).max() > 0.01
    for ball in (ball for own in balls for ball in own):
        far = ball.centre[:, None] + np.linalg.solve(ball.whitening, 100 * offsets)
        assert ball(far).max() < ball(ball.centre[:, None])[0] - 100


def test_nuts_and_an_inferred_alpha_take_no_polynomial():
    problem = drivers(600, 3)
    with_alpha = problem.replace(expert=jb.MaxEnt("uniform:0.5,2"))
    for one, follows_gradients in ((problem, False), (with_alpha, True)):
        assert not isinstance(targets_of(one, follows_gradients=follows_gradients)[0].likelihood.groups[0], FittedGroup)


@pytest.mark.slow
@pytest.mark.long
def test_drivers_agree_with_their_exact_likelihood(monkeypatch):
    """With only a few drivers the population has tails too heavy for its sds to be compared."""
    problem = drivers(3000, 10).replace(population="independent")
    ours = jb.sample(jax.random.key(0), problem, ess=4000, progress=False)
    monkeypatch.setattr("jbirl.fast.routes.polynomials.fitted", lambda *_: None)
    exact = jb.sample(jax.random.key(1), problem, ess=4000, progress=False)
    assert_agrees(ours, exact.mean, exact.sd, exact.sd / np.sqrt(exact.diagnostics.ess_bulk))
