"""Types with many weights start from climbs, and have the posterior that chains from the prior find."""

import functools

import jax
import numpy as np
import pytest

import jbirl as jb
from jbirl.fast.shortcut import switched_off
from jbirl.inference.climbing import _updated
from jbirl.paths import targets_of


@functools.cache
def two_kinds():
    mdp, expert = jb.grid_world(4, discount=0.7), jb.MaxEnt()
    rewards, keys = np.random.default_rng(0).normal(size=(2, 16)), jax.random.split(jax.random.key(0))
    first, second = (
        jb.simulate(key, mdp, expert.policy(mdp, reward), episodes=episodes, steps=30)
        for key, reward, episodes in zip(keys, rewards, (50, 25), strict=True)
    )
    return jb.Problem(mdp, first + second, expert=expert, types=2)


def test_the_updated_curvature_explains_the_last_step_and_stays_positive():
    generator = np.random.default_rng(0)
    for _ in range(20):
        before, true = (root @ root.T for root in generator.normal(size=(2, 6, 6)))
        step = generator.normal(size=6)
        after = _updated(before, step, true @ step)
        assert after @ (true @ step) == pytest.approx(step) and np.linalg.eigvalsh(after).min() > 0


@pytest.mark.slow
@pytest.mark.long
def test_the_posterior_is_that_of_nuts_from_the_prior_and_resumes():
    problem, key = two_kinds(), jax.random.key(1)
    ours = jb.sample(key, problem, progress=False)
    with switched_off():
        plain = jb.sample(key, problem, jb.NUTS(), progress=False)
    assert ours.checkpoint.counters.iteration - ours.checkpoint.counters.sampled < 100
    errors = np.hypot(*(one.sd / np.sqrt(one.diagnostics.ess_bulk) for one in (ours, plain)))
    assert (np.abs(ours.mean - plain.mean) < 4.5 * errors).all()
    assert ours.sd == pytest.approx(plain.sd, rel=0.12)

    stopped = jb.sample(key, problem, max_draws=20, allow_unconverged=True, progress=False)
    assert np.array_equal(jb.sample(key, problem, resume=stopped, progress=False).draws[:, :200], ours.draws[:, :200])
    best = jb.map_estimate(problem)
    assert best.converged and best.log_density > max(map(problem.log_density, ours.draws[:, -1]))


def test_types_that_cannot_swap_start_from_the_prior():
    """Each numbering is then a mode with mass of its own, and climbs that agree would hide the others."""
    unlike = two_kinds().replace(prior={None: "normal:0,1", "share[1]": 0.49})
    kinds = [type(targets_of(one, follows_gradients=True)[0]).__name__ for one in (two_kinds(), unlike)]
    assert kinds == ["ClimbedTypes", "TypeTarget"]
