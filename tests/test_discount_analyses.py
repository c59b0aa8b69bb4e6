"""Analyses of draws that each have their own discount, against enumeration on the ferry."""

import dataclasses
import functools
import itertools

import cases
import numpy as np
import pytest
from matplotlib.quiver import Quiver
from posteriors import enumerated_regrets, expert_choices, posterior_of
from scipy.special import entr

import jbirl as jb

KINDS = ["occupying", "arrival", "pairs"]


@functools.cache
def impatient_ferry(kind, expert=None, highest=0.9):
    """A posterior of 4 chains of 30 draws, and each draw's reward and discount. The world's own discount is a decoy."""
    rng, mdp = (
        np.random.default_rng(3),
        dataclasses.replace(cases.ferry(0.1), layout=np.array([(0, 0), (0, 1), (0, 2)])),
    )
    discounts = rng.uniform(0, highest, 120)
    # Rewards go with the discount, as they do in real posteriors.
    weights = rng.normal(size=(120, 3)) + np.outer(discounts - 0.5, [4, -3, 2])
    values = rng.normal(size=(3, 3, 3))
    reward, rewards = (
        (jb.Features(values), np.einsum("sak,nk->nsa", values, weights)) if kind == "pairs" else (None, weights)
    )
    demos = jb.Demonstrations.from_counts(mdp, cases.ferry_problem().demos.counts)
    on = "arrival" if kind == "arrival" else "occupying"
    problem = jb.Problem(
        mdp, demos, prior="normal:0,1", expert=expert, reward=reward, reward_on=on, discount="uniform:0,1"
    )
    return posterior_of(problem, np.column_stack([weights, discounts]).reshape(4, 30, 4)), rewards, discounts, on


def regrets(policies, rewards, discounts, on, start):
    """[policies, draws], by dense linear solves."""
    mdp = cases.ferry()
    r, final = (np.stack(part) for part in zip(*(cases.pair_rewards(mdp, one, on) for one in rewards), strict=True))

    def values(tables):
        system = np.eye(3) - discounts[:, None, None] * np.einsum("psa,sat->pst", tables, mdp.to_dense())[:, None]
        return np.linalg.solve(system, (np.einsum("psa,dsa->pds", tables, r) + final)[..., None])[..., 0] @ start

    return values(np.array(list(cases.deterministic_policies(mdp)))).max(axis=0) - values(np.array(policies))


def policy_grid(steps=16):
    quay = [(i, steps - i, 0) for i in range(steps + 1)]
    deck = [(i, j, steps - i - j) for i in range(steps + 1) for j in range(steps + 1 - i)]
    return np.array([[*rows, (0, 0, 0)] for rows in itertools.product(quay, deck)]) / steps


@pytest.mark.parametrize(("kind", "highest"), [*((kind, 0.9) for kind in KINDS), ("occupying", 1.15)])
def test_regret_is_measured_at_each_draws_discount(kind, highest):
    posterior, rewards, discounts, on = impatient_ferry(kind, highest=highest)
    # Some discounts are then too near 1 for sweeps.
    discounts = np.minimum(discounts, 0.9999)
    posterior = posterior_of(posterior.problem, np.dstack([posterior.draws[..., :3], discounts.reshape(4, 30)]))
    policy = np.array([[0.3, 0.7, 0], [0.2, 0.5, 0.3], [0, 0, 0]])
    expected = [enumerated_regrets(cases.ferry(g), [r], policy, on)[0] for r, g in zip(rewards, discounts, strict=True)]
    assert jb.regret(posterior, policy).ravel() == pytest.approx(expected, rel=1e-7)
    assert jb.regret(posterior, policy, mdp=cases.ferry(0.5)).ravel() == pytest.approx(expected, rel=1e-7)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", [(0.5, 0.5, 0), (1, 0, 0)])
def test_no_policy_on_a_grid_beats_the_mean_or_the_cvar_policy(kind, start):
    posterior, rewards, discounts, on = impatient_ferry(kind)
    ours = jb.mean_policy(posterior, start=start), jb.cvar_policy(posterior, level=0.9, start=start)
    table = regrets([*ours, *policy_grid()], rewards, discounts, on, start)
    means, cvars = table.mean(axis=1), np.sort(table[:, :60])[:, -6:].mean(axis=1)
    assert means[0] <= means.min() * (1 + 1e-6)
    # The search's last smoothing is 0.0003 of the mean regret.
    assert cvars[1] <= cvars.min() * (1 + 1e-3)
    assert jb.assess_risk(posterior, ours[0], start=start).mean_regret == pytest.approx(means[0])


@pytest.mark.slow
@pytest.mark.parametrize("expert", [jb.Boltzmann(alpha=2.0), jb.MaxEnt(alpha=2.0)])
def test_choices_are_predicted_at_each_draws_discount(expert):
    posterior, rewards, discounts, _ = impatient_ferry("occupying", expert)
    rows = zip(rewards, discounts, strict=True)
    choices = np.array([expert_choices(cases.ferry(g), r, 2.0, soft=expert.soft) for r, g in rows])
    mean, demos = choices.mean(axis=0), posterior.problem.demos
    seen = np.nonzero(demos.counts)
    bits = demos.counts[seen] @ np.log2(mean[seen]) / 18
    assert jb.evaluate(posterior, demos)["model_bits"] == pytest.approx(bits)
    assert jb.check_fit(posterior).model_bits == pytest.approx(bits, abs=1e-3)
    information = (entr(mean).sum(axis=1) - entr(choices).sum(axis=2).mean(axis=0)) / np.log(2)
    assert jb.information_scores(posterior)[:2] == pytest.approx(information)

    tree = jb.to_arviz(posterior)
    terms = tree.log_likelihood["action"].values.reshape(120, -1)
    assert terms.sum(axis=1) == pytest.approx(np.log(choices[:, *seen]) @ demos.counts[seen])
    assert terms[7].sum() == pytest.approx(posterior.problem.log_likelihood(posterior.flat_draws[7]))
    assert np.array_equal(tree.posterior["discount"].values.ravel(), discounts)


def test_the_maps_arrows_are_for_the_mean_discount():
    # At the world's own discount, 0.1, the deck would rather sail for the shore than return to the quay.
    draws = np.random.default_rng(0).normal([1, -1, 3, 0.9], 0.001, (4, 30, 4))
    posterior = posterior_of(impatient_ferry("occupying")[0].problem, draws)
    (arrows,) = [ax for ax in jb.plot_world(posterior).axes if ax.images][-1].findobj(Quiver)
    assert arrows.U[-1] < 0


@pytest.mark.parametrize(("prior", "bound", "named"), [("uniform:0,1", 1, ()), ("uniform:0,0.9", 0.9, ("discount",))])
def test_only_a_bound_that_could_be_wider_is_named(prior, bound, named):
    rng = np.random.default_rng(0)
    draws = np.dstack([rng.normal(size=(4, 500, 3)), bound - rng.exponential(0.01, (4, 500))])
    assert jb.check_priors(posterior_of(jb.Problem(cases.ferry(), discount=prior), draws)).at_bounds == named
