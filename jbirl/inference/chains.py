"""The one compiled program of a run: a block of iterations of all chains, spread over all devices.

Warm-up and sampling reuse it, since tuning is an argument. Chains meet only between blocks, on the host, so the
program has no collectives. An iteration's randomness depends on the seed, the chain and its number alone, so a run
gives the same draws wherever it was broken off.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, UInt32

from jbirl.core.compiling import compiler_options
from jbirl.core.tracing import in_precision
from jbirl.inference.sampler import Ensemble, Info, Sampler, State, Trace, Tuning
from jbirl.inference.target import Target

GOLDEN_RATIO = (5**0.5 - 1) / 2
BY_CHAIN, SHARED = PartitionSpec("chains"), PartitionSpec()


class Chains:
    """The program has room for `count` chains and `block` iterations. More chains take turns in it."""

    def __init__(self, sampler: Sampler, count: int, block: int, seed: Sequence[int]) -> None:
        devices = jax.devices() if jax.process_count() > 1 else jax.devices()[:count]
        mesh = Mesh(np.array(devices), ("chains",))
        self.count, self.block = count, block
        self._words = np.random.SeedSequence(list(seed)).generate_state(2)
        self._padded = -(-count // len(devices)) * len(devices)
        self.sampler, self._mesh = sampler, mesh
        self._everywhere = NamedSharding(mesh, SHARED)
        self._uploaded: dict[int, tuple[Any, Array]] = {}

    def advance(self, ensemble: Ensemble, first: int, iterations: int) -> tuple[State, Trace]:
        """Run the iterations from number `first` on, no more than a block of them."""
        target, tuning = self._on_devices((ensemble.target, ensemble.tuning))
        state, shares = in_precision(ensemble.state), (first + np.arange(self.block)) * GOLDEN_RATIO % 1
        program, turns = (
            _program(self.sampler, self._mesh, self.sampler.follows_gradients and ensemble.target.is_small),
            [],
        )
        for lowest in range(0, len(state.point.position), self.count):
            chosen = lowest + np.arange(self._padded) % self.count
            words = (np.column_stack([chosen, np.full_like(chosen, first)]) + self._words).astype(np.uint32)
            some = jax.tree.map(lambda x, chosen=chosen: x[chosen], state)
            after, trace = _on_host(program(target, tuning, some, words, shares, np.int32(iterations)))
            trace = jax.tree.map(lambda x: x[:iterations].swapaxes(0, 1), trace)
            turns.append(jax.tree.map(lambda x: x[: self.count], (after, trace)))
        return turns[0] if len(turns) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *turns)

    def step(self, ensemble: Ensemble) -> State:
        """One iteration outside the run, for a sampler's adaptation to probe with."""
        return self.advance(ensemble, 0, 1)[0]

    def _on_devices(self, tree: Any) -> Any:
        """Arrays that were there the last time are not sent again."""
        leaves, structure = jax.tree.flatten(tree)
        new = [leaf for leaf in leaves if id(leaf) not in self._uploaded]
        sent = jax.device_put(in_precision(new), self._everywhere)
        known = self._uploaded | {id(leaf): (leaf, copy) for leaf, copy in zip(new, sent, strict=True)}
        self._uploaded = {id(leaf): known[id(leaf)] for leaf in leaves}
        return jax.tree.unflatten(structure, [known[id(leaf)][1] for leaf in leaves])


def _on_host(results: Any) -> Any:
    if jax.process_count() == 1:
        return jax.device_get(results)
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(results, tiled=True)


def without_guesses(state: State) -> State:
    return state._replace(point=state.point._replace(guess=None))


@functools.cache
def _program(sampler: Sampler, mesh: Mesh, is_small: bool) -> Callable[..., tuple[State, Trace]]:
    def run_block(
        target: Target,
        tuning: Tuning,
        state: State,
        words: UInt32[Array, "chains 2"],
        shares: Float[Array, " block"],
        iterations: Int[Array, ""],
    ) -> tuple[State, Trace]:
        def iterate(index: Array, carry: tuple[State, Trace]) -> tuple[State, Trace]:
            keys = jax.random.wrap_key_data(
                words + index.astype(jnp.uint32) * np.arange(2, dtype=np.uint32), impl="threefry2x32"
            )
            state, info = jax.vmap(sampler.step, (None, None, 0, 0, None))(
                target, tuning, carry[0], keys, shares[index]
            )
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return state, jax.tree.map(write, carry[1], Trace(without_guesses(state), info))

        number = state.point.log_density
        row = Trace(without_guesses(state), Info(number, number > 0, number))
        blank = jax.tree.map(lambda x: jnp.zeros((len(shares), *x.shape), x.dtype), row)
        return jax.lax.fori_loop(0, iterations, iterate, (state, blank))

    specs, out_specs = (SHARED, SHARED, BY_CHAIN, BY_CHAIN, SHARED, SHARED), (BY_CHAIN, PartitionSpec(None, "chains"))
    sharded = jax.shard_map(run_block, mesh=mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
    options = compiler_options(is_small=is_small)
    return jax.jit(sharded, in_shardings=NamedSharding(mesh, SHARED), compiler_options=options)
