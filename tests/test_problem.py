import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from cases import compilations, dense_log_likelihood, ferry, ferry_problem, random_mdp
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoLaplaceApproximation

import jbirl as jb
from jbirl.paths import float32_error_of, needs_float64


def random_problem(mdp, *, features=None, **options):
    rng = np.random.default_rng(0)
    demos = jb.Demonstrations.from_counts(mdp, rng.poisson(2, mdp.legal.shape) * mdp.legal)
    reward = None if features is None else jb.Features(rng.normal(size=(*mdp.legal.shape[:features], 3)))
    return jb.Problem(mdp, demos, reward=reward, prior="normal:0,1", **options)


INFERRED = {"alpha": "uniform:0,3", "lapse": "uniform:0,1"}
PROBLEMS = {
    "states": lambda: random_problem(random_mdp(0, 8), expert=jb.Boltzmann(2.0)),
    "arrival": lambda: random_problem(random_mdp(1, 8), expert=jb.MaxEnt(**INFERRED), reward_on="arrival"),
    "sparse pairs": lambda: random_problem(random_mdp(2, 40, 10), features=2, expert=jb.Boltzmann(**INFERRED)),
    "dense": lambda: random_problem(random_mdp(3, 20, successors=18), features=1, expert=jb.MaxEnt(0.5, 0.1)),
    "newton": lambda: random_problem(random_mdp(4, 6, discount=0.996), features=2, expert=jb.MaxEnt(**INFERRED)),
    "no future": lambda: random_problem(random_mdp(5, 6, discount=0.0), reward_on="arrival"),
}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", PROBLEMS)
def test_likelihood_matches_dense_sweeps_and_its_gradient_finite_differences(name):
    problem = PROBLEMS[name]()
    theta = np.random.default_rng(1).uniform(0.1, 0.6, len(problem.parameters))
    expert, weights = problem.expert, theta[: len(problem.reward_parameters)]
    alpha, lapse = theta[-2:] if problem.expert_parameters else (expert.alpha, expert.lapse)
    reward = weights if problem.reward is None else problem.reward.values @ weights
    options = {
        "soft": expert.soft,
        "lapse": lapse,
        "on": problem.reward_on,
        "sweeps": int(30 / (1 - problem.mdp.discount)),
    }
    expected = dense_log_likelihood(problem.mdp, problem.demos.counts, [reward], alpha, **options)
    assert problem.log_likelihood(theta) == pytest.approx(expected[0], abs=1e-7)

    steps = 1e-5 * np.eye(len(theta))
    differences = [(problem.log_likelihood(theta + h) - problem.log_likelihood(theta - h)) / 2e-5 for h in steps]
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(jax.grad(problem.log_likelihood))(theta), differences, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_gradient_through_the_sparse_direct_solver():
    problem = random_problem(jb.grid_world(17, discount=0.999), features=1, expert=jb.MaxEnt())
    theta, h = np.array([0.3, -0.2, 0.1]), 1e-5 * np.array([1.0, 2.0, -1.0])
    with jax.enable_x64(True):
        slope = np.asarray(jax.jit(jax.grad(problem.log_likelihood))(theta)) @ h
    assert slope == pytest.approx((problem.log_likelihood(theta + h) - problem.log_likelihood(theta - h)) / 2, rel=1e-4)


@pytest.mark.slow
def test_float32_is_used_only_where_it_is_close_enough():
    world = jb.random_world(jax.random.key(0), 8)
    demos = jb.simulate(
        jax.random.key(1), world.mdp, jb.Boltzmann().policy(world.mdp, world.reward), episodes=50, steps=10
    )
    problem = jb.Problem(world.mdp, demos, prior="normal:0,10")
    assert not needs_float64(problem)
    thetas = world.reward + np.random.default_rng(0).normal(size=(8, 64))
    errors = np.asarray(jax.jit(jax.vmap(problem.log_likelihood))(thetas)) - [problem.log_likelihood(t) for t in thetas]
    assert np.abs(errors).max() < float32_error_of(problem)
    assert needs_float64(problem.with_demos(jb.Demonstrations.from_counts(world.mdp, 1000 * demos.counts)))


def test_priors_by_name_and_their_support():
    problem = ferry_problem(prior={"shore": "beta:2,3,-1,4", "quay": dist.Uniform(-1, 1)})
    expected = np.log(0.5) + scipy.stats.norm.logpdf(0.3) + scipy.stats.beta.logpdf(2, 2, 3, -1, 5)
    assert problem.log_prior([0.5, 0.3, 2]) == pytest.approx(expected)
    assert problem.log_density([0.5, 0.3, 2]) == pytest.approx(expected + problem.log_likelihood([0.5, 0.3, 2]))
    assert problem.log_density([1.5, 0.3, 2]) == problem.log_density([0.5, 0.3, 5]) == -np.inf
    np.testing.assert_allclose(problem.sample_prior(jax.random.key(0), 1).sd, [3**-0.5, 1, 1])


@pytest.mark.slow
@pytest.mark.long
def test_a_reward_function_is_differentiated():
    problem = ferry_problem(
        reward=jb.RewardFunction(lambda w: jnp.exp(w[0]) * jnp.arange(3.0), ["log_gain"]), prior="normal:0,1"
    )
    plain = jax.grad(ferry_problem().log_likelihood)(np.arange(3.0))
    np.testing.assert_allclose(jax.grad(problem.log_likelihood)(np.zeros(1)), [plain @ np.arange(3.0)], rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prior": "gauss:0,1"}, "malformed prior 'gauss:0,1'"),
        ({"prior": "normal:0"}, "normal:MEAN,SD"),
        ({"prior": "normal:0,-1"}, "SD must be above 0"),
        ({"prior": "normal:0,inf"}, "finite"),
        ({"prior": "uniform:1,1"}, "LOW must be below HIGH"),
        ({"prior": "beta:0,1,0,1"}, "A and B"),
        ({"prior": {"pier": "normal:0,1"}}, "unknown parameter 'pier'"),
        ({"prior": dist.Poisson(1.0)}, "discrete"),
        ({"prior": dist.Normal(np.zeros(2), 1)}, "shape"),
        ({"reward": jb.Features(np.eye(3))}, "need a prior"),
        ({"reward": jb.Features(np.eye(3), "abc"), "prior": {"a": "normal:0,1"}}, "'b' has no prior"),
        ({"reward": jb.Features(np.eye(2)), "prior": "normal:0,1"}, "shape"),
    ],
)
def test_bad_models(options, cause):
    with pytest.raises(jb.InputError, match=cause):
        ferry_problem(**options)


@pytest.mark.parametrize(
    "options", [{"alpha": 0}, {"lapse": 1}, {"lapse": "uniform:0,2"}, {"alpha": dist.Normal(1, 1)}]
)
def test_bad_experts(options):
    with pytest.raises(jb.InputError):
        jb.Boltzmann(**options)


def test_episodes_in_each_form_give_the_same_counts():
    episodes = [
        [("quay", "sail"), ("deck", "sail"), ("shore",)],
        [("deck", "wait", "deck")],
        [("deck", "sail"), ("deck", None)],
    ]
    listed = jb.Demonstrations.from_episodes(ferry(), episodes)
    arrays = jb.Demonstrations.from_arrays(
        ferry(), ["quay"] + ["deck"] * 3, ["sail", "sail", "wait", "sail"], episodes=[7, 7, 8, 9]
    )
    assert listed.counts.tolist() == arrays.counts.tolist() == [[0, 1, 0], [1, 2, 0], [0, 0, 0]]
    assert (listed + arrays).n_episodes == 6


@pytest.mark.parametrize(
    ("episode", "cause"),
    [
        ([("pier", "sail")], "unknown state 'pier'"),
        ([("quay", "return")], "'return' is illegal at state 'quay'"),
        ([("shore", "wait")], "'shore' is terminal"),
        ([("quay", "wait"), ("deck", "wait")], "probability 0"),
    ],
)
def test_impossible_episodes(episode, cause):
    with pytest.raises(jb.InputError, match=cause):
        jb.Demonstrations.from_episodes(ferry(), [episode])


@pytest.mark.slow
@pytest.mark.long
def test_every_public_name_imports_and_changes_no_jax_setting():
    script = "import jax; was = dict(jax.config.values); from jbirl import *; "
    script += "assert was.items() <= jax.config.values.items()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_one_problem_serves_jitted_code_in_both_precisions(order):
    distance = np.arange(6.0)
    problem = random_problem(random_mdp(7, 6))
    curved = jb.Problem(
        problem.mdp, problem.demos, reward=jb.RewardFunction(lambda w: w * distance, "w"), prior="normal:0,1"
    )
    kept, found = [], []
    for float64 in order:
        kept.append(jax.jit(lambda w: (curved.log_likelihood(w), problem.log_likelihood(w * jnp.arange(6.0)))))
        with jax.enable_x64(float64):
            found += map(float, kept[-1](np.ones(1)))
    np.testing.assert_allclose(found, problem.log_likelihood(np.arange(6.0)), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("expert", [jb.Boltzmann, jb.MaxEnt])
def test_the_hessian_and_the_policy_s_jacobian_match_finite_differences(expert):
    problem = random_problem(random_mdp(0, 5), features=2, expert=expert(**INFERRED), discount="uniform:0,0.95")
    theta, step = np.linspace(0.2, 0.7, 6), 1e-5 * np.random.default_rng(0).normal(size=6)
    with jax.enable_x64(True):
        slope, hessian = jax.jit(jax.grad(problem.log_density)), jax.jit(jax.hessian(problem.log_density))(theta)
        np.testing.assert_allclose(hessian @ step, (slope(theta + step) - slope(theta - step)) / 2, rtol=1e-5)
        jacobian = np.asarray(jax.jit(jax.jacrev(problem.expert_policy))(theta))
    change = (problem.expert_policy(theta + step) - problem.expert_policy(theta - step)) / 2
    np.testing.assert_allclose(jacobian @ step, change, atol=1e-11)


@pytest.mark.slow
@pytest.mark.long
def test_a_problem_compiles_nothing_and_can_be_made_inside_a_numpyro_model():
    features, demos = jb.Features(np.eye(3)[:, 2:]), ferry_problem().demos
    with compilations() as compiled:
        jb.Problem(ferry(), demos, prior="beta:2,2,-1,1", expert=jb.MaxEnt("normal:1,1"), discount="uniform:0,1")
    assert not compiled

    def model():
        weight = numpyro.sample("weight", dist.Normal(0, 1))
        jb.Problem(ferry(), demos, reward=features, prior="normal:0,1").observe("choices", weight[None], discount=0.7)

    guide = AutoLaplaceApproximation(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    laplace = guide.get_posterior(svi.run(jax.random.key(0), 400, progress_bar=False).params)
    grid = np.linspace(-2, 3, 501)
    log_density = dense_log_likelihood(ferry(0.7), demos.counts, np.outer(grid, [0, 0, 1]), 1.0) - grid**2 / 2
    peak = log_density.argmax()
    assert laplace.mean[0] == pytest.approx(grid[peak], abs=0.01)
    assert laplace.variance[0] == pytest.approx(-(0.01**2) / np.diff(log_density, 2)[peak - 1], rel=0.01)


def test_a_normal_is_cut_off_at_either_bound():
    assert jb.parse_prior("normal:0,1", high=0.5).log_prob(0.0) == pytest.approx(
        scipy.stats.truncnorm(-np.inf, 0.5).logpdf(0)
    )


def test_experts_that_the_likelihood_cannot_follow_and_bad_numbers_are_refused():
    class Stubborn(jb.Boltzmann):
        def policy(self, mdp, reward, **_):
            return jb.uniform_policy(mdp)

    for build, cause in [
        (Stubborn, "overrides `policy`"),
        (jb.Expert, "Boltzmann or"),
        (lambda: ferry_problem(expert=jb.MaxEnt), "the expert must be"),
        (lambda: ferry_problem(discount="uniform:0,2"), "within"),
        (lambda: ferry_problem().log_likelihood(np.zeros(3), alpha=-1), "alpha must be"),
        (lambda: ferry_problem().log_likelihood(np.zeros(3), lapse=1.5), "lapse must be"),
        (lambda: ferry_problem().log_likelihood(np.zeros(3), discount=1.5), "discount must be"),
    ]:
        with pytest.raises(jb.InputError, match=cause):
            build()
