"""Fresh draws for each subject, from a mixture of Student t's that is fitted to where its chains have been.

They follow a curved ridge, and cross between modes, for one value of the likelihood. The first component is always
the standard one, so that no place is ever out of reach.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.logarithm import log1p_of_moderate, log_of_moderate
from jbirl.core.matrices import MAX_UNROLLED, times
from jbirl.core.tracing import AnyArray, pytree
from jbirl.model.populations.population import BySubject
from jbirl.model.subject_likelihood import PerSubject

FREEDOM = 8
UNIFORMS = 1 + FREEDOM // 2
FITTED, ROUNDS = 4, 10
STANDARD_WEIGHT, LEAST_WEIGHT = 0.1, 0.05
# A component's scatter starts from so many samples of the pooled one.
PRIOR_SAMPLES = 10.0
NUMBERS_AT_A_TIME = 2**19

Samples = Float[np.ndarray, "subjects samples varying"]


@pytree
class Proposals:
    weight: Float[AnyArray, "components subjects"]
    centre: Float[AnyArray, "varying components subjects"]
    # A square root of each one's scatter, its inverse, and the log of the weight over its determinant.
    root: Float[AnyArray, "varying varying components subjects"]
    whitening: Float[AnyArray, "varying varying components subjects"]
    log_height: Float[AnyArray, "components subjects"]

    @staticmethod
    def standard(varying: int, subjects: int) -> Proposals:
        shape = subjects, _fitted_components(varying)
        return Proposals._beside_standard(
            np.ones(shape), np.zeros((*shape, varying)), np.zeros((*shape, 1, 1)) + np.eye(varying)
        )

    @staticmethod
    def fitted(samples: Samples) -> Proposals:
        """By expectation-maximisation, from samples that are far apart."""
        subjects, count, size = samples.shape
        if not (components := _fitted_components(size)):
            return Proposals.standard(size, subjects)
        if subjects > 1 and samples.size * size > NUMBERS_AT_A_TIME:
            halves = map(Proposals.fitted, np.array_split(samples, 2))
            return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *halves)
        # With a 1 before each sample, one matrix holds a component's count, sum and scatter.
        padded = np.concatenate([np.ones((subjects, count, 1)), samples], axis=-1)
        products = (padded[..., None] * padded[..., None, :]).reshape(subjects, count, -1)
        shares = _nearest_of_far_apart(samples, components)
        for _ in range(ROUNDS):
            moments = (shares @ products).reshape(subjects, components, size + 1, size + 1)
            mass = moments[..., :1, :1] + 1e-9
            centre = moments[..., 1:, :1] / mass
            scatter = moments[..., 1:, 1:] - mass * centre * centre.mT
            pooled = scatter.sum(axis=1, keepdims=True) / count + 1e-6 * np.eye(size)
            scatter = (scatter + PRIOR_SAMPLES * pooled) / (mass + PRIOR_SAMPLES)
            offset = np.concatenate([-centre, np.zeros_like(centre) + np.eye(size)], axis=-1)
            distances = (offset.mT @ np.linalg.solve(scatter, offset)).reshape(subjects, components, -1) @ products.mT
            logs = np.log(mass[..., 0]) - (np.linalg.slogdet(scatter)[1][..., None] + distances) / 2
            shares = np.exp(logs - logs.max(axis=1, keepdims=True))
            shares /= shares.sum(axis=1, keepdims=True)
        return Proposals._beside_standard(mass[..., 0, 0] / count + LEAST_WEIGHT, centre[..., 0], scatter)

    @staticmethod
    def _beside_standard(weight: np.ndarray, centre: np.ndarray, scatter: np.ndarray) -> Proposals:
        subjects, _, size = centre.shape
        weight = np.column_stack([STANDARD_WEIGHT * weight.sum(axis=1).clip(1), weight])
        weight /= weight.sum(axis=1, keepdims=True)
        centre = np.concatenate([np.zeros((subjects, 1, size)), centre], axis=1)
        root = np.linalg.cholesky(np.concatenate([np.zeros((subjects, 1, 1, 1)) + np.eye(size), scatter], axis=1))
        log_height = np.log(weight) - np.linalg.slogdet(root)[1]
        return Proposals(weight.T, centre.T, root.mT.T, np.linalg.inv(root).mT.T, log_height.T)

    def instead_of(self, standard: BySubject, normals: BySubject, uniforms: Array) -> tuple[BySubject, PerSubject]:
        """A draw, and the log ratio of the densities at the old point and the new."""
        chosen = (uniforms[0] > jnp.cumsum(self.weight, axis=0)[:-1, :, None]).sum(0)
        spread = normals * jax.lax.rsqrt(-2 / FREEDOM * log_of_moderate(uniforms[1:].prod(0)))
        each = self.centre[..., None] + times(self.root, spread[:, None])
        drawn = jnp.where(np.arange(len(self.weight))[:, None, None] == chosen, each, 0).sum(1)
        old, new = jax.vmap(self._log_density)(jnp.stack([standard, drawn]))
        return drawn, old - new

    def _log_density(self, point: BySubject) -> Any:
        distances = (times(self.whitening, point[:, None] - self.centre[..., None]) ** 2).sum(0)
        logs = self.log_height[..., None] - (FREEDOM + len(point)) / 2 * log1p_of_moderate(distances / FREEDOM)
        return logs.max(0) + log_of_moderate(jnp.exp(logs - logs.max(0)).sum(0))


def _fitted_components(varying: int) -> int:
    """With many parameters no fresh draw is ever taken."""
    return FITTED if varying <= MAX_UNROLLED else 0


def _nearest_of_far_apart(samples: Samples, components: int) -> Float[np.ndarray, "subjects components samples"]:
    """1 for the nearest of some samples, each of which is the furthest from those before it."""
    distances, everyone = [np.square(samples - samples.mean(axis=1, keepdims=True)).sum(-1)], np.arange(len(samples))
    for _ in range(components - 1):
        furthest = samples[everyone, np.min(distances, axis=0).argmax(axis=1)]
        distances.append(np.square(samples - furthest[:, None]).sum(-1))
    return 1.0 * (np.argmin(distances, axis=0)[:, None] == np.arange(components)[:, None])
