"""Trials, trips, bandits and further columns, as studies keep them, read as the long files would."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb

pytestmark = pytest.mark.filterwarnings("ignore::jbirl.InputWarning")

STAGES = ["action=choice1", "state=planet,action=choice2,points=reward"]


class Learner(jb.Agent):
    outcomes = ("points",)

    def start(self, world):
        return jnp.zeros(len(world.actions))

    def logits(self, memory, here):
        return memory

    def update(self, memory, step):
        return memory.at[step.action].add(step.outcomes["points"])


@pytest.fixture
def file(tmp_path):
    """From lines with ` / ` between them."""

    def write(lines, name="in.csv"):
        (tmp_path / name).write_text(lines.replace(" / ", "\n") + "\n")
        return tmp_path / name

    return write


def two_step():
    first = [("stage1", a, s, 0.7 if (a == "l") == (s == "red") else 0.3) for a in "lr" for s in ("red", "blue")]
    second = [(s, a, "end", 1.0) for s in ("red", "blue") for a in "lr"]
    return jb.read_mdp(pd.DataFrame(first + second, columns=["state", "action", "next_state", "probability"]), 1)


def lived(demos, *names):
    """Each episode's decisions, in the order lived."""
    table = jb.demonstrations_table(demos).astype(object).fillna("")
    return [[*map(tuple, rows[list(names)].to_numpy())] for _, rows in table.groupby("episode")]


def bandit(source, **options):
    return jb.read_world_of_log(source, expert=Learner(), **options).demos


def refused(cause):
    return pytest.raises(jb.InputError, match=cause)


def test_kept_columns_hold_numbers_or_text_under_any_name_and_are_written_back(file):
    rows = "episode,step,state,action,Drug,mg / 2,0,stage1,l,off,0.5 / 1,0,stage1,r,on,1e1 / 1,1,red,l,NA, / 1,2,end"
    demos = jb.read_demonstrations(file(rows), two_step(), keep=["drug", "dose", "episode"], columns={"dose": "mg"})
    assert demos.table.columns["drug"].tolist() == ["on", "", "off"]
    np.testing.assert_array_equal(demos.table.columns["dose"], [10, np.nan, 0.5])
    assert demos.table.columns["episode"].tolist() == [1, 1, 2] and demos.rows.tolist() == [3, 4, 2]
    again = jb.read_demonstrations(jb.demonstrations_table(demos), two_step(), keep=["drug", "dose", "episode"])
    assert again.table.fingerprint(demos.table.columns) == demos.table.fingerprint(demos.table.columns)
    saved = jb.Demonstrations.from_dataset(demos.to_dataset(), demos.mdp)
    as_read = jb.demonstrations_table(saved, as_read=True)
    assert as_read[["row", "episode", "step"]].to_numpy().tolist() == [[2, "2", 0], [3, "1", 0], [4, "1", 1]]


def test_a_condition_of_codes_must_be_said_to_be_levels_or_amounts():
    rows = pd.DataFrame({"state": "stage1", "action": "l", "episode": range(6), "dose": [1, 2, 3] * 2})
    with refused("may be levels or amounts"):
        jb.read_demonstrations(rows, two_step(), keep={"dose": "condition"})
    for kind, first in (("factor", "1"), ("numeric", 1.0)):
        assert jb.read_demonstrations(rows, two_step(), keep={"dose": kind}).table.columns["dose"][0] == first
    with refused("row 2: the dose is missing"):
        jb.read_demonstrations(rows.assign(dose=["a", None] * 3), two_step(), keep={"dose": "condition"})
    with refused("ambiguous"):
        jb.read_demonstrations(rows.assign(dose=["Low", "low", "high"] * 2), two_step(), keep=["dose"])


def test_preferences_keep_their_columns_through_every_view(file):
    segments = file("episode,state,action / a,stage1,l / b,stage1,r / c,red,l", "segments.csv")
    rows = "subject,better,worse,count,drug / x,a,b,1,on / x,a,c,0,none / y,b,c,2,off / x,c,a,1,off"
    judged = jb.read_preferences(file(rows), segments, two_step(), keep="drug")
    assert jb.preferences_table(judged)["drug"].tolist() == ["on", "off", "off"]
    assert judged.of_subject("x").columns["drug"].tolist() == ["on", "off"]
    assert judged.among(np.array([1, 2])).columns["drug"].tolist() == ["off"]
    saved = jb.Preferences.from_dataset((judged + judged).to_dataset(), two_step())
    assert saved.columns["drug"].tolist() == ["on", "off", "off"] * 2


def test_a_bandit_has_the_actions_that_anyone_took_and_counts_its_missed_responses(file):
    rows = "subject,episode,action,points / a,10,x,1 / a,9,y,2 / a,11,,NA / a,12,slow,none / b,1,z,3"
    with pytest.warns(jb.InputWarning, match="row 4: 2 missed responses"):
        demos = bandit(file(rows), missed="slow")
    assert demos.mdp.actions == ("x", "y", "z") and demos.mdp.terminal.tolist() == [False, True]
    assert lived(demos, "subject", "action", "points") == [[("a", "y", 2)], [("a", "x", 1)], [("b", "z", 3)]]
    assert list(table := jb.demonstrations_table(demos)) == ["subject", "episode", "action", "points"]
    assert lived(bandit(table), "subject", "action", "points") == lived(demos, "subject", "action", "points")


def test_a_planner_s_log_without_states_is_no_bandit(file):
    with refused("the column 'state' is missing"):
        jb.read_world_of_log(file("episode,position,action / 1,a,x / 1,b,y"), 0.9, expert=jb.MaxEnt())


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("action,points / x,1 / y,", "row 3: the points is missing"),
        ("action,points / x,1 / y,win", "row 3: 'win' in the column 'points' is not a number"),
        ("action,points,count / x,1,2 / y,1,1", "counts have no order"),
        ("episode,state,points / 1,a,1 / 1,b,1", "no row has an action"),
        ("episode,action,points / 1,x,1 / 2,y,1 / 1,y,1", r"row 4: episode '1' comes again.*reset=.*block,trial"),
    ],
)
def test_what_a_learner_cannot_learn_from_is_refused(file, rows, cause):
    with refused(cause):
        bandit(file(rows), discount=1)


@pytest.mark.parametrize(
    ("rows", "order"),
    [
        # Numbers that go on, that start again, that are sorted by trial, and blocks that come back.
        ("A,2,x,2 / B,3,y,3 / A,1,x,1 / A,4,y,4", [1, 2, 3, 4]),
        ("A,2,x,2 / A,1,y,1 / B,1,x,3 / B,2,y,4", [1, 2, 3, 4]),
        ("A,1,x,1 / B,1,y,3 / A,2,x,2 / B,2,y,4", [1, 2, 3, 4]),
        ("A,1,x,1 / A,2,y,2 / B,1,x,3 / A,1,y,4", [1, 2, 3, 4]),
        ("A,1,x,1 / A,2,y,2 / B,1,x,3 / A,3,y,4", [1, 2, 3, 4]),
    ],
)
@pytest.mark.parametrize("has_states", [False, True])
def test_episode_numbers_may_start_again_in_each_block(file, rows, order, has_states):
    frame = pd.read_csv(file(f"block,episode,action,points / {rows}")).assign(subject="s")
    frame = frame.assign(state="here", step=0) if has_states else frame
    demos = bandit(frame, reset="block", last_action="ends" if has_states else None, discount=1)
    assert demos.table.is_ordered and [points for ((points,),) in lived(demos, "points")] == order


def test_an_outcome_on_the_row_of_arrival_is_not_lost(file):
    rows = file("episode,state,action,points / 1,red,l,0 / 1,end,,5")
    with refused("row 3: this row is no decision, yet has a value for 'points'"):
        jb.read_demonstrations(rows, two_step(), expert=Learner())


def test_a_bandit_s_steps_order_it_within_its_episodes(file):
    rows = "episode,step,action,points / 2,1,x,3 / 1,2,y,2 / 1,1,x,1"
    assert lived(bandit(file(rows)), "points") == [[(1,)], [(2,)], [(3,)]]


def test_a_learner_s_episodes_of_one_row_end_there(file):
    demos = bandit(file("episode,state,action,points / 1,AB,A,1 / 2,AC,C,0 / 3,AB,B,0 / 4,AC,A,1"), offered="seen")
    assert set(demos.mdp.states) == {"AB", "AC", "(end)"}
    assert demos.mdp.legal.sum() == 4 and demos.mdp.terminal[demos.table.next_state].all()


def test_a_missed_response_ends_its_episode_and_shows_where_the_last_decision_led(file):
    world = jb.read_mdp(file("state,action,next_state,probability / a,go,a,0.5 / a,go,b,0.5 / b,go,a,1", "t.csv"), 0.9)
    rows = file("episode,state,action,points / 1,a,go,1 / 1,b,, / 1,a,go,2 / 1,a,go,3")
    demos = jb.read_demonstrations(rows, world, expert=Learner())
    assert lived(demos, "next_state", "points") == [[("b", 1)], [("a", 2), ("", 3)]]
    assert jb.read_demonstrations(rows, world).n_decisions == 4


TRIAL = st.tuples(st.sampled_from("lr0"), st.sampled_from(["red", "blue"]), st.sampled_from("lr0"), st.integers(0, 5))


@pytest.mark.slow
@given(st.lists(TRIAL, min_size=1, max_size=6))
def test_stages_are_the_long_file(trials):
    trials = [("l", "red", "r", 1), *trials]
    wide = [(a, *(("", "0", "") if a == "0" else rest), f"d{at % 2}") for at, (a, *rest) in enumerate(trials)]
    wide = pd.DataFrame(wide, columns=["choice1", "planet", "choice2", "reward", "drug"])
    demos = jb.read_demonstrations(wide, two_step(), stages=STAGES, missed=0, keep="drug", expert=Learner())
    expected = [
        [("stage1", a, planet, 0, f"d{at % 2}")] + [(planet, b, "", points, f"d{at % 2}")] * (b != "0")
        for at, (a, planet, b, points) in enumerate(trials)
        if a != "0"
    ]
    assert lived(demos, "state", "action", "next_state", "points", "drug") == expected


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        (["choice1"], "expected NAME=THEIRS"),
        (["action=choice1", "state=planet,action=choice2"], "no stage names the outcome 'points'"),
        (["action=choice1,gain=reward", STAGES[1]], "'gain', which the model does not read"),
        (["action=first", STAGES[1]], "the column 'first' is missing"),
        (["action=choice1,episode=reward"], "belongs to the whole trial"),
        (["action=choice1", "action=choice2,points=reward"], "row 2: unknown state 'stage2'"),
    ],
)
def test_stages_that_cannot_be_read_are_refused(file, stages, cause):
    with refused(cause):
        jb.read_demonstrations(
            file("choice1,planet,choice2,reward / l,red,r,1"), two_step(), stages=stages, expert=Learner()
        )


def triangle():
    return jb.read_mdp(
        pd.DataFrame([(a, b) for a in "abc" for b in "abc" if a != b], columns=["state", "next_state"]), 0.9
    )


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["a b  c", "b a"], " "),
        (["a->b->c", "b -> a"], "->"),
        (["['a', 'b', 'c']", "['b', 'a']"], ","),
        ([("a", "b", "c"), ("b", "a")], ","),
    ],
)
def test_paths_are_the_long_file(cells, separator):
    long = pd.DataFrame({"episode": [1, 1, 1, 2, 2], "step": [0, 1, 2, 0, 1], "state": [*"abcba"]})
    trips = pd.DataFrame({"route": cells})
    for options in ({}, {"goal": "last"}):
        demos = jb.read_demonstrations(trips, triangle(), path="route", path_separator=separator, **options)
        assert demos.table.fingerprint([]) == jb.read_demonstrations(long, triangle(), **options).table.fingerprint([])
    counted = jb.read_demonstrations(trips.assign(count=[3, 1]), triangle(), path="route", path_separator=separator)
    assert counted.n_decisions == 7
    assert jb.read_world_of_log(trips, 0.9, path="route", path_separator=separator).demos.n_decisions == 3


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("1,a;b / 2,", "row 3: the path is missing"),
        ("1,a;;b", "row 2: a state of"),
        ("1,a-b", "path_separator"),
        ("1,a;b / 2,a;d", "row 3: unknown state 'd'"),
    ],
)
def test_a_faulty_path_is_refused_by_its_row(file, rows, cause):
    with refused(cause):
        jb.read_demonstrations(file(f"episode,path / {rows}"), triangle(), path="path", path_separator=";")


def test_a_faulty_trip_is_skipped_whole(file):
    demos = jb.read_demonstrations(file("path / a b c / a b d a / c a"), triangle(), path="path", skip_invalid=True)
    assert demos.n_decisions == 3 and demos.skipped["row"].tolist() == [3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--demos b.csv --prior normal:0,1", "is a bandit, whose arms need a reward"),
        ("--demos b.csv --path-separator ,", "without --path"),
        ("--demos b.csv --path p --stage action=a", "--stage and --path clash"),
        ("--demos b.csv --use f", "--use has no meaning"),
        ("--demos b.csv --max-seconds 0", "--max-seconds must be above 0"),
        ("--demos long.csv", "give the discount"),
    ],
)
def test_options_that_do_not_go_together_exit_2(command, options, cause):
    Path("b.csv").write_text("action,points\nx,1\ny,0\n")
    Path("long.csv").write_text("episode,state,action\n1,a,x\n1,b,x\n")
    status, output = command(f"fit {options} --out run")
    assert (status, cause in output, Path("run").exists()) == (2, True, False), output


def test_a_trial_that_does_not_say_where_its_first_stage_led_is_named(file):
    trials, agent = file("choice1,planet,choice2,reward / l,red,r,1 / l,,, / r,red,r,0"), jb.Sarsa(outcomes=["points"])
    with pytest.warns(jb.InputWarning, match="missed"):
        demos = jb.read_demonstrations(trials, two_step(), stages=STAGES, expert=agent)
    with refused("row 3: this agent learns from where each decision led"):
        jb.Problem(two_step(), demos, expert=agent, prior="normal:0,3")
