"""Models of the demonstrator: π(a | s) = (1 − lapse) · softmax(α·Q(s, ·)) + lapse / |A(s)|."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from jaxtyping import Float

from jbirl.digest import digest
from jbirl.errors import InputError
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import choice_policy
from jbirl.mdp.solvers import Reward, Solution, solve
from jbirl.model.parameters import check_setting, describe_setting, loaded_setting, saved_setting
from jbirl.model.prior_text import OnePrior, is_prior, prior_content
from jbirl.tracing import AnyArray, is_traced

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True)
class Expert:
    """`alpha`, `lapse` and `repeat` are each a number, or a prior under which they are inferred.

    `repeat` is added to the logit of the action that the episode took last. The expert does not plan for it.
    """

    name: ClassVar[str]
    soft: ClassVar[bool]

    alpha: float | OnePrior = 1.0
    lapse: float | OnePrior = 0.0
    repeat: float | OnePrior = 0.0

    def __post_init__(self) -> None:
        if not (hasattr(self, "name") and hasattr(self, "soft")):
            raise InputError("an expert is a jbirl.Boltzmann or a jbirl.MaxEnt")
        for method in ("number", "solve", "policy"):
            if getattr(type(self), method) is not getattr(Expert, method):
                raise InputError(f"{type(self).__name__} overrides `{method}`, which the likelihood would not follow")
        for name, setting in self.settings.items():
            check_setting(name, setting)

    @property
    def settings(self) -> dict[str, float | OnePrior]:
        return {"alpha": self.alpha, "lapse": self.lapse} | ({"repeat": self.repeat} if self.has_habit else {})

    @property
    def has_habit(self) -> bool:
        return is_prior(self.repeat) or is_traced(self.repeat) or bool(np.any(self.repeat != 0))

    @property
    def fingerprint(self) -> str:
        return digest(
            self.name, *(prior_content(one) if is_prior(one) else float(one) for one in self.settings.values())
        )

    def describe(self) -> str:
        return ", ".join([self.name, *(f"{name} {describe_setting(one)}" for name, one in self.settings.items())])

    def to_dataset(self) -> xr.Dataset | None:
        """None for a custom expert or prior."""
        import xarray as xr

        settings = {name: saved_setting(one) for name, one in self.settings.items()}
        if None in settings.values() or getattr(EXPERTS.get(self.name), "soft", None) != self.soft:
            return None
        return xr.Dataset(attrs={"expert": self.name, **settings})

    @staticmethod
    def from_dataset(saved: xr.Dataset) -> Expert:
        settings = (loaded_setting(saved.attrs.get(name, 0.0)) for name in ("alpha", "lapse", "repeat"))
        return EXPERTS[saved.attrs["expert"]](*settings)

    def number(self, name: str) -> float:
        setting = getattr(self, name)
        if is_prior(setting):
            raise InputError(f"{name} must be a number here, not a prior")
        return setting if is_traced(setting) else float(setting)

    def solve(self, mdp: MDP, reward: Reward, *, reward_on: RewardOn = "occupying") -> Solution:
        """The values that this expert acts on."""
        return solve(mdp, reward, reward_on=reward_on, alpha=self.number("alpha") if self.soft else None)

    def policy(
        self, mdp: MDP, reward: Reward, *, reward_on: RewardOn = "occupying"
    ) -> Float[AnyArray, "states actions"]:
        """With a habit, that of an episode's first decision."""
        q = self.solve(mdp, reward, reward_on=reward_on).q
        return choice_policy(q, self.number("alpha"), self.number("lapse"), legal=mdp.legal & ~mdp.safe)


class Boltzmann(Expert):
    """Plans optimally and chooses noisily: V(s) = max Q(s, ·)."""

    name = "boltzmann"
    soft = False


class MaxEnt(Expert):
    """Plans for its own noise: V(s) = logsumexp(α·Q(s, ·)) / α. The logit dynamic discrete choice model."""

    name = "maxent"
    soft = True


EXPERTS: dict[str, type[Expert]] = {expert.name: expert for expert in (Boltzmann, MaxEnt)}
