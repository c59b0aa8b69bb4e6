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
from jbirl.inference.climbing import MAX_SIZE, Climber, Matrix, highest_summits
from jbirl.inference.groups import groups_of
from jbirl.inference.target import Points
from jbirl.model.model import Model
from jbirl.targets.types import TypeTarget


@pytree
class ClimbedTypes(TypeTarget):
    # A square root of the posterior's covariance, as far as it is known.
    root: Matrix

    def searched(self, seed: Sequence[int], count: int) -> tuple[Self, Points | None]:
        climber, groups = Climber(self), groups_of(count)
        middle = self.likelihood.types.alike(np.median(self.unconstrain(self.sample_prior(seed, 256)), axis=0))
        if not (summits := highest_summits(self, middle, seed)):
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
        return dataclasses.replace(self, root=root), np.array(starts)

    @property
    def first_factor(self) -> Matrix:
        return np.asarray(self.root)

    @property
    def warm_up_share(self) -> float:
        return SHORT_WARM_UP


@shortcut(PLAIN_PLANNER - {"lapse", "learned prior"} | {"types", "type_by", "tasks", "repeat"})
def target(model: Model, plain: TypeTarget) -> ClimbedTypes | None:
    """A hard maximum has kinks, which stop a climb."""
    if not (model.expert.soft and fitted.MAX_PARAMETERS < plain.size <= MAX_SIZE) or plain.likelihood.may_be_zero:
        return None
    return ClimbedTypes(**vars(plain), root=np.diag(plain.first_scale))
