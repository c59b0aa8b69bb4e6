"""Episodes that the expert plays, in many tasks and under many θ at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from jbirl.analysis.lives import lived_again
from jbirl.analysis.players import Played, Players, Starts, drawn
from jbirl.analysis.variants import Course
from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labelled import aligned
from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import key_words
from jbirl.data.decisions import UNSEEN
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Places
from jbirl.problem import Parameters, Problem

# An episode that ended may go on for this many times the decisions of the longest one.
PATIENCE = 100


class Observed(NamedTuple):
    """The episodes of demonstrations."""

    starts: Starts
    length: Positions
    end: Positions
    """The state that each reached or, where that was not seen, most likely reached."""
    has_ended: Bool[np.ndarray, " episodes"]
    limit: int | None
    """The decisions after which the study cut every episode off, if it seems to have."""

    @staticmethod
    def of(demos: TaskDemonstrations, patience: int = PATIENCE) -> Observed:
        tasks, table = demos.mdp, demos.table
        if table.count is not None:
            raise InputError("counted decisions have no episodes to play again")
        rows, length = np.argsort(table.episode, kind="stable"), np.bincount(table.episode)
        first, last = rows[np.cumsum(length) - length], rows[np.cumsum(length) - 1]
        task, end = demos.task[last], _ends(demos, last)
        has_ended, longest = tasks.is_terminal(task, end), int(length.max(initial=0))
        cut = length[~has_ended]
        limit = longest if len(cut) > 1 and (cut == longest).all() else None
        steps = np.where(has_ended, limit or patience * longest, length)
        time = 0 * first if table.time is None else table.time[first]
        return Observed(
            Starts(table.subject[first], task, table.state[first], time, steps, np.arange(len(first))),
            length,
            end,
            has_ended,
            limit,
        )


def replay(key: PRNGKeyArray, problem: Problem, theta: Parameters, *, times: int = 1) -> TaskDemonstrations:
    """The problem's episodes, each played `times` over at `theta`: by its subject, in its task and from its start.

    One that reached a terminal state is played until it does, and any other for as many decisions as it had. If all
    those others are as long as the longest episode, that is a time limit, and holds for every episode. An agent
    that remembers lives each subject's episodes in order, afresh each time over.
    """
    players = Players.of(problem, np.array(aligned(theta, "theta", ("parameter", problem.parameters)), float)[None])
    demos, starts = players.problem.demos, Observed.of(players.problem.demos).starts
    if not (np.issubdtype(type(times), np.integer) and times >= 1):
        raise InputError(f"times must be a whole number, 1 or more, got {times!r}")
    limits.require_within(times * demos.n_decisions, limits.MAX_DECISIONS, "decisions", "the simulation")
    copies, names = np.tile(np.arange(demos.n_episodes), times), demos.subjects and demos.subjects.labels
    return play(np.random.default_rng(key_words(key)), players, starts.take(copies), names)


def play(generator: np.random.Generator, players: Players, starts: Starts, subjects: Any = None) -> TaskDemonstrations:
    """Under the first of the players' draws. `subjects` are the labels of those in `starts`, if they have any."""
    tasks, agent, total = players.problem.mdp, players.problem.expert, 0
    names = () if agent.is_stationary else (*agent.columns, *agent.outcomes)
    rows, seen = [np.zeros((5, 0), np.int32)], [np.zeros((len(names), 0))]
    for step in decisions(generator, players, starts, 0):
        rows.append(np.array(step[:5], np.int32))
        seen.append(np.reshape([step.columns[name] for name in names], (len(names), len(step.episode))))
        limits.require_within(total := total + len(step.episode), limits.MAX_DECISIONS, "decisions", "the simulation")
    table = np.concatenate(rows, axis=1)
    episode, time, state, action, reached = table[:, (order := np.argsort(table[0], kind="stable"))]
    more = {"subject": starts.subject[episode], "subjects": subjects} if subjects else {}
    more |= {"columns": dict(zip(names, np.concatenate(seen, axis=1)[:, order], strict=True))}
    if agent.reset is not None:
        observed = players.problem.demos.table
        first_rows = np.unique(observed.episode, return_index=True)[1]
        more["columns"][agent.reset] = observed.columns[agent.reset][first_rows[starts.observed[episode]]]
    if players.variants is not None:
        more["columns"] |= players.variants.columns(starts.observed[episode], rank_in_group(episode))
    more |= {"time": time, "first_step": players.problem.demos.first_step} if tasks.horizon else {}
    return TaskDemonstrations.from_positions(
        tasks, starts.task[episode], state, action, next_state=reached, episode=episode, **more
    )


def decisions(
    generator: np.random.Generator, players: Players, starts: Starts, draw: Positions | int
) -> Iterator[Played]:
    tasks = players.problem.mdp
    draw = draw + 0 * starts.subject
    course = None if players.variants is None else Course(generator, players.variants, starts.observed, draw)
    if not players.problem.expert.is_stationary or not (course is None or course.is_steady):
        yield from lived_again(generator, players, starts, draw, course)
        return
    draw = draw if course is None else course.draws(np.arange(len(draw)), 0)
    ends = np.minimum(starts.time + starts.steps, tasks.horizon or np.inf)
    for episode, lane, plans in players.plans(players.lane(draw, starts.subject), starts.task):
        state, time, last = starts.state[episode], starts.time[episode], np.full(len(episode), UNSEEN)
        while len(episode):
            acts, pair = drawn(generator, plans.choices(lane, Places(starts.task[episode], state), time, last))
            episode, lane, time, last = episode[acts], lane[acts], time[acts], tasks.pairs.action[pair]
            _, reached = drawn(generator, plans.moves(lane, pair))
            yield Played(episode, time, state[acts], last, reached, {})
            goes_on = time + 1 < ends[episode]
            episode, lane, state, time, last = (part[goes_on] for part in (episode, lane, reached, time + 1, last))


def _ends(demos: TaskDemonstrations, last: Positions) -> Positions:
    tasks, (task, state, action, next_state) = demos.mdp, (part[last] for part in demos.table.moves)
    unseen, end = np.flatnonzero(next_state == UNSEEN), next_state.copy()
    owner, outcome = tasks.outcomes_of(tasks.pair_of(task[unseen], state[unseen], action[unseen]))
    reached = tasks.outcomes.next_state[outcome]
    is_terminal = tasks.is_terminal(task[unseen[owner]], reached)
    # If every episode's last move could have ended it, as a pump can burst a balloon, then that is why the log stops.
    could_end = tasks.is_terminal(task, next_state.clip(0))
    could_end[unseen] = np.bincount(owner, is_terminal, len(unseen)) > 0
    order = np.lexsort((tasks.outcomes.probability[outcome], is_terminal & could_end.all(), owner))
    end[unseen[owner[order]]] = reached[order]
    return end
