"""The text in a cell: numbers as people write them, spellings of a label, and the guard against formulas."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jbirl.core.spellings import INTEGER, NO_VALUE, NUMBER, as_shown

DITTO_MARKS = frozenset('"”〃')

ERROR, NOT_CALCULATED, MERGED_ACROSS = "#ERROR!", "#NOT CALCULATED!", "#MERGED!"
FAULTS = {
    **dict.fromkeys((ERROR, "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"), "is a spreadsheet's error"),
    NOT_CALCULATED: "is a formula with no stored value; open the workbook in a spreadsheet, and save it again",
    MERGED_ACROSS: "is merged with the cell to its left; unmerge them, and fill in each",
}
"""Cells that are neither labels nor numbers, and why."""
YES_OR_NO = {"yes": "1", "y": "1", "t": "1", "no": "0", "n": "0", "f": "0"}

_TRUTH = {"true": 1.0, "false": 0.0}
# As pandas writes an integer beside an empty cell, and as R writes a round one.
_WHOLE = re.compile(rf"({INTEGER.pattern})\.0+|-?[1-9](\.[0-9]+)?[eE]\+[01][0-9]")
# Text without letters, a number with a unit, or a spreadsheet's error: all were meant as numbers.
_QUANTITY = re.compile(r"[\W\d]*|\W*\d[\d.,\s]*\D{0,6}|#.*")
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
# A cell whose last mark occurs once, and cannot be one between thousands.
_DECIMAL = {
    mark: re.compile(rf"^(?!{_EITHER_WAY.pattern}$)[^\n{mark}]*[{mark}][^\n.,]*$", re.MULTILINE) for mark in ".,"
}
_NOT_NUMERIC = re.compile(r"^[\d .,eE%+−'’\xa0\u202f-]*[^\d .,eE%+−'’\xa0\u202f\n-].*", re.MULTILINE)
_THOUSANDS = {mark: re.compile(rf"\d[{mark}]\d{{3}}[.,]\d") for mark in ".,"}


class Typed(str):
    """The text of a cell that held a number. It has one reading, and tells nothing of how other cells are written."""

    __slots__ = ()


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if _FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and escape(text[1:]) == text else text


def plain_spelling(label: str) -> str:
    """What different programs' spellings of one label share: `3.0` is `3`, `1e+05` is `100000`, `TRUE` is `true`."""
    return label.lower() if label.lower() in _TRUTH else as_shown(_as_integer(label))


def joined(parts: Iterable[str]) -> str:
    """One label from several cells. `3.0` and `4` give `3:4`."""
    return ":".join(map(_as_integer, parts))


def _as_integer(label: str) -> str:
    return str(int(value)) if _WHOLE.fullmatch(label) and (value := Decimal(label)) == int(value) else label


def is_number(cell: str) -> bool:
    try:
        return not np.isnan(Notation(None).numbers([cell])[0])
    except BadNumber as bad:
        return bad.cause.startswith("is ambiguous")


def is_remark(cell: str) -> bool:
    return not (cell.strip() in NO_VALUE or _QUANTITY.fullmatch(cell.strip()) or is_number(cell))


class Notation(NamedTuple):
    """The marks that are known to stand before a table's decimals and between its thousands. They settle `1,234`."""

    decimal: str | None
    thousands: str | None = None

    @staticmethod
    def of(texts: Sequence[str], usual: str | None) -> Notation:
        """From cells such as `0,5` or `1,234.5` that have only one reading, and without any, the `usual` mark."""
        lines = "\n".join(text.strip() for text in texts if type(text) is not Typed)
        # The punctuation of remarks settles nothing. Most tables have none, which is quicker to see.
        if lines.encode(errors="replace").translate(None, b"0123456789.,eE+-\n"):
            lines = _NOT_NUMERIC.sub("", lines)
        marks = [mark for mark in ".," if mark in lines and _DECIMAL[mark].search(lines)]
        grouping = [mark for mark in ".," if mark not in marks and mark in lines and _THOUSANDS[mark].search(lines)]
        if len(marks) > 1 or len(grouping) > 1:
            return Notation(None)
        if grouping:
            return Notation("," if grouping == ["."] else ".", grouping[0])
        return Notation(marks[0] if marks else usual)

    def numbers(self, texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
        """NaN for an empty cell. Raises `BadNumber` for one that is not clearly a number."""
        if self.decimal == "." or "." not in "".join(texts):
            with contextlib.suppress(ValueError):
                return np.fromiter(map(float, texts), float, len(texts))
        return np.fromiter(map(self._number, texts), float, len(texts))

    def _number(self, cell: str) -> float:
        if type(cell) is Typed:
            return float(cell)
        text = as_shown(cell.strip()).replace("−", "-")
        if text in NO_VALUE:
            return np.nan
        if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        scale = 100 if text.endswith("%") else 1
        text = text.removesuffix("%").rstrip()
        if unclear := _EITHER_WAY.fullmatch(text):
            if unclear[1] == self.thousands:
                text = text.replace(unclear[1], "")
            elif unclear[1] != self.decimal:
                whole, fraction = text.replace(unclear[1], ""), text + "0"
                raise BadNumber(cell, f"is ambiguous: write {whole} for thousands or {fraction} for decimals")
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        try:
            return float(text.replace(",", ".")) / scale
        except ValueError:
            raise BadNumber(cell, "is not a number") from None


class BadNumber(Exception):
    def __init__(self, cell: str, cause: str) -> None:
        self.cell, self.cause = cell, cause
