"""Which row of one run's data is which of another's. Labels decide, and not the order of worlds or of files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.analysis.tasks import Decisions
from jbirl.analysis.units import Rows
from jbirl.core.errors import InputError
from jbirl.core.labels import counted
from jbirl.core.sparse import rank_in_group
from jbirl.core.wording import option
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.data.tallies import Indices
from jbirl.mdp.tasks import Tasks
from jbirl.model.evidence.own import Evidence


class Observed(NamedTuple):
    """A run's rows of decisions, then of judgements, and then of any other evidence."""

    rows: Rows
    words: list[str]
    what: Indices
    """Positions in `words`."""
    step: Indices
    """−1 without a horizon."""

    @staticmethod
    def of(decisions: Decisions, shared: Sequence[str]) -> Observed:
        """Rows of the user's own evidence are known by their `shared` columns, which all the runs read."""
        rows, (words, what), times = decisions.rows, _decided(decisions), decisions.table.time
        step = np.full(len(what), -1) if times is None or decisions.pooled.mdp.horizon is None else times
        preferences = decisions.pooled.preferences
        others = [] if preferences is None else [(Rows.of_judgements(preferences), _judged(preferences))]
        others += ((Rows.of_evidence(one), _rows_in_words(one, shared)) for one in decisions.pooled.evidence)
        for later, more in others:
            what, step = np.append(what, len(words) + np.arange(len(more))), np.append(step, np.full(len(more), -1))
            rows, words = rows.joined(later), words + more
        return Observed(rows, words, what, step)

    @property
    def is_timed(self) -> bool:
        return bool((self.step >= 0).any())

    def describe(self, row: int, *, step: bool = True, subject: bool = True) -> str:
        words = self.words[self.what[row]] + f" (step {self.step[row]})" * bool(step and self.step[row] >= 0)
        who = self.rows.subject[row]
        return f"{words} by subject {self.rows.subjects[who]!r}" if subject and who >= 0 else words


class Matching(NamedTuple):
    """`counts` of what these rows of the first run stand for are of those rows of the other."""

    first: Indices
    other: Indices
    counts: Indices

    @staticmethod
    def of(first: Observed, other: Observed, names: tuple[str, str]) -> Matching:
        """Refuses different observations. Subjects and steps count where both runs have them."""
        both, split = (first, other), [len(first.what)]
        by_step = first.is_timed and other.is_timed
        by_subject = first.rows.are_by_subject and other.rows.are_by_subject
        by_subject &= set(first.rows.subjects) == set(other.rows.subjects)
        numbers: dict[str, int] = {}
        what = [np.array([numbers.setdefault(x, len(numbers)) for x in one.words], int)[one.what] for one in both]
        keys = np.concatenate(what)
        if by_step:
            keys = _combined(keys, np.append(first.step, other.step))
        if by_subject:
            renamed = np.array(list(map(first.rows.subjects.find, other.rows.subjects)))
            keys = _combined(keys, np.append(first.rows.subject, renamed[other.rows.subject]))
        own = np.split(keys, split)
        totals = [
            np.bincount(key, one.rows.counts, keys.max(initial=0) + 1) for key, one in zip(own, both, strict=True)
        ]
        for key in np.flatnonzero(totals[0] != totals[1]):
            side = int(totals[0][key] == 0)
            found = both[side].describe(int(np.argmax(own[side] == key)), step=by_step, subject=by_subject)
            raise InputError(
                f"runs {names[0]!r} and {names[1]!r} were fitted to different observations: {found} "
                f"has the count {totals[0][key]:,.0f} in the first and {totals[1][key]:,.0f} in the second"
            )

        # Among like observations, those of like episodes line up. A habit tells them apart, and so do the units.
        orders = [np.lexsort((*_episode_keys(one.rows, x), key)) for one, x, key in zip(both, what, own, strict=True)]
        ends = [np.cumsum(one.rows.counts[order]) for one, order in zip(both, orders, strict=True)]
        cuts = np.union1d(*ends)
        here, there = (order[np.searchsorted(end, cuts)] for order, end in zip(orders, ends, strict=True))
        return Matching(here, there, np.diff(cuts, prepend=0))

    def moved(self, terms: Float[np.ndarray, " other"]) -> Float[np.ndarray, " first"]:
        """From a number for each of the other run's rows, the mean for each of the first's."""
        return np.bincount(self.first, self.counts * terms[self.other]) / np.bincount(self.first, self.counts)


def require_same_offers(runs: Sequence[Decisions], names: Sequence[str]) -> None:
    """A run that rules an action out predicts the others better for that alone, whatever its reward."""
    first = _offers(runs[0])
    for run, name in zip(runs[1:], names[1:], strict=True):
        other = _offers(run)
        if differing := [place for place, actions in other.items() if actions != first.get(place, actions)]:
            place = differing[0]
            action = min(other[place] ^ first[place])
            has, lacks = (names[0], name) if action in first[place] else (name, names[0])
            raise InputError(
                f"runs {names[0]!r} and {name!r} offer different actions at {counted(len(differing), 'state')} with "
                f"decisions: at {place}, action {action!r} is on offer in {has!r} and not in {lacks!r}, which would "
                "gain from that alone. Fit both in one world, or a log alone with "
                f"{option('offered', 'all')} if every action was on offer"
            )


def _offers(decisions: Decisions) -> dict[str, set[str]]:
    """The legal actions at each state with a decision."""
    tasks, steps = Tasks.of(decisions.demos.mdp), decisions.table
    task, state = tasks.places(np.unique(tasks.key(steps.task, steps.state)))
    offers, (place, pair) = [set[str]() for _ in state], tasks.options(task, state)
    for at, action in zip(place.tolist(), tasks.pairs.action[pair].tolist(), strict=True):
        offers[at].add(tasks.actions[action])
    return dict(zip(map(tasks.describe_place, task.tolist(), state.tolist()), offers, strict=True))


def _combined(keys: Indices, more: Indices) -> Indices:
    return np.unique(keys * np.int64(more.max() + 2) + more + 1, return_inverse=True)[1]


def _episode_keys(rows: Rows, what: Indices) -> tuple[np.ndarray, ...]:
    """For `lexsort`: each row's episode, and hashes of what that has in its order and in any order."""
    episode = rows.episode + 1
    hashes = np.zeros((2, episode.max(initial=0) + 1), np.uint64)
    np.add.at(hashes[0], episode, _scrambled(_scrambled(what) + rank_in_group(episode).astype(np.uint64)))
    np.add.at(hashes[1], episode, _scrambled(what) * rows.counts.astype(np.uint64))
    return episode, *hashes[:, episode]


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def _decided(decisions: Decisions) -> tuple[list[str], Indices]:
    demos, (task, state, action, next_state) = decisions.demos, decisions.table.moves
    world, names = demos.mdp, demos.mdp.action_names
    outcome = np.where(action == UNSEEN, len(names) + next_state, action)
    keys = (task.astype(np.int64) * world.n_states + state) * (len(names) + world.n_states) + outcome
    _, first, what = np.unique(keys, return_index=True, return_inverse=True)
    outcomes = [*(f"action {name!r}" for name in names), *(f"a move to {name!r}" for name in world.states)]
    tasks = [""] if isinstance(demos, Demonstrations) else [demos.mdp.in_task(at) for at in range(len(demos.mdp))]
    distinct = np.column_stack([outcome[first], state[first], task[first]]).tolist()
    return [f"{outcomes[one]} at state {world.states[at]!r}{tasks[within]}" for one, at, within in distinct], what


def _judged(preferences: Preferences) -> list[str]:
    segments, states, words = preferences.segments, preferences.states, []
    edges = np.searchsorted(segments.segment, np.arange(len(segments.labels) + 1))
    for label, first, end in zip(segments.labels, edges[:-1], edges[1:], strict=True):
        task = f" in task {preferences.tasks[segments.task[first]]!r}" if preferences.tasks else ""
        ends = f"from {states[segments.state[first]]!r} to {states[segments.state[end - 1]]!r}"
        words.append(f"segment {label!r}{task} ({counted(end - first - 1, 'move')} {ends})")
    return [
        "the tie of {} with {}".format(*sorted([words[better], words[worse]]))
        if tie
        else f"the preference for {words[better]} over {words[worse]}"
        for better, worse, tie in zip(*preferences.judged[:3], strict=True)
    ]


def shared_columns(runs: Sequence[Decisions]) -> list[str]:
    own = ({name for one in run.pooled.evidence for name in one.table} for run in runs)
    return sorted(set.intersection(*own) - {"subject", "count"})


def _rows_in_words(evidence: Evidence, names: Sequence[str]) -> list[str]:
    columns = {name: column.tolist() for name, column in evidence.table.items() if name in names}
    return [
        "the row with " + ", ".join(f"{name} {columns[name][row]!r}" for name in sorted(columns))
        for row in range(len(evidence))
    ]
