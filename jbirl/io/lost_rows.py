"""Guards against the two ways in which a row can vanish: as a title, and inside stray quotation marks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

import pandas as pd

from jbirl.core.errors import InputError, Origin
from jbirl.io import cells
from jbirl.io.delimited import DelimitedFile
from jbirl.io.workbooks import Sheet
from jbirl.mdp.mdp import MDP
from jbirl.mdp.tasks import Tasks

DataTest = Callable[[list[str]], bool]


def label_test(mdp: MDP | Tasks | None) -> Callable[[str, str], bool]:
    """Whether a cell of the column `name` is one of the world's labels."""

    @functools.cache
    def known(name: str) -> set[str]:
        labels = () if mdp is None else mdp.action_names if name == "action" else mdp.states
        return set(map(cells.plain_spelling, labels))

    return lambda name, cell: cells.plain_spelling(cells.unescape(cell.strip('"'))) in known(name)


def data_test(
    places: dict[str, tuple[int, ...]], holds_labels: Callable[[str], bool], mdp: MDP | Tasks | None
) -> DataTest:
    """Whether a line's cells may be a row and not prose: they name the world's labels, or hold numbers."""
    is_label = label_test(mdp)

    def is_data(line: list[str]) -> bool:
        filled = {place for place, cell in enumerate(line) if cell}
        row = {name: cells.joined(line[at] for at in some) for name, some in places.items() if filled.issuperset(some)}
        if "state" not in places:
            return len(row) == len(places) > 1
        if "state" not in row or len(row) < 2:
            return False
        labels = (name for name in ("state", "action", "next_state") if name in row)
        return (
            any(is_label(name, row[name]) for name in labels)
            or any(not holds_labels(name) and cells.is_number(row[name].strip('"')) for name in row)
            # Transitions and a log alone bring the labels, so any line that names a move counts.
            or (
                mdp is None
                and {"action", "next_state"} & places.keys() <= row.keys()
                and ("next_state" in row or len(row) == len(places))
                and len(line) >= len(places)
            )
        )

    return is_data


def check_titles(file: DelimitedFile | Sheet, is_data: DataTest) -> None:
    titles = {number: line for number, line in enumerate(file.above, 1) if any(line)}
    for number, line in titles.items():
        if is_data(line) and not line[0].startswith("# "):
            raise InputError(
                f"{file.name}, row {number}: this looks like data, but the header is below it, in row "
                f"{file.header_row}; move the header to the top"
            )
    if titles:
        Origin(file.name).warn(f"skipped the title above the header in row {file.header_row}")


def without_swallowed_rows(
    file: DelimitedFile, blocks: Iterable[pd.DataFrame], lines: int, is_data: DataTest
) -> Iterator[pd.DataFrame]:
    """The blocks, and then a refusal if two stray quotation marks made one cell of the rows between them."""
    for block in blocks:
        lines -= len(block)
        yield block
    for row, spanned in file.rows_of_several_lines() if lines else ():
        if sum(map(is_data, spanned)) > 1:
            raise InputError(
                f"{file.name}, row {row}: a quotation mark here makes one cell of {len(spanned)} lines that look like "
                "rows; remove it, and write out any ditto marks"
            )
