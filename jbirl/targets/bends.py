"""What a subject's quadratic stand-in misses of its gradient, as a polynomial of degree two. Only forces use it."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jbirl.subjects.matrices import times
from jbirl.tracing import AnyArray, namespace, pytree

MAX_ARGUMENTS = 8
SAMPLES_A_TERM, RIDGE = 3, 1.0

BySample = Float[np.ndarray, "subjects samples arguments"]


@pytree
class Bends:
    # To units in which the samples were standard.
    whitening: Float[AnyArray, "arguments arguments subjects"]
    coefficients: Float[AnyArray, "arguments terms subjects"]

    @staticmethod
    def fitted(offsets: BySample, misses: BySample, kept: Bool[np.ndarray, "subjects samples 1"]) -> Bends | None:
        """None with many arguments, and 0 with too few samples."""
        if (size := offsets.shape[-1]) > MAX_ARGUMENTS:
            return None
        count, unit = kept.sum(axis=1, keepdims=True), offsets.std(axis=1, keepdims=True) + 1e-300
        spreads, axes = np.linalg.eigh((offsets / unit).mT @ (offsets / unit) / count.clip(1))
        whitening = axes / np.sqrt(spreads.clip(1e-9))[:, None] / unit.mT
        whitening = np.where(count >= SAMPLES_A_TERM * math.comb(size + 2, 2), whitening, 0)
        terms = kept * np.moveaxis(_terms(np.moveaxis(offsets @ whitening, -1, 0)), 0, -1)
        coefficients = np.linalg.solve(terms.mT @ terms + RIDGE * np.eye(terms.shape[-1]), terms.mT @ misses)
        return Bends(whitening.T, coefficients.T)

    def __call__(self, offsets: Float[Array, "arguments subjects lanes"]) -> Float[Array, "arguments subjects lanes"]:
        standard, size = times(self.whitening, offsets), len(offsets)
        # Well beyond the samples it stays as it is.
        standard *= jax.lax.rsqrt(jnp.maximum((standard**2).sum(0) / (size + 6 * math.sqrt(2 * size)), 1))
        return (self.coefficients[..., None] * _terms(standard)).sum(1)


def _terms(standard: Any) -> Any:
    xp = namespace(standard)
    with_one, (first, second) = (
        xp.concatenate([xp.ones_like(standard[:1]), standard]),
        np.triu_indices(len(standard) + 1),
    )
    return with_one[first] * with_one[second]
