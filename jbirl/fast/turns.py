"""Many tasks that share most of a world, solved in turn on one kernel, so that memory holds one world and not all.

The kernel has every pair that any task has. A task bars those that it lacks, and where it ends it leaves open only a
slot that leads nowhere. Each task stores only how its bars, rewards and counts differ from the shared ones.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.labels import Labels
from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.data.demonstrations import Demonstrations
from jbirl.fast.planners import twins
from jbirl.fast.shortcut import PLAIN_PLANNER, remembered, shortcut
from jbirl.mdp.kernel import BARRED
from jbirl.mdp.mdp import MDP, Transitions
from jbirl.mdp.moves import PerLane, PerState
from jbirl.mdp.task_table import SHARED, Positions
from jbirl.mdp.tasks import Tasks
from jbirl.model.evidence.choices import Choices
from jbirl.model.likelihood import Likelihood, Theta, WorldLikelihood, solve_sweeps
from jbirl.model.model import Model
from jbirl.model.payments import Payments
from jbirl.model.rewards import RewardMap

# Glued tasks are faster, so they take turns only beyond this many pairs, and if that saves this factor.
MAX_GLUED_PAIRS, LEAST_SAVING = 2**19, 8


class Terms(NamedTuple):
    """A table is the sum of these, each a weight × a row's reward. The row −1 pays nothing."""

    cell: Int[AnyArray, "*terms"]
    row: Int[AnyArray, "*terms"]
    weight: Float[AnyArray, "*terms"]


class Changes(NamedTuple):
    """Of each task, padded with places past the end."""

    state: Int[AnyArray, "*tasks changed"]
    barred: Float[AnyArray, "*tasks changed slots"]
    rewards: Terms
    observed: Int[AnyArray, "*tasks observations"]
    counts: Float[AnyArray, "*tasks observations"]


@pytree
class _Summed:
    rows: RewardMap
    terms: tuple[Terms, ...]
    shape: tuple[int, ...] = static()

    def __call__(self, weights: Float[Array, " weights"]) -> Array:
        paid, table = jnp.append(self.rows(weights), 0), jnp.zeros(np.prod(self.shape), weights.dtype)
        for cell, row, weight in self.terms:
            table = table.at[cell].add((weight * paid[row]).astype(table.dtype), mode="drop")
        return table.reshape(self.shape)


@pytree
class TurnLikelihood(Likelihood):
    """Solves start from no guess."""

    # With the kernel and the reward that all tasks share, and no decisions.
    shared: WorldLikelihood
    changes: Changes

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        kernel, rewards = self.shared.kernel, self.shared.reward_map
        assert isinstance(rewards, _Summed)

        # Solved again for a derivative, which would otherwise keep every task's values.
        @jax.checkpoint
        def in_task(theta: Theta, changes: Changes) -> PerLane:
            barred = jnp.asarray(kernel.barred).at[:, changes.state].set(changes.barred.T, mode="drop")
            counts = jnp.zeros(barred.size, theta.dtype).at[changes.observed].add(changes.counts, mode="drop")
            own = dataclasses.replace(
                self.shared,
                space=self.space,
                kernel=dataclasses.replace(kernel, barred=barred),
                reward_map=dataclasses.replace(rewards, terms=(*rewards.terms, changes.rewards)),
                evidence=(
                    Choices(counts.reshape(barred.shape), jnp.zeros_like(barred), -jnp.log((barred == 0).sum(0))),
                ),
                error=self.error / len(self.changes.counts),
                lapse_scale=self.lapse_scale,
            )
            return own(theta)[0]

        total = jax.lax.map(functools.partial(in_task, theta), self.changes).sum(axis=0)
        return total, jnp.zeros_like(total)[None]

    @property
    def observations(self) -> Any:
        return self.changes.counts.sum()

    @property
    def cost(self) -> float:
        return len(self.changes.counts) * self.shared.cost

    @property
    def memory(self) -> int:
        return self.shared.memory

    @property
    def lanes(self) -> int:
        return self.shared.lanes


@remembered
@shortcut(PLAIN_PLANNER | {"tasks", "inferred discount"})
def likelihood(model: Model) -> TurnLikelihood | None:
    """None if the tasks are better glued, or need what only gluing offers."""
    tasks = model.mdp
    if not model.has_tasks or tasks.discount == 1 or tasks.has_dead_ends:
        return None
    used = np.unique((twin := twins(model))[model.demos.used])
    if (glued_pairs := len(used) * tasks.n_shared) <= MAX_GLUED_PAIRS:
        return None
    slots = _Slots(tasks, used)
    return _in_turns(model, slots, twin) if LEAST_SAVING * slots.width * tasks.n_states <= glued_pairs else None


def _in_turns(model: Model, slots: _Slots, twin: Positions) -> TurnLikelihood:
    tasks, (task, state, action, count, _) = model.mdp, model.demos.tally
    observed = slots.of_pair[tasks.pair_of(task, state, action)] * tasks.n_states + state
    shared, changes = slots.terms(model.payments, SHARED), []
    for one, has_rewards in zip(slots.used, model.payments.table.has_own_rows(slots.used), strict=True):
        changed = np.union1d(tasks.pairs.state[tasks.pairs.task == one], tasks.ends.state[tasks.ends.task == one])
        own = slots.terms(model.payments, one) if has_rewards else shared
        differs = np.flatnonzero(own.row != shared.row) if has_rewards else np.zeros(0, int)
        undone = shared._replace(weight=-shared.weight) if has_rewards else shared
        rewards = Terms(*(np.append(new[differs], old[differs]) for new, old in zip(own, undone, strict=True)))
        here = twin[task] == one
        changes.append(Changes(changed, slots.barred(one, changed), rewards, observed[here], 1.0 * count[here]))
    past = slots.width * tasks.n_states
    padding = Changes(tasks.n_states, 0.0, Terms(past, -1, 0.0), past, 0.0)  # type: ignore[arg-type]

    # A world of all the tasks' pairs, with a column for each slot.
    world = MDP(tasks.states, Labels.of(None, slots.width, "slot"), slots.transitions, tasks.discount)
    kernel = world.kernel_for(model.highest_discount)
    whole = WorldLikelihood(
        model.space,
        dataclasses.replace(kernel, barred=slots.barred(SHARED, np.arange(tasks.n_states)).T),
        _Summed(model.reward_map, (shared,), world.legal.shape if model.reward_on == "pair" else (tasks.n_states,)),
        (Choices.of(world, Demonstrations.none(world)),),
        float(max(len(world.transitions.state), 3 * world.legal.sum())),
        solve_sweeps(kernel, model.highest_discount),
        *(model.reward_on, model.expert.soft, None, None),
    )
    return TurnLikelihood(model.space, whole, jax.tree.map(_padded, padding, *changes))


class _Slots:
    """A slot for each distinct pair of the tasks that are `used`, and one more wherever some of them may end."""

    def __init__(self, tasks: Tasks, used: Positions) -> None:
        self.tasks, self.used = tasks, used
        pair = np.flatnonzero(np.isin(tasks.pairs.task, [SHARED, *used]))
        owner, outcome = tasks.outcomes_of(pair)
        bounds = np.searchsorted(owner, np.arange(tasks.n_shared, len(pair) + 1))
        # A pair that many tasks add alike, such as stopping, takes one slot.
        first, twin = dict[tuple[Any, ...], int](), np.arange(len(tasks.pairs.state))
        for one, begin, end in zip(pair[tasks.n_shared :], bounds, bounds[1:], strict=False):
            moves = (part[outcome[begin:end]].tobytes() for part in tasks.outcomes[1:])
            twin[one] = first.setdefault((tasks.pairs.state[one], tasks.pairs.action[one], *moves), one)
        kept = pair[twin[pair] == pair]
        has_shared_pairs = np.isin(np.arange(tasks.n_states), tasks.pairs.state[: tasks.n_shared])
        ending = np.union1d(np.flatnonzero(~has_shared_pairs), tasks.ends.state[np.isin(tasks.ends.task, used)])
        slot = rank_in_group(np.append(tasks.pairs.state[kept], ending))
        self.width, self.of_pair, self.of_end = int(slot.max()) + 1, np.zeros_like(twin), np.zeros(tasks.n_states, int)
        self.of_pair[kept], self.of_end[ending] = slot[: len(kept)], slot[len(kept) :]
        self.of_pair = self.of_pair[twin]

        owner, outcome = tasks.outcomes_of(kept)
        pair, nothing = kept[owner], 0 * ending
        columns = [
            np.append(tasks.pairs.state[pair], ending),
            np.append(self.of_pair[pair], self.of_end[ending]),
            np.append(tasks.outcomes.next_state[outcome], ending),
            np.append(tasks.outcomes.probability[outcome], nothing),
            np.append(tasks.pairs.action[pair], nothing),
        ]
        order = np.lexsort(columns[2::-1])
        self.transitions, self.action = Transitions(*(column[order] for column in columns[:4])), columns[4][order]

    def terms(self, payments: Payments, task: int) -> Terms:
        state, slot, next_state, probability = self.transitions
        if payments.on != "pair":
            every = np.arange(self.tasks.n_states)
            return Terms(every, payments.table.rows(0 * every + task, every), np.ones(len(every)))
        return Terms(
            state * self.width + slot, payments.for_moves(0 * state + task, state, self.action, next_state), probability
        )

    def barred(self, task: int, state: Positions) -> Float[np.ndarray, "states slots"]:
        owner, table = 0 * state + task, np.full((len(state), self.width), BARRED)
        place, pair = self.tasks.options(owner, state)
        ends = np.flatnonzero(self.tasks.is_terminal(owner, state))
        table[place, self.of_pair[pair]] = table[ends, self.of_end[state[ends]]] = 0
        return table


def _padded(padding: float, *parts: np.ndarray) -> np.ndarray:
    table = np.full((len(parts), max(1, *map(len, parts)), *parts[0].shape[1:]), padding)
    for row, part in zip(table, parts, strict=True):
        row[: len(part)] = part
    return table
