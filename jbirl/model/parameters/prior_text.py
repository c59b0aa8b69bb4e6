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

FORMS = {
    "normal": "normal:MEAN,SD",
    "uniform": "uniform:LOW,HIGH",
    "beta": "beta:A,B,LOW,HIGH",
    "student": "student:NU,MEAN,SCALE",
    "lognormal": "lognormal:MU,SIGMA",
    "gamma": "gamma:SHAPE,RATE",
    "halfnormal": "halfnormal:SCALE",
}
LEARNED_FORMS = {"shrink": "shrink:S", "sparse": "sparse:S", "smooth": "smooth:S"}
MAY_BE_NEGATIVE = "MEAN", "MU", "LOW", "HIGH"
NAMES_SHOWN = 4


class Form(NamedTuple):
    """One of the `FORMS`. A distribution's numbers may be arrays, with an entry for each parameter."""

    family: str
    numbers: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.family}:" + ",".join(repr(float(number)).removesuffix(".0") for number in self.numbers)


def family_of(text: str) -> str:
    return text.lower().partition(":")[0].strip()


def parse_form(text: str, low: float = -math.inf, high: float = math.inf, *, may_learn: bool = False) -> Form:
    """One that states its own bounds must lie within `low` and `high`."""

    def refuse(cause: str) -> InputError:
        return InputError(f"malformed prior {text!r}: {cause}")

    family, arguments = family_of(text), text.partition(":")[2]
    if family in LEARNED_FORMS and not may_learn:
        raise InputError(f"{text!r} learns from the reward's parameters together, so it cannot be the prior of one")
    if (form := (FORMS | LEARNED_FORMS).get(family)) is None:
        forms, learned = ", ".join(FORMS.values()), ", ".join(LEARNED_FORMS.values())
        raise refuse(f"expected one of {forms}, or for the whole reward {learned}")
    try:
        numbers = tuple(float(argument) for argument in arguments.split(","))
    except ValueError:
        numbers = ()
    places = form.partition(":")[2].split(",")
    if len(numbers) != len(places) or not all(map(math.isfinite, numbers)):
        raise refuse(f"expected {form} with a finite number in each place")
    if "LOW" in places and numbers[-2] >= numbers[-1]:
        raise refuse("LOW must be below HIGH")
    if "LOW" in places and (numbers[-2] < low or numbers[-1] > high):
        raise refuse(f"LOW and HIGH must lie within [{low:g}, {high:g}]")
    positive = {place: number for place, number in zip(places, numbers, strict=True) if place not in MAY_BE_NEGATIVE}
    if min(positive.values(), default=1) <= 0:
        raise refuse(f"{'the scale ' * (family in LEARNED_FORMS)}{' and '.join(positive)} must be above 0")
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
        sharing: dict[str, list[str]] = {}
        for name in (name for name in prior if name is not None):
            sharing.setdefault(describe_prior(prior[name]), []).append(name)
        named = []
        for text, names in sharing.items():
            is_long = len(names) > NAMES_SHOWN
            named += [f"{name}={text}" for name in ([f"{names[0]} and {len(names) - 1:,} more"] if is_long else names)]
        return "; ".join(([describe_prior(prior[None])] if None in prior else []) + named)
    if hasattr(prior, "describe"):
        return prior.describe()
    return f"{float(prior):.10g}" if is_number(prior) else as_text(prior) or type(prior).__name__


def written_down(prior: Any) -> str | float | None:
    """A number, or a prior's text. None for a prior that has none."""
    return float(prior) if is_number(prior) else None if hasattr(prior, "describe") else as_text(prior)


def written_priors(prior: Any) -> dict[str | None, str | float | None]:
    """A model's priors `written_down` by name, with those of the parameters of a built-in prior that learns."""
    priors = dict(prior) if isinstance(prior, Mapping) else {None: prior}
    written = {name: written_down(one) for name, one in priors.items()}
    if (text := getattr(priors.get(None), "text", None)) is not None:
        written |= {None: text} | {name: written_down(one) for name, one in priors[None].settings.items()}
    return written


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
