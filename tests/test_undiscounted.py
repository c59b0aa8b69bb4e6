"""Discount 1, and worlds without cycles."""

import dataclasses
import itertools

import cases
import jax
import numpy as np
import pandas as pd
import posteriors
import pytest

import jbirl as jb
from jbirl.fast.ending import SweptFirst


def world(rows, discount=1.0):
    """From rows of "state action next_state [probability]"."""
    cells = [(*row.split(), 1)[:4] for row in rows]
    return jb.read_mdp(pd.DataFrame(cells, columns=["state", "action", "next_state", "probability"]), discount)


def swept(mdp, reward, alpha=None, sweeps=3000):
    """Values and Q by plain sweeps, which are right unless a cycle pays exactly 0."""
    (r, final), p = (reward, 0) if reward.ndim == 3 else cases.pair_rewards(mdp, reward), mdp.to_dense()
    values = np.where(mdp.terminal, final, 0)
    for _ in range(sweeps):
        q = np.where(mdp.legal, r + mdp.discount * np.einsum("sat,...t->...sa", p, values), -np.inf)
        best = q.max(-1) if alpha is None else np.logaddexp.reduce(alpha * q, axis=-1) / alpha
        values = np.where(mdp.terminal, final, best)
    return values, q


def uneven_dag(discount):
    """Levels of different widths, and one pair with more successors than fit in a row."""
    rng, p = np.random.default_rng(0), np.zeros((40, 3, 40))
    for state, action in itertools.product(range(36), range(3)):
        if action == state % 3 or rng.random() < 0.6:
            count = 35 if state == 0 else 2
            p[state, action, rng.choice(np.arange(state + 1, 40), count, replace=False)] = rng.dirichlet(np.ones(count))
    return jb.MDP.from_dense(p, discount)


def slopes(function, at, step=1e-6):
    return np.array([(function(at + step * one) - function(at - step * one)) / (2 * step) for one in np.eye(len(at))])


@pytest.mark.parametrize("alpha", [None, 2.0])
def test_a_world_without_cycles_takes_one_pass(alpha):
    reward = np.random.default_rng(1).normal(size=40)
    for discount in (0.5, 1.0):
        solution = jb.solve(uneven_dag(discount), reward, alpha=alpha)
        values, q = swept(uneven_dag(discount), reward, alpha, 41)
        assert solution.iterations == 1
        assert solution.converged
        np.testing.assert_allclose(solution.values, values, atol=1e-12)
        np.testing.assert_allclose(solution.q, q, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("mdp", "expert"), [(uneven_dag(1.0), jb.MaxEnt(2.0)), (cases.ferry(1.0), jb.Boltzmann(2.0))])
def test_the_gradient_matches_finite_differences(mdp, expert):
    problem = jb.Problem(mdp, jb.Demonstrations.from_counts(mdp, 2 * mdp.legal), expert=expert)
    theta = -1 - np.random.default_rng(2).random(mdp.n_states)
    with jax.enable_x64(True):
        gradient = jax.grad(problem.log_likelihood)(theta)
    np.testing.assert_allclose(gradient, slopes(problem.log_likelihood, theta), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [None, 2.0])
def test_values_are_those_of_plain_sweeps_or_infinite_where_those_diverge(alpha):
    # Even chances, so that episodes are short enough for sweeps.
    mdp = jb.MDP.from_dense((cases.random_mdp(3, states=6, actions=5).to_dense() > 0) / 2, 1.0)
    rewards = np.random.default_rng(0).normal(-0.8, 1, size=(64, *mdp.legal.shape))
    with jax.enable_x64(True):
        solutions = jax.vmap(lambda reward: jb.solve(mdp, reward, alpha=alpha))(rewards)
    assert solutions.converged.all()
    assert 3 < np.isinf(solutions.values).any(axis=1).sum() < 60
    values = np.array([swept(mdp, rewards, alpha, sweeps)[0] for sweeps in (2000, 2500, 3000)])
    # Rises shrink geometrically towards a finite value, and are steady towards an infinite one.
    earlier, later = np.diff(values, axis=0)
    ratio = later / np.maximum(earlier, 1e-6)
    expected = np.where(ratio > 0.999, np.inf, values[-1] + later * ratio / np.maximum(1 - ratio, 1e-3))
    np.testing.assert_allclose(solutions.values, expected, atol=1e-5)


LOOP = "a stay a", "a on b", "b back a", "b leave end"


@pytest.mark.slow
def test_a_cycle_that_pays_exactly_nothing_is_left_or_under_maxent_is_infinite():
    mdp = world(LOOP)
    reward = np.array([[0, 0.1, 0, 0], [0, 0, -0.1, -3], [0, 0, 0, 0]])
    solution = jb.solve(mdp, reward)
    np.testing.assert_allclose(solution.values, [-2.9, -3, 0])
    assert [mdp.actions[action] for action in solution.policy[:2]] == ["on", "leave"]
    assert not jb.solve(mdp, 0 * reward).values.any()
    with jax.enable_x64(True):
        slope = jax.grad(lambda reward: jb.solve(mdp, reward).values[0])(reward)
    np.testing.assert_allclose(slope, [[0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]], atol=1e-12)
    reward[0, 0] = -np.inf
    with pytest.raises(jb.InputError, match=r"cycle 'a' \(action 'on'\) -> 'b' \(action 'back'\) -> 'a' pays"):
        jb.solve(mdp, reward, alpha=1.0)
    reward[1, 2] = -0.1 - 1e-6
    assert jb.solve(mdp, reward, alpha=1.0).values[1] == pytest.approx(-3 - np.log(-np.expm1(-1e-6)))
    reward[1, 2] = -0.1 + 1e-9
    with pytest.raises(jb.InputError, match="cycle 'a'"):
        jb.solve(mdp, reward)


def test_a_policy_that_may_not_end_is_worth_minus_infinity():
    mdp, reward = world(LOOP), np.array([-1.0, -2, 5])
    np.testing.assert_allclose(jb.policy_evaluation(mdp, reward, [0, 3, 0]).values, [-np.inf, 3, 5])
    np.testing.assert_allclose(jb.occupancy(mdp, [0, 3, 0], [0, 1, 0]), [0, 1, 1])
    with pytest.raises(jb.InputError, match="from state 'a' this policy is not sure"):
        jb.occupancy(mdp, [0, 3, 0], [1, 0, 0])


PIT = "top walk end", "top leap pit 0.01", "top leap end 0.99", "pit wait pit", "far wait far", "far walk top"


def test_only_a_lapse_risks_a_state_with_no_sure_end():
    mdp = world(PIT)
    theta = np.array([{"top": -1.0, "end": 2, "pit": 7, "far": -1}[state] for state in mdp.states])
    values = dict(zip(mdp.states, jb.solve(mdp, theta).values, strict=True))
    assert values == pytest.approx({"top": 1, "end": 2, "pit": -np.inf, "far": 0})
    demos = jb.Demonstrations.from_episodes(mdp, [[("top", "leap")], [("top", "walk")]])
    with pytest.raises(jb.InputError, match="only a lapse takes action 'leap' at state 'top'"):
        jb.Problem(mdp, demos)
    expert = jb.Boltzmann(lapse=0.2)
    np.testing.assert_allclose(expert.policy(mdp, theta)[0], [0.9, 0.1, 0])
    # The cycle at `far` pays, but the data cannot reach it.
    assert jb.Problem(mdp, demos, expert=expert).log_likelihood(np.abs(theta)) == pytest.approx(np.log(0.09))
    further = demos + jb.Demonstrations.from_episodes(mdp, [[("far", "walk")]])
    assert jb.Problem(mdp, further, expert=expert).log_likelihood(np.abs(theta)) == -np.inf
    with pytest.raises(jb.InputError, match="no decision at state 'pit'"):
        jb.Demonstrations.from_episodes(mdp, [[("pit", "wait")]])


@pytest.mark.slow
def test_analyses_leave_out_what_is_infinite():
    mdp = world([*PIT, "top stroll top 0.5", "top stroll end 0.5"])
    demos = jb.Demonstrations.from_episodes(mdp, [[("top", "leap")], [("top", "walk")]])
    draws = np.random.default_rng(0).normal(size=(4, 50, 4))
    draws[..., mdp.states.index("top")] = -1
    posterior = posteriors.posterior_of(jb.Problem(mdp, demos, expert=jb.Boltzmann(lapse=0.3)), draws)
    # Strolling costs half a step more than walking.
    bits = np.log2([0.1, 0.1 + 0.7 / (1 + np.exp(-0.5))]).mean()
    assert jb.evaluate(posterior, demos)["model_bits"] == pytest.approx(bits)
    assert jb.check_fit(posterior).model_bits == pytest.approx(bits)
    assert set(jb.best_queries(posterior)) == {"top", "far"}
    strolling = jb.mean_policy(posterior)
    strolling[0] = np.array(mdp.actions) == "stroll"
    np.testing.assert_allclose(jb.regret(posterior, strolling, start="top"), 1)
    assert mdp.actions[jb.cvar_policy(posterior, start="top")[0].argmax()] == "walk"
    with pytest.raises(jb.InputError, match="from state 'far', so the regret from there is infinite"):
        jb.assess_risk(posterior, strolling)


def loop_problem(prior):
    """Values are finite where staying costs: V = log(1 + e^(θ + V)), so P(stay) = e^θ."""
    mdp = world(["a stay a", "a leave end"])
    demos = jb.Demonstrations.from_counts(mdp, [[6, 3], [0, 0]])
    features = jb.Features([[[1], [0]], [[0], [0]]], ["staying"])
    return jb.Problem(mdp, demos, reward=features, prior=prior, expert=jb.MaxEnt())


@pytest.mark.slow
@pytest.mark.long
def test_chains_and_estimates_start_where_values_are_finite():
    problem, grid = loop_problem("normal:1,1"), np.linspace(-6, 0, 6001)[:-1]
    weights = np.exp(6 * grid - (grid - 1) ** 2 / 2) * (1 - np.exp(grid)) ** 3
    mean = np.average(grid, weights=weights)
    posterior = jb.sample(jax.random.key(0), problem, ess=4000, progress=False)
    cases.assert_agrees(posterior, [mean], [np.average((grid - mean) ** 2, weights=weights) ** 0.5], 0.0)
    assert jb.maximum_likelihood(problem).theta[0] == pytest.approx(np.log(6 / 9), abs=1e-5)
    with pytest.raises(jb.InputError, match=r"only 0 of .* lower 'staying' to about -"):
        jb.map_estimate(loop_problem("normal:6,1"))


def test_discount_1_needs_a_way_to_end():
    with pytest.raises(jb.InputError, match="no way to end: the world of state '0' has no terminal state"):
        jb.solve(dataclasses.replace(jb.grid_world(3), discount=1.0), np.zeros(9))


@pytest.mark.slow
@pytest.mark.parametrize("successors", [1, 2])
def test_sweeping_first_changes_no_likelihood(successors):
    """Whole rewards make ties and cycles that pay 0, and some that pay more."""
    mdp = dataclasses.replace(cases.random_mdp(3, states=7, successors=successors, terminal=2), discount=1.0)
    problem = jb.Problem(mdp, jb.Demonstrations.from_counts(mdp, 1 * (mdp.safe & mdp.deciding[:, None])))
    rewards = np.random.default_rng(0).choice([-2.0, -1, -0.37, 0, 0, 0.5], (7, 200))
    assert isinstance(problem.likelihood.kernel.solver, SweptFirst)
    with jax.enable_x64(True):
        fast, plain = (
            jax.jit(lambda one: one(jax.numpy.asarray(rewards))[0])(one)
            for one in (problem.likelihood, problem.plain_likelihood)
        )
    assert 20 < np.isfinite(plain).sum() < 200
    np.testing.assert_allclose(fast, plain, rtol=1e-10)
