import gc
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from cases import exact_values, ferry, ferry_posterior, ferry_problem

import jbirl as jb
from jbirl.cli import main

FIT = "fit --transitions transitions.csv --demos demos.csv --discount 0.9 --alpha 2 --out run"


@pytest.fixture
def jbirl(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in a folder with the ferry's files. Returns its status and what it printed."""
    jb.write_table(jb.transitions_table(ferry()), tmp_path / "transitions.csv")
    jb.write_table(jb.demonstrations_table(ferry_problem().demos), tmp_path / "demos.csv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["jbirl", *shlex.split(line)])
        with pytest.raises(SystemExit) as stopped:
            main()
        gc.unfreeze()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


def metrics(path):
    return pd.read_csv(path, index_col=0).iloc[:, 0].to_dict()


def test_fit_says_what_it_read_and_gives_the_python_result(jbirl, tmp_path):
    status, output = jbirl(f"{FIT} --ess 4000")
    assert status == 0
    for fact in ("3 states (1 terminal), 3 actions", "18 decisions", "Prior: normal:0,1", "Converged"):
        assert fact in output
    assert {file.name for file in (tmp_path / "run").iterdir()} == {
        "summary.csv",
        "posterior.nc",
        "intervals.png",
    }
    np.testing.assert_array_equal(jb.load_run("run").draws, ferry_posterior().draws)
    assert jbirl(FIT)[0] == 2
    assert jbirl(f"{FIT} --resume --seed 1")[0] == 2
    assert jbirl(f"{FIT} --overwrite --seed 1")[0] == 0


def test_a_run_is_put_to_work(jbirl, tmp_path):
    jb.save_run(ferry_posterior(), "run")
    assert jbirl("evaluate run --demos demos.csv")[0] == 0
    assert metrics("run/evaluation.csv")["uniform_bits"] == pytest.approx(-(7 + 11 * np.log2(3)) / 18)
    assert jbirl("ask run --count 1")[0] == 0
    assert metrics("run/queries.csv") == pytest.approx(jb.best_queries(ferry_posterior(), 1))
    assert jbirl("decide run --objective cvar --start quay --out safe")[0] == 0
    assert metrics("safe/risk.csv")["draws"] == len(ferry_posterior().flat_draws) / 2
    status, output = jbirl("decide run --policy safe/policy.csv --transitions transitions.csv --max-regret 100")
    assert (status, "are enough" in output) == (0, True)
    assert jbirl("report run")[0] == 0
    assert "Converged" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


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
        ("demos.csv", "pier,wait", "", "demos.csv, row 20: unknown state 'pier'"),
        ("demos.csv", "quay,return", "", "illegal"),
        ("demos.csv", "shore,wait", "", "terminal"),
        ("demos.csv", "", "--transitions demos.csv", "next_state"),
        ("demos.csv", "", "--discount 1", "discount"),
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


def test_the_demo_finds_the_treasure_and_its_files_fit_again(jbirl):
    status, output = jbirl("demo --size 5 --out demo")
    assert (status, "0-1 policy loss" in output) == (0, True)
    posterior, truth = jb.load_run("demo"), pd.read_csv("demo/rewards.csv")["reward"]
    assert posterior.mean.argmax() == truth.argmax()
    assert posterior.mean[truth == -10].mean() < 0
    mdp = jb.read_mdp("demo/transitions.csv", 0.9, layout="demo/layout.csv")
    np.testing.assert_array_equal(jb.read_demonstrations("demo/demos.csv", mdp).counts, posterior.problem.demos.counts)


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
        process.send_signal(sent)
    assert process.returncode == status
    np.testing.assert_array_equal(jb.load_run("run").draws, ferry_posterior().draws)
    assert jbirl(f"{longer} --resume")[0] == 0
    np.testing.assert_array_equal(jb.load_run("run").draws, jb.load_run("unbroken").draws)
    assert {file.name for file in (tmp_path / "run").iterdir()} == {
        "summary.csv",
        "posterior.nc",
        "intervals.png",
    }
