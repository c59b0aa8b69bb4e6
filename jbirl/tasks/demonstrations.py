"""Observed decisions, each in its task."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from jbirl import limits
from jbirl.digest import digest
from jbirl.errors import InputError, Origin
from jbirl.labels import Labels, counted
from jbirl.mdp.mdp import MDP
from jbirl.model.demonstrations import UNSEEN, Demonstrations, Subjects
from jbirl.sparse import find
from jbirl.tasks.glued import Glued
from jbirl.tasks.table import Positions
from jbirl.tasks.tasks import Places, Tasks

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


# Who decided when is kept as demonstrations in a world of one state and one action.
_NOWHERE = MDP.from_dense(np.ones((1, 1, 1)), 0.0)
_TIMED_NOWHERE = _NOWHERE.with_horizon(limits.MAX_PAIRS)


class Decisions(NamedTuple):
    """Positions in the tasks' labels. An `action` or `next_state` not seen is −1."""

    task: Positions
    state: Positions
    action: Positions
    next_state: Positions


class Tally(NamedTuple):
    """The distinct observations, sorted, and which of them each decision is. Actions must have been seen."""

    task: Positions
    state: Positions
    action: Positions
    count: Positions  # type: ignore[assignment]
    of_decision: Positions


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TaskDemonstrations:
    """`mdp` has every task that the demonstrations name. `demos[name]` are those of one task."""

    mdp: Tasks
    decisions: Decisions
    order: Demonstrations
    """Each decision's episode, subject and count."""
    origin: Origin = dataclasses.field(default_factory=lambda: Origin("demonstrations"))
    skipped: pd.DataFrame | None = dataclasses.field(default=None, kw_only=True)
    """As in `Demonstrations`."""

    @staticmethod
    def from_positions(
        tasks: Tasks,
        task: Positions,
        state: Positions,
        action: Positions,
        *,
        next_state: Positions | None = None,
        episode: ArrayLike | None = None,
        origin: Origin | None = None,
        **more: Any,
    ) -> TaskDemonstrations:
        """As `Demonstrations.from_positions`. An episode is known by its task too."""
        origin, blank = origin or Origin("demonstrations"), np.zeros(len(task), int)
        number = blank if episode is None else np.unique(episode, return_inverse=True)[1]
        order = Demonstrations.from_positions(
            _nowhere(tasks), blank, blank, episode=number * len(tasks) + task, origin=origin, **more
        )
        taken = np.flatnonzero(blank + 1 if more.get("count") is None else more["count"])
        parts = task, state, action, blank + UNSEEN if next_state is None else next_state
        decisions = Decisions(*(np.asarray(part, np.int32)[taken] for part in parts))
        demos = TaskDemonstrations(tasks, decisions, order, origin.among(taken))
        demos._check_possible()
        return dataclasses.replace(demos, decisions=_with_evident_actions(tasks, decisions))

    @staticmethod
    def of(tasks: Tasks, by_task: Mapping[Any, Demonstrations]) -> TaskDemonstrations:
        """From demonstrations in each `tasks[name]`."""
        total = TaskDemonstrations.from_positions(tasks, *np.zeros((3, 0), int))
        for name, demos in by_task.items():
            if not isinstance(demos, Demonstrations):
                raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
            total += TaskDemonstrations._in_one_task(tasks, tasks.position(name), demos)
        return total

    @staticmethod
    def _in_one_task(tasks: Tasks, task: int, demos: Demonstrations) -> TaskDemonstrations:
        mdp, steps, origin = demos.mdp, demos.steps, Origin("demonstrations")
        others: dict[str, Any]
        if steps is None:
            (state, column), others = np.nonzero(demos.counts), {"count": demos.counts[demos.counts > 0]}
            next_state = 0 * state + UNSEEN
        else:
            state, column, next_state, others = steps.state, steps.action, steps.next_state, _order_of(demos)
        states = np.append(tasks.states.locate(mdp.states, "state", origin), [UNSEEN])
        actions = np.append(tasks.actions.locate(mdp.action_names, "action", origin), [UNSEEN])
        action = actions[mdp.action_at(state, column)]
        return TaskDemonstrations.from_positions(
            tasks, 0 * state + task, states[state], action, next_state=states[next_state], **others
        )

    @property
    def task(self) -> Positions:
        return self.decisions.task

    @property
    def subjects(self) -> Subjects | None:
        return self.order.subjects

    @property
    def first_step(self) -> float | None:
        return self.order.first_step

    @property
    def n_episodes(self) -> int:
        return self.order.n_episodes

    @property
    def n_decisions(self) -> int:
        return self.order.n_decisions

    @property
    def used(self) -> Positions:
        """The tasks that have a decision."""
        return np.unique(self.task)

    @functools.cached_property
    def tally(self) -> Tally:
        tasks, steps = self.mdp, self.decisions
        keys = tasks.key(self.task, steps.state) * tasks.n_actions + steps.action
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        counts = np.bincount(which, self.order.repeats, len(first)).astype(np.int64)
        return Tally(self.task[first], steps.state[first], steps.action[first], counts, which)

    @property
    def visited(self) -> Places:
        return self.mdp.places(np.unique(self.mdp.key(self.task, self.decisions.state)))

    @property
    def has_all_actions(self) -> bool:
        return bool((self.decisions.action != UNSEEN).all())

    @property
    def has_moves(self) -> bool:
        return bool((self.decisions.next_state != UNSEEN).any())

    def of_subject(self, name: str) -> TaskDemonstrations:
        if self.subjects is None:
            return self
        rows = self.order.rows_of_subject(name)
        decisions = Decisions(*(part[rows] for part in self.decisions))
        return TaskDemonstrations(self.mdp, decisions, self.order.of_subject(name), self.origin.among(rows))

    def __getitem__(self, name: Any) -> Demonstrations:
        return self.on(Glued.alone(self.mdp, self.mdp.position(name)))

    def on(self, glued: Glued, stand_in: Positions | None = None) -> Demonstrations:
        """Those at `glued`'s states. A task's decisions may be moved to another, its `stand_in`."""
        task = self.task if stand_in is None else stand_in[self.task]
        rows, steps = np.flatnonzero(glued.position(task, self.decisions.state) >= 0), self.decisions
        state, next_state = (glued.position(task[rows], part[rows]) for part in (steps.state, steps.next_state))
        if glued.mdp.n_states > len(glued.places.state):
            # Menus lead nowhere.
            next_state[:] = UNSEEN
        column = glued.mdp.column_of(state, steps.action[rows])
        others, origin = _order_of(self.order, rows), self.origin.among(rows)
        others |= {"next_state": next_state, "check_episodes": False, "origin": origin}
        return Demonstrations.from_positions(glued.mdp, state, column, **others)

    def timed_like(self, fitted: Demonstrations | TaskDemonstrations) -> TaskDemonstrations:
        if (order := self.order.timed_like(fitted)) is self.order:
            return self
        timed = dataclasses.replace(self, order=order)
        timed._check_possible()
        return timed

    def in_world(self, world: MDP | Tasks) -> Tasks:
        """`world`, with the tasks of these demonstrations too."""
        tasks, own = Tasks.of(world), self.mdp
        if own.by_goal:
            tasks = tasks.with_goals(own.names)
        elif own.are_named and not tasks.by_goal:
            tasks = tasks.with_names(own.names)
        if (tasks.states, tasks.actions) != (own.states, own.actions) or tasks.are_named != own.are_named:
            raise InputError("the demonstrations were read for a world with other tasks, states or actions")
        return tasks

    def moved_to(self, tasks: Tasks) -> TaskDemonstrations:
        """The same decisions, in a world that `in_world` gave."""
        task = tasks.names.locate(self.mdp.names, "task", self.origin)[self.task]
        moved = dataclasses.replace(self, mdp=tasks, decisions=self.decisions._replace(task=task))
        if tasks.horizon is not None and self.order.times is None and self.n_decisions:
            raise self.origin.error("they were read for a world without a horizon, so they lack times; read them again")
        if tasks.pairs is not self.mdp.pairs or tasks.horizon != self.mdp.horizon:
            moved._check_possible()
        return moved

    def __add__(self, other: TaskDemonstrations) -> TaskDemonstrations:
        if not isinstance(other, TaskDemonstrations):
            raise InputError("demonstrations in tasks can be added only to others that name their tasks")
        tasks = other.in_world(self.mdp)
        parts = map(np.append, self.decisions, other.moved_to(tasks).decisions)
        return TaskDemonstrations(tasks, Decisions(*parts), self.order + other.order)

    @property
    def fingerprint(self) -> str:
        task, state, action, next_state = self.decisions
        time = 0 * task if self.mdp.horizon is None or self.order.times is None else self.order.times
        rows = np.column_stack([task, state, action, np.where(action == UNSEEN, next_state, 0), time])
        distinct, which = np.unique(rows, axis=0, return_inverse=True)
        return digest(distinct, np.bincount(which.ravel(), self.order.decisions_by_row()))

    @property
    def sequence_fingerprint(self) -> str:
        return digest(*self.decisions, self.order.sequence_fingerprint)

    def describe(self) -> str:
        tasks = f" in {counted(len(self.used), 'task')}" * self.mdp.are_named
        unseen = self.order.decisions_by_row()[self.decisions.action == UNSEEN].sum()
        note = f" ({unseen:,} known only by where they led)" if unseen else ""
        return self.order.describe().rpartition(" at ")[0] + tasks + note

    def to_dataset(self) -> xr.Dataset:
        saved = self.order.to_dataset().drop_dims(["state", "action"])
        return saved.assign({f"decision_{name}": ("decision", part) for name, part in self.decisions._asdict().items()})

    @staticmethod
    def from_dataset(saved: xr.Dataset, tasks: Tasks) -> TaskDemonstrations:
        decisions, blank = (
            Decisions(*(saved[f"decision_{name}"].values for name in Decisions._fields)),
            0 * saved["decision_task"],
        )
        total = int(saved.get("decision_count", blank + 1).sum())
        nowhere: dict[str, Any] = {
            "decision_state": blank,
            "decision_action": blank,
            "decision_next_state": blank + UNSEEN,
        }
        order = Demonstrations.from_dataset(
            saved.assign(**nowhere, counts=(("state", "action"), [[total]])), _nowhere(tasks)
        )
        return TaskDemonstrations(tasks, decisions, order)

    def __repr__(self) -> str:
        return f"TaskDemonstrations({self.describe()})"

    def _check_possible(self) -> None:
        tasks, (task, state, action, next_state) = self.mdp, self.decisions

        def refuse(faulty: np.ndarray, cause: str) -> None:
            def why(row: int) -> str:
                words = {"task": tasks.names[task[row]], "place": tasks.describe_place(task[row], state[row])}
                words |= {"action": tasks.actions[action[row]], "next": tasks.states[next_state[row]]}
                return cause.format(**words)

            self.origin.refuse(faulty, why)

        if not tasks.n_shared:
            known = Labels(tasks.names[one] for one in np.unique(tasks.pairs.task))
            listed = ", ".join(map(repr, known[:6])).replace("{", "{{").replace("}", "}}") + ", ..." * (len(known) > 6)
            no_world = "task {task!r} has no world: the transitions have no shared rows, and rows only for "
            refuse(~np.isin(task, tasks.pairs.task), no_world + listed)
        refuse(~tasks.has(task, state), "there is no {place}")
        if tasks.by_goal:
            is_at_goal = find(tasks.key(*tasks.ends), tasks.key(task, state)) >= 0
            refuse(is_at_goal, "the episode goes on from {place}, which is its goal and so terminal; split it there")
        is_seen, has_ended = action != UNSEEN, tasks.is_terminal(task, state)
        refuse(has_ended & is_seen, "{place} is terminal, so action {action!r} cannot be taken there")
        refuse(has_ended, "{place} is terminal, so no action makes a move from there")
        pair = tasks.pair_of(task, state, action)
        refuse(is_seen & (pair < 0), "action {action!r} is illegal at {place}")
        refuse(
            is_seen & (next_state != UNSEEN) & (_probability(tasks, pair, next_state) == 0),
            "the transition from {place} by action {action!r} to state {next!r} has probability 0",
        )
        refuse(~is_seen & (next_state == UNSEEN), "the action is missing, and the next state is not known either")
        is_impossible = np.zeros(len(task), bool)
        is_impossible[~is_seen] = _makers(tasks, Decisions(*(part[~is_seen] for part in self.decisions)))[0] < 0
        refuse(is_impossible, "no action makes the move from {place} to state {next!r}")
        if tasks.horizon is not None and self.order.times is not None:
            most = f"an episode has at most {counted(tasks.horizon, 'decision')}"
            refuse(self.order.times >= tasks.horizon, "the decision at {place} is past the horizon: " + most)


def _nowhere(tasks: Tasks) -> MDP:
    return _NOWHERE if tasks.horizon is None else _TIMED_NOWHERE


def _makers(tasks: Tasks, moves: Decisions) -> tuple[Positions, np.ndarray]:
    """An action that can make each move, or −1; and whether all there are certain, and lead to different states."""
    keys, which = np.unique(tasks.key(moves.task, moves.state), return_inverse=True)
    place, pair = tasks.options(*tasks.places(keys))
    option, outcome = tasks.outcomes_of(pair)
    made, first = np.unique(place[option] * tasks.n_states + tasks.outcomes.next_state[outcome], return_index=True)
    options, outcomes, successors = (
        np.bincount(one, minlength=len(keys)) for one in (place, place[option], place[option][first])
    )
    action = np.append(tasks.pairs.action[pair[option[first]]], [-1])[
        find(made, which * tasks.n_states + moves.next_state)
    ]
    return action, ((options == outcomes) & (options == successors))[which]


def _with_evident_actions(tasks: Tasks, decisions: Decisions) -> Decisions:
    unseen, action = np.flatnonzero(decisions.action == UNSEEN), decisions.action.copy()
    maker, is_evident = _makers(tasks, Decisions(*(part[unseen] for part in decisions)))
    action[unseen[is_evident]] = maker[is_evident]
    return decisions._replace(action=action)


def _order_of(demos: Demonstrations, rows: Positions | slice = slice(None)) -> dict[str, Any]:
    """The arguments of `from_positions` that say who decided when."""
    assert demos.steps is not None
    episode = demos.steps.episode[rows]
    columns = {"count": demos.repeats, "time": demos.times}
    arguments: dict[str, Any] = {"episode": episode, "first_step": demos.first_step}
    arguments |= {name: column[rows] for name, column in columns.items() if column is not None}
    if demos.subjects is None:
        return arguments
    return arguments | {"subject": demos.subjects.of_episode[episode], "subjects": demos.subjects.labels}


def goals_as_tasks(tasks: Tasks, goals: Iterable[int]) -> tuple[Tasks, Positions]:
    """The world with a task for each of these states, and each one's task."""
    distinct, which = np.unique(np.fromiter(goals, int), return_inverse=True)
    tasks = tasks.with_goals(tasks.states[goal] for goal in distinct)
    return tasks, np.array([tasks.names.positions[tasks.states[goal]] for goal in distinct], int)[which]


def _probability(tasks: Tasks, pair: Positions, next_state: Positions) -> Float[np.ndarray, " n"]:
    outcomes, size = tasks.outcomes, np.int64(tasks.n_states)
    found = find(outcomes.pair * size + outcomes.next_state, pair * size + next_state)
    return np.where(found >= 0, outcomes.probability[found], 0.0)
