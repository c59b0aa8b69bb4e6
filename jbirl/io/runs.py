"""Run folders: `posterior.nc`, `summary.csv` and, while a fit is under way, `checkpoint.nc`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jbirl.errors import InputError
from jbirl.inference.checkpoint import Checkpoint, Counters, Settings
from jbirl.inference.diagnostics import Diagnostics
from jbirl.inference.posterior import Posterior
from jbirl.io.atomic import STAGING_PREFIX, require_folder, staged
from jbirl.io.groups import Group, read_groups, write_groups
from jbirl.io.problem_record import problem_from, problem_groups
from jbirl.io.writers import write_table
from jbirl.labels import Labels
from jbirl.model.problem import Problem

FORMAT_VERSION = 1
POSTERIOR, SUMMARY, CHECKPOINT = "posterior.nc", "summary.csv", "checkpoint.nc"
FIGURES = ("intervals.png", "world.png", "traces.png")

Folder = str | os.PathLike[str]


class RunFolder:
    """A folder that a run is about to be written to. It refuses to replace an earlier run unless told to."""

    def __init__(self, path: Folder, *, resume: bool = False, overwrite: bool = False) -> None:
        self.path = Path(path)
        if resume and overwrite:
            raise InputError("--resume goes on with a run and --overwrite replaces it; give one of the two")
        require_folder(self.path)
        earlier = [self.path / name for name in (CHECKPOINT, POSTERIOR, SUMMARY) if (self.path / name).exists()]
        resumable = [file for file in earlier if file.name != SUMMARY]
        if earlier and not (overwrite or (resume and resumable)):
            raise InputError(
                f"{self.path} already holds a run ({earlier[0].name}). "
                "Pass --overwrite to replace it, --resume to go on with it, or another --out"
            )
        self.resumes_an_overwrite = resume and len(resumable) > 1
        self.checkpoint = None
        """What `sample` should resume from, if anything."""
        if resume and resumable:
            with _opened(resumable[0]) as groups:
                self.checkpoint = _checkpoint_from(groups)

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        groups = _checkpoint_groups(checkpoint)
        groups["sampler"].variables["draws"] = "chain draw parameter", checkpoint.draws
        with staged(self.path) as scratch:
            write_groups(scratch / CHECKPOINT, groups)

    @contextlib.contextmanager
    def writing(self, posterior: Posterior) -> Iterator[Path]:
        """Save the run. Files written to the yielded folder, such as figures, land together with it."""
        with staged(self.path) as scratch:
            write_groups(scratch / POSTERIOR, _posterior_groups(posterior))
            write_table(posterior.summary(), scratch / SUMMARY)
            yield scratch
            outdated = [name for name in FIGURES if not (scratch / name).exists()]
        for name in (*outdated, CHECKPOINT):
            (self.path / name).unlink(missing_ok=True)
        for left_by_a_kill in self.path.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)


def save_run(posterior: Posterior, folder: Folder, *, overwrite: bool = False) -> None:
    """Write `posterior.nc` and `summary.csv`. An unconverged run is marked so in both."""
    with RunFolder(folder, overwrite=overwrite).writing(posterior):
        pass


def load_run(folder: Folder, problem: Problem | None = None, *, allow_unconverged: bool = False) -> Posterior:
    """Read a saved run. One with a custom prior or reward function needs its `problem` for more than the draws."""
    path = Path(folder)
    file = path if path.is_file() else path / POSTERIOR
    if not file.exists():
        unfinished = (
            "; its fit is unfinished, so repeat that command with --resume" if (path / CHECKPOINT).exists() else ""
        )
        raise InputError(f"{path} is not a finished run: it has no {POSTERIOR}{unfinished}")
    with _opened(file) as groups:
        facts, table, checkpoint = groups[""].attributes, groups["diagnostics"], _checkpoint_from(groups)
        if problem is not None and (changed := checkpoint.settings.changed_parts(problem.fingerprint)):
            raise InputError(f"{file}: the problem given differs from this run's in {', '.join(changed)}")
        posterior = Posterior(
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
    if not allow_unconverged:
        posterior.require_converged()
    return posterior


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[dict[str, Group]]:
    try:
        groups = read_groups(file)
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
        "": Group({}, {"format_version": FORMAT_VERSION, "inference_library": "jbirl", **settings}),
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
        groups[""].attributes["command"] = posterior.command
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
