import jax
import numpy as np
import pytest
import scipy.sparse
from cases import ferry
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb
from jbirl.core import limits
from jbirl.mdp.moves import DenseMoves, LocalMoves, SparseMoves
from jbirl.mdp.policies import start_distribution


def one_pair(probabilities, discount=0.9):
    count = len(probabilities)
    return jb.MDP.from_sparse([0] * count, [0] * count, np.arange(count), probabilities, discount, actions=["go"])


def test_unlisted_pairs_are_illegal_and_states_without_actions_terminal():
    assert ferry().legal.tolist() == [[True, True, False], [True, True, True], [False] * 3]
    assert ferry().terminal.tolist() == [False, False, True]


def test_rounding_is_divided_out_and_repeats_add_up():
    mdp = jb.MDP.from_sparse([0, 0, 0], [0, 0, 0], [1, 0, 1], [0.333] * 3, 0.9)
    np.testing.assert_allclose(mdp.to_dense()[0, 0], [1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("probabilities", "cause"),
    [
        ([0.5, np.nan], "missing"),
        ([1.5, -0.5], "negative"),
        ([0.5, 0.47], "sum to 0.97"),
        ([0, 0], "sum to 0,"),
    ],
)
def test_bad_probabilities_name_the_pair(probabilities, cause):
    with pytest.raises(jb.InputError, match=f"state '0', action 'go'.*{cause}"):
        one_pair(probabilities)


@pytest.mark.parametrize("discount", [-0.1, 1.5, float("nan"), 1 - 1e-9])
def test_bad_discounts_are_refused(discount):
    with pytest.raises(jb.InputError, match="discount"):
        one_pair([1.0], discount)


def test_a_world_past_the_limit_is_refused_before_it_is_built():
    with pytest.raises(jb.InputError, match="more than the limit"):
        jb.MDP.from_sparse([limits.MAX_STATES], [0], [0], [1.0], 0.9)


@given(st.integers(0, 10_000))
def test_dense_arrays_come_back_unchanged(seed):
    rng = np.random.default_rng(seed)
    p = rng.dirichlet(np.full(5, 0.3), (5, 3)) * (rng.random((5, 3, 1)) < 0.7)
    p[0, 0] = 0.2
    np.testing.assert_allclose(jb.MDP.from_dense(p, 0.5).to_dense(), p, atol=1e-15)


def test_other_libraries_forms_give_the_same_world():
    p = ferry().to_dense()
    by_action = p.transpose(1, 0, 2)
    matrices = [scipy.sparse.csr_matrix(matrix) for matrix in by_action]
    state, action = np.nonzero(ferry().legal)
    for mdp in (
        jb.MDP.from_dense(by_action, 0.9, axes=("action", "state", "next_state")),
        jb.MDP.from_dense(p.transpose(2, 0, 1), 0.9, axes="next_state, state, action"),
        jb.MDP.from_dense(matrices, 0.9),
        jb.MDP.from_matrices(matrices, 0.9),
        jb.MDP.from_pairs(state, action, p[state, action], 0.9),
        jb.MDP.from_pairs(state[::-1], action[::-1], scipy.sparse.lil_matrix(p[state, action][::-1]), 0.9),
    ):
        np.testing.assert_allclose(mdp.to_dense(), p, rtol=1e-15)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: jb.MDP.from_dense(np.ones((2, 4, 4)) / 4, 0.9), "axes="),
        (lambda: jb.MDP.from_dense(np.ones((1, 1, 1)), 0.9, axes="sas"), "axes must be"),
        (lambda: jb.MDP.from_dense(scipy.sparse.eye(2), 0.9), "from_pairs"),
        (lambda: jb.MDP.from_matrices([np.eye(2), np.eye(3)], 0.9), "of one size"),
        (lambda: jb.MDP.from_pairs([0], [0], np.eye(2), 0.9), "each of the matrix's 2 rows"),
        (lambda: jb.MDP.from_pairs([0, 1], [0, 0], [[1, 0], [0, 0]], 0.9), "row 2: the probabilities sum to 0"),
    ],
)
def test_arrays_that_do_not_fit(build, cause):
    with pytest.raises(jb.InputError, match=cause):
        build()


def test_tuples_and_accents_are_found_in_any_form():
    cells = [(0, 0), (0, 1), (1, 1)]
    mdp = jb.MDP.from_dense(np.eye(3)[:, None], 0.9, states=cells, actions=["caf\xe9"])
    for states in (np.array(cells), list(map(tuple, np.array(cells)))):
        demos = jb.Demonstrations.from_arrays(mdp, states, ["cafe\u0301"] * 3)
        assert demos.steps.state.tolist() == [0, 1, 2]
    for start in ((0, 1), (np.int64(0), np.int32(1)), np.array([0, 1]), (0, 1, 0)):
        assert start_distribution(mdp, start).tolist() == [0, 1, 0]
    with pytest.raises(jb.InputError, match=r"unknown state '\(5, 5\)'"):
        start_distribution(mdp, (5, 5))


def test_each_kind_of_world_gets_its_kernel_and_memory_follows_the_entries():
    states = np.arange(5000)
    # State 0 leads to every state, and every state to it.
    hub = jb.MDP.from_sparse(
        np.r_[0 * states, states[1:]],
        np.zeros(9999, int),
        np.r_[states, 0 * states[1:]],
        np.r_[[2e-4] * 5000, [1] * 4999],
        0.9,
    )
    dense = jb.MDP.from_dense(np.full((40, 2, 40), 1 / 40), 0.9)
    for mdp, kind in (
        (jb.grid_world(60), LocalMoves),
        (jb.grid_world(60, discount=0.9999), LocalMoves),
        (hub, SparseMoves),
        (dense, DenseMoves),
    ):
        assert isinstance(mdp.kernel.moves, kind)
        assert sum(leaf.size for leaf in jax.tree.leaves(mdp.kernel)) < 10 * len(mdp.transitions.state)


def test_a_cube_needs_its_axes_unless_both_readings_agree():
    by_action = np.array([np.eye(2), [[0, 1], [0, 1]]])
    by_action[1, 0] = 0.5
    with pytest.raises(jb.InputError, match="pass axes="):
        jb.MDP.from_dense(by_action, 0.9)
    assert jb.MDP.from_dense(by_action, 0.9, axes="action state next_state").to_dense()[0, 1].tolist() == [0.5, 0.5]
    assert jb.MDP.from_dense(np.array([np.eye(2), np.eye(2)[::-1]]), 0.9).to_dense()[0, 1].tolist() == [0, 1]
