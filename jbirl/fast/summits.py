"""Types with many weights each. Their posterior is stiff, and has a false mode wherever two types can trade a region.

Chains from the prior would take many minutes to reach a mode, and most would reach a false one. So they begin about
the highest of several climbs. Unless two of those agree, some begin at the next highest, and the run shows whether
chains can pass between them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jbirl.core.tracing import pytree
from jbirl.fast import fitted
from jbirl.fast.concave import SHORT_WARM_UP
from jbirl.fast.shortcut import PLAIN_PLANNER, shortcut
from jbirl.inference.climbing import MAX_SIZE, Climber, Matrix, Summit
from jbirl.inference.groups import groups_of
from jbirl.inference.target import Points, Target
from jbirl.model.model import Model
from jbirl.model.populations.types import Types
from jbirl.targets.target import ModelTarget
from jbirl.targets.types import TypeTarget

# Of the way from the middle of the prior to a draw from it, for each climb of a round.
SHARES, MAX_ROUNDS = (0.001, 0.001, 0.003, 0.01, 0.03, 0.1), 4
# In nats. A summit that is so little below another may hold as much mass.
NEARLY_AS_HIGH = 5.0


@pytree
class ClimbedTypes(TypeTarget):
    # A square root of the posterior's covariance, as far as it is known.
    root: Matrix
    share: float = 1.0

    def searched(self, seed: Sequence[int], count: int) -> tuple[Self, Points | None]:
        climber, groups = Climber(self), groups_of(count)
        if not (summits := highest_summits(self, self.likelihood.types, seed)):
            return self, None
        positions, levels = np.array([one.position for one in summits]), np.array([one.level for one in summits])
        relabelled = self.relabelling(np.array([climber.at(one).theta for one in positions]), levels, in_order=False)
        positions, root = positions if relabelled is None else relabelled(positions), summits[0].root
        offsets = np.random.default_rng(list(seed)).standard_normal((count, self.size)) @ root.T
        # The lowest of them too, since the climbs that reach the highest may be many.
        chosen = np.linspace(0, len(summits) - 1, len(groups)).round().astype(int)
        starts = [
            climber.at(positions[at] + offsets[one]).theta
            for at, own in zip(chosen, groups, strict=True)
            for one in own
        ]
        return dataclasses.replace(self, root=root, share=SHORT_WARM_UP), np.array(starts)

    @property
    def first_factor(self) -> Matrix:
        return np.asarray(self.root)

    @property
    def warm_up_share(self) -> float:
        return float(self.share)


def target(model: Model, plain: TypeTarget) -> ClimbedTypes | None:
    return ClimbedTypes(**vars(plain), root=np.diag(plain.first_scale)) if needs_climbs(model, plain) else None


@shortcut(PLAIN_PLANNER - {"lapse", "learned prior"} | {"types", "type_by", "tasks", "repeat"})
def needs_climbs(model: Model, target: ModelTarget) -> bool:
    """A hard maximum has kinks, which stop a climb. Types whose priors differ have a true mode for each numbering."""
    is_smooth = model.expert.soft and not target.likelihood.may_be_zero
    are_alike = model.mixture is not None and len(set(model.mixture.kinds)) == 1
    return is_smooth and are_alike and fitted.MAX_PARAMETERS < target.size <= MAX_SIZE


def highest_summits(target: Target, types: Types, seed: Sequence[int]) -> list[Summit]:
    """From the highest down: two, and any others that are nearly as high as the second.

    The types are alike in the middle of the prior. From close to there they come apart where the data differ most,
    which mostly leads to the best mode. The starts that are further out look for a better one.
    """
    climber, summits = Climber(target), list[Summit]()
    draws = target.unconstrain(target.sample_prior(seed, 256))
    middle = types.alike(np.median(draws, axis=0))
    for some in draws[: MAX_ROUNDS * len(SHARES)].reshape(MAX_ROUNDS, len(SHARES), -1):
        found = map(climber.climb, middle + np.array(SHARES)[:, None] * (some - middle))
        summits = sorted([*summits, *filter(None, found)], key=lambda summit: -summit.level)
        if not summits or (len(summits) > 1 and summits[1].level > summits[0].level - NEARLY_AS_HIGH):
            break
    return [one for one in summits if one.level > summits[:2][-1].level - NEARLY_AS_HIGH]
