import jax
import numpy as np
import pytest
from cases import ferry
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb
from jbirl import limits
from jbirl.mdp.moves import DenseMoves, LocalMoves, SparseMoves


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


@pytest.mark.parametrize("discount", [1, -0.1, 1.5, float("nan"), 1 - 1e-9])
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
