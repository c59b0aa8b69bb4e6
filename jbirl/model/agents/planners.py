"""Agents who know the world, and choose by the Q of their best plan."""

from __future__ import annotations

from typing import Any

from jaxtyping import Array, Float

from jbirl.core.errors import InputError
from jbirl.core.tracing import AnyArray, is_traced, namespace
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.solvers import Reward, Solution, solve
from jbirl.model.agents.agent import Agent, Memory
from jbirl.model.agents.choice_rule import log_policy
from jbirl.model.agents.learners import QLearning, Sarsa
from jbirl.model.agents.world import Situation
from jbirl.model.parameters.prior_text import is_prior


class Expert(Agent):
    """An agent whose logits are α·Q. `alpha`, `lapse` and `repeat` are each a number, or a prior.

    It does not plan for its habit or its lapses.
    """

    plans = True

    def __init__(self, *settings: Any, **named: Any) -> None:
        for method in ("number", "solve", "policy"):
            if getattr(type(self), method) is not getattr(Expert, method):
                raise InputError(
                    f"{type(self).__name__} overrides `{method}`, which the likelihood would not follow; "
                    "override `logits` instead"
                )
        if type(self) is Expert:
            raise InputError("an expert is a jbirl.Boltzmann or a jbirl.MaxEnt")
        super().__init__(*settings, **named)

    def logits(self, memory: Memory, here: Situation) -> Float[Array, " actions"]:
        return self.alpha * here.q

    @property
    def is_planner(self) -> bool:
        return type(self).logits is Expert.logits and self.is_stationary and self.declared == Expert.declared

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
        """The probability of each choice. With a habit, that of an episode's first decision."""
        if not self.is_planner:
            raise InputError(f"{self.name} has logits of its own, so use `Problem.expert_policy` or `jbirl.replay`")
        q, lapse = self.solve(mdp, reward, reward_on=reward_on).q, self.number("lapse")
        xp = namespace(q, lapse, self.alpha)
        legal = (q > -xp.inf) | (mdp.legal & ~mdp.safe)
        return xp.exp(log_policy(xp.asarray(q), legal, self.number("alpha"), lapse))


class Boltzmann(Expert):
    """Plans optimally and chooses noisily: V(s) = max Q(s, ·)."""

    name = "boltzmann"


class MaxEnt(Expert):
    """Plans for its own noise: V(s) = logsumexp(α·Q(s, ·)) / α. The logit dynamic discrete choice model."""

    name = "maxent"
    soft = True


EXPERTS: dict[str, type[Any]] = {kind.name: kind for kind in (Boltzmann, MaxEnt, QLearning, Sarsa)}
