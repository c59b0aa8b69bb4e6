"""The further columns that a model reads beside each decision or judgement: outcomes, conditions and times."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias, get_args

import numpy as np
from jaxtyping import Bool

from jbirl.core.errors import InputError
from jbirl.core.labels import as_label
from jbirl.core.spellings import NO_VALUE
from jbirl.core.wording import either, option
from jbirl.data.covariates import may_be_groups
from jbirl.io import cells
from jbirl.io.collecting import numbers_in
from jbirl.io.schema import Schema
from jbirl.io.subjects import holds_amounts
from jbirl.io.tables import EMPTY, OnFault, Table

Kind: TypeAlias = Literal["numeric", "factor", "condition"]
Keep: TypeAlias = str | Iterable[str] | Mapping[str, Kind | None]
Kinds: TypeAlias = dict[str, Kind | None]
# The others that have a meaning of their own say what was done, so a model cannot depend on them.
MAY_BE_COPIED = ("subject", "task", "episode", "step", "state", "situation")


def kinds_of(keep: Keep) -> Kinds:
    """None stands for numbers or text, whichever the column holds."""
    kinds = dict(keep) if isinstance(keep, Mapping) else dict.fromkeys(listed(keep))
    for name, kind in kinds.items():
        if not (isinstance(name, str) and name.strip()) or kind not in (None, *get_args(Kind)):
            raise InputError(f"cannot keep the column {name!r} as {kind!r}: give its name, and any of {get_args(Kind)}")
    return kinds


def listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))


def keeping(schema: Schema, names: Iterable[str]) -> Schema:
    """With these columns too. They are read as text, since only the rows that count need make sense."""
    others = []
    for name in names:
        if schema.column(name) is None:
            others.append(name)
        elif name not in MAY_BE_COPIED:
            raise InputError(
                f"the column {name!r} has a meaning of its own in {schema.kind}; keep a copy under another name"
            )
    return schema._replace(required=(*schema.required, *others), texts=(*schema.texts, *others))


def kept_column(
    table: Table, name: str, kind: Kind | None, counts: Bool[np.ndarray, " rows"], on_fault: OnFault
) -> np.ndarray:
    """Floats with NaN for an empty cell, or else labels with `""`. One of a stated `kind` has none that `counts`."""
    if name not in table:
        raise table.origin.error(f"the column {name!r} is missing")
    if name in table.numbers:
        values = table.numbers[name]
        return np.array([*map(as_label, values)], object) if kind == "factor" else values
    if kind == "numeric" or (kind != "factor" and holds_amounts(table.among(counts), name)):
        values = _amounts(table, name, kind, counts, on_fault)
        is_missing, cause = ~np.isfinite(values), "is missing, or is not a finite number"
    else:
        values = _levels(table, name, counts)
        is_missing, cause = values == "", "is missing"
    if kind is not None:
        on_fault(table.origin.fault(is_missing & counts, f"the {name} {cause}"))
    return values


def _amounts(
    table: Table, name: str, kind: Kind | None, counts: Bool[np.ndarray, " rows"], on_fault: OnFault
) -> np.ndarray:
    column = table.labels[name]
    values, causes = numbers_in(column, cells.Notation.of(column.texts, table.usual_decimal), name)
    as_factor, as_numeric = (either(f'keep={{"{name}": "{one}"}}', option(one, name)) for one in ("factor", "numeric"))
    advice = f"; if its values are levels, pass {as_factor}" * (kind != "numeric")
    is_faulty = np.isin(column.codes, list(causes)) & counts
    on_fault(table.origin.fault(is_faulty, lambda row: causes[column.codes[row]] + advice))
    if kind == "condition" and may_be_groups(codes := np.unique(values[counts & np.isfinite(values)]), counts.sum()):
        raise table.origin.error(
            f"the condition {name!r} has the values {', '.join(map(as_label, codes))}, which may be levels or "
            f"amounts. Pass {as_factor} to compare the levels, or {as_numeric} for one slope"
        )
    return values


def _levels(table: Table, name: str, counts: Bool[np.ndarray, " rows"]) -> np.ndarray:
    labels, (level,) = table.define(name, allow_empty=(name,))
    texts = np.array([*("" if label in NO_VALUE else label for label in labels), ""], object)
    table.refuse_lookalikes(f"{name} level", labels, [np.where(counts, level, EMPTY)])
    return texts[level]
