"""Series, DataFrames and DataArrays are aligned by their labels, or refused."""

import cases
import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jbirl as jb

MDP = cases.ferry()
STATES, ACTIONS = list(MDP.states), list(MDP.actions)
REWARD, POLICY = np.array([0.3, -1.0, 2.0]), jb.uniform_policy(MDP)


def backwards(values):
    labelled = pd.Series(values, STATES) if values.ndim == 1 else pd.DataFrame(values, STATES, ACTIONS).iloc[:, ::-1]
    return labelled.iloc[::-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "values"),
    [
        (lambda x: jb.solve(MDP, x).values, REWARD),
        (lambda x: jb.solve(MDP.with_horizon(3), x).values, np.arange(9.0).reshape(3, 3)),
        (lambda x: jb.q_values(MDP, REWARD, x), REWARD),
        (lambda x: jb.policy_evaluation(MDP, REWARD, x).values, POLICY),
        (lambda x: jb.occupancy(MDP, POLICY, x), np.array([0.9, 0.1, 0])),
        (lambda x: jb.simulate(jax.random.key(0), MDP, POLICY, episodes=9, steps=2, start=x).counts, np.eye(3)[0]),
        (lambda x: jb.Demonstrations.from_counts(MDP, x).counts, MDP.legal * np.arange(1, 10).reshape(3, 3)),
        (lambda x: jb.rewards_table(MDP, x)["reward"], REWARD),
        (lambda x: jb.solve_tasks(jb.Tasks.of(MDP), x, jb.Boltzmann())["value"], REWARD),
    ],
)
def test_the_order_of_the_labels_does_not_matter(call, values):
    np.testing.assert_array_equal(call(backwards(values)), call(values))


def test_counts_and_policies_may_leave_out_what_is_zero():
    counts = pd.crosstab(pd.Series(["deck", "quay", "deck"]), pd.Series(["sail", "wait", "sail"]))
    assert jb.Demonstrations.from_counts(MDP, counts).counts.tolist() == [[1, 0, 0], [0, 2, 0], [0, 0, 0]]
    table = jb.policy_table(MDP, pd.Series({"deck": "sail", "quay": "wait"}))
    assert table["action"].tolist() == ["wait", "sail"]


def test_labelled_matrices_name_and_order_their_states():
    dense = MDP.to_dense()
    matrices = [pd.DataFrame(dense[:, action], STATES, STATES).iloc[:, ::-1] for action in range(3)]
    matrices[1] = matrices[1].iloc[::-1]
    cube = xr.DataArray(dense, {"s": STATES, "a": ACTIONS, "n": STATES}).isel(n=[2, 0, 1])
    for world in (
        jb.MDP.from_matrices(matrices, 0.9, actions=ACTIONS),
        jb.MDP.from_dense(matrices, 0.9, axes="action state next_state", actions=ACTIONS),
        jb.MDP.from_dense(cube, 0.9, axes="state action next_state"),
    ):
        assert world.fingerprint == MDP.fingerprint
    rows = pd.DataFrame(dense[MDP.legal], columns=STATES).iloc[:, ::-1]
    world = jb.MDP.from_pairs(*np.nonzero(MDP.legal), rows, 0.9, states=STATES, actions=ACTIONS)
    assert world.fingerprint == MDP.fingerprint


def test_an_index_that_only_numbers_the_rows_gives_positions():
    np.testing.assert_array_equal(jb.solve(MDP, pd.Series(REWARD)).values, jb.solve(MDP, REWARD).values)
    with pytest.raises(jb.InputError, match="may be positions or the states"):
        jb.solve(jb.MDP.from_dense(np.eye(2)[:, None], 0.5, states=[1, 0]), pd.Series([5.0, 7.0]))


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (pd.Series(REWARD, ["quay", "deck", "reef"]), "unknown state 'reef'"),
        (pd.Series(REWARD, ["quay", "deck", "deck"]), "'deck' is listed twice"),
        (pd.Series(REWARD[:2], ["quay", "deck"]), "no entry for state 'shore'"),
        (pd.DataFrame(np.zeros((3, 3)), ACTIONS, STATES), "unknown state 'wait'"),
        (pd.Series(REWARD).sort_values(), "unknown state '1'"),
    ],
)
def test_labels_that_do_not_match_are_refused(reward, cause):
    with pytest.raises(jb.InputError, match=cause):
        jb.solve(MDP, reward)


@pytest.mark.parametrize("world", [MDP, jb.Tasks.of(MDP)])
def test_features_are_aligned_and_named_by_their_labels(world):
    values = np.array([[0, 1.0], [1, 0], [3, 2]])
    frame, demos = pd.DataFrame(values, STATES, ["far", "wet"]), jb.Demonstrations.from_arrays(MDP, ["quay"], ["sail"])
    problems = [
        jb.Problem(world, demos, reward=features, prior="normal:0,1")
        for features in (
            jb.Features(values, ["far", "wet"]),
            jb.Features(frame.iloc[::-1]),
            jb.Features(frame.iloc[::-1, ::-1], ["far", "wet"]),
        )
    ]
    assert {problem.parameters for problem in problems} == {("far", "wet")}
    assert len({float(problem.log_likelihood([1.0, -2.0])) for problem in problems}) == 1
