"""A file of the links or the alternatives that change, as the rows of transitions and of features that then do."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from jbirl.core import limits
from jbirl.core.labels import Labels
from jbirl.data.episodes import END
from jbirl.io.columns import Columns
from jbirl.io.links import TURNS, turn_features, turns_between
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import Schema
from jbirl.io.tables import EMPTY, Table
from jbirl.mdp.states import facts_of
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.problem import Problem

LINK_CHANGES = Schema("changes", ("link",), ("from", "to", "closed"), open_ended=True, texts=("link", "from", "to"))
CHOICE_CHANGES = Schema(
    "changes", ("action",), ("subject", "situation", "closed", "chosen"), open_ended=True, texts=("situation",)
)
ANY_CHANGES = Schema("changes", (), ("state", "next_state", "link", "action"), texts=("link",))


class LongChanges(NamedTuple):
    """A key that is left out matches every row, and an empty feature keeps its value. None where nothing changes."""

    transitions: pd.DataFrame | None
    features: pd.DataFrame | None


def as_long_changes(source: Source, problem: Problem, columns: Columns) -> LongChanges | None:
    """None for a file that is in the long form already. The `problem` is in tasks."""
    with warnings.catch_warnings(action="ignore"):
        keys = read_table(source, ANY_CHANGES, limits.MAX_TRANSITIONS, columns)
    is_of_choices = "situation" in facts_of(problem.mdp.states)
    if "state" in keys or "next_state" in keys or not ("link" in keys or is_of_choices):
        return None
    table = read_table(source, CHOICE_CHANGES if is_of_choices else LINK_CHANGES, limits.MAX_TRANSITIONS, columns)
    closed = np.nan_to_num(table.numbers.get("closed", 0.0 * table.rows))
    table.refuse(~np.isin(closed, (0, 1)), "closed must be 0 or 1")
    fitted = problem.reward if isinstance(problem.reward, TaskTable) else None
    names = Labels() if fitted is None else fitted.columns
    given = {name: values for name, values in table.numbers.items() if name not in ("closed", "chosen")}
    for name in (name for name in given if name not in names):
        cause = names.unknown(name, "feature") if names else f"the run has no features, so {name!r} cannot change"
        raise table.origin.error(cause)
    values = pd.DataFrame(given, range(len(table.rows)), [*names], float)
    table.refuse(np.isinf(values).any(axis=1).to_numpy(), "a feature must be a finite number")
    moves, features = (_of_choices if is_of_choices else _of_links)(table, closed == 1, values, problem.mdp, fitted)
    features = features[features[[*names]].notna().any(axis=1)]
    if not (len(moves) or len(features)):
        raise table.origin.error("no row closes anything, or gives a feature a value")
    return LongChanges(moves if len(moves) else None, features if len(features) else None)


def _of_links(
    table: Table, is_closed: np.ndarray, values: pd.DataFrame, tasks: Tasks, fitted: TaskTable | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    labels, (label,) = table.define("link")
    table.refuse_repeats(label, lambda row: f"link {labels[label[row]]!r} is listed twice")
    state, is_new = table.find("link", tasks.states)
    link = np.where(is_new, labels.to_array()[label], tasks.states.to_array()[state])
    may_be_added = "from" in facts_of(tasks.states) and "from" in table and "to" in table
    advice = "; a new one needs its 'from' and 'to'" if "from" in facts_of(tasks.states) else ""
    is_unknown = is_new & (is_closed | (not may_be_added))
    table.refuse(is_unknown, lambda row: tasks.states.unknown(link[row], "link") + advice)
    closing = pd.DataFrame({"next_state": link[is_closed], "closed": 1})
    changed = values.assign(next_state=link)[~(is_new | is_closed)]
    if not may_be_added:
        return closing, changed

    links = _with_new_links(table, state, is_new, facts_of(tasks.states))
    if set(TURNS[1:]).intersection(values) and "from_x" in links:
        is_nowhere = np.zeros(len(link), bool)
        is_nowhere[is_new] = np.isnan(links["from_x"] + links["to_x"])[tasks.n_states :]
        table.refuse(is_nowhere, "this link has a new node, whose place is not known, and so neither are its turns")
    present, entered = turns_between(links, table.name)
    is_open = ~np.isin(entered, state[is_closed])
    is_added = is_open & (np.maximum(present, entered) >= tasks.n_states)
    present, entered, names = present[is_added], entered[is_added], np.append(tasks.states.to_array(), link[is_new])
    position = np.where(is_new, tasks.n_states + np.cumsum(is_new) - 1, state)
    table.refuse(is_new & ~np.isin(position, np.append(present, entered)), "this new link meets no other")
    added = pd.DataFrame({"state": names[present], "next_state": names[entered]})
    if fitted is None:
        return pd.concat([closing, added.assign(probability=1)]), changed

    # A link's attributes are the features of any move that enters it.
    assert fitted.action is not None
    attributes = pd.DataFrame(
        fitted.values, [tasks.states.find(tasks.actions[one]) for one in fitted.action], [*values]
    )
    attributes = values.set_axis(position).combine_first(attributes.groupby(level=0).first())
    turns = {name: flags for name, flags in turn_features(links, present, entered).items() if name in values}
    features = attributes.reindex(entered).reset_index(drop=True).assign(**turns)
    for row, column in np.argwhere(features.isna())[:1]:
        at = np.flatnonzero(position == entered[row])
        cause = f"link {names[entered[row]]!r} could not be entered before, so give its {features.columns[column]!r}"
        raise table.origin.error(cause, at[0] if len(at) else None)
    return pd.concat([closing, added.assign(probability=1)]), pd.concat([changed, added.join(features)])


def _with_new_links(
    table: Table, state: np.ndarray, is_new: np.ndarray, links: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The facts of the fitted links, and then those of the new ones."""
    labels, first = np.unique(np.append(links["from"], links["to"]), return_index=True)
    nodes, more = Labels(labels), {}
    for end in ("from", "to"):
        texts, codes = table.labels[end]
        node, is_unknown = table.find(end, nodes)
        label = np.where(is_unknown, np.array(texts, object)[codes], labels[node])
        table.refuse(is_new & (codes == EMPTY), f"a new link needs its {end!r}")
        is_moved = ~is_new & (codes != EMPTY) & (label != links[end][state])
        table.refuse(is_moved, f"the link's {end!r} is not what it was; close it, and add one under a new name")
        more[end] = label[is_new]
        for axis in ("x", "y") if "from_x" in links else ():
            known = np.append(links[f"from_{axis}"], links[f"to_{axis}"])[first]
            more[f"{end}_{axis}"] = np.where(is_unknown, np.nan, known[node])[is_new]
    return {name: np.append(values, more[name]) for name, values in links.items()}


def _of_choices(
    table: Table, is_closed: np.ndarray, values: pd.DataFrame, tasks: Tasks, fitted: TaskTable | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row without a situation is for every one. There it adds an alternative only if that is on offer nowhere."""
    labels, (label,) = table.define("action")
    action, is_new = table.find("action", tasks.actions)
    name = np.where(is_new, labels.to_array()[label], tasks.actions.to_array()[action])
    table.refuse(is_new & is_closed, lambda row: tasks.actions.unknown(name[row], "action"))
    row, state = _situations_of(table, tasks)
    is_offered = tasks.pair_of(0 * state, state, action[row]) >= 0
    is_named = np.zeros(len(name), bool) if "situation" not in table else table.labels["situation"].codes != EMPTY
    is_added = ~is_offered & ~is_closed[row] & (is_new | is_named)[row]
    table.refuse(np.bincount(row, is_offered | is_added, len(name)) == 0, "this alternative is not on offer there")

    rows = values.iloc[row].reset_index(drop=True)
    for constant in set(values).intersection(tasks.actions).difference(table.numbers):
        rows[constant] = np.where(is_added, name[row] == constant, np.nan)
    is_lacking = np.bincount(row, is_added & rows.isna().any(axis=1), len(name)) > 0
    table.refuse(is_lacking, f"this alternative is new there, so it needs every feature: {', '.join(values)}")
    keys = pd.DataFrame({"state": tasks.states.to_array()[state], "action": name[row]})
    is_again = np.bincount(row, keys.duplicated(), len(name)) > 0
    table.refuse(is_again, "an earlier row changes this alternative in the same situation")
    moves = keys[is_offered & is_closed[row]].assign(closed=1), keys[is_added].assign(next_state=END, probability=1)
    return pd.concat(moves), keys.join(rows)[(is_offered | is_added) & ~is_closed[row]]


def _situations_of(table: Table, tasks: Tasks) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a row and a state that it is for."""
    facts = facts_of(tasks.states)
    if "subject" in table and "subject" not in facts:
        raise table.origin.error("the run's situations are not known by their subjects, so leave out that column")
    states = pd.DataFrame({"state": np.flatnonzero(facts["situation"] != "")})
    rows = pd.DataFrame({"row": np.arange(len(table.rows)), "all": 0})
    for key in filter(table.__contains__, ("subject", "situation")):
        states[key], labels = pd.factorize(facts[key][states["state"]])
        rows[key] = table.positions(key, Labels(labels), allow_empty=True)
    limits.require_within(
        len(states) * int((rows.iloc[:, 2:] == EMPTY).all(axis=1).sum()), limits.MAX_PAIRS, "changes", table.name
    )
    parts = []
    for _, alike in rows.groupby([rows[key] == EMPTY for key in rows.columns[1:]]):
        parts.append(alike.loc[:, (alike != EMPTY).all()].merge(states.assign(all=0))[["row", "state"]])
    found = pd.concat(parts).sort_values("row", kind="stable")
    table.refuse(~np.isin(rows["row"], found["row"]), "this subject has no such situation")
    return found["row"].to_numpy(), found["state"].to_numpy()
