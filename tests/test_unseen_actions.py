"""Demonstrations without actions."""

import cases
import jax
import numpy as np
import pandas as pd
import posteriors
import pytest

import jbirl as jb

THETA = np.array([-0.4, 0.3, 1.1])
EXPERT = jb.Boltzmann(2.0, lapse=0.1)
WALK = [("quay",), ("quay", "sail"), ("deck",), ("deck",), ("quay",), ("deck",), ("shore",)]


def read(text, mdp=None):
    header, *rows = (row.split(",") for row in text.split(" / "))
    return jb.read_demonstrations(pd.DataFrame(rows, columns=header), mdp or cases.ferry())


def chances(theta):
    """Of the walk's decisions."""
    (wait, sail, _), (rest, on, back) = posteriors.expert_choices(cases.ferry(), theta, 2.0, 0.1)
    return np.array([wait + 0.3 * sail, sail, rest + 0.25 * on, back, 0.7 * sail, 0.75 * on])


def walk_problem(copies=1):
    return jb.Problem(cases.ferry(), jb.Demonstrations.from_episodes(cases.ferry(), [WALK] * copies), expert=EXPERT)


def test_an_unseen_action_is_summed_over():
    with jax.enable_x64(True):
        value, gradient = jax.value_and_grad(walk_problem().log_likelihood)(THETA)
    assert value == pytest.approx(np.log(chances(THETA)).sum())
    slopes = [np.log(chances(THETA + step) / chances(THETA - step)).sum() / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(gradient, slopes, atol=1e-6)


def test_each_way_of_giving_moves_means_the_same():
    demos, (states, actions) = walk_problem().demos, zip(*((*step, None)[:2] for step in WALK), strict=True)
    rows = " / ".join(f"7,{state},{action or ''}" for state, action in zip(states, actions, strict=True))
    for other in (
        read(f"episode,state,action / {rows}"),
        jb.read_demonstrations(jb.demonstrations_table(demos), demos.mdp),
        jb.Demonstrations.from_arrays(demos.mdp, states, actions, episodes=[0] * len(WALK)),
        jb.Demonstrations.from_dataset(demos.to_dataset(), demos.mdp),
    ):
        assert (other.n_decisions, other.fingerprint) == (6, demos.fingerprint)
    counted = read("state,next_state,count / quay,quay,2 / quay,deck,1")
    assert (
        counted.fingerprint == read("step,state / 0,quay / 1,quay / 2,quay / 3,deck").fingerprint != demos.fingerprint
    )


def test_a_move_that_shows_its_action_is_that_action():
    mdp = jb.grid_world(3, slip=0.0)
    demos = read("episode,state / a,4 / a,1 / a,0 / a,0", mdp)
    # In the corner, two actions stay.
    assert jb.demonstrations_table(demos)["action"].astype(object).fillna("").tolist() == ["U", "L", ""]


def test_analyses_score_moves():
    draws = THETA + 1e-4 * np.random.default_rng(0).normal(size=(4, 50, 3))
    posterior = posteriors.posterior_of(problem := walk_problem(2), draws)
    scores = jb.evaluate(posterior, problem.demos)
    assert scores["model_bits"] == pytest.approx(np.log2(chances(THETA)).mean(), abs=1e-4)
    assert scores["uniform_bits"] == pytest.approx(np.log2([1.3 / 2, 1 / 2, 1.25 / 3, 1 / 3, 0.7 / 2, 0.75 / 3]).mean())
    assert scores["counting_bits"] == pytest.approx(np.log2([2.5 / 7, 2.5 / 3, 1 / 3, 1 / 3, 4.5 / 7, 1 / 3]).mean())
    assert jb.compare([posterior] * 2).table["elpd"][0] == pytest.approx(2 * np.log(chances(THETA)).sum(), abs=1e-3)
    tree = jb.to_arviz(posterior)
    names = np.array(tree["observed_data"]["action"].labels)
    assert names[tree["observed_data"]["action"]][:4].tolist() == ["sail", "sail", "to quay", "to quay"]
    drawn = names[tree["posterior_predictive"]["action"].values[..., 2:4]]
    assert (drawn == "to quay").mean() == pytest.approx(chances(THETA)[0], abs=0.05)
    assert not jb.check_fit(posterior).misfits
    leaving = read("state,next_state,count / deck,shore,500")
    assert "a move to 'shore'" in jb.check_fit(posterior, leaving).warning()
