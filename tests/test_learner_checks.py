"""The checks that suit learners, and leaving out whole subjects or episodes."""

import functools

import numpy as np
import pandas as pd
import pytest
from chosen import certain_of, converged_of
from learners import two_step
from scipy.special import expit, logsumexp
from scipy.stats import norm

import jbirl as jb

MDP, LOG = two_step(30, 150, lookahead=0.9, stickiness=0.3)


@functools.cache
def run_at(lookahead):
    agent = jb.QLearning(outcomes="points", learning_rate=0.5, trace=1.0, stickiness=0.3, lookahead="uniform:0,1")
    problem = jb.Problem(
        MDP, jb.read_demonstrations(LOG, MDP, expert=agent), expert=agent, prior="normal:0,5", vary="none"
    )
    return certain_of(problem, [5, lookahead])


def test_a_learner_that_should_plan_is_a_misfit():
    right, wrong = jb.check_fit(run_at(0.9)), jb.check_fit(run_at(0.0))
    assert not right.misfits and right.counting_bits < right.last_choice_bits < right.model_bits
    assert "what came of the last choice" in wrong.warning() and "an unlikely move" in wrong.warning()


def test_a_planner_fitted_to_learners_is_told_so():
    features = jb.Features(np.eye(4)[:, 1:2])
    demos = jb.read_demonstrations(LOG.drop(columns="points"), MDP)
    problem = jb.Problem(
        MDP, demos, reward=features, prior="normal:0,1", vary="none", expert=jb.Boltzmann(repeat="normal:0,1")
    )
    with jb.options_as_flags():
        assert "--expert q-learning" in jb.check_fit(certain_of(problem, [0, 0])).warning()


def first_stages():
    """Each trial, with what came of the one before."""
    trials = LOG.query("step == 0").reset_index(drop=True)
    second = LOG.query("step == 1").reset_index(drop=True)
    trials = trials.assign(won=second["points"], likely=(second["state"] == "red") == (trials["action"] == "L"))
    return trials.join(trials.groupby("subject")[["action", "won", "likely"]].shift().add_prefix("last_")).dropna()


@pytest.mark.slow
def test_repeats_are_the_usual_figure_of_the_two_step_task():
    trials = first_stages()
    expected = (trials["action"] == trials["last_action"]).groupby([trials["last_won"], trials["last_likely"]]).mean()
    right, wrong = jb.check_learning(run_at(0.9)), jb.check_learning(run_at(0.0))
    assert right.repeats.index[:2].tolist() == [("paid more", "likely"), ("paid more", "unlikely")]
    np.testing.assert_allclose(right.repeats["repeat"], expected[::-1])
    # A cell has 600 trials or more, so a share's sd is at most 0.02.
    gaps = [(check.repeats["repeat"] - check.repeats["repeat_simulated"]).abs().max() for check in (right, wrong)]
    assert gaps[0] < 4 * 0.02 < gaps[1]
    np.testing.assert_allclose(
        right.curves["payoff"], 10 * LOG.groupby(LOG["episode"] // 8)["points"].mean(), rtol=1e-6
    )


@pytest.mark.slow
def test_the_report_shows_learning_and_no_policy():
    page = jb.report_html(run_at(0.0))
    assert "learning curves" in page and "does not repeat a choice as the subjects do" in page
    assert "Policy and risk" not in page


def test_evaluate_counts_by_the_last_choice_and_its_outcome():
    log, agent = jb.bandit_study(0, subjects=2, trials=30).demos, jb.QLearning(outcomes="points", reset="session")
    mdp, demos, _ = jb.read_world_of_log(log, expert=agent)
    run = certain_of(jb.Problem(mdp, demos, expert=agent, prior="normal:0,5", vary="none"), [4, 0.3])
    last = log.groupby(["subject", "session"])[["action", "points"]].shift().astype(str).fillna("").add_prefix("last_")
    taken, total = (log.join(last).groupby([*last, *more])["episode"].transform("size") for more in (["action"], []))
    assert jb.evaluate(run, demos)["last_choice_bits"] == pytest.approx(np.log2((taken + 0.5) / (total + 1)).mean())


HEADS, TOSSES = np.array([3, 9, 12, 14, 7, 18, 11, 15, 10, 13]), 20
COIN = jb.read_mdp(
    pd.DataFrame({"state": "toss", "action": ["heads", "tails"], "next_state": "end", "probability": 1}), 1
)


def tossers(**model):
    rows = [
        (at, "toss", "heads" if toss < heads else "tails") for at, heads in enumerate(HEADS) for toss in range(TOSSES)
    ]
    demos = jb.read_demonstrations(pd.DataFrame(rows, columns=["subject", "state", "action"]), COIN)
    return jb.Problem(COIN, demos, reward=jb.Features([[[1], [0]], [[0], [0]]], ["liking"]), **model)


def log_chances(liking):
    return HEADS * np.log(expit(liking))[..., None] + (TOSSES - HEADS) * np.log(expit(-liking))[..., None]


def exact_elpd(log_prior, terms):
    log_posterior = log_prior + terms.sum(axis=1)
    return (logsumexp(log_posterior) - logsumexp(log_posterior[:, None] - terms, axis=0)).sum()


def drawn(rng, logs):
    """A position along the last axis."""
    return (logs + rng.gumbel(size=logs.shape)).argmax(axis=-1)


def test_a_subject_is_left_out_with_its_own_parameters_integrated_out():
    """The posterior and each subject's elpd come from quadrature over the typical value, the sd and the subjects."""
    rng, own = np.random.default_rng(0), np.linspace(-5, 5, 201)
    typical, sd = np.reshape(np.meshgrid(np.linspace(-2, 2.5, 46), np.linspace(0.1, 3, 30)), (2, -1))
    joint = norm.logpdf(own, typical[:, None], sd[:, None])[:, None] + log_chances(own).T + np.log(own[1] - own[0])
    log_prior, terms = norm.logpdf(typical) + norm.logpdf(sd), logsumexp(joint, axis=-1)
    hyper = drawn(rng, np.tile(log_prior + terms.sum(axis=1), (1000, 1)))
    draws = np.column_stack([typical[hyper], sd[hyper], own[drawn(rng, joint[hyper])]])
    run = converged_of(tossers(prior="normal:0,1"), draws.reshape(2, 500, -1))
    result = jb.compare([run, run], progress=False)
    assert "Whole subjects were left out, with their own parameters integrated out" in result.basis
    # Each subject's term has a Monte Carlo error of about 0.02.
    assert result.table["elpd"][0] == pytest.approx(exact_elpd(log_prior, terms), abs=0.25)
    assert jb.compare([run, run], by="decision", progress=False).table["elpd"][0] > result.table["elpd"][0] + 2


def test_an_episode_is_left_out_whole():
    mdp = jb.read_mdp(jb.transitions_table(COIN).assign(next_state="toss"), 0.0)
    rows = [
        (at, "toss", "heads" if toss < heads else "tails") for at, heads in enumerate(HEADS) for toss in range(TOSSES)
    ]
    demos = jb.read_demonstrations(pd.DataFrame(rows, columns=["episode", "state", "action"]), mdp)
    problem, grid = (
        jb.Problem(mdp, demos, reward=jb.Features([[[1], [0]]]), prior="normal:0,1"),
        np.linspace(-1, 1.5, 501),
    )
    log_prior, terms = norm.logpdf(grid), log_chances(grid)
    draws = grid[drawn(np.random.default_rng(0), np.tile(log_prior + terms.sum(axis=1), (4000, 1)))]
    runs = [converged_of(problem, draws.reshape(2, -1, 1))] * 2
    assert jb.compare(runs, by="episode").table["elpd"][0] == pytest.approx(exact_elpd(log_prior, terms), abs=0.2)
    with pytest.raises(jb.InputError, match="needs the same subjects"):
        jb.compare(runs, by="subject")
