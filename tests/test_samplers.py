import functools
import re
import time

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats
from cases import (
    assert_agrees,
    compilations,
    dense_log_likelihood,
    ferry,
    ferry_posterior,
    ferry_problem,
    lattice,
    midpoints,
    moments,
)

import jbirl as jb
from jbirl.fast import truncated
from jbirl.inference import hmc
from jbirl.inference.hamiltonian import HamiltonianState
from jbirl.inference.resources import default_chains
from jbirl.inference.target import Point
from jbirl.paths import targets_of
from jbirl.targets import neighbours

KEY = jax.random.key(0)
fit = functools.partial(jb.sample, KEY, progress=False)


@functools.cache
def ferry_quadrature():
    axes = np.linspace(-2.5, 2, 45), np.linspace(-1.5, 1.5, 61), np.linspace(-4.5, 4.5, 25)
    points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
    log_likelihood = dense_log_likelihood(ferry(), ferry_problem().demos.counts, points, 2.0, sweeps=100)
    return moments(points, log_likelihood - (points**2).sum(1) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", jb.SAMPLERS.values(), ids=jb.SAMPLERS)
def test_samplers_match_quadrature_and_return_the_prior_without_data(sampler):
    problem = ferry_problem()
    assert_agrees(fit(problem, sampler, ess=4000), *ferry_quadrature())
    with compilations() as compiled:
        assert_agrees(fit(problem.with_demos(jb.Demonstrations.none(ferry())), sampler, ess=4000), 0, 1)
    assert not compiled


def test_a_poor_gradient_costs_speed_but_not_the_posterior(monkeypatch):
    monkeypatch.setattr(truncated, "_cheapest", lambda *_: truncated.Schedule(1, 1.0))
    monkeypatch.setattr(truncated, "TIE_SPREAD", 10.0)
    assert_agrees(fit(ferry_problem(), ess=4000), *ferry_quadrature())


@pytest.mark.slow
@pytest.mark.long
def test_bounded_priors_and_an_inferred_expert_return_their_priors():
    expert = jb.MaxEnt(alpha="normal:0,2", lapse="beta:1,3,0,1")
    problem = jb.Problem(ferry(), prior={"shore": "uniform:1,4", "quay": "beta:2,3,-1,4"}, expert=expert)
    sd = [1, 1, 0.75**0.5, 2 * (1 - 2 / np.pi) ** 0.5, (3 / 80) ** 0.5]
    assert_agrees(fit(problem, ess=4000), [1, 0, 2.5, 2 * (2 / np.pi) ** 0.5, 0.25], sd)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("sampler", ["hmc", "policywalk"])
def test_an_inferred_alpha_matches_quadrature(sampler):
    counts = 20 * ferry_problem().demos.counts
    demos, features = jb.Demonstrations.from_counts(ferry(), counts), jb.Features(np.eye(3)[:, :2], ["quay", "deck"])
    priors = {"quay": "normal:0,1", "deck": "uniform:-2,2"}
    problem = jb.Problem(ferry(), demos, reward=features, prior=priors, expert=jb.Boltzmann("uniform:0.5,6"))
    # Choices depend on α × reward alone, so the grid is over that, and α² is its Jacobian.
    scaled = np.stack(np.meshgrid(np.linspace(-2.5, 0.9, 171), np.linspace(-1, 0.9, 191)), -1).reshape(-1, 2)
    log_likelihood = dense_log_likelihood(ferry(), counts, scaled @ np.eye(3)[:2], 1.0, sweeps=150)
    alpha = np.repeat(np.linspace(0.525, 5.975, 110), len(scaled))
    weights = np.tile(scaled, (110, 1)) / alpha[:, None]
    log_weights = np.tile(log_likelihood, 110) - weights[:, 0] ** 2 / 2 - 2 * np.log(alpha)
    expected = moments(np.column_stack([weights, alpha]), log_weights)
    assert_agrees(fit(problem, jb.SAMPLERS[sampler], ess=4000), *expected)


@pytest.mark.slow
@pytest.mark.long
def test_an_inferred_alpha_under_a_wide_prior_converges_on_a_grid():
    mdp = jb.grid_world(6)
    policy = jb.Boltzmann(2.0).policy(mdp, np.random.default_rng(0).normal(size=36))
    demos = jb.simulate(KEY, mdp, policy, episodes=50, steps=10)
    low, high = fit(jb.Problem(mdp, demos, expert=jb.Boltzmann("uniform:0.1,10")), max_draws=2000).quantiles(
        0.005, 0.995
    )
    assert low[-1] < 2 < high[-1] < 6


@pytest.mark.slow
@pytest.mark.long
def test_a_joint_prior_with_fewer_free_coordinates():
    posterior = fit(jb.Problem(ferry(), prior=dist.Dirichlet(np.array([1.0, 2.0, 3.0]))), ess=4000)
    share = np.array([1, 2, 3]) / 6
    assert_agrees(posterior, share, np.sqrt(share * (1 - share) / 7))


def test_features_on_very_different_scales_need_no_rescaling():
    scales, counts = np.array([1e6, 1e-3]), ferry_problem().demos.counts
    features = jb.Features(np.eye(3)[:, :2] * scales, ["huge", "tiny"])
    posterior = fit(
        ferry_problem(reward=features, prior={"huge": "normal:0,1", "tiny": "uniform:-5000,5000"}), ess=4000
    )
    points = np.stack(np.meshgrid(np.linspace(-5, 2, 141), np.linspace(-2.5, 1.5, 161)), -1).reshape(-1, 2)
    mean, sd = moments(points, dense_log_likelihood(ferry(), counts, points @ np.eye(3)[:2], 2.0, sweeps=100))
    assert_agrees(posterior, mean / scales, sd / scales)


@pytest.mark.slow
@pytest.mark.long
def test_a_lapse_rate_and_feature_weights_are_recovered():
    world, truth = jb.random_world(KEY, 5), np.array([1.5, -1, -0.5, 0.3, 0.8, 0.1])
    policy = jb.Boltzmann(2.0, 0.1).policy(world.mdp, world.features.values @ truth[:5])
    demos = jb.simulate(jax.random.key(1), world.mdp, policy, episodes=600, steps=4)
    expert = jb.Boltzmann(2.0, "beta:1,5,0,1")
    posterior = fit(jb.Problem(world.mdp, demos, reward=world.features, prior="normal:0,1", expert=expert))
    low, high = posterior.quantiles(0.001, 0.999)
    assert ((low < truth) & (truth < high)).all()
    assert (posterior.sd < 0.3 * posterior.prior_sd).all()


@pytest.mark.slow
@pytest.mark.long
def test_the_sparse_metric_gives_the_dense_one_s_posterior(monkeypatch):
    mdp = jb.grid_world(4)
    policy = jb.Boltzmann(2.0).policy(mdp, np.random.default_rng(0).normal(size=16))
    demos = jb.simulate(KEY, mdp, policy, episodes=20, steps=5)
    problem = jb.Problem(mdp, demos, prior={"5": "normal:1,2"}, expert=jb.Boltzmann(2.0))
    dense = fit(problem, ess=4000)
    monkeypatch.setattr(neighbours, "MAX_DENSE_STATES", 10)
    monkeypatch.setattr(neighbours, "NEIGHBOURS", 6)
    sparse = fit(problem, ess=4000)
    assert "tuning.metric.parents" in sparse.checkpoint.arrays
    assert_agrees(sparse, dense.mean, dense.sd, dense.sd / np.sqrt(dense.diagnostics.ess_bulk))


def test_the_seed_fixes_the_draws():
    np.testing.assert_array_equal(fit(ferry_problem(), ess=4000).draws, ferry_posterior().draws)
    other = jb.sample(jax.random.key(1), ferry_problem(), ess=4000, progress=False)
    assert not np.isin(other.draws[:, 0], ferry_posterior().draws[:, 0]).any()


def test_an_unconverged_run_raises_and_is_marked():
    with pytest.raises(jb.NotConvergedError, match="resume=posterior, max_draws=") as raised:
        fit(ferry_problem(), max_draws=12)
    posterior = raised.value.posterior
    assert posterior.draws.shape[1] == 12
    assert not posterior.converged
    assert "NOT CONVERGED" in repr(posterior)
    assert (posterior.summary()["warning"] == "NOT CONVERGED").all()
    assert fit(ferry_problem(), resume=posterior).converged


def test_a_time_limit_in_warm_up_leaves_the_rest_of_it_to_a_resume():
    stopped = fit(ferry_problem(), max_seconds=0, allow_unconverged=True)
    assert "ran out in warm-up" in stopped.verdict()
    assert not stopped.converged
    np.testing.assert_array_equal(fit(ferry_problem(), ess=4000, resume=stopped).draws, ferry_posterior().draws)


def test_draws_are_thinned_into_the_budget():
    options = {"sampler": jb.PolicyWalk(), "ess": 100, "chains": 32, "max_draws": 900, "allow_unconverged": True}
    problem = ferry_problem().with_demos(jb.Demonstrations.from_counts(ferry(), 30 * ferry_problem().demos.counts))
    whole, thinned = fit(problem, **options), fit(problem, draw_memory_mb=0.08, **options)
    step = thinned.checkpoint.counters.thinning
    assert step > 1
    assert thinned.draws.nbytes <= 0.08e6
    shared = min(thinned.draws.shape[1], whole.draws.shape[1] // step)
    np.testing.assert_array_equal(thinned.draws[:, :shared], whole.draws[:, ::step][:, :shared])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ess": 1e9}, r"need about [\d,]+ MB"),
        ({"chains": 10**9, "draw_memory_mb": 1e9}, r"need about [\d,.]+ GB"),
        ({"ess": 0}, "ESS"),
        ({"chains": 1}, "at least 2 chains"),
        ({"max_draws": 0}, "at least 1"),
    ],
)
def test_impossible_runs_are_refused(options, cause):
    with pytest.raises(jb.InputError, match=cause):
        fit(ferry_problem(), **options)


def test_default_chains_fill_the_devices():
    chains = functools.partial(default_chains, targets_of(ferry_problem(), follows_gradients=False)[0])
    assert [chains(1000, "cpu", devices) for devices in (1, 2, 16)] == [32, 64, 128]
    assert [chains(ess, "gpu", 1) for ess in (1000, 100_000)] == [128, 1024]


@pytest.mark.slow
@pytest.mark.long
def test_lapses_do_not_trap_the_chains_in_a_mode_that_explains_the_goal_away():
    lake = jb.gym_world("FrozenLake-v1", 0.95, is_slippery=False)
    tutor = jb.tutor_policy(lake.mdp, (lake.letters == "G") * 1.0, reward_on="arrival")
    demos = jb.simulate(KEY, lake.mdp, tutor, episodes=100, steps=100, start=0)
    problem = jb.Problem(lake.mdp, demos, prior="normal:0,0.5", expert=jb.Boltzmann(10.0, 0.05), reward_on="arrival")
    guess = np.select([lake.letters == "G", lake.letters == "H"], [0.5, -1.5], -0.25)
    for seed in range(3):
        posterior = jb.sample(jax.random.key(seed), problem, progress=False)
        assert problem.log_density(posterior.mean) > problem.log_density(guess)


@pytest.mark.slow
def test_rewards_under_which_every_value_is_0_keep_their_share():
    mdp = jb.MDP.from_dense(np.array([np.eye(2), np.eye(2)[::-1]]), 0.99)
    demos = jb.Demonstrations.from_counts(mdp, np.full((2, 2), 50))
    second_action = jb.Features(np.array([[[0.0], [1.0]]] * 2))
    posterior = fit(jb.Problem(mdp, demos, reward=second_action, prior="normal:0,1"), ess=4000)
    assert posterior.checkpoint.settings.precision == "float64"
    # Both states are worth the same, so the choice is a logistic function of the one weight.
    grid = np.linspace(-1, 1, 401)
    assert_agrees(posterior, *moments(grid[:, None], 100 * grid - 200 * np.logaddexp(0, grid) - grid**2 / 2))


@pytest.mark.slow
@pytest.mark.parametrize(("a", "b"), [(0.1, 1), (1, 0.1), (0.5, 0.5)])
def test_a_beta_prior_with_its_mass_at_a_bound(a, b):
    posterior = fit(jb.Problem(ferry(), prior=f"beta:{a},{b},-1,1"), ess=4000)
    assert_agrees(posterior, 2 * a / (a + b) - 1, 2 * (a * b / (a + b + 1)) ** 0.5 / (a + b))


@pytest.mark.slow
def test_a_prior_that_a_transform_turns_round():
    costs = dist.TransformedDistribution(dist.LogNormal(0.0, 0.5), dist.transforms.AffineTransform(0.0, -1.0))
    problem, lognormal = jb.Problem(ferry(), prior=costs), scipy.stats.lognorm(0.5)
    assert problem.log_prior([-1, -2, -3]) == pytest.approx(lognormal.logpdf([1, 2, 3]).sum())
    assert problem.log_prior([-1, -2, 3]) == -np.inf
    assert_agrees(fit(problem, ess=4000), -lognormal.mean(), lognormal.std())


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("expert", [jb.Boltzmann, jb.MaxEnt])
def test_an_inferred_discount_matches_quadrature(expert):
    counts, shore = 5 * ferry_problem().demos.counts, np.array([0.0, 0.0, 1.0])
    demos, features = jb.Demonstrations.from_counts(ferry(), counts), jb.Features(shore[:, None], ["shore"])
    problem = jb.Problem(
        ferry(), demos, reward=features, prior="normal:0,2", expert=expert(), discount="beta:2,2,0,0.9"
    )
    weights, discounts = midpoints(-6, 10, 160), midpoints(0, 0.9, 60)
    log_likelihoods = [
        dense_log_likelihood(ferry(discount), counts, np.outer(weights, shore), 1.0, soft=expert.soft, sweeps=150)
        for discount in discounts
    ]
    points = lattice(weights, discounts)
    log_prior = np.log(points[:, 1] * (0.9 - points[:, 1])) - points[:, 0] ** 2 / 8
    assert problem.parameters == ("shore", "discount")
    assert_agrees(fit(problem, ess=4000), *moments(points, np.ravel(log_likelihoods) + log_prior))


def test_another_fixed_discount_compiles_nothing():
    ferry_posterior(), ferry_problem().log_likelihood(np.zeros(3))
    with compilations() as compiled:
        for discount in (0.0, 0.5, 0.95):
            problem = ferry_problem(discount=discount)
            assert fit(problem).converged
            expected = dense_log_likelihood(ferry(discount), problem.demos.counts, [np.arange(3.0)], 2.0, sweeps=600)
            assert problem.log_likelihood(np.arange(3.0)) == pytest.approx(expected[0])
    assert not compiled


def test_a_slow_fit_keeps_showing_signs_of_life(monkeypatch, capsys):
    monkeypatch.setattr("jbirl.inference.progress.SECONDS_A_LINE", 0.001)
    jb.sample(KEY, ferry_problem(), on_checkpoint=lambda _: time.sleep(0.1))
    lines = capsys.readouterr().err.splitlines()
    counts = [int(found[1]) for line in lines if (found := re.search(r"iteration (\d+) of .* more$", line))]
    assert len(set(counts)) > 1
    assert counts == sorted(counts)


@pytest.mark.slow
def test_divergences_are_reported():
    walled = ferry_problem(reward=jb.RewardFunction(lambda w: jax.numpy.sqrt(w + 1.5), "abc"), prior="normal:0,1")
    assert "diverged" in " ".join(fit(walled, jb.PolicyWalk(), allow_unconverged=True, max_draws=50).cautions())
    assert not ferry_posterior().cautions()


@pytest.mark.parametrize(("slowest", "low", "high"), [(1.0, 1.3, 1.7), (2.0, 1.4, 2.1), (8.0, 3.3, 4.0)])
def test_one_slow_parameter_among_many_lengthens_trajectories_only_if_it_is_far_slower(slowest, low, high):
    """Exact trajectories of length 2 in a Gaussian, all of whose other sds are 1. At π they would only change sign."""
    generator, sds = np.random.default_rng(0), np.append(slowest, np.ones(300))
    positions = [generator.normal(size=(64, 301)) * sds]
    for _ in range(60):
        positions.append(positions[-1] * np.cos(2 / sds) + generator.normal(size=(64, 301)) * sds * np.sin(2 / sds))
    point = Point(np.stack(positions, axis=1), *[None] * 4)
    assert low <= hmc._best_length(HamiltonianState(point, None, 0.25), 8.0, 0.0) <= high


@pytest.mark.parametrize(("ess", "converges"), [(3200, True), (400_000, False)])
def test_by_default_only_a_run_that_is_nearly_there_goes_beyond_its_draws(ess, converges, monkeypatch):
    monkeypatch.setattr(jb.HMC, "draws_an_effective_sample", 100 / max(100, ess / 32))
    posterior = jb.sample(jax.random.key(0), ferry_problem(), ess=ess, chains=32, allow_unconverged=True)
    assert posterior.converged == converges
    assert (posterior.checkpoint.counters.sampled > 101) == converges
