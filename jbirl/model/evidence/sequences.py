"""The choices of an agent that remembers, or that sees more than its place: one decision after another."""

from __future__ import annotations

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.errors import InputError
from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.model.agents.agent import Agent, Memory, masked_logits
from jbirl.model.agents.choice_rule import log_choices
from jbirl.model.agents.world import Situation, Step, World
from jbirl.model.evidence.observations import Behaviour, Observations, in_each_lane, without_padding


class Lived(NamedTuple):
    """What an agent is shown of each decision. Actions are positions in the world's labels."""

    place: Int[AnyArray, "*decisions"]
    action: Int[AnyArray, "*decisions"]
    reached: Int[AnyArray, "*decisions"] | None
    is_last: Bool[AnyArray, "*decisions"]
    columns: dict[str, Float[AnyArray, "*decisions"]]
    outcomes: dict[str, Float[AnyArray, "*decisions"]]

    def situation(self, world: World) -> Situation:
        return Situation(world, jnp.asarray(self.place), self.columns)  # type: ignore[arg-type]

    def step(self, world: World) -> Step:
        return Step(self.situation(world), self.action, self.outcomes, self.is_last, self.reached)  # type: ignore[arg-type]


@pytree
class Sequences(Observations):
    """An observation for each decision. A sequence is a subject's life, or without a memory a single decision."""

    sees_world: ClassVar[bool] = True

    lived: Lived
    # 1 + the action that the episode took last, or 0.
    last: Int[AnyArray, "steps sequences"]
    agent: Agent = static()

    @staticmethod
    def of(agent: Agent, demos: Demonstrations, *, shows_moves: bool) -> tuple[Sequences, Int[np.ndarray, " rows"]]:
        """And where each row of the unrolled `demos` is among the flattened observations."""
        table = demos.table
        order = np.lexsort((table.episode, table.subject))
        lived = table.take(order)
        is_first = np.diff(table.episode[order], prepend=-1) != 0
        sequence = np.unique(lived.subject, return_inverse=True)[1] if agent.remembers else np.arange(len(order))
        step, width = rank_in_group(sequence), int(sequence.max()) + 1

        def in_sequences(values: np.ndarray) -> np.ndarray:
            laid_out = np.zeros((step.max() + 1, width), values.dtype)
            laid_out[step, sequence] = values
            return laid_out

        seen: list[Any] = [{name: lived.columns[name] for name in names} for names in (agent.columns, agent.outcomes)]
        reached = where_each_led(demos)[order].clip(0) if shows_moves else None
        rows = Lived(lived.state, lived.action, reached, np.roll(is_first, -1), *seen)
        counts, last = in_sequences(1.0 * lived.weights), np.where(is_first, 0, 1 + np.roll(lived.action, 1))
        sequences = Sequences(counts, 0 * counts, jax.tree.map(in_sequences, rows), in_sequences(last), agent.form)
        return sequences, (step * width + sequence)[np.argsort(order)]

    def log_policies(self, world: World, behaviour: Behaviour) -> Float[Array, "actions steps sequences lanes"]:
        lived = without_padding(self.counts, self.lived)

        def of_sequence(agent: Agent, world: World, lived: Lived, counts: Array) -> Array:
            def decide(memory: Memory, now: tuple[Lived, Array]) -> tuple[Memory, Array]:
                later = remembered(agent, memory, now[0].step(world))
                kept = jax.tree.map(lambda new, old: jnp.where(now[1] > 0, new, old), later, memory)
                return kept, masked_logits(agent, memory, now[0].situation(world))

            return jax.lax.scan(decide, first_memory(agent, world), (lived, counts))[1]

        def of_all(lived: Lived, counts: Any) -> Array:
            return in_each_lane(
                functools.partial(of_sequence, lived=lived, counts=counts), self.agent, world, behaviour
            )

        logits = jnp.moveaxis(jax.vmap(of_all, 1, 2)(lived, self.counts), 1, 0)
        return log_policy_from(logits, world.legal.sum(axis=1)[lived.place, None], self.last[..., None], behaviour)

    def log_probabilities(self, world: World, behaviour: Behaviour) -> Float[Array, "steps sequences lanes"]:
        logs = self.log_policies(world, behaviour)
        return jnp.where((jnp.arange(len(logs))[:, None, None] == self.lived.action)[..., None], logs, 0).sum(0)


def log_policy_from(logits: Float[Array, "actions *rest"], options: Array, last: Any, behaviour: Behaviour) -> Array:
    """With any habit and lapses. `last` is 1 + the action that the episode took last, or 0."""
    habit = None
    if "repeat" in behaviour.settings:
        habit = (jnp.arange(1, len(logits) + 1).reshape(-1, *[1] * jnp.ndim(last)) == last) * behaviour.settings[
            "repeat"
        ]
    return log_choices(logits, 1.0, behaviour.log_lapse, -jnp.log(options.clip(1)).astype(logits.dtype), habit)


def first_memory(agent: Agent, world: World) -> Memory:
    return jax.tree.map(jnp.asarray, agent.start(world))


def remembered(agent: Agent, memory: Memory, step: Step) -> Memory:
    def shapes(tree: Any) -> Any:
        return jax.tree.map(lambda x: f"{'whole ' * (jnp.result_type(x).kind != 'f')}numbers {jnp.shape(x)}", tree)

    later = agent.update(memory, step)
    if shapes(later) != shapes(memory):
        raise InputError(
            f"{agent.name}.update must give a memory like the one that it was given: it turned {shapes(memory)} into "
            f"{shapes(later)}"
        )
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), later, memory)


def where_each_led(demos: Demonstrations) -> Int[np.ndarray, " rows"]:
    """The next state, if it was seen, or is the only one possible, or is that of the episode's next row; or −1."""
    mdp, (episode, state, column, reached) = demos.mdp, demos.steps
    order, following = np.argsort(episode, kind="stable"), np.full(len(state), UNSEEN)
    goes_on = np.diff(episode[order]) == 0
    following[order[:-1][goes_on]] = state[order[1:][goes_on]]
    following[mdp.probability(state, column, following.clip(0)) == 0] = UNSEEN
    moves = mdp.transitions
    pairs, wanted = (one.astype(np.int64) * mdp.n_actions + other for one, other in (moves[:2], (state, column)))
    first, end = np.searchsorted(pairs, wanted), np.searchsorted(pairs, wanted, "right")
    return np.where(reached != UNSEEN, reached, np.where(end - first == 1, moves.next_state[first], following))


def shows_moves(demos: Demonstrations) -> bool:
    """Whether it is known where each decision led, other than each subject's last."""
    table = demos.table
    order = np.lexsort((table.episode, table.subject))
    return bool((where_each_led(demos)[order[:-1]] != UNSEEN)[np.diff(table.subject[order]) == 0].all())


def require_readable(agent: Agent, demos: Any) -> None:
    """Refuse demonstrations that lack what this agent reads."""
    table = demos.table
    if agent.is_stationary or not len(table):
        return
    if agent.remembers and table.count is not None:
        raise InputError(f"{agent.name} remembers, so it needs each decision in order, which counts do not have")
    if agent.remembers and not table.is_ordered:
        raise InputError(
            f"{agent.name} remembers, and the order of the episodes is ambiguous, since a subject's numbers for them "
            "start again; number them in the order lived"
        )
    if (table.action == UNSEEN).any():
        raise InputError(f"{agent.name} needs every decision's action, and some show only where they led")
    for name in (*agent.columns, *agent.outcomes):
        if name not in table.columns:
            raise InputError(
                f"{agent.name} reads the column {name!r}, which the demonstrations do not hold; "
                f"read them with keep=[{name!r}]"
            )
        if table.columns[name].dtype.kind != "f":
            raise InputError(f"{agent.name} reads the column {name!r}, which must hold numbers")
        demos.origin.refuse(~np.isfinite(table.columns[name]), f"the {name} is missing, or is not a finite number")
