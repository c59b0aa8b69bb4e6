"""Posteriors with separate modes, and every path that discards or replaces a chain or a draw."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_agrees, ferry_problem, midpoints, moments
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb
from jbirl.inference import approach, tempering, warmup
from jbirl.inference.checkpoint import Counters
from jbirl.inference.diagnostics import has_several_modes
from jbirl.inference.groups import groups_of
from jbirl.inference.policywalk import WalkState
from jbirl.inference.sampler import Info, Trace, forgetting_density
from jbirl.inference.target import Point

GATES = 4
ENTERED, SKIPPED = 2400, 1000


def gates(leads, prior="normal:0,1"):
    """Behind each gate one exit pays w and the other −w. Entering tells |w|, and only the exits taken tell its sign."""
    p, features, counts = np.zeros((2 * GATES + 1, 2, 2 * GATES + 1)), np.zeros((2 * GATES + 1, 2, GATES)), []
    for gate, lead in enumerate(leads):
        p[2 * gate, 0, 2 * gate + 1] = p[2 * gate, 1, -1] = p[2 * gate + 1, :, -1] = 1
        features[2 * gate + 1, :, gate] = 1, -1
        counts += [[ENTERED, SKIPPED], [max(lead, 0), max(-lead, 0)]]
    mdp = jb.MDP.from_dense(p, 0.9)
    demos = jb.Demonstrations.from_counts(mdp, [*counts, [0, 0]])
    return jb.Problem(mdp, demos, reward=jb.Features(features), prior=prior)


def gate_moments(lead):
    w = midpoints(-2, 2, 4000)
    entering = ENTERED * 0.9 * np.abs(w) - (ENTERED + SKIPPED) * np.logaddexp(0, 0.9 * np.abs(w))
    return moments(np.tile(w[:, None], GATES), entering - lead * np.logaddexp(0, -2 * w) - w**2 / 2)


fit = functools.partial(jb.sample, progress=False, ess=4000)


@pytest.mark.slow
@pytest.mark.parametrize("lead", [60, 8], ids=["far below", "within the typical set's reach"])
@pytest.mark.parametrize("seed", range(2))
def test_tempering_finds_the_one_mode_that_matters(lead, seed):
    posterior = fit(jax.random.key(seed), gates([lead] * GATES))
    assert "Tempering" in " ".join(posterior.cautions())
    assert_agrees(posterior, *gate_moments(lead))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("sampler", ["nuts", "policywalk"])
def test_every_sampler_tempers(sampler):
    assert_agrees(fit(jax.random.key(0), gates([60] * GATES), jb.SAMPLERS[sampler]), *gate_moments(60))


@pytest.mark.slow
@pytest.mark.parametrize("lead", [0, 1], ids=["equal", "one in eight"])
@pytest.mark.parametrize("seed", range(2))
def test_jumps_give_two_modes_their_weights(lead, seed):
    posterior = fit(jax.random.key(seed), gates(leads := [60, 60, lead, 60]))
    assert "jumps" in " ".join(posterior.cautions())
    assert_agrees(posterior, *np.array([gate_moments(one) for one in leads])[..., 0].T)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("leads", "chains"), [([60, 60, 0, 0], 8), ([0] * GATES, 32)])
@pytest.mark.parametrize("seed", range(2))
def test_more_modes_than_the_chains_can_vouch_for_are_never_called_converged(leads, chains, seed):
    with pytest.raises(jb.NotConvergedError, match="several modes") as raised:
        fit(jax.random.key(seed), gates(leads), chains=chains)
    assert raised.value.posterior.draws.shape[1] < 2000


@pytest.mark.slow
def test_a_run_resumes_exactly_among_jumps_and_is_not_converged_while_they_settle(monkeypatch):
    monkeypatch.setattr("jbirl.inference.run.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("jbirl.inference.run.CHECKPOINT_SHARE", np.inf)
    checkpoints, run = [], functools.partial(fit, jax.random.key(0), gates([60, 60, 0, 60]), ess=100)
    unbroken = run(on_checkpoint=checkpoints.append)
    last = [checkpoint for checkpoint in checkpoints if checkpoint.counters.is_settling][-1]
    np.testing.assert_array_equal(run(resume=last).draws, unbroken.draws)
    stopped = run(resume=last, max_draws=last.counters.next_check, allow_unconverged=True)
    assert stopped.diagnostics.r_hat.max() <= 1.01 and not stopped.converged


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_way_out_of_a_narrow_mode_is_not_kept(seed):
    """Two modes are equally high, and the one below 0 has an 8,000th of the other's volume."""

    def reward(theta):
        gaps = jnp.concatenate([theta[:1] ** 2 - 1, theta[1:] * jnp.where(theta[0] < 0, 20, 1), jnp.zeros(1)])
        return jnp.stack([gaps, 0 * gaps], axis=1)

    p = np.zeros((5, 2, 5))
    p[:4, :, 4] = 1
    mdp = jb.MDP.from_dense(p, 0.9)
    demos = jb.Demonstrations.from_counts(mdp, [[5000, 5000]] * 4 + [[0, 0]])
    problem = jb.Problem(mdp, demos, reward=jb.RewardFunction(reward, list("abcd")), prior="normal:0,1")
    posterior = fit(jax.random.key(seed), problem)
    assert posterior.checkpoint.counters.has_jumps and (posterior.draws[:, 0, 0] > 0).all()


@pytest.mark.slow
def test_groups_that_tempering_leaves_apart_do_not_converge(monkeypatch):
    """With no stages between prior and posterior, each group ends on copies of its own best start."""
    monkeypatch.setattr(tempering, "KEPT", 0)
    monkeypatch.setattr(tempering, "MAX_PARTICLES", 0)
    monkeypatch.setattr("jbirl.inference.bridges.MOST_JUMPS", 0)
    posterior = fit(jax.random.key(0), gates([60] * GATES), allow_unconverged=True)
    assert "several modes" in posterior.verdict()


def test_a_run_resumes_exactly_from_within_tempering(monkeypatch):
    monkeypatch.setattr("jbirl.inference.run.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("jbirl.inference.run.CHECKPOINT_SHARE", np.inf)
    checkpoints, run = [], functools.partial(fit, jax.random.key(0), gates([60] * GATES))
    unbroken = run(on_checkpoint=checkpoints.append)
    within = [checkpoint for checkpoint in checkpoints if 0 < checkpoint.counters.power < 1]
    np.testing.assert_array_equal(run(resume=within[len(within) // 2]).draws, unbroken.draws)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
def test_two_chains_do_not_share_a_wrong_mode_by_chance(seed):
    """Only the first gate is in doubt, so a quarter of all pairs of starts are both on its wrong side."""
    prior = {None: "normal:1,0.1", "0": "normal:0,1"}
    posterior = jb.sample(jax.random.key(seed), gates([60] * GATES, prior), chains=2, progress=False)
    assert posterior.draws[..., 0].min() > 0


def test_a_warm_start_leaves_a_mode_that_new_data_rule_out():
    before = fit(jax.random.key(0), gates([-60, 60, 60, 60]))
    assert before.mean[0] < 0
    assert_agrees(fit(jax.random.key(1), gates([60] * GATES), warm_start=before), *gate_moments(60))


@pytest.mark.parametrize("sign", [1, -1], ids=["right", "in a wrong mode"])
def test_draws_without_their_chains_are_kept_only_if_new_chains_bear_them_out(sign):
    right = fit(jax.random.key(0), gates([60] * GATES)).checkpoint
    old = jb.Checkpoint(
        right.settings, Counters(sampled=100, restarts=31), {}, right.draws[:, :100] * np.float32([sign, 1, 1, 1])
    )
    posterior = fit(jax.random.key(0), gates([60] * GATES), resume=old)
    assert np.array_equal(posterior.draws[:, :100], old.draws) == (sign == 1)
    assert_agrees(posterior, *gate_moments(60))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("chains", [None, 3, 4])
def test_one_mode_is_neither_tempered_nor_copied(chains):
    posterior = fit(jax.random.key(0), ferry_problem(), chains=chains)
    assert (posterior.checkpoint.counters.temperings, posterior.cautions()) == (0, [])
    assert len(posterior.draws) == (chains or len(posterior.draws))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_two_chains_do_not_hide_a_second_mode(seed):
    prior = {None: "normal:1,0.1", "0": "normal:0,1"}
    with pytest.raises(jb.NotConvergedError, match="several modes"):
        fit(jax.random.key(seed), gates([0, 60, 60, 60], prior), chains=2)


def test_the_way_in_of_a_late_chain_is_not_kept(monkeypatch):
    go_on = warmup.Warmup._go_on

    def with_a_straggler(self, window):
        if len(self.counters.phases) == 1:
            state = forgetting_density(self.ensemble.state)
            position, levels = state.point.position.copy(), window.point.log_density.copy()
            position[0], levels[0] = (0, 0, 30), -1000
            self.ensemble = self.ensemble._replace(state=state._replace(point=state.point._replace(position=position)))
            window = window._replace(state=window.state._replace(point=window.point._replace(log_density=levels)))
        go_on(self, window)

    monkeypatch.setattr(warmup.Warmup, "_go_on", with_a_straggler)
    posterior = fit(jax.random.key(0), ferry_problem(), jb.PolicyWalk(), max_draws=3000)
    assert posterior.checkpoint.counters.floor is None
    assert np.abs(posterior.draws).max() < 7


def window_at(levels, positions):
    noise = np.random.default_rng(0).normal(size=(len(levels), 8, 1))
    point = Point(positions[:, None, None] + noise, None, np.tile(levels[:, None], 8), None, None)
    return Trace(WalkState(point, None), Info(np.ones((len(levels), 8)), None, None))


def group_numbers(chains, copies=1):
    numbers = np.empty(chains * copies, int)
    for number, group in enumerate(groups_of(chains, copies)):
        numbers[group] = number
    return numbers


@given(st.integers(2, 40), st.integers(1, 4), st.integers(0, 10_000))
def test_no_copy_leaves_its_group(chains, copies, seed):
    rng, group = np.random.default_rng(seed), group_numbers(chains, copies + 1)
    levels, positions = -1000.0 * rng.integers(3, size=len(group)), 50.0 * rng.integers(3, size=len(group))
    particles, own = slice(chains * copies), slice(chains)
    assert len(set(group)) == min(chains, 4)
    assert (group[tempering.resampled(levels[particles], chains, rng)] == group[particles]).all()
    kept = tempering.survivors(
        window_at(levels[particles], positions[particles]), positions[-chains:, None], levels[-chains:]
    )
    assert (group[kept] == group[own]).all()
    window = window_at(levels[own], positions[own])
    source = approach.replacements(window, approach.hopeless_chains(window, np.ones(1)))
    assert (group[source] == group[own]).all()
    assert (levels[source] >= levels[own]).all()


def test_resampling_keeps_each_share_of_the_weight():
    weights = np.tile([0.5, 0.25, 0.25, 0.0], 16)
    with np.errstate(divide="ignore"):
        source = tempering.resampled(np.log(weights), 64, np.random.default_rng(0))
    assert np.bincount(source % 4, minlength=4).tolist() == [32, 16, 16, 0]


def test_a_lone_particle_in_another_mode_and_a_higher_settled_chain_survive():
    positions = np.zeros(32)
    positions[9] = 100
    settled, settled_levels = np.full((8, 1), -100.0), np.array([-50.0] * 7 + [5.0])
    kept = tempering.survivors(window_at(np.zeros(32), positions), settled, settled_levels)
    assert 9 in kept
    assert kept[kept >= 32].tolist() == [39]


def test_a_low_but_wide_region_is_not_hopeless():
    window = window_at(np.array([0.0, 0.0, -20.0, -200.0]), np.zeros(4))
    assert approach.hopeless_chains(window, np.array([1e6])).tolist() == [False, False, False, True]


def test_chains_that_only_creep_are_not_taken_for_modes():
    noise = np.random.default_rng(0).normal(size=(8, 400, 1))
    apart = 100 * (np.arange(8) == 3)[:, None, None]
    assert has_several_modes(noise + apart)
    assert not has_several_modes(noise)
    assert not has_several_modes(creeping := 0.1 * noise.cumsum(axis=1) + apart)
    assert has_several_modes(creeping, may_creep=True)
