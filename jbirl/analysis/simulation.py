"""A run's study made again under one of its draws: data whose truth is known, for checks of parameter recovery."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jbirl.analysis.batches import Draws
from jbirl.analysis.judgements import JudgementForecast
from jbirl.analysis.kinds import EvidenceForecast
from jbirl.analysis.players import Menu, Players
from jbirl.analysis.playing import Observed, play
from jbirl.analysis.variants import draws_of_rows
from jbirl.core.errors import InputError
from jbirl.core.labels import counted
from jbirl.core.sparse import find, rank_in_group
from jbirl.core.tracing import key_words
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Judged, Preferences
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.mdp.glued import Glued
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Places
from jbirl.model.evidence.own import Evidence
from jbirl.posterior import Posterior
from jbirl.problem import Problem

if TYPE_CHECKING:
    import pandas as pd

# Episodes may have gaps. With more than this share of impossible steps, the rows are separate decisions.
MAX_GAPS = 0.1
JUDGED_DRAWS, JUDGING_WORK = (32, 1024), 2**25


class SimulatedStudy(NamedTuple):
    """`problem.with_demos(study.demos, study.preferences, study.evidence)` is the same model with these data."""

    demos: Demonstrations | TaskDemonstrations | None
    preferences: Preferences | None
    truth: pd.DataFrame
    """The draw, as `parameter, value`, after `subject` if parameters differ by subject."""
    notes: list[str]
    """Sentences on how the data were made."""
    evidence: tuple[Evidence, ...] = ()
    """Any of your own, with new responses."""


def simulate_study(key: PRNGKeyArray, posterior: Posterior) -> SimulatedStudy:
    """The run's evidence made again under one random draw, each subject's under its own parameters.

    Episodes are played as by `replay`. Where decisions form no episodes, each is made again at its observed state.
    Each observed pair of segments is judged again.
    """
    posterior.require_converged()
    problem, generator = posterior.require_problem(), np.random.default_rng(key_words(key))
    theta = posterior.flat_draws[generator.integers(len(posterior.flat_draws))].astype(float)
    players, notes = Players.of(problem, theta[None]), list[str]()
    demos: Any = None
    # For each type, the model and θ under which its members judge, and the members.
    groups: list[tuple[Problem, np.ndarray, Any]] = [(problem, theta, problem.subjects)]
    if players.variants is not None and (mixture := problem.mixture) is not None:
        notes.append(
            f"Each {'episode' if mixture.by == 'decision' else mixture.by} drew its type afresh, by the shares."
        )
        if mixture.by == "subject":
            subjects = np.arange(len(problem.subjects))
            types = players.variants.drawn_types(generator, subjects, 0 * subjects)
            players = dataclasses.replace(players, variants=dataclasses.replace(players.variants, subject_types=types))
            by_type = mixture.chances.by_type(theta[:, None])[..., 0].T
            groups = [(problem.pooled, own, problem.subjects.to_array()[types == k]) for k, own in enumerate(by_type)]
    if not problem.demos.n_decisions and problem.preferences is None and not problem.evidence:
        raise InputError("this run has no demonstrations or preferences, so there is no study to simulate")
    if problem.demos.n_decisions:
        if has_episodes(players.problem):
            demos = _played_again(generator, players, notes)
        else:
            demos = chosen_again(generator, players)
            notes.append("The decisions form no episodes, so each was made again at the state where it was observed.")
        demos = demos.on(Glued.itself(problem.mdp)) if isinstance(problem.mdp, MDP) else demos
    preferences = None
    if problem.preferences is not None:
        judges = np.array([*problem.preferences.subjects, ""], object)[problem.preferences.judged.subject]
        chances = _of_each(judges, [(who, chances_of_better(model, own[None])) for model, own, who in groups])
        preferences = _judged_again(generator, problem.preferences, chances)
        ties = ", with no ties, which the model does not predict" * bool(problem.preferences.judged.tie.any())
        notes.append(f"Each observed pair of segments was judged again{ties}.")
    evidence = tuple(_drawn_again(generator, one, groups) for one in problem.evidence)
    notes += (f"Each row of {one.name} was drawn again." for one in evidence)
    return SimulatedStudy(demos, preferences, _truth(posterior, theta), notes, evidence)


def _drawn_again(generator: np.random.Generator, evidence: Evidence, groups: list[Any]) -> Evidence:
    made = [
        (who, EvidenceForecast(model, evidence, own[None]).drawn(generator, evidence)) for model, own, who in groups
    ]
    table = made[0][1].table
    columns = {name: _of_each(table.get("subject"), [(who, one.table[name]) for who, one in made]) for name in table}
    return made[0][1].among(np.arange(len(made[0][1])), **columns)


def _of_each(subject: Any, by_group: list[tuple[Any, np.ndarray]]) -> np.ndarray:
    """Each row's value under the group that its `subject` is in."""
    values = by_group[0][1]
    for members, own in by_group[1:]:
        values = np.where(np.isin(subject, members), own, values)
    return values


def has_episodes(problem: Problem) -> bool:
    """Whether the decisions are paths through the world, and not counts or a list of separate ones."""
    tasks, table = problem.mdp, problem.demos.table
    if table.count is not None or not len(table):
        return False
    rows, (task, state, action, next_state) = np.argsort(table.episode, kind="stable"), table.moves
    goes_on = np.diff(table.episode[rows]) == 0
    row, following, size = rows[:-1][goes_on], state[rows[1:][goes_on]], np.int64(tasks.n_states)
    moves = tasks.outcomes.pair * size + tasks.outcomes.next_state
    is_possible = find(moves, tasks.pair_of(task[row], state[row], action[row]) * size + following) >= 0
    follows = np.where(next_state[row] == UNSEEN, is_possible, next_state[row] == following)
    return (
        "repeat" in problem.space or not problem.expert.is_stationary or bool((~follows).sum() <= MAX_GAPS * len(row))
    )


def chosen_again(generator: np.random.Generator, players: Players, draw: int = 0) -> TaskDemonstrations:
    """Each decision made again at its state. It shows its action, and where that led, if the observed one did."""
    demos, tasks = players.problem.demos, players.problem.mdp
    seen, (task, state, action, next_state) = demos.table, demos.table.moves
    episode, count, rows = seen.episode, seen.weights, np.arange(len(task))
    draws = np.full(len(rows), draw) if players.variants is None else draws_of_rows(generator, players.variants, draw)
    if seen.count is not None:
        # A state's counted rows become one, so that each of its actions has one row again.
        alike = np.unique(episode * np.int64(draws.max() + 1) + draws, return_inverse=True)[1]
        key = (alike * np.int64(tasks.n_states) + state) * 4 + 2 * (action == UNSEEN) + (next_state == UNSEEN)
        _, rows, which = np.unique(key, return_index=True, return_inverse=True)
        count = np.bincount(which, count).astype(np.int64)
    time, parts = 0 * task if seen.time is None else seen.time, []
    for part, lane, plans in players.plans(players.lane(draws[rows], seen.subject[rows]), task[rows]):
        row = rows[part]
        menu = plans.choices(lane, Places(task[row], state[row]), time[row], 0 * row + UNSEEN)
        place, pair, taken = _shared_out(generator, menu, count[part])
        row, chosen, shown = row[place], tasks.pairs.action[pair], next_state[row[place]] != UNSEEN
        parts.append(np.stack([row, chosen, 0 * row + UNSEEN, taken])[:, ~shown])
        move, reached, made = _shared_out(generator, plans.moves(lane[place[shown]], pair[shown]), taken[shown])
        parts.append(np.stack([row[shown][move], chosen[shown][move], reached, made]))
    table = np.concatenate(parts, axis=1)
    row, chosen, reached, made = table[:, np.argsort(table[0], kind="stable")]
    chosen = np.where(action[row] == UNSEEN, UNSEEN, chosen)
    return _with_rows(demos, row, chosen, reached, None if seen.count is None else made)


def chances_of_better(problem: Problem, draws: Draws) -> Float[np.ndarray, " judgements"]:
    """The mean probability, over as many of the draws as is quick, that each judgement goes to its `better` segment."""
    assert problem.preferences is not None
    judged = problem.preferences.judged
    strict = problem.preferences.with_judged(judged._replace(tie=np.zeros_like(judged.tie)))
    forecast = JudgementForecast(problem, strict, draws).thinned(*JUDGED_DRAWS, JUDGING_WORK)
    return np.exp(forecast.log_means()[forecast.observation])


def _judged_again(generator: np.random.Generator, preferences: Preferences, chances: np.ndarray) -> Preferences:
    old = preferences.judged
    upheld = old._replace(tie=np.zeros_like(old.tie), count=generator.binomial(old.count, chances.clip(0, 1)))
    overturned = upheld._replace(better=old.worse, worse=old.better, count=old.count - upheld.count)
    new = Judged(*(np.column_stack(columns).ravel() for columns in zip(upheld, overturned, strict=True)))
    return preferences.take(np.arange(len(old.count)).repeat(2)).with_judged(new).take(new.count > 0)


def _shared_out(generator: np.random.Generator, menu: Menu, count: Positions) -> tuple[Positions, ...]:
    """Multinomial draws of each place's `count`: the place, option and number of those that were drawn at all."""
    place, option, shares = menu
    rank, drawn, left, mass = rank_in_group(place), np.zeros(len(place), np.int64), count.copy(), np.ones(len(count))
    is_last = np.diff(place, append=-1) != 0
    for now in np.split(np.argsort(rank, kind="stable"), np.cumsum(np.bincount(rank))[:-1]):
        chance = np.where(is_last[now], 1, shares[now] / np.maximum(mass[place[now]], np.finfo(float).tiny))
        drawn[now] = generator.binomial(left[place[now]], chance.clip(0, 1))
        left[place[now]] -= drawn[now]
        mass[place[now]] -= shares[now]
    return place[drawn > 0], option[drawn > 0], drawn[drawn > 0]


def _played_again(generator: np.random.Generator, players: Players, notes: list[str]) -> TaskDemonstrations:
    demos, tasks, observed = players.problem.demos, players.problem.mdp, Observed.of(players.problem.demos)
    played = play(generator, players, observed.starts, demos.subjects and demos.subjects.labels)
    notes.append("Each observed episode was played again from its start.")
    for name in () if players.problem.expert.is_stationary else players.problem.expert.outcomes:
        notes.append(f"Each {name!r} was drawn from those that followed the same move at about the same trial.")
    if observed.limit and observed.has_ended.any() and not tasks.horizon:
        notes.append(f"As in the data, none has more than {counted(observed.limit, 'decision')}.")
    rows, action, new = np.arange(played.n_decisions), played.table.action, Observed.of(played)
    if not demos.has_all_actions:
        # Among the actions that their moves do not give away.
        blind = np.where(demos.table.next_state == UNSEEN, demos.table.action, UNSEEN)
        could_hide = _with_rows(demos, np.arange(len(blind)), blind, demos.table.next_state).table.action
        share = np.sum(demos.table.action == UNSEEN) / np.sum(could_hide == UNSEEN)
        action = np.where(generator.random(len(rows)) < share, UNSEEN, action)
        notes.append("Actions are left out as often as in the data.")
    if tasks.by_goal and (is_lost := tasks.states.to_array()[new.end] != tasks.names.to_array()[new.starts.task]).any():
        if is_lost.all():
            raise InputError("under this draw no episode reaches its goal, and each one's goal is where it ends")
        rows = rows[~np.repeat(is_lost, new.length)]
        notes.append(f"Those that missed their goal ({is_lost.sum():,}) are left out, since a goal is where one ends.")
    elif not (observed.limit or tasks.horizon) and (is_cut := observed.has_ended & ~new.has_ended).any():
        notes.append(f"Some that ended in the data ({is_cut.sum():,}) did not end here, and were cut off.")
    played = played.with_table(played.table.replace(first_step=demos.first_step))
    return _with_rows(played, rows, action[rows], played.table.next_state[rows])


def _with_rows(
    demos: TaskDemonstrations, rows: Positions, action: Positions, next_state: Positions, count: Positions | None = None
) -> TaskDemonstrations:
    """These rows' subjects, tasks, episodes, times and states, with other outcomes."""
    outcomes = {"action": action.astype(np.int32), "next_state": next_state.astype(np.int32)}
    return demos.with_table(demos.table.take(rows).replace(**outcomes, count=count))


def _truth(posterior: Posterior, theta: np.ndarray) -> pd.DataFrame:
    import pandas as pd

    subjects, varying, shared = (
        posterior.sections.subjects,
        posterior.sections.varying,
        posterior.part("subjects").start,
    )
    table = pd.DataFrame({"parameter": [*posterior.parameters[:shared], *varying * len(subjects)], "value": theta})
    if subjects:
        table.insert(0, "subject", [""] * shared + [name for name in subjects for _ in varying])
    return table
