"""Analyses of draws that each have their own probabilities, against dense linear algebra on the ferry."""

import dataclasses
import functools
import itertools

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from posteriors import enumerated_regrets, expert_choices, posterior_of
from scipy.special import entr

import jbirl as jb
from jbirl.analysis.scenarios import Scenarios

POLICY = np.array([[0.3, 0.7, 0], [0.2, 0.5, 0.3], [0, 0, 0]])
START = np.array([0.5, 0.5, 0])


def unknown_ferry(discount=0.9, horizon=None):
    return dataclasses.replace(cases.ferry(discount), unknown=True, horizon=horizon)


def ferry_with(stays, discount=0.9):
    """`stays` are the chances that sailing fails at the quay and on deck."""
    p = cases.ferry().to_dense()
    p[0, 1, :2], p[1, 1, 1:] = (stays[0], 1 - stays[0]), (stays[1], 1 - stays[1])
    return jb.MDP.from_dense(
        p, discount, axes="state action next_state", states=cases.ferry().states, actions=cases.ferry().actions
    )


@functools.cache
def foggy_ferry(kind="occupying", discount=0.9, horizon=None, expert=None):
    """A posterior of 4 chains, each draw's world and reward, and how that is paid."""
    rng, is_inferred, count = np.random.default_rng(5), isinstance(discount, str), 120
    mdp, stays = unknown_ferry(0.9 if is_inferred else discount, horizon), rng.uniform(0.02, 0.98, (count, 2))
    discounts = rng.uniform(0.3, 0.9, count) if is_inferred else np.full(count, discount)
    worlds = [ferry_with(*row) for row in zip(stays, discounts, strict=True)]
    # Rewards go with the probabilities, so that the mean world misleads.
    weights = rng.normal(size=(count, 3)) + np.outer(stays[:, 1] - 0.5, [3, -6, 2])
    weights = -np.abs(weights) if discount == 1 else weights
    reward, rewards = None, list(weights)
    if kind == "moves":
        on_moves = rng.normal(size=(3, 3, 3, 3))
        reward = jb.Features(np.full((3, 3, 3), 99.0), by_transition=on_moves[mdp.transitions[:3]])
        rewards = [(world.to_dense() * (on_moves @ w)).sum(axis=2) for world, w in zip(worlds, weights, strict=True)]
    demos = jb.simulate(jax.random.key(0), cases.ferry().with_horizon(horizon), POLICY, episodes=3, steps=2)
    on = "arrival" if kind == "arrival" else "occupying"
    problem = jb.Problem(mdp, demos, prior="normal:0,1", expert=expert, reward=reward, reward_on=on, discount=discount)
    draws = np.column_stack([weights, *[discounts] * is_inferred, stays]).reshape(4, count // 4, -1)
    return posterior_of(problem, draws), worlds, rewards, on


def values(policies, worlds, rewards, on):
    """[policies, draws], from the start."""
    r, final = map(np.stack, zip(*map(cases.pair_rewards, worlds, rewards, itertools.repeat(on)), strict=True))
    moves, tables = np.array([world.discount * world.to_dense() for world in worlds]), np.array(policies)
    system = np.eye(3) - np.einsum("psa,dsat->pdst", tables, moves)
    return np.linalg.solve(system, (np.einsum("psa,dsa->pds", tables, r) + final)[..., None])[..., 0] @ START


def regrets(policies, worlds, rewards, on):
    ending = [one for one in cases.deterministic_policies(worlds[0]) if worlds[0].discount < 1 or one[:2, 1].all()]
    return values(ending, worlds, rewards, on).max(axis=0) - values(policies, worlds, rewards, on)


CASES = [("occupying", 0.9), ("arrival", "uniform:0,1"), ("moves", 0.9), ("occupying", 1.0)]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "discount"), CASES)
def test_regret_is_measured_in_each_draws_world(kind, discount):
    posterior, *drawn = foggy_ferry(kind, discount)
    assert jb.regret(posterior, POLICY).ravel() == pytest.approx(regrets([POLICY], *drawn)[0], rel=1e-7)


def test_regret_with_a_horizon():
    posterior, worlds, rewards, _ = foggy_ferry(horizon=2)
    expected = []
    for world, reward in zip(worlds, rewards, strict=True):
        best = ours = reward
        for _ in range(2):
            best = reward + 0.9 * np.append(np.where(world.legal, world.to_dense() @ best, -np.inf)[:2].max(axis=1), 0)
            ours = reward + 0.9 * (POLICY * (world.to_dense() @ ours)).sum(axis=1)
        expected.append((best - ours) @ START)
    assert jb.regret(posterior, POLICY).ravel() == pytest.approx(expected)


@pytest.mark.slow
def test_no_policy_on_a_grid_beats_the_mean_or_the_cvar_policy():
    posterior, *drawn = foggy_ferry("moves")
    deck = [(i, j, 10 - i - j) for i in range(11) for j in range(11 - i)]
    grid = np.array([[(i, 10 - i, 0), row, (0, 0, 0)] for i in range(11) for row in deck]) / 10
    table = regrets([jb.mean_policy(posterior), jb.cvar_policy(posterior, level=0.9), *grid], *drawn)
    means, cvars = table.mean(axis=1), np.sort(table[:, :60])[:, -6:].mean(axis=1)
    assert means[0] <= means.min() * (1 + 1e-6)
    # The search's last smoothing is 0.0003 of the mean regret.
    assert cvars[1] <= cvars.min() * (1 + 1e-3)


def test_a_rare_long_wait_outweighs_the_mean_world():
    # Waiting at the quay costs 10. Sailing costs 5.9 on the mean deck, and 14.7 on average over the two decks.
    # There are more draws than the search sees.
    draws = np.tile([[-1, -3, 0, 0, 0.01], [-1, -3, 0, 0, 0.99]], (2, 150, 1))
    posterior, reward = posterior_of(foggy_ferry()[0].problem, draws), draws[0, 0, :3]
    assert jb.solve(ferry_with((0, 0.5)), reward).policy[0] == 1
    assert jb.mean_policy(posterior, start="quay")[0] == pytest.approx([1, 0, 0])


@pytest.mark.slow
def test_at_discount_1_the_policies_end():
    posterior, *drawn = foggy_ferry(discount=1.0)
    for policy in jb.mean_policy(posterior), jb.cvar_policy(posterior, level=0.9):
        assert regrets([policy], *drawn).max() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("expert", [jb.Boltzmann(2.0), jb.MaxEnt(2.0)])
def test_choices_are_made_in_each_draws_world(expert):
    posterior, worlds, rewards, _ = foggy_ferry(expert=expert)
    choices = np.array([expert_choices(*row, 2.0, soft=expert.soft) for row in zip(worlds, rewards, strict=True)])
    information = (entr(choices.mean(axis=0)).sum(axis=1) - entr(choices).sum(axis=2).mean(axis=0)) / np.log(2)
    assert jb.information_scores(posterior)[:2] == pytest.approx(information)


@pytest.mark.parametrize(
    "case", [("moves", 0.9), ("arrival", "uniform:0,1"), ("occupying", 0.9, 2), ("occupying", 0.9999)]
)
def test_the_rough_optimum_compiles_nothing_and_agrees(case):
    posterior = foggy_ferry(*case)[0]
    with cases.compilations() as compiled:
        scenarios = Scenarios.of(posterior)
        rough = scenarios.rough_optimum(posterior.flat_draws[:5], 1e-9)
    assert not compiled
    for theta, q in zip(posterior.flat_draws, rough, strict=False):
        world = ferry_with(theta[-2:], theta[3] if len(theta) == 6 else case[1]).with_horizon(
            scenarios.mdp.rolled.horizon
        )
        reward = foggy_ferry(*case)[2][np.argmax(posterior.flat_draws[:, 0] == theta[0])]
        exact = jb.solve(world, reward, reward_on=foggy_ferry(*case)[3]).q
        assert scenarios.mdp.by_step(q) == pytest.approx(exact, rel=1e-7, abs=1e-7)


def test_another_world_has_its_own_probabilities():
    posterior, _, rewards, _ = foggy_ferry()
    expected = enumerated_regrets(cases.ferry(), rewards[:8], POLICY)
    assert jb.regret(posterior, POLICY, mdp=cases.ferry()).ravel()[:8] == pytest.approx(expected)
    with pytest.raises(jb.InputError, match="other world's probabilities are unknown"):
        jb.mean_policy(posterior, mdp=unknown_ferry())

    posterior, worlds, rewards, _ = foggy_ferry("moves")
    expected = enumerated_regrets(worlds[3], rewards[3:4], POLICY)
    assert jb.regret(posterior, POLICY, mdp=worlds[3])[0, 3] == pytest.approx(expected[0])
    shortcut = cases.ferry().to_dense()
    shortcut[0, 1] = 0, 0, 1
    other = jb.MDP.from_dense(
        shortcut, 0.9, axes="state action next_state", states=worlds[0].states, actions=worlds[0].actions
    )
    with pytest.raises(jb.InputError, match="'sail' at state 'quay' does not lead to 'shore'"):
        jb.mean_policy(posterior, mdp=other)


@pytest.mark.parametrize("are_true", [False, True])
def test_the_expert_acts_on_beliefs_and_regret_follows_the_world(are_true):
    def believed(stay):
        return jnp.array([1, stay[0], 1 - stay[0], 1, stay[0], 1 - stay[0], 1])

    with jax.enable_x64(True):
        beliefs = jb.Beliefs(believed, {"stay": "uniform:0,1"}, are_true=are_true)
    problem = jb.Problem(cases.ferry(), foggy_ferry()[0].problem.demos, beliefs=beliefs)
    draws = foggy_ferry()[0].draws[:2, :10, :4]
    posterior, rows = posterior_of(problem, draws), draws.reshape(-1, 4)
    worlds = [ferry_with(row[[3, 3]]) for row in rows]
    choices = [expert_choices(world, row[:3], 1.0) for world, row in zip(worlds, rows, strict=True)]
    assert jb.predictive_policy(posterior)[:2] == pytest.approx(np.mean(choices, axis=0))
    expected = regrets([POLICY], worlds if are_true else [cases.ferry()] * len(rows), rows[:, :3], "occupying")
    assert jb.regret(posterior, POLICY).ravel() == pytest.approx(expected[0])


def test_nothing_takes_the_placeholders_for_probabilities():
    mdp, key, reward, demos = unknown_ferry(), jax.random.key(0), np.arange(3.0), cases.ferry_problem().demos
    for use in (
        lambda: jb.solve(mdp, reward),
        lambda: jb.solve(mdp.with_horizon(2), reward),
        lambda: jb.occupancy(mdp, POLICY, START),
        lambda: jb.simulate(key, mdp, POLICY, episodes=1, steps=1),
        lambda: jb.tutor_policy(mdp, reward),
        lambda: jb.q_learning(key, mdp, reward),
        lambda: jb.zero_one_loss(mdp, reward, demos),
        lambda: jb.true_regret(mdp, reward, POLICY),
        lambda: jb.solve_tasks(jb.Tasks.of(mdp), reward, jb.Boltzmann()),
    ):
        with pytest.raises(jb.InputError, match="probabilities are unknown"):
            use()
