"""Run folders: `posterior.nc`, `summary.csv` and, while a fit is under way, `checkpoint.nc`."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jbirl.core.errors import InputError
from jbirl.core.wording import option
from jbirl.inference.checkpoint import Checkpoint
from jbirl.io.atomic import STAGING_PREFIX, flush, scratch_in
from jbirl.io.lock import FolderLock
from jbirl.io.output import OutputFolder, PathLike, entry, recorded
from jbirl.io.runs import read_checkpoint, read_posterior, write_checkpoint, write_posterior
from jbirl.io.writers import write_table
from jbirl.model.agents.agent import Agent
from jbirl.model.parameters.space import Sections
from jbirl.posterior import Posterior
from jbirl.problem import Problem

POSTERIOR, SUMMARY, CHECKPOINT = "posterior.nc", "summary.csv", "checkpoint.nc"
FIGURES, FIGURE_FORMATS = ("intervals", "world", "traces", "subjects", "types", "drift"), ("png", "svg", "pdf")
BY_SUBJECT, TRANSITIONS, BY_TIME, TYPES = "by_subject.csv", "inferred_transitions.csv", "by_time.csv", "types.csv"


class RunFolder(OutputFolder):
    """A folder that a run is about to be written to, and that no other fit may use until then.

    An earlier run is replaced only with `overwrite`, or extended with `resume`. `extras` names the other files to come.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        resume: bool = False,
        overwrite: bool = False,
        extras: Iterable[str] = ("intervals.png", "world.png", "traces.png"),
        inputs: Iterable[PathLike | None] = (),
    ) -> None:
        super().__init__(path, overwrite=overwrite, inputs=inputs)
        self.checkpoint: Checkpoint | None = None
        """What `sample` should resume from, if anything."""
        self._lock: FolderLock | None = FolderLock.on(self.path)
        self._claimed: dict[str, tuple[int, ...] | None] = {}
        """The state of the files that this run may replace, although no record says so."""
        try:
            self._open(resume, [POSTERIOR, SUMMARY, CHECKPOINT, *extras])
        except BaseException:
            self.close()
            raise

    @staticmethod
    def extras_of(problem: Problem, figures: str = "png") -> list[str]:
        """The figures, in this format, and the further tables that a fit of this problem has."""
        sections = problem.sections
        drawn = {
            "world": problem.has_map,
            "subjects": sections.subjects,
            "types": sections.types,
            "drift": sections.walks,
        }
        return [*(f"{name}.{figures}" for name in FIGURES if drawn.get(name, True)), *_tables_of(sections, problem)]

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._lock = FolderLock.on(self.path)
        with self._scratch() as scratch:
            write_checkpoint(scratch / CHECKPOINT, checkpoint)
            flush(scratch / CHECKPOINT)
            # A file that has come in the way costs the run its checkpoints, which is no reason to stop it.
            if not self._obstacles([CHECKPOINT]):
                (scratch / CHECKPOINT).replace(self.path / CHECKPOINT)
                self._claim(CHECKPOINT)

    @contextlib.contextmanager
    def writing(self, posterior: Posterior) -> Iterator[Path]:  # type: ignore[override]
        """Save the run. Files written to the yielded folder, such as figures, land together with it."""
        self._lock = FolderLock.on(self.path)
        try:
            with super().writing() as scratch:
                write_posterior(scratch / POSTERIOR, posterior)
                write_table(posterior.summary(), scratch / SUMMARY)
                for name, table_of in _tables_of(posterior.sections, posterior.problem).items():
                    write_table(table_of(posterior), scratch / name)
                yield scratch
                figures = (f"{name}.{suffix}" for name in FIGURES for suffix in FIGURE_FORMATS)
                optional = *figures, BY_SUBJECT, TRANSITIONS, BY_TIME, TYPES, CHECKPOINT
                outdated = [name for name in optional if not (scratch / name).exists()]
            self._claim(POSTERIOR)
            for name in outdated:
                if self._is_ours(name) and not self.is_input(name):
                    (self.path / name).unlink()
            for left_by_a_kill in self.path.glob(f"{STAGING_PREFIX}*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
        finally:
            self.close()

    def close(self) -> None:
        """Let other fits use the folder. Saving does so too, as does the end of this object or of the process."""
        self._lock = None

    def _open(self, resume: bool, names: list[str]) -> None:
        earlier = [name for name in (CHECKPOINT, POSTERIOR) if (self.path / name).is_file()]
        self.resumes_an_overwrite = resume and len(earlier) > 1
        if resume and earlier:
            self.checkpoint = self._checkpoint_to_resume(earlier)
        # A file that does not open as part of a run is someone else's.
        if CHECKPOINT in earlier:
            with contextlib.suppress(InputError):
                if self.checkpoint is None:
                    read_checkpoint(self.path / CHECKPOINT)
                self._claim(CHECKPOINT)
        if POSTERIOR in earlier:
            with contextlib.suppress(InputError):
                if entry(self.path / POSTERIOR) not in recorded(self.path):
                    read_posterior(self.path / POSTERIOR)
                    # Nothing then tells the run's other files from the user's.
                    self.keeps_foreign_files = resume and not self.overwrite
                self._claim(POSTERIOR)
        refusals = [self._obstacles(names)]
        if self._claimed and not (resume or self.overwrite):
            refusals.append(
                f"{self.path} already holds a run ({', '.join(self._claimed)}). "
                f"Pass {option('overwrite')} to replace it or {option('resume')} to go on with it, "
                "or choose another folder"
            )
        if any(refusals):
            raise InputError(". ".join(filter(None, refusals)))

    def _checkpoint_to_resume(self, earlier: list[str]) -> Checkpoint:
        try:
            return read_checkpoint(self.path / earlier[0])
        except InputError as error:
            if earlier[0] != CHECKPOINT:
                raise
            instead = "go on with the finished run beside it" if POSTERIOR in earlier else "start afresh"
            raise InputError(f"{error}. Move it away to {instead}") from None

    def _claim(self, name: str) -> None:
        self._claimed[name] = _state(self.path / name)

    def _is_ours(self, name: str) -> bool:
        if (state := _state(self.path / name)) is not None and state == self._claimed.get(name):
            return True
        # A run that appeared meanwhile is jbirl's too, but is not this fit's to replace.
        return name != POSTERIOR and super()._is_ours(name)

    def _scratch(self) -> contextlib.AbstractContextManager[Path]:
        return scratch_in(self.path, STAGING_PREFIX)


def save_run(posterior: Posterior, folder: PathLike, *, overwrite: bool = False) -> None:
    """Write `posterior.nc` and `summary.csv`. An unconverged run is marked so in both."""
    with RunFolder(folder, overwrite=overwrite, extras=()).writing(posterior):
        pass


def load_run(
    folder: PathLike,
    problem: Problem | None = None,
    *,
    expert: Agent | type[Agent] | Sequence[Agent | type[Agent]] = (),
    allow_unconverged: bool = False,
) -> Posterior:
    """Read a saved run. It holds no code, and none is run but what is given here.

    For more than its draws, a run of your own agent needs that `expert`, which may be one of a list. One with a custom
    prior, reward function or evidence needs its `problem`.
    """
    agents = [one() if isinstance(one, type) else one for one in (expert if isinstance(expert, Sequence) else [expert])]
    if not all(isinstance(one, Agent) for one in agents):
        raise InputError(f"expert must be a jbirl.Agent or a class of one, got {expert!r}")
    path = Path(folder)
    file = path if path.is_file() else path / POSTERIOR
    if not file.exists():
        unfinished = f"; its fit is unfinished, so repeat that with {option('resume')}" * (path / CHECKPOINT).exists()
        raise InputError(f"{path} is not a finished run: it has no {POSTERIOR}{unfinished}")
    posterior = read_posterior(file, problem, agents)
    if not allow_unconverged:
        posterior.require_converged()
    return posterior


def _tables_of(sections: Sections, problem: Problem | None) -> dict[str, Callable[[Posterior], Any]]:
    """Those beside the summary."""
    tables = {
        BY_SUBJECT: (sections.subjects, Posterior.by_subject),
        TRANSITIONS: (problem and problem.dynamics, Posterior.inferred_transitions),
        BY_TIME: (problem and sections.walks, Posterior.by_time),
        TYPES: (problem and sections.types, Posterior.memberships),
    }
    return {name: table_of for name, (applies, table_of) in tables.items() if applies}


def _state(file: Path) -> tuple[int, ...] | None:
    """Changes whenever the file does. A link is the user's, whatever it leads to."""
    if file.is_symlink() or not file.exists():
        return None
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
