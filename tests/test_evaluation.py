import cases
import numpy as np
import pandas as pd
import pytest
from posteriors import EXPERTS, choices_case, expert_choices, posterior_of

import jbirl as jb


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
