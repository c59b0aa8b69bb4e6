"""Transition probabilities that depend on parameters: unknown ones, or those that the expert believes in."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.digest import digest, rounded
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, counted
from jbirl.mdp.mdp import MDP, ListedMoves
from jbirl.model.parameters.prior_text import OnePrior, describe_prior, prior_fingerprint
from jbirl.model.parameters.priors import JointPrior
from jbirl.model.parameters.simplices import Simplices
from jbirl.model.rewards import Gathered, RewardFunction, rewards_on_host

if TYPE_CHECKING:
    from jbirl.mdp.tasks import Tasks

BELIEFS_PROBED, SUM_TOLERANCE = 16, 1e-4


class Beliefs:
    """The probabilities that the expert plans with, as any differentiable JAX function of named parameters.

    `priors` maps each name to its prior, and `function` takes a vector of them in that order. It gives
    P[state, action, next_state], with a first axis of tasks if they differ, or one probability for each of
    `mdp.transitions`. The world itself keeps its own probabilities, unless the beliefs `are_true`: then the observed
    moves inform the parameters too.
    """

    def __init__(
        self, function: Callable[[Array], Array], priors: Mapping[Any, OnePrior], *, are_true: bool = False
    ) -> None:
        if not (isinstance(priors, Mapping) and priors):
            raise InputError("beliefs need a mapping from each of their parameters' names to its prior")
        self.function, self.priors, self.are_true = RewardFunction(function, priors), dict(priors), are_true


@dataclasses.dataclass(frozen=True, eq=False)
class Dynamics:
    """The world's own parameters, and the probability that they give each of its listed moves."""

    names: Labels
    prior: JointPrior
    probabilities: Gathered
    beliefs: Beliefs | None = None
    """None if the parameters are the unknown probabilities themselves."""
    is_whole: bool = True
    """False for some of the moves of a larger world."""

    @staticmethod
    def unknown(world: MDP | Tasks) -> Dynamics:
        moves = world.listed_moves
        simplices, index = Simplices.of(moves.pair)
        labels, free = move_labels(world), np.flatnonzero(index < simplices.size)
        tasks = labels.get("task", np.full(len(index), ""))
        parts = (column[free].tolist() for column in (labels["next_state"], labels["state"], labels["action"], tasks))
        names = Labels(
            f"P({reached} | {state}, {action}){task and ' in task '}{task}"
            for reached, state, action, task in zip(*parts, strict=True)
        )
        return Dynamics(names, JointPrior.of(simplices, len(free)), Gathered(simplices, index, Labels()))

    @staticmethod
    def believed(world: MDP | Tasks, beliefs: Beliefs) -> Dynamics:
        if world.is_uncertain and not beliefs.are_true:
            raise InputError("beliefs need a world whose own probabilities are known, unless they `are_true`")
        names, moves = beliefs.function.names, world.listed_moves
        index = _places_of(moves, beliefs.function.shape, world)
        prior = JointPrior.over(names, beliefs.priors)
        dynamics = Dynamics(names, prior, Gathered(beliefs.function, index, Labels()), beliefs)
        for probabilities in dynamics.on_host(prior.sample([0], BELIEFS_PROBED).draws):
            sums = np.bincount(moves.pair, probabilities)[moves.pair]
            for at in np.flatnonzero(~(probabilities >= 0) | ~(np.abs(sums - 1) < SUM_TOLERANCE)):
                raise InputError(
                    f"under some of their prior, the beliefs are no probabilities at state "
                    f"{world.states[moves.state[at]]!r}, action {world.action_names[moves.action[at]]!r}: those of the "
                    f"successors that the world lists must be 0 or more and sum to 1, and they sum to {sums[at]:.6g}"
                )
        return dynamics

    @property
    def are_true(self) -> bool:
        """Whether the world moves by them, so that its observed moves inform them."""
        return self.beliefs is None or self.beliefs.are_true

    def at(self, moves: Int[np.ndarray, " some"]) -> Dynamics:
        some = Gathered(self.probabilities.whole, self.probabilities.index[moves], Labels())
        return dataclasses.replace(self, probabilities=some, is_whole=False)

    def on_host(self, parameters: Float[np.ndarray, "draws parameters"]) -> Float[np.ndarray, "draws moves"]:
        whole, index = self.probabilities.whole, self.probabilities.index
        if isinstance(whole, Simplices):
            return np.asarray(whole(parameters.T.astype(float)))[index].T
        return rewards_on_host(self.probabilities, parameters.astype(float))

    @property
    def fingerprint(self) -> str:
        if self.beliefs is None:
            return digest(len(self.names))
        probed = rounded(self.on_host(self.prior.sample([0], BELIEFS_PROBED).draws))
        return digest(self.names, prior_fingerprint(self.beliefs.priors), self.beliefs.are_true, probed)

    def describe(self) -> str:
        if self.beliefs is None:
            return f"unknown, with {counted(len(self.names), 'free parameter')}, uniform for each pair"
        return (
            f"a function{'' if self.are_true else ' that the expert believes'}, {describe_prior(self.beliefs.priors)}"
        )


def move_labels(world: MDP | Tasks) -> dict[str, np.ndarray]:
    """The columns that name the listed moves. One that all tasks share has an empty task."""
    moves, states = world.listed_moves, world.states.to_array()
    columns = {"state": states[moves.state], "action": world.action_names.to_array()[moves.action]}
    columns["next_state"] = states[moves.next_state]
    if isinstance(world, MDP) or (moves.task < 0).all():
        return columns
    return {"task": np.append(world.names.to_array(), "")[moves.task], **columns}


def _places_of(moves: ListedMoves, shape: tuple[int, ...], world: MDP | Tasks) -> Int[np.ndarray, " moves"]:
    """Where each listed move is in a function's flattened result."""
    dense = world.n_states, len(world.action_names), world.n_states
    if shape == moves.pair.shape:
        return np.arange(len(moves.pair))
    if shape == dense:
        return np.asarray(np.ravel_multi_index(moves[2:], dense))
    if not isinstance(world, MDP) and shape == (len(world), *dense) and (moves.task >= 0).all():
        return np.asarray(np.ravel_multi_index(moves[1:], shape))
    raise InputError(f"beliefs must give probabilities of the shape {dense} or {moves.pair.shape}, got {shape}")


def dynamics_of(world: MDP | Tasks, demos: Any, beliefs: Beliefs | None) -> Dynamics | None:
    if isinstance(beliefs, Beliefs):
        return Dynamics.believed(world, beliefs)
    if beliefs is not None:
        raise InputError(f"beliefs must be jbirl.Beliefs, got {type(beliefs).__name__}")
    if world.is_uncertain and not demos.has_moves:
        raise InputError(
            "the world's probabilities are unknown, and no observed move can inform them: that takes demonstrations "
            "with a column 'next_state', or with 'episode' and 'step' (segments do not count, since they may be made "
            "up). Or give transitions with a column 'probability'"
        )
    return Dynamics.unknown(world) if world.is_uncertain else None


def in_lanes(probabilities: Gathered, parameters: Float[Array, "parameters lanes"]) -> Float[Array, "moves lanes"]:
    """Never quite 0, since a listed move stays possible."""
    found = jax.vmap(probabilities, -1, -1)(parameters).astype(parameters.dtype)
    return jnp.maximum(found, math.sqrt(jnp.finfo(found.dtype).tiny))
