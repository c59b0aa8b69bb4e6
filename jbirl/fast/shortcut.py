"""What every shortcut shares: it lists what it supports, and can be switched off."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from jbirl.model.model import Model

T = TypeVar("T")
# Names among `Model.uses`, which the shortcuts' lists are made of.
PLAIN_PLANNER = frozenset({"planner", "alpha", "lapse", "discount", "fixed weights", "learned prior"})
ANY_PLANNER = PLAIN_PLANNER.union(
    ("inferred discount", "repeat", "horizon", "unseen actions", "dynamics", "preferences", "judge_alpha", "conditions")
)

_is_on = ContextVar("is_on", default=True)


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """For tests, which hold each shortcut to the plain path."""
    token = _is_on.set(False)
    try:
        yield
    finally:
        _is_on.reset(token)


def may_take(model: Model, supported: frozenset[str]) -> bool:
    return _is_on.get() and model.uses <= supported


def shortcut(supported: frozenset[str] | None) -> Callable[[Callable[..., T | None]], Callable[..., T | None]]:
    """For a function of a model: it gives None unless all that the model uses is `supported`.

    None stands for a shortcut that treats the likelihood as a black box, and so supports any model.
    """

    def decorate(function: Callable[..., T | None]) -> Callable[..., T | None]:
        @functools.wraps(function)
        def guarded(model: Model, *others: Any) -> T | None:
            return function(model, *others) if may_take(model, model.uses if supported is None else supported) else None

        return guarded

    return decorate


def remembered(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """For a function of a model alone, whose result the model then keeps."""

    @functools.wraps(function)
    def kept(model: Model) -> T:
        if (key := (function, _is_on.get())) not in model.memo:
            model.memo[key] = function(model)
        return model.memo[key]

    return kept
