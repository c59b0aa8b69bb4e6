"""The kinds of table, and which of a file's columns is which."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from jbirl.core.errors import InputError, Origin
from jbirl.core.spellings import twins
from jbirl.core.wording import either, option
from jbirl.io.columns import LABELS, Columns, Rule, squeezed
from jbirl.mdp.states import PREVIOUS
from jbirl.mdp.tasks import GRID, POINTS


class Header(NamedTuple):
    headings: tuple[str, ...]
    places: dict[str, tuple[int, ...]]
    """Of each column that is read, or of the several that are joined into it."""
    nameless: list[int]
    """In an open-ended table these must be empty, since they would be read if they had a name."""
    ignored: list[str]
    unread: list[str]
    """Those ignored that are neither pandas' index nor ignored on request."""
    keys: dict[str, str]
    """The other columns of an open-ended table that are named as a log's subject, episode or step is, and which."""


class Schema(NamedTuple):
    """A kind of table. With `open_ended`, every other named column holds numbers and keeps its own name."""

    kind: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    open_ended: bool = False
    dispensable: tuple[str, ...] = ()
    """Those of `required` that the reader can sometimes do without."""
    all_labels: bool = False
    """Whether the other columns of an open-ended table are read as text."""
    texts: tuple[str, ...] = ()
    """Those of its names that are read as text, though they are not labels in every kind of table."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.required + self.optional

    def column(self, heading: str) -> str | None:
        key = squeezed(heading)
        return next((name for name in self.names if squeezed(name) == key), None)

    def holds_labels(self, name: str) -> bool:
        return self.all_labels or name in self.texts or (name in LABELS and name in self.names)

    def takes(self, rule: Rule) -> bool:
        """A feature called `time` stays one when a log's `time` is read as its `step`."""
        return not rule.headings or rule.name in self.names or (self.open_ended and not rule.is_standard)

    def score(self, headings: list[str], columns: Columns) -> int:
        """How much a row looks like the header. A title has one cell, so it loses a tie."""
        renamed = (rule.name for rule in columns.rules if rule.headings and rule.places(headings))
        return 2 * len({*map(self.column, headings), *renamed} & set(self.required)) + (sum(map(bool, headings)) > 1)

    def header(self, headings: list[str], columns: Columns, source: str) -> Header:
        places, unwanted = self._renamed(headings, columns, source)
        replaced, parts = set(places), {place for some in places.values() for place in some}
        moved = {some[0] for some in places.values() if len(some) == 1}
        nameless, ignored, unread = [], [], []
        for place, heading in enumerate(headings):
            name = self.column(heading)
            # A part of a join, such as a layout's `x`, keeps a meaning of its own.
            if place in moved or (place in parts and (name is None or name in replaced)):
                continue
            # pandas writes its index under no name, reads that back as `Unnamed: 0`, and resets it as `index`.
            index = name is None and (
                heading.startswith("Unnamed: 0") or (place == 0 and heading in ("", "index", "...1"))
            )
            unnamed = not heading or heading.startswith("Unnamed: ")
            if index or place in unwanted or (name or heading) in replaced:
                ignored.append(repr(heading) if heading else "1 (no name)")
            elif unnamed:
                nameless.append(place)
            elif name is None and not self.open_ended:
                ignored.append(repr(heading))
                unread.append(heading)
            elif places.setdefault(name or heading, (place,)) != (place,):
                advice = f". If a row is a whole trial, give its columns different names and {by_stages()}" * (
                    "episode" in self.names and name in ("state", "action")
                )
                raise InputError(f"{source}: there are two columns for {name or heading!r}{advice}")
        logged = {squeezed(rule.theirs): rule.name for rule in columns.rules if rule.name in ("subject", "episode")}
        logged |= {name: name for name in ("subject", "episode", "step")}
        keys = {name: logged[squeezed(name)] for name in places.keys() - replaced if squeezed(name) in logged}
        header = Header(tuple(headings), places, nameless, ignored, unread, keys)
        self.require(header, source)
        return header

    def require(self, header: Header, source: str) -> None:
        if missing := [name for name in self.required if name not in (*header.places, *self.dispensable)]:
            found = ", ".join(repr(heading[:40]) for heading in header.headings[:12]) or "no columns"
            reshape = "episode" in self.names and missing[0] == "state" and one_row_a_trial(header.headings)
            rename = f"has another name, pass {Rule(missing[0], ('THEIRS',))}"
            advice = f"{reshape}. If a row is one decision and the state {rename}" if reshape else f"If it {rename}"
            raise InputError(
                f"{source}: the column {missing[0]!r} is missing (the {self.kind} must have "
                f"{', '.join(self.required)}; found {found}). {advice}"
            )

    def _renamed(
        self, headings: Sequence[str], columns: Columns, source: str
    ) -> tuple[dict[str, tuple[int, ...]], set[int]]:
        """The places of the columns that are read under other names, and of those that are ignored on request."""
        columns.headings |= dict.fromkeys(headings)
        rules: dict[str, Rule] = {}
        own, unwanted = set(map(self.column, headings)), set[int]()
        columns.missed = {rule for rule in columns.rules if rule.headings and rule.name in set(self.names) - own}
        for rule in columns.rules:
            if not (found := rule.places(headings)):
                continue
            if not self.takes(rule):
                columns.idle.add(rule)
                continue
            columns.used.add(rule)
            if not rule.headings:
                unwanted.update(found)
            elif rule.is_ambiguous(headings):
                raise InputError(f"{source}: there are two columns for {rule}")
            elif len(found) > 1 and not self.holds_labels(rule.name):
                raise InputError(f"{source}: {rule} joins columns, which only labels such as a state can be")
            elif rule.name in own and all(self.column(headings[place]) in GRID + POINTS for place in found):
                # A layout that names its states says where they are drawn, not what they are called.
                continue
            elif rules.setdefault(rule.name, rule) != rule:
                raise InputError(f"{source}: {rules[rule.name]} and {rule} clash, since this file has both")
        if "state" in rules and "next_state" in self.names and "next_state" not in {*own, *rules}:
            after = Rule("next_state", tuple(f"next_{heading}" for heading in rules["state"].headings))
            if (found := after.places(headings)) and unwanted.isdisjoint(found):
                rules["next_state"] = after
                Origin(source).warn(f"read {after.theirs!r} as the next_state")
        return {name: rule.places(headings) for name, rule in rules.items()}, unwanted


def one_row_a_trial(headings: Sequence[str]) -> str | None:
    """Advice, if columns such as `choice1` and `choice2`, or `path`, show that a row holds several decisions."""
    stems = [re.sub(r"\d+|first|second", "", squeezed(heading)) for heading in headings if heading]
    groups = (group for group in twins(stems) if stems[group[0]] != "unnamed:")
    named = [heading for heading in headings if heading]
    if numbered := next(groups, None):
        first, second = (named[place] for place in numbered[:2])
        return f"The columns {first!r} and {second!r} suggest one row a trial; if so, {by_stages()}"
    if paths := [heading for heading in named if squeezed(heading) in ("path", "route", "trajectory", "sequence")]:
        return f"If each {paths[0]!r} lists a whole trial, pass {option('path', paths[0])}"
    return None


def by_stages() -> str:
    return f"name each decision's with {either('stages=', '--stage NAME=THEIRS,...')}"


TRANSITIONS = Schema("transitions", ("state", "next_state"), ("task", "action", "probability", "moves_seen"))
DEMONSTRATIONS = Schema(
    "demonstrations",
    ("state", "action"),
    ("subject", "task", "episode", "step", "next_state", "count"),
    dispensable=("action",),
)
SEGMENTS = Schema("segments", ("episode", "state"), ("subject", "task", "step", "action", "next_state"))
PREFERENCES = Schema("preferences", ("better", "worse"), ("subject", "task", "tie", "count"))
SUBJECTS = Schema("subjects", ("subject",), open_ended=True, all_labels=True)
FEATURES = Schema("features", ("state",), ("task", "action", "next_state", *PREVIOUS), open_ended=True, texts=PREVIOUS)
REWARDS = Schema("rewards", ("state", "reward"), ("task", "action", "next_state", *PREVIOUS), texts=PREVIOUS)
LAYOUT = Schema("layout", ("state",), ("task", *GRID, *POINTS))
POLICY = Schema("policy", ("state", "action", "probability"), ("step", *PREVIOUS), texts=PREVIOUS)
