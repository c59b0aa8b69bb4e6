"""The reward and discount of each draw, in the fitted world or in another that shares its states or features."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl import limits
from jbirl.analysis.batches import ChunkQ, Draws, chunks, solve_chunk
from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.labels import Labels
from jbirl.mdp.mdp import MDP
from jbirl.model.problem import Problem
from jbirl.model.rewards import Features, RewardFunction, RewardMap, reward_model
from jbirl.tasks.tasks import Tasks
from jbirl.tracing import in_precision

if TYPE_CHECKING:
    from jbirl.routes.optimum import RouteOptimum


@dataclasses.dataclass(frozen=True, eq=False)
class Scenarios:
    """A draw's reward is `basis @ coefficients(draw)`, or without a basis the coefficients themselves."""

    problem: Problem
    mdp: MDP
    """Unrolled. Rewards are over the states of `mdp.rolled`."""
    basis: Float[np.ndarray, "places coefficients"] | None
    places: Int[np.ndarray, " places"] | None
    """Without a basis, where each of `mdp`'s states or pairs is in the fitted world's flattened reward."""
    discount_varies: bool = False
    """Whether each draw has its own discount. That of `mdp` is then the highest, and only chooses the solver."""

    @staticmethod
    def of(posterior: Posterior, mdp: MDP | None = None, features: Features | None = None) -> Scenarios:
        posterior.require_converged()
        return Scenarios.unchecked(posterior, mdp, features)

    @staticmethod
    def unchecked(posterior: Posterior, mdp: MDP | None = None, features: Features | None = None) -> Scenarios:
        """As `of`, also for a run that has not converged."""
        problem = posterior.require_problem()
        if own := getattr(problem, "scenarios", None):
            return own
        if isinstance(problem.mdp, Tasks) and len(problem.mdp) > 1:
            example = f"posterior.in_task({problem.mdp.names[0]!r})"
            raise InputError(f"this run has {len(problem.mdp):,} tasks, so choose one first, as in {example}")
        if isinstance(mdp, Tasks):
            raise InputError("the other world must be one world, with no tasks")
        problem = problem.in_task()
        mdp = problem.mdp if mdp is None else mdp
        if varies := "discount" in problem.space.inferred:
            highest = np.nan_to_num(_split(problem, posterior.flat_draws)["discount"]).max()
            mdp = dataclasses.replace(mdp, discount=float(highest))
        if features is not None:
            table = _own_features(problem, mdp, features)
        elif isinstance(problem.reward, Features):
            values = problem.reward.values
            table = values.reshape(-1, values.shape[-1])[_places(problem, mdp)]
        else:
            return Scenarios(problem, mdp.unrolled, None, _places(problem, mdp), varies)
        # Features need not be finite at illegal pairs.
        basis = np.where(mdp.legal.reshape(-1, 1), table, 0.0) if problem.reward_on == "pair" else table
        return Scenarios(problem, mdp.unrolled, basis, None, varies)

    def split(self, draws: Draws) -> dict[str, Float[np.ndarray, "draws ..."]]:
        """The weights as `reward`, and `alpha`, `lapse` and `discount`, whether they were fixed or inferred."""
        named = _split(self.problem, draws)
        return named if self.discount_varies else named | {"discount": np.full(len(draws), self.mdp.discount)}

    def coefficients(self, draws: Draws) -> Float[np.ndarray, "draws coefficients"]:
        weights = self.split(draws)["reward"].astype(float)
        if self.places is None:
            return weights
        if not isinstance(self.problem.reward, RewardFunction):
            return weights[:, self.places]
        with jax.enable_x64(True):
            parts = [
                np.asarray(_rewards(in_precision(self.problem.reward_map), chunk), float)[:count]
                for chunk, count in chunks(self.mdp, weights)
            ]
        flat = np.concatenate(parts).reshape(len(draws), -1)[:, self.places]
        return np.where(self.mdp.rolled.legal.ravel(), flat, 0.0) if self.problem.reward_on == "pair" else flat

    def rewards(self, draws: Draws) -> Float[np.ndarray, "draws states *actions"]:
        return self.rewards_of(self.coefficients(draws))

    def rewards_of(
        self, coefficients: Float[np.ndarray, "draws coefficients"]
    ) -> Float[np.ndarray, "draws states *actions"]:
        flat = coefficients if self.basis is None else coefficients @ self.basis.T
        return flat.reshape(-1, *self.mdp.rolled.legal.shape) if self.problem.reward_on == "pair" else flat

    def collected(
        self, policy: Float[np.ndarray, "states actions"], visits: Float[np.ndarray, "rows states"]
    ) -> Float[np.ndarray, "rows coefficients"]:
        """What each coefficient is multiplied by in the value of a policy that makes these visits."""
        if self.problem.reward_on == "pair":
            visits = (visits[..., None] * policy).reshape(len(visits), -1)
        elif self.problem.reward_on == "arrival":
            state, action, next_state, probability = self.mdp.transitions
            flows = (row[state] * policy[state, action] * probability for row in visits)
            visits = np.stack([np.bincount(next_state, flow, self.mdp.n_states) for flow in flows])
        visits = visits.reshape(len(visits), self.mdp.n_states // self.mdp.rolled.n_states, -1).sum(axis=1)
        return visits if self.basis is None else visits @ self.basis

    def mean_reward(self, draws: Draws) -> Float[np.ndarray, "states *actions"]:
        if not isinstance(self.problem.reward, RewardFunction):
            return self.rewards(draws.mean(axis=0, dtype=float, keepdims=True))[0]
        sums = (self.rewards(chunk[:count]).sum(axis=0) for chunk, count in chunks(self.mdp, draws))
        return sum(sums, np.zeros(())) / len(draws)

    def mean_discount(self, draws: Draws) -> float:
        return float(self.split(draws)["discount"].mean()) if self.discount_varies else self.mdp.discount

    def at_mean_discount(self, draws: Draws) -> Scenarios:
        if not self.discount_varies:
            return self
        mdp = dataclasses.replace(self.mdp.rolled, discount=self.mean_discount(draws)).unrolled
        return dataclasses.replace(self, mdp=mdp, discount_varies=False)

    def mean_optimum(self, draws: Draws) -> Float[np.ndarray, "states actions"]:
        """The mean reward's hard optimal Q, at the mean discount. Where it is infinite, all safe actions tie."""
        # Filling a chunk with it is quicker than compiling a second solver.
        rewards, _ = next(chunks(self.mdp, self.mean_reward(draws)[None]))
        discount = np.full(len(rewards), self.mean_discount(draws))
        with jax.enable_x64(True):
            q = np.asarray(solve_chunk(self.mdp, rewards, self.problem.reward_on, discount))[0]
        return np.where(self.mdp.safe & (q == np.inf).any(axis=1, keepdims=True), 0, q)

    def optimum(self, chunk: Draws, *, as_expert: bool = False) -> ChunkQ:
        """Each draw's optimal Q: hard, or as the expert plans. Use it with float64 enabled."""
        named = self.split(chunk)
        softness = named["alpha"] if as_expert and self.problem.expert.soft else None
        rewards = self.rewards(chunk)
        if self._routes is not None:
            found = [
                self._routes(one, None if softness is None else float(softness[at])) for at, one in enumerate(rewards)
            ]
            if all(q is not None for q in found):
                return np.array(found)
        return solve_chunk(self.mdp, rewards, self.problem.reward_on, named["discount"], softness)

    @functools.cached_property
    def _routes(self) -> RouteOptimum | None:
        if not self.mdp.is_large_network:
            return None
        from jbirl.routes.optimum import RouteOptimum

        return RouteOptimum(self.mdp, self.problem.reward_on)

    def rough_optimum(self, chunk: Draws, tolerance: float) -> Float[np.ndarray, "chunk states actions"]:
        """The expert's Q, with logits right to `tolerance`. It seldom compiles anything."""
        from jbirl.analysis.numpy_solver import solve_in_numpy

        if self._routes is not None:
            with jax.enable_x64(True):
                return np.asarray(self.optimum(chunk, as_expert=True))
        named, on = self.split(chunk), self.problem.reward_on
        softness = named["alpha"] if self.problem.expert.soft else None
        return solve_in_numpy(
            self.mdp, self.rewards(chunk), on, named["discount"], softness, tolerance / named["alpha"]
        )


def require_finite(mdp: MDP, q: ChunkQ, start: Float[np.ndarray, " states"]) -> None:
    if mdp.may_not_end and (infinite := (np.asarray(q) == np.inf).any(axis=(0, 2)) & (start > 0)).any():
        raise InputError(
            f"under some draws a cycle pays that can be reached from state {mdp.states[infinite.argmax()]!r}, so "
            "the regret from there is infinite; start from a state that the demonstrations can reach"
        )


def _split(problem: Problem, draws: Draws) -> dict[str, Float[np.ndarray, "draws ..."]]:
    named = problem.space.split(draws)
    # A draw that was stored in float32 may have been rounded up to 1.
    return named | {"discount": np.minimum(named["discount"].astype(float), limits.MAX_DISCOUNT)}


@jax.jit
def _rewards(reward: RewardMap, weights: Float[Array, "chunk weights"]) -> Float[Array, "chunk states *actions"]:
    return jax.vmap(reward)(weights)


def _places(problem: Problem, mdp: MDP) -> Int[np.ndarray, " places"]:
    fitted = problem.mdp
    remedy = "; give that world's own features" if isinstance(problem.reward, Features) else ""

    def locate(labels: Labels, known: Labels) -> Int[np.ndarray, " labels"]:
        return np.array([known.positions.get(label, -1) for label in labels])

    states = locate(mdp.states, fitted.states)
    if (states < 0).any():
        raise InputError(
            f"state {mdp.states[states.argmin()]!r} of the other world is not in the fitted world, "
            f"so its reward is unknown{remedy}"
        )
    if problem.reward_on != "pair":
        return states
    state, column = np.nonzero(mdp.legal)
    action = locate(mdp.action_names, fitted.action_names)[mdp.action_at(state, column)]
    there = fitted.column_of(states[state], action)
    for at in np.flatnonzero((there < 0) | ~fitted.legal[states[state], there]):
        raise InputError(
            f"action {mdp.action_label(state[at], column[at])!r} at state {mdp.states[state[at]]!r} of the other "
            f"world is not in the fitted world, so its reward is unknown{remedy}"
        )
    places = np.zeros(mdp.legal.shape, int)
    places[state, column] = states[state] * fitted.n_actions + there
    return places.ravel()


def _own_features(problem: Problem, mdp: MDP, features: Features) -> Float[np.ndarray, "places features"]:
    if not isinstance(features, Features):
        raise InputError("the other world's features must be jbirl.Features, with no tasks")
    if not isinstance(problem.reward, Features):
        raise InputError("features were given for the other world, but the run was not fitted with features")
    if features.values.ndim != problem.reward.values.ndim:
        kind = "state-action pairs" if problem.reward_on == "pair" else "states"
        raise InputError(f"the other world's features must be on {kind}, as the fitted ones are")
    names = problem.reward_parameters
    if missing := [name for name in names if name not in features.names.positions]:
        raise InputError(f"the other world's features lack {missing[0]!r}")
    if extra := [name for name in features.names if name not in names.positions]:
        raise InputError(f"the other world has an {names.unknown(extra[0], 'feature')}")
    # For its checks of the shape and the numbers.
    reward_model(mdp, features, problem.reward_on)
    return features.values[..., [features.names.positions[name] for name in names]].reshape(-1, len(names))
