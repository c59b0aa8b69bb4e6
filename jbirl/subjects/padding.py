"""Worlds made equal in size, so that one compiled program solves them all."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jbirl.labels import Labels
from jbirl.mdp.kernel import Kernel
from jbirl.mdp.mdp import MDP, Transitions
from jbirl.mdp.moves import SparseMoves
from jbirl.model.problem import Problem
from jbirl.model.rewards import Features, Gathered

T = TypeVar("T")


class PaddedWorld(MDP):
    """Its moves always have one layout, since each layout would need a program of its own."""

    @functools.cached_property
    def swept_kernel(self) -> Kernel:
        return Kernel.build(*self.transitions, self.legal, layout=SparseMoves.build)


def grown(array: Any, shape: Sequence[int], filling: float = 0) -> np.ndarray:
    """With `filling` at the ends of its first axes."""
    array = np.asarray(array)
    larger = np.full((*shape, *array.shape[len(shape) :]), filling, array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


def stacked(trees: Sequence[T], axis: int = 0) -> T:
    """Each leaf padded with zeros to the largest. In kernels and in evidence those stand for nothing."""

    def stack(*leaves: Any) -> np.ndarray:
        shape = np.max([np.shape(leaf) for leaf in leaves], axis=0).astype(int)
        return np.stack([leaf if np.shape(leaf) == tuple(shape) else grown(leaf, shape) for leaf in leaves], axis)

    return jax.tree.map(stack, *trees)


def equally_large(worlds: Sequence[Problem]) -> Sequence[Problem]:
    """Each with further states that nothing leads to: one with every slot in use, and terminal ones."""
    if len(worlds) == 1:
        return worlds
    states, actions = np.max([world.mdp.legal.shape for world in worlds], axis=0)
    slots = max(world.mdp.legal.sum(axis=1).max() for world in worlds)
    return [_padded(world, states + 2, actions, slots) for world in worlds]


def _padded(world: Problem, states: int, actions: int, slots: int) -> Problem:
    mdp, shape = _padded_world(world.mdp, states, actions, slots), (states, actions)[: 1 + (world.reward_on == "pair")]
    moves, model, reward = [len(mdp.transitions.state)], world.model, world.reward
    if isinstance(reward, Features):
        by_transition = None if reward.by_transition is None else grown(reward.by_transition, moves)
        reward = Features(grown(reward.values, shape), reward.names, by_transition)
    elif isinstance(reward, Gathered):
        reward = Gathered(reward.whole, grown(reward.index, shape), reward.names)
    if world.dynamics is not None:
        model["beliefs"] = world.dynamics.at(grown(np.arange(moves[0] - slots), moves))
    demos = dataclasses.replace(world.demos, mdp=mdp, counts=grown(world.demos.counts, mdp.legal.shape))
    preferences = world.preferences and dataclasses.replace(
        world.preferences, states=mdp.states, actions=mdp.action_names
    )
    return Problem(mdp, demos, reward=reward, preferences=preferences, **model)


def _padded_world(mdp: MDP, states: int, actions: int, slots: int) -> MDP:
    extra = np.full(slots, mdp.n_states), np.arange(slots), np.full(slots, states - 1), np.ones(slots)
    transitions = Transitions(
        *(np.append(own, more).astype(own.dtype) for own, more in zip(mdp.transitions, extra, strict=True))
    )
    packing = mdp.packing and mdp.packing._replace(action=grown(mdp.packing.action, (states, actions), -1))
    labels = Labels([*mdp.states, *(f"padding {number}" for number in range(mdp.n_states, states))])
    columns = Labels([*mdp.actions, *(f"#{rank}" for rank in range(mdp.n_actions, actions))])
    return PaddedWorld(
        labels,
        columns,
        transitions,
        mdp.discount,
        packing=packing,
        horizon=mdp.horizon,
        unknown=mdp.unknown,
        dead_ends=mdp.dead_ends,
    )
