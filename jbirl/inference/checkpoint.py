"""All that a run needs in order to go on, as named arrays and plain values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jbirl.errors import InputError


@dataclass(frozen=True)
class Settings:
    """What fixes a run's draws, and so may not change when it is resumed."""

    sampler: str
    seed: list[int]
    chains: int
    precision: str
    fingerprint: dict[str, str]

    def changed_parts(self, fingerprint: dict[str, str]) -> list[str]:
        return [f"the {part}" for part, digest in self.fingerprint.items() if fingerprint.get(part) != digest]

    def require_same(self, other: Settings) -> None:
        changed = self.changed_parts(other.fingerprint)
        if self.seed != other.seed:
            changed.append(f"the seed (it was {self.seed[-1]})")
        for name in ("sampler", "chains"):
            if getattr(self, name) != getattr(other, name):
                changed.append(f"the {name} (it was {getattr(self, name)})")
        if changed:
            raise InputError(f"cannot resume, because these have changed since the run began: {', '.join(changed)}")


@dataclass
class Counters:
    iteration: int = 0
    warm_started: bool = False
    stage: int = 0
    scouting: bool = False
    """Whether the chains are still on the density without the expert's lapses."""
    approach_windows: int = 0
    steady_windows: int = 0
    restarts: int = 0
    level: float | None = None
    """The chains' median log density in the window before."""
    warmup: int | None = None
    """The iteration at which sampling began."""
    floor: float | None = None
    """Set while some chain has yet to rise above this log density, as the others did in warm-up."""
    next_check: int = 0
    watched: Sequence[int] = ()
    """The parameters that were furthest from convergence at the last full check."""
    thinning: int = 1
    divergences: int = 0

    @property
    def sampled(self) -> int:
        return 0 if self.warmup is None else self.iteration - self.warmup


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    counters: Counters
    arrays: dict[str, np.ndarray]
    """The chains, their tuning and the unfinished warm-up window."""
    draws: Float[np.ndarray, "chains draws parameters"]


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}".rstrip(".")


def named_arrays(prefix: str, tree: Any) -> dict[str, np.ndarray]:
    return {_name(prefix, path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def restored(prefix: str, like: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The inverse of `named_arrays`, for a tree of the same structure as `like`."""
    return jax.tree.map_with_path(lambda path, _: arrays[_name(prefix, path)], like)
