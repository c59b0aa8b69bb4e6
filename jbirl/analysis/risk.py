"""The posterior of a policy's regret, V*(start) − V^π(start).

Regret is computed as Σ u(s, a) · (V*(s) − Q*(s, a)) over the policy's discounted visits u. That needs one
solve a draw, and unlike a difference of two values it keeps its digits at a discount near 1.
"""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jbirl.analysis.batches import Draws
from jbirl.analysis.scenarios import Scenarios
from jbirl.errors import InputError
from jbirl.inference.diagnostics import effective_sample_size
from jbirl.inference.posterior import Posterior
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import as_probabilities, best_actions, start_distribution
from jbirl.mdp.solvers import Policy, Reward, occupancy, solve
from jbirl.model.rewards import Features

MIN_TAIL_DRAWS = 5

Start = str | int | Float[ArrayLike, " states"] | None
Visits = Float[np.ndarray, "states actions"]
Regrets = Float[np.ndarray, "chains draws"]


class TunedPolicy(np.ndarray):
    """A table [states, actions] tuned to the first half of the chains, so its risk leaves them out."""


@dataclasses.dataclass(frozen=True)
class Risk:
    """Summaries of a policy's regret. Each `_mcse` is a Monte Carlo standard error."""

    mean_regret: float
    regret_var: float
    """The value at risk: the regret's quantile at `level`."""
    regret_cvar: float
    """The mean of the worst 1 − `level` of the regrets."""
    mean_regret_mcse: float
    regret_var_mcse: float
    regret_cvar_mcse: float
    regret_var_bound: float
    """The true value at risk is below this with probability `confidence`. Infinite with too few draws."""
    level: float
    confidence: float
    draws: int

    @staticmethod
    def of(regrets: Regrets, level: float = 0.95, confidence: float = 0.95) -> Risk:
        check_share("level", level)
        check_share("confidence", confidence)
        ordered = np.sort(regrets, axis=None)

        def quantile(share: float) -> float:
            return float(ordered[np.clip(math.ceil(share * len(ordered) - 1e-9) - 1, 0, len(ordered) - 1)])

        var = quantile(level)
        excess = np.maximum(regrets - var, 0) / (1 - level)
        # A quantile's error is that of the share of draws below it, and they are worth this many.
        independent = max(1, int(effective_sample_size((regrets <= var).astype(float))))
        share_error = math.sqrt(level * (1 - level) / independent)
        rank = _bounding_rank(independent, level, confidence)
        # With hardly a draw beyond the quantile, their spread says nothing about its error.
        unknown = 0.0 if regrets.size * (1 - level) >= MIN_TAIL_DRAWS else math.inf
        return Risk(
            mean_regret=float(regrets.mean()),
            regret_var=var,
            regret_cvar=var + float(excess.mean()),
            mean_regret_mcse=_error_of_mean(regrets),
            regret_var_mcse=unknown + (quantile(level + share_error) - quantile(level - share_error)) / 2,
            regret_cvar_mcse=unknown + _error_of_mean(excess),
            regret_var_bound=max(var, quantile(rank / independent)) if rank <= independent else math.inf,
            level=level,
            confidence=confidence,
            draws=regrets.size,
        )

    def metrics(self) -> dict[str, float]:
        """Every field by name: the `metric, value` rows of `risk.csv`."""
        return dataclasses.asdict(self)

    def is_enough(self, max_regret: float) -> bool:
        """Whether the demonstrations suffice to say that the regret is at most `max_regret`."""
        if not max_regret >= 0:
            raise InputError(f"the largest acceptable regret must be 0 or more, got {max_regret}")
        return self.regret_var_bound <= max_regret

    def verdict(self, max_regret: float) -> str:
        """`is_enough` in plain words, with what to do if not."""
        var = f"the {100 * self.level:g}% value at risk"
        if self.is_enough(max_regret):
            return (
                f"These demonstrations are enough for a regret below {max_regret:g}: {var} is at most "
                f"{self.regret_var_bound:.4g}, with {100 * self.confidence:g}% confidence."
            )
        if self.regret_var <= max_regret:
            return (
                f"There are too few draws to promise a regret below {max_regret:g}: {var} is about "
                f"{self.regret_var:.4g}, but may be up to {self.regret_var_bound:.4g}. "
                "Extend the run to a higher ESS."
            )
        return (
            f"These demonstrations are not enough to promise this policy a regret below {max_regret:g}: "
            f"{var} is {self.regret_var:.4g}. `jbirl ask` ranks the states at which to demonstrate more."
        )


def assess_risk(
    posterior: Posterior,
    policy: Policy,
    *,
    level: float = 0.95,
    confidence: float = 0.95,
    start: Start = None,
    mdp: MDP | None = None,
    features: Features | None = None,
) -> Risk:
    """The mean, value at risk and CVaR of `regret`, with their errors and a bound on the value at risk."""
    check_share("level", level)
    check_share("confidence", confidence)
    return Risk.of(regret(posterior, policy, start=start, mdp=mdp, features=features), level, confidence)


def regret(
    posterior: Posterior,
    policy: Policy,
    *,
    start: Start = None,
    mdp: MDP | None = None,
    features: Features | None = None,
) -> Regrets:
    """The policy's regret under each draw, less the chains that a policy from `cvar_policy` was tuned to.

    `start` is a state's label or a distribution; by default it is uniform over the non-terminal states.
    """
    scenarios = Scenarios.of(posterior, mdp, features)
    draws = split_chains(posterior)[1] if isinstance(policy, TunedPolicy) else posterior.draws
    visits = pair_visits(scenarios.mdp, policy, start)
    return regrets_of(scenarios, draws.reshape(-1, draws.shape[-1]), visits[None]).reshape(draws.shape[:2])


def true_regret(
    mdp: MDP, reward: Reward, policy: Policy, *, start: Start = None, reward_on: RewardOn = "occupying"
) -> float:
    """The policy's regret under one known reward."""
    q = solve(mdp, reward, reward_on=reward_on).q
    with jax.enable_x64(True):
        return _regrets(q[None], pair_visits(mdp, policy, start)[None]).item()


def check_share(name: str, share: float) -> None:
    if not 0 < share < 1:
        raise InputError(f"the {name} must be above 0 and below 1, got {share}")


def split_chains(posterior: Posterior) -> list[Float[np.ndarray, "chains draws parameters"]]:
    """The chains to tune a policy to, and the independent rest to judge it by."""
    return np.split(posterior.draws, [len(posterior.draws) // 2])


def pair_visits(mdp: MDP, policy: Policy, start: Start) -> Visits:
    """The expected discounted number of times that each action is taken at each state."""
    table = np.asarray(as_probabilities(mdp, policy))
    return np.maximum(occupancy(mdp, table, start_distribution(mdp, start)), 0)[:, None] * table


def regrets_of(
    scenarios: Scenarios, draws: Draws, visits: Float[np.ndarray, "policies states actions"]
) -> Float[np.ndarray, "policies draws"]:
    with jax.enable_x64(True):
        return np.hstack([np.asarray(_regrets(q, visits))[:, :count] for q, count in scenarios.optima(draws)])


@jax.jit
def _regrets(
    q: Float[Array, "draws states actions"], visits: Float[Array, "policies states actions"]
) -> Float[Array, "policies draws"]:
    gap = jnp.where(best_actions(q) | (q == -jnp.inf), 0, q.max(axis=-1, keepdims=True) - q)
    return jnp.einsum("psa,dsa->pd", visits, gap)


def _error_of_mean(series: Regrets) -> float:
    return float(series.std() / math.sqrt(effective_sample_size(series)))


def _bounding_rank(count: int, level: float, confidence: float) -> int:
    """The lowest rank of `count` independent draws that is above the `level` quantile with `confidence`."""
    log_factorial = np.concatenate([[0], np.log(np.arange(1, count + 1)).cumsum()])
    below = np.arange(count + 1)
    log_binomial = log_factorial[-1] - log_factorial - log_factorial[::-1]
    mass = np.exp(log_binomial + below * math.log(level) + (count - below) * math.log1p(-level))
    return int(np.searchsorted(mass.cumsum(), confidence)) + 1
