"""What the options of `fit` make of their files. Nothing is sampled."""

import sys
from pathlib import Path

import pytest
from cases import ferry_posterior

import jbirl as jb

FILES = {
    "log.csv": "who,episode,pos,action Al,1,a,go Al,1,b,go Al,1,a,go Al,1,a,stop Al,1,z, Bo,1,b,go Bo,1,a,",
    "world.csv": "state,action,next_state a,go,a a,go,b a,stop,z b,go,a",
    "edges.csv": "state,next_state a,b b,a a,z b,z",
    "segments.csv": "episode,state,action x,a,stop x,z, y,b,",
    "trips.csv": "episode,state x,a x,z y,a y,b y,z",
    "preferences.csv": "better,worse x,y",
    "subjects.csv": "who,age Al,20 Bo,30",
    "rewards.csv": "state,reward a,0 b,0 z,1",
}
LOG = "fit --discount 0.9 --out run --demos log.csv --column state=pos --offered seen"
JUDGED = "--preferences preferences.csv --segments segments.csv"
TRIPS = "fit --discount 0.9 --out run --transitions edges.csv --preferences preferences.csv --segments trips.csv"


@pytest.fixture
def jbirl(command, monkeypatch):
    """Returns a command's status, what it printed, and the problem that it would have sampled."""
    for name, rows in FILES.items():
        Path(name).write_text("\n".join(rows.split()) + "\n")

    def run(line, posterior=None):
        problems = []

        def sample(_, problem, **__):
            problems.append(problem)
            return posterior or sys.exit(0)

        monkeypatch.setattr(jb, "sample", sample)
        return *command(line), problems and problems[0]

    return run


def test_the_options_reach_the_problem(jbirl):
    model = "--judge regret --judge-alpha uniform:0,3 --repeat 0.5 --vary a --vary z --subjects subjects.csv"
    Path("preferences.csv").write_text("better,worse,who\nx,y,Bo\n")
    problem = jbirl(f"{LOG} {JUDGED} {model} --column subject=who")[2]
    assert {"judge_alpha", "a:age"} < set(problem.parameters)
    assert (problem.judge, problem.expert.repeat, problem.mdp.unknown) == ("regret", 0.5, True)
    assert (problem.sections.varying, problem.preferences.n_judgements) == (("a", "z"), 1)
    assert jbirl(f"{LOG} --column subject=who --vary none")[2].parameters[:3] == ("a", "b", "z")
    by_goal = jbirl(f"{TRIPS} --goal last")[2].mdp
    assert (by_goal.by_goal, by_goal.names) == (True, ("z",))


def test_the_world_of_a_log_and_its_skipped_rows_are_written_and_protected(jbirl):
    with open("log.csv", "a") as log:
        log.write("Bo,2,,go\n")
    command = f"{LOG} --column episode=who,episode --skip-invalid"
    status, output, problem = jbirl(command, ferry_posterior())
    assert (status, "skipped 1 invalid row of 8" in output, "'z' (1)" in output) == (0, True, True)
    assert Path("run/skipped.csv").read_text().splitlines()[1] == "9,the state is missing,,Bo:2,go"
    mended = jbirl(f"{command.replace('--offered seen', '')} --transitions run/inferred_world.csv --out again")[2]
    assert mended.fingerprint == problem.fingerprint
    for name in ("skipped.csv", "inferred_world.csv"):
        Path("run", name).write_text("mine")
    status, output, _ = jbirl(f"{command} --resume")
    assert (status, "inferred_world.csv has been edited" in output, "changed since: skipped.csv" in output) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{LOG} --column subject=who --column task=maze", "--column task=maze: no file has a column 'maze'"),
        (f"{LOG} --column subject=who --column cost=pos,who", "--column cost=pos,who: no file that has"),
        (f"{LOG} --column task", "expected NAME=THEIRS"),
        (f"{LOG} --judge regret", "--judge has no meaning without --preferences"),
        (f"{LOG} --preferences preferences.csv", "--preferences has no meaning without --segments"),
        (f"{LOG} --column subject=who --vary none --vary a", "--vary none pools"),
        (f"{LOG} --column subject=who --vary none --subjects subjects.csv", "--vary none pools"),
        (f"{TRIPS} --last-action cut", "--last-action has no meaning without --demos"),
        (f"{TRIPS} --offered all", "--offered is for a log alone"),
        (f"{TRIPS} --factor age", "--factor has no meaning without --subjects"),
        (f"{TRIPS} --alpha uniform:0,3", "the judge has --judge-alpha"),
        ("fit --discount 0.9 --transitions world.csv", "give the evidence"),
        ("fit --discount 0.9 --demos log.csv", "pass --column state=THEIRS"),
        ("solve --discount 0.9 --transitions world.csv --rewards rewards.csv", "`solve` needs them"),
        ("solve --discount 0.9 --transitions edges.csv --rewards rewards.csv --column task=maze", "no file has"),
    ],
)
def test_options_with_no_meaning_exit_2(jbirl, line, cause):
    status, output, _ = jbirl(line)
    assert (status, cause in output, Path("run").exists()) == (2, True, False)


def test_the_help_groups_the_options(jbirl):
    words = jbirl("fit --help")[1].split()
    order = "World: --horizon Evidence: --judge prior: Expert: --repeat Subjects: --vary Sampling: --seed Output:"
    places = [words.index(word) for word in order.split()]
    assert places == sorted(places)
