"""Tasks against the same worlds solved one by one."""

import functools
import pickle

import jax
import numpy as np
import pandas as pd
import posteriors
import pytest
import towns

import jbirl as jb
import jbirl.mdp.tasks
from jbirl.fast import turns
from jbirl.io.problems import problem_from, problem_groups

TRANSITIONS = pd.DataFrame(
    [
        (None, "a", "go", "b", 0.7),
        (None, "a", "go", "a", 0.3),
        (None, "a", "skip", "c", 1.0),
        (None, "b", "go", "c", 1.0),
        (None, "b", "back", "a", 1.0),
        (None, "c", "back", "b", 1.0),
        (None, "c", "go", "end", 1.0),
        ("icy", "a", "go", "c", 0.5),
        ("icy", "a", "go", "b", 0.5),
        ("annex", "b", "side", "shed", 1.0),
        ("annex", "shed", "back", "a", 1.0),
        ("short", "c", None, None, None),
        ("unseen", "b", "side", "end", 1.0),
    ],
    columns=towns.MOVES,
)
WORLDS = {task: towns.world_of(TRANSITIONS, task) for task in ("icy", "annex", "short", "plain", "also plain")}
DEMOS = towns.walks(WORLDS, 4)
FEATURES = pd.DataFrame(
    [
        (None, "a", 1, 0),
        (None, "b", 0.5, 1),
        (None, "c", 0, 2),
        (None, "end", -1, 0),
        ("annex", "shed", 2, 2),
        ("icy", "b", 3, -1),
    ],
    columns=["task", "state", "wet", "dark"],
)
THETA = np.array([-0.6, -0.9])
# It names the task that has no demonstrations, which could otherwise be a misnamed one.
LAYOUT = pd.DataFrame({"task": ["unseen"], "state": "a", "row": 0, "column": 0})


def problem_of(features=FEATURES, demos=DEMOS, discount=0.8, **model):
    world = jb.read_mdp(TRANSITIONS, discount, layout=LAYOUT)
    reward = None if features is None else jb.read_features(features, world)
    return jb.Problem(world, jb.read_demonstrations(demos, world), reward=reward, prior="normal:0,1", **model)


def by_hand(reward_in, on="occupying", discount=0.8, soft=False):
    policies = {}
    for task, world in WORLDS.items():
        reward = reward_in(task)

        def pay(state, _, after, reward=reward):
            return reward[state if on == "occupying" else after]

        worth = reward.get if on == "occupying" else lambda _: 0.0
        policies[task] = towns.log_policy(world, pay, worth, discount, soft=soft)[0]
    return policies


def feature_reward(task, theta=THETA):
    rows = pd.concat([FEATURES[FEATURES["task"].isna()], FEATURES[FEATURES["task"] == task]])
    return dict(zip(rows["state"], rows[["wet", "dark"]].to_numpy(float) @ theta, strict=True))


@pytest.mark.parametrize(("on", "soft"), [("occupying", False), ("arrival", True)])
def test_tasks_equal_their_worlds_solved_one_by_one(on, soft):
    problem = problem_of(reward_on=on, expert=jb.MaxEnt() if soft else jb.Boltzmann())
    assert problem.log_likelihood(THETA) == pytest.approx(towns.total(DEMOS, by_hand(feature_reward, on, soft=soft)))


def test_tasks_share_a_reward_a_state():
    problem = problem_of(None)
    theta = np.linspace(-1, 1, 5)
    reward = dict(zip(problem.parameters, theta, strict=True))
    assert problem.log_likelihood(theta) == pytest.approx(towns.total(DEMOS, by_hand(lambda _: reward)))
    assert pickle.loads(pickle.dumps(problem)).fingerprint == problem.fingerprint


def test_a_fit_holds_no_task_without_data_and_one_copy_of_those_alike():
    assert problem_of().likelihood.kernel.states == 4 + 5 + 4 + 4


def test_a_problem_of_tasks_is_saved_whole():
    problem = problem_of(demos=DEMOS.assign(subject=DEMOS["episode"] % 2))
    loaded = problem_from(problem_groups(problem))
    assert loaded.fingerprint == problem.fingerprint
    assert loaded.describe() == problem.describe()
    assert loaded.demos.n_episodes == len(DEMOS.groupby(["task", "episode"]))


def test_the_fingerprint_tells_which_task_a_decision_was_in():
    moved = DEMOS.replace({"task": {"plain": "also plain", "also plain": "plain"}})
    one, other = (problem_of(demos=demos.sort_values("task", kind="stable")) for demos in (DEMOS, moved))
    assert one.fingerprint["demonstrations"] != other.fingerprint["demonstrations"]


def test_worlds_made_in_python_become_tasks():
    read = jb.read_mdp(TRANSITIONS, 0.8)
    built = jb.Tasks.from_worlds({name: read[name] for name in read})
    for name in read:
        ours, theirs = (jb.transitions_table(tasks[name]).astype(str).to_numpy().tolist() for tasks in (built, read))
        assert sorted(ours) == sorted(theirs)
    assert built["short"].terminal[built["short"].states.index("c")]


def test_an_edge_list_names_actions_after_where_they_lead():
    mdp = jb.read_mdp(towns.streets()[["state", "next_state"]], 0.9)
    table = jb.transitions_table(mdp).astype(str)
    assert len(table) == 24
    assert (table["action"] == table["next_state"]).all()
    assert mdp.legal.shape == (9, 9)


def test_a_large_edge_list_is_packed():
    state = np.repeat(np.arange(3000), 2)
    edges = pd.DataFrame({"state": state, "next_state": (state + np.tile([1, 7], 3000)) % 3000})
    mdp = jb.read_mdp(edges, 0.5)
    assert mdp.legal.shape == (3000, 2)
    reward = jb.read_rewards(edges.assign(reward=np.tile([0.0, 1.0], 3000)), mdp)
    table = jb.values_table(mdp, jb.solve(mdp, reward))
    np.testing.assert_allclose(table["value"], 2)
    assert table["action"].tolist() == [str((state + 7) % 3000) for state in range(3000)]
    demos = jb.read_demonstrations(pd.DataFrame({"state": [2999], "action": [0]}), mdp)
    assert jb.demonstrations_table(demos)[["state", "action"]].to_numpy().tolist() == [["2999", "0"]]


def test_a_demonstration_needs_a_world():
    own = pd.concat([towns.as_moves(towns.streets(), task) for task in "AB"])
    demos = pd.DataFrame({"task": ["A", "C"], "state": "c0_0", "action": "c0_1"})
    with pytest.raises(jb.InputError, match="row 2: task 'C' has no world"):
        jb.read_demonstrations(demos, jb.read_mdp(own, 0.9))


@pytest.mark.parametrize(
    ("task", "states", "message"),
    [("C", "ab", "task 'C' has no world"), ("B", "bg", "no state 'b' in task 'B'"), ("B", "agh", "'g'.* is terminal")],
)
def test_positions_that_a_task_cannot_have_are_not_taken_for_padding(task, states, message):
    moves = pd.DataFrame([[*row] for row in ("Aab", "Abg", "Bag", "Bah")], columns=["task", "state", "next_state"])
    rows = [("A", 0, "a"), ("A", 0, "b"), *((task, 1, state) for state in states)]
    with pytest.raises(jb.InputError, match=message):
        jb.read_demonstrations(pd.DataFrame(rows, columns=["task", "episode", "state"]), jb.read_mdp(moves, 0.9))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": FEATURES[FEATURES["state"] != "shed"]}, "task 'annex' lacks features: .* state 'shed'"),
        (
            {"features": FEATURES.fillna({"task": "icy"}).drop(1)},
            "task 'annex' lacks features: .* state 'a' and 1 more",
        ),
        ({"features": FEATURES.replace(3, np.nan)}, "row 6: the value of 'wet' in task 'icy' is missing"),
        ({"features": pd.concat([FEATURES, FEATURES.tail(1)])}, "row 7: state 'b' is listed twice in task 'icy'"),
        ({"demos": DEMOS.drop(columns="task")}, "the column 'task' is missing"),
        ({"demos": DEMOS.head(1).assign(task="short", state="c")}, "row 1: state 'c' in task 'short' is terminal"),
        ({"demos": DEMOS.head(1).assign(state="b", action="side")}, "'side' is illegal at state 'b' in task 'icy'"),
        ({"demos": DEMOS.head(1).assign(state="shed")}, "there is no state 'shed' in task 'icy'"),
        ({"demos": DEMOS.head(1).assign(state="a", action="go", next_state="a")}, "'icy' .* has probability 0"),
    ],
)
def test_refusals_name_the_task(change, message):
    with pytest.raises(jb.InputError, match=message):
        problem_of(**change)


@pytest.mark.filterwarnings("ignore::jbirl.InputWarning")
def test_a_clash_names_the_column_that_separates_the_rows():
    streets = towns.streets()
    moves = pd.concat([towns.as_moves(streets, task) for task in "AB"]).rename(columns={"task": "maze"})
    mdp, both = jb.read_mdp(streets, 0.9), pd.concat([streets.assign(maze=1), streets.assign(maze=2)])
    with pytest.raises(jb.InputError, match=r"sum to 2, not 1.*the column 'maze' separates them"):
        jb.read_mdp(moves.assign(line=range(len(moves))), 0.9)
    with pytest.raises(jb.InputError, match=r"listed twice.*the column 'maze' separates them"):
        jb.read_features(both, mdp)
    with pytest.raises(jb.InputError, match=r"listed twice \(24 rows have this fault\)$"):
        jb.read_features(both.assign(maze=1), mdp)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("on", ["arrival", "moves", "states"])
def test_tasks_in_turns_equal_tasks_glued(monkeypatch, on):
    monkeypatch.setattr(turns, "MAX_GLUED_PAIRS", 0)
    monkeypatch.setattr(turns, "LEAST_SAVING", 0)
    moves = TRANSITIONS.dropna(subset="action").drop(columns="probability")
    by_move = moves.assign(wet=np.arange(len(moves)) / 5, dark=np.arange(len(moves)) % 3)
    by_move.loc[99] = "plain", "a", "go", "a", 7.0, 1
    features = {"moves": by_move, "states": None}.get(on, FEATURES)
    problem = problem_of(features, reward_on="arrival" if on == "arrival" else "occupying", expert=jb.MaxEnt(lapse=0.1))
    theta = np.linspace(-1, 0.5, len(problem.parameters))
    assert problem.likelihood.shared.kernel.states == 5
    assert problem.log_likelihood(theta) == pytest.approx(problem.in_one_world.log_likelihood(theta), rel=1e-9)
    if on == "states":
        with jax.enable_x64(True):
            gradient = jax.grad(problem.log_likelihood)(theta)
        np.testing.assert_allclose(gradient, towns.slope(problem.log_likelihood, theta), rtol=1e-5, atol=1e-7)


def test_every_task_is_solved():
    world = jb.read_mdp(TRANSITIONS, 0.8)
    rewards = FEATURES.assign(reward=FEATURES[["wet", "dark"]] @ THETA).drop(columns=["wet", "dark"])
    table = jb.solve_tasks(world, jb.read_rewards(rewards, world), jb.Boltzmann())
    assert list(table["task"].unique()) == ["icy", "annex", "short", "unseen"]
    for task, rows in table.groupby("task"):
        reward = feature_reward(task)
        policy, values = towns.log_policy(
            towns.world_of(TRANSITIONS, task),
            lambda state, *_, reward=reward: reward[state],
            reward.get,
            0.8,
            soft=False,
        )
        assert rows.set_index("state")["value"][list(values)].to_dict() == pytest.approx(values)
        for row in rows.dropna().itertuples():
            assert policy[row.state, row.action] == max(p for (state, _), p in policy.items() if state == row.state)


@functools.cache
def uncertain():
    draws = THETA + 0.2 * np.random.default_rng(0).normal(size=(2, 8, 2))
    policies = [by_hand(functools.partial(feature_reward, theta=theta)) for theta in draws.reshape(-1, 2)]
    terms = np.array([[one[row.task][row.state, row.action] for row in DEMOS.itertuples()] for one in policies])
    return posteriors.posterior_of(problem_of(), draws), terms


@pytest.mark.slow
def test_decisions_are_scored_in_their_tasks(monkeypatch):
    monkeypatch.setattr(jbirl.mdp.tasks, "STATES_A_BATCH", 14)
    posterior, terms = uncertain()
    bits = np.log2(np.exp(terms).mean(axis=0))
    assert jb.check_fit(posterior).model_bits == pytest.approx(bits.mean(), abs=1e-3)
    is_held_out = DEMOS["task"].isin(["annex", "plain"])
    held_out = jb.read_demonstrations(DEMOS[is_held_out], posterior.problem.mdp)
    assert jb.evaluate(posterior, held_out)["model_bits"] == pytest.approx(bits[is_held_out].mean())


def test_the_same_choice_in_two_tasks_is_two_observations():
    posterior, terms = uncertain()
    tree = jb.to_arviz(posterior)
    np.testing.assert_allclose(tree["log_likelihood"]["action"].sum("decision").values.ravel(), terms.sum(axis=1))
    moved = DEMOS.replace({"task": {"plain": "also plain", "also plain": "plain"}})
    with pytest.raises(jb.InputError, match=r"different observations: .* in task .*plain"):
        jb.compare([posterior, posteriors.posterior_of(problem_of(demos=moved), posterior.draws)])


def test_a_decision_needs_a_task():
    posterior, _ = uncertain()
    with pytest.raises(jb.InputError, match=r"posterior.in_task\('icy'\)"):
        jb.mean_policy(posterior)
    annex = posterior.in_task("annex")
    policy = by_hand(functools.partial(feature_reward, theta=posterior.mean))["annex"]
    for row in jb.policy_table(annex.problem.mdp, jb.mean_policy(annex)).itertuples():
        assert policy[row.state, row.action] == max(p for (state, _), p in policy.items() if state == row.state)
    assert "shed" in jb.best_queries(annex)


def test_episodes_are_played_again_by_each_task_s_policy():
    problem = problem_of(expert=jb.Boltzmann(lapse=0.2))
    played = jb.demonstrations_table(jb.replay(jax.random.key(0), problem, THETA, times=300))
    assert jb.read_demonstrations(played, problem.mdp).n_episodes == 300 * problem.demos.n_episodes
    policies = by_hand(feature_reward)
    for (task, state), rows in played.groupby(["task", "state"]):
        for action, count in rows["action"].astype(str).value_counts().items():
            chance = 0.8 * np.exp(policies[task][state, action]) + 0.2 / len(WORLDS[task][state])
            assert abs(count - chance * len(rows)) <= 4.5 * np.sqrt(len(rows) * chance * (1 - chance)) + 1e-6


def test_maps_have_walls_and_a_scale_that_a_goal_does_not_wash_out():
    streets = towns.streets(4)
    cells = streets[["state"]].drop_duplicates()
    cells = cells.assign(row=cells["state"].str[1].astype(int), column=cells["state"].str[3].astype(int))
    walled = streets[streets["state"].str.cat(streets["next_state"]).map(lambda both: both not in "c0_0c0_1c0_0")]
    world = jb.read_mdp(
        pd.concat([towns.as_moves(streets, "open"), towns.as_moves(walled, "walled")]), 0.5, layout=cells
    )
    draws = np.random.default_rng(0).normal(size=(2, 5, 16)) + 100 * (np.arange(16) == 5)
    figure = jb.plot_world(posteriors.posterior_of(jb.Problem(world), draws))
    maps = [ax for ax in figure.axes if ax.images]
    walls = [[line.tolist() for line in ax.collections[-1].get_segments()] for ax in maps]
    assert walls == [[], [[[0.5, -0.5], [0.5, 0.5]]]] * 3
    assert maps[2].images[0].get_clim()[1] < 2
