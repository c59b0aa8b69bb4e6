"""The likelihood under conditions and drift. Each regime is a further lane of the plain one, and costs one solve."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core import limits
from jbirl.core.tracing import AnyArray, pytree
from jbirl.data.conditions import Codes, Source, codes_of, regimes_in
from jbirl.data.decisions import UNSEEN
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.mdp.kernel import slot_of
from jbirl.mdp.moves import PerLane, PerState
from jbirl.model.evidence.habits import habit_evidence
from jbirl.model.evidence.judges import distinct_judgements
from jbirl.model.evidence.moves import ObservedMoves
from jbirl.model.evidence.observations import Behaviour, Observations, Reads
from jbirl.model.evidence.own import Evidence
from jbirl.model.evidence.sequences import Sequences
from jbirl.model.likelihood import Likelihood, Theta, WorldLikelihood, log_probabilities_at
from jbirl.model.model import Model
from jbirl.model.shifts import Regimes


@pytree
class InRegimes(Observations):
    """One kind of observations, whose lanes are each regime's chains in turn. Its counts end in an axis of regimes.

    An agent with a memory passes through the regimes within one lane, so its counts have only one there.
    """

    kind: Observations
    # An entry for each regime.
    room: Float[AnyArray, " regimes"]
    # For such an agent, that of each decision.
    regime: Int[AnyArray, "steps sequences"] | None

    @property
    def reads(self) -> Reads:  # type: ignore[override]
        return self.kind.reads

    @property
    def sees_world(self) -> bool:  # type: ignore[override]
        return self.kind.sees_world

    def sharpness(self, behaviour: Behaviour) -> PerLane:
        return self.kind.sharpness(behaviour)

    def log_probabilities(self, shown: Any, behaviour: Behaviour) -> Float[Array, "*observations regimes lanes"]:
        passing = () if self.regime is None else (self.regime, len(self.room))
        return self.kind.log_probabilities(shown, behaviour, *passing).reshape(*self.counts.shape, -1)

    def total(self, shown: Any, behaviour: Behaviour) -> PerLane:
        """Of each regime."""
        counts = self.counts[..., None]
        terms = jnp.where(counts > 0, counts * self.log_probabilities(shown, behaviour), 0)
        totals = terms.reshape(-1, *terms.shape[-2:]).sum(0)
        return jnp.pad(totals, ((0, len(self.room) - len(totals)), (0, 0))).ravel()

    def total_by_subject(self, shown: Any, behaviour: Behaviour, /) -> PerLane:
        if not isinstance(self.kind, Sequences):
            return super().total_by_subject(shown, behaviour)
        sequences, (regimes, subjects) = dataclasses.replace(self.kind, counts=self.counts[:, :, 0]), self.room.shape
        totals = sequences.total_by_subject(shown, behaviour, self.regime, regimes).reshape(subjects, 1, -1)
        return jnp.pad(totals, ((0, 0), (0, regimes - 1), (0, 0))).ravel()


class Located(NamedTuple):
    """Observations in which each row of the data can be found: the decisions, the judgements, and then any others."""

    kinds: tuple[InRegimes, ...]
    cell: Int[np.ndarray, " rows"]
    """Among the counts of all the kinds, flattened and joined. The world's own moves are no row's."""
    counts: Float[np.ndarray, " rows"]
    codes: Codes

    @staticmethod
    def of(
        world: Model,
        demos: Demonstrations,
        preferences: Preferences | None,
        evidence: tuple[Evidence, ...] = (),
        room: int = 1,
    ) -> Located:
        """With at least `room` regimes, since subjects' are stacked."""
        sources, evidence = Source.all_of(demos, preferences), tuple(filter(len, evidence))
        codes, regime = regimes_in(world.conditions, sources)
        room, decided = max(room, len(codes)), len(demos.table)
        regimes = np.split(regime, [decided])
        parts = [_of_decisions(world, demos, regimes[0], room)] if demos.n_decisions else []
        if preferences is not None and preferences.n_judgements:
            cell = distinct_judgements(preferences)[1] * room + regimes[1]
            parts.append(_Part(world.observations_of(None, preferences), room, cell, preferences.judged.count))
        parts += [_Part((one.observations(world.places),), 1, np.arange(len(one)), one.counts) for one in evidence]
        if demos.n_decisions and world.dynamics is not None and world.dynamics.are_true:
            moves = ObservedMoves.of(demos)
            parts.append(_Part((moves,), room, np.arange(len(moves.counts)) * room, moves.counts, has_rows=False))

        kinds, cells, counts, first = list[InRegimes](), [regime[:0]], [regime[:0]], 0
        for part in parts:
            sizes = [kind.counts.size * part.regimes for kind in part.kinds]
            require_room(room, sum(sizes) + room * world.mdp.unrolled.legal.size)
            tables = np.split(np.bincount(part.cell, part.counts, sum(sizes)), np.cumsum(sizes)[:-1])
            for kind, table in zip(part.kinds, tables, strict=True):
                table = table.reshape(*kind.counts.shape, part.regimes)
                kinds.append(InRegimes(table, 0 * table, kind, np.zeros(room), part.regime))
            cells += [first + part.cell] * part.has_rows
            counts += [part.counts] * part.has_rows
            first += sum(sizes)
        return Located(tuple(kinds), np.concatenate(cells), 1.0 * np.concatenate(counts), padded(codes, room))


class _Part(NamedTuple):
    kinds: tuple[Observations, ...]
    regimes: int
    cell: Int[np.ndarray, " rows"]
    counts: Any
    has_rows: bool = True
    regime: Int[np.ndarray, "steps sequences"] | None = None


def _of_decisions(world: Model, demos: Demonstrations, regime: Int[np.ndarray, " rows"], room: int) -> _Part:
    decisions, counts = demos.unrolled(world.mdp), demos.table.weights
    if not world.expert.is_stationary:
        sequences, position = world.sequences_of(decisions)
        return _Part(
            (sequences,), 1, position, counts, regime=laid_out(regime, sequences, position) if room > 1 else None
        )
    kinds = tuple(kind for kind in world.observations_of(demos) if not isinstance(kind, ObservedMoves))
    if "repeat" in world.space:
        return _Part(kinds, room, habit_evidence(decisions, are_inferred=False)[1] * room + regime, counts)
    (_, state, action, reached), mdp = decisions.steps, decisions.mdp
    position, unseen = slot_of(mdp.legal)[state, action] * np.int64(mdp.n_states) + state, action == UNSEEN
    if decisions.moves is not None:
        position[unseen] = kinds[0].counts.size + decisions.moves.observation_of(state[unseen], reached[unseen])
    return _Part(kinds, room, position * room + regime, counts)


def drifting_values(
    model: Model, draws: Float[np.ndarray, "draws parameters"]
) -> tuple[list[tuple[Any, str]], Float[np.ndarray, "draws values"]]:
    """Each time and name of a parameter that drifts, and its value then. Each type's copy has a name of its own."""
    shifts, mixture, labels, values = model.shifts, model.mixture, [], []
    assert shifts is not None
    theta = draws.T[: model.space.size, None] if mixture is None else mixture.chances.by_type(draws.T)
    for condition, names in shifts.walks:
        codes = [[codes_of(model.conditions, {condition.column: time})] for time in condition.values]
        regimes = model.regimes(np.array(codes))
        moved = dict(zip(regimes.shifted, regimes.moved(theta[:, None]), strict=True))
        for (at, time), name in itertools.product(enumerate(condition.values), names):
            copies = moved[model.layout.names.positions[name]][at]
            is_copied = mixture is not None and name in mixture.varying
            own = [f"{name}[{k + 1}]" for k in range(len(copies))] if is_copied else [name]
            labels += [(int(time) if float(time).is_integer() else time, one) for one in own]
            values += list(copies[: len(own)])
    return labels, np.transpose(values)


def laid_out(values: np.ndarray, sequences: Observations, position: np.ndarray) -> np.ndarray:
    """From a value for each row, to one for each of the `sequences`' steps."""
    table = np.zeros(sequences.counts.shape, values.dtype)
    table.flat[position] = values
    return table


def padded(codes: Codes, room: int) -> Codes:
    return codes[np.arange(room) % len(codes)]


def require_room(regimes: int, cells: int) -> None:
    if regimes > 1:
        remedy = "the conditions (each distinct value costs a solve, so round their numbers)"
        limits.require_within(cells, limits.MAX_REGIME_CELLS, "regimes × pairs and observations", remedy)


@pytree
class InMoreLanes(Likelihood):
    """A likelihood that gives each of its own lanes several of a world's, whose evidence is `InRegimes`."""

    world: WorldLikelihood

    @property
    def copies(self) -> int:
        """The world's lanes for each of its own."""
        raise NotImplementedError

    @property
    def plain(self) -> WorldLikelihood:
        return dataclasses.replace(self.world, space=self.space.plain, error=self.error, lapse_scale=self.lapse_scale)

    def spread(self, guess: PerState | None) -> PerState | None:
        """As the world's."""
        return None if guess is None else guess.reshape(self.world.unknowns, -1)

    @property
    def observations(self) -> Any:
        return self.world.observations

    @property
    def cost(self) -> float:
        return self.world.cost + (self.copies - 1) * dataclasses.replace(self.world, evidence=self._bare).cost

    @property
    def _bare(self) -> tuple[Observations, ...]:
        return tuple(getattr(kind, "kind", kind) for kind in self.world.evidence)

    @property
    def memory(self) -> int:
        return self.world.memory + self.copies * dataclasses.replace(self.world, evidence=self._bare).memory

    @property
    def unknowns(self) -> int:
        return self.copies * self.world.unknowns

    @property
    def may_be_zero(self) -> bool:
        return self.world.may_be_zero

    @property
    def lanes(self) -> int:
        # Halved, since it takes float64.
        return max(1, self.world.lanes // (2 * self.copies))


@pytree
class ShiftedLikelihood(InMoreLanes):
    regimes: Regimes
    cell: Int[AnyArray, " rows"]

    @staticmethod
    def of(world: Model, likelihood: WorldLikelihood) -> ShiftedLikelihood:
        located = Located.of(world, world.demos, world.preferences)
        plain = dataclasses.replace(likelihood, evidence=located.kinds)
        return ShiftedLikelihood(world.space, plain, world.regimes(located.codes), located.cell)

    @property
    def copies(self) -> int:
        return self.regimes.source.shape[-1]

    def in_regimes(self, theta: Theta) -> Theta:
        return self.regimes(theta[:, None]).reshape(-1, self.copies * theta.shape[-1])

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        totals, guess = self.plain(self.in_regimes(theta), self.spread(guess))
        return totals.reshape(self.copies, -1).sum(0), guess.reshape(self.unknowns, -1)

    def pointwise(self, theta: Theta) -> Float[Array, "rows lanes"]:
        tables = log_probabilities_at(self.plain, self.in_regimes(theta))
        return jnp.concatenate([table.reshape(-1, theta.shape[-1]) for table in tables])[self.cell]
