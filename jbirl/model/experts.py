"""Models of the demonstrator: π(a | s) = (1 − lapse) · softmax(α·Q(s, ·)) + lapse / |A(s)|."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from jbirl.errors import InputError
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import choice_policy
from jbirl.mdp.solvers import Reward, Solution, check_alpha, solve
from jbirl.model.priors import OnePrior, parse_prior
from jbirl.tracing import AnyArray

UPPER_BOUNDS = {"alpha": math.inf, "lapse": 1.0}


@dataclass(frozen=True)
class Expert:
    """`alpha` and `lapse` are each a number, or a prior under which they are inferred."""

    name: ClassVar[str]
    soft: ClassVar[bool]

    alpha: float | OnePrior = 1.0
    lapse: float | OnePrior = 0.0

    def __post_init__(self) -> None:
        inferred = self.priors()
        if "alpha" not in inferred:
            check_alpha(self.number("alpha"))
        if "lapse" not in inferred and not 0 <= self.number("lapse") < 1:
            raise InputError(f"the lapse rate must be at least 0 and below 1, got {self.lapse}")

    def priors(self) -> dict[str, dist.Distribution]:
        """The priors of those of `alpha` and `lapse` that are inferred."""
        priors = {}
        for name, high in UPPER_BOUNDS.items():
            setting = getattr(self, name)
            if isinstance(setting, str):
                priors[name] = parse_prior(setting, low=0.0, high=high)
            elif isinstance(setting, dist.Distribution):
                support = setting.support
                if np.min(getattr(support, "lower_bound", -math.inf)) < 0 or (
                    np.max(getattr(support, "upper_bound", math.inf)) > high
                ):
                    raise InputError(f"the prior of {name} must lie within [0, {high:g}]")
                priors[name] = setting
        return priors

    def number(self, name: str) -> float:
        setting = getattr(self, name)
        if isinstance(setting, str | dist.Distribution):
            raise InputError(f"{name} must be a number here, not a prior")
        return float(setting)

    def solve(self, mdp: MDP, reward: Reward, *, reward_on: RewardOn = "occupying") -> Solution:
        """The values that this expert acts on."""
        return solve(mdp, reward, reward_on=reward_on, alpha=self.number("alpha") if self.soft else None)

    def policy(
        self, mdp: MDP, reward: Reward, *, reward_on: RewardOn = "occupying"
    ) -> Float[AnyArray, "states actions"]:
        q = self.solve(mdp, reward, reward_on=reward_on).q
        return choice_policy(q, self.number("alpha"), self.number("lapse"))


class Boltzmann(Expert):
    """Plans optimally and chooses noisily: V(s) = max Q(s, ·)."""

    name = "boltzmann"
    soft = False


class MaxEnt(Expert):
    """Plans for its own noise: V(s) = logsumexp(α·Q(s, ·)) / α. The logit dynamic discrete choice model."""

    name = "maxent"
    soft = True


EXPERTS: dict[str, type[Expert]] = {expert.name: expert for expert in (Boltzmann, MaxEnt)}
