"""What a subject's quadratic surrogate misses, as a polynomial fitted to the log likelihoods seen in warm-up.

Only gradients use it. It follows the curved ridge between a subject's discount and its weights, for one.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jbirl.core.matrices import times
from jbirl.core.tracing import AnyArray, namespace, pytree
from jbirl.fast.polynomials import differentiated, factors_of, terms_at

# For each degree, the most arguments that it is used with.
MAX_ARGUMENTS = {4: 5, 3: 8}
# What holds back the terms of each degree. Those of the fourth are many, and mostly small.
RIDGES = np.array([1e-6, 1e-6, 1e-6, 0.3, 50])
SAMPLES_A_TERM, NUMBERS_AT_A_TIME = 3, 2**19

BySample = Float[np.ndarray, "subjects samples arguments"]


@pytree
class Correction:
    # To units in which the samples were standard.
    whitening: Float[AnyArray, "arguments arguments subjects"]
    # Of the gradient, whose degree is one lower.
    coefficients: Float[AnyArray, "arguments terms subjects"]

    @staticmethod
    def none(size: int, subjects: int) -> Correction | None:
        """None with too many arguments."""
        if not (degree := _degree(size)):
            return None
        return Correction(
            np.zeros((size, size, subjects)), np.zeros((size, len(factors_of(size, degree - 1)), subjects))
        )

    @staticmethod
    def fitted(
        offsets: BySample,
        misses: Float[np.ndarray, "subjects samples"],
        kept: Bool[np.ndarray, "subjects samples"],
    ) -> Correction:
        """It is 0 for a subject with too few samples."""
        size, count, offsets = offsets.shape[-1], kept.sum(axis=1)[:, None, None], offsets * kept[..., None]
        unit = offsets.std(axis=1, keepdims=True) + 1e-300
        spreads, axes = np.linalg.eigh((offsets / unit).mT @ (offsets / unit) / count.clip(1))
        whitening = axes / np.sqrt(spreads.clip(1e-9))[:, None] / unit.mT
        whitening = np.where(count >= SAMPLES_A_TERM * math.comb(size + 3, 3), whitening, 0)
        factors, parts = factors_of(size, _degree(size)), []
        batches = min(len(kept), math.ceil(kept.size * len(factors) / NUMBERS_AT_A_TIME))
        for some in np.array_split(np.arange(len(kept)), batches):
            terms = np.moveaxis(
                kept[some] * terms_at(np.moveaxis(offsets[some] @ whitening[some], -1, 0), factors), 0, 1
            )
            normal = terms @ terms.mT + np.diag(RIDGES[(factors > 0).sum(axis=1)])
            parts.append(np.linalg.solve(normal, terms @ np.where(kept, misses, 0)[some, :, None])[..., 0])
        return Correction(
            whitening.T, np.einsum("nab,btn->atn", whitening, differentiated(np.vstack(parts).T, factors))
        )

    @property
    def terms(self) -> int:
        return math.comb(len(self.whitening) + _degree(len(self.whitening)), len(self.whitening))

    def __call__(self, offsets: Float[Any, "arguments subjects lanes"]) -> Float[Any, "arguments subjects lanes"]:
        """Its gradient."""
        standard, size = times(self.whitening, offsets), len(offsets)
        # Far beyond the samples it stays as it is.
        standard /= namespace(standard).sqrt(((standard**2).sum(0) / (size + 20 * math.sqrt(size))).clip(1))
        return (self.coefficients[..., None] * terms_at(standard, factors_of(size, _degree(size) - 1))).sum(1)


def _degree(size: int) -> int:
    return max((degree for degree, most in MAX_ARGUMENTS.items() if size <= most), default=0)
