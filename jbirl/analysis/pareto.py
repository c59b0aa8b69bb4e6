"""Leave-one-out by Pareto-smoothed importance sampling, for many observations at once.

It is ArviZ's algorithm, which takes one observation at a time. Tests hold it to ArviZ's values.
"""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Bool, Float

from jbirl.analysis.choices import log_sum

# Far below any difference that matters. It gives a constant tail, which a forced move has, a shape.
TIE_BREAK = 1e-9
MIN_TAIL, PRIOR_DRAWS, PRIOR_K = 5, 10, 0.5
# Below this shape, weights have a finite fourth moment, so that even the error of their variance is finite.
HARMLESS_K = 0.25
VALUES_AT_ONCE = 2**17

PerObservation = Float[np.ndarray, " observations"]


def left_out(
    terms: Float[np.ndarray, "observations draws"], efficiency: float, even: float
) -> tuple[PerObservation, PerObservation]:
    """From log probabilities, the log predictive density of each when it is left out, and its Pareto k.

    k is −inf where the log weights lie within `even` of each other. `efficiency` is the ESS a draw.
    """
    draws = terms.shape[1]
    tail = int(3 * math.sqrt(draws / efficiency) if draws * efficiency > 225 else draws / 5)
    tail, size = min(max(tail, MIN_TAIL), draws - 1), max(1, VALUES_AT_ONCE // draws)
    elpd, shape = np.empty(len(terms)), np.full(len(terms), -np.inf)
    with np.errstate(all="ignore"):
        for first in range(0, len(terms), size):
            block = terms[first : first + size]
            lowest = block.min(axis=1)
            weights = np.exp(lowest[:, None] - block)
            # A draw's weight × its probability is the same for every draw whose weight is not smoothed.
            total, products = weights.sum(axis=1), np.full(len(block), float(draws))
            if len(uneven := np.flatnonzero(~(block.max(axis=1) - lowest < even))):
                largest = np.sort(np.partition(block[uneven], tail, axis=1)[:, : tail + 1], axis=1)[:, ::-1]
                logs = lowest[uneven, None] - largest - np.linspace(TIE_BREAK, 0, tail + 1)
                smoothed, shape[first + uneven] = _smoothed(np.exp(logs))
                total[uneven] += smoothed.sum(axis=1) - np.exp(logs[:, 1:]).sum(axis=1)
                products[uneven] += np.exp(np.log(smoothed) - logs[:, 1:]).sum(axis=1) - tail
            elpd[first : first + size] = np.where(lowest > -np.inf, lowest + np.log(products / total), -np.inf)
    return elpd, shape


def has_small_weights(terms: Float[np.ndarray, "observations draws"]) -> Bool[np.ndarray, " observations"]:
    """Whether no weight is large enough to do harm, whatever shape was fitted to their tail.

    The largest of S weights with the shape k is about Sᵏ times their mean. A fit knows no scale, so it also gives a
    high k to weights that are nearly all equal.
    """
    with np.errstate(invalid="ignore"):
        mean = np.exp(terms.min(axis=1, keepdims=True) - terms).mean(axis=1)
    return mean > terms.shape[1] ** -HARMLESS_K


def _smoothed(weights: Float[np.ndarray, "observations tail+1"]) -> tuple[np.ndarray, PerObservation]:
    """All but the first of these rising weights, as quantiles of a generalised Pareto distribution, and its shape.

    The fit is Zhang and Stephens's, which averages over a grid of −shape / scale.
    """
    cutoff, excess = weights[:, :1], weights[:, 1:] - weights[:, :1]
    size = excess.shape[1]
    points = 30 + math.isqrt(size)
    steps = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    grid = steps[:, None] / (3 * excess[:, int(size / 4 + 0.5) - 1]) + 1 / excess[:, -1]
    shapes = np.array([np.log(1 - point[:, None] * excess).mean(axis=1) for point in grid])
    fits = size * (np.log(-grid / shapes) - shapes - 1)
    point = (grid * np.exp(fits - log_sum(fits))).sum(axis=0)[:, None]
    shape = np.log1p(-point * excess).mean(axis=1, keepdims=True)
    scale, shape = -shape / point, (size * shape + PRIOR_DRAWS * PRIOR_K) / (size + PRIOR_DRAWS)
    quantiles = cutoff + scale * np.expm1(-shape * np.log1p(-(np.arange(size) + 0.5) / size)) / shape
    has_fit = np.isfinite(shape)
    return np.where(has_fit, np.minimum(quantiles, 1), weights[:, 1:]), np.where(has_fit, shape, np.inf)[:, 0]
