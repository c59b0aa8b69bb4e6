"""Defaults that depend on the machine: chains, blocks and memory."""

from __future__ import annotations

import math
import os

import jax
import numpy as np

from jbirl.core.errors import InputError
from jbirl.inference.checkpoint import Settings
from jbirl.inference.metric import metric_width
from jbirl.inference.target import Target

DRAW_MEMORY_MB = 512
# A run that needs more draws than this for each effective one loses little by keeping every second. Few are kept whole.
DRAWS_AN_EFFECTIVE_ONE, FEW_MB = 12, 32
MIN_CPU_CHAINS, MAX_CPU_CHAINS = 8, 128
MAX_GPU_CHAINS = 2048
# Split R-hat reaches 1.01 at about this ESS in each chain, and needs about this many draws even if independent.
MIN_ESS_PER_CHAIN = 100
MAX_BLOCK = 32
# Multiplications between returns to the host: enough to hide its cost, few enough for checkpoints and Ctrl-C.
WORK_AT_A_TIME = 1e10


def default_chains(target: Target, ess: float, platform: str, devices: int) -> int:
    """Enough to fill each device's vector lanes. More would only raise the draws that R-hat needs."""
    if platform != "cpu":
        wanted = 2 ** math.ceil(math.log2(max(MAX_CPU_CHAINS, ess / MIN_ESS_PER_CHAIN)))
        affordable = DRAW_MEMORY_MB * 1e6 / (2 * MIN_ESS_PER_CHAIN * 8 * target.size)
        return devices * max(8, int(min(wanted, MAX_GPU_CHAINS, affordable)) // devices)
    # The largest of very many R-hats needs long chains, however many there are.
    lanes = min(target.lanes, MIN_CPU_CHAINS) if target.loose else target.lanes
    while lanes > 2 and lanes * devices > (MAX_CPU_CHAINS if target.size <= 2000 else 32):
        lanes //= 2
    return devices * max(lanes, math.ceil(MIN_CPU_CHAINS / devices))


def block_length(target: Target, chains: int) -> int:
    """The iterations that the compiled program has room for. It depends on shapes alone, as programs are shared."""
    return int(np.clip(2**20 // (chains * target.size), 1, MAX_BLOCK))


def draw_capacity(target: Target, settings: Settings, ess: float, memory_mb: float, window: int) -> int:
    """How many draws a chain may store. A run that cannot fit is refused, with the estimate."""
    number, parameters, chains = np.dtype(settings.precision).itemsize, target.size, settings.chains
    # Thinning halves the store, and what is left must still be able to converge.
    needed = 2 * max(1.25 * ess / chains, MIN_ESS_PER_CHAIN) * chains * parameters * number
    if needed > memory_mb * 1e6:
        raise InputError(
            f"{chains} chains and an ESS of {ess:,.0f} for {parameters:,} parameters need about "
            f"{math.ceil(needed / 1e6):,} MB for the draws, and the budget is {memory_mb:,.0f} MB. "
            "Raise the memory for draws, or use fewer chains, a lower ESS, or features"
        )
    a_chain = target.numbers_a_chain + 12 * window * parameters
    shared = sum(map(np.size, jax.tree.leaves(target))) + 12 * parameters * metric_width(target)
    total = number * (chains * a_chain + shared * jax.local_device_count()) + 2 * needed
    if total > (available := _physical_memory()):
        raise InputError(
            f"{chains} chains on this problem need about {total / 1e9:,.1f} GB, "
            f"and this machine has {available / 1e9:,.1f} GB. Use fewer chains"
        )
    draws_a_mb = 1e6 / (chains * parameters * number)
    useful = max(DRAWS_AN_EFFECTIVE_ONE * max(ess / chains, MIN_ESS_PER_CHAIN), FEW_MB * draws_a_mb)
    return 2 * int(min(memory_mb * draws_a_mb, useful) / 2)


def _physical_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
