"""Starts with a likelihood above 0. At discount 1, much of the prior may make a cycle pay, and values infinite."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jbirl.core.compiling import small_program
from jbirl.core.errors import InputError
from jbirl.core.tracing import in_precision
from jbirl.inference.target import Points
from jbirl.model.likelihood import Likelihood
from jbirl.model.parameters.priors import quartile_sd

BATCH, MAX_BATCHES = 16, 128
# Fewer distinct starts than this could not show that chains which began apart agree.
MIN_FEASIBLE = 4
SHIFTS_IN_SDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MAX_SHIFTED_ALONE, WAYS_NAMED = 32, 4

SamplePrior = Callable[[Sequence[int], int], Points]


def feasible_starts(
    likelihood: Likelihood, sample_prior: SamplePrior, starts: Points, names: Sequence[str], seed: Sequence[int]
) -> Points:
    """`starts`, with draws from the prior in place of those at which values are infinite."""
    count, missing = len(starts), np.flatnonzero(~are_feasible(likelihood, starts))
    found, starts = np.delete(starts, missing, axis=0), np.array(starts)
    for batch in range(MAX_BATCHES):
        if len(found) >= count:
            break
        draws = sample_prior([*seed, 1 + batch], BATCH)
        found = np.concatenate([found, draws[are_feasible(likelihood, draws)]])
    if len(found) < min(count, MIN_FEASIBLE):
        raise InputError(
            f"the prior leaves almost no room for finite values: at discount 1, only {len(found)} of "
            f"{count + BATCH * MAX_BATCHES:,} draws from it keep every cycle that the data can reach from paying. "
            f"{_advice(likelihood, sample_prior, names, seed)}, or use a discount below 1 or a horizon"
        )
    starts[missing] = np.resize(np.roll(found, len(missing) - count, axis=0), (len(missing), starts.shape[1]))
    return starts


def are_feasible(likelihood: Likelihood, theta: Points) -> Bool[np.ndarray, " points"]:
    return np.isfinite(log_likelihoods(likelihood, theta))


def log_likelihoods(likelihood: Likelihood, theta: Points) -> Float[np.ndarray, " points"]:
    """Less the likelihood's baseline."""
    padded = np.resize(theta.astype(float), (-(-len(theta) // BATCH), BATCH, theta.shape[1]))
    with jax.enable_x64(True):
        likelihood = jax.device_put(in_precision(likelihood))
        return np.ravel([_log_likelihood(likelihood, batch.T) for batch in padded])[: len(theta)]


def _advice(likelihood: Likelihood, sample_prior: SamplePrior, names: Sequence[str], seed: Sequence[int]) -> str:
    """From moving the reward's weights away from the middle of the prior, one at a time and all together."""
    draws, weights = sample_prior(seed, 1000), likelihood.space.weights
    alone = weights if 1 < weights <= MAX_SHIFTED_ALONE else 0
    subjects = [*map(repr, names[:alone]), "all of the reward's parameters" if weights > 1 else repr(names[0])]
    moved = np.vstack([np.eye(alone, len(names)), np.arange(len(names)) < weights]) * quartile_sd(draws)
    shifts, ways = np.multiply.outer([-1, 1], SHIFTS_IN_SDS), []
    points = np.median(draws, axis=0) + shifts[:, None, :, None] * moved[:, None]
    works = are_feasible(likelihood, points.reshape(-1, len(names))).reshape(points.shape[:-1])
    for sign, subject in np.argwhere(works.any(axis=-1)):
        size = works[sign, subject].argmax()
        place = np.median(points[sign, subject, size][moved[subject] != 0])
        ways.append((size, f"{('lower', 'raise')[sign]} {subjects[subject]} to about {place:z.2g}"))
    if not ways:
        return "Move the prior so that every cycle costs more, which may need a feature that every step pays"
    return f"Move the prior: {', or '.join(way for _, way in sorted(ways)[:WAYS_NAMED])}"


@small_program
def _log_likelihood(likelihood: Likelihood, theta: Float[Array, "parameters lanes"]) -> Float[Array, " lanes"]:
    return likelihood(theta)[0]
