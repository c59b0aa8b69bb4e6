import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import assert_agrees, ferry_posterior, opposite_hash_seeds
from models import model

import jbirl as jb

SCRIPT = """
import sys, jax, jbirl as jb
folder, *cluster = sys.argv[1:]
if cluster:
    address, index = cluster
    jax.distributed.initialize(address, num_processes=2, process_id=int(index), coordinator_bind_address=address)
from cases import ferry_problem
posterior = jb.sample(jax.random.key(1), ferry_problem(), ess=4000, chains=30, progress=False)
print(jax.device_count(), posterior.mean)
if jax.process_index() == 0:
    jb.save_run(posterior, folder)
"""


def launch(devices, *arguments, hash_seed="1"):
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
        "PYTHONHASHSEED": hash_seed,
    }
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, stdout=subprocess.PIPE, text=True)


def check(processes, folder):
    try:
        lines = {process.communicate(timeout=240)[0].splitlines()[-1] for process in processes}
    finally:
        for process in processes:
            process.kill()
    assert len(lines) == 1
    assert lines.pop().startswith("4 ")
    posterior, single = jb.load_run(folder), ferry_posterior()
    assert len(np.unique(posterior.draws[:, -1, 0])) == 30
    assert_agrees(posterior, single.mean, single.sd, single.sd / np.sqrt(single.diagnostics.ess_bulk))


@pytest.mark.slow
@pytest.mark.long
def test_chains_spread_over_host_devices(tmp_path):
    check([launch(4, tmp_path)], tmp_path)


@pytest.mark.slow
@pytest.mark.long
def test_the_draws_of_subjects_are_the_same_on_two_devices_as_on_one(tmp_path):
    script = """
import sys, jax, jbirl as jb
from models import model
assert jax.device_count() == 2
jb.save_run(jb.sample(jax.random.key(1), model("subjects"), ess=4000, progress=False), sys.argv[1])
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parent, env=environment, check=True)
    spread, single = jb.load_run(tmp_path), jb.sample(jax.random.key(2), model("subjects"), ess=4000, progress=False)
    assert len(np.unique(spread.draws[:, -1, 0])) == len(spread.draws)
    assert_agrees(spread, single.mean, single.sd, single.sd / np.sqrt(single.diagnostics.ess_bulk))
    one, other = spread.by_subject(), single.by_subject()
    error = np.sqrt(one.sd**2 / one.ess_bulk + other.sd**2 / other.ess_bulk)
    np.testing.assert_array_less((one["mean"] - other["mean"]).abs(), 4.5 * error)


@pytest.mark.slow
@pytest.mark.long
def test_two_processes_share_one_run(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    seeds = enumerate(opposite_hash_seeds())
    check([launch(2, tmp_path, address, index, hash_seed=seed) for index, seed in seeds], tmp_path)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("size", [9, 17], ids=["dense solves", "sparse solves"])
def test_direct_solves_on_every_core_do_not_deadlock(size):
    script = f"""
import jax, numpy as np, jbirl as jb
jb.use_all_cores()
features = jb.Features(np.random.default_rng(0).normal(size=({size**2}, 1)))
problem = jb.Problem(jb.grid_world({size}, discount=0.999), reward=features, prior="normal:0,1")
jb.sample(jax.random.key(0), problem, max_seconds=1, allow_unconverged=True)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
