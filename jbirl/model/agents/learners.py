"""Agents who learn a table Q(state, action) from what happens to them (Sutton and Barto 2018, chapters 6 and 12).

    logit(a) = α·[(1 − w)·Q(s, a) + w·L(s, a)] + κ·h(s, a)
    δ = r + γ·N − Q(s, a),    Q += η·δ·e

L looks one step ahead through the transitions, h remembers recent choices, and e holds the eligibility traces.
"""

from __future__ import annotations

from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jbirl.core.errors import InputError
from jbirl.core.wording import either
from jbirl.mdp.q_learning import prediction_error, value_ahead
from jbirl.model.agents.agent import Agent
from jbirl.model.agents.world import Index, Number, Situation, Step, World
from jbirl.model.parameters.declared import Parameter

Table = Float[Array, "rows actions"]
Flag = Bool[Array, ""] | bool


class Choice(NamedTuple):
    """A decision to be learnt from, once the value of what follows it is known."""

    place: Index
    action: Index
    reward: Number
    is_due: Flag


class Knowledge(NamedTuple):
    """What a learner has no use for is None."""

    q: Table
    traces: Table | None
    recent: Table | None
    waiting: Choice | None = None


class QLearning(Agent):
    """Moves the value of each choice towards its reward plus the best value that follows.

    Each setting is a number or a prior. `negative_rate` takes the place of `learning_rate` where the error is below 0.
    `outcomes` names the columns that say what a decision paid, each of which has a weight among the reward's
    parameters. It starts afresh whenever the column `reset` changes. With `values_by="action"`, all states share one
    value for each action. To change what a decision is worth to it, override `utility`.
    """

    name = "q-learning"
    weighs_outcomes = True
    optional = (
        *Agent.optional,
        *("negative_rate", "trace", "forgetting", "initial_value", "lookahead", "stickiness", "stickiness_rate"),
    )

    learning_rate = Parameter("uniform:0,1", 0, 1)
    negative_rate = Parameter(None, 0, 1)  # type: ignore[arg-type]
    trace = Parameter(0.0, 0, 1)
    forgetting = Parameter(0.0, 0, 1)
    initial_value = Parameter(0.0)
    lookahead = Parameter(0.0, 0, 1)
    stickiness = Parameter(0.0)
    stickiness_rate = Parameter(1.0, 0, 1)

    values_by: ClassVar[Literal["state", "action"]] = "state"

    def start(self, world: World) -> Knowledge:
        states, actions = int(_rows(world).max()) + 1, len(world.actions)
        zeros = jnp.zeros((states if self.values_by == "state" else 1, actions), world.reward.dtype)
        recent = jnp.zeros((states, actions), zeros.dtype) if self.has("stickiness") else None
        return Knowledge(zeros + self.initial_value, zeros if self.has("trace") else None, recent)

    def logits(self, known: Knowledge, here: Situation) -> Float[Array, " actions"]:
        logits = self.alpha * self.values(known, here)
        if known.recent is None:
            return logits
        return logits + self.stickiness * known.recent[jnp.asarray(_rows(here.world))[here.place]]

    def update(self, known: Knowledge, step: Step) -> Knowledge:
        choice = Choice(step.here.place, step.action, self.utility(step), True)
        known = self.learnt(known, step.here.world, choice, self.best(known.q, step.here.world, step.next_place))
        return self.moved_on(known, step)

    def explain(self, known: Knowledge, step: Step, next_action: Index) -> dict[str, Number]:
        ahead = self.best(known.q, step.here.world, step.next_place)
        value = self.values(known, step.here)[step.action]
        return {"value": value, "prediction_error": self.error(known.q, step, ahead)}

    def utility(self, step: Step) -> Number:
        """r: what the decision paid."""
        return step.reward

    def values(self, known: Knowledge, here: Situation) -> Float[Array, " actions"]:
        """(1 − w)·Q + w·L."""
        world, learnt = here.world, known.q[self.row(here.world, here.place)]
        if not self.has("lookahead"):
            return learnt
        successors, chances = world.successors[here.place], world.probabilities[here.place]
        planned = here.reward + world.discount * (chances * self.best(known.q, world, successors)).sum(-1)
        leads_on = jnp.asarray(world.places.leads_on)[here.place]
        return learnt + self.lookahead * jnp.where(leads_on, planned - learnt, 0)

    def best(self, q: Table, world: World, place: Any) -> Any:
        """max Q at some places, or what a terminal one is worth."""
        return value_ahead(q[self.row(world, place)], world.legal[place], world.final[place])

    def error(self, q: Table, step: Step, ahead: Number) -> Number:
        value = q[self.row(step.here.world, step.here.place), step.action]
        return prediction_error(value, self.utility(step), step.here.world.discount, ahead)

    def learnt(self, known: Knowledge, world: World, choice: Choice, ahead: Number) -> Knowledge:
        """After learning from a choice, if it is due, where `ahead` is the value of what followed it."""
        q, traces, row = known.q, known.traces, self.row(world, choice.place)
        before, is_taken = q[row], jnp.arange(q.shape[1]) == choice.action
        error = prediction_error(before[choice.action], choice.reward, world.discount, ahead)
        rate = self.learning_rate
        if self.has("negative_rate"):
            rate = jnp.where(error < 0, self.negative_rate, rate)
        change = jnp.where(choice.is_due, rate * error, 0)
        if traces is None:
            return known._replace(q=q.at[row].add(jnp.where(is_taken, change, self.fading(before, world, choice))))
        decayed = (world.discount * self.trace * traces).at[row, choice.action].set(1)
        q = q + change * decayed
        if self.has("forgetting"):
            q = q.at[row].add(jnp.where(is_taken, 0, self.fading(q[row], world, choice)))
        return known._replace(q=q, traces=jnp.where(choice.is_due, decayed, traces))

    def fading(self, values: Float[Array, " actions"], world: World, choice: Choice) -> Any:
        """How far the values of the actions on offer move back towards the initial value."""
        if not self.has("forgetting"):
            return 0.0
        return jnp.where(world.legal[choice.place] & choice.is_due, self.forgetting * (self.initial_value - values), 0)

    def moved_on(self, known: Knowledge, step: Step) -> Knowledge:
        """With the choice among the recent ones, and no traces left at the end of an episode."""
        if known.traces is not None:
            known = known._replace(traces=jnp.where(step.is_last, 0, known.traces))
        if known.recent is None:
            return known
        row, is_taken = (
            jnp.asarray(_rows(step.here.world))[step.here.place],
            jnp.arange(known.q.shape[1]) == step.action,
        )
        return known._replace(recent=known.recent.at[row].add(self.stickiness_rate * (is_taken - known.recent[row])))

    def row(self, world: World, place: Any) -> Any:
        """Of Q."""
        return jnp.asarray(_rows(world) * (self.values_by == "state"))[place]

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"values_by": self.values_by}

    def check(self) -> None:
        super().check()
        if self.values_by not in ("state", "action"):
            raise InputError(f"{either('values_by', '--values-by')} is 'state' or 'action', got {self.values_by!r}")


class Sarsa(QLearning):
    """As `QLearning`, but towards the value of the choice that it makes next, for which the update waits."""

    name = "sarsa"

    def start(self, world: World) -> Knowledge:
        nowhere, nothing = jnp.zeros((), jnp.int32), jnp.zeros((), world.reward.dtype)
        return super().start(world)._replace(waiting=Choice(nowhere, nowhere, nothing, False))

    def update(self, known: Knowledge, step: Step) -> Knowledge:
        known, world = self.caught_up(known, step), step.here.world
        # An episode's last choice has no next one to wait for.
        choice = Choice(step.here.place, step.action, self.utility(step), step.is_last)
        known = self.learnt(known, world, choice, self.best(known.q, world, step.next_place))
        return self.moved_on(known._replace(waiting=choice._replace(is_due=~step.is_last)), step)

    def explain(self, known: Knowledge, step: Step, next_action: Index) -> dict[str, Number]:
        q, world = self.caught_up(known, step).q, step.here.world
        taken = q[self.row(world, step.next_place), next_action]
        error = self.error(q, step, jnp.where(step.is_last, self.best(q, world, step.next_place), taken))
        return super().explain(known, step, next_action) | {"prediction_error": error}

    def caught_up(self, known: Knowledge, step: Step) -> Knowledge:
        """After learning from the choice that was waiting for this one."""
        assert known.waiting is not None
        taken = known.q[self.row(step.here.world, step.here.place), step.action]
        return self.learnt(known, step.here.world, known.waiting, taken)


def _rows(world: World) -> np.ndarray:
    """Each place's row in a table by state. A state that is always terminal needs none, and is given the first."""
    places = world.places
    deciding = np.unique(places.state[places.legal.any(axis=1)])
    return np.where(np.isin(places.state, deciding), np.searchsorted(deciding, places.state), 0).astype(np.int32)
