import gc
import os
import shlex
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jbirl.cli import main

jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
# Tracing makes millions of lasting objects, which the default collector would scan again and again.
gc.set_threshold(200_000, 20, 20)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Shared by the tests and the processes that they start, and apart from the user's own cache."""
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="session")
def reference_data():
    if "JBIRL_REFERENCE_DATA" not in os.environ:
        pytest.skip("set JBIRL_REFERENCE_DATA to the folder of reference tasks")
    return Path(os.environ["JBIRL_REFERENCE_DATA"])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a `jbirl` command in this process, in `tmp_path`. Returns its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["jbirl", *shlex.split(line)])
        with pytest.raises(SystemExit) as stopped:
            main()
        gc.unfreeze()
        return stopped.value.code, "".join(capsys.readouterr())

    return run
