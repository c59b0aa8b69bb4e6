"""Derivatives of the solvers, against central differences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import compilations, exact_values, ferry, random_mdp

import jbirl as jb
from jbirl.core.tracing import lanes_last
from jbirl.mdp.kernel import Backup
from jbirl.mdp.plan import plan
from jbirl.model.agents.choice_rule import log_policy

LOCAL = random_mdp(0, states=6)
SPARSE = random_mdp(1, states=60, actions=10, successors=3)
DENSE = random_mdp(2, states=30, successors=25)
NEWTON = random_mdp(3, states=6, discount=0.998)
SPARSE_NEWTON = random_mdp(4, states=260, discount=0.998, terminal=20)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def choice_policy(q, alpha, lapse=0.0):
    return jnp.exp(log_policy(q, q > -jnp.inf, alpha, lapse))


def differences(function, x, step=1e-6):
    return np.stack([(function(x + e) - function(x - e)) / (2 * step) for e in step * np.eye(len(x))], axis=-1)


def assert_derivatives(function, x, modes=(jax.jacfwd, jax.jacrev)):
    expected = differences(jax.jit(function), x)
    assert np.abs(expected).max() > 1e-3
    for mode in modes:
        np.testing.assert_allclose(jax.jit(mode(function))(x), expected, atol=1e-5 * np.abs(expected).max())


def along(mdp, shape):
    """A reward, discount and α that depend on four numbers."""
    base, first, second = np.random.default_rng(0).normal(size=(3, *shape))
    return lambda x: (base + x[0] * first + x[1] * second, mdp.discount - (1 - mdp.discount) * x[2], 1.5 + x[3])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("solver", "mdp", "on", "soft"),
    [
        (jb.solve, LOCAL, "occupying", False),
        (jb.solve, SPARSE, "pair", True),
        (jb.solve, NEWTON, "arrival", True),
        (jb.solve, SPARSE_NEWTON, "pair", False),
        (jb.value_iteration, DENSE, "arrival", True),
        (jb.policy_iteration, LOCAL, "pair", False),
    ],
)
def test_values_and_choices(solver, mdp, on, soft):
    parts = along(mdp, mdp.legal.shape[: 1 + (on == "pair")])

    def outputs(x):
        reward, discount, alpha = parts(x)
        values = solver(mdp, reward, reward_on=on, discount=discount, **({"alpha": alpha} if soft else {})).values
        q = jb.q_values(mdp, reward, values, reward_on=on, discount=discount)
        return jnp.concatenate([values[:3], choice_policy(q, alpha, 0.1)[:3, :3].ravel()])

    assert_derivatives(outputs, np.full(4, 0.1))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("mdp", [LOCAL, NEWTON])
def test_a_policys_values_and_visits(mdp):
    parts, logits = along(mdp, (6,)), np.random.default_rng(1).normal(size=mdp.legal.shape)

    def outputs(x):
        reward, discount, alpha = parts(x)
        policy = choice_policy(jnp.where(mdp.legal, logits, -jnp.inf), alpha)
        values = jb.policy_evaluation(mdp, reward, policy, discount=discount).values
        return jnp.concatenate([values, jb.occupancy(mdp, policy, jax.nn.softmax(reward), discount=discount)])

    assert_derivatives(outputs, np.full(4, 0.1))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("mdp", "soft"), [(LOCAL, True), (NEWTON, False)])
def test_second_derivatives(mdp, soft):
    parts = along(mdp, (6,))

    def log_choice(x):
        reward, discount, alpha = parts(x)
        q = jb.solve(mdp, reward, discount=discount, alpha=alpha if soft else None).q
        return jnp.log(choice_policy(q, alpha)[mdp.legal]).sum()

    assert_derivatives(jax.grad(log_choice), np.full(4, 0.1))


@pytest.mark.slow
def test_the_derivative_for_probabilities():
    mdp, reward = LOCAL, np.random.default_rng(0).normal(size=6)
    toward = np.random.default_rng(1).normal(size=len(mdp.transitions.state))

    def world(step):
        return dataclasses.replace(
            mdp, transitions=mdp.transitions._replace(probability=mdp.transitions.probability + step * toward)
        )

    def start_value(moves):
        backup = Backup(dataclasses.replace(mdp.kernel, moves=moves), reward[None, :, None], jnp.array([0.9]))
        return plan(backup, jnp.zeros((6, 1))).values[0, 0]

    slope = jax.grad(start_value, allow_int=True)(mdp.kernel.moves)
    direction = world(1.0).kernel.moves.weights - mdp.kernel.moves.weights
    policy = np.eye(3)[jb.solve(mdp, reward).policy] * mdp.legal
    expected = differences(lambda step: exact_values(world(step[0]), reward, policy)[0], np.zeros(1))
    assert (slope.weights * direction).sum() == pytest.approx(expected[0], rel=1e-6)


@pytest.mark.slow
@pytest.mark.long
def test_gradients_inside_lanes_and_around_vmap_agree_with_occupancy():
    rewards = np.random.default_rng(0).normal(size=(5, 6))

    @lanes_last
    def slopes(kernel, reward):
        def start_values(reward):
            return plan(Backup(kernel, reward[None], jnp.full(reward.shape[1:], 0.9)), 0 * reward).values[0].sum()

        return jax.grad(start_values)(reward)

    visits = [jb.occupancy(LOCAL, jb.solve(LOCAL, reward).policy, np.eye(6)[0]) for reward in rewards]
    np.testing.assert_allclose(jax.vmap(lambda reward: slopes(LOCAL.kernel, reward))(rewards), visits, atol=1e-9)
    total = jax.grad(lambda rewards: jax.vmap(lambda reward: jb.solve(LOCAL, reward).values[0])(rewards).sum())
    np.testing.assert_allclose(total(rewards), visits, atol=1e-9)


def test_the_derivative_at_exact_ties_is_that_of_one_best_policy():
    slopes = jax.jacrev(lambda reward: jb.solve(jb.grid_world(3, discount=0.9), reward).values)(np.zeros(9))
    np.testing.assert_allclose(slopes.sum(1), 10)


def test_values_that_were_cut_short_have_no_derivative():
    slope = jax.grad(lambda reward: jb.value_iteration(ferry(), reward, max_iterations=2).values[0])(np.ones(3))
    assert np.isnan(slope).all()


def test_a_traced_discount_out_of_range_is_not_converged():
    solution = jax.vmap(lambda gamma: jb.solve(ferry(), [1, 2, 3], discount=gamma))(np.array([0, 0.999, 1, -0.1]))
    assert solution.converged.tolist() == [True, True, False, False]
    np.testing.assert_allclose(solution.values[:2, 1], [2, 2000])


def test_another_discount_tolerance_or_limit_compiles_nothing():
    jb.value_iteration(ferry(0.9), [1, 2, 3], tolerance=1e-3, max_iterations=5)
    with compilations() as seen:
        jb.value_iteration(ferry(0.8), [1, 2, 3], tolerance=1e-4, max_iterations=6)
        jb.value_iteration(ferry(0.8), [1, 2, 3], discount=0, max_iterations=7)
    assert not seen


def test_sparse_direct_solves_in_float32():
    reward = np.random.default_rng(0).normal(size=260)
    with jax.enable_x64(False):
        backup = Backup(SPARSE_NEWTON.kernel_for(0.999), jnp.asarray(reward)[None, :, None], jnp.array([0.9]))
        values = plan(jax.device_put(backup), jnp.zeros((260, 1))).values[:, 0]
    np.testing.assert_allclose(values, jb.solve(SPARSE_NEWTON, reward, discount=0.9).values, atol=1e-4)
