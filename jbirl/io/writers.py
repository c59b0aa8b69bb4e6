"""Tables in the formats that the readers take, and their CSV files."""

from __future__ import annotations

import os

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Int

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.data.decisions import Decisions
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.episodes import is_bandit
from jbirl.data.preferences import Preferences
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.io.cells import escape
from jbirl.mdp.history import history_apart, without_history
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import as_probabilities
from jbirl.mdp.solvers import Policy, Reward, Solution
from jbirl.mdp.task_table import SHARED
from jbirl.mdp.tasks import GRID, Tasks


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """UTF-8 CSV in which no text is a formula to a spreadsheet. Only a named index is written."""
    table = frame.reset_index(drop=not any(frame.index.names))
    for place, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            table.isetitem(place, table.iloc[:, place].map(_guarded, na_action="ignore"))
    table.rename(columns=_guarded).to_csv(path, index=False, encoding="utf-8", lineterminator="\n")


def transitions_table(mdp: MDP | Tasks) -> pd.DataFrame:
    """With no `probability` if they are unknown."""
    table = _transitions(without_history(mdp))
    return table.drop(columns="probability") if mdp.unknown else table


def _transitions(mdp: MDP | Tasks) -> pd.DataFrame:
    if isinstance(mdp, Tasks):
        pair, next_state, probability = mdp.outcomes
        moves = _in_tasks(mdp, *(part[pair] for part in mdp.pairs), next_state).assign(probability=probability)
        ends = _in_tasks(mdp, *mdp.ends, *[0 * mdp.ends.state - 1] * 2)[mdp.ends.task != SHARED]
        return pd.concat([moves, ends], ignore_index=True) if len(ends) else moves
    state, action, next_state, probability = mdp.transitions
    return _pairs(mdp, state, action).assign(next_state=_named(next_state, mdp.states), probability=probability)


def demonstrations_table(demos: Demonstrations | TaskDemonstrations, *, as_read: bool = False) -> pd.DataFrame:
    """`subject, task, episode, step, state, action, next_state, count`, as far as they are known, and any kept columns.

    Episodes are numbered in the order lived. With `as_read` the table has the input's episodes, steps and order, and
    each one's `row` there. The index is the position in `demos.table` either way.
    """
    mdp, decisions = demos.mdp, demos.table
    if isinstance(demos, TaskDemonstrations):
        moves = _in_tasks(demos.mdp, *decisions.moves)
    elif demos.stated_episodes is not None:
        return _pairs(demos.mdp, *np.nonzero(demos.counts)).assign(count=demos.counts[demos.counts > 0])
    else:
        moves = _pairs(demos.mdp, *demos.steps[1:3]).assign(next_state=_named(decisions.next_state, mdp.states))
    table = _in_episodes(moves, decisions)
    if is_bandit(mdp):
        table = table.drop(columns=["state", "next_state", "step"], errors="ignore")
    table = history_apart(table, mdp.states).assign(**decisions.columns)
    if not as_read:
        return table
    if decisions.episode_label is not None:
        table["episode"] = _named(decisions.episode_label, decisions.episode_labels)
    if decisions.step is not None:
        table["step"] = pd.Series(decisions.step).convert_dtypes()
    table.insert(0, "row", demos.rows, allow_duplicates=True)
    return table.iloc[np.argsort(demos.rows, kind="stable")]


def _in_episodes(table: pd.DataFrame, decisions: Decisions) -> pd.DataFrame:
    episode, first = decisions.episode, int("task" in table)
    before = table.groupby(episode)["next_state"].shift()
    is_break = before.notna() & (before != table["state"])
    table.insert(first, "episode", episode)
    if decisions.count is not None:
        table["count"] = decisions.count
    elif decisions.time is not None:
        table.insert(first + 1, "step", decisions.time + int(decisions.first_step or 0))
        # Steps are times here and cannot be made to show a gap, so the rest becomes another episode.
        if (is_break := is_break & (table.groupby(episode)["step"].diff() == 1)).any():
            table["episode"] = table.groupby([episode, is_break.groupby(episode).cumsum()]).ngroup()
    elif is_break.any():
        # Rows are missing, which a gap in the steps shows.
        table.insert(first + 1, "step", (1 + (before != table["state"])).groupby(episode).cumsum() - 2)
    # Without next states the rows may not be consecutive, which step numbers would claim.
    elif not (table.duplicated("episode", keep="last") & table["next_state"].isna()).any():
        table.insert(first + 1, "step", table.groupby("episode").cumcount())
    if decisions.subjects is not None:
        table.insert(0, "subject", _named(decisions.subject, decisions.subjects.labels))
    return table


def preferences_table(preferences: Preferences) -> pd.DataFrame:
    """`subject, task, better, worse, tie, count`, as far as they are needed. They name the segments that were read."""
    judged, labels = preferences.judged, np.array(preferences.segments.labels, object)
    table = pd.DataFrame({"better": labels[judged.better], "worse": labels[judged.worse]})
    if preferences.tasks and (is_shared := pd.Index(labels).duplicated(keep=False)).any():
        unclear = np.where(is_shared[judged.better], judged.better, judged.worse)
        table.insert(0, "task", _named(preferences.task_of_segment[unclear], preferences.tasks))
    if preferences.subjects:
        table.insert(0, "subject", _named(judged.subject, preferences.subjects))
    if judged.tie.any():
        table["tie"] = judged.tie.astype(int)
    if (judged.count > 1).any():
        table["count"] = judged.count
    return table.assign(**preferences.columns)


def layout_table(mdp: MDP | Tasks) -> pd.DataFrame:
    if (spots := Tasks.of(mdp).layout) is None:
        raise InputError("the world has no layout")
    table = pd.DataFrame(spots.values.astype(int if spots.columns == GRID else float), columns=list(spots.columns))
    table.insert(0, "state", _named(spots.state, spots.states))
    if spots.tasks:
        table.insert(0, "task", _named(spots.task, spots.tasks))
    return table


def rewards_table(mdp: MDP, reward: Reward) -> pd.DataFrame:
    """A row for each state, or for each legal pair."""
    values = np.asarray(mdp.aligned(reward, "reward"), float)
    if values.shape == mdp.legal.shape:
        return history_apart(_pairs(mdp, *np.nonzero(mdp.legal)).assign(reward=values[mdp.legal]), mdp.states)
    if values.shape != (mdp.n_states,):
        raise InputError(f"expected a reward of shape {(mdp.n_states,)} or {mdp.legal.shape}, got {values.shape}")
    return history_apart(pd.DataFrame({"state": list(mdp.states), "reward": values}), mdp.states)


def policy_table(mdp: MDP, policy: Policy) -> pd.DataFrame:
    """A row for each action that the policy may take."""
    table = np.asarray(as_probabilities(mdp, policy))
    *step, state, action = np.nonzero(table)
    rows = _pairs(mdp, state, action).assign(probability=table[table > 0])
    return history_apart(_with_steps(rows, *step), mdp.states)


def values_table(mdp: MDP, solution: Solution) -> pd.DataFrame:
    """`state, value, action`, with no action at a terminal state, and with a horizon `step`."""
    values = np.asarray(solution.values)
    *step, state = np.indices(values.shape).reshape(values.ndim, -1)
    columns = {"state": mdp.states.to_array()[state], "value": values.ravel()}
    action = _named(mdp.action_at(state, np.ravel(solution.policy)), mdp.action_names)
    return history_apart(_with_steps(pd.DataFrame(columns).assign(action=action), *step), mdp.states)


def _with_steps(table: pd.DataFrame, step: Int[np.ndarray, " rows"] | None = None) -> pd.DataFrame:
    return table if step is None else table.assign(step=step)


def _pairs(mdp: MDP, state: Int[np.ndarray, " rows"], action: Int[np.ndarray, " rows"]) -> pd.DataFrame:
    named = _named(mdp.action_at(state, action), mdp.action_names)
    return pd.DataFrame({"state": _named(state, mdp.states), "action": named})


def _in_tasks(tasks: Tasks, *columns: Int[np.ndarray, " rows"]) -> pd.DataFrame:
    labels = {"task": tasks.names, "state": tasks.states, "action": tasks.actions, "next_state": tasks.states}
    table = pd.DataFrame({name: _named(column, labels[name]) for name, column in zip(labels, columns, strict=True)})
    return table if tasks.are_named else table.drop(columns="task")


def _named(positions: Int[ArrayLike, " rows"], labels: Labels) -> pd.Categorical:
    """−1 becomes an empty cell."""
    return pd.Categorical.from_codes(np.asarray(positions), list(labels))


def _guarded(cell: object) -> object:
    return escape(cell) if isinstance(cell, str) else cell
