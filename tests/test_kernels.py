"""A step from exact draws keeps the distribution, however badly the sampler is tuned. Calibration can miss that."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from cases import ferry
from scipy.stats import norm

import jbirl as jb
from jbirl import paths
from jbirl.fast.patchwise import Patchwise
from jbirl.fast.subjects import moves
from jbirl.fast.subjects.blockwise import Blockwise
from jbirl.fast.subjects.proposals import Proposals
from jbirl.fast.subjects.surrogates import Surrogates
from jbirl.inference.chains import Chains
from jbirl.inference.sampler import SAMPLING, unvisited
from jbirl.paths import targets_of

DRAWS, STEPS, CHAINS = 8192, 4, 256
FARE = jb.Features(np.array([[0.0, 1], [1, 0], [0.5, 0]]), ["fare", "rest"])


@functools.cache
def with_exact_draws(vary):
    """By rejection from the prior."""
    problem = in_a_certain_grid() if vary == "certain" else on_the_ferry(vary)
    tried = problem.sample_prior(jax.random.key(0), 30 * DRAWS).draws
    with jax.enable_x64(True):
        logs = np.asarray(jax.lax.map(problem.log_likelihood, tried, batch_size=1024))
    draws = tried[np.log(np.random.default_rng(0).random(len(tried))) < logs - logs.max()][:DRAWS]
    assert len(draws) == DRAWS
    return problem, draws


def in_a_certain_grid():
    mdp = jb.grid_world(2, slip=0, discount=0.8)
    return jb.Problem(mdp, jb.simulate(jax.random.key(0), mdp, jb.uniform_policy(mdp), episodes=2, steps=1))


def on_the_ferry(vary):
    demos = jb.Demonstrations.from_arrays(
        ferry(), ["quay", "quay", "deck", "quay"], ["sail", "sail", "wait", "wait"], subjects=["Al", "Al", "Bo", "Bo"]
    )
    prior = {"fare": "normal:0,1.5", "rest": "uniform:-1,2"}
    expert = jb.Boltzmann(2.0)
    if vary == "products":
        prior, expert, vary = "normal:0,1", jb.Boltzmann("uniform:0.5,4"), ["reward", "alpha"]
    return jb.Problem(ferry(), demos, reward=FARE, prior=prior, expert=expert, vary=vary)


def assert_keeps(sampler, vary, tuned, then=lambda ensemble: ensemble):
    problem, draws = with_exact_draws(vary)
    with jax.enable_x64(True):
        target, chains = (
            targets_of(problem, follows_gradients=sampler.follows_gradients)[0],
            Chains(sampler, CHAINS, 1, [1]),
        )
        ensemble = sampler.prepare(SAMPLING, tuned(sampler.start(target, unvisited(target, draws))), chains.step)
        before, ensemble = ensemble.state.point.theta, then(ensemble)
        for step in range(STEPS):
            ensemble = ensemble._replace(state=chains.advance(ensemble, 1 + step, 1)[0])
    after = ensemble.state.point.theta
    assert (after != before).any(axis=1).mean() > 0.5
    # Normal scores have light tails, whatever the parameters' are.
    quantiles, both = norm.ppf((np.arange(DRAWS) + 0.5) / DRAWS), np.stack([draws, after])
    scores = np.stack([np.interp(both[..., at], np.sort(own), quantiles) for at, own in enumerate(draws.T)], axis=-1)
    first, second = np.triu_indices(scores.shape[-1])
    changes = np.diff(np.concatenate([scores, scores[..., first] * scores[..., second]], axis=-1), axis=0)[0]
    assert (np.abs(changes.mean(axis=0)) <= 4.5 * changes.std(axis=0) / DRAWS**0.5 + 1e-9).all()


def with_long_steps(ensemble):
    return ensemble._replace(state=ensemble.state._replace(step_size=np.full(DRAWS, 0.6)))


@pytest.mark.parametrize("name", ["hmc", pytest.param("nuts", marks=pytest.mark.slow)])
def test_hamiltonian_kernels(name):
    assert_keeps(jb.SAMPLERS[name], "none", with_long_steps)


def test_jumps():
    def with_any_jumps(ensemble):
        jumps = np.random.default_rng(0).exponential(0.5, ensemble.tuning.jumps.shape)
        return ensemble._replace(tuning=ensemble.tuning._replace(jumps=jumps))

    assert_keeps(jb.HMC(), "none", with_long_steps, with_any_jumps)


def test_policywalk():
    assert_keeps(jb.PolicyWalk(), "none", lambda ensemble: ensemble)


def test_patches(monkeypatch):
    def with_settled_heights(ensemble):
        """Given the values, which stand still meanwhile."""
        still = ensemble._replace(tuning=ensemble.tuning._replace(first_steps=0 * ensemble.tuning.first_steps))
        for step in range(STEPS):
            still = still._replace(state=Chains(Patchwise(), CHAINS, 1, [2]).advance(still, step, 1)[0])
        return ensemble._replace(state=still.state)

    monkeypatch.setattr(paths, "MIN_PATCHED_STATES", 0)
    assert_keeps(Patchwise(), "certain", with_settled_heights)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("move", [moves.ALONE, moves.TOGETHER, moves.ALONE_EXACTLY, moves.TOGETHER_EXACTLY])
@pytest.mark.parametrize("vary", ["reward", "fare", "products"])
def test_each_move_of_a_hierarchy(vary, move):
    def with_wrong_surrogates(ensemble):
        def spoilt(surrogates):
            curvature = surrogates.curvature + 0.7 * np.eye(2)[..., None]
            return dataclasses.replace(surrogates, slope=surrogates.slope + 0.5, curvature=curvature)

        target, tuning, state = ensemble
        wrong = jax.tree.map(spoilt, target.surrogates, is_leaf=lambda part: isinstance(part, Surrogates))
        target = dataclasses.replace(target, surrogates=wrong)
        tuning = tuning._replace(schedule=0 * tuning.schedule + move, leapfrogs=np.full(5, 3), pace=0.8 * tuning.pace)
        lopsided = np.random.default_rng(0).exponential(size=(2, 50, target.population.shape[0])) - 0.5
        tuning = tuning._replace(proposals=Proposals.fitted(lopsided), fresh_share=0.5)
        return ensemble._replace(target=target, tuning=tuning, state=state._replace(steps=0 * state.steps + 0.35))

    assert_keeps(Blockwise(), vary, with_wrong_surrogates)
