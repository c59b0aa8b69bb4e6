"""Starts with a likelihood above 0. At discount 1, much of the prior may make a cycle pay, and values infinite."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jbirl.errors import InputError
from jbirl.model.likelihood import Likelihood
from jbirl.model.priors import quartile_sd
from jbirl.targets.target import Points, Target
from jbirl.tracing import in_precision

BATCH, MAX_BATCHES = 16, 128
# Fewer distinct starts than this could not show that chains which began apart agree.
MIN_FEASIBLE = 4
SHIFTS_IN_SDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MAX_SHIFTED_ALONE, WAYS_NAMED = 32, 4


def feasible_starts(
    target: Target, names: Sequence[str], seed: Sequence[int], count: int, given: Points | None = None
) -> Points:
    """`given`, or draws from the prior, with further draws in place of those at which values are infinite."""
    starts = target.sample_prior(seed, count) if given is None else given
    if not target.may_be_infeasible:
        return starts
    missing = np.flatnonzero(~are_feasible(target, starts))
    found, starts = np.delete(starts, missing, axis=0), np.array(starts)
    for batch in range(MAX_BATCHES):
        if len(found) >= count:
            break
        draws = target.sample_prior([*seed, 1 + batch], BATCH)
        found = np.concatenate([found, draws[are_feasible(target, draws)]])
    if len(found) < min(count, MIN_FEASIBLE):
        raise InputError(
            f"the prior leaves almost no room for finite values: at discount 1, only {len(found)} of "
            f"{count + BATCH * MAX_BATCHES:,} draws from it keep every cycle that the data can reach from paying. "
            f"{_advice(target, names, seed)}, or use a discount below 1 or a horizon"
        )
    starts[missing] = np.resize(np.roll(found, len(missing) - count, axis=0), (len(missing), target.size))
    return starts


def are_feasible(target: Target, theta: Points) -> Bool[np.ndarray, " points"]:
    padded = np.resize(theta.astype(float), (-(-len(theta) // BATCH), BATCH, target.size))
    with jax.enable_x64(True):
        likelihood = jax.device_put(in_precision(target.likelihood))
        return np.isfinite([_log_likelihood(likelihood, batch.T) for batch in padded]).ravel()[: len(theta)]


def _advice(target: Target, names: Sequence[str], seed: Sequence[int]) -> str:
    """From moving the reward's weights away from the middle of the prior, one at a time and all together."""
    draws, weights = target.sample_prior(seed, 1000), target.likelihood.space.weights
    alone = weights if 1 < weights <= MAX_SHIFTED_ALONE else 0
    subjects = [*map(repr, names[:alone]), "all of the reward's parameters" if weights > 1 else repr(names[0])]
    moved = np.vstack([np.eye(alone, target.size), np.arange(target.size) < weights]) * quartile_sd(draws)
    shifts, ways = np.multiply.outer([-1, 1], SHIFTS_IN_SDS), []
    points = np.median(draws, axis=0) + shifts[:, None, :, None] * moved[:, None]
    works = are_feasible(target, points.reshape(-1, target.size)).reshape(points.shape[:-1])
    for sign, subject in np.argwhere(works.any(axis=-1)):
        size = works[sign, subject].argmax()
        place = np.median(points[sign, subject, size][moved[subject] != 0])
        ways.append((size, f"{('lower', 'raise')[sign]} {subjects[subject]} to about {place:z.2g}"))
    if not ways:
        return "Move the prior so that every cycle costs more, which may need a feature that every step pays"
    return f"Move the prior: {', or '.join(way for _, way in sorted(ways)[:WAYS_NAMED])}"


@jax.jit
def _log_likelihood(likelihood: Likelihood, theta: Float[Array, "parameters lanes"]) -> Float[Array, " lanes"]:
    return likelihood(theta)[0]
