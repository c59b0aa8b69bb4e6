"""All that a run needs in order to go on, as named arrays and plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jbirl.core.digest import Fingerprint, changed_parts
from jbirl.core.errors import InputError


@dataclass(frozen=True)
class Settings:
    """What fixes a run's draws, and so may not change when it is resumed."""

    sampler: str
    seed: list[int]
    chains: int
    precision: str
    fingerprint: Fingerprint

    def require_same(self, other: Settings) -> None:
        changed = changed_parts(self.fingerprint, other.fingerprint)
        if self.seed != other.seed:
            changed.append(f"the seed (it was {self.seed[-1]})")
        for name in ("sampler", "chains"):
            if getattr(self, name) != getattr(other, name):
                changed.append(f"the {name} (it was {getattr(self, name)})")
        if changed:
            raise InputError(f"cannot resume, because these have changed since the run began: {', '.join(changed)}")


@dataclass
class Counters:
    """How far a run has come."""

    iteration: int = 0
    target: str = ""
    """The name of the target that the chains are on."""
    work: float = 0.0
    """Roughly the multiplications spent on that target."""
    forecasts: Mapping[str, float] = field(default_factory=dict)
    """For each target that has been tried, the work that it would take to converge."""
    phases: Sequence[str] = ()
    """The phases of warm-up that are still to come, the present one first."""
    levels: Sequence[Sequence[float]] = ()
    """Each chain's log density at the end of each window of the present phase."""
    power: float = 1.0
    """Of the likelihood. It is below 1 only while tempering."""
    temperings: int = 0
    restarts: int = 0
    """The chains that were replaced by a copy of another, outside tempering."""
    may_share_ancestors: bool = False
    """Whether those copies came from any group, so that the chains' agreement is weak evidence."""
    floor: float | None = None
    """Set while some chain has yet to rise above this log density, as the others did in warm-up."""
    sampled: int = 0
    """The iterations that the draws stand for."""
    inherited: int = 0
    """Of those, the first that came without their chains' state, until new chains have confirmed them."""
    thinning: int = 1
    divergences: int = 0
    next_check: int = 0
    watched: Sequence[int] = ()
    """The parameters that were furthest from convergence at the last full check."""
    several_modes: bool = False
    has_jumps: bool = False
    is_settling: bool = False
    """Whether the draws began with new jumps, so that they will be dropped once the chains agree."""


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    counters: Counters
    arrays: dict[str, np.ndarray]
    """The chains, their tuning and the unfinished window. Without them, a run warms up new chains."""
    draws: Float[np.ndarray, "chains draws parameters"]
    stats: dict[str, Float[np.ndarray, "chains draws"]] = field(default_factory=dict)
    """Under ArviZ's names. They are NaN for draws that were saved without them."""


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}".rstrip(".")


def named_arrays(prefix: str, tree: Any) -> dict[str, np.ndarray]:
    return {_name(prefix, path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def restored(prefix: str, like: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The inverse of `named_arrays`, for a tree of the same structure as `like`. It is None if that was not saved."""
    names, structure = jax.tree.flatten(jax.tree.map_with_path(lambda path, _: _name(prefix, path), like))
    return jax.tree.unflatten(structure, [arrays[name] for name in names]) if set(names) <= set(arrays) else None
