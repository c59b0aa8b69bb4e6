"""Signs, after a fit, that the prior rather than the data decided a parameter."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jbirl.inference.posterior import Posterior
from jbirl.model.priors import NORMAL_IQR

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
    problem = posterior.require_problem()
    prior = problem.joint_prior.sample([0], max(MIN_PRIOR_DRAWS, min(4096, 2**18 // problem.space.size)))
    lowest, prior25, prior50, prior75, highest = np.quantile(prior.draws, [0.005, 0.25, 0.5, 0.75, 0.995], axis=0)
    q05, q25, median, q75, q95 = posterior.quantiles(0.05, 0.25, 0.5, 0.75, 0.95)
    # A heavy-tailed prior has no sd, so quartiles stand in.
    has_sd = np.isfinite(prior.sd)
    prior_spread = np.where(has_sd, prior.sd, (prior75 - prior25) / NORMAL_IQR)
    spread = np.where(has_sd, posterior.sd, (q75 - q25) / NORMAL_IQR)
    shift = np.abs(median - prior50) / prior_spread

    # A uniform prior touches its bounds itself, so the draws must also have moved towards one.
    at_low = (q05 - prior.low < TOUCHING * spread) & (median < prior25)
    at_high = (prior.high - q95 < TOUCHING * spread) & (median > prior75)
    # No prior could let a setting go below 0, or the discount above 1.
    for name in problem.space.inferred:
        index = problem.space.index(name)
        at_low[index] &= prior.low[index] > 0
        at_high[index] &= name != "discount" or prior.high[index] < 1

    def names(chosen: Bool[np.ndarray, " parameters"]) -> tuple[str, ...]:
        return tuple(posterior.parameters[index] for index in np.flatnonzero(chosen))

    return PriorChecks(
        unmoved=names((spread > UNMOVED_SPREAD * prior_spread) & (shift < UNMOVED_SHIFT)),
        at_bounds=names(at_low | at_high),
        in_tail=names((shift > TAIL_SDS) & ((median < lowest) | (median > highest))),
    )


def _listed(names: tuple[str, ...]) -> str:
    parts = [repr(name) for name in names[:NAMES_SHOWN]]
    if len(names) > NAMES_SHOWN:
        parts.append(f"{len(names) - NAMES_SHOWN:,} more")
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
