import dataclasses
import math

import cases
import numpy as np
import pytest
from posteriors import KINDS, enumerated_regrets, posterior_of, uncertain_ferry
from scipy import signal, stats

import jbirl as jb


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_regret_matches_enumeration(kind):
    posterior, rewards, on = uncertain_ferry(kind)
    mdp, policy = posterior.problem.mdp, np.array([[0.3, 0.7, 0], [0.2, 0.5, 0.3], [0, 0, 0]])
    expected = enumerated_regrets(mdp, rewards, policy, on)
    assert jb.regret(posterior, policy) == pytest.approx(expected.reshape(4, 75), rel=1e-7)


def test_true_regret_from_a_named_start():
    mdp, reward = cases.ferry(), np.array([-0.3, 0.1, 2.0])
    for policy in cases.deterministic_policies(mdp):
        (expected,) = enumerated_regrets(mdp, [reward], policy, start=(0, 1, 0))
        assert jb.true_regret(mdp, reward, policy, start="deck") == pytest.approx(expected, abs=1e-10)


def test_risk_of_a_users_policy_summarises_all_draws():
    # The shore is so good that guessing is worse than the mean policy in every tail.
    rewards = np.random.default_rng(0).normal([-1, -1, 10], 1, (300, 3))
    posterior, policy = posterior_of(cases.ferry_problem(), rewards.reshape(4, 75, 3)), jb.uniform_policy(cases.ferry())
    regrets = np.sort(enumerated_regrets(cases.ferry(), rewards, policy))
    metrics = jb.assess_risk(posterior, policy, level=0.9).metrics()
    expected = {
        "mean_regret": regrets.mean(),
        "regret_var": regrets[269],
        "regret_cvar": regrets[270:].mean(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["draws"] == 300


def test_risk_of_the_cvar_policy_leaves_out_its_chains():
    posterior, rewards, _ = uncertain_ferry("occupying")
    policy = jb.cvar_policy(posterior)
    risk = jb.assess_risk(posterior, policy)
    assert risk.draws == 150
    assert risk.mean_regret == pytest.approx(enumerated_regrets(cases.ferry(), rewards[150:], policy).mean())

    changed = posterior.draws.copy()
    changed[2:] += [3, 0, 0]
    assert np.array_equal(jb.cvar_policy(posterior_of(posterior.problem, changed)), policy)


@pytest.mark.parametrize("kind", KINDS)
def test_every_copy_of_a_cvar_policy_has_its_risk(kind, tmp_path):
    posterior = uncertain_ferry(kind)[0]
    policy, mdp = jb.cvar_policy(posterior, level=0.9), posterior.problem.mdp
    jb.write_table(jb.policy_table(mdp, policy), tmp_path / "renamed.csv")
    risk = jb.assess_risk(posterior, policy, level=0.9)
    assert risk.draws == 150
    for copy in (np.array(policy), policy.tolist(), jb.read_policy(tmp_path / "renamed.csv", mdp)):
        assert jb.assess_risk(posterior, copy, level=0.9).metrics() == pytest.approx(risk.metrics())
    assert jb.assess_risk(posterior, jb.mean_policy(posterior)).draws == 300


@pytest.mark.parametrize("shape", [(4, 5), (1, 1), (2, 3), (20, 1), (1, 8), (40,), ()])
def test_any_table_of_regrets_has_a_risk(shape):
    regrets = np.random.default_rng(0).random(shape)
    risk = jb.Risk.of(regrets.tolist(), level=0.5)
    assert risk.mean_regret == pytest.approx(regrets.mean())
    assert risk.regret_var == np.quantile(regrets, 0.5, method="inverted_cdf")
    assert not np.isnan(list(risk.metrics().values())).any()


@pytest.mark.parametrize("regrets", [[], np.ones((2, 0)), np.ones((2, 3, 4)), [[1, 2], [3]], "low", None, [1, np.inf]])
def test_what_is_no_table_of_regrets_is_refused(regrets):
    with pytest.raises(jb.InputError, match="regret"):
        jb.Risk.of(regrets)


def test_errors_and_bound_allow_for_autocorrelation():
    runs, correlation = 400, 0.8
    noise = np.random.default_rng(0).normal(size=(runs, 8, 1050))
    series = signal.lfilter([math.sqrt(1 - correlation**2)], [1, -correlation], noise)[..., 50:]
    risks = [jb.Risk.of(regrets).metrics() for regrets in series]
    var = stats.norm.ppf(0.95)
    for name, truth in {
        "mean_regret": 0,
        "regret_var": var,
        "regret_cvar": stats.norm.pdf(var) / 0.05,
    }.items():
        actual = math.sqrt(np.mean([(risk[name] - truth) ** 2 for risk in risks]))
        claimed = np.mean([risk[f"{name}_mcse"] for risk in risks])
        assert claimed == pytest.approx(actual, rel=4 / math.sqrt(2 * runs))
    covered = np.mean([risk["regret_var_bound"] >= var for risk in risks])
    assert covered == pytest.approx(0.95, abs=4 * math.sqrt(0.95 * 0.05 / runs))


def test_too_few_draws_bound_nothing():
    # The largest of n independent draws bounds the 95% quantile only from n = 59 on.
    risk = jb.Risk.of(np.random.default_rng(0).random((2, 29)))
    assert risk.regret_var_bound == math.inf
    assert not risk.is_enough(5)
    assert "too few draws" in risk.verdict(5)


def test_enough_demonstrations():
    risk = jb.Risk.of(np.random.default_rng(0).random((4, 1000)))
    assert risk.is_enough(0.99)
    assert "are enough" in risk.verdict(0.99)
    assert not risk.is_enough(0.9)
    assert "not enough" in risk.verdict(0.9)
    assert jb.Risk.of(np.zeros((4, 100))).is_enough(0)
    with pytest.raises(jb.InputError, match="0 or more"):
        risk.is_enough(math.nan)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"level": 1.0}, "level must be"),
        ({"level": "high"}, "level must be"),
        ({"confidence": 95}, "confidence must be"),
        ({"start": "sea"}, "unknown state 'sea'"),
        ({"policy": np.array([2, 0, 0])}, "'return' at state 'quay' is illegal"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises(jb.InputError, match=cause):
        jb.assess_risk(cases.ferry_posterior(), **{"policy": np.array([1, 1, 0]), **options})


@pytest.mark.parametrize(
    "analysis",
    [
        jb.predictive_policy,
        jb.mean_policy,
        jb.cvar_policy,
        jb.cvar_frontier,
        jb.optimal_action_probabilities,
        jb.information_scores,
        jb.best_queries,
        jb.check_fit,
        jb.to_arviz,
        lambda posterior: jb.compare([posterior, posterior]),
        lambda posterior: jb.evaluate(posterior, cases.ferry_problem().demos),
        lambda posterior: jb.assess_risk(posterior, np.array([1, 1, 0])),
    ],
)
def test_every_analysis_needs_convergence_and_the_problem(analysis):
    with pytest.raises(jb.NotConvergedError, match="resume"):
        analysis(dataclasses.replace(cases.ferry_posterior(), target_ess=1e9))
    with pytest.raises(jb.InputError, match="pass its Problem again"):
        analysis(dataclasses.replace(cases.ferry_posterior(), problem=None))
