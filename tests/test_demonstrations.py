"""Counted rows, subjects and episodes."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from cases import ferry

import jbirl as jb
from jbirl.analysis.units import Rows


def read(text):
    return jb.read_demonstrations(pd.read_csv(io.StringIO(text.replace(" / ", "\n"))), ferry())


def by_unit(demos):
    """The columns for quay-wait, quay-sail and deck-wait."""
    return demos.counts_by_unit().toarray()[:, [0, 1, 3]].tolist()


def test_a_row_stands_for_its_count_and_is_never_expanded():
    demos = read("state,action,count / quay,wait,9e11 / quay,sail,100 / quay,return,0 / quay,sail,5 / shore,,")
    assert demos.counts.tolist() == [[9 * 10**11, 105, 0], [0, 0, 0], [0, 0, 0]]
    for counted in (demos, jb.Demonstrations.from_counts(ferry(), demos.counts)):
        table = jb.demonstrations_table(counted)
        assert len(table) <= 3
        np.testing.assert_array_equal(jb.read_demonstrations(table, ferry()).counts, demos.counts)


def test_the_units_are_subjects_or_else_episodes():
    rows = " / Al,1,quay,wait / Bo,1,deck,wait / Al,2,quay,wait / Al,1,quay,sail"
    demos = read("subject,episode,state,action" + rows)
    assert (demos.n_episodes, demos.subjects.labels) == (3, ("Al", "Bo"))
    assert by_unit(demos) == [[2, 1, 0], [0, 0, 1]]
    assert by_unit(jb.read_demonstrations(jb.demonstrations_table(demos), ferry())) == by_unit(demos)
    assert by_unit(read("subject,episode,state,action" + rows.replace("Bo", "Al"))) == [[1, 1, 1], [1, 0, 0]]
    assert Rows.of_decisions(read("state,action / quay,wait / quay,sail")).n_units == 2
    assert Rows.of_decisions(jb.Demonstrations.from_counts(ferry(), demos.counts, n_episodes=3)).n_units == 4


def test_counted_rows_keep_their_subjects_and_add_by_label():
    counted = read("subject,state,action,count / Cy,quay,wait,0 / Bo,quay,wait,7 / Al,deck,wait,2 / Bo,quay,sail,1")
    assert by_unit(counted) == [[7, 1, 0], [0, 0, 2]]
    more = jb.Demonstrations.from_arrays(
        ferry(), ["quay", "deck"], ["wait"] * 2, episodes=[0, 0], subjects=["Al", "Di"]
    )
    assert by_unit(jb.Demonstrations.none(ferry()) + counted + more) == [[7, 1, 0], [1, 0, 2], [0, 0, 1]]
    assert (counted + read("state,action / quay,wait")).subjects is None


@pytest.mark.parametrize("steps", [(2, 3), (1, 1), ("", "")])
def test_rows_that_pad_an_episode_at_a_terminal_state_are_ignored(steps):
    padding = "".join(f" / 1,{step},shore," for step in steps)
    demos = read(f"episode,step,state,action / 1,0,deck,sail / 1,1,shore,{padding} / 2,0,quay,wait")
    listed = [[("deck", "sail"), ("shore", None), ("shore",)], [("quay", "wait")]]
    for found in (demos, jb.Demonstrations.from_episodes(ferry(), listed)):
        assert list(zip(*found.steps, strict=True)) == [(0, 1, 1, 2), (1, 0, 0, -1)]


def test_numbers_used_again_without_subjects_are_new_episodes_and_named():
    with pytest.warns(jb.InputWarning, match="episode '1' has step 0 more than once"):
        demos = read("episode,step,state,action / 1,0,quay,sail / 1,1,deck,wait / 1,0,quay,wait")
    assert by_unit(demos) == [[0, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize("twin", ["AL", "Al.", "Ａｌ"])
def test_subjects_that_look_alike_are_refused(twin):
    with pytest.raises(jb.InputError, match=f"subject '{twin}' is ambiguous beside 'Al'"):
        read(f"subject,state,action / Al,quay,wait / {twin},quay,wait")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state,action,count / quay,wait,1 / quay,sail,1.5", "row 2: every count must be a whole number"),
        ("state,action,count / quay,wait,-1", "row 1: every count"),
        ("state,action,count / quay,wait,1 / quay,sail,", "row 2: every count"),
        ("state,action,count / quay,wait,1 / quay,,4", "row 2: the action is missing"),
        ("state,action,count / quay,wait,1e30", "more than the limit"),
        ("step,state,action,count / 0,quay,wait,2", "'count' is ambiguous beside 'step'"),
        ("episode,step,state,action / 1,0,quay,wait / 1,0,quay,sail", "row 2: episode '1' has step 0 more than once"),
        (
            "subject,episode,step,state,action / Al,1,0,quay,wait / Al,1,1,quay,wait / Al,1,0,quay,sail",
            "row 3: for subject 'Al', episode '1' has step 0",
        ),
    ],
)
def test_refusals(text, message):
    with pytest.raises(jb.InputError, match=re.escape(message)):
        read(text)


def test_arrays_with_episodes_must_hold_possible_moves():
    grid = jb.grid_world(4, slip=0)
    with pytest.raises(jb.InputError, match="row 2: the transition from state '8' by action 'D' to state '9'"):
        jb.Demonstrations.from_arrays(grid, [4, 8, 9], ["D", "D", "R"], episodes=[0, 0, 0])
    mixed = jb.Demonstrations.from_arrays(grid, [4, 0, 8], ["D", "D", "R"], episodes=["a", "b", "a"])
    assert mixed.steps.next_state.tolist() == [8, -1, -1]


def test_counted_rows_are_not_described_as_episodes():
    rows = pd.DataFrame({"subject": ["a", "b"], "state": "quay", "action": "sail", "count": [3, 4]})
    assert jb.read_demonstrations(rows, ferry()).describe() == "2 subjects, 7 decisions at 1 state"


def test_added_rows_keep_their_times_and_their_subjects():
    def timed(steps, subject="Al"):
        rows = pd.DataFrame({"subject": subject, "episode": 1, "step": steps, "state": "quay", "action": "wait"})
        return jb.read_demonstrations(rows, ferry().with_horizon(4))

    assert (timed([1, 2]) + timed([3])).table.time.tolist() == [0, 1, 2]
    with pytest.raises(jb.InputError, match="ambiguous"):
        timed([1]) + timed([1], "al")
    tasks = jb.Tasks.of(ferry()).with_names(["a", "b"])
    assert not jb.TaskDemonstrations.of(tasks, dict.fromkeys("ab", read("state,action / quay,wait"))).table.is_ordered
