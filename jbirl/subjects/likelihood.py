"""Each subject's log likelihood. A subject in a task that it did is a lane, for each chain.

A *block* is one task and as many of its subjects as suit the processor's cache. Tasks of about one size are made equal
in size, and their blocks take turns in one loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jbirl.mdp.levels import Levels
from jbirl.mdp.moves import PerLane, PerSlot, PerState
from jbirl.model.evidence import Behaviour, Evidence
from jbirl.model.likelihood import Likelihood, Theta
from jbirl.model.problem import Problem
from jbirl.sparse import add_up
from jbirl.subjects.padding import equally_large, stacked
from jbirl.subjects.population import Population
from jbirl.tasks.glued import Glued
from jbirl.tasks.problem import TaskProblem
from jbirl.tracing import AnyArray, pytree, static

# States × subjects in a block, and what a block costs beyond its subjects, in subjects.
BLOCK_SIZE, BLOCK_COST = 4096, 0.5
MAX_PADDING = 3
# Guesses outlive rejected proposals, and sweeps could not come back from the values of a divergent one.
WILDEST_GUESS = 1e15

ThetaBySubject = Float[Array, "pooled subjects lanes"]
PerSubject = Float[Array, "subjects lanes"]


@pytree
class InBlock:
    """One kind of evidence, with a last axis of subjects. The lanes are each subject's chains in turn."""

    kind: Evidence

    @property
    def reads(self) -> str | None:
        return self.kind.reads

    @property
    def counts(self) -> AnyArray:
        return self.kind.counts

    def total(self, q: PerSlot, behaviour: Behaviour) -> PerLane:
        return self._for_each(type(self.kind).total, q, behaviour)

    def sharpness(self, behaviour: Behaviour) -> PerLane:
        return self._for_each(type(self.kind).sharpness, behaviour)

    def _for_each(self, method: Callable[..., PerLane], *arguments: Any) -> PerLane:
        subjects = self.counts.shape[-1]
        apart = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], subjects, -1), arguments)
        return jax.vmap(lambda kind, own: method(kind, *own), (-1, -2))(self.kind, apart).ravel()


@pytree
class Blocks:
    # Each with a first axis of worlds, and no evidence.
    worlds: Likelihood
    world: Int[AnyArray, " blocks"]
    # A place that is only padding repeats a subject, with no observations.
    subject: Int[AnyArray, "blocks places"]
    evidence: tuple[InBlock, ...]
    reached: Bool[AnyArray, "blocks states places"] | None
    # The length of one lane's guess, or 0 if solves need none.
    guessed: int = static()

    @staticmethod
    def of(worlds: Sequence[Problem], subjects: dict[str, int]) -> Blocks:
        sizes, likelihood = np.array([len(world.subjects) for world in worlds]), worlds[0].likelihood
        widths = range(1, max(1, min(sizes.max(), BLOCK_SIZE // likelihood.kernel.states)) + 1)
        width = min(widths, key=lambda width: (-(-sizes // width)).sum() * (width + BLOCK_COST))
        blocks = [
            (at, world.subjects[first : first + width])
            for at, world in enumerate(worlds)
            for first in range(0, len(world.subjects), width)
        ]
        units = [_unit(worlds[at], name) for at, names in blocks for name in (*names, *[None] * (width - len(names)))]

        def in_blocks(parts: list[Any]) -> Any:
            return jax.tree.map(
                lambda x: np.moveaxis(x.reshape(len(blocks), width, *x.shape[1:]), 1, -1).copy(), stacked(parts)
            )

        evidence = []
        for kind, example in {kind: one for own, _ in units for kind, one in own.items()}.items():
            nothing = jax.tree.map(lambda x: np.zeros([1] * np.ndim(x), x.dtype), example)
            evidence.append(InBlock(in_blocks([own.get(kind, nothing) for own, _ in units])))
        subject = [np.resize([subjects[name] for name in names], width) for _, names in blocks]
        reached = None if likelihood.reached is None else in_blocks([reached for _, reached in units])
        guessed = likelihood.kernel.states * (
            any(one.reads for one in evidence) and not likelihood.kernel.solver.is_exact
        )
        return Blocks(
            stacked(list(map(_bare, worlds))),
            np.array([at for at, _ in blocks]),
            np.array(subject),
            tuple(evidence),
            reached,
            guessed,
        )

    @property
    def unknowns(self) -> int:
        return self.subject.size * self.guessed

    def __call__(self, whole: SubjectLikelihood, theta: ThetaBySubject, guess: PerState) -> tuple[PerSubject, PerState]:
        (count, width), lanes = self.subject.shape, theta.shape[-1]

        def in_block(block: Any) -> tuple[PerLane, PerState]:
            world, theta, guess, evidence, reached = block
            own = jax.tree.map(lambda x: jnp.asarray(x)[world], self.worlds)
            own = dataclasses.replace(own, space=whole.space, lapse_scale=whole.lapse_scale, evidence=evidence)
            reached = None if reached is None else jnp.repeat(reached, lanes, axis=-1)
            own = dataclasses.replace(own, reached=reached, error=whole.error * own.observations / (whole.seen + 1))
            total, found = own(theta, guess if self.guessed else None)
            return total, jnp.where(jnp.abs(found) < WILDEST_GUESS, found, 0) if self.guessed else guess

        by_block = theta[:, self.subject].swapaxes(0, 1).reshape(count, len(theta), width * lanes)
        guess = guess.reshape(count, self.guessed, width * lanes)
        totals, guess = jax.lax.map(in_block, (self.world, by_block, guess, self.evidence, self.reached))
        by_subject = jnp.zeros(theta.shape[1:], theta.dtype).at[self.subject].add(totals.reshape(count, width, lanes))
        return by_subject, guess.reshape(self.unknowns, lanes)


@pytree
class SubjectLikelihood(Likelihood):
    """Of a whole θ. It has no kernel and no evidence of its own."""

    population: Population = None  # type: ignore[assignment]
    groups: tuple[Any, ...] = ()
    seen: float = 0.0
    offset: float = 0.0
    # Roughly the multiplications in one value.
    cost: float = 0.0
    can_vanish: bool = static(default=False)

    @staticmethod
    def of(pooled: Problem, population: Population) -> SubjectLikelihood:
        facts: dict[str, Any]
        if (routes := pooled.fastest_form).is_linear:
            from jbirl.subjects.routes import RouteGroup

            group = RouteGroup.of(routes)
            facts = {
                "groups": (group,),
                "seen": float(pooled.demos.n_decisions),
                "cost": group.cost,
                "can_vanish": True,
            }
        else:
            worlds = _worlds(pooled)
            groups = tuple(Blocks.of(alike, pooled.subjects.positions) for alike in _alike(worlds))
            kinds = [one.kind for group in groups for one in group.evidence]
            facts = {"groups": groups, "can_vanish": any(group.reached is not None for group in groups)}
            facts["seen"] = float(sum(kind.counts.sum() for kind in kinds))
            facts["offset"] = float(sum((kind.counts * kind.baseline).sum() for kind in kinds))
            facts["cost"] = sum(len(world.subjects) * np.prod(world.cost_of_solving) for world in worlds)
        unused: Any = None
        return SubjectLikelihood(
            unused, pooled.space, unused, (), pooled.reward_on, pooled.expert.soft, population=population, **facts
        )

    @property
    def baseline(self) -> Any:
        return self.offset

    @property
    def observations(self) -> Any:
        return self.seen

    @property
    def unknowns(self) -> int:
        return 1 + sum(group.unknowns for group in self.groups)

    @property
    def may_be_zero(self) -> bool:
        return self.can_vanish

    def by_subject(self, theta: ThetaBySubject, guess: PerState) -> tuple[PerSubject, PerState]:
        *guesses, spare = jnp.split(guess, np.cumsum([group.unknowns for group in self.groups]))
        totals, found = zip(
            *(group(self, theta, own) for group, own in zip(self.groups, guesses, strict=True)), strict=True
        )
        return add_up(totals), jnp.concatenate([*found, spare])

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        guess = jnp.zeros((self.unknowns, theta.shape[-1]), theta.dtype) if guess is None else guess
        totals, guess = self.by_subject(self.population.for_each(theta), guess)
        return totals.sum(0), guess


def _worlds(pooled: Problem) -> list[Problem]:
    """One for each task with data. Tasks are glued where a preference compares their segments."""
    if not isinstance(pooled, TaskProblem):
        return [pooled]
    used, part, size = pooled.used, np.arange(len(pooled.mdp)), len(pooled.mdp)
    if (preferences := pooled.preferences) is not None:
        ends = [preferences.task_of_segment[side] for side in preferences.judged[:2]]
        part = connected_components(coo_array((np.ones(len(ends[0])), ends), (size, size)), directed=False)[1]
    glued = (Glued.of(pooled.mdp, used[part[used] == one]) for one in np.unique(part[used]))
    return [world for one in glued if (world := pooled.on(one, pooled.demos.on(one))).subjects]


def _alike(worlds: list[Problem]) -> Iterator[list[Problem]]:
    """Groups that are equal in size, and have one kind of kernel."""
    left = sorted(worlds, key=lambda world: -world.mdp.legal.size)
    while left:
        near = [world for world in left if MAX_PADDING * world.mdp.legal.size >= left[0].mdp.legal.size]
        left, kinds = left[len(near) :], dict[Any, list[Problem]]()
        for world in equally_large(near):
            kinds.setdefault((jax.tree.structure(_bare(world)), world.likelihood.reached is None), []).append(world)
        yield from kinds.values()


def _bare(world: Problem) -> Likelihood:
    kernel = world.likelihood.kernel
    if isinstance(kernel.solver, Levels):
        # Compiled code does not read it.
        kernel = dataclasses.replace(kernel, solver=dataclasses.replace(kernel.solver, depth=0))
    return dataclasses.replace(world.likelihood, kernel=kernel, space=None, evidence=(), reached=None)  # type: ignore[arg-type]


def _unit(world: Problem, name: str | None) -> tuple[dict[type, Evidence], Bool[np.ndarray, " states"]]:
    """One subject's evidence in one world, and the states whose values must be finite for it."""
    if name is None:
        return {}, np.zeros(1, bool)
    demos, judged = world.demos.of_subject(name), world.preferences and world.preferences.of_subject(name)
    evidence = world.evidence_of(
        demos if demos.n_decisions else None, judged if judged and judged.n_judgements else None
    )
    reached = (
        np.zeros(1, bool)
        if world.likelihood.reached is None
        else world.mdp.reached_from(world.visited_in(demos, judged))
    )
    return {type(kind): kind for kind in evidence}, reached
