"""Tables with a whole episode in each row, as a trial's stages or a trip's path, made into one row a decision."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Int

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.sparse import spans
from jbirl.core.spellings import NO_VALUE, trimmed
from jbirl.core.wording import either
from jbirl.io.schema import DEMONSTRATIONS
from jbirl.io.tables import EMPTY, LabelColumn, OnFault, Table

Stage: TypeAlias = str | Mapping[str, str]
MOVE = ("state", "action", "next_state")
# As Python, JSON and Parquet write a list.
_LIST = re.compile(r"\[([^\[\]]*)\]|\(([^()]*)\)")


def parsed_stage(stage: Stage) -> dict[str, str]:
    """From `state=planet,action=choice2`, the column that holds each."""
    place = either(f"the stage {stage!r}", f"--stage {stage}")
    pairs = [part.partition("=")[::2] for part in stage.split(",")] if isinstance(stage, str) else stage.items()
    parts = {DEMONSTRATIONS.column(name) or name.strip(): theirs.strip() for name, theirs in pairs}
    if not all((*parts, *parts.values())) or len(parts) < len(pairs):
        raise InputError(f"{place}: expected NAME=THEIRS for each name once, such as state=planet,action=choice2")
    if whole := [name for name in parts if name in DEMONSTRATIONS.names and name not in MOVE]:
        raise InputError(f"{place}: a stage has no {whole[0]} of its own, since that belongs to the whole trial")
    if not {"state", "action"} & parts.keys():
        raise InputError(f"{place}: a stage must name its action, or its state")
    return parts


def in_stages(trials: Table, stages: Sequence[Mapping[str, str]], outcomes: Iterable[str]) -> Table:
    """A stage that names no state is at `stage1`, `stage2`..., and one that names no outcome paid 0."""
    size, count = len(trials.rows), len(stages)
    limits.require_within(size * count, limits.MAX_DECISIONS, "decisions", trials.name)

    def part(number: int, name: str) -> LabelColumn:
        if name in stages[number]:
            return trials.labels.get(stages[number][name]) or LabelColumn([], np.full(size, EMPTY))
        text = f"stage{number + 1}" if name == "state" else "0" if name in outcomes else None
        return LabelColumn([], np.full(size, EMPTY)) if text is None else LabelColumn([text], np.zeros(size, int))

    names = dict.fromkeys(("state", "action", *itertools.chain(*stages)))
    labels = {name: _in_turn([part(number, name) for number in range(count)]) for name in names}
    return _long(trials, np.arange(size).repeat(count), labels, {"step": np.tile(np.arange(count, dtype=float), size)})


def along_paths(trips: Table, name: str, separator: str, on_fault: OnFault) -> Table:
    """A row for each move. A path of one state is a bare state."""
    paths, codes = trips.labels[name], dict[str, int]()
    lists = [_states_in(text, separator) for text in paths.texts]
    visits = np.array([codes.setdefault(state, len(codes)) for state in itertools.chain(*lists)] + [EMPTY], np.int32)
    sizes = np.array([*map(len, lists), 0])
    on_fault(trips.origin.fault(sizes[paths.codes] == 0, f"the {name} is missing"))
    has_gap = paths.where("" in states for states in lists)
    on_fault(trips.origin.fault(has_gap, f"a state of the {name} is missing between its separators"))
    if len(lists) and sizes.max() == 1:
        flag = either("path_separator=", "--path-separator")
        raise trips.origin.error(
            f"no {name} has two states with {separator!r} between them; if others part those of "
            f"{paths.texts[0][:40]!r}, pass {flag}"
        )
    first, size = (np.cumsum(sizes) - sizes)[paths.codes], np.where(has_gap, 0, sizes[paths.codes])
    moves = size - (size > 1)
    limits.require_within(int(moves.sum()), limits.MAX_DECISIONS, "decisions", trips.name)
    trip, visit = spans(first, first + moves)
    reached = np.where(size[trip] > 1, visits[visit + 1], EMPTY)
    texts = list(codes)
    is_used = np.isin(np.arange(len(texts)), np.append(visits[visit], reached))
    # Both columns list every state, in the order of the paths.
    numbers, texts = np.append(np.cumsum(is_used) - 1, EMPTY), list(itertools.compress(texts, is_used))
    labels = {"state": LabelColumn(texts, numbers[visits[visit]]), "next_state": LabelColumn(texts, numbers[reached])}
    steps = {} if "count" in trips else {"step": (visit - first[trip]).astype(float)}
    return _long(trips, trip, labels, steps)


def _states_in(path: str, separator: str) -> list[str]:
    if path in NO_VALUE:
        return []
    as_list = _LIST.fullmatch(path)
    text = as_list[1] or as_list[2] or "" if as_list and separator.strip() in as_list[0] else path
    states = map(trimmed, text.split() if separator == " " else text.split(separator))
    return [state.strip("'\"") if as_list else state for state in states]


def _in_turn(parts: Sequence[LabelColumn]) -> LabelColumn:
    """One column with the first row of each part, then the second of each, and so on."""
    texts = dict[str, int]()
    codes = [part.recode([texts.setdefault(text, len(texts)) for text in part.texts]) for part in parts]
    return LabelColumn(list(texts), np.stack(codes, axis=1).ravel())


def _long(
    wide: Table, source: Int[np.ndarray, " rows"], labels: dict[str, LabelColumn], numbers: dict[str, np.ndarray]
) -> Table:
    """With these columns beside those of the `source` row, which is an episode whatever its label."""
    shared = {"episode": LabelColumn(list(map(str, wide.rows)), np.arange(len(wide.rows)))}
    shared |= {name: column for name, column in wide.labels.items() if name not in MOVE and name != "step"}
    return dataclasses.replace(
        wide,
        rows=wide.rows[source],
        labels={name: LabelColumn(texts, codes[source]) for name, (texts, codes) in shared.items()} | labels,
        numbers={name: values[source] for name, values in wide.numbers.items()} | numbers,
        apart=source,
    )
