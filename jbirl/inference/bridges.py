"""Jumps between the modes that chains have settled in.

A jump adds or takes away the difference between two modes' means. That is symmetric, so the Metropolis test alone gives
each mode its right weight, and a poor jump only wastes a turn.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jbirl.inference.diagnostics import chain_moments
from jbirl.inference.sampler import Ensemble

# The table has room for one, two or three jumps, each as often as the others.
MOST_JUMPS, JUMPS, JUMP_SHARE = 3, 6, 1 / 3
# In the usual chain's sds, how far some parameter's mean must be from the usual one for a chain to be in another mode.
APART = 2.5
# Where the chains found more modes than this allows, they have probably missed others, and must not come to agree.
CHAINS_A_JUMP = 8
LATEST_DRAWS, USED_DRAWS = 400, 200

Draws = Float[np.ndarray, "chains draws parameters"]


def bridged(ensemble: Ensemble, draws: Draws) -> Ensemble | None:
    """With jumps between the modes of these draws, beside any that it had, if they are few and its sampler jumps."""
    target, tuning, _ = ensemble
    draws = draws[:, -LATEST_DRAWS:]
    # The draws of types are relabelled, so they do not say where the chains are.
    if not hasattr(tuning, "jumps") or target.has_false_modes:
        return None
    if not (is_apart := np.abs(_offsets(draws)).max(axis=1) > APART).any():
        return None
    draws = draws[:, :: max(1, draws.shape[1] // USED_DRAWS)]
    positions = target.unconstrain(draws.reshape(-1, target.size)).reshape(draws.shape)
    means, offsets = positions.mean(axis=1), _offsets(positions)
    jumps = list(np.unique(tuning.jumps[tuning.jumps.any(axis=1)], axis=0))
    distances = np.linalg.norm(offsets, axis=1)
    usual = means[_near(offsets, distances.argmin(), distances[is_apart].min())].mean(axis=0)
    while is_apart.any():
        if len(jumps) >= min(len(draws) // CHAINS_A_JUMP, MOST_JUMPS):
            return None
        furthest = np.where(is_apart, distances, -1).argmax()
        jumps.append(means[members := _near(offsets, furthest, distances[furthest])].mean(axis=0) - usual)
        is_apart &= ~members
    return ensemble._replace(tuning=tuning._replace(jumps=np.resize(jumps, tuning.jumps.shape)))


def _offsets(draws: Draws) -> Float[np.ndarray, "chains parameters"]:
    """Of each chain's mean from the usual one."""
    means, sds = chain_moments(draws)
    return (means - np.sort(means, axis=0)[len(means) // 2]) / (np.median(sds, axis=0) + 1e-300)


def _near(offsets: Float[np.ndarray, "chains parameters"], chain: np.intp, gap: float) -> np.ndarray:
    return np.linalg.norm(offsets - offsets[chain], axis=1) <= gap / 3
