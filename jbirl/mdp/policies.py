"""Policies as tables [states, actions] of probabilities, with a row of zeros at a terminal state.

With a horizon they are [steps, states, actions], and one table stands for every step.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jbirl.core.errors import InputError, Origin
from jbirl.core.labelled import labels_along
from jbirl.core.labels import as_label
from jbirl.core.tracing import AnyArray, is_traced, namespace
from jbirl.mdp.mdp import MDP, SUM_TOLERANCE, name_renormalised
from jbirl.mdp.unrolled import Unrolled


def best_actions(q: Float[AnyArray, "*batch states actions"]) -> Bool[AnyArray, "*batch states actions"]:
    """Which legal actions are best, to the last few digits of each state's own Q. Solvers make their ties exact."""
    best = q.max(axis=-1, keepdims=True)
    rounding = 3e-7 if q.dtype == np.float32 else 8e-15
    return (q > -np.inf) & (q >= best - rounding * namespace(q).where(best < np.inf, abs(best), 0))


def greedy_policy(q: Float[AnyArray, "*batch states actions"]) -> Float[AnyArray, "*batch states actions"]:
    """The policy that splits evenly among each state's best actions."""
    best = best_actions(q)
    return best / namespace(q).maximum(best.sum(axis=-1, keepdims=True), 1)


def uniform_policy(mdp: MDP) -> Float[np.ndarray, "states actions"]:
    return mdp.legal / np.maximum(mdp.legal.sum(axis=1, keepdims=True), 1)


def as_probabilities(
    mdp: MDP,
    policy: Int[ArrayLike, " states"] | Float[ArrayLike, "states actions"],
    origin: Origin | None = None,
) -> Float[AnyArray, "states actions"]:
    """A checked table from one action a state or from probabilities, whose rounding is divided out."""
    origin = origin or Origin("policy")
    if mdp.horizon is not None:
        return mdp.unrolled.by_step(as_probabilities(mdp.unrolled, policy, origin))
    table = jnp.asarray(policy) if is_traced(policy) else np.asarray(_by_label(mdp.rolled, policy, origin))
    if isinstance(mdp, Unrolled) and table.shape != mdp.legal.shape:
        table = _unrolled_policy(mdp, table, origin)
    if table.shape == (mdp.n_states,) and table.dtype.kind in "iu":
        table = (table[:, None] == np.arange(mdp.n_actions)) & ~mdp.terminal[:, None]
    if table.shape != mdp.legal.shape:
        raise origin.error(
            f"expected {mdp.n_states} action positions or the shape {mdp.legal.shape}, got {table.shape}"
        )
    table = table.astype(float)
    if not isinstance(table, np.ndarray):
        return table

    for faulty, cause in (
        (np.isnan(table), "has a missing probability"),
        (table < 0, "has a negative probability"),
        ((table > 0) & ~mdp.legal, "is illegal"),
    ):
        if faulty.any():
            state, action = np.argwhere(faulty)[0]
            raise origin.error(f"action {mdp.action_label(state, action)!r} at state {mdp.states[state]!r} {cause}")
    total = np.where(mdp.deciding | table.any(axis=1), table.sum(axis=1), 1.0)
    if (off := np.abs(total - 1) > SUM_TOLERANCE + 1e-12).any():
        state = np.argmax(off)
        if total[state] == 0:
            raise origin.error(f"state {mdp.states[state]!r} is missing: it has no action")
        raise origin.error(f"the probabilities at state {mdp.states[state]!r} sum to {total[state]:.6g}, not 1")
    name_renormalised(origin, total, lambda state: f"state {mdp.states[state]!r}")
    return table / total[:, None]


def _by_label(mdp: MDP, policy: Any, origin: Origin) -> Any:
    """A labelled policy in the world's order. A Series may name its actions, as `values_table` does."""
    if isinstance(policy, list | tuple) and labels_along(policy):
        return [_by_label(mdp, step, origin) for step in policy]
    if len(labels_along(policy)) != 1:
        return mdp.aligned(policy, origin.name, absent=0)
    import pandas as pd

    (index,) = labels_along(policy)
    row = mdp.aligned(pd.Series(range(len(policy)), index), origin.name, absent=-1)
    if len(row) != mdp.n_states:
        return policy
    state = np.flatnonzero((row >= 0) & mdp.deciding)
    given, column = np.asarray(policy)[row[state]], np.full(mdp.n_states, -1)
    named = mdp.column_of(state, np.array([mdp.action_names.find(as_label(action)) for action in given], int))
    are_positions = given.dtype.kind in "iu" and ((given >= 0) & (given < mdp.n_actions)).all()
    if are_positions and (named >= 0).all() and (named != given).any():
        raise origin.error("its numbers may be the actions' positions or their labels; give an array, or text")
    if not are_positions and (named < 0).any():
        at = np.argmin(named)
        raise origin.error(f"there is no action {as_label(given[at])!r} at state {mdp.states[state[at]]!r}")
    column[state] = given if are_positions else named
    return column


def _unrolled_policy(mdp: Unrolled, table: AnyArray, origin: Origin) -> AnyArray:
    by_step = mdp.steps, *mdp.rolled.legal.shape
    if table.shape != by_step and not (table.shape == by_step[:2] and table.dtype.kind in "iu"):
        if table.shape not in (by_step[1:2], by_step[1:]):
            raise origin.error(f"expected the shape {by_step}, or {by_step[1:]} for every step, got {table.shape}")
        table = namespace(table).broadcast_to(table, (mdp.steps, *table.shape))
    return mdp.from_steps(table)


def first_step(mdp: MDP, policy: Int[ArrayLike, " states"] | Float[ArrayLike, "states actions"]) -> np.ndarray:
    """The probabilities [states, actions] of an episode's first decision."""
    return np.asarray(as_probabilities(mdp.unrolled, policy))[: mdp.rolled.n_states]


def start_distribution(
    mdp: MDP, start: str | int | tuple | Float[ArrayLike, " states"] | None
) -> Float[np.ndarray, " states"]:
    """From a state's label, from probabilities, or by default uniform over the non-terminal states."""
    start = mdp.aligned(start, "start", absent=0)
    if isinstance(mdp, Unrolled):
        is_unrolled = isinstance(start, np.ndarray) and start.shape == (mdp.n_states,)
        first = np.asarray(start)[: mdp.rolled.n_states] if is_unrolled else start
        return np.pad(start_distribution(mdp.rolled, first), (0, mdp.n_states - mdp.rolled.n_states))
    if start is None:
        return mdp.deciding / mdp.deciding.sum()
    # A tuple or a row of integers may be a state, such as a cell's coordinates.
    if isinstance(start, tuple):
        is_state = len(start) != mdp.n_states or as_label(start) in mdp.states.positions
    else:
        is_state = np.ndim(start) == 0 or (np.size(start) != mdp.n_states and as_label(start) in mdp.states.positions)
    if is_state:
        return (np.arange(mdp.n_states) == mdp.states.position(start, "state")).astype(float)
    weights = np.asarray(start, float)
    if weights.shape != (mdp.n_states,) or (weights < 0).any() or not abs(weights.sum() - 1) <= SUM_TOLERANCE:
        raise InputError(f"the start must be a state, or {mdp.n_states} probabilities that sum to 1")
    name_renormalised(Origin("start"), weights.sum(keepdims=True), lambda _: "all states")
    return weights / weights.sum()
