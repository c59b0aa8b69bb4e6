"""Writes that a kill or a full disk cannot leave half done."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jbirl.core.errors import InputError

STAGING_PREFIX = ".jbirl-staging-"


def require_folder(folder: Path) -> None:
    """Refuse, before any work is done, a path at which no folder can be written."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"cannot write to the folder {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write to the folder {folder}: {nearest} is read-only")


def make_folder(folder: Path) -> list[Path]:
    """Returns the folders that were missing, innermost first, for `remove_if_empty`."""
    missing = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    return missing


def remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


@contextlib.contextmanager
def scratch_in(folder: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder on the same disk as `folder`, so that its files can be renamed into place."""
    made = make_folder(folder)
    try:
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as scratch:
            yield Path(scratch)
    finally:
        remove_if_empty(made)


def flush(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())
