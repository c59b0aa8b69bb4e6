"""What each member's draws predict in its situations. Members who have few draws share their solves."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jbirl.analysis.batches import Draws, chunk_rows, chunks
from jbirl.analysis.choices import log_sum
from jbirl.analysis.filtering import ByType
from jbirl.analysis.numpy_solver import solve_in_numpy
from jbirl.analysis.pointwise import Pointwise, Tile, own_draws
from jbirl.analysis.scenarios import Scenarios
from jbirl.analysis.situations import Probabilities
from jbirl.analysis.tasks import Menus, Part
from jbirl.core.stacking import grown
from jbirl.core.tracing import in_precision
from jbirl.data.conditions import Source, regimes_in
from jbirl.mdp.kernel import BARRED
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import greedy_policy
from jbirl.model.evidence.sequences import life_of_each_row
from jbirl.model.regimes import laid_out, padded
from jbirl.posterior import Posterior

VALUES_AT_ONCE, NOT_WORTH_COMPILING, SWEEPS_OF_A_SOLVE = 2**19, 2**21, 100

LogOutcomes = Float[np.ndarray, "draws situations outcomes"]


class Forecast(Pointwise):
    """With a `tolerance` for the logits, worlds are solved in NumPy, which spares a compilation."""

    def __init__(self, posterior: Posterior, part: Part, draws: Draws, tolerance: float | None = None) -> None:
        self.whole, self.part, self.draws = posterior.require_problem(), part, draws
        self.tolerance = part.tolerance if tolerance is None else tolerance
        self.situations = part.situations
        self.rows, self.observation = part.rows, part.situations.observation
        self.edges = part.situations.observation_edges
        # The solver must suit the highest discount of any member.
        patient = [own[part.problem.space.split(own)["discount"].argmax()] for own in map(self.own, self.members)]
        checkpoint = dataclasses.replace(posterior.checkpoint, draws=np.array([patient]))
        facts = {"parameters": part.problem.parameters, "sections": part.problem.sections, "checkpoint": checkpoint}
        self.scenarios = Scenarios.unchecked(dataclasses.replace(posterior, problem=part.problem, **facts))  # type: ignore[arg-type]

    @property
    def members(self) -> range:
        return range(len(self.part.members))

    def own(self, member: int) -> Draws:
        return own_draws(self.whole, self.draws, self.part.members[member])

    def tiles(self, members: range) -> Iterator[Tile]:
        situations = self.situations
        for member, draws, log_outcomes in self.outcomes(members):
            own, seen = situations.of_member(member)
            yield Tile(seen, draws, log_outcomes[:, situations.situation[seen] - own.start, situations.column[seen]])

    def outcomes(self, members: range) -> Iterator[tuple[int, slice, LogOutcomes]]:
        """The log probability of every outcome, for each member and some of its draws in turn."""
        for member, first, theta, q in self._solved(members):
            own = self.situations.of_member(member)[0]
            size = max(1, 2 * VALUES_AT_ONCE // ((own.stop - own.start) * self.situations.width))
            for at in range(0, len(theta), size):
                some = theta[at : at + size]
                named, probabilities = self.scenarios.split(some), self.probabilities(some)
                log_outcomes = self.situations.log_outcomes(own, q[at : at + size], named, probabilities)
                yield member, slice(first + at, first + at + len(some)), log_outcomes

    def misses(self) -> Float[np.ndarray, " observations"]:
        """The 0-1 loss of each: a planner's under its member's mean reward, any other's by the likeliest outcome."""
        if not self.whole.expert.is_planner:
            return self._misses_of_likeliest()
        found, situations = [], self.situations
        for rows, count in chunk_rows(self.scenarios.mdp, len(self.members)):
            q = self._mean_optima(members := range(rows[0], rows[0] + count))
            policies = np.asarray(greedy_policy(q.reshape(-1, q.shape[-1])), float).reshape(q.shape)
            for member, policy in zip(members, policies, strict=True):
                found.append(situations.misses(situations.of_member(member)[1], policy, self.mean_probabilities))
        return np.concatenate(found)

    def _misses_of_likeliest(self) -> Float[np.ndarray, " observations"]:
        situations, totals = self.situations, np.zeros((len(self.situations.place), self.situations.width))
        for member, _, log_outcomes in self.outcomes(self.members):
            totals[situations.of_member(member)[0]] += np.exp(log_outcomes).sum(axis=0)
        is_likeliest = np.isclose(totals, totals.max(axis=1, keepdims=True))
        return 1 - (is_likeliest / is_likeliest.sum(axis=1, keepdims=True))[situations.situation, situations.column]

    def probabilities(self, theta: Draws) -> Probabilities:
        """Those by which the world moves, in one row if they are known or no move needs them."""
        problem = self.part.problem
        if problem.dynamics is None or not problem.dynamics.are_true or self.situations.decisions.moves is None:
            return problem.mdp.transitions.probability[None]
        return problem.dynamics.on_host(problem.space.split(theta)["world"])

    @functools.cached_property
    def mean_probabilities(self) -> Float[np.ndarray, " transitions"]:
        return self.probabilities(self.draws.mean(axis=0, dtype=float, keepdims=True))[0]

    def _solved(self, members: range) -> Iterator[tuple[int, int, Draws, Float[np.ndarray, "draws states actions"]]]:
        mdp, count = self.scenarios.mdp, len(self.draws)
        chunk = len(next(chunk_rows(mdp, 1))[0])
        size = chunk * max(1, VALUES_AT_ONCE // (chunk * mdp.legal.size))
        together = max(1, size // count)
        for group in (members[at : at + together] for at in range(0, len(members), together)):
            thetas = np.array([self.own(member) for member in group])
            for first in range(0, count, size):
                some = thetas[:, first : first + size].astype(float)
                q = self._optimum(some.reshape(-1, some.shape[-1])).reshape(*some.shape[:2], *mdp.legal.shape)
                for at, member in enumerate(group):
                    yield member, first, some[at], q[at]

    def _optimum(self, lanes: Draws) -> Float[np.ndarray, "lanes states actions"]:
        scenarios, mdp, tolerance = self.scenarios, self.scenarios.mdp, self.tolerance
        if not self.whole.expert.is_planner:
            return self._planned(lanes)
        if isinstance(self.part.problem, Menus) or mdp.is_large_network:
            return scenarios.rough_optimum(lanes, 0.0)
        is_few = len(self.members) * len(self.draws) * mdp.legal.size <= NOT_WORTH_COMPILING
        if (mdp.rolled.levels is not None or mdp.rolled.horizon is not None) and (is_few or tolerance is not None):
            # One pass is exact, and mostly overhead, whereas sweeps are fastest within the processor's cache.
            return scenarios.rough_optimum(lanes, 0.0)
        if tolerance is None or _has_infinite_values(mdp):
            return self._planned(lanes)
        return np.concatenate(
            [scenarios.rough_optimum(chunk[:count], tolerance) for chunk, count in chunks(mdp, lanes)]
        )

    def _planned(self, lanes: Draws) -> Float[np.ndarray, "lanes states actions"]:
        planner = self.scenarios.planner
        return np.concatenate([planner(chunk)[:count] for chunk, count in chunks(self.scenarios.mdp, lanes)])

    def _mean_optima(self, members: range) -> Float[np.ndarray, "members states actions"]:
        scenarios, draws = self.scenarios, list(map(self.own, members))
        is_plain = not (
            isinstance(self.part.problem, Menus) or scenarios.dynamics or _has_infinite_values(scenarios.mdp)
        )
        is_large = scenarios.mdp.legal.size * SWEEPS_OF_A_SOLVE > NOT_WORTH_COMPILING
        if not is_plain or (is_large and len(self.members) == 1 and self.tolerance is None):
            return np.array([scenarios.mean_optimum(own, as_expert=True) for own in draws])
        rewards, discounts = (np.array(list(map(of, draws))) for of in (scenarios.mean_reward, scenarios.mean_discount))
        return solve_in_numpy(scenarios.mdp, rewards, scenarios.problem.reward_on, discounts)


class SequenceForecast(Forecast):
    """Of an agent that is not stationary. Each decision is a situation, and each subject's memory starts afresh."""

    def outcomes(self, members: range) -> Iterator[tuple[int, slice, LogOutcomes]]:
        situations, mdp = self.situations, self.situations.mdp
        for member, draws, logs in self.along(members, _log_policies):
            state = situations.state[situations.of_member(member)[0], None]
            logs = logs[mdp.action_at(state, np.arange(situations.width)[None]), np.arange(len(state))[:, None]]
            is_possible = mdp.legal[state[:, 0], :, None] & (logs > BARRED / 2)
            yield member, draws, np.moveaxis(np.where(is_possible, logs, -np.inf), -1, 0)

    def along(self, members: range, function: Callable[..., Any]) -> Iterator[tuple[int, slice, Any]]:
        """A `function` that is called as `_log_policies` is, whose results then end in [situations, draws]."""
        problem, situations, count = self.part.problem, self.situations, len(self.draws)
        decisions, sizes = situations.decisions, np.diff(situations.edges)
        # Lives are padded to one length, so that they share a program.
        life = life_of_each_row(decisions.table, problem.expert)
        steps = np.bincount(life).max()
        with jax.enable_x64(True):
            bare = dataclasses.replace(problem.plain_likelihood, space=problem.space.plain, evidence=())
            likelihood = jax.device_put(in_precision(bare))
        codes, regime = regimes_in(problem.conditions, Source.all_of(decisions, None))
        room = max(len(np.unique(regime[situations.row[situations.of_member(one)[0]]])) for one in self.members)
        for member in members:
            own = situations.of_member(member)[0]
            rows, back = np.unique(situations.row[own], return_inverse=True)
            sequences, position = problem.sequences_of(decisions.among(rows))
            width = sequences.counts.shape[1] if problem.expert.remembers else sizes.max()
            step, sequence = np.divmod(position[back], sequences.counts.shape[1])
            present, in_regime = np.unique(regime[rows], return_inverse=True)
            parts = sequences, laid_out(in_regime, sequences, position) if problem.conditions else None
            sequences, in_regime = jax.tree.map(functools.partial(grown, shape=(steps, width)), parts)
            theta = self.own(member).astype(float)
            size = max(steps * width * len(problem.places.actions), room * problem.places.legal.size)
            lanes = int(np.clip(4 * VALUES_AT_ONCE // size, 1, count))
            for first in range(0, count, lanes):
                some = theta[np.minimum(np.arange(first, first + lanes), count - 1)].T
                if problem.conditions:
                    # Each draw has its own copy of the regimes, and so its own walk to any new time.
                    copies = padded(codes[present], room).repeat(lanes, 0)
                    some = problem.regimes(copies, np.random.default_rng(first))(np.tile(some, room)[..., None])[..., 0]
                with jax.enable_x64(True):
                    one = dataclasses.replace(likelihood, evidence=(in_precision(sequences),))
                    found, tree = jax.tree.flatten(function(one, some, in_regime, room))
                found = [np.asarray(table)[..., step, sequence, : count - first] for table in found]
                yield member, slice(first, min(first + lanes, count)), jax.tree.unflatten(tree, found)


class TypeForecast(Forecast):
    """Each decision is a situation, in which the types are weighed by the decisions before it."""

    def __init__(self, posterior: Posterior, part: Part, draws: Draws, tolerance: float | None = None) -> None:
        assert part.types is not None
        self.whole, self.part, self.draws, (self.filter, plain) = posterior.require_problem(), part, draws, part.types
        self.situations, self.rows, self.observation = part.situations, part.rows, part.situations.observation
        self.edges = part.situations.observation_edges
        self.plain = forecast_of(posterior.of_type(1), plain, self.filter.plain_draws(draws), tolerance)

    def tiles(self, members: range) -> Iterator[Tile]:
        for draws, _, logs in self.by_type():
            terms = self.filter.terms(logs, self.filter.log_weights(logs, self.draws[draws]))
            yield Tile(slice(0, len(self)), draws, terms[:, self.situations.row])

    def outcomes(self, members: range) -> Iterator[tuple[int, slice, LogOutcomes]]:
        is_ordered = self.situations.decisions.table.count is None
        weigh = self.filter.log_weights if is_ordered else self.filter.log_weights_after_all
        for draws, log_outcomes, logs in self.by_type():
            yield 0, draws, log_sum(weigh(logs, self.draws[draws])[..., None] + log_outcomes)[:, self.situations.row]

    def misses(self) -> Float[np.ndarray, " observations"]:
        return self._misses_of_likeliest()

    @property
    def mean_probabilities(self) -> Float[np.ndarray, " transitions"]:  # type: ignore[override]
        return self.plain.mean_probabilities

    def by_type(self) -> Iterator[tuple[slice, Float[np.ndarray, "types draws rows outcomes"], ByType]]:
        """For some draws at a time: every outcome's log probability, and the observed one's."""
        plain, situations, count = copy.copy(self.plain), self.plain.situations, len(self.draws)
        types, shape = self.filter.mixture.count, (len(self.rows), situations.width)
        size, column = int(np.clip(8 * VALUES_AT_ONCE // (types * math.prod(shape)), 1, count)), situations.column
        for first in range(0, count, size):
            plain.draws = self.filter.plain_draws(self.draws[np.minimum(np.arange(first, first + size), count - 1)])
            table = np.empty((len(plain.draws), *shape))
            for member, draws, log_outcomes in plain.outcomes(plain.members):
                table[draws, situations.row[situations.of_member(member)[0]]] = log_outcomes
            table = table.reshape(types, size, *shape)[:, : count - first]
            observed = table[:, :, np.arange(len(self.rows)), column[situations.observation]]
            yield slice(first, first + table.shape[1]), table, observed


def forecast_of(posterior: Posterior, part: Part, draws: Draws, tolerance: float | None = None) -> Forecast:
    if part.types is not None:
        return TypeForecast(posterior, part, draws, tolerance)
    return (Forecast if part.problem.expert.is_stationary else SequenceForecast)(posterior, part, draws, tolerance)


@functools.partial(jax.jit, static_argnums=3)
def _log_policies(
    likelihood: Any, theta: Float[Array, "plain lanes"], regime: Any, regimes: int
) -> Float[Array, "actions steps sequences lanes"]:
    return likelihood.evidence[0].log_policies(*likelihood.shown(likelihood.behaviour(theta))[0], regime, regimes)


def _has_infinite_values(mdp: MDP) -> bool:
    return mdp.may_not_end or mdp.rolled.dead_ends is not None
