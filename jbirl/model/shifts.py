"""How conditions and drift shift parameters:  g(θ in a regime) = g(θ) + Σ effect · x + the walk at its time.

The effects, each walk's sd and then the walks are entries of the pooled θ, between the settings and the world's own
parameters. Without them it is a *plain* θ, of which each regime has its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, as_label
from jbirl.core.tracing import AnyArray, namespace, pytree
from jbirl.data.conditions import Codes, Condition
from jbirl.model.parameters.layout import Layout
from jbirl.model.parameters.prior_text import is_number
from jbirl.model.parameters.priors import JointPrior, Normal, compact
from jbirl.model.parameters.scales import Scales
from jbirl.model.parameters.walks import Walks
from jbirl.model.populations.hierarchy import EFFECT, SD, prior_with_defaults
from jbirl.model.populations.population import Links, link_scales

Term = tuple[Any, Any]
"""An entry of θ, and what it is multiplied by, in each regime."""


@pytree
class Regimes:
    """From a pooled θ to the plain θ of each regime."""

    links: Links
    shifted: Int[AnyArray, " shifted"]
    # The plain θ's entries in the pooled one; and a regime's among those and then the shifted ones.
    plain: Int[AnyArray, " plain"]
    order: Int[AnyArray, " plain"]
    # As many terms for each shifted parameter. The place after θ's last holds 1.
    source: Int[AnyArray, "terms *regimes"]
    weight: Float[AnyArray, "terms *regimes"]

    def __call__(self, theta: Float[Any, "pooled *#regimes lanes"]) -> Float[Any, "plain *regimes lanes"]:
        xp, moved = namespace(theta), self.moved(theta)
        plain = xp.broadcast_to(theta[self.plain], (len(self.plain), *moved.shape[1:]))
        return xp.concatenate([plain, moved])[self.order]

    def moved(self, theta: Float[Any, "pooled *#regimes lanes"]) -> Float[Any, "shifted *regimes lanes"]:
        xp = namespace(theta)
        known = xp.concatenate([theta, xp.ones_like(theta[:1])])
        terms = xp.take_along_axis(known, self.source[..., None], axis=0) * self.weight[..., None]
        shift = terms.reshape(len(self.shifted), -1, *terms.shape[1:]).sum(1)
        return self.links.unlinked(self.links.linked(theta[self.shifted]) + shift)


class Shifts(NamedTuple):
    conditions: tuple[Condition, ...]
    plain: Layout
    shifted: list[list[str]]
    """By each condition."""
    effects: dict[str, tuple[str, float]]
    """Of each effect, the parameter that it shifts and that one's scale s."""
    scales: dict[str, float]
    """Of each plain parameter."""
    fixed: dict[str, float]
    names: Labels
    """Of the effects and the walks' sds that are inferred."""
    prior: JointPrior
    bounds: Float[np.ndarray, "2 plain"]

    @staticmethod
    def of(plain: Layout, conditions: tuple[Condition, ...], priors: Mapping[str, Any], modelled: int) -> Shifts:
        """`priors` replace defaults. Only the first so many parameters can be shifted."""
        places = [plain.chosen(one.shifted, modelled, f"be shifted by {one.column!r}", "shift") for one in conditions]
        shifted, survey = [[plain.names[at] for at in own] for own in places], plain.prior.survey()
        scales, bounds = link_scales(survey), np.array([survey.low, survey.high])
        effects, sds = dict[str, tuple[str, float]](), dict[str, float]()
        for one, own in zip(conditions, places, strict=True):
            if not len(own):
                raise InputError(f"the reward is fixed, so say what {one.column!r} shifts, as in NAME:{one.column}")
            for at, name in ((at, plain.names[at]) for at in own):
                effects |= {f"{name}:{effect}": (name, scales[at]) for effect in one.effects}
                if one.kind == "drift" and f"drift({name})" in sds:
                    raise InputError(f"{name} cannot drift over two columns, since it has one drift({name})")
                sds |= {f"drift({name})": scales[at]} if one.kind == "drift" else {}
        for name in priors.keys() - {*effects, *sds}:
            raise InputError(f"a prior is given for an {Labels([*effects, *sds]).unknown(name, 'parameter')}")

        of_effects, of_sds = np.array([scale for _, scale in effects.values()]), np.array(list(sds.values()))
        prior = prior_with_defaults([*effects], priors, EFFECT, lambda at: Normal(np.zeros(len(at)), of_effects[at]))
        prior = prior.extended(prior_with_defaults([*sds], priors, SD, lambda at: Scales(of_sds[at])))
        fixed = {name: float(one) for name, one in priors.items() if is_number(one)}
        names = Labels(name for name in (*effects, *sds) if name not in fixed)
        shifts = Shifts(
            conditions,
            plain,
            shifted,
            effects,
            dict(zip(plain.names, scales, strict=True)),
            fixed,
            names,
            prior,
            bounds,
        )
        limits.require_within(len(names) + shifts.n_steps, limits.MAX_SHIFTS, "effects and steps", "the conditions")
        return shifts

    @property
    def walks(self) -> list[tuple[Condition, list[str]]]:
        """Each column of times, and what drifts over it."""
        return [pair for pair in zip(self.conditions, self.shifted, strict=True) if pair[0].kind == "drift"]

    @property
    def n_steps(self) -> int:
        return sum(len(names) * (len(one.values) - 1) for one, names in self.walks)

    def added_to(self, layout: Layout, copies: Callable[[str], Sequence[str]] = lambda name: [name]) -> Layout:
        """The plain layout, or one in which a parameter has several `copies`, with the shifts in their place."""
        names, prior = [*layout.names, *self.names], layout.prior.extended(self.prior)
        for one, drifting in self.walks:
            known = Labels([*names, *(sds := [f"drift({name})" for name in drifting])])
            is_start = np.transpose([np.isin(names, list(copies(name))) for name in drifting])
            fixed, scales = [self.fixed.get(sd, 1.0) for sd in sds], [self.scales[name] for name in drifting]
            walks = Walks.of(prior, list(map(known.index, sds)), fixed, is_start, scales, one.values, one.counts)
            names += [_step(name, time) for name in drifting for time in one.values[1:]]
            prior = JointPrior.of(walks, len(names))
        size, first = layout.space.size, layout.space.size - layout.space.world
        order = np.r_[:first, size : len(names), first:size]
        place = np.argsort(order)
        return layout._replace(
            space=dataclasses.replace(layout.space, shifts=len(names) - size),
            names=Labels.of([names[at] for at in order], len(names), "parameter"),
            prior=JointPrior(prior.blocks, tuple(compact(place[list(at)].tolist()) for at in prior.indices)),
        )

    def regimes(self, pooled: Layout, codes: Codes, generator: np.random.Generator | None = None) -> Regimes:
        """With a `generator`, a walk at a time that was not fitted is drawn given the fitted times beside it."""
        terms, one = dict[str, list[Term]](), len(pooled.names)

        def term(name: str, weight: Any) -> Term:
            return (one, weight * self.fixed[name]) if name in self.fixed else (pooled.names.positions[name], weight)

        for condition, names, code in zip(self.conditions, self.shifted, np.moveaxis(codes, -1, 0), strict=True):
            for name in names:
                own = terms.setdefault(name, [])
                if condition.kind == "drift":
                    first = pooled.names.positions[_step(name, condition.values[1])]
                    own += _along_walk(condition, code, first, term(f"drift({name})", 1.0), generator)
                else:
                    effects = zip(condition.effects, condition.design(code), strict=True)
                    own += [term(f"{name}:{effect}", x) for effect, x in effects]
        width, blank = max(map(len, terms.values())), np.zeros(codes.shape[:-1], int)
        padded = [one for own in terms.values() for one in (*own, *[(0, 0.0)] * (width - len(own)))]
        source, weight = (np.array([one[part] + blank for one in padded]) for part in (0, 1))

        shifted = np.array([self.plain.names.positions[name] for name in terms])
        plain = np.array([*map(pooled.names.positions.get, self.plain.names)])
        order = np.arange(len(plain))
        order[shifted] = len(plain) + np.arange(len(shifted))
        return Regimes(Links.of(*self.bounds[:, shifted]), plain[shifted], plain, order, source, weight)


def is_of_shifts(conditions: Sequence[Condition], name: str) -> bool:
    """Whether a prior of this name is that of an effect, or of a walk's sd."""
    endings = tuple(f":{effect}" for one in conditions for effect in one.effects)
    return bool(conditions) and (name.startswith("drift(") or name.endswith(endings))


def _step(name: str, time: float) -> str:
    return f"change({name})[{as_label(time)}]"


def _along_walk(
    condition: Condition, time: np.ndarray, first: int, sd: Term, generator: np.random.Generator | None
) -> Iterator[Term]:
    """A Brownian bridge between the fitted times, and a free walk beyond them."""
    times = np.array(condition.values)
    after = np.searchsorted(times, time).clip(1, len(times) - 1)
    gap, inside = times[after] - times[after - 1], time.clip(times[0], times[-1])
    share = (inside - times[after - 1]) / gap
    yield first + (after - 2).clip(0), (1 - share) * (after > 1)
    yield first + after - 1, share
    if (variance := (share * (1 - share) * gap + abs(time - inside)) / (times[-1] - times[0])).any():
        if generator is None:
            raise InputError(f"the model's walk has no {condition.column} {as_label(time[variance > 0][0])}")
        yield sd[0], sd[1] * np.sqrt(variance) * generator.standard_normal(time.shape)
