"""Posteriors under the priors that learn, against the prior weighted by the likelihood, and by calibration."""

import functools

import jax
import numpy as np
import pytest
import scipy.stats

import jbirl as jb
from jbirl.inference.chains import _program

pytestmark = pytest.mark.slow
INPUTS = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]) / 3**-0.5


def drawn(prior, count, rng):
    """θ of a 2×2 grid at S = 1, written from the definitions."""
    mean, z = rng.normal(size=(count, 1)), rng.normal(size=(count, 4))
    if prior == "sparse":
        scale = 0.1 * abs(rng.standard_cauchy((count, 1)))
        product = scale * rng.standard_cauchy((count, 4))
        return np.hstack([mean + z * product / np.hypot(1, product), mean, scale])
    scale, relevance = abs(rng.normal(size=(count, 1))), abs(rng.normal(size=(count, 2)))
    if prior == "shrink":
        return np.hstack([mean + scale * z, mean, scale])
    distances = np.einsum("ijd,nd->nij", np.square(INPUTS[:, None] - INPUTS), relevance**2)
    factor = np.linalg.cholesky(np.exp(-distances / 2) + 0.01 * np.eye(4))
    return np.hstack([mean + scale * np.einsum("nij,nj->ni", factor, z), mean, scale, relevance])


def observed(prior, reward, seed, episodes=10):
    mdp, expert = jb.grid_world(2), jb.Boltzmann(2.0)
    demos = jb.simulate(jax.random.key(seed), mdp, expert.policy(mdp, reward), episodes=episodes, steps=4)
    return jb.Problem(mdp, demos, prior=f"{prior}:1", expert=expert)


def log_likelihoods(problem, theta):
    moves, values = np.asarray(problem.mdp.to_dense()), theta[:, :4] - theta[:, 4:5]
    reward = values
    for _ in range(60):
        q = 0.9 * (moves.swapaxes(0, 1).reshape(16, 4) @ values.T).reshape(4, 4, -1)
        values = reward + q.max(axis=0).T
    return np.einsum("sa,asn->n", problem.demos.counts, scipy.special.log_softmax(2 * q, axis=0))


def statistics(theta):
    """Bounded, since `sparse` gives the scale no mean. A chain that missed the funnel's neck would miss the last."""
    offsets = theta[..., :4] - theta[..., 4:5]
    return np.concatenate([np.tanh(theta), np.tanh(offsets) ** 2, theta[..., 5:6] < 0.05], axis=-1)


@functools.cache
def weighted(prior):
    problem, theta = observed(prior, np.array([0.15, 0, -0.1, 0]), 0), drawn(prior, 100_000, np.random.default_rng(0))
    weights, values = scipy.special.softmax(log_likelihoods(problem, theta)), statistics(theta)
    mean = weights @ values
    return problem, mean, np.sqrt(weights**2 @ (values - mean) ** 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("prior", "sampler"),
    [
        *((prior, "hmc") for prior in ("shrink", "sparse", "smooth")),
        *(
            pytest.param(prior, sampler, marks=pytest.mark.long)
            for prior in ("shrink", "sparse", "smooth")
            for sampler in ("nuts", "policywalk")
        ),
    ],
)
def test_the_posterior_is_the_weighted_prior(prior, sampler):
    problem, expected, error = weighted(prior)
    assert expected[-1] > 0.01, "these data should leave some mass in the neck"
    posterior = jb.sample(jax.random.key(0), problem, jb.SAMPLERS[sampler], ess=3000, chains=16, progress=False)
    values = statistics(posterior.draws.astype(float))
    own_error = values.mean(axis=1).std(axis=0, ddof=1) / len(values) ** 0.5
    assert (abs(values.mean(axis=(0, 1)) - expected) <= 4.5 * np.hypot(error, own_error)).all()


@pytest.mark.long
@pytest.mark.parametrize("prior", ["shrink", "sparse", "smooth"])
def test_ranks_of_the_truth_are_uniform_and_the_fits_compile_once(prior):
    ranks, programs = [], set()
    for seed, truth in enumerate(drawn(prior, 40, np.random.default_rng(1))):
        problem = observed(prior, truth[:4], seed, episodes=100 if seed % 2 else 5)
        settings = {"ess": 400, "chains": 16, "max_draws": 200, "allow_unconverged": True, "progress": False}
        theta = np.vstack([truth, jb.sample(jax.random.key(seed), problem, **settings).flat_draws[::8]])
        values = np.column_stack(
            [theta[:, 0] - theta[:, 1], theta[:, 5], theta[:, -1], log_likelihoods(problem, theta)]
        )
        ranks.append((values[1:] < values[0]).mean(axis=0))
        programs.add(compiled_programs())
    assert min(scipy.stats.kstest(column, "uniform").pvalue for column in np.transpose(ranks)) > 0.001
    assert len(programs) == 1


def compiled_programs():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:16]), ("chains",))
    count = _program(jb.HMC(), mesh, True)._cache_size()
    assert count
    return count
