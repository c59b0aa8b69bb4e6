"""Run a function of small arrays one entry at a time, so that its batches are fast on a CPU.

Under `vmap`, reading `q[state]` becomes a gather and updating it a scatter, which take one lane at a time. Here each
entry of a small array is a number of its own, and indexing is a choice among those by `where`. Every operation is then
elementwise over the batch, whatever its axes, and XLA fuses and vectorises them. Large arrays are left as they are.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive

MAX_ENTRIES = 32

Entries = np.ndarray
"""Of objects: each a JAX scalar, or a NumPy one if it is a constant."""

# Operations on entries that NumPy does at once if they are constants, and those that are left to XLA.
FOLDED: dict[str, Callable[..., Any]] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "add": np.add},
}
ELEMENTWISE = {
    *FOLDED,
    *("sub", "mul", "div", "neg", "abs", "sign", "max", "min", "exp", "expm1", "log", "log1p", "logistic", "tanh"),
    *(
        "sqrt",
        "rsqrt",
        "square",
        "pow",
        "integer_pow",
        "convert_element_type",
        "select_n",
        "is_finite",
        "stop_gradient",
    ),
}
REDUCTIONS = {
    **{"reduce_sum": lax.add_p, "reduce_max": lax.max_p, "reduce_min": lax.min_p},
    **{"reduce_or": lax.or_p, "reduce_and": lax.and_p},
}


def split(arrays: Sequence[Any]) -> list[Any]:
    """The entries of each small array in turn, and each large one as it is."""
    return [part for one in arrays for part in (_entries(one).flat if _is_small(one) else [one])]


def rewritten(traced: ClosedJaxpr) -> ClosedJaxpr:
    """The same function, whose arguments and results are `split`."""

    def of_parts(*parts: Any) -> list[Any]:
        return split(_Interpreter().run(traced, _grouped(parts, traced.in_avals)))

    def parts_of(like: Any) -> list[jax.ShapeDtypeStruct]:
        shapes = [()] * like.size if _is_small(like) else [like.shape]
        return [jax.ShapeDtypeStruct(shape, like.dtype) for shape in shapes]

    return jax.make_jaxpr(of_parts)(*(part for like in traced.in_avals for part in parts_of(like)))


def _grouped(parts: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    left = iter(parts)
    return [_objects(itertools.islice(left, one.size), one.shape) if _is_small(one) else next(left) for one in like]


class _Interpreter:
    def __init__(self) -> None:
        # Each operation on entries is done once. Its arguments are kept, so that their addresses stay their own.
        self._done: dict[Any, tuple[Any, Any]] = {}

    def run(self, traced: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
        program = traced.jaxpr
        values = dict(zip([*program.constvars, *program.invars], [*traced.consts, *arguments], strict=True))

        def read(name: Any) -> Any:
            dtype = name.aval.dtype
            return np.asarray(name.val, dtype) if isinstance(name, Literal) else values[name]

        for equation in program.eqns:
            values.update(zip(equation.outvars, self.results(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, program.outvars))

    def results(self, equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        primitive, settings = equation.primitive, equation.params
        if primitive.name == "jit":
            return self.run(settings["jaxpr"], inputs)
        if all(_is_small(name.aval) for name in (*equation.invars, *equation.outvars)):
            found = self.by_entry(primitive, list(map(_entries, inputs)), settings, equation.outvars[0].aval)
            if found is not None:
                return [found if isinstance(found, np.ndarray) else _objects([found], ())]
        found = primitive.bind(*map(_whole, inputs), **primitive.get_bind_params(settings))
        return found if primitive.multiple_results else [found]

    def by_entry(self, primitive: Primitive, inputs: Any, settings: dict[str, Any], result: Any) -> Any:
        """None for an operation that has no rule."""
        match primitive.name:
            case name if name in ELEMENTWISE:
                return _each(lambda *entries: self.apply(primitive, *entries, **settings), *inputs)
            case "iota":
                return _entries(np.indices(result.shape, result.dtype)[settings["dimension"]])
            case "broadcast_in_dim":
                others = tuple(set(range(result.ndim)).difference(settings["broadcast_dimensions"]))
                return np.broadcast_to(np.expand_dims(inputs[0], others), result.shape)
            case "squeeze" | "reshape" if settings.get("dimensions") is None or primitive.name == "squeeze":
                return inputs[0].reshape(result.shape)
            case "transpose":
                return inputs[0].transpose(settings["permutation"])
            case "concatenate":
                return np.concatenate(inputs, settings["dimension"])
            case "stack":
                return np.stack(inputs, settings["axis"])
            case "slice":
                strides = settings["strides"] or itertools.repeat(1)
                return inputs[0][(*map(slice, settings["start_indices"], settings["limit_indices"], strides), ...)]
            case name if name in REDUCTIONS:
                return self.reduced(REDUCTIONS[name], inputs[0], settings["axes"])
            case "dynamic_slice":
                return self.window(inputs[0], dict(enumerate(start[()] for start in inputs[1:])), result.shape)
            case "gather" if settings["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
                return self.gathered(
                    inputs[0], inputs[1], settings["dimension_numbers"], settings["slice_sizes"], result.shape
                )
            case "scatter" | "scatter-add" if settings["mode"] != lax.GatherScatterMode.CLIP:
                return self.scattered(inputs, settings["dimension_numbers"], adds=primitive.name != "scatter")
        return None

    def apply(self, primitive: Primitive, *entries: Any, **settings: Any) -> Any:
        name, constants = primitive.name, [one for one in entries if _is_constant(one)]
        if name == "select_n" and (_is_constant(entries[0]) or len(set(map(_identity, entries[1:]))) == 1):
            return entries[1 + int(entries[0]) if _is_constant(entries[0]) else 1]
        if name == "convert_element_type" and (constants or entries[0].dtype == settings["new_dtype"]):
            return entries[0].astype(settings["new_dtype"]) if constants else entries[0]
        if name in ("max", "min"):
            # This has a cheaper derivative than JAX's own, which shares itself out at a tie.
            is_second = self.apply(lax.gt_p if name == "max" else lax.lt_p, *entries[::-1])
            return self.apply(lax.select_n_p, is_second, *entries)
        if name in FOLDED and len(constants) == len(entries):
            return FOLDED[name](*entries)
        if (key := (name, *map(_identity, entries), str(settings))) not in self._done:
            self._done[key] = entries, primitive.bind(*entries, **settings)
        return self._done[key][1]

    def where(self, condition: Any, chosen: Any, other: Any) -> Entries:
        return _each(lambda a, b: self.apply(lax.select_n_p, condition, b, a), chosen, other)

    def compared(self, primitive: Primitive, index: Any, number: int) -> Any:
        return self.apply(primitive, index, index.dtype.type(number))

    def reduced(self, pairwise: Primitive, entries: Entries, axes: Sequence[int]) -> Any:
        first, combined = np.moveaxis(entries, axes, range(len(axes))), functools.partial(self.apply, pairwise)
        return functools.reduce(functools.partial(_each, combined), first.reshape(-1, *first.shape[len(axes) :]))

    def window(self, entries: Entries, starts: dict[int, Any], sizes: Sequence[int]) -> Entries:
        """As in JAX, one that would reach past an end is moved back."""
        for axis, size in enumerate(sizes):
            options = [entries.take(range(at, at + size), axis) for at in range(entries.shape[axis] - size + 1)]
            entries = options[0]
            for at, option in enumerate(options[1:] if axis in starts else (), 1):
                entries = self.where(self.compared(lax.ge_p, starts[axis], at), option, entries)
        return entries

    def gathered(self, entries: Entries, indices: Entries, axes: Any, sizes: Sequence[int], shape: Any) -> Any:
        if axes.operand_batching_dims:
            return None
        starts = indices.reshape(-1, indices.shape[-1])
        windows = np.stack(
            [self.window(entries, dict(zip(axes.start_index_map, one, strict=True)), sizes) for one in starts]
        )
        windows = windows.reshape(*indices.shape[:-1], *(shape[axis] for axis in axes.offset_dims))
        return np.moveaxis(windows, range(indices.ndim - 1, len(shape)), axes.offset_dims)

    def scattered(self, inputs: Sequence[Entries], axes: Any, *, adds: bool) -> Any:
        """Of one window. As in JAX, it is dropped if it would reach past an end."""
        entries, index, updates = inputs
        if index.ndim > 1 or axes.operand_batching_dims:
            return None
        updates, indexed = np.expand_dims(updates, axes.inserted_window_dims), axes.scatter_dims_to_operand_dims
        entries = entries.copy()
        for start in _starts(entries.shape, updates.shape, indexed):
            matches = [self.compared(lax.eq_p, one, start[axis]) for one, axis in zip(index, indexed, strict=True)]
            is_here = functools.reduce(functools.partial(self.apply, lax.and_p), matches, np.True_)
            part: Any = *(slice(at, at + size) for at, size in zip(start, updates.shape, strict=True)), ...
            later = _each(functools.partial(self.apply, lax.add_p), entries[part], updates) if adds else updates
            entries[part] = self.where(is_here, later, entries[part])
        return entries


def _starts(shape: Sequence[int], window: Sequence[int], indexed: Sequence[int]) -> Iterator[tuple[int, ...]]:
    counts = (
        size - part + 1 if axis in indexed else 1 for axis, (size, part) in enumerate(zip(shape, window, strict=True))
    )
    return np.ndindex(*counts)


def _is_small(array: Any) -> bool:
    return 0 < array.size <= MAX_ENTRIES and (
        array.dtype == object or not jnp.issubdtype(array.dtype, jax.dtypes.extended)
    )


def _is_constant(entry: Any) -> bool:
    return isinstance(entry, np.generic)


def _identity(entry: Any) -> Any:
    return (entry.dtype, entry.tobytes()) if _is_constant(entry) else id(entry)


def _objects(items: Any, shape: Sequence[int]) -> Entries:
    return np.fromiter(items, object).reshape(shape)


def _each(function: Callable[..., Any], *arrays: Any) -> Entries:
    alike = np.broadcast_arrays(*(one if isinstance(one, np.ndarray) else _objects([one], ()) for one in arrays))
    return _objects(map(function, *(one.flat for one in alike)), alike[0].shape)


def _entries(array: Any) -> Entries:
    if isinstance(array, jax.core.Tracer):
        return _objects(jnp.unstack(array.ravel()) if array.ndim else [array], array.shape)
    return array if array.dtype == object else _objects(np.asarray(array).flat, array.shape)


def _whole(array: Any) -> Any:
    return jnp.stack(list(array.flat)).reshape(array.shape) if array.dtype == object else array
