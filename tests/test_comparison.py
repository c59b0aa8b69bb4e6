import dataclasses
import functools

import arviz_stats
import cases
import numpy as np
import pytest
from posteriors import EXPERTS, choices_case, posterior_of
from scipy.special import log_expit, logsumexp, softmax

import jbirl as jb
from jbirl.analysis import comparison

GRID = np.linspace(-12, 12, 4801)
# Each state with its actions, of which "take" pays the weight times the state's worth, and "go" is forced.
WORTH = {"low": 0.5, "high": 2.0}
EPISODES = [
    [("door", "go"), ("low", "take"), ("high", "take")],
    [("low", "take"), ("high", "take")],
    [("low", "leave"), ("high", "leave")],
    [("low", "leave"), ("high", "take")],
    [("high", "take")],
]
DECISIONS = [decision for episode in EPISODES for decision in episode]


def shop(order=1):
    states, actions = ["door", "low", "high", "out"], ["go", "take", "leave"]
    p, worth = np.zeros((4, 3, 4)), np.zeros((4, 3, 1))
    p[0, 0, 1] = p[1, 1:, 2] = p[2, 1:, 3] = 1
    worth[1:3, 1, 0] = list(WORTH.values())
    mdp = jb.MDP.from_dense(p[::order, ::order, ::order], 0.9, states=states[::order], actions=actions[::order])
    return mdp, jb.Features(worth[::order, ::order])


def log_terms(decisions):
    """[decisions, grid]. Both actions lead to the same state, so a choice is a logistic function of the weight."""
    return np.array(
        [0 * GRID if a == "go" else log_expit((1 if a == "take" else -1) * WORTH[s] * GRID) for s, a in decisions]
    )


def log_posterior(decisions, sd):
    return log_terms(decisions).sum(axis=0) - GRID**2 / (2 * sd**2)


def exact_elpd(sd):
    whole = log_posterior(DECISIONS, sd)
    return np.array([logsumexp(whole) - logsumexp(whole - term) for term in log_terms(DECISIONS)])


@functools.cache
def shop_posterior(sd, order=1, episodes=True):
    """Draws at evenly spaced quantiles of the exact posterior, which leaves almost no Monte Carlo error."""
    mdp, features = shop(order)
    demos = jb.Demonstrations.from_episodes(mdp, EPISODES)
    demos = demos if episodes else jb.Demonstrations.from_counts(mdp, demos.counts)
    mass = softmax(log_posterior(DECISIONS, sd))
    draws = np.interp((np.arange(4000) + 0.5) / 4000, mass.cumsum() - mass / 2, GRID)
    problem = jb.Problem(mdp, demos, reward=features, prior=f"normal:0,{sd}")
    return posterior_of(problem, np.random.default_rng(0).permutation(draws).reshape(4, -1, 1))


def standard_error(totals):
    return np.sqrt(len(totals) * np.var(totals, ddof=1))


@pytest.mark.parametrize("episodes", [True, False])
def test_elpd_and_its_errors_match_exact_leave_one_out(episodes):
    # One world lists its states and actions backwards, and the other's run knows only its counts.
    runs = {"wide": shop_posterior(1.0, -1, episodes), "narrow": shop_posterior(0.1, 1, False)}
    exact = {"wide": exact_elpd(1.0), "narrow": exact_elpd(0.1)}
    best = max(exact, key=lambda name: exact[name].sum())
    unit = np.repeat(range(len(EPISODES)), list(map(len, EPISODES))) if episodes else np.arange(len(DECISIONS))
    result = jb.compare(runs)
    assert (result.table["run"][0], result.units, result.cautions) == (best, unit.max() + 1, ())
    for name, elpd, elpd_se, difference, difference_se, _ in result.table.itertuples(index=False):
        gap = exact[name] - exact[best]
        expected = [exact[name].sum(), gap.sum(), *(standard_error(np.bincount(unit, x)) for x in (exact[name], gap))]
        assert [elpd, difference, elpd_se, difference_se] == pytest.approx(expected, abs=0.02)


def test_blocks_of_observations_change_nothing(monkeypatch):
    runs = [shop_posterior(1.0), shop_posterior(0.1)]
    whole = jb.compare(runs).table
    monkeypatch.setattr(comparison, "MIN_DRAWS", 4000)
    monkeypatch.setattr(comparison, "VALUES_A_BLOCK", 8000)
    assert jb.compare(runs).table.equals(whole)


def test_billions_of_decisions_whose_probabilities_underflow():
    mdp, features = shop()
    demos = jb.Demonstrations.from_counts(mdp, [[0, 0, 0], [0, 0, 0], [0, 0, 3 * 10**9], [0, 0, 0]])
    posterior = posterior_of(jb.Problem(mdp, demos, reward=features, prior="normal:0,1"), np.full((4, 50, 1), 500.0))
    assert jb.compare([posterior, posterior]).table["elpd"][0] == pytest.approx(-1000 * 3e9)
    assert jb.evaluate(posterior, demos)["model_bits"] == pytest.approx(-1000 / np.log(2))


def test_a_high_pareto_k_is_named():
    # The weights of the one decision to leave are 1 + exp(2w), whose tail has the shape 1.5 if 2w is 1.5 × exponential.
    draws = 0.75 * np.random.default_rng(0).exponential(size=(4, 1000, 1))
    result = jb.compare({"sound": shop_posterior(1.0), "swayed": posterior_of(shop_posterior(1.0).problem, draws)})
    (caution,) = result.cautions
    assert "'swayed' cannot be trusted" in caution and "'leave' at state 'high'" in caution and caution in str(result)
    assert result.table["worst_k"].max() > 1


def test_what_cannot_be_compared_is_refused():
    run = shop_posterior(1.0)
    more = run.problem.demos + jb.Demonstrations.from_arrays(run.problem.mdp, ["low"], ["take"])
    empty = dataclasses.replace(run, problem=run.problem.with_demos(jb.Demonstrations.none(run.problem.mdp)))
    for runs, cause in [
        (
            [run, dataclasses.replace(run, problem=run.problem.with_demos(more))],
            "'take' at state 'low' .* 2 in the first and 3",
        ),
        ([run, cases.ferry_posterior()], "different observations"),
        ([empty, empty], "no decisions"),
        ([run], "two runs or more"),
        (["first", "second"], "list of posteriors"),
        (run, "list of posteriors"),
    ]:
        with pytest.raises(jb.InputError, match=cause):
            jb.compare(runs)


def test_arviz_gets_exact_leave_one_out_from_the_tree():
    assert arviz_stats.loo(jb.to_arviz(shop_posterior(1.0))).elpd == pytest.approx(exact_elpd(1.0).sum(), abs=0.02)


@pytest.mark.parametrize("expert", EXPERTS)
def test_the_tree_has_each_decision_under_each_draw(expert):
    posterior, choices = choices_case(expert)
    tree, mdp = jb.to_arviz(posterior), cases.ferry()
    state = [mdp.states.positions[label] for label in tree.observed_data["state"].values]
    action = tree.observed_data["action"].values
    assert np.array_equal(jb.Demonstrations.from_positions(mdp, state, action).counts, posterior.problem.demos.counts)
    terms = tree.log_likelihood["action"].values.reshape(len(choices), -1)
    np.testing.assert_allclose(terms, np.log(choices[:, state, action]), atol=1e-7)
    assert set(tree.posterior.data_vars) == {"reward", *posterior.problem.parameters[3:]}

    replicated = tree.posterior_predictive["action"].values.reshape(len(choices), -1)
    assert mdp.legal[state, replicated].all()
    chances = choices[:, state]
    surprise = (replicated[..., None] == np.arange(3)) - chances
    # Weighted by the chances, the surprises sum to about 0 only if each action came from its own draw.
    assert abs((surprise * chances).sum()) < 4.5 * np.sqrt(np.square((surprise * chances).sum(axis=-1)).sum())


def test_the_tree_has_the_samplers_statistics():
    posterior = cases.ferry_posterior()
    tree = jb.to_arviz(posterior)
    assert set(tree.sample_stats.data_vars) == {"lp", "energy", "diverging", "acceptance_rate"}
    assert tree.sample_stats["diverging"].dtype == bool
    totals = tree.log_likelihood["action"].sum("decision")
    np.testing.assert_allclose(totals, posterior.checkpoint.stats["total_log_likelihood"], atol=0.01)


def test_a_large_tree_is_thinned_and_then_refused():
    posterior = shop_posterior(1.0)
    tree = jb.to_arviz(posterior, memory_mb=0.2)
    assert tree.log_likelihood["action"].nbytes + tree.posterior_predictive["action"].nbytes <= 0.2 * 2**20
    np.testing.assert_array_equal(tree.posterior["reward"], posterior.draws[:, ::2])
    with pytest.raises(jb.InputError, match="pointwise=False"):
        jb.to_arviz(posterior, memory_mb=0.05)
    assert jb.to_arviz(posterior, memory_mb=0.05, pointwise=False).posterior.sizes["draw"] == 1000
