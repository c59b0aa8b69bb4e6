"""The coordinates of priors that learn."""

import jax
import numpy as np
import pytest

import jbirl as jb
from jbirl.core.tracing import in_precision
from jbirl.paths import targets_of


def target_of(side, prior, episodes):
    world, expert = jb.objectworld(jax.random.key(0), side), jb.MaxEnt(5.0)
    demos = jb.simulate(
        jax.random.key(0), world.mdp, expert.policy(world.mdp, world.reward), episodes=episodes, steps=8
    )
    problem = jb.Problem(
        world.mdp, demos, prior=prior, reward=world.features if "smooth" in prior else None, expert=expert
    )
    return targets_of(problem, follows_gradients=True)[-1]


def test_a_scale_that_float32_loses_beside_the_mean_does_not_raise_the_density():
    target = target_of(5, "shrink:1", 2)
    position = target.unconstrain(np.append(np.zeros(25), [0.7, 1e-9])[None]).T
    position[:25, 0] = np.random.default_rng(0).normal(size=25)
    single = jax.jit(target.evaluate)(position.astype("f"), np.zeros((target.unknowns, 1), "f"))
    assert (single.theta[:25] == single.theta[25]).all()
    with jax.enable_x64(True):
        double = jax.jit(target.evaluate)(position, np.zeros((target.unknowns, 1)))
    np.testing.assert_allclose(single.log_density, double.log_density, atol=0.01)


@pytest.mark.slow
def test_with_much_data_the_gradient_of_a_large_smooth_prior_is_exact_in_the_weights():
    target = target_of(16, "smooth:1", 4000)
    with jax.enable_x64(True):
        position = target.unconstrain(target.sample_prior([0], 1)).T
        slopes = np.random.default_rng(0).normal(size=position.shape)

        @jax.jit
        def gradient(target, step_size):
            return jax.grad(lambda at: (target._prior(at, step_size)[0] * slopes).sum())(position)[:256]

        close, rough = (in_precision(target.eased(on)) for on in (False, True))
        exact, step_size = gradient(close, None), np.ones(1)
        np.testing.assert_allclose(gradient(close, step_size), exact, atol=1e-7)
        assert np.abs(gradient(rough, step_size) - exact).max() > 1e-3
