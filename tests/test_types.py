"""Types, against an enumeration of every way to assign them."""

import itertools

import jax
import models
import numpy as np
import pandas as pd
import pytest
from chosen import certain_of
from regimes import LOG, log_chances, some_theta, study
from scipy.special import logsumexp, softmax

import jbirl as jb
from jbirl.model.memberships import has_surplus_type
from jbirl.paths import targets_of

AGES = jb.read_subjects(models.SUBJECTS[["subject", "age"]])
AGE = models.SUBJECTS.set_index("subject").age.pipe(lambda age: (age - age.mean()) / age.std())


def chances_by_type(theta, count):
    def of_type(k, row):
        return {
            "time": theta[f"time[{k}]"],
            "sun": theta[f"sun[{k}]"] + theta.get("sun:drug[off]", 0) * (row.drug == "off"),
        }

    return np.column_stack([log_chances(LOG, lambda row, k=k: of_type(k, row)) for k in range(1, count + 1)])


def log_shares(theta, count, subject):
    odds = [np.log(theta[f"share[{k}]"]) + theta.get(f"share[{k}]:age", 0) * AGE[subject] for k in range(1, count + 1)]
    return np.log(softmax(odds))


def enumerated(theta, count, by):
    """The log likelihood, and each decision's chance of each type."""
    chances, total, memberships = chances_by_type(theta, count), 0.0, np.zeros((len(LOG), count))
    for _, unit in LOG.groupby("subject" if by == "subject" else "episode"):
        paths = np.array(list(itertools.product(range(count), repeat=len(unit) if by == "decision" else 1)))
        logs = log_shares(theta, count, unit.subject.iloc[0])[paths[:, 0]]
        logs += [sum(np.log(theta[f"switch[{j + 1},{k + 1}]"]) for j, k in itertools.pairwise(one)) for one in paths]
        logs += chances[unit.index, paths].sum(axis=1)
        total += logsumexp(logs)
        memberships[unit.index] = np.tensordot(softmax(logs), np.eye(count)[paths], 1)
    return total, memberships


@pytest.mark.parametrize(
    ("by", "model"),
    [
        pytest.param("subject", {"types": 3, "covariates": AGES}, marks=pytest.mark.slow),
        ("decision", {"types": 3, "covariates": AGES, "within": "sun:drug"}),
        pytest.param("episode", {"types": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_likelihood_and_the_memberships_are_those_of_enumeration(by, model):
    problem = study(type_by=by, **model)
    theta = some_theta(problem)
    total, memberships = enumerated(theta, problem.types, by)
    assert problem.log_likelihood(theta) == pytest.approx(total, rel=1e-9)
    units = {"subject": ["subject"], "episode": ["subject", "episode"], "decision": ["subject", "episode", "step"]}[by]
    table = certain_of(problem, theta).memberships()
    assert list(table) == [*units, "type", "probability"]
    expected = pd.DataFrame(memberships, pd.MultiIndex.from_frame(LOG[units].astype(str)), range(1, problem.types + 1))
    found = table.astype(dict.fromkeys(units, str)).pivot(index=units, columns="type", values="probability")
    np.testing.assert_allclose(found, expected.groupby(units).first().loc[found.index], atol=1e-9)


def corridor(folder, log=None, **model):
    mdp = jb.read_mdp(folder / "corridor" / "transitions.csv", 0.9)
    demos = jb.read_demonstrations(folder / "corridor" / "demos.csv" if log is None else log, mdp)
    return jb.Problem(mdp, demos, expert=jb.Boltzmann(2.0), types=2, **model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("by", "expected"), [("subject", -18.777081), ("episode", -20.555678), ("decision", -20.458869)]
)
def test_the_corridor(reference_data, by, expected):
    """One type for all the data is asked of two subjects who each made all of them."""
    log, copies = pd.read_csv(reference_data / "corridor" / "demos.csv"), 1 + (by == "subject")
    problem = corridor(reference_data, pd.concat([log.assign(subject=at) for at in range(copies)]), type_by=by)
    values = {"hall[1]": -0.3, "door[1]": -0.1, "exit[1]": 0.2, "hall[2]": 0.4, "door[2]": -0.5, "exit[2]": 0}
    values |= {"share[1]": 0.7, "share[2]": 0.3, "switch[1,1]": 0.9, "switch[1,2]": 0.1}
    values |= {"switch[2,1]": 0.4, "switch[2,2]": 0.6}
    theta = [values[name] for name in problem.parameters]
    assert problem.log_likelihood(theta) / copies == pytest.approx(expected, abs=1e-6)


def test_renumbering_changes_no_density():
    problem, generator = (
        study(types=3, type_by="decision", covariates=AGES, within="sun:drug"),
        np.random.default_rng(0),
    )
    draws, orders = problem.joint_prior.sample([0], 6).draws, np.array(list(itertools.permutations(range(3))))
    renumbered = problem.mixture.chances.renumbered(draws, generator.permutation(orders))
    assert (renumbered != draws).any(axis=1).sum() == 5
    np.testing.assert_allclose(*(list(map(problem.log_likelihood, some)) for some in (draws, renumbered)))


@pytest.mark.parametrize(
    ("priors", "kinds", "absent"),
    [
        ({}, [0, 0, 0], []),
        ({"sun[2]": 0}, [0, 1, 0], ["sun[2]"]),
        ({"sun[1]": "normal:1,1", "sun[3]": "normal:1,1"}, [0, 1, 0], []),
        ({"share[1]": 0.5}, [0, 1, 1], ["share[1]"]),
        ({"share[1]": 0.2, "share[2]": 0.4}, [0, 1, 1], ["share[1]", "share[2]", "share[3]"]),
        ({"sun": 0, "sun[3]": "normal:0,1"}, [0, 0, 2], ["sun[1]", "sun[2]"]),
    ],
)
def test_only_types_with_the_same_priors_can_swap(priors, kinds, absent):
    problem = study(types=3, prior={None: "normal:0,2"} | priors)
    assert problem.mixture.kinds.tolist() == kinds
    assert list(problem.parameters) == [name for name in study(types=3).parameters if name not in absent]


@pytest.mark.parametrize(
    ("log", "model", "cause"),
    [
        (LOG, {"types": 4}, "4 types are more than the 3 subjects"),
        (LOG, {"types": 13, "type_by": "episode"}, "more than the 12 episodes"),
        (models.counted(LOG), {"types": 2, "type_by": "decision"}, "which counts do not have"),
        (LOG, {"types": 0}, "whole number"),
        (LOG, {"type_by": "episode"}, "has no meaning without"),
        (LOG, {"types": 2, "vary": "none"}, "must differ"),
        (LOG, {"types": 2, "population": "independent"}, "members of a type are alike"),
        (LOG, {"types": 2, "vary": "alpha"}, "alpha cannot differ by type, since it is not inferred"),
        (LOG, {"types": 2, "prior": {None: "normal:0,1", "sun[3]": 0}}, r"unknown parameter 'sun\[3\]'"),
        (LOG, {"types": 2, "prior": {None: "normal:0,1", "share[1]": "beta:2,2,0,1"}}, "can only be fixed"),
        (LOG, {"types": 3, "prior": {None: "normal:0,1", "share[1]": 0.7, "share[2]": 0.6}}, "add up to 1"),
        (models.with_tips(LOG), {"types": 2, "type_by": "episode", "expert": models.Learner()}, "memory"),
    ],
)
def test_refusals(log, model, cause):
    with pytest.raises(jb.InputError, match=cause):
        study(log, **model)


def two_kinds(count=2):
    """Al seeks the sun, and the others shun it, in 240 episodes."""
    plain = study(pd.concat([LOG.assign(episode=LOG.episode + 12 * at) for at in range(20)]), vary="sun")
    theta = some_theta(plain)
    theta[["time", "sun[Al]", "sun[Bo]", "sun[Cy]"]] = 0.5, 3, -3, -3
    demos = jb.replay(jax.random.key(0), plain, theta)
    return study(jb.demonstrations_table(demos), types=count, type_by="episode", vary="sun")


def near(problem, values, count):
    """Draws about these values, in which only the weights differ."""
    theta = np.array([values[name] for name in problem.parameters])
    is_weight = np.array([not name.startswith("share") for name in problem.parameters])
    return theta + 0.03 * is_weight * np.random.default_rng(0).normal(size=(count, len(theta)))


@pytest.mark.slow
def test_draws_are_put_in_one_order_whichever_they_came_in():
    problem = two_kinds()
    draws = near(problem, {"time": 0.5, "sun[1]": -3, "sun[2]": 3, "share[1]": 0.67, "share[2]": 0.33}, 3000)
    swaps = np.repeat(np.random.default_rng(0).integers(2, size=100), 30)
    swapped = problem.mixture.chances.renumbered(draws, np.column_stack([swaps, 1 - swaps]))
    (target,) = targets_of(problem, follows_gradients=True)
    np.testing.assert_array_equal(target.relabelling(swapped, np.zeros(len(draws)))(swapped), draws)


@pytest.mark.slow
def test_a_type_that_is_empty_or_a_copy_is_surplus():
    problem = two_kinds(3)

    def is_surplus(suns, shares, problem=problem):
        values = {f"{name}[{k}]": x for name, own in (("sun", suns), ("share", shares)) for k, x in enumerate(own, 1)}
        return has_surplus_type(problem.likelihood, near(problem, values | {"time": 0.5}, 64))

    assert is_surplus([-3, -3, 3], [0.4, 0.27, 0.33])
    assert is_surplus([-3, 3, 9], [0.669, 0.33, 0.001])
    assert not is_surplus([-3, 3], [0.67, 0.33], two_kinds())


@pytest.mark.slow
def test_new_decisions_of_a_subject_are_scored_by_what_its_fitted_ones_say():
    problem = study(types=2)
    theta, later = some_theta(problem, 1), LOG[LOG.episode < 3]
    chances = pd.DataFrame(chances_by_type(theta, 2))
    before = chances.groupby(LOG.subject).sum() + np.log(theta[["share[1]", "share[2]"]].to_numpy())
    nats = logsumexp(before + chances.loc[later.index].groupby(later.subject).sum(), axis=1) - logsumexp(before, axis=1)
    scores = jb.evaluate(certain_of(problem, theta), study(later).demos)
    assert scores["model_bits"] == pytest.approx(nats.sum() / (len(later) * np.log(2)))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("task", "model"), [("walkers", {"types": 3}), ("moods", {"types": 2, "type_by": "decision"})])
def test_the_references(reference_data, task, model, seed):
    folder = reference_data / task
    mdp, reference = jb.read_mdp(folder / "transitions.csv", 0.8), pd.read_csv(folder / "reference.csv", index_col=0)
    demos, reward = jb.read_demonstrations(folder / "demos.csv", mdp), jb.read_features(folder / "features.csv", mdp)
    problem = jb.Problem(mdp, demos, reward=reward, prior="normal:0,2", expert=jb.MaxEnt(), **model)
    posterior = jb.sample(jax.random.key(seed), problem, progress=False)
    found = posterior.summary().loc[reference.index]
    error = np.hypot(reference["mcse"], found["sd"] / np.sqrt(found["ess_bulk"]))
    assert (abs(found["mean"] - reference["mean"]) < 4.5 * error + 0.01 * reference["sd"]).all()
    assert not posterior.has_surplus_type


@pytest.mark.slow
def test_types_that_drift_get_through_warm_up():
    problem = study(types=2, drift="sun:day")
    posterior = jb.sample(jax.random.key(0), problem, max_draws=32, allow_unconverged=True, progress=False)
    assert np.isfinite(posterior.draws).all() and "drift(sun)" in posterior.parameters
