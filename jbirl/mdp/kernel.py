"""The Bellman kernel: a world in the form that compiled code works on.

Arrays are [slot, state, lane]. A state's legal actions fill its first slots, so work follows the most actions
that one state has, not the number of action labels. A terminal state has one slot that leads nowhere, which
makes its value its reward with no special case. Lanes are chains, or other rewards solved at the same time.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.logarithm import log1p_of_moderate, log_of_moderate
from jbirl.core.tracing import AnyArray, namespace, pytree, static
from jbirl.mdp.fixed_point import Solver, Sweeps
from jbirl.mdp.moves import MAX_UNROLLED_SLOTS, Entries, Moves, PerLane, PerSlot, PerState, choose_moves
from jbirl.mdp.newton import Newton

if TYPE_CHECKING:
    from jbirl.mdp.levels import LevelMoves
    from jbirl.mdp.stages import StagedMoves

RewardOn = Literal["occupying", "arrival", "pair"]
# One array of all slots, or an array for each.
BySlot = PerSlot | list[PerState]

MAX_SWEPT_DISCOUNT = 0.995
# Finite, because −inf makes 0 × −inf a NaN.
BARRED = -1e30


def _each_slot(function: Callable[..., Array], x: BySlot, *tables: AnyArray) -> BySlot:
    if isinstance(x, list):
        return [function(one, *(table[slot] for table in tables)) for slot, one in enumerate(x)]
    return function(x, *tables)


def _over_slots(x: BySlot, pairwise: Callable[[Array, Array], Array], reduce: Callable[..., Array]) -> Array:
    if len(x) > MAX_UNROLLED_SLOTS:
        return reduce(x, axis=0)
    return functools.reduce(pairwise, [x[slot] for slot in range(len(x))])


def _larger(a: Array, b: Array) -> Array:
    # One instruction, where `jnp.maximum` spends several on passing NaN along.
    return namespace(a).where(a > b, a, b)


def slot_max(x: BySlot) -> PerState:
    return _over_slots(x, _larger, namespace(*jax.tree.leaves(x)).max)


def slot_sum(x: BySlot) -> PerState:
    return _over_slots(x, operator.add, namespace(*jax.tree.leaves(x)).sum)


def best_slot(q: PerSlot) -> PerSlot:
    """One-hot of the first best slot. `q == q.max()` can be false everywhere once XLA has fused the two."""
    slots = jnp.arange(len(q), dtype=jnp.int32)[:, None, None]
    index = q.argmax(0) if len(q) > MAX_UNROLLED_SLOTS else at_best_slot(q, slots)
    return (index == slots).astype(q.dtype)


def at_best_slot(q: PerSlot, table: Array) -> Array:
    """Each state's entry in the first best slot."""
    entry, best = jnp.broadcast_to(table[0], q.shape[1:]), q[0]
    for slot in range(1, len(q)):
        better = q[slot] > best
        entry, best = jnp.where(better, table[slot], entry), jnp.where(better, q[slot], best)
    return entry


def log_softmax(q: PerSlot, alpha: PerLane) -> PerSlot:
    logits = alpha * (q - slot_max(q))
    return logits - log_sum(logits)


def log_sum(logits: BySlot) -> PerState:
    """log Σ exp, where the largest is 0. With two slots that saves an exponential, which is slow in float64."""
    xp = namespace(*jax.tree.leaves(logits))
    if len(logits) == 2:
        return log1p_of_moderate(xp.exp(logits[0] + logits[1]))
    return log_of_moderate(slot_sum(_each_slot(xp.exp, logits)))


def odds(q: PerSlot, alpha: PerLane | float) -> PerSlot:
    """Each slot's softmax probability over the best one's."""
    if q.shape[-1] != 16:
        return jnp.exp(alpha * (q - slot_max(q)))
    # LLVM unrolls a loop over just one vector's lanes instead of vectorising it, so each slot becomes one long row.
    rows, sharpness = q.reshape(len(q), -1), jnp.broadcast_to(alpha, q.shape[1:]).ravel()
    return jnp.exp(sharpness * (rows - slot_max(rows))).reshape(q.shape)


def normalised(weights: PerSlot) -> PerSlot:
    return weights / slot_sum(weights)


def softmax(q: PerSlot, alpha: PerLane | float) -> PerSlot:
    return normalised(odds(q, alpha))


def slot_of(legal: Bool[np.ndarray, "states actions"]) -> Int[np.ndarray, "states actions"]:
    return np.cumsum(legal, axis=1, dtype=np.int32) - 1


@pytree
class Kernel:
    moves: Moves | LevelMoves | StagedMoves
    solver: Solver
    # The action in each slot and whether there is one. None when every action is legal everywhere.
    slot_action: Int[AnyArray, "slots states"] | None
    slot_used: Bool[AnyArray, "slots states"] | None
    # Added to Q: BARRED in the unused slots, other than a terminal state's first.
    barred: Float[AnyArray, "slots states"] | None
    states: int = static()
    actions: int = static()

    @staticmethod
    def build(
        state: Int[np.ndarray, " entries"],
        action: Int[np.ndarray, " entries"],
        next_state: Int[np.ndarray, " entries"],
        probability: Float[np.ndarray, " entries"],
        legal: Bool[np.ndarray, "states actions"],
        layout: Callable[[Entries, int, int], Moves] = choose_moves,
    ) -> Kernel:
        """The kernel that solves by sweeps."""
        states, actions = legal.shape
        slots = int(legal.sum(1).max())
        slot, slot_action, slot_used, barred = action, None, None, None
        if not legal.all():
            slot = slot_of(legal)[state, action]
            slot_action, slot_used = np.zeros((slots, states), np.int32), np.zeros((slots, states), bool)
            slot_action[slot, state], slot_used[slot, state] = action, True
            barred = np.where(slot_used | (np.arange(slots) == 0)[:, None], 0.0, BARRED)
        moves = layout(Entries(slot, state, next_state, probability), slots, states)
        return Kernel(moves, Sweeps(), slot_action, slot_used, barred, states, actions)

    def with_newton(
        self,
        state: Int[np.ndarray, " entries"],
        action: Int[np.ndarray, " entries"],
        next_state: Int[np.ndarray, " entries"],
        probability: Float[np.ndarray, " entries"],
        legal: Bool[np.ndarray, "states actions"],
    ) -> Kernel:
        """The kernel that `build` made of the same arguments, solving by Newton's method."""
        entries = Entries(slot_of(legal)[state, action], state, next_state, probability)
        solver = Newton.build(self.moves, entries, int(legal.sum(1).max()), self.states)
        return dataclasses.replace(self, solver=solver)

    @property
    def solves_directly(self) -> bool:
        return self.solver.factorises

    @property
    def sweeps(self) -> bool:
        return isinstance(self.solver, Sweeps)

    def to_slots(self, table: Float[AnyArray, "states actions"]) -> Float[AnyArray, "slots states"]:
        """Unused slots get 0. A NumPy table stays one."""
        if self.slot_action is None or self.slot_used is None:
            return table.T
        where = np.where if isinstance(table, np.ndarray) else jnp.where
        return where(self.slot_used, table[np.arange(self.states), self.slot_action], 0)

    def from_slots(self, x: Float[Array, "slots states"], illegal: float) -> Float[Array, "states actions"]:
        if self.slot_action is None or self.slot_used is None:
            return x.T
        action = jnp.where(self.slot_used, self.slot_action, self.actions)
        table = jnp.full((self.states, self.actions), illegal, x.dtype)
        return table.at[jnp.arange(self.states), action].set(x, mode="drop")

    def slot_rewards(self, reward: PerState | PerSlot, on: RewardOn) -> PerSlot:
        """r(s, a). A reward for occupying a state keeps a single slot, which broadcasts."""
        if on == "arrival":
            return self.moves.expect(reward)
        return reward[None] if on == "occupying" else reward

    def evaluator(self, policy: PerSlot, discount: PerLane, reward: PerState) -> Backup:
        """The linear operator x → reward + γ·P_π x."""
        return Backup(self, reward[None], discount, fixed=policy)

    def arrival_transposed(self, cotangent: PerSlot) -> PerState:
        """The transpose of `slot_rewards` for a reward on arrival."""
        return self.moves.carrier(cotangent)(jnp.ones_like(cotangent[0]))


@pytree
class Backup:
    """A Bellman operator: hard, soft at the rationality `alpha`, or that of a `fixed` policy."""

    kernel: Kernel
    reward: PerSlot
    discount: PerLane
    alpha: PerLane | None = None
    fixed: PerSlot | None = None

    def q(self, values: PerState) -> PerSlot:
        return self.q_from(self.discount * self.kernel.moves.expect(values))

    def q_from(self, ahead: PerSlot) -> PerSlot:
        """Q from the discounted values one step ahead."""
        q = jnp.asarray(self._with_own_rewards(ahead))
        return q if len(self.reward) > 1 else q + self.reward

    def immediate(self) -> PerSlot:
        """Q with nothing ahead."""
        values = jnp.zeros((self.kernel.states, len(self.discount)), self.reward.dtype)
        return self.q_from(jnp.zeros_like(self.kernel.moves.expect(values)))

    def relative_q(self, values: PerState) -> PerSlot:
        """Q less any reward that all actions share, which changes no choice."""
        return jnp.asarray(self._with_own_rewards(self.discount * self.kernel.moves.expect(values)))

    def _with_own_rewards(self, ahead: BySlot) -> BySlot:
        q = ahead if len(self.reward) == 1 else _each_slot(jnp.add, ahead, self.reward)
        if self.kernel.barred is None or self.fixed is not None:
            return q
        return _each_slot(jnp.add, q, self.kernel.barred[..., None])

    def __call__(self, values: PerState) -> PerState:
        # What all actions share is applied once, outside the maximum.
        shared = len(self.reward) == 1
        discount_last = shared and self.alpha is None
        ahead = self.kernel.moves.expect_by_slot(values)
        q = self._with_own_rewards(ahead if discount_last else _each_slot(lambda x: self.discount * x, ahead))
        value = self.discount * self.choose(q) if discount_last else self.choose(q)
        return value + self.reward[0] if shared else value

    def choose(self, q: BySlot) -> PerState:
        """The value of choosing among the slots of `q`."""
        if self.fixed is not None:
            return slot_sum(_each_slot(jnp.multiply, q, self.fixed))
        best, alpha = slot_max(q), self.alpha
        if alpha is None:
            return best
        return best + log_sum(_each_slot(lambda x: alpha * (x - best), q)) / alpha

    def policy(self, q: PerSlot) -> PerSlot:
        """∂V/∂Q: the policy whose linear system is this operator's derivative."""
        if self.fixed is not None:
            return self.fixed
        return best_slot(q) if self.alpha is None else softmax(q, self.alpha)
