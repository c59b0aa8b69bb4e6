"""How a message names an option: as the argument that a script passes, or as the flag that a shell takes."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator
from contextvars import ContextVar

_as_flags = ContextVar("as_flags", default=False)


@contextlib.contextmanager
def options_as_flags() -> Iterator[None]:
    """Within this block, messages say `--goal last` in place of `goal="last"`. For programs with a command line."""
    token = _as_flags.set(True)
    try:
        yield
    finally:
        _as_flags.reset(token)


def either(argument: str, flag: str) -> str:
    """Whichever of the two spellings the user would type."""
    return flag if _as_flags.get() else argument


def option(name: str, value: str | bool = True) -> str:
    """`goal="last"` or `--goal last`; `resume=True` or `--resume`."""
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        return either(f"{name}={value}", flag)
    return either(f'{name}="{value}"', f"{flag} {shlex.quote(value)}")
