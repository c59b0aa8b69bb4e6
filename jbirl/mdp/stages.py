"""The kernel of a world with a horizon of H decisions: H + 1 layers of its states, which share one copy of its moves.

State t × states + s is s after t decisions, and the last layer is terminal.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.tracing import pytree, static
from jbirl.mdp.fixed_point import FixedPoint, Solver, discounted_steps
from jbirl.mdp.kernel import BARRED, Backup, Kernel
from jbirl.mdp.moves import Moves, Operator, PerLane, PerSlot, PerState


@pytree
class StagedMoves:
    """From each layer to the next. The layers go through `moves` together, as more lanes."""

    moves: Moves
    horizon: int = static()
    # Where each lane has its own probabilities, `moves` with them repeated for every layer.
    tiled: Moves | None = None

    def expect(self, values: PerState) -> PerSlot:
        return self._from_lanes((self.tiled or self.moves).expect(self._to_lanes(values, slice(1, None))), (0, 1))

    expect_by_slot = expect

    def carrier(self, policy: PerSlot) -> Operator:
        carry = (self.tiled or self.moves).carrier(self._to_lanes(policy, slice(-1)))
        return lambda mass: self._from_lanes(carry(self._to_lanes(mass, slice(-1))), (1, 0))

    def _to_lanes(self, x: Array, layers: slice) -> Array:
        some = jnp.moveaxis(_layers(x, self.horizon)[layers], 0, -2)
        return some.reshape(*some.shape[:-2], -1)

    def _from_lanes(self, x: Array, empty_layers: tuple[int, int]) -> Array:
        layers = jnp.moveaxis(x.reshape(*x.shape[:-1], self.horizon, -1), -2, 0)
        return _joined(jnp.pad(layers, [empty_layers, *[(0, 0)] * x.ndim]))


@pytree
class Stages(Solver):
    """Backward induction."""

    is_exact: ClassVar[bool] = True

    horizon: int = static()

    def steps(self, discount: float) -> float:
        return min(self.horizon + 1, discounted_steps(discount))

    def fixed_point(self, backup: Backup, start: PerState, tolerance: PerLane) -> FixedPoint:
        moves = _shared_moves(backup.kernel)

        def advance(later: PerState, layer: Any) -> tuple[PerState, PerState]:
            immediate, fixed = layer
            values = dataclasses.replace(backup, fixed=fixed).choose(immediate + backup.discount * moves.expect(later))
            return values, values

        layers = jax.tree.map(lambda x: _layers(x, self.horizon), (backup.immediate(), backup.fixed))
        nothing = jnp.zeros_like(layers[0][0, 0])
        return FixedPoint.exactly(_joined(jax.lax.scan(advance, nothing, layers, reverse=True)[1]))

    def linear(
        self, kernel: Kernel, policy: PerSlot, discount: PerLane, source: PerState, *, transposed: bool
    ) -> PerState:
        if not transposed:
            return self.fixed_point(kernel.evaluator(policy, discount, source), source, 0 * discount).values
        moves = _shared_moves(kernel)

        def advance(arriving: PerState, layer: tuple[PerSlot, PerState]) -> tuple[PerState, PerState]:
            mass = arriving + layer[1]
            return discount * moves.carrier(layer[0])(mass), mass

        layers = _layers(policy, self.horizon), _layers(source, self.horizon)
        return _joined(jax.lax.scan(advance, jnp.zeros_like(layers[1][0]), layers)[1])


def staged_kernel(kernel: Kernel, horizon: int) -> Kernel:
    assert isinstance(kernel.moves, Moves)
    slot_action, slot_used = kernel.slot_action, kernel.slot_used
    if slot_action is None or slot_used is None:
        slot_action = np.repeat(np.arange(kernel.actions, dtype=np.int32)[:, None], kernel.states, axis=1)
        slot_used = np.ones(slot_action.shape, bool)
    used = np.hstack([np.tile(slot_used, horizon), np.zeros_like(slot_used)])
    barred = np.where(used | (np.arange(len(used)) == 0)[:, None], 0.0, BARRED)
    moves, action = StagedMoves(kernel.moves, horizon), np.tile(slot_action, horizon + 1)
    return Kernel(moves, Stages(horizon), action, used, barred, used.shape[1], kernel.actions)


def _shared_moves(kernel: Kernel) -> Moves:
    assert isinstance(kernel.moves, StagedMoves)
    return kernel.moves.moves


def _layers(x: Float[Array, "*slots all_states lanes"], horizon: int) -> Float[Array, "layers *slots states lanes"]:
    return jnp.moveaxis(x.reshape(*x.shape[:-2], horizon + 1, -1, x.shape[-1]), -3, 0)


def _joined(layers: Float[Array, "layers *slots states lanes"]) -> Float[Array, "*slots all_states lanes"]:
    x = jnp.moveaxis(layers, 0, -3)
    return x.reshape(*x.shape[:-3], -1, x.shape[-1])
