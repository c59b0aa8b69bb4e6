import re

import numpy as np
import pandas as pd
import pytest
from cases import ferry

import jbirl as jb
from jbirl.core import limits

HEADER = "state,action,next_state,probability\n"


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "in.csv").write_text(text, encoding="utf-8")
        return tmp_path / "in.csv"

    return write


def refused(message):
    return pytest.raises(jb.InputError, match=re.escape(message))


def test_states_come_in_order_of_appearance_and_repeats_add_up(file):
    mdp = jb.read_mdp(file(HEADER + "b,go,z,0.333\nb,go,a,0.333\nb,go,z,0.333\na,stay,a,1\n"), 0.5)
    assert (mdp.states, mdp.actions) == (("b", "a", "z"), ("go", "stay"))
    np.testing.assert_allclose(mdp.to_dense()[0, 0], [0, 1 / 3, 2 / 3])
    assert mdp.legal.tolist() == [[True, False], [False, True], [False, False]]


@pytest.mark.parametrize(
    ("rows", "states"),
    [
        ("10,a,2,1\n2,a,-1,1\n", ("-1", "2", "10")),
        ("10,a,2.0,1\n2,a,10.0,1\n", ("2", "10")),
        ("7,a,007,1\n007,a,7,1\n", ("7", "007")),
        ("1.0,a,1.1,1\n1.1,a,1.10,1\n1.10,a,1.0,1\n", ("1.0", "1.1", "1.10")),
        ('"0,0",a,0,1\n0,a,"0,0",1\n', ("0,0", "0")),
        ('0,a,"0,0",1\n', ("0", "0,0")),
        ("100000,a,1500000,1\n1.5e+06,a,1e+05,1\n", ("100000", "1500000")),
        ("true,a,FALSE,1\nfalse,a,TRUE,1\n", ("true", "false")),
        ("caf\xe9,a,cafe\u0301,1\ncafe\u0301,b,\u200bcaf\xe9,1\n", ("caf\xe9",)),
        ('"a\n\nb",go,c,1\n\n\nc,go,"a\n\nb",1\n', ("a\n\nb", "c")),
    ],
)
def test_labels_that_look_like_numbers(file, rows, states):
    assert jb.read_mdp(file(HEADER + rows), 0.5).states == states


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            HEADER + "a,go,b,1\n\nb,go,a,\n",
            "in.csv, row 4: a probability of state 'b', action 'go' is missing",
        ),
        (
            "My world\n" + HEADER + "a,go,b,0.5\n",
            "row 3: the probabilities of state 'a', action 'go' sum to 0.5",
        ),
        (HEADER + "a,go,b,high\n", "row 2: 'high' in the column 'probability' is not a number"),
        (HEADER + "a,go,,1\n", "row 2: the next_state is missing"),
        (HEADER + "a,go,b,1,0\n", "row 2: there are more cells"),
        (HEADER + "a,go,b,1\n\nb,go,a,1,0,0,0\n", "row 4: there are more cells"),
        (HEADER + 'a,go,b,1\n"b,go,a,1\n', "row 3: a quotation mark"),
        (HEADER + "3,go,3,1\n3.0,go,3,1\n", "row 3: the state '3.0' is ambiguous beside '3'"),
        (HEADER + "1.5,go,2,1\n2,go,1.50,1\n", "row 3: the state '1.50' is ambiguous beside '1.5'"),
        (HEADER + "b,go,b,1\nb,stay,B,1\n", "row 3: the state 'B' is ambiguous beside 'b'"),
        (HEADER + "1.5,go,2,1\n1.50,stay,2,1\n", "row 3: the state '1.50' is ambiguous"),
        (HEADER + "a,0.0001,b,1\nb,1e-04,a,1\n", "row 3: the action '1e-04' is ambiguous"),
        (HEADER + "a,go,true,1\nb,go,TRUE,1\n", "row 3: the next_state 'TRUE' is ambiguous"),
        (HEADER + 'a,go,b,1\n"""",stay,a,1\n', "row 3: the state is a ditto mark"),
        (HEADER + 'a,go,b,1\n",stay,a,1\n",wait,a,1\n', "row 3: a quotation mark here makes one cell of 2 lines"),
        ("a,go,b,1\n" + HEADER + "z,go,a,1\n", "row 1: this looks like data, but the header is below it, in row 2"),
        ("state,action,probability\n", "the column 'next_state' is missing"),
        ("State," + HEADER, "two columns for 'state'"),
        (HEADER, "there are no transitions"),
        ("", "the file is empty"),
        (" \n\n", "the file is empty"),
        ("PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_bad_transitions(file, text, message):
    with refused(message):
        jb.read_mdp(file(text), 0.5)


def test_sources_that_are_not_tables(tmp_path):
    for source, message in [
        (tmp_path / "absent.csv", "absent.csv: cannot be read"),
        (tmp_path, "this is a folder"),
        (tmp_path / "book.ods", "save the sheet as CSV"),
        ([1, 2], "expected a path or a pandas DataFrame"),
    ]:
        with refused(message):
            jb.read_mdp(source, 0.5)


def test_a_file_past_the_limit_is_refused_before_it_is_parsed(file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECISIONS", 10)
    with refused("more rows than the limit of 10"):
        jb.read_demonstrations(file("not a header\n" * 200), ferry())


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("state,action\n", []),
        ("state,action,note\nquay,sail,x\nquay,wait,y\n", [(0, 0, 1, -1), (0, 0, 0, -1)]),
        ("state,action\nquay,sail\nshore,\ndeck,wait\ndeck,NA\n", [(0, 0, 1, -1), (1, 1, 0, -1)]),
        ("state,action,next_state\nquay,sail,deck\ndeck,sail,\n", [(0, 0, 1, 1), (0, 1, 1, -1)]),
        ("state,action,episode,step,next_state\nquay,sail,,,\n", [(0, 0, 1, -1)]),
        (
            "step,state,action\n0,quay,wait\n1,quay,sail\n0,deck,wait\n",
            [(0, 0, 0, -1), (0, 0, 1, -1), (1, 1, 0, -1)],
        ),
        ("episode,state,action\nx,quay,wait\ny,deck,wait\nx,quay,\n", [(0, 0, 0, -1), (1, 1, 0, -1)]),
        (
            "episode,step,state,action\nx,11,shore,\ny,0,quay,wait\nx,9,quay,sail\nx,10,deck,sail\ny,2,deck,wait\n",
            [(0, 0, 1, 1), (0, 1, 1, 2), (1, 0, 0, -1), (1, 1, 0, -1)],
        ),
        (
            "subject,episode,step,state,action\nAl,1,1,quay,sail\nAl,1,2,deck,\nBo,1,1,quay,wait\n",
            [(0, 0, 1, 1), (1, 0, 0, -1)],
        ),
    ],
)
def test_demonstrations(file, text, steps):
    assert list(zip(*jb.read_demonstrations(file(text), ferry()).steps, strict=True)) == steps


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state,action\nquay,wait\n\npier,wait\n", "row 4: unknown state 'pier'"),
        ("quay,wait\nstate,action\n", "row 1: this looks like data"),
        ("Log\n1,0,pier,wait\n\ufeffepisode,step,state,action\n", "row 2: this looks like data"),
        ('state,action,note\nquay,wait,"\nquay,sail,x\ndeck,wait,"\n', "row 2: a quotation mark here makes one cell"),
        ('note,state,action\nx,quay,wait\n",quay,sail\n",deck,wait', "row 3: a quotation mark here makes one cell"),
        ('state,action,note\nquay,wait,"oops\nquay,sail,5"\n', "row 2: a quotation mark here makes one cell"),
        ("state,action\nquay,None\n", "row 2: unknown action 'None'"),
        ("state,action\nquay,return\n", "row 2: action 'return' is illegal at state 'quay'"),
        ("state,action\nshore,wait\n", "row 2: state 'shore' is terminal"),
        ("state,action\n,wait\n", "row 2: the state is missing"),
        ("state,action\nquay,\n", "no row has an action"),
        ("state,action,next_state\nquay,wait,\nquay,,shore\n", "row 3: no action makes the move from state 'quay'"),
        ("episode,step,state\n1,0,quay\n1,2,deck\n", "row 2: the action is missing, and so is"),
        ("episode,state\n1,shore\n1,deck\n", "row 2: state 'shore' is terminal"),
        ("state,move\nquay,wait\n", "the column 'action' is missing"),
        ("episode,state,action\n1,quay,wait\n,quay,wait\n", "row 3: the episode is missing"),
        (
            "episode,step,state,action\n1,1,deck,wait\n1,0,quay,wait\n",
            "row 3: the transition from state 'quay'",
        ),
        (
            "episode,step,state,action\n1,0,quay,wait\n1,1,quay,wait\n1,1,quay,wait\n",
            "row 4: episode '1' has step 1",
        ),
    ],
)
def test_bad_demonstrations(file, text, message):
    with refused(message):
        jb.read_demonstrations(file(text), ferry())


def test_data_frames_with_floats_for_integers_and_a_named_index():
    world = pd.DataFrame({"state": [0, 1], "action": 5, "Next State": [1.0, 2.0], "probability": 1})
    mdp = jb.read_mdp(world.set_index("state"), 0.5)
    log = pd.DataFrame({"state": [0, 1, 2], "action": [5, 5, None]})
    assert jb.read_demonstrations(log, mdp).counts.tolist() == [[1], [1], [0]]
    assert jb.read_demonstrations(log.iloc[:0], mdp).n_decisions == 0
    with refused("demonstrations, row 3: unknown state '3'"):
        jb.read_demonstrations(log.assign(state=[0, 1, 3]), mdp)


def test_features_keep_their_names(file):
    text = ",State,Fuel cost,count\n0,deck,3,4\n1,quay,1,2\n2,shore,5,6\n"
    features = jb.read_features(file(text), ferry())
    assert features.names == ("Fuel cost", "count")
    assert features.values.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_pairs_need_rows_only_where_they_are_legal(file):
    rows = "state,action,reward\nquay,wait,1\nquay,sail,2\nquay,return,\ndeck,wait,3\ndeck,sail,4\n"
    assert jb.read_rewards(file(rows + "deck,return,5\n"), ferry()).tolist() == [
        [1, 2, 0],
        [3, 4, 5],
        [0, 0, 0],
    ]
    with refused("no row for state 'deck', action 'return'"):
        jb.read_rewards(file(rows), ferry())


def test_truth_values_are_numbers_and_remarks_are_left_out(file):
    text = "state;wet;note;x;spare\nquay;True;see p. 3;1,200;\ndeck;FALSE;12;0,5;\nshore;false;dry land;2;\n"
    with pytest.warns(jb.InputWarning, match=re.escape("ignored the columns 'note' (text), 'spare' (empty)")):
        features = jb.read_features(file(text), ferry())
    assert features.names == ("wet", "x")
    assert features.values.tolist() == [[1, 1.2], [0, 0.5], [0, 2]]


def test_titles_and_notes_of_several_lines_are_not_data(file):
    text = 'Ferry log, March\nstate,action,Note,\nquay,wait,"fog,\n\nthen rain, wind",\ndeck,sail,,x\n'
    with pytest.warns(jb.InputWarning) as caught:
        assert jb.read_demonstrations(file(text), ferry()).n_decisions == 2
    assert [str(warning.message).split("in.csv: ")[1] for warning in caught] == [
        "skipped the title above the header in row 2",
        "ignored the columns 'Note', 4 (no name)",
    ]


def test_renormalised_sums_are_named(file):
    rows = "a,go,a,0.99\na,stay,a,0.99999\nb,go,a,0.515\nb,go,c,0.5\n"
    with pytest.warns(jb.InputWarning) as caught:
        jb.read_mdp(file(HEADER + rows), 0.5)
    assert [str(warning.message).split("in.csv")[1] for warning in caught] == [
        ": renormalised probabilities that sum to 1.015 for state 'b', action 'go'; 0.99 for state 'a', action 'go'",
    ]


def test_values_of_moves_are_averaged_over_the_next_state(file):
    mdp = jb.read_mdp(file(HEADER + "table,bet,won,0.1\ntable,bet,lost,0.9\ntable,fold,lost,1\n"), 0.5)
    rows = "state,action,next_state,reward\ntable,bet,won,10\ntable,fold,lost,-inf\ntable,fold,won,7\n"
    assert jb.read_rewards(file(rows + "table,bet,lost,0\n"), mdp).tolist() == [[1, -np.inf], [0, 0], [0, 0]]
    with refused("there is no row for state 'table', action 'bet', next_state 'lost'"):
        jb.read_rewards(file(rows), mdp)
    features = jb.read_features(file("state,next_state,cash,joy\ntable,won,10,1\ntable,lost,-1,0\n"), mdp)
    np.testing.assert_allclose(features.values[0], [[0.1, 0.1], [-1, 0]])


def test_a_layout_starts_at_zero_and_may_leave_states_out(file):
    mdp = jb.read_layout(file("state,row,column\nshore,1,-1\nquay,2,4\n"), ferry())
    assert mdp.layout.tolist() == [[1, 5], [-1, -1], [0, 0]]


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        ("features", "state\nquay\n", "there are no features"),
        ("features", "state,x\nquay,1\n", "no row for state 'deck' and 1 more"),
        ("features", "state,x\nquay,1\nquay,1\n", "row 3: state 'quay' is listed twice"),
        ("features", "state,x\nquay,1\ndeck,two\nshore,3\n", "row 3: 'two' in the column 'x' is not a number"),
        ("features", "state,x,y\nquay,1,$5\ndeck,2,5 kg\nshore,3,#REF!\n", "row 2: '$5' in the column 'y'"),
        ("features", "state,action,x\nquay,wait,-inf\n", "row 2: the value of 'x' is not a finite"),
        ("rewards", "state,reward\nquay,-inf\n", "row 2: the value of 'reward' is not a finite"),
        ("features", "state,x,x\n", "two columns for 'x'"),
        ("features", "state,x,\nquay,1,2\n", "column 3 has values but no name"),
        ("rewards", "state,reward\nquay,\n", "row 2: the value of 'reward' is missing"),
        ("rewards", "state,reward\nquay,inf\n", "row 2: the value of 'reward' is not a finite"),
        (
            "layout",
            "state,row,column\nquay,0,0\ndeck,0,0\n",
            "row 3: states 'quay' and 'deck' are on the same",
        ),
        ("layout", "state,row,column\nquay,0.5,0\n", "row 2: the row must be a whole number"),
        ("layout", "state,row,column\nquay,0,0\ndeck,1e9,0\n", "more than the limit"),
        ("policy", "state,action,probability\nquay,return,1\n", "action 'return' at state 'quay' is illegal"),
        ("policy", "state,action,probability\nquay,wait,1\n", "state 'deck' is missing"),
        ("policy", "state,action,probability\nquay,wait,0.6\ndeck,wait,1\n", "sum to 0.6"),
    ],
)
def test_bad_tables(file, reader, text, message):
    with refused(message):
        getattr(jb, f"read_{reader}")(file(text), ferry())


@pytest.mark.parametrize(("task", "states", "decisions"), [("mouse", 127, 95_000), ("bus", 90, 4292)])
def test_real_data(reference_data, task, states, decisions):
    mdp = jb.read_mdp(reference_data / task / "transitions.csv", 0.9)
    demos = jb.read_demonstrations(reference_data / task / "demos.csv", mdp)
    assert (mdp.n_states, demos.n_decisions) == (states, decisions)
