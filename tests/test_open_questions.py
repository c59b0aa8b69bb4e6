"""What a log or a set of files cannot say is asked for, and what does not fit together is refused."""

import io
import re
from pathlib import Path

import cases
import jax
import numpy as np
import pandas as pd
import posteriors
import pytest

import jbirl as jb
from jbirl.io.problems import problem_from, problem_groups

pytestmark = pytest.mark.filterwarnings("ignore::jbirl.InputWarning")

# Each balloon is pumped until it bursts, which just ends its episode, or is cashed.
BALLOONS = "episode,state,action 1,0,pump 1,1,pump 1,2,cash 1,paid, 2,0,pump 3,0,pump 3,1,pump 4,0,cash 4,paid,"
POSSIBLE = "state,action,next_state 0,pump,1 0,pump,pop 1,pump,2 1,pump,pop 0,cash,paid 2,cash,paid"
ROADS = "state,next_state O,A O,B A,G B,H"
MAZE = "task,state,action,next_state,probability ,a,left,z,1 ,a,right,y,1"


def table(rows):
    return pd.read_csv(io.StringIO("\n".join(rows.split())), dtype=str, keep_default_na=False)


def text(frame):
    return " ".join(frame.to_csv(index=False, header=False).split())


def refused(message):
    return pytest.raises(jb.InputError, match=re.escape(message))


def write(**files):
    for name, rows in files.items():
        Path(f"{name}.csv").write_text("\n".join(rows.split()) + "\n")


def reached(demos):
    return [demos.mdp.states[state] if state >= 0 else None for state in demos.steps.next_state]


def test_a_last_action_that_ends_is_as_good_as_its_next_state():
    with refused("row 5: episodes of unequal length stop on an action"):
        jb.read_world_of_log(table(BALLOONS), 1, offered="seen")
    rows = table(BALLOONS).assign(next_state=["1", "2", "paid", "", "(end)", "1", "(end)", "paid", ""])
    told, shown = (
        jb.read_world_of_log(*given, offered="seen", last_action="ends") for given in ((table(BALLOONS), 1), (rows, 1))
    )
    assert (
        text(told.table)
        == text(shown.table)
        == "0,pump,1,2 0,pump,(end),1 0,cash,paid,1 1,pump,2,1 1,pump,(end),1 2,cash,paid,1"
    )
    assert jb.Problem(*told[:2]).fingerprint == jb.Problem(*shown[:2]).fingerprint
    assert "(end)" not in jb.read_world_of_log(table(BALLOONS), 1, offered="seen", last_action="cut").mdp.states


def test_it_is_asked_for_wherever_probabilities_are_unknown():
    mdp, episodes = jb.read_mdp(table(POSSIBLE), 1), [[(0, "pump"), (1, "pump"), (2, "cash")], [(0, "pump")]]
    for read in (
        lambda **told: jb.read_demonstrations(
            table("episode,state,action 1,0,pump 1,1,pump 1,2,cash 2,0,pump"), mdp, **told
        ),
        lambda **told: jb.read_demonstrations(
            table("state,action,next_state 0,pump,1 1,pump,2 2,cash, 0,pump,"), mdp, **told
        ),
        lambda **told: jb.Demonstrations.from_episodes(mdp, episodes, **told),
        lambda **told: jb.Demonstrations.from_arrays(
            mdp, [0, 1, 2, 0], ["pump", "pump", "cash", "pump"], episodes=[1, 1, 1, 2], **told
        ),
    ):
        with refused('last_action="ends"'):
            read()
        assert reached(read(last_action="ends")) == ["1", "2", "paid", "pop"]
        assert reached(read(last_action="cut")) == ["1", "2", None, None]


@pytest.mark.parametrize(
    "log",
    [
        "episode,state,action 1,a,go 1,a,go 2,a,go 2,a,go 3,a,go 3,z,",  # all that stop are the longest
        "episode,state,action 1,a,go 1,a,go 1,a,quit 2,a,quit",  # quitting ends it either way
        "episode,step,state,action 1,0,a,go 1,1,a,go 1,2,a,go 2,1,a,go 2,2,a,go",  # one starts late
    ],
)
def test_it_is_not_asked_for_where_the_answer_is_plain(log):
    assert text(jb.read_world_of_log(table(log), 0.9).table) == text(
        jb.read_world_of_log(table(log), 0.9, last_action="cut").table
    )


def test_an_action_that_cannot_end_an_episode_is_not_taken_to():
    mdp = jb.read_mdp(table("state,action,next_state a,go,a a,go,b b,go,a"), 0.9)
    log = table("episode,state,action 1,a,go 1,b,go 2,a,go")
    assert jb.read_demonstrations(log, mdp).n_decisions == 3
    with refused("row 2: last_action=\"ends\" says that action 'go' at state 'b' ended the episode"):
        jb.read_demonstrations(log, mdp, last_action="ends")


@pytest.mark.parametrize("task", ["", "m,"])
def test_an_untaken_action_is_illegal_or_may_lead_anywhere(tmp_path, task):
    log = table(f"{'task,' * bool(task)}state,action,next_state {task}a,go,b {task}a,stay,a {task}b,go,z")
    with refused("action 'stay' is never taken at state 'b'"):
        jb.read_world_of_log(log, 0.9)
    seen, every = (jb.read_world_of_log(log, 0.9, offered=offered) for offered in ("seen", "all"))
    assert text(every.table) == f"{text(seen.table)} {task}b,stay,a,0 {task}b,stay,b,0 {task}b,stay,z,0"
    # With no reward, each decision is an even choice among those on offer.
    assert jb.Problem(*seen[:2]).log_likelihood(np.zeros(3)) == pytest.approx(2 * np.log(0.5))
    assert jb.Problem(*every[:2]).log_likelihood([0, 0, 0, 0.3, 0.3]) == pytest.approx(3 * np.log(0.5))
    jb.write_table(every.table, tmp_path / "world.csv")
    assert jb.read_mdp(tmp_path / "world.csv", 0.9).fingerprint == every.mdp.fingerprint


def test_too_many_untaken_pairs_are_refused_before_they_are_listed():
    state = np.arange(20_000)
    with refused("more than the limit of 1,000,000"):
        jb.read_world_of_log(
            pd.DataFrame({"state": state, "action": state, "next_state": state + 1}), 0.9, offered="all"
        )


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (
            lambda mdp: jb.read_demonstrations(
                table("episode,state,next_state 1,O,A 1,A,G 1,O,B 1,B,H"), mdp, goal="last"
            ),
            "row 3: episode '1' does not join up: row 2 leads to state 'G'",
        ),
        (
            lambda mdp: jb.read_demonstrations(table("state,next_state O,A A,G O,B B,H"), mdp, goal="last"),
            "row 3: the episode does not join up",
        ),
        (
            lambda mdp: jb.read_demonstrations(table("episode,state,action 1,O,A 1,A,G 1,O,B 1,B,H"), mdp, goal="last"),
            "row 2: the transition from state 'A'",
        ),
        (
            lambda mdp: jb.read_demonstrations(table("episode,step,state,next_state 1,1,B,H 1,0,O,A"), mdp),
            "row 1: episode '1' does not join up",
        ),
        (
            lambda _: jb.read_world_of_log(table("episode,state,next_state 1,O,A 1,A,G 1,O,B"), 1),
            "row 3: episode '1' does not join up",
        ),
        (
            lambda _: jb.read_world_of_log(table("episode,state 1,O 1,A 1,G 2,O 2,G 1,O 1,B 1,G"), 1),
            "row 6: episode '1' may not join up",
        ),
        (
            lambda mdp: jb.read_preferences(None, table("episode,state,next_state x,O,A x,B,H"), mdp),
            "row 2: episode 'x' does not join up",
        ),
        (
            lambda mdp: jb.Demonstrations.from_episodes(mdp, [[("O", "A", "A"), ("B", "H")]]),
            "episode '0' does not join up",
        ),
        (
            lambda mdp: jb.Demonstrations.from_arrays(mdp, "OB", next_states="AH", episodes=["x", "x"]),
            "row 2: episode 'x' does not join up",
        ),
    ],
)
def test_an_episode_that_does_not_join_up_is_refused_at_the_break(read, message):
    with refused(message):
        read(jb.read_mdp(table(ROADS), 1))


def test_episodes_may_run_side_by_side_or_show_their_gaps():
    side_by_side = jb.read_world_of_log(table("episode,state 1,O 2,O 1,A 2,B 1,G 2,H"), 1).table
    assert text(side_by_side) == "O,A,1 O,B,1 A,G,1 B,H,1"
    mdp = jb.read_mdp(table(ROADS), 1)
    demos = jb.read_demonstrations(table("episode,step,state,next_state 1,0,O,A 1,5,B,H"), mdp)
    assert (
        jb.read_demonstrations(jb.demonstrations_table(demos), mdp).sequence_fingerprint == demos.sequence_fingerprint
    )


def test_a_broken_trip_is_skipped_whole():
    trips = table("episode,state,next_state 1,O,A 1,A,G 1,O,B 1,B,H 2,O,A 2,A,G")
    demos = jb.read_demonstrations(trips, jb.read_mdp(table(ROADS), 1), goal="last", skip_invalid=True)
    assert (demos.skipped["row"].tolist(), demos.n_decisions) == ([1, 2, 3, 4], 2)


def test_gaps_in_steps_are_counted_and_times_have_none():
    log = pd.DataFrame({"step": [0, 1, 4, 5, 8], "state": list("abbaa"), "action": "go"})
    with pytest.warns(jb.InputWarning, match="row 2: the steps have 2 gaps, .* 2 of the 5 decisions"):
        jb.read_world_of_log(log, 0.9)
    timed = log.assign(step=pd.Timestamp("2020-01-01") + pd.to_timedelta(log["step"], "s"))
    assert text(jb.read_world_of_log(timed, 0.9).table) == "a,go,a,1 a,go,b,1 b,go,a,1 b,go,b,1"
    with refused("these are dates or times"):
        jb.read_world_of_log(timed, 0.9, horizon=9)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("quay,go,sea sea,go,quay Quay,go,sea", "row 3: the state 'Quay' is ambiguous beside 'quay'"),
        ("a,go,0.3 0.3,go,a a,go,0.30000000000000004", "row 3: the state '0.30000000000000004' is ambiguous"),
        ("a,go,b b,go,a a,Go,b", "row 3: the action 'Go' is ambiguous beside 'go'"),
    ],
)
def test_labels_of_a_log_that_look_the_same_are_refused_or_skipped(rows, message):
    log = table(f"state,action,next_state {rows}")
    with refused(message):
        jb.read_world_of_log(log, 0.9)
    mdp, demos, _ = jb.read_world_of_log(log, 0.9, skip_invalid=True)
    assert (mdp.n_states, demos.skipped["row"].tolist()) == (2, [3])


@pytest.mark.parametrize("tasks", [{}, {"task": "m"}])
def test_a_run_keeps_its_first_step(tasks):
    mdp = cases.ferry().with_horizon(3)
    rows = table("episode,step,state,action 1,1,quay,wait 1,2,quay,sail 1,3,deck,sail 2,-4,quay,return").assign(**tasks)
    demos = jb.read_demonstrations(rows, mdp, skip_invalid=True)
    problem = problem_from(problem_groups(jb.Problem(mdp, demos)))
    assert problem.demos.first_step == 1
    theta = np.array([0.1, -0.5, 2])
    posterior = posteriors.posterior_of(problem, theta + 1e-9 * np.random.default_rng(0).normal(size=(4, 50, 3)))
    expected = np.log2(jb.Boltzmann().policy(mdp, theta)[2, 1, 1])
    assert jb.evaluate(posterior, jb.read_demonstrations(rows[2:3], mdp))["model_bits"] == pytest.approx(
        expected, abs=1e-5
    )
    with refused("row 1: the step comes before the first"):
        jb.read_demonstrations(rows[:1].assign(step=0), mdp, first_step=1)


def test_evaluate_reads_steps_as_the_fit_did(command):
    mdp, theta = cases.ferry().with_horizon(3), np.array([0.1, -0.5, 2])
    demos = jb.read_demonstrations(table("episode,step,state,action 1,1,quay,wait 1,2,quay,sail 1,3,deck,sail"), mdp)
    draws = theta + 1e-9 * np.random.default_rng(0).normal(size=(4, 50, 3))
    jb.save_run(posteriors.posterior_of(jb.Problem(mdp, demos), draws), "run")
    write(late="episode,step,state,action 1,3,deck,sail 2,4,deck,sail")
    status, output = command("evaluate run --demos late.csv --skip-invalid")
    assert status == 0, output
    expected = np.log2(jb.Boltzmann().policy(mdp, theta)[2, 1, 1])
    assert pd.read_csv("run/evaluation.csv", index_col=0)["value"]["model_bits"] == pytest.approx(expected, abs=1e-5)


def study(transitions="", features="", layout=None, tasks=("base", "reversal"), subjects=None):
    world = jb.read_mdp(table(f"{MAZE} {transitions}"), 0.9, layout=layout and table(f"task,state,row,column {layout}"))
    rows = pd.DataFrame({"task": tasks, "subject": subjects, "state": "a", "action": "left"})
    reward = jb.read_features(table(f"task,state,food ,a,0 ,y,0 ,z,1 {features}"), world)
    return jb.Problem(world, jb.read_demonstrations(rows, world), reward=reward, prior="normal:0,1")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"features": "Reversal,z,-1"}, "row 4: the task 'Reversal' is ambiguous beside 'reversal'"),
        ({"features": "01,z,-1", "tasks": (1, 2)}, "row 4: the task '01' is ambiguous beside '1'"),
        ({"transitions": "Reversal,a,left,y,1"}, "row 2: the task 'reversal' is ambiguous beside 'Reversal'"),
        ({"layout": "Reversal,a,0,0"}, "row 1: the task 'Reversal' is ambiguous beside 'reversal'"),
        ({"features": "swap,z,-1"}, "row 4: this row is for the task 'swap', which neither"),
        ({"features": "swap,z,-1", "subjects": ["s", "t"]}, "row 4: this row is for the task 'swap', which neither"),
        ({"transitions": "swap,a,left,y,1"}, "row 3: nothing else names the task 'swap'"),
    ],
)
def test_rows_for_a_task_that_nothing_else_names_are_refused(files, message):
    with refused(message):
        study(**files)


@pytest.mark.parametrize("subjects", [None, ["s", "t"]])
def test_tasks_may_be_held_out(subjects):
    problem = study("base,a,left,z,1 reversal,a,left,y,1 later,a,right,z,1", subjects=subjects).pooled
    new = jb.read_demonstrations(table("task,state,action later,a,left plain,a,left"), problem.mdp)
    assert problem.with_demos(new).log_likelihood([1.0]) == pytest.approx(np.log(0.5) - np.log1p(np.exp(-0.9)))
    assert len(study("reversal,a,left,y,1", subjects=subjects).mdp) == 2


def test_the_rewards_of_solve_name_tasks_but_spell_them_as_the_world_does():
    world = jb.read_mdp(table(f"{MAZE} reversal,a,left,y,1"), 0.9)
    rewards = "task,state,reward ,a,0 ,y,0 ,z,1 {},y,2"
    values = jb.solve_tasks(world, jb.read_rewards(table(rewards.format("rich")), world), jb.Boltzmann())
    assert values.query("state == 'a'")["value"].tolist() == pytest.approx([0, 1.8])
    with refused("row 4: the task 'Reversal' is ambiguous beside 'reversal'"):
        jb.solve_tasks(world, jb.read_rewards(table(rewards.format("Reversal")), world), jb.Boltzmann())


@pytest.mark.parametrize("empty", [None, np.nan, pd.NA])
def test_an_empty_value_is_no_label(empty):
    def demos(actions=("wait", "wait"), **more):
        return jb.Demonstrations.from_arrays(cases.ferry(), ["quay", "quay"], actions, **more)

    assert demos(subjects=[empty, empty]).subjects is None
    assert demos(["wait", empty], episodes=[1, 1]).n_decisions == 1
    for column in ("subject", "episode"):
        with refused(f"row 2: the {column} is missing"):
            demos(**{f"{column}s": [1, empty]})
    with refused("row 1: the subject is missing"):
        jb.Preferences.from_episodes(
            cases.ferry(), {1: [("quay",)], 2: [("deck",)]}, [(1, 2), (2, 1)], subjects=[empty, "s"]
        )
    with refused("a task's name is missing"):
        jb.Tasks.from_worlds({empty: cases.ferry()})


@pytest.mark.slow
@pytest.mark.parametrize(("task", "expert"), [("", "boltzmann"), ("m,", "boltzmann"), ("m,", "maxent")])
def test_a_decision_that_only_a_problem_refuses_is_skipped(command, monkeypatch, task, expert):
    problems = []
    monkeypatch.setattr(jb, "sample", lambda _, problem, **__: problems.append(problem) or cases.ferry_posterior())
    write(
        world="state,next_state a,z a,trap trap,trap",
        demos=f"{'task,' * bool(task)}state,action {task}a,z {task}a,trap {task}trap,trap {task}a,z",
        segments=f"{'task,' * bool(task)}episode,state {task}x,a {task}y,z",
        judged="better,worse x,y x,x y,gone",
    )
    fit = f"fit --transitions world.csv --demos demos.csv --discount 1 --expert {expert} --out run"
    assert command(f"{fit} --skip-invalid")[0] == 0
    assert (pd.read_csv("run/skipped.csv")["row"].tolist(), problems[0].demos.n_decisions) == ([3, 4], 2)
    assert (
        command(f"{fit} --skip-invalid --lapse 0.1 --preferences judged.csv --segments segments.csv --overwrite")[0]
        == 0
    )
    assert text(pd.read_csv("run/skipped.csv")[["file", "row"]]) == "demos.csv,4 judged.csv,3 judged.csv,4"
    assert problems[1].preferences.n_judgements == 1
    write(demos=f"{'task,' * bool(task)}state,action {task}a,z {task}a,trap")
    status, output = command(f"{fit} --overwrite")
    assert (status, "demos.csv, row 3: at discount 1 only a lapse takes action 'trap'" in output) == (2, True)


def test_tasks_say_that_they_lack_what_one_world_has():
    tasks = jb.Tasks.of(cases.ferry())
    assert not hasattr(tasks, "legal")
    with refused("this needs one world"):
        jb.uniform_policy(tasks)


@pytest.mark.slow
@pytest.mark.long
def test_demonstrations_cannot_name_too_many_tasks():
    rows = pd.DataFrame({"task": np.arange(500_001), "state": "quay", "action": "wait"})
    with refused("500,001 tasks are more than the limit"):
        jb.read_demonstrations(rows, cases.ferry())
    with refused("500,001 tasks are more than the limit"):
        jb.read_world_of_log(rows.assign(next_state="quay"), 0.9)


@pytest.mark.parametrize("key", [3, np.zeros(2), jax.numpy.arange(2.0)])
def test_what_is_no_key_is_refused(key):
    tasks = jb.Tasks.from_worlds({"m": cases.ferry()})
    with refused("expected a key"):
        jb.simulate(key, tasks, {"m": jb.uniform_policy(cases.ferry())}, episodes=1, steps=1)
    with refused("expected a key"):
        jb.q_learning(key, cases.ferry(), np.zeros(3))


def test_blank_rows_do_not_part_trips(tmp_path):
    mdp, file = jb.read_mdp(table(ROADS), 1), tmp_path / "trips.csv"
    file.write_text("state,action\nO,A\nA,G\n\nO,B\nB,H\n")
    with refused("row 3: with no column 'episode'"):
        jb.read_demonstrations(file, mdp, goal="last")
    file.write_text("state,action\nO,A\nA,G\nG,\n\nO,B\nB,H\nH,\n")
    assert jb.read_demonstrations(file, mdp, goal="last").mdp.names == ("G", "H")


@pytest.mark.parametrize("times", [[0.4, 1.1, 0.3, 0.9], [0.1, 0.5, 0.5, 0.9]])
def test_times_without_episodes_must_be_in_order(times):
    log = pd.DataFrame({"step": times, "state": list("abab"), "action": "go"})
    with refused("only a column 'episode' can tell"):
        jb.read_world_of_log(log, 0.9)
    assert text(jb.read_world_of_log(log.assign(step=[3.5, 2.5, 1.5, 0.5]), 0.9).table) == "a,go,b,1 b,go,a,2"


@pytest.mark.parametrize(
    "rows",
    [
        "task,state,next_state NA,a,b NA,b,z t,b,NA",
        "task,state,action,next_state,probability ,a,go,b,1 ,b,go,z,1 t,b,NA,NA,NA",
    ],
)
def test_a_terminal_row_may_be_written_as_r_does(rows):
    world = jb.read_mdp(table(rows), 0.9)["t"]
    assert (world.states, world.terminal.tolist()) == (("a", "b", "z"), [False, True, True])


def test_a_header_alone_is_no_reward():
    with refused("there are no rows"):
        jb.read_rewards(table("state,reward"), cases.ferry())
