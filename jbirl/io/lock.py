"""One fit to a folder. The lock is the operating system's, so it ends with its process, however that ends."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from pathlib import Path

from jbirl.core.errors import InputError
from jbirl.io.atomic import make_folder, remove_if_empty

_held: weakref.WeakValueDictionary[tuple[int, ...], FolderLock] = weakref.WeakValueDictionary()


class FolderLock:
    """Held for as long as anything refers to it."""

    def __init__(self, folder: Path, made: list[Path]) -> None:
        try:
            descriptor = _locked(folder)
        except (BlockingIOError, FileExistsError):
            raise InputError(f"{folder} is in use by another fit. Wait for it, or choose another folder") from None
        weakref.finalize(self, _release, descriptor, made)

    @staticmethod
    def on(folder: Path) -> FolderLock:
        """A thread does not lock itself out: a notebook still holds the fit that was just interrupted."""
        made = make_folder(folder.absolute())
        status = folder.stat()
        holder = os.getpid(), threading.get_ident(), status.st_dev, status.st_ino
        lock = _held[holder] = _held.get(holder) or FolderLock(folder, made)
        return lock


def _locked(folder: Path) -> int:
    if sys.platform == "win32":
        return os.open(folder / ".jbirl-lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # Some network disks have no locks. `RunFolder` still replaces no run that appeared meanwhile.
    return descriptor


def _release(descriptor: int, made: list[Path]) -> None:
    os.close(descriptor)
    remove_if_empty(made)
