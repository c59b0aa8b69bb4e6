"""Posteriors with chosen draws, and brute-force answers about them."""

import dataclasses
import functools

import cases
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import jbirl as jb

KINDS = ["occupying", "arrival", "pairs", "function", "patient"]


def posterior_of(problem, draws):
    """A converged posterior with chosen draws, which costs no fit."""
    fitted = cases.ferry_posterior()
    return dataclasses.replace(
        fitted,
        problem=problem,
        parameters=problem.parameters,
        expert_parameters=problem.expert_parameters,
        sections=problem.sections,
        checkpoint=dataclasses.replace(fitted.checkpoint, draws=draws, stats={}),
    )


@functools.cache
def uncertain_ferry(kind):
    """A posterior of 4 chains of 75 draws, the reward of each draw, and how it is paid."""
    rng = np.random.default_rng(1)
    draws = rng.normal(size=(4, 75, 3))
    flat, mdp = draws.reshape(-1, 3), cases.ferry(0.9999 if kind == "patient" else 0.9)
    on = "arrival" if kind == "arrival" else "occupying"
    reward, rewards = None, flat
    if kind == "pairs":
        values = rng.normal(size=(3, 3, 3))
        reward = jb.Features(np.where(mdp.legal[..., None], values, np.nan), ["fuel", "time", "view"])
        rewards = np.einsum("sak,nk->nsa", values, flat)
    elif kind == "function":
        with jax.enable_x64(True):
            reward, rewards = jb.RewardFunction(lambda w: jnp.exp(w) - w[0], "abc"), np.exp(flat) - flat[:, :1]
    problem = jb.Problem(mdp, prior="normal:0,1", reward=reward, reward_on=on)
    return posterior_of(problem, draws), rewards, on


def enumerated_regrets(mdp, rewards, policy, on="occupying", start=(0.5, 0.5, 0)):
    gaps = [cases.enumerated_values(mdp, r, on) - cases.exact_values(mdp, r, policy, on) for r in rewards]
    return np.array(gaps) @ start


def expert_choices(mdp, reward, alpha, lapse=0.0, *, soft=False):
    """The choices at the ferry's two non-terminal states, by plain value iteration."""
    legal, moves, values = mdp.legal[:2], mdp.to_dense()[:2], reward.copy()
    for _ in range(300):
        q = np.where(legal, reward[:2, None] + mdp.discount * moves @ values, -np.inf)
        values[:2] = np.logaddexp.reduce(alpha * q, axis=1) / alpha if soft else q.max(axis=1)
    return (1 - lapse) * softmax(alpha * q, axis=1) + lapse * legal / legal.sum(axis=1, keepdims=True)


def choices_case(expert):
    """A posterior of a few draws, and the expert's choices under each."""
    rng, problem = np.random.default_rng(0), cases.ferry_problem(expert=expert)
    rewards = rng.normal(size=(40, 3))
    settings = {
        name: rng.uniform(0.1, 0.9, 40) if name in problem.expert_parameters else np.full(40, expert.number(name))
        for name in ("alpha", "lapse")
    }
    draws = np.column_stack([rewards, *(settings[name] for name in problem.expert_parameters)])
    rows = zip(rewards, settings["alpha"], settings["lapse"], strict=True)
    choices = np.array([expert_choices(problem.mdp, *row, soft=expert.soft) for row in rows])
    return posterior_of(problem, draws.reshape(2, 20, -1)), choices


EXPERTS = [
    jb.Boltzmann(alpha=2.0),
    jb.Boltzmann(alpha=2.0, lapse="uniform:0,1"),
    jb.MaxEnt(alpha="uniform:0,1", lapse="uniform:0,1"),
]
