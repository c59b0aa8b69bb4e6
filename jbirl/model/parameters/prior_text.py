"""Priors as users give them: text such as `normal:0,1`, or NumPyro distributions. Text alone never imports NumPyro."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jbirl.core.digest import digest
from jbirl.core.errors import InputError

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

OnePrior: TypeAlias = "str | Distribution"
PriorLike: TypeAlias = "OnePrior | Mapping[Any, OnePrior]"
"""One prior for every parameter, or a mapping from names to priors in which the key `None` covers the rest."""

FORMS = {"normal": "normal:MEAN,SD", "uniform": "uniform:LOW,HIGH", "beta": "beta:A,B,LOW,HIGH"}


class Form(NamedTuple):
    """One of the `FORMS`. A distribution's numbers may be arrays, with an entry for each parameter."""

    family: str
    numbers: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.family}:" + ",".join(repr(float(number)).removesuffix(".0") for number in self.numbers)


def parse_form(text: str, low: float = -math.inf, high: float = math.inf) -> Form:
    """Any but a normal must lie within `low` and `high`."""

    def refuse(cause: str) -> InputError:
        return InputError(f"malformed prior {text!r}: {cause}")

    family, _, arguments = (part.strip() for part in text.lower().partition(":"))
    if family not in FORMS:
        raise refuse(f"expected one of {', '.join(FORMS.values())}")
    try:
        numbers = tuple(float(argument) for argument in arguments.split(","))
    except ValueError:
        numbers = ()
    if len(numbers) != FORMS[family].count(",") + 1 or not all(map(math.isfinite, numbers)):
        raise refuse(f"expected {FORMS[family]} with a finite number in each place")
    if family == "normal":
        if numbers[1] <= 0:
            raise refuse("SD must be above 0")
    elif numbers[-2] >= numbers[-1]:
        raise refuse("LOW must be below HIGH")
    elif numbers[-2] < low or numbers[-1] > high:
        raise refuse(f"LOW and HIGH must lie within [{low:g}, {high:g}]")
    elif family == "beta" and min(numbers[:2]) <= 0:
        raise refuse("A and B must be above 0")
    return Form(family, numbers)


def is_prior(setting: Any) -> bool:
    """Whether a setting that is a number or a prior is the latter."""
    return isinstance(setting, str) or hasattr(setting, "log_prob")


def is_number(setting: Any) -> bool:
    return isinstance(setting, numbers.Real | np.ndarray | jax.Array) and not getattr(setting, "ndim", 0)


def form_of(prior: OnePrior) -> Form | None:
    """None for a distribution outside the `FORMS`."""
    if isinstance(prior, str):
        return parse_form(prior)
    from jbirl.model.parameters.numpyro_priors import form_of_distribution

    return form_of_distribution(prior)


def as_text(prior: OnePrior) -> str | None:
    """The text form of a prior, or None for a distribution that has none."""
    form = form_of(prior)
    return None if form is None or any(map(np.ndim, form.numbers)) else str(form)


def describe_prior(prior: PriorLike) -> str:
    if isinstance(prior, Mapping):
        named = [f"{name}={describe_prior(one)}" for name, one in prior.items() if name is not None]
        return "; ".join(([describe_prior(prior[None])] if None in prior else []) + named)
    if hasattr(prior, "describe"):
        return prior.describe()
    return f"{float(prior):.10g}" if is_number(prior) else as_text(prior) or type(prior).__name__


def written_down(prior: Any) -> str | float | None:
    """A number, or a prior's text. None for a prior that has none."""
    return float(prior) if is_number(prior) else None if hasattr(prior, "describe") else as_text(prior)


def prior_content(prior: Any) -> str:
    """What a prior is known by: its text, or else a digest."""
    if (text := written_down(prior)) is not None:
        return str(text)
    if hasattr(prior, "describe"):
        return digest(*prior.content)
    from jbirl.model.parameters.numpyro_priors import distribution_digest

    return distribution_digest(prior)


def prior_fingerprint(prior: PriorLike) -> str:
    priors = prior if isinstance(prior, Mapping) else {None: prior}
    return digest(sorted((str(name), prior_content(one)) for name, one in priors.items()))
