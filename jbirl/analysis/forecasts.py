"""What each member's draws predict in its situations. Members who have few draws share their solves."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jbirl.analysis.batches import Draws, chunk_rows, chunks
from jbirl.analysis.numpy_solver import solve_in_numpy
from jbirl.analysis.planning import Planner
from jbirl.analysis.pointwise import Pointwise, Tile, own_draws
from jbirl.analysis.scenarios import Scenarios
from jbirl.analysis.situations import Probabilities
from jbirl.analysis.tasks import Menus, Part
from jbirl.inference.posterior import Posterior
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import greedy_policy

VALUES_AT_ONCE, NOT_WORTH_COMPILING = 2**19, 2**21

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
        """The 0-1 loss of each, under its member's mean reward."""
        found, situations = [], self.situations
        for rows, count in chunk_rows(self.scenarios.mdp, len(self.members)):
            q = self._mean_optima(members := range(rows[0], rows[0] + count))
            policies = np.asarray(greedy_policy(q.reshape(-1, q.shape[-1])), float).reshape(q.shape)
            for member, policy in zip(members, policies, strict=True):
                found.append(situations.misses(situations.of_member(member)[1], policy, self.mean_probabilities))
        return np.concatenate(found)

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
        if isinstance(self.part.problem, Menus) or mdp.is_large_network:
            return scenarios.rough_optimum(lanes, 0.0)
        is_few = len(self.members) * len(self.draws) * mdp.legal.size <= NOT_WORTH_COMPILING
        if (mdp.rolled.levels is not None or mdp.rolled.horizon is not None) and (is_few or tolerance is not None):
            # One pass is exact, and mostly overhead, whereas sweeps are fastest within the processor's cache.
            return scenarios.rough_optimum(lanes, 0.0)
        if tolerance is None or _has_infinite_values(mdp):
            return np.concatenate([self._planner(chunk)[:count] for chunk, count in chunks(mdp, lanes)])
        return np.concatenate(
            [scenarios.rough_optimum(chunk[:count], tolerance) for chunk, count in chunks(mdp, lanes)]
        )

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner(self.part.problem, self.scenarios.mdp)

    def _mean_optima(self, members: range) -> Float[np.ndarray, "members states actions"]:
        scenarios, draws = self.scenarios, list(map(self.own, members))
        is_plain = not (
            isinstance(self.part.problem, Menus) or scenarios.dynamics or _has_infinite_values(scenarios.mdp)
        )
        if not is_plain or (len(self.members) == 1 and self.tolerance is None):
            return np.array([scenarios.mean_optimum(own, as_expert=True) for own in draws])
        rewards, discounts = (np.array(list(map(of, draws))) for of in (scenarios.mean_reward, scenarios.mean_discount))
        return solve_in_numpy(scenarios.mdp, rewards, scenarios.problem.reward_on, discounts)


def _has_infinite_values(mdp: MDP) -> bool:
    return mdp.may_not_end or mdp.rolled.dead_ends is not None
