"""Defaults that depend on the machine: chains, blocks and memory."""

from __future__ import annotations

import math
import os

import jax

from jbirl.errors import InputError
from jbirl.inference.metric import metric_width
from jbirl.model.problem import Problem

DRAW_MEMORY_MB = 512
MAX_CPU_CHAINS = 128
MAX_GPU_CHAINS = 2048
# Split R-hat reaches 1.01 at about this ESS in each chain, and needs about this many draws even if independent.
ESS_A_CHAIN = 100
BYTES_A_NUMBER = {False: 4, True: 8}


def default_chains(problem: Problem, ess: float, platform: str, devices: int) -> int:
    """Enough to fill each device's vector lanes. More would only raise the draws that R-hat needs."""
    if platform != "cpu":
        wanted = 2 ** math.ceil(math.log2(max(MAX_CPU_CHAINS, ess / ESS_A_CHAIN)))
        affordable = DRAW_MEMORY_MB * 1e6 / (2 * ESS_A_CHAIN * 8 * len(problem.parameters))
        return devices * max(8, int(min(wanted, MAX_GPU_CHAINS, affordable)) // devices)
    if problem.mdp.kernel.solves_directly:
        # A direct solve gains nothing from lanes.
        return devices * math.ceil(8 / devices)
    lanes = 32 if problem.mdp.n_states <= 256 else 16
    while lanes > 2 and lanes * devices > (MAX_CPU_CHAINS if len(problem.parameters) <= 2000 else 32):
        lanes //= 2
    return lanes * devices


def block_length(problem: Problem, chains: int) -> int:
    """Iterations between returns to the host: enough to hide its cost, few enough for progress and Ctrl-C."""
    kernel = problem.mdp.kernel
    work = (
        chains * len(problem.mdp.transitions.state) / (1 - problem.mdp.discount if not kernel.solves_directly else 1e-3)
    )
    return max(1, min(32, int(3e7 / work)))


def draw_capacity(problem: Problem, chains: int, ess: float, memory_mb: float, window: int, *, float64: bool) -> int:
    """How many draws a chain may store. A run that cannot fit is refused, with the estimate."""
    number, parameters, kernel = BYTES_A_NUMBER[float64], len(problem.parameters), problem.mdp.kernel
    # Thinning halves the store, and what is left must still be able to converge.
    needed = 2 * max(1.25 * ess / chains, ESS_A_CHAIN) * chains * parameters * number
    if needed > memory_mb * 1e6:
        raise InputError(
            f"{chains} chains and an ESS of {ess:,.0f} for {parameters:,} parameters need about "
            f"{math.ceil(needed / 1e6):,} MB for the draws, and the budget is {memory_mb:,.0f} MB. "
            "Raise the budget (--draw-memory), or use fewer chains, a lower ESS, or features"
        )
    slots = int(problem.mdp.legal.sum(axis=1).max())
    a_chain = (12 * slots + 30) * kernel.states + 12 * window * parameters
    if kernel.solves_directly:
        a_chain += 2 * sum(leaf.size for leaf in jax.tree.leaves(kernel.solver))
    shared = sum(
        getattr(leaf, "size", 1) for leaf in jax.tree.leaves(problem.density)
    ) + 12 * parameters * metric_width(problem)
    total = number * (chains * a_chain + shared * jax.local_device_count()) + 2 * needed
    if total > (available := _physical_memory()):
        raise InputError(
            f"{chains} chains on this problem need about {total / 1e9:,.1f} GB, "
            f"and this machine has {available / 1e9:,.1f} GB. Use fewer chains"
        )
    return 2 * int(memory_mb * 1e6 / (chains * parameters * number) / 2)


def _physical_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
