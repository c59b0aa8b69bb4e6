"""The chains of one parameter, as traces and as ranks."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from jbirl.inference.diagnostics import Diagnostics
from jbirl.posterior import Posterior

MAX_TRACES, MAX_POINTS = 6, 500
MAX_RANKED_CHAINS, RANK_BINS = 64, 10


def worst_parameters(posterior: Posterior, count: int) -> Int[np.ndarray, " count"]:
    """The parameters that are furthest from the convergence rule, or nearest to breaking it, worst first."""
    shortfalls = [Diagnostics(*one).shortfall(posterior.target_ess) for one in zip(*posterior.diagnostics, strict=True)]
    return np.argsort(-np.array(shortfalls), kind="stable")[:count]


def draw_traces(ax: Axes, draws: Float[np.ndarray, "chains draws"]) -> None:
    length = draws.shape[1]
    steps = np.arange(0, length, max(1, -(-length // MAX_POINTS)))
    shown = draws[_spread_of_chains(draws, MAX_TRACES)][:, steps]
    ax.plot(steps + 1, shown.T, linewidth=0.6, alpha=0.8, marker="." if length < 30 else "")
    ax.locator_params(nbins=4)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)


def draw_ranks(ax: Axes, draws: Float[np.ndarray, "chains draws"]) -> AxesImage:
    """A row for each chain: how its draws fall among the deciles of all draws, relative to an even spread."""
    shares = rank_shares(draws)[_spread_of_chains(draws, MAX_RANKED_CHAINS)]
    extent = (0, 1, 0, len(shares))
    image = ax.imshow(shares, cmap="PuOr_r", vmin=0, vmax=2, aspect="auto", extent=extent, interpolation="nearest")
    ax.set(xticks=[0, 0.5, 1], yticks=[])
    return image


def rank_shares(draws: Float[np.ndarray, "chains draws"]) -> Float[np.ndarray, "chains bins"]:
    """Each chain's histogram of ranks among all draws, scaled so that an even one is 1 throughout."""
    ordered = np.sort(draws, axis=None)
    ranks = (np.searchsorted(ordered, draws, "left") + np.searchsorted(ordered, draws, "right")) / 2
    bins = (ranks * RANK_BINS / draws.size).astype(int)
    return np.array([np.bincount(chain, minlength=RANK_BINS) for chain in bins]) * RANK_BINS / draws.shape[1]


def _spread_of_chains(draws: Float[np.ndarray, "chains draws"], most: int) -> Int[np.ndarray, " chosen"]:
    """Chains evenly spaced from the lowest mean to the highest, so that a stray one is always among them."""
    order = np.argsort(draws.mean(axis=1))
    return np.sort(order[np.linspace(0, len(order) - 1, min(most, len(order))).round().astype(int)])
