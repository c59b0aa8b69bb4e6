"""Named parameters that any part of a model may declare. Each is a number, or a prior under which it is inferred."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from jbirl.core.errors import InputError
from jbirl.core.tracing import is_traced
from jbirl.model.parameters.prior_text import OnePrior, describe_prior, is_prior, prior_content
from jbirl.model.parameters.priors import Block, block_of, bounded_block

Setting = Any
"""A number or a prior."""


@dataclass(frozen=True)
class Parameter:
    """Declares a parameter in the body of an `Agent`, an `Evidence` or a `Prior`, as `rate = Parameter(0.5, 0, 1)`.

    The `default` is a number or a prior. Both must lie within `low` and `high`, at which a prior in text is cut off
    unless it states bounds, and a number may not be one that is `excluded`. Within the part's methods, `self.rate` is
    one value of it.
    """

    default: float | OnePrior
    low: float = -math.inf
    high: float = math.inf
    excluded: tuple[float, ...] = ()

    def __get__(self, part: object, owner: type | None = None) -> Any:
        return self if part is None else self.default

    def check(self, name: str, setting: Setting) -> None:
        if is_prior(setting):
            self.block(name, setting)
        elif is_traced(setting):
            return
        elif np.ndim(setting) or np.asarray(setting).dtype.kind not in "iuf":
            raise InputError(f"{name} must be one number or a prior, got {setting!r}")
        elif not (math.isfinite(setting) and self.low <= setting <= self.high) or setting in self.excluded:
            raise InputError(f"{name} must be a finite number{self._range}, got {setting}")

    def block(self, name: str, prior: OnePrior) -> Block:
        return bounded_block(name, prior, self.high, self.low) if self._range else block_of(prior, 1)

    @property
    def _range(self) -> str:
        ends = ((self.low, "above", "at least"), (self.high, "below", "at most"))
        words = [f"{beyond if at in self.excluded else upto} {at:g}" for at, beyond, upto in ends if math.isfinite(at)]
        return ", " * bool(words) + " and ".join(words)


class Parametric:
    """A part of a model. Its constructor takes a number or a prior for each `Parameter`, in their order or by name."""

    name: ClassVar[str]
    declared: ClassVar[dict[str, Parameter]] = {}

    def __init_subclass__(cls) -> None:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
        cls.declared = {name: one for name, one in members if isinstance(one, Parameter)}
        ours = [vars(base) for base in cls.__mro__[1:] if base.__module__.startswith("jbirl.")]
        for name in cls.declared:
            if name == "name" or any(name in own and not isinstance(own[name], Parameter) for own in ours):
                raise InputError(f"{cls.__name__} cannot call a parameter {name!r}, which jbirl uses; rename it")
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(self, *settings: Setting, **named: Setting) -> None:
        given = dict(zip(self.declared, settings, strict=False))
        if len(settings) > len(given) or given.keys() & named.keys() or named.keys() - self.declared.keys():
            raise InputError(f"{self.name} takes one number or prior for each of {', '.join(self.declared) or 'none'}")
        vars(self).update(given | named)
        for name, setting in self.settings.items():
            self.declared[name].check(name, setting)

    @property
    def settings(self) -> dict[str, Setting]:
        return {name: getattr(self, name) for name in self.declared}

    def with_settings(self, **settings: Setting) -> Self:
        """A copy with other numbers or priors."""
        other = copy.copy(self)
        Parametric.__init__(other, **settings)
        return other

    def at(self, values: Mapping[str, Any]) -> Self:
        """A copy in which those of these that are its parameters take the place of its own."""
        other = copy.copy(self)
        vars(other).update({name: value for name, value in values.items() if name in self.declared})
        return other

    @property
    def form(self) -> Self:
        """Without its settings, which reach a compiled program as data."""
        return self.at(dict.fromkeys(self.declared)).with_own_arrays()

    def with_own_arrays(self) -> Self:
        """A compiled program keeps a form, which must stay as it was if the user changes an array in place."""
        other = copy.copy(self)
        vars(other).update(_snapshot(vars(other)))
        return other

    def describe(self) -> str:
        return ", ".join([self.name, *(f"{name} {describe_setting(one)}" for name, one in self.settings.items())])

    @property
    def content(self) -> tuple[Any, ...]:
        """What its fingerprint is made of."""
        return self.name, *map(setting_content, self.settings.values())

    @property
    def _identity(self) -> tuple[Any, ...]:
        """Equal parts share compiled programs, so arrays count by their contents, and other objects by address."""
        members = (vars(self) | self.settings).items()
        return type(self), *sorted((name, _identity_of(one)) for name, one in members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parametric) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={one!r}' for name, one in self.settings.items())})"


def _snapshot(member: Any) -> Any:
    if type(member) is dict:
        return {key: _snapshot(one) for key, one in member.items()}
    if type(member) in (list, tuple):
        return type(member)(map(_snapshot, member))
    return member.copy() if isinstance(member, np.ndarray) else member


def _identity_of(member: Any) -> Any:
    if type(member) in (dict, list, tuple):
        return type(member), *map(_identity_of, member.items() if type(member) is dict else member)
    if isinstance(member, np.ndarray):
        return member.dtype.str, member.shape, member.tobytes()
    return member if np.isscalar(member) else id(member)


def describe_setting(setting: Setting) -> str:
    return f"inferred under {describe_prior(setting)}" if is_prior(setting) else f"{float(setting):.10g}"


def setting_content(setting: Setting) -> str | float:
    return prior_content(setting) if is_prior(setting) else float(setting)
