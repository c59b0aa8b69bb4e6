import jax
import numpy as np
import pytest
from cases import ferry

import jbirl as jb


def test_grid_moves_by_hand():
    p = jb.grid_world(3).to_dense()
    assert list(jb.grid_world(3).actions) == ["L", "R", "U", "D"]
    np.testing.assert_allclose(p[4, 2], [0, 0.8, 0, 0.1, 0, 0.1, 0, 0, 0])
    np.testing.assert_allclose(p[0, 0], [0.9, 0, 0, 0.1, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(("size", "unit"), [(3, 1), (5, 1), (8, 3), (10, 5)])
def test_random_worlds_hold_the_stated_terrain(size, unit):
    world = jb.random_world(jax.random.key(size), size)
    found = [(world.reward == reward).sum() for reward in (20, -10, -0.5, -0.75, -1, 0)]
    assert found == [unit, 2 * unit, 3 * unit, 2 * unit, unit, size * size - 9 * unit]
    np.testing.assert_array_equal(world.features.values @ [20, -10, -0.5, -0.75, -1], world.reward)


def test_the_tutor_slips_uniformly_over_legal_actions():
    policy = jb.tutor_policy(ferry(), [-1.0, -1.0, 5.0])
    np.testing.assert_allclose(policy, [[0.025, 0.975, 0], [0.05 / 3, 0.95 + 0.05 / 3, 0.05 / 3], [0, 0, 0]])


def test_simulation_follows_the_policy_and_the_world():
    policy = np.array([[0.3, 0.7, 0], [0.5, 0.2, 0.3], [0, 0, 0]])
    demos = jb.simulate(jax.random.key(0), ferry(), policy, episodes=3000, steps=12, start="quay")
    episode, state, action, next_state = demos.steps
    seen = np.zeros((3, 3, 3))
    np.add.at(seen, (state, action, next_state), 1)
    visits, chance = seen.sum((1, 2), keepdims=True), policy[..., None] * ferry().to_dense()
    assert (np.abs(seen - visits * chance) <= 4.5 * np.sqrt(visits * chance * (1 - chance))).all()
    follows = np.diff(episode) == 0
    np.testing.assert_array_equal(state[1:][follows], next_state[:-1][follows])
    assert (state[1:][~follows] == 0).all()
    assert demos.n_episodes == 3000
    assert np.bincount(episode).max() == 12
