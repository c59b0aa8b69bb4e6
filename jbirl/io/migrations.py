"""Runs and checkpoints of earlier formats, brought to the present one as they open. Nothing else knows of them."""

from __future__ import annotations

import json

import numpy as np
import xarray as xr

from jbirl.data.preferences import Preferences
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.io.netcdf import Groups
from jbirl.io.problems import problem_from
from jbirl.mdp.mdp import MDP
from jbirl.mdp.tasks import Tasks
from jbirl.model.descriptions import order_free_checksums

SECTOR_BYTES = 512
SETTINGS = "alpha", "lapse", "discount", "repeat", "judge_alpha"
# What describes the draws. The rest belongs to the chains' state.
KEPT_COUNTERS = "sampled", "thinning", "divergences", "restarts", "temperings", "phases", "several_modes"


def migrated(groups: Groups) -> Groups:
    version = groups[""].attrs["format_version"]
    if version == 1:
        _from_1(groups)
    if version <= 2:
        _from_2(groups)
    if version == 1 and "model" in groups:
        _require_fingerprint(groups)
    return groups


def _from_1(groups: Groups) -> None:
    _require_no_blanks(groups)
    counters = json.loads(groups["sampler"].attrs["counters"])
    counters["sampled"] = 0 if counters["warmup"] is None else counters["iteration"] - counters["warmup"]
    groups["sampler"].attrs["counters"] = json.dumps(counters)
    if "model" in groups:
        groups["model"].attrs["discount"] = groups["world"].attrs["discount"]
        # The rest is built on the world, so that is checked first.
        if MDP.from_dataset(groups["world"]).fingerprint != json.loads(groups[""].attrs["fingerprint"])["world"]:
            raise ValueError("its world does not match its fingerprint")


def _from_2(groups: Groups) -> None:
    """Without the chains' state, resuming warms up new chains."""
    facts, old = groups[""].attrs, json.loads(groups["sampler"].attrs["counters"])
    counters = {name: old[name] for name in KEPT_COUNTERS if name in old}
    counters["may_share_ancestors"] = bool(old["restarts"]) and not ("state" in groups["sampler"] and "phases" in old)
    groups["sampler"] = (
        groups["sampler"].drop_vars("state", errors="ignore").assign_attrs(counters=json.dumps(counters))
    )
    facts["fingerprint"] = json.dumps({part: [digest] for part, digest in json.loads(facts["fingerprint"]).items()})
    if "log_likelihood" in groups.get("sample_stats", ()):
        groups["sample_stats"] = groups["sample_stats"].rename(log_likelihood="total_log_likelihood")
    if "posterior" in groups:
        groups["posterior"].attrs["settings"] = json.dumps([name for name in SETTINGS if name in groups["posterior"]])
    if "observed_data" in groups:
        groups["observed_data"] = _as_one_table(groups["observed_data"], groups["world"])
    if "model" in groups:
        model = groups["model"].attrs
        model["settings"] = json.dumps({name: np.asarray(model[name]).item() for name in SETTINGS if name in model})
        # The saved inputs let a changed problem be told from one that is only rounded or ordered differently.
        if (problem := problem_from(groups)) is not None:
            marks = problem.fingerprint
            saved = {part: [own, *marks[part][1:]] for part, (own,) in json.loads(facts["fingerprint"]).items()}
            facts["fingerprint"] = json.dumps(saved)
    elif "observed_data" in groups and "task" in groups["world"].coords:
        _allow_the_order_lived(groups)


def _allow_the_order_lived(groups: Groups) -> None:
    """Episodes were grouped by task, but are as lived in the problem that the user brings for an unsaved model."""
    tasks, saved = Tasks.from_dataset(groups["world"]), json.loads(groups[""].attrs["fingerprint"])
    demos = TaskDemonstrations.from_dataset(groups["observed_data"], tasks)
    judged = Preferences.from_dataset(groups["preferences"], tasks) if "preferences" in groups else None
    for part, numbers in order_free_checksums(demos, demos, judged).items():
        if part in saved:
            saved[part].append(numbers)
    groups[""].attrs["fingerprint"] = json.dumps(saved)


def _as_one_table(observed: xr.Dataset, world: xr.Dataset) -> xr.Dataset:
    """One world's actions were saved as columns of its tables, and counts alone as such a table."""
    # Episodes were saved task by task.
    observed.attrs["is_ordered"] = int(
        "task" not in world.coords or np.ptp(np.append(observed["decision_task"], 0)) == 0
    )
    if "task" in world.coords:
        return observed
    if "decision_state" not in observed:
        state, column = np.nonzero(counts := observed["counts"].values)
        rows = {"episode": 0 * state, "state": state, "action": column, "next_state": 0 * state - 1}
        rows["count"] = counts[state, column]
        observed = observed.assign({f"decision_{name}": ("decision", part) for name, part in rows.items()})
        observed.attrs["stated_episodes"] = observed.attrs["episodes"]
    state, column = observed["decision_state"].values, observed["decision_action"].values
    action = MDP.from_dataset(world).action_at(state, column)
    return observed.assign(decision_action=("decision", action), decision_task=("decision", 0 * state))


def _require_no_blanks(groups: Groups) -> None:
    """Format 1 has no checksum, but a sector that the disk lost reads as zeros, which draws and diagnostics are not."""
    draws = groups["posterior"].data_vars.values() if "posterior" in groups else [groups["sampler"]["draws"]]
    if any(bytes(SECTOR_BYTES) in variable.values.tobytes() for variable in draws):
        raise ValueError("some of its draws are blank")
    if "diagnostics" in groups and np.any(groups["diagnostics"][["r_hat", "ess_bulk", "ess_tail"]].to_dataarray() == 0):
        raise ValueError("some of its diagnostics are blank")


def _require_fingerprint(groups: Groups) -> None:
    """The fingerprint of the inputs serves as their checksum."""
    saved, problem = json.loads(groups[""].attrs["fingerprint"]), problem_from(groups)
    if problem is None or any(problem.fingerprint[part].digest != mark[0] for part, mark in saved.items()):
        raise ValueError("its inputs do not match their fingerprint")
