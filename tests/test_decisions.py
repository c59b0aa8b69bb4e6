import cases
import numpy as np
import pytest
from posteriors import KINDS, enumerated_regrets, posterior_of, uncertain_ferry
from scipy.optimize import linprog

import jbirl as jb


def regret_table(mdp, rewards, on="occupying", start=(0.5, 0.5, 0)):
    """The regret [policy, draw] of every deterministic policy."""
    policies = cases.deterministic_policies(mdp)
    values = np.array([[cases.exact_values(mdp, r, policy, on) @ start for r in rewards] for policy in policies])
    return values.max(axis=0) - values


def objective(regrets, tail, weight=0.0):
    return weight * regrets.mean() + (1 - weight) * np.sort(regrets)[-tail:].mean()


def best_mixture(table, tail, weight=0.0):
    """The lowest objective of any lottery over deterministic policies, which is that of any policy."""
    policies, draws = table.shape
    cost = np.concatenate([weight * table.mean(axis=1), [1 - weight], np.full(draws, (1 - weight) / tail)])
    bounds = np.hstack([table.T, -np.ones((draws, 1)), -np.eye(draws)])
    return linprog(cost, bounds, np.zeros(draws), [np.arange(len(cost)) < policies], [1]).fun


def shuffled_ferry(discount=0.9):
    """The ferry with its states and actions in another order, and the old position of each."""
    mdp, states, actions = cases.ferry(), [2, 0, 1], [1, 2, 0]
    other = jb.MDP.from_dense(
        mdp.to_dense()[np.ix_(states, actions, states)],
        discount,
        axes="state action next_state",
        states=[mdp.states[state] for state in states],
        actions=[mdp.actions[action] for action in actions],
    )
    return other, np.ix_(states, actions)


@pytest.mark.parametrize("kind", KINDS)
def test_mean_policy_and_optimal_actions_match_enumeration(kind):
    posterior, rewards, on = uncertain_ferry(kind)
    mdp = posterior.problem.mdp
    policies, table = np.array(list(cases.deterministic_policies(mdp))), regret_table(mdp, rewards, on)
    assert np.array_equal(jb.mean_policy(posterior), policies[table.mean(axis=1).argmin()])
    assert jb.optimal_action_probabilities(posterior) == pytest.approx(policies[table.argmin(axis=0)].mean(axis=0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("level", "tail"), [(0.96, 6), (0.4, 90)])
def test_cvar_policy_matches_the_best_mixture(kind, level, tail):
    posterior, rewards, on = uncertain_ferry(kind)
    mdp, tuning = posterior.problem.mdp, rewards[:150]
    regrets = enumerated_regrets(mdp, tuning, jb.cvar_policy(posterior, level=level), on)
    assert objective(regrets, tail) == pytest.approx(best_mixture(regret_table(mdp, tuning, on), tail), rel=1e-6)


def test_frontier_trades_the_mean_for_the_tail():
    posterior, rewards, _ = uncertain_ferry("pairs")
    mdp, start = cases.ferry(), (1, 0, 0)
    table = regret_table(mdp, rewards[:150], start=start)
    frontier = jb.cvar_frontier(posterior, level=0.9, start="quay")
    for weight, policy, risk in frontier:
        regrets = enumerated_regrets(mdp, rewards, policy, start=start)
        assert objective(regrets[:150], 15, weight) == pytest.approx(best_mixture(table, 15, weight), rel=1e-6)
        assert risk.regret_cvar == pytest.approx(objective(regrets[150:], 15))
    assert not np.allclose(frontier[0].policy, frontier[-1].policy)


@pytest.mark.parametrize("start", ["deck", "shore"])
def test_unreached_states_get_the_mean_rewards_action(start):
    # The shore is so good that the deck never returns to the quay.
    draws = np.random.default_rng(0).normal([-1, 0.9, 10], 0.2, (4, 75, 3))
    policy = jb.cvar_policy(posterior_of(cases.ferry_problem(), draws), start=start)
    assert policy[1, 2] == 0
    assert policy[0].tolist() == [0, 1, 0]
    assert policy.sum(axis=1) == pytest.approx([1, 1, 0])


@pytest.mark.parametrize("kind", ["occupying", "pairs", "function"])
def test_another_world_is_matched_by_label(kind):
    posterior, (other, order) = uncertain_ferry(kind)[0], shuffled_ferry()
    for decide in (jb.mean_policy, jb.cvar_policy, jb.optimal_action_probabilities):
        assert decide(posterior, mdp=other) == pytest.approx(decide(posterior)[order], abs=1e-6)


def test_another_world_with_its_own_states_and_features():
    posterior = uncertain_ferry("pairs")[0]
    other = jb.MDP.from_dense(
        cases.ferry().to_dense(), 0.9, axes="state action next_state", states="xyz", actions="abc"
    )
    values = np.random.default_rng(2).normal(size=(3, 3, 3))
    world = {"mdp": other, "features": jb.Features(values[..., ::-1], ["view", "time", "fuel"])}
    table = regret_table(other, np.einsum("sak,nk->nsa", values, posterior.flat_draws))
    risk = jb.assess_risk(posterior, jb.mean_policy(posterior, **world), **world)
    assert risk.mean_regret == pytest.approx(table.mean(axis=1).min())


def test_worlds_that_do_not_match_are_refused():
    states, pairs, ferry = uncertain_ferry("occupying")[0], uncertain_ferry("pairs")[0], cases.ferry()
    renamed = jb.MDP.from_dense(ferry.to_dense(), 0.9, axes="state action next_state", states=["quay", "deck", "reef"])
    freer = jb.MDP.from_dense(np.full((3, 3, 3), 1 / 3), 0.9, states=ferry.states, actions=ferry.actions)
    names = ["fuel", "time", "view"]
    for posterior, mdp, features, cause in [
        (states, renamed, None, "state 'reef' of the other world"),
        (pairs, freer, None, "action 'return' at state 'quay' .* own features"),
        (states, None, jb.Features(np.eye(3)), "not fitted with features"),
        (pairs, None, jb.Features(np.eye(3), names), "must be on state-action pairs"),
        (pairs, None, jb.Features(np.ones((3, 3, 2)), names[:2]), "lack 'view'"),
        (pairs, None, jb.Features(np.ones((3, 3, 4)), [*names, "wind"]), "unknown feature 'wind'"),
        (pairs, None, jb.Features(np.ones((4, 3, 3)), names), "must have the shape"),
    ]:
        with pytest.raises(jb.InputError, match=cause):
            jb.mean_policy(posterior, mdp=mdp, features=features)


def test_bad_levels_and_weights_are_refused():
    with pytest.raises(jb.InputError, match="level must be"):
        jb.cvar_policy(cases.ferry_posterior(), level=95)
    with pytest.raises(jb.InputError, match="from 0 to 1"):
        jb.cvar_frontier(cases.ferry_posterior(), mean_weights=[2])
