"""Writing into a folder that may hold the user's own files."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from jbirl.core.errors import InputError, Origin
from jbirl.core.wording import option
from jbirl.io.atomic import flush, require_folder, scratch_in

RECORD = ".jbirl-written"
"""A line for each file that jbirl wrote: its SHA-256 and its name. Lines are only added, so writers cannot clash."""
SCRATCH_PREFIX = ".jbirl-"
MEANT_FOR_EDITING = frozenset({"inferred_world.csv"})
"""A second fit needs `overwrite` for the run, which must not cost the user these edits."""

PathLike = str | os.PathLike[str]


class SetAsideError(FileExistsError, InputError):
    """A file was in the way once the work was done. The message says where the results are instead."""


class OutputFolder:
    """A folder in which only jbirl's own unchanged files are replaced, unless `overwrite`, and `inputs` never.

    It is refused at once if any of `names` could not be written, so that no work is wasted.
    """

    def __init__(
        self,
        path: PathLike,
        names: Iterable[str] = (),
        *,
        overwrite: bool = False,
        inputs: Iterable[PathLike | None] = (),
    ) -> None:
        self.path, self.overwrite = Path(path), overwrite
        self.inputs = [Path(file) for file in inputs if file is not None]
        self.keeps_foreign_files = False
        """Whether files in the way move into a new folder inside this one, and so are no obstacle."""
        require_folder(self.path)
        if obstacles := self._obstacles(names):
            raise InputError(obstacles)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """A scratch folder whose files move into this one together, once all of them are safely on disk."""
        with self._scratch() as scratch:
            yield scratch
            files = sorted(scratch.iterdir())
            for file in files:
                flush(file)
            if obstacles := self._obstacles(file.name for file in files):
                aside = _new_folder(self.path, "new")
                _move(files, aside)
                raise SetAsideError(f"the results are in {aside} instead, because {obstacles}")
            if self.keeps_foreign_files and (foreign := [file.name for file in files if self._is_foreign(file.name)]):
                kept = _new_folder(self.path, "old")
                for name in foreign:
                    (self.path / name).replace(kept / name)
                Origin(str(kept)).warn(f"this now holds the earlier {', '.join(foreign)}, of which there was no record")
            _move(files, self.path)

    def is_input(self, name: str) -> bool:
        """Under any spelling of its path, or through any link."""
        target = self.path / name
        return target.exists() and any(file.exists() and file.samefile(target) for file in self.inputs)

    def _scratch(self) -> contextlib.AbstractContextManager[Path]:
        return scratch_in(self.path, f"{SCRATCH_PREFIX}writing-")

    def _is_ours(self, name: str) -> bool:
        file = self.path / name
        return file.is_file() and not file.is_symlink() and entry(file) in recorded(self.path)

    def _is_foreign(self, name: str) -> bool:
        return os.path.lexists(self.path / name) and not self._is_ours(name)

    def _obstacles(self, names: Iterable[str]) -> str:
        """Why these files may not be written, or nothing."""
        faults, foreign = [], []
        for name in names:
            if self.is_input(name):
                faults.append(f"{self.path / name} is an input, which is never replaced")
            elif (self.path / name).is_dir():
                faults.append(f"{self.path / name} is a folder")
            elif name in MEANT_FOR_EDITING and self._is_foreign(name):
                faults.append(f"{self.path / name} has been edited, and would be replaced; rename it to keep it")
            elif not (self.overwrite or self.keeps_foreign_files) and self._is_foreign(name):
                foreign.append(name)
        remedy = "Choose another folder" if faults else f"Choose another folder, or pass {option('overwrite')}"
        if foreign:
            faults.append(
                f"writing to {self.path} would replace files that jbirl did not write, or that were changed since: "
                + ", ".join(foreign)
            )
        return f"{'; '.join(faults)}. {remedy}" if faults else ""


def staged(folder: PathLike, *, overwrite: bool = False) -> contextlib.AbstractContextManager[Path]:
    """`OutputFolder.writing`, for files whose names are not known beforehand."""
    return OutputFolder(folder, overwrite=overwrite).writing()


def entry(file: Path) -> bytes:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest().encode() + b"  " + os.fsencode(file.name)


def recorded(folder: Path) -> set[bytes]:
    return set((folder / RECORD).read_bytes().splitlines()) if (folder / RECORD).exists() else set()


def _move(files: list[Path], folder: Path) -> None:
    # Recorded first, so that a kill leaves no file of ours unrecorded. Files in a scratch folder are recorded later.
    if not folder.name.startswith(SCRATCH_PREFIX) and (new := set(map(entry, files)) - recorded(folder)):
        with (folder / RECORD).open("ab") as record:
            # The line feed comes first, in case a full disk cut the last line short.
            record.write(b"".join(b"\n" + line for line in sorted(new)))
        flush(folder / RECORD)
    for file in files:
        file.replace(folder / file.name)


def _new_folder(parent: Path, word: str) -> Path:
    paths = (parent / f"jbirl-{word}-{number}" for number in itertools.count(1))
    folder = next(path for path in paths if not os.path.lexists(path))
    folder.mkdir()
    return folder
