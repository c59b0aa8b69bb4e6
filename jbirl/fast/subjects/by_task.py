"""Each subject solves only the tasks that it did. Tasks of about one size are padded to share one compiled loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jbirl.core.labels import Labels
from jbirl.core.stacking import grown
from jbirl.fast import planners
from jbirl.fast.shortcut import ANY_PLANNER, shortcut
from jbirl.mdp.glued import Glued
from jbirl.mdp.kernel import Kernel
from jbirl.mdp.mdp import MDP, Transitions
from jbirl.mdp.moves import SparseMoves
from jbirl.model.model import Model
from jbirl.model.rewards import Features, Gathered
from jbirl.model.subject_likelihood import Blocks, without_data

MAX_PADDING = 3


@shortcut(ANY_PLANNER | {"tasks"})
def by_task(pooled: Model) -> tuple[Blocks, ...] | None:
    if not pooled.has_tasks:
        return None
    groups = _alike(_worlds(pooled))
    return tuple(Blocks.of(alike, list(map(planners.world_likelihood, alike)), pooled.subjects) for alike in groups)


def _worlds(pooled: Model) -> list[Model]:
    """One for each task with data. Tasks are glued where a preference compares their segments."""
    used, part, size = pooled.used, np.arange(len(pooled.mdp)), len(pooled.mdp)
    if (preferences := pooled.preferences) is not None:
        ends = [preferences.task_of_segment[side] for side in preferences.judged[:2]]
        part = connected_components(coo_array((np.ones(len(ends[0])), ends), (size, size)), directed=False)[1]
    glued = (Glued.of(pooled.mdp, used[part[used] == one]) for one in np.unique(part[used]))
    return [world for one in glued if (world := pooled.on(one)).subjects]


def _alike(worlds: list[Model]) -> Iterator[list[Model]]:
    """Groups that are equal in size, and have one kind of kernel."""
    left = sorted(worlds, key=lambda world: -world.mdp.legal.size)
    while left:
        near = [world for world in left if MAX_PADDING * world.mdp.legal.size >= left[0].mdp.legal.size]
        left, kinds = left[len(near) :], dict[Any, list[Model]]()
        for world in _equally_large(near):
            likelihood = planners.world_likelihood(world)
            kinds.setdefault((jax.tree.structure(without_data(likelihood)), likelihood.may_be_zero), []).append(world)
        yield from kinds.values()


class PaddedWorld(MDP):
    """Its moves always have one layout, since each layout would need a program of its own."""

    @functools.cached_property
    def swept_kernel(self) -> Kernel:
        return Kernel.build(*self.transitions, self.legal, layout=SparseMoves.build)


def _equally_large(worlds: Sequence[Model]) -> Sequence[Model]:
    """Each with further states that nothing leads to: one with every slot in use, and terminal ones."""
    if len(worlds) == 1:
        return worlds
    states, actions = np.max([world.mdp.legal.shape for world in worlds], axis=0)
    slots = max(world.mdp.legal.sum(axis=1).max() for world in worlds)
    return [_padded(world, states + 2, actions, slots) for world in worlds]


def _padded(world: Model, states: int, actions: int, slots: int) -> Model:
    mdp, shape = _padded_world(world.mdp, states, actions, slots), (states, actions)[: 1 + (world.reward_on == "pair")]
    moves, reward = [len(mdp.transitions.state)], world.reward
    if isinstance(reward, Features):
        by_transition = None if reward.by_transition is None else grown(reward.by_transition, moves)
        reward = Features(grown(reward.values, shape), reward.names, by_transition)
    elif isinstance(reward, Gathered):
        reward = Gathered(reward.whole, grown(reward.index, shape), reward.names)
    return world.replace(
        **dict.fromkeys(("mdp", "given"), mdp),
        reward=reward,
        demos=dataclasses.replace(world.demos, mdp=mdp),
        preferences=world.preferences
        and dataclasses.replace(world.preferences, states=mdp.states, actions=mdp.action_names),
        dynamics=world.dynamics and world.dynamics.at(grown(np.arange(moves[0] - slots), moves)),
    )


def _padded_world(mdp: MDP, states: int, actions: int, slots: int) -> MDP:
    extra = np.full(slots, mdp.n_states), np.arange(slots), np.full(slots, states - 1), np.ones(slots)
    transitions = Transitions(
        *(np.append(own, more).astype(own.dtype) for own, more in zip(mdp.transitions, extra, strict=True))
    )
    packing = mdp.packing and mdp.packing._replace(action=grown(mdp.packing.action, (states, actions), -1))
    labels = Labels([*mdp.states, *(f"padding {number}" for number in range(mdp.n_states, states))])
    columns = Labels([*mdp.actions, *(f"#{rank}" for rank in range(mdp.n_actions, actions))])
    facts: dict[str, Any] = {name: getattr(mdp, name) for name in ("horizon", "unknown", "dead_ends")}
    return PaddedWorld(labels, columns, transitions, mdp.discount, packing=packing, **facts)
