import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import exact_values, ferry, ferry_posterior, ferry_problem
from folders import contents

import jbirl as jb

FIT = "fit --transitions transitions.csv --demos demos.csv --discount 0.9 --alpha 2 --out run"


@pytest.fixture
def jbirl(command):
    """`command`, in a folder with the ferry's files."""
    jb.write_table(jb.transitions_table(ferry()), "transitions.csv")
    jb.write_table(jb.demonstrations_table(ferry_problem().demos), "demos.csv")
    return command


def metrics(path):
    return pd.read_csv(path, index_col=0).iloc[:, 0].to_dict()


@pytest.mark.slow
def test_simulate_writes_data_that_fit_reads_and_their_truth_and_spares_a_user_s_file(jbirl, tmp_path):
    jb.save_run(ferry_posterior(), "run")
    assert jbirl("simulate run --seed 3")[0] == 0
    truth, first = metrics("run/simulated_truth.csv"), Path("run/simulated.csv").read_text()
    assert list(truth) == ["quay", "deck", "shore"]
    assert np.isclose(ferry_posterior().flat_draws, list(truth.values()), rtol=1e-9).all(axis=1).any()
    assert jb.read_demonstrations("run/simulated.csv", ferry()).visits.tolist() == [7, 11, 0]
    Path("run/simulated.csv").write_text("mine")
    status, output = jbirl("simulate run --seed 3")
    assert status == 2 and "simulated.csv" in output and Path("run/simulated.csv").read_text() == "mine"
    assert jbirl("simulate run --seed 3 --overwrite")[0] == 0 and Path("run/simulated.csv").read_text() == first


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_of_subjects_prints_the_command_of_the_same_fit(jbirl):
    status, output = jbirl("demo --example subjects --out study")
    assert status == 0 and Path("study/subjects.png").read_bytes().startswith(b"\x89PNG")
    # Only the same problem can be resumed.
    (options,) = (line.partition("jbirl")[2] for line in output.splitlines() if line.startswith("  jbirl fit"))
    assert jbirl(f"{options} --out study --resume")[0] == 0


@pytest.mark.slow
def test_fit_says_what_it_read_and_gives_the_python_result(jbirl, tmp_path):
    status, output = jbirl(f"{FIT} --ess 4000")
    assert status == 0
    for fact in (
        "3 states (1 terminal), 3 actions",
        "18 decisions",
        "Prior: normal:0,1",
        "Converged",
        "Bits a decision",
    ):
        assert fact in output
    assert {file.name for file in (tmp_path / "run").iterdir()} == {
        ".jbirl-written",
        "summary.csv",
        "posterior.nc",
        "intervals.png",
    }
    np.testing.assert_array_equal(jb.load_run("run").draws, ferry_posterior().draws)
    assert jbirl(FIT)[0] == 2
    assert jbirl(f"{FIT} --resume --seed 1")[0] == 2
    assert jbirl(f"{FIT} --overwrite --seed 1")[0] == 0


def test_solve_names_what_it_ignores_in_plain_lines(jbirl, tmp_path):
    (tmp_path / "rewards.csv").write_text("state,reward,unit\nquay,0,p\ndeck,0,p\nshore,1,p\n")
    status, output = jbirl("solve --transitions transitions.csv --rewards rewards.csv --discount 0.9")
    assert status == 0
    assert "Note: rewards.csv: ignored the column 'unit'" in output.splitlines()


@pytest.mark.slow
def test_a_run_is_put_to_work(jbirl, tmp_path):
    jb.save_run(ferry_posterior(), "run")
    assert jbirl("evaluate run --demos demos.csv")[0] == 0
    assert metrics("run/evaluation.csv")["uniform_bits"] == pytest.approx(-(7 + 11 * np.log2(3)) / 18)
    assert jbirl("ask run --count 1")[0] == 0
    assert metrics("run/queries.csv") == pytest.approx(jb.best_queries(ferry_posterior(), 1))
    assert jbirl("decide run --objective cvar --start quay --out safe")[0] == 0
    cautious = jb.cvar_policy(ferry_posterior(), start="quay")
    assert metrics("safe/risk.csv") == pytest.approx(
        jb.assess_risk(ferry_posterior(), cautious, start="quay").metrics()
    )
    status, output = jbirl("decide run --policy safe/policy.csv --transitions transitions.csv --max-regret 100")
    assert (status, "are enough" in output, "MISFIT" in output) == (0, True, False)
    assert jbirl("decide run --policy safe/policy.csv --start quay --out again")[0] == 0
    assert metrics("again/risk.csv") == pytest.approx(metrics("safe/risk.csv"))
    assert jbirl("report run")[0] == 0
    assert "Converged" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_misfit_is_announced_and_runs_are_compared(jbirl, tmp_path):
    jb.save_run(ferry_posterior(), "other")
    # Under so narrow a prior the expert can only guess.
    (tmp_path / "demos.csv").write_text("state,action,count\nquay,sail,200\ndeck,sail,200\n")
    assert "MISFIT" in jbirl(f"{FIT} --prior normal:0,0.01")[1]
    for command in ("evaluate run --demos demos.csv", "decide run"):
        status, output = jbirl(command)
        assert (status, "MISFIT" in output) == (0, True)
    status, output = jbirl("compare run other --out ranked")
    assert (status, "different observations" in output, (tmp_path / "ranked").exists()) == (2, True, False)
    assert "MISFIT" not in jbirl(f"{FIT} --out wide")[1]
    assert jbirl("compare run ./wide/ --out ranked")[0] == 0
    table = pd.read_csv("ranked/comparison.csv")
    assert list(table) == ["run", "elpd", "elpd_se", "difference", "difference_se", "worst_k"]
    assert table["run"].tolist() == ["./wide/", "run"]


@pytest.mark.slow
def test_an_unconverged_run_exits_3_is_refused_and_can_be_extended(jbirl):
    status, output = jbirl(f"{FIT} --max-draws 10")
    assert (status, "NOT CONVERGED" in output) == (3, True)
    for command in ("evaluate run --demos demos.csv", "decide run", "ask run", "report run"):
        status, output = jbirl(command)
        assert (status, "--resume --max-draws" in output) == (2, True)
    assert jbirl(f"{FIT} --resume --ess 4000")[0] == 0
    assert jb.load_run("run").converged


@pytest.mark.parametrize(
    ("file", "line", "options", "cause"),
    [
        ("transitions.csv", "shore,wait,quay,", "", "transitions.csv, row 9"),
        ("transitions.csv", "shore,wait,quay,-1", "", "negative"),
        ("transitions.csv", "shore,wait,quay,0.9", "", "sum to 0.9"),
        ("demos.csv", "pier,wait,1", "", "demos.csv, row 7: unknown state 'pier'"),
        ("demos.csv", "quay,return,1", "", "illegal"),
        ("demos.csv", "shore,wait,1", "", "terminal"),
        ("demos.csv", "", "--transitions demos.csv", "next_state"),
        ("demos.csv", "", "--discount 1.5", "discount"),
        ("transitions.csv", "shore,wait,quay,1", "--discount 1", "no way to end"),
        ("demos.csv", "", "--horizon 3", "with a horizon each decision needs its time"),
        ("demos.csv", "", "--prior normal:1", "malformed prior"),
        ("demos.csv", "", "--prior pier=normal:0,1", "unknown parameter 'pier'"),
        ("demos.csv", "", "--lapse some", "--lapse takes a number or a prior"),
        ("demos.csv", "", "--features demos.csv", "needs a --prior"),
        ("demos.csv", "", "--gym FrozenLake-v1", "either --transitions"),
        ("demos.csv", "", "--out demos.csv/run", "is a file"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(jbirl, tmp_path, file, line, options, cause):
    with open(file, "a") as handle:
        handle.write(line + "\n")
    status, output = jbirl(f"{FIT} {options}")
    assert status == 2
    assert cause in output
    assert not (tmp_path / "run").exists()


def test_solve(jbirl, tmp_path):
    (tmp_path / "rewards.csv").write_text("state,reward\nshore,5\nquay,-1\ndeck,-1\n")
    assert jbirl("solve --transitions transitions.csv --rewards rewards.csv --discount 0.9 --out .")[0] == 0
    table = pd.read_csv("values.csv", keep_default_na=False)
    assert table["action"].tolist() == ["sail", "sail", ""]
    sail = np.array([[0, 1, 0], [0, 1, 0], [0, 0, 0]])
    np.testing.assert_allclose(table["value"], exact_values(ferry(), np.array([-1.0, -1, 5]), sail))
    assert jbirl("solve --gym FrozenLake-v1 --gym-option is_slippery=false --discount 0.99 --out .")[0] == 0
    assert pd.read_csv("values.csv")["value"][0] == pytest.approx(0.99**5)


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_finds_the_treasure_and_its_files_fit_again(jbirl):
    status, output = jbirl("demo --size 5 --out demo")
    assert (status, "0-1 policy loss" in output) == (0, True)
    posterior, truth = jb.load_run("demo"), pd.read_csv("demo/rewards.csv")["reward"]
    assert posterior.mean.argmax() == truth.argmax()
    assert posterior.mean[truth == -10].mean() < 0
    mdp = jb.read_mdp("demo/transitions.csv", 0.9, layout="demo/layout.csv")
    np.testing.assert_array_equal(jb.read_demonstrations("demo/demos.csv", mdp).counts, posterior.problem.demos.counts)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_fit_spares_the_earlier_run_and_resumes_to_the_same_result(jbirl, tmp_path, sent, status):
    longer = f"{FIT} --ess 100000"
    assert jbirl(f"{longer} --out unbroken")[0] == 0
    jb.save_run(ferry_posterior(), "run")
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); from jbirl.cli import main; main()"
    )
    with subprocess.Popen([sys.executable, "-c", script, *f"{longer} --overwrite".split()]) as process:
        while process.poll() is None and not (tmp_path / "run" / "checkpoint.nc").exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        second = jbirl(f"{longer} --overwrite")
        process.send_signal(sent)
        process.send_signal(signal.SIGCONT)
    assert (second[0], "in use by another fit" in second[1]) == (2, True)
    assert process.returncode == status
    np.testing.assert_array_equal(jb.load_run("run").draws, ferry_posterior().draws)
    assert jbirl(f"{longer} --resume")[0] == 0
    np.testing.assert_array_equal(jb.load_run("run").draws, jb.load_run("unbroken").draws)
    assert {file.name for file in (tmp_path / "run").iterdir()} == {
        ".jbirl-written",
        "summary.csv",
        "posterior.nc",
        "intervals.png",
    }


@pytest.fixture
def no_sampling(monkeypatch):
    """Fits give the ferry's posterior at once."""
    monkeypatch.setattr(jb, "sample", lambda *_, **__: ferry_posterior())


SOLVE = "solve --transitions transitions.csv --rewards rewards.csv --discount 0.9"


@pytest.mark.parametrize(
    ("line", "names"),
    [
        (f"{FIT} --out .", ["intervals.png", "traces.png", "summary.csv", "posterior.nc", "checkpoint.nc"]),
        ("demo --out .", ["demos.csv", "transitions.csv", "rewards.csv", "world.png"]),
        (f"{SOLVE} --out .", ["values.csv"]),
        ("evaluate run --demos demos.csv --out .", ["evaluation.csv"]),
        ("decide run --out .", ["policy.csv", "risk.csv"]),
        ("ask run --out .", ["queries.csv"]),
        ("report run --out .", ["report.html"]),
    ],
)
def test_the_users_files_are_named_before_any_work(jbirl, line, names):
    for name in names:
        Path(name).write_text("mine")
    before = contents()
    status, output = jbirl(line)
    assert (status, contents()) == (2, before)
    assert all(word in output for word in [*names, "--overwrite"])


def test_a_command_repeats_until_its_output_is_changed(jbirl):
    Path("rewards.csv").write_text("state,reward\nshore,5\nquay,-1\ndeck,-1\n")
    assert [jbirl(f"{SOLVE} {options}")[0] for options in ("", "--discount 0.5", "")] == [0, 0, 0]
    values = Path("jbirl-solve/values.csv")
    written = values.read_text()
    values.write_text(written + "checked\n")
    assert (jbirl(SOLVE)[0], values.read_text()) == (2, written + "checked\n")
    assert (jbirl(f"{SOLVE} --overwrite")[0], values.read_text()) == (0, written)


@pytest.mark.parametrize("link", [os.symlink, os.link, None])
@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{FIT} --demos", "summary.csv"),
        (f"{SOLVE} --rewards", "values.csv"),
        ("evaluate run --demos", "evaluation.csv"),
        ("decide run --policy", "risk.csv"),
    ],
)
def test_an_input_is_never_replaced(jbirl, tmp_path, line, name, link):
    os.rename("demos.csv", name)
    if link:
        link(name, "other.csv")
    before = contents()
    status, output = jbirl(f"{line} {'other.csv' if link else f'../{tmp_path.name}/{name}'} --out . --overwrite")
    assert (status, "is an input" in output, contents()) == (2, True, before)


@pytest.mark.slow
def test_overwrite_deletes_nothing_and_stale_analyses_are_named(jbirl):
    Path("run").mkdir()
    for name in ("world.png", "intervals.png", "policy.csv"):
        Path("run", name).write_text("mine")
    status, output = jbirl(f"{FIT} --overwrite --max-draws 10")
    assert (status, "do not describe the new draws: policy.csv, world.png" in output) == (3, True)
    assert Path("run/intervals.png").read_bytes().startswith(b"\x89PNG")
    assert Path("run/traces.png").exists()
    assert jbirl(f"{FIT} --resume --ess 4000")[0] == 0
    assert (Path("run/world.png").read_text(), Path("run/traces.png").exists()) == ("mine", False)


def test_a_file_that_appears_during_a_fit_survives_and_so_does_the_fit(jbirl, monkeypatch):
    def sample(*_, **__):
        Path("run/summary.csv").write_text("mine")
        return ferry_posterior()

    monkeypatch.setattr(jb, "sample", sample)
    message, _ = jbirl(FIT)
    assert "the results are in run/jbirl-new-1" in message
    assert Path("run/summary.csv").read_text() == "mine"
    np.testing.assert_array_equal(jb.load_run("run/jbirl-new-1").draws, ferry_posterior().draws)


@pytest.mark.slow
def test_a_folder_without_its_record_resumes_and_loses_no_file(jbirl, no_sampling):
    assert jbirl(FIT)[0] == 0
    os.remove("run/.jbirl-written")
    Path("run/summary.csv").write_text("mine")
    status, output = jbirl(f"{FIT} --resume")
    assert (status, "jbirl-old-1" in output, Path("run/jbirl-old-1/summary.csv").read_text()) == (0, True, "mine")


def test_the_version_is_shown_and_saved(jbirl, no_sampling):
    assert jbirl("--version") == (0, f"jbirl {jb.__version__}\n")
    assert jbirl(FIT)[0] == 0
    assert jb.load_run("run").version == jb.__version__


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_names_that_are_not_utf_8(jbirl, no_sampling):
    name = os.fsdecode(b"caf\xe9")
    os.rename("demos.csv", f"{name}.csv")
    assert jbirl(f"{FIT} --demos {name}.csv --out {name}")[0] == 0
    assert "--demos 'caf\\udce9.csv'" in jb.load_run(name).command
    assert jbirl(f"evaluate {name} --demos {name}.csv")[0] == 0


def test_a_refusal_by_the_sampler_leaves_no_folder(jbirl):
    before = contents()
    assert (jbirl(f"{FIT} --chains 1 --out deep/run")[0], contents()) == (2, before)


def test_the_discount_may_be_a_prior(jbirl, monkeypatch):
    problems = []
    monkeypatch.setattr(jb, "sample", lambda _, problem, **__: problems.append(problem) or ferry_posterior())
    status, output = jbirl(f"{FIT} --discount uniform:0.5,0.95")
    assert (status, "discount inferred under uniform:0.5,0.95" in output) == (0, True)
    assert problems[0].fingerprint == ferry_problem(discount="uniform:0.5,0.95").fingerprint
    assert jbirl(f"{FIT} --overwrite --discount uniform:0.5,2")[0] == 2
