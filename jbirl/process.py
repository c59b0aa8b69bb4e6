"""Settings of the whole process, which the command line makes and a script may ask for."""

import os
from pathlib import Path

import jax


def use_all_cores() -> None:
    """Make each CPU core a JAX device, so that chains spread over them. Call it before JAX computes anything."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_force_host_platform_device_count" in flags or "JAX_NUM_CPU_DEVICES" in os.environ:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    jax.config.update("jax_num_cpu_devices", cores or 1)
    # XLA launches each sweep of a loop as a task, on which cores contend, unless it deems the loop small.
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"


def use_compilation_cache() -> None:
    """Keep compiled programs between processes, in `JAX_COMPILATION_CACHE_DIR` or else the user's cache folder."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "jbirl"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
