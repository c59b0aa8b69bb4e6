"""The baseline PolicyWalk: one chain in NumPy, with policy iteration that starts from the last policy."""

from __future__ import annotations

import time

import numpy as np
from jaxtyping import Float, Int

from benchmarks.dense import DenseTask

Policy = Int[np.ndarray, " states"]


def steps_a_second(task: DenseTask, steps: int = 20_000) -> float:
    generator, states = np.random.default_rng(0), np.arange(len(task.counts))
    discounted, identity = task.discount * task.transitions, np.eye(len(states))
    by_pair = discounted.reshape(-1, len(states))

    def log_posterior(reward: Float[np.ndarray, " states"], policy: Policy) -> tuple[float, Policy]:
        while True:
            values = np.linalg.solve(identity - discounted[states, policy], reward)
            q = reward[:, None] + (by_pair @ values).reshape(task.counts.shape)
            better = q.max(axis=1) > q[states, policy] + 1e-10
            if not better.any():
                break
            policy = np.where(better, q.argmax(axis=1), policy)
        logits = task.alpha * (q - values[:, None])
        log_choice = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return (task.counts * log_choice).sum() - reward @ reward / (2 * task.prior_sd**2), policy

    reward = generator.normal(0, task.prior_sd, len(states))
    level, policy = log_posterior(reward, np.zeros_like(states))
    start = time.perf_counter()
    for step in range(steps):
        proposal = reward.copy()
        proposal[step % len(states)] += generator.normal(0, task.prior_sd / 2)
        new_level, new_policy = log_posterior(proposal, policy)
        if np.log(generator.random()) < new_level - level:
            reward, level, policy = proposal, new_level, new_policy
    return steps / (time.perf_counter() - start)
