"""The commands that take a run, where it was read from links, choices or stages, or has a history."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from test_history import MOVES, STEPS, history_problem
from test_links_and_choices import CHOICES, LINKS, NODES, TRIPS, frame, logit
from test_predict_commands import from_the_prior
from test_study_tables import STAGES, refused, two_step

import jbirl as jb

pytestmark = [pytest.mark.filterwarnings("ignore::jbirl.InputWarning"), pytest.mark.slow]

WEIGHTS = {"cost": -0.5, "time": -0.1, "car": 1.0, "walk": 0.3}


def choosing(**options):
    mdp, demos, features = jb.read_choices(CHOICES, constants=True)
    return jb.Problem(mdp, demos, reward=features, prior="normal:0,0.2", **options)


def driving(links):
    mdp, features = jb.read_links(links, 1, nodes=NODES)
    trips = jb.read_demonstrations(TRIPS, mdp, path="path", goal="last")
    return jb.Problem(mdp, trips, reward=features, prior="uniform:-2,-1", expert=jb.MaxEnt())


def means(prediction, case, quantity):
    return prediction.summary().loc[case].loc[quantity, "mean"]


def bits(run):
    return pd.read_csv(f"{run}/evaluation.csv", index_col=0)["value"]["model_bits"]


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        ("link,minutes / 4,0.5", LINKS.assign(minutes=[1, 1.5, 2, 3, 0.5, 1])),
        ("link,from,to,minutes / 7,s,w,0.5 / 5,,,3", frame("link,from,to,minutes / 7,s,w,0.5 / 5,w,o,3")),
    ],
)
def test_changed_links_predict_as_a_network_that_always_had_them(change, changed):
    theta, whole = (
        np.array([[-1.0, -1.5, -0.5, -0.2]]),
        pd.concat([LINKS, changed]).drop_duplicates("link", keep="last"),
    )
    found = means(jb.predict(driving(LINKS), draws=theta, change=frame(change)), "scenario", "visits")
    expected = means(jb.predict(driving(whole), draws=theta), "baseline", "visits")
    pd.testing.assert_series_equal(found.sort_index(), expected.sort_index(), atol=1e-6)


def test_a_closed_link_carries_no_trips_but_those_that_start_there():
    prediction = jb.predict(driving(LINKS), draws=-np.ones((1, 4)), change=frame("link,closed / 1,1"))
    assert (
        means(prediction, "baseline", "visits")["1"]
        > 1 / 4
        == pytest.approx(means(prediction, "scenario", "visits")["1"])
    )


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        ("action,cost / car,9", CHOICES.assign(cost=[1, 9, 2, 9, 0, 9, 0])),
        ("subject,situation,action,closed / a,2,bus,1", CHOICES.drop(index=2)),
        ("situation,action,time / 1,car,40", CHOICES.assign(time=[30, 40, 20, 15, 60, 40, 25])),
        (
            "subject,situation,action,cost,time / a,1,walk,0,5",
            pd.concat([CHOICES, CHOICES[:1].assign(action="walk", cost=0, time=5)]),
        ),
        (
            "action,cost,time / tram,1,9",
            pd.concat([CHOICES, CHOICES.iloc[[0, 2, 5]].assign(action="tram", cost=1, time=9)]),
        ),
    ],
)
def test_changed_choices_have_the_logit_s_shares(change, changed):
    rows = changed.reset_index(drop=True)
    utility = rows.join(pd.get_dummies(rows["action"], dtype=float))[[*WEIGHTS]] @ np.array([*WEIGHTS.values()])
    expected = (
        utility.groupby([rows["subject"], rows["situation"]]).transform(softmax).groupby(rows["action"]).sum() / 3
    )
    prediction = jb.predict(choosing(vary="none"), draws=np.array([[*WEIGHTS.values()]]), change=frame(change))
    np.testing.assert_allclose(means(prediction, "scenario", "action")[expected.index], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("link,closed / 9,1", "row 1: unknown link '9'"),
        ("link,miles / 4,1", "unknown feature 'miles'"),
        ("link,from,to,minutes / 4,o,n,1", "row 1: the link's 'to' is not what it was"),
        ("link,from,to,minutes / 7,e,far,1", "row 1: this link has a new node"),
        ("link,from,to / 7,e,o", "row 1: link '7' could not be entered before, so give its 'minutes'"),
        ("action,cost / tram,1", "row 1: this alternative is new there, so it needs every feature"),
        ("situation,action,cost / 7,bus,1", "row 1: unknown situation '7'"),
        ("subject,situation,action,closed / b,1,bus,1", "row 1: this alternative is not on offer there"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused_by_its_row(change, cause):
    problem = driving(LINKS) if change.startswith("link") else choosing(vary="none")
    with refused(cause):
        jb.predict(problem, draws=-np.ones((1, 4)), change=frame(change))


@pytest.mark.parametrize("vary", ["none", None])
def test_new_choices_are_scored_and_simulated_ones_fit_again(command, vary):
    run = from_the_prior(choosing(vary=vary), 1)
    jb.save_run(run, "run")
    new = frame(
        "subject,situation,action,chosen,time,cost / a,1,walk,1,9,0 / a,1,bus,0,7,2 / a,8,bus,0,1,1 / a,8,tram,1,2,3"
    )
    new.assign(age=30).to_csv("new.csv", index=False)
    status, output = command("evaluate run --choices new.csv")
    weights = dict(zip(WEIGHTS, run.problem.theta_of(run.flat_draws[0], None if vary else "a"), strict=True))
    expected = logit(new.assign(car=0, walk=[1, 0, 0, 0]), weights) / 2 / np.log(2)
    assert status == 0 and bits("run") == pytest.approx(expected, abs=1e-5), output
    status, output = command("simulate run")
    mdp, demos, features = jb.read_choices("run/simulated.csv")
    assert "--choices run/simulated.csv" in output and (mdp.states, demos.n_decisions) == (run.problem.mdp.states, 3)
    np.testing.assert_array_equal(features.values, run.problem.reward.values)


def test_trips_are_scored_by_their_paths_on_the_same_streets_or_others(command):
    run = from_the_prior(driving(LINKS), 1)
    jb.save_run(run, "run")
    for name, table in {"trips": TRIPS, "links": LINKS.assign(minutes=2), "nodes": NODES}.items():
        table.to_csv(f"{name}.csv", index=False)
    for options, problem in (
        ("", run.problem),
        ("--links links.csv --nodes nodes.csv", driving(LINKS.assign(minutes=2))),
    ):
        status, output = command(f"evaluate run --demos trips.csv --path path {options}")
        assert status == 0, output
        assert bits("run") == pytest.approx(problem.log_likelihood(run.flat_draws[0]) / 8 / np.log(2), abs=1e-5)


def test_a_learner_s_trials_are_scored_by_stage(command):
    Path("trials.csv").write_text("choice1,planet,choice2,reward\nl,red,r,1\nl,blue,0,\nr,red,r,0\n")
    agent = jb.Sarsa(outcomes=["points"])
    demos = jb.read_demonstrations("trials.csv", two_step(), stages=STAGES, missed=0, expert=agent)
    run = from_the_prior(jb.Problem(two_step(), demos, expert=agent, prior="normal:0,3"), 1)
    jb.save_run(run, "run")
    status, output = command(f"evaluate run --demos trials.csv --stage {STAGES[0]} --stage {STAGES[1]} --missed 0")
    assert status == 0 and "1 missed response" in output, output
    assert bits("run") == pytest.approx(run.problem.log_likelihood(run.flat_draws[0]) / 5 / np.log(2), abs=1e-5)


def test_every_command_keeps_the_user_s_states_under_a_history(command):
    run = from_the_prior(history_problem(per_state="normal:0,1"))
    vars(run).update(checkpoint=dataclasses.replace(run.checkpoint, draws=run.draws.reshape(2, 4, -1)))
    assert run.parameters == ("gain", "a", "b", "c", "end")
    jb.save_run(run, "run")
    STEPS.to_csv("steps.csv", index=False)
    MOVES.to_csv("moves.csv", index=False)
    for line in ("evaluate run --demos steps.csv", "decide run --start a", "ask run", "simulate run", "report run"):
        assert (result := command(line))[0] == 0, result
    for name in ("policy", "queries", "simulated"):
        table = pd.read_csv(f"run/{name}.csv")
        assert {*table["state"], *table["previous_state"].dropna()} <= {*"abc"}
    risk = Path("run/risk.csv").read_text()
    assert command("decide run --start a --transitions moves.csv --policy run/policy.csv")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("run/risk.csv"), pd.read_csv(io.StringIO(risk)))
    prediction = jb.predict(run, start="a", mdp=MOVES)
    visits = means(prediction, "baseline", "visits")
    assert [*visits.index] == ["a", "b", "c", "end"] and visits["end"] == pytest.approx(1)
    assert visits.sum() - 1 == pytest.approx(means(prediction, "scenario", "length").item())
    with refused("give the whole of the other world"):
        jb.predict(run, change=frame("state,action,closed / a,stay,1"))


def test_maps_show_all_the_decisions_at_a_state_whatever_came_before():
    world, plain = jb.demo_problem(0, 3)
    features = jb.read_features(
        pd.DataFrame({"state": [*range(9), 0], "previous_state": [None] * 9 + [1], "f": 1}), world.mdp
    )
    wide = jb.Problem(world.mdp, plain.demos, reward=features, prior="normal:0,1")
    drawn, expected = (jb.plot_world(from_the_prior(one)).axes[0] for one in (wide, plain))
    np.testing.assert_array_equal(drawn.images[0].get_array(), expected.images[0].get_array())
    np.testing.assert_allclose(drawn.collections[0].U, expected.collections[0].U)
