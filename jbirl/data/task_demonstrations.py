"""Observed decisions, each in its task."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.core.digest import digest
from jbirl.core.errors import InputError, Origin
from jbirl.core.labels import Labels, counted
from jbirl.core.sparse import find
from jbirl.data.decisions import UNSEEN, Decisions
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.in_world import InWorld
from jbirl.mdp.glued import Glued
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Places, Tasks


class Tally(NamedTuple):
    """The distinct observations, sorted, and which of them each decision is. Actions must have been seen."""

    task: Positions
    state: Positions
    action: Positions
    count: Positions  # type: ignore[assignment]
    of_decision: Positions


class TaskDemonstrations(InWorld):
    """`mdp` has every task that the demonstrations name. `demos[name]` are those of one task."""

    mdp: Tasks

    @staticmethod
    def from_positions(
        tasks: Tasks,
        task: Positions,
        state: Positions,
        action: Positions,
        *,
        next_state: Positions | None = None,
        origin: Origin | None = None,
        **more: Any,
    ) -> TaskDemonstrations:
        """As `Demonstrations.from_positions`. An episode is known by its task too."""
        table, origin = Decisions.of(origin or Origin("demonstrations"), task, state, action, next_state, **more)
        demos = TaskDemonstrations(tasks, table, origin)._timed(table)
        return demos.with_table(demos.table)

    def with_table(self, table: Decisions) -> TaskDemonstrations:
        """Other decisions, which are known to be possible. Actions that their moves give away are filled in."""
        unseen, action = np.flatnonzero(table.action == UNSEEN), table.action.copy()
        maker, is_evident = _makers(self.mdp, table.task[unseen], table.state[unseen], table.next_state[unseen])
        action[unseen[is_evident]] = maker[is_evident]
        origin = self.origin if table is self.table else Origin("demonstrations")
        return TaskDemonstrations(self.mdp, table.replace(action=action), origin)

    @staticmethod
    def of(tasks: Tasks, by_task: Mapping[Any, Demonstrations]) -> TaskDemonstrations:
        """From demonstrations in each `tasks[name]`."""
        total = TaskDemonstrations.from_positions(tasks, *np.zeros((3, 0), int))
        for name, demos in by_task.items():
            if not isinstance(demos, Demonstrations):
                raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
            total += TaskDemonstrations._in_one_task(tasks, tasks.position(name), demos)
        subject, _ = np.unique([total.table.subject, total.task], axis=1)
        # Nothing says how a subject's episodes in different tasks were interleaved.
        return (
            total if np.diff(subject).all() else dataclasses.replace(total, table=total.table.replace(is_ordered=False))
        )

    @staticmethod
    def _in_one_task(tasks: Tasks, task: int, demos: Demonstrations) -> TaskDemonstrations:
        mdp, table, origin = demos.mdp, demos.table, Origin("demonstrations")
        states = np.append(tasks.states.locate(mdp.states, "state", origin), [UNSEEN]).astype(np.int32)
        actions = np.append(tasks.actions.locate(mdp.action_names, "action", origin), [UNSEEN]).astype(np.int32)
        moves = {"state": states[table.state], "action": actions[table.action], "next_state": states[table.next_state]}
        moved = TaskDemonstrations(tasks, table)._timed(table.replace(task=table.task + task, **moves))
        return moved.with_table(moved.table)

    @property
    def task(self) -> Positions:
        return self.table.task

    @property
    def used(self) -> Positions:
        """The tasks that have a decision."""
        return np.unique(self.task)

    @functools.cached_property
    def tally(self) -> Tally:
        tasks, steps = self.mdp, self.table
        keys = tasks.key(self.task, steps.state) * tasks.n_actions + steps.action
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        counts = np.bincount(which, self.table.count, len(first)).astype(np.int64)
        return Tally(self.task[first], steps.state[first], steps.action[first], counts, which)

    @property
    def visited(self) -> Places:
        return self.mdp.places(np.unique(self.mdp.key(self.task, self.table.state)))

    def __getitem__(self, name: Any) -> Demonstrations:
        return self.on(Glued.alone(self.mdp, self.mdp.position(name)))

    def on(self, glued: Glued, twin: Positions | None = None) -> Demonstrations:
        """Those at `glued`'s states. A task's decisions may be moved to its `twin`."""
        task = self.task if twin is None else twin[self.task]
        rows = np.flatnonzero(glued.position(task, self.table.state) >= 0)
        table, origin = self.table.take(rows), self.origin.among(rows)
        state, reached = (glued.position(task[rows], part).astype(np.int32) for part in (table.state, table.next_state))
        if glued.mdp.n_states > len(glued.places.state):
            # Menus lead nowhere.
            reached[:] = UNSEEN
        demos = Demonstrations(glued.mdp, table.replace(task=0 * state, state=state, next_state=reached), origin)
        demos.require_possible()
        return demos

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
        moved = dataclasses.replace(self, mdp=tasks, table=self.table.replace(task=task))
        if tasks.pairs is not self.mdp.pairs or tasks.horizon != self.mdp.horizon:
            moved.check()
        return moved

    def __add__(self, other: TaskDemonstrations) -> TaskDemonstrations:
        if not isinstance(other, TaskDemonstrations):
            raise InputError("demonstrations in tasks can be added only to others that name their tasks")
        tasks = other.in_world(self.mdp)
        return TaskDemonstrations(tasks, self.table + other.moved_to(tasks).table)

    @property
    def fingerprint(self) -> str:
        task, state, action, next_state = self.table.moves
        time = 0 * task if self.mdp.horizon is None or self.table.time is None else self.table.time
        rows = np.column_stack([task, state, action, np.where(action == UNSEEN, next_state, 0), time])
        distinct, which = np.unique(rows, axis=0, return_inverse=True)
        return digest(distinct, np.bincount(which.ravel(), self.table.weights))

    @property
    def sequence_fingerprint(self) -> str:
        table = self.table
        return digest(
            *table.moves, digest(table.episode, 0 * table.task, 0 * table.task, 0 * table.task + UNSEEN, table.count)
        )

    def describe(self) -> str:
        return self._described(f" in {counted(len(self.used), 'task')}" * self.mdp.are_named)

    def __repr__(self) -> str:
        return f"TaskDemonstrations({self.describe()})"

    def check(self) -> None:
        self._require_times()
        tasks, (task, state, action, next_state) = self.mdp, self.table.moves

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
        is_impossible[~is_seen] = _makers(tasks, task[~is_seen], state[~is_seen], next_state[~is_seen])[0] < 0
        refuse(is_impossible, "no action makes the move from {place} to state {next!r}")
        if tasks.horizon is not None and self.table.time is not None:
            most = f"an episode has at most {counted(tasks.horizon, 'decision')}"
            refuse(self.table.time >= tasks.horizon, "the decision at {place} is past the horizon: " + most)


def _makers(tasks: Tasks, task: Positions, state: Positions, next_state: Positions) -> tuple[Positions, np.ndarray]:
    """An action that can make each move, or −1; and whether all there are certain, and lead to different states."""
    keys, which = np.unique(tasks.key(task, state), return_inverse=True)
    place, pair = tasks.options(*tasks.places(keys))
    option, outcome = tasks.outcomes_of(pair)
    made, first = np.unique(place[option] * tasks.n_states + tasks.outcomes.next_state[outcome], return_index=True)
    options, outcomes, successors = (
        np.bincount(one, minlength=len(keys)) for one in (place, place[option], place[option][first])
    )
    action = np.append(tasks.pairs.action[pair[option[first]]], [-1])[find(made, which * tasks.n_states + next_state)]
    return action, ((options == outcomes) & (options == successors))[which]


def goals_as_tasks(tasks: Tasks, goals: Iterable[int]) -> tuple[Tasks, Positions]:
    """The world with a task for each of these states, and each one's task."""
    distinct, which = np.unique(np.fromiter(goals, int), return_inverse=True)
    tasks = tasks.with_goals(tasks.states[goal] for goal in distinct)
    return tasks, np.array([tasks.names.positions[tasks.states[goal]] for goal in distinct], int)[which]


def _probability(tasks: Tasks, pair: Positions, next_state: Positions) -> Float[np.ndarray, " n"]:
    outcomes, size = tasks.outcomes, np.int64(tasks.n_states)
    found = find(outcomes.pair * size + outcomes.next_state, pair * size + next_state)
    return np.where(found >= 0, outcomes.probability[found], 0.0)


def in_tasks(tasks: Tasks, demos: Demonstrations | TaskDemonstrations | None) -> TaskDemonstrations:
    if isinstance(demos, TaskDemonstrations):
        return demos.moved_to(tasks)
    if demos is not None and len(tasks) > 1:
        raise InputError(f"there are {len(tasks):,} tasks, so the demonstrations must name theirs")
    return TaskDemonstrations.of(tasks, {} if demos is None else {None: demos})
