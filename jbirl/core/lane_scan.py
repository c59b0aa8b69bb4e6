"""A scan over steps in many lanes at once, of a function that is written for one step of one lane.

With a small memory, a step of all the lanes is one vectorised loop, and so is its derivative, which takes the step
again rather than store all that it passed through. A large memory is read and written in place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Bool

from jbirl.core import entrywise
from jbirl.core.one_kernel import together

MAX_SMALL_MEMORY = 4 * entrywise.MAX_ENTRIES

OfStep = Callable[[Any, Any, Any], Any]
Then = Callable[[Any], Any]


def scan_lanes(
    look: OfStep, then: Then, update: OfStep, memory: Any, fixed: Any, rows: Any, is_real: Bool[Array, "steps lanes"]
) -> Any:
    """Each step's `then(look(memory, fixed, row))`, as [..., steps, lanes]. After it, `update` gives the next memory.

    `then` takes many lanes at once, and is for exponentials, which would break up the one loop.
    `memory` and `fixed` end in lanes, and `rows` are [steps, lanes]. Steps that are not real come last.
    """
    first = jax.tree.leaves(_one_lane(memory))
    is_small = all(map(_is_small, first)) and sum(leaf.size for leaf in first) <= MAX_SMALL_MEMORY

    def step(memory: Any, fixed: Any, row: Any, is_real: Array) -> tuple[Any, Any]:
        result = look(memory, fixed, row)
        later = update(memory, fixed, row if is_small else _after(result, row))
        # Padding must not drive a memory to where it has no derivative, but copying a large one would cost too much.
        kept = jax.tree.map(lambda new, old: jnp.where(is_real, new, old) if _is_small(old) else new, later, memory)
        return kept, result

    return (by_entries if is_small else by_lanes)(step, then, memory, fixed, rows, is_real)


def _after(result: Any, row: Any) -> Any:
    """The row, with indices that wait for `result`. XLA copies a table unless it knows that all reads come first."""
    is_lost = jnp.any(jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(result)]))
    return jax.tree.map(lambda x: jnp.where(is_lost, 0, x) if x.dtype.kind == "i" else x, row)


def by_lanes(step: Callable[..., Any], then: Then, memory: Any, fixed: Any, rows: Any, is_real: Array) -> Any:
    """In √steps stretches, which the derivative takes again, so that it never holds a large memory for every step."""
    steps, length = len(is_real), math.isqrt(len(is_real))
    padding = (0, -steps % length), (0, 0)
    rows = jax.tree.map(lambda x: jnp.pad(x, padding, "edge"), rows), jnp.pad(is_real, padding)

    def scan(memory: Any, fixed: Any, rows: Any) -> Any:
        stretch = jax.checkpoint(functools.partial(jax.lax.scan, lambda memory, row: step(memory, fixed, *row)))
        results = jax.lax.scan(stretch, memory, jax.tree.map(lambda x: x.reshape(-1, length), rows))[1]
        return jax.tree.map(lambda x: jnp.moveaxis(x.reshape(-1, *x.shape[2:])[:steps], 0, -1), results)

    return then(jax.vmap(scan, -1, -1)(memory, fixed, rows))


def by_entries(step: Callable[..., Any], then: Then, memory: Any, fixed: Any, *rows: Any) -> Any:
    one_row = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), rows)
    traced, (_, result) = jax.make_jaxpr(step, return_shape=True)(*_one_lane((memory, fixed)), *one_row)
    memory, fixed = jax.vmap(lambda *trees: [entrywise.split(jax.tree.leaves(one)) for one in trees], -1, -1)(
        memory, fixed
    )
    in_parts, size = jaxpr_as_fun(entrywise.rewritten(traced)), len(memory)

    def one_step(inputs: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        outputs = together(in_parts(*together(inputs, backward=True), *row))
        return outputs[:size], outputs[size:]

    all_lanes = jax.checkpoint(jax.vmap(one_step, -1, -1), prevent_cse=False)

    def advance(memory: list[Array], row: list[Array]) -> tuple[list[Array], Any]:
        memory, found = all_lanes(memory + fixed, row)
        parts = iter(found)

        def joined(like: Any) -> Array:
            if not _is_small(like):
                return next(parts)
            return jnp.stack([next(parts) for _ in range(like.size)]).reshape(*like.shape, -1)

        return memory, then(jax.tree.map(joined, result))

    found = jax.lax.scan(advance, memory, jax.tree.leaves(rows))[1]
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2), found)


def _one_lane(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), tree)


def _is_small(array: Any) -> bool:
    return 0 < array.size <= entrywise.MAX_ENTRIES
