"""What a file holds, by its suffix: text, perhaps compressed, the sheets of a workbook, or Parquet."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import io
import os
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from jbirl import limits
from jbirl.errors import InputError

COMPRESSIONS: dict[str, Any] = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
WORKBOOKS, PARQUET = {".xlsx", ".xlsm"}, {".parquet", ".pq"}
OTHER_WORKBOOKS = {".xls", ".xlsb", ".ods", ".numbers"}
HEADER_WITHIN = 100


class Sheet(NamedTuple):
    name: str
    text: bytes
    """As CSV."""
    dates: dict[int, tuple[int, str]]
    """For each column that holds dates or times, the number of the last such row and its text."""


def suffix(name: str) -> str:
    return Path(name).suffix.lower()


def text_bytes(name: str, most_rows: int) -> bytes:
    """Stops at once when the file has too many lines, or unpacks to too much."""
    if suffix(name) in OTHER_WORKBOOKS:
        raise InputError(f"{name}: this is a spreadsheet's own format; save the sheet as CSV or .xlsx")
    method = COMPRESSIONS.get(suffix(name))
    content, lines = io.BytesIO(), 0
    with (
        _opened(name, f"{method or 'text'} file") as file,
        get_handle(file, "rb", compression=method, is_text=False) as unpacked,
    ):
        while piece := unpacked.handle.read(1 << 20):
            lines += piece.count(b"\n")
            if lines > most_rows + HEADER_WITHIN:
                raise InputError(f"{name}: there are more rows than the limit of {most_rows:,}")
            content.write(piece)
            if method is not None:
                _require_modest(name, content.tell())
    if not content.tell():
        raise InputError(f"{name}: the file is empty")
    return content.getvalue()


def sheets(name: str, most_rows: int) -> list[Sheet]:
    """Those that hold anything."""
    _library(name, "openpyxl", "excel")
    # openpyxl warns of styles and extensions that it does not know, which no cell's value depends on.
    with _opened(name, ".xlsx workbook") as file, warnings.catch_warnings(action="ignore"):
        size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        limits.require_within(size, limits.MAX_WORKBOOK_BYTES, "bytes, once unpacked,", name)
        book = pd.ExcelFile(file, engine="openpyxl")
        for sheet in book.book.worksheets:
            if not sheet.max_row:
                sheet.calculate_dimension(force=True)
            if sheet.max_row > most_rows + HEADER_WITHIN:
                raise InputError(f"{name}: there are more rows than the limit of {most_rows:,}")
        cells = sum(sheet.max_row * sheet.max_column for sheet in book.book.worksheets)
        limits.require_within(cells, limits.MAX_WORKBOOK_CELLS, "cells, up to each sheet's last one in use,", name)
        frames = pd.read_excel(book, sheet_name=None, header=None, dtype=object, na_filter=False)
    return [_sheet(title, frame) for title, frame in frames.items() if frame.size]


def parquet_frame(name: str, most_rows: int, *, true_categories: bool) -> pd.DataFrame:
    """Unless only those saved as such may be categories, all columns of text are, which holds each text once."""
    parquet = _library(name, "pyarrow.parquet", "parquet")
    with _opened(name, "Parquet file") as file:
        facts = parquet.read_metadata(file)
        limits.require_within(facts.num_rows, most_rows, "rows", name)
        limits.require_within(facts.num_rows * facts.num_columns, limits.MAX_PARQUET_CELLS, "cells", name)
        _require_modest(name, sum(facts.row_group(group).total_byte_size for group in range(facts.num_row_groups)))
        compact = None if true_categories else facts.schema.names
        # Integers beside an empty cell stay integers.
        frame = pd.read_parquet(file, "pyarrow", dtype_backend="numpy_nullable", read_dictionary=compact)
    # pyarrow restores only categories of text.
    saved = (facts.schema.to_arrow_schema().pandas_metadata or {}).get("columns", ())
    lost = {column["name"] for column in saved if column["pandas_type"] == "categorical"}.intersection(frame)
    return frame.astype(dict.fromkeys(lost, "category"))


def _sheet(title: str, frame: pd.DataFrame) -> Sheet:
    dates = {}
    for place in frame:
        for row in np.flatnonzero(
            [isinstance(cell, datetime.date | datetime.time | datetime.timedelta) for cell in frame[place]]
        ):
            dates[place] = int(row) + 1, str(frame[place][row])
    # pandas reads a formula's error as NaN, and it must not pass for an empty cell.
    return Sheet(title, frame.to_csv(index=False, header=False, na_rep="#ERROR!", lineterminator="\n").encode(), dates)


def _require_modest(name: str, unpacked: int) -> None:
    most = min(max(limits.UNPACKED_BYTES, limits.MAX_UNPACKING * os.path.getsize(name)), limits.MAX_UNPACKED_BYTES)
    if unpacked > most:
        raise InputError(f"{name}: it unpacks to more than the limit of {most:,} bytes; save it as plain CSV")


def _library(name: str, module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(
            f"{name}: reading this needs {package}, from the extra jbirl[{extra}]. Run `pip install {package}`, "
            "or save the table as CSV"
        ) from None


@contextlib.contextmanager
def _opened(name: str, kind: str) -> Iterator[IO[bytes]]:
    """Opened here, since pandas would fetch a name that looks like an address."""
    if os.path.isdir(name):
        raise InputError(f"{name}: this is a folder, not a file")
    try:
        with open(name, "rb") as file:
            yield file
    except (InputError, MemoryError):
        raise
    # Each library has errors of its own for a damaged file.
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{name}: cannot be read: {error.strerror}") from None
        raise InputError(f"{name}: not a readable {kind} ({error})") from None
