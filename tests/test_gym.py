import sys

import gymnasium
import numpy as np
import pytest

import jbirl as jb


class Toll(gymnasium.Env):
    """From 1, action 0 walks on to 2 and action 1 leaves at 2. From 2, both go back to 1."""

    observation_space = gymnasium.spaces.Discrete(2, start=1)
    action_space = gymnasium.spaces.Discrete(2)
    initial_state_distrib = np.array([1.0, 0.0])

    def __init__(self):
        back = [(0.5, 1, 0.0, False), (0.5, 1, 2.0, False)]
        self.P = {1: {0: [(1.0, 2, 0.0, False)], 1: [(1.0, 2, 5.0, True)]}, 2: {0: back, 1: back}}

    def reset(self, *, seed=None, options=None):
        self.state = 1
        return 1, {}

    def step(self, action):
        _, self.state, reward, terminated = self.P[self.state][action][0]
        return self.state, reward, terminated, False, {}


class Stubborn(gymnasium.wrappers.TimeLimit):
    def step(self, action):
        return super().step(0)


@pytest.mark.parametrize(
    ("name", "options", "value", "terminal"),
    [
        ("FrozenLake-v1", {}, 0.542025932, [5, 7, 11, 12, 15]),
        ("FrozenLake-v1", {"is_slippery": False}, 0.99**5, [5, 7, 11, 12, 15]),
        ("CliffWalking-v1", {}, -(1 - 0.99**13) / 0.01, [47]),
        ("Taxi-v4", {}, 6.327464315, [0, 85, 410, 475]),
    ],
)
def test_the_start_has_its_known_optimal_value(name, options, value, terminal):
    world = jb.gym_world(name, 0.99, **options)
    assert world.start @ jb.solve(world.mdp, world.reward).values == pytest.approx(value, abs=1e-6)
    assert np.flatnonzero(world.mdp.terminal).tolist() == terminal
    assert world.mdp.states == tuple(map(str, range(world.env.observation_space.n)))


def test_grids_bring_a_layout_and_the_lake_its_letters():
    lake = jb.gym_world("FrozenLake-v1", 0.9, desc=["SFH", "FFG"])
    assert lake.mdp.layout.tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
    assert "".join(lake.letters) == "SFHFFG"
    cliff, taxi = jb.gym_world("CliffWalking-v1", 0.9), jb.gym_world("Taxi-v4", 0.9)
    assert cliff.mdp.layout[36].tolist() == [3, 0]
    assert cliff.letters is taxi.letters is taxi.mdp.layout is None


def test_a_state_that_is_entered_both_ways_gets_a_terminal_double():
    world = jb.gym_world(gymnasium.wrappers.RecordEpisodeStatistics(Toll()), 0.5)
    assert world.mdp.states == ("1", "2", "2 (end)")
    np.testing.assert_allclose(jb.solve(world.mdp, world.reward).values, [5, 1 + 0.5 * 5, 0])
    choices = iter([0, 0, 1])
    demos = jb.record_gym(world, lambda _: next(choices), episodes=1, seed=0)
    assert demos.steps.next_state.tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("name", "options"),
    [("FrozenLake-v1", {"map_name": None}), ("CliffWalkingSlippery-v1", {}), ("Taxi-v4", {"is_rainy": True})],
)
def test_the_live_environment_stays_within_the_world(name, options):
    world = jb.gym_world(name, 0.9, **options)
    first, again = (
        jb.record_gym(world, jb.uniform_policy(world.mdp), episodes=10, seed=1, max_steps=100) for _ in range(2)
    )
    assert first.n_episodes == 10
    np.testing.assert_array_equal(first.steps, again.steps)


def test_choices_are_independent_of_the_slips():
    world = jb.gym_world("FrozenLake-v1", 0.9)
    _, state, action, reached = jb.record_gym(world, jb.uniform_policy(world.mdp), episodes=600, seed=0).steps
    seen = np.zeros((4, 16))
    np.add.at(seen, (action[state == 0], reached[state == 0]), 1)
    np.testing.assert_allclose(seen / seen.sum(), world.mdp.to_dense()[0] / 4, atol=0.03)


def test_truncation_ends_an_episode_at_a_state_that_is_not_terminal():
    world = jb.gym_world("CliffWalking-v1", 0.9, max_episode_steps=3)
    demos = jb.record_gym(world, lambda _: 0, episodes=2, seed=0)
    assert demos.steps.next_state.tolist() == [24, 12, 0] * 2
    assert jb.record_gym(world, np.zeros(48, int), episodes=2, seed=0, max_steps=1).n_decisions == 2
    with pytest.raises(jb.InputError, match="unknown action '9'"):
        jb.record_gym(world, lambda _: 9, episodes=1, seed=0)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Blackjack-v1", {}, "Blackjack-v1: .* no transition table"),
        ("CartPole-v1", {}, "no transition table"),
        ("Taxi-v4", {"fickle_passenger": True}, "fickle_passenger"),
        ("FrozenPond-v1", {}, "cannot make 'FrozenPond-v1'"),
        ("FrozenLake-v1", {"slippy": True}, "slippy"),
        ("FrozenLake-v1", {"map_name": "5x5"}, "map_name='5x5'"),
        ("FrozenLake-v1", {"is_slippery": "no"}, "must be True or False"),
        ("FrozenLake-v1", {"success_rate": 2}, "FrozenLake-v1: .* negative"),
        (Toll(), {"is_slippery": True}, "go with an id"),
        (gymnasium.wrappers.TransformReward(Toll(), abs), {}, "wrapper TransformReward"),
        (gymnasium.wrappers.NormalizeReward(Toll()), {}, "wrapper NormalizeReward"),
        (gymnasium.wrappers.RepeatAction(Toll(), 2), {}, "wrapper RepeatAction"),
        (gymnasium.wrappers.OrderEnforcing(Stubborn(Toll(), 5)), {}, "wrapper Stubborn"),
    ],
)
def test_refusals(name, options, cause):
    with pytest.raises(jb.InputError, match=cause):
        jb.gym_world(name, 0.9, **options)


def test_without_gymnasium_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(jb.InputError, match="pip install gymnasium"):
        jb.gym_world("FrozenLake-v1", 0.9)
