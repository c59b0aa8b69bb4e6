"""The text in a cell: numbers as people write them, spellings of a label, and the guard against formulas."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# How R, pandas, spreadsheets and databases write an empty cell. Each is also a valid label.
NO_VALUE = frozenset({"", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"})
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

_WHOLE = re.compile(rf"({INTEGER.pattern})[.,]0+")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
# A cell whose last mark occurs once, and cannot be one between thousands.
_DECIMAL = {
    mark: re.compile(rf"^(?!{_EITHER_WAY.pattern}$)[^\n{mark}]*[{mark}][^\n.,]*$", re.MULTILINE) for mark in ".,"
}


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and escape(text[1:]) == text else text


def plain_spelling(label: str) -> str:
    """What two spellings of one label share: `3.0` is `3`, and an accent is joined to its letter."""
    whole = _WHOLE.fullmatch(label)
    return whole[1] if whole else unicodedata.normalize("NFC", label)


class Notation(NamedTuple):
    """The mark that is known to stand before a table's decimals, if one is. It settles what `1,234` means."""

    decimal: str | None

    @staticmethod
    def of(texts: Sequence[str], usual: str) -> Notation:
        """From cells such as `0,5` that can be read in one way only, and without any, the `usual` mark."""
        lines = "\n".join(map(str.strip, texts))
        marks = [mark for mark in ".," if mark in lines and _DECIMAL[mark].search(lines)] or [usual]
        return Notation(marks[0] if len(marks) == 1 else None)

    def numbers(self, texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
        """NaN for an empty cell. Raises `BadNumber` for one that is not clearly a number."""
        if self.decimal == ".":
            with contextlib.suppress(ValueError):
                return np.fromiter(map(float, texts), float, len(texts))
        return np.fromiter(map(self._number, texts), float, len(texts))

    def _number(self, cell: str) -> float:
        text = cell.strip().replace("−", "-")
        if text in NO_VALUE:
            return np.nan
        scale = 100 if text.endswith("%") else 1
        text = text.removesuffix("%").rstrip()
        if unclear := _EITHER_WAY.fullmatch(text):
            if unclear[1] != self.decimal:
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
