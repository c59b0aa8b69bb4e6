"""The likelihood with the types summed out. Each type is a further lane of the plain one, and costs one solve."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.sparse import add_up, rank_in_group, take_rows
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.mdp.moves import PerLane, PerState
from jbirl.model.likelihood import TERM_COST, Theta, WorldLikelihood
from jbirl.model.model import Model
from jbirl.model.populations.types import Types
from jbirl.model.regimes import InMoreLanes, Located
from jbirl.model.shifts import Regimes

LEAST_ROOM = 256

# The first cell stands for no observation.
ByCell = Float[Array, "cells types lanes"]
ByType = Float[Array, "pooled types lanes"]
Memberships = Float[Array, "units types lanes"]


@pytree
class DrawnOnce:
    """Each unit, a subject or an episode, is of one type:  Π over units of Σ share[k] · P(its data | k)."""

    cell: Int[AnyArray, " entries"]
    counts: Float[AnyArray, " entries"]
    unit: Int[AnyArray, " entries"]
    # Each one's row of the shares.
    subject: Int[AnyArray, " units"]

    @staticmethod
    def of(cell: np.ndarray, counts: np.ndarray, unit: np.ndarray, subject: np.ndarray) -> DrawnOnce:
        _, first, entry = np.unique(unit * np.int64(cell.max() + 1) + cell, return_index=True, return_inverse=True)
        # With entries that count for nothing, so that other data of about this size need no new program.
        extra = -len(first) % max(LEAST_ROOM, 2 ** len(first).bit_length() // 16)
        cell, counts, unit = (
            np.pad(part, (0, extra)) for part in (cell[first], np.bincount(entry, counts), unit[first])
        )
        return DrawnOnce(cell, counts, unit, subject)

    def log_likelihoods(self, logs: ByCell, types: Types, theta: Theta) -> Float[Array, "units lanes"]:
        return jax.nn.logsumexp(self._joint(logs, types, theta), axis=1)

    def memberships(self, logs: ByCell, types: Types, theta: Theta) -> Memberships:
        return jax.nn.softmax(self._joint(logs, types, theta), axis=1)

    def _joint(self, logs: ByCell, types: Types, theta: Theta) -> Memberships:
        terms = self.counts[:, None, None] * take_rows(logs, self.cell)
        return types.log_shares(theta)[self.subject].at[self.unit].add(terms, mode="promise_in_bounds")

    @property
    def size(self) -> int:
        return len(self.subject)


@pytree
class Switching:
    """The type follows a Markov chain through each episode, and the forward algorithm sums it out.

    Episodes lie end to end in rows of about the longest one's length.
    """

    cell: Int[AnyArray, "steps rows"]
    is_first: Bool[AnyArray, "steps rows"]
    # Each one's row of the shares, if those differ.
    subject: Int[AnyArray, "steps rows"] | None
    # Of each decision, among the flattened steps and rows.
    position: Int[AnyArray, " units"]

    @staticmethod
    def of(cell: np.ndarray, episode: np.ndarray, subject: np.ndarray) -> Switching:
        order, lengths = np.argsort(episode, kind="stable"), np.bincount(episode)
        row, step = ((np.cumsum(lengths) - lengths) // lengths.max())[episode], np.empty(len(order), int)
        step[order] = rank_in_group(row[order])
        tables = np.zeros((3, step.max() + 1, row.max() + 1), int)
        tables[:, step, row] = cell, rank_in_group(episode) > 0, subject[episode]
        return Switching(tables[0], tables[1] == 0, tables[2] if subject.any() else None, step * (row.max() + 1) + row)

    def log_likelihoods(self, logs: ByCell, types: Types, theta: Theta) -> Float[Array, "units lanes"]:
        """Of each decision, given those before it."""
        # Each is taken over that under the best type, which cannot underflow.
        best = jax.lax.stop_gradient(logs.max(1))
        ratios = self._forward(self._by_step(jnp.exp(logs - best[:, None])), types, theta)
        return (jnp.log(ratios) + take_rows(best, self.cell)).reshape(-1, logs.shape[-1])[self.position]

    def memberships(self, logs: ByCell, types: Types, theta: Theta) -> Memberships:
        """The backward pass is the derivative of the forward one."""
        chances = self._by_step(jnp.exp(logs - logs.max(1, keepdims=True)))
        slopes = jax.grad(lambda chances: jnp.log(self._forward(chances, types, theta)).sum())(chances)
        shares = jnp.stack([chance * slope for chance, slope in zip(chances, slopes, strict=True)], axis=2)
        return shares.reshape(-1, *logs.shape[1:])[self.position]

    def _by_step(self, chances: ByCell) -> list[Float[Array, "steps rows lanes"]]:
        return [take_rows(chances[:, k], self.cell) for k in range(chances.shape[1])]

    def _forward(self, chances: list[Array], types: Types, theta: Theta) -> Float[Array, "steps rows lanes"]:
        shares, switch = jnp.exp(types.log_shares(theta)), types.switch(theta)

        def advance(last: list[Array], step: Any) -> tuple[list[Array], Array]:
            own, is_first, subject = step
            first = shares if subject is None else shares[subject]
            later = (add_up(before * switch[j, k] for j, before in enumerate(last)) for k in range(len(own)))
            joint = [jnp.where(is_first[:, None], first[:, k], one) * own[k] for k, one in enumerate(later)]
            total = add_up(joint)
            return [one / total for one in joint], total

        start = [jnp.zeros_like(one[0]) for one in chances]
        again = jax.checkpoint(advance, prevent_cse=False)
        return jax.lax.scan(again, start, (chances, self.is_first, self.subject))[1]

    @property
    def size(self) -> int:
        return len(self.position)


@pytree
class TypeLikelihood(InMoreLanes):
    """Of a whole θ. The world's lanes are each regime's types in turn."""

    types: Types
    units: DrawnOnce | Switching
    regimes: Regimes | None
    # The observations that say nothing of types, such as where the world moved.
    common: Float[AnyArray, " cells"] | None
    in_regimes: int = static()

    @staticmethod
    def of(model: Model, world: Model, likelihood: WorldLikelihood) -> TypeLikelihood:
        assert model.mixture is not None
        located, table = Located.of(world, world.demos, world.preferences, world.evidence), world.demos.table
        types, cell = model.mixture.chances, 1 + located.cell
        row = np.arange(len(model.subjects) or 1) * (len(types.design) > 1)
        if model.mixture.by == "subject":
            units: Any = DrawnOnce.of(cell, located.counts, world.subject_of_rows, row)
        else:
            subject = np.zeros(table.n_episodes, int)
            subject[table.episode] = row[world.subject_of_rows]
            is_drawn = model.mixture.by == "episode"
            units = (
                DrawnOnce.of(cell, located.counts, table.episode, subject)
                if is_drawn
                else Switching.of(cell, table.episode, subject)
            )
        common = np.concatenate([[0.0], *(kind.counts.ravel() for kind in located.kinds)])
        common[cell] = 0
        regimes = world.regimes(located.codes) if world.conditions else None
        plain = dataclasses.replace(likelihood, evidence=located.kinds)
        return TypeLikelihood(
            world.space, plain, types, units, regimes, common if common.any() else None, len(located.codes)
        )

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        logs, others, guess = self.by_cell(self.types.by_type(theta), guess)
        return self.units.log_likelihoods(logs, self.types, theta).sum(0) + others, guess

    def pointwise(self, theta: Theta) -> Float[Array, "units lanes"]:
        return self.units.log_likelihoods(self.by_cell(self.types.by_type(theta))[0], self.types, theta)

    def by_cell(self, by_type: ByType, guess: PerState | None = None) -> tuple[ByCell, PerLane, PerState]:
        """And the rest of the log likelihood, which is −inf where any type's values are infinite."""
        count, lanes = by_type.shape[1:]
        theta = by_type.reshape(len(by_type), 1, count * lanes)
        theta = theta if self.regimes is None else self.regimes(theta)
        shown, is_ruled_out, guess = self.plain.solved(theta.reshape(len(theta), -1), self.spread(guess))
        tables = [kind.log_probabilities(*own) for kind, own in zip(self.world.evidence, shown, strict=True)]
        logs = jnp.concatenate([jnp.zeros_like(by_type[:1]), *(table.reshape(-1, count, lanes) for table in tables)])
        others = jnp.where(is_ruled_out.reshape(-1, lanes).any(0), -jnp.inf, 0)
        if self.common is not None:
            others += jnp.where(self.common[:, None] > 0, self.common[:, None] * logs[:, 0], 0).sum(0)
        return jnp.where(others > -jnp.inf, logs, 0), others, guess.reshape(self.unknowns, lanes)

    @property
    def copies(self) -> int:
        return self.in_regimes * len(self.types.share)

    @property
    def cost(self) -> float:
        return super().cost + TERM_COST * len(self.types.share) * self.units.cell.size

    @property
    def memory(self) -> int:
        return super().memory + 6 * len(self.types.share) * self.units.cell.size
