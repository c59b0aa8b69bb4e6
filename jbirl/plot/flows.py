"""A network's observed flows, beside those that the model expects of the same trips."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from jbirl.analysis.playing import replay
from jbirl.core.errors import InputError
from jbirl.core.sparse import find
from jbirl.data.decisions import UNSEEN
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.mdp.history import own_states, without_history
from jbirl.mdp.task_table import SHARED
from jbirl.mdp.tasks import Tasks
from jbirl.plot.canvas import FONT_SIZE, POSTERIOR, add_axes, new_figure, set_title
from jbirl.posterior import Posterior

# Trips are played again up to this many times, within this many decisions.
MAX_REPLAYS, REPLAYED_DECISIONS = 50, 400_000
SIDE = 4.0


def plot_flows(posterior: Posterior) -> Figure:
    """Expected flows are from playing every episode again, from its start, at its subject's posterior mean."""
    problem = posterior.require_problem().in_tasks
    tasks, demos = problem.mdp, problem.demos
    _, moves, lines = network_of(without_history(tasks))
    observed, times = (
        _flows(demos, moves),
        int(np.clip(REPLAYED_DECISIONS // max(demos.n_decisions, 1), 1, MAX_REPLAYS)),
    )

    figure = new_figure(2 * SIDE + 1.4, 2 * SIDE + 1.5, converged=posterior.converged)
    left, right, upper, lower = 0.3, SIDE + 1.0, SIDE + 1.1, 0.6
    try:
        if not demos.n_decisions:
            raise InputError("there are no demonstrations")
        played = replay(jax.random.key(0), posterior.require_problem(), posterior.mean, times=times)
        expected = _flows(played, moves) / times
    except InputError as error:
        _draw(add_axes(figure, left, upper, SIDE, SIDE), lines, observed, observed.max(initial=1), "Observed flows")
        figure.text(0.03, 0.4, f"No flows are expected: {error}.", fontsize=FONT_SIZE, wrap=True)
        return figure
    largest = max(observed.max(initial=1), expected.max(initial=1))
    _draw(
        add_axes(figure, left, upper, SIDE, SIDE),
        lines,
        observed,
        largest,
        f"Observed flows (widest line: {largest:,.0f})",
    )
    _draw(add_axes(figure, right, upper, SIDE, SIDE), lines, expected, largest, "Expected flows of the same trips")

    ax, surprise = add_axes(figure, left, lower, SIDE, SIDE), (observed - expected) / np.sqrt(expected + 1)
    drawn = _draw(ax, lines, np.abs(surprise).clip(0, 5), 5, "(observed − expected) / √(expected + 1)")
    drawn.set(
        color=None, array=surprise[np.argsort(np.abs(surprise).clip(0, 5))], cmap="coolwarm", norm=Normalize(-4, 4)
    )
    figure.colorbar(
        drawn, add_axes(figure, left + 0.5, lower - 0.25, SIDE - 1, 0.1), orientation="horizontal", extend="both"
    )

    ax = add_axes(figure, right + 0.4, lower, SIDE - 0.3, SIDE - 0.3)
    opacity = float(np.clip(12 / np.sqrt(len(moves) + 1), 0.1, 0.6))
    ax.scatter(expected, observed, 14, color=POSTERIOR, alpha=opacity, linewidth=0)
    ax.plot([0, largest], [0, largest], color="#999999", linewidth=0.8, zorder=0)
    ax.set_xlabel("expected times that a move is made", fontsize=FONT_SIZE)
    ax.set_ylabel("observed times", fontsize=FONT_SIZE)
    set_title(ax, "Each move between two states")
    return figure


def network_of(
    tasks: Tasks, task: int = SHARED
) -> tuple[Float[np.ndarray, "states 2"], Int[np.ndarray, " moves"], Float[np.ndarray, "moves 2 2"]]:
    """Where each state is drawn, or NaN; the moves between those, as state × states + next state; and their ends."""
    assert tasks.layout is not None
    points, layout = np.full((tasks.n_states, 2), np.nan), tasks.layout.for_tasks(tasks)
    # The rows of the task come last, so that they hold where tasks differ.
    rows = np.flatnonzero(np.isin(layout.task, (task, SHARED)) | (task == SHARED))
    rows = rows[np.argsort(layout.task[rows] == task, kind="stable")]
    points[layout.state[rows]] = layout.values[rows]
    moves = np.unique(tasks.pairs.state[tasks.outcomes.pair] * np.int64(tasks.n_states) + tasks.outcomes.next_state)
    lines = points[np.column_stack(np.divmod(moves, tasks.n_states))]
    is_drawn = np.isfinite(lines).all(axis=(1, 2))
    return points, moves[is_drawn], lines[is_drawn]


def _flows(demos: TaskDemonstrations, moves: Int[np.ndarray, " moves"]) -> Float[np.ndarray, " moves"]:
    """A move that was not seen is shared among those that its action makes."""
    tasks, (task, state, action, next_state), weight = demos.mdp, demos.table.moves, demos.table.weights
    unseen, seen = np.flatnonzero(next_state == UNSEEN), np.flatnonzero(next_state != UNSEEN)
    owner, outcome = tasks.outcomes_of(tasks.pair_of(task[unseen], state[unseen], action[unseen]))
    rows, reached = np.append(seen, unseen[owner]), np.append(next_state[seen], tasks.outcomes.next_state[outcome])
    states, own = own_states(tasks.states)
    move = find(moves, own[state[rows]] * np.int64(len(states)) + own[reached])
    shares = weight[rows] * np.append(np.ones(len(seen)), tasks.outcomes.probability[outcome])
    return np.bincount(move[move >= 0], shares[move >= 0], len(moves))


def _draw(
    ax: Axes, lines: Float[np.ndarray, "moves 2 2"], sizes: Float[np.ndarray, " moves"], largest: float, title: str
) -> LineCollection:
    widest, order = float(np.clip(110 / np.sqrt(len(lines) + 1), 2, 6)), np.argsort(sizes)
    ax.add_collection(LineCollection(list(lines), colors="#d9d9d9", linewidths=0.4))
    flows = LineCollection(
        list(lines[order]), colors=POSTERIOR, linewidths=widest * sizes[order] / largest, capstyle="round"
    )
    ax.add_collection(flows)
    ax.autoscale()
    ax.set(xticks=[], yticks=[], aspect="equal", adjustable="datalim")
    ax.spines[:].set(visible=True, color="#888888")
    set_title(ax, title)
    return flows
