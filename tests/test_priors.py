"""The families of priors, `per_state`, and the densities of the priors that learn."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from chosen import converged_of
from hypothesis import given
from hypothesis import strategies as st
from models import FEATURES, IN_TASKS, ON_MOVES, STATES, study

import jbirl as jb
from jbirl.analysis.scenarios import Scenarios
from jbirl.core.tracing import in_precision
from jbirl.model.parameters.priors import bounded_block
from jbirl.model.parameters.sparse import RegularisedHorseshoe
from jbirl.paths import targets_of

LAWS = {
    "student:3,0.4,0.5": scipy.stats.t(3, 0.4, 0.5),
    "lognormal:-1,0.7": scipy.stats.lognorm(0.7, scale=np.exp(-1)),
    "gamma:2,3": scipy.stats.gamma(2, scale=1 / 3),
    "halfnormal:0.6": scipy.stats.halfnorm(scale=0.6),
}
WEIGHTS = np.array([0.3, -0.8, 1.1, 0.25])


def process(inputs, scale, relevance, sd):
    x = np.asarray(inputs) / sd * relevance
    return scale**2 * (np.exp(-np.square(x[:, None] - x).sum(axis=-1) / 2) + 0.01 * np.eye(len(x)))


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0.0, np.inf), (0.1, 1.0), (-np.inf, 1.0)])
@pytest.mark.parametrize("text", LAWS)
def test_a_family_is_its_law_cut_off_at_the_bounds(text, bounds):
    law, block = LAWS[text], bounded_block("x", text, bounds[1], bounds[0])
    mass, values = np.diff(law.cdf(bounds))[0], np.linspace(0.2, 0.9, 8)[:, None]
    with jax.enable_x64(True):
        found = block.constrain(jax.numpy.asarray(block.unconstrain(values).T), None)
    np.testing.assert_allclose(found.values.T, values)
    np.testing.assert_allclose(found.log_prior, law.logpdf(values[:, 0]) - np.log(mass))
    slopes = (block.unconstrain(values + 1e-6) - block.unconstrain(values - 1e-6))[:, 0] / 2e-6
    np.testing.assert_allclose(found.log_jacobian, -np.log(slopes), atol=1e-7)
    draws = block.sample(np.random.default_rng(0), 2000).draws[:, 0]
    assert scipy.stats.kstest((law.cdf(draws) - law.cdf(bounds[0])) / mass, "uniform").pvalue > 0.001


def test_the_families_serve_weights_and_settings():
    priors = dict(zip(STATES, LAWS, strict=True))
    problem = study(prior=priors, expert=jb.Boltzmann(alpha="gamma:2,3"))
    laws, theta = [*LAWS.values(), LAWS["gamma:2,3"]], [-1.0, 0.3, 0.5, 0.2, 2.0]
    assert problem.log_prior(theta) == pytest.approx(sum(law.logpdf(x) for law, x in zip(laws, theta, strict=True)))
    np.testing.assert_allclose(problem.sample_prior(jax.random.key(0), 1).sd, [law.std() for law in laws])


def test_shrink_has_a_mean_only_for_rewards_by_state():
    problem = study(prior="shrink:2")
    assert problem.parameters == (*STATES, "prior_mean", "prior_scale")
    expected = scipy.stats.norm(0.1, 0.7).logpdf(WEIGHTS).sum() + scipy.stats.norm(0, 2).logpdf(0.1)
    assert problem.log_prior([*WEIGHTS, 0.1, 0.7]) == pytest.approx(expected + scipy.stats.halfnorm(0, 2).logpdf(0.7))
    assert study(features=FEATURES, prior="shrink:2").parameters == ("time", "sun", "prior_scale")
    named = {None: "sparse:1", "hall": "normal:0,1", "exit": 1.0, "prior_scale": 0.2}
    assert study(prior=named).parameters == ("hall", "door", "yard", "prior_mean")


def test_smooth_takes_the_features_as_inputs():
    problem, inputs = study(features=FEATURES, prior="smooth:2"), FEATURES[["time", "sun"]]
    assert problem.parameters == (*STATES, "prior_mean", "prior_scale", "relevance(time)", "relevance(sun)")
    covariance = process(inputs, 0.7, [0.5, 1.5], inputs.std().to_numpy())
    expected = scipy.stats.multivariate_normal([0.1] * 4, covariance).logpdf(WEIGHTS) + scipy.stats.norm(0, 2).logpdf(
        0.1
    )
    expected += scipy.stats.halfnorm(0, [2, 1, 1]).logpdf([0.7, 0.5, 1.5]).sum()
    assert problem.log_prior([*WEIGHTS, 0.1, 0.7, 0.5, 1.5]) == pytest.approx(expected)
    assert jb.Problem(jb.grid_world(2), prior="smooth:1").parameters[-2:] == ("relevance(row)", "relevance(column)")


@jax.jit
def horseshoe(tau, sharpness, position):
    prior = RegularisedHorseshoe(0.0, 2.0, tau)
    weights, slope = jax.jvp(lambda u: prior.placed(u, sharpness)[0], (position,), (0 * position + 1,))
    return *prior.placed(position, sharpness), slope, prior.position_of(weights, sharpness)


@given(st.floats(-8, 5), st.floats(-4, 6), st.floats(-6, 2), st.sampled_from([-1, 1]))
def test_the_horseshoe_is_a_mixture_over_its_local_scale(log_tau, log_sharpness, log_position, sign):
    tau, position = np.exp(log_tau), np.array([sign * np.exp(log_position)])
    with jax.enable_x64(True):
        weights, log_prior, log_jacobian, slope, back = jax.device_get(
            horseshoe(tau, np.exp([log_sharpness]), position)
        )
    local = np.exp(np.arange(-40, 40, 0.02))
    given_local = scipy.stats.norm.pdf(weights, 0, 2 * tau * local / np.hypot(1, tau * local))
    assert log_prior == pytest.approx(
        np.log(0.02 * given_local @ (local * scipy.stats.halfcauchy.pdf(local))), abs=1e-4
    )
    assert log_jacobian == pytest.approx(np.log(slope[0]))
    np.testing.assert_allclose(back, position, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["shrink:1", "smooth:1"])
@pytest.mark.parametrize("product", [0.0, 1.5])
def test_refitted_coordinates_keep_the_density(prior, product):
    problem = study(features=FEATURES, prior=prior, expert=jb.Boltzmann("lognormal:0,0.5"))
    joint, rng = targets_of(problem, follows_gradients=True)[0].coordinates.prior, np.random.default_rng(0)
    theta = problem.sample_prior(jax.random.key(0), 40).draws
    seen = theta[:, joint.indices[0]].reshape(4, 10, -1)
    block = joint.blocks[0].refitted(seen, 30 * rng.normal(size=seen.shape))
    joint = dataclasses.replace(joint, blocks=(dataclasses.replace(block, product=product),))

    @jax.jit
    def at(joint, free):
        slopes = jax.jacfwd(lambda free: joint.constrain(free).values[:, 0])(free)[..., 0]
        return *joint.constrain(free), jax.numpy.linalg.slogdet(slopes)[1]

    with jax.enable_x64(True):
        values, log_prior, log_jacobian, expected = jax.device_get(
            at(in_precision(joint), joint.unconstrain(theta[:1]).T)
        )
    np.testing.assert_allclose(values.T, theta[:1], rtol=1e-7)
    assert log_prior[0] == pytest.approx(problem.log_prior(theta[0]))
    assert log_jacobian[0] - getattr(block.gaussian, "level", 0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"prior": "smooth:1"}, "which states are alike"),
        ({"prior": "smooth:1", "features": ON_MOVES}, "on actions"),
        ({"prior": "shrink:0"}, "scale S must be above 0"),
        ({"prior": "sparse:-1"}, "scale S must be above 0"),
        ({"prior": {None: "shrink:1", "prior_scale": 0}}, "above 0"),
        ({"prior": {"hall": "shrink:1"}}, "cannot be the prior of one"),
        ({"prior": "gamma:1,0"}, "SHAPE and RATE must be above 0"),
        ({"per_state": "normal:0,1"}, "there are none"),
        ({"per_state": "shrink:1", "prior": "shrink:1", "features": FEATURES}, "only one prior"),
        ({"per_state": "shrink:1", "prior": {"time": 1.0}, "features": FEATURES}, "'sun' needs a prior"),
    ],
)
def test_refusals_name_the_cause(model, cause):
    with pytest.raises(jb.InputError, match=cause):
        study(**model)


def test_smooth_refuses_too_many_states():
    with pytest.raises(jb.InputError, match="2,025 states are more than the limit of 2,000"):
        jb.Problem(jb.grid_world(45), prior="smooth:1")


@pytest.mark.parametrize(
    "transitions", [IN_TASKS[:-1].drop(columns="task"), pytest.param(IN_TASKS, marks=pytest.mark.slow)]
)
def test_per_state_adds_to_the_features(transitions):
    problem = study(transitions, features=FEATURES, prior="normal:0,3", per_state="shrink:1")
    assert problem.parameters == ("time", "sun", *STATES, "prior_mean", "prior_scale")
    total = FEATURES[["time", "sun"]].to_numpy() @ [0.5, 2] + WEIGHTS
    assert problem.log_likelihood([0.5, 2, *WEIGHTS, 0, 1]) == pytest.approx(study(transitions).log_likelihood(total))


def test_a_new_state_is_drawn_from_the_process_given_the_fitted_ones():
    problem, count, rng = study(features=FEATURES, prior="smooth:1"), 2000, np.random.default_rng(0)
    draws = np.array([*WEIGHTS, 0.1, 0.7, 0.5, 1.5]) + 1e-5 * rng.normal(size=(2, count // 2, 8))
    posterior, other = converged_of(problem, draws), FEATURES.assign(sun=[0.0, 0.2, 1.4, 0.8])
    scenarios = Scenarios.of(posterior, features=jb.read_features(other, problem.mdp))
    rewards = scenarios.rewards(posterior.flat_draws)
    np.testing.assert_array_equal(rewards[:, :2], posterior.flat_draws[:, :2])
    np.testing.assert_array_equal(scenarios.rewards(posterior.flat_draws[5:7]), rewards[5:7])

    inputs = pd.concat([FEATURES, other[2:]])[["time", "sun"]]
    joint = process(inputs, 0.7, [0.5, 1.5], inputs[:4].std().to_numpy())
    gain = np.linalg.solve(joint[:4, :4], joint[:4, 4:]).T
    root = np.linalg.cholesky(joint[4:, 4:] - gain @ joint[:4, 4:])
    standard = np.linalg.solve(root, (rewards[:, 2:] - 0.1 - gain @ (WEIGHTS - 0.1)).T)
    np.testing.assert_allclose(standard.mean(axis=1), 0, atol=4 / count**0.5)
    np.testing.assert_allclose(np.cov(standard), np.eye(2), atol=4 * (2 / count) ** 0.5)


@pytest.mark.slow
def test_a_prediction_carries_the_reward_too():
    problem, other = study(features=FEATURES, prior="smooth:1"), FEATURES.assign(sun=[0.0, 0.2, 1.4, 0.8])
    posterior = converged_of(problem, problem.sample_prior(jax.random.key(0), 8).draws.reshape(2, 4, -1))
    rewards = Scenarios.of(posterior, features=jb.read_features(other, problem.mdp)).rewards(posterior.flat_draws)
    table = jb.predict(posterior, features=other, start="hall").summary().reset_index()
    expected = np.mean([jb.solve(problem.mdp, reward).values[0] for reward in rewards])
    assert table.query("case == 'scenario' and quantity == 'value'")["mean"].item() == pytest.approx(expected, rel=1e-5)


def test_the_states_own_rewards_stay_under_other_features():
    problem, other = study(features=FEATURES, per_state="normal:0,1"), FEATURES.assign(sun=[3.0, 2, 1, 0])
    posterior = converged_of(problem, np.tile([0.5, 2, *WEIGHTS], (2, 2, 1)))
    rewards = Scenarios.of(posterior, features=jb.read_features(other, problem.mdp)).rewards(posterior.flat_draws)
    np.testing.assert_allclose(rewards[0], other[["time", "sun"]].to_numpy() @ [0.5, 2] + WEIGHTS)


@pytest.mark.parametrize("seed", range(3))
def test_the_benchmark_worlds_follow_their_rules(seed):
    mdp, reward, features = jb.objectworld(jax.random.key(seed), 12)
    moves = np.asarray(mdp.to_dense())[13, mdp.actions.index("R"), [14, 12, 1, 25, 13]]
    np.testing.assert_allclose(moves, [0.76, 0.06, 0.06, 0.06, 0.06])
    first, second = (mdp.layout[features.values[:, features.names.index(f"outer {k}")] == 0] for k in (1, 2))
    assert len(first) + len(second) == 7
    for cell, paid in zip(mdp.layout, reward, strict=True):
        near = [np.hypot(*(objects - cell).T).min() for objects in (first, second)]
        assert paid == (0 if near[0] > 3 else 1 if near[1] <= 2 else -1)

    _, reward, features = jb.binaryworld(jax.random.key(seed), 6)
    is_blue = features.values[:, features.names.index("here")].reshape(6, 6)
    counts = [is_blue[max(row - 1, 0) : row + 2, max(at - 1, 0) : at + 2].sum() for row, at in np.ndindex(6, 6)]
    assert reward.tolist() == [{4: 1, 5: -1}.get(count, 0) for count in counts]


def test_an_array_that_is_changed_in_place_makes_another_program():
    class Biased(jb.Agent):
        def logits(self, memory, here):
            return jax.numpy.asarray(self.biases["start"])

    agent = Biased()
    agent.biases = {"start": np.zeros(3)}
    before = agent.form
    assert before == agent.form
    agent.biases["start"][0] = 2
    assert before != agent.form


@pytest.mark.parametrize("name", ["name", "settings", "logits"])
def test_a_parameter_cannot_take_a_name_that_jbirl_uses(name):
    with pytest.raises(jb.InputError, match="rename it"):
        type("Mine", (jb.Agent,), {name: jb.Parameter(1.0)})
