"""Decisions and segments at the copies of their states that remember what came before."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool

from jbirl.core.errors import Origin
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.mdp.history import NOTHING, Copies, own_states, with_history
from jbirl.mdp.mdp import MDP
from jbirl.mdp.states import history_of
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Tasks


def remembering(demos: Any, wide: MDP | Tasks) -> Any:
    """Demonstrations in the user's own world, as those in the `wide` one. Any others stay as they are."""
    column = history_of(wide.states)
    if column is None or demos is None or demos.mdp.states != own_states(wide.states)[0]:
        return demos
    table, origin, needs = demos.table, demos.origin, f"a reward that depends on the {column} needs"
    if table.count is not None:
        raise origin.error(f"{needs} each episode's decisions in order, which counts do not have")
    if demos.skipped is not None and len(demos.skipped):
        raise origin.error(f"{needs} every row, and some were skipped; mend them, or remove their episodes")
    order = np.argsort(table.episode, kind="stable") if table.time is None else np.lexsort((table.time, table.episode))
    (state, action, next_state), origin = (part[order] for part in table.moves[1:]), origin.among(order)
    follows, led_to = np.diff(table.episode[order], prepend=-1) == 0, np.roll(next_state, 1)
    # A log that shows where its other decisions led has lost a row where it does not.
    is_after_gap = follows & (led_to != state) & (follows & (led_to != UNSEEN)).any()
    is_after_gap |= table.time is not None and table.time[order] != np.where(
        follows, np.roll(table.time[order], 1) + 1, 0
    )
    origin.refuse(is_after_gap, f"{needs} the decision before this one, which is missing")
    at, reached = _at_copies(wide, follows, state, action, next_state, origin)
    back = np.argsort(order)
    table = table.replace(state=at[back], next_state=reached[back])
    if isinstance(demos, TaskDemonstrations):
        demos = dataclasses.replace(demos, mdp=with_history(demos.mdp, column), table=table)
        demos.check()
        return demos
    world = wide if isinstance(wide, MDP) else with_history(demos.mdp, column)
    moved = Demonstrations(world, table, demos.origin, demos.skipped)
    moved.require_possible()
    return moved


def remembering_segments(preferences: Preferences | None, wide: MDP | Tasks) -> Any:
    """As `remembering`. A segment starts as an episode does, with nothing before it."""
    if history_of(wide.states) is None or preferences is None or preferences.states != own_states(wide.states)[0]:
        return preferences
    visits = preferences.segments
    follows = np.diff(visits.segment, prepend=-1) == 0
    at, reached = _at_copies(wide, follows, visits.state, visits.action, visits.next_state, Origin("segments"))
    return dataclasses.replace(preferences, states=wide.states, segments=visits._replace(state=at, next_state=reached))


def _at_copies(
    wide: MDP | Tasks,
    follows: Bool[np.ndarray, " rows"],
    state: Positions,
    action: Positions,
    next_state: Positions,
    origin: Origin,
) -> tuple[Positions, Positions]:
    """Each row's state and next state. The rows are in order, and say whether each `follows` the one before."""
    copies = Copies.of(wide)
    next_state = np.where(np.roll(follows, -1), np.roll(state, -1), next_state)
    if copies.column == "previous_action":
        cause = "a reward that depends on the previous_action needs every action, and this one was not seen"
        origin.refuse((action == UNSEEN) & (next_state != UNSEEN), cause)
    reached = copies.after(state, action, next_state)
    origin.refuse(
        (reached < 0) & (next_state != UNSEEN),
        lambda row: (
            f"the episode's next state is {wide.states[next_state[row]]!r}, which this decision cannot lead to, so its "
            f"{copies.column} is unknown; show where episodes begin with a column 'episode'"
        ),
    )
    at = np.where(follows, np.roll(reached, 1), copies.find(state, 0 * state + NOTHING))
    return at.astype(np.int32), reached.astype(np.int32)
