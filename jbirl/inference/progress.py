"""Progress on standard error: a bar in a terminal or notebook, and an occasional line in a log."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

Report = Callable[[str, int, int | None], None]
"""Takes what is going on, how much of it is done, and out of how much."""

SECONDS_A_LINE = 10.0


@contextlib.contextmanager
def progress_display(enabled: bool) -> Iterator[Report]:
    console = Console(stderr=True)
    if not enabled:
        yield lambda status, done, total: None
    elif console.is_terminal or console.is_jupyter:
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("", total=None)
            yield lambda status, done, total: bar.update(task, description=status, completed=done, total=total)
    else:
        shown: dict[str, float] = {}
        start = time.monotonic()

        def log(status: str, done: int, total: int | None) -> None:
            phase = status.split()[0]
            if time.monotonic() - shown.get(phase, -SECONDS_A_LINE) >= SECONDS_A_LINE:
                shown[phase] = time.monotonic()
                console.out(
                    f"{status}: {done} of {total} after {shown[phase] - start:.0f} s" if done else f"{status}...",
                    highlight=False,
                )

        yield log
