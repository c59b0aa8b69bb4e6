"""The sheets of an .xlsx workbook, whose cells keep their types."""

from __future__ import annotations

import datetime
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import pandas as pd

from jbirl.core import limits
from jbirl.core.errors import InputError, Origin
from jbirl.core.labels import as_label
from jbirl.core.spellings import trimmed
from jbirl.io import cells, formats
from jbirl.io.columns import Columns, squeezed
from jbirl.io.schema import Header, Schema

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_FORMULA = re.compile(rb"<(?:\w+:)?f[\s>/]")
_NEVER_CALCULATED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


class Sheet(NamedTuple):
    """It is read as a `DelimitedFile` is."""

    name: str
    title: str
    above: list[list[str]]
    header: list[str]
    body: pd.DataFrame

    @property
    def header_row(self) -> int:
        return len(self.above) + 1

    def rows(self) -> range:
        return range(self.header_row + 1, self.header_row + 1 + len(self.body))

    def blocks(self, wanted: Collection[int]) -> Iterator[pd.DataFrame]:
        yield self.body

    def note_dates(self, header: Header, schema: Schema) -> None:
        for column in filter(schema.holds_labels, header.places):
            for place in header.places[column]:
                for index, cell in enumerate(self.body[place]):
                    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
                        Origin(self.name, self.rows()).warn(
                            f"the {column} is a date or a time, and is read as the label {str(cell)!r}. If the "
                            "spreadsheet made it of a label such as 1-2 or 3:4, format the column as text and enter "
                            "it again",
                            index,
                        )
                        break


def one_sheet(name: str, most_rows: int, schema: Schema, columns: Columns) -> Sheet:
    """The sheet with the columns of this kind of table, or among several the one named after it."""
    sheets = _sheets(name, most_rows, lambda row: schema.score(row, columns))
    if not sheets:
        raise InputError(f"{name}: the workbook is empty, or has no header in its first {formats.HEADER_WITHIN} rows")
    found = [schema.score(sheet.header, columns) // 2 for sheet in sheets]
    needed = len(schema.required) - len(schema.dispensable)
    fitting = [sheet for sheet, count in zip(sheets, found, strict=True) if count >= needed]
    titles = {schema.kind, "demos" if schema.kind == "demonstrations" else None}
    fitting = [sheet for sheet in fitting if squeezed(sheet.title) in titles] or fitting
    if len(fitting) > 1:
        raise InputError(
            f"{name}: the sheets {', '.join(repr(sheet.title) for sheet in fitting)} could each be the {schema.kind}; "
            f"put all their rows on one sheet, or name the right one {schema.kind!r}"
        )
    best = fitting[0] if fitting else sheets[found.index(max(found))]
    if others := ", ".join(repr(sheet.title) for sheet in sheets if sheet is not best):
        Origin(name).warn(f"read the {schema.kind} from the sheet {best.title!r}, and ignored {others}")
    return best


def _sheets(name: str, most_rows: int, score: Callable[[list[str]], int]) -> list[Sheet]:
    """Those that hold anything."""
    openpyxl, sheets = formats.library(name, "openpyxl", "excel"), []
    # openpyxl warns of styles and extensions that it does not know, which no cell's value depends on.
    with formats.opened(name, ".xlsx workbook") as file, warnings.catch_warnings(action="ignore"):
        archive = zipfile.ZipFile(file)
        size = sum(member.file_size for member in archive.infolist())
        limits.require_within(size, limits.MAX_WORKBOOK_BYTES, "bytes, once unpacked,", name)
        books = (part for part in archive.namelist() if part.endswith("workbook.xml"))
        is_stale = any(_NEVER_CALCULATED.search(archive.read(part)) for part in books)
        stored, typed = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))
        room = limits.MAX_WORKBOOK_CELLS
        for sheet, formulas in zip(stored.worksheets, typed.worksheets, strict=True):
            # Read row by row, openpyxl passes over merged ranges.
            xml = archive.read(sheet._worksheet_path)
            merged = [openpyxl.utils.range_boundaries(found.decode()) for found in _MERGED.findall(xml)]
            rows = _values(name, sheet, formulas if _FORMULA.search(xml) else None, is_stale, most_rows, room)
            room -= len(rows) * max(map(len, rows), default=0)
            sheets += _headed(name, sheet.title, rows, merged, score)
    return sheets


def _values(name: str, sheet: Any, formulas: Any, is_stale: bool, most_rows: int, room: int) -> list[list[Any]]:
    """Up to the last row that holds anything, whatever size the sheet claims."""

    def rows_of(sheet: Any) -> Iterator[Any]:
        sheet.reset_dimensions()
        return sheet.iter_rows()

    rows: list[list[Any]] = []
    written, width = formulas and rows_of(formulas), 0
    for number, stored in enumerate(rows_of(sheet), 1):
        row = [cells.ERROR if cell.data_type == "e" else cell.value for cell in stored]
        for place, cell in enumerate(next(written) if written else ()):
            # A program that cannot calculate stores no value, or else 0 and a request to calculate on opening.
            is_lacking = row[place] is None and stored[place].data_type != "str"
            if cell.data_type == "f" and (is_lacking or (is_stale and row[place] == 0)):
                row[place] = cells.NOT_CALCULATED
        while row and row[-1] is None:
            row.pop()
        if row:
            width = max(width, len(row))
            used = limits.MAX_WORKBOOK_CELLS - room + number * width
            limits.require_within(used, limits.MAX_WORKBOOK_CELLS, "cells, up to each sheet's last one in use,", name)
            if number > most_rows + formats.HEADER_WITHIN:
                raise InputError(f"{name}: there are more rows than the limit of {most_rows:,}")
            rows += [*([] for _ in range(number - 1 - len(rows))), row]
    return rows


def _headed(
    name: str, title: str, rows: list[list[Any]], merged: list[Any], score: Callable[[list[str]], int]
) -> list[Sheet]:
    """None if the top rows are blank. Otherwise the header is the first of them with the highest `score`."""
    grid = pd.DataFrame(rows, dtype=object).to_numpy(copy=True)
    top = [
        ["" if pd.isna(cell) else cells.unescape(trimmed(as_label(cell))) for cell in row]
        for row in grid[: formats.HEADER_WITHIN]
    ]
    if not (filled := [at for at, row in enumerate(top) if any(row)]):
        return []
    at = max(filled, key=lambda at: score(top[at]))
    for left, first, right, last in merged:
        if at + 1 < first <= len(grid) and left <= grid.shape[1] and not pd.isna(value := grid[first - 1, left - 1]):
            grid[first - 1 : last, left - 1] = value
            grid[first - 1 : last, left:right] = cells.MERGED_ACROSS
    return [Sheet(name, title, top[:at], top[at], pd.DataFrame(grid[at + 1 :], dtype=object))]
