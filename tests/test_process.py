import os
import subprocess
import sys

from jbirl.core import process


def python(script, cache):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    environment |= {"XDG_CACHE_HOME": str(cache), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", f"import jax, jbirl as jb\n{script}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_the_users_own_settings_are_kept(tmp_path):
    script = f"""
settings = dict(
    jax_num_cpu_devices=7, jax_compilation_cache_dir={str(tmp_path)!r}, jax_persistent_cache_min_compile_time_secs=9.0
)
for name, value in settings.items():
    jax.config.update(name, value)
jb.use_all_cores(), jb.use_compilation_cache()
print(all(getattr(jax.config, name) == value for name, value in settings.items()))
"""
    assert python(script, tmp_path).stdout == "True\n"


def test_a_truncated_entry_is_mended(tmp_path):
    script = """
import os, pathlib
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
jb.use_compilation_cache()
jax.jit(jax.lax.sin)(1.0)
(entry,) = pathlib.Path(os.environ["XDG_CACHE_HOME"], "jbirl").glob("jit_sin-*")
os.truncate(entry, 20)
jax.clear_caches()
jax.jit(jax.lax.sin)(1.0)
print(entry.stat().st_size)
"""
    result = python(script, tmp_path)
    assert int(result.stdout) > 20
    assert "cache" not in result.stderr


def test_the_cache_keeps_the_programs_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "CACHE_BYTES", 250)
    for name, used in {"a-cache": 3, "b-cache": 1, "c-cache": 2, "notes": 0}.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (used, 0))
    process._evict(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"a-cache", "c-cache", "notes"}
