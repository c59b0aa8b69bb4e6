"""Many tasks that share most of a world, solved in turn on one kernel, so that memory holds one world and not all.

The kernel has every pair that any task has. A task bars those that it lacks, and where it ends it leaves open only a
slot that leads nowhere. Each task stores only how its bars, rewards and counts differ from the shared ones.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.labels import Labels
from jbirl.mdp.kernel import BARRED
from jbirl.mdp.mdp import MDP, Transitions
from jbirl.mdp.moves import PerLane, PerState
from jbirl.model.choices import Choices
from jbirl.model.likelihood import Likelihood, Theta
from jbirl.model.problem import Problem
from jbirl.model.rewards import Gathered, RewardMap
from jbirl.sparse import rank_in_group
from jbirl.tasks.table import SHARED, Positions
from jbirl.tasks.tasks import Tasks
from jbirl.tracing import AnyArray, pytree, static

if TYPE_CHECKING:
    from jbirl.tasks.problem import TaskProblem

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
    """Its kernel, reward and evidence are the shared ones, with no decisions. Solves start from no guess."""

    changes: Changes = None  # type: ignore[assignment]

    @property
    def observations(self) -> Float[Array | np.ndarray, ""]:
        return self.changes.counts.sum()

    @property
    def unknowns(self) -> int:
        return 1

    @property
    def turns(self) -> int:
        return len(self.changes.counts)

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        kernel, shared = self.kernel, self.reward_map
        assert isinstance(shared, _Summed)

        # Solved again for a derivative, which would otherwise keep every task's values.
        @jax.checkpoint
        def in_task(theta: Theta, changes: Changes) -> PerLane:
            barred = jnp.asarray(kernel.barred).at[:, changes.state].set(changes.barred.T, mode="drop")
            counts = jnp.zeros(barred.size, theta.dtype).at[changes.observed].add(changes.counts, mode="drop")
            choices = Choices(counts.reshape(barred.shape), jnp.zeros_like(barred), -jnp.log((barred == 0).sum(0)))
            own: dict[str, Any] = {field.name: getattr(self, field.name) for field in dataclasses.fields(Likelihood)}
            own |= {"kernel": dataclasses.replace(kernel, barred=barred), "evidence": (choices,)}
            own |= {"reward_map": dataclasses.replace(shared, terms=(*shared.terms, changes.rewards))}
            own["error"] = self.error / self.turns
            return Likelihood(**own)(theta)[0]

        total = jax.lax.map(functools.partial(in_task, theta), self.changes).sum(axis=0)
        return total, jnp.zeros_like(total)[None]


@jax.tree_util.register_static
class Turns(Problem):
    """Only for its likelihood. Its world is that of all the tasks' pairs, with a column for each slot."""

    def __new__(cls, *_: Any) -> Turns:
        return object.__new__(cls)

    @staticmethod
    def of(problem: TaskProblem, stand_in: Positions) -> Turns | None:
        """None if the tasks are better glued, or need what only gluing offers."""
        tasks, used = problem.mdp, np.unique(stand_in[problem.demos.used])
        glued_pairs = len(used) * tasks.n_shared
        if glued_pairs <= MAX_GLUED_PAIRS or tasks.discount == 1 or tasks.horizon or tasks.has_dead_ends:
            return None
        if not (problem.demos.has_all_actions and problem.has_choices_alone):
            return None
        slots = _Slots(tasks, used)
        return Turns(problem, slots, stand_in) if LEAST_SAVING * slots.width * tasks.n_states <= glued_pairs else None

    def __init__(self, problem: TaskProblem, slots: _Slots, stand_in: Positions) -> None:
        tasks = problem.mdp
        world = MDP(tasks.states, Labels.of(None, slots.width, "slot"), slots.transitions, tasks.discount)
        typical = np.linspace(0, len(problem.payments.table.state) - 1, world.n_states).astype(int)
        reward = Gathered(problem.reward_map, typical, problem.reward_parameters)
        super().__init__(world, prior=problem.prior, expert=problem.expert, reward=reward, discount=problem.discount)
        self.whole, self.slots, self.stand_in = problem, slots, stand_in

    @property
    def scaled_by(self) -> str | None:
        return self.whole.scaled_by

    @property
    def feature_sd(self) -> Float[np.ndarray, " weights"] | None:
        return self.whole.feature_sd

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        whole, slots, tasks = self.whole, self.slots, self.whole.mdp
        task, state, action, count, _ = whole.demos.tally
        observed = slots.of_pair[tasks.pair_of(task, state, action)] * tasks.n_states + state
        shared, changes = self._terms(SHARED), []
        for one, has_rewards in zip(slots.used, whole.payments.table.has_own_rows(slots.used), strict=True):
            changed = np.union1d(tasks.pairs.state[tasks.pairs.task == one], tasks.ends.state[tasks.ends.task == one])
            own = self._terms(one) if has_rewards else shared
            differs = np.flatnonzero(own.row != shared.row) if has_rewards else np.zeros(0, int)
            undone = shared._replace(weight=-shared.weight) if has_rewards else shared
            rewards = Terms(*(np.append(new[differs], old[differs]) for new, old in zip(own, undone, strict=True)))
            here = self.stand_in[task] == one
            changes.append(Changes(changed, slots.barred(one, changed), rewards, observed[here], 1.0 * count[here]))
        past = slots.width * tasks.n_states
        padding = Changes(tasks.n_states, 0.0, Terms(past, -1, 0.0), past, 0.0)  # type: ignore[arg-type]
        stacked = jax.tree.map(_padded, padding, *changes)

        kernel = dataclasses.replace(self.kernel, barred=slots.barred(SHARED, np.arange(tasks.n_states)).T)
        shape = self.mdp.legal.shape if whole.reward_on == "pair" else (tasks.n_states,)
        parts = kernel, self.space, _Summed(whole.reward_map, (shared,), shape), (Choices.of(self.mdp, self.demos),)
        return TurnLikelihood(*parts, whole.reward_on, self.expert.soft, changes=stacked)

    def _terms(self, task: int) -> Terms:
        payments, (state, slot, next_state, probability) = self.whole.payments, self.mdp.transitions
        if payments.on != "pair":
            every = np.arange(self.mdp.n_states)
            return Terms(every, payments.table.rows(0 * every + task, every), np.ones(len(every)))
        rows = payments.for_moves(0 * state + task, state, self.slots.action, next_state)
        return Terms(state * self.slots.width + slot, rows, probability)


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
