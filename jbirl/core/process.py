"""Settings of the whole process, which the command line makes and a script may ask for. The user's own are kept."""

import contextlib
import functools
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

CACHE_BYTES = 256 * 2**20
UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")


def use_all_cores() -> None:
    """Make each CPU core a JAX device, so that chains spread over them. Call it before JAX computes anything."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_force_host_platform_device_count" in flags or _is_set("jax_num_cpu_devices", default=-1):
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    jax.config.update("jax_num_cpu_devices", cores or 1)
    # XLA launches each sweep of a loop as a task, on which cores contend, unless it deems the loop small.
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"


def use_compilation_cache() -> None:
    """Keep compiled programs between processes: where JAX was told to, or else in a bounded folder of jbirl's."""
    if not _is_set("jax_compilation_cache_dir", default=None):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jbirl"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        _evict(folder)
    if not _is_set("jax_persistent_cache_min_compile_time_secs", default=1.0):
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if getattr(warnings.showwarning, "func", None) is not _mend_or_show:
        warnings.showwarning = functools.partial(_mend_or_show, warnings.showwarning)


def _is_set(option: str, default: object) -> bool:
    return option.upper() in os.environ or getattr(jax.config, option) != default


def _evict(folder: Path) -> None:
    """Keep the programs used last. JAX's own bound needs a lock, and fails on entries written without it."""
    # Another process may be evicting too.
    with contextlib.suppress(OSError):
        entries, kept = {file: file.stat() for file in folder.glob("*-cache")}, 0
        for file in sorted(entries, key=lambda file: -max(entries[file].st_atime, entries[file].st_mtime)):
            kept += entries[file].st_size
            if kept > CACHE_BYTES:
                file.unlink()


def _mend_or_show(show: Any, message: Warning | str, *place: Any, **options: Any) -> None:
    """JAX warns of an entry that a kill cut short, but never replaces it. Once it is gone, JAX writes it again."""
    if unreadable := UNREADABLE_ENTRY.match(str(message)):
        folder = Path(getattr(jax.config, "jax_compilation_cache_dir", None) or "")
        entries = list(folder.glob(f"{glob.escape(unreadable[1])}-*-cache"))
        with contextlib.suppress(OSError):
            for file in entries:
                file.unlink(missing_ok=True)
            if entries:
                return
    show(message, *place, **options)
