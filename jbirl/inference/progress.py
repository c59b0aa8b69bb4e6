"""Signs of life on standard error: one changing line in a terminal or notebook, and an occasional line in a log."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator

SECONDS_A_LINE, SECONDS_A_REDRAW = 5.0, 0.25
# The time left is judged from the pace over this many reports.
REPORTS_REMEMBERED = 8


class Progress:
    """The count is of all iterations, in warm-up or not, so it never runs backwards."""

    def __init__(self) -> None:
        self._began, self._status, self._left = time.monotonic(), "Starting", 0
        self._stage = ""
        self._reports: deque[tuple[float, int]] = deque(maxlen=REPORTS_REMEMBERED)

    def update(self, status: str, iteration: int | None = None, left: int = 0) -> None:
        self._status, self._left = status, left
        if iteration is not None:
            self._reports.append((time.monotonic(), iteration))

    @contextlib.contextmanager
    def within(self, stage: str) -> Iterator[None]:
        """For a run before the real one, with a count of its own."""
        self._stage = f"{stage}. "
        yield
        self._stage = ""
        self._reports.clear()

    def __str__(self) -> str:
        now, reports = time.monotonic(), self._reports.copy()
        facts = [f"{_duration(now - self._began)} so far"]
        if reports:
            (then, first), (latest, last) = reports[0], reports[-1]
            facts.insert(0, f"iteration {last:,} of at least {last + self._left:,}")
            pace = (latest - then) / (last - first) if last > first else now - latest
            facts.append(f"about {_duration(max(self._left * pace - (now - latest), 1))} more")
        return f"{self._stage}{self._status}: {', '.join(facts)}"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


@contextlib.contextmanager
def progress_display(enabled: bool) -> Iterator[Progress]:
    """A thread does the showing, so that it goes on through a compilation or a long block of iterations."""
    progress, done, stream = Progress(), threading.Event(), sys.stderr
    if not enabled or stream is None:
        yield progress
        return
    redraws, width = stream.isatty() or "ipykernel" in sys.modules, shutil.get_terminal_size((120, 1)).columns - 1

    def show() -> None:
        while not done.wait(SECONDS_A_REDRAW if redraws else SECONDS_A_LINE):
            print(f"\r{progress!s:<{width}.{width}}" if redraws else f"{progress}\n", end="", file=stream, flush=True)
        if redraws:
            print(f"\r{'':<{width}}\r", end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield progress
    finally:
        done.set()
        thread.join()
