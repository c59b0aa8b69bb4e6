"""An agent gives its logits once. The likelihood, simulation and every check follow from them."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.errors import InputError
from jbirl.core.tracing import is_traced
from jbirl.mdp.kernel import BARRED
from jbirl.model.agents.world import ByAction, Situation, Step, World
from jbirl.model.parameters.declared import Parameter, Parametric, Setting
from jbirl.model.parameters.prior_text import is_prior

Memory = Any


class Agent(Parametric):
    """A kind of behaviour. Declare its `Parameter`s, write `logits`, and for one that learns `start` and `update`.

    Each method handles one decision under one value of the parameters, in `jax.numpy`. Memory is any pytree of arrays.
    It lasts over a subject's episodes and tasks, in the order lived.

    Every agent has `alpha`, for its `logits` to use. jbirl adds `repeat` to the logit of the action that the episode
    took last, and mixes in a share `lapse` of random choices.
    """

    plans: ClassVar[bool] = False
    """Whether the world is solved for it, which gives `here.q`, `world.q` and `world.values`."""
    soft: ClassVar[bool] = False
    """Whether that plan takes a soft maximum at `alpha`, in place of a hard one."""
    columns: ClassVar[tuple[str, ...]] = ()
    """Columns of numbers in the demonstrations that it sees before each decision."""
    outcomes: ClassVar[tuple[str, ...]] = ()
    """Those that it sees only afterwards, since they depend on what it did."""

    alpha = Parameter(1.0, 0, excluded=(0,))
    lapse = Parameter(0.0, 0, 1, excluded=(1,))
    repeat = Parameter(0.0)

    def start(self, world: World) -> Memory:
        """Its memory before its first decision."""
        return None

    def logits(self, memory: Memory, here: Situation) -> Float[Array, " actions"]:
        """A number for each of the world's actions. Those of illegal ones are ignored."""
        raise NotImplementedError

    def update(self, memory: Memory, step: Step) -> Memory:
        """Its memory after a decision."""
        return memory

    @property
    def remembers(self) -> bool:
        return type(self).update is not Agent.update

    @property
    def is_stationary(self) -> bool:
        """Whether its logits depend on the place alone, so that decisions there can be counted."""
        return not (self.remembers or self.columns)

    @property
    def is_planner(self) -> bool:
        """Whether its logits are α·Q, and nothing else."""
        return False

    @property
    def settings(self) -> dict[str, Setting]:
        """Without `repeat` for one that has no habit."""
        settings = super().settings
        has_habit = is_prior(self.repeat) or is_traced(self.repeat) or bool(np.any(self.repeat != 0))
        return {name: one for name, one in settings.items() if has_habit or name != "repeat"}


def masked_logits(agent: Agent, memory: Memory, here: Situation) -> Float[Array, " actions"]:
    """`BARRED` for the actions that it never means to take."""
    logits, places = agent.logits(memory, here), here.world.places
    if jnp.shape(logits) != (len(places.actions),):
        raise InputError(
            f"{agent.name}.logits must give one number for each of the {len(places.actions):,} actions, "
            f"got the shape {jnp.shape(logits)}"
        )
    is_open = jnp.asarray(places.is_safe if agent.plans else places.legal)[here.place]
    return jnp.where(is_open, jnp.maximum(logits, BARRED), BARRED).astype(here.world.reward.dtype)


def logits_everywhere(agent: Agent, world: World) -> ByAction:
    """Of one that `is_stationary`."""
    memory, places = agent.start(world), jnp.arange(len(world.reward))
    return jax.vmap(lambda place: masked_logits(agent, memory, Situation(world, place, {})))(places)
