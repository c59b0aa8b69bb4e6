"""Discount 1 in a world with cycles: the best value among the policies that are sure to end, which may be +∞.

It is policy iteration from a policy that ends, so values only rise. They are infinite wherever a *trap* can be reached:
a set of states in which an episode can stay for ever, and gain by it.

    hard   An action is replaced only by a strictly better one, so a set that the policy cannot leave pays more than
           0 on average. A cycle that pays exactly 0 is never entered.
    soft   A set is a trap if the actions that stay in it are alone worth its present values. Then staying loses
           nothing, and the entropy of when to leave has no bound.

The kernel must bar every action that risks a state from which no end is sure.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jbirl.core.tracing import AnyArray, pytree
from jbirl.mdp.fixed_point import Ending, FixedPoint, Solver
from jbirl.mdp.graph import Exits
from jbirl.mdp.kernel import BARRED, Backup, Kernel, best_slot, slot_max, slot_of, slot_sum
from jbirl.mdp.moves import Entries, PerLane, PerSlot, PerState, choose_moves
from jbirl.mdp.newton import Newton

if TYPE_CHECKING:
    from jbirl.mdp.mdp import Transitions

# Shares of the values' size: the least gain that is no tie, and the error of one backup.
LEAST_GAIN, ROUNDING = 1e-12, 2e-14
# Newton's method squares an error of this share away.
LAST_STEP = 1e-8
# It keeps a step's linear system regular however rarely the policy ends. The next step makes up for it.
DAMPING = 1 - 1e-13

States = Bool[Array, "states lanes"]


@pytree
class Absorbing(Solver):
    is_exact: ClassVar[bool] = True
    factorises: ClassVar[bool] = True

    newton: Newton
    # The slots of a policy that is sure to end, and −1 where there is no decision.
    way_out: Int[AnyArray, " states"]
    # Where no policy is sure to end. The kernel takes these states for terminal, so their values mean nothing.
    hopeless: Bool[AnyArray, " states"]

    def steps(self, discount: float) -> float:
        return len(self.way_out)

    def linear(
        self, kernel: Kernel, policy: PerSlot, discount: PerLane, source: PerState, *, transposed: bool
    ) -> PerState:
        return self.newton.linear(kernel, policy, discount, source, transposed=transposed)

    def first_guess(self, backup: Backup, start: PerState) -> tuple[PerState, PerSlot]:
        """Any values, and a policy that is sure to end."""
        blank, slots = jnp.zeros_like(start), jnp.arange(len(backup.relative_q(start)))[:, None, None]
        return blank, blank + (slots == jnp.maximum(self.way_out, 0)[:, None])

    def worth_solving(self, gap: PerState, size: PerLane) -> PerState:
        """The residual that a step corrects. A lane in which it is 0 costs no factorisation."""
        return gap

    def fixed_point(self, backup: Backup, start: PerState, tolerance: PerLane) -> FixedPoint:
        kernel, blank, nowhere = backup.kernel, jnp.zeros_like(start), jnp.zeros(start.shape, bool)
        open_slots = backup.relative_q(blank) > BARRED / 2 if backup.fixed is None else backup.fixed > 0
        guess, first = self.first_guess(backup, start) if backup.fixed is None else (blank, backup.fixed)
        # Below discount 1 nothing is infinite.
        may_stay = (backup.discount >= 1) & (self.way_out >= 0)[:, None]
        lost = nowhere
        if backup.fixed is not None and kernel.barred is not None:
            lost = (open_slots & (kernel.barred < 0)[..., None]).any(0)

        def advance(point: FixedPoint) -> FixedPoint:
            assert point.ending is not None
            values, (infinite, trap, held), has_begun = point.values, point.ending, point.iterations > 0
            q = backup.q(values)
            gap = slot_sum(held * q) - values
            size = jnp.abs(values).max(0)
            candidates = may_stay & ~infinite
            if backup.alpha is None:
                error = jnp.abs(jnp.where(infinite, 0, gap)).max(0)
                switch = has_begun & ~infinite & (slot_max(q) - values - gap > LEAST_GAIN * size + 100 * error)
                switch &= backup.fixed is None
                policy = kept = jnp.where(switch, best_slot(q), held)
                gap = slot_sum(policy * q) - values
                found = _settle(lambda inside: inside & ~_leads(kernel, policy > 0, ~inside), candidates)
                is_done = has_begun & ~switch.any(0) & (error <= ROUNDING * size)
            else:
                policy = jnp.where(has_begun, backup.policy(q), held)
                gap = jnp.where(has_begun, backup.choose(q) - values, gap)
                scale = jnp.abs(values) + 1 / backup.alpha

                def staying(inside: States) -> PerSlot:
                    return jnp.where(kernel.moves.expect(1 - inside.astype(q.dtype)) > 0, BARRED, q)

                enough = values - 5 * ROUNDING * scale
                found = _settle(lambda inside: inside & (backup.choose(staying(inside)) >= enough), candidates)
                kept = jnp.where(infinite, held, best_slot(staying(found)))

            infinite = leading_to(kernel, open_slots, infinite | found)
            gap = self.worth_solving(jnp.where(infinite, 0, gap), size)
            step = self.linear(kernel, policy * ~infinite, DAMPING * backup.discount, gap, transposed=False)
            if backup.alpha is not None:
                is_done = has_begun & (infinite | (jnp.abs(step) <= LAST_STEP * scale)).all(0)
            # What is left of a value that has gone to 0 is rounding, which would shrink for ever.
            values = jnp.where(infinite | (jnp.abs(values + step) < 1e-10 * jnp.abs(step)), 0, values + step)
            residual = jnp.abs(gap).max(0) + 0 * values.sum(0)
            return FixedPoint(values, residual, point.iterations + 1, is_done, Ending(infinite, trap | found, kept))

        begun = FixedPoint.at(guess)._replace(ending=Ending(lost, nowhere, first))
        # News of a reward may travel one state a step.
        point = jax.lax.while_loop(lambda point: point.unfinished(100 + len(start)), advance, begun)
        # The actions that are barred here would not be at a lower discount.
        return point._replace(converged=point.converged & ((backup.discount == 1) | ~jnp.any(self.hopeless)))


def leading_to(kernel: Kernel, slots: Bool[Array, "slots states lanes"], goal: States) -> States:
    """`goal`, and the states from which `slots` may get there in the end."""
    return _settle(lambda some: some | _leads(kernel, slots, some), goal)


def _leads(kernel: Kernel, slots: Bool[Array, "slots states lanes"], goal: States) -> States:
    """Where one of `slots` may move to `goal`."""
    return (slots & (kernel.moves.expect(goal.astype(float)) > 0)).any(0)


def _settle(change: Callable[[States], States], states: States) -> States:
    """Apply `change` until it changes nothing."""

    def advance(carry: tuple[States, Array]) -> tuple[States, Array]:
        changed = change(carry[0])
        return changed, (changed != carry[0]).any()

    return jax.lax.while_loop(lambda carry: carry[1], advance, (states, states.any()))[0]


def absorbing_kernel(transitions: Transitions, legal: Bool[np.ndarray, "states actions"], exits: Exits) -> Kernel:
    """With a slot for each legal action, of which those that are not safe are barred and lead nowhere."""
    state, action, next_state, probability = transitions
    kernel, slot = Kernel.build(*transitions, legal), slot_of(legal)[state, action]
    entries = Entries(*(part[exits.safe] for part in (slot, state, next_state, probability)))
    slots, way_out = int(slot.max()) + 1, np.full(len(legal), -1)
    way_out[state[exits.taken]] = slot[exits.taken]
    if not exits.safe.all():
        barred = np.full((slots, len(legal)), BARRED)
        barred[entries.slot, entries.state] = barred[0, way_out < 0] = 0
        kernel = dataclasses.replace(kernel, moves=choose_moves(entries, slots, len(legal)), barred=barred)
    newton = Newton.build(kernel.moves, entries, slots, len(legal))
    return dataclasses.replace(kernel, solver=Absorbing(newton, way_out, exits.hopeless))
