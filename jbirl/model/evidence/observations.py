"""What the likelihood asks of a kind of data: the log probability of each observation, in every lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jbirl.core.tracing import AnyArray, pytree
from jbirl.mdp.moves import PerLane, PerSlot, PerState
from jbirl.model.agents.world import World
from jbirl.model.parameters.declared import Parametric

Reads = Literal["agent", "planner", "optimum"] | None


class Behaviour(NamedTuple):
    """What the data depend on, in each lane. What a model does not have is None."""

    reward: PerState | PerSlot
    alpha: PerLane
    log_lapse: PerLane | None
    discount: PerLane
    settings: dict[str, PerLane]
    """All the others that the model has."""
    probabilities: Float[Array, "transitions lanes"] | None = None
    move_rewards: Float[Array, "transitions lanes"] | None = None
    outcome_weights: dict[str, PerLane] | None = None


@pytree
class Observations:
    """Distinct observations of one kind. A subclass gives their `log_probabilities`, and autodiff does the rest.

    Its arrays must bear being padded with zeros, since subjects' are stacked.
    """

    # What is solved for it: whatever the agent plans by; a plan of that kind in any case; the hard optimum; or nothing.
    reads: ClassVar[Reads] = "agent"
    # If so it is given the whole `World`, and otherwise a table of Q that may be off by one number at each state.
    sees_world: ClassVar[bool] = False

    counts: Float[AnyArray, "*observations"]
    # Taken off each log probability, so that the sum stays small enough for float32 to resolve differences in it.
    baseline: Float[AnyArray, "*observations"]

    def log_probabilities(self, q: Any, behaviour: Behaviour) -> Float[Array, "*observations lanes"]:
        raise NotImplementedError

    def sharpness(self, behaviour: Behaviour) -> PerLane:
        """Half the most that a log probability moves with an error in the values."""
        return behaviour.alpha

    def total(self, q: Any, behaviour: Behaviour) -> PerLane:
        """The log likelihood, less that of the baseline."""
        counts, excess = self.counts[..., None], self.log_probabilities(q, behaviour) - self.baseline[..., None]
        terms = jnp.where(counts > 0, counts * excess, 0)
        return terms.reshape(-1, terms.shape[-1]).sum(0)

    def total_by_subject(self, shown: Any, behaviour: Behaviour, /) -> PerLane:
        """Of observations with a last axis of subjects. The lanes are each subject's in turn."""
        return self.for_each_subject(type(self).total, shown, behaviour)

    def for_each_subject(self, method: Callable[..., PerLane], *arguments: Any) -> PerLane:
        apart = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], self.counts.shape[-1], -1), arguments)
        return jax.vmap(lambda kind, own: method(kind, *own), (-1, -2))(self, apart).ravel()


def in_each_lane(function: Callable[..., Any], form: Parametric, world: World, behaviour: Behaviour, *more: Any) -> Any:
    """`function` of a part and of the world, each at one lane's parameters. Lanes are the last axis of all the rest."""
    settings = behaviour.settings | {"alpha": behaviour.alpha}
    return jax.vmap(lambda settings, *rest: function(form.at(settings), *rest), -1, -1)(settings, world, *more)


def without_padding(counts: AnyArray, arrays: Any) -> Any:
    """With the first observation in place of the padding, at whose zeros a user's code may have no derivative."""
    return jax.tree.map(lambda x: jnp.where(counts > 0, x, jnp.ravel(x)[0]), arrays)
