"""Each fast path against the general one, and against quadrature."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from cases import assert_agrees, dense_log_likelihood, ferry, ferry_problem, lattice, midpoints, moments, random_mdp
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb
from jbirl.core.tracing import in_precision
from jbirl.fast import determinants, fitted
from jbirl.fast.shortcut import switched_off
from jbirl.fast.truncated import Schedule
from jbirl.inference import race, reflection
from jbirl.inference.checkpoint import Counters
from jbirl.inference.metric import DenseMetric
from jbirl.paths import targets_of
from jbirl.targets.walls import Box

fit = functools.partial(jb.sample, jax.random.key(0), progress=False, ess=4000)
INFERRED = {"alpha": "uniform:0.5,3", "lapse": "beta:1,5,0,1"}
# These programs run once.
quickly_compiled = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def with_counts(mdp, **options):
    counts = np.random.default_rng(0).poisson(3, mdp.legal.shape) * mdp.legal
    return jb.Problem(mdp, jb.Demonstrations.from_counts(mdp, counts), **{"prior": "normal:0,1", **options})


def gradient_and_gradient(target):
    target = dataclasses.replace(target, likelihood=dataclasses.replace(target.likelihood, error=0.0))

    @quickly_compiled
    def both(target, position):
        guess = jnp.zeros((target.unknowns, position.shape[1]))
        gradient = jax.grad(lambda position: target.evaluate(position, guess).log_density.sum())(position)
        return target.gradient(position, guess, jnp.full(position.shape[1], 1e-12))[0], gradient

    with jax.enable_x64(True):
        return jax.device_get(both(in_precision(target), target.unconstrain(target.sample_prior([1], 6)).T))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("expert", [jb.Boltzmann, jb.MaxEnt])
@pytest.mark.parametrize("kind", ["occupying", "arrival", "features", "pairs", "function"])
def test_the_gradient_from_ample_sweeps_is_the_exact_gradient(expert, kind):
    mdp, rng = random_mdp(0, 7), np.random.default_rng(1)
    with jax.enable_x64(True):
        options = {
            "occupying": {"prior": "beta:2,3,-2,2"},
            "arrival": {"reward_on": "arrival"},
            "features": {"reward": jb.Features(rng.normal(size=(7, 2)))},
            "pairs": {"reward": jb.Features(rng.normal(size=(7, 3, 2)))},
            "function": {"reward": jb.RewardFunction(lambda w: jnp.sin(w[0] * jnp.arange(7.0)) * w[1], "ab")},
        }[kind]
    target = targets_of(
        with_counts(mdp, expert=expert(**INFERRED), discount="uniform:0.3,0.9", **options), follows_gradients=False
    )[0]
    ample = Schedule(150, 1.0)
    target = dataclasses.replace(
        target, of_likelihood=dataclasses.replace(target.of_likelihood, forward=ample, adjoint=ample)
    )
    np.testing.assert_allclose(*gradient_and_gradient(target), rtol=1e-6, atol=1e-6)


def certain_world(successors, discount):
    """From a row of next states for each state, with −1 for an illegal action."""
    table = np.array(successors)
    state, action = np.nonzero(table >= 0)
    return jb.MDP.from_sparse(state, action, table[state, action], np.ones(len(state)), discount)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("expert", [jb.Boltzmann, jb.MaxEnt])
@pytest.mark.parametrize("on", ["occupying", "arrival"])
def test_the_gradient_in_values_is_the_exact_gradient_where_cycles_are_short(expert, on):
    mdp = certain_world([[0, 1, 1], [0, 1, 2], [3, 2, -1], [-1, -1, -1], [0, 1, -1]], 0.9)
    model = expert(**INFERRED | ({"alpha": 1.5} if expert.soft else {}))
    target = targets_of(with_counts(mdp, expert=model, reward_on=on), follows_gradients=True)[0].at_power(0.7)
    assert target.name == "values"
    np.testing.assert_allclose(*gradient_and_gradient(target), rtol=1e-5, atol=1e-5)


greedy_determinant = jax.jit(determinants.of_greedy_policy)


@given(st.lists(st.integers(0, 12), min_size=12, max_size=12) | st.permutations(range(12)), st.floats(0, 0.999))
def test_cycles_give_the_determinant(successor, discount):
    moves = np.eye(13)[successor][:, :12]
    with jax.enable_x64(True):
        found = greedy_determinant(np.int32(successor)[:, None], np.array([discount]))
    assert found[0] == pytest.approx(np.linalg.slogdet(np.eye(12) - discount * moves)[1], abs=1e-9)


# A one-way ring in which the middle state may also stay. With few choices, both cycles keep real mass.
RING, RING_COUNTS = [[1, -1], [2, 1], [0, -1]], np.array([[0, 0], [3, 2], [0, 0]])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("expert", "on", "prior"),
    [
        (jb.Boltzmann, "occupying", "normal:0,1"),
        (jb.MaxEnt, "arrival", "normal:0,1"),
        (jb.Boltzmann, "arrival", "uniform:-1,2"),
    ],
)
def test_moving_in_values_matches_quadrature(expert, on, prior):
    mdp, is_normal = certain_world(RING, 0.8), prior.startswith("normal")
    demos = jb.Demonstrations.from_counts(mdp, RING_COUNTS)
    posterior = fit(jb.Problem(mdp, demos, prior=prior, expert=expert(), reward_on=on))
    points = lattice(*[midpoints(-4.5, 4.5, 26) if is_normal else midpoints(-1, 2, 26)] * 3)
    log_likelihood = dense_log_likelihood(mdp, RING_COUNTS, points, 1.0, soft=expert.soft, on=on, sweeps=60)
    assert posterior.checkpoint.counters.target == "values"
    assert_agrees(posterior, *moments(points, log_likelihood - is_normal * (points**2).sum(1) / 2))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("successors", "target"),
    [([[0, 1], [2, 3], [-1, -1], [-1, -1]], "values"), ([[0, 4], [2, 3], [0, -1], [0, -1], [-1, -1]], "rewards")],
    ids=["before the choice", "after either choice"],
)
def test_a_loop_that_no_choice_depends_on_keeps_its_prior(successors, target):
    """Its value is 200 times as wide when it pays. Chains in values cannot cover that, and must give way."""
    mdp = certain_world(successors, 0.995)
    counts = np.outer(np.arange(mdp.n_states) == 1, [10, 20])
    posterior = fit(jb.Problem(mdp, jb.Demonstrations.from_counts(mdp, counts)))
    ends = lattice(*[midpoints(-5, 5, 200)] * 2)
    gap, mean, sd = 0.995 * (ends[:, 1] - ends[:, 0]), np.zeros(mdp.n_states), np.ones(mdp.n_states)
    mean[2:4], sd[2:4] = moments(ends, 20 * gap - 30 * np.logaddexp(0, gap) - (ends**2).sum(1) / 2)
    assert posterior.checkpoint.counters.target == target
    assert_agrees(posterior, mean, sd)


def test_a_target_that_proves_slower_is_given_up():
    counters = Counters()
    counters.target, counters.sampled = "values", 200
    assert race.after_check(counters, ["values", "rewards"], 10, race.SLOW) == "rewards"
    counters.target, counters.work = "rewards", 1999 * race.SLOW
    assert race.during_trial(counters) == "rewards"
    counters.work += 3 * race.SLOW
    assert race.during_trial(counters) == "values"
    counters.target = "values"
    assert race.during_trial(counters) == race.after_check(counters, ["values", "rewards"], 50, race.SLOW) == "values"


drift = jax.jit(reflection.drift)


@given(st.integers(0, 10_000))
def test_a_drift_between_walls_keeps_its_energy_and_can_be_reversed(seed):
    rng, walls = np.random.default_rng(seed), Box(np.array([0, -1, -np.inf]), np.array([1, np.inf, np.inf]))
    metric, start, momentum = DenseMetric.of(rng.normal(size=(3, 3))), rng.random((3, 4)), rng.normal(size=(3, 4))
    with jax.enable_x64(True):
        end, impulse = jax.device_get(drift(metric, walls, start, metric.factor @ momentum, np.full(4, 0.5)))
        after = momentum + metric.whitening @ impulse
        back = np.asarray(drift(metric, walls, end, -metric.factor @ after, np.full(4, 0.5))[0])
    assert ((end >= walls.low[:, None]) & (end <= walls.high[:, None])).all()
    np.testing.assert_allclose((after**2).sum(0), (momentum**2).sum(0))
    np.testing.assert_allclose(back, start, atol=1e-9)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("a", "b"), [(1, 1), (2, 3), (0.5, 0.5)])
def test_reflection_matches_quadrature_where_the_data_press_on_a_bound(a, b):
    counts, features = 5 * ferry_problem().demos.counts, jb.Features(np.eye(3)[:, :2])
    demos = jb.Demonstrations.from_counts(ferry(), counts)
    posterior = fit(jb.Problem(ferry(), demos, reward=features, prior=f"beta:{a},{b},-0.5,1"))
    points = lattice(*[scipy.stats.beta(a, b, -0.5, 1.5).ppf(midpoints(0, 1, 150))] * 2)
    assert "target.coordinates.walls.low" in posterior.checkpoint.arrays
    assert_agrees(
        posterior, *moments(points, dense_log_likelihood(ferry(), counts, points @ np.eye(3)[:2], 1.0, sweeps=100))
    )


@pytest.mark.parametrize(("misfit", "is_used"), [(fitted.MAX_MISFIT, True), (0.0, False)])
def test_the_fitted_gradient_and_its_fallback_match_quadrature(misfit, is_used, monkeypatch):
    monkeypatch.setattr(fitted, "MIN_TRANSITIONS", 0)
    monkeypatch.setattr(fitted, "MAX_MISFIT", misfit)
    counts, features = 4 * ferry_problem().demos.counts, jb.Features(np.eye(3)[:, :2])
    demos = jb.Demonstrations.from_counts(ferry(), counts)
    posterior = fit(jb.Problem(ferry(), demos, reward=features, prior="normal:0,1", expert=jb.MaxEnt()))
    points = lattice(midpoints(-4, 2, 100), midpoints(-3, 2, 100))
    log_likelihood = dense_log_likelihood(ferry(), counts, points @ np.eye(3)[:2], 1.0, soft=True, sweeps=150)
    assert posterior.checkpoint.arrays["target.of_likelihood.is_used"] == is_used
    assert_agrees(posterior, *moments(points, log_likelihood - (points**2).sum(1) / 2))


def test_a_quadratic_is_recovered_and_anything_else_shows_in_the_misfit():
    rng, curvature = np.random.default_rng(0), np.array([[2e6, 1e3], [1e3, 3.0]])
    x = rng.normal(size=(200, 2)) * [1e-3, 1]
    exact = -np.einsum("ni,ij,nj->n", x, curvature, x) / 2
    quadratic, misfit = fitted.Quadratic.fitted(x, exact)
    np.testing.assert_allclose(quadratic.curvature, curvature)
    assert misfit < 1e-9 < fitted.MAX_MISFIT < fitted.Quadratic.fitted(x, exact + x[:, 1] ** 3)[1]


@pytest.mark.slow
def test_chains_that_start_about_the_mode_agree_with_nuts_from_the_prior():
    mdp, rng = jb.grid_world(7, slip=0.0), np.random.default_rng(0)
    features, expert = jb.Features(rng.normal(size=(49, 33)) / 4), jb.MaxEnt()
    policy = expert.policy(mdp, features.values @ rng.normal(size=33) / 2)
    demos = jb.simulate(jax.random.key(0), mdp, policy, episodes=40, steps=10)
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,0.5", expert=expert)
    ours = jb.sample(jax.random.key(1), problem, ess=4000, progress=False)
    with switched_off():
        plain = jb.sample(jax.random.key(2), problem, jb.NUTS(), chains=4, ess=2000, progress=False)
    assert (ours.checkpoint.counters.target, plain.checkpoint.counters.target) == ("concave", "rewards")
    assert_agrees(ours, plain.mean, plain.sd, plain.sd / np.sqrt(plain.diagnostics.ess_bulk))
