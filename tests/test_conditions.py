"""Conditions and drift, against each decision scored on its own."""

import dataclasses

import jax
import models
import numpy as np
import pandas as pd
import pytest
from regimes import FEATURES, LOG, MDP, log_chances, some_theta, study
from scipy.special import expit, log_softmax, logit
from scipy.stats import halfnorm, norm

import jbirl as jb
from jbirl.core.tracing import in_precision
from jbirl.inference.target import Window
from jbirl.paths import targets_of
from jbirl.targets.gradients import Gradient

DOSE = (LOG.dose - LOG.dose.mean()) / LOG.dose.std()


def test_levels_slopes_and_walks_add_up_on_the_scale_of_the_link():
    expert = jb.Boltzmann("uniform:0.5,3", repeat=0.4)
    problem = study(expert=expert, vary="none", within=["drug", "alpha:dose"], drift="sun:day")
    theta = some_theta(problem)
    assert list(theta.index[:7]) == [
        "time",
        "sun",
        "alpha",
        "time:drug[off]",
        "sun:drug[off]",
        "alpha:dose",
        "drift(sun)",
    ]
    walk = {1: 0.0} | {day: theta[f"change(sun)[{day}]"] for day in (2, 5, 11)}

    def at(row):
        off, share = row.drug == "off", logit((theta.alpha - 0.5) / 2.5) + theta["alpha:dose"] * DOSE[row.Index]
        time, sun = (theta[name] + off * theta[f"{name}:drug[off]"] for name in ("time", "sun"))
        return {"time": time, "sun": sun + walk[row.day], "alpha": 0.5 + 2.5 * expit(share), "repeat": 0.4}

    np.testing.assert_allclose(problem.pointwise_log_likelihood(theta), log_chances(LOG, at), atol=1e-8)
    steps = norm.logpdf(np.diff(list(walk.values())), 0, theta["drift(sun)"] * np.sqrt([0.1, 0.3, 0.6]))
    normals = norm.logpdf(theta.iloc[[0, 1, 3, 4, 5]], 0, [2, 2, 2, 2, 1]).sum()
    expected = steps.sum() + normals + halfnorm.logpdf(theta["drift(sun)"], 0, 2) - np.log(2.5)
    assert problem.log_prior(theta) == pytest.approx(expected)


def test_each_subject_has_its_own_effect():
    problem = study(vary="sun", within="drug", covariates=jb.read_subjects(models.SUBJECTS[["subject", "hand"]]))
    theta = some_theta(problem)
    assert list(theta.index[:8]) == [
        *("time", "sun", "sun:drug[off]", "sd(sun)", "sd(sun:drug[off])", "cor(sun,sun:drug[off])"),
        *("sun:hand[right]", "sun:drug[off]:hand[right]"),
    ]

    def at(row):
        effect = theta[f"sun:drug[off][{row.subject}]"] * (row.drug == "off")
        return {"time": theta.time, "sun": theta[f"sun[{row.subject}]"] + effect}

    assert problem.log_likelihood(theta) == pytest.approx(log_chances(LOG, at).sum())


@pytest.mark.parametrize("information", [pytest.param(0.0, marks=pytest.mark.slow), 30.0])
def test_a_walks_coordinates_keep_its_density(information):
    problem = study(vary="none", drift="day", prior={None: "uniform:-2,3", "drift(time)": 0.7})
    (block,), theta = problem.joint_prior.blocks, some_theta(problem).to_numpy()
    block = dataclasses.replace(block, information=np.full(2, information))
    with jax.enable_x64(True):
        free = block.unconstrain(theta[None])[0]
        values, log_prior, log_jacobian = jax.jit(block.constrain)(free[:, None], None)
        jacobian = jax.jit(jax.jacfwd(lambda x: block.constrain(x[:, None], None).values[:, 0]))(free)
    np.testing.assert_allclose(values[:, 0], theta, atol=1e-10)
    assert log_prior[0] == pytest.approx(problem.log_prior(theta))
    assert log_jacobian[0] == pytest.approx(np.linalg.slogdet(jacobian)[1])


def test_counts_mean_what_their_rows_would():
    counts = LOG.groupby(["dose", "state", "action"]).size().rename("count").reset_index()
    assert study(counts, within="dose").conditions[0].values == pytest.approx([LOG.dose.mean(), LOG.dose.std()])


def test_a_walk_is_bridged_between_its_times_and_free_beyond_them():
    problem = study(vary="none", drift="sun:day")
    draws = np.tile([0.0, 1.0, 2.0, 0.5, -1.0, 3.0], (20_000, 1))
    for day, mean, variance in (5, 0.0, 0), (7, 4 / 3, 4 * 8 / 60), (16, 4.0, 4 * 0.5):
        sun = problem.shifted(draws, {"day": day})[:, 1]
        assert sun.mean() == pytest.approx(mean, abs=4 * np.sqrt(variance / len(sun)) + 1e-12)
        assert sun.var() == pytest.approx(variance, rel=4 * np.sqrt(2 / len(sun)))


@pytest.mark.parametrize(
    ("log", "model", "cause"),
    [
        (LOG.assign(drug="on"), {"within": "drug"}, "has one level"),
        (LOG.assign(drug=np.where(LOG.subject == "Al", "on", "off")), {"within": "drug"}, "constant within every"),
        (LOG, {"drift": "drug"}, "must be a number"),
        (LOG.assign(day=3), {"drift": "day"}, "has one value"),
        (LOG, {"within": "mood"}, "column 'mood'"),
        (LOG, {"within": "alpha:drug"}, "alpha cannot be shifted by 'drug', since it is not inferred"),
        (LOG, {"within": "speed:drug"}, "cannot shift an unknown parameter 'speed'"),
        (LOG, {"drift": ["sun:day", "dose"]}, "cannot drift over two columns"),
        (LOG, {"drift": "sun:day", "vary": "drift(sun)"}, "drift"),
        (LOG, {"within": "sun:drug", "prior": {None: "normal:0,1", "time:drug[off]": 0}}, "unknown parameter"),
        (LOG, {"within": "drug", "evidence": models.rated()}, "nothing can shift it"),
    ],
)
def test_refusals(log, model, cause):
    with pytest.raises(jb.InputError, match=cause):
        study(log, **model)


@pytest.mark.slow
def test_a_learners_memory_runs_on_through_the_conditions():
    log = models.with_tips(LOG)
    problem = study(log, expert=models.Learner(), vary=["rate"], within=["drug", "sun:dose"])
    theta, total = some_theta(problem), 0.0
    for subject, own in log.groupby("subject"):
        q = np.zeros(MDP.legal.shape)
        for row in own.itertuples():
            state, reached, action = *map(MDP.states.index, (row.state, row.next_state)), MDP.actions.index(row.action)
            total += log_softmax(np.where(MDP.legal[state], q[state], -np.inf))[action]
            rate = expit(logit(theta[f"rate[{subject}]"]) + (row.drug == "off") * theta[f"rate:drug[off][{subject}]"])
            reward = FEATURES[state] @ [theta.time, theta.sun + theta["sun:dose"] * DOSE[row.Index]]
            q[state, action] += rate * (reward + row.tip + 0.9 * q[reached].max() - q[state, action])
    assert problem.log_likelihood(theta) == pytest.approx(total)


@pytest.mark.slow
def test_the_cheap_gradients_are_near_the_exact_one():
    log = pd.concat([LOG.assign(episode=LOG.episode + 12 * day, day=day) for day in range(20)])
    problem, generator = study(log, vary="none", drift="day", expert=jb.MaxEnt()), np.random.default_rng(0)
    (target,) = targets_of(problem, follows_gradients=True)
    theta = generator.normal(0.3, 0.02, (8, 60, target.size))
    window = Window(theta, np.zeros((8, 60)), np.zeros((8, target.unknowns)), 0.7, True, None)
    with jax.enable_x64(True):
        arguments = target.likelihood, theta[:, 0].T, window.guess.T, np.zeros(8)
        fitted = target.of_likelihood.adapted(target.likelihood, window, None)
        kinds = Gradient(), fitted.fallback, fitted
        exact, *cheap = (jax.jit(type(one).__call__)(*in_precision((one, *arguments)))[0] for one in kinds)
    assert fitted.is_used
    for found in cheap:
        assert np.linalg.norm(found - exact) < 0.01 * np.linalg.norm(exact)
