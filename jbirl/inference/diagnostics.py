"""Rank-normalised split R-hat and bulk and tail ESS (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021).

They match ArviZ's, and are written out here because ArviZ takes longer over a run's draws than sampling them did.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MAX_R_HAT = 1.01
MIN_TAIL_ESS = 400
MIN_DRAWS = 8
MIN_DRAWS_FOR_MODES = 100
# The mean squared jump of a chain that mixes, in its own variances.
MIN_JUMP = 0.15
VALUES_A_BATCH = 2**18
SHORT_LAGS = 12

Series = Float[np.ndarray, "parameters chains draws"]
PerParameter = Float[np.ndarray, " parameters"]


class Diagnostics(NamedTuple):
    """All three are NaN for a parameter that some chain never moved, or with too few draws to tell."""

    ess_bulk: PerParameter
    ess_tail: PerParameter
    r_hat: PerParameter

    def shortfalls(self, ess: float) -> PerParameter:
        """About how many times as many draws each parameter needs; at most 1 where the convergence rule holds."""
        needs = ess / self.ess_bulk, MIN_TAIL_ESS / self.ess_tail, (self.r_hat - 1) / (MAX_R_HAT - 1)
        return np.nan_to_num(np.max(needs, axis=0), nan=np.inf, posinf=np.inf)

    def shortfall(self, ess: float) -> float:
        return float(self.shortfalls(ess).max())


def diagnose(draws: Float[np.ndarray, "chains draws parameters"]) -> Diagnostics:
    chains, length, parameters = draws.shape
    results = np.full((3, parameters), np.nan)
    if length < MIN_DRAWS:
        return Diagnostics(*results)
    half = length // 2
    size = 2 * chains * half
    # Indexed by twice the rank from 0, since ties share the mean of their ranks.
    scores = _normal_quantiles((np.arange(2 * size - 1) / 2 + 0.625) / (size + 0.25)).astype(np.float32)
    batch = max(1, VALUES_A_BATCH // size)
    for group in range(0, parameters, 16 * batch):
        # Wider than a batch, to read whole cache lines.
        series = np.ascontiguousarray(np.moveaxis(draws[:, :, group : group + 16 * batch], -1, 0))
        for first in range(0, len(series), batch):
            with np.errstate(all="ignore"):
                found = _diagnose_batch(series[first : first + batch], scores)
            results[:, group + first :][:, : found.shape[1]] = found
    return Diagnostics(*results)


def chain_moments(draws: Float[np.ndarray, "chains draws parameters"]) -> Float[np.ndarray, "2 chains parameters"]:
    """Each chain's means and sds. One chain at a time, since `std` copies its input in float64."""
    return np.array([[summary(chain, axis=0, dtype=float) for chain in draws] for summary in (np.mean, np.std)])


def has_several_modes(draws: Float[np.ndarray, "chains draws parameters"], *, may_creep: bool = False) -> bool:
    """Whether chains leave a gap between them in some parameter, and unless they `may_creep`, each mixes well in it."""
    if draws.shape[1] < MIN_DRAWS_FOR_MODES:
        return False
    mean, sd = chain_moments(draws)
    order = np.argsort(mean - 2 * sd, axis=0)
    low, high = (np.take_along_axis(end, order, axis=0) for end in (mean - 2 * sd, mean + 2 * sd))
    for index in np.flatnonzero((low[1:] > np.maximum.accumulate(high)[:-1]).any(axis=0)):
        # A chain that only creeps has not shown that anything holds it.
        jumps = np.square(np.diff(draws[..., index], axis=1)).mean(axis=1)
        if may_creep or (jumps > MIN_JUMP * sd[:, index] ** 2).all():
            return True
    return False


def effective_sample_size(series: Float[np.ndarray, "chains draws"]) -> float:
    """The ESS of the mean of `series`. A constant one has nothing left to learn, so its ESS is its size."""
    centred = _split((series - series.mean())[None])
    return float(series.size if np.ptp(centred) == 0 else min(_ess(centred)[0], series.size))


def _normal_quantiles(levels: Float[np.ndarray, " levels"]) -> Float[np.ndarray, " levels"]:
    """To float32's precision, by interpolation: importing SciPy's takes longer than diagnosing a run."""
    knots = np.linspace(-7, 7, 8001)
    below = np.array([math.erfc(-z / math.sqrt(2)) for z in knots])
    return np.interp(np.log(levels / (1 - levels)), np.log(below / below[::-1]), knots)


def _split(series: Series) -> Series:
    half = series.shape[-1] // 2
    return np.concatenate([series[..., :half], series[..., -half:]], axis=1)


def _diagnose_batch(whole: Series, scores: Float[np.ndarray, " ranks"]) -> Float[np.ndarray, "3 parameters"]:
    series = _split(whole)
    flat = series.reshape(len(series), -1)
    bulk, ordered = _normal_scores(flat, scores)
    size = flat.shape[1]
    median = (ordered[:, size // 2 - 1] + ordered[:, size // 2]) / 2
    folded, _ = _normal_scores(np.abs(flat - median[:, None]), scores)
    r_hat = np.maximum(_r_hat(bulk.reshape(series.shape)), _r_hat(folded.reshape(series.shape)))
    quantiles = (ordered[:, int(level * (size - 1)), None, None] for level in (0.05, 0.95))
    # Where draws tie at an upper bound, all of them are at or below the quantile.
    below = ((series <= quantile) & (series < ordered[:, -1, None, None]) for quantile in quantiles)
    tail = np.minimum(*(_ess(indicator.astype(np.float32)) for indicator in below))
    healthy = (np.ptp(whole, axis=-1) > 0).all(axis=1) & np.isfinite(whole).all(axis=(1, 2))
    return np.where(healthy, [_ess(bulk.reshape(series.shape)), tail, r_hat], np.nan)


def _argsort(values: Float[np.ndarray, "rows size"]) -> Int[np.ndarray, "rows size"]:
    if values.dtype != np.float32:
        return np.argsort(values, axis=1)
    # Sorting each value's bits together with its index is about twice as fast as `argsort`.
    bits = values.view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(values.shape[1])
    keys.sort(axis=1)
    return keys & 0xFFFFFFFF


def _normal_scores(
    values: Float[np.ndarray, "rows size"], scores: Float[np.ndarray, " ranks"]
) -> tuple[Float[np.ndarray, "rows size"], Float[np.ndarray, "rows size"]]:
    """The normal quantile of each value's rank in its row, and the sorted rows."""
    rows, size = values.shape
    order = (_argsort(values) + size * np.arange(rows)[:, None]).ravel()
    ordered = values.ravel()[order]
    is_first = np.ones(len(order) + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:-1])
    is_first[::size] = True
    edges = np.flatnonzero(is_first)
    ties = np.diff(edges)
    normal = np.empty(len(order), np.float32)
    normal[order] = np.repeat(scores[2 * (edges[:-1] % size) + ties - 1], ties)
    return normal.reshape(rows, size), ordered.reshape(rows, size)


def _r_hat(series: Series) -> PerParameter:
    length = series.shape[-1]
    means = series.mean(axis=-1).astype(float)
    within = (np.vecdot(series, series) - length * means**2).mean(axis=1) / (length - 1)
    return np.sqrt((length - 1) / length + means.var(axis=1, ddof=1) / within)


def _autocovariance(centred: Series, lags: int) -> Float[np.ndarray, "parameters lags"]:
    length = centred.shape[-1]
    if lags <= SHORT_LAGS:
        sums = [np.vecdot(centred[..., lag:], centred[..., : length - lag]).mean(axis=1) for lag in range(lags)]
        return np.stack(sums, axis=1).astype(float) / length
    padded = 2 ** math.ceil(math.log2(2 * length))
    spectrum = np.fft.rfft(centred, padded)
    return np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), padded)[:, :lags].astype(float) / length


def _ess(series: Series, lags: int = SHORT_LAGS) -> PerParameter:
    """Geyer's initial monotone sequence. A few lags settle it for most series; the rest take all of them."""
    _, chains, length = series.shape
    all_lags = 2 * ((length - 1) // 2)
    lags = min(lags, all_lags)
    means = series.mean(axis=-1, keepdims=True)
    autocovariance = _autocovariance(series - means, lags)
    variance = autocovariance[:, :1] + means.var(axis=1, ddof=1)
    correlation = 1 - (autocovariance[:, :1] * length / (length - 1) - autocovariance) / variance
    correlation[:, 0] = 1
    pairs = correlation[:, 0::2] + correlation[:, 1::2]
    ended = ~(pairs > 0)
    end = np.where(ended.any(axis=1), ended.argmax(axis=1), pairs.shape[1] - 1)
    monotone = np.minimum.accumulate(pairs, axis=1) * (np.arange(pairs.shape[1]) < end[:, None])
    time = 2 * monotone.sum(axis=1) - 1 + np.maximum(correlation[np.arange(len(end)), 2 * end], 0)
    ess = chains * length / np.maximum(time, 1 / np.log10(chains * length))
    if lags < all_lags and (open_ended := ~ended.any(axis=1)).any():
        ess[open_ended] = _ess(series[open_ended], min(all_lags, 2 * length))
    return ess
