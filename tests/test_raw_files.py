"""Files as they come: other headings, bad rows, and other formats."""

import datetime
import gzip
import pickle
import re
import sys

import openpyxl
import pandas as pd
import pytest
from cases import ferry

import jbirl as jb
from jbirl.core import limits
from jbirl.io import delimited

pytestmark = pytest.mark.filterwarnings("ignore::jbirl.InputWarning")


@pytest.fixture
def file(tmp_path):
    """From rows with spaces between them."""

    def write(rows, name="in.csv"):
        (tmp_path / name).write_text("\n".join(rows.split()) + "\n", encoding="utf-8")
        return tmp_path / name

    return write


def refused(message):
    return pytest.raises(jb.InputError, match=re.escape(message))


def noted(message):
    return pytest.warns(jb.InputWarning, match=re.escape(message))


def ring(**options):
    """Each of the states 0 to 4 leads one and two further."""
    edges = [(state, (state + stride) % 5) for state in range(5) for stride in (1, 2)]
    return jb.read_mdp(pd.DataFrame(edges, columns=["state", "next_state"]), 0.9, **options)


def moves(demos):
    table = jb.demonstrations_table(demos)
    return " ".join(f"{state}>{reached}" for state, reached in zip(table["state"], table["next_state"], strict=True))


def test_one_mapping_serves_every_file(file):
    columns = jb.Columns({"state": "x,y", "action": "Key Press", "task": "maze", "step": "time", "count": None})
    world = file("x,y,key_press,next_x,next_y,probability 0,0,E,1.0,0,1 1,0,W,0,0,1 1,0,N,1,1,1")
    mdp = jb.read_mdp(world, 0.9, layout=file("x,y 1,0 0,0 1,1", "layout.csv"), columns=columns)
    assert mdp.states == ("0:0", "1:0", "1:1")
    assert mdp.points.tolist() == [[0, 0], [1, 0], [1, 1]]
    features = jb.read_features(file("x,y,time 0,0,5 1,0,6 1,1,7"), mdp, columns=columns)
    assert (features.names, features.values.ravel().tolist()) == (("time",), [5, 6, 7])
    with refused("no file has a column 'maze'"):
        columns.require_used()
    log = pd.DataFrame({"maze": "m", "episode": 1, "time": [1, 0], "x": [1.0, 0.0], "y": 0, "Key Press": ["N", "E"]})
    demos = jb.read_demonstrations(log.assign(count=9, action="junk"), mdp, columns=columns)
    assert (demos.mdp.names, demos.n_decisions, moves(demos)) == (("m",), 2, "0:0>1:0 1:0>nan")
    columns.require_used()


def test_names_may_be_swapped_and_a_heading_may_hold_a_comma(file):
    swapped = {"state": "next_state", "next_state": "state"}
    assert jb.read_mdp(file("state,next_state a,b"), 0.9, columns=swapped).states == ("b", "a")
    named = {"state": "from(x,y)", "next_state": "to"}
    assert jb.read_mdp(file('Title "from(x,y)",to a,b'), 0.9, columns=named).states == ("a", "b")


@pytest.mark.parametrize(
    ("columns", "rows", "message"),
    [
        ([("state", "a"), ("state", "b")], "a,b,next_state 1,2,3", "clash, since this file has both"),
        ([("state", "a"), ("next_state", "a")], "a 1", "one column under two names"),
        ([("state", "a,")], "a 1", "a column's name is empty"),
        ([("state", "a,b")], "a,b,next_state 1,2,3 1,,3 ,2,3", "row 3: a part of the state '1:' is missing (2 rows"),
        ([("state", "a,b")], "a,b,next_state 1:2,3,x 1,2:3,x", "row 3: the state '1:2:3' is ambiguous"),
        ([("probability", "a,b")], "state,action,next_state,a,b 1,2,3,4,5", "only labels"),
        ([("state", "form")], "from,next_state 1,2", "This file has no 'form' for columns={'state': 'form'}"),
    ],
)
def test_bad_columns(file, columns, rows, message):
    with refused(message):
        jb.read_mdp(file(rows), 0.9, columns=jb.Columns(columns))


@pytest.mark.parametrize(
    ("reader", "rows", "row"),
    [
        ("demonstrations", "state,action quay,wait pier,wait dock,wait pier,sail", 3),
        ("demonstrations", "state,action quay,return deck,wait quay,return shore,wait shore,sail shore,sail", 5),
        ("demonstrations", "task,state,action a,quay,return b,quay,return b,quay,wait b,quay,return", 2),
        ("demonstrations", "state,action,count quay,wait,1 quay,wait,x quay,wait,2 quay,wait,y quay,wait,x", 3),
        ("demonstrations", "state,action quay,wait,1 quay,wait quay,wait,1,2,3 quay,wait,1", 2),
        ("features", "state,x quay,1 deck,1 quay,1 deck,1 deck,1", 4),
        ("rewards", "state,reward quay, deck, shore,", 2),
    ],
)
def test_a_refusal_counts_the_rows_with_its_fault(file, monkeypatch, reader, rows, row):
    monkeypatch.setattr(delimited, "BLOCK_CELLS", 5)
    with pytest.raises(jb.InputError, match=rf"row {row}: .*\(3 rows have this fault\)") as caught:
        getattr(jb, f"read_{reader}")(file(rows), ferry())
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("rows", "skipped", "kept", "episodes"),
    [
        # Each bad row stands between two states that a legal move would join.
        ("episode,state a,0 a,1 a,9 a,2 a,3", [3, 4], "0>1 2>3", 2),
        ("episode,state a,0 a,1 ,2 a,3 a,4", [3, 4], "0>1 3>4", 2),
        ("episode,state a,0 a,1 a,2,7 a,3 a,4", [3, 4], "0>1 3>4", 2),
        ("episode,state a,0 a,1 a,0 a,3 a,4", [3, 4], "0>1 3>4", 2),
        ("episode,step,state a,0,0 a,1,1 a,x,2 a,3,3 a,4,4", [3, 4], "0>1 3>4", 2),
        ("episode,step,state a,0.1,0 a,0.2,1 a,,2 a,0.4,3 a,0.5,4", [3, 4], "0>1 3>4", 2),
        ("subject,episode,step,state s,a,0,0 s,a,1,1 s,a,2,2 s,a,2,3 s,a,3,3 s,a,4,4", [3, 4, 5], "0>1 3>4", 2),
        # Another episode's bad row takes nothing from this one.
        ("episode,state a,0 b,9 a,1 a,2", [3], "0>1 1>2", 1),
        # The state of a row with a bad action is still where the row before led.
        ("episode,step,state,action a,0,0,1 a,1,1,fly a,2,2,3", [3], "0>1 2>nan", 2),
        ("state,action,count 0,1,2 0,1,-1 0,4,1 0,1,many 1,2,1", [3, 4, 5], "0>nan 1>nan", 1),
        ("task,state,action m,0,1 ,1,2 typo,9,1 m,1,2", [3, 4], "0>nan 1>nan", 1),
    ],
)
def test_skipping_a_row_invents_no_move(file, rows, skipped, kept, episodes):
    with pytest.raises(jb.InputError):
        jb.read_demonstrations(file(rows), ring())
    with noted(f"skipped {len(skipped)} invalid row"):
        demos = jb.read_demonstrations(file(rows), ring(), skip_invalid=True)
    assert (demos.skipped["row"].tolist(), moves(demos), demos.n_episodes) == (skipped, kept, episodes)
    assert "task" not in rows or demos.mdp.names == ("m",)


def test_skipped_rows_have_their_own_causes_and_cells(file):
    log = file("step,state,action 0,pier,wait 1,quay,wait 2,quay,return 3,dock,sail")
    skipped = jb.read_demonstrations(log, ferry(), skip_invalid=True).skipped
    assert [cause.split(" (")[0] for cause in skipped["cause"]] == [
        "unknown state 'pier'",
        "action 'return' is illegal at state 'quay'",
        "unknown state 'dock'",
    ]
    assert skipped[["row", "step", "action"]].values.tolist() == [[2, 0, "wait"], [4, 2, "return"], [5, 3, "sail"]]
    assert jb.read_demonstrations(file("state,action quay,wait"), ferry(), skip_invalid=True).skipped.empty
    with refused("would leave no decision"):
        jb.read_demonstrations(file("state,action pier,wait quay,return"), ferry(), skip_invalid=True)


@pytest.mark.parametrize(
    ("rows", "times"),
    [
        ("episode,state,action a,9,1 a,1,2 a,2,2 a,3,4 a,4,0", [1, 3]),
        ("episode,step,state,action ,5,0,1 a,6,1,2 a,7,2,3", [0, 1]),
        ("episode,state,action a,0,1 ,1,2 a,2,3 b,0,1", [0, 0]),
    ],
)
def test_decisions_keep_their_times_when_others_are_skipped(file, rows, times):
    assert jb.read_demonstrations(file(rows), ring(horizon=4), skip_invalid=True).table.time.tolist() == times


@pytest.mark.parametrize("last", ["b,9", ",3"])
def test_skipping_an_episodes_end_invents_no_goal(file, last):
    demos = jb.read_demonstrations(
        file(f"episode,state b,0 b,1 {last} a,2 a,4"), ring(), goal="last", skip_invalid=True
    )
    assert (demos.mdp.names, demos.skipped["row"].tolist()) == (("4",), [2, 3, 4])


def test_many_bad_rows_cost_a_pass_for_each_kind_of_fault(monkeypatch):
    passes, checked = [], jb.Demonstrations.from_positions
    monkeypatch.setattr(
        jb.Demonstrations, "from_positions", lambda *some, **more: passes.append(1) or checked(*some, **more)
    )
    log = pd.DataFrame(
        {"state": ["quay", "shore", "quay", "pier"] * 500, "action": ["return", "wait", "wait", "x"] * 500}
    )
    assert (jb.read_demonstrations(log, ferry(), skip_invalid=True).n_decisions, len(passes)) == (500, 3)


WORLD = pd.DataFrame(
    {"state": ["007", "7", "NA"], "action": [2**53 + 1, 2**53 + 1, 5], "next_state": ["7", "NA", "1.10"]}
)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "zip", "xlsx", "parquet"])
def test_other_formats_keep_their_labels_and_a_damaged_file_is_refused(tmp_path, suffix):
    path, table = tmp_path / f"in.{suffix}", WORLD.assign(probability=1.0)
    if suffix == "xlsx":
        table = table.astype({"action": str})
    {"xlsx": table.to_excel, "parquet": table.to_parquet}.get(suffix, table.to_csv)(path, index=False)
    mdp = jb.read_mdp(path, 0.9)
    assert (mdp.states, mdp.actions) == (("007", "7", "NA", "1.10"), ("5", "9007199254740993"))
    path.write_bytes(path.read_bytes()[:-30])
    with refused(f"in.{suffix}: not a readable"):
        jb.read_mdp(path, 0.9)


def test_a_workbook_names_its_rows_its_other_sheets_and_its_dates(tmp_path):
    path, header = tmp_path / "in.xlsx", ["state", "action"]
    workbook(path, Notes=[["by Ada"]], Log=[[], ["March"], header, ["quay", "wait"], [], ["quay", "#REF!"]], Blank=[])
    with (
        noted("from the sheet 'Log', and ignored 'Notes'"),
        refused("row 6: the cell in the column 'action' is a spreadsheet's error"),
    ):
        jb.read_demonstrations(path, ferry())
    workbook(path, Ada=[header, ["quay", "wait"]], Bo=[header, ["quay", "sail"]])
    with refused("the sheets 'Ada', 'Bo' could each be the demonstrations"):
        jb.read_demonstrations(path, ferry())
    workbook(path, Ada=[header, ["quay", "wait"]], Demos=[header, ["quay", "sail"]])
    assert jb.read_demonstrations(path, ferry()).counts[0].tolist() == [0, 1, 0]
    workbook(path, Sheet=[["state", "next_state"], [1, 2.0], [2, datetime.time(3, 4)]])
    with noted("row 3: the next_state is a date or a time"):
        assert jb.read_mdp(path, 0.9).states == ("1", "2", "03:04:00")


def test_parquet_keeps_integers_beside_empty_cells_and_reads_tuples(tmp_path):
    import pyarrow.parquet

    big = 2**53 + 1
    log = {"state": [[0, 0], [0, 1]], "action": [big, None], "episode": pyarrow.array([0.1, 0.1], pyarrow.float32())}
    pyarrow.parquet.write_table(pyarrow.table(log), tmp_path / "in.parquet")
    assert jb.read_world_of_log(tmp_path / "in.parquet", 0.9).table.values.tolist() == [
        ["(0, 0)", str(big), "(0, 1)", 1]
    ]


def test_files_that_unpack_to_too_much_are_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10**6)
    monkeypatch.setattr(limits, "MAX_TRANSITIONS", 2)
    (tmp_path / "long.gz").write_bytes(gzip.compress(b"x" * 10**7))
    (tmp_path / "many.gz").write_bytes(gzip.compress(b"\n" * 1000))
    WORLD.to_parquet(tmp_path / "many.parquet")
    workbook(tmp_path / "many.xlsx", Sheet=[["x"]] * 200)
    for name, message in [
        ("long.gz", "unpacks to more"),
        *((f"many.{kind}", "limit of 2") for kind in ("gz", "parquet", "xlsx")),
    ]:
        with refused(message):
            jb.read_mdp(tmp_path / name, 0.9)
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "state"
    book.save(tmp_path / "far.xlsx")
    with refused("17,179,869,184 cells"):
        jb.read_demonstrations(tmp_path / "far.xlsx", ferry())


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.xlsx", "openpyxl", "excel"), ("a.pq", "pyarrow.parquet", "parquet")]
)
def test_a_missing_library_is_named(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with refused(f"jbirl[{extra}]"):
        jb.read_mdp(name, 0.9)


def test_a_layout_may_repeat_a_row_but_not_move_a_state():
    visits = pd.DataFrame({"state": ["quay", "deck", "quay"], "row": 0, "column": [0, 1, 0]})
    assert jb.read_layout(visits, ferry()).layout[:2].tolist() == [[0, 0], [0, 1]]
    with pytest.raises(jb.InputError, match="row 3: state 'quay' is listed twice"):
        jb.read_layout(visits.assign(column=[0, 1, 2]), ferry())
