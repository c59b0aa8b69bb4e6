"""States that are more than their labels: links between nodes, subjects' situations, or states with a past."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, counted

if TYPE_CHECKING:
    import xarray as xr

SAVED_AS = "of_state_"
PREVIOUS = ("previous_state", "previous_action")


class DescribedStates(Labels):
    """They go wherever labels do, so that only readers and writers need know of the `facts`."""

    facts: dict[str, np.ndarray]
    """By name, a label or a number for each state."""


def described(labels: Iterable[str], facts: Mapping[str, np.ndarray]) -> Labels:
    if not facts:
        return Labels(labels)
    states = DescribedStates(labels)
    states.facts = dict(facts)
    return states


def facts_of(states: Labels) -> dict[str, np.ndarray]:
    return states.facts if isinstance(states, DescribedStates) else {}


def history_of(states: Labels) -> str | None:
    """Which of `PREVIOUS` these states remember, if either. See `history.py`."""
    return next((column for column in PREVIOUS if column in facts_of(states)), None)


def states_in_words(states: Labels) -> str:
    if (column := history_of(states)) is None:
        return counted(len(states), "state")
    own = int(np.count_nonzero(facts_of(states)[column] == ""))
    return f"{counted(own, 'state')}, which the {column} makes {len(states):,}"


def states_among(states: Labels, positions: Int[np.ndarray, " some"]) -> Labels:
    return described(states.to_array()[positions], {name: one[positions] for name, one in facts_of(states).items()})


def states_with(states: Labels, others: Labels) -> Labels:
    """With any of the `others` that are new after them. Facts stay if both have the same kinds."""
    if not (new := [at for at, label in enumerate(others) if states.find(label) < 0]):
        return states
    own, theirs = facts_of(states), facts_of(others)
    facts = {name: np.append(own[name], theirs[name][new]) for name in own} if own.keys() == theirs.keys() else {}
    if (column := history_of(states)) is not None and (not facts or "" in theirs[column][new]):
        raise InputError(f"the reward depends on the {column}, so another world cannot bring {others[new[0]]!r}")
    return described([*states, *others.to_array()[new]], facts)


def facts_as_variables(states: Labels) -> dict[str, Any]:
    return {SAVED_AS + name: ("state", values) for name, values in facts_of(states).items()}


def saved_states(saved: xr.Dataset) -> Labels:
    facts = {str(name)[len(SAVED_AS) :]: one.values for name, one in saved.items() if str(name).startswith(SAVED_AS)}
    as_kept = {name: one if one.dtype.kind == "f" else one.astype(object) for name, one in facts.items()}
    return described(saved["state"].values.tolist(), as_kept)
