"""The options with which whole programs are compiled for a CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax


def compiler_options(*, is_small: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    # XLA keeps to 256-bit vectors by default; where there are wider ones, sweeps gain a third.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if is_small and jax.__version_info__ < (0, 11):
        # XLA's older code generator takes half as long. Its code is slower on large arrays, and in exact solves.
        options["xla_cpu_use_fusion_emitters"] = False
        # And its library of reductions is slower than plain loops on arrays this small.
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
        options["xla_cpu_parallel_codegen_split_count"] = jax.local_device_count()
    return options


def small_program(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` for a function of small arrays that is never called inside another. JAX starts only at the first call."""
    compiled = functools.cache(lambda: jax.jit(function, compiler_options=compiler_options(is_small=True)))
    return functools.wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))
