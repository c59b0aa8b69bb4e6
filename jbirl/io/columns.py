"""Columns that go by other names in the user's files."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jbirl.core.errors import InputError
from jbirl.core.spellings import as_shown
from jbirl.core.wording import either

Theirs: TypeAlias = str | Sequence[str] | None
IDENTIFIERS = ("subject", "task", "episode", "better", "worse")
"""The labels among which `NA` and the like are always empty cells. A world may have a state of that name."""
LABELS = (*IDENTIFIERS, "state", "action", "next_state")
NUMBERS = ("step", "count", "probability", "moves_seen", "reward", "row", "column", "x", "y", "tie")
USUAL_ENCODINGS = "Excel writes cp1252 in Western Europe and the Americas, cp1250 in Central Europe and cp932 in Japan"


def squeezed(heading: str) -> str:
    """What `Next State` and `next_state` share. NumPy and others put a comment's mark before a header."""
    return re.sub(r"^#(?=.)|[\s_.-]", "", as_shown(heading)).casefold()


class Rule(NamedTuple):
    """With no `headings`, the column `name` is ignored."""

    name: str
    headings: tuple[str, ...]

    @property
    def is_standard(self) -> bool:
        return self.name in LABELS + NUMBERS

    @property
    def theirs(self) -> str:
        return ",".join(self.headings) or self.name

    def places(self, headings: Sequence[str]) -> tuple[int, ...]:
        """Of the columns that it reads or ignores, or none unless all are there."""
        # A heading may itself hold a comma.
        for wanted in ((self.theirs,), self.headings):
            found = [_places(one, headings) for one in wanted]
            if found and all(found):
                return tuple(places[0] for places in found)
        return ()

    def is_ambiguous(self, headings: Sequence[str]) -> bool:
        return any(len(_places(one, headings)) > 1 for one in self.headings)

    def __str__(self) -> str:
        theirs = ",".join(self.headings)
        return either(f"columns={{{self.name!r}: {theirs!r}}}", f"--column {shlex.quote(f'{self.name}={theirs}')}")


class Columns:
    """What every reader takes as `columns=`, kept across files, so that a name that none of them has can be refused.

    `{"task": "maze"}` reads a column under another name, `{"state": "x,y"}` joins several with a colon, and
    `{"count": None}` ignores one. As a list of pairs, a name may come twice, for different files. `encoding` is that of
    the text files that have no byte-order mark, by any name that Python knows, such as `cp1252`.
    """

    def __init__(
        self, columns: Mapping[str, Theirs] | Iterable[tuple[str, Theirs]] = (), *, encoding: str | None = None
    ) -> None:
        self.encoding = "UTF-8" if encoding is None else encoding
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{encoding_option(str(encoding))}: there is no such encoding; {USUAL_ENCODINGS}"
            ) from None
        try:
            pairs = columns.items() if isinstance(columns, Mapping) else columns
            self.rules = list(dict.fromkeys(_rule(name, theirs) for name, theirs in pairs))
        except InputError:
            raise
        except (AttributeError, TypeError, ValueError):
            raise InputError(f"columns must be a mapping such as {{'task': 'maze'}}, got {columns!r}") from None
        readers: dict[str, Rule] = {}
        for rule in self.rules:
            if len(rule.headings) == 1 and (other := readers.setdefault(rule.theirs, rule)) != rule:
                raise InputError(f"{other} and {rule} clash: they read one column under two names")
        self.used: set[Rule] = set()
        self.idle: set[Rule] = set()
        """Those whose columns some file has, with no use for the name."""
        self.missed: set[Rule] = set()
        """Those for a column that the latest file takes, and has under neither name."""
        self.headings: dict[str, None] = {}
        """Of all the files read so far."""

    @staticmethod
    def of(columns: Renamed) -> Columns:
        return columns if isinstance(columns, Columns) else Columns(columns or ())

    def require_used(self) -> None:
        """Refuse a column that none of the files read so far has."""
        headings = list(self.headings)
        for rule in self.rules:
            if rule in self.used:
                continue
            if rule in self.idle:
                raise InputError(f"{rule}: no file that has {rule.theirs!r} has a use for a column {rule.name!r}")
            what = f"all the columns {rule.theirs!r}" if len(rule.headings) > 1 else f"a column {rule.theirs!r}"
            found = ", ".join(repr(heading[:40]) for heading in headings[:24] if heading) or "none"
            raise InputError(f"{rule}: no file has {what} (the files' columns are {found})")


Renamed: TypeAlias = Mapping[str, Theirs] | Columns | None


def encoding_option(name: str) -> str:
    return either(f'columns=Columns(encoding="{name}")', f"--encoding {shlex.quote(name)}")


def _rule(name: str, theirs: Theirs) -> Rule:
    parts = theirs.split(",") if isinstance(theirs, str) and theirs.strip() else theirs or ()
    parts = () if isinstance(parts, str) else parts
    name = next((known for known in LABELS + NUMBERS if squeezed(known) == squeezed(name)), name.strip())
    rule = Rule(name, tuple(part.strip() for part in parts))
    if not (name and all(rule.headings)):
        raise InputError(f"{rule}: a column's name is empty")
    if len(set(rule.headings)) < len(rule.headings):
        raise InputError(f"{rule}: a column is joined to itself")
    return rule


def _places(wanted: str, headings: Sequence[str]) -> list[int]:
    exact = [place for place, heading in enumerate(headings) if heading == wanted]
    return exact or [
        place for place, heading in enumerate(headings) if heading and squeezed(heading) == squeezed(wanted)
    ]
