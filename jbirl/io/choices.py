"""Single choices, with a row for each alternative on offer. A state is a situation, and every action ends it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.sparse import find
from jbirl.core.wording import either, option
from jbirl.data.decisions import ranks, whole_counts
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.episodes import END
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Renamed
from jbirl.io.features import picked, require_finite, using
from jbirl.io.kept import Keep, Kinds, keeping, kept_column, kinds_of, listed
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import Schema
from jbirl.io.skips import Skips
from jbirl.io.tables import EMPTY, Table, refuse_any
from jbirl.mdp.glued import Glued
from jbirl.mdp.mdp import MDP
from jbirl.mdp.states import described, facts_of
from jbirl.mdp.task_table import SHARED, Positions
from jbirl.mdp.tasks import Pairs, Tasks
from jbirl.model.rewards import Features

CHOICES = Schema("choices", ("situation", "action", "chosen"), ("subject",), open_ended=True, texts=("situation",))


class ChoiceData(NamedTuple):
    mdp: MDP
    demos: Demonstrations
    features: Features


def read_choices(
    source: Source,
    *,
    use: str | Iterable[str] | None = None,
    constants: bool | Iterable[str] = False,
    keep: Keep = (),
    columns: Renamed = None,
    skip_invalid: bool = False,
) -> ChoiceData:
    """The world, decisions and features of `situation, action, chosen`, optionally `subject`, and a column a feature.

    A row is an alternative on offer, and `chosen` counts how often it was taken. Each situation is an episode, known
    by its subject too. `use` picks among the features. `constants` adds one named after each action but the first, or
    after those that it lists and that have no column. `keep` names conditions, as for `read_demonstrations`, and they
    are no features. With `skip_invalid`, a situation that has a faulty row is left out.
    """
    use, kept, skips = listed(use), kinds_of(keep), Skips(skip_invalid)
    for name in set(use) & kept.keys():
        raise InputError(f"the column {name!r} cannot be both a feature and a condition; give one a copy of it")
    schema = using(keeping(CHOICES, kept), use)
    with explaining_clashes(source, schema, limits.MAX_PAIRS, columns) as renamed:
        whole = read_table(source, schema, limits.MAX_PAIRS, renamed, on_fault=skips.take)
        keys = _Keys.of(whole)

        def attempt() -> ChoiceData:
            is_spoilt = np.isin(keys.episode, keys.episode[skips.has(whole.rows)])
            skips.take(whole.origin.fault(is_spoilt, "another row of its situation is invalid"))
            skips.require_some(~is_spoilt)
            table = whole.among(~is_spoilt) if skips.faults else whole
            return _choices_of(table, _Keys.of(table) if skips.faults else keys, use, constants, kept)

        data = skips.until_sound(attempt)
    return data._replace(demos=dataclasses.replace(data.demos, skipped=skips.report(whole))) if skip_invalid else data


def choices_table(demos: Demonstrations, features: Features) -> pd.DataFrame:
    """The table that `read_choices` takes, of decisions in a world that it gave. Constants are columns here."""
    mdp, table = demos.mdp, demos.table
    if not (isinstance(mdp, MDP) and mdp.is_of_choices):
        raise InputError("these decisions are not in a world of single choices")
    first = np.unique(table.episode, return_index=True)[1]
    episode, column = np.nonzero(mdp.legal[table.state[first]])
    state, chosen = table.state[first][episode], np.zeros((len(first), mdp.n_actions), int)
    np.add.at(chosen, (ranks(table.episode), demos.steps.action), table.weights)
    rows = {} if table.subjects is None else {"subject": table.subject_labels.to_array()[table.subject[first]][episode]}
    rows |= {"situation": facts_of(mdp.states)["situation"][state]}
    rows |= {"action": mdp.action_names.to_array()[mdp.action_at(state, column)], "chosen": chosen[episode, column]}
    rows |= dict(zip(features.names, features.values[state, column].T, strict=True))
    return pd.DataFrame(rows | {name: values[first][episode] for name, values in table.columns.items()})


class _Keys(NamedTuple):
    """Each row's positions among the labels. Episodes are numbered by subject, and then by situation."""

    situations: Labels
    situation: Positions
    subjects: Labels | None
    subject: Any
    episode: Positions

    @staticmethod
    def of(table: Table) -> _Keys:
        if not len(table.rows):
            raise table.origin.error("there are no choices")
        situations, (situation,) = table.define("situation")
        table.refuse(situation == situations.positions.get(END, EMPTY), f"{END!r} cannot name a situation")
        subjects, (subject,) = table.define("subject") if "subject" in table else (None, [0 * situation])
        return _Keys(situations, situation, subjects, subject, ranks(subject * np.int64(len(situations)) + situation))


def _choices_of(table: Table, keys: _Keys, use: list[str], constants: bool | Iterable[str], kept: Kinds) -> ChoiceData:
    episode, (actions, (action,)) = keys.episode, table.define("action")
    table.refuse_lookalikes("action", actions, (action,), episode)

    def situation(row: int) -> str:
        whose = f" of subject {table.label('subject', row)!r}" if "subject" in table else ""
        return f"situation {table.label('situation', row)!r}{whose}"

    advice = "" if "subject" in table else "; if these are different people's, name them in a column 'subject'"
    table.refuse_repeats(
        episode * len(actions) + action,
        lambda row: f"action {actions[action[row]]!r} is listed twice in {situation(row)}{advice}",
    )
    table.refuse(np.isnan(table.numbers["chosen"]), "'chosen' is missing; write 0 for an alternative that was not")
    chosen = whole_counts(table.numbers["chosen"], table.origin)
    totals = np.bincount(episode, chosen)
    table.refuse(totals[episode] == 0, lambda row: f"nothing is chosen in {situation(row)}")
    features = _features(table, actions, action, use, constants)
    values, first = np.column_stack([*features.values()]), np.unique(episode, return_index=True)[1]
    if constant := [*Labels(features).to_array()[(values == values[first][episode]).all(axis=0)]]:
        table.origin.warn(
            f"{', '.join(map(repr, constant))}: the same for all the alternatives of each situation, so choices say "
            f"nothing of its weight. Leave it out with {either('use=', '--use')}, or multiply it by another feature"
        )

    states, state = _situations(keys, first, action, values)
    rows = np.flatnonzero(np.isin(episode, episode[np.unique(state, return_index=True)[1]]))
    pairs, ends = Pairs(0 * rows + SHARED, state[rows], action[rows]), 0 * rows + len(states) - 1
    world = Tasks.from_rows(Labels(), states, actions, pairs, ends, np.ones(len(rows)), 1, table.origin.among(rows))
    mdp = Glued.alone(world, 0).mdp
    column, dense = mdp.column_of(state, action), np.zeros((*mdp.legal.shape, len(features)))
    dense[state, column] = values

    taken = np.flatnonzero(chosen)
    facts: dict[str, Any] = {} if keys.subjects is None else {"subject": keys.subject[taken], "subjects": keys.subjects}
    facts |= {"count": chosen[taken] if totals.max() > 1 else None, "origin": table.origin.among(taken)}
    facts |= {"episode_label": table.labels["situation"].codes[taken]}
    facts |= {"episode_labels": Labels(map(str, table.labels["situation"].texts))}
    facts["columns"] = {name: _condition(table, name, kind, episode, first)[taken] for name, kind in kept.items()}
    demos = Demonstrations.from_positions(mdp, state[taken], column[taken], episode=episode[taken], **facts)
    return ChoiceData(mdp, demos, Features(dense, features))


def _features(
    table: Table, actions: Labels, action: Positions, use: list[str], constants: bool | Iterable[str]
) -> dict[str, np.ndarray]:
    own = {name: values for name, values in table.numbers.items() if name != "chosen"}
    require_finite(table, own)
    named = list(actions[1:] if constants is True else constants or ())
    # A table that has its constants already, as a simulated one does, gets no more.
    written = [name for name in own if name in actions and (own[name] == (action == actions.find(name))).all()]
    named = written if constants is True and len(written) >= len(named) else named
    for name in (own.keys() & named).difference(written) if constants is True else ():
        raise table.origin.error(f"{option('constants')} would add the feature {name!r}, which is a column already")
    if constants is True and use and set(use).isdisjoint(named):
        use = [*use, *named]
    named = [name for name in named if name not in own and (name in use or not use)]
    limits.require_within(len(action) * (len(own) + len(named)), limits.MAX_PARQUET_CELLS, "values", table.name)
    return picked(table, own | {name: 1.0 * (action == actions.find(name)) for name in named}, use)


def _situations(keys: _Keys, first: Positions, action: Positions, values: np.ndarray) -> tuple[Labels, Positions]:
    """The states, and each row's. Subjects share them only if those with one label are all alike."""
    labels, state, subjects, subject, episode = keys
    facts = {"situation": labels.to_array()}
    if subjects is not None and len(first) > len(labels) and not _are_alike(state, episode, action, values):
        facts = {"subject": subjects.to_array()[subject[first]], "situation": labels.to_array()[state[first]]}
        labels, state = Labels.of(facts["subject"] + ":" + facts["situation"], len(first), "situation"), episode
    return described([*labels, END], {name: np.append(one, "") for name, one in facts.items()}), state


def _are_alike(situation: Positions, episode: Positions, action: Positions, values: np.ndarray) -> bool:
    key = situation * np.int64(action.max() + 1) + action
    keys, example = np.unique(key, return_index=True)
    offers_all = np.bincount(episode)[episode] == np.bincount(situation[example])[situation]
    return bool(offers_all.all() and (values == values[example[find(keys, key)]]).all())


def _condition(table: Table, name: str, kind: Any, episode: Positions, first: Positions) -> np.ndarray:
    values = kept_column(table, name, kind, np.ones(len(episode), bool), refuse_any)
    codes = pd.factorize(values)[0]
    table.refuse(codes != codes[first][episode], f"the {name} differs within a situation, so it is no condition")
    return values
