"""A street table and a table of choices give the models that their long files would."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from test_study_tables import refused

import jbirl as jb

pytestmark = pytest.mark.filterwarnings("ignore::jbirl.InputWarning")


def frame(lines):
    return pd.read_csv(io.StringIO(lines.replace(" / ", "\n")))


# A crossing at o, with streets to the west, north, south and, 20° off straight on, to the east.
NODES = frame("node,x,y / o,0,0 / w,-1,0 / n,0,1 / s,0,-1 / e,1,0.36")
LINKS = frame(
    "link,from,to,minutes,name / 5,w,o,1,High St / 1,o,w,1.5,High St / 2,o,n,2,Mill Ln / 3,o,s,3,Mill Ln / "
    "4,o,e,4,High St / 6,n,e,1,Ring Rd"
)
TURNS = frame(
    "state,next_state,minutes,u_turn,left_turn,right_turn / 5,1,1.5,1,0,0 / 5,2,2,0,1,0 / 5,3,3,0,0,1 / 5,4,4,0,0,0 / "
    "1,5,1,1,0,0 / 2,6,1,0,0,1"
)
TRIPS = frame("path / 5 4 / 5 1 5 4 / 1 5 2 6 / 5 3")
CHOICES = frame(
    "subject,situation,action,chosen,cost,time / a,1,bus,0,1,30 / a,1,car,1,3,10 / a,2,bus,1,2,20 / a,2,car,0,5,15 / "
    "a,2,walk,0,0,60 / b,1,car,0,4,12 / b,1,walk,1,0,25"
)


def test_links_give_the_world_and_features_of_the_long_files():
    mdp, features = jb.read_links(LINKS, 1, nodes=NODES)
    long = jb.read_mdp(TURNS[["state", "next_state"]], 1)
    expected = jb.read_features(TURNS, long)
    assert (mdp.fingerprint, features.names) == (long.fingerprint, expected.names)
    np.testing.assert_array_equal(features.values, expected.values)
    assert np.isfinite(mdp.points).all() and len(np.unique(mdp.points, axis=0)) == 6
    assert jb.read_links(LINKS, 1).features.names == ("minutes", "u_turn")
    assert jb.read_links(LINKS, 1, nodes=NODES, use=["left_turn", "minutes"]).features.names == ("left_turn", "minutes")


def test_links_that_lead_nowhere_are_named():
    with pytest.warns(jb.InputWarning, match=r"row 4: no link leaves node 's'.*\(3 such links\)"):
        jb.read_links(LINKS.drop(columns="name"), 1)


@pytest.mark.parametrize(("degrees", "turn"), [(29.9, 0), (30, 1), (177, 1), (177.1, 0), (-30, -1), (-177.1, 0)])
def test_a_turn_is_of_30_to_177_degrees(degrees, turn):
    x, y = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    nodes = pd.DataFrame({"node": [*"abc"], "x": [-1, 0, x], "y": [0, 0, y]})
    features = jb.read_links(frame("link,from,to / in,a,b / out,b,c"), 1, nodes=nodes).features
    assert features.values[0, 0].tolist() == [0, turn == 1, turn == -1]


@pytest.mark.parametrize(
    ("links", "options", "cause"),
    [
        (LINKS.assign(link=[1, 2, 3, 4, 5, 1]), {}, "row 6: link '1' is listed twice"),
        (LINKS.assign(minutes=[1, None, 1, 1, 1, 1]), {}, "row 2: the value of 'minutes' is missing"),
        (LINKS.assign(to=[*"Ownsee"]), {}, "row 1: the node 'O' is ambiguous"),
        (LINKS.assign(u_turn=1), {}, "rename it"),
        (LINKS.iloc[1:4], {}, "no link starts where another ends"),
        (LINKS, {"use": "miles"}, "unknown feature 'miles'"),
        (LINKS, {"use": "left_turn"}, "where the nodes are"),
        (LINKS, {"nodes": NODES.iloc[:4]}, "row 5: node 'e' has no row"),
    ],
)
def test_a_faulty_network_is_refused(links, options, cause):
    with refused(cause):
        jb.read_links(links, 1, **options)


def test_a_path_through_links_that_do_not_meet_is_refused_even_after_saving():
    mdp = jb.MDP.from_dataset(jb.read_links(LINKS, 1).mdp.to_dataset())
    with refused("row 2: links '2' and '4' do not meet: the first ends at node 'n', and the second starts at 'o'"):
        jb.read_demonstrations(frame("path / 5 4 / 5 2 4"), mdp, path="path", goal="last")


def test_use_picks_among_any_features_and_the_others_may_hold_anything():
    long = jb.read_mdp(TURNS[["state", "next_state"]], 1)
    assert jb.read_features(TURNS.assign(u_turn=[1, 2, 3, "?", None, 1]), long, use="minutes").names == ("minutes",)


def logit(rows, weights):
    utility = rows[list(weights)] @ np.array([*weights.values()])
    situations = [rows[name] for name in ("subject", "situation") if name in rows]
    return rows["chosen"] @ (utility - utility.groupby(situations).transform(logsumexp))


@given(st.integers(0, 2**16), st.booleans())
def test_choices_keep_each_situation_s_alternatives_and_counts(seed, is_one_design):
    generator = np.random.default_rng(seed)
    rows = pd.DataFrame([(s, n, a) for s in "ab" for n in (1, 2, 3) for a in "xyz"], columns=[*CHOICES][:3])
    rows["cost"] = np.tile(generator.normal(size=9), 2) if is_one_design else generator.normal(size=18)
    rows["chosen"] = generator.integers(0, 3, 18) + (rows["action"] == "x")
    rows = rows[is_one_design | (rows["action"] == "x") | (generator.random(18) < 0.7)].sample(
        frac=1, random_state=seed
    )
    mdp, demos, features = jb.read_choices(rows)
    assert (mdp.n_states, demos.n_episodes) == (4 if is_one_design else 7, 6)
    keys, written = [*CHOICES][:3], jb.choices_table(demos, features).astype({"situation": int})
    pd.testing.assert_frame_equal(
        *(one[[*rows]].sort_values(keys, ignore_index=True) for one in (written, rows)), check_dtype=False
    )


def test_choices_give_the_conditional_logit():
    mdp, demos, features = jb.read_choices(CHOICES, constants=True)
    assert features.names == ("cost", "time", "car", "walk") and mdp.states == ("a:1", "a:2", "b:1", "(end)")
    weights = {"cost": -0.5, "time": -0.1, "car": 1.0, "walk": 0.3}
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,1", vary="none")
    expected = logit(CHOICES.join(pd.get_dummies(CHOICES["action"], dtype=float)), weights)
    assert problem.log_likelihood(np.array([*weights.values()])) == pytest.approx(expected, rel=1e-5)
    assert jb.read_choices(jb.choices_table(demos, features)[::-1], constants=True).features.names == features.names
    assert jb.read_choices(CHOICES, constants=True, use="time").features.names == ("time", "car", "walk")
    assert jb.read_choices(CHOICES, constants=True, use=["time", "car"]).features.names == ("time", "car")


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (CHOICES.assign(chosen=[0, 1, 0, 0, 0, 0, 1]), {}, "row 3: nothing is chosen in situation '2' of subject 'a'"),
        (CHOICES.assign(chosen=[0, 1, 0.5, 0, 0, 0, 1]), {}, "row 3: every count must be a whole number"),
        (CHOICES.drop(columns="subject"), {}, "row 6: action 'car' is listed twice in situation '1'; if these"),
        (CHOICES.assign(cost=[1, 1, 1, None, 1, 1, 1]), {}, "row 4: the value of 'cost' is missing"),
        (CHOICES.iloc[:, :4], {}, "there are no features"),
        (CHOICES.assign(car=1), {"constants": True}, "a column already"),
        (CHOICES, {"keep": "time"}, "row 2: the time differs within a situation"),
    ],
)
def test_faulty_choices_are_refused(rows, options, cause):
    with refused(cause):
        jb.read_choices(rows, **options)


def test_a_situation_with_a_faulty_row_is_skipped_whole_and_a_condition_is_no_feature():
    rows = CHOICES.assign(cost=[1, 3, 2, None, 0, 4, 0], rain=[0, 0, 1, 1, 1, 1, 1], chosen=CHOICES["chosen"] == 1)
    _, demos, features = jb.read_choices(rows, keep="rain", skip_invalid=True)
    assert (demos.skipped["row"].tolist(), demos.table.columns["rain"].tolist()) == ([3, 4, 5], [0, 1])
    assert features.names == ("cost", "time")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--choices c.csv", "--choices needs a --prior"),
        ("--choices c.csv --prior normal:0,1 --horizon 2", "--horizon has no meaning with --choices"),
        ("--choices c.csv --prior normal:0,1 --demos trips.csv", "--demos cannot go with --choices"),
        ("--links l.csv --demos trips.csv --features c.csv --prior normal:0,1", "each give the features"),
        ("--nodes l.csv --demos trips.csv", "--nodes has no meaning without --links"),
        ("--links l.csv --demos trips.csv --constants", "--constants has no meaning without --choices"),
    ],
)
def test_options_that_do_not_go_together_exit_2(command, options, cause):
    status, output = command(f"fit {options} --out run")
    assert (status, cause in output, Path("run").exists()) == (2, True, False), output
