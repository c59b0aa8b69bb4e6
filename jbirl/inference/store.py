"""The draws that a run keeps, within a budget."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jbirl.inference.checkpoint import Counters
from jbirl.inference.sampler import Trace
from jbirl.inference.target import Target

# ArviZ would take a `log_likelihood` for that of one observation.
STATS = "lp", "total_log_likelihood", "energy", "acceptance_rate", "diverging"
# In posterior sds.
MAX_INHERITED_GAP = 0.5

Draws = Float[np.ndarray, "chains draws parameters"]
Stats = dict[str, Float[np.ndarray, "chains draws"]]


class DrawStore:
    """It keeps the iterations whose number is a multiple of the thinning, which doubles when it is full."""

    def __init__(self, counters: Counters, capacity: int, draws: Draws, stats: Stats) -> None:
        self._counters, self._capacity = counters, capacity
        unknown = np.full(draws.shape[:2], np.nan)
        self._blocks = [(draws, np.stack([stats.get(name, unknown) for name in STATS], axis=-1, dtype=float))]

    def add(self, trace: Trace, log_likelihood_offset: float) -> None:
        counters, (point, info) = self._counters, (trace.point, trace.info)
        log_likelihood = point.log_likelihood.astype(float) + log_likelihood_offset
        stats = np.stack([point.log_density, log_likelihood, info.energy, info.acceptance, info.diverged], axis=-1)
        kept = slice(-counters.sampled % counters.thinning, None, counters.thinning)
        self._blocks.append((point.theta[:, kept].copy(), stats[:, kept]))
        counters.sampled += trace.length
        counters.divergences += int(info.diverged.sum())
        while counters.sampled > self._capacity * counters.thinning:
            self._keep(slice(None, None, 2))
            counters.thinning *= 2

    def clear(self) -> None:
        self._keep(slice(0))
        counters = self._counters
        counters.sampled, counters.inherited, counters.thinning, counters.divergences = 0, 0, 1, 0

    def relabel(self, target: Target) -> None:
        draws, stats = self._joined()
        flat = draws.reshape(-1, draws.shape[-1])
        if len(flat) and (relabelled := target.relabelling(flat, self.log_density.ravel())) is not None:
            self._blocks = [(relabelled(flat).reshape(draws.shape), stats)]

    def confirm_inherited(self) -> bool:
        """Whether the new draws bear out any inherited ones. If not, all are discarded.

        Those may come from chains that agreed only because they were copies, and enough new draws would hide them.
        """
        counters = self._counters
        old, new = np.split(self.draws, [-(-counters.inherited // counters.thinning)], axis=1)
        if not (old.size and new.size):
            return True
        counters.inherited, gap = 0, np.abs(old.mean(axis=(0, 1), dtype=float) - new.mean(axis=(0, 1), dtype=float))
        if (gap > MAX_INHERITED_GAP * np.minimum(old.std(axis=(0, 1)), new.std(axis=(0, 1)))).any():
            self.clear()
        return counters.sampled > 0

    @property
    def draws(self) -> Draws:
        return self._joined()[0]

    @property
    def log_density(self) -> Float[np.ndarray, "chains draws"]:
        return self._joined()[1][..., STATS.index("lp")]

    @property
    def stats(self) -> Stats:
        """Without those that the sampler does not have."""
        columns = dict(zip(STATS, np.moveaxis(self._joined()[1], -1, 0), strict=True))
        columns["diverging"] = columns["diverging"] > 0
        return {name: column for name, column in columns.items() if not np.isnan(column).all()}

    def _joined(self) -> tuple[Draws, Float[np.ndarray, "chains draws stats"]]:
        if len(self._blocks) > 1:
            draws, stats = zip(*self._blocks, strict=True)
            self._blocks = [(np.concatenate(draws, axis=1), np.concatenate(stats, axis=1))]
        return self._blocks[0]

    def _keep(self, chosen: slice) -> None:
        draws, stats = self._joined()
        self._blocks = [(draws[:, chosen].copy(), stats[:, chosen].copy())]
