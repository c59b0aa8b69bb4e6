"""What an agent is shown: the world under one value of the parameters, one decision in it, and what came of that."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.tracing import namespace, pytree, static
from jbirl.model.agents.places import Places

ByAction = Float[Array, "places actions"]
ByPlace = Float[Array, " places"]
Number = Float[Array, ""]
Index = Int[Array, ""]


class UnseenMoveError(InputError):
    """Raised while an agent is traced, where it is not known which row is at fault."""


@pytree
class World:
    """The world and its reward, as JAX arrays. Tables hold 0 for an illegal action.

    Their rows are *places*: a state in a task, and with a horizon at a step. In one world without a horizon, the
    places are the states. Their columns are the world's actions, in the order of `actions`.
    """

    places: Places = static()
    reward: ByAction
    """What each action is expected to pay at once."""
    final: ByPlace
    """What each place is worth if it is terminal."""
    discount: Number
    # Q and V, if they were solved for.
    planned: tuple[ByAction, ByPlace] | None
    # Where the reward depends on where a move leads: that of arriving at each place, or that of each transition.
    on_arrival: ByPlace | None
    on_move: Float[Array, " transitions"] | None
    # Of each transition, where they depend on θ.
    believed: Float[Array, " transitions"] | None
    outcome_weights: dict[str, Number] = dataclasses.field(default_factory=dict)
    """Of each outcome, for an agent that `weighs_outcomes`."""

    @property
    def states(self) -> Labels:
        """The labels of the states, which mean the same in every task."""
        return self.places.states

    @property
    def actions(self) -> Labels:
        """The labels of the actions."""
        return self.places.actions

    @property
    def tasks(self) -> Labels:
        """The labels of the tasks, if there are any."""
        return self.places.tasks

    @property
    def state(self) -> Int[Array, " places"]:
        """Each place's position in `states`."""
        return jnp.asarray(self.places.state)

    @property
    def legal(self) -> Bool[Array, "places actions"]:
        """The actions on offer."""
        return jnp.asarray(self.places.legal)

    @property
    def terminal(self) -> Bool[Array, " places"]:
        """Where episodes end."""
        return jnp.asarray(self.places.mdp.terminal)

    @property
    def q(self) -> ByAction:
        """Q of the best plan, for a part that `plans`."""
        return self._planned()[0]

    @property
    def values(self) -> ByPlace:
        """V of that plan."""
        return self._planned()[1]

    @property
    def successors(self) -> Int[Array, "places actions successors"]:
        """The places that each action may lead to."""
        return jnp.asarray(self.places.successors[0])

    @property
    def probabilities(self) -> Float[Array, "places actions successors"]:
        """The chance of each of those. It is 0 for the padding."""
        listed = self.places.probabilities if self.believed is None else self.believed
        return jnp.asarray(namespace(listed).pad(listed, (1, 0))[self.places.successors[1]], self.reward.dtype)

    def expected(self, values: ByPlace) -> ByAction:
        """Σ P(s' | s, a) · values(s')."""
        return (self.probabilities * values[self.successors]).sum(-1)

    def _planned(self) -> tuple[ByAction, ByPlace]:
        if self.planned is None:
            raise InputError("Q and V are solved for only where the class says `plans = True`")
        return self.planned


@pytree
class Situation:
    """One decision, before it is made."""

    world: World
    place: Index
    """The row of the world's tables."""
    columns: dict[str, Number]
    """This decision's value of each of the agent's `columns`."""

    @property
    def state(self) -> Index:
        """The position in `world.states`."""
        return self.world.state[self.place]

    @property
    def task(self) -> Index:
        """The position in `world.tasks`."""
        return jnp.asarray(self.world.places.task)[self.place]

    @property
    def legal(self) -> Bool[Array, " actions"]:
        """The actions on offer."""
        return self.world.legal[self.place]

    @property
    def reward(self) -> Float[Array, " actions"]:
        """What each action is expected to pay at once."""
        return self.world.reward[self.place]

    @property
    def q(self) -> Float[Array, " actions"]:
        """Each action's value under the best plan, for an agent that `plans`."""
        return self.world.q[self.place]


@pytree
class Step:
    """A decision that has been made, and what came of it."""

    here: Situation
    """Where it was made."""
    action: Index
    """The position in `world.actions`."""
    outcomes: dict[str, Number]
    """Its value of each of the agent's `outcomes`."""
    is_last: Bool[Array, ""]
    """Whether the episode has no further decision."""
    # None if the data do not always show it.
    reached: Index | None

    @property
    def state(self) -> Index:
        """As `here.state`."""
        return self.here.state

    @property
    def next_place(self) -> Index:
        """The place that it led to."""
        if self.reached is None:
            raise UnseenMoveError(
                "this agent learns from where each decision led, and the demonstrations do not always show that; "
                "add a column 'next_state', or end each episode with the state that it reached"
            )
        return self.reached

    @property
    def next_state(self) -> Index:
        """That place's position in `world.states`."""
        return self.here.world.state[self.next_place]

    @property
    def ended(self) -> Bool[Array, ""]:
        """Whether that place is terminal."""
        return self.here.world.terminal[self.next_place]

    @property
    def reward(self) -> Number:
        """What it paid, with any outcomes that have weights, and apart from what a terminal place is worth."""
        weights = self.here.world.outcome_weights
        return sum((weight * self.outcomes[name] for name, weight in weights.items()), self._paid_by_world)

    @property
    def _paid_by_world(self) -> Number:
        world, pair = self.here.world, (self.here.place, self.action)
        if world.on_arrival is not None:
            return world.on_arrival[self.next_place]
        if world.on_move is None:
            return world.reward[pair]
        transitions: Any = jnp.asarray(world.places.successors[1])[pair]
        return (jnp.pad(world.on_move, (1, 0))[transitions] * (world.successors[pair] == self.next_place)).sum()
