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
from jbirl.mdp.moves import MAX_UNROLLED_SLOTS, Entries, LocalMoves, Moves, PerSlot, PerState, choose_moves
from jbirl.mdp.sparse import add_up
from jbirl.tracing import AnyArray, pytree, static

RewardOn = Literal["occupying", "arrival", "pair"]
PerLane = Float[Array, " lanes"]

MAX_SWEPT_DISCOUNT = 0.995
# Finite, because −inf makes 0 × −inf a NaN.
BARRED = -1e30


def _over_slots(x: Array, pairwise: Callable[[Array, Array], Array], reduce: Callable[..., Array]) -> Array:
    if len(x) > MAX_UNROLLED_SLOTS:
        return reduce(x, axis=0)
    return functools.reduce(pairwise, [x[slot] for slot in range(len(x))])


def _larger(a: Array, b: Array) -> Array:
    # One instruction, where `jnp.maximum` spends several on passing NaN along.
    return jnp.where(a > b, a, b)


def slot_max(x: PerSlot) -> PerState:
    return _over_slots(x, _larger, jnp.max)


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


def odds(q: PerSlot, alpha: PerLane) -> PerSlot:
    """Each slot's softmax probability over the best one's."""
    return jnp.exp(alpha * (q - slot_max(q)))


def normalised(weights: PerSlot) -> PerSlot:
    return weights / slot_sum(weights)


def softmax(q: PerSlot, alpha: PerLane) -> PerSlot:
    return normalised(odds(q, alpha))


@pytree
class Kernel:
    moves: Moves
    # Set only where the discount calls for direct solves.
    system: DirectSystem | None
    # The action in each slot and whether there is one. None when every action is legal everywhere.
    slot_action: Int[AnyArray, "slots states"] | None
    slot_used: Bool[AnyArray, "slots states"] | None
    # Added to Q: BARRED in the unused slots, other than a terminal state's first.
    barred: Float[AnyArray, "slots states"] | None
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
        slot, slot_action, slot_used, barred = action, None, None, None
        if not legal.all():
            slot_of = np.cumsum(legal, axis=1, dtype=np.int32) - 1
            slot = slot_of[state, action]
            slot_action, slot_used = np.zeros((slots, states), np.int32), np.zeros((slots, states), bool)
            slot_action[slot, state], slot_used[slot, state] = action, True
            barred = np.where(slot_used | (np.arange(slots) == 0)[:, None], 0.0, BARRED)
        # At a discount of 0, rewards on arrival still need P itself, which `slot_rewards` divides back out.
        entries = Entries(slot, state, next_state, probability * (discount or 1.0))
        moves = choose_moves(entries, slots, states)
        system = choose_system(moves, entries, slots, states) if discount > MAX_SWEPT_DISCOUNT else None
        return Kernel(moves, system, slot_action, slot_used, barred, discount, states, actions)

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
        return q if self.barred is None else q + self.barred[..., None]


@pytree
class Backup:
    """A Bellman operator: hard, soft at the rationality `alpha`, or that of a `fixed` policy."""

    kernel: Kernel
    reward: PerSlot
    alpha: PerLane | None = None
    fixed: PerSlot | None = None

    def q(self, values: PerState) -> PerSlot:
        return self.kernel.q(self.reward, values)

    def relative_q(self, values: PerState) -> PerSlot:
        """Q less any reward that all actions share, which changes no choice."""
        return self.kernel.q(self.reward if len(self.reward) > 1 else jnp.zeros_like(self.reward), values)

    def __call__(self, values: PerState) -> PerState:
        kernel = self.kernel
        if isinstance(kernel.moves, LocalMoves) and kernel.discount:
            return self._slot_by_slot(kernel.moves.expect_by_slot(values))
        q = self.q(values)
        if self.fixed is not None:
            return slot_sum(self.fixed * q)
        best = slot_max(q)
        return best if self.alpha is None else best + jnp.log(slot_sum(jnp.exp(self.alpha * (q - best)))) / self.alpha

    def _slot_by_slot(self, q: list[PerState]) -> PerState:
        # A reward that all actions share is added once, at the end.
        shared = len(self.reward) == 1
        if not shared:
            q = [ahead + self.reward[slot] for slot, ahead in enumerate(q)]
        if self.fixed is not None:
            value = add_up(self.fixed[slot] * one for slot, one in enumerate(q))
        else:
            if self.kernel.barred is not None:
                q = [one + self.kernel.barred[slot, :, None] for slot, one in enumerate(q)]
            value = functools.reduce(_larger, q)
            if self.alpha is not None:
                value += jnp.log(add_up(jnp.exp(self.alpha * (one - value)) for one in q)) / self.alpha
        return value + self.reward[0] if shared else value

    def policy(self, q: PerSlot) -> PerSlot:
        """∂V/∂Q: the policy whose linear system is this operator's derivative."""
        if self.fixed is not None:
            return self.fixed
        return best_slot(q) if self.alpha is None else softmax(q, self.alpha)
