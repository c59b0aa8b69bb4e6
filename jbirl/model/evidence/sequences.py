"""The choices of an agent that remembers, or that sees more than its place: one decision after another."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.errors import InputError
from jbirl.core.lane_scan import scan_lanes
from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.core.wording import either, option
from jbirl.data.decisions import UNSEEN, Decisions
from jbirl.data.demonstrations import Demonstrations
from jbirl.mdp.kernel import MAX_UNROLLED_SLOTS, log_sum
from jbirl.mdp.moves import PerLane
from jbirl.model.agents.agent import Agent, Memory, masked_logits
from jbirl.model.agents.choice_rule import log_choices, with_habit, with_lapses
from jbirl.model.agents.world import Index, Number, Situation, Step, World
from jbirl.model.evidence.observations import Behaviour, Observations, without_padding


class Lived(NamedTuple):
    """What an agent is shown of each decision. Actions are positions in the world's labels."""

    place: Int[AnyArray, "*decisions"]
    action: Int[AnyArray, "*decisions"]
    reached: Int[AnyArray, "*decisions"] | None
    is_last: Bool[AnyArray, "*decisions"]
    columns: dict[str, Float[AnyArray, "*decisions"]]
    outcomes: dict[str, Float[AnyArray, "*decisions"]]
    next_action: Int[AnyArray, "*decisions"] | None = None

    def situation(self, world: World) -> Situation:
        return Situation(world, jnp.asarray(self.place), self.columns)  # type: ignore[arg-type]

    def step(self, world: World) -> Step:
        return Step(self.situation(world), self.action, self.outcomes, self.is_last, self.reached)  # type: ignore[arg-type]


class Inclinations(NamedTuple):
    """All that the choice rule needs. It is applied to all lanes at once."""

    logits: Float[Array, "actions *decisions"]
    """With any habit, and less the largest."""
    chosen: Float[Array, "*decisions"]
    log_lapse: Float[Array, "*decisions"] | None
    log_uniform: Float[Array, "*decisions"]

    def log_policy(self) -> Float[Array, "actions *decisions"]:
        return self._replace(chosen=self.logits).log_probability()

    def log_probability(self) -> Float[Array, "*decisions"]:
        slots: Any = list(jnp.unstack(self.logits)) if len(self.logits) <= MAX_UNROLLED_SLOTS else self.logits
        return with_lapses(self.chosen - log_sum(slots), self.log_lapse, self.log_uniform)


class Moment(NamedTuple):
    """One decision in one lane, with the memory before it."""

    agent: Agent
    log_lapse: Number | None
    world: World
    memory: Memory
    lived: Lived
    last: Index

    @property
    def step(self) -> Step:
        return self.lived.step(self.world)

    def inclinations(self) -> Inclinations:
        logits = masked_logits(self.agent, self.memory, self.step.here)
        if self.agent.has("repeat"):
            logits = with_habit(logits, 1.0, _is_repeat(len(logits), self.last) * self.agent.repeat)
        logits -= logits.max()
        log_uniform = jnp.asarray(-np.log(self.world.places.legal.sum(axis=1).clip(1)), logits.dtype)[self.lived.place]
        return Inclinations(logits, logits[self.lived.action], self.log_lapse, log_uniform)

    def explained(self) -> dict[str, Number]:
        own = self.agent.explain(self.memory, self.step, self.lived.next_action)  # type: ignore[arg-type]
        return jax.tree.map(jnp.asarray, own)


Look = Callable[[Moment], Any]
Regime = Int[AnyArray, "steps sequences"] | None


@pytree
class Sequences(Observations):
    """An observation for each decision. A sequence is a life, or without a memory a single decision."""

    sees_world: ClassVar[bool] = True

    lived: Lived
    # 1 + the action that the episode took last, or 0.
    last: Int[AnyArray, "steps sequences"]
    agent: Agent = static()
    # False where outcomes are all the reward, which spares the derivative by a table of zeros.
    world_pays: bool = static(default=True)

    @staticmethod
    def of(
        agent: Agent, demos: Demonstrations, *, shows_moves: bool, world_pays: bool = True
    ) -> tuple[Sequences, Int[np.ndarray, " rows"]]:
        """And where each row of the unrolled `demos` is among the flattened observations."""
        table = demos.table
        order = np.lexsort((table.episode, table.subject))
        lived = table.take(order)
        is_first = np.diff(table.episode[order], prepend=-1) != 0
        sequence = _lives(lived, agent)
        step, width = rank_in_group(sequence), int(sequence.max()) + 1

        def in_sequences(values: np.ndarray) -> np.ndarray:
            laid_out = np.zeros((step.max() + 1, width), values.dtype)
            laid_out[step, sequence] = values
            return laid_out

        seen: list[Any] = [{name: lived.columns[name] for name in names} for names in (agent.columns, agent.outcomes)]
        reached = where_each_led(demos)[order].clip(0) if shows_moves else None
        is_last = np.roll(is_first | ((step == 0) & agent.remembers), -1)
        rows = Lived(lived.state, lived.action, reached, is_last, seen[0], seen[1], np.roll(lived.action, -1))
        counts, last = in_sequences(1.0 * lived.weights), np.where(is_first, 0, 1 + np.roll(lived.action, 1))
        sequences = Sequences(
            counts, 0 * counts, jax.tree.map(in_sequences, rows), in_sequences(last), agent.form, world_pays
        )
        return sequences, (step * width + sequence)[np.argsort(order)]

    def log_policies(
        self, world: World, behaviour: Behaviour, regime: Regime = None, regimes: int = 1
    ) -> Float[Array, "actions steps sequences lanes"]:
        """With a `regime` for each decision, `world` and `behaviour` have each of the `regimes`' lanes in turn."""
        return self.along(Moment.inclinations, world, behaviour, regime, regimes, then=Inclinations.log_policy)

    def log_probabilities(
        self, world: World, behaviour: Behaviour, regime: Regime = None, regimes: int = 1
    ) -> Float[Array, "steps sequences lanes"]:
        return self.along(Moment.inclinations, world, behaviour, regime, regimes, then=Inclinations.log_probability)

    def total_by_subject(self, world: World, behaviour: Behaviour, regime: Regime = None, regimes: int = 1) -> PerLane:
        """The subjects are further lanes of the one scan."""
        counts, terms = self.counts[..., None], self.log_probabilities(world, behaviour, regime, regimes)
        return jnp.where(counts > 0, counts * terms, 0).sum((0, 1)).ravel()

    @functools.partial(jax.jit, static_argnames=("look", "regimes", "then"))
    def along(
        self,
        look: Look,
        world: World,
        behaviour: Behaviour,
        regime: Regime = None,
        regimes: int = 1,
        then: Callable[[Any], Any] = lambda found: found,
    ) -> Any:
        """What `look` makes of each decision, and `then` of them all: [..., steps, sequences, any subjects, lanes]."""
        (steps, sequences, *subjects), dtype = self.counts.shape, behaviour.alpha.dtype
        lanes = sequences, *subjects, behaviour.alpha.size // (regimes * math.prod(subjects))
        unpaid: dict[str, Any] = {} if self.world_pays else dict.fromkeys(("reward", "final", "on_arrival", "on_move"))
        shown = (
            behaviour.settings | {"alpha": behaviour.alpha},
            behaviour.log_lapse,
            dataclasses.replace(world, **unpaid),
        )
        rows = without_padding(self.counts, (self.lived, self.last, regime))
        rows = jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, rows)

        def by_regime(x: Array) -> Array:
            x = jnp.moveaxis(x.reshape(*x.shape[:-1], *subjects, regimes, -1), -2, 0)
            return x[0] if regime is None else x

        def in_lanes(x: Array) -> Array:
            return jnp.broadcast_to(x, (*x.shape[: -len(lanes)], *lanes)).reshape(*x.shape[: -len(lanes)], -1)

        def seen(memory: Memory, shown: Any, row: Any) -> Any:
            return look(self._moment(memory, shown, row))

        def first(shown: Any, row: Any) -> Memory:
            now = self._moment(None, shown, row)
            return first_memory(now.agent, now.world)

        def later(memory: Memory, shown: Any, row: Any) -> Memory:
            now = self._moment(memory, shown, row)
            return remembered(now.agent, memory, now.step)

        shown = jax.tree.map(by_regime, shown)
        if not self.agent.remembers:
            # Each decision is a sequence, so they share the world rather than each have a copy.
            each = jax.vmap(lambda shown, row: seen(first(shown, row), shown, row), (-1, None), -1)
            each = jax.vmap(each, (-2, -1), -2) if subjects else each
            found = jax.vmap(each, (None, 0), -len(lanes))(shown, jax.tree.map(lambda x: x[0], rows))
            return jax.tree.map(lambda x: jnp.expand_dims(x, -1 - len(lanes)), then(found))
        shown = jax.tree.map(lambda x: in_lanes(jnp.expand_dims(x, -len(lanes))), shown)
        rows, is_real = jax.tree.map(lambda x: in_lanes(x[..., None]), (rows, self.counts > 0))
        memory = jax.vmap(first, -1, -1)(shown, jax.tree.map(lambda x: x[0], rows))
        found = scan_lanes(seen, then, later, memory, shown, rows, is_real)
        return jax.tree.map(lambda x: x.reshape(*x.shape[:-2], steps, *lanes), found)

    def _moment(self, memory: Memory, shown: Any, row: Any) -> Moment:
        lived, last, regime = row
        settings, log_lapse, world = shown if regime is None else jax.tree.map(lambda x: x[regime], shown)
        if not self.world_pays:
            zeros = np.zeros(world.places.legal.shape, world.discount.dtype)
            world = dataclasses.replace(world, reward=jnp.asarray(zeros), final=jnp.asarray(zeros[:, 0]))
        return Moment(self.agent.at(settings), log_lapse, world, memory, lived, last)


def log_policy_from(logits: Float[Array, "actions *rest"], options: Array, last: Any, behaviour: Behaviour) -> Array:
    """With any habit and lapses."""
    habit = _is_repeat(len(logits), last) * behaviour.settings["repeat"] if "repeat" in behaviour.settings else None
    return log_choices(logits, 1.0, behaviour.log_lapse, -jnp.log(options.clip(1)).astype(logits.dtype), habit)


def _is_repeat(actions: int, last: Any) -> Bool[Array, "actions *rest"]:
    """`last` is 1 + the action that the episode took last, or 0."""
    return jnp.arange(1, actions + 1).reshape(-1, *[1] * jnp.ndim(last)) == last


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


def _lives(lived: Decisions, agent: Agent) -> Int[np.ndarray, " rows"]:
    """For rows in the order lived: a memory starts afresh with each subject, and wherever its `reset` changes."""
    if not agent.remembers:
        return np.arange(len(lived))
    keys = [lived.subject] + ([] if agent.reset is None else [lived.columns[agent.reset]])
    return np.append(0, np.cumsum(np.any([key[1:] != key[:-1] for key in keys], axis=0)))[: len(lived)]


def life_of_each_row(table: Decisions, agent: Agent) -> Int[np.ndarray, " rows"]:
    order = np.lexsort((table.episode, table.subject))
    return _lives(table.take(order), agent)[np.argsort(order)]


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


def unseen_moves(demos: Demonstrations) -> Bool[np.ndarray, " rows"]:
    """The decisions of which it is not known where they led, other than each subject's last."""
    table = demos.table
    order, is_unseen = np.lexsort((table.episode, table.subject)), where_each_led(demos) == UNSEEN
    is_unseen[order[np.diff(table.subject[order], append=-1) != 0]] = False
    return is_unseen


def shows_moves(demos: Demonstrations) -> bool:
    return not unseen_moves(demos).any()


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
            f"start again; if it starts afresh there, name the column of blocks with {option('reset', 'block')}, and "
            "otherwise pass " + either('columns={"episode": ["block", "trial"]}', "--column episode=block,trial")
        )
    if (table.action == UNSEEN).any():
        raise InputError(f"{agent.name} needs every decision's action, and some show only where they led")
    for name in agent.reads:
        if name not in table.columns:
            raise InputError(
                f"{agent.name} reads the column {name!r}, which the demonstrations do not hold; "
                f"read them with keep=[{name!r}]"
            )
    for name in (*agent.columns, *agent.outcomes):
        if table.columns[name].dtype.kind != "f":
            raise InputError(f"{agent.name} reads the column {name!r}, which must hold numbers")
        demos.origin.refuse(~np.isfinite(table.columns[name]), f"the {name} is missing, or is not a finite number")
