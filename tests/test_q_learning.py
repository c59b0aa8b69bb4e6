import cases
import jax
import numpy as np
import pytest

import jbirl as jb

KEY = jax.random.key(0)


def corridor():
    """Left and right over four cells, of which the last is terminal."""
    p = np.zeros((4, 2, 4))
    for cell in range(3):
        p[cell, 0, max(cell - 1, 0)] = p[cell, 1, cell + 1] = 1
    return jb.MDP.from_dense(p, 0.9)


def enumerated_q(mdp, reward, on):
    paid, _ = cases.pair_rewards(mdp, reward, on)
    q = paid + mdp.discount * mdp.to_dense() @ cases.enumerated_values(mdp, reward, on)
    return np.where(mdp.legal, q, -np.inf)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("on", ["occupying", "arrival", "pair"])
def test_a_deterministic_world_is_learned_exactly_from_any_initial_values(on):
    mdp = cases.random_mdp(3, states=6, successors=1)
    assert not mdp.legal[:-1].all() and (mdp.transitions.next_state == 5).any()
    reward = np.random.default_rng(0).normal(size=mdp.legal.shape if on == "pair" else 6)
    # Every episode is cut off after a step, so this also fails without a bootstrap from there.
    options = {"episodes": 20000, "max_steps": 1, "learning_rate": 1, "epsilon": 1, "initial_values": 7}
    training = jb.q_learning(KEY, mdp, reward, reward_on=on, **options)
    np.testing.assert_allclose(training.q, enumerated_q(mdp, reward, on), atol=1e-9)


@pytest.mark.slow
def test_a_random_world_is_learned_as_the_rate_falls():
    mdp, reward = cases.ferry(), np.array([-1.0, 0.5, 8.0])
    rates = 5 / (10 + np.arange(4000))
    training = jb.q_learning(jax.random.split(KEY, 16), mdp, reward, episodes=4000, learning_rate=rates, epsilon=1)
    errors = training.q[:, mdp.legal] - enumerated_q(mdp, reward, "occupying")[mdp.legal]
    assert np.abs(errors).max() < 0.1


@pytest.mark.slow
def test_starts_and_steps_follow_their_probabilities_and_pay_what_was_sampled():
    chances = np.array([[0, 0, 0.1, 0.2, 0.05, 0.4, 0.25], [0, 0, 0, 0.5, 0.5, 0, 0]])
    p = np.zeros((7, 1, 7))
    p[:2, 0] = chances
    start, reward = np.array([0.6, 0.3, 0, 0, 0, 0, 0.1]), np.arange(7.0)
    training = jb.q_learning(KEY, jb.MDP.from_dense(p, 0.5), reward, episodes=20000, start=start, reward_on="arrival")
    expected = start[:2] @ chances + 0.1 * (np.arange(7) == 6)
    error = np.abs(np.bincount(training.last_state) / 20000 - expected)
    assert (error <= 4 * np.sqrt(expected * (1 - expected) / 20000)).all()
    np.testing.assert_array_equal(training.rewards, reward[training.last_state] * training.steps)


@pytest.mark.slow
def test_a_greedy_agent_is_stuck_unless_ties_are_random_or_values_optimistic():
    def train(**options):
        options |= {"episodes": 50, "learning_rate": 0.8, "epsilon": 0, "start": 0}
        return jb.q_learning(KEY, corridor(), [0, 0, 0, 1], **options)

    stuck = train(ties="first")
    assert not stuck.rewards.any() and (stuck.steps == 100).all()
    for mended in (train(), train(ties="first", initial_values=1)):
        assert (mended.rewards[-1], mended.steps[-1], mended.last_state[-1]) == (1, 3, 3)


@pytest.mark.slow
def test_epsilon_follows_its_schedule():
    p = np.zeros((2, 2, 2))
    p[0, :, 1] = 1
    keys, epsilon = jax.random.split(KEY, 4000), jb.linear_schedule(1, 0, 5, over=0.5)
    np.testing.assert_allclose(epsilon, [1, 0.5, 0, 0, 0])
    reward = np.array([[0, 1], [np.nan, np.nan]])
    training = jb.q_learning(
        keys,
        jb.MDP.from_dense(p, 0.9, axes="state action next_state"),
        reward,
        episodes=5,
        epsilon=epsilon,
        initial_values=reward,
    )
    np.testing.assert_allclose(training.rewards.mean(axis=0), 1 - epsilon / 2, atol=4 * 0.5 / np.sqrt(4000))


def test_seeds_under_vmap_match_seeds_alone():
    def train(key, epsilon):
        return jb.q_learning(key, corridor(), [0, 0, 0, 1], episodes=50, epsilon=epsilon)

    keys, epsilons = jax.random.split(KEY, 3), np.array([0.25, 0.5, 0.5])
    with jax.enable_x64(True):
        together = jax.device_get(jax.vmap(train)(keys, epsilons))
    for seed in range(3):
        alone = train(keys[seed], epsilons[seed])
        np.testing.assert_array_equal(alone.steps, together.steps[seed])
        np.testing.assert_allclose(alone.q, together.q[seed])
    assert (together.steps[1] != together.steps[2]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": 0}, "expected a key"),
        ({"reward": [1, 2]}, r"expected a reward of shape \(4,\), \(4, 2\)"),
        ({"reward": [0, 0, 0, np.nan]}, "is not a finite number"),
        ({"episodes": 0}, "episodes must be a whole number"),
        ({"max_steps": 2.5}, "max_steps must be a whole number"),
        ({"epsilon": 1.5}, "epsilon must lie between 0 and 1, got 1.5"),
        ({"epsilon": [1, 0]}, "epsilon must have the shape"),
        ({"learning_rate": -1}, "learning_rate must lie between 0 and 1"),
        ({"initial_values": np.inf}, "initial_values must be finite"),
        ({"ties": "last"}, "ties go to"),
        ({"start": "attic"}, "unknown state 'attic'"),
        ({"reward_on": "leaving"}, "paid on"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.q_learning(**{"key": KEY, "mdp": corridor(), "reward": np.zeros(4), **options})


def test_an_action_of_minus_infinity_is_never_tried():
    mdp = jb.MDP.from_sparse([0, 0], [0, 1], [1, 1], [1, 1], 0.9)
    training = jb.q_learning(jax.random.key(0), mdp, [[-np.inf, 2], [0, 0]], episodes=50, epsilon=1, learning_rate=1)
    assert training.q[0].tolist() == [-np.inf, 2]
    assert (training.rewards == 2).all()


def test_a_reward_on_moves_is_paid_as_they_fall():
    bet = jb.MDP.from_sparse([0, 0], [0, 0], [1, 2], [0.3, 0.7], 0.9)
    reward = np.zeros((3, 1, 3))
    reward[0, 0, 1] = 10
    training = jb.q_learning(jax.random.key(0), bet, reward, episodes=50)
    assert set(training.rewards) == {0, 10}
    np.testing.assert_array_equal(training.rewards, 10 * (training.last_state == 1))
