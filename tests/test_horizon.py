"""A horizon, against the same world unrolled by hand."""

import functools
import pickle

import cases
import jax
import numpy as np
import pandas as pd
import posteriors
import pytest

import jbirl as jb

HORIZON = 3
EPISODES = [[("quay", "sail"), ("deck", "wait"), ("deck", "sail")], [("deck", "return"), ("quay", "wait")]] * 4
THETA = np.array([-0.4, 0.3, 1.1])


def by_hand(discount):
    p = np.kron(np.eye(HORIZON + 1, k=1)[:, None], cases.ferry().to_dense())
    states = [f"{state}@{step}" for step in range(HORIZON + 1) for state in cases.ferry().states]
    return jb.MDP.from_dense(p, discount, states=states, actions=cases.ferry().actions)


@functools.cache
def problems(discount=1.0, **options):
    timed, plain = cases.ferry(discount).with_horizon(HORIZON), by_hand(discount)
    episodes = [[(f"{state}@{step}", action) for step, (state, action) in enumerate(one)] for one in EPISODES]
    features = jb.Features(np.tile(np.eye(3), (HORIZON + 1, 1)), timed.states)
    return (
        jb.Problem(timed, jb.Demonstrations.from_episodes(timed, EPISODES), **options),
        jb.Problem(
            plain, jb.Demonstrations.from_episodes(plain, episodes), reward=features, prior="normal:0,1", **options
        ),
    )


def read(text, mdp):
    header, *rows = (row.split(",") for row in text.split(" / "))
    return jb.read_demonstrations(pd.DataFrame(rows, columns=header), mdp)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("discount", "expert", "on"), [(1.0, jb.Boltzmann(2.0), "occupying"), (0.8, jb.MaxEnt(2.0, 0.1), "arrival")]
)
def test_the_likelihood_and_its_gradient_are_those_of_the_world_unrolled_by_hand(discount, expert, on):
    with jax.enable_x64(True):
        timed, plain = (
            jax.value_and_grad(problem.log_likelihood)(THETA)
            for problem in problems(discount, expert=expert, reward_on=on)
        )
    np.testing.assert_allclose(np.hstack(timed), np.hstack(plain), rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("discount", [1.0, "uniform:0.5,1"])
def test_the_analyses_are_those_of_the_world_unrolled_by_hand(discount):
    draws = np.random.default_rng(0).normal(size=(4, 50, 3))
    pair = problems()
    if discount != 1:
        draws = np.dstack([draws, np.linspace(0.5, 0.99, 200).reshape(4, 50)])
        pair = [jb.Problem(one.mdp, one.demos, reward=one.reward, prior=one.prior, discount=discount) for one in pair]
    timed, plain = (posteriors.posterior_of(problem, draws) for problem in pair)
    for choose in (jb.mean_policy, jb.cvar_policy) if discount == 1 else (jb.mean_policy,):
        ours, theirs = choose(timed, start="deck"), choose(plain, start="deck@0")
        assert ours.shape == (HORIZON, 3, 3)
        regrets = jb.regret(timed, ours, start="deck"), jb.regret(plain, theirs, start="deck@0")
        np.testing.assert_allclose(*regrets, atol=1e-5)
    assert jb.evaluate(timed, pair[0].demos) == pytest.approx(jb.evaluate(plain, pair[1].demos))
    assert jb.check_fit(timed).model_bits == pytest.approx(jb.check_fit(plain).model_bits)
    queries = {f"{state}@{step}": bits for (state, step), bits in jb.best_queries(timed).items()}
    assert queries == pytest.approx(jb.best_queries(plain))
    terms = [jb.to_arviz(one)["log_likelihood"]["action"].values for one in (timed, plain)]
    np.testing.assert_allclose(*terms)


def test_runs_with_and_without_a_horizon_are_compared_on_the_same_decisions():
    draws = THETA + 1e-4 * np.random.default_rng(0).normal(size=(4, 50, 3))
    pair = problems()[0], jb.Problem(cases.ferry(), problems()[0].demos)
    table = jb.compare([posteriors.posterior_of(problem, draws) for problem in pair]).table.sort_values("run")
    np.testing.assert_allclose(table["elpd"], [problem.log_likelihood(THETA) for problem in pair], atol=1e-3)


def test_solve_gives_a_row_for_each_step_and_simulate_follows_it():
    mdp = cases.ferry(1.0).with_horizon(2)
    solution = jb.solve(mdp, [3.0, 0, 1])
    np.testing.assert_allclose(solution.values, [[9, 6, 1], [6, 3, 1]])
    table = jb.values_table(mdp, solution)
    assert table.iloc[4].to_dict() == {"state": "deck", "value": 3, "action": "return", "step": 1}
    demos = jb.simulate(jax.random.key(0), mdp, [[0, 2, -1], [1, 0, -1]], episodes=2, steps=9, start="deck")
    assert jb.demonstrations_table(demos)["action"].tolist() == ["return", "sail"] * 2


def test_a_horizon_does_not_multiply_the_transitions():
    mdp = cases.ferry(1.0).with_horizon(1000)
    problem = pickle.loads(pickle.dumps(jb.Problem(mdp, jb.Demonstrations.from_episodes(mdp, EPISODES))))
    sizes = [
        sum(x.size for x in jax.tree.leaves(one.moves)) for one in (problem.likelihood.kernel, cases.ferry().kernel)
    ]
    assert sizes[0] == sizes[1]
    assert "transitions" not in vars(problem.mdp.unrolled)


def test_times_count_from_the_smallest_step_or_are_places_in_episodes():
    mdp = cases.ferry().with_horizon(2)
    assert read("episode,step,state,action / a,8,quay,wait / b,7,quay,wait", mdp).table.time.tolist() == [1, 0]
    assert read("episode,state,action / a,quay,wait / b,quay,wait / a,quay,wait", mdp).table.time.tolist() == [0, 1, 0]
    for text, cause in (
        ("step,state,action / 1,quay,wait / 3,deck,wait", "row 2: the decision at state 'deck' is past the horizon"),
        ("step,state,action / 1,quay,wait / 1.5,deck,wait", "row 2: with a horizon, steps must be whole"),
        ("state,action,count / quay,wait,2", "needs its time"),
    ):
        with pytest.raises(jb.InputError, match=cause):
            read(text, mdp)
    with pytest.raises(jb.InputError, match="without a horizon"):
        jb.Problem(mdp, read("state,action / quay,wait", cases.ferry()))
