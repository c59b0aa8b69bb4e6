"""Small worlds, and plain NumPy answers that share no code with jbirl."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import jbirl as jb
from jbirl.sampling import sample


@functools.cache
def ferry(discount=0.9):
    """Three states, of which one is terminal and one lacks an action."""
    p = np.zeros((3, 3, 3))
    p[0, 0, 0] = p[1, 0, 1] = p[1, 2, 0] = 1
    p[0, 1, :2], p[1, 1, 1:] = (0.3, 0.7), (0.25, 0.75)
    return jb.MDP.from_dense(
        p,
        discount,
        axes="state action next_state",
        states=["quay", "deck", "shore"],
        actions=["wait", "sail", "return"],
    )


def ferry_problem(**options):
    demos = jb.Demonstrations.from_counts(ferry(), [[2, 5, 0], [4, 6, 1], [0, 0, 0]], n_episodes=5)
    return jb.Problem(ferry(), demos, **{"expert": jb.Boltzmann(alpha=2.0), **options})


@functools.cache
def ferry_posterior():
    # Not `jb.sample`, which tests replace with a call of this.
    return sample(jax.random.key(0), ferry_problem(), ess=4000, progress=False)


def random_mdp(seed, states=4, actions=3, discount=0.9, successors=2, illegal=0.25, terminal=1):
    rng = np.random.default_rng(seed)
    p = np.zeros((states, actions, states))
    for state, action in itertools.product(range(states - terminal), range(actions)):
        if action == state % actions or rng.random() > illegal:
            p[state, action, rng.choice(states, successors, replace=False)] = rng.dirichlet(np.ones(successors))
    return jb.MDP.from_dense(p, discount, axes="state action next_state")


def pair_rewards(mdp, reward, on="occupying"):
    """r(s, a), and the value of each terminal state."""
    if reward.ndim == 2:
        return reward, np.zeros(mdp.n_states)
    if on == "arrival":
        return mdp.to_dense() @ reward, np.zeros(mdp.n_states)
    return np.repeat(reward[:, None], mdp.n_actions, axis=1), reward * mdp.terminal


def deterministic_policies(mdp):
    for choice in itertools.product(*(np.flatnonzero(row) if row.any() else [-1] for row in mdp.legal)):
        yield (np.array(choice)[:, None] == np.arange(mdp.n_actions)).astype(float)


def exact_values(mdp, reward, policy, on="occupying"):
    r, final = pair_rewards(mdp, reward, on)
    chain = np.einsum("sa,sat->st", policy, mdp.to_dense())
    return np.linalg.solve(np.eye(mdp.n_states) - mdp.discount * chain, (policy * r).sum(1) + final)


def enumerated_values(mdp, reward, on="occupying"):
    return np.max([exact_values(mdp, reward, policy, on) for policy in deterministic_policies(mdp)], axis=0)


def swept_q(mdp, rewards, alpha=None, on="occupying", sweeps=400):
    """Q for a batch of rewards by plain dense sweeps: hard, or soft at `alpha`."""
    r, final = (np.stack(part) for part in zip(*(pair_rewards(mdp, reward, on) for reward in rewards), strict=True))
    p, values = mdp.to_dense(), np.zeros_like(final)
    for _ in range(sweeps):
        q = np.where(mdp.legal, r + mdp.discount * np.tensordot(values, p, (1, 2)), -1e300)
        best = q.max(-1) if alpha is None else np.logaddexp.reduce(alpha * q, axis=-1) / alpha
        values = np.where(mdp.terminal, final, best)
    return q


def dense_log_likelihood(mdp, counts, rewards, alpha, *, soft=False, lapse=0.0, on="occupying", sweeps=400):
    logits = alpha * swept_q(mdp, rewards, alpha if soft else None, on, sweeps)
    choice = np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    choice = (1 - lapse) * choice + lapse / np.maximum(mdp.legal.sum(1, keepdims=True), 1)
    return np.log(choice[:, counts > 0] + 1e-300) @ counts[counts > 0]


def assert_agrees(posterior, mean, sd, mcse=0.0):
    """Means within 4.5 combined Monte Carlo errors plus 0.01 sd, and sds within 10% at an ESS of 4,000."""
    ess = posterior.diagnostics.ess_bulk
    assert posterior.converged
    allowed = 4.5 * np.hypot(mcse, posterior.sd / np.sqrt(ess)) + 0.01 * np.asarray(sd)
    np.testing.assert_array_less(np.abs(posterior.mean - mean), allowed)
    assert ess.min() >= 4000
    np.testing.assert_allclose(posterior.sd, sd, rtol=0.1)


@contextlib.contextmanager
def compilations():
    """Collects the name of each program that is lowered for compilation meanwhile."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def moments(points, log_weights):
    weights = np.exp(log_weights - log_weights.max())
    mean = np.average(points, 0, weights)
    return mean, np.sqrt(np.average((points - mean) ** 2, 0, weights))


def lattice(*axes):
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))


def midpoints(low, high, count):
    return low + (high - low) * (np.arange(count) + 0.5) / count


@functools.cache
def opposite_hash_seeds():
    """Two seeds under which NumPyro orders a normal's numbers differently."""
    command, seeds = [sys.executable, "-c", "print(*{'loc', 'scale'})"], {}
    for seed in map(str, range(1, 30)):
        seeds[subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})] = seed
    first, second = seeds.values()
    return first, second


def interleaved_problem():
    """Two subjects who take two tasks in turn, under a prior that a saved run cannot write down."""
    moves = [(task, "in", action, action, 1) for task in "ab" for action in ("left", "right")]
    mdp = jb.read_mdp(pd.DataFrame(moves, columns=["task", "state", "action", "next_state", "probability"]), 0.9)
    log = {"subject": list("AAAABBBB"), "task": list("abababab"), "episode": range(8), "state": "in"}
    demos = jb.read_demonstrations(pd.DataFrame(log | {"action": ["left", "left", "right", "left"] * 2}), mdp)
    features = jb.read_features(pd.DataFrame({"state": ["in", "left", "right"], "sun": [0, 1, 0]}), mdp)
    return jb.Problem(mdp, demos, reward=features, prior=dist.Laplace(0.0, 1.0))
