"""Refusals where episodes must end: at discount 1, or at a goal."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.core.errors import InputError
from jbirl.mdp.graph import closed_class, reachable
from jbirl.mdp.mdp import MDP

MOVES_NAMED = 8


def paying_cycle(mdp: MDP, action: Int[np.ndarray, " states"], *, soft: bool) -> InputError:
    """`action` keeps an episode among the states at which it is not −1."""
    state, taken, next_state, _ = mdp.transitions
    on = taken == action[state]
    members = closed_class(state[on], next_state[on], mdp.n_states)
    moves = [f"{mdp.states[one]!r} (action {mdp.action_label(one, action[one])!r})" for one in members[:MOVES_NAMED]]
    if len(members) > MOVES_NAMED:
        moves.append(f"{len(members) - MOVES_NAMED:,} more states")
    is_one_path = np.isin(state[on], members).sum() == len(members)
    cycle = " -> ".join([*moves, repr(mdp.states[members[0]])]) if is_one_path else f"among {', '.join(moves)}"
    counting = ", with the cycles that it joins and the entropy of the choices among them" if soft else ""
    return InputError(
        f"at discount 1 the values are infinite: the cycle {cycle} pays{counting}. "
        "Lower the rewards on it, or use a discount below 1 or a horizon"
    )


def require_no_dead_end(
    mdp: MDP, policy: Float[np.ndarray, "states actions"], start: Bool[np.ndarray, " states"]
) -> None:
    state, action, next_state, _ = mdp.transitions
    on = policy[state, action] > 0
    for one, taken in np.argwhere((policy > 0) & ~mdp.safe & reachable(state[on], next_state[on], start)[:, None]):
        raise InputError(
            f"only the goal ends a trip, and after action {mdp.action_label(one, taken)!r} at state "
            f"{mdp.states[one]!r} this policy is not sure to reach it"
        )


def unending(mdp: MDP, policy: Float[np.ndarray, "states actions"]) -> Bool[np.ndarray, " states"]:
    """The states from which `policy` is not sure to end."""
    state, action, next_state, _ = mdp.transitions
    on = policy[state, action] > 0
    return reachable(next_state[on], state[on], ~reachable(next_state[on], state[on], mdp.terminal))
