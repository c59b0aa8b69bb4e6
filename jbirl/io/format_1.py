"""The migration of runs and checkpoints from format 1, which version 0.1 wrote."""

from __future__ import annotations

import json

import numpy as np

from jbirl.io.netcdf import Groups
from jbirl.io.problems import problem_from
from jbirl.mdp.mdp import MDP

SECTOR_BYTES = 512


def migrated(groups: Groups) -> Groups:
    _require_no_blanks(groups)
    old = json.loads(groups["sampler"].attrs["counters"])
    counters = {name: old[name] for name in ("thinning", "divergences", "restarts")}
    counters["sampled"] = 0 if old["warmup"] is None else old["iteration"] - old["warmup"]
    # Without the chains' state, resuming warms up again from their last draws.
    groups["sampler"] = groups["sampler"].drop_vars("state").assign_attrs(counters=json.dumps(counters))
    if "model" in groups:
        groups["model"].attrs["discount"] = groups["world"].attrs["discount"]
        _require_fingerprint(groups)
    return groups


def _require_no_blanks(groups: Groups) -> None:
    """Format 1 has no checksum, but a sector that the disk lost reads as zeros, which draws and diagnostics are not."""
    draws = groups["posterior"].data_vars.values() if "posterior" in groups else [groups["sampler"]["draws"]]
    if any(bytes(SECTOR_BYTES) in variable.values.tobytes() for variable in draws):
        raise ValueError("some of its draws are blank")
    if "diagnostics" in groups and np.any(groups["diagnostics"][["r_hat", "ess_bulk", "ess_tail"]].to_dataarray() == 0):
        raise ValueError("some of its diagnostics are blank")


def _require_fingerprint(groups: Groups) -> None:
    """The fingerprint of the inputs serves as their checksum. The world comes first, since the rest is built on it."""
    saved = json.loads(groups[""].attrs["fingerprint"])
    problem = MDP.from_dataset(groups["world"]).fingerprint == saved["world"] and problem_from(groups)
    if not problem or any(problem.fingerprint[part] != digest for part, digest in saved.items()):
        raise ValueError("its inputs do not match their fingerprint")
