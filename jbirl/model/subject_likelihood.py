"""Each subject's log likelihood. A subject in a world is a lane, for each chain and each of its regimes.

A *block* is one world and as many of its subjects as suit the processor's cache. Blocks take turns in one loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from jbirl.core.labels import Labels
from jbirl.core.sparse import add_up
from jbirl.core.stacking import stacked
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.data.conditions import Source, regimes_in
from jbirl.mdp.levels import Levels
from jbirl.mdp.moves import PerLane, PerState
from jbirl.model.evidence.observations import Behaviour, Observations, Reads
from jbirl.model.likelihood import TERM_COST, Likelihood, Theta, WorldLikelihood
from jbirl.model.model import Model
from jbirl.model.populations.population import Population
from jbirl.model.regimes import Located, padded, require_room
from jbirl.model.shifts import Regimes

# States × subjects in a block, and what a block costs beyond its subjects, in subjects.
BLOCK_SIZE, BLOCK_COST = 4096, 0.5
# Guesses outlive rejected proposals, and sweeps could not come back from the values of a divergent one.
WILDEST_GUESS = 1e15

ThetaBySubject = Float[Array, "pooled subjects lanes"]
PerSubject = Float[Array, "subjects lanes"]


@pytree
class SubjectLikelihood(Likelihood):
    """Of a whole θ."""

    population: Population
    # Each is called as `Blocks` is, and has its properties.
    groups: tuple[Any, ...]
    # On the chains' way to the posterior, a group may give rough values.
    is_eased: Bool[ScalarLike, ""] = False

    def by_subject(self, theta: ThetaBySubject, guess: PerState) -> tuple[PerSubject, PerState]:
        *guesses, spare = jnp.split(guess, np.cumsum([group.unknowns for group in self.groups]))
        parts = (group(self, theta, own) for group, own in zip(self.groups, guesses, strict=True))
        totals, found = zip(*parts, strict=True)
        return add_up(totals), jnp.concatenate([*found, spare])

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        guess = jnp.zeros((self.unknowns, theta.shape[-1]), theta.dtype) if guess is None else guess
        totals, guess = self.by_subject(self.population.for_each(theta), guess)
        return totals.sum(0), guess

    @property
    def observations(self) -> Any:
        return sum(group.observations for group in self.groups)

    @property
    def baseline(self) -> Any:
        return sum(group.baseline for group in self.groups)

    @property
    def cost(self) -> float:
        return float(sum(group.cost for group in self.groups))

    @property
    def memory(self) -> int:
        return 10 * sum(map(np.size, jax.tree.leaves(self.groups)))

    @property
    def unknowns(self) -> int:
        return 1 + sum(group.unknowns for group in self.groups)

    @property
    def may_be_zero(self) -> bool:
        return any(group.may_be_zero for group in self.groups)

    @property
    def lanes(self) -> int:
        # The subjects fill the vector lanes.
        return 4


@pytree
class InBlock:
    """One kind of observations, with a last axis of subjects. The lanes are each subject's chains in turn."""

    kind: Observations

    @property
    def reads(self) -> Reads:
        return self.kind.reads

    @property
    def sees_world(self) -> bool:
        return self.kind.sees_world

    @property
    def counts(self) -> AnyArray:
        return self.kind.counts

    def total(self, shown: Any, behaviour: Behaviour) -> PerLane:
        return self.kind.total_by_subject(shown, behaviour)

    def sharpness(self, behaviour: Behaviour) -> PerLane:
        return self.kind.for_each_subject(type(self.kind).sharpness, behaviour)


@pytree
class Blocks:
    # Each with a first axis of worlds, and no data.
    worlds: WorldLikelihood
    world: Int[AnyArray, " blocks"]
    # A place that is only padding repeats a subject, with no observations.
    subject: Int[AnyArray, "blocks places"]
    evidence: tuple[InBlock, ...]
    reached: Bool[AnyArray, "blocks states places"] | None
    # For each block and place.
    regimes: Regimes | None
    observations: float
    baseline: float
    cost: float
    # The length of one lane's guess, or 0 if solves need none.
    guessed: int = static()

    @staticmethod
    def of(worlds: Sequence[Model], likelihoods: Sequence[WorldLikelihood], subjects: Labels) -> Blocks:
        """From worlds whose likelihoods differ only in their numbers."""
        sizes, first = np.array([len(world.subjects) for world in worlds]), likelihoods[0]
        data = [{name: _data_of(world, name) for name in world.subjects} for world in worlds]
        room = max(len(codes) for own in data for *_, codes in own.values())
        require_room(room, room * sizes.sum() * worlds[0].mdp.unrolled.legal.size)
        widths = range(1, max(1, min(sizes.max(), BLOCK_SIZE // (room * first.kernel.states))) + 1)
        width = min(widths, key=lambda width: (-(-sizes // width)).sum() * (width + BLOCK_COST))
        blocks = [
            (at, Labels(world.subjects[begin : begin + width]))
            for at, world in enumerate(worlds)
            for begin in range(0, len(world.subjects), width)
        ]
        units = [
            _unit(worlds[at], data[at].get(name), first.may_be_zero, room)
            for at, names in blocks
            for name in (*names, *[""] * (width - len(names)))
        ]

        def in_blocks(parts: list[Any]) -> Any:
            return jax.tree.map(
                lambda x: np.moveaxis(x.reshape(len(blocks), width, *x.shape[1:]), 1, -1).copy(), stacked(parts)
            )

        kinds = []
        for kind, example in {kind: one for own, _ in units for kind, one in own.items()}.items():
            nothing = dataclasses.replace(example, counts=0 * example.counts)
            kinds.append(in_blocks([own.get(kind, nothing) for own, _ in units]))
        codes = [
            [padded(data[at][name][-1], room) for name in np.resize(names.to_array(), width)] for at, names in blocks
        ]
        solving = [room * one.sweep_cost * one.solve_sweeps * len(one.plans) for one in likelihoods]
        return Blocks(
            stacked(list(map(without_data, likelihoods))),
            np.array([at for at, _ in blocks]),
            np.array([np.resize([subjects.positions[name] for name in names], width) for _, names in blocks]),
            tuple(map(InBlock, kinds)),
            in_blocks([reached for _, reached in units]) if first.may_be_zero else None,
            worlds[0].regimes(np.array(codes)) if worlds[0].conditions else None,
            float(sum(kind.counts.sum() for kind in kinds)),
            float(sum((kind.counts * kind.baseline).sum() for kind in kinds)),
            float(sizes @ solving + TERM_COST * sum(map(np.size, jax.tree.leaves(kinds)))),
            first.kernel.states * (any(one.plans for one in likelihoods) and not first.kernel.solver.is_exact),
        )

    @property
    def unknowns(self) -> int:
        return self.subject.size * self.room * self.guessed

    @property
    def room(self) -> int:
        """The regimes of each subject."""
        return 1 if self.regimes is None else self.regimes.source.shape[-1]

    @property
    def may_be_zero(self) -> bool:
        return self.reached is not None

    def __call__(self, whole: Likelihood, theta: ThetaBySubject, guess: PerState) -> tuple[PerSubject, PerState]:
        (count, width), lanes = self.subject.shape, self.room * theta.shape[-1]

        def in_block(block: Any) -> tuple[PerLane, PerState]:
            world, theta, guess, evidence, reached = block
            own = jax.tree.map(lambda x: jnp.asarray(x)[world], self.worlds)
            own = dataclasses.replace(own, space=whole.space.plain, lapse_scale=whole.lapse_scale, evidence=evidence)
            reached = None if reached is None else jnp.repeat(reached, lanes, axis=-1)
            error = whole.error * own.observations / (whole.observations + 1)
            own = dataclasses.replace(own, reached=reached, error=error)
            total, found = _in_block(theta, own, guess if self.guessed else None)
            return total, jnp.where(jnp.abs(found) < WILDEST_GUESS, found, 0) if self.guessed else guess

        by_place = theta[:, self.subject] if self.regimes is None else self.regimes(theta[:, self.subject, None])
        by_block = by_place.swapaxes(0, 1).reshape(count, len(by_place), width * lanes)
        guess = guess.reshape(count, self.guessed, width * lanes)
        totals, guess = jax.lax.map(in_block, (self.world, by_block, guess, self.evidence, self.reached))
        totals = totals.reshape(count, width, self.room, -1).sum(2)
        by_subject = jnp.zeros(theta.shape[1:], theta.dtype).at[self.subject].add(totals)
        return by_subject, guess.reshape(self.unknowns, theta.shape[-1])


@jax.custom_jvp
def _in_block(theta: Theta, likelihood: WorldLikelihood, guess: PerState | None) -> tuple[PerLane, PerState]:
    return likelihood(theta, guess)


@_in_block.defjvp
def _by_theta(primals: Any, tangents: Any) -> Any:
    """Lanes are independent, so one pass gives each one's gradient. Autodiff would store every block's tables.

    The likelihood holds only data, by which nothing is differentiated.
    """
    theta, likelihood, guess = primals
    total, pull_back, found = jax.vjp(lambda theta: likelihood(theta, guess), theta, has_aux=True)
    change = (pull_back(jnp.ones_like(total))[0] * tangents[0]).sum(0)
    return (total, found), (change, jnp.zeros_like(found))


def without_data(likelihood: WorldLikelihood) -> WorldLikelihood:
    kernel = likelihood.kernel
    if isinstance(kernel.solver, Levels):
        # Compiled code does not read it.
        kernel = dataclasses.replace(kernel, solver=dataclasses.replace(kernel.solver, depth=0))
    return dataclasses.replace(likelihood, kernel=kernel, space=None, evidence=(), reached=None)  # type: ignore[arg-type]


def _data_of(world: Model, name: str) -> tuple[Any, ...]:
    """One subject's decisions, judgements and other evidence in one world, and the regimes that they are in."""
    demos, judged = world.demos.of_subject(name), world.preferences and world.preferences.of_subject(name)
    evidence = tuple(one.where("subject", name) for one in world.evidence)
    return demos, judged, evidence, regimes_in(world.conditions, Source.all_of(demos, judged))[0]


def _unit(
    world: Model, data: tuple[Any, ...] | None, may_be_zero: bool, room: int
) -> tuple[dict[Any, Observations], Bool[np.ndarray, " states"]]:
    """Those as observations, by kind, and the states whose values must be finite for them."""
    if data is None:
        return {}, np.zeros(1, bool)
    demos, judged, evidence, _ = data
    if world.conditions:
        kinds: Sequence[Observations] = Located.of(world, demos, judged, evidence, room).kinds
    else:
        kinds = world.observations_of(
            demos if demos.n_decisions else None, judged if judged and judged.n_judgements else None, evidence
        )
    reached = world.mdp.reached_from(world.visited_in(demos, judged, evidence)) if may_be_zero else np.zeros(1, bool)
    return {jax.tree.structure(kind): kind for kind in kinds}, reached
