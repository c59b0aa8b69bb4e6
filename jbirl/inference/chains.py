"""The one compiled program of a run: a block of iterations of all chains, spread over all devices.

Warm-up and sampling reuse it, since tuning is an argument. Chains meet only between blocks, on the host, so the
program has no collectives. An iteration's randomness depends on the key and its number alone, so a run gives the
same draws wherever it was broken off.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, UInt32

from jbirl.inference.sampler import ChainState, Sampler, Trace, Tuning
from jbirl.model.density import Density
from jbirl.tracing import in_precision

GOLDEN_RATIO = (5**0.5 - 1) / 2
BY_CHAIN, SHARED = PartitionSpec("chains"), PartitionSpec()


class Chains:
    def __init__(
        self, density: Density, sampler: Sampler, count: int, block: int, seed: UInt32[np.ndarray, " words"]
    ) -> None:
        devices = jax.devices() if jax.process_count() > 1 else jax.devices()[:count]
        mesh = Mesh(np.array(devices), ("chains",))
        self.count, self.block, self._seed = count, block, seed
        self._padded = -(-count // len(devices)) * len(devices)
        self._program = _program(sampler, mesh)
        self._everywhere = NamedSharding(mesh, SHARED)
        self.use(density)

    def use(self, density: Density) -> None:
        self._density = jax.device_put(in_precision(density), self._everywhere)

    def compile(self, state: ChainState, tuning: Tuning) -> None:
        self.advance(state, tuning, 0, 0)

    def advance(self, state: ChainState, tuning: Tuning, first: int, iterations: int) -> tuple[ChainState, Trace]:
        """Run the iterations from number `first` on, no more than a block of them."""
        keys = np.zeros((self._padded, self.block, 2), np.uint32)
        for offset in range(iterations):
            generator = np.random.default_rng([*self._seed, first + offset])
            keys[:, offset] = generator.integers(2**32, size=(self._padded, 2), dtype=np.uint32)
        phases = (first + np.arange(self.block)) * GOLDEN_RATIO % 1
        state = jax.tree.map(lambda x: x[np.arange(self._padded) % self.count], in_precision(state))
        results = self._program(self._density, in_precision(tuning), state, keys, phases, np.int32(iterations))
        state, trace = jax.tree.map(lambda x: x[: self.count], _on_host(results))
        return state, jax.tree.map(lambda x: x[:, :iterations], trace)

    def step(self, state: ChainState, tuning: Tuning) -> ChainState:
        """One iteration outside the run, for a sampler's adaptation to probe with."""
        return self.advance(state, tuning, 0, 1)[0]


def _on_host(results: Any) -> Any:
    if jax.process_count() == 1:
        return jax.device_get(results)
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(results, tiled=True)


@functools.cache
def _program(sampler: Sampler, mesh: Mesh) -> Callable[..., tuple[ChainState, Trace]]:
    def run_block(
        density: Density,
        tuning: Tuning,
        state: ChainState,
        keys: UInt32[Array, "chains block 2"],
        phases: Float[Array, " block"],
        iterations: Int[Array, ""],
    ) -> tuple[ChainState, Trace]:
        def step(state: ChainState, words: Array, phase: Array) -> tuple[ChainState, Any]:
            state, outcome = sampler.step(
                density, tuning, state, jax.random.wrap_key_data(words, impl="threefry2x32"), phase
            )
            theta = density.constrain(jnp.asarray(state.position))[0]
            return state, (theta, state.position, state.force, state.log_density, state.step_size, *outcome)

        def iterate(index: int, carry: tuple[ChainState, Trace]) -> tuple[ChainState, Trace]:
            state, row = jax.vmap(step, (0, 0, None))(carry[0], keys[:, index], phases[index])
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=1)
            return state, jax.tree.map(write, carry[1], Trace(*row))

        def blank(like: Any, dtype: Any = float) -> Any:
            return jnp.zeros((*keys.shape[:2], *like.shape[1:]), dtype)

        theta = jax.eval_shape(jax.vmap(density.constrain), state.position)[0]
        fields = theta, state.position, state.force, state.log_density, state.step_size, state.log_density
        trace = Trace._make([*map(blank, fields), blank(state.log_density, bool)])
        return jax.lax.fori_loop(0, iterations, iterate, (state, trace))

    specs = SHARED, SHARED, BY_CHAIN, BY_CHAIN, SHARED, SHARED
    sharded = jax.shard_map(run_block, mesh=mesh, in_specs=specs, out_specs=BY_CHAIN, check_vma=False)
    # XLA keeps to 256-bit vectors by default; where there are wider ones, sweeps gain a third.
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512} if on_cpu else {}
    return jax.jit(sharded, in_shardings=NamedSharding(mesh, SHARED), compiler_options=options)
