"""Episodes that the expert plays, in many tasks and under many θ at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from jbirl import limits
from jbirl.analysis.players import Menu, Players
from jbirl.errors import InputError
from jbirl.labelled import aligned
from jbirl.model.demonstrations import UNSEEN
from jbirl.model.problem import Parameters, Problem
from jbirl.tasks.demonstrations import TaskDemonstrations
from jbirl.tasks.table import Positions
from jbirl.tasks.tasks import Places
from jbirl.tracing import key_words

# An episode that ended may go on for this many times the decisions of the longest one.
PATIENCE = 100


class Starts(NamedTuple):
    """Each episode starts at its `time`, and makes at most its `steps` decisions."""

    subject: Positions
    task: Positions
    state: Positions
    time: Positions
    steps: Positions

    def take(self, episodes: Positions) -> Starts:
        return Starts(*(part[episodes] for part in self))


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
        tasks, order = demos.mdp, demos.order
        if order.steps is None or order.repeats is not None:
            raise InputError("counted decisions have no episodes to play again")
        rows, length = np.argsort(order.steps.episode, kind="stable"), np.bincount(order.steps.episode)
        first, last = rows[np.cumsum(length) - length], rows[np.cumsum(length) - 1]
        task, end = demos.task[last], _ends(demos, last)
        has_ended, longest = tasks.is_terminal(task, end), int(length.max(initial=0))
        cut = length[~has_ended]
        limit = longest if len(cut) > 1 and (cut == longest).all() else None
        steps = np.where(has_ended, limit or patience * longest, length)
        subject = 0 * first if order.subjects is None else order.subjects.of_episode
        time = 0 * first if order.times is None else order.times[first]
        return Observed(Starts(subject, task, demos.decisions.state[first], time, steps), length, end, has_ended, limit)


def replay(key: PRNGKeyArray, problem: Problem, theta: Parameters, *, times: int = 1) -> TaskDemonstrations:
    """The problem's episodes, each played `times` over at `theta`: by its subject, in its task and from its start.

    One that reached a terminal state is played until it does, and any other for as many decisions as it had. If all
    those others are as long as the longest episode, that is a time limit, and holds for every episode.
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
    tasks, rows, total = players.problem.mdp, [np.zeros((5, 0), np.int32)], 0
    for step in decisions(generator, players, starts, 0):
        rows.append(np.array(step, np.int32))
        limits.require_within(total := total + len(step[0]), limits.MAX_DECISIONS, "decisions", "the simulation")
    table = np.concatenate(rows, axis=1)
    episode, time, state, action, reached = table[:, np.argsort(table[0], kind="stable")]
    more = {"subject": starts.subject[episode], "subjects": subjects} if subjects else {}
    more |= {"time": time, "first_step": players.problem.demos.first_step} if tasks.horizon else {}
    return TaskDemonstrations.from_positions(
        tasks, starts.task[episode], state, action, next_state=reached, episode=episode, **more
    )


def decisions(
    generator: np.random.Generator, players: Players, starts: Starts, draw: Positions | int
) -> Iterator[tuple[Positions, ...]]:
    """The episode, time, state, action and next state of one decision in each of some episodes, again and again."""
    tasks = players.problem.mdp
    ends = np.minimum(starts.time + starts.steps, tasks.horizon or np.inf)
    for episode, lane, plans in players.plans(players.lane(draw, starts.subject), starts.task):
        state, time, last = starts.state[episode], starts.time[episode], np.full(len(episode), UNSEEN)
        while len(episode):
            acts, pair = _drawn(generator, plans.choices(lane, Places(starts.task[episode], state), time, last))
            episode, lane, time, last = episode[acts], lane[acts], time[acts], tasks.pairs.action[pair]
            _, reached = _drawn(generator, plans.moves(lane, pair))
            yield episode, time, state[acts], last, reached
            goes_on = time + 1 < ends[episode]
            episode, lane, state, time, last = (part[goes_on] for part in (episode, lane, reached, time + 1, last))


def _drawn(generator: np.random.Generator, menu: Menu) -> tuple[Positions, Positions]:
    """The places that have options, and one option of each."""
    place, option, shares = menu
    sizes = np.bincount(place)
    places = np.flatnonzero(sizes)
    end, cumulative = np.cumsum(sizes[places]), np.append(0, np.cumsum(shares))
    point = cumulative[end - sizes[places]] + generator.random(len(places))
    return places, option[np.minimum(np.searchsorted(cumulative, point, "right"), end) - 1]


def _ends(demos: TaskDemonstrations, last: Positions) -> Positions:
    tasks, (task, state, action, next_state) = demos.mdp, (part[last] for part in demos.decisions)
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
