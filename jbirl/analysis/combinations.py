"""Combinations of parameters that the data leave to the prior, though each parameter alone may seem to be learnt.

The posterior's covariance is set against the prior's. A direction is free if it keeps over half of the prior's
variance, so that the prior says more of it than the data do.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components

from jbirl.analysis.batches import Draws
from jbirl.model.parameters.priors import PriorDraws

FREE_VARIANCE = 0.5
# A parameter is tied to the free ones if they account for this share of its variance.
TIED_VARIANCE = 0.75
# A term is dropped, or a coefficient rounded, while that adds less than this share to the combination's variance.
NEGLIGIBLE_VARIANCE = 0.1
# In spreads. It gives a heavy-tailed prior a covariance.
FURTHEST = 5.0
SIGNIFICANT_DIGITS = range(1, 9)

Vector = Float[np.ndarray, " parameters"]


class Tie(NamedTuple):
    """Parameters that the free directions join. Each row has a coefficient for each of them."""

    members: Int[np.ndarray, " members"]
    free: Float[np.ndarray, "free members"]
    """Directions in which they can move together at no cost in the likelihood."""
    pinned: Float[np.ndarray, "pinned members"]


def ties(draws: Draws, prior: PriorDraws, spread: Vector) -> list[Tie]:
    """`spread` is the prior's sd, or what stands in for it. There must be many more draws than parameters."""
    covariance = np.cov(draws / spread, rowvar=False)
    directions = _free_directions(covariance, draws.mean(axis=0), prior, spread)
    if not 0 < directions.shape[1] < len(spread):
        return []
    # One parameter stands for each direction, and the others follow those. That gives the fewest terms. The earlier
    # ones are favoured, so that noise does not choose among equals.
    favoured = directions.T * np.geomspace(1, 0.25, len(spread))
    leading, following = map(np.sort, np.split(scipy.linalg.qr(favoured, pivoting=True)[2], [directions.shape[1]]))
    slopes = np.zeros((len(spread), len(spread)))
    for one, own in zip(following, np.linalg.solve(directions[leading].T, directions[following].T).T, strict=True):
        row = np.eye(len(spread))[one]
        row[leading] = -own
        row = _shortened(row, one, covariance, spread)
        if (row * spread) @ covariance @ (row * spread) < (1 - TIED_VARIANCE) * covariance[one, one] * spread[one] ** 2:
            slopes[one, leading] = -row[leading]
    _, component = connected_components(slopes != 0, directed=False)
    found = []
    for members in (np.flatnonzero(component == at) for at in np.flatnonzero(np.bincount(component) > 1)):
        own, identity = slopes[np.ix_(members, members)], np.eye(len(members))
        follows = own.any(axis=1)
        found.append(Tie(members, _from_plus((identity + own).T[~follows]), _from_plus((identity - own)[follows])))
    # Shares add up to 1 whatever the data are.
    widths = [(prior.draws[:, tie.members] @ tie.pinned.T).std(axis=0).max() for tie in found]
    return [tie for tie, width in zip(found, widths, strict=True) if width > 1e-6 * spread[tie.members].max()]


def _free_directions(
    covariance: Float[np.ndarray, "parameters parameters"], mean: Vector, prior: PriorDraws, spread: Vector
) -> Float[np.ndarray, "parameters free"]:
    """In spreads, as `covariance` is."""
    standard = ((prior.draws - np.median(prior.draws, axis=0)) / spread).clip(-FURTHEST, FURTHEST)
    before = np.corrcoef(standard, rowvar=False) + 1e-9 * np.eye(len(spread))
    variances, combinations = scipy.linalg.eigh(covariance, before)
    directions = before @ combinations
    # Near a corner of the prior's bounds a direction has little room, and is free if the draws fill that.
    with np.errstate(divide="ignore", invalid="ignore"):
        steps = [((bound - mean) / spread)[:, None] / directions for bound in (prior.low, prior.high)]
    room = np.nanmin(np.maximum(*steps), axis=0) - np.nanmax(np.minimum(*steps), axis=0)
    return directions[:, variances > FREE_VARIANCE * np.minimum(1, room**2 / 12)]


def _shortened(row: Vector, kept: int, covariance: np.ndarray, spread: Vector) -> Vector:
    """A combination in spreads, as one in the parameters' units with few terms and digits, and 1 for the `kept`."""
    most = (1 + NEGLIGIBLE_VARIANCE) * (row @ covariance @ row)

    def is_as_narrow(other: Vector) -> bool:
        return bool(other @ covariance @ other <= most)

    for term in np.argsort(np.abs(row) * np.sqrt(np.diag(covariance))):
        if term != kept and row[term] and is_as_narrow(shorter := row * (np.arange(len(row)) != term)):
            row = shorter
    units, most = spread[kept] / spread, most * (1 + NEGLIGIBLE_VARIANCE)
    for digits in SIGNIFICANT_DIGITS:
        rounded = np.array([x and round(x, digits - 1 - math.floor(math.log10(abs(x)))) for x in row * units])
        if is_as_narrow(rounded / units):
            break
    return rounded


def _from_plus(rows: Float[np.ndarray, "rows members"]) -> Float[np.ndarray, "rows members"]:
    return rows * np.sign(rows[np.arange(len(rows)), (rows != 0).argmax(axis=1), None])
