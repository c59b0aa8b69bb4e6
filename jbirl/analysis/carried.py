"""Rewards of new states under a prior that reads inputs: for each draw, one from the process given the fitted ones.

A state is new if the fitted world lacks its label, or has other inputs there.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jbirl.analysis.batches import Draws
from jbirl.core import limits
from jbirl.core.digest import digest
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.wording import either
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.model.parameters.inputs import Inputs
from jbirl.model.parameters.learned_prior import LearnedBlock
from jbirl.model.per_state import has_states, states_paid, with_indicators, with_states
from jbirl.model.reward_priors import MAX_STATES_WITH_INPUTS, layout_of, table_by_state
from jbirl.model.rewards import Features
from jbirl.problem import Problem
from jbirl.targets.joint_centring import covariance_of, is_multivariate_normal


@dataclasses.dataclass(frozen=True, eq=False)
class Carried:
    problem: Problem
    states: Labels
    """Of the other world."""
    fitted: Int[np.ndarray, " states"]
    """Each one's place among the fitted states, or −1 if it is new."""
    block: LearnedBlock
    """Over the fitted weights that the prior covers, and then the new states."""
    columns: Int[np.ndarray, " given"]
    """Where those weights and the prior's parameters are in a draw."""
    known: dict[bytes, Float[np.ndarray, " new"]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(
        problem: Problem, world: MDP | Tasks, features: Features | TaskTable | None, *, is_pooled: bool
    ) -> Carried | None:
        """None if no state is new. Without `features` the inputs are the fitted ones, or the world's own layout."""
        if (source := inputs_of(problem)) is None:
            return None
        if has_states(problem.reward_parameters, source.states):
            if features is not None:
                raise InputError("the features are both weighted and inputs of the prior, so they cannot be changed")
            return None
        values, name = _inputs_in(source, world, features), f"the prior {problem.layout.learned.name}"  # type: ignore[union-attr]
        fitted = np.array([*map(source.states.find, world.states)])
        fitted[~np.isclose(values, source.values[fitted], rtol=1e-9, atol=0).all(axis=1)] = -1
        if not len(new := np.flatnonzero(fitted < 0)):
            return None
        if not is_pooled:
            raise InputError(
                f"state {world.states[new[0]]!r} is new, and rewards carry over only from a fit of one reward for all"
            )
        limits.require_within(len(new), MAX_STATES_WITH_INPUTS, "new states", "the other world")
        if (key := (Carried, digest(world.states, values))) not in problem.memo:
            prior = problem.layout.prior
            parts = zip(prior.blocks, prior.indices, strict=True)
            block, covered = next((one, at) for one, at in parts if isinstance(one, LearnedBlock))
            assert block.inputs is not None
            inputs = np.vstack([block.inputs, source.standardised(values[new])])
            names = Labels([*block.names, *(world.states[at] for at in new)])
            block = dataclasses.replace(block, inputs=inputs, names=names)
            if not block.read(is_multivariate_normal):
                raise InputError(f"{name} is not multivariate normal, so it cannot give new states a reward")
            problem.memo[key] = Carried(problem, world.states, fitted, block, np.array(covered))
        return problem.memo[key]

    @property
    def new(self) -> list[str]:
        return [self.states[at] for at in np.flatnonzero(self.fitted < 0)]

    def __call__(self, draws: Draws) -> Float[np.ndarray, "draws states"]:
        """The noise is seeded by the draw itself, which so has the same rewards whenever it is asked for."""
        given = np.asarray(draws[:, self.columns], np.float32)
        if fresh := {row.tobytes(): row for row in given if row.tobytes() not in self.known}:
            generators = (np.random.default_rng(row.view(np.uint32)) for row in fresh.values())
            noise = np.array([generator.standard_normal((self.fitted < 0).sum()) for generator in generators])
            drawn = self.block.in_batches(_drawn, self.block, np.array(list(fresh.values()), float), noise)
            self.known.update(zip(fresh, drawn, strict=True))
        rewards = self.problem.space.split(draws)["reward"][:, self.fitted].astype(float)
        rewards[:, self.fitted < 0] = [self.known[row.tobytes()] for row in given]
        return rewards


def with_fitted_states(problem: Problem, world: MDP | Tasks, features: Any) -> Any:
    """Another world's features, with the states' own if the run gave each a reward on top of the features'."""
    fitted, is_table = states_paid(problem.mdp)[0], isinstance(features, TaskTable)
    if not has_states(problem.reward_parameters, fitted) or not (is_table or isinstance(features, Features)):
        return features
    if fitted[-1] in (features.columns if is_table else features.names):
        return features
    for state in (state for state in states_paid(world)[0] if state not in fitted.positions):
        raise InputError(f"state {state!r} is not in the fitted world, so its own reward is unknown")
    if is_table:
        return with_states(world, features, problem.reward_on)
    return with_indicators(world, features.in_world(world), fitted)


def inputs_of(problem: Problem) -> Inputs | None:
    return None if problem.layout.learned is None else problem.layout.learned.source


def _inputs_in(source: Inputs, world: MDP | Tasks, features: Any) -> Float[np.ndarray, "states columns"]:
    fitted = np.array([*map(source.states.find, world.states)])
    values = np.where(fitted[:, None] >= 0, source.values[fitted], np.nan)
    if (table := layout_of(world) if features is None and not source.are_features else features) is not None:
        columns, own = table_by_state(world, table, "the prior")
        for name in (name for name in source.columns if columns.find(name) < 0):
            raise InputError(f"the other world's {'layout lacks' if features is None else 'features lack'} {name!r}")
        own = own[:, [*map(columns.find, source.columns)]]
        values = np.where(np.isnan(own), values, own)
    for state in np.flatnonzero(~np.isfinite(values).all(axis=1)):
        raise InputError(
            f"state {world.states[state]!r} is not in the fitted world; give its {', '.join(source.columns)} "
            f"as columns of {either('`features`', '--features FILE')}"
        )
    return values


@jax.jit
def _drawn(block: LearnedBlock, given: Array, noise: Array) -> Float[Array, "draws new"]:
    def one(given: Array, noise: Array) -> Array:
        count, states = len(block.names) - len(noise), jnp.arange(len(block.names))
        joint = block.distribution(given[count:])
        factor = jax.lax.linalg.cholesky(covariance_of(joint, states, states), symmetrize_input=False)
        z = solve_triangular(factor[:count, :count], given[:count] - joint.mean[:count], lower=True)
        return joint.mean[count:] + factor[count:] @ jnp.append(z, noise)

    return block.each(one, given, noise)
