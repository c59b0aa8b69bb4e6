"""The posterior of a policy's regret, V*(start) − V^π(start).

Regret is computed as Σ u(s, a) · (V*(s) − Q*(s, a)) over the policy's discounted visits u. That needs one
solve a draw, and unlike a difference of two values it keeps its digits at a discount near 1.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.special import bdtr

from jbirl.analysis.batches import Draws, chunks, visits_in
from jbirl.analysis.policy_search import lowest_mean_regret
from jbirl.analysis.policy_values import Probabilities
from jbirl.analysis.scenarios import Scenarios, require_finite
from jbirl.core.errors import InputError
from jbirl.inference.diagnostics import MIN_DRAWS, effective_sample_size
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import as_probabilities, best_actions, start_distribution
from jbirl.mdp.solvers import Policy, Reward, occupancy, solve
from jbirl.model.rewards import Features
from jbirl.posterior import Posterior

MIN_TAIL_DRAWS = 5
# A smaller relative gain is rounding, such as a policy's on its way through a file.
LEAST_GAIN = 1e-6

Start = str | int | Float[ArrayLike, " states"] | None
Visits = Float[np.ndarray, "states actions"]
Regrets = Float[np.ndarray, "chains draws"]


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
    def of(regrets: Float[ArrayLike, "*chains draws"], level: float = 0.95, confidence: float = 0.95) -> Risk:
        check_share("level", level)
        check_share("confidence", confidence)
        regrets = _by_chain(regrets)
        ordered = np.sort(regrets, axis=None)

        def quantile(share: float) -> float:
            return float(ordered[np.clip(math.ceil(share * len(ordered) - 1e-9) - 1, 0, len(ordered) - 1)])

        var = quantile(level)
        excess = np.maximum(regrets - var, 0) / (1 - level)
        # A quantile's error is that of the share of draws below it, and they are worth this many.
        independent = max(1, int(_effective_size((regrets <= var).astype(float))))
        share_error = math.sqrt(level * (1 - level) / independent)
        # The lowest rank among independent draws that is above the quantile with this confidence.
        rank = 1 + int(np.searchsorted(bdtr(np.arange(independent), independent, level), confidence))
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
        """Whether the data suffice to say that the regret is at most `max_regret`."""
        if not (isinstance(max_regret, numbers.Real) and max_regret >= 0):
            raise InputError(f"the largest acceptable regret must be 0 or more, got {max_regret}")
        return self.regret_var_bound <= max_regret

    def verdict(self, max_regret: float) -> str:
        """`is_enough` in plain words, with what to do if not."""
        var = f"the {100 * self.level:g}% value at risk"
        if self.is_enough(max_regret):
            return (
                f"These data are enough for a regret below {max_regret:g}: {var} is at most "
                f"{self.regret_var_bound:.4g}, with {100 * self.confidence:g}% confidence."
            )
        if self.regret_var <= max_regret:
            return (
                f"There are too few draws to promise a regret below {max_regret:g}: {var} is about "
                f"{self.regret_var:.4g}, but may be up to {self.regret_var_bound:.4g}. "
                "Extend the run to a higher ESS."
            )
        return (
            f"These data are not enough to promise this policy a regret below {max_regret:g}: "
            f"{var} is {self.regret_var:.4g}. `jbirl ask` ranks what to ask for next."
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
    """The mean, value at risk and CVaR of `regret`, with their errors and a bound on the value at risk.

    A policy that may have been tuned to the first half of the chains, as `cvar_policy`'s is, is judged by the others.
    """
    check_share("level", level)
    check_share("confidence", confidence)
    scenarios, draws = Scenarios.of(posterior, mdp, features), posterior.flat_draws
    table, begin = np.asarray(as_probabilities(scenarios.mdp, policy)), start_distribution(scenarios.mdp, start)
    policies = table, lowest_mean_regret(scenarios, draws, begin)
    regrets, of_mean_policy = regrets_of(scenarios, draws, policies, begin).reshape(2, *posterior.draws.shape[:2])
    return Risk.of(split_chains(regrets)[1] if _may_be_tuned(regrets, of_mean_policy) else regrets, level, confidence)


def regret(
    posterior: Posterior,
    policy: Policy,
    *,
    start: Start = None,
    mdp: MDP | None = None,
    features: Features | None = None,
) -> Regrets:
    """The policy's regret under each draw.

    `start` is a state's label or a distribution; by default it is uniform over the non-terminal states.
    """
    scenarios = Scenarios.of(posterior, mdp, features)
    table, begin = np.asarray(as_probabilities(scenarios.mdp, policy)), start_distribution(scenarios.mdp, start)
    return regrets_of(scenarios, posterior.flat_draws, [table], begin).reshape(posterior.draws.shape[:2])


def true_regret(
    mdp: MDP, reward: Reward, policy: Policy, *, start: Start = None, reward_on: RewardOn = "occupying"
) -> float:
    """The policy's regret under one known reward."""
    q = solve(mdp.unrolled, reward, reward_on=reward_on).q
    with jax.enable_x64(True):
        return _regrets(q[None], pair_visits(mdp.unrolled, policy, start)[None, None]).item()


def check_share(name: str, share: float) -> None:
    if not (isinstance(share, numbers.Real) and 0 < share < 1):
        raise InputError(f"the {name} must be above 0 and below 1, got {share!r}")


def split_chains(by_chain: Float[np.ndarray, "chains ..."]) -> list[Float[np.ndarray, "half ..."]]:
    """The chains to tune a policy to, and the independent rest to judge it by."""
    return np.split(by_chain, [len(by_chain) // 2])


def _may_be_tuned(regrets: Regrets, of_mean_policy: Regrets) -> bool:
    """Whether the CVaR on the tuning chains is below the mean policy's, at some level.

    Only a policy's numbers count, so this holds for every copy of a tuned one.
    """
    ours, untuned = (np.sort(split_chains(table)[0], axis=None)[::-1].cumsum() for table in (regrets, of_mean_policy))
    return bool((ours < (1 - LEAST_GAIN) * untuned).any())


def pair_visits(mdp: MDP, policy: Policy, start: Start) -> Visits:
    """The expected discounted number of times that each action is taken at each state."""
    table = np.asarray(as_probabilities(mdp, policy))
    return np.maximum(occupancy(mdp, table, start_distribution(mdp, start)), 0)[:, None] * table


def regrets_of(
    scenarios: Scenarios, draws: Draws, policies: Sequence[Probabilities], start: Float[np.ndarray, " states"]
) -> Float[np.ndarray, "policies draws"]:
    mdp, parts = scenarios.mdp, []
    if not scenarios.world_varies:
        visits = np.stack([pair_visits(mdp, policy, start)[None] for policy in policies])
    for chunk, count in chunks(mdp, draws):
        if scenarios.world_varies:
            worlds = scenarios.worlds(chunk)
            visits = np.stack([visits_in(mdp, policy, start, worlds)[..., None] * policy for policy in policies])
        with jax.enable_x64(True):
            require_finite(mdp, q := scenarios.optimum(chunk), start)
            parts.append(np.asarray(_regrets(q, visits))[:, :count])
    return np.hstack(parts)


@jax.jit
def _regrets(
    q: Float[Array, "draws states actions"], visits: Float[Array, "policies #draws states actions"]
) -> Float[Array, "policies draws"]:
    gap = q.max(axis=-1, keepdims=True) - q
    # No visits are made where the gap is infinite.
    gap = jnp.where(best_actions(q) | jnp.isinf(q) | jnp.isinf(gap), 0, gap)
    return (visits * gap).sum(axis=(2, 3))


def _error_of_mean(series: Regrets) -> float:
    return float(series.std() / math.sqrt(_effective_size(series))) if series.size > 1 else math.inf


def _by_chain(regrets: ArrayLike) -> Regrets:
    try:
        table = np.atleast_2d(np.asarray(regrets, float))
    except (TypeError, ValueError) as error:
        raise InputError(f"the regrets must be an array of numbers ({error})") from None
    if table.ndim != 2 or not table.size:
        raise InputError(f"expected regrets of the shape [chains, draws] or [draws], got {np.shape(regrets)}")
    if not np.isfinite(table).all():
        raise InputError("every regret must be a finite number")
    return table


def _effective_size(series: Regrets) -> float:
    # Chains too short to show their autocorrelation count as one draw each.
    return effective_sample_size(series) if series.shape[1] >= MIN_DRAWS else len(series)
