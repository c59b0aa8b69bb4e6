"""A delimited text file as its header and blocks of unconverted cells."""

from __future__ import annotations

import codecs
import csv
import dataclasses
import io
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import webencodings

from jbirl.core.errors import InputError, Origin, RowError
from jbirl.core.spellings import trimmed
from jbirl.io.cells import unescape
from jbirl.io.columns import USUAL_ENCODINGS, encoding_option
from jbirl.io.formats import HEADER_WITHIN

DELIMITERS = ",;\t|"
BLOCK_CELLS = 500_000


class SurplusCells(InputError):
    """Some row is longer than the header. `DelimitedFile.without_long_rows` finds them all."""


@dataclass(frozen=True)
class DelimitedFile:
    name: str
    data: bytes
    """UTF-8, with every line ended by a line feed."""
    delimiter: str
    header: list[str]
    header_row: int
    body_start: int

    @staticmethod
    def of(name: str, data: bytes, score: Callable[[list[str]], int]) -> DelimitedFile:
        """The header is the first of the top rows with the highest `score`, under any of the delimiters."""
        top = io.BytesIO(data)
        lines = [top.readline().decode() for _ in range(HEADER_WITHIN)]
        candidates = []
        for delimiter in DELIMITERS:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            # A wrong delimiter can make a cell too long for `csv`. Real faults are met again in `blocks`.
            try:
                for row, cells in enumerate(reader, 1):
                    if any(header := [unescape(trimmed(cell)) for cell in cells]):
                        candidates.append((header, delimiter, row, reader.line_num))
            except csv.Error:
                continue
        if not candidates:
            raise InputError(f"{name}: the file is empty, or has no header in its first {HEADER_WITHIN} rows")
        header, delimiter, row, line = max(candidates, key=lambda found: (score(found[0]), -found[2]))
        start = len("".join(lines[:line]).encode())
        return DelimitedFile(name, _padded(data, start, delimiter, len(header)), delimiter, header, row, start)

    @property
    def above(self) -> list[list[str]]:
        """The cells of each line above the header."""
        lines = (
            self.data[: self.body_start]
            .decode()
            .removesuffix("\n")
            .split("\n")[: -1 - "".join(self.header).count("\n")]
        )
        return [[cell.strip() for cell in next(self._reader([line]))] for line in lines]

    def rows_of_several_lines(self) -> Iterator[tuple[int, list[list[str]]]]:
        """The number of each row in which quotation marks span a line break, and its lines' cells without them."""
        for row, (_, lines) in enumerate(self.records(), self.header_row + 1):
            if len(lines) > 1:
                yield row, [[cell.strip() for cell in line.split(self.delimiter)] for line in lines]

    def without(self, indices: Collection[int]) -> DelimitedFile:
        """The file with these rows under the header left blank."""
        blank = [self.delimiter * len(self.header)]
        body = (line for at, (_, lines) in enumerate(self.records()) for line in (blank if at in indices else lines))
        return dataclasses.replace(self, data=self.data[: self.body_start] + "\n".join(body).encode())

    def without_long_rows(self) -> tuple[DelimitedFile, RowError | None]:
        """The file with the rows that have more cells than the header left blank, and their fault."""
        width = len(self.header)
        faulty = [any(map(str.strip, cells[width:])) for cells, _ in self.records()]
        cause = (
            f"there are more cells than the header's {width}; "
            f"put quotation marks around a cell that holds {self.delimiter!r}"
        )
        rest = self.without(set(np.flatnonzero(faulty).tolist()))
        return rest, Origin(self.name, self.rows()).fault(np.array(faulty), cause)

    def records(self) -> Iterator[tuple[list[str], list[str]]]:
        """The cells and the lines of each row under the header."""
        lines = self.data[self.body_start :].decode().split("\n")
        reader, first, count = self._reader(lines), 0, 0
        try:
            for cells in reader:
                yield cells, lines[first : reader.line_num]
                first, count = reader.line_num, count + 1
        except csv.Error:
            raise self._error("a quotation mark opens here and is not closed in time", count) from None

    def rows(self) -> range:
        """The numbers of the rows under the header, and a few more if cells hold line breaks."""
        lines = self.data.count(b"\n", self.body_start) + (not self.data.endswith(b"\n"))
        return range(self.header_row + 1, self.header_row + 1 + lines)

    def blocks(self, wanted: Collection[int]) -> Iterator[pd.DataFrame]:
        """The rows under the header, empty ones too, with the `wanted` columns as text."""
        body = io.BytesIO(self.data)
        body.seek(self.body_start)
        # Spare columns catch surplus cells, which pandas would drop or take for an index.
        width = max(len(self.header), body.readline().count(self.delimiter.encode()) + 1) + 1
        spare = range(len(self.header), width)
        body.seek(self.body_start)
        try:
            for block in pd.read_csv(
                body,
                sep=self.delimiter,
                names=range(width),
                index_col=False,
                # Not "category", under which pandas 3.1 reads `007` as 7. One byte is cheapest for the rest.
                dtype={at: object if at in wanted or at in spare else "S1" for at in range(width)},
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                chunksize=BLOCK_CELLS // width + 1,
            ):
                for at in spare:
                    if filled := [text for text in block[at].unique() if text.strip()]:
                        raise self._too_many_cells(block.index[np.argmax(block[at].isin(filled))])
                yield block
        except pd.errors.ParserError as error:
            if line := re.search(r"fields in line (\d+)", str(error)):
                raise self._too_many_cells(int(line[1]) - 1) from None
            if line := re.search(r"inside string starting at row (\d+)", str(error)):
                raise self._error("a quotation mark opens here and is never closed", int(line[1])) from None
            raise InputError(f"{self.name}: not a readable table ({str(error).strip()})") from None

    def _reader(self, lines: list[str]) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)

    def _too_many_cells(self, index: int) -> InputError:
        return SurplusCells(*self._error(f"there are more cells than the header's {len(self.header)}", index).args)

    def _error(self, cause: str, index: int) -> InputError:
        return Origin(self.name, self.rows()).error(cause, index)


def _padded(data: bytes, start: int, delimiter: str, width: int) -> bytes:
    """Empty rows get their cells, since pandas can overrun its buffer when it pads many itself."""
    blank = rb"\n(?=\n)"
    if not re.compile(blank).search(data, start - 1):
        return data
    quoted = rb'|(?<=[\n%b]) *"[^"]*(?:""[^"]*)*"' % delimiter.encode() if b'"' in data else b""
    row = b"\n" + delimiter.encode() * width
    return data[: start - 1] + re.sub(blank + quoted, lambda at: row if at[0] == b"\n" else at[0], data[start - 1 :])


def as_utf8(name: str, content: bytes, encoding: str) -> bytes:
    advice = f"name its encoding with {encoding_option('NAME')}, or save it as CSV UTF-8"
    try:
        text, _ = webencodings.decode(content, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
    except UnicodeError as error:
        line = (
            f", line {len(error.object[: error.start + 1].splitlines())}"
            if isinstance(error, UnicodeDecodeError)
            else ""
        )
        raise InputError(f"{name}{line}: the text is not {encoding}; {advice}. {USUAL_ENCODINGS}") from None
    if "\0" in text:
        raise InputError(f"{name}: not a text file in {encoding}; {advice}")
    # `cat` leaves each file's byte-order mark at the start of a line.
    return text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\n" + codecs.BOM_UTF8, b"\n")
