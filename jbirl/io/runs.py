"""The files of a run: `posterior.nc` and `checkpoint.nc`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jbirl.errors import InputError
from jbirl.inference.checkpoint import Checkpoint, Counters, Settings
from jbirl.inference.diagnostics import Diagnostics
from jbirl.inference.posterior import Posterior
from jbirl.io.checksum import MARK, has_checksum, is_intact
from jbirl.io.groups import Group, read_groups, write_groups
from jbirl.io.problem_record import problem_from, problem_groups
from jbirl.labels import Labels
from jbirl.model.problem import Problem

FORMAT_VERSION = 1


def write_checkpoint(file: Path, checkpoint: Checkpoint) -> None:
    groups = _checkpoint_groups(checkpoint)
    groups["sampler"].variables["draws"] = "chain draw parameter", checkpoint.draws
    write_groups(file, groups)


def write_posterior(file: Path, posterior: Posterior) -> None:
    write_groups(file, _posterior_groups(posterior))


def read_checkpoint(file: Path) -> Checkpoint:
    with _opened(file) as groups:
        return _checkpoint_from(groups)


def read_posterior(file: Path, problem: Problem | None = None) -> Posterior:
    with _opened(file) as groups:
        facts, table, checkpoint = groups[""].attributes, groups["diagnostics"], _checkpoint_from(groups)
        if problem is not None and (changed := checkpoint.settings.changed_parts(problem.fingerprint)):
            raise InputError(f"{file}: the problem given differs from this run's in {', '.join(changed)}")
        return Posterior(
            Labels(table["parameter"]),
            _inferred(groups["posterior"]),
            Diagnostics(*(table[name] for name in Diagnostics._fields)),
            facts["target_ess"],
            table["prior_sd"],
            checkpoint,
            problem or problem_from(groups),
            json.loads(facts["seconds"]),
            facts.get("command"),
        )


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[dict[str, Group]]:
    try:
        data = file.read_bytes()
        if has_checksum(data) and not is_intact(data):
            raise InputError(f"{file} is damaged, or was changed since jbirl wrote it: its checksum is wrong")
        groups = read_groups(data)
        version = groups[""].attributes["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"{file} has format version {version}, and this jbirl reads up to {FORMAT_VERSION}. Upgrade jbirl"
            )
        yield groups
    except InputError:
        raise
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"{file} is damaged or was not written by jbirl ({error})") from None


def _checkpoint_groups(checkpoint: Checkpoint) -> dict[str, Group]:
    settings = {
        **dataclasses.asdict(checkpoint.settings),
        "fingerprint": json.dumps(checkpoint.settings.fingerprint),
    }
    # One variable for the sampler's many small arrays: netCDF takes milliseconds for each that it names.
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **checkpoint.arrays)
    state = {"state": ("byte", np.frombuffer(archive.getbuffer(), np.uint8))}
    return {
        "": Group({}, {"format_version": FORMAT_VERSION, "inference_library": "jbirl", "checksum": MARK, **settings}),
        "sampler": Group(state, {"counters": json.dumps(dataclasses.asdict(checkpoint.counters))}),
    }


def _checkpoint_from(groups: dict[str, Group]) -> Checkpoint:
    facts, sampler = groups[""].attributes, groups["sampler"]
    settings = {field.name: facts[field.name] for field in dataclasses.fields(Settings)}
    settings["fingerprint"] = json.loads(facts["fingerprint"])
    if "posterior" in groups:
        saved = groups["posterior"]
        draws = np.dstack([saved[name] for name in ("reward", *_inferred(saved))])
    else:
        draws = sampler["draws"]
    arrays = dict(np.load(io.BytesIO(sampler["state"].tobytes()), allow_pickle=False))
    return Checkpoint(Settings(**settings), Counters(**json.loads(sampler.attributes["counters"])), arrays, draws)


def _inferred(draws: Group) -> tuple[str, ...]:
    return tuple(name for name in ("alpha", "lapse") if name in draws.variables)


def _posterior_groups(posterior: Posterior) -> dict[str, Group]:
    chains, length, size = posterior.draws.shape
    weights = size - len(posterior.expert_parameters)
    verdict = {"converged": int(posterior.converged), "verdict": posterior.verdict()}
    groups = _checkpoint_groups(posterior.checkpoint)
    groups[""].attributes |= {
        **verdict,
        "target_ess": posterior.target_ess,
        "seconds": json.dumps(posterior.seconds),
    }
    if posterior.command is not None:
        groups[""].attributes["command"] = posterior.command.encode(errors="backslashreplace").decode()
    draws = {
        "chain": ("chain", np.arange(chains)),
        "draw": ("draw", np.arange(length)),
        "parameter": ("parameter", posterior.parameters[:weights]),
        "reward": ("chain draw parameter", posterior.draws[..., :weights]),
    }
    for index, name in enumerate(posterior.expert_parameters, weights):
        draws[name] = "chain draw", posterior.draws[..., index]
    columns = {
        "parameter": posterior.parameters,
        "prior_sd": posterior.prior_sd,
        **posterior.diagnostics._asdict(),
    }
    groups["posterior"] = Group(draws, verdict)
    groups["diagnostics"] = Group({name: ("parameter", column) for name, column in columns.items()})
    return groups | ({} if posterior.problem is None else problem_groups(posterior.problem))
