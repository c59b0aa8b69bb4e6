"""The shortcut for single choices, against the logit by hand and against the plain path."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import jbirl as jb
from jbirl import paths
from jbirl.fast.menus import MenuLikelihood, Menus
from jbirl.fast.shortcut import switched_off


def uneven_choices():
    """Subjects with 3 to 60 situations of 1 to 4 alternatives, some chosen more than once."""
    generator = np.random.default_rng(0)
    rows = [
        (subject, situation, action, *generator.normal(size=2), generator.integers(3) + (at == 0))
        for subject, count in zip("abc", (3, 60, 30), strict=True)
        for situation in range(count)
        for at, action in enumerate(generator.choice([*"wxyz"], generator.integers(1, 5), replace=False))
    ]
    return pd.DataFrame(rows, columns=["subject", "situation", "action", "cost", "time", "chosen"])


def problem_of(**options):
    mdp, demos, features = jb.read_choices(uneven_choices())
    return jb.Problem(mdp, demos, reward=features, **{"prior": "normal:0,1"} | options)


def test_each_subject_has_the_logit_of_their_own_weights():
    rows, problem = uneven_choices(), problem_of(expert=jb.MaxEnt(alpha=2, lapse=0.1), population="independent")
    assert isinstance(paths.likelihood_of(problem).groups[0], Menus)
    theta = np.random.default_rng(1).uniform(0.1, 1, len(problem.parameters))
    weights = np.array([problem.theta_of(theta, subject) for subject in rows["subject"]])
    logits = 2 * (rows[["cost", "time"]] * weights).sum(axis=1)
    chances = logits.groupby([rows["subject"], rows["situation"]]).transform(lambda x: 0.9 * softmax(x) + 0.1 / len(x))
    assert problem.log_likelihood(theta) == pytest.approx(rows["chosen"] @ np.log(chances), rel=1e-9)


def test_pooled_choices_have_the_plain_path_s_value_and_gradient():
    expert = jb.Boltzmann(alpha="uniform:0,3", lapse="uniform:0,1")
    problem, theta = problem_of(vary="none", expert=expert, prior={"cost": -1, "time": "normal:0,1"}), np.full(3, 0.3)
    assert isinstance(paths.likelihood_of(problem), MenuLikelihood)
    with jax.enable_x64(True):
        fast = jax.value_and_grad(problem.log_likelihood)(theta)
        with switched_off():
            plain = jax.value_and_grad(problem.log_likelihood)(theta)
    np.testing.assert_allclose(np.append(*fast), np.append(*plain), rtol=1e-9)
