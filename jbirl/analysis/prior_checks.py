"""Signs, after a fit, that the prior rather than the data decided a parameter."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jbirl.inference.posterior import Posterior
from jbirl.labels import Labels
from jbirl.model.parameters import SETTINGS
from jbirl.model.priors import NORMAL_IQR, PriorDraws

UNMOVED_SPREAD = 0.9
UNMOVED_SHIFT = 0.3
# A posterior cut off at or near its peak has its outer 5% within this many sds of the bound.
TOUCHING = 0.25
TAIL_SDS = 3.0
MIN_PRIOR_DRAWS = 256
NAMES_SHOWN = 4


class PriorChecks(NamedTuple):
    """The names of the parameters that show each sign."""

    unmoved: tuple[str, ...]
    at_bounds: tuple[str, ...]
    in_tail: tuple[str, ...]

    def messages(self) -> list[str]:
        """A sentence for each sign that some parameter shows."""
        forms = (
            "The data hardly moved {} from the prior.",
            "The draws of {} press against the prior's bounds; try wider ones.",
            "The draws of {} sit far in the prior's tail; try a wider prior.",
        )
        return [form.format(_listed(names)) for form, names in zip(forms, self, strict=True) if names]


def check_priors(posterior: Posterior) -> PriorChecks:
    """Of the parameters in `summary`, so not of probabilities or of each subject's own."""
    problem, shown = posterior.require_problem(), posterior.summarised
    # Of a hierarchy's prior only the head is needed, which leaves the subjects out.
    whole = getattr(problem.joint_prior, "head", problem.joint_prior)
    prior = whole.sample([0], max(MIN_PRIOR_DRAWS, min(4096, 2**18 // whole.size)))
    prior = PriorDraws(*(part[..., shown] for part in prior))
    checkpoint = dataclasses.replace(posterior.checkpoint, draws=posterior.draws[..., shown])
    labels = Labels(posterior.parameters[index] for index in shown)
    own = dataclasses.replace(posterior, parameters=labels, checkpoint=checkpoint)
    lowest, prior25, prior50, prior75, highest = np.quantile(prior.draws, [0.005, 0.25, 0.5, 0.75, 0.995], axis=0)
    q05, q25, median, q75, q95 = own.quantiles(0.05, 0.25, 0.5, 0.75, 0.95)
    # A heavy-tailed prior has no sd, so quartiles stand in.
    has_sd = np.isfinite(prior.sd)
    prior_spread = np.where(has_sd, prior.sd, (prior75 - prior25) / NORMAL_IQR)
    spread = np.where(has_sd, own.sd, (q75 - q25) / NORMAL_IQR)
    shift = np.abs(median - prior50) / prior_spread

    # A uniform prior touches its bounds itself, so the draws must also have moved towards one.
    at_low = (q05 - prior.low < TOUCHING * spread) & (median < prior25)
    at_high = (prior.high - q95 < TOUCHING * spread) & (median > prior75)
    floor, ceiling = _limits(problem, len(shown))
    at_low, at_high = at_low & (prior.low > floor), at_high & (prior.high < ceiling)

    def names(chosen: Bool[np.ndarray, " parameters"]) -> tuple[str, ...]:
        return tuple(labels[index] for index in np.flatnonzero(chosen))

    return PriorChecks(
        unmoved=names((spread > UNMOVED_SPREAD * prior_spread) & (shift < UNMOVED_SHIFT)),
        at_bounds=names(at_low | at_high),
        in_tail=names((shift > TAIL_SDS) & ((median < lowest) | (median > highest))),
    )


def _limits(problem: Any, size: int) -> Float[np.ndarray, "2 summarised"]:
    """What no prior could let each parameter go beyond. A lapse rate at 1 is still worth a word."""
    limits = np.tile([[-np.inf], [np.inf]], size)
    for name in problem.space.inferred:
        if SETTINGS[name] is not None:
            limits[:, problem.space.index(name)] = 0, 1 if name == "discount" else np.inf
    if problem.sections.subjects:
        population, first = problem.population, size - problem.sections.population
        limits[0, first : first + population.sds] = 0
        limits[:, first + population.sds : first + population.first_effect - population.pooled] = [[-1], [1]]
    return limits


def _listed(names: tuple[str, ...]) -> str:
    parts = [repr(name) for name in names[:NAMES_SHOWN]]
    if len(names) > NAMES_SHOWN:
        parts.append(f"{len(names) - NAMES_SHOWN:,} more")
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
