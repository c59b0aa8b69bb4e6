"""Tables as people join, annotate and save them are read rightly, or refused with the true cause."""

import datetime
import re
import zipfile

import openpyxl
import pandas as pd
import pytest
from cases import ferry

import jbirl as jb
from jbirl.io import delimited

pytestmark = pytest.mark.filterwarnings("ignore::jbirl.InputWarning")

NODES = {"state": "init_node", "next_state": "term_node"}
UV = {"state": "u", "next_state": "v"}


@pytest.fixture
def file(tmp_path):
    """From lines with ` / ` between them."""

    def write(lines, name="in.csv", encoding="utf-8"):
        (tmp_path / name).write_text(lines.replace(" / ", "\n") + "\n", encoding=encoding)
        return tmp_path / name

    return write


@pytest.fixture
def book(tmp_path):
    def write(rows, merged=(), **others):
        made = openpyxl.Workbook()
        for sheet, lines in [
            (made.active, rows),
            *((made.create_sheet(title), more) for title, more in others.items()),
        ]:
            for line in lines:
                sheet.append(line)
        for cells in merged:
            made.active.merge_cells(cells)
        made.save(tmp_path / "in.xlsx")
        return tmp_path / "in.xlsx"

    return write


def refused(message):
    return pytest.raises(jb.InputError, match=re.escape(message))


def noted(message):
    return pytest.warns(jb.InputWarning, match=re.escape(message))


def edges(mdp):
    table = jb.transitions_table(mdp)
    return " ".join(f"{state}>{reached}" for state, reached in zip(table["state"], table["next_state"], strict=True))


def visits(source, **options):
    """The ferry's states in the order of the decisions."""
    return " ".join(jb.demonstrations_table(jb.read_demonstrations(source, ferry(), **options))["state"])


# Headers that come again


@pytest.mark.parametrize("block_cells", [5, 9, 13, 500_000])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("subject,state,action,next_state",) * 2,
        ("\ufeffsubject,state,action,next_state", '\ufeff"subject","state","action","next_state"'),
        ("Ada's log /  / subject,state,action,next_state", "Bo's log /  / subject,state,action,next_state"),
        ("Subject,State,Action,Next State", "subject, state, action, next_state"),
        ("subject,state,action,next_state", "Subject,State,Action,Next State"),
        ("who,room,action,next_state",) * 2,
    ],
)
def test_logs_joined_by_cat_are_one(file, monkeypatch, first, second, block_cells):
    monkeypatch.setattr(delimited, "BLOCK_CELLS", block_cells)
    log = file(f"{first} / Ada,a,go,b / Ada,b,go,c / {second} / Bo,a,go,b")
    with noted("skipped 1 repeat of the header"):
        mdp, demos, _ = jb.read_world_of_log(log, 0.9, columns={"subject": "who", "state": "room"})
    assert (mdp.states, demos.subjects.labels, demos.n_decisions) == (("a", "b", "c"), ("Ada", "Bo"), 3)


@pytest.mark.parametrize("form", ["csv", "frame", "xlsx", "parquet"])
def test_every_kind_of_table_skips_its_repeated_header(file, tmp_path, form):
    def twice(header, first, second):
        path = file(f"{header} / {first} / {header} / {second}")
        frame, other = pd.read_csv(path, dtype=str), tmp_path / f"in.{form}"
        if form in ("xlsx", "parquet"):
            (frame.to_excel if form == "xlsx" else frame.to_parquet)(other, index=False)
        return frame if form == "frame" else other

    mdp = jb.read_mdp(twice("state,next_state", "a,b", "b,a"), 0.9)
    assert edges(mdp) == "a>b b>a"
    assert jb.read_features(twice("state,x", "a,1", "b,2"), mdp).values.tolist() == [[1], [2]]
    assert jb.read_rewards(twice("state,reward", "a,1", "b,2"), mdp).tolist() == [1, 2]
    assert jb.read_layout(twice("state,x,y", "a,0,1", "b,2,3"), mdp).points.tolist() == [[0, 1], [2, 3]]
    assert jb.read_policy(twice("state,action,probability", "a,b,1", "b,a,1"), mdp).sum() == 2
    assert jb.read_subjects(twice("subject,group", "Al,x", "Bo,y")).subjects == ("Al", "Bo")
    segments = pd.DataFrame({"episode": ["p", "q"], "state": ["a", "b"]})
    assert jb.read_preferences(twice("better,worse", "p,q", "q,p"), segments, mdp).n_judgements == 2


def test_under_a_title_the_last_row_still_shows_the_decimal_mark(file):
    rewards = file("Rewards /  / state;reward / quay;1,234 / deck;3 / shore;0,5")
    assert jb.read_rewards(rewards, ferry()).tolist() == [1.234, 3, 0.5]


def test_a_second_header_in_another_order_is_refused(file):
    with refused("row 3: this is another header, with other columns"):
        jb.read_mdp(file("state,next_state / a,b / next_state,state / a,c"), 0.9)


def test_labels_that_are_also_headings_are_data(file):
    assert edges(jb.read_mdp(file("u,v / s,u / u,v / v,u"), 0.9, columns=UV)) == "s>u u>v v>u"
    world = file("s,a,next_state,probability / s,a,t,1 / t,s,s,1")
    assert edges(jb.read_mdp(world, 0.9, columns={"state": "s", "action": "a"})) == "s>t t>s"
    assert jb.read_subjects(file("subject,male,patient / Al,male,patient / Bo,female,control")).subjects == ("Al", "Bo")


# Comments

TNTP = """<NUMBER OF NODES> 3
<FIRST THRU NODE> 1
<ORIGINAL HEADER>~ \tInit node \tTerm node \tlength \t;
<END OF METADATA>

~ Lengths are in miles
~\tinit_node\tterm_node\tlength\t;
~\t3\t2\t9\t;
\t1\t2\t6.125\t;
~\t1\t3\t4\t;
\t2\t3\t5;
 3 1 7 ;"""


def test_a_tntp_network_has_only_its_live_links(file):
    with noted("row 8: skipped 2 links commented out"):
        mdp = jb.read_mdp(file(TNTP, "net.tntp"), 0.9, columns=NODES)
    assert edges(mdp) == "1>2 2>3 3>1"
    features = jb.read_features(file(TNTP), mdp, columns=NODES)
    assert (features.names, features.values[mdp.legal].ravel().tolist()) == (("length",), [6.125, 5, 7])
    with refused("row 13: the link has 2 cells, and the header 3"):
        jb.read_mdp(file(TNTP + "\n2 1 ;"), 0.9, columns=NODES)
    with noted("lets no trip pass through the nodes below 3"):
        jb.read_mdp(file(TNTP.replace("NODE> 1", "NODE> 3")), 0.9, columns=NODES)


@pytest.mark.parametrize("mark", ["#", "# ", "  #", "~", "//", "%"])
def test_a_row_that_is_commented_out_is_never_live(file, mark):
    with refused("row 3: this row may be commented out"):
        jb.read_mdp(file(f"state,next_state / a,b / {mark}a,c / b,a"), 0.9)
    with refused("row 3: this row may be commented out"):
        jb.read_demonstrations(file(f"id,state,action / 1,quay,wait / {mark}2,quay,sail / 3,deck,wait"), ferry())
    with noted("row 3: skipped 1 comment"):
        assert edges(jb.read_mdp(file(f"state,next_state / a,b / {mark}the way back / b,a"), 0.9)) == "a>b b>a"


def test_labels_and_headers_may_begin_with_a_comments_mark(file):
    assert edges(jb.read_mdp(file("state,next_state / a,#1 / #1,b / b,a"), 0.9)) == "a>#1 #1>b b>a"
    assert edges(jb.read_mdp(file('state,next_state / a,b / "#1",b / b,a'), 0.9)) == "a>b #1>b b>a"
    assert edges(jb.read_mdp(file("# By Ada, in March / # state,next_state / a,b"), 0.9)) == "a>b"
    assert visits(file("episode,state,action / #1,quay,wait / #2,deck,wait")) == "quay deck"


# Labels


@pytest.mark.parametrize("mark", ["\u200e", "\u200f ", "\xad", "\u202c", "\u200d"])
def test_invisible_marks_make_no_second_label(file, mark):
    rows = f"Al,1,Quay,go,Deck / Al{mark},1{mark},Deck{mark},go{mark},Qu{mark.strip()}ay"
    mdp, demos, _ = jb.read_world_of_log(file(f"subject,episode,state,action,next_state / {rows}"), 0.9)
    assert (mdp.states, mdp.actions, demos.subjects.labels, demos.n_episodes) == (("Quay", "Deck"), ("go",), ("Al",), 1)


ALIKE = [
    ("Quay", "quay"),
    ("0.3", "0.30000000000000004"),
    ("0.3", "0.30000001192092896"),
    ("1:0.3", "0.9999999999999999:0.3"),
    ("s1", "s01"),
    ("a b", "a\xa0 b"),
    ("a-b", "a–b"),
    ("b", "b;"),
    ("b", "b # the way back"),
]


@pytest.mark.parametrize(("usual", "other"), ALIKE)
@pytest.mark.parametrize("kind", ["subject", "task", "episode", "state", "action"])
def test_labels_of_a_log_that_look_the_same_are_refused(kind, usual, other):
    log = pd.DataFrame({"state": ["x", "y", "z"], "action": "go", "next_state": "end"}).assign(
        **{kind: [other, usual, usual]}
    )
    if kind == "episode":
        log["next_state"] = ["end", "z", "end"]
    with refused(f"row 1: the {kind} {other!r} is ambiguous beside {usual!r}"):
        jb.read_world_of_log(log, 0.9)


@pytest.mark.parametrize(
    "rows",
    [
        "episode,state,action / 1.1,quay,wait / 1.10,deck,wait",
        "episode,step,state,action / a,0,quay,wait / A,0,deck,wait",
        "subject,episode,state,action / Al,e1,quay,wait / Bo,E1,deck,wait",
        "episode,state,action / 1700000000.12345,quay,wait / 1700000000.12346,deck,wait",
    ],
)
def test_episodes_that_truly_differ_are_kept_apart(file, rows):
    assert jb.read_demonstrations(file(rows), ferry()).n_episodes == 2


def test_another_subjects_steps_do_not_tell_episodes_apart(file):
    with refused("the episode 'E1' is ambiguous beside 'e1'"):
        visits(file("subject,episode,step,state,action / Al,E1,0,quay,sail / Al,e1,1,deck,wait / Bo,e1,0,quay,wait"))


def test_paths_through_a_tree_and_numbered_tasks_are_not_lookalikes(file):
    tree = "state,next_state / r,0 / r,1 / 0,00 / 0,01 / 1,10 / 1,11"
    assert jb.read_mdp(file(tree), 0.9).n_states == 7
    tasks = jb.read_mdp(file("task,state,next_state / 1.1,a,b / 1.9,a,c / 1.10,a,d"), 0.9)
    assert tasks.names == ("1.1", "1.9", "1.10")


def test_na_is_an_empty_subject_task_or_episode(file):
    tasks = jb.read_mdp(file("task,state,next_state / NA,a,b / wet,b,c / dry,b,a"), 0.9)
    assert (tasks.names, edges(tasks["wet"])) == (("wet", "dry"), "a>b b>c")
    for kind in ("subject", "task", "episode"):
        with refused(f"row 3: the {kind} is missing"):
            jb.read_demonstrations(file(f"{kind},state,action / x,quay,wait / NA,quay,wait"), ferry())
    assert jb.read_demonstrations(file("subject,state,action / NA,quay,wait"), ferry()).subjects is None


# Workbooks and other formats


def test_a_merged_cell_holds_for_all_its_rows(tmp_path, book):
    table = pd.DataFrame({"task": list("wwwddd"), "state": [*ferry().states] * 2, "food": range(6)})
    table.set_index(["task", "state"]).to_excel(tmp_path / "merged.xlsx")
    rows = jb.read_features(tmp_path / "merged.xlsx", ferry())
    assert [rows.tasks[task] for task in rows.task] == list("wwwddd")
    log = [["Ferry log"], ["state", "action"], ["quay", "wait"], [None, "sail"], ["Second day"]]
    assert visits(book(log[:4], ["A1:B1", "A3:A4"])) == "quay quay"
    with refused("row 5: the cell in the column 'action' is merged"):
        visits(book(log, ["A3:A4", "A5:B5"]))


def with_stored_values(path, value, calculated):
    """As a spreadsheet saves formulas, or else as XlsxWriter does."""
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, part in parts.items():
            part = re.sub(rb"</f><v ?/>|</f><v></v>", b"</f><v>%d</v>" % value, part)
            new.writestr(name, part.replace(b'fullCalcOnLoad="1"', b"") if calculated else part)
    return path


def test_a_formula_counts_only_with_a_stored_value(book):
    rows = [["state", "action", "count"], ["quay", "wait", "=10*3"], ["quay", "sail", 5]]
    message = "row 2: the cell in the column 'count' is a formula with no stored value"
    with refused(message):
        visits(book(rows))
    with refused(message):
        visits(with_stored_values(book(rows), 0, calculated=False))
    for value in (30, 0):
        assert jb.read_demonstrations(with_stored_values(book(rows), value, True), ferry()).n_decisions == value + 5
    assert visits(book([["state", "action", "note"], ["quay", "wait", "=1+1"]])) == "quay"
    with refused("row 2: the cell in the column 'task' is a formula"):
        jb.read_mdp(book([["task", "state", "next_state"], ["=B2", "a", "b"]]), 0.9)


def test_typed_numbers_never_go_through_text(book):
    rows = [["state", "x", "y"], ["quay", 1.125, "1.234,5"], ["deck", 2.5, 2.125], ["shore", 3, "2.000"]]
    for source in (book(rows), pd.DataFrame(rows[1:], columns=rows[0])):
        assert jb.read_features(source, ferry()).values.tolist() == [[1.125, 1234.5], [2.5, 2.125], [3, 2000]]
    rows[0][0] = "subject"
    for source in (book(rows), pd.DataFrame(rows[1:], columns=rows[0])):
        columns = jb.read_subjects(source).columns
        assert (columns["x"].tolist(), columns["y"].tolist()) == ([1.125, 2.5, 3], [1234.5, 2.125, 2000])


@pytest.mark.parametrize("other", [[[" "]], [], [[None, ""]], [[]] * 150 + [["x"]]])
def test_a_blank_sheet_is_passed_over(book, other):
    assert visits(book([["state", "action"], ["quay", "wait"]], Sheet2=other)) == "quay"


def test_a_zip_from_macos_holds_one_table(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "in.zip", "w") as archive:
        for name in ("logs/", "logs/.DS_Store", "__MACOSX/logs/._in.csv"):
            archive.writestr(name, "")
        archive.writestr("logs/in.csv", "state,action\nquay,wait\n")
    assert visits(path) == "quay"
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", "")
    with refused("holds 'logs/in.csv', 'more.csv'"):
        visits(path)


def test_a_parquet_folder_is_one_table(tmp_path):
    log = pd.DataFrame({"subject": ["01", "01", "a/b"], "state": ["quay", "deck", "quay"], "action": "wait"})
    log.to_parquet(tmp_path / "by_subject", partition_cols=["subject"])
    demos = jb.read_demonstrations(tmp_path / "by_subject", ferry())
    assert (demos.subjects.labels, demos.counts[:2, 0].tolist()) == (("01", "a/b"), [2, 1])
    (folder := tmp_path / "parts.parquet").mkdir()
    (folder / "_SUCCESS").touch()
    for number, rows in ((10, log[:1]), (2, log[1:2])):
        rows.to_parquet(folder / f"part.{number}.parquet")
    assert visits(folder) == "deck quay"
    log[["state"]].to_parquet(folder / "part.11.parquet")
    with refused("have different columns"):
        visits(folder)


@pytest.mark.parametrize(("encoding", "label"), [("cp1252", "café"), ("shift_jis", "東"), ("utf-16-le", "é")])
def test_an_encoding_can_be_named(file, encoding, label):
    path = file(f"state,next_state,note / a,{label},{label}", encoding=encoding)
    with refused('Columns(encoding="NAME")'):
        jb.read_mdp(path, 0.9)
    named = jb.Columns(encoding=encoding)
    assert jb.read_mdp(path, 0.9, columns=named).states == ("a", label)
    marked = file(f"state,next_state / a,{label}", encoding="utf-8-sig")
    assert jb.read_mdp(marked, 0.9, columns=named).states == ("a", label)


@pytest.mark.parametrize("name", ["klingon", "hex", ""])
def test_an_unknown_encoding_is_refused(name):
    with refused("there is no such encoding"):
        jb.Columns(encoding=name)


# Columns


@pytest.mark.parametrize(
    ("header", "values", "columns"),
    [
        ("state,subject", "1 1 1", None),
        ("state,Episode", "4 5 6", None),
        ("state,step", "0 1 2", None),
        ("state,who", "7 7 8", {"subject": "who"}),
    ],
)
def test_a_logs_key_is_no_feature(file, header, values, columns):
    rows = " / ".join(map(",".join, zip(ferry().states, values.split(), strict=True)))
    with refused("would be read as a feature"):
        jb.read_features(file(f"{header} / {rows}"), ferry(), columns=columns)
    named = jb.read_features(file(f"{header} / {rows}"), ferry(), columns={"mine": header.split(",")[1]})
    assert named.values.ravel().tolist() == list(map(int, values.split()))


@pytest.mark.parametrize("values", [[1, 1, 1], [-1, -1, 0], [1, 1, 0], [0.5, 1, 2]])
def test_the_cost_of_a_step_is_a_feature(values):
    table = pd.DataFrame({"state": ferry().states, "step": values})
    assert jb.read_features(table, ferry()).values.ravel().tolist() == values


def test_a_tie_may_be_yes_or_no(file):
    segments = pd.DataFrame({"episode": ["p", "q"], "state": ["quay", "deck"]})
    judged = jb.read_preferences(file("better,worse,tie / p,q,Yes / p,q,no / q,p, / q,p,Y"), segments, ferry())
    same = jb.read_preferences(file("better,worse,tie / p,q,1 / p,q,0 / q,p,0 / q,p,1"), segments, ferry())
    pd.testing.assert_frame_equal(jb.preferences_table(judged), jb.preferences_table(same))
    with refused("'maybe' in the column 'tie'"):
        jb.read_preferences(file("better,worse,tie / p,q,maybe"), segments, ferry())


def timed(later, earlier):
    return pd.DataFrame({"episode": 1, "step": [later, earlier], "state": ["deck", "quay"], "action": ["wait", "sail"]})


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("2024-03-01", "2024-02-29"),
        ("2024-03-01T09:00:00.250Z", "2024-03-01T10:00:00.125+01:00"),
        ("2024/03/01 10:00", "2024/03/01 9:59"),
        ("10:00:00", "9:59:59,5"),
        ("1:00 PM", "12:59 pm"),
        ("00:10.5", "00:09.7"),
        ("01.04.2024", "31.03.2024"),
        ("4/1/24 1:00 AM", "3/31/24 11:00 PM"),
        ("1/2/2024 10:01", "1/2/2024 10:00"),
        ("1 days 00:00:00", "0 days 23:00:00"),
        (datetime.datetime(2024, 3, 1, 0, 0, 1), datetime.datetime(2024, 2, 29, 23, 59)),
        (datetime.date(2024, 3, 1), datetime.date(2024, 2, 29)),
        (datetime.time(10), datetime.time(9, 59, 59)),
        (datetime.timedelta(seconds=10), datetime.timedelta(seconds=9)),
    ],
)
def test_times_order_the_steps(tmp_path, book, later, earlier):
    log = timed(later, earlier)
    log.to_csv(tmp_path / "in.csv", index=False)
    log.to_parquet(tmp_path / "in.parquet")
    workbook = book([list(log), [1, later, "deck", "wait"], [1, earlier, "quay", "sail"]])
    for source in (log, tmp_path / "in.csv", tmp_path / "in.parquet", workbook):
        assert visits(source) == "quay deck"


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("01/02/2024", "02/01/2024", "whether the day or the month comes first"),
        ("23:59:58", "00:00:01", "row 2: the step's time goes back by hours"),
        ("12:59", "1:00", "passed midnight or noon"),
        ("59:59", "1:00:00", "differ in form"),
        ("2024-02-28", "2024-02-30", "row 2: '2024-02-30' in the column 'step' is not a date or a time"),
    ],
)
def test_times_whose_order_is_a_guess_are_refused(first, second, message):
    with refused(message):
        visits(timed(first, second))


def test_times_carry_across_blocks(file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CELLS", 1)
    log = file("episode,step,state,action / 1,01/04/2024,deck,wait / 1,02/03/2024,quay,wait / 1,31/03/2024,quay,sail")
    assert visits(log) == "quay quay deck"


# Hints


@pytest.mark.parametrize(
    ("rows", "hint", "wrong"),
    [
        ("u,v,key / 1,2,0 / 1,2,1 / 2,1,0 / 2,1,1", "parallel edges", "task"),
        ("u,v,length / 1,2,5 / 1,2,7 / 2,1,3", "parallel edges", "task"),
        ("u,v,maze / 1,2,a / 1,2,b / 2,1,a / 2,1,b", "if it names their tasks", "parallel"),
    ],
)
def test_parallel_edges_are_not_taken_for_tasks(file, rows, hint, wrong):
    with refused(hint) as caught:
        jb.read_mdp(file(rows), 0.9, columns=UV)
    assert wrong not in str(caught.value).split("in.csv")[1]


@pytest.mark.parametrize(
    ("rows", "hint"),
    [
        ("state,action / a,go / b,go /  / a,go / c,go", "Blank rows, such as row 4, do not end an episode"),
        ("subject,episode,step,state / s,1,0,a / s,1,1,b /  / s,1,0,a / s,1,1,c", "Blank rows, such as row 4"),
        ("trial,choice1,state2,choice2 / 1,l,b,r", "'choice1' and 'choice2' suggest one row a trial"),
        ("episode,state,action,state_2,action_2 / 1,a,l,b,r", "one row a trial"),
        ("episode,state,action,state,action / 1,a,l,b,r", "stages="),
        ("trial,path / 1,a-b-c", 'path="path"'),
        ("episode,state / 1,a b c / 2,a c", "'a b c' is a whole path"),
    ],
)
def test_a_log_of_another_shape_is_told_so(file, rows, hint):
    with refused(hint):
        jb.read_world_of_log(file(rows), 0.9)


def test_an_unrelated_fault_gets_no_hint(file):
    with pytest.raises(jb.InputError, match=r"unknown state 'pier'.*has this fault\)$"):
        visits(file("trial,step,state,action,rt1,rt2 / 1,0,quay,wait,, / 1,1,quay,wait,, /  / 2,0,pier,wait,,"))
