import csv

import numpy as np
import pandas as pd
import pytest
from cases import ferry
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb


@pytest.fixture
def saved(tmp_path):
    def save(frame):
        jb.write_table(frame, tmp_path / "out.csv")
        return tmp_path / "out.csv"

    return save


def cells(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_formulas_stay_text_and_numbers_stay_numbers(saved):
    labels = ["=1+1", "+x", "@x", "-a", "'=x", "-1", "-0.5", "'tis", "<b>"]
    frame = pd.DataFrame({"=cost": -1.5}, index=pd.Index(labels, name="parameter"))
    header, *rows = cells(saved(frame))
    assert header == ["parameter", "'=cost"]
    assert [row[0] for row in rows] == ["'=1+1", "'+x", "'@x", "'-a", "''=x", "-1", "-0.5", "'tis", "<b>"]
    assert {row[1] for row in rows} == {"-1.5"}
    assert frame.index.tolist() == labels
    assert cells(saved(pd.DataFrame({"x": [1]}))) == [["x"], ["1"]]


@given(
    st.lists(
        st.text("=+-@'\",;\té1aN ", min_size=1).map(str.strip).filter(lambda text: text not in '"'),
        min_size=2,
        unique=True,
    )
)
def test_any_labels_read_back(tmp_path_factory, labels):
    labels = ["start", *labels]
    path = tmp_path_factory.mktemp("labels") / "out.csv"
    mdp = jb.MDP.from_dense(np.eye(len(labels))[:, None], 0.5, states=labels, actions=labels[-1:])
    jb.write_table(jb.transitions_table(mdp), path)
    back = jb.read_mdp(path, 0.5)
    assert (back.states, back.actions) == (mdp.states, mdp.actions)
    jb.write_table(pd.DataFrame({"state": labels, labels[1]: 1.0}), path)
    assert jb.read_features(path, mdp).names == (labels[1],)


def test_a_grid_reads_back(saved):
    grid = jb.grid_world(4)
    mdp = jb.read_mdp(saved(jb.transitions_table(grid)), 0.9, layout=jb.layout_table(grid))
    assert (mdp.states, mdp.actions) == (grid.states, grid.actions)
    np.testing.assert_allclose(mdp.to_dense(), grid.to_dense(), rtol=1e-15)
    np.testing.assert_array_equal(mdp.layout, grid.layout)


def test_rewards_and_policies_read_back(saved):
    mdp, rng = ferry(), np.random.default_rng(0)
    for reward in (rng.normal(size=3), rng.normal(size=(3, 3)) * mdp.legal):
        np.testing.assert_array_equal(jb.read_rewards(saved(jb.rewards_table(mdp, reward)), mdp), reward)
    policy = [[0.25, 0.75, 0], [0, 0, 1], [0, 0, 0]]
    assert jb.read_policy(saved(jb.policy_table(mdp, policy)), mdp).tolist() == policy


def test_demonstrations_read_back(saved):
    mdp = ferry()
    whole = jb.Demonstrations.from_episodes(mdp, [[("quay", "sail"), ("deck", "sail"), ("shore",)], [("deck", "wait")]])
    scattered = jb.Demonstrations.from_arrays(mdp, ["quay", "deck"], ["wait", "wait"])
    for demos in (whole, scattered, jb.Demonstrations.none(mdp)):
        back = jb.read_demonstrations(saved(jb.demonstrations_table(demos)), mdp)
        np.testing.assert_array_equal(back.steps, demos.steps)
    counted = jb.Demonstrations.from_counts(mdp, [[2, 0, 0], [0, 1, 3], [0, 0, 0]])
    back = jb.read_demonstrations(saved(jb.demonstrations_table(counted)), mdp)
    np.testing.assert_array_equal(back.counts, counted.counts)


def test_a_terminal_state_has_a_value_and_no_action(saved):
    mdp = jb.MDP.from_sparse([0], [0], [1], [1.0], 0.5, states=["A", "Goal"], actions=["go"])
    table = jb.values_table(mdp, jb.solve(mdp, [0.0, 2.0]))
    assert cells(saved(table)) == [["state", "value", "action"], ["A", "1.0", "go"], ["Goal", "2.0", ""]]
