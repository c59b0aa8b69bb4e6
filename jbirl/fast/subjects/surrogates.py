"""A surrogate for each subject's log likelihood: a quadratic, fitted to gradients seen in warm-up.

Its arguments are on the scale of g: the subject's own parameters, and then the shared ones.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jbirl.core.matrices import MAX_UNROLLED, inverse_root, times
from jbirl.core.tracing import AnyArray, namespace, pytree
from jbirl.fast.subjects.corrections import Correction
from jbirl.model.populations.population import BySubject, Spread

# A point this many nats below its subject's best, and as many again for each argument, is no part of the posterior.
HOPELESS, HOPELESS_AN_ARGUMENT = 10.0, 2.0
RIDGE = 0.25

Samples = Float[np.ndarray, "arguments subjects samples"]
PerSample = Float[np.ndarray, "subjects samples"]


class Root(NamedTuple):
    """matrix · diag(scale): a square root of each subject's covariance, under its surrogate and the population."""

    matrix: Any
    scale: Any
    # Two matrices whose product is the inverse of `matrix`.
    inverse: tuple[Any, Any]
    log_determinant: Float[Any, "subjects lanes"]

    @staticmethod
    def of(precision: Any) -> Root:
        root, log_determinant = inverse_root(precision)
        return Root(root.swapaxes(0, 1), 1.0, (root, precision), log_determinant)

    def placed(self, pull: BySubject, standard: BySubject) -> BySubject:
        """The point that is `standard` from the mean, which the surrogate's `pull` moves from 0."""
        return times(self.matrix, self.scale * (self.scale * times(self.matrix.swapaxes(0, 1), pull) + standard))

    def standardised(self, pull: BySubject, point: BySubject) -> BySubject:
        """The inverse of `placed`."""
        undone = times(self.inverse[0], times(self.inverse[1], point))
        return undone / self.scale - self.scale * times(self.matrix.swapaxes(0, 1), pull)


@pytree
class Surrogates:
    centre: Float[AnyArray, "arguments subjects"]
    slope: Float[AnyArray, "arguments subjects"]
    curvature: Float[AnyArray, "arguments arguments subjects"]
    # With many varying parameters, the directions in which both the curvature and the usual sds are uncorrelated.
    basis: Float[AnyArray, "varying varying subjects"] | None
    stiffness: Float[AnyArray, "varying subjects"] | None
    correction: Correction | None = None

    @staticmethod
    def flat(arguments: int, varying: int, subjects: int) -> Surrogates:
        zeros = np.zeros((arguments, subjects))
        flat = Surrogates._of(zeros, zeros, np.zeros((subjects, arguments, arguments)), np.ones(varying))
        return dataclasses.replace(flat, correction=Correction.none(arguments, subjects))

    def gradient(self, x: Float[Any, "arguments subjects lanes"]) -> Float[Any, "arguments subjects lanes"]:
        return self.slope[..., None] - times(self.curvature, x - self.centre[..., None])

    def close_gradient(self, x: Float[Any, "arguments subjects lanes"]) -> Float[Any, "arguments subjects lanes"]:
        """A closer guess at the gradient."""
        return self.gradient(x) + (0 if self.correction is None else self.correction(x - self.centre[..., None]))

    def root(self, spread: Spread) -> Root:
        """Exact for few parameters, and for many that share one sd. Any other only makes chains slower."""
        size = len(spread.sd)
        if self.basis is None or self.stiffness is None:
            return Root.of(self.curvature[:size, :size, :, None] + spread.precision[:, :, None])
        xp = namespace(spread.sd)
        scale = 1 / xp.sqrt(self.stiffness[..., None] + xp.tensordot(self.basis**2, spread.sd**-2, (0, 0)))
        # The basis is an orthogonal matrix, with each row times a usual sd.
        unscaled = xp.eye(size)[..., None] / (self.basis[..., :1] ** 2).sum(1, keepdims=True)
        return Root(self.basis, scale, (self.basis.swapaxes(0, 1), unscaled), xp.log(scale).sum(0))

    def refitted(self, x: Samples, gradients: Samples, levels: PerSample, sd: np.ndarray) -> Surrogates:
        """By least squares, with a symmetric curvature. What the samples cannot tell stays as it was."""
        kept = _in_posterior(np.where(np.isfinite(gradients).all(axis=0), levels, -np.inf), len(x))[..., None]
        count = np.maximum(kept.sum(axis=1, keepdims=True), 1)
        x, gradients = (np.where(kept, part.transpose(1, 2, 0), 0) for part in (x, gradients))
        centre, slope = (part.sum(axis=1, keepdims=True) / count for part in (x, gradients))
        before = np.asarray(self.curvature).transpose(2, 0, 1)
        offsets = kept * (x - centre)
        misses = kept * (gradients - slope) + offsets @ before
        unit = np.sqrt(np.square(offsets).sum(axis=1, keepdims=True)) + 1e-12 * (1 + np.abs(centre))
        offsets, misses = offsets / unit, misses * unit
        spreads, axes = np.linalg.eigh(offsets.mT @ offsets)
        together = (offsets @ axes).mT @ (misses @ axes)
        ridge = RIDGE * len(self.centre) / count * np.median(spreads, axis=1)[:, None, None].clip(0.01)
        change = axes @ ((together + together.mT) / (spreads[:, None] + spreads[..., None] + ridge)) @ axes.mT
        fitted = Surrogates._of(centre[:, 0].T, slope[:, 0].T, before - change / (unit * unit.mT), sd)
        return dataclasses.replace(fitted, correction=Correction.none(*self.centre.shape))

    def corrected(self, x: Samples, values: PerSample, levels: PerSample) -> Surrogates:
        """With a correction that is fitted to these log likelihoods."""
        offsets = x - self.centre[..., None]
        misses = values - (offsets * (self.slope[..., None] + self.gradient(x))).sum(0) / 2
        correction = Correction.fitted(offsets.transpose(1, 2, 0), misses, _in_posterior(levels, len(x)))
        return dataclasses.replace(self, correction=correction)

    @staticmethod
    def _of(centre: np.ndarray, slope: np.ndarray, curvature: np.ndarray, sd: np.ndarray) -> Surrogates:
        size, units = len(sd), np.outer(sd, sd)
        stiffness, axes = np.linalg.eigh(curvature[:, :size, :size] * units)
        curvature[:, :size, :size] = (axes * stiffness.clip(0)[:, None]) @ axes.mT / units
        spectrum = (
            ((sd[:, None] * axes).transpose(1, 2, 0), stiffness.clip(0).T) if size > MAX_UNROLLED else (None, None)
        )
        return Surrogates(centre, slope, curvature.transpose(1, 2, 0), *spectrum)


def _in_posterior(levels: PerSample, size: int) -> Bool[np.ndarray, "subjects samples"]:
    """At least the better half."""
    levels = np.where(np.isfinite(levels), levels, -np.inf)
    floor = np.minimum(np.median(levels, axis=1), levels.max(axis=1) - HOPELESS - HOPELESS_AN_ARGUMENT * size)
    return (levels >= floor[:, None]) & (levels > -np.inf)
