"""Which spellings are one label, and which only look so alike that they may be."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal

import numpy as np

# How R, pandas, spreadsheets and databases write an empty cell.
NO_VALUE = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"})
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,9})?")

_MARKS = str.maketrans("‐‑‒–—−‘’“”", "------''\"\"")
_PADDING = re.compile(r"(?<![\d.,])0+(?=\d)")
_COMPUTED = re.compile(r"(?<![\d.])\d{1,15}\.(0(?!\d)|\d{10,})(e[+-]?\d{1,2})?")
_REMARK = re.compile(r" # ?[^\W\d]{2}.*")
_BITS = re.compile(r"[^2-9]*")


def as_shown(label: str) -> str:
    """Each accent joined to its letter, and no invisible marks."""
    return label if label.isascii() else unicodedata.normalize("NFC", "".join(filter(_is_visible, label))).strip()


def trimmed(text: str) -> str:
    """Without spaces and invisible marks at its ends. Inside a word, such marks may shape its letters."""
    text = text.strip()
    if text.isascii():
        return text
    return text.strip("".join(mark for mark in text if mark.isspace() or unicodedata.category(mark) == "Cf"))


def _is_visible(character: str) -> bool:
    return unicodedata.category(character) != "Cf" and not "\ufe00" <= character <= "\ufe0f"


def is_code(label: str) -> bool:
    """Whether it is padded with zeros, as `01` is and an amount is not."""
    return len(label) > 1 and label.startswith("0") and label.isdecimal()


def lookalikes(labels: Sequence[str], kind: str) -> list[list[int]]:
    """The positions of each group of distinct `labels` that a reader would take for one.

    They differ in case, width, spacing, the style of a dash, zeros that pad a number, rounding error, or a last full
    stop, semicolon or comment. Where labels count things, as an episode's do, `1.10` follows `1.9` and is not `1.1`.
    """
    if all(map(INTEGER.fullmatch, labels)):
        return []
    text, present = "\n".join(labels), set(labels)
    # Paths through a tree, such as 1, 01 and 10, are no padded numbers.
    are_bits = bool(_BITS.fullmatch(text)) and all(pair in text for pair in ("00", "01", "10", "11"))
    is_id = kind in ("episode", "segment", "subject")

    def look(label: str) -> Hashable:
        plain = label if label.isascii() else unicodedata.normalize("NFKC", as_shown(label)).translate(_MARKS)
        plain = " ".join(plain.casefold().split())
        plain = (_REMARK.sub("", plain) if "#" in plain else plain).removesuffix(";").removesuffix(".")
        if "." in plain:
            plain = _COMPUTED.sub(lambda number: _rounded(float(number[0]), 15 if is_id else 10), plain)
        if are_bits:
            return plain
        if not NUMBER.fullmatch(plain):
            return _PADDING.sub("", plain) if "0" in plain else plain
        whole, _, part = plain.partition(".")
        counts = is_id or (kind == "task" and part.isdecimal() and f"{whole}.{Decimal(part) - 1}" in present)
        return Decimal(plain), counts and part.endswith("0") and len(part)

    return twins(list(map(look, labels)))


def _rounded(number: float, decimals: int) -> str:
    """Without the error of arithmetic, or of single precision."""
    if number < 1e6 and float(np.float32(number)) == number:
        number = float(str(np.float32(number)))
    return f"{round(number, decimals):.15g}"


def lookalike_pairs(labels: Iterable[str], known: Iterable[str], kind: str) -> dict[str, str]:
    """For each of `labels` that is not among the `known` ones but looks like one, that one."""
    spelt = dict.fromkeys(known)
    both = [*spelt, *(label for label in dict.fromkeys(labels) if label not in spelt)]
    groups = (group for group in lookalikes(both, kind) if group[0] < len(spelt)) if len(both) > len(spelt) else ()
    return {both[other]: both[first] for first, *others in groups for other in others if other >= len(spelt)}


def twins(keys: Sequence[Hashable]) -> list[list[int]]:
    """The positions of each key that occurs more than once."""
    groups: dict[Hashable, list[int]] = {}
    if len(set(keys)) < len(keys):
        for position, key in enumerate(keys):
            groups.setdefault(key, []).append(position)
    return [group for group in groups.values() if len(group) > 1]


def ambiguous(kind: str, label: str, twin: str) -> str:
    return (
        f"the {kind} {label!r} is ambiguous beside {twin!r}: "
        "spell them alike if they are the same, and rename one if they are not"
    )
