"""The one owner of θ: which parameters a model has, and in what order."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, ScalarLike

from jbirl.core.labels import Labels
from jbirl.core.tracing import AnyArray, is_traced, namespace, pytree, static
from jbirl.model.parameters.declared import Setting
from jbirl.model.parameters.held import Held, filled
from jbirl.model.parameters.prior_text import is_prior

# These come first among the settings, in this order. One that a model lacks counts as 0.
COMMON = "alpha", "lapse", "discount", "repeat", "judge_alpha"


class Sections(NamedTuple):
    """What follows the reward's weights and the inferred settings in θ. `slices` has their order."""

    beliefs: int = 0
    probabilities: int = 0
    """All but the last of each pair's."""
    population: int = 0
    """The sds, correlations and effects of covariates; or the types' shares, switches and effects."""
    subjects: Labels = Labels()
    varying: Labels = Labels()
    """Each subject in turn has a value for each of these."""
    shifts: int = 0
    """The effects of conditions, and the sds of walks."""
    walks: int = 0
    types: int = 0
    """How many there are. The weights and settings that differ by type are then there once for each."""

    def slices(self, size: int, settings: int) -> dict[str, slice]:
        later = {name: getattr(self, name) for name in ("shifts", "walks", "beliefs", "probabilities", "population")}
        later["subjects"] = len(self.subjects) * len(self.varying)
        sizes = {"reward": size - settings - sum(later.values()), "settings": settings} | later
        ends = np.cumsum(list(sizes.values())).tolist()
        return {name: slice(end - count, end) for (name, count), end in zip(sizes.items(), ends, strict=True)}


@pytree
class ParameterSpace:
    """θ is the reward's free weights, the settings that are inferred, and any shifts and parameters of the world.

    A setting is any parameter that a part of the model declares. With subjects these are the typical one's, and more
    follow. Nothing else takes θ apart.
    """

    # Without `lapse` or `repeat` for an agent that has none, whose programs then spend nothing on it.
    fixed: dict[str, ScalarLike]
    held: Held | None
    weights: int = static()
    inferred: tuple[str, ...] = static()
    world: int = static()
    # The effects of conditions and the walks, which `split` does not apply.
    shifts: int = static(default=0)

    @staticmethod
    def of(weights: int, held: Held | None, settings: Mapping[str, Setting], world: int) -> ParameterSpace:
        """`weights` counts those that are `held` too."""
        inferred = tuple(name for name in dict.fromkeys((*COMMON, *settings)) if is_prior(settings.get(name)))
        fixed = {name: number for name, number in settings.items() if name not in inferred}
        fixed = {name: number if is_traced(number) else float(number) for name, number in fixed.items()}
        for name in ("lapse", "repeat"):
            if not is_traced(fixed.get(name)) and fixed.get(name) == 0:
                del fixed[name]
        return ParameterSpace(fixed, held, weights if held is None else len(held.free), inferred, world)

    @property
    def size(self) -> int:
        return self.weights + len(self.inferred) + self.shifts + self.world

    @property
    def plain(self) -> ParameterSpace:
        """That of one regime, whose shifts have been applied."""
        return dataclasses.replace(self, shifts=0)

    @property
    def settings(self) -> tuple[str, ...]:
        return *self.inferred, *self.fixed

    def __contains__(self, name: str) -> bool:
        return name in self.settings

    def index(self, name: str) -> int:
        return self.weights + self.inferred.index(name)

    def names(self, weights: Labels, world: Labels) -> Labels:
        settings = (f"{name} (expert)" if name in weights.positions else name for name in self.inferred)
        free = weights if self.held is None else (weights[at] for at in self.held.free)
        return Labels((*free, *settings, *world))

    def with_numbers(self, numbers: Mapping[str, ScalarLike]) -> ParameterSpace:
        return dataclasses.replace(self, fixed={**self.fixed, **numbers})

    def split(self, theta: Float[AnyArray, "*batch"], axis: int = -1) -> dict[str, Any]:
        """The `reward`'s weights and every setting, fixed ones too, and the `world`'s parameters."""
        xp, axis = namespace(theta), axis % theta.ndim
        before: Any = (slice(None),) * axis
        batch, dtype = theta.shape[:axis] + theta.shape[axis + 1 :], theta.dtype if xp is jnp else float
        parts = {name: theta[(*before, self.index(name))] for name in self.inferred}
        for name in (*COMMON, *self.fixed):
            if name not in parts:
                parts[name] = xp.full(batch, self.fixed.get(name, 0.0), dtype)
        world = theta[(*before, slice(self.size - self.world, self.size))]
        return {"reward": filled(self.held, theta[(*before, slice(self.weights))], axis), **parts, "world": world}
