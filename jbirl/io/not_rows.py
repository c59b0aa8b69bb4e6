"""Lines under the header that are not data: the header again, comments, and what TNTP adds to a network."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from jbirl.core.errors import Origin
from jbirl.core.labels import as_label, counted
from jbirl.core.spellings import NO_VALUE, trimmed
from jbirl.io import cells
from jbirl.io.columns import squeezed
from jbirl.io.delimited import DelimitedFile
from jbirl.io.lost_rows import DataTest
from jbirl.io.schema import Header, Schema
from jbirl.io.tables import OnFault

_COMMENT = re.compile(rb"\n *(#|~|%|//)")


class RepeatedHeaders:
    """As `cat` leaves them, each perhaps under a title like the first one's."""

    def __init__(
        self,
        blocks: Callable[[], Iterator[pd.DataFrame]],
        header: Header,
        schema: Schema,
        origin: Origin,
        titles: Sequence[list[str]] = (),
        is_data: DataTest = lambda line: False,
    ) -> None:
        """`titles` are all the lines above the header."""
        self.read, self.origin, self.titles, self.is_data = blocks, origin, titles, is_data
        self.names = {
            place: {squeezed(header.headings[place]), squeezed(name)}
            for name, places in header.places.items()
            for place in places
        }
        texts = {*header.headings, *header.places, *(name.replace("_", " ") for name in header.places)} - {""}
        self.words = list({spell(text) for text in texts for spell in (str, str.lower, str.upper, str.title)})
        key = next(header.places[name] for name in (*schema.required, *header.places) if name in header.places)
        self.keys = [word for word in self.words if any(squeezed(word) in self.names[place] for place in key)]
        self.key_is_renamed = not schema.column(header.headings[key[0]])
        self.has_numbers = not all(map(schema.holds_labels, header.places))
        self.rows: list[int] = []

    def blanked(self) -> Iterator[pd.DataFrame]:
        """The blocks, with those rows empty."""
        previous, done = None, 0
        for block in self.read():
            if previous is not None:
                # Its last rows may be the title of a header in this block.
                ready = max(len(previous) - len(self.titles), 0)
                if ready:
                    yield previous.iloc[:ready]
                done += ready
                block = pd.concat([previous.iloc[ready:], block]) if self.titles else block
            if found := [at for at in self._suspects(block) if self._is_header(block, at, done)]:
                self.rows += [done + at for at in found]
                titles = [above for at in found for above in self._title_rows(block, at)]
                block = block.astype(object)
                block.iloc[found + titles] = ""
            previous = block
        if previous is not None:
            yield previous
        if self.rows:
            self.origin.warn(f"skipped {counted(len(self.rows), 'repeat')} of the header, from here on", self.rows[0])

    def _headings_in(self, rows: pd.DataFrame, words: list[str], places: Iterable[int]) -> Int[np.ndarray, " rows"]:
        texts = (rows.iloc[:, place] for place in places if rows.dtypes.iloc[place].kind in "OU")
        padded = [f"{mark}{word}{pad}" for word in words for mark in ("", " ", "\ufeff") for pad in ("", " ")]
        return sum((column.isin(padded).to_numpy(bool) for column in texts), np.zeros(len(rows), np.int32))

    def _suspects(self, block: pd.DataFrame) -> list[int]:
        """The rows that hold the key's heading and another. Two columns are enough to rule out nearly all."""
        some = np.flatnonzero(self._headings_in(block, self.words, list(self.names)[:2]))
        if not len(some) or (not self.has_numbers and self._key_is_label):
            return []
        rows = block.iloc[some]
        has_several = self._headings_in(rows, self.words, self.names) >= min(2, len(self.names))
        return some[has_several & (self._headings_in(rows, self.keys, self.names) > 0)].tolist()

    def _is_header(self, block: pd.DataFrame, at: int, done: int) -> bool:
        line = self._line(block, at)
        if all(squeezed(line[place]) in names for place, names in self.names.items()):
            return True
        if self._key_is_label or any(map(cells.is_number, line)):
            return False
        cause = "this is another header, with other columns than the first; give all the parts the same ones"
        raise self.origin.error(cause, done + at)

    @functools.cached_property
    def _key_is_label(self) -> bool:
        """Under the header `u,v`, the row `u,v` is an edge if other edges meet the node `u`."""

        def shows(block: pd.DataFrame) -> bool:
            rows = block[self._headings_in(block, self.keys, self.names) > 0]
            return bool((self._headings_in(rows, self.words, self.names) < len(self.names)).any())

        return self.key_is_renamed and any(map(shows, self.read()))

    def _title_rows(self, block: pd.DataFrame, at: int) -> Iterator[int]:
        for row, title in zip(range(at - 1, -1, -1), reversed(self.titles), strict=False):
            line = self._line(block, row)
            filled = {place for place, cell in enumerate(title) if cell and place in self.names}
            if filled != {place for place, cell in enumerate(line) if cell} or self.is_data(line):
                return
            yield row

    def _line(self, block: pd.DataFrame, at: int) -> list[str]:
        """The cells that are read."""
        row = [block.iat[at, place] if place in self.names else None for place in range(max(self.names) + 1)]
        return ["" if pd.isna(cell) is True else trimmed(as_label(cell)) for cell in row]


def without_comments(
    file: DelimitedFile, header: Header, is_label: Callable[[str], bool], on_fault: OnFault
) -> DelimitedFile:
    """Comments are skipped where they cannot be rows, or the file opens with some. Elsewhere they are faults.

    A mark is part of the labels if most lines begin with it, or a label that has it is known or is moved to.
    """
    counts = Counter(mark.decode() for mark in _COMMENT.findall(file.data, file.body_start - 1))
    if not (marks := tuple(mark for mark, count in counts.items() if count < len(file.rows()))):
        return file
    marked, later, n_filled = dict[int, list[str]](), set[str](), 0
    places = [place for name in ("next_state", "better", "worse") for place in header.places.get(name, ()) if place]
    for index, (row, lines) in enumerate(file.records()):
        n_filled += any(row)
        if lines[0].lstrip(" ").startswith(marks) and row[0] not in NO_VALUE and row[0] not in cells.FAULTS:
            marked[index] = row
        later.update(row[place] for place in places if place < len(row) and row[place].startswith(marks))
    above = tuple(mark for mark in marks if re.search(b"^" + mark.encode(), file.data[: file.body_start], re.MULTILINE))
    skipped, doubtful = [], np.zeros(len(file.rows()), bool)
    for mark in marks:
        rows = {index: row for index, row in marked.items() if row[0].startswith(mark)}
        full = [index for index, row in rows.items() if len(row) == len(file.header)]
        if 2 * len(full) > n_filled or any(row[0] in later or is_label(row[0]) for row in rows.values()):
            continue
        skipped += [index for index, row in rows.items() if len(row) == 1 or (mark in above and index not in full)]
        doubtful[list(rows.keys() - skipped)] = True
    origin = Origin(file.name, file.rows())
    cause = "this row may be commented out. If it is, delete it, and if not, put its first cell in quotation marks"
    on_fault(origin.fault(doubtful, cause))
    if skipped:
        origin.warn(f"skipped {counted(len(skipped), 'comment')}, from here on", min(skipped))
    return file.without({*skipped, *np.flatnonzero(doubtful).tolist()}) if skipped or doubtful.any() else file


def plain_tntp(name: str, data: bytes, score: Callable[[list[str]], int]) -> bytes:
    """A network of the Transportation Networks collection as CSV, whose lines keep their numbers.

    Metadata comes first. The header is one of the comments, which begin with `~`, and links end in `;`.
    """
    if not (
        data.lstrip().startswith((b"<", b"~")) and (end := re.search(rb"^<END OF METADATA>.*\n", data, re.MULTILINE))
    ):
        return data
    metadata, lines = data[: end.end()].decode(), [line.strip() for line in data[end.end() :].decode().split("\n")]
    first = next((at for at, line in enumerate(lines) if line and not line.startswith("~")), len(lines))
    rows = [[] if line.startswith("~") else line.removesuffix(";").split() for line in lines]
    comments = {at: line.strip("~; \t").replace(",", " ") for at, line in enumerate(lines[:first]) if line}
    headers = {at: re.split(r"\s*\t\s*" if "\t" in text else r"\s+", text) for at, text in comments.items()}
    origin = Origin(name, range(metadata.count("\n") + 1, metadata.count("\n") + 1 + len(lines)))
    if not headers:
        raise origin.error("this TNTP file has no header: put one above the links, as `~ init_node term_node ...`")
    at = max(headers, key=lambda at: (score(headers[at]), len(headers[at])))
    rows[at] = headers[at]
    is_uneven = np.array([len(row) not in (0, len(rows[at])) for row in rows])
    origin.refuse(is_uneven, lambda row: f"the link has {len(rows[row])} cells, and the header {len(rows[at])}")
    if dropped := [row for row, line in enumerate(lines) if re.match(r"~\s*\d+\s+\d+\s", line)]:
        origin.warn(f"skipped {counted(len(dropped), 'link')} commented out with '~', from here on", dropped[0])
    if (through := re.search(r"<FIRST THRU NODE>\s*(\d+)", metadata)) and int(through[1]) > 1:
        origin.warn(
            f"the file lets no trip pass through the nodes below {through[1]}, but here they are like any other"
        )
    return ("\n" * metadata.count("\n") + "\n".join(map(",".join, rows))).encode()
