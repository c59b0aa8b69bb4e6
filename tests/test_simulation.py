"""Simulated frequencies against probabilities worked out by hand."""

import dataclasses
import functools

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from chosen import certain_of
from scipy.special import expit, softmax

import jbirl as jb

KEY = jax.random.key(0)
MOVES = ["state", "action", "next_state", "probability"]


def assert_share(happened, chance):
    assert len(happened) >= 200
    assert abs(np.mean(happened) - chance) <= 4.5 * np.sqrt(chance * (1 - chance) / len(happened))


def gamble(discount=0.5, *, known=True):
    """Take 0 now, or try for a prize one step away."""
    rows = [("start", "take", "end", 1), ("start", "try", "near", 0.8), ("start", "try", "end", 0.2)]
    moves = pd.DataFrame([*rows, ("near", "claim", "end", 1)], columns=MOVES)
    mdp = jb.read_mdp(moves if known else moves.drop(columns="probability"), discount)
    prize = moves[["state", "action"]].drop_duplicates().assign(prize=[0, 0, 1])
    return mdp, {"reward": jb.read_features(prize, mdp), "prior": "normal:0,3"}


def takes(mdp, subjects, episodes):
    log = pd.MultiIndex.from_product([list(subjects), range(episodes)], names=["subject", "episode"]).to_frame(
        index=False
    )
    return jb.read_demonstrations(log.assign(state="start", action="take", next_state="end"), mdp)


def simulated(problem, theta):
    return jb.demonstrations_table(jb.simulate_study(KEY, certain_of(problem, theta)).demos)


def test_each_subject_plays_under_its_own_reward_discount_and_lapse_rate():
    mdp, model = gamble()
    model |= {"discount": "uniform:0,1", "expert": jb.Boltzmann(2.0, "uniform:0,1"), "population": "independent"}
    problem = jb.Problem(mdp, takes(mdp, ["b", "a"], 3000), vary=["prize", "lapse", "discount"], **model)
    own = {"a": (2.0, 0.1, 0.9), "b": (-3.0, 0.4, 0.3)}
    theta = [0, 0.5, 0.5, 1, 1, 1, *np.ravel([own[name] for name in problem.subjects])]
    study = jb.simulate_study(KEY, certain_of(problem, theta))
    first = jb.demonstrations_table(study.demos).query("step == 0")
    for name, (prize, lapse, discount) in own.items():
        chance = (1 - lapse) * expit(2 * discount * 0.8 * prize) + lapse / 2
        assert_share(first[first["subject"] == name]["action"] == "try", chance)
    assert_share(first[first["action"] == "try"]["next_state"] == "near", 0.8)
    truth = study.truth.set_index(["subject", "parameter"])["value"]
    assert (truth["a", "discount"], truth["b", "prize"], truth["", "sd(lapse)"]) == (0.9, -3, 1)


def test_subjects_who_did_different_tasks_play_their_own():
    rows = [(task, "start", action, end, 1) for task in "xyz" for action, end in (("go", task), ("stay", "home"))]
    tasks, rewards = jb.read_mdp(pd.DataFrame(rows, columns=["task", *MOVES]), 0.5), {"x": 1, "y": -2, "z": 3}
    features = pd.DataFrame({"state": [*rewards, "home", "start"], "worth": [*rewards.values(), 0, 0]})
    did = [("a", "x"), ("a", "y"), ("b", "y"), ("b", "z")]
    log = pd.DataFrame([(*one, episode, "start", "stay") for one in did for episode in range(1000)])
    demos = jb.read_demonstrations(log.set_axis(["subject", "task", "episode", "state", "action"], axis=1), tasks)
    problem = jb.Problem(tasks, demos, reward=jb.read_features(features, tasks), prior="normal:0,1")
    played = simulated(problem, [0, 1, 1.5, -0.7]).groupby(["subject", "task"], observed=True)
    assert list(played.groups) == did
    for (subject, task), rows in played:
        assert_share(rows["action"] == "go", expit(0.5 * rewards[task] * {"a": 1.5, "b": -0.7}[subject]))


@pytest.mark.parametrize("kind", ["unknown", "believed", "true"])
def test_the_expert_plans_with_the_draw_s_probabilities_and_the_world_moves_by_them_if_true(kind):
    mdp, model = gamble(known=kind != "unknown")
    if kind != "unknown":
        start, near, end = (mdp.states.position(name, "state") for name in ("start", "near", "end"))
        at = start, mdp.actions.position("try", "action"), np.array([near, end])
        believed = lambda p: jnp.asarray(mdp.to_dense()).at[at].set(jnp.array([p[0], 1 - p[0]]))  # noqa: E731
        model["beliefs"] = jb.Beliefs(believed, {"hope": "uniform:0,1"}, are_true=kind == "true")
    problem = jb.Problem(mdp, takes(mdp, ["a"], 4000), **model)
    first = simulated(problem, [4, 0.7 if problem.parameters[1].startswith("P(end") else 0.3]).query("step == 0")
    assert_share(first["action"] == "try", expit(0.5 * 0.3 * 4))
    assert_share(first[first["action"] == "try"]["next_state"] == "near", 0.8 if kind == "believed" else 0.3)


def test_a_habit_follows_the_last_action_of_the_same_episode():
    mdp = jb.MDP.from_dense(np.ones((1, 2, 1)), 0.9)
    demos, features = jb.Demonstrations.from_episodes(mdp, [[(0, 0)] * 3] * 3000), jb.Features([[[0], [1]]])
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,1", expert=jb.MaxEnt(2.0, repeat=1.5))
    took = (simulated(problem, [0.25])["action"] == "1").to_numpy().reshape(3000, 3)
    assert_share(took[:, 0], expit(0.5))
    assert_share(took[:, 1:][took[:, :-1]], expit(0.5 + 1.5))
    assert_share(took[:, 1:][~took[:, :-1]], expit(0.5 - 1.5))


def test_with_a_horizon_choices_depend_on_the_time_left_and_the_table_keeps_the_times():
    mdp, model = gamble()
    mdp = mdp.with_horizon(2)
    log = pd.DataFrame({"episode": range(4000), "step": [5, 6] * 2000, "state": "start", "action": "take"})
    table = simulated(jb.Problem(mdp, jb.read_demonstrations(log, mdp), **model), [4])
    for step, chance in enumerate([expit(0.5 * 0.8 * 4), 0.5], 5):
        assert_share(table[(table["state"] == "start") & (table["step"] == step)]["action"] == "try", chance)
    assert jb.read_demonstrations(table, mdp).table.time.tolist() == (table["step"] - 5).tolist()


@pytest.mark.parametrize("expert", [jb.MaxEnt(), jb.Boltzmann()], ids=["linear", "general"])
def test_trips_reach_their_goals_by_each_subject_s_routes_and_compile_nothing_for_more_subjects(expert):
    edges = pd.DataFrame([("a", "b"), ("a", "c"), ("b", "c"), ("c", "a")], columns=["state", "next_state"])
    network = jb.read_mdp(edges, 1)
    model = {"reward": jb.read_features(edges.assign(link=1), network), "prior": "normal:-1,1", "expert": expert}

    def played(costs, trips):
        rows = [(who, trip, state) for who in range(len(costs)) for trip in range(trips) for state in "ac"]
        log = pd.DataFrame(rows, columns=["subject", "episode", "state"])
        return simulated(
            jb.Problem(network, jb.read_demonstrations(log, network, goal="last"), **model), [-1, 1, *costs]
        )

    table = played([-0.5, -2], 1500)
    assert jb.read_demonstrations(table, network, goal="last").n_episodes == 3000
    for subject, cost in (("0", -0.5), ("1", -2)):
        assert_share(table[(table["subject"] == subject) & (table["step"] == 0)]["next_state"] == "b", expit(cost))
    with cases.compilations() as compiled:
        played([-1, -2, -3], 1)
    assert not compiled


def test_trips_that_miss_their_goal_are_left_out_so_that_the_rest_can_be_read():
    edges = pd.DataFrame([("a", "b"), ("a", "c"), ("b", "a"), ("c", "a")], columns=["state", "next_state"])
    network = jb.read_mdp(edges, 0.9, horizon=1)
    log = pd.DataFrame({"episode": range(1000), "state": "a", "next_state": "c"})
    problem = jb.Problem(network, jb.read_demonstrations(log, network, goal="last"))
    study = jb.simulate_study(KEY, certain_of(problem, [0, 0, 0]))
    again = jb.read_demonstrations(jb.demonstrations_table(study.demos), network, goal="last")
    assert_share(np.arange(1000) < again.n_episodes, 0.5)
    assert again.mdp.names == ("c",) and f"missed their goal ({1000 - again.n_episodes})" in study.notes[-1]


def test_actions_that_were_not_seen_stay_hidden():
    mdp, model = gamble()
    log = pd.DataFrame({"episode": range(2000), "state": "start", "next_state": "end"})
    table = simulated(jb.Problem(mdp, jb.read_demonstrations(log, mdp), **model), [2])
    first = table.query("step == 0")
    assert first["action"].isna().all() and jb.read_demonstrations(table, mdp).n_decisions == len(table)
    assert_share(first["next_state"] == "near", 0.8 * expit(0.5 * 0.8 * 2))


@pytest.mark.parametrize("counted", [True, False])
def test_decisions_without_episodes_are_made_again_at_their_states(counted):
    mdp, reward = cases.ferry(), np.array([0.0, 0.3, 1.0])
    rows = pd.DataFrame({"state": ["deck", "quay", "deck"], "action": ["sail", "wait", "sail"]})
    size = 10**12 if counted else 2000
    demos = jb.read_demonstrations(rows.assign(count=size) if counted else pd.concat([rows] * size), mdp)
    study = jb.simulate_study(KEY, certain_of(jb.Problem(mdp, demos), reward))
    visits, chances = np.array([[size], [2 * size]]), softmax(cases.swept_q(mdp, [reward])[0, :2], axis=1)
    assert study.demos.visits.tolist() == [size, 2 * size, 0] and "no episodes" in study.notes[0]
    assert (np.abs(study.demos.counts[:2] - visits * chances) <= 4.5 * np.sqrt(visits * chances * (1 - chances))).all()
    assert (jb.read_demonstrations(jb.demonstrations_table(study.demos), mdp).counts == study.demos.counts).all()


@pytest.mark.parametrize("judge", ["return", "regret"])
def test_each_subject_judges_its_own_pairs_again(judge):
    mdp, model = gamble()
    segments = pd.DataFrame(
        [("safe", "start", "take"), ("won", "start", "try"), ("won", "near", "claim"), ("half", "near", "claim")],
        columns=["episode", "state", "action"],
    )
    prizes = np.linspace(0.2, 3, 18)
    other = ["won"] * 17 + ["half"]
    judged = pd.DataFrame({"subject": range(18), "better": "safe", "worse": other, "tie": [0, 1] * 9, "count": 10**6})
    preferences = jb.read_preferences(judged, segments, mdp)
    problem = jb.Problem(mdp, preferences=preferences, judge=judge, judge_alpha=0.7, **model)
    study = jb.simulate_study(KEY, certain_of(problem, [0, 1, *prizes]))
    table = jb.preferences_table(study.preferences)
    lead = np.append(0.5 * prizes[:17], prizes[17]) if judge == "return" else 0.5 * 0.8 * prizes
    chance, won = expit(0.7 * lead), table[table["worse"] == "safe"]["count"].to_numpy()
    assert (np.abs(won - 10**6 * chance) <= 4.5 * np.sqrt(10**6 * chance * (1 - chance))).all()
    assert study.demos is None and jb.read_preferences(table, segments, mdp).n_judgements == 18 * 10**6


@functools.cache
def leaving(limit):
    """Each decision ends an episode with the chance expit(θ), for one subject who leaves at once and one who stays."""
    mdp = jb.read_mdp(pd.DataFrame([("in", "stay", "in", 1), ("in", "leave", "out", 1)], columns=MOVES), 0.0)
    rows = [("quick", episode, 0, "in", "leave") for episode in range(300)]
    rows += [("slow", episode, step, "in", "stay") for episode in range(100) for step in range(limit)]
    demos = jb.read_demonstrations(pd.DataFrame(rows, columns=["subject", "episode", "step", "state", "action"]), mdp)
    features = jb.read_features(pd.DataFrame({"state": "in", "action": ["stay", "leave"], "haste": [0, 1]}), mdp)
    return jb.Problem(mdp, demos, reward=features, prior="normal:0,1")


def test_episodes_are_checked_by_subject_under_the_study_s_time_limit():
    check = jb.check_episodes(certain_of(leaving(4), [0, 1, 0.5, -1]))
    summary, studies = check.summary("subject"), len(check.length) - 1
    assert summary[["length", "usual_end"]].to_numpy().tolist() == [[1, 1], [4, 0]]
    for (_, row), chance in zip(summary.iterrows(), expit([0.5, -1]), strict=True):
        lengths = np.append(chance * (1 - chance) ** np.arange(3), (1 - chance) ** 3)
        mean, ended = lengths @ np.arange(1, 5), 1 - (1 - chance) ** 4
        sd = np.sqrt((lengths @ np.arange(1, 5) ** 2 - mean**2) / row["episodes"])
        assert abs(row["length_simulated"] - mean) < 4.5 * sd / np.sqrt(studies)
        assert abs(row["usual_end_simulated"] - ended) < 4.5 * np.sqrt(ended * (1 - ended) / row["episodes"] / studies)
        # The width between the 5% and 95% points of 99 normal draws has a standard error of 0.29 sds.
        assert abs((row["length_q95"] - row["length_q05"]) / sd - 3.29) < 4.5 * 0.29


def test_a_log_that_stops_at_a_risky_action_ended_there():
    study = jb.balloon_study(0, subjects=2)
    mdp = jb.read_mdp(study.transitions, 1)
    model = {"reward": jb.read_features(study.features, mdp), "prior": "normal:0,2", "vary": "none"}
    logs = study.demos, study.demos.drop(columns="next_state")
    seen, unseen = (
        jb.check_episodes(certain_of(jb.Problem(mdp, jb.read_demonstrations(log, mdp), **model), [1, 0]))
        for log in logs
    )
    assert (seen.end == unseen.end).all() and {seen.end_name(end) for end in seen.end[0]} == {"banked", "burst"}


def test_bad_input_is_refused():
    with pytest.raises(jb.InputError, match="no study to simulate"):
        jb.simulate_study(KEY, certain_of(jb.Problem(cases.ferry()), [0, 0, 0]))
    with pytest.raises(jb.InputError, match="expected 4 parameters"):
        jb.replay(KEY, leaving(4), [0])
    with pytest.raises(jb.InputError, match="no episodes to play again"):
        jb.check_episodes(cases.ferry_posterior())
    with pytest.raises(jb.NotConvergedError):
        jb.simulate_study(KEY, dataclasses.replace(cases.ferry_posterior(), target_ess=1e9))
