"""Habits, preferences and unknown probabilities, against enumeration, hand calculation and quadrature."""

import dataclasses
import functools
import itertools

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import log_expit, softmax

import jbirl as jb
from jbirl.fast.truncated import Schedule
from jbirl.io.problems import problem_from, problem_groups
from jbirl.paths import targets_of

THETA = np.array([-0.4, 0.3, 1.1])
FEATURES = jb.Features([[1.0, 0], [0, 0], [0, 1]], ["quay", "shore"])
EPISODES = [
    [("quay", "sail"), ("quay", "sail"), ("deck", "wait"), ("deck", "sail"), ("shore",)],
    [("deck", "return"), ("quay", "wait"), ("quay", "wait"), ("quay",)],
    [("deck", "sail"), ("deck", "sail"), ("shore",)],
]
SEGMENTS = dict(zip("abc", EPISODES, strict=True)) | {"d": [("deck",)]}
JUDGEMENTS = [("a", "b")] * 5 + [("c", "a")] * 3 + [("b", "c"), ("d", "c", True), ("c", "d")]


def positions(steps, mdp):
    return [(mdp.states.index(step[0]), *(mdp.actions.index(action) for action in step[1:])) for step in steps]


def judged_by_hand(mdp, rewards, judge, beta=1.0, on="occupying"):
    q, scores = cases.swept_q(mdp, rewards, on=on, sweeps=200), {}
    for name, steps in SEGMENTS.items():
        steps = positions(steps, mdp)
        if judge == "regret":
            terms = [q[:, state, action] - q[:, state].max(axis=1) for state, action in steps[:-1]]
        else:
            terms = (
                [rewards[:, *step] for step in steps[:-1]]
                if rewards.ndim == 3
                else [rewards[:, step[0]] for step in steps]
            )
        scores[name] = sum(
            mdp.discount**time * term for time, term in enumerate(terms[on == "arrival" and judge == "return" :])
        )
    leads = [(beta * (scores[one[0]] - scores[one[1]]), len(one) > 2) for one in JUDGEMENTS]
    return sum((log_expit(lead) + log_expit(-lead)) / 2 if tie else log_expit(lead) for lead, tie in leads)


def preferences(mdp=None):
    return jb.Preferences.from_episodes(mdp or cases.ferry(), SEGMENTS, JUDGEMENTS)


def test_the_corridors_values(reference_data):
    mdp, theta = jb.read_mdp(reference_data / "corridor/transitions.csv", 0.9), [-0.3, -0.1, 0.2]
    demos = jb.read_demonstrations(reference_data / "corridor/demos.csv", mdp)
    for expert, expected in ((jb.Boltzmann, -19.640617), (jb.MaxEnt, -28.682669)):
        problem = jb.Problem(mdp, demos, expert=expert(2.0, repeat=0.5))
        assert problem.log_likelihood(theta) == pytest.approx(expected, abs=1e-6)
    pair = jb.read_preferences(pd.DataFrame({"better": [0], "worse": [1]}), reference_data / "corridor/demos.csv", mdp)
    for judge, (first, second) in {"return": (-0.028, -0.41268), "regret": (-0.105366, -0.180176)}.items():
        problem = jb.Problem(mdp, preferences=pair, judge=judge)
        assert problem.log_likelihood(theta) == pytest.approx(log_expit(first - second), abs=1e-6)


def habit_by_enumeration(mdp, episodes, repeat, lapse):
    q, moves, total = cases.swept_q(mdp, [THETA])[0], mdp.to_dense(), 0.0
    for steps in episodes:
        states = [mdp.states.index(step[0]) for step in steps]
        options = [range(3) if step[1] is None else [mdp.actions.index(step[1])] for step in steps[:-1]]
        chance = 0.0
        for actions in itertools.product(*options):
            path = 1.0
            for time, (state, action) in enumerate(zip(states, actions, strict=False)):
                habit = repeat * (np.arange(3) == actions[time - 1]) * (time > 0)
                policy = (1 - lapse) * softmax(2 * q[state] + habit) + lapse * mdp.legal[state] / mdp.legal[state].sum()
                path *= policy[action] * (moves[state, action, states[time + 1]] if steps[time][1] is None else 1)
            chance += path
        total += np.log(chance)
    return total


@pytest.mark.parametrize("hidden", [0.0, 0.5, 1.0])
def test_a_habit_matches_enumeration_however_many_actions_are_unseen(hidden):
    rng, mdp = np.random.default_rng(0), cases.ferry()
    episodes = [
        [(step[0], None if rng.random() < hidden else [*step, None][1]) for step in one] for one in EPISODES * 3
    ]
    demos = jb.Demonstrations.from_episodes(mdp, episodes)
    problem = jb.Problem(mdp, demos, expert=jb.Boltzmann(2.0, 0.1, "normal:0,1"))
    assert problem.log_likelihood([*THETA, 1.3]) == pytest.approx(habit_by_enumeration(mdp, episodes, 1.3, 0.1))


@pytest.mark.slow
@pytest.mark.long
def test_an_inferred_habit_agrees_with_quadrature():
    mdp, shore = cases.ferry(), jb.Features(np.eye(3)[:, 2:])
    model = {"reward": shore, "prior": "normal:0,1", "expert": jb.Boltzmann(2.0, repeat="normal:0,1")}
    problem = jb.Problem(mdp, jb.Demonstrations.from_episodes(mdp, EPISODES * 2), **model)
    points = cases.lattice(cases.midpoints(-5, 5, 60), cases.midpoints(-5, 5, 60))
    q, total = cases.swept_q(mdp, points[:, :1] * shore.values.T, sweeps=200), stats.norm.logpdf(points).sum(axis=1)
    for steps in (positions(one, mdp)[:-1] for one in EPISODES * 2):
        for (_, last), (state, action) in zip([(0, -1), *steps], steps, strict=False):
            total += np.log(softmax(2 * q[:, state] + points[:, 1:] * (np.arange(3) == last), axis=1)[:, action])
    cases.assert_agrees(jb.sample(jax.random.key(0), problem, ess=4000, progress=False), *cases.moments(points, total))


@pytest.mark.parametrize(("judge", "on"), [*itertools.product(["return", "regret"], ["arrival"]), ("return", "pair")])
def test_scores_match_hand_calculation(judge, on):
    table = np.random.default_rng(0).normal(size=(3, 3, 3))
    model = {"reward": jb.Features(table), "prior": "normal:0,1"} if on == "pair" else {"reward_on": on}
    problem = jb.Problem(cases.ferry(), preferences=preferences(), judge=judge, judge_alpha=1.7, **model)
    rewards = (table @ THETA if on == "pair" else THETA)[None]
    np.testing.assert_allclose(problem.log_likelihood(THETA), judged_by_hand(cases.ferry(), rewards, judge, 1.7, on))


def test_a_reward_on_transitions_pays_for_the_move_that_was_made():
    mdp = cases.ferry()
    table = pd.DataFrame(
        {"state": np.repeat(mdp.states[:2], 3), "next_state": mdp.states * 2, "gain": [0, 1, 0, 2, 3, 4]}
    )
    model = {"reward": jb.read_features(table, mdp), "prior": "normal:0,1"}
    problem = jb.Problem(mdp, preferences=jb.Preferences.from_episodes(mdp, SEGMENTS, [("b", "c")]), **model)
    assert problem.log_likelihood([0.5]) == pytest.approx(log_expit(0.5 * (2 - (3 + 0.9 * 4))))


def test_the_return_judge_solves_nothing():
    problem = jb.Problem(cases.ferry(), preferences=preferences())
    assert "while" not in str(jax.make_jaxpr(jax.grad(problem.log_likelihood))(THETA))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("judge", "expert"), [("return", None), ("regret", None), ("regret", jb.MaxEnt(2.0))])
def test_preferences_alone_and_with_demonstrations_agree_with_quadrature(judge, expert):
    mdp, demos = cases.ferry(), expert and cases.ferry_problem().demos
    model = {"reward": FEATURES, "prior": "normal:0,1", "preferences": preferences(), "judge": judge, "expert": expert}
    posterior = jb.sample(jax.random.key(0), jb.Problem(mdp, demos, **model), ess=4000, progress=False)
    points = cases.lattice(cases.midpoints(-5, 5, 80), cases.midpoints(-5, 5, 80))
    rewards = points @ FEATURES.values.T
    total = stats.norm.logpdf(points).sum(axis=1) + judged_by_hand(mdp, rewards, judge)
    if demos:
        total += cases.dense_log_likelihood(mdp, demos.counts, rewards, 2.0, soft=True, sweeps=200)
    cases.assert_agrees(posterior, *cases.moments(points, total))


@pytest.mark.parametrize(
    ("segments", "judgement", "cause"),
    [
        ({}, ("a", "z"), "row 1: unknown segment 'z'"),
        ({}, ("a", "a"), "row 1: segment 'a' is named twice"),
        ({"b": [("quay", "wait"), ("deck",)]}, ("a", "b"), "has probability 0"),
        ({"b": [("deck",), ("deck",)]}, ("a", "b"), "segment 'b', at state 'deck': the action, which regret needs"),
    ],
)
def test_refusals_of_preferences(segments, judgement, cause):
    with pytest.raises(jb.InputError, match=cause):
        judged = jb.Preferences.from_episodes(cases.ferry(), SEGMENTS | segments, [judgement])
        jb.Problem(cases.ferry(), preferences=judged, judge="regret")


def unknown_ferry(**model):
    mdp = dataclasses.replace(cases.ferry(), unknown=True)
    return jb.Problem(mdp, jb.Demonstrations.from_episodes(mdp, EPISODES * 2), expert=jb.Boltzmann(4.0), **model)


@functools.cache
def unknown_fit():
    problem = unknown_ferry(reward=jb.Features(np.eye(3)[:, 2:], ["shore"]), prior="uniform:0,3")
    return jb.sample(jax.random.key(0), problem, ess=4000, progress=False)


@pytest.mark.slow
def test_unknown_probabilities_agree_with_quadrature():
    weights, shares, points, logs = cases.midpoints(0, 3, 40), cases.midpoints(0, 1, 24), [], []
    counts = unknown_fit().problem.demos.counts
    for stay, drift in itertools.product(shares, shares):
        mdp = cases.ferry().with_probabilities([1, stay, 1 - stay, 1, drift, 1 - drift, 1])
        logits = np.where(
            mdp.legal, 4 * weights[:, None, None] * cases.swept_q(mdp, np.eye(3)[2:], sweeps=150).clip(0), -1e9
        )
        choices = (counts * (logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))).sum(axis=(1, 2))
        logs.append(choices + 2 * np.log(stay * (1 - stay) * drift * (1 - drift) ** 2))
        points.append(np.column_stack(np.broadcast_arrays(weights, stay, drift)))
    mean, sd = cases.moments(np.vstack(points), np.hstack(logs))
    cases.assert_agrees(unknown_fit(), mean, sd)
    table = unknown_fit().inferred_transitions()
    assert list(table) == ["state", "action", "next_state", "mean", "sd", "q05", "q95", "observed", "observed_share"]
    np.testing.assert_allclose(table["mean"], [1, mean[1], 1 - mean[1], 1, mean[2], 1 - mean[2], 1], atol=0.015)
    assert list(unknown_fit().summary().index) == ["shore"]


@pytest.mark.slow
def test_runs_with_unknown_probabilities_or_preferences_are_saved_whole(tmp_path):
    problem = unknown_ferry(preferences=preferences(), judge="regret", judge_alpha="uniform:0,2")
    again = problem_from(problem_groups(problem))
    assert (again.fingerprint, again.parameters) == (problem.fingerprint, problem.parameters)
    jb.save_run(unknown_fit(), tmp_path)
    pd.testing.assert_frame_equal(jb.load_run(tmp_path).inferred_transitions(), unknown_fit().inferred_transitions())
    assert (tmp_path / "inferred_transitions.csv").exists()


def test_the_prior_of_many_successors_is_uniform_on_the_simplex():
    mdp = dataclasses.replace(cases.random_mdp(0, 6, 1, successors=5, terminal=4), unknown=True)
    problem = jb.Problem(
        mdp, jb.Demonstrations.from_positions(mdp, [0], [0], next_state=mdp.transitions.next_state[:1])
    )
    prior, draws = problem.dynamics.prior, problem.sample_prior(jax.random.key(0), 4000).draws[:, 6:]
    assert min(stats.kstest(one, stats.beta(1, 4).cdf).pvalue for one in problem.dynamics.on_host(draws).T) > 1e-4
    with jax.enable_x64(True):
        free = prior.unconstrain(draws[:1])[0]
        values, log_prior, log_jacobian = prior.constrain(free[:, None])
        jacobian = jax.jacfwd(lambda free: prior.constrain(free[:, None]).values[:, 0])(free)
    np.testing.assert_allclose(values[:, 0], draws[0])
    np.testing.assert_allclose([log_prior[0], log_jacobian[0]], [2 * np.log(24), np.linalg.slogdet(jacobian)[1]])


WORLDS = {
    "sparse": lambda: cases.random_mdp(0, 40, 2, successors=3),
    "direct": lambda: cases.ferry(0.999),
    "horizon": lambda: cases.ferry(1.0).with_horizon(5),
    "no cycles": lambda: jb.MDP.from_dense(
        np.tile([[0, 0.5, 0.3, 0.2], [0, 0, 0.4, 0.6], [0, 0, 0, 1], [0] * 4], (2, 1, 1)).swapaxes(0, 1), 1.0
    ),
}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("kind", WORLDS)
def test_each_lane_is_solved_in_its_own_world(kind):
    known = WORLDS[kind]()
    demos = jb.simulate(jax.random.key(0), known, jb.uniform_policy(known), episodes=8, steps=4)
    model = {"expert": jb.MaxEnt(2.0), "reward_on": "arrival"}
    problem = jb.Problem(dataclasses.replace(known, unknown=True), demos, **model)
    theta = problem.sample_prior(jax.random.key(0), 2).draws
    with jax.enable_x64(True):
        likelihood = jax.device_put(problem.likelihood)
        found = jax.jit(lambda theta: likelihood(theta)[0] + likelihood.baseline)(theta.T)
    for one, probabilities, total in zip(
        theta, problem.dynamics.on_host(theta[:, known.n_states :]), found, strict=True
    ):
        world = known.with_probabilities(probabilities)
        moves = np.log(world.probability(*demos.steps[1:])).sum()
        assert total == pytest.approx(jb.Problem(world, demos, **model).log_likelihood(one[: known.n_states]) + moves)


@pytest.mark.slow
def test_the_force_follows_probabilities_habits_and_regret():
    mdp = dataclasses.replace(cases.ferry(), unknown=True)
    demos = jb.Demonstrations.from_episodes(mdp, [*EPISODES, [("deck", None), ("deck", None), ("shore",)]])
    model = {"preferences": preferences(mdp), "judge": "regret", "judge_alpha": "uniform:0,2", "reward_on": "arrival"}
    problem = jb.Problem(mdp, demos, expert=jb.Boltzmann(2.0, repeat="normal:0,1"), **model)
    (target,), ample = targets_of(problem, follows_gradients=True), Schedule(200, 1.0)
    pull = dataclasses.replace(target.of_likelihood, forward=ample, adjoint=ample)
    target = dataclasses.replace(target, of_likelihood=pull, likelihood=problem.likelihood)
    position, guess = target.unconstrain(problem.sample_prior(jax.random.key(0), 4).draws).T, np.zeros((3, 4))
    with jax.enable_x64(True):
        target = jax.device_put(target)
        exact = jax.jit(jax.grad(lambda position: target.evaluate(position, guess).log_density.sum()))(position)
        np.testing.assert_allclose(jax.jit(target.gradient)(position, guess, np.zeros(4))[0], exact, atol=1e-7)


@pytest.mark.parametrize("are_true", [False, True])
def test_beliefs_set_the_plan_and_only_true_ones_the_moves(are_true):
    def believed(parameters):
        return jnp.asarray(cases.ferry().to_dense()).at[1, 1, 1:].set(jnp.array([parameters[0], 1 - parameters[0]]))

    mdp, demos = cases.ferry(), jb.Demonstrations.from_episodes(cases.ferry(), EPISODES)
    problem = jb.Problem(mdp, demos, beliefs=jb.Beliefs(believed, {"drift": "uniform:0,1"}, are_true=are_true))
    world = mdp.with_probabilities([1, 0.3, 0.7, 1, 0.6, 0.4, 1])
    moves = np.log(world.probability(*demos.steps[1:])).sum()
    expected = cases.dense_log_likelihood(world, demos.counts, [THETA], 1.0)[0] + are_true * moves
    assert problem.parameters[-1] == "drift"
    assert problem.log_likelihood([*THETA, 0.6]) == pytest.approx(expected, rel=1e-6)


def test_refusals_of_probabilities_and_habits():
    mdp = dataclasses.replace(cases.ferry(), unknown=True)
    with pytest.raises(jb.InputError, match="no observed move"):
        jb.Problem(mdp, cases.ferry_problem().demos)
    with pytest.raises(jb.InputError, match="probabilities are unknown"):
        jb.solve(mdp, THETA)
    with pytest.raises(jb.InputError, match="no probabilities at state 'quay', action 'wait'"):
        cases.ferry_problem(beliefs=jb.Beliefs(lambda x: x[0] * jnp.ones(7), {"x": "uniform:0,1"}))
    with pytest.raises(jb.InputError, match="counts do not have"):
        cases.ferry_problem(expert=jb.Boltzmann(repeat=0.5))
