"""Predictions against published values, dense linear algebra and long simulations."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import CERTAIN, FEATURES, IN_TASKS, SUBJECTS, TRANSITIONS, model, study, walks

import jbirl as jb
from jbirl.analysis.whatif.chains import Chain
from jbirl.fast.shortcut import switched_off

TIME_AND_SUN = [1.5, 0.4]


def means(problem, theta, case="baseline", **question):
    return jb.predict(problem, draws=np.atleast_2d(theta), **question).summary().loc[case, "mean"]


def rows(columns, *values):
    return pd.DataFrame(values, columns=columns.split())


def middle(problem):
    return np.median(problem.sample_prior(jax.random.key(0), 5).draws, axis=0)


def test_the_corridor_s_visits(reference_data):
    mdp = jb.read_mdp(reference_data / "corridor" / "transitions.csv", 0.9)
    found = means(jb.Problem(mdp, expert=jb.Boltzmann(2.0)), [-0.3, -0.1, 0.2], start="hall")
    np.testing.assert_allclose(found["visits"], [3.007290, 2.780425, 1], atol=1e-6)
    assert (found["length"].item(), found["value"].item()) == pytest.approx((5.787715, -0.318739), abs=1e-6)


def test_the_demand_for_engines(reference_data):
    mdp = jb.read_mdp(reference_data / "bus" / "transitions.csv", 0.9999)
    features = jb.read_features(reference_data / "bus" / "features.csv", mdp)
    problem = jb.Problem(mdp, reward=features, prior="uniform:0,30", expert=jb.MaxEnt())
    curve = jb.predict(problem, draws=[[10.0, 2.293]], set={"replacement_cost": "2,13"}, long_run=True)
    yearly = [12 * curve.draws("action", "replace", f"scenario replacement_cost={cost}")[0] for cost in (2, 13)]
    assert yearly == pytest.approx([1.53393, 0.104925], rel=2e-5)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.booleans())
def test_a_chain_s_visits_and_long_run_are_those_of_its_powers(seed, has_cycles):
    generator = np.random.default_rng(seed)
    is_edge = generator.random((6, 6)) < 0.3
    is_edge = (
        is_edge | np.diag(~is_edge.any(axis=1)) if has_cycles else np.triu(is_edge, 1) | np.eye(6, k=5, dtype=bool)
    )
    weights = is_edge * generator.uniform(0.2, 1, (2, 6, 6))
    moves, start = weights / weights.sum(axis=2, keepdims=True).clip(1e-9), generator.random((2, 1, 6))
    chain, edges = Chain(*np.nonzero(is_edge), 6), moves[:, is_edge].T
    if has_cycles:
        # Staying half the time leaves the long run as it is, and ends any period.
        found, expected = chain.long_run, start @ np.linalg.matrix_power((moves + np.eye(6)) / 2, 2**20)
    else:
        found, expected = chain.visits, start @ np.linalg.inv(np.eye(6) - moves)
    np.testing.assert_allclose(found(start[:, 0].T, edges), expected[:, 0].T, atol=1e-7)


QUICK = ["maxent on arrival", "all settings inferred", "horizon", "subjects in tasks", "routes"]
SLOW = ["discount 1", "unknown probabilities", "beliefs", "routes with lapses", "subjects on routes", "own agent"]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_exact_predictions_agree_with_long_simulations(name):
    problem, times = model(name), 400
    theta, tasks, steps = middle(problem), problem.in_tasks.mdp, None if "routes" in name else 5
    played = jb.replay(jax.random.key(0), problem, theta, times=times).table
    found, copy = means(problem, theta, steps=steps), played.episode // problem.demos.n_episodes
    # Episodes are numbered as they were played, and the study's own are cut after five decisions.
    is_end = tasks.is_terminal(played.task, played.next_state)
    for quantity, label, counts in (
        ("action", played.action, 1.0),
        ("visits", played.state, 1.0),
        ("ends", played.next_state, is_end),
    ):
        labels = tasks.actions if quantity == "action" else tasks.states
        totals = np.zeros((times, len(labels)))
        np.add.at(totals, (copy, label), counts / problem.demos.n_episodes)
        if quantity == "visits":
            np.add.at(totals, (copy, played.next_state), is_end / problem.demos.n_episodes)
        exact = found[quantity].reindex(labels, fill_value=0).to_numpy()
        error = np.maximum(totals.std(axis=0), np.sqrt(exact / problem.demos.n_episodes)) / np.sqrt(times)
        assert (np.abs(totals.mean(axis=0) - exact) <= 4.5 * error + 1e-9).all()


@pytest.mark.parametrize("on", ["occupying", "arrival"])
def test_features_and_the_value_agree_for_an_all_but_optimal_expert(on):
    problem = study(discount=1, horizon=5, features=FEATURES, expert=jb.Boltzmann(1e6), reward_on=on)
    found = means(problem, TIME_AND_SUN)
    assert found["feature"] @ TIME_AND_SUN == pytest.approx(found["value"].item(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.long
def test_flows_on_a_network_are_those_of_the_plain_path_with_a_link_closed():
    town = jb.random_town(0, 4, trips=30, destinations=3)
    network = jb.read_mdp(town.network, 1)
    trips, features = jb.read_demonstrations(town.trips, network, goal="last"), jb.read_features(town.features, network)
    problem = jb.Problem(network, trips, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    used = jb.demonstrations_table(problem.demos)
    link = "B2-C2"
    question = {"draws": town.truth[None], "change": rows("state closed", (link, 1))}
    quick = jb.predict(problem, **question)
    with switched_off():
        pd.testing.assert_frame_equal(quick.summary(), jb.predict(problem, **question).summary(), atol=1e-8)
    starts = (used.groupby(["task", "episode"])["state"].first() == link).mean()
    assert quick.draws("visits", link, "scenario") == pytest.approx(starts, abs=1e-9)


def test_subjects_count_alike_and_each_is_set_from_its_own_value():
    problem = study(features=FEATURES, vary=None, rows=lambda log: log[log.episode < 7])
    theta, pooled = middle(problem), problem.pooled
    own = [np.asarray(problem.theta_of(theta, name)) for name in problem.subjects]
    each = [means(pooled, one * [2, 1], start="hall") for one in own]
    np.testing.assert_allclose(means(problem, theta, "scenario", set={"time": "2*time"}), np.mean(each, axis=0), 1e-6)
    np.testing.assert_allclose(means(problem, theta, subject="Bo"), means(pooled, own[1]), 1e-6)


def test_a_given_covariate_moves_each_subject_by_its_effect():
    problem = model("subjects")
    theta = pd.Series(middle(problem), problem.parameters)
    for column, value, x in (
        ("hand", "right", {"hand[right]": 1.0 * (SUBJECTS.hand != "right")}),
        ("age", 50, {"age": (50 - SUBJECTS.age) / SUBJECTS.age.std()}),
    ):
        moved, ((effect, gaps),) = theta.copy(), x.items()
        for name in ("time", "sun"):
            moved[[f"{name}[{one}]" for one in SUBJECTS.subject]] += theta[f"{name}:{effect}"] * gaps.to_numpy()
        found = means(problem, theta, "scenario", given={column: (SUBJECTS[column][0], value)})
        np.testing.assert_allclose(found, means(problem, moved), 1e-6)


def test_fixed_parameters_can_be_set():
    problem = study(features=FEATURES, prior={"time": 1.5, "sun": "normal:0,1"})
    changed = means(problem, [0.4], "scenario", set={"time": "time+1", "alpha": 3, "discount": 0.5, "repeat": 1})
    other = study(discount=0.5, features=FEATURES, expert=jb.Boltzmann(3.0, repeat=1.0))
    np.testing.assert_allclose(changed, means(other, [2.5, 0.4]), 1e-6)


def test_counted_starts_give_totals():
    problem, starts = (
        study(IN_TASKS, features=FEATURES),
        rows("state task count", ("hall", "steep", 3), ("door", "", 8)),
    )
    parts = [("hall", "steep", 3), ("door", "steep", 4), ("door", "flat", 4)]
    expected = sum(count * means(problem, TIME_AND_SUN, start=state, task=task) for state, task, count in parts)
    np.testing.assert_allclose(means(problem, TIME_AND_SUN, starts=starts), expected, 1e-6)


ENDLESS = pd.concat([TRANSITIONS, rows("state action next_state probability", ("exit", "wait", "hall", 1.0))])


def test_endless_episodes_are_as_long_as_those_observed():
    problem = study(ENDLESS, features=FEATURES, rows=lambda log: log[log.step <= log.episode % 3])
    expected = np.mean([means(problem, TIME_AND_SUN, steps=steps) for steps in (1, 2, 3)], axis=0)
    np.testing.assert_allclose(means(problem, TIME_AND_SUN), expected, 1e-6)


MOVE = "state action next_state probability"
SHED = rows(f"{MOVE} time sun", ("yard", "wait", "shed", 1, None, None), ("shed", "go", "exit", 1, -2, 3))


def without(transitions, state, action):
    return transitions[(transitions.state != state) | (transitions.action != action)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "transitions", "features"),
    [
        (rows("state action closed", ("door", "back", 1)), without(TRANSITIONS, "door", "back"), FEATURES),
        (rows(MOVE, ("door", "back", "hall", 0)), without(TRANSITIONS, "door", "back"), FEATURES),
        (
            rows(MOVE, ("hall", "go", "hall", 0), ("hall", "go", "yard", 0.3)),
            TRANSITIONS.assign(next_state=TRANSITIONS.next_state.mask(TRANSITIONS.index == 2, "yard")),
            FEATURES,
        ),
        (rows("state sun", ("yard", 5)), TRANSITIONS, FEATURES.assign(sun=[0, 0.2, 5, 0.5])),
        (SHED, pd.concat([TRANSITIONS, SHED[MOVE.split()]]), pd.concat([FEATURES, SHED[["state", "time", "sun"]][1:]])),
    ],
)
def test_a_change_gives_what_the_whole_files_do(change, transitions, features):
    problem, world = study(features=FEATURES), jb.read_mdp(transitions, 0.9)
    own = jb.read_features(features, world)
    expected = means(jb.Problem(world, reward=own, prior="normal:0,1"), TIME_AND_SUN, start="hall")
    function = jb.RewardFunction(lambda weights: own.values @ weights, own.names)
    for scenario in ({"change": change}, {"mdp": transitions, "features": features}, {"mdp": world, "features": own}):
        found = means(problem, TIME_AND_SUN, "scenario", **scenario)
        np.testing.assert_allclose(found[expected.index], expected, 1e-6)
    found = means(problem, TIME_AND_SUN, "scenario", mdp=world, features=function)
    assert found["length"].item() == pytest.approx(expected["length"].item(), 1e-5)


def test_a_change_in_one_task_leaves_the_others():
    problem = study(IN_TASKS, features=FEATURES)
    change = [
        rows("task state action closed", ("steep", "door", "back", 1)),
        rows("task state sun", ("steep", "yard", 2)),
    ]
    assert means(problem, TIME_AND_SUN, "difference", change=change, task="flat").abs().max() < 1e-6
    everywhere = [one.drop(columns="task") for one in change]
    steep = [means(problem, TIME_AND_SUN, "scenario", change=one, task="steep") for one in (change, everywhere)]
    np.testing.assert_allclose(*steep, 1e-6)


@pytest.mark.slow
def test_inferred_probabilities_that_a_change_does_not_touch_stay_each_draw_s_own():
    problem = study(TRANSITIONS.drop(columns="probability"), features=FEATURES)
    theta = middle(problem)
    known = jb.transitions_table(problem.mdp.with_probabilities(problem.dynamics.on_host(theta[None, 2:])[0]))
    change = rows(MOVE, ("door", "go", "exit", 0.9), ("door", "go", "hall", 0.1))
    found = means(problem, theta, "scenario", change=change)
    np.testing.assert_allclose(
        found, means(study(known, features=FEATURES), theta[:2], "scenario", change=change), 1e-5
    )
    with pytest.raises(jb.InputError, match="were inferred"):
        means(problem, theta, change=change[:1])


@pytest.mark.slow
def test_a_state_that_loses_every_action_is_avoided_and_is_no_free_end():
    change = rows("state action closed", ("yard", "go", 1), ("yard", "back", 1), ("door", "wait", 1))
    world = pd.concat([CERTAIN, rows(MOVE, ("hall", "back", "yard", 1.0))])
    found = means(study(world, 1, features=FEATURES), TIME_AND_SUN, "scenario", change=change)
    assert found["visits"]["yard"] == 0 and found["ends"]["exit"] == pytest.approx(1)


class Forgetful(jb.Agent):
    """A planner that pretends to have a memory, so that it is simulated."""

    plans = True

    def logits(self, memory, here):
        return self.alpha * here.q

    def update(self, memory, step):
        return memory


@pytest.mark.slow
def test_a_simulation_finds_the_exact_answer_within_its_stated_error():
    draws = np.random.default_rng(0).normal(TIME_AND_SUN, 0.3, (20, 2))
    question = {"draws": draws, "steps": 4, "change": rows("state action closed", ("door", "back", 1))}
    simulated = jb.predict(study(features=FEATURES, expert=Forgetful()), **question)
    exact, found = jb.predict(study(features=FEATURES), **question).summary(), simulated.summary()
    gap = (found["mean"] - exact["mean"]).dropna().abs()
    assert not simulated.is_exact and (gap <= 4.5 * found["simulation_error"][gap.index] / np.sqrt(20) + 1e-9).all()
    errors = simulated.draws("length") - jb.predict(study(features=FEATURES), **question).draws("length")
    assert 0.5 < errors.std() / found["simulation_error"]["baseline", "length", ""] < 2


TRAP = rows(MOVE, ("exit", "wait", "exit", 1.0), ("hall", "back", "cell", 1.0), ("cell", "wait", "cell", 1.0))


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"long_run": True}, "can end at state 'exit'"),
        ({"set": {"time": "tme*2"}}, "unknown parameter 'tme'"),
        ({"set": {"alpha": -1}}, "alpha must be"),
        ({"set": {"alpha": "time"}}, "was not inferred"),
        ({"set": {"time": "1,2", "sun": [1, 2]}}, "only one parameter"),
        ({"given": {"age": (1, 2)}}, "no covariates"),
        ({"start": "exit"}, "no action is on offer"),
        ({"steps": 0}, "whole number"),
        ({"change": rows("state closed", ("exit", 1))}, "in the scenario.* stranded"),
        ({"change": rows(MOVE, ("hall", "go", "door", 0.2))}, "row 1: .* sum to 0.5"),
        ({"change": SHED[MOVE.split()]}, "no reward.*state 'shed'"),
        ({"change": rows("state action closed", ("hall", "back", 1))}, "no such move"),
        ({"change": rows("state moon", ("hall", 1))}, "unknown feature 'moon'"),
    ],
)
def test_refusals(question, cause):
    with pytest.raises(jb.InputError, match=cause):
        means(study(features=FEATURES), TIME_AND_SUN, **question)


def test_a_long_run_that_depends_on_the_start_needs_one():
    problem = jb.Problem(jb.read_mdp(pd.concat([TRANSITIONS, TRAP]), 0.9))
    with pytest.raises(jb.InputError, match="depends on the start"):
        means(problem, np.zeros(5), long_run=True)
    rates, late = (means(problem, np.zeros(5), start="door", **how) for how in ({"long_run": True}, {"steps": 3000}))
    np.testing.assert_allclose(rates["visits"], late["visits"] / 3000, atol=0.005)


def test_a_cycle_that_pays_is_refused():
    problem = model("routes")
    with pytest.raises(jb.InputError, match="in the scenario, at discount 1 the values are infinite"):
        means(problem, middle(problem), set={"junction": 9})


def with_light(log):
    return log.assign(light=np.where(log.episode % 4, "day", "night"))


def lit(rows=with_light, **model):
    plain = study(features=FEATURES)
    demos = jb.read_demonstrations(rows(walks(TRANSITIONS)), plain.mdp, keep=["light"])
    return jb.Problem(plain.mdp, demos, reward=plain.reward, prior="normal:0,1", within="sun:light", **model)


def test_each_episode_is_in_its_own_condition_unless_one_is_given():
    problem, theta = lit(vary="none"), [*TIME_AND_SUN, -1.0]
    night, day = (means(study(features=FEATURES), [1.5, sun]) for sun in (0.4, -0.6))
    np.testing.assert_allclose(means(problem, theta), 0.25 * night + 0.75 * day, 1e-6)
    found = means(problem, theta, "difference", given={"light": ("night", "day")})
    np.testing.assert_allclose(found, day - night, atol=1e-6)
    with pytest.raises(jb.InputError, match="light changes within episodes"):
        means(lit(lambda log: log.assign(light=log.step % 2 * 0.3), vary="none"), theta)


@pytest.mark.parametrize("by", ["episode", "decision"])
def test_types_are_weighted_by_their_shares_and_their_switches(by):
    problem, plain = study(features=FEATURES, vary=None, types=2, type_by=by), study(features=FEATURES)
    own, shares = np.array([TIME_AND_SUN, [-1.0, 2.0]]), np.array([0.7, 0.3])
    switch = np.array([[0.9, 0.1], [0.4, 0.6]]) if by == "decision" else np.eye(2)
    theta = np.concatenate([own.T.ravel(), shares, switch.ravel()])[: len(problem.parameters)]
    moves = [np.einsum("sa,sat->st", plain.expert_policy(one), plain.mdp.to_dense()) for one in own]
    chain = np.einsum("jst,jk->jskt", moves, switch).reshape(8, 8)
    visits = np.kron(shares, [1, 0, 0, 0]) @ np.linalg.inv(np.eye(8) - chain)
    np.testing.assert_allclose(means(problem, theta)["visits"], visits.reshape(2, 4).sum(axis=0), 1e-4)


@pytest.mark.slow
def test_a_learner_s_choices_and_winnings_are_those_worked_out_by_hand():
    """Two trials of a bandit, in which `a` pays 1 and `b` nothing."""
    log = pd.DataFrame({"subject": [1, 1, 2, 2], "episode": [1, 2, 1, 2], "action": [*"abba"], "won": [1, 0, 0, 1]})
    agent = jb.QLearning(learning_rate=0.5, outcomes=["won"])
    mdp, demos, _ = jb.read_world_of_log(log, 0.9, expert=agent)
    problem = jb.Problem(mdp, demos, expert=agent, prior="normal:0,5", vary="none")
    weights = np.linspace(1, 8, 30)
    found = jb.predict(problem, draws=weights[:, None], change=rows("action closed", ("b", 1)))
    expected = (0.5 + 0.5 * 0.5 + 0.5 / (1 + np.exp(-0.5 * weights))) / 2
    error = found.summary()["simulation_error"]["baseline", "action", "a"] / np.sqrt(len(weights))
    assert found.draws("action", "a").mean() == pytest.approx(expected.mean(), abs=4.5 * error)
    np.testing.assert_allclose(found.draws("feature", "won"), found.draws("action", "a"))
    np.testing.assert_allclose(found.draws("feature", "won", "scenario"), 1)


def test_a_closed_link_carries_nothing_and_is_mapped():
    town = jb.random_town(0, 4, trips=20, destinations=2)
    network, features = jb.read_links(town.links, 1, nodes=town.nodes, use=["minutes", "junction"])
    trips = jb.read_demonstrations(town.paths, network, path="route", goal="last")
    problem = jb.Problem(network, trips, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    change = rows("link closed minutes", ("B2-C2", 1, None), ("B3-C3", 0, 50))
    found = jb.predict(problem, draws=[[-2.0, -1.0]], change=change, start="A2-B2", task="C2-D2")
    flows = found.summary()["mean"].xs("visits", level="quantity")
    assert flows["baseline", "B2-C2"] > 0.5 and flows["scenario", "B2-C2"] == 0 and flows["scenario", "B3-C3"] < 1e-20
    assert flows["scenario", "C2-D2"] == pytest.approx(1)
    assert [ax.get_title() for ax in jb.plot_prediction(found).axes[::2]] == found.cases
