"""Each draw's reward and world: in the fitted world, or in another that shares its states or features."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.analysis.batches import ChunkQ, Draws, Worlds, chunk_rows, chunks, evenly_thinned, solve_chunk
from jbirl.analysis.carried import Carried, inputs_of, with_fitted_states
from jbirl.analysis.planning import Planner
from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.tracing import in_precision
from jbirl.mdp.mdp import MDP
from jbirl.mdp.tasks import Tasks
from jbirl.model.dynamics import Dynamics
from jbirl.model.rewards import Features, RewardFunction, RewardMap, reward_map_in
from jbirl.posterior import Posterior
from jbirl.problem import Problem

if TYPE_CHECKING:
    from jbirl.fast.routes.optimum import RouteOptimum

Rewards = Float[np.ndarray, "draws states *actions"]
Coefficients = Float[np.ndarray, "draws coefficients"]
ByTransition = Float[np.ndarray, "draws transitions"]

# A listed move stays possible, however its probability was rounded.
LEAST_PROBABILITY = 1e-12
MAX_PROBABILITIES = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Scenarios:
    """A draw's reward is `basis @ coefficients(draw)`, or without a basis the coefficients themselves."""

    problem: Problem
    mdp: MDP
    """Unrolled, and with the mean of any inferred probabilities. Rewards are over the states of `mdp.rolled`."""
    basis: Float[np.ndarray, "places coefficients"] | None
    places: Int[np.ndarray, " places"] | None
    """Without a basis, where each of `mdp`'s states or pairs is in the fitted world's flattened reward."""
    discount_varies: bool = False
    """Whether each draw has its own discount. That of `mdp` is then the highest, and only chooses the solver."""
    dynamics: Dynamics | None = None
    """Each draw's own probabilities: those that the expert plans with and, if they `are_true`, the world's."""
    by_transition: Float[np.ndarray, "transitions coefficients"] | None = None
    """Features on transitions. The `basis` is their expectation in `mdp`."""
    carried: Carried | None = None
    """Where `mdp` has new states, whose rewards the prior draws."""

    @staticmethod
    def of(posterior: Posterior, mdp: MDP | None = None, features: Features | None = None) -> Scenarios:
        posterior.require_converged()
        for name in posterior.require_problem().expert.weighed[:1]:
            raise InputError(
                f"this run's reward includes the outcome {name!r}, and only the demonstrations say what an action pays "
                "of it, so there is no reward to plan with; `explain` and `predict` say what the learner does"
            )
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
        if mdp is not None and mdp.history != (column := problem.mdp.history):
            raise InputError(f"give the other world the fitted one's history, with jbirl.with_history(mdp, {column!r})")
        problem, draws = problem.in_task(), posterior.flat_draws
        if mdp is None or (mdp is problem.mdp and mdp.is_uncertain):
            mdp, dynamics = problem.mdp, problem.dynamics
        elif mdp.is_uncertain:
            raise InputError("the other world's probabilities are unknown; give them in a column 'probability'")
        else:
            dynamics = None
        if varies := "discount" in problem.space.inferred:
            highest = np.nan_to_num(_split(problem, draws)["discount"]).max()
            mdp = dataclasses.replace(mdp, discount=float(highest))
        is_pooled = "population" not in posterior.checkpoint.settings.fingerprint
        if (carried := Carried.of(problem, mdp, features, is_pooled=is_pooled)) is not None:
            found = Scenarios(problem, mdp.unrolled, None, None, varies, dynamics, None, carried)
            return found._with(found.mean_world(draws).probabilities) if found.probabilities_vary else found
        if features is not None and inputs_of(problem) is not None:
            features = None
        if features is not None:
            features = _own_features(problem, mdp, with_fitted_states(problem, mdp, features))
        elif isinstance(problem.reward, Features):
            features = _fitted_features(problem, problem.reward, mdp)
        basis, places = (None, _places(problem, mdp)) if features is None else (_basis(mdp, features), None)
        on_moves = None if features is None else features.by_transition
        found = Scenarios(problem, mdp.unrolled, basis, places, varies, dynamics, on_moves)
        return found._with(found.mean_world(draws).probabilities) if found.probabilities_vary else found

    @property
    def probabilities_vary(self) -> bool:
        return self.dynamics is not None and self.dynamics.are_true

    @property
    def world_varies(self) -> bool:
        """Whether draws differ in more than their rewards, so that a policy's visits differ too."""
        return self.discount_varies or self.probabilities_vary

    def worlds(self, draws: Draws, *, as_expert: bool = False) -> Worlds:
        """As they are, or as the expert believes them to be."""
        named = self.split(draws)
        if self.dynamics is None or not (as_expert or self.dynamics.are_true):
            return Worlds(named["discount"])
        return Worlds(named["discount"], self.normalised(self.dynamics.on_host(named["world"])))

    def normalised(self, probabilities: ByTransition) -> ByTransition:
        pair, positive = self.mdp.rolled.listed_moves.pair, np.maximum(probabilities, LEAST_PROBABILITY)
        return positive / np.add.reduceat(positive, np.flatnonzero(np.diff(pair, prepend=-1)), axis=1)[:, pair]

    def mean_world(self, draws: Draws, *, as_expert: bool = False) -> Worlds:
        """One row."""
        probabilities = None
        if self.dynamics is not None and (as_expert or self.dynamics.are_true):
            some = evenly_thinned(draws, max(1, MAX_PROBABILITIES // len(self.mdp.rolled.transitions.state)))
            parts = ((self.worlds(chunk, as_expert=True), count) for chunk, count in chunks(self.mdp, some))
            total = sum(worlds.probabilities[:count].sum(axis=0) for worlds, count in parts)  # type: ignore[index]
            probabilities = np.atleast_2d(total) / len(some)
        return Worlds(np.array([self.mean_discount(draws)]), probabilities)

    def in_mean_world(self, draws: Draws) -> Scenarios:
        """The draws' rewards, all at their mean discount and probabilities."""
        if not self.world_varies:
            return self
        discount, probabilities = self.mean_world(draws)
        fixed = self._with(probabilities, discount=float(discount[0]))
        return dataclasses.replace(fixed, discount_varies=False, dynamics=None)

    def _with(self, probabilities: Float[np.ndarray, "1 transitions"] | None, **changes: Any) -> Scenarios:
        if probabilities is not None:
            moves = self.mdp.rolled.transitions._replace(probability=probabilities[0])
            changes |= {"transitions": moves, "unknown": False}
        mdp = dataclasses.replace(self.mdp.rolled, **changes)
        basis = self.basis if self.by_transition is None else _expected(mdp, self.by_transition)
        return dataclasses.replace(self, mdp=mdp.unrolled, basis=basis)

    def split(self, draws: Draws) -> dict[str, Float[np.ndarray, "draws ..."]]:
        """The weights as `reward`, and `alpha`, `lapse` and `discount`, whether they were fixed or inferred."""
        named = _split(self.problem, draws)
        return named if self.discount_varies else named | {"discount": np.full(len(draws), self.mdp.discount)}

    def coefficients(self, draws: Draws) -> Coefficients:
        if self.carried is not None:
            return self.carried(draws)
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

    def rewards(self, draws: Draws) -> Rewards:
        probabilities = None if self.by_transition is None else self.worlds(draws).probabilities
        return self.rewards_of(self.coefficients(draws), probabilities)

    def rewards_of(self, coefficients: Coefficients, probabilities: ByTransition | None = None) -> Rewards:
        if self.by_transition is not None and probabilities is not None:
            flat = _by_pair(self.mdp.rolled, probabilities.T * (self.by_transition @ coefficients.T)).T
        else:
            flat = coefficients if self.basis is None else coefficients @ self.basis.T
        return flat.reshape(-1, *self.mdp.rolled.legal.shape) if self.problem.reward_on == "pair" else flat

    def collected(
        self,
        policy: Float[np.ndarray, "*rows states actions"],
        visits: Float[np.ndarray, "rows states"],
        probabilities: ByTransition | None = None,
    ) -> Float[np.ndarray, "rows coefficients"]:
        """What each coefficient is multiplied by in the value of a policy that makes these visits."""
        mdp, on = self.mdp.rolled, self.problem.reward_on
        by_place = visits if on == "occupying" else visits[..., None] * policy
        total = by_place.reshape(len(visits), self.mdp.n_states // mdp.n_states, -1).sum(axis=1)
        if on == "arrival" or self.by_transition is not None:
            state, action, next_state, known = mdp.transitions
            flows = total[:, state * mdp.n_actions + action] * (known if probabilities is None else probabilities)
            if self.by_transition is not None:
                return flows @ self.by_transition
            total = np.stack([np.bincount(next_state, flow, mdp.n_states) for flow in flows])
        return total if self.basis is None else total @ self.basis

    def mean_reward(self, draws: Draws) -> Float[np.ndarray, "states *actions"]:
        is_product = self.by_transition is not None and self.probabilities_vary
        if not (isinstance(self.problem.reward, RewardFunction) or is_product or self.carried):
            return self.rewards(draws.mean(axis=0, dtype=float, keepdims=True))[0]
        sums = (self.rewards(chunk)[:count].sum(axis=0) for chunk, count in chunks(self.mdp, draws))
        return sum(sums, np.zeros(())) / len(draws)

    def mean_discount(self, draws: Draws) -> float:
        return float(self.split(draws)["discount"].mean()) if self.discount_varies else self.mdp.discount

    def mean_optimum(self, draws: Draws, *, as_expert: bool = False) -> Float[np.ndarray, "states actions"]:
        """The mean reward's hard optimal Q, in the mean world or in the one that the expert believes in."""
        world, reward = self.mean_world(draws, as_expert=as_expert), self.mean_reward(draws)[None]
        if as_expert and self.by_transition is not None and not self.probabilities_vary:
            reward = self.rewards_of(self.coefficients(draws).mean(axis=0, keepdims=True), world.probabilities)
        # Filling a chunk with it is quicker than compiling a second solver.
        rows, _ = next(chunk_rows(self.mdp, 1))
        with jax.enable_x64(True):
            q = np.asarray(solve_chunk(self.mdp, reward[rows], self.problem.reward_on, world.take(rows)))[0]
        return self.to_act_on(q)

    def to_act_on(self, q: Float[np.ndarray, "*rows states actions"]) -> Float[np.ndarray, "*rows states actions"]:
        """Where a value is infinite, all safe actions tie."""
        return np.where(self.mdp.safe & (q == np.inf).any(axis=-1, keepdims=True), 0, q)

    def optimum(self, chunk: Draws, *, as_expert: bool = False) -> ChunkQ:
        """Each draw's optimal Q: hard and in its world, or as the expert plans. Use it with float64 enabled."""
        if as_expert and not self.problem.expert.is_planner:
            return self.planner(chunk.astype(float))
        softness = self.split(chunk)["alpha"] if as_expert and self.problem.expert.soft else None
        return self.solve(self.coefficients(chunk), self.worlds(chunk, as_expert=as_expert), softness)

    def solve(self, chunk: Coefficients, worlds: Worlds, softness: Float[np.ndarray, " chunk"] | None = None) -> ChunkQ:
        rewards = self.rewards_of(chunk, worlds.probabilities)
        if self._routes is not None:
            found = [
                self._routes(one, None if softness is None else float(softness[at])) for at, one in enumerate(rewards)
            ]
            if all(q is not None for q in found):
                return np.array(found)
        return solve_chunk(self.mdp, rewards, self.problem.reward_on, worlds, softness)

    @functools.cached_property
    def planner(self) -> Planner:
        self.problem.require_stationary("has no one policy")
        return Planner(self.problem, self.mdp)

    @functools.cached_property
    def _routes(self) -> RouteOptimum | None:
        if not self.mdp.is_large_network:
            return None
        from jbirl.fast.routes.optimum import RouteOptimum

        return RouteOptimum(self.mdp, self.problem.reward_on)

    def rough_optimum(self, chunk: Draws, tolerance: float) -> Float[np.ndarray, "chunk states actions"]:
        """The expert's Q, with logits right to `tolerance`. It seldom compiles anything."""
        from jbirl.analysis.numpy_solver import solve_in_numpy

        if self._routes is not None:
            with jax.enable_x64(True):
                return np.asarray(self.optimum(chunk, as_expert=True))
        alpha, (discount, probabilities) = self.split(chunk)["alpha"], self.worlds(chunk, as_expert=True)
        rewards, on = self.rewards_of(self.coefficients(chunk), probabilities), self.problem.reward_on
        softness = alpha if self.problem.expert.soft else None
        return solve_in_numpy(self.mdp, rewards, on, discount, softness, tolerance / alpha, probabilities)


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


def _by_pair(mdp: MDP, terms: Float[np.ndarray, "transitions columns"]) -> Float[np.ndarray, "pairs columns"]:
    """Sums over each pair's transitions, with 0 at illegal pairs."""
    table = np.zeros((mdp.legal.size, terms.shape[1]))
    table[mdp.legal.ravel()] = np.add.reduceat(terms, np.flatnonzero(np.diff(mdp.listed_moves.pair, prepend=-1)))
    return table


def _expected(mdp: MDP, features: Float[np.ndarray, "transitions features"]) -> Float[np.ndarray, "pairs features"]:
    return _by_pair(mdp, mdp.transitions.probability[:, None] * features)


def _basis(mdp: MDP, features: Features) -> Float[np.ndarray, "places features"]:
    if features.by_transition is not None:
        return _expected(mdp, features.by_transition)
    # Features need not be finite at illegal pairs.
    values = features.values if features.values.ndim == 2 else np.where(mdp.legal[..., None], features.values, 0.0)
    return values.reshape(-1, values.shape[-1])


def _fitted_features(problem: Problem, fitted: Features, mdp: MDP) -> Features:
    """At the states, pairs or transitions of `mdp`."""
    places, width = _places(problem, mdp), len(fitted.names)
    values = fitted.values.reshape(-1, width)[places].reshape(*mdp.legal.shape[: fitted.values.ndim - 1], width)
    if fitted.by_transition is None:
        return Features(values, fitted.names)
    state, column, next_state, _ = mdp.transitions
    there, action = np.divmod(places[state * mdp.n_actions + column], problem.mdp.n_actions)
    moves = problem.mdp.transition_of(there, action, _locate(mdp.states, problem.mdp.states)[next_state])
    for at in np.flatnonzero(moves < 0):
        raise InputError(
            f"action {mdp.action_label(state[at], column[at])!r} at state {mdp.states[state[at]]!r} does not lead to "
            f"{mdp.states[next_state[at]]!r} in the fitted world, so the reward of that move is unknown; "
            "give the other world's own features"
        )
    return Features(values, fitted.names, fitted.by_transition[moves])


def _locate(labels: Labels, known: Labels) -> Int[np.ndarray, " labels"]:
    return np.array([known.positions.get(label, -1) for label in labels])


def _places(problem: Problem, mdp: MDP) -> Int[np.ndarray, " places"]:
    fitted = problem.mdp
    remedy = "; give that world's own features" if isinstance(problem.reward, Features) else ""
    states = _locate(mdp.states, fitted.states)
    if (states < 0).any():
        raise InputError(
            f"state {mdp.states[states.argmin()]!r} of the other world is not in the fitted world, "
            f"so its reward is unknown{remedy}"
        )
    if problem.reward_on != "pair":
        return states
    state, column = np.nonzero(mdp.legal)
    action = _locate(mdp.action_names, fitted.action_names)[mdp.action_at(state, column)]
    there = fitted.column_of(states[state], action)
    for at in np.flatnonzero((there < 0) | ~fitted.legal[states[state], there]):
        raise InputError(
            f"action {mdp.action_label(state[at], column[at])!r} at state {mdp.states[state[at]]!r} of the other "
            f"world is not in the fitted world, so its reward is unknown{remedy}"
        )
    places = np.zeros(mdp.legal.shape, int)
    places[state, column] = states[state] * fitted.n_actions + there
    return places.ravel()


def _own_features(problem: Problem, mdp: MDP, features: Features) -> Features:
    """In the order of the fitted ones."""
    if not isinstance(features, Features):
        raise InputError("the other world's features must be jbirl.Features, with no tasks")
    if not isinstance(problem.reward, Features):
        raise InputError("features were given for the other world, but the run was not fitted with features")
    features = features.in_world(mdp)
    if features.values.ndim != problem.reward.values.ndim:
        kind = "state-action pairs" if problem.reward_on == "pair" else "states"
        raise InputError(f"the other world's features must be on {kind}, as the fitted ones are")
    names = problem.reward_parameters
    if missing := [name for name in names if name not in features.names.positions]:
        raise InputError(f"the other world's features lack {missing[0]!r}")
    if extra := [name for name in features.names if name not in names.positions]:
        raise InputError(f"the other world has an {names.unknown(extra[0], 'feature')}")
    # For its checks of the shape and the numbers.
    reward_map_in(mdp, features)
    order, on_moves = [features.names.positions[name] for name in names], features.by_transition
    if on_moves is not None and len(on_moves) != len(mdp.transitions.state):
        raise InputError(f"expected features for {len(mdp.transitions.state)} transitions, got {len(on_moves)}")
    return Features(features.values[..., order], names, None if on_moves is None else on_moves[:, order])
