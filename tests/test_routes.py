"""The linear path against plain sweeps, the general path and dense algebra."""

import dataclasses
import os
import pickle
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import posteriors
import pytest
import towns
from scipy.special import softmax

import jbirl as jb
import jbirl.mdp.mdp
from jbirl.fast.routes import elimination
from jbirl.fast.routes.likelihood import likelihood as route_likelihood
from jbirl.fast.routes.network import Factorisation, Network
from jbirl.fast.routes.optimum import RouteOptimum
from jbirl.fast.surrogate import PolynomialLikelihood
from jbirl.paths import targets_of

STREETS = towns.streets()
GOALS = "c0_0", "c1_1", "c2_1"
THETA = np.array([-1.2, -0.4])
DEAD_END = pd.DataFrame({"state": ["c0_2"], "next_state": "yard", "length": 1.5, "toll": 0.0})


def study(kind, edges=STREETS):
    """The transitions and the features of a town whose trips end by a `stop` action, at a `goal`, or at either."""
    features = edges.assign(action=edges["next_state"]).drop(columns="next_state")
    stops = [(goal, goal, "stop", "arrived", 1.0) for goal in GOALS] + [(GOALS[0], "c0_1", "stop", "arrived", 1.0)]
    ends = [(goal, goal, None, None, None) for goal in GOALS]
    own = {"stop": stops, "goal": ends, "mixed": [stops[0], ends[1], ends[2], (GOALS[2], "c0_0", "c0_1", "c2_2", 1.0)]}
    stopping = pd.DataFrame({"state": [*GOALS, "c0_1"], "action": "stop", "length": 0.0, "toll": 1.0})
    transitions = pd.concat([towns.as_moves(edges), pd.DataFrame(own[kind], columns=towns.MOVES)])
    return transitions, features if kind == "goal" else pd.concat([features, stopping])


def problem_and_answer(kind, edges=STREETS, **expert):
    transitions, features = study(kind, edges)
    worlds = {goal: towns.world_of(transitions, goal) for goal in GOALS}
    demos, tasks = towns.walks(worlds, 3), jb.read_mdp(transitions, 1)
    reward, table = jb.read_features(features, tasks), features.set_index(["state", "action"])[["length", "toll"]]

    def answer(theta):
        paid = (table @ theta).to_dict()
        policies = {
            goal: towns.log_policy(world, lambda s, a, _: paid[s, a], lambda _: 0.0, 1, soft=True, sweeps=3000)[0]
            for goal, world in worlds.items()
        }
        return towns.total(demos, policies)

    model = {"reward": reward, "prior": "normal:0,2", "expert": jb.MaxEnt(**expert)}
    return jb.Problem(tasks, jb.read_demonstrations(demos, tasks), **model), answer


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stop", "goal", "mixed"])
@pytest.mark.parametrize("edges", [STREETS, pd.concat([STREETS, DEAD_END])], ids=["streets", "dead end"])
def test_the_linear_path_is_exact(kind, edges):
    problem, answer = problem_and_answer(kind, edges)
    assert route_likelihood(problem)
    # At the second, z underflows.
    for theta in (THETA, 400 * THETA):
        assert problem.log_likelihood(theta) == pytest.approx(answer(theta), rel=1e-10)
        with jax.enable_x64(True):
            np.testing.assert_allclose(
                jax.grad(problem.log_likelihood)(theta), towns.slope(problem.log_likelihood, theta), rtol=1e-5
            )
    assert problem.log_likelihood(0 * THETA) == -np.inf


def test_a_cycle_through_the_goal_may_pay():
    transitions = pd.DataFrame({"state": list("aagb"), "next_state": list("gbag")})
    mdp = jb.read_mdp(transitions, 1)
    demos = jb.read_demonstrations(pd.DataFrame({"state": ["a"], "action": ["g"]}), mdp, goal="last")
    problem = jb.Problem(mdp, demos, expert=jb.MaxEnt())
    for size in (2.0, 900.0):
        assert problem.log_likelihood(np.full(3, size)) == pytest.approx(-np.logaddexp(0, size))


@pytest.mark.slow
def test_lapses_alpha_and_second_derivatives_agree_with_the_general_path():
    problem, _ = problem_and_answer("stop", alpha="uniform:0.5,2", lapse="uniform:0,0.5")
    theta = np.array([*THETA, 1.3, 0.1])
    with jax.enable_x64(True):
        general = jax.jit(jax.value_and_grad(problem.in_one_world.log_likelihood))
        value, gradient = jax.value_and_grad(problem.log_likelihood)(theta)
        np.testing.assert_allclose(value, general(theta)[0], rtol=1e-10)
        np.testing.assert_allclose(gradient, general(theta)[1], rtol=1e-8)
        curvature = towns.slope(lambda at: np.asarray(general(at)[1]), theta)
        np.testing.assert_allclose(jax.jacrev(jax.grad(problem.log_likelihood))(theta), curvature, rtol=1e-5, atol=1e-6)


def test_goals_equal_tasks_that_name_their_terminal_states():
    transitions, _ = study("goal")
    worlds = {goal: towns.world_of(transitions, goal) for goal in GOALS}
    trips = towns.walks(worlds, 2, steps=500)
    trips["episode"] = trips["task"] + trips["episode"].astype(str)
    mdp, tasks = jb.read_mdp(STREETS[["state", "next_state"]], 1), jb.read_mdp(transitions, 1)
    by_goal = jb.read_demonstrations(trips.drop(columns=["task", "next_state"]), mdp, goal="last")
    assert sorted(by_goal.mdp.names) == list(GOALS)
    one, other = (
        jb.Problem(world, demos, reward=jb.read_features(STREETS, world), prior="normal:0,1", expert=jb.MaxEnt())
        for world, demos in ((mdp, by_goal), (tasks, jb.read_demonstrations(trips, tasks)))
    )
    assert one.log_likelihood(THETA) == pytest.approx(other.log_likelihood(THETA), rel=1e-12)
    there_and_back = pd.DataFrame({"state": ["c0_0", "c0_1", "c0_0"], "action": ["c0_1", "c0_0", "c0_1"]})
    with pytest.raises(jb.InputError, match="row 2: the episode goes on from state 'c0_1' in task 'c0_1'"):
        jb.read_demonstrations(there_and_back, mdp, goal="last")


@pytest.mark.parametrize("spread", [0.0, 30.0], ids=["plain", "weights far above 1"])
def test_elimination_equals_a_dense_inverse(monkeypatch, spread):
    monkeypatch.setattr(elimination, "ROUND_COST", 2e4)
    monkeypatch.setattr(elimination, "TERM_COST", 10)
    rng, nodes, sinks = np.random.default_rng(0), 150, 20
    tail = np.append(np.repeat(np.arange(nodes), 3), rng.integers(nodes, size=30))
    head = np.append((tail[:-30] + rng.integers(-6, 7, 3 * nodes)) % nodes, nodes + np.arange(30) % sinks)
    head[:-30:3] = (tail[:-30:3] + 1) % nodes
    weights, matrix = rng.uniform(0.01, 0.3, len(tail)), np.zeros((nodes, nodes + sinks))
    np.add.at(matrix, (tail, head), weights)
    node, sink = rng.integers(nodes, size=60), rng.integers(sinks, size=60)
    potential = np.append(spread * rng.random(nodes), np.zeros(sinks))
    expected = np.linalg.solve(np.eye(nodes) - matrix[:, :nodes], matrix[:, nodes:])[node, sink] * np.exp(
        -potential[node]
    )
    network, weights = Network(tail, head, nodes, sinks), weights * np.exp(potential[head] - potential[tail])
    planned = elimination.Elimination.plan(network, node, sink)
    assert len(planned.rounds) > 2
    ours, plain = planned(weights), Factorisation(network, node, sink)(weights)
    np.testing.assert_allclose([ours.values, plain.values], [expected, expected], rtol=1e-9)
    np.testing.assert_allclose(ours.pull_back(1 / expected), plain.pull_back(1 / expected), rtol=1e-9)
    radius = np.abs(np.linalg.eigvals(matrix[:, :nodes])).max()
    assert planned(0.999 * weights / radius) is not None
    assert planned(1.001 * weights / radius) is None


@pytest.mark.skipif("JBIRL_REFERENCE_DATA" not in os.environ, reason="roads needs JBIRL_REFERENCE_DATA")
def test_the_log_likelihood_of_roads():
    folder = Path(os.environ["JBIRL_REFERENCE_DATA"], "roads")
    tasks = jb.read_mdp(folder / "transitions.csv", 1)
    demos, features = (
        jb.read_demonstrations(folder / "demos.csv", tasks),
        jb.read_features(folder / "features.csv", tasks),
    )
    problem = jb.Problem(tasks, demos, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    assert problem.log_likelihood([-2.5, -0.9, -0.4, -4.5]) == pytest.approx(-23910.2875, abs=1e-4)


@pytest.mark.slow
@pytest.mark.long
def test_routes_agree_with_quadrature_and_resume(tmp_path):
    town = jb.random_town(0, 3, trips=60, destinations=4)
    mdp = jb.read_mdp(town.network, 1)
    trips, features = jb.read_demonstrations(town.trips, mdp, goal="last"), town.features.drop(columns="junction")
    problem = jb.Problem(mdp, trips, reward=jb.read_features(features, mdp), prior="normal:0,3", expert=jb.MaxEnt())
    settings = {"chains": 4, "ess": 400, "progress": False}
    broken = jb.sample(jax.random.key(0), problem, max_draws=20, allow_unconverged=True, **settings)
    jb.save_run(broken, tmp_path)
    loaded = jb.load_run(tmp_path, allow_unconverged=True)
    assert loaded.problem.fingerprint == problem.fingerprint
    posterior = jb.sample(jax.random.key(0), problem, resume=loaded, **settings)
    assert pickle.loads(pickle.dumps(problem)).log_likelihood(posterior.mean) == problem.log_likelihood(posterior.mean)
    np.testing.assert_array_equal(posterior.draws[:, :20], broken.draws)

    grid = posterior.mean + posterior.sd * np.stack(np.meshgrid(*[np.linspace(-6, 6, 19)] * 2), axis=-1).reshape(-1, 2)
    with jax.enable_x64(True):
        weights = softmax(jax.vmap(problem.log_density)(grid))
    assert (
        np.abs(weights @ grid - posterior.mean) < 4.5 * posterior.sd / np.sqrt(posterior.diagnostics.ess_bulk)
    ).all()
    np.testing.assert_allclose(np.sqrt(weights @ np.square(grid - weights @ grid)), posterior.sd, rtol=0.15)


@pytest.mark.parametrize(("trips", "is_confirmed"), [(3000, True), (4, False)])
def test_a_polynomial_is_the_density_only_where_it_is_exact(trips, is_confirmed):
    """With few trips the posterior reaches the weights at which values are infinite."""
    town = jb.random_town(0, 3, trips=trips, destinations=4)
    mdp = jb.read_mdp(town.network, 1)
    trips, features = jb.read_demonstrations(town.trips, mdp, goal="last"), town.features.drop(columns="junction")
    problem = jb.Problem(mdp, trips, reward=jb.read_features(features, mdp), prior="normal:0,3", expert=jb.MaxEnt())
    (target,) = targets_of(problem, follows_gradients=True)
    assert isinstance(target.likelihood, PolynomialLikelihood) == is_confirmed
    if is_confirmed:
        fresh = target.mode + np.random.default_rng(1).normal(size=(40, 2)) @ target.root.T
        with jax.enable_x64(True):
            np.testing.assert_allclose(
                target.likelihood(fresh.T)[0], jax.vmap(problem.log_likelihood)(fresh), atol=0.01, rtol=0
            )
            far = target.likelihood((target.mode + np.outer([10, 100, -1000], target.root[:, 0])).T)[0]
        assert (np.diff(far) < 0).all()


@pytest.mark.slow
def test_analyses_of_routes_equal_those_of_the_tasks_glued():
    problem, _ = problem_and_answer("mixed", lapse=0.05)
    draws = THETA + 0.05 * np.random.default_rng(0).normal(size=(2, 8, 2))
    routes = posteriors.posterior_of(problem, draws)
    glued = dataclasses.replace(routes, problem=problem.in_one_world)
    assert jb.evaluate(routes, problem.demos) == pytest.approx(jb.evaluate(glued, glued.problem.demos))
    ours, theirs = (jb.to_arviz(run)["log_likelihood"]["action"].values for run in (routes, glued))
    np.testing.assert_allclose(ours, theirs, atol=1e-9)


def test_routes_are_solved():
    transitions, features = study("stop")
    tasks, rewards = jb.read_mdp(transitions, 1), features.assign(reward=features[["length", "toll"]] @ THETA)
    paid = rewards.set_index(["state", "action"])["reward"].to_dict()
    table = jb.solve_tasks(tasks, jb.read_rewards(rewards[["state", "action", "reward"]], tasks), jb.MaxEnt(2.0))
    for task, rows in table.groupby("task"):
        world = towns.world_of(transitions, task)
        policy, values = towns.log_policy(world, lambda s, a, _: 2 * paid[s, a], lambda _: 0.0, 1, soft=True)
        assert dict(zip(rows["state"], 2 * rows["value"], strict=True)) == pytest.approx(values)
        for row in rows.dropna().itertuples():
            assert policy[row.state, row.action] == max(p for (state, _), p in policy.items() if state == row.state)


def test_a_state_with_thousands_of_actions_pads_no_other():
    count = 3000
    ring = pd.DataFrame({"state": np.arange(count), "next_state": (np.arange(count) + 1) % count})
    edges = pd.concat([ring, ring.assign(next_state="end"), ring.assign(state="hub")]).astype(str)
    world = jb.read_mdp(edges, 1)
    rows = [("hub", str(state)) for state in range(0, count, 10)] + [(str(state), "end") for state in range(count)]
    demos = jb.read_demonstrations(pd.DataFrame(rows, columns=["state", "action"]), world)
    features = jb.read_features(edges.assign(step=1.0), world)
    problem = jb.Problem(world, demos, reward=features, prior="normal:-1,1", expert=jb.MaxEnt())
    # On the ring z = w·(1 + z), so ending has the probability w / z = 1 − w.
    expected = count * np.log(1 - np.exp(-1)) - count / 10 * np.log(count)
    tracemalloc.start()
    assert problem.log_likelihood([-1.0]) == pytest.approx(expected)
    bits = jb.check_fit(posteriors.posterior_of(problem, np.full((2, 2, 1), -1.0))).model_bits
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bits == pytest.approx(expected / np.log(2) / len(rows))
    assert peak < 8 * count**2 / 2


@pytest.mark.parametrize("on", ["occupying", "arrival", "pair"])
def test_one_large_network_takes_the_linear_path_too(monkeypatch, on):
    monkeypatch.setattr(jbirl.mdp.mdp, "MIN_NETWORK_STATES", 1)
    mdp = jb.read_mdp(pd.concat([STREETS, DEAD_END])[["state", "next_state"]], 1)
    world, rng = towns.world_of(towns.as_moves(pd.concat([STREETS, DEAD_END])), None), np.random.default_rng(0)
    reward = rng.uniform(-3, -1.5, mdp.legal.shape if on == "pair" else mdp.n_states)
    reward[mdp.states.index("c0_0")] = 0.5

    def pay(state, action, after):
        here = reward[mdp.states.index(after if on == "arrival" else state)]
        return here[mdp.actions.index(action)] if on == "pair" else here

    def worth(state):
        return pay(state, None, None) if on == "occupying" else 0.0

    optimum, trips = RouteOptimum(mdp, on), towns.walks({"": world}, 3)
    for alpha in (None, 1.0):
        policy, values = towns.log_policy(world, pay, worth, 1, soft=alpha is not None, sweeps=3000)
        expected = [
            pay(state, action, action) + values[action]
            for state in mdp.states[:-1]
            for action in mdp.actions
            if action in world[state]
        ]
        np.testing.assert_allclose(optimum(reward, alpha)[mdp.legal], expected)
        assert optimum(reward + 3, alpha) is None
    demos, features = jb.read_demonstrations(trips.drop(columns="task"), mdp), jb.Features(reward[..., None])
    problem = jb.Problem(mdp, demos, reward=features, reward_on=on, prior="normal:1,1", expert=jb.MaxEnt())
    assert route_likelihood(problem)
    assert problem.log_likelihood([1.0]) == pytest.approx(towns.total(trips, {"": policy}))
