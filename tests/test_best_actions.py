"""Each state's best actions are right whatever the size of the values elsewhere, and true ties stay ties."""

from fractions import Fraction

import gymnasium
import jax
import numpy as np
import pytest
from cases import exact_values, random_mdp
from hypothesis import given
from hypothesis import strategies as st
from posteriors import posterior_of

import jbirl as jb


def certain(next_states, discount):
    """A world from the table [state, action] of next states."""
    table = np.asarray(next_states)
    state, action = np.indices(table.shape).reshape(2, -1)
    return jb.MDP.from_sparse(state, action, table.ravel(), np.ones(table.size), discount)


def corridor(length, discount):
    states = np.arange(length)
    return certain(np.clip(np.stack([states - 1, states + 1], 1), 0, length - 1), discount), states == length - 1


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [-1e10, -1e25])
@pytest.mark.parametrize(
    ("solver", "discount"),
    [(jb.solve, 0.95), (jb.solve, 0.999), (jb.policy_iteration, 0.95), (jb.value_iteration, 0.9)],
)
def test_a_penalty_that_nothing_reaches_changes_nothing(solver, discount, penalty):
    shop = certain([[0, 0], [1, 0], [2, 2]], discount)
    solution = solver(shop, [[1, 1.9], [penalty, penalty], [penalty, penalty]])
    assert solution.converged
    assert jb.greedy_policy(solution.q)[0].tolist() == [0, 1]
    assert solution.values[0] == pytest.approx(1.9 / (1 - discount), rel=1e-9)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("solver", "length", "discount", "options"),
    [
        (jb.solve, 300, 0.9, {}),
        (jb.solve, 300, 0.9, {"tolerance": 1e-3}),
        (jb.solve, 300, 0.9, {"alpha": 1e20}),
        (jb.policy_iteration, 300, 0.9, {}),
        (jb.value_iteration, 300, 0.9, {"max_iterations": 1000}),
        (jb.solve, 6500, 0.9, {}),
        (jb.solve, 9000, 0.996, {}),
    ],
)
def test_a_distant_goal_draws_every_state(solver, length, discount, options):
    solution = solver(*corridor(length, discount), **options)
    assert solution.converged
    assert (solution.policy == 1).all()
    exact = discount ** np.arange(length)[::-1] / (1 - discount)
    np.testing.assert_allclose(solution.values, exact, rtol=1e-2 if "tolerance" in options else 1e-5)


@pytest.mark.slow
def test_values_that_underflow_still_converge():
    solution = jb.solve(*corridor(1200, 0.5))
    assert solution.converged
    assert (solution.policy[200:] == 1).all()


@pytest.mark.slow
def test_each_lane_is_judged_alone_in_float32():
    mdp, goal = corridor(300, 0.9)
    solution = jax.vmap(lambda reward: jb.solve(mdp, reward))(np.outer([1e-10, 1, 1e10], goal))
    assert solution.converged.all()
    assert (solution.policy == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jb.solve, jb.policy_iteration])
@pytest.mark.parametrize("discount", [0.9, 0.999])
@pytest.mark.parametrize(("extra", "best"), [(0, [0.5, 0.5]), (0.1, [1, 0]), (-0.1, [0, 1])])
def test_large_rewards_that_cancel_far_ahead(solver, discount, extra, best):
    """From state 0, one way ends at once, and the other borrows 20 steps later and repays with interest."""
    next_states = np.repeat(np.minimum(np.arange(1, 25), 23)[:, None], 2, axis=1)
    next_states[0, 1] = 23
    reward = np.zeros(24)
    reward[20:23] = 1e10 / 3 + extra, 1e10 / 7 / discount, -1e10 * 10 / 21 / discount**2
    solution = solver(certain(next_states, discount), reward)
    assert solution.converged
    assert jb.greedy_policy(solution.q)[0].tolist() == best


def test_a_tie_at_0_in_one_step_of_look_ahead():
    mdp = certain([[1, 2], [2, 2], [2, 2]], 0.7)
    q = jb.q_values(mdp, [[-0.07, 0], [0.1, 0.1], [0, 0]], [0, 0.1, 0])
    assert jb.greedy_policy(q)[0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("discount", [0.5, 0.95, 0.99, 0.9999])
@pytest.mark.parametrize("offset", [0, -0.3, 1e6])
def test_a_symmetric_grid_ties_on_its_diagonal_alone(discount, offset):
    mdp = jb.grid_world(6, discount=discount)
    reward = offset + (np.arange(36) == 35)
    solution = jb.solve(mdp, reward)
    for q in solution.q, jb.q_values(mdp, reward, solution.values):
        ties = (jb.greedy_policy(q) > 0).sum(1).reshape(6, 6)
        assert (ties.diagonal() == 2).all()
        assert offset == 1e6 or (ties == 1 + np.eye(6)).all()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("discount", [Fraction(1, 2), Fraction(9, 10), Fraction(999, 1000)])
@given(seed=st.integers(0, 10_000))
def test_best_actions_match_exact_arithmetic(discount, seed):
    """Shaping by potentials of very different sizes changes no best action, but leaves ties unequal by rounding."""
    rng = np.random.default_rng(seed)
    next_states = np.minimum(np.arange(8)[:, None] + rng.integers(1, 4, (8, 3)), 7)
    reward, q = rng.integers(0, 2, (8, 3)) * (np.arange(8) < 7)[:, None], np.zeros((8, 3), object)
    for state in reversed(range(7)):
        q[state] = reward[state] + discount * q.max(1)[next_states[state]]
    gaps = q.max(1, keepdims=True) - q
    potential = rng.normal(size=8) * 10.0 ** rng.integers(-3, 5, 8)
    shaped = reward + float(discount) * potential[next_states] - potential[:, None]
    best = jb.greedy_policy(jb.solve(certain(next_states, float(discount)), shaped).q) > 0
    assert best[gaps == 0].all()
    assert not best[gaps > 1e-7].any()


@pytest.mark.parametrize("discount", [0.99, 0.999999])
def test_dense_rounding_does_not_keep_a_solve_going(discount):
    p = np.random.default_rng(0).dirichlet(np.ones(300), (300, 2))
    p[:, 1] = p[:, 0]
    mdp, reward = jb.MDP.from_dense(p, discount), np.random.default_rng(1).random((300, 1)) + np.array([0, 1e-11])
    solution = jb.solve(mdp, reward)
    assert solution.converged
    sweeps_to_the_last_digit = np.log(np.finfo(float).eps) / np.log(discount)
    assert solution.iterations < (30 if mdp.kernel.solves_directly else sweeps_to_the_last_digit)


def test_small_values_of_a_policy_are_accurate_beside_a_large_one():
    mdp = random_mdp(0, states=6, illegal=0, terminal=0)
    p = np.zeros((7, 3, 7))
    p[:6, :, :6], p[6, :, 6] = mdp.to_dense(), 1
    reward, policy = np.arange(7.0), np.full((7, 3), 1 / 3)
    reward[6] = -1e14
    values = jb.policy_evaluation(jb.MDP.from_dense(p, 0.9), reward, policy).values
    np.testing.assert_allclose(values[:6], exact_values(mdp, reward[:6], policy[:6]), rtol=1e-9)


def test_greedy_policy_judges_each_row_alone():
    q = np.array([[1, 1.9], [-2e11, -2e11], [1e-200, 2e-200], [0.1 + 0.2, 0.3], [-np.inf, -np.inf]])
    assert jb.greedy_policy(q).tolist() == [[0, 1], [0.5, 0.5], [0, 1], [0.5, 0.5], [0, 0]]


def test_a_tutor_and_the_losses_follow_a_distant_goal():
    mdp, goal = corridor(300, 0.9)
    np.testing.assert_allclose(jb.tutor_policy(mdp, goal, accuracy=0.8), np.tile([0.1, 0.9], (300, 1)))
    demos = jb.Demonstrations.from_counts(mdp, np.tile([0, 1], (300, 1)))
    assert jb.zero_one_loss(mdp, goal, demos) == 0


@pytest.mark.slow
def test_decisions_and_risk_follow_a_distant_goal():
    mdp, goal = corridor(300, 0.9)
    problem = jb.Problem(mdp, reward=jb.Features(1.0 * goal[:, None], ["goal"]), prior="normal:0,1")
    posterior = posterior_of(problem, np.ones((4, 75, 1)))
    assert (jb.mean_policy(posterior) == [0, 1]).all()
    assert (jb.optimal_action_probabilities(posterior) == [0, 1]).all()
    regrets = jb.regret(posterior, np.zeros(300, int), start=0)
    np.testing.assert_allclose(regrets, 0.9**299 / 0.1, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jb.solve, jb.policy_iteration])
def test_taxis_ties_are_those_of_exact_arithmetic(solver):
    world = jb.gym_world(max(name for name in gymnasium.registry if name.startswith("Taxi")), 0.95)
    mdp, (state, action, next_state, _) = world.mdp, world.mdp.transitions
    q, values = np.full(mdp.legal.shape, -1000, object), np.zeros(mdp.n_states, object)
    for _ in range(25):
        q[state, action] = world.reward[state, action].astype(int) + Fraction(19, 20) * values[next_state]
        values = np.where(mdp.terminal, 0, q.max(1))
    best = jb.greedy_policy(solver(mdp, world.reward).q) > 0
    np.testing.assert_array_equal(best, mdp.legal & (q == values[:, None]))
