"""Rewards that depend on the last state or action, against value iteration over every history, written out here."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from test_links_and_choices import frame
from test_study_tables import Learner, refused

import jbirl as jb

pytestmark = pytest.mark.filterwarnings("ignore::jbirl.InputWarning")

MOVES = frame(
    "state,action,next_state,probability / a,go,b,0.8 / a,go,a,0.2 / a,stay,a,1 / b,go,c,0.6 / b,go,end,0.4 / "
    "b,back,a,1 / c,back,b,1 / c,go,end,1"
)
STEPS = frame(
    "episode,step,state,action / 1,0,a,go / 1,1,b,back / 1,2,a,stay / 1,3,a,go / 1,4,b,go / 1,5,end, / "
    "2,0,c,back / 2,1,b,go / 2,2,c,back"
)
STATES, DISCOUNT = ["a", "b", "c", "end"], 0.9


def random_rewards(seed, column, keys):
    """Rows for every first decision, and for some of what can come before."""
    generator = np.random.default_rng(seed)
    defaults = (MOVES[keys] if len(keys) > 1 else pd.DataFrame({"state": STATES})).drop_duplicates()
    before = MOVES[["next_state", column.removeprefix("previous_")]].set_axis(["state", column], axis=1)
    specific = defaults.merge(before.drop_duplicates()).sample(frac=0.6, random_state=seed)
    rows = pd.concat([defaults, specific], ignore_index=True)
    return rows.assign(reward=generator.normal(size=len(rows)))


def by_hand(rewards, column, soft):
    """Q and V by (what came before, state), for everything that might."""
    table = {tuple(row[:-1]): row[-1] for row in rewards.fillna("").itertuples(index=False)}

    def paid(before, **move):
        keys = [move.get(name) for name in rewards.columns[:-2]]
        return table.get((*keys, before), table.get((*keys, ""), 0.0))

    places = list(itertools.product(["", *STATES, "go", "stay", "back"], STATES))
    values, moves = dict.fromkeys(places, 0.0), MOVES.to_dict("records")
    for _ in range(150):
        q = {place: {} for place in places}
        for (before, state), move in itertools.product(places, moves):
            if move["state"] == state:
                ahead = values[move[column.removeprefix("previous_")], move["next_state"]]
                gain = move["probability"] * (paid(before, **move) + DISCOUNT * ahead)
                q[before, state][move["action"]] = q[before, state].get(move["action"], 0) + gain
        best = (lambda options: np.logaddexp.reduce(options)) if soft else max
        values = {at: best([*q[at].values()]) if q[at] else paid(at[0], state=at[1]) for at in places}
    return q, values


KEYS = st.sampled_from([["state"], ["state", "action"], ["state", "next_state"], ["state", "action", "next_state"]])
COLUMNS = st.sampled_from(["previous_state", "previous_action"])


@pytest.mark.slow
@pytest.mark.long
@settings(max_examples=12)
@given(st.integers(0, 99), COLUMNS, KEYS)
def test_the_likelihood_is_that_of_an_expert_who_plans_with_the_past(seed, column, keys):
    rewards, world = random_rewards(seed, column, keys), jb.read_mdp(MOVES, DISCOUNT)
    q = by_hand(rewards, column, soft=True)[0]
    steps = STEPS.assign(before=STEPS.groupby("episode")[column.removeprefix("previous_")].shift().fillna("")).dropna()
    expected = sum(q[b, s][a] - logsumexp([*q[b, s].values()]) for s, a, b in steps.iloc[:, 2:].to_numpy())
    features = jb.read_features(rewards.rename(columns={"reward": "gain"}), world)
    problem = jb.Problem(
        world, jb.read_demonstrations(STEPS, world), reward=features, prior="normal:0,1", expert=jb.MaxEnt()
    )
    assert problem.log_likelihood(np.ones(1)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("column", ["previous_state", "previous_action"])
def test_solve_lists_the_user_s_states_with_only_what_can_come_before(command, column):
    rewards = random_rewards(0, column, ["state"])
    MOVES.to_csv("moves.csv", index=False)
    rewards.to_csv("rewards.csv", index=False)
    assert command(f"solve --transitions moves.csv --rewards rewards.csv --discount {DISCOUNT} --out .")[0] == 0
    found = pd.read_csv(Path("values.csv")).fillna("").set_index([column, "state"])["value"]
    can_occur = {*MOVES[[column.removeprefix("previous_"), "next_state"]].itertuples(index=False, name=None)}
    assert set(found.index) == can_occur | {("", state) for state in STATES}
    np.testing.assert_allclose(found, [*map(by_hand(rewards, column, soft=False)[1].get, found.index)], atol=1e-4)


def history_problem(**options):
    world = jb.read_mdp(MOVES, DISCOUNT)
    features = jb.read_features(
        random_rewards(1, "previous_state", ["state", "action"]).rename(columns={"reward": "gain"}), world
    )
    return jb.Problem(world, jb.read_demonstrations(STEPS, world), reward=features, prior="normal:0,1", **options)


def test_tables_are_read_and_written_in_the_user_s_states_even_after_saving():
    problem = history_problem()
    wide = jb.MDP.from_dataset(problem.mdp.to_dataset())
    table = jb.demonstrations_table(demos := jb.read_demonstrations(STEPS, wide))
    assert demos.fingerprint == problem.demos.fingerprint == jb.read_demonstrations(table, wide).fingerprint
    assert table["previous_state"].fillna("-").tolist() == [*"-abaa-cb"] and table["state"].tolist() == [*"abaabcbc"]
    assert problem.with_demos(jb.read_demonstrations(STEPS, jb.read_mdp(MOVES, 0.9))).fingerprint == problem.fingerprint
    policy = np.asarray(problem.expert_policy(np.ones(1)), float)
    np.testing.assert_allclose(jb.read_policy(jb.policy_table(wide, policy), wide), policy, atol=1e-6)
    plain = jb.read_policy(frame("state,action,probability / a,go,1 / b,go,1 / c,go,1"), wide)
    assert (plain[~wide.terminal, wide.actions.find("go")] == 1).all()


def test_trips_to_goals_have_the_chance_of_their_path_among_all():
    streets = frame("state,next_state / a,b / b,a / b,c / c,b / a,c / c,d / b,d")
    trips, world = frame("path / a b a c / a c b d / b c"), jb.read_mdp(streets, 1)
    back = streets.assign(previous_state=streets["next_state"]).merge(
        streets.set_axis(["previous_state", "state"], axis=1)
    )
    features = jb.read_features(pd.concat([streets.assign(back=0), back.assign(back=1)]).assign(street=1), world)
    demos = jb.read_demonstrations(trips, world, path="path", goal="last")
    problem = jb.Problem(world, demos, reward=features, prior="normal:0,1", expert=jb.MaxEnt())

    def paths(nodes, goal, left):
        """The total reward of every way on to the goal."""
        if nodes[-1] == goal or not left:
            return [0.0] if nodes[-1] == goal else []
        onward = streets["next_state"][streets["state"] == nodes[-1]]
        return [paid(nodes[-2:] + node) + rest for node in onward for rest in paths(nodes + node, goal, left - 1)]

    def paid(nodes):
        return -2.0 - 1.0 * (len(nodes) == 3 and nodes[0] == nodes[2])

    expected = sum(
        sum(paid(trip[max(at - 2, 0) : at + 1]) for at in range(1, len(trip))) - logsumexp(paths(trip[0], trip[-1], 8))
        for trip in trips["path"].str.replace(" ", "")
    )
    assert problem.log_likelihood(np.array([-1.0, -2.0])) == pytest.approx(expected, abs=1e-4)


def test_tasks_have_only_their_own_copies_and_a_shared_row_beats_a_task_s_default():
    tasks = jb.read_mdp(frame("task,state,next_state / x,a,b / x,b,c / y,d,b / y,b,c"), 1)
    rows = "task,state,previous_state,reward / ,a,,0 / ,b,,1 / ,c,,0 / ,d,,0 / ,b,a,5 / x,b,,2"
    rewards = jb.read_rewards(frame(rows), tasks)
    table = jb.solve_tasks(jb.with_history(tasks, rewards.history), rewards, jb.Boltzmann())
    at_b = table[table["state"] == "b"].astype(object).fillna("")[["task", "previous_state", "value"]]
    assert sorted(at_b.to_numpy().tolist()) == [["x", "", 2], ["x", "a", 5], ["y", "", 1], ["y", "d", 1]]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("state,previous_state,f / a,,0 / a,c,1", "row 2: the previous_state 'c' cannot lead to state 'a'"),
        ("state,previous_action,f / a,,0 / c,stay,1", "row 2: the previous_action 'stay' cannot lead to state 'c'"),
        ("state,previous_state,f / a,,0 / a,z,1", "row 2: unknown state 'z'"),
        ("state,previous_state,f / a,b,1", "add rows with that cell empty"),
        ("state,previous_state,previous_action,f / a,b,back,1", "not on both"),
    ],
)
def test_a_past_that_cannot_be_is_refused(rows, cause):
    with refused(cause):
        jb.read_features(frame(rows), jb.read_mdp(MOVES, DISCOUNT))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (STEPS.drop(index=2), "row 3: .* needs the decision before this one"),
        (STEPS.drop(columns="step").dropna().assign(count=2), "counts do not have"),
        (STEPS[["state", "action"]].dropna().iloc[[0, 5]], "row 1: .* this decision cannot lead to"),
    ],
)
def test_decisions_whose_past_is_unknown_are_refused(steps, cause):
    with refused(cause):
        jb.read_demonstrations(steps, history_problem().mdp)


def test_a_learner_does_not_plan_with_a_history():
    with refused("learns instead"):
        history_problem(expert=Learner())
