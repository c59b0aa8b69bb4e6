"""A scenario's world and reward: others in place of the fitted ones, or the fitted ones with some rows changed.

Its labels begin with the fitted ones, so that a position means the same in both.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jbirl.analysis.carried import Carried, inputs_of, with_fitted_states
from jbirl.analysis.whatif.changes import Change, changed_features, changed_moves
from jbirl.core.errors import InputError, Origin
from jbirl.core.labels import Labels
from jbirl.core.sparse import find
from jbirl.core.tracing import AnyArray, pytree
from jbirl.core.wording import option
from jbirl.data.decisions import UNSEEN
from jbirl.data.task_demonstrations import TaskDemonstrations, in_tasks
from jbirl.io.columns import Columns
from jbirl.io.readers import read_features, read_mdp
from jbirl.mdp.history import with_history
from jbirl.mdp.mdp import MDP
from jbirl.mdp.states import states_with
from jbirl.mdp.task_table import SHARED, Positions, TaskTable
from jbirl.mdp.tasks import Pairs, Places, Tasks
from jbirl.model.dynamics import Dynamics
from jbirl.model.outcome_weights import with_outcomes
from jbirl.model.parameters.prior_text import is_number
from jbirl.model.payments import Payments, features_table, shared_table
from jbirl.model.rewards import Features, Gathered, RewardFunction
from jbirl.problem import Problem

KEYS = ["task", "state", "action", "next_state"]


def without_data(problem: Problem, goals: Iterable[Any] = ()) -> Problem:
    """A problem in tasks with only what its agent acts on. New `goals` become tasks."""
    tasks = problem.mdp.with_goals(goals) if problem.mdp.by_goal else problem.mdp
    return problem.replace(**moved_to(problem, tasks), preferences=None, evidence=())


def moved_to(problem: Problem, tasks: Tasks) -> dict[str, Any]:
    """Its world and demonstrations. An agent with a memory is built from some, so it keeps those still possible."""
    if problem.expert.is_stationary:
        return {"mdp": tasks, "demos": in_tasks(tasks, None)}
    task, state, action, reached = problem.demos.table.moves
    pair, size = tasks.pair_of(task, state, action), np.int64(tasks.n_states)
    is_listed = find(tasks.outcomes.pair * size + tasks.outcomes.next_state, pair * size + reached) >= 0
    if not len(rows := np.flatnonzero((pair >= 0) & (is_listed | (reached == UNSEEN)))):
        raise InputError(f"{problem.expert.name} is played through the observed episodes, and the scenario has none")
    return {"mdp": tasks, "demos": TaskDemonstrations(tasks, problem.demos.table.take(rows))}


def in_other_world(fitted: Problem, world: Any, features: Any, changes: list[Change], columns: Columns) -> Problem:
    """`fitted` is in tasks, and has no data."""
    if world is None and features is None and not changes:
        return fitted
    before: Tasks = fitted.mdp
    if world is not None and not isinstance(world, MDP | Tasks):
        world = read_mdp(world, before.discount, columns=columns)
    if before.history and changes:
        raise changes[0].table.origin.error(
            f"the reward depends on the {before.history}, so give the whole of the other world and its features"
        )
    world = None if world is None else with_history(world, before.history)
    tasks, moves = _replaced(fitted, world)
    for change in (change for change in changes if change.moves is not None):
        tasks = change.with_new_labels(tasks)
        moves, emptied = changed_moves(moves, change, tasks, are_inferred=before.unknown)
        tasks = _with_moves(tasks, moves, emptied)
    dynamics = None if world is not None or fitted.dynamics is None else _dynamics(fitted.dynamics, moves)
    parts = {**moved_to(fitted, tasks), "dynamics": dynamics}
    return fitted.replace(**parts, **_reward(fitted, tasks, world or fitted.given, features, changes, columns))


def _replaced(fitted: Problem, world: MDP | Tasks | None) -> tuple[Tasks, pd.DataFrame]:
    """The world to start from, and its moves. `source` is a move's position among the fitted ones, or −1."""
    before: Tasks = fitted.mdp
    own = before if world is None else Tasks.of(world)
    moves = pd.DataFrame(own.listed_moves._asdict())[KEYS].assign(probability=own.outcomes.probability)
    if world is None:
        return before, moves.assign(source=moves.index)
    if own.is_uncertain:
        raise InputError("the other world's probabilities are unknown; give them in a column 'probability'")
    if own.are_named and (not before.are_named or before.by_goal != own.by_goal):
        raise InputError("the other world names tasks, and the run's transitions did not")
    if own.horizon not in (None, before.horizon):
        raise InputError(f"the other world has the horizon {own.horizon}, and the fitted one {before.horizon}")
    if own.discount != before.discount and "discount" not in fitted.space.inferred:
        raise InputError(
            f"the other world has the discount {own.discount}, and the fitted one {before.discount}; "
            f"to change the expert's, use {option('set', 'discount=NUMBER')}"
        )
    tasks = before.with_goals(own.names) if own.by_goal else before.with_names(own.names) if own.are_named else before
    states, actions = states_with(before.states, own.states), _joined(before.actions, own.actions)
    task, state, action = _among(own.names, tasks.names), _among(own.states, states), _among(own.actions, actions)
    for name, position in zip(KEYS, (task, state, action, state), strict=True):
        moves[name] = position[moves[name]]
    moves = moves.assign(source=-1).sort_values(KEYS, ignore_index=True)
    ends = Places(task[own.ends.task], state[own.ends.state])
    if before.by_goal:
        is_kept = (tasks.ends.task != SHARED) & np.isin(tasks.ends.state, state)
        ends = Places(*(side[is_kept] for side in tasks.ends))
    layout = None if own.layout is None else _relabelled(own.layout, states, actions)
    parts: dict[str, Any] = {"ends": ends, "unknown": False, "dead_ends": None, "layout": layout or before.layout}
    return _with_moves(dataclasses.replace(tasks, states=states, actions=actions, **parts), moves, []), moves


def _with_moves(tasks: Tasks, moves: pd.DataFrame, emptied: Any) -> Tasks:
    """A state that was `emptied` of its actions is a dead end. As a terminal state it would end episodes for free."""
    rows, (next_state, chance) = Pairs(*moves[KEYS[:3]].to_numpy().T), (moves[name] for name in moves.columns[3:5])
    labels, origin = (tasks.names, tasks.states, tasks.actions), Origin("the scenario")
    built = Tasks.from_rows(*labels, rows, next_state.to_numpy(), chance.to_numpy(), tasks.discount, origin)
    never_left: Any = np.setdiff1d(next_state, rows.state) if tasks.by_goal else []
    dead_ends = np.unique(np.concatenate([[] if tasks.dead_ends is None else tasks.dead_ends, emptied, never_left]))
    is_kept = (tasks.ends.task != SHARED) | ~np.isin(tasks.ends.state, rows.state)
    return dataclasses.replace(
        tasks,
        pairs=built.pairs,
        outcomes=built.outcomes,
        ends=Places(*(side[is_kept] for side in tasks.ends)),
        dead_ends=dead_ends.astype(np.int32) if len(dead_ends) else None,
        layout=tasks.layout and _relabelled(tasks.layout, tasks.states, tasks.actions),
    )


@pytree
class _WithKnown:
    """The fitted moves' probabilities under a draw, and then those that the scenario gives."""

    fitted: Gathered
    known: Float[AnyArray, " moves"]

    def __call__(self, parameters: Float[Array, " parameters"]) -> Float[Array, " moves"]:
        return jnp.append(self.fitted(parameters), self.known)


def _dynamics(fitted: Dynamics, moves: pd.DataFrame) -> Dynamics:
    source = moves["source"].to_numpy()
    if (source >= 0).all():
        return fitted.at(source)
    index = np.where(source >= 0, source, len(fitted.probabilities.index) + np.arange(len(source)))
    both = _WithKnown(fitted.probabilities, moves["probability"].to_numpy())
    return dataclasses.replace(fitted, probabilities=Gathered(both, index, Labels()), is_whole=False)


def _reward(
    fitted: Problem, tasks: Tasks, world: MDP | Tasks, features: Any, changes: list[Change], columns: Columns
) -> dict[str, Any]:
    """The problem's `reward`, and the `given` world that a function's arrays are over."""
    changes = [change for change in changes if change.features]
    if isinstance(features, RewardFunction):
        return {"reward": _function(fitted, features, tasks, world), "given": tasks}
    if (source := inputs_of(fitted)) is not None:
        inputs = None
        if features is not None or changes:
            inputs = shared_table(fitted.mdp, source.values, source.columns)
            inputs = inputs if features is None else _own_features(fitted, inputs, features, tasks, world, columns)
            inputs = _relabelled(inputs, tasks.states, tasks.actions).for_tasks(tasks)
            for change in changes:
                inputs = changed_features(inputs, change, tasks)
        if (carried := Carried.of(fitted, tasks, inputs, is_pooled=True)) is not None:
            # Nothing is sampled under this prior. It only makes each state's reward a parameter.
            priors = fitted.prior if isinstance(fitted.prior, Mapping) else {}
            fixed = {name: one for name, one in priors.items() if is_number(one) and name not in carried.new}
            return {"given": tasks, "prior": fixed | {None: "normal:0,1"}, "carried": carried}
        features, changes = None, []
    if not isinstance(fitted.reward, TaskTable):
        if features is not None or changes:
            what = f"{changes[0].table.name} has the column {changes[0].features[0]!r}" if changes else "some are given"
            raise InputError(f"the run was not fitted with features, and {what}")
        if new := tasks.states[fitted.mdp.n_states :] or tasks.actions[fitted.mdp.n_actions :] * (
            fitted.reward_on == "pair"
        ):
            raise InputError(
                f"the scenario brings {new[0]!r}, which is not in the fitted world and so has no reward; "
                "only features or a reward function carry over to new states"
            )
        return {"given": fitted.given if fitted.reward_on == "pair" else tasks}

    table = fitted.reward if features is None else _own_features(fitted, fitted.reward, features, tasks, world, columns)
    table = _relabelled(table, tasks.states, tasks.actions).for_tasks(tasks)
    for change in changes:
        table = changed_features(table, change, tasks)
    if features is None or changes:
        table = dataclasses.replace(table, origin=Origin("the scenario brings what has no reward in the features"))
    Payments.of(tasks, table, fitted.reward_on, "features")
    return {"reward": table, "given": tasks}


def _own_features(
    problem: Problem, fitted: TaskTable, features: Any, tasks: Tasks, world: MDP | Tasks, columns: Columns
) -> TaskTable:
    """In the order of the fitted ones."""
    if isinstance(features, Features):
        features = features_table(world, features.in_world(world))
    table: Any = features if isinstance(features, TaskTable) else read_features(features, tasks, columns=columns)
    table = with_fitted_states(problem, tasks, table)
    table = with_outcomes(table, tasks, problem.expert.weighed)
    if table.history != fitted.history:
        raise table.origin.error(
            "the scenario's features must have the history that the fitted ones have, and no other"
        )
    if table.on_pairs != fitted.on_pairs:
        kind = "actions or moves" if fitted.on_pairs else "states"
        raise table.origin.error(f"the scenario's features must be on {kind}, as the fitted ones are")
    for name in (name for name in fitted.columns if table.columns.find(name) < 0):
        raise table.origin.error(f"the feature {name!r} is missing")
    if unused := [name for name in table.columns if fitted.columns.find(name) < 0]:
        table.origin.warn(f"ignored {', '.join(map(repr, unused))}, for which the run has no weight")
    return dataclasses.replace(
        table, columns=fitted.columns, values=table.values[:, _among(fitted.columns, table.columns)[:-1]]
    )


def _function(fitted: Problem, function: RewardFunction, tasks: Tasks, world: MDP | Tasks) -> Gathered:
    """From one whose arrays are over the `world`."""
    if function.names != fitted.reward_parameters:
        raise InputError(f"the reward function must have the parameters {list(fitted.reward_parameters)}, in order")
    shape = (world.n_states, len(world.action_names))[: 1 + (fitted.reward_on == "pair")]
    if function.shape != shape:
        raise InputError(f"the reward function must give the shape {shape}, got {function.shape}")
    state, action = _among(tasks.states, world.states)[:-1], _among(tasks.actions, world.action_names)[:-1]
    for at in np.intersect1d(np.flatnonzero(state < 0), tasks.named_places.state):
        raise InputError(f"the scenario brings state {tasks.states[at]!r}, to which the function gives no reward")
    for at in np.intersect1d(np.flatnonzero(action < 0), tasks.pairs.action) if len(shape) > 1 else ():
        raise InputError(f"the scenario brings action {tasks.actions[at]!r}, to which the function gives no reward")
    index = state.clip(0) if len(shape) == 1 else np.add.outer(state.clip(0) * shape[1], action.clip(0))
    return Gathered(function, index, function.names)


def _relabelled(table: TaskTable, states: Labels, actions: Labels) -> TaskTable:
    """Without the rows of labels that are not among these."""
    state, action = _among(table.states, states), _among(table.actions, actions)
    positions = {"state": state, "action": action, "next_state": state}
    keys = {name: own[old] for name, own in positions.items() if (old := getattr(table, name)) is not None}
    kept = np.flatnonzero(np.min(list(keys.values()), axis=0) >= 0)
    rows: dict[str, Any] = {
        name: one[kept] for name, one in {**keys, "task": table.task, "values": table.values}.items()
    }
    return dataclasses.replace(table, states=states, actions=actions, origin=table.origin.among(kept), **rows)


def _joined(known: Labels, others: Labels) -> Labels:
    new = [label for label in others if known.find(label) < 0]
    return Labels([*known, *new]) if new else known


def _among(labels: Labels, known: Labels) -> Positions:
    """Each one's position or −1, and then −1, so that the position −1 stays so."""
    return np.array([*map(known.find, labels), -1])
