"""What holds of episodes from any source: they join up, and a last action either ends one or is where it was cut."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Bool, Int

from jbirl.core.errors import InputError, Origin, RowError
from jbirl.core.labels import Labels, counted
from jbirl.core.wording import option

if TYPE_CHECKING:
    from jbirl.mdp.tasks import Tasks

END = "(end)"
"""The terminal state that is added to the world of a log."""
BANDIT = "(bandit)"
"""The one other state of a bandit."""

LastAction = Literal["ends", "cut"] | None
Flags = Bool[np.ndarray, " rows"]
Positions = Int[np.ndarray, " rows"]


def is_bandit(world: Any) -> bool:
    return world.states == (BANDIT, END)


def break_in(
    states: Labels,
    state: Positions,
    next_state: Positions,
    goes_on: Flags,
    origin: Origin,
    name: Callable[[int], str],
    *,
    episode: Positions | None = None,
    advice: str = "",
) -> RowError | None:
    """The fault of rows that lead to one state while the row that `goes_on` from them is at another.

    Rows are in order, and −1 is a state not known. Given each row's `episode`, a break spoils all of its rows.
    """
    following = np.roll(state, -1)
    is_broken = goes_on & (next_state >= 0) & (following >= 0) & (next_state != following)
    if not len(breaks := np.flatnonzero(is_broken)):
        return None
    numbers = np.asarray(origin.among(np.arange(len(state))).rows)

    def cause(row: int) -> str:
        at = breaks[np.searchsorted(breaks, row) if episode is None else np.searchsorted(episode[breaks], episode[row])]
        return (
            f"{name(at)} does not join up: row {numbers[at]} leads to state {states[next_state[at]]!r}, and its next "
            f"row, {numbers[at + 1]}, is at state {states[following[at]]!r}{advice}"
        )

    first = breaks[np.argmin(numbers[breaks])]
    spoilt = np.flatnonzero(is_broken if episode is None else np.isin(episode, episode[breaks]))
    message = f"{origin.error(cause(first), first + 1)} ({counted(len(breaks), 'break')} in all)"
    return RowError(message, numbers[spoilt], lambda: [*map(cause, spoilt.tolist())])


def check_last_action(last_action: LastAction) -> None:
    if last_action not in (None, "ends", "cut"):
        raise InputError(f"the last action must be 'ends', 'cut' or None, got {last_action!r}")


def stops_in(episode: Positions, decided: Flags, is_open: Flags, horizon: int | None) -> tuple[Flags, Flags]:
    """The `is_open` actions that episodes stop on while time is left, and the rows of all but the longest ones."""
    length = np.bincount(episode, decided)[episode]
    stops = is_open & (np.diff(episode, append=-1) != 0) & (length < (horizon or np.inf))
    return stops, length < length.max(initial=0)


def ask_about_last_actions(origin: Origin, in_doubt: Flags) -> None:
    if in_doubt.any():
        raise origin.error(
            f"episodes of unequal length stop on an action, as here, and the log does not say what came of it. If such "
            f"an action ended its episode, pass {option('last_action', 'ends')}; if the log was cut off there, pass "
            f"{option('last_action', 'cut')}. The inferred probabilities depend on which",
            np.argmax(in_doubt),
        )


def with_last_moves(
    tasks: Tasks,
    moves: tuple[Positions, Positions, Positions, Positions],
    stops: Flags,
    is_short: Flags,
    last_action: LastAction,
    origin: Origin,
) -> tuple[Positions, RowError | None]:
    """The next states of `moves` (task, state, action, next state), and the `stops` that cannot be what is asked.

    An action that ends its episode leads to its one terminal successor, or among several to `END`.
    """
    task, state, action, next_state = moves
    rows = np.flatnonzero(stops)
    pair = tasks.pair_of(task[rows], state[rows], action[rows])
    # Once for each distinct pair, which may have thousands of successors and stop thousands of episodes.
    rows, pair = rows[pair >= 0], pair[pair >= 0]
    _, first, which = np.unique(task[rows] * np.int64(len(tasks.pairs.state)) + pair, True, True)
    owner, outcome = tasks.outcomes_of(pair[first])
    reached = tasks.outcomes.next_state[outcome]
    is_end, is_added = tasks.is_terminal(task[rows[first]][owner], reached), reached == tasks.states.find(END)
    is_meant = is_end & (is_added | (np.bincount(owner, is_added, len(first)) == 0)[owner])
    endings, may_go_on = np.zeros(len(stops), int), np.zeros(len(stops), bool)
    endings[rows] = np.bincount(owner, is_meant, len(first))[which]
    may_go_on[rows] = np.bincount(owner, ~is_end, len(first))[which] > 0
    if last_action is None:
        ask_about_last_actions(origin, is_short & may_go_on & (endings > 0))
    if last_action != "ends":
        return next_state, None
    ending, next_state = np.zeros(len(first), int), next_state.copy()
    ending[owner[is_meant]] = reached[is_meant]
    next_state[rows] = np.where(endings[rows] == 1, ending[which], next_state[rows])

    def cause(row: int) -> str:
        move = f"action {tasks.actions[action[row]]!r} at {tasks.describe_place(task[row], state[row])}"
        why = "several terminal states; give its next_state" if endings[row] else "no terminal state"
        return f"{option('last_action', 'ends')} says that {move} ended the episode, but it may lead to {why}"

    return next_state, origin.fault(may_go_on & (endings != 1), cause)


def shift_to(fitted: float | None, own: float | None, origin: Origin) -> float:
    """What makes times that count from their `own` first step count from the `fitted` one."""
    if fitted is None and own not in (None, 0, 1):
        origin.warn(f"the run has no record of its first step, so step {own:.15g} is taken to be an episode's first")
    return 0 if fitted is None or own is None else own - fitted
