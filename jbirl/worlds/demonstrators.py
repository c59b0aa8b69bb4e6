"""Simulated demonstrators. For one that follows an expert model, simulate `expert.policy(mdp, reward)`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.tracing import AnyArray, key_words
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import as_probabilities, greedy_policy, start_distribution
from jbirl.mdp.solvers import Policy, Reward, solve
from jbirl.mdp.tasks import Tasks


def tutor_policy(
    mdp: MDP, reward: Reward, *, accuracy: float = 0.95, reward_on: RewardOn = "occupying"
) -> Float[AnyArray, "states actions"]:
    """An optimal action with probability `accuracy`, and otherwise a uniformly random legal one."""
    if not 0 <= accuracy <= 1:
        raise InputError(f"the tutor's accuracy must be a probability, got {accuracy}")
    q = solve(mdp, reward, reward_on=reward_on).q
    options = (q > -np.inf) | (mdp.legal & ~mdp.safe)
    at_random = options / options.sum(axis=-1, keepdims=True).clip(1) * (q > -np.inf).any(axis=-1, keepdims=True)
    return accuracy * greedy_policy(q) + (1 - accuracy) * at_random


def simulate(
    key: PRNGKeyArray,
    mdp: MDP | Tasks,
    policy: Policy | Mapping[Any, Policy],
    *,
    episodes: int,
    steps: int,
    start: str | int | Float[ArrayLike, " states"] | None = None,
) -> Any:
    """Episodes that end at a terminal state, at the world's horizon or after `steps` decisions.

    `start` is a state's label or a distribution; by default it is uniform over the non-terminal states.
    For `Tasks`, `policy` maps the names of those to play to their policies, and each gets `episodes`.
    """
    if isinstance(mdp, Tasks):
        if not isinstance(policy, Mapping):
            raise InputError("each task needs its own policy: give a mapping from the tasks' names to them")
        key_words(key)  # refuses what is not one key
        keys = jax.random.split(key, len(policy))
        settings: dict[str, Any] = {"episodes": episodes, "steps": steps, "start": start}
        played = {
            name: simulate(one, mdp[name], policy[name], **settings) for one, name in zip(keys, policy, strict=True)
        }
        return TaskDemonstrations.of(mdp, played)
    if isinstance(policy, Mapping):
        raise InputError("a policy for each task needs jbirl.Tasks, and this is one world")
    mdp.require_known()
    if episodes < 0 or steps < 0:
        raise InputError(f"episodes and steps cannot be negative, got {episodes} and {steps}")
    limits.require_within(episodes * steps, limits.MAX_DECISIONS, "decisions", "the simulation")
    generator = np.random.default_rng(key_words(key))
    table, tables = mdp.transitions, np.asarray(as_probabilities(mdp, policy)).reshape(-1, *mdp.legal.shape)

    episode: Int[np.ndarray, " running"] = np.arange(episodes)
    state = generator.choice(mdp.n_states, episodes, p=start_distribution(mdp, start))
    deciding, taken = mdp.deciding, [np.empty((2, 0), int)]
    for step in range(min(steps, mdp.horizon or steps)):
        if step < len(tables):
            # One draw picks the action and the next state together, from the state's stretch of the sorted entries.
            weight = tables[step, table.state, table.action] * table.probability
            entries = np.flatnonzero(weight > 0)
            edges = np.searchsorted(table.state[entries], np.arange(mdp.n_states + 1))
            cumulative = np.concatenate([[0], np.cumsum(weight[entries])])
        episode, state = episode[deciding[state]], state[deciding[state]]
        point = cumulative[edges[state]] + generator.random(len(state))
        entry = entries[np.minimum(np.searchsorted(cumulative, point, side="right"), edges[state + 1]) - 1]
        taken.append(np.stack([episode, entry]))
        state = table.next_state[entry]
    rows = np.concatenate(taken, axis=1)
    episode, entry = rows[:, np.argsort(rows[0], kind="stable")]
    return Demonstrations.from_positions(
        mdp, table.state[entry], table.action[entry], next_state=table.next_state[entry], episode=episode
    )
