import dataclasses

import cases
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from posteriors import EXPERTS, choices_case, posterior_of
from scipy.special import expit, logit

import jbirl as jb
from jbirl.analysis.numpy_solver import solve_in_numpy


def coins(states, features=None):
    """Each state's two actions end the episode, so "heads" has the probability sigmoid(its reward)."""
    state, action = np.divmod(np.arange(2 * states), 2)
    mdp = jb.MDP.from_sparse(state, action, 0 * state + states, 1.0 + 0 * state, 0.5, actions=["heads", "tails"])
    table = np.zeros((states + 1, 2, states if features is None else features.shape[1]))
    table[:-1, 0] = np.eye(states) if features is None else features
    return jb.Problem(mdp, reward=jb.Features(table), prior="normal:0,1")


def tosses(problem, heads, trials):
    return jb.Demonstrations.from_counts(problem.mdp, np.vstack([np.column_stack([heads, trials - heads]), [0, 0]]))


def check_with_known_chances(chances, heads, trials):
    problem = coins(len(chances), logit(chances)[:, None])
    posterior = posterior_of(
        problem.with_demos(tosses(problem, heads, trials)), 1 + np.linspace(-1e-6, 1e-6, 40).reshape(2, 20, 1)
    )
    return jb.check_fit(posterior), posterior


@given(st.integers(0, 1000), st.sampled_from(["occupying", "arrival", "pair"]), st.sampled_from([0, 0.9, 0.9999]))
def test_the_numpy_solver_matches_enumeration(seed, on, discount):
    mdp = cases.random_mdp(seed, discount=discount, terminal=seed % 2)
    rewards = np.random.default_rng(seed).normal(size=(2, *mdp.legal.shape[: 1 + (on == "pair")]))
    values = solve_in_numpy(mdp, rewards, on, np.full(2, discount)).max(axis=-1)
    expected = np.array([cases.enumerated_values(mdp, reward, on) for reward in rewards])
    np.testing.assert_allclose(values[:, ~mdp.terminal], expected[:, ~mdp.terminal], rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("discount", [0.9, 0.996])
def test_the_numpy_solver_matches_soft_sweeps(discount):
    mdp, rewards = cases.ferry(discount), np.random.default_rng(0).normal(size=(3, 3))
    q = solve_in_numpy(mdp, rewards, "occupying", np.full(3, discount), np.full(3, 2.0))
    np.testing.assert_allclose(q[:, mdp.legal], cases.swept_q(mdp, rewards, 2.0, sweeps=6000)[:, mdp.legal], rtol=1e-8)


@pytest.mark.parametrize("discount", [0.5, 0.99, 0.9999])
def test_the_numpy_solver_finds_the_ties_and_a_distant_goal(discount):
    # The grid is symmetric about its diagonal, so right and down tie there. They tie nowhere else.
    mdp, reward = jb.grid_world(12, discount=discount), np.eye(144)[-1:]
    policy = jb.greedy_policy(solve_in_numpy(mdp, reward, "occupying", np.array([discount]))[0])
    assert np.array_equal(policy[::13], np.tile([0, 0.5, 0, 0.5], (12, 1)))
    assert np.array_equal(policy, jb.greedy_policy(jb.solve(mdp, reward[0]).q))


@pytest.mark.parametrize("expert", EXPERTS)
def test_the_bits_match_a_hand_calculation_and_compile_nothing(expert):
    posterior, choices = choices_case(expert)
    with cases.compilations() as compiled:
        check = jb.check_fit(posterior)
    counts = np.array([2, 5, 4, 6, 1])
    model = choices.mean(axis=0)[[0, 0, 1, 1, 1], [0, 1, 0, 1, 2]]
    assert check.model_bits == pytest.approx(counts @ np.log2(model) / 18, abs=1e-3)
    assert check.counting_bits == pytest.approx(
        counts @ np.log2([1.5 / 7, 4.5 / 7, 3.5 / 11.5, 5.5 / 11.5, 0.5 / 11.5]) / 18
    )
    assert check.uniform_bits == pytest.approx(-(7 + 11 * np.log2(3)) / 18)
    assert not compiled


@pytest.mark.parametrize("places", [1, 400])
def test_one_mispredicted_action_shows_among_many_well_predicted_ones(places):
    rng = np.random.default_rng(0)
    rare = np.full(places, 0.002)
    chances = np.concatenate([rare, rng.uniform(0.3, 0.7, 3000) if places == 1 else np.full(3000, 1e-6)])
    trials = np.concatenate([np.full(places, 800 // places), np.full(3000, 5)])
    heads = np.concatenate([np.bincount(np.arange(72) % places, minlength=places), rng.binomial(5, chances[places:])])
    check, _ = check_with_known_chances(chances, heads, trials)
    assert check.model_bits > check.counting_bits
    place = "At state '0'" if places == 1 else "Over all states"
    assert f"{place} it expects action 'heads' 1.6 times, and the data have 72." in check.warning() and check.misfits


def test_many_small_errors_add_up_and_turn_the_report_red():
    heads = np.random.default_rng(0).binomial(100, np.resize([0.35, 0.65], 40))
    check, posterior = check_with_known_chances(np.full(40, 0.5), heads, 100)
    assert len(check.findings) == 1 and "overall" in check.findings[0]
    one_row = jb.Diagnostics(*(column[:1] for column in posterior.diagnostics))
    page = jb.report_html(dataclasses.replace(posterior, diagnostics=one_row))
    assert 'class="good"' not in page and page.index("MISFIT") < page.index("<nav>")


@pytest.mark.parametrize(("states", "trials"), [(1, 2), (1, 30), (2, 10**6), (60, 1), (60, 1000)])
def test_a_right_model_raises_no_alarm_on_fitted_or_new_decisions(states, trials):
    rng, problem = np.random.default_rng(0), coins(states)
    for _ in range(40):
        # Under a Beta prior the posterior is exact.
        chances = rng.beta(1, 3, states)
        heads = rng.binomial(trials, chances)
        draws = logit(rng.beta(1 + heads, 3 + trials - heads, (2, 64, states)))
        posterior = posterior_of(problem.with_demos(tosses(problem, heads, trials)), draws)
        assert not jb.check_fit(posterior).misfits
        assert not jb.check_fit(posterior, tosses(problem, rng.binomial(10**5, chances), 10**5)).misfits


def test_new_decisions_can_show_a_misfit():
    problem = coins(1)
    draws = np.random.default_rng(0).normal(-3, 0.15, (2, 64, 1))
    posterior = posterior_of(problem.with_demos(tosses(problem, np.round([1000 * expit(-3)]), 1000)), draws)
    assert not jb.check_fit(posterior).misfits
    assert jb.check_fit(posterior, tosses(problem, np.array([72]), 100)).misfits
