"""The one owner of θ: which parameters a model has, in what order, and what each may be."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, ScalarLike

from jbirl.errors import InputError
from jbirl.labels import Labels
from jbirl.mdp.mdp import check_discount
from jbirl.mdp.solvers import check_alpha
from jbirl.model.prior_text import as_text, describe_prior, is_prior
from jbirl.model.priors import Block, block_of, bounded_block
from jbirl.tracing import AnyArray, is_traced, pytree, static

# The settings that are each a number or a prior, in their order in θ, with the bounds above 0 that they have.
SETTINGS = {"alpha": math.inf, "lapse": 1.0, "discount": 1.0, "repeat": None, "judge_alpha": math.inf}


def check_setting(name: str, setting: Any) -> None:
    if is_prior(setting):
        prior_of_setting(name, setting)
    elif is_traced(setting):
        return
    elif np.ndim(setting) or np.asarray(setting).dtype.kind not in "iuf":
        raise InputError(f"{name} must be one number or a prior, got {setting!r}")
    elif name == "alpha":
        check_alpha(setting)
    elif name == "discount":
        check_discount(setting)
    elif name == "judge_alpha" and not 0 < setting < math.inf:
        raise InputError(f"judge_alpha must be a positive number, got {setting}")
    elif name == "repeat" and not math.isfinite(setting):
        raise InputError(f"repeat must be a finite number, got {setting}")
    elif name == "lapse" and not 0 <= setting < 1:
        raise InputError(f"the lapse rate must be at least 0 and below 1, got {setting}")


def describe_setting(setting: Any) -> str:
    return f"inferred under {describe_prior(setting)}" if is_prior(setting) else f"{float(setting):.10g}"


def saved_setting(setting: Any) -> str | float | None:
    """None for a prior that cannot be written down."""
    return as_text(setting) if is_prior(setting) else float(setting)


def loaded_setting(saved: Any) -> str | float:
    return saved if isinstance(saved, str) else float(saved)


def prior_of_setting(name: str, setting: Any) -> Block:
    return block_of(setting, 1) if (high := SETTINGS[name]) is None else bounded_block(name, setting, high)


class Sections(NamedTuple):
    """What follows the reward's weights and the inferred settings in θ, in this order."""

    beliefs: int = 0
    probabilities: int = 0
    """All but the last of each pair's."""
    population: int = 0
    """The sds, correlations and effects of covariates."""
    subjects: Labels = Labels()
    varying: Labels = Labels()
    """Each subject in turn has a value for each of these."""

    def slices(self, size: int, settings: int) -> dict[str, slice]:
        by_subject = len(self.subjects) * len(self.varying)
        sizes = dict(zip(self._fields, self[:3], strict=False)) | {"subjects": by_subject}
        sizes = {"reward": size - settings - sum(sizes.values()), "settings": settings} | sizes  # type: ignore[arg-type]
        ends = np.cumsum(list(sizes.values())).tolist()
        return {name: slice(end - count, end) for (name, count), end in zip(sizes.items(), ends, strict=True)}


@pytree
class ParameterSpace:
    """θ is the reward's weights, the settings that are inferred, and the world's own parameters, if it has any.

    With subjects these are the typical one's, and more follow. Nothing else takes θ apart.
    """

    # Without `lapse` or `repeat` for an expert that has none, whose programs then spend nothing on it.
    fixed: dict[str, ScalarLike]
    weights: int = static()
    inferred: tuple[str, ...] = static()
    world: int = static(default=0)

    @staticmethod
    def of(weights: int, settings: Mapping[str, Any], world: int = 0) -> ParameterSpace:
        inferred = tuple(name for name in SETTINGS if is_prior(settings.get(name)))
        fixed = {name: number for name, number in settings.items() if name not in inferred}
        fixed = {name: number if is_traced(number) else float(number) for name, number in fixed.items()}
        for name in ("lapse", "repeat"):
            if not is_traced(fixed.get(name)) and fixed.get(name) == 0:
                del fixed[name]
        return ParameterSpace(fixed, weights, inferred, world)

    @property
    def size(self) -> int:
        return self.weights + len(self.inferred) + self.world

    def __contains__(self, name: str) -> bool:
        return name in self.fixed or name in self.inferred

    def index(self, name: str) -> int:
        return self.weights + self.inferred.index(name)

    def names(self, weights: Labels, world: Labels) -> Labels:
        settings = (f"{name} (expert)" if name in weights.positions else name for name in self.inferred)
        names = (*weights, *settings, *world)
        return Labels.of(names, len(names), "parameter") if world else Labels(names)

    def with_numbers(self, **numbers: ScalarLike | None) -> ParameterSpace:
        """These in place of the fixed settings. None leaves one as it is."""
        given = {name: number for name, number in numbers.items() if number is not None}
        for name, number in given.items():
            if name in self.inferred or is_prior(number):
                raise InputError(f"{name} can be replaced only by a number, and only where the problem has it fixed")
            check_setting(name, number)
        return ParameterSpace({**self.fixed, **given}, self.weights, self.inferred, self.world)

    def split(self, theta: Float[AnyArray, "*batch"], axis: int = -1) -> dict[str, Any]:
        """The `reward`'s weights, every setting, fixed ones too, and the `world`'s parameters, from θ along `axis`."""
        xp, axis = jnp if isinstance(theta, jax.Array) else np, axis % theta.ndim
        before: Any
        before, batch = (slice(None),) * axis, theta.shape[:axis] + theta.shape[axis + 1 :]
        parts = {name: theta[(*before, self.index(name))] for name in self.inferred}
        for name in SETTINGS:
            if name not in parts:
                parts[name] = xp.full(batch, self.fixed.get(name, 0.0), theta.dtype if xp is jnp else float)
        world = theta[(*before, slice(self.size - self.world, self.size))]
        return {"reward": theta[(*before, slice(self.weights))], **parts, "world": world}
