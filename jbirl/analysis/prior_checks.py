"""Signs, after a fit, that the prior rather than the data decided a parameter, or a combination of several."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.combinations import FREE_VARIANCE, Tie, ties
from jbirl.core.labels import Labels, counted
from jbirl.core.wording import either
from jbirl.model.parameters.priors import NORMAL_IQR, PriorDraws, quartile_sd
from jbirl.posterior import Posterior

UNMOVED_SPREAD = 0.9
UNMOVED_SHIFT = 0.3
# A posterior cut off at or near its peak has its outer 5% within this many sds of the bound.
TOUCHING = 0.25
TAIL_SDS = 3.0
MIN_PRIOR_DRAWS = 256
NAMES_SHOWN, MEMBERS_SHOWN = 4, 8
DRAWS, DRAWS_A_PARAMETER = 20_000, 10


class Combinations(NamedTuple):
    """Parameters that the data do not tell apart. Each combination maps some of their names to coefficients."""

    parameters: tuple[str, ...]
    free: tuple[dict[str, float], ...]
    """Directions in which they move together as far as the prior lets them."""
    pinned: tuple[dict[str, float], ...]
    intervals: tuple[tuple[float, float, float], ...]
    """The mean and the 90% interval of each that is `pinned`."""

    def __str__(self) -> str:
        advice = "Their separate intervals rest on the prior; quote what is pinned, or drop one or add data."
        if len(self.parameters) > MEMBERS_SHOWN:
            return (
                f"Of {_listed(self.parameters)}, the data leave {counted(len(self.free), 'combination')} to the prior, "
                f"and pin {len(self.pinned):,}. Their separate intervals rest on the prior; "
                f"{either('', 'jbirl.')}check_priors(posterior).combinations lists both kinds."
            )
        pinned = (
            "{} at {} [{}, {}]".format(_sum(terms), *_to_its_width(*interval))
            for terms, interval in zip(self.pinned, self.intervals, strict=True)
        )
        return f"The data leave {_joined(map(_sum, self.free))} to the prior, and pin {_joined(pinned)}. {advice}"


class _Names(NamedTuple):
    unmoved: tuple[str, ...]
    at_bounds: tuple[str, ...]
    in_tail: tuple[str, ...]


class PriorChecks(_Names):
    """The names of the parameters that show each sign, and what the data leave free among several."""

    combinations: tuple[Combinations, ...] = ()
    has_free_level: bool = False
    """Whether the data leave the common level of rewards by state to the prior."""
    scaled_by: str | None = None
    """An inferred rationality, if the data pin only its products with the weights."""

    def messages(self) -> list[str]:
        """A sentence for each sign that some parameter shows."""
        forms = (
            "The data hardly moved {} from the prior.",
            "The draws of {} press against the prior's bounds; try wider ones.",
            "The draws of {} sit far in the prior's tail; try a wider prior.",
        )
        level = (
            "The data leave the common level of the rewards to the prior. Read the differences between states, and "
            "not whether one reward is above 0."
        )
        scale = (
            f"The data pin only the products of {self.scaled_by!r} with the weights, and leave the scale of each to "
            f"the prior. Quote those products or the weights' ratios, or fix {self.scaled_by!r}."
        )
        signs = [form.format(_listed(names)) for form, names in zip(forms, self, strict=True) if names]
        return [*map(str, self.combinations), *[level] * self.has_free_level, *[scale] * bool(self.scaled_by), *signs]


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
    floor, ceiling = _limits(problem, labels)
    at_low, at_high = at_low & (prior.low > floor), at_high & (prior.high < ceiling)

    def names(chosen: Bool[np.ndarray, " parameters"]) -> tuple[str, ...]:
        return tuple(labels[index] for index in np.flatnonzero(chosen))

    # A prior's own parameters are no findings: they follow the weights, and may well stay as they were.
    is_finding = ~np.isin(labels.to_array(), list(getattr(problem.layout.learned, "declared", ())))
    checks = PriorChecks(
        unmoved=names((spread > UNMOVED_SPREAD * prior_spread) & (shift < UNMOVED_SHIFT) & is_finding),
        at_bounds=names(at_low | at_high),
        in_tail=names((shift > TAIL_SDS) & ((median < lowest) | (median > highest))),
    )
    draws, by_state = (
        evenly_thinned(own.flat_draws, DRAWS).astype(float),
        posterior.part("reward").stop * (problem.reward is None),
    )
    if problem.demos.n_decisions or problem.preferences is not None:
        checks.scaled_by = _scaled_by(problem)
    if by_state > 1:
        level, before = (np.mean(some[:, :by_state], axis=1) for some in (draws, prior.draws))
        is_free = quartile_sd(level[:, None]) ** 2 > FREE_VARIANCE * quartile_sd(before[:, None]) ** 2
        checks.has_free_level = bool(is_free[0]) and not set(labels[:by_state]) <= set(checks.unmoved)
    # With fewer draws than this for each parameter, a covariance is mostly noise.
    draws, labels = draws[:, is_finding], Labels(names(is_finding))
    if 1 < len(labels) <= min(len(draws), len(prior.draws), posterior.diagnostics.ess_bulk.min()) / DRAWS_A_PARAMETER:
        found = ties(draws, PriorDraws(*(part[..., is_finding] for part in prior)), prior_spread[is_finding])
        # The common level alone is said more simply.
        found = [tie for tie in found if not (checks.has_free_level and _is_the_level(tie, by_state))]
        checks.combinations = tuple(_combinations(tie, labels, draws) for tie in found)
    return checks


def _scaled_by(problem: Any) -> str | None:
    """Evidence of one kind at a fixed rationality sets the scale for the other kind too."""
    has_both = problem.demos.n_decisions and problem.preferences is not None
    return None if has_both and "judge_alpha" not in problem.space.inferred else problem.pooled.scaled_by


def _is_the_level(tie: Tie, by_state: int) -> bool:
    return len(tie.free) == 1 and tie.members.max() < by_state and bool((tie.free > 0).all())


def _combinations(tie: Tie, labels: Labels, draws: Draws) -> Combinations:
    names, values = tuple(labels[at] for at in tie.members), draws[:, tie.members] @ tie.pinned.T
    free, pinned = (
        tuple({name: weight for name, weight in zip(names, row, strict=True) if weight} for row in rows.tolist())
        for rows in (tie.free, tie.pinned)
    )
    intervals = np.vstack([values.mean(axis=0), np.quantile(values, [0.05, 0.95], axis=0)]).T.tolist()
    return Combinations(names, free, pinned, tuple(map(tuple, intervals)))


def _limits(problem: Any, labels: Labels) -> Float[np.ndarray, "2 summarised"]:
    """What no prior could let each parameter go beyond. A lapse rate at 1 is still worth a word."""
    limits = np.tile([[-np.inf], [np.inf]], len(labels))
    layout = problem.layout if problem.mixture is None else problem.mixture.layout
    for name in layout.space.inferred:
        declared = layout.declared[name]
        limits[:, layout.space.index(name)] = declared.low, np.inf if name.split("[")[0] == "lapse" else declared.high
    ranges = {"sd(": (0, np.inf), "drift(": (0, np.inf), "cor(": (-1, 1), "share[": (0, 1), "switch[": (0, 1)}
    for at, name in enumerate(labels[layout.space.weights :], layout.space.weights):
        limits[:, at] = next((ends for start, ends in ranges.items() if name.startswith(start)), limits[:, at])
    return limits


def _listed(names: tuple[str, ...]) -> str:
    parts = [repr(name) for name in names[:NAMES_SHOWN]]
    if len(names) > NAMES_SHOWN:
        parts.append(f"{len(names) - NAMES_SHOWN:,} more")
    return _joined(parts)


def _joined(parts: Iterable[str]) -> str:
    *others, last = parts
    return " and ".join(filter(None, [", ".join(others), last]))


def _sum(terms: dict[str, float]) -> str:
    parts = (f"{'+' if x > 0 else '-'} {f'{abs(x):.8g} * ' * (abs(x) != 1)}{name!r}" for name, x in terms.items())
    return " ".join(parts).removeprefix("+ ")


def _to_its_width(mean: float, low: float, high: float) -> list[str]:
    decimals = max(0, 1 - math.floor(math.log10(high - low))) if high > low else 6
    return [f"{value:z.{decimals}f}" for value in (mean, low, high)]
