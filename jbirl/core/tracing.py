"""The JAX transformations that every layer shares: pytrees, precision and the batch layout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from jbirl.core.errors import InputError

T = TypeVar("T")
P = ParamSpec("P")

AnyArray = Array | np.ndarray


def static(**options: Any) -> Any:
    """A field of a `pytree` that is fixed at compile time."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """A frozen dataclass that passes through `jit` and `vmap`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def namespace(*arrays: object) -> ModuleType:
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def in_float64(function: Callable[P, T]) -> Callable[P, T]:
    """Run a plain call in float64 and return NumPy arrays. Inside a transformation the caller's precision holds."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_traced(args, kwargs) or is_traced(jax.device_put(0.0)):
            return function(*args, **kwargs)
        with jax.enable_x64(True):
            return jax.device_get(function(*args, **kwargs))

    return wrapper


def in_precision(tree: T) -> T:
    """`tree` with its NumPy arrays as new objects of JAX's present types, to hand to compiled code.

    JAX remembers a traced array's type by its identity, and fails if it meets the array again in the other precision.
    """

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic | float):
            return leaf
        array = np.asarray(leaf)
        dtypes: dict[str, Any] = {"f": jax.dtypes.canonicalize_dtype(float), "i": np.int32}
        return np.asarray(array, dtypes.get(array.dtype.kind)).view()

    return jax.tree.map(convert, tree)


def key_words(key: PRNGKeyArray) -> UInt32[np.ndarray, " words"]:
    if not isinstance(key, jax.Array):
        raise InputError(f"expected a key such as jax.random.key(0), got {key!r}")
    try:
        words = np.asarray(jax.random.key_data(key))
    except TypeError:
        raise InputError(f"expected a key such as jax.random.key(0), got an array of {key.dtype}") from None
    if words.ndim != 1:
        raise InputError(f"expected one key, got a batch of {words[..., 0].size}; take one, as in keys[0]")
    return words


def require_float64(reason: str) -> None:
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise InputError(
            f"float32 is too coarse {reason}. Run this inside `with jax.enable_x64(True):`, "
            "or call `jax.config.update('jax_enable_x64', True)` first"
        )


def lanewise(function: Callable[[Any, Any], T], like: Callable[[Any], T] | None = None) -> Callable[[Any, Any], T]:
    """`function(shared, lanes)`, whose `lanes` and results end in a batch axis, with `vmap` folded into that axis.

    A gather then moves whole SIMD vectors, which makes a sparse Bellman sweep several times faster than in `vmap`'s
    own layout, and a loop needs no mask for each lane. The result has no reverse-mode derivative.

    JAX traces the function once for its shapes and again under `vmap`. For one that is only ever called under
    `vmap`, `like(lanes)` can give arrays of those shapes, which spares the first trace.
    """
    batched = jax.custom_batching.custom_vmap(function if like is None else lambda _, lanes: like(lanes))
    folded = batched if like is None else function

    @batched.def_vmap
    def fold_into_lanes(size: int, is_mapped: Any, shared: Any, lanes: Any) -> tuple[Any, Any]:
        def fold(x: Array, mapped: bool) -> Array:
            x = jnp.moveaxis(x, 0, -1) if mapped else jnp.broadcast_to(x[..., None], (*x.shape, size))
            return x.reshape(*x.shape[:-2], x.shape[-2] * size)

        def unfold(x: Array) -> Array:
            return jnp.moveaxis(x.reshape(*x.shape[:-1], x.shape[-1] // size, size), -1, 0)

        if any(jax.tree.leaves(is_mapped[0])):
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
            results = jax.vmap(function, axes)(shared, lanes)
        else:
            results = jax.tree.map(unfold, folded(shared, jax.tree.map(fold, lanes, is_mapped[1])))
        return results, jax.tree.map(lambda _: True, results)

    def in_lanes(shared: Any, lanes: Any) -> T:
        count = np.broadcast_shapes(*(jnp.shape(x)[-1:] for x in jax.tree.leaves(lanes)))
        return batched(shared, jax.tree.map(lambda x: jnp.broadcast_to(x, jnp.shape(x)[:-1] + count), lanes))

    return in_lanes


def lanes_last(function: Callable[[Any, Any], T], like: Callable[[Any], T] | None = None) -> Callable[[Any, Any], T]:
    """`lanewise(function)` as a function of a single example, whose `vmap` fills the lanes."""
    batched = lanewise(function, like)

    def single(shared: Any, lanes: Any) -> T:
        results = batched(shared, jax.tree.map(lambda x: jnp.asarray(x)[..., None], lanes))
        return jax.tree.map(lambda x: x[..., 0], results)

    return single
