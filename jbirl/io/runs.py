"""The files of a run: `posterior.nc` and `checkpoint.nc`. `docs/runs.md` gives their layout."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from jbirl.core.digest import Mark, changed_parts
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.inference.checkpoint import Checkpoint, Counters, Settings
from jbirl.inference.diagnostics import Diagnostics
from jbirl.io.migrations import migrated
from jbirl.io.named import LATER, named_draws, variable_of
from jbirl.io.netcdf import Groups, read_groups, write_groups
from jbirl.io.problems import own_agent, problem_from, problem_groups
from jbirl.model.agents.agent import Agent
from jbirl.model.parameters.space import Sections
from jbirl.posterior import Posterior
from jbirl.problem import Problem

FORMAT_VERSION = 3
DRAWS = ("chain", "draw", "parameter")


def write_checkpoint(file: Path, checkpoint: Checkpoint) -> None:
    groups = _checkpoint_groups(checkpoint)
    groups["sampler"]["draws"] = DRAWS, checkpoint.draws
    write_groups(file, groups)


def write_posterior(file: Path, posterior: Posterior) -> None:
    verdict = {"converged": int(posterior.converged), "verdict": posterior.verdict()}
    groups = _checkpoint_groups(posterior.checkpoint)
    groups[""].attrs |= {**verdict, "target_ess": posterior.target_ess, "seconds": json.dumps(posterior.seconds)}
    if posterior.version is not None:
        groups[""].attrs["inference_library_version"] = posterior.version
    if posterior.command is not None:
        # File names need not be UTF-8, and netCDF's text must be.
        groups[""].attrs["command"] = posterior.command.encode(errors="backslashreplace").decode()
    groups["posterior"] = named_draws(posterior).assign_attrs(verdict)
    if "sample_stats" in groups:
        groups["sample_stats"] = groups["sample_stats"].assign_coords(
            {name: groups["posterior"][name] for name in DRAWS[:2]}
        )
    columns = {"prior_sd": posterior.prior_sd, **posterior.diagnostics._asdict()}
    groups["diagnostics"] = xr.Dataset(
        {name: ("parameter", column) for name, column in columns.items()},
        {"parameter": posterior.parameters.to_array()},
    )
    write_groups(file, groups | ({} if posterior.problem is None else problem_groups(posterior.problem)))


def read_checkpoint(file: Path) -> Checkpoint:
    with _opened(file) as groups:
        return _checkpoint_from(groups)


def read_posterior(file: Path, problem: Problem | None = None, agents: Sequence[Agent] = ()) -> Posterior:
    with _opened(file) as groups:
        facts, table, checkpoint = groups[""].attrs, groups["diagnostics"], _checkpoint_from(groups)
        is_given, problem = (
            problem is not None or own_agent(groups) is not None,
            problem or problem_from(groups, agents),
        )
        if is_given and problem and (changed := changed_parts(checkpoint.settings.fingerprint, problem.fingerprint)):
            raise InputError(f"{file}: the problem given differs from this run's in {', '.join(changed)}")
        return Posterior(
            Labels(table["parameter"].values.tolist()),
            _inferred(groups["posterior"]),
            Diagnostics(*(table[name].values for name in Diagnostics._fields)),
            np.asarray(facts["target_ess"]).item(),
            table["prior_sd"].values,
            checkpoint,
            problem,
            json.loads(facts["seconds"]),
            facts.get("command"),
            _sections(groups["posterior"]),
            facts.get("inference_library_version"),
            None if problem else own_agent(groups),
        )


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Groups]:
    try:
        yield migrated(read_groups(file, FORMAT_VERSION))
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged or was not written by jbirl ({error})") from None


def _checkpoint_groups(checkpoint: Checkpoint) -> Groups:
    settings = {**dataclasses.asdict(checkpoint.settings), "fingerprint": json.dumps(checkpoint.settings.fingerprint)}
    # One variable for the sampler's many small arrays: netCDF takes milliseconds for each that it names.
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **checkpoint.arrays)
    stats = xr.Dataset({name: (DRAWS[:2], column) for name, column in checkpoint.stats.items()})
    return ({"sample_stats": stats} if checkpoint.stats else {}) | {
        "": xr.Dataset(attrs={"format_version": FORMAT_VERSION, "inference_library": "jbirl", **settings}),
        "sampler": xr.Dataset(
            {"state": ("byte", np.frombuffer(archive.getbuffer(), np.uint8))},
            attrs={"counters": json.dumps(dataclasses.asdict(checkpoint.counters))},
        ),
    }


def _checkpoint_from(groups: Groups) -> Checkpoint:
    facts, sampler = groups[""].attrs, groups["sampler"]
    settings = {field.name: np.asarray(facts[field.name]).tolist() for field in dataclasses.fields(Settings)}
    settings["fingerprint"] = {part: Mark(*mark) for part, mark in json.loads(facts["fingerprint"]).items()}
    if "posterior" in groups:
        parts = [
            groups["posterior"][name].values
            for name in ("reward", *map(variable_of, _inferred(groups["posterior"])), *LATER)
            if name in groups["posterior"]
        ]
        draws = np.dstack([part.reshape(*part.shape[:2], -1) for part in parts])
    else:
        draws = sampler["draws"].values
    arrays = (
        dict(np.load(io.BytesIO(sampler["state"].values.tobytes()), allow_pickle=False)) if "state" in sampler else {}
    )
    stats = {str(name): column.values for name, column in groups.get("sample_stats", xr.Dataset()).data_vars.items()}
    return Checkpoint(Settings(**settings), Counters(**json.loads(sampler.attrs["counters"])), arrays, draws, stats)


def _sections(draws: xr.Dataset) -> Sections:
    subjects, varying = (Labels(draws[name].values.tolist() if name in draws else ()) for name in LATER["by_subject"])
    sizes = {name: draws.sizes.get(dimension, 0) for name, (dimension, *_) in LATER.items() if name in Sections._fields}
    return Sections(**sizes, subjects=subjects, varying=varying, types=int(draws.attrs.get("types", 0)))


def _inferred(draws: xr.Dataset) -> tuple[str, ...]:
    return tuple(json.loads(draws.attrs["settings"]))
