"""Checks of a known reward: an array [states], [states, actions] or [states, actions, next states]."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from jbirl.core.errors import InputError
from jbirl.core.tracing import AnyArray, is_traced
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP

Reward = Float[ArrayLike, " states"] | Float[ArrayLike, "states actions"] | Float[ArrayLike, "states actions states"]


def check_reward_on(reward_on: str, *, on_pairs: bool) -> RewardOn:
    """How a reward is paid, given whether it has a value for each action."""
    if reward_on == "arrival" and on_pairs:
        raise InputError("a reward on state-action pairs is paid when the action is taken, not on arrival")
    if reward_on == "arrival":
        return "arrival"
    if reward_on == "occupying" or (reward_on == "pair" and on_pairs):
        return "pair" if on_pairs else "occupying"
    raise InputError(f"a reward on states is paid on 'occupying' or on 'arrival', got {reward_on!r}")


def checked_reward(
    mdp: MDP, reward: Reward, reward_on: RewardOn
) -> tuple[Float[AnyArray, " states"] | Float[AnyArray, "states actions"], RewardOn]:
    """The reward by state or by pair, where −inf makes an action illegal, and how it is paid.

    What a table says of an illegal action or an impossible move is ignored.
    """
    if mdp.rolled is not mdp:
        table, on = checked_reward(mdp.rolled, reward, reward_on)
        return mdp.at_every_step(table), on
    table = jnp.asarray(reward, float) if is_traced(reward) else np.array(mdp.aligned(reward, "reward"), float)
    shapes = (mdp.n_states,), mdp.legal.shape, (*mdp.legal.shape, mdp.n_states)
    if table.shape not in shapes:
        raise InputError(f"expected a reward of shape {shapes[0]}, {shapes[1]} or {shapes[2]}, got {table.shape}")
    on = check_reward_on(reward_on, on_pairs=table.ndim == 2)
    if table.ndim == 3:
        table, on = _expected(mdp, table), "pair"
    if isinstance(table, np.ndarray):
        _check_numbers(mdp, table)
    return table, on


def _expected(mdp: MDP, reward: Float[AnyArray, "states actions states"]) -> Float[AnyArray, "states actions"]:
    state, action, next_state, probability = mdp.transitions
    xp = jnp if is_traced(reward, probability) else np
    # New arrays, since JAX fails on one that it has met in the other precision.
    terms = reward[state.copy(), action.copy(), next_state.copy()] * probability.copy()
    size = {"minlength" if xp is np else "length": mdp.legal.size}
    return xp.bincount(state * mdp.n_actions + action, terms, **size).reshape(mdp.legal.shape)


def _check_numbers(mdp: MDP, table: Float[np.ndarray, "states *actions"]) -> None:
    if table.ndim == 1:
        if (faulty := ~np.isfinite(table)).any():
            raise InputError(f"the reward at state {mdp.states[faulty.argmax()]!r} is not a finite number")
        return
    if (faulty := mdp.legal & ~(table < np.inf)).any():
        state, action = np.argwhere(faulty)[0]
        label = mdp.action_label(state, action)
        raise InputError(f"the reward of action {label!r} at state {mdp.states[state]!r} is not a finite number")
    # To call such a state terminal would give it the value 0, and draw the policy towards it.
    if (stuck := ~mdp.terminal & ~(mdp.legal & (table > -np.inf)).any(axis=1)).any():
        raise InputError(
            f"every action at state {mdp.states[stuck.argmax()]!r} has a reward of -inf, so none is legal. "
            "Give one a finite reward, or make the state terminal by removing its transitions"
        )
