"""Episodes that the expert plays in many tasks at once."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jbirl import limits
from jbirl.errors import InputError
from jbirl.model.demonstrations import UNSEEN
from jbirl.model.problem import Parameters, Problem
from jbirl.model.rewards import rewards_on_host
from jbirl.sparse import rank_in_group
from jbirl.tasks.demonstrations import TaskDemonstrations
from jbirl.tasks.problem import TaskProblem, as_tasks
from jbirl.tasks.solving import Solved, solved_batches, with_rewards
from jbirl.tasks.table import Positions
from jbirl.tasks.tasks import Places
from jbirl.tracing import key_words

# An episode that ended may go on for this many times the decisions of the longest one.
PATIENCE = 100


def replay(key: PRNGKeyArray, problem: Problem, theta: Parameters, *, times: int = 1) -> TaskDemonstrations:
    """The problem's episodes, each played `times` over by its expert at `theta`, in its task and from its start.

    One that reached a terminal state is played until it does, and any other for as many decisions as it had.
    """
    problem = as_tasks(problem)
    tasks, demos, order = problem.mdp, problem.demos, problem.demos.order
    if order.steps is None or order.repeats is not None:
        raise InputError("counted decisions have no episodes to play again")
    if not (np.issubdtype(type(times), np.integer) and times >= 1):
        raise InputError(f"times must be a whole number, 1 or more, got {times!r}")
    limits.require_within(times * demos.n_decisions, limits.MAX_DECISIONS, "decisions", "the simulation")
    rows, lengths = np.argsort(order.steps.episode, kind="stable"), np.bincount(order.steps.episode)
    first, last = rows[np.cumsum(lengths) - lengths], rows[np.cumsum(lengths) - 1]
    task, state, action, next_state = (part[last] for part in demos.decisions)
    owner, outcome = tasks.outcomes_of(tasks.pair_of(task, state, action))
    may_go_on = np.bincount(owner, ~tasks.is_terminal(task[owner], tasks.outcomes.next_state[outcome]), len(last)) > 0
    has_ended = np.where(next_state == UNSEEN, ~may_go_on, tasks.is_terminal(task, next_state))
    steps, copies = (
        np.where(has_ended, PATIENCE * lengths.max(initial=0), lengths),
        np.tile(np.arange(len(last)), times),
    )
    begins = 0 * first if order.times is None else order.times[first]
    starts = Places(task[copies], demos.decisions.state[first][copies])
    who: dict[str, Any] = (
        {}
        if order.subjects is None
        else {"subject": order.subjects.of_episode[copies], "subjects": order.subjects.labels}
    )
    return play(np.random.default_rng(key_words(key)), problem, theta, starts, begins[copies], steps[copies], **who)


def play(
    generator: np.random.Generator,
    problem: TaskProblem,
    theta: Parameters,
    starts: Places,
    begins: Positions,
    steps: Positions,
    subject: Positions | None = None,
    subjects: object = None,
) -> TaskDemonstrations:
    """Each episode starts at the time in `begins`, and makes at most its `steps` decisions."""
    if np.shape(theta) != (problem.space.size,):
        raise InputError(f"expected {problem.space.size} parameters, got the shape {np.shape(theta)}")
    named, tasks = problem.space.split(np.array(theta, float)[None]), problem.mdp
    alpha, lapse, discount = (float(named[name][0]) for name in ("alpha", "lapse", "discount"))
    payments = with_rewards(problem.payments, rewards_on_host(problem.reward_map, named["reward"])[0], discount)
    ends, rows = np.minimum(begins + steps, tasks.horizon or np.inf), [np.zeros((5, 0), int)]
    for solved in solved_batches(payments, type(problem.expert)(alpha), np.unique(starts.task)):
        episode = np.flatnonzero(np.isin(starts.task, solved.places.task))
        state, time = starts.state[episode], begins[episode]
        while len(episode):
            now = np.flatnonzero(time == time.min())
            pair = _chosen_pairs(
                generator, solved, Places(starts.task[episode[now]], state[now]), time.min(), alpha, lapse
            )
            now, stopped, pair = now[pair >= 0], now[pair < 0], pair[pair >= 0]
            owner, outcome = tasks.outcomes_of(pair)
            reached = tasks.outcomes.next_state[outcome[_drawn(generator, owner, tasks.outcomes.probability[outcome])]]
            rows.append(np.stack([episode[now], time[now], state[now], tasks.pairs.action[pair], reached]))
            state[now], time[now] = reached, time[now] + 1
            goes_on = time < ends[episode]
            goes_on[stopped] = False
            episode, state, time = episode[goes_on], state[goes_on], time[goes_on]
    table = np.concatenate(rows, axis=1)
    episode, time, state, action, reached = table[:, np.argsort(table[0], kind="stable")]
    more = {} if subject is None else {"subject": subject[episode], "subjects": subjects}
    more |= {"time": time} if tasks.horizon else {}
    return TaskDemonstrations.from_positions(
        tasks, starts.task[episode], state, action, next_state=reached, episode=episode, **more
    )


def _chosen_pairs(
    generator: np.random.Generator, solved: Solved, here: Places, step: int, alpha: float, lapse: float
) -> Positions:
    """−1 where there is no decision to make."""
    tasks = solved.payments.tasks
    keys, which = np.unique(tasks.key(*here), return_inverse=True)
    place, pair, q = solved.q(*tasks.places(keys), step)
    best, options = np.full(len(keys), -np.inf), np.bincount(place, minlength=len(keys))
    np.maximum.at(best, place, q)
    decides = best > -np.inf
    odds = np.exp(alpha * (q - np.where(decides, best, 0)[place])) + ~decides[place]
    shares = (1 - lapse) * odds / np.bincount(place, odds)[place] + lapse / options[place]
    chosen = np.full(len(which), -1)
    chosen[decides[which]] = pair[_drawn(generator, place, shares, which[decides[which]])]
    return chosen


def _drawn(
    generator: np.random.Generator, group: Positions, shares: Float[np.ndarray, " n"], wanted: Positions | None = None
) -> Positions:
    """A member of each wanted group, or of each. Groups are sorted, and each one's shares sum to 1."""
    wanted = group[rank_in_group(group) == 0] if wanted is None else wanted
    first, end = np.searchsorted(group, wanted), np.searchsorted(group, wanted, "right")
    cumulative = np.append(0, np.cumsum(shares))
    return np.minimum(np.searchsorted(cumulative, cumulative[first] + generator.random(len(wanted)), "right"), end) - 1
