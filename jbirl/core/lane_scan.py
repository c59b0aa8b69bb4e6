"""A scan over steps in many lanes at once, of a function that is written for one step of one lane.

With a small memory, a step of all the lanes is one vectorised loop, and so is its derivative, which takes the step
again rather than store all that it passed through. A large memory is read and written in place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Bool

from jbirl.core import entrywise
from jbirl.core.one_kernel import together

MAX_SMALL_MEMORY = 4 * entrywise.MAX_ENTRIES

Step = Callable[[Any, Any, Any], tuple[Any, Any]]


def scan_lanes(step: Step, memory: Any, fixed: Any, rows: Any, is_real: Bool[Array, "steps lanes"]) -> Any:
    """The results of `step(memory, fixed, row) -> (memory, result)`, each as [..., steps, lanes].

    `memory` and `fixed` end in lanes, and `rows` are [steps, lanes]. Steps that are not real come last.
    """

    def held(memory: Any, fixed: Any, row: Any, is_real: Array) -> tuple[Any, Any]:
        # Padding must not drive a memory to where it has no derivative, but copying a large one would cost too much.
        later, result = step(memory, fixed, row)
        kept = jax.tree.map(lambda new, old: jnp.where(is_real, new, old) if _is_small(old) else new, later, memory)
        return kept, result

    first = jax.tree.leaves(_one_lane(memory))
    is_small = all(map(_is_small, first)) and sum(leaf.size for leaf in first) <= MAX_SMALL_MEMORY
    return (by_entries if is_small else by_lanes)(held, memory, fixed, rows, is_real)


def by_lanes(step: Callable[..., Any], memory: Any, fixed: Any, *rows: Any) -> Any:
    def scan(memory: Any, fixed: Any, rows: Any) -> Any:
        results = jax.lax.scan(lambda memory, row: step(memory, fixed, *row), memory, rows)[1]
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), results)

    return jax.vmap(scan, -1, -1)(memory, fixed, rows)


def by_entries(step: Callable[..., Any], memory: Any, fixed: Any, *rows: Any) -> Any:
    one_row = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), rows)
    traced, (_, result) = jax.make_jaxpr(step, return_shape=True)(*_one_lane((memory, fixed)), *one_row)
    memory, fixed = jax.vmap(lambda *trees: [entrywise.split(jax.tree.leaves(one)) for one in trees], -1, -1)(
        memory, fixed
    )
    in_parts, size = jaxpr_as_fun(entrywise.rewritten(traced)), len(memory)

    def one_step(inputs: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        outputs = together(in_parts(*together(inputs, backward=True), *row))
        return outputs[:size], outputs[size:]

    loop = jax.checkpoint(lambda memory, row: jax.vmap(one_step, -1, -1)(memory + fixed, row), prevent_cse=False)
    parts = iter(jax.lax.scan(loop, memory, jax.tree.leaves(rows))[1])

    def joined(like: Any) -> Array:
        if not _is_small(like):
            return jnp.moveaxis(next(parts), 0, -2)
        entries = jnp.stack([next(parts) for _ in range(like.size)])
        return entries.reshape(*like.shape, *entries.shape[1:])

    return jax.tree.map(joined, result)


def _one_lane(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), tree)


def _is_small(array: Any) -> bool:
    return 0 < array.size <= entrywise.MAX_ENTRIES
