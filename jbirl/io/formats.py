"""What a file holds, by its suffix: text, perhaps compressed, or Parquet."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pandas as pd
from pandas.io.common import get_handle

from jbirl.core import limits
from jbirl.core.errors import InputError

COMPRESSIONS: dict[str, Any] = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
WORKBOOKS, PARQUET = {".xlsx", ".xlsm"}, {".parquet", ".pq"}
OTHER_WORKBOOKS = {".xls", ".xlsb", ".ods", ".numbers"}
HEADER_WITHIN = 100


def suffix(name: str) -> str:
    return Path(name).suffix.lower()


def text_bytes(name: str, most_rows: int) -> bytes:
    """Stops at once when the file has too many lines, or unpacks to too much."""
    if suffix(name) in OTHER_WORKBOOKS:
        raise InputError(f"{name}: this is a spreadsheet's own format; save the sheet as CSV or .xlsx")
    method = COMPRESSIONS.get(suffix(name))
    content, lines = io.BytesIO(), 0
    with (
        opened(name, f"{method or 'text'} file") as file,
        _unpacked(name, file, method) as unpacked,
    ):
        while piece := unpacked.read(1 << 20):
            lines += piece.count(b"\n")
            if lines > most_rows + HEADER_WITHIN:
                raise InputError(f"{name}: there are more rows than the limit of {most_rows:,}")
            content.write(piece)
            if method is not None:
                _require_modest(name, os.path.getsize(name), content.tell())
    if not content.tell():
        raise InputError(f"{name}: the file is empty")
    return content.getvalue()


@contextlib.contextmanager
def _unpacked(name: str, file: IO[bytes], method: Any) -> Iterator[IO[bytes]]:
    if method != "zip":
        with get_handle(file, "rb", compression=method, is_text=False) as handles:
            yield handles.handle
        return
    with zipfile.ZipFile(file) as archive:
        members = [one for one in archive.namelist() if not (one.endswith("/") or _is_hidden(one))]
        if len(members) != 1:
            found = ", ".join(map(repr, members[:6])) or "nothing"
            raise InputError(f"{name}: a zip must hold one table, and this one holds {found}")
        with archive.open(members[0]) as member:
            yield member


def _is_hidden(path: str) -> bool:
    """What an operating system or a program leaves beside the data."""
    return any(part.startswith((".", "__MACOSX")) or part in ("Thumbs.db", "desktop.ini") for part in Path(path).parts)


def parquet_parts(name: str) -> list[str]:
    """The file itself, or those of a folder in the order of their numbers. None if it is not Parquet."""
    if not os.path.isdir(name):
        return [name] if suffix(name) in PARQUET else []
    if os.path.isdir(os.path.join(name, "_delta_log")):
        raise InputError(f"{name}: a Delta table keeps old rows too; export it as one Parquet file")
    parts = []
    for folder, inner, files in os.walk(name):
        inner[:] = [one for one in inner if "=" in one or not one.startswith(("_", "."))]
        parts += [os.path.join(folder, one) for one in files if not (one.startswith("_") or _is_hidden(one))]
    named = [part for part in parts if suffix(part) in PARQUET]
    parts = named or (parts if suffix(name) in PARQUET else [])
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda number: number[0].zfill(20), part))


def parquet_frame(name: str, parts: list[str], most_rows: int, *, true_categories: bool) -> pd.DataFrame:
    """Unless only those saved as such may be categories, all columns of text are, which holds each text once."""
    parquet, frames = library(name, "pyarrow.parquet", "parquet"), list[pd.DataFrame]()
    packed = n_rows = n_cells = n_bytes = 0
    for part in parts:
        with opened(part, "Parquet file") as file:
            facts = parquet.read_metadata(file)
            n_rows, n_cells = n_rows + facts.num_rows, n_cells + facts.num_rows * facts.num_columns
            n_bytes += sum(facts.row_group(group).total_byte_size for group in range(facts.num_row_groups))
            limits.require_within(n_rows, most_rows, "rows", name)
            limits.require_within(n_cells, limits.MAX_PARQUET_CELLS, "cells", name)
            _require_modest(name, packed := packed + os.path.getsize(part), n_bytes)
            compact = None if true_categories else facts.schema.names
            # Integers beside an empty cell stay integers.
            frame = pd.read_parquet(file, "pyarrow", dtype_backend="numpy_nullable", read_dictionary=compact)
        frames.append(frame.assign(**_partition(os.path.relpath(part, name))))
        if set(frames[-1]) != set(frames[0]):
            raise InputError(f"{name}: {parts[0]} and {part} have different columns, so they are not one table")
    frame = pd.concat(frames) if len(frames) > 1 else frames[0]
    # pyarrow restores only categories of text.
    saved = (facts.schema.to_arrow_schema().pandas_metadata or {}).get("columns", ())
    lost = {column["name"] for column in saved if column["pandas_type"] == "categorical"}.intersection(frame)
    return frame.astype(dict.fromkeys(lost, "category"))


def _partition(path: str) -> dict[str, str | None]:
    """The cells that folders such as `subject=01` stand for. They stay text, where pyarrow would make 1 of that."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in Path(path).parent.parts if "=" in folder)
    return {column: None if cell == "__HIVE_DEFAULT_PARTITION__" else cell for column, cell in pairs}


def _require_modest(name: str, packed: int, unpacked: int) -> None:
    most = min(max(limits.UNPACKED_BYTES, limits.MAX_UNPACKING * packed), limits.MAX_UNPACKED_BYTES)
    if unpacked > most:
        raise InputError(f"{name}: it unpacks to more than the limit of {most:,} bytes; save it as plain CSV")


def library(name: str, module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(
            f"{name}: reading this needs {package}, from the extra jbirl[{extra}]. Run `pip install {package}`, "
            "or save the table as CSV"
        ) from None


@contextlib.contextmanager
def opened(name: str, kind: str) -> Iterator[IO[bytes]]:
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
