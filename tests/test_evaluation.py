import cases
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from test_risk import posterior_of

import jbirl as jb


def expert_choices(mdp, reward, alpha, lapse=0.0, *, soft=False):
    """The choices at the ferry's two non-terminal states, by plain value iteration."""
    legal, moves, values = mdp.legal[:2], mdp.to_dense()[:2], reward.copy()
    for _ in range(300):
        q = np.where(legal, reward[:2, None] + mdp.discount * moves @ values, -np.inf)
        values[:2] = np.logaddexp.reduce(alpha * q, axis=1) / alpha if soft else q.max(axis=1)
    return (1 - lapse) * softmax(alpha * q, axis=1) + lapse * legal / legal.sum(axis=1, keepdims=True)


def choices_case(expert):
    """A posterior of a few draws, and the expert's choices under each."""
    rng, problem = np.random.default_rng(0), cases.ferry_problem(expert=expert)
    rewards = rng.normal(size=(40, 3))
    settings = {
        name: rng.uniform(0.1, 0.9, 40) if name in problem.expert_parameters else np.full(40, expert.number(name))
        for name in ("alpha", "lapse")
    }
    draws = np.column_stack([rewards, *(settings[name] for name in problem.expert_parameters)])
    rows = zip(rewards, settings["alpha"], settings["lapse"], strict=True)
    choices = np.array([expert_choices(problem.mdp, *row, soft=expert.soft) for row in rows])
    return posterior_of(problem, draws.reshape(2, 20, -1)), choices


EXPERTS = [
    jb.Boltzmann(alpha=2.0),
    jb.Boltzmann(alpha=2.0, lapse="uniform:0,1"),
    jb.MaxEnt(alpha="uniform:0,1", lapse="uniform:0,1"),
]


@pytest.mark.parametrize("expert", EXPERTS)
def test_predictive_policy_averages_the_experts_choices(expert):
    posterior, choices = choices_case(expert)
    assert jb.predictive_policy(posterior) == pytest.approx(np.vstack([choices.mean(axis=0), np.zeros(3)]))


def test_scores_and_baselines():
    posterior, choices = choices_case(EXPERTS[0])
    mdp, model = cases.ferry(), choices.mean(axis=0)
    held_out = jb.Demonstrations.from_arrays(mdp, ["quay", "quay", "deck"], ["sail", "sail", "return"])
    greedy = expert_choices(mdp, posterior.mean, 1.0).argmax(axis=1)
    assert jb.evaluate(posterior, held_out) == pytest.approx(
        {
            "model_bits": np.log2(model[[0, 0, 1], [1, 1, 2]]).mean(),
            "counting_bits": np.log2([5.5 / 8, 5.5 / 8, 1.5 / 12.5]).mean(),
            "uniform_bits": np.log2([1 / 2, 1 / 2, 1 / 3]).mean(),
            "zero_one_loss": (greedy[[0, 0, 1]] != [1, 1, 2]).mean(),
        }
    )


def test_zero_one_loss_shares_ties():
    mdp, demos = cases.ferry(), cases.ferry_problem().demos
    assert jb.zero_one_loss(mdp, np.array([0, 0, 1]), demos) == pytest.approx((2 + 4 + 1) / 18)
    assert jb.zero_one_loss(mdp, np.zeros(3), demos) == pytest.approx((7 * 1 / 2 + 11 * 2 / 3) / 18)


def test_demonstrations_that_cannot_be_scored_are_refused():
    with pytest.raises(jb.InputError, match="no decisions"):
        jb.evaluate(cases.ferry_posterior(), jb.Demonstrations.none(cases.ferry()))
    with pytest.raises(jb.InputError, match="other states or actions"):
        jb.evaluate(cases.ferry_posterior(), jb.Demonstrations.none(jb.grid_world(2)))


def test_mouse_held_out_scores(reference_data):
    folder = reference_data / "mouse"
    mdp = jb.read_mdp(folder / "transitions.csv", 0.95)
    problem = jb.Problem(mdp, jb.read_demonstrations(folder / "demos.csv", mdp), expert=jb.MaxEnt())
    reference = pd.read_csv(folder / "reference.csv", index_col=0, dtype={0: str})
    # The table scores the mode, and a posterior this narrow has its mean there.
    draws = np.tile(reference["mean"][list(mdp.states)].to_numpy(), (2, 1, 1))
    scores = jb.evaluate(posterior_of(problem, draws), jb.read_demonstrations(folder / "heldout.csv", mdp))
    expected = {"model_bits": -1.2605, "counting_bits": -1.2604, "uniform_bits": -1.3279}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)
