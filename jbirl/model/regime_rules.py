"""Which data conditions and types can go with."""

from __future__ import annotations

import numbers
import typing
from typing import Any

import numpy as np

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import counted
from jbirl.core.wording import option
from jbirl.data.conditions import Source, regimes_in
from jbirl.model.model import DISCOUNT, Model
from jbirl.model.parameters.prior_text import is_prior
from jbirl.model.populations.mixture import TypeBy


def type_fields(types: Any, type_by: Any, n_subjects: int, population: str | None) -> dict[str, Any]:
    """Those of a `Model`. With one type, everyone is alike."""
    if types is None:
        if type_by is not None:
            raise InputError(f"{option('type_by', type_by)} has no meaning without {option('types', 'K')}")
        return {}
    if not isinstance(types, numbers.Integral) or types < 1:
        raise InputError(f"the number of types must be a whole number, 1 or more, got {types!r}")
    if type_by not in (None, *typing.get_args(TypeBy)):
        raise InputError(f"a type is drawn for each 'subject', 'episode' or 'decision', got {type_by!r}")
    if population is not None:
        raise InputError(
            f"members of a type are alike, so {option('population', population)} has no meaning with types"
        )
    if types == 1:
        return {"vary": ()}
    return {"types": int(types), "type_by": type_by or ("subject" if n_subjects > 1 else "episode")}


def require_types_fit(model: Model) -> None:
    count, by, table = model.types, model.type_by, model.demos.table
    if count is None or by is None:
        return
    chosen, by_subject = option("type_by", by), f"give it subjects and {option('type_by', 'subject')}"
    if by != "subject" and (model.preferences is not None or model.evidence):
        raise InputError(f"only decisions are in episodes, so other evidence cannot go with {chosen}; {by_subject}")
    if by != "subject" and model.expert.remembers:
        raise InputError(
            f"the memory of {model.expert.name} lasts over a subject's episodes, so its type must too, and {chosen} "
            f"has no meaning; {by_subject}"
        )
    if by == "decision" and table.count is not None:
        raise InputError(f"{chosen} needs each episode's decisions in order, which counts do not have")
    if by == "decision":
        _require_known_habits(model, "types that switch")
    units = {"subject": max(len(model.subjects), 1), "episode": table.n_episodes, "decision": len(table)}[by]
    if count > units:
        raise InputError(
            f"{count} types are more than the {counted(units, by)} in the data, each of which has one type"
        )
    limits.require_within(count, limits.MAX_TYPES, "types", "the model")
    for name in (f"discount[{k}]" for k in range(1, count + 1) if isinstance(model.prior, typing.Mapping)):
        if name in model.prior and _highest(model.prior[name]) > model.highest_discount:
            raise InputError(f"{name} must stay within the prior of discount, up to {model.highest_discount:g}")


def require_conditions_fit(model: Model) -> None:
    if not model.conditions:
        return
    if model.evidence:
        raise InputError(f"{model.evidence[0].name} has no column for a condition or a time, so nothing can shift it")
    episode, regime = model.demos.table.episode, regimes_in(model.conditions, Source.all_of(model.demos, None))[1]
    if len(np.unique(regime * np.int64(len(episode)) + episode)) > model.demos.table.n_episodes:
        _require_known_habits(model, "a condition that changes within an episode")


def _require_known_habits(model: Model, what: str) -> None:
    if "repeat" in model.space and not model.demos.has_all_actions:
        raise InputError(f"a habit after actions that were not seen cannot go with {what}; leave out repeat")


def _highest(discount: Any) -> float:
    if not is_prior(discount):
        return float(discount)
    return min(
        float(DISCOUNT.block("discount", discount).sample(np.random.default_rng(0), 1).high[0]), limits.MAX_DISCOUNT
    )
