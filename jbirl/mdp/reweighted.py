"""Probabilities as data: one kernel for a world's possible moves, whatever their probabilities are.

A *numbered* kernel holds, in place of each probability, 1 + the position of its transition, and 0 as padding.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.sparse import take_rows
from jbirl.mdp.graph import Exits
from jbirl.mdp.kernel import Kernel
from jbirl.mdp.mdp import MDP
from jbirl.mdp.stages import StagedMoves

T = TypeVar("T")


def _with_weights(tree: T, change: Callable[[Any], Any]) -> T:
    return jax.tree.map_with_path(lambda path, leaf: change(leaf) if "weight" in path[-1].name else leaf, tree)


def numbered_kernel(mdp: MDP, discount: float) -> Kernel:
    return _with_weights(mdp.numbered.unrolled.kernel_for(discount), lambda numbers: numbers.astype(np.int32))


# Compiled, since the analyses call it under `vmap` alone, where indexing costs more than a small world's solve.
@functools.partial(jax.jit, inline=True)
def _numbered(values: Float[Array, "transitions *lanes"], numbers: Int[Array, "*places"]) -> Array:
    return take_rows(jnp.concatenate([jnp.zeros_like(values[:1]), values]), numbers)


def with_probabilities(numbered: Kernel, probabilities: Float[Array, "transitions *lanes"]) -> Kernel:
    def filled(tree: T, values: Array) -> T:
        return _with_weights(tree, lambda numbers: _numbered(values, numbers.astype(np.int32)))

    kernel = filled(numbered, probabilities)
    if isinstance(staged := numbered.moves, StagedMoves) and probabilities.ndim > 1:
        tiled = filled(staged.moves, jnp.tile(probabilities, staged.horizon))
        return dataclasses.replace(kernel, moves=dataclasses.replace(kernel.moves, tiled=tiled))  # type: ignore[arg-type]
    return kernel


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reweighted(MDP):
    """A world whose probabilities are being traced. All that does not depend on them is the `template`'s."""

    template: MDP = dataclasses.field(kw_only=True)

    @property
    def legal(self) -> Bool[np.ndarray, "states actions"]:  # type: ignore[override]
        return self.template.legal

    @property
    def levels(self) -> Int[np.ndarray, " states"] | None:  # type: ignore[override]
        return self.template.levels

    @property
    def _exits(self) -> Exits:  # type: ignore[override]
        return self.template._exits

    @functools.cached_property
    def swept_kernel(self) -> Kernel:
        return with_probabilities(self.template.swept_kernel, jnp.asarray(self.transitions.probability))

    def kernel_for(self, discount: float) -> Kernel:
        return with_probabilities(self.template.kernel_for(discount), jnp.asarray(self.transitions.probability))
