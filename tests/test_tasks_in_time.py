"""Tasks with a horizon, discount 1 and unseen actions, against their worlds solved one by one."""

import numpy as np
import posteriors
import pytest

import jbirl as jb
from tests.test_tasks import DEMOS, FEATURES, LAYOUT, THETA, TRANSITIONS, WORLDS, by_hand, feature_reward

SOME_UNSEEN = DEMOS.assign(action=DEMOS["action"].mask(DEMOS.index % 2 == 0))


# Every step costs, so the end of so long a horizon changes no choice.
@pytest.mark.slow
@pytest.mark.parametrize("horizon", [None, 100])
def test_undiscounted_tasks_with_some_actions_unseen(horizon):
    policies, expected = by_hand(feature_reward, discount=1.0), 0.0
    for row in SOME_UNSEEN.itertuples():
        options = WORLDS[row.task][row.state]
        chances = {action: moves.get(row.next_state, 0) for action, moves in options.items()}
        weights = {row.action: 1} if row.action in options else chances
        expected += np.log(sum(w * np.exp(policies[row.task][row.state, action]) for action, w in weights.items()))
    tasks = jb.read_mdp(TRANSITIONS, 1, horizon=horizon, layout=LAYOUT)
    reward = jb.read_features(FEATURES, tasks)
    problem = jb.Problem(tasks, jb.read_demonstrations(SOME_UNSEEN, tasks), reward=reward, prior="normal:0,1")
    assert problem.log_likelihood(THETA) == pytest.approx(expected)
    posterior = posteriors.posterior_of(problem, THETA + 1e-6 * np.random.default_rng(0).normal(size=(4, 50, 2)))
    assert jb.check_fit(posterior).model_bits == pytest.approx(expected / (len(DEMOS) * np.log(2)), abs=1e-4)
