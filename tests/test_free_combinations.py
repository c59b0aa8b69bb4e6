"""Combinations that the data leave to the prior, and joint statements on a covariate's effects."""

import numpy as np
import pandas as pd
import pytest
from chosen import converged_of
from test_misfit_patterns import AGAIN, chooser, coins
from test_report import Page

import jbirl as jb

SIZE = 4000


def gaussian(precision, pull):
    covariance = np.linalg.inv(precision)
    return np.random.default_rng(0).multivariate_normal(covariance @ pull, covariance, (4, SIZE // 4))


def with_features(names, prior, **model):
    features = jb.Features(np.random.default_rng(0).normal(size=(1, 2, len(names))), names)
    return jb.Problem(AGAIN, jb.Demonstrations.from_counts(AGAIN, [[5, 5]]), reward=features, prior=prior, **model)


def measured(rows, values, prior_sd, error=0.05):
    """Exact draws, when each of these combinations is measured with a normal error."""
    rows = np.array(rows, float)
    return gaussian(np.diag(1 / np.square(prior_sd)) + rows.T @ rows / error**2, rows.T @ values / error**2)


def test_two_whose_sum_is_free_beside_one_that_is_learnt():
    problem = with_features(["goal", "mud", "sheep"], "normal:0,5")
    checks = jb.check_priors(converged_of(problem, measured([[1, 0, -1], [0, 1, 0]], [2, -1], [5, 5, 5])))
    (found,) = checks.combinations
    assert found[:3] == (("goal", "sheep"), ({"goal": 1, "sheep": 1},), ({"goal": 1, "sheep": -1},))
    assert found.intervals[0] == pytest.approx((2, 2 - 1.645 * 0.05, 2 + 1.645 * 0.05), abs=0.01)
    assert "leave 'goal' + 'sheep' to the prior, and pin 'goal' - 'sheep' at 2.00 [1.92, 2.08]" in checks.messages()[0]


def test_coefficients_are_in_the_parameters_own_units():
    problem = with_features(["cents", "dollars"], {"cents": "normal:0,0.1", "dollars": "normal:0,20"})
    (found,) = jb.check_priors(converged_of(problem, measured([[100, 1]], [3], [0.1, 20]))).combinations
    assert found.pinned[0]["cents"] / found.pinned[0]["dollars"] == pytest.approx(100)


def test_a_ridge_in_the_corner_of_a_uniform_prior_is_free():
    rng = np.random.default_rng(0)
    total, share = rng.normal(3, 0.02, SIZE), rng.random(SIZE)
    draws = np.column_stack([total * share, total * (1 - share)]).reshape(4, -1, 2)
    (found,) = jb.check_priors(converged_of(with_features(["x", "y"], "uniform:0,30"), draws)).combinations
    assert found.pinned == ({"x": 1, "y": 1},)


def test_a_strong_correlation_that_the_data_bound_is_not_free():
    draws = gaussian(np.linalg.inv([[0.04, 0.03996], [0.03996, 0.04]]), np.array([0, 0]))
    assert jb.check_priors(converged_of(with_features(["x", "y"], "normal:0,5"), 2 + draws)).messages() == []


def test_an_inferred_rationality_leaves_the_scale_free():
    problem = with_features(["x"], "normal:0,5", expert=jb.Boltzmann("uniform:0.5,5"))
    alpha = np.random.default_rng(0).uniform(0.5, 5, (4, 1000))
    checks = jb.check_priors(converged_of(problem, np.stack([2 / alpha, alpha], axis=-1)))
    assert checks.scaled_by == "alpha" and "only the products of 'alpha'" in " ".join(checks.messages())


@pytest.mark.parametrize("side", [3, 25])
def test_the_common_level_of_rewards_by_state(side):
    rng, problem = np.random.default_rng(0), jb.Problem(jb.grid_world(side))
    differences, level = rng.normal(0, 0.01, (4, 500, side**2)), rng.normal(0, 1 / side, (4, 500, 1))
    checks = jb.check_priors(converged_of(problem, differences + level))
    assert (checks.has_free_level, checks.combinations) == (True, ())
    assert jb.check_priors(converged_of(problem, differences)).messages() == []


@pytest.mark.slow
@pytest.mark.long
def test_features_that_differ_by_a_potential_are_named_by_fit_and_in_the_report(command, tmp_path):
    # Along a corridor, a move changes the distance to the goal by -1 + bump + 2 away, which is a potential.
    moves = [(at, action, max(at + step, 0)) for at in range(4) for action, step in (("on", 1), ("back", -1))]
    table = pd.DataFrame(moves, columns=["state", "action", "next_state"])
    table.assign(probability=1).to_csv("world.csv", index=False)
    change = table["next_state"] - table["state"]
    features = table[["state", "action"]].assign(moves=1, bump=1 * (change == 0), away=1 * (change < 0))
    features.to_csv("features.csv", index=False)
    mdp = jb.read_mdp("world.csv", 1)
    model = jb.Problem(mdp, reward=jb.read_features("features.csv", mdp), prior="normal:0,5", expert=jb.MaxEnt())
    policy = np.asarray(model.expert_policy(np.array([-1.0, -0.5, 0.0])))
    jb.write_table(jb.demonstrations_table(jb.Demonstrations.from_counts(mdp, np.round(3000 * policy))), "demos.csv")
    files = "--transitions world.csv --features features.csv --demos demos.csv"
    status, output = command(f"fit {files} --discount 1 --expert maxent --prior normal:0,5 --ess 400 --out run")
    posterior = jb.load_run("run")
    (found,) = jb.check_priors(posterior).combinations
    free = np.array(list(found.free[0].values()))
    assert (status, output.count(str(found)), len(found.pinned)) == (0, 1, 2)
    assert free / free[0] == pytest.approx([1, -1, -2], rel=0.01)
    assert Page(jb.report_html(posterior)).text.count(str(found)) == 2


def study(columns):
    takes_a = coins(0.5, 12, 2, 2)
    return chooser(AGAIN, takes_a, covariates=jb.Covariates(range(12), columns))


def with_effects(problem, effects):
    draws = np.random.default_rng(1).normal(0.5, 0.05, (*effects.shape[:2], len(problem.parameters)))
    draws[..., 2 : 2 + effects.shape[-1]] = effects
    return converged_of(problem, draws)


def test_sites_nested_in_groups():
    problem = study({"group": list("xxxxxxyyyyyy"), "site": list("aaabbbcccddd")})
    effects = measured([[0, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1]], [0, 1, 1], [2] * 4, error=0.2)
    (found,) = jb.check_priors(with_effects(problem, effects)).combinations
    assert found.free == ({"a:group[y]": 1, "a:site[c]": -1, "a:site[d]": -1},)
    assert found.pinned == ({"a:group[y]": 1, "a:site[c]": 1}, {"a:group[y]": 1, "a:site[d]": 1})


def test_effects_that_are_each_null_are_jointly_not():
    problem = study({"group": list("xxxxyyyyzzzz"), "group[size]": np.linspace(0.5, 9, 12) ** 2})
    covariance, mean = np.array([[1, -0.95, 0], [-0.95, 1, 0], [0, 0, 1]]), np.array([0.443, 0.443, 0.5])
    posterior = with_effects(problem, gaussian(np.linalg.inv(covariance), np.linalg.solve(covariance, mean)))
    group, size = jb.joint_effects(posterior)
    assert (group.effects, size.effects) == (("a:group[y]", "a:group[z]"), ("a:group[size]",))
    assert (group.distance, size.distance) == pytest.approx((2.8, 0.5), abs=0.12)
    assert (group.level, size.level) == pytest.approx((1 - np.exp(-(2.8**2) / 2), 0.383), abs=0.03)
    assert "show an effect" in str(group) and "neither" not in str(group) and "neither show" in str(size)
    assert str(group) in Page(jb.report_html(posterior)).text
