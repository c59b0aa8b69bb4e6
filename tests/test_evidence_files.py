"""Unknown probabilities, a log alone, preferences and subjects, from tables."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from cases import ferry

import jbirl as jb

pytestmark = pytest.mark.filterwarnings("ignore::jbirl.InputWarning")

LOG = "episode,state,action 1,a,go 1,b,go 1,a,go 1,a,go 1,b,quit 1,z, 1,z, 2,a,go 2,b,nap 3,lone,"


def table(rows):
    """From rows with spaces between them."""
    return pd.read_csv(io.StringIO("\n".join(rows.split())), dtype=str, keep_default_na=False)


def text(frame):
    return " ".join(frame.to_csv(index=False, lineterminator=" ").split())


def refused(message):
    return pytest.raises(jb.InputError, match=re.escape(message))


def test_transitions_without_probabilities_are_unknown_and_repeats_count_once():
    mdp = jb.read_mdp(table("state,action,next_state a,go,a a,go,b a,go,b a,stay,a"), 0.9)
    assert (mdp.unknown, mdp.transitions.probability.tolist()) == (True, [0.5, 0.5, 1])
    assert text(jb.transitions_table(mdp)) == "state,action,next_state a,go,a a,go,b a,stay,a"
    demos = jb.read_demonstrations(table("episode,state,action 1,a,go 1,a,go 1,b,"), mdp)
    assert demos.steps.next_state.tolist() == [0, 1]
    assert jb.read_mdp(table("task,state,action,next_state ,a,go,b t,a,go,a t,b,,"), 0.9).unknown
    assert not jb.read_mdp(table("state,next_state a,b"), 0.9).unknown


@pytest.mark.parametrize(
    ("heading", "cell", "message"),
    [("probabilty", 1, "'probabilty' is not read"), ("", 1, "column 4 has values"), ("probability", "", "every row")],
)
def test_a_column_that_may_be_the_probabilities_is_not_passed_over(heading, cell, message):
    rows = table("state,action,next_state a,go,b").assign(**{heading: cell})
    with refused(message):
        jb.read_mdp(rows, 0.9)
    assert not heading or jb.read_mdp(rows, 0.9, columns={heading: None}).unknown


@pytest.mark.parametrize(
    ("log", "options", "world", "decisions"),
    [
        (LOG, {}, "a,go,a,1 a,go,b,3 b,go,a,1 b,quit,z,1 b,nap,(end),0 lone,,,0", 7),
        ("episode,step,state,action 1,0,a,go 1,2,b,go 1,3,a,stop", {}, "a,go,(end),0 a,stop,(end),0 b,go,a,1", 3),
        ("episode,state 1,10 1,2 1,2 1,3 1,3 1,3 2,10 2,3", {}, "2,2,1 2,3,1 10,2,1 10,3,1", 4),
        ("state,action,next_state,count a,go,b,5 a,go,NA,2 a,fly,c,0", {}, "a,go,b,5", 7),
        ("subject,episode,state,action s,1,a,go t,1,b,go s,1,c, t,1,c,", {}, "a,go,c,1 b,go,c,1", 2),
        ("task,episode,state,action m,1,a,go m,1,b, n,1,b,go n,1,a,", {}, "m,a,go,b,1 n,b,go,a,1", 2),
        ("episode,state 1,a 1,b 1,c 2,a 2,b", {"goal": "last"}, "a,b,2 b,c,1", 3),
        ("episode,state,action 1,a,go 1,b,go 1,,go 1,a,go 1,b,", {"skip_invalid": True}, "a,go,b,2 b,go,(end),0", 3),
    ],
)
def test_the_world_of_a_log_is_what_it_shows_and_can_be_passed_back(tmp_path, log, options, world, decisions):
    options = options | {"last_action": "cut"}
    mdp, demos, rows = jb.read_world_of_log(table(log), 0.9, offered="seen", **options)
    assert (text(rows).partition(" ")[2], demos.n_decisions, mdp.unknown) == (world, decisions, "action" in log)
    jb.write_table(rows, tmp_path / "world.csv")
    again = jb.read_mdp(tmp_path / "world.csv", 0.9)
    assert again.fingerprint == mdp.fingerprint
    assert "count" in log or jb.read_demonstrations(table(log), again, **options).fingerprint == demos.fingerprint


def test_a_log_says_how_little_its_world_rests_on():
    with pytest.warns(jb.InputWarning) as caught:
        mdp = jb.read_world_of_log(table(LOG + " 4,a,go"), 0.9, horizon=5, offered="seen", last_action="cut").mdp
    sizes, terminal, cut = (str(warning.message) for warning in caught)
    for fact in ("4 legal pairs at 2 states, from 6 moves", "once: 3; fewer than 5 times: 3", "left to explain: 1."):
        assert fact in sizes
    assert "'z' (1), 'lone' (0). A log that was merely cut off" in terminal
    assert "1 pair, such as action 'nap' at state 'b'" in cut
    assert mdp.horizon == 5


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        ("state,action a,go b,go", {}, "no move is observed"),
        ("episode,step,state,action 1,0,a,go 1,10,b,go", {}, "no move is observed"),
        ("episode,state,action 1,a,go 1,b,go", {"goal": "last"}, "row 2: the episode's goal is unknown"),
        (LOG, {"horizon": 4}, "row 5: the decision at state 'b' is past the horizon"),
        ("subject,episode,state,action s,1,a,go ,1,b,go", {}, "row 2: the subject is missing"),
    ],
)
def test_bad_logs(log, options, message):
    with refused(message):
        jb.read_world_of_log(table(log), 0.9, offered="seen", **options)


def test_features_may_name_more_than_a_log_shows_and_need_no_row_for_its_end():
    mdp = jb.read_world_of_log(table("episode,state,action 1,a,go 1,b,go 2,a,nap"), 0.9, offered="seen").mdp
    with pytest.warns(jb.InputWarning, match="left out 2 rows for states"):
        assert jb.read_features(table("state,x c,5 b,2 a,1 d,7"), mdp).values.ravel().tolist() == [1, 2, 0]
    with pytest.warns(jb.InputWarning, match="left out 2 rows for pairs"):
        pairs = jb.read_features(table("state,action,x a,go,1 a,nap,2 b,go,3 b,nap,4 b,fly,5"), mdp)
    assert pairs.values[..., 0].tolist() == [[1, 2], [3, 0], [0, 0]]
    assert jb.read_features(table("state,next_state,x a,b,4 b,(end),6"), mdp).by_transition.ravel().tolist() == [
        4,
        0,
        6,
    ]
    assert jb.read_layout(table("state,row,column a,0,0 b,0,1 c,0,2"), mdp).layout.tolist() == [
        [0, 0],
        [0, 1],
        [-1, -1],
    ]
    with refused("the state 'B' is ambiguous beside 'b'"):
        jb.read_features(table("state,x a,1 B,2"), mdp)


SEGMENTS = "episode,state,action far,quay,sail far,deck,sail far,shore, far,shore, near,quay,wait still,deck,"


def test_preferences_name_segments():
    judged = table("better,worse,tie,count,subject far,near,,2,Bo still,far,TRUE,1,Al")
    preferences = jb.read_preferences(judged, table(SEGMENTS), ferry())
    segments = preferences.segments
    assert (list(segments.labels), preferences.subjects) == (["far", "near", "still"], ("Bo", "Al"))
    assert np.array(segments[1:6]).T.tolist() == [
        [0, 0, 0, 1, 1],
        [0, 0, 1, 1, 2],
        [0, 0, 2, -1, -1],
        [1, 0, 0, 0, -1],
        [2, 0, 1, -1, -1],
    ]
    assert np.array(preferences.judged).T.tolist() == [[0, 1, 0, 2, 0], [2, 0, 1, 1, 1]]


def test_a_task_or_a_subject_settles_a_label_that_several_segments_have():
    segments = table("subject,task,episode,state s,m,1,quay s,m,2,deck s,n,1,deck t,n,1,shore t,n,3,quay")
    judged = table("subject,task,better,worse t,m,1,2 t,n,1,3 s,n,1,2")
    preferences = jb.read_preferences(judged, segments, ferry())
    assert preferences.segments.state[preferences.judged.better].tolist() == [0, 2, 1]
    with refused("row 2: the segment '1' is ambiguous, since 3 in segments have that label"):
        jb.read_preferences(judged.drop(columns="subject"), segments, ferry())


@pytest.mark.parametrize(
    ("judged", "segments", "message"),
    [
        ("better,worse far,near far,gone", SEGMENTS, "preferences, row 2: unknown segment 'gone'"),
        ("better,worse far,near far,", SEGMENTS, "preferences, row 2: the worse segment is missing"),
        ("better,worse far,near near,near", SEGMENTS, "preferences, row 2: segment 'near' is named twice"),
        ("better,worse,tie far,near,2", SEGMENTS, "preferences, row 1: the tie must be 0 or 1"),
        (
            "better,worse far,near",
            "episode,state,action far,quay,wait far,shore, near,deck,",
            "segments, row 1: the transition from state 'quay'",
        ),
        (
            "better,worse 1,2",
            "episode,step,state,action 1,0,quay,wait 1,2,quay, 2,0,deck,",
            "row 1: segment '1' has no",
        ),
        ("better,worse 1,2", "state,action quay,wait", "the column 'episode' is missing"),
    ],
)
def test_bad_preferences(judged, segments, message):
    with refused(message):
        jb.read_preferences(table(judged), table(segments), ferry())


def test_segments_add_to_the_world_of_a_log():
    segments = table("episode,state,action x,b,back x,a, y,c,")
    mdp, demos, rows = jb.read_world_of_log(
        table("episode,state,action 1,a,go 1,b,"), 0.9, segments=segments, offered="seen"
    )
    assert (text(rows), demos.n_decisions) == ("state,action,next_state,moves_seen a,go,b,1 b,back,a,1 c,,,0", 1)
    assert jb.read_preferences(table("better,worse x,y"), segments, mdp).n_judgements == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("subject,age a,20 b,30 a,40", "row 3: the subject 'a' is listed twice"),
        ("subject,age a,20 b,3O c,40", "row 2: '3O' in the column 'age' is not a number"),
        ("subject,age,group a,1, b,2,NA", "the covariate 'group' is empty"),
        ("subject a b", "there are no covariates"),
    ],
)
def test_bad_subjects(rows, message):
    with refused(message):
        jb.read_subjects(table(rows))


def test_covariates_are_numbers_or_groups(tmp_path):
    (tmp_path / "in.csv").write_text("Subject;dose;band;ill\n3;0,5;18-25;TRUE\n1;1,250;26+;FALSE\n2;2;18-25;TRUE\n")
    covariates = jb.read_subjects(tmp_path / "in.csv")
    assert covariates.subjects == ("3", "1", "2")
    assert {name: cells.tolist() for name, cells in covariates.columns.items()} == {
        "dose": [0.5, 1.25, 2],
        "band": ["18-25", "26+", "18-25"],
        "ill": ["TRUE", "FALSE", "TRUE"],
    }


@pytest.mark.filterwarnings("ignore::jbirl.InputWarning")
def test_a_log_that_is_also_the_segments_shows_each_move_once(tmp_path):
    (log := tmp_path / "log.csv").write_text("episode,state,action,next_state\n1,a,on,b\n2,a,on,b\n")
    assert jb.read_world_of_log(log, 0.9, segments=str(log)).table["moves_seen"].tolist() == [2]
