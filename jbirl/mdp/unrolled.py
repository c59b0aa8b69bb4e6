"""A world with a horizon, seen as one without, so that the model and the analyses need know nothing of time."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jbirl.core.labels import Labels
from jbirl.core.tracing import namespace
from jbirl.mdp.kernel import Kernel
from jbirl.mdp.mdp import MDP, Packing, Transitions
from jbirl.mdp.stages import staged_kernel


class Unrolled(MDP):
    """State t × states + s is the `rolled` world's s after t decisions. Those after the last decision are terminal.

    Rewards and starts are given as for the rolled world. Labels and transitions are listed only if they are asked for.
    """

    steps: int
    _rolled: MDP

    def __init__(self, rolled: MDP, steps: int) -> None:
        vars(self).update(_rolled=rolled, steps=steps, actions=rolled.actions, discount=rolled.discount)

    @property
    def rolled(self) -> MDP:
        return self._rolled

    @functools.cached_property
    def states(self) -> Labels:  # type: ignore[override]
        return Labels(f"{state} (step {step})" for step in range(self.steps + 1) for state in self.rolled.states)

    @functools.cached_property
    def transitions(self) -> Transitions:  # type: ignore[override]
        return self.transitions_from(np.arange(self.n_states))

    @functools.cached_property
    def packing(self) -> Packing | None:  # type: ignore[override]
        packing = self.rolled.packing
        return None if packing is None else packing._replace(action=self.at_every_step(packing.action))

    @property
    def n_states(self) -> int:
        return (self.steps + 1) * self.rolled.n_states

    @functools.cached_property
    def legal(self) -> Bool[np.ndarray, "states actions"]:
        return self.from_steps(np.broadcast_to(self.rolled.legal, (self.steps, *self.rolled.legal.shape)))

    @property
    def may_not_end(self) -> bool:
        return False

    def kernel_for(self, discount: float) -> Kernel:
        return self._kernel

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return self._avoiding_dead_ends(staged_kernel(self.rolled.swept_kernel, self.steps))

    def transitions_from(self, states: Int[np.ndarray, " some"]) -> Transitions:
        step, state = np.divmod(states, self.rolled.n_states)
        early = np.flatnonzero(step < self.steps)
        row, action, next_state, probability = self.rolled.transitions_from(state[early])
        return Transitions(early[row], action, next_state + (step[early[row]] + 1) * self.rolled.n_states, probability)

    def at_every_step(self, by_state: Any) -> Any:
        return repeated(by_state, self.steps + 1)

    def by_step(self, by_state: Any) -> Any:
        return by_state.reshape(self.steps + 1, -1, *by_state.shape[1:])[:-1]

    def from_steps(self, by_step: Any) -> Any:
        """The inverse of `by_step`, with 0 once time is up."""
        xp = namespace(by_step)
        return xp.concatenate([by_step, xp.zeros_like(by_step[:1])]).reshape(-1, *by_step.shape[2:])


def repeated(by_state: Any, layers: int) -> Any:
    return namespace(by_state).tile(by_state, (layers, *[1] * (by_state.ndim - 1)))
