"""The Bellman kernel: a world in the form that compiled code works on.

Arrays are [slot, state, lane]. A state's legal actions fill its first slots, so work follows the most actions
that one state has, not the number of action labels. A terminal state has one slot that leads nowhere, which
makes its value its reward with no special case. Lanes are chains, or other rewards solved at the same time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.mdp.direct import DirectSystem, choose_system
from jbirl.mdp.moves import Entries, Moves, PerSlot, PerState, choose_moves
from jbirl.tracing import AnyArray, pytree, static

RewardOn = Literal["occupying", "arrival", "pair"]
PerLane = Float[Array, " lanes"]

MAX_SWEPT_DISCOUNT = 0.995
MAX_UNROLLED_SLOTS = 8
# Finite, because −inf makes 0 × −inf a NaN.
BARRED = -1e30


def _over_slots(x: Array, pairwise: Callable[[Array, Array], Array], reduce: Callable[..., Array]) -> Array:
    if len(x) > MAX_UNROLLED_SLOTS:
        return reduce(x, axis=0)
    return functools.reduce(pairwise, [x[slot] for slot in range(len(x))])


def slot_max(x: PerSlot) -> PerState:
    # One instruction, where `jnp.maximum` spends several on passing NaN along.
    return _over_slots(x, lambda a, b: jnp.where(a > b, a, b), jnp.max)


def slot_sum(x: PerSlot) -> PerState:
    return _over_slots(x, jnp.add, jnp.sum)


def best_slot(q: PerSlot) -> PerSlot:
    """One-hot of the first best slot. `q == q.max()` can be false everywhere once XLA has fused the two."""
    if len(q) > MAX_UNROLLED_SLOTS:
        index = q.argmax(0)
    else:
        index, best = jnp.zeros(q.shape[1:], jnp.int32), q[0]
        for slot in range(1, len(q)):
            better = q[slot] > best
            index, best = jnp.where(better, slot, index), jnp.where(better, q[slot], best)
    return (index == jnp.arange(len(q), dtype=index.dtype)[:, None, None]).astype(q.dtype)


def log_softmax(q: PerSlot, alpha: PerLane) -> PerSlot:
    logits = alpha * (q - slot_max(q))
    return logits - jnp.log(slot_sum(jnp.exp(logits)))


def softmax(q: PerSlot, alpha: PerLane) -> PerSlot:
    weights = jnp.exp(alpha * (q - slot_max(q)))
    return weights / slot_sum(weights)


@pytree
class Kernel:
    moves: Moves
    # Set only where the discount calls for direct solves.
    system: DirectSystem | None
    # The action in each slot and whether there is one. None when every action is legal everywhere.
    slot_action: Int[AnyArray, "slots states"] | None
    slot_used: Bool[AnyArray, "slots states"] | None
    discount: float = static()
    states: int = static()
    actions: int = static()

    @staticmethod
    def build(
        state: Int[np.ndarray, " entries"],
        action: Int[np.ndarray, " entries"],
        next_state: Int[np.ndarray, " entries"],
        probability: Float[np.ndarray, " entries"],
        legal: Bool[np.ndarray, "states actions"],
        discount: float,
    ) -> Kernel:
        states, actions = legal.shape
        slots = int(legal.sum(1).max())
        slot, slot_action, slot_used = action, None, None
        if not legal.all():
            slot_of = np.cumsum(legal, axis=1, dtype=np.int32) - 1
            slot = slot_of[state, action]
            slot_action, slot_used = np.zeros((slots, states), np.int32), np.zeros((slots, states), bool)
            slot_action[slot, state], slot_used[slot, state] = action, True
        # At a discount of 0, rewards on arrival still need P itself, which `slot_rewards` divides back out.
        entries = Entries(slot, state, next_state, probability * (discount or 1.0))
        moves = choose_moves(entries, slots, states)
        system = choose_system(moves, entries, slots, states) if discount > MAX_SWEPT_DISCOUNT else None
        return Kernel(moves, system, slot_action, slot_used, discount, states, actions)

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
            return self.moves.expect(reward) / (self.discount or 1.0)
        return reward[None] if on == "occupying" else reward

    def arrival_transposed(self, cotangent: PerSlot) -> PerState:
        """The transpose of `slot_rewards` for a reward on arrival."""
        return self.moves.carrier(cotangent)(jnp.ones_like(cotangent[0])) / (self.discount or 1.0)

    def carrier(self, policy: PerSlot) -> Callable[[PerState], PerState]:
        """The map from a mass on states to its discounted mass one step later, under `policy`."""
        return self.moves.carrier(policy) if self.discount else jnp.zeros_like

    def q(self, reward: PerSlot, values: PerState) -> PerSlot:
        q = reward + self.moves.expect(values if self.discount else jnp.zeros_like(values))
        if self.slot_used is None:
            return q
        open_slot = self.slot_used | (np.arange(len(self.slot_used)) == 0)[:, None]
        return jnp.where(open_slot[..., None], q, BARRED)


@pytree
class Backup:
    """A Bellman operator: hard, soft at the rationality `alpha`, or that of a `fixed` policy."""

    kernel: Kernel
    reward: PerSlot
    alpha: PerLane | None = None
    fixed: PerSlot | None = None

    def q(self, values: PerState) -> PerSlot:
        return self.kernel.q(self.reward, values)

    def __call__(self, values: PerState) -> PerState:
        if self.fixed is not None:
            return slot_sum(self.fixed * self.q(values))
        # A reward that all actions share is added once, after the maximum.
        shared = len(self.reward) == 1
        q = self.kernel.q(jnp.zeros((), values.dtype), values) if shared else self.q(values)
        best = slot_max(q)
        if self.alpha is not None:
            best += jnp.log(slot_sum(jnp.exp(self.alpha * (q - best)))) / self.alpha
        return best + self.reward[0] if shared else best

    def policy(self, q: PerSlot) -> PerSlot:
        """∂V/∂Q: the policy whose linear system is this operator's derivative."""
        if self.fixed is not None:
            return self.fixed
        return best_slot(q) if self.alpha is None else softmax(q, self.alpha)
