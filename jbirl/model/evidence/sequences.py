"""The choices of an agent that remembers, or that sees more than its place: one decision after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.errors import InputError
from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.core.wording import either, option
from jbirl.data.decisions import UNSEEN, Decisions
from jbirl.data.demonstrations import Demonstrations
from jbirl.model.agents.agent import Agent, Memory, masked_logits
from jbirl.model.agents.choice_rule import log_choices
from jbirl.model.agents.world import Situation, Step, World
from jbirl.model.evidence.observations import Behaviour, Observations, without_padding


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


Look = Callable[[Agent, Memory, Lived, World], Any]
Regime = Int[AnyArray, "steps sequences"] | None
# What the choice rule does not read.
_TABLES: dict[str, Any] = dict.fromkeys(("reward", "probabilities", "move_rewards"))


@pytree
class Sequences(Observations):
    """An observation for each decision. A sequence is a life, or without a memory a single decision."""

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
        sequence = lives_of(lived, agent)
        step, width = rank_in_group(sequence), int(sequence.max()) + 1

        def in_sequences(values: np.ndarray) -> np.ndarray:
            laid_out = np.zeros((step.max() + 1, width), values.dtype)
            laid_out[step, sequence] = values
            return laid_out

        seen: list[Any] = [{name: lived.columns[name] for name in names} for names in (agent.columns, agent.outcomes)]
        reached = where_each_led(demos)[order].clip(0) if shows_moves else None
        is_last = np.roll(is_first | ((step == 0) & agent.remembers), -1)
        rows = Lived(lived.state, lived.action, reached, is_last, *seen)
        counts, last = in_sequences(1.0 * lived.weights), np.where(is_first, 0, 1 + np.roll(lived.action, 1))
        sequences = Sequences(counts, 0 * counts, jax.tree.map(in_sequences, rows), in_sequences(last), agent.form)
        return sequences, (step * width + sequence)[np.argsort(order)]

    def log_policies(
        self, world: World, behaviour: Behaviour, regime: Regime = None, regimes: int = 1
    ) -> Float[Array, "actions steps sequences lanes"]:
        """With a `regime` for each decision, `world` and `behaviour` have each of the `regimes`' lanes in turn."""
        logits = self.along(_logits, world, behaviour, regime, regimes)
        options = world.legal.sum(axis=1)[without_padding(self.counts, self.lived.place), None]
        if regime is not None:
            behaviour = jax.tree.map(lambda x: x.reshape(regimes, -1)[regime], behaviour._replace(**_TABLES))
        return log_policy_from(logits, options, self.last[..., None], behaviour)

    def log_probabilities(
        self, world: World, behaviour: Behaviour, regime: Regime = None, regimes: int = 1
    ) -> Float[Array, "steps sequences lanes"]:
        logs = self.log_policies(world, behaviour, regime, regimes)
        return jnp.where((jnp.arange(len(logs))[:, None, None] == self.lived.action)[..., None], logs, 0).sum(0)

    def along(self, look: Look, world: World, behaviour: Behaviour, regime: Regime = None, regimes: int = 1) -> Any:
        """What `look` makes of each decision and the memory before it, with the axes [..., steps, sequences, lanes]."""
        settings = behaviour.settings | {"alpha": behaviour.alpha}
        shown = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], regimes, -1), -2, 0), (settings, world))
        rows = without_padding(self.counts, (self.lived, regime))

        def at(shown: Any, regime: Array | None) -> tuple[Agent, World]:
            settings, world = jax.tree.map(lambda x: x[0 if regime is None else regime], shown)
            return self.agent.at(settings), world

        def of_sequence(shown: Any, rows: tuple[Lived, Any], counts: Any) -> Any:
            def decide(memory: Memory, now: tuple[tuple[Lived, Any], Array]) -> tuple[Memory, Any]:
                (lived, regime), count = now
                agent, world = at(shown, regime)
                later = remembered(agent, memory, lived.step(world))
                kept = jax.tree.map(lambda new, old: jnp.where(count > 0, new, old), later, memory)
                return kept, look(agent, memory, lived, world)

            first = first_memory(*at(shown, None if regime is None else rows[1][0]))
            return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), jax.lax.scan(decide, first, (rows, counts))[1])

        return jax.vmap(jax.vmap(of_sequence, (-1, None, None), -1), (None, 1, 1), -2)(shown, rows, self.counts)


def _logits(agent: Agent, memory: Memory, lived: Lived, world: World) -> Array:
    return masked_logits(agent, memory, lived.situation(world))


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


def lives_of(lived: Decisions, agent: Agent) -> Int[np.ndarray, " rows"]:
    """For rows in the order lived: a memory starts afresh with each subject, and wherever its `reset` changes."""
    if not agent.remembers:
        return np.arange(len(lived))
    keys = [lived.subject] + ([] if agent.reset is None else [lived.columns[agent.reset]])
    return np.append(0, np.cumsum(np.any([key[1:] != key[:-1] for key in keys], axis=0)))[: len(lived)]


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
