"""Every failed check reaches the top of the report, and `compare` says only what it can."""

import dataclasses

import cases
import numpy as np
import pandas as pd
import pytest
from chosen import certain_of, converged_of
from scipy.special import logit
from test_misfit_patterns import AGAIN, ONCE, chooser, coins, rows
from test_report import Page

import jbirl as jb
from jbirl.analysis import pareto
from jbirl.inference import progress


def top_of(posterior):
    return Page(jb.report_html(posterior).partition("<dl>")[0]).text.rpartition("jbirl report")[2].strip()


def near(problem, theta):
    return converged_of(problem, np.random.default_rng(0).normal(theta, 1e-3, (2, 100, len(theta))))


def mazes(stays):
    """The model stays with the chance 0.5 in each of three tasks, and their subjects with these."""
    mdp = jb.read_mdp(rows("state,action,next_state,probability / in,stay,in,1 / in,go,out,1"), 0.0)
    rng = np.random.default_rng(0)
    log = [
        (task, episode, step, "in", "stay" if step + 1 < length else "go")
        for task, stay in zip("abc", stays, strict=True)
        for episode, length in enumerate(rng.geometric(1 - stay, 200))
        for step in range(length)
    ]
    demos = jb.read_demonstrations(pd.DataFrame(log, columns=["task", "episode", "step", "state", "action"]), mdp)
    features = jb.read_features(rows("state,action,stay / in,stay,1 / in,go,0"), mdp)
    return near(jb.Problem(mdp, demos, reward=features, prior="normal:0,1"), [0.0])


def test_tasks_that_fail_the_check_of_episodes_open_the_page():
    top = top_of(mazes([0.25, 0.5, 0.63]))
    assert "far from the simulations for 2 of the 3 tasks" in top and top.index("Episodes:") < top.index("Converged")


def test_a_right_model_opens_with_its_convergence_and_names_the_versions():
    posterior = dataclasses.replace(mazes([0.5] * 3), version="0.0.7")
    html = jb.report_html(posterior)
    assert top_of(posterior).startswith("Converged") and 'class="good"' in html
    assert f"fitted by jbirl 0.0.7, reported by jbirl {jb.__version__}" in html


def test_a_check_of_the_prior_opens_the_page():
    assert top_of(near(chooser(ONCE, coins(0.98, 1, 100, 1)), [7.0])).count("far in the prior's tail") == 1


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("task", [False, True])
@pytest.mark.parametrize(("inferred", "fails"), [(0.499, True), (0.56, False)])
def test_an_observed_share_stands_beside_the_inferred_one(inferred, fails, task):
    mdp = jb.read_mdp(rows("state,action,next_state / s,A,win / s,A,lose / s,B,lose"), 0.9)
    log = rows("state,action,next_state,count / s,A,win,915 / s,A,lose,706 / s,B,lose,1621")
    problem = jb.Problem(mdp, jb.read_demonstrations(log.assign(task="t") if task else log, mdp))
    assert problem.parameters[-1].startswith("P(win")
    posterior = near(problem, [0, 0, 0, inferred])
    table = posterior.inferred_transitions()
    assert table["observed"].tolist() == [915, 706, 1621]
    assert table["observed_share"].tolist() == pytest.approx([915 / 1621, 706 / 1621, 1])
    assert "0.564 (915 of 1,621)" in jb.report_html(posterior)
    finding = "'A' led to 'win' 915 times in 1,621, a share of 0.564, but the probability is inferred as 0.499."
    assert (finding in top_of(posterior), jb.check_fit(posterior).misfits) == (fails, fails)


def test_runs_that_offer_different_actions_are_not_compared():
    world = "state,action,next_state,probability / s,A,t,1 / s,B,t,1 / t,A,end,1"
    runs = {}
    for name, more in {"log": "", "true": " / t,B,end,1", "wider": " / t,B,end,1 / unvisited,A,end,1"}.items():
        mdp = jb.read_mdp(rows(world + more), 0.9)
        demos = jb.read_demonstrations(rows("state,action / s,A / s,B / t,A"), mdp)
        runs[name] = certain_of(jb.Problem(mdp, demos), np.zeros(mdp.n_states))
    with pytest.raises(jb.InputError, match="at state 't', action 'B' is on offer in 'true' and not in 'log'"):
        jb.compare(runs)
    assert jb.compare([runs["true"], runs["wider"]]).table["elpd"].tolist() == pytest.approx([3 * np.log(0.5)] * 2)


def test_compare_says_that_subjects_were_not_left_out_and_shows_its_progress(command, monkeypatch):
    shown, run = [], certain_of(chooser(AGAIN, coins(0.5, 3, 2, 2)), [0, 1, 0, 0, 0])
    monkeypatch.setattr(jb, "load_run", lambda *_, **__: run)
    monkeypatch.setattr(progress.Progress, "update", lambda _, status: shown.append(status))
    status, output = command("compare one other --by decision")
    assert status == 0 and "of known subjects were left out" in output and "3 subjects as independent" in output
    assert shown[1] == "[##########..........] Scoring run 1 of 2, 100% done" and len(shown) == 4
    assert "subjects" not in str(jb.compare([cases.ferry_posterior()] * 2))


def test_small_weights_are_trusted_whatever_their_pareto_k():
    rng = np.random.default_rng(0)
    chances = 0.5 - np.where(rng.random(5000) < 0.02, 0.034 * rng.random(5000), 0) + 1e-7 * rng.random(5000)
    assert pareto.left_out(np.log(chances)[None], 1.0, 0.0)[1] > 2
    run = converged_of(chooser(ONCE, np.ones((1, 1, 1), bool)), logit(chances).reshape(2, -1, 1))
    result = jb.compare([run, run])
    assert (result.cautions, result.table["worst_k"].max()) == ((), 0)
    assert result.table["elpd"][0] == pytest.approx(-np.log(np.mean(1 / chances)), abs=1e-3)


@pytest.mark.parametrize("draws", [320, 4000])
def test_weights_with_a_heavy_tail_are_never_small(draws):
    terms = -0.7 * np.random.default_rng(0).exponential(size=(1000, draws))
    assert not pareto.has_small_weights(terms).any()
