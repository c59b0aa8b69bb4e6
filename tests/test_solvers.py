import jax
import numpy as np
import pytest
from cases import enumerated_values, exact_values, ferry, random_mdp, swept_q
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb
from jbirl.fast.certain import CertainSweeps


def chain(length, discount):
    steps = np.arange(length - 1)
    return jb.MDP.from_sparse(steps, 0 * steps, steps + 1, np.ones(length - 1), discount)


def test_a_goal_paid_on_arrival_by_hand():
    np.testing.assert_allclose(jb.solve(chain(3, 0.9), [0, 0, 1], reward_on="arrival").values, [0.9, 1, 0])
    values = jb.value_iteration(chain(4, 0.8), [0, 0, 0, 1], reward_on="arrival").values
    np.testing.assert_allclose(values, [0.64, 0.8, 1, 0])


def test_a_terminal_state_pays_once_and_earns_no_entropy():
    np.testing.assert_allclose(jb.solve(chain(3, 0.5), [1, 2, 4], alpha=0.1).values, [3, 4, 4])


@pytest.mark.slow
def test_a_discount_of_0_sees_only_the_next_reward():
    solution = jb.solve(ferry(0.0), [1.0, 2.0, 6.0], reward_on="arrival")
    np.testing.assert_allclose(solution.values, [1.7, 5, 0])


def test_discounted_return():
    assert jb.discounted_return([1, 0, 4], 0.5) == 2


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("solver", "on", "discount", "seed"),
    [
        (jb.value_iteration, "occupying", 0.9, 0),
        (jb.value_iteration, "pair", 0.99, 1),
        (jb.policy_iteration, "arrival", 0.9, 2),
        (jb.policy_iteration, "pair", 0.9999, 3),
        (jb.solve, "occupying", 0.9999, 4),
        (jb.solve, "arrival", 0.3, 5),
    ],
)
def test_solvers_under_vmap_match_enumeration(solver, on, discount, seed):
    mdp = random_mdp(seed, states=5, discount=discount)
    rewards = np.random.default_rng(seed).normal(size=(8, *mdp.legal.shape[: 1 + (on == "pair")]))
    with jax.enable_x64(True):
        solution = jax.device_get(jax.vmap(lambda reward: solver(mdp, reward, reward_on=on))(rewards))
    assert solution.converged.all()
    for reward, values, policy, bound in zip(
        rewards, solution.values, solution.policy, solution.error_bound, strict=True
    ):
        best = enumerated_values(mdp, reward, on)
        np.testing.assert_allclose(values, best, rtol=1e-8, atol=1e-8)
        assert np.abs(values - best).max() <= 2 * bound
        np.testing.assert_allclose(
            exact_values(mdp, reward, policy[:, None] == np.arange(3), on), best, rtol=1e-8, atol=1e-8
        )


WORLDS = {
    "local": random_mdp(0, states=12),
    "sparse": random_mdp(1, states=60, actions=10, successors=3),
    "dense": random_mdp(2, states=30, successors=25),
}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", WORLDS)
@given(seed=st.integers(0, 10_000))
def test_every_kernel_matches_dense_algebra(name, seed):
    mdp, rng = WORLDS[name], np.random.default_rng(seed)
    reward, alpha = rng.normal(size=mdp.legal.shape), rng.uniform(0.2, 5)
    soft = jb.solve(mdp, reward, alpha=alpha)
    np.testing.assert_allclose(soft.q[mdp.legal], swept_q(mdp, [reward], alpha)[0][mdp.legal], atol=1e-9)
    np.testing.assert_allclose(jb.q_values(mdp, reward, soft.values), soft.q)

    policy = jb.MaxEnt(alpha).policy(mdp, reward)
    values = exact_values(mdp, reward, policy)
    np.testing.assert_allclose(jb.policy_evaluation(mdp, reward, policy).values, values, atol=1e-9)
    start = rng.dirichlet(np.ones(mdp.n_states))
    assert jb.occupancy(mdp, policy, start) @ (policy * reward).sum(1) == pytest.approx(start @ values, abs=1e-8)


def test_momentum_gives_way_on_a_long_cycle():
    states = np.arange(40)
    ring = jb.MDP.from_sparse(states, 0 * states, (states + 1) % 40, np.ones(40), 0.98)
    reward = np.random.default_rng(0).normal(size=40)
    solution = jb.value_iteration(ring, reward)
    assert solution.converged
    np.testing.assert_allclose(solution.values, exact_values(ring, reward, np.ones((40, 1))), atol=1e-9)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "mdp", [jb.grid_world(18, discount=0.9999), random_mdp(0, states=300, discount=0.9999, terminal=0)]
)
def test_large_sparse_worlds_near_a_discount_of_1(mdp):
    reward = np.random.default_rng(0).normal(size=mdp.n_states)
    solution = jb.solve(mdp, reward)
    assert solution.converged
    exact = exact_values(mdp, reward, np.eye(mdp.n_actions)[solution.policy])
    np.testing.assert_allclose(solution.values, exact, rtol=1e-7)
    q = np.where(mdp.legal, reward[:, None] + mdp.discount * mdp.to_dense() @ exact, -np.inf)
    np.testing.assert_allclose(q.max(1), exact, rtol=1e-9)


def test_policy_iteration_ends_when_every_action_ties():
    solution = jb.policy_iteration(jb.grid_world(6), np.full(36, 0.1))
    assert solution.converged
    assert solution.iterations == 1
    np.testing.assert_allclose(jb.greedy_policy(solution.q), 0.25)


def test_an_iteration_limit_is_reported():
    reward = np.arange(36.0) == 0
    assert not jb.value_iteration(jb.grid_world(6), reward, max_iterations=4).converged
    assert not jb.policy_iteration(jb.grid_world(6), reward[::-1], max_iterations=1).converged


def test_nested_vmaps_match_plain_calls():
    rewards, alphas = np.random.default_rng(0).normal(size=(3, 3)), np.array([0.5, 2.0])
    values = jax.vmap(lambda a: jax.vmap(lambda r: jb.solve(ferry(), r, alpha=a).values)(rewards))(alphas)
    np.testing.assert_allclose(
        values, [[jb.solve(ferry(), r, alpha=a).values for r in rewards] for a in alphas], atol=1e-3
    )


def test_float32_is_refused_near_a_discount_of_1():
    with pytest.raises(jb.InputError, match="enable_x64"):
        jax.jit(lambda reward: jb.solve(ferry(0.9999), reward))(np.zeros(3))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: jb.solve(ferry(), [1, 2]), "shape"),
        (lambda: jb.solve(ferry(), [1, np.nan, 2]), "state 'deck' is not a finite"),
        (lambda: jb.solve(ferry(), np.ones((3, 3)), reward_on="arrival"), "not on arrival"),
        (lambda: jb.solve(ferry(), [1, 2, 3], alpha=0), "alpha"),
        (lambda: jb.policy_evaluation(ferry(), [1, 2, 3], [2, 0, -1]), "'return' at state 'quay' is illegal"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(jb.InputError, match=cause):
        call()


def test_a_huge_penalty_on_one_pair_makes_no_ties_elsewhere():
    mdp = jb.MDP.from_dense(np.repeat(np.eye(2)[:, None], 2, axis=1), 0.0, axes="state action next_state")
    assert jb.solve(mdp, [[-1e9, 0], [0.045, 0.05]]).policy.tolist() == [1, 1]


def test_a_nan_reward_under_jit_is_not_converged():
    assert not jax.jit(lambda reward: jb.solve(ferry(), reward).converged)(np.where(np.eye(3), np.nan, 1))


def test_capped_value_iteration_is_the_textbooks():
    loop = jb.MDP.from_dense(np.ones((1, 1, 1)), 0.9)
    solutions = [jb.value_iteration(loop, [1], max_iterations=k) for k in range(4)]
    np.testing.assert_allclose([solution.values[0] for solution in solutions], [0, 1, 1.9, 2.71])
    assert [solution.iterations for solution in solutions] == [0, 1, 2, 3]
    assert not any(solution.converged for solution in solutions)
    assert jb.value_iteration(loop, [1], max_iterations=1000).converged


@pytest.mark.parametrize("solver", [jb.value_iteration, jb.policy_iteration])
@pytest.mark.parametrize("most", [-1, 2.5, True, "3", 2**40])
def test_a_bad_iteration_limit_is_refused(solver, most):
    with pytest.raises(jb.InputError, match="max_iterations"):
        solver(ferry(), [1, 2, 3], max_iterations=most)


def without_sailing(discount=0.9):
    """The ferry with no sailing from the deck: as a reward of −inf, and as a world that lacks the action."""
    p, reward = ferry().to_dense(), np.random.default_rng(0).normal(size=(3, 3))
    p[1, 1], reward[1, 1] = 0, -np.inf
    return reward, jb.MDP.from_dense(p, discount, axes="state action next_state")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "discount", "alpha"), [(jb.solve, 0.9, 2.0), (jb.solve, 0.999, None), (jb.policy_iteration, 0.9, None)]
)
def test_a_reward_of_minus_infinity_makes_an_action_illegal(solver, discount, alpha):
    reward, smaller = without_sailing(discount)
    solution = solver(ferry(discount), reward, **({"alpha": alpha} if alpha else {}))
    assert solution.converged
    q = swept_q(smaller, [np.where(smaller.legal, reward, 0)], alpha, sweeps=int(25 / (1 - discount)))[0]
    np.testing.assert_allclose(solution.q, np.where(smaller.legal, q, -np.inf))
    np.testing.assert_allclose(jb.q_values(ferry(discount), reward, solution.values), solution.q)


@pytest.mark.slow
@pytest.mark.long
def test_no_demonstrator_or_derivative_takes_an_action_of_minus_infinity():
    reward, smaller = without_sailing()
    np.testing.assert_allclose(jb.tutor_policy(ferry(), reward, accuracy=0), jb.uniform_policy(smaller))
    slopes = [
        jax.grad(lambda reward, mdp=mdp: jb.MaxEnt(2.0, lapse=0.1).policy(mdp, reward)[0, 0])(table)
        for mdp, table in ((ferry(), reward), (smaller, np.where(smaller.legal, reward, 0)))
    ]
    np.testing.assert_allclose(*slopes, atol=1e-6, equal_nan=False)
    with pytest.raises(jb.InputError, match="'sail' at state 'deck' is illegal"):
        jb.policy_evaluation(ferry(), reward, [0, 1, -1])


def test_a_state_with_only_minus_infinity_is_not_solved():
    reward = np.array([[0, 0, 0], [-np.inf] * 3, [-np.inf] * 3])
    with pytest.raises(jb.InputError, match="every action at state 'deck'"):
        jb.solve(ferry(), reward)
    assert not jax.jit(lambda reward: jb.solve(ferry(), reward).converged)(reward)


def test_a_reward_on_moves_counts_by_its_probability():
    bet = jb.MDP.from_sparse([0, 0], [0, 0], [1, 2], [0.1, 0.9], 0.9)
    reward = np.full((3, 1, 3), np.nan)
    reward[0, 0, 1:] = 10, 0
    assert jb.solve(bet, reward).values[0] == pytest.approx(1)
    np.testing.assert_allclose(jax.grad(lambda r: jb.solve(bet, r).values[0])(reward)[0, 0], [0, 0.1, 0.9])


@pytest.mark.parametrize("seed", range(5))
def test_sweeps_for_certain_moves_add_up_cycles_of_any_length(seed):
    rng, discount = np.random.default_rng(seed), np.array([0.5, 0.9, 0.98])
    # Cycles of 1, 5 and 7 states, and others that lead anywhere.
    after = np.r_[0, np.roll(np.arange(1, 6), 1), np.roll(np.arange(6, 13), 1), rng.integers(20, size=7)]
    reward = rng.normal(size=(20, 3))
    with jax.enable_x64(True):
        point = CertainSweeps.iterate(lambda values: reward + discount * values[after], 0 * reward, discount)
    expected = [np.linalg.solve(np.eye(20) - g * np.eye(20)[after], r) for g, r in zip(discount, reward.T, strict=True)]
    assert point.converged.all()
    np.testing.assert_allclose(point.values.T, expected, atol=1e-9)
